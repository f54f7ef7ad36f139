"""Batched refits of the model after perturbations of its training data."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np

from ..._budget.budget import Budget
from ..._linalg.inverse_config import estimate_inverse_costs, select_inverse_within_budget
from ..._linalg.leverage import MIN_HAT_COMPLEMENT
from ..._objective.objective import Objective, ObjectiveBatch, compute_min_norm_subgradient
from ..._objective.perturbation import Perturbation
from ..._objective.scaling.restandardization import RestandardizedObjective
from ..._objective.scaling.scaler_updates import MIN_VARIANCE_RATIO
from ..._optimize.batch_state import InitialState
from ..._optimize.errors import NoOptimumError
from ..._optimize.iterate import Iterate
from ..._optimize.lbfgs import BatchMinimizationResult, count_floats_per_objective
from ..._optimize.minimize import minimize_objective
from ..._optimize.optimum import Optimum
from ..._utils.memory import generate_batches, generate_even_slices
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array
from .null_space import detect_divergence, has_null_space_component
from .working_sets import QuasiNewtonConfig, minimize_on_working_columns, minimize_on_working_rows

T = TypeVar("T")

# The relative error of a refit that counts as exact.
EXACT_REFIT_TOL = 1e-6
# The smallest `tol` for which a refit may use float32.
_MIN_FLOAT32_TOL = 1e-3
# Heuristic: across a non-differentiable point the Hessian is discontinuous, so the decrement can
# understate the error. The tolerance is divided by this.
_NONSMOOTH_TOL_DIVISOR = 10
# Lower bound on the factor 1 − hat by which a dropped row scales the tolerance.
_MIN_LEVERAGE_TOL_FACTOR = 1e-3
# Measured: with an exact inverse, the warm start's curvature pair corrects the decrement for most
# of the curvature that a drop removes, so `tol_factors` can be multiplied by this.
_WARM_START_TOL_RELAXATION = 4
# The tolerance of `minimize_objective` is relative to the residuals, which are far larger than a
# parameter delta, so `tol` is divided by this.
_SINGLE_OBJECTIVE_TOL_DIVISOR = 1e4
# After this many batched iterations, an objective falls back to its own minimization. The limit is
# higher if the inverse is approximate, or an L1 model has at least _MIN_LARGE_L1_NONZEROS.
_MAX_ITER = 100
_MAX_ITER_IF_FALLBACK_EXPENSIVE = 1000
_MIN_LARGE_L1_NONZEROS = 200


def refit_model(
    optimum: Optimum,
    perturbation: Perturbation,
    tol: float = EXACT_REFIT_TOL,
    rhs: Array | None = None,
    tol_factors: Array | None = None,
    on_failure: Literal["raise", "keep"] = "raise",
) -> Array:
    """Return the parameter delta of each perturbation, (m, K, p), in the old scalers' units.

    All objectives are minimized as one batch, preconditioned by the full model's inverse Hessian,
    to a relative error `tol` in the H-norm. If `rhs`, (m, K, p), is given, they start from the
    Newton steps ``H⁻¹ rhs``. `tol_factors`, (m,), can tighten `tol` for each.

    An objective that does not converge, or for which that Hessian is a poor approximation, is then
    minimized separately. If it has no optimum, `on_failure="raise"` raises `NoOptimumError`, and
    `on_failure="keep"` returns the delta from which that minimization started.
    """
    batch = optimum.objective.apply_perturbation(perturbation)
    hat_bound = _compute_dropped_hat_bound(optimum, perturbation)
    optimizer_config = _build_quasi_newton_config(optimum, tol, hat_bound, tol_factors)
    param_deltas, remaining_decrement = _minimize_perturbed_objectives(
        optimizer_config, batch, _build_initial_state(optimum, perturbation), optimum, rhs
    )

    needs_fallback = (
        (remaining_decrement > 0)
        | (hat_bound > 1 - MIN_HAT_COMPLEMENT)
        | detect_divergence(optimum, param_deltas)
    )
    if perturbation.new_rows is not None:
        needs_fallback |= (
            perturbation.add_indicator
            @ has_null_space_component(optimum, perturbation.new_rows.design)
            > 0
        )
        dominated_mask = _find_columns_dominated_by_new_rows(optimum.objective, perturbation)
        for index in np.flatnonzero(dominated_mask.any(axis=1)).tolist():
            # Start these coefficients at zero: the old ones give the new rows huge predictions.
            param_deltas[index] = -optimum.theta * dominated_mask[index]
            needs_fallback[index] = True
    has_constant_column = _has_near_constant_column(optimum.objective, batch)
    param_deltas[has_constant_column] = 0
    for index in np.flatnonzero(needs_fallback | has_constant_column).tolist():
        try:
            param_deltas[index] = _refit_single_objective(
                optimum, batch, index, param_deltas[index], tol / _SINGLE_OBJECTIVE_TOL_DIVISOR
            )
        except NoOptimumError as error:
            if on_failure == "raise":
                dropped_rows = np.array2string(
                    perturbation[[index]].drop_indicator.indices, threshold=8
                )
                raise NoOptimumError(f"Cannot refit without rows {dropped_rows}. {error}") from None
    if batch.shift is not None:
        # Test rows are not shifted, so the shift is folded into the last parameter.
        param_deltas[..., -1:] -= batch.compute_shift_offset(optimum.theta + param_deltas)
    return param_deltas


def iter_refit_summaries(
    optimum: Optimum,
    perturbation: Perturbation,
    summarize_batch: Callable[[Perturbation, Array], T],
    executor: ParallelExecutor,
) -> Iterator[T]:
    """Yield ``summarize_batch(perturbation, param_deltas)`` for each batch of exact refits.

    Only the summaries are kept, which bounds the memory use.
    """
    batches = split_refit_batches(optimum, len(perturbation), executor)
    task = partial(_refit_and_summarize, optimum, summarize_batch)
    return executor.map_with_progress(task, [perturbation[batch] for batch in batches], "Refits")


def split_refit_batches(optimum: Optimum, n_refits: int, executor: ParallelExecutor) -> list[slice]:
    """Split `n_refits` into batches large enough for BLAS, and small enough for the CPU cache.

    The sizes are heuristic. There are more batches if the memory limit or the number of workers
    requires it.
    """
    K, n = optimum.raw_prediction.shape
    if optimum.objective.loss.has_margin:
        # The outputs of a margin loss are minimized one at a time.
        K = 1
    cache_batch_size = 2**19 // (K * n)
    blas_batch_size = max(4, 96 // K)
    batch_size = min(max(cache_batch_size, blas_batch_size), 128)
    n_memory_batches = len(
        generate_batches(n_refits, count_floats_per_objective(optimum.objective), max_mib=256)
    )
    return generate_even_slices(
        n_refits, max(n_memory_batches, executor.n_workers, -(-n_refits // batch_size))
    )


def _refit_and_summarize(
    optimum: Optimum,
    summarize_batch: Callable[[Perturbation, Array], T],
    perturbation: Perturbation,
) -> T:
    return summarize_batch(perturbation, refit_model(optimum, perturbation))


def _build_quasi_newton_config(
    optimum: Optimum, tol: float, hat_bound: Array, tol_factors: Array | None
) -> QuasiNewtonConfig:
    """Select the tolerances, iteration limit and dtype of the batched minimization.

    For a smooth objective, `tol` is multiplied by the smaller of ``1 − hat_bound`` and
    `tol_factors`, both (m,). For a nonsmooth one, it is divided by _NONSMOOTH_TOL_DIVISOR.
    """
    objective = optimum.objective
    rtol: Array | float
    if objective.is_nonsmooth:
        rtol = tol / _NONSMOOTH_TOL_DIVISOR
    else:
        # Along a dropped row, the old Hessian understates the error by a factor of 1 − hat.
        rtol = tol * np.clip(1 - hat_bound, _MIN_LEVERAGE_TOL_FACTOR, 1)
        if tol_factors is not None:
            relaxation = _WARM_START_TOL_RELAXATION if optimum.inverse.is_exact else 1
            rtol = np.minimum(rtol, tol * relaxation * tol_factors)
    is_large_l1 = (
        objective.l1 is not None and np.count_nonzero(optimum.theta) >= _MIN_LARGE_L1_NONZEROS
    )
    return QuasiNewtonConfig(
        rtol=rtol,
        atol=optimum.iterate.rounding_decrement,
        max_iter=_MAX_ITER
        if optimum.inverse.is_exact and not is_large_l1
        else _MAX_ITER_IF_FALLBACK_EXPENSIVE,
        dtype=optimum.working_dtype if tol >= _MIN_FLOAT32_TOL else np.float64,
    )


def _minimize_perturbed_objectives(
    optimizer_config: QuasiNewtonConfig,
    batch: ObjectiveBatch,
    initial_state: InitialState,
    optimum: Optimum,
    rhs: Array | None,
) -> BatchMinimizationResult:
    if batch.l1 is not None:
        return minimize_on_working_columns(optimizer_config, batch, initial_state, optimum)
    if batch.loss.has_margin and optimum.inverse.split_independent_blocks():
        return minimize_on_working_rows(optimizer_config, batch, initial_state, optimum, rhs)
    initial_deltas = None if rhs is None else optimum.inverse(rhs)
    return optimizer_config.minimize_batch(
        batch, initial_state, optimum.inverse, initial_deltas, rhs
    )


def _build_initial_state(optimum: Optimum, perturbation: Perturbation) -> InitialState:
    """Return the optimum as the initial state, with any new rows at a weight of zero."""
    # Treating the optimum as exact keeps its error out of the much smaller parameter deltas.
    residual = compute_min_norm_subgradient(optimum.theta, optimum.gradient, optimum.objective.l1)
    initial_state = replace(optimum.iterate.initial_state, gradient=optimum.gradient - residual)
    if perturbation.new_rows is None:
        return initial_state
    design = perturbation.new_rows.design
    raw_prediction = np.hstack([initial_state.raw_prediction, design.matmul(optimum.theta)])
    return replace(
        initial_state,
        raw_prediction=raw_prediction,
        weights=np.pad(initial_state.weights, ((0, 0), (0, design.n))),
    )


def _compute_dropped_hat_bound(optimum: Optimum, perturbation: Perturbation) -> Array:
    """Estimate the largest fraction of a direction's curvature that each drop removes, (m,).

    It is the sum of the dropped rows' hat values or, for a penalized quadratic, their maximum. It
    is zero for other penalized objectives, and if the inverse is approximate.
    """
    objective = optimum.objective
    if not optimum.inverse.is_exact or not (objective.is_unpenalized or objective.is_quadratic):
        return np.zeros(len(perturbation))
    hat_values = optimum.hat_values.max(axis=0)
    if objective.is_unpenalized:
        return perturbation.drop_indicator @ hat_values
    # With a penalty some curvature always remains, and the sum would be far too conservative.
    return (perturbation.drop_indicator * hat_values).max(axis=1).toarray().ravel()


def _has_near_constant_column(objective: Objective, batch: ObjectiveBatch) -> Array:
    """Return a boolean mask of the objectives in which a scaled column is nearly constant, (m,).

    Such a column has lost almost all of its variance, and so of its penalty.
    """
    is_near_constant = np.zeros(len(batch), bool)
    if objective.scaler_updates is not None:
        is_near_constant |= (batch.l2 < MIN_VARIANCE_RATIO * objective.l2).any(axis=(1, 2))
        if batch.l1 is not None and objective.l1 is not None:
            is_near_constant |= (batch.l1**2 < MIN_VARIANCE_RATIO * objective.l1**2).any(
                axis=(1, 2)
            )
    return is_near_constant


def _find_columns_dominated_by_new_rows(objective: Objective, perturbation: Perturbation) -> Array:
    """Return a boolean mask of the columns whose sum of squares the new rows dominate, (m, p).

    A sentinel value such as 99999999 causes this. The old Hessian then cannot estimate the error.
    """
    assert perturbation.new_rows is not None
    old_sum_squares = objective.column_sum_squares.max(axis=0)
    new_sum_squares = perturbation.new_rows.design.compute_column_sum_squares(
        perturbation.add_indicator.toarray()
    )
    return (old_sum_squares > 0) & (old_sum_squares < MIN_VARIANCE_RATIO * new_sum_squares)


def _refit_single_objective(
    optimum: Optimum, batch: ObjectiveBatch, objective_index: int, initial_delta: Array, tol: float
) -> Array:
    """Minimize one objective of `batch` with its own inverse, starting from `initial_delta`.

    The minimization runs on restandardized columns. Return the parameter delta in the original
    units, (K, p).
    """
    restandardized = RestandardizedObjective.from_objective(
        batch.get_objective(objective_index), optimum.objective
    )
    iterate = Iterate(
        restandardized.objective, restandardized.to_basis(optimum.theta + initial_delta)
    )
    inverse_config = optimum.inverse_config
    if optimum.objective.scaler_updates is not None:
        # A dual factorization needs the same penalty on every column, which no longer holds.
        flop_budget = Budget.from_hessian(iterate.hessian).single_refit_inverse_flops
        inverse_config = select_inverse_within_budget(
            estimate_inverse_costs(iterate.hessian, inverse_config.precision), flop_budget
        )
    return (
        restandardized.from_basis(minimize_objective(iterate, inverse_config, tol).theta)
        - optimum.theta
    )
