"""The design matrix, with an implicit intercept column.

This module contains all arithmetic that depends on the storage format: dense or sparse, float64
or a narrower dtype.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from .._utils.arrays import stack_rows, to_dense
from .._utils.memory import generate_batches, get_working_memory_floats
from .._utils.typing import Array, IndexArray, Matrix, RowIndexer
from .kernels import Kernel

# Heuristic: the cost of one sparse FLOP in dense FLOPs. See `_linalg.cost`.
SPARSE_FLOP_COST_RATIO = 25


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """``Z = [X, 1]``, or ``Z = X`` without an intercept. X is (n, d) and Z is (n, p)."""

    X: Matrix
    has_intercept: bool
    # X Xᵀ, if it has already been computed.
    precomputed_kernel: Array | None = None
    # The dtype in which products are computed and returned.
    dtype: Any = np.float64

    @property
    def n(self) -> int:
        return self.X.shape[0]

    @property
    def d(self) -> int:
        return self.X.shape[1]

    @property
    def p(self) -> int:
        return self.d + self.has_intercept

    @cached_property
    def matvec_cost(self) -> float:
        """The FLOPs of one matrix-vector product, in the cheaper of dense and sparse storage.

        The density is estimated from a strided sample of rows. Budgets determine which rows are
        refitted, so the cost must not depend on the actual storage format.
        """
        sampled_rows = self.X[:: 1 + self.n // 64]
        nonzeros_per_row = (sampled_rows != 0).sum() / sampled_rows.shape[0]
        return float(2 * self.n * (1 + min(self.d, SPARSE_FLOP_COST_RATIO * nonzeros_per_row)))

    @property
    def is_dense(self) -> bool:
        """Whether there are too few zeros for sparse products to be faster."""
        return self.matvec_cost >= 2 * self.n * self.d

    @cached_property
    def linear_kernel(self) -> Array:
        """The Gram matrix ``X Xᵀ``, (n, n)."""
        return (
            Kernel()(self.X, self.X) if self.precomputed_kernel is None else self.precomputed_kernel
        )

    @cached_property
    def squared_row_norms(self) -> Array:
        """The squared Euclidean norm of each row of X, excluding the intercept, (n,)."""
        return self.compute_row_sum_squares(np.arange(self.p) < self.d)

    @cached_property
    def float32_copy(self) -> "DesignMatrix":
        """The design with float32 products. An X above ``working_memory`` is cast per batch."""
        fits_in_memory = 2 * self.X.size <= get_working_memory_floats()
        X = self.X.astype(np.float32, copy=False) if fits_in_memory else self.X
        return DesignMatrix(X, self.has_intercept, dtype=np.float32)

    def astype(self, dtype: Any) -> "DesignMatrix":
        return self if dtype == self.dtype else self.float32_copy

    def select_rows(self, row_indices: RowIndexer) -> "DesignMatrix":
        if isinstance(row_indices, slice) and row_indices.indices(self.n) == (0, self.n, 1):
            return self
        return DesignMatrix(self.X[row_indices], self.has_intercept, dtype=self.dtype)

    def select_columns(self, column_indices: IndexArray) -> "DesignMatrix":
        """Select columns of Z. `column_indices` must be ascending; index d is the intercept."""
        if len(column_indices) == self.p:
            return self
        return DesignMatrix(
            self.X[:, column_indices[column_indices < self.d]],
            self.d in column_indices,
            dtype=self.dtype,
        )

    def append_rows(self, other: "DesignMatrix") -> "DesignMatrix":
        return DesignMatrix(stack_rows(self.X, other.X), self.has_intercept)

    def to_dense(self) -> Array:
        """Return Z as a new float64 array, (n, p)."""
        Z = np.ones((self.n, self.p))
        Z[:, : self.d] = to_dense(self.X)
        return Z

    def matmul(self, V: Array) -> Array:
        """Compute the raw predictions ``V Zᵀ``: (..., p) to (..., n)."""
        vectors = V.reshape(-1, self.p).astype(self.dtype, copy=False)
        coef = vectors[:, : self.d]
        if sparse.issparse(self.X):
            result = np.ascontiguousarray((self.X @ coef.T).T, self.dtype)
        else:
            result = np.empty((len(vectors), self.n), self.dtype)
            for batch, X in self._iter_cast_batches():
                np.matmul(coef, X.T, out=result[:, batch])
        if self.has_intercept:
            result += vectors[:, self.d :]
        return result.reshape(*V.shape[:-1], self.n)

    def rmatmul(self, G: Array) -> Array:
        """Compute the weighted sums of rows ``G Z``: (..., n) to (..., p)."""
        vectors = G.reshape(-1, self.n).astype(self.dtype, copy=False)
        result = np.empty((len(vectors), self.p), self.dtype)
        if sparse.issparse(self.X):
            result[:, : self.d] = (self.X.T @ vectors.T).T
        else:
            result[:, : self.d] = sum(
                vectors[:, batch] @ X for batch, X in self._iter_cast_batches()
            )
        if self.has_intercept:
            result[:, self.d] = vectors.sum(axis=1)
        return result.reshape(*G.shape[:-1], self.p)

    def compute_rowwise_dot(self, V: Array) -> Array:
        """Compute ``V[i] z_i`` for each row i: (n, K, p) to (K, n)."""
        return np.einsum("nkp,np->kn", V, self.to_dense())

    def compute_rowwise_outer(self, G: Array) -> Array:
        """Compute ``G[:, i] ⊗ z_i`` for each row i: (K, n) to (n, K, p)."""
        return G.T[:, :, None] * self.to_dense()[:, None, :]

    def iter_squared_batches(self) -> Iterator[tuple[slice, "DesignMatrix"]]:
        """Yield each batch's row slice and the elementwise square of its rows of Z."""
        for batch in generate_batches(self.n, self.X.size / self.n, max_mib=4):
            X = self.select_rows(batch).X.astype(self.dtype, copy=False)
            yield batch, DesignMatrix(X * X, self.has_intercept, dtype=self.dtype)

    def compute_column_sum_squares(self, weights: Array) -> Array:
        """Compute the diagonal of ``Zᵀ diag(weights) Z``: (..., n) to (..., p)."""
        total = np.zeros((*weights.shape[:-1], self.p))
        for batch, squares in self.iter_squared_batches():
            total += squares.rmatmul(weights[..., batch])
        return total

    def compute_row_sum_squares(self, weights: Array) -> Array:
        """Compute the diagonal of ``Z diag(weights) Zᵀ``: (..., p) to (..., n)."""
        return np.concatenate([Z.matmul(weights) for _, Z in self.iter_squared_batches()], axis=-1)

    def compute_weighted_gram(
        self, weights: Array, column_indices: IndexArray, dtype: Any
    ) -> Array:
        """Compute ``Zᵀ diag(weights) Z`` on the q columns at `column_indices`, (q, q).

        The positive and negative parts of `weights`, (n,), each contribute a symmetric product
        ``Aᵀ A`` with ``A = diag(√|weights|) Z``. Products are computed in `dtype` and
        accumulated in float64.
        """
        total = np.zeros((len(column_indices), len(column_indices)))
        for sign, accumulate in ((1, np.add), (-1, np.subtract)):
            sqrt_weights = np.sqrt(np.maximum(sign * weights, 0))
            # Products of numbers this small are subnormal, which is very slow.
            sqrt_weights[sqrt_weights < 1e-12 * sqrt_weights.max()] = 0
            active_rows = np.flatnonzero(sqrt_weights)
            # Fancy indexing copies the rows, so skip it unless at least 10% have zero weight.
            active_rows = np.arange(self.n) if len(active_rows) > 0.9 * self.n else active_rows
            # Batches grow with the result, since each one updates all of its entries.
            floats_per_row = self._estimate_floats_per_row(column_indices)
            for batch in generate_batches(
                len(active_rows), floats_per_row, max_mib=max(24, total.nbytes / 2**19)
            ):
                row_indices = batch if len(active_rows) == self.n else active_rows[batch]
                block = self.extract_submatrix(
                    row_indices, column_indices, dtype, sqrt_weights[row_indices]
                )
                accumulate(total, to_dense(block.T @ block), out=total)
        return total

    def extract_submatrix(
        self,
        row_indices: RowIndexer,
        column_indices: IndexArray,
        dtype: Any,
        row_scale: Array | None = None,
    ) -> Matrix:
        """Copy a submatrix of Z in `dtype`, with each row multiplied by `row_scale`.

        `column_indices` must be ascending. The result is CSR if X is sparse enough for sparse
        products to be faster, and dense otherwise.
        """
        X = self.X[row_indices]
        feature_indices = column_indices[column_indices < self.d]
        if len(feature_indices) < self.d:
            X = X[:, feature_indices]
        row_scale = np.ones((X.shape[0], 1)) if row_scale is None else row_scale[:, None]
        if self._is_highly_sparse:
            blocks = [X.multiply(row_scale), sparse.csr_array(row_scale)]
            with_intercept = len(column_indices) > len(feature_indices)
            return sparse.hstack(blocks[: 1 + with_intercept], format="csr", dtype=dtype)
        block = np.empty((X.shape[0], len(column_indices)), dtype)
        np.multiply(
            to_dense(X), row_scale.astype(dtype), out=block[:, : len(feature_indices)], dtype=dtype
        )
        block[:, len(feature_indices) :] = row_scale
        return block

    @property
    def _is_highly_sparse(self) -> bool:
        return sparse.issparse(self.X) and SPARSE_FLOP_COST_RATIO * self.X.size < self.n * self.d

    def _estimate_floats_per_row(self, column_indices: IndexArray) -> float:
        return (
            4 * self.X.size / self.n + 1
            if self._is_highly_sparse
            else self.p + len(column_indices) / 4
        )

    def _iter_cast_batches(self) -> Iterator[tuple[slice, Array]]:
        """Yield row slices and the dense X cast to `dtype`, without allocating a full copy."""
        if self.X.dtype == self.dtype:
            yield slice(None), self.X
        else:
            for batch in generate_batches(self.n, self.d, max_mib=4):
                yield batch, self.X[batch].astype(self.dtype)
