"""Factored gradients of B functionals with respect to a transformer's output Z.

The gradient G (the adjoint of Z) has shape (B, N, d), where the N rows are the n training rows
followed by the test rows. For a linear model G has a low rank, and the vector-Jacobian products of
most transformers preserve that. So G is stored as a sum of factored terms, each of which implements
the contractions of `Adjoint` without forming G.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from .._utils.arrays import to_dense
from .._utils.typing import Array, IndexArray, Matrix


@dataclass(frozen=True, eq=False)
class LowRankTerm:
    """A term ``G_b = left @ core_b @ right``. A factor that is None is the identity."""

    # Shapes: (N, r), (B, r, s) and (s, d).
    left: Array | None
    core: Array
    right: Array | None

    def to_dense(self) -> Array:
        left_core_product = self._compute_left_core_product()
        return left_core_product if self.right is None else left_core_product @ self.right

    def compute_weighted_column_sums(self, W: Matrix) -> Array:
        if self.right is None:
            if self.left is None:
                return np.einsum("bjc,jc->bc", self.core, to_dense(W))
            return np.einsum("brc,rc->bc", self.core, self._project_onto_left_factor(W))
        return np.einsum(
            "bsc,sc->bc",
            _multiply_matrix_stack(self.core.swapaxes(1, 2), self._project_onto_left_factor(W)),
            self.right,
        )

    def compute_weighted_row_sums(self, W: Matrix) -> Array:
        if self.right is not None:
            return np.einsum("bjs,js->bj", self._compute_left_core_product(), W @ self.right.T)
        if self.left is None:
            return np.einsum("bjc,jc->bj", self.core, to_dense(W))
        return np.einsum("brj,jr->bj", _multiply_matrix_stack(self.core, W.T), self.left)

    def right_multiply(self, M: Matrix) -> "LowRankTerm":
        if self.right is None:
            return replace(self, core=_multiply_matrix_stack(self.core, M))
        return replace(self, right=self.right @ M)

    def _compute_left_core_product(self) -> Array:
        return self.core if self.left is None else self.left @ self.core

    def _project_onto_left_factor(self, W: Matrix) -> Matrix:
        return W if self.left is None else (W.T @ self.left).T


@dataclass(frozen=True, eq=False)
class ElementwiseTerm:
    """A term ``G_bjc = entries_jc · column_factors_bc``, such as a column statistic produces."""

    # Shapes: (N, d) and (B, d).
    entries: Array
    column_factors: Array

    def to_dense(self) -> Array:
        return self.entries * self.column_factors[:, None]

    def compute_weighted_column_sums(self, W: Matrix) -> Array:
        return self.column_factors * (W * self.entries).sum(axis=0)

    def compute_weighted_row_sums(self, W: Matrix) -> Array:
        return ((W * self.entries) @ self.column_factors.T).T

    def right_multiply(self, M: Matrix) -> "ElementwiseTerm | LowRankTerm":
        """Return ``G M``, which is still elementwise if M only selects and scales columns."""
        if sparse.issparse(M) and (M != 0).sum(axis=0).max() <= 1:
            return ElementwiseTerm(self.entries @ (1.0 * (M != 0)), self.column_factors @ M)
        return LowRankTerm(self.entries, self.column_factors[:, :, None] * to_dense(M), None)


@dataclass(frozen=True, eq=False)
class Adjoint:
    """The gradient G, as the sum of `terms`."""

    terms: tuple[LowRankTerm | ElementwiseTerm, ...]
    # (B, N, d).
    shape: tuple[int, int, int]
    # The gradient with respect to each training row's squared norm ``z_j · z_j``, (B, n). It is set
    # only while the columns reach an L2-penalized model untransformed, so that the model depends on
    # them only through the Gram matrix ``Z Zᵀ``.
    gram_diagonal_gradient: Array | None = None

    @classmethod
    def from_dense(cls, G: Array) -> "Adjoint":
        B, N, d = G.shape
        return cls((LowRankTerm(None, G, None),), (B, N, d))

    def to_dense(self) -> Array:
        """Return G as a dense array, (B, N, d)."""
        return sum((term.to_dense() for term in self.terms), np.zeros(self.shape))

    def compute_weighted_column_sums(self, W: Matrix) -> Array:
        """Compute ``Σ_j G_bjc W_jc``, (B, d), for `W` of shape (N, d)."""
        return np.sum([term.compute_weighted_column_sums(W) for term in self.terms], axis=0)

    def compute_weighted_row_sums(self, W: Matrix) -> Array:
        """Compute ``Σ_c G_bjc W_jc``, (B, N), for `W` of shape (N, d)."""
        return np.sum([term.compute_weighted_row_sums(W) for term in self.terms], axis=0)

    def right_multiply(self, M: Matrix) -> "Adjoint":
        """Return ``G M``, the adjoint of X under the linear map ``Z = X Mᵀ``."""
        B, N, _ = self.shape
        return Adjoint(tuple(term.right_multiply(M) for term in self.terms), (B, N, M.shape[1]))

    def select_columns(
        self, column_indices: IndexArray | slice, branch_weight: float = 1.0
    ) -> "Adjoint":
        """Return the adjoint of X, where ``Z[:, column_indices] = branch_weight * X``."""
        selected = self.right_multiply(
            branch_weight * _build_sparse_identity(self.shape[2])[column_indices].T
        )
        return (
            selected
            if self.gram_diagonal_gradient is None
            else replace(
                selected, gram_diagonal_gradient=branch_weight**2 * self.gram_diagonal_gradient
            )
        )

    def scatter_columns(self, column_indices: IndexArray, n_columns: int) -> "Adjoint":
        """Return the adjoint of X, (B, N, n_columns), where ``Z = X[:, column_indices]``."""
        return replace(
            self.right_multiply(_build_sparse_identity(n_columns)[column_indices]),
            gram_diagonal_gradient=self.gram_diagonal_gradient,
        )

    def with_added_terms(self, *terms: LowRankTerm | ElementwiseTerm) -> "Adjoint":
        return Adjoint(self.terms + terms, self.shape)


def _build_sparse_identity(size: int) -> Matrix:
    return sparse.eye_array(size, format="csr")


def _multiply_matrix_stack(matrix_stack: Array, M: Matrix) -> Array:
    """Compute ``matrix_stack @ M`` as one 2-D product, so that `M` may be sparse."""
    flat_product = matrix_stack.reshape(-1, matrix_stack.shape[-1]) @ M
    return flat_product.reshape(*matrix_stack.shape[:-1], M.shape[1])
