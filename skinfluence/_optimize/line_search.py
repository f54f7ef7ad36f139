"""A derivative-only line search for a batch of convex objectives.

Along a direction d, let ``φ(t) = J(θ + t d)``. Differences of φ suffer from cancellation near an
optimum, so a step length is tested by the relative slope ``φ′(t) / |φ′(0)|``, which rises from −1
through 0. Accepting it near 0 is the strong Wolfe curvature condition (Nocedal and Wright, 2006,
3.1). Each trial updates only the raw predictions, and needs no product with the design matrix.
"""

import numpy as np

from .._utils.arrays import compute_batched_dot, expand_batch_dims
from .._utils.typing import Array
from .batch_state import BatchState

# The interval of accepted relative slopes.
_MIN_RELATIVE_SLOPE = -0.3
_MAX_RELATIVE_SLOPE = 0.2
# A trial length is clipped to these fractions of its bracket. Without an upper bound, the length
# grows by a factor of at most 1 / _MIN_BRACKET_FRACTION.
_MIN_BRACKET_FRACTION = 0.03
_MAX_BRACKET_FRACTION = 0.9
_MAX_TRIALS = 40


def run_line_search(
    state: BatchState, direction: Array, decrement: Array, max_length: Array
) -> Array:
    """Find each objective's step length, (m,), by a safeguarded secant method.

    `direction` is (m, K, p). `decrement`, which is ``−φ′(0)``, and `max_length` are (m,). The
    `raw_prediction` and `pointwise_gradient_delta` of `state` are updated to the returned lengths;
    its `param_deltas` are not. The length is zero where an objective is unbounded below.
    """
    line_function = _LineFunction(state, direction, decrement)
    step_length = np.minimum(1.0, max_length)
    state.raw_prediction, state.pointwise_gradient_delta, slope = (
        line_function.evaluate_step_length(step_length, slice(None))
    )
    bracket = _Bracket(len(step_length))
    for _ in range(_MAX_TRIALS):
        is_too_short = (slope < _MIN_RELATIVE_SLOPE) & (step_length < max_length)
        is_too_long = slope > _MAX_RELATIVE_SLOPE
        retry_indices = np.flatnonzero(is_too_short | is_too_long)
        if not len(retry_indices):
            return step_length
        bracket.update_bounds(step_length, slope, is_too_short, is_too_long)
        step_length[retry_indices] = np.minimum(
            bracket.compute_secant_root(retry_indices), max_length[retry_indices]
        )
        (
            state.raw_prediction[retry_indices],
            state.pointwise_gradient_delta[retry_indices],
            slope[retry_indices],
        ) = line_function.evaluate_step_length(step_length[retry_indices], retry_indices)

    unbounded_indices = np.flatnonzero(is_too_short & np.isinf(bracket.high))
    step_length[unbounded_indices] = 0
    state.raw_prediction[unbounded_indices] = line_function.initial_raw_prediction[
        unbounded_indices
    ]
    state.pointwise_gradient_delta[unbounded_indices] = state.compute_pointwise_gradient_delta(
        line_function.initial_raw_prediction[unbounded_indices], unbounded_indices
    )
    return step_length


class _LineFunction:
    """``φ′(t) = φ′(0) + (g(t) − g(0)) · Z d + t dᵀ l2 d``, for pointwise gradients g."""

    def __init__(self, state: BatchState, direction: Array, decrement: Array) -> None:
        self.state = state
        self.decrement = decrement
        self.initial_raw_prediction = state.raw_prediction
        self.raw_direction = state.batch.matmul(direction)
        self.slope_offset = -decrement - compute_batched_dot(
            state.pointwise_gradient_delta, self.raw_direction
        )
        self.penalty_curvature = compute_batched_dot(direction, state.batch.l2 * direction)

    def evaluate_step_length(
        self, step_length: Array, objective_indices: Array | slice
    ) -> tuple[Array, Array, Array]:
        """Return the raw predictions, pointwise gradient deltas and relative slopes.

        The first two are (r, K, n) and the last is (r,), for the r objectives selected by
        `objective_indices`, each at its `step_length`.
        """
        raw_direction = self.raw_direction[objective_indices]
        raw_prediction = expand_batch_dims(step_length).astype(raw_direction.dtype) * raw_direction
        raw_prediction += self.initial_raw_prediction[objective_indices]
        gradient_delta = self.state.compute_pointwise_gradient_delta(
            raw_prediction, objective_indices
        )
        with np.errstate(all="ignore"):
            slope = (
                compute_batched_dot(gradient_delta, raw_direction)
                + self.slope_offset[objective_indices]
            )
            slope += step_length * self.penalty_curvature[objective_indices]
            slope /= self.decrement[objective_indices]
        # Outside the loss's domain, an infinite slope marks the step as too long.
        return raw_prediction, gradient_delta, np.where(np.isfinite(slope), slope, np.inf)


class _Bracket:
    """Lower and upper bounds on each objective's step length, with their relative slopes."""

    def __init__(self, n_objectives: int) -> None:
        self.low = np.zeros(n_objectives)
        self.low_slope = np.full(n_objectives, -1.0)
        self.high = np.full(n_objectives, np.inf)
        self.high_slope = np.full(n_objectives, np.inf)

    def update_bounds(
        self, step_length: Array, relative_slope: Array, is_too_short: Array, is_too_long: Array
    ) -> None:
        self.low[is_too_short] = step_length[is_too_short]
        self.low_slope[is_too_short] = relative_slope[is_too_short]
        self.high[is_too_long] = step_length[is_too_long]
        self.high_slope[is_too_long] = relative_slope[is_too_long]

    def compute_secant_root(self, objective_indices: Array) -> Array:
        """Return the safeguarded root of the slope's secant through `low` and `high`.

        Where `high` is infinite, the secant passes through the lengths 0 and `low`.
        """
        low = self.low[objective_indices]
        high = self.high[objective_indices]
        low_slope = self.low_slope[objective_indices]
        extrapolated = low / np.maximum(1 + low_slope, _MIN_BRACKET_FRACTION)
        with np.errstate(invalid="ignore"):
            bracket_fraction = low_slope / (low_slope - self.high_slope[objective_indices])
            interpolated = low + (high - low) * np.clip(
                bracket_fraction, _MIN_BRACKET_FRACTION, _MAX_BRACKET_FRACTION
            )
        return np.where(np.isinf(high), extrapolated, interpolated)
