"""The primal factorization of one block of the Hessian, over its free parameters."""

from typing import Any

import numpy as np
from numpy.linalg import eigh
from scipy import sparse

from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._utils.arrays import TINY, compute_batched_dot, safe_divide
from ..._utils.memory import check_array_size, generate_batches, generate_even_slices
from ..._utils.typing import Array, Matrix, RowIndexer
from ..leverage import InverseHessianForm
from .dense import Precision, build_dense_hessian, compute_inverse_cholesky, find_active_columns

# The thresholds below are heuristics.
# A factorization is large if n P² exceeds MIN_FLOAT32_COST. For a single output with at least
# _MIN_WIDE_PARAM_COUNT parameters the limit is lower, since it then costs several fits.
MIN_FLOAT32_COST = 4e9
_MIN_WIDE_FLOAT32_COST = 1e8
_MIN_WIDE_PARAM_COUNT = 256
# Under precision="checked", a large factorization is accepted in float32 if the relative error of a
# test solve is below this.
_MAX_FLOAT32_SOLVE_ERROR = 5e-4
# If the penalty is at least this fraction of each diagonal entry that has one, H is so well
# conditioned that its Cholesky factor can be computed in float32 too.
_MIN_FLOAT32_PENALTY_FRACTION = 1e-2
# Above this condition number, forming Zᵀ D Z loses too much precision.
_MAX_CONDITION_NUMBER = 1e8
# Relative to the largest eigenvalue of H: the rounding error, and the threshold of non-convexity.
_EIGENVALUE_RTOL = 1e-13
_NEGATIVE_EIGENVALUE_THRESHOLD = -1e-9
# After approximate whitening, an eigenvalue below this is treated as zero.
_NULL_EIGENVALUE_THRESHOLD = 1e-8
# Up to this order, a float32 preconditioner stores Rᵀ R explicitly.
_MAX_EXPLICIT_INVERSE_SIZE = 512
# The number of random vectors in a sketch, and the largest absolute error of a sketched hat value.
_SKETCH_SIZE = 64
_MAX_SKETCH_HAT_ERROR = 0.01
# A sketch is used only if the rank is at least this multiple of _SKETCH_SIZE.
_MIN_RANK_TO_SKETCH_RATIO = 6
# The minimum width at which a triangular product is split into panels, and the number of panels.
_MIN_TRIANGULAR_MATMUL_WIDTH = 256
_TRIANGULAR_PANEL_COUNT = 4


def is_large_factorization(n_rows: int, n_params: int, is_coupled: bool) -> bool:
    """Return True if factorizing one block costs enough to justify a lower precision."""
    is_wide = not is_coupled and n_params >= _MIN_WIDE_PARAM_COUNT
    return n_rows * n_params**2 > (_MIN_WIDE_FLOAT32_COST if is_wide else MIN_FLOAT32_COST)


