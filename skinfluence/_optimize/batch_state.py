"""Predictions and gradients of a batch of objectives, relative to a common initial state.

Objective j of the batch is at ``θ₀ + Δθ_j``. With row weights w, pointwise loss derivative ℓ′ and
L2 penalty l2, and with a subscript 0 for the initial state, its gradient is

    ∇J_j = ∇J₀ + (l2_j − l2₀) θ₀ + l2_j Δθ_j + Zᵀ (w_j ℓ′(raw_j) − w₀ ℓ′(raw₀)).

Only differences from the initial state are computed, so a small Δθ stays accurate in float32.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._objective.objective import ObjectiveBatch
from .._utils.arrays import compute_batched_dot, expand_batch_dims, select_outputs
from .._utils.typing import Array, IndexArray, RowIndexer


@dataclass(frozen=True, eq=False)
class InitialState:
    """The initial point of all objectives in a batch. Its `gradient` is treated as exact."""

    # (K, p) and (K, n)
    theta: Array
    raw_prediction: Array
    # The row weights and the L2 penalty for which `gradient` was computed.
    weights: Array
    l2: Array
    gradient: Array
    # With an L1 term, the reciprocal of the Hessian's diagonal, which normalizes the subgradients.
    inverse_diagonal: Array | None = None

    def select_outputs(self, output_slice: slice) -> "InitialState":
        """Restrict to `output_slice`. The objective must have no L1 term."""
        arrays = self.theta, self.raw_prediction, self.weights, self.l2, self.gradient
        return InitialState(*(select_outputs(array, output_slice) for array in arrays))

    def select_rows(self, row_indices: RowIndexer) -> "InitialState":
        return replace(
            self,
            raw_prediction=self.raw_prediction[:, row_indices],
            weights=self.weights[:, row_indices],
        )

    def select_columns(self, column_indices: IndexArray) -> "InitialState":
        """Restrict an L1 objective's state to `column_indices`. Other parameters must be zero."""
        assert self.inverse_diagonal is not None
        return replace(
            self,
            theta=self.theta[:, column_indices],
            l2=self.l2[:, column_indices],
            gradient=self.gradient[:, column_indices],
            inverse_diagonal=self.inverse_diagonal[:, column_indices],
        )


