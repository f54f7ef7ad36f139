"""Orthant-wise L-BFGS (OWL-QN; Andrew and Gao, 2007), for objectives with an L1 penalty.

Within one orthant the L1 term is linear, so L-BFGS applies, with the minimum-norm subgradient in
place of the gradient. Unlike in the paper, a step stops where the first parameter reaches zero. The
predictions are thus linear in the step length, and trials need no product with the design matrix.
"""

from typing import Any

import numpy as np

from .._objective.objective import ObjectiveBatch, compute_min_norm_subgradient
from .._utils.arrays import compute_batched_dot, expand_batch_dims
from .._utils.typing import Array
from .batch_state import InitialState
from .lbfgs import HISTORY_SIZE, Lbfgs, LbfgsHistory, Preconditioner, SearchDirection

# Heuristic: a parameter leaves zero only if its coordinate decrement is at least this fraction of
# the largest. Releasing all with a small decrement would zigzag, as most return to zero.
_MIN_RELEASE_DECREASE_FRACTION = 0.25
# Fraction of `inverse_diagonal` added to the preconditioner for initially non-zero parameters.
_COLLINEAR_DIAGONAL_FRACTION = 1e-4
# Parameters whose zero crossings agree to this relative tolerance reach zero in the same step.
_ZERO_CROSSING_TIE_TOL = 1e-12


class OwlQn(Lbfgs):
    # A final step without a line search could cross a non-differentiable point.
    is_final_full_step_safe = False

    def __init__(
        self,
        batch: ObjectiveBatch,
        initial_state: InitialState,
        preconditioner: Preconditioner,
        initial_deltas: Array | None = None,
        rhs: Array | None = None,
        dtype: Any = np.float64,
    ) -> None:
        super().__init__(batch, initial_state, preconditioner, initial_deltas, rhs, dtype)
        assert batch.l1 is not None and initial_state.inverse_diagonal is not None
        self.history = LbfgsHistory(HISTORY_SIZE)
        self.inverse_diagonal = initial_state.inverse_diagonal
        # The preconditioner does not cover the parameters that start at zero, so they use the
        # inverse diagonal. The others get a small fraction of it, since the L1 term can have a
        # non-zero slope along collinear columns.
        diagonal_fraction = np.where(initial_state.theta == 0, 1, _COLLINEAR_DIAGONAL_FRACTION)
        self.preconditioner_diagonal = np.where(
            batch.l1[0] > 0, initial_state.inverse_diagonal * diagonal_fraction, 0
        )

    @property
    def l1(self) -> Array:
        """The L1 penalties of the active objectives, (1 or m, 1 or K, p)."""
        assert self.state.batch.l1 is not None
        return self.state.batch.l1

    def compute_search_direction(self) -> SearchDirection:
        """Compute the quasi-Newton direction within the current orthant.

        The two-loop recursion is applied to the minimum-norm subgradient, on the parameters that
        are non-zero, unpenalized or released from zero.
        """
        theta = self.initial_state.theta + self.state.param_deltas
        is_zero = (theta == 0) & (self.l1 > 0)
        subgradient = compute_min_norm_subgradient(theta, self.gradient, self.l1)
        # Twice the decrease in the objective from optimizing each parameter alone.
        coordinate_decrements = subgradient**2 * self.inverse_diagonal
        stays_zero = is_zero & (
            coordinate_decrements
            < _MIN_RELEASE_DECREASE_FRACTION * coordinate_decrements.max(axis=(1, 2), keepdims=True)
        )
        subgradient[stays_zero] = 0

        free_mask = ~is_zero | (subgradient != 0)
        direction = self.history.compute_two_loop_direction(
            subgradient, self._apply_augmented_preconditioner, self.gamma, free_mask
        )
        # A parameter may leave zero only in the direction of its negative subgradient.
        direction[is_zero & (direction * subgradient > 0)] = 0
        return SearchDirection(
            direction,
            -compute_batched_dot(subgradient, direction),
            coordinate_decrements.sum(axis=(1, 2)),
        )

    def take_line_search_step(self, direction: Array, decrement: Array) -> None:
        """Search up to the orthant's boundary, and set parameters that reach it to exactly zero."""
        theta = self.initial_state.theta + self.state.param_deltas
        is_shrinking = (theta * direction < 0) & (self.l1 > 0)
        length_to_zero = np.full(theta.shape, np.inf)
        np.divide(-theta, direction, out=length_to_zero, where=is_shrinking)
        max_length = length_to_zero.min(axis=(1, 2))

        step_length = self.find_step_lengths(direction, decrement, max_length)
        param_step = expand_batch_dims(step_length).astype(direction.dtype) * direction
        reached_zero = length_to_zero <= expand_batch_dims(step_length) * (
            1 + _ZERO_CROSSING_TIE_TOL
        )
        param_deltas = np.where(
            reached_zero, -self.initial_state.theta, self.state.param_deltas + param_step
        )
        self.commit_step(param_deltas, param_step, step_length * decrement)
        # The curvature pairs are invalid once a parameter leaves the active set.
        self.history.reset_objectives(step_length == max_length)

    def _apply_augmented_preconditioner(self, B: Array) -> Array:
        return self.preconditioner(B) + B * self.preconditioner_diagonal


def select_quasi_newton_class(batch: ObjectiveBatch) -> type[Lbfgs]:
    """Return `OwlQn` if `batch` has an L1 penalty, and otherwise `Lbfgs`."""
    return Lbfgs if batch.l1 is None else OwlQn