class PrimalFactorization:
    """``H⁻¹ = Rᵀ R`` on the P free parameters of one output, or of one softmax.

    R is `inverse_root`, (rank, P). It is the inverse of a Cholesky factor, computed in float32
    if `precision` permits and otherwise in float64. If H is ill-conditioned or singular, R
    comes from an eigendecomposition instead.
    """

    inverse_root: Array

    def __init__(self, hessian: Hessian, precision: Precision) -> None:
        self.hessian = hessian
        n_params = hessian.n_free_params
        check_array_size((n_params, n_params), "The Hessian", "Use solver='cg'.")
        # The indices of the free parameters among this block's flattened parameters.
        self.free_indices: RowIndexer = (
            slice(None) if hessian.free_mask is None else np.flatnonzero(hessian.free_mask)
        )
        self.is_singular = False
        self.explicit_inverse: Array | None = None

        is_float32 = False
        if precision == "single":
            is_float32 = self._try_cholesky_factorization(np.float32)
        elif precision == "checked" and is_large_factorization(
            hessian.design.n, n_params, hessian.is_coupled
        ):
            is_float32 = (
                self._try_cholesky_factorization(np.float32) and self._is_test_solve_accurate()
            )
        if not is_float32 and not self._try_cholesky_factorization(np.float64):
            self._factorize_ill_conditioned()
        self.apply_cost = 0.5 * self.inverse_root.itemsize * n_params**2
        # One product instead of two. The loss of precision is acceptable for a preconditioner.
        if precision == "single" and is_float32 and n_params <= _MAX_EXPLICIT_INVERSE_SIZE:
            self.explicit_inverse = self.inverse_root.T @ self.inverse_root

    def __call__(self, B: Array) -> Array:
        """Compute ``H⁻¹ B``, (m, K, p), with zeros for the parameters that are not free."""
        rhs = B.reshape(-1, self.hessian.n_distinct_outputs * B.shape[-1])[:, self.free_indices]
        # Rescaled so that float32 neither overflows nor flushes to zero.
        scale = np.abs(rhs).max(axis=1, keepdims=True, initial=TINY)
        rhs = (rhs / scale).astype(self.inverse_root.dtype, copy=False)
        if self.explicit_inverse is None:
            solution = rhs @ self.inverse_root.T @ self.inverse_root
        else:
            solution = rhs @ self.explicit_inverse
        return self._scatter_free_params(solution * scale).reshape(B.shape)

    def compute_inverse_hessian_form(self, design: DesignMatrix | None) -> Array:
        """Compute ``L_kj = (R_k z) · (R_j z)`` for each row z of `design`, (n, K, K).

        R_k is the block of columns of R for output k. If `design` is None, the training rows
        are used.
        """
        design = (design or self.hessian.design).astype(self.inverse_root.dtype)
        K = self.hessian.n_distinct_outputs
        column_indices, free_mask = find_active_columns(self.hessian)
        panels = self._split_root_by_output(free_mask)
        forms = np.empty((design.n, K, K))
        for batch in generate_batches(
            design.n, K * len(self.inverse_root) + len(column_indices), max_mib=16 * min(K, 8)
        ):
            Z = design.extract_submatrix(batch, column_indices, self.inverse_root.dtype)
            if K == 1:
                whitened = _matmul_upper_triangular(Z, panels[0])
                forms[batch, 0, 0] = np.einsum("nr,nr->n", whitened, whitened)
            else:
                forms[batch] = _compute_cross_output_products(Z, panels)
        return forms

    def try_sketch_inverse_hessian_form(self) -> InverseHessianForm | None:
        """Estimate ``L = ‖R z‖²`` as the mean of ``(sᵀ R z)²`` over Rademacher vectors s.

        With S such vectors, the relative standard error is at most ``√(2 / S)``
        (Hutchinson, 1989). Rows whose hat value error would exceed `_MAX_SKETCH_HAT_ERROR` are
        computed exactly. Returns None unless the factor is large, float32 and for a single
        output.
        """
        rank = len(self.inverse_root)
        is_large = (
            self.inverse_root.dtype == np.float32
            and rank >= _MIN_RANK_TO_SKETCH_RATIO * _SKETCH_SIZE
        )
        if self.hessian.is_coupled or not is_large:
            return None
        design = self.hessian.design.float32_copy
        rng = np.random.default_rng(0)
        signs = rng.choice(np.array([-1, 1], np.float32), (_SKETCH_SIZE, rank))
        products = design.matmul(self._scatter_free_params(signs @ self.inverse_root))[:, 0]
        forms = np.einsum("sn,sn->n", products, products).astype(np.float64) / _SKETCH_SIZE
        relative_error = np.full(design.n, (2 / _SKETCH_SIZE) ** 0.5)

        # A Newton step's relative error is about the absolute error of its hat value.
        hat_error = relative_error * forms * np.abs(self.hessian.pointwise_hessian.diagonal_term[0])
        exact_indices = np.flatnonzero(hat_error > _MAX_SKETCH_HAT_ERROR)
        forms[exact_indices] = self.compute_inverse_hessian_form(design.select_rows(exact_indices))[
            :, 0, 0
        ]
        relative_error[exact_indices] = 0
        return InverseHessianForm(forms[None], relative_error)

    def _scatter_free_params(self, free_values: Array) -> Array:
        """Insert zeros for the parameters outside `free_mask`: (m, P) to (m, K, p)."""
        if self.hessian.free_mask is None:
            return free_values.reshape(-1, *self.hessian.shape)
        params = np.zeros((len(free_values), *self.hessian.shape), free_values.dtype)
        params[:, self.hessian.free_mask] = free_values
        return params

    def _split_root_by_output(self, free_mask: Array) -> list[Array]:
        """Return each output's R_kᵀ over all active columns, without its leading zero columns."""
        panels = []
        offsets = np.cumsum(free_mask.sum(axis=1))
        for is_free, output_root in zip(
            free_mask, np.split(self.inverse_root, offsets[:-1], axis=1), strict=True
        ):
            first_nonzero = int(output_root.any(axis=1).argmax()) if output_root.size else 0
            panel = np.zeros((len(is_free), len(output_root) - first_nonzero), output_root.dtype)
            panel[is_free] = output_root[first_nonzero:].T
            panels.append(panel)
        return panels

    def _build_equilibrated_hessian(self, dtype: Any) -> tuple[Array, Array]:
        """Return ``S H S`` and the diagonal of ``S = diag(H)^(−½)``, zero where H's is zero."""
        H = build_dense_hessian(self.hessian, dtype)
        if (H.diagonal() < 0).any():
            raise _make_nonconvex_error()
        scale = np.sqrt(safe_divide(1.0, H.diagonal()))
        H *= scale
        H *= scale[:, None]
        np.fill_diagonal(H, 1)
        return H, scale

    def _try_cholesky_factorization(self, dtype: Any) -> bool:
        """Set `inverse_root` and return True, or return False if H is too ill-conditioned."""
        H, scale = self._build_equilibrated_hessian(dtype)
        if dtype == np.float32 and self._is_well_conditioned(scale):
            H = H.astype(dtype, copy=False)
        inverse_root = compute_inverse_cholesky(H)
        if inverse_root is None:
            return False
        # The largest eigenvalue is at least 1, and the smallest about 1 / max diag(H⁻¹).
        condition_estimate = np.einsum("ij,ij->j", inverse_root, inverse_root).max(initial=0)
        if condition_estimate > _MAX_CONDITION_NUMBER:
            return False
        inverse_root *= scale
        self.inverse_root = inverse_root.astype(dtype, copy=False)
        self.is_singular = not scale.all()
        return True

    def _is_well_conditioned(self, scale: Array) -> bool:
        """Return True if the L2 penalty bounds the eigenvalues of ``S H S`` well above zero."""
        hessian = self.hessian
        if hessian.is_coupled or hessian.free_mask is not None:
            return False
        penalty_fractions = (hessian.l2[0] * scale**2)[: hessian.design.d]
        return bool((penalty_fractions >= _MIN_FLOAT32_PENALTY_FRACTION).all())

    def _is_test_solve_accurate(self) -> bool:
        """Return True if the relative H-norm error of a random solve is within tolerance.

        With the float64 residual ``r = b − H x``, the test is
        ``rᵀ H⁻¹ r < _MAX_FLOAT32_SOLVE_ERROR² xᵀ b``.
        """
        hessian = self.hessian
        noise = np.random.default_rng(0).standard_normal((1, len(self.inverse_root)))
        # Scale b like the columns, so that all of them contribute to the error.
        b = hessian.project_to_free_subspace(
            self._scatter_free_params(safe_divide(noise, np.abs(self.inverse_root.diagonal())))
        )
        x = hessian.project_to_free_subspace(self(b))
        residual = b - hessian.compute_hvp(x)
        squared_error = compute_batched_dot(residual, self(residual))
        return bool(squared_error < _MAX_FLOAT32_SOLVE_ERROR**2 * compute_batched_dot(x, b))

    def _factorize_ill_conditioned(self) -> None:
        """Set `inverse_root` by two passes of eigendecomposition.

        The first pass yields an approximate inverse root V. The second computes
        ``V H Vᵀ = U Λ Uᵀ`` from the rows themselves, and sets ``R = Λ^(−½) Uᵀ V``. That
        recovers the precision lost by forming ``Zᵀ D Z``, and so distinguishes small singular
        values from exact zeros. Null directions are omitted from R.
        """
        approximate_root = self._compute_approximate_inverse_root()
        eigenvalues, eigenvectors = eigh(self._compute_projected_hessian(approximate_root))
        directions = eigenvectors.T @ approximate_root
        is_nonnull = eigenvalues > _NULL_EIGENVALUE_THRESHOLD
        self.inverse_root = directions[is_nonnull] / np.sqrt(eigenvalues[is_nonnull, None])

        hessian = self.hessian
        n_shifts = 0 if hessian.sum_to_zero_mask is None else hessian.sum_to_zero_mask.sum()
        self.is_singular = len(self.inverse_root) < hessian.n_free_params - n_shifts
        if not is_nonnull.all() and hessian.min_norm_mask is not None:
            # Add null-space components to each row of R to minimise its norm on `min_norm_mask`.
            column_indices, free_mask = find_active_columns(hessian)
            norm_mask = np.broadcast_to(hessian.min_norm_mask[column_indices], free_mask.shape)[
                free_mask
            ]
            null_basis = np.linalg.qr(directions[~is_nonnull].T)[0].T
            self.inverse_root -= (
                (self.inverse_root * norm_mask)
                @ np.linalg.pinv(null_basis * norm_mask)
                @ null_basis
            )

    def _compute_approximate_inverse_root(self) -> Array:
        """Compute ``Λ^(−½) Uᵀ S`` from ``S H S = U Λ Uᵀ``, with Λ clipped at its rounding error."""
        H, scale = self._build_equilibrated_hessian(np.float64)
        nonzero_indices = np.flatnonzero(scale)
        eigenvalues, eigenvectors = eigh(H[np.ix_(nonzero_indices, nonzero_indices)])
        if eigenvalues[0] < _NEGATIVE_EIGENVALUE_THRESHOLD * eigenvalues[-1]:
            raise _make_nonconvex_error()
        floored = np.maximum(eigenvalues, _EIGENVALUE_RTOL * eigenvalues[-1])
        inverse_root = np.zeros((len(nonzero_indices), len(H)))
        inverse_root[:, nonzero_indices] = (eigenvectors / np.sqrt(floored)).T * scale[
            nonzero_indices
        ]
        return inverse_root

    def _compute_projected_hessian(self, directions: Array) -> Array:
        """Compute ``V H Vᵀ``, (r, r), for `directions` V, (r, P), without forming H."""
        column_indices, free_mask = find_active_columns(self.hessian)
        hessian = self.hessian.select_columns(column_indices)
        design = hessian.design
        pointwise_hessian = hessian.pointwise_hessian
        projected = np.empty((len(directions), len(directions)))
        for batch in generate_batches(len(directions), 4 * len(free_mask) * (design.p + design.n)):
            V = np.zeros((len(directions[batch]), *free_mask.shape))
            V[:, free_mask] = directions[batch]
            raw_deltas = pointwise_hessian.remove_common_shift(design.matmul(V))
            hvps = design.rmatmul(pointwise_hessian @ raw_deltas) + hessian.l2 * V
            projected[batch] = hvps[:, free_mask] @ directions.T
        return (projected + projected.T) / 2