class BatchState:
    """The current iterate of each of m objectives."""

    # (m, K, p): Δθ, and the terms of the gradient that do not depend on it.
    param_deltas: Array
    constant_gradient: Array
    # (m, K, n): the raw predictions, and the change in the pointwise gradients.
    raw_prediction: Array
    pointwise_gradient_delta: Array
    # (m,): the directional derivative φ′(0) along the warm start. Unset without one, or with L1.
    warm_start_slope: Array

    def __init__(
        self,
        batch: ObjectiveBatch,
        initial_state: InitialState,
        initial_deltas: Array | None,
        dtype: Any,
    ):
        """Initialize each objective at `initial_state`, plus its `initial_deltas` if acceptable.

        `initial_deltas` is a warm start for Δθ, (m, K, p). All state arrays have the given `dtype`.
        """
        constant_gradient = (
            initial_state.gradient + (batch.l2 - initial_state.l2) * initial_state.theta
        )
        self.batch = batch.astype(dtype)
        raw_prediction = initial_state.raw_prediction.astype(dtype, copy=False)
        loss_gradient = batch.loss.compute_gradient(self.batch.y, raw_prediction)
        self.initial_pointwise_gradient = (
            initial_state.weights.astype(dtype, copy=False) * loss_gradient
        )

        if batch.shift is None:
            self.raw_prediction = np.broadcast_to(
                raw_prediction, (len(batch), *raw_prediction.shape)
            )
        else:
            # A refitted scaler subtracts a constant from every row.
            shift_offset = batch.compute_shift_offset(initial_state.theta).astype(dtype)
            self.raw_prediction = raw_prediction - shift_offset
            loss_gradient = batch.loss.compute_gradient(self.batch.y, self.raw_prediction)
            gradient_sum = self.initial_pointwise_gradient.sum(axis=-1, keepdims=True)
            constant_gradient = constant_gradient - batch.shift[:, None] * gradient_sum
        shape = len(batch), *initial_state.theta.shape
        self.constant_gradient = np.broadcast_to(constant_gradient.astype(dtype), shape)

        if initial_deltas is None:
            self.param_deltas = np.zeros(shape, dtype)
            self.pointwise_gradient_delta = self.compute_pointwise_gradient_delta(
                self.raw_prediction, slice(None)
            )
        else:
            self._apply_acceptable_initial_deltas(initial_deltas, loss_gradient)

    def compute_gradient(self) -> Array:
        """Compute the gradient of the smooth part (without the L1 term), (m, K, p)."""
        gradient = self.batch.l2 * self.param_deltas
        gradient += self.batch.rmatmul(self.pointwise_gradient_delta)
        gradient += self.constant_gradient
        return gradient

    def compute_pointwise_gradient_delta(
        self, raw_prediction: Array, objective_indices: Array | slice
    ) -> Array:
        """Compute ``w ℓ′(raw) − w₀ ℓ′(raw₀)``, (r, K, n). It is not finite outside ℓ's domain."""
        with np.errstate(all="ignore"):
            gradient_delta = self.batch.loss.compute_gradient(self.batch.y, raw_prediction)
            gradient_delta *= self.batch.weights[objective_indices]
            gradient_delta -= self.initial_pointwise_gradient
        return gradient_delta

    def retain_objectives(self, keep_mask: Array) -> None:
        """Discard the objectives where `keep_mask` is False."""
        self.batch = self.batch[keep_mask]
        self.param_deltas = self.param_deltas[keep_mask]
        self.constant_gradient = self.constant_gradient[keep_mask]
        self.raw_prediction = self.raw_prediction[keep_mask]
        self.pointwise_gradient_delta = self.pointwise_gradient_delta[keep_mask]

    def _apply_acceptable_initial_deltas(
        self, initial_deltas: Array, initial_loss_gradient: Array
    ) -> None:
        """Set `param_deltas` to `initial_deltas`, or to zero where that warm start is rejected.

        A warm start is rejected if it leaves the loss's domain or, without an L1 term, if the
        directional derivative along it satisfies ``φ′(1) > −φ′(0)``. The preconditioner is
        ineffective that far from the initial point.
        """
        batch = self.batch
        initial_raw_prediction = self.raw_prediction
        raw_delta = batch.matmul(initial_deltas)
        self.raw_prediction = initial_raw_prediction + raw_delta
        self.pointwise_gradient_delta = self.compute_pointwise_gradient_delta(
            self.raw_prediction, slice(None)
        )
        with np.errstate(all="ignore"):
            slope_after = compute_batched_dot(self.pointwise_gradient_delta, raw_delta)
            slope_after += compute_batched_dot(
                self.constant_gradient + batch.l2 * initial_deltas, initial_deltas
            )
            is_rejected = ~np.isfinite(slope_after)
            if batch.l1 is None:
                initial_gradient_delta = (
                    batch.weights * initial_loss_gradient - self.initial_pointwise_gradient
                )
                self.warm_start_slope = compute_batched_dot(
                    initial_gradient_delta, raw_delta
                ) + compute_batched_dot(self.constant_gradient, initial_deltas)
                is_rejected |= slope_after > -self.warm_start_slope
        if is_rejected.any():
            self.raw_prediction[is_rejected] = initial_raw_prediction[is_rejected]
            self.pointwise_gradient_delta[is_rejected] = self.compute_pointwise_gradient_delta(
                self.raw_prediction[is_rejected], is_rejected
            )
        self.param_deltas = np.where(expand_batch_dims(is_rejected), 0, initial_deltas).astype(
            self.constant_gradient.dtype
        )
