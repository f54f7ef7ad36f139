"""Preconditioned conjugate gradients (CG) on a batch of right-hand sides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._objective.hessian import Hessian
from .._utils.arrays import compute_batched_dot, expand_batch_dims, safe_divide
from .._utils.typing import Array

# Heuristics: the number of residuals from which the convergence rate is estimated, and its cap.
_CONVERGENCE_RATE_WINDOW = 5
_MAX_CONVERGENCE_RATE = 0.98
# The floor on the data term's fraction of a solution's squared H-norm.
_MIN_DATA_FRACTION = 1e-8


class Solution(NamedTuple):
    """The solutions of a batch of linear systems, with their error estimates."""

    # H⁻¹ B, (m, K, p).
    values: Array
    # The estimated relative error of each solution, in the norm of the Hessian's data term, (m,).
    errors: Array
    n_iter: int


def solve_conjugate_gradient(
    hessian: Hessian,
    B: Array,
    preconditioner: Callable[[Array], Array],
    tol: float,
    max_iter: int | None = None,
) -> Solution:
    """Solve ``H x = b`` for each b in B, (m, K, p), with batched Hessian-vector products.

    Each system stops separately, when its estimated relative error is at most `tol` or after
    `max_iter` iterations. This is flexible CG (Notay, 2000): `preconditioner` may vary between
    iterations, as a LiSSA recursion does.
    """
    if max_iter is None:
        max_iter = max(1000, 10 * min(B[0].size, 1000))
    # Normalise each right-hand side, so that its square neither overflows nor underflows.
    scale = expand_batch_dims(np.abs(B).max(axis=(1, 2), initial=0))
    state = _ConjugateGradientState.from_right_hand_sides(
        hessian.project_to_free_subspace(safe_divide(B, scale)), preconditioner
    )
    values = np.zeros(B.shape)
    errors = np.zeros(len(B))
    active_indices = np.arange(len(B))

    for n_iter in range(max_iter + 1):
        error = state.estimate_relative_error() / np.sqrt(state.compute_data_term_fraction(hessian))
        is_done = (error <= tol) | (n_iter == max_iter)
        if is_done.any():
            values[active_indices[is_done]] = state.x[is_done]
            errors[active_indices[is_done]] = error[is_done]
            if is_done.all():
                break
            active_indices = active_indices[~is_done]
            state = state.select_systems(~is_done)
        state.run_iteration(hessian, preconditioner)
    return Solution(values * scale, errors, n_iter)


@dataclass
class _ConjugateGradientState:
    """The CG state of the m systems that have not converged. M is the preconditioner."""

    # Each (m, K, p).
    x: Array
    residual: Array
    direction: Array
    # Each (m,): xᵀ H x, the last step length α, and the initial and most recent rᵀ M r.
    squared_hessian_norm: Array
    step_length: Array
    initial_squared_residual: Array
    recent_squared_residuals: list[Array]

    @classmethod
    def from_right_hand_sides(
        cls, B: Array, preconditioner: Callable[[Array], Array]
    ) -> "_ConjugateGradientState":
        direction = preconditioner(B)
        squared_residual = np.abs(compute_batched_dot(B, direction))
        return cls(
            np.zeros(B.shape),
            B,
            direction,
            np.zeros(len(B)),
            np.ones(len(B)),
            squared_residual,
            [squared_residual],
        )

    def select_systems(self, keep_mask: Array) -> "_ConjugateGradientState":
        return _ConjugateGradientState(
            self.x[keep_mask],
            self.residual[keep_mask],
            self.direction[keep_mask],
            self.squared_hessian_norm[keep_mask],
            self.step_length[keep_mask],
            self.initial_squared_residual[keep_mask],
            [squared_residual[keep_mask] for squared_residual in self.recent_squared_residuals],
        )

    def run_iteration(self, hessian: Hessian, preconditioner: Callable[[Array], Array]) -> None:
        """Minimise along the direction d, then make the next direction H-conjugate to d.

        α = dᵀr / dᵀHd,   x ← x + α d,   r ← r − α H d,   d ← M r − (rᵀ M H d / dᵀHd) d
        """
        hvp = hessian.compute_hvp(self.direction)
        curvature = compute_batched_dot(self.direction, hvp)
        slope = compute_batched_dot(self.direction, self.residual)
        self.step_length = safe_divide(slope, curvature)
        self.squared_hessian_norm += self.step_length * slope
        self.x += expand_batch_dims(self.step_length) * self.direction
        self.residual -= expand_batch_dims(self.step_length) * hvp

        preconditioned = preconditioner(self.residual)
        squared_residual = np.abs(compute_batched_dot(self.residual, preconditioned))
        self.recent_squared_residuals = [*self.recent_squared_residuals, squared_residual][
            -_CONVERGENCE_RATE_WINDOW:
        ]
        self.direction *= expand_batch_dims(
            -safe_divide(compute_batched_dot(preconditioned, hvp), curvature)
        )
        self.direction += preconditioned

    def estimate_relative_error(self) -> Array:
        """Return the larger of the relative residual and the extrapolated H-norm error, (m,).

        The squared H-norm error is the sum of ``α rᵀ M r`` over all future iterations (Hestenes
        and Stiefel, 1952), which is extrapolated as a geometric series at the recent
        convergence rate. With a weak preconditioner it far exceeds the residual.
        """
        history = self.recent_squared_residuals
        rate = safe_divide(history[-1], history[0]) ** (1 / max(1, len(history) - 1))
        squared_error = (
            np.abs(self.step_length) * history[-1] / (1 - np.minimum(rate, _MAX_CONVERGENCE_RATE))
        )
        residual_ratio = safe_divide(history[-1], self.initial_squared_residual)
        error_ratio = safe_divide(squared_error, self.squared_hessian_norm + squared_error)
        return np.sqrt(np.maximum(residual_ratio, error_ratio))

    def compute_data_term_fraction(self, hessian: Hessian) -> Array:
        """Compute ``1 − xᵀ diag(l2) x / xᵀ H x``, the data term's fraction of the norm, (m,).

        Influences depend only on the data term. On wide data the penalty can dominate the
        H-norm, which would mask a large relative error in them.
        """
        l2 = np.broadcast_to(hessian.l2, self.x.shape[1:])
        penalty_term = np.einsum("mkp,mkp,kp->m", self.x, self.x, l2)
        return np.maximum(
            1 - safe_divide(penalty_term, self.squared_hessian_norm), _MIN_DATA_FRACTION
        )
