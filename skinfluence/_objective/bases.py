"""Changes of basis for models whose parameters are confined to a subspace."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf, dpstrf

from .._utils.arrays import TINY, safe_divide, to_dense
from .._utils.blas import limit_scipy_threads
from .._utils.memory import check_array_size
from .._utils.typing import Array, IndexArray, Matrix, RowIndexer
from .design_matrix import DesignMatrix
from .kernels import Kernel

# Heuristic: a new row changes the rank if its distance from the retained subspace exceeds this
# multiple of the smallest retained singular value.
_MAX_RELATIVE_SUBSPACE_DISTANCE = 0.01


class Basis(ABC):
    """Coordinates for a subspace of the parameters, and the design matrix in those coordinates."""

    # The training rows in this basis.
    design: DesignMatrix
    # True if a new row can lie outside the subspace, so that adding it requires a new basis.
    is_extended_by_new_rows = False

    @abstractmethod
    def transform(self, X: Matrix) -> DesignMatrix:
        """Return the design matrix of the rows `X` in this basis."""

    @abstractmethod
    def to_basis(self, theta: Array) -> Array:
        """Convert an estimator's parameters, (K, p), to this basis."""

    @abstractmethod
    def from_basis(self, theta: Array) -> Array:
        """Invert `to_basis` along the last axis. `theta` may have leading batch axes."""

    @abstractmethod
    def check_supports_added_rows(self, X: Matrix) -> None:
        """Raise a ``ValueError`` if this basis cannot represent the effect of adding `X`."""

    def compute_kernel_gradient(
        self, row_indices: IndexArray, weights: Array, X_other: Matrix = None
    ) -> Array:
        """Compute ``Σ_j weights[i, j] ∂k(x_i, b_j)/∂x_i`` for the r training rows i, (r, d).

        The b_j are the rows of `X_other`, or all training rows if it is None. Only a kernel
        basis implements this.
        """
        raise NotImplementedError


class TruncatedSVDBasis(Basis):
    """The `rank` leading right singular vectors of the centred, weighted X.

    These are the directions that a rank-deficient least-squares fit retains.
    `has_truncated_directions` is True if the data has a higher numerical rank than `rank`.
    """

    def __init__(self, X: Matrix, has_intercept: bool, weights: Array, rank: int) -> None:
        X = to_dense(X)
        self.mean = has_intercept * np.average(X, axis=0, weights=weights)
        R = np.asarray(np.linalg.qr((X - self.mean) * np.sqrt(weights)[:, None], mode="r"))
        _, self.singular_values, right_vectors = np.linalg.svd(R, full_matrices=False)
        # Equilibrate the columns, to distinguish a small singular value from a zero one.
        column_norms = np.sqrt(DesignMatrix(X, False).compute_column_sum_squares(weights))
        equilibrated_singular_values = np.linalg.svd(safe_divide(R, column_norms), compute_uv=False)
        self.has_truncated_directions = bool(equilibrated_singular_values[rank] > 1e-13)
        self.singular_vectors, self.has_intercept = right_vectors[:rank], has_intercept
        self.design = self.transform(X)

    def transform(self, X: Matrix) -> DesignMatrix:
        return DesignMatrix(X @ self.singular_vectors.T, self.has_intercept)

    def to_basis(self, theta: Array) -> Array:
        d = self.singular_vectors.shape[1]
        return np.concatenate([theta[..., :d] @ self.singular_vectors.T, theta[..., d:]], axis=-1)

    def from_basis(self, theta: Array) -> Array:
        rank = len(self.singular_vectors)
        return np.concatenate(
            [theta[..., :rank] @ self.singular_vectors, theta[..., rank:]], axis=-1
        )

    def check_supports_added_rows(self, X: Matrix) -> None:
        X = to_dense(X) - self.mean
        distance = np.linalg.norm(X - X @ self.singular_vectors.T @ self.singular_vectors, axis=1)
        min_singular_value = self.singular_values[len(self.singular_vectors) - 1]
        outside_indices = np.flatnonzero(
            distance > _MAX_RELATIVE_SUBSPACE_DISTANCE * min_singular_value
        )
        if len(outside_indices):
            raise ValueError(
                "LinearRegression treats some columns as collinear, but in new row "
                f"{outside_indices[0]} they are not, so adding it would change the model's rank. "
                "Drop the redundant columns."
            )


