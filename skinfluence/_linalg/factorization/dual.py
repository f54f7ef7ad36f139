"""The n × n dual factorization of one output's Hessian, for wide data and kernel models."""

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._utils.memory import generate_batches
from ..._utils.typing import Array
from .dense import Precision, add_to_diagonal, compute_inverse_cholesky

# The Woodbury identity suffers cancellation when the penalty is tiny. These are heuristic upper
# limits on trace(Xᵀ D X) / l2, for float64 and for float32.
_MAX_TRACE_RATIO = 1e7
_MAX_TRACE_RATIO_FLOAT32 = 1e4


def should_use_dual_factorization(hessian: Hessian) -> bool:
    """Return True if a `DualFactorization` is applicable, and cheaper than a primal one.

    It requires an uncoupled output, no L1 active set, non-negative curvature, and a uniform L2
    penalty that satisfies `_MAX_TRACE_RATIO`. It is cheaper if n < d, or if the kernel matrix
    is precomputed and n ≤ 2d.
    """
    design = hessian.design
    if hessian.is_coupled or hessian.free_mask is not None:
        return False
    is_nearly_square = design.precomputed_kernel is not None and 2 * design.d >= design.n
    if not (is_nearly_square or design.n < design.d):
        return False
    l2 = hessian.l2[0]
    D = hessian.pointwise_hessian.diagonal_term[0]
    is_penalty_uniform = (l2[: design.d] == l2[0]).all()
    return bool(
        is_penalty_uniform
        and D.min() >= 0
        and D @ design.squared_row_norms < _MAX_TRACE_RATIO * l2[0]
    )


class DualFactorization:
    """H⁻¹ through the Woodbury identity, for one output with the same penalty λ on all of X.

    Without an intercept, ``H = Xᵀ D X + λ I``. With ``S = √(D / λ)`` and the n × n matrix
    ``B = I + S X Xᵀ S``,

        H⁻¹ = (I − Xᵀ M X) / λ,   where M = S B⁻¹ S.

    The `inverse_root` R has ``B⁻¹ = Rᵀ R``. An intercept is eliminated by its Schur complement.
    """

    is_singular = False

    def __init__(self, hessian: Hessian, precision: Precision) -> None:
        self.hessian = hessian
        self.design = design = hessian.design
        self.l2 = hessian.l2[0, 0]
        D = hessian.pointwise_hessian.diagonal_term[0]
        is_float32_safe = D @ design.squared_row_norms < _MAX_TRACE_RATIO_FLOAT32 * self.l2
        dtype = np.float32 if precision == "single" and is_float32_safe else np.float64
        # A floor far below the penalty keeps the form, hat / D, defined.
        min_curvature = np.finfo(dtype).eps ** 0.6 * self.l2 / (design.squared_row_norms.max() or 1)
        self.D = np.maximum(D, min_curvature)
        self.S = np.sqrt(self.D / self.l2)

        B = np.multiply(design.linear_kernel, self.S, dtype=dtype)
        B *= self.S[:, None].astype(dtype)
        add_to_diagonal(B, 1)
        inverse_root = compute_inverse_cholesky(B)
        assert inverse_root is not None
        self.inverse_root = inverse_root
        self.apply_cost = inverse_root.itemsize * design.n**2 / 2 + 2 * design.matvec_cost

        # The ridge regression of the intercept's column on X: its residual times D, and its
        # coefficients. The Schur complement is the intercept's remaining curvature.
        self.intercept_residual = self._apply_woodbury_core(np.ones(design.n)) * self.l2
        self.intercept_regression_coef = self.intercept_residual @ design.X / self.l2
        self.schur_complement = np.inf
        if design.has_intercept:
            self.schur_complement = self.intercept_residual.sum() + hessian.l2[0, -1]

    def __call__(self, B: Array) -> Array:
        """Compute ``H⁻¹ B``, with the shape of B, (..., p)."""
        X = self.design.X
        d = self.design.d
        rhs = B.reshape(-1, self.design.p)
        coef = rhs[:, :d]
        solution = np.empty(rhs.shape)
        solution[:, :d] = (coef - self._apply_woodbury_core(coef @ X.T) @ X) / self.l2
        if self.design.has_intercept:
            solution[:, d] = (
                rhs[:, d] - coef @ self.intercept_regression_coef
            ) / self.schur_complement
            solution[:, :d] -= solution[:, d:] * self.intercept_regression_coef
        return solution.reshape(B.shape)

    def compute_inverse_hessian_form(self, design: DesignMatrix | None) -> Array:
        """Compute ``zᵀ H⁻¹ z`` for `design`, or for the training rows if None, (n, 1, 1).

        For the training rows this is ``(1 − diag(B⁻¹)) / D`` plus the intercept's term, which
        needs no solves.
        """
        if design is None:
            hat_values = 1 - np.einsum(
                "ij,ij->j", self.inverse_root, self.inverse_root, dtype=np.float64
            )
            intercept_term = (self.intercept_residual / self.D) ** 2 / self.schur_complement
            values = hat_values / self.D + intercept_term
        else:
            dense_batches = (
                design.select_rows(batch).to_dense()
                for batch in generate_batches(design.n, 4 * design.p)
            )
            values = np.concatenate([(self(Z) * Z).sum(axis=1) for Z in dense_batches])
        return values[:, None, None]

    def try_sketch_inverse_hessian_form(self) -> None:
        """Return None, since the exact forms have negligible cost."""
        return None

    def _apply_woodbury_core(self, F: Array) -> Array:
        """Compute ``F M`` with ``M = S B⁻¹ S``, for F of shape (..., n)."""
        return (
            (F * self.S).astype(self.inverse_root.dtype)
            @ self.inverse_root.T
            @ self.inverse_root
            * self.S
        )