def _compute_cross_output_products(Z: Matrix, root_panels: list[Array]) -> Array:
    """Compute each row's ``(R_k z) · (R_j z)`` for all pairs of outputs, (n, K, K)."""
    rank = max(panel.shape[1] for panel in root_panels)
    whitened = np.zeros((Z.shape[0], len(root_panels), rank), Z.dtype)
    for k, panel in enumerate(root_panels):
        # Right-align the panels, which omit different numbers of leading zero columns.
        whitened[:, k, rank - panel.shape[1] :] = Z @ panel
    return whitened @ whitened.swapaxes(1, 2)


def _matmul_upper_triangular(A: Matrix, U: Array) -> Array:
    """Compute ``A U`` by column panels, skipping the trailing zero rows of each panel of U."""
    if sparse.issparse(A) or U.shape[1] < _MIN_TRIANGULAR_MATMUL_WIDTH:
        return A @ U
    result = np.empty((len(A), U.shape[1]), U.dtype)
    for panel in generate_even_slices(U.shape[1], _TRIANGULAR_PANEL_COUNT):
        trailing_zeros = int(U[::-1, panel].any(axis=1).argmax())
        n_nonzero_rows = len(U) - trailing_zeros
        np.matmul(A[:, :n_nonzero_rows], U[:n_nonzero_rows, panel], out=result[:, panel])
    return result


def _make_nonconvex_error() -> ValueError:
    return ValueError(
        "The objective is not convex around this fit, since its Hessian has a negative "
        "eigenvalue. Increase alpha, or use link='log' with a power from 1 to 2."
    )