class RowSpanBasis(Basis):
    """The span of the training rows `X`.

    By the representer theorem, an L2-penalised optimum lies in this span, also after rows are
    dropped. Factoring the kernel matrix as ``L Lᵀ`` therefore yields an equivalent linear model
    with the design matrix L, which has at most n columns. A new row x has the coordinates
    ``L⁻¹ k(X, x)``.

    A kernel model uses a jittered Cholesky factorization. Wide data, with ``kernel=None``, uses
    a pivoted one that is truncated at the numerical rank.
    """

    is_extended_by_new_rows = True

    def __init__(self, X: Matrix, has_intercept: bool, kernel: Kernel | None = None) -> None:
        n = X.shape[0]
        self.X, self.kernel = X, kernel or Kernel()
        # A kernel model's coefficients are per row, and a linear model's per column.
        self.has_dual_coef = kernel is not None
        check_kernel_matrix_size(n)
        gram = self.kernel(X, X)
        self.pivots: RowIndexer = slice(None)
        if self.has_dual_coef:
            self.cholesky_factor = features = _compute_jittered_cholesky(gram)
        else:
            with limit_scipy_threads(n):
                packed, pivot_order, rank, _ = dpstrf(gram.T, lower=True)
            lower = np.tril(packed[:, : max(rank, 1)]) if rank else np.eye(n, 1) * 1e-150
            # Zero the rounding errors, which would otherwise appear as spurious directions.
            lower[np.abs(lower) < 1e-13 * lower[0, 0]] = 0
            self.cholesky_factor, self.pivots = (
                lower[: lower.shape[1]],
                pivot_order[: lower.shape[1]] - 1,
            )
            features = lower[np.argsort(pivot_order)]
        self.design = DesignMatrix(features, has_intercept, gram)

    def transform(self, X: Matrix) -> DesignMatrix:
        kernel_values = self.kernel(X, self.X)[:, self.pivots]
        return DesignMatrix(self._solve_triangular(kernel_values.T).T, self.design.has_intercept)

    def to_basis(self, theta: Array) -> Array:
        if self.has_dual_coef:
            return theta @ self.cholesky_factor
        d = self.X.shape[1]
        coef = self._solve_triangular((self.X @ theta[:, :d].T)[self.pivots]).T
        return np.hstack([coef, theta[:, d:]])

    def from_basis(self, theta: Array) -> Array:
        flat_theta, rank = theta.reshape(-1, theta.shape[-1]), len(self.cholesky_factor)
        coef = np.zeros((len(flat_theta), self.design.n))
        coef[:, self.pivots] = self._solve_triangular(flat_theta[:, :rank].T, "T").T
        coef = coef if self.has_dual_coef else coef @ self.X
        return np.hstack([coef, flat_theta[:, rank:]]).reshape(*theta.shape[:-1], -1)

    def check_supports_added_rows(self, X: Matrix) -> None:
        if self.kernel.metric == "precomputed":
            raise ValueError(
                "explain_additions needs the kernel between new rows and test rows, which "
                "kernel='precomputed' does not provide. Pass the kernel as a name or a callable."
            )

    def compute_kernel_gradient(
        self, row_indices: IndexArray, weights: Array, X_other: Matrix = None
    ) -> Array:
        return self.kernel.compute_weighted_gradient(
            self.X[row_indices], self.X if X_other is None else X_other, weights
        )

    def _solve_triangular(self, B: Array, trans: str = "N") -> Array:
        with limit_scipy_threads(len(self.cholesky_factor)):
            return solve_triangular(
                self.cholesky_factor, B, lower=True, trans=trans, check_finite=False
            )


def check_kernel_matrix_size(n_samples: int) -> None:
    suggestion = (
        "Use fewer rows, or a linear model (after Nystroem, for a kernel) with solver='cg'."
    )
    check_array_size((3, n_samples, n_samples), "The kernel matrix and its factors", suggestion)


def _compute_jittered_cholesky(gram: Array) -> Array:
    """Compute the lower Cholesky factor of ``gram + jitter I``, (n, n).

    The jitter is ``eps * trace(gram)``, which is of the order of the rounding error, or 100
    times that if the first attempt fails. Raises a ``ValueError`` if both attempts fail.
    """
    jitter = np.finfo(np.float64).eps * max(np.trace(gram), TINY)
    for multiple in (1, 100):
        jittered = gram.copy()
        np.einsum("ii->i", jittered)[...] += multiple * jitter
        with limit_scipy_threads(len(gram)):
            lower, info = dpotrf(jittered.T, lower=True, overwrite_a=True)
        if not info:
            return lower
    raise ValueError(
        "The kernel matrix is not positive semi-definite, so the objective is not "
        "convex. Use a kernel such as 'rbf' or 'poly'; compute a precomputed "
        "kernel in float64."
    )
