"""Influence on the estimator's parameters, in the estimator's coordinates."""

from functools import partial

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.scan import scan_param_deltas_by_batch
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.refit.null_space import detect_divergence
from .._influence.result import InfluenceResult, RefinableEstimate
from .._objective.perturbation import Perturbation
from .._optimize.errors import NoOptimumError
from .._optimize.iterate import Iterate
from .._optimize.optimum import Optimum
from .._optimize.separation import QuasiSeparatedOptimum
from .._utils.memory import check_array_size
from .._utils.typing import Array, IndexArray
from .direct_refits import compute_direct_refit_deltas, should_refit_directly

# Heuristic: a coefficient belongs to a unit null-space direction if its component changes the raw
# predictions by more than this root mean square.
_NULL_SPACE_COMPONENT_TOL = 1e-5


def compute_row_removal_param_deltas(
    state: ExplainerState, row_indices: IndexArray
) -> InfluenceResult:
    """Compute the parameter delta when each of `row_indices` is dropped, (r, K, p).

    A few rows are refitted directly; more are estimated by Newton steps and refined to the
    tolerance. To first order, the delta is Koh and Liang's ``−I_up,params / n``.
    """
    check_param_result_size(state, len(row_indices))
    unique_indices, inverse_indices = np.unique(row_indices, return_inverse=True)
    # Only bounded parameters count towards the relative error.
    bounded_mask = ~compute_unbounded_param_mask(state, state.optimum)
    estimator_deltas = np.empty((len(unique_indices), *bounded_mask.shape))
    if not len(row_indices):
        return InfluenceResult(estimator_deltas, 0.0)

    def record_param_deltas(dropped_indices: IndexArray, param_deltas: Array) -> Array:
        batch_deltas = _to_estimator_param_deltas(
            state, Perturbation.from_dropped_rows(dropped_indices, state.n_samples), param_deltas
        )
        estimator_deltas[np.searchsorted(unique_indices, dropped_indices)] = batch_deltas
        return np.nan_to_num(batch_deltas[:, bounded_mask].T)

    def build_estimate(steps: NewtonSteps) -> RefinableEstimate:
        values = np.empty((bounded_mask.sum(), len(unique_indices)))

        def store_batch(batch: slice, param_deltas: Array) -> None:
            values[:, batch] = record_param_deltas(unique_indices[batch], param_deltas)

        solve_error = scan_param_deltas_by_batch(steps, unique_indices, state.executor, store_batch)
        return RefinableEstimate(
            values, record_param_deltas, solve_error, perturbation_indices=unique_indices
        )

    approximator = state.approximator
    if should_refit_directly(approximator, len(unique_indices)) and not state.is_first_order:
        record_param_deltas(
            unique_indices,
            compute_direct_refit_deltas(
                approximator, Perturbation.from_dropped_rows(unique_indices, state.n_samples)
            ),
        )
        relative_error = 0.0
    else:
        result = approximator.estimate_to_tolerance(
            build_estimate, first_order=state.is_first_order, n_solves=len(unique_indices)
        )
        relative_error = result.relative_error
    return InfluenceResult(
        estimator_deltas
        if np.array_equal(row_indices, unique_indices)
        else estimator_deltas[inverse_indices],
        relative_error,
    )


def compute_group_removal_param_deltas(state: ExplainerState, perturbation: Perturbation) -> Array:
    """Compute the parameter delta in an exact refit after each perturbation, (m, K, p)."""
    check_param_result_size(state, len(perturbation))
    empty_result = np.zeros((0, *_get_estimator_param_shape(state)))
    return np.concatenate(
        [
            empty_result,
            *state.approximator.iter_refit_summaries(
                perturbation, partial(_to_estimator_param_deltas, state)
            ),
        ]
    )


def check_param_result_size(state: ExplainerState, result_count: int) -> None:
    shape = (result_count, *_get_estimator_param_shape(state))
    check_array_size(shape, "The result", "Pass fewer rows, such as those from top_influences.")


def compute_unbounded_param_mask(state: ExplainerState, optimum: Optimum) -> Array:
    """Return a mask of the parameters that diverge under quasi-separation, (K, p)."""
    if not isinstance(optimum, QuasiSeparatedOptimum):
        return np.zeros(_get_estimator_param_shape(state), bool)
    objective = optimum.objective
    root_mean_square = np.sqrt(objective.column_sum_squares / objective.weights.values.sum())
    direction = optimum.sample_divergent_direction()[0]
    direction[np.abs(direction) * root_mean_square <= _NULL_SPACE_COMPONENT_TOL] = 0
    return state.problem.to_estimator_coordinates(direction) != 0


def _get_estimator_param_shape(state: ExplainerState) -> tuple[int, ...]:
    return state.problem.to_estimator_coordinates(state.optimum.theta).shape


def _to_estimator_param_deltas(
    state: ExplainerState, perturbation: Perturbation, param_deltas: Array
) -> Array:
    """Convert `param_deltas`, (m, K, p), to the estimator's coordinates.

    A parameter that is unbounded before or after the perturbation gets NaN. A perturbation that
    appears to diverge is minimised again to identify those parameters; if it has no optimum, all
    its entries are NaN.
    """
    optimum = state.optimum
    estimator_deltas = state.problem.compute_estimator_param_deltas(
        optimum.theta, param_deltas, perturbation
    )
    estimator_deltas[:, compute_unbounded_param_mask(state, optimum)] = np.nan
    if state.is_first_order:
        return estimator_deltas
    for k in np.flatnonzero(detect_divergence(optimum, param_deltas)).tolist():
        iterate = Iterate(
            optimum.objective.apply_perturbation(perturbation[[k]]).get_objective(0), optimum.theta
        )
        try:
            refit_optimum = state.approximator.build_for_objective(iterate).optimum
        except NoOptimumError:
            estimator_deltas[k] = np.nan
        else:
            estimator_deltas[k, compute_unbounded_param_mask(state, refit_optimum)] = np.nan
    return estimator_deltas
