"""Refits on a working set of rows or columns, with an optimality check on the others."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..._linalg.inverse import InverseHessianOperator
from ..._objective.objective import ObjectiveBatch
from ..._optimize.batch_state import InitialState
from ..._optimize.lbfgs import BatchMinimizationResult, Preconditioner
from ..._optimize.optimum import Optimum
from ..._optimize.owlqn import select_quasi_newton_class
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, IndexArray

# Heuristic: rows less than this far outside the margin are likely to enter it.
_MAX_MARGIN_DISTANCE = 0.25
# Heuristic: a working set of rows saves time only if it holds less than this fraction of them.
_MAX_WORKING_ROW_FRACTION = 2 / 3
# The initial working set has twice the number of active columns, plus this many.
_EXTRA_WORKING_COLUMN_COUNT = 64


@dataclass(frozen=True, eq=False)
class QuasiNewtonConfig:
    """The settings of a quasi-Newton run."""

    rtol: Array | float
    atol: float
    max_iter: int
    dtype: Any

    def minimize_batch(
        self,
        batch: ObjectiveBatch,
        initial_state: InitialState,
        preconditioner: Preconditioner,
        initial_deltas: Array | None,
        rhs: Array | None = None,
    ) -> BatchMinimizationResult:
        optimizer = select_quasi_newton_class(batch)(
            batch, initial_state, preconditioner, initial_deltas, rhs, self.dtype
        )
        return optimizer.minimize_batch(self.rtol, self.atol, self.max_iter)


def minimize_on_working_rows(
    optimizer_config: QuasiNewtonConfig,
    batch: ObjectiveBatch,
    initial_state: InitialState,
    optimum: Optimum,
    rhs: Array | None,
) -> BatchMinimizationResult:
    """Minimize a margin loss one output at a time, on the rows near that output's margin.

    Rows outside the margin have no gradient or curvature. So without scaler updates, an objective
    that reweights only such rows keeps a delta of zero for that output. `rhs`, (m, K, p), if given,
    holds the right-hand sides of the Newton steps to start from.
    """
    param_deltas = np.zeros((len(batch), *initial_state.theta.shape))
    remaining_decrement = np.zeros(len(batch))
    for k, inverse in enumerate(optimum.inverse.split_independent_blocks() or ()):
        output_slice = slice(k, k + 1)
        output_batch = batch.select_outputs(output_slice)
        output_state = initial_state.select_outputs(output_slice)
        margin_distance = batch.loss.compute_margin_excess(
            output_batch.y, output_state.raw_prediction
        )[0]
        if optimum.objective.scaler_updates is None:
            is_reweighted = (output_batch.weights != output_state.weights)[:, 0]
            affected_indices = np.flatnonzero((is_reweighted & (margin_distance < 0)).any(axis=1))
        else:
            affected_indices = np.arange(len(batch))
        if len(affected_indices):
            output_rhs = None if rhs is None else rhs[affected_indices, output_slice]
            result = _minimize_on_near_margin_rows(
                optimizer_config,
                output_batch[affected_indices],
                output_state,
                inverse,
                margin_distance,
                output_rhs,
            )
            param_deltas[affected_indices, output_slice] = result.param_deltas
            remaining_decrement[affected_indices] = np.maximum(
                remaining_decrement[affected_indices], result.remaining_decrement
            )
    return BatchMinimizationResult(param_deltas, remaining_decrement)


def _minimize_on_near_margin_rows(
    optimizer_config: QuasiNewtonConfig,
    batch: ObjectiveBatch,
    initial_state: InitialState,
    inverse: InverseHessianOperator,
    margin_distance: Array,
    rhs: Array | None,
) -> BatchMinimizationResult:
    """Minimize one output on the rows whose `margin_distance`, (n,), is small.

    Objectives in which another row has entered the margin are then minimized again on all rows.
    """
    initial_deltas = (
        np.zeros((len(batch), *initial_state.theta.shape)) if rhs is None else inverse(rhs)
    )
    working_indices = np.flatnonzero(margin_distance < _MAX_MARGIN_DISTANCE)
    if len(working_indices) >= _MAX_WORKING_ROW_FRACTION * len(margin_distance):
        return optimizer_config.minimize_batch(batch, initial_state, inverse, initial_deltas, rhs)
    param_deltas, remaining_decrement = optimizer_config.minimize_batch(
        batch.select_rows(working_indices),
        initial_state.select_rows(working_indices),
        inverse,
        initial_deltas,
        rhs,
    )

    raw_prediction = batch.matmul(initial_state.theta + param_deltas)
    is_inside_margin = batch.loss.compute_margin_excess(batch.y, raw_prediction)[:, 0] < 0
    retry_indices = np.flatnonzero(
        (is_inside_margin & (margin_distance >= _MAX_MARGIN_DISTANCE)).any(axis=1)
    )
    if len(retry_indices):
        rhs = None if rhs is None else rhs[retry_indices]
        result = optimizer_config.minimize_batch(
            batch[retry_indices], initial_state, inverse, param_deltas[retry_indices], rhs
        )
        param_deltas[retry_indices] = result.param_deltas
        remaining_decrement[retry_indices] = np.maximum(
            remaining_decrement[retry_indices], result.remaining_decrement
        )
    return BatchMinimizationResult(param_deltas, remaining_decrement)


def minimize_on_working_columns(
    optimizer_config: QuasiNewtonConfig,
    batch: ObjectiveBatch,
    initial_state: InitialState,
    optimum: Optimum,
) -> BatchMinimizationResult:
    """Minimize L1 objectives on a shared working set of active and nearly active columns.

    After each run, the excluded columns that violate the KKT condition ``|gradient| ≤ l1`` are
    added, and the objectives with a violation are minimized again.
    """
    working_mask = _select_initial_working_columns(optimum, initial_state)
    param_deltas = np.zeros((len(batch), *initial_state.theta.shape))
    remaining_decrement = np.zeros(len(batch))
    output_indices = np.arange(len(initial_state.theta))
    pending_indices = np.arange(len(batch))
    while len(pending_indices):
        column_indices = np.flatnonzero(working_mask)
        full_batch = batch[pending_indices]
        working_batch = full_batch.select_columns(column_indices)
        preconditioner = partial(_apply_inverse_on_columns, optimum, column_indices)
        initial_deltas = param_deltas[pending_indices][..., column_indices]
        result = optimizer_config.minimize_batch(
            working_batch,
            initial_state.select_columns(column_indices),
            preconditioner,
            initial_deltas,
        )
        param_deltas[np.ix_(pending_indices, output_indices, column_indices)] = result.param_deltas
        remaining_decrement[pending_indices] = result.remaining_decrement
        if working_mask.all():
            break

        # KKT check: the gradient of an excluded column must not exceed its L1 penalty.
        raw_prediction = working_batch.matmul(
            initial_state.theta[:, column_indices] + result.param_deltas
        )
        gradient = full_batch.rmatmul(
            full_batch.weights * full_batch.loss.compute_gradient(full_batch.y, raw_prediction)
        )
        violates_kkt = (np.abs(gradient) > full_batch.l1).any(axis=1) & ~working_mask
        working_mask |= violates_kkt.any(axis=0)
        pending_indices = pending_indices[violates_kkt.any(axis=1)]
    return BatchMinimizationResult(param_deltas, remaining_decrement)


def _select_initial_working_columns(optimum: Optimum, initial_state: InitialState) -> Array:
    """Return a mask of the active and unpenalized columns, and those nearest to entering, (p,)."""
    l1 = optimum.objective.l1
    assert l1 is not None
    is_active = optimum.theta.any(axis=0)
    working_mask = np.asarray(is_active | ~l1.any(axis=0))
    working_mask[optimum.objective.design.d :] = True
    gradient_ratio = safe_divide(np.abs(initial_state.gradient), l1).max(axis=0)
    column_count = 2 * is_active.sum() + _EXTRA_WORKING_COLUMN_COUNT
    working_mask[np.argsort(-gradient_ratio)[:column_count]] = True
    return working_mask


def _apply_inverse_on_columns(optimum: Optimum, column_indices: IndexArray, B: Array) -> Array:
    """Apply the optimum's inverse to `B`, which holds only the columns `column_indices`."""
    padded = np.zeros((len(B), *optimum.theta.shape))
    padded[..., column_indices] = B
    return optimum.inverse(padded)[..., column_indices]
