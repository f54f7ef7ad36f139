"""Each training row's own prediction and loss when that row, or its group, is left out."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional, LossFunctional, PredictionFunctional
from .._engine.engine import InfluenceEngine
from .._engine.quantities import LeftOutQuantity
from .._influence.estimates.first_order import compute_first_order_self_raw_deltas
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.result import InfluenceResult, RefinableEstimate
from .._objective.objective import Objective
from .._objective.perturbation import Perturbation
from .._sklearn.problem.fitted_problem import FittedProblem
from .._utils.indexing import RowGroups
from .._utils.typing import Array, Estimator, IndexArray, RowIndexer
from .hat_values import compute_hat_values

PREDICTION_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
# Heuristic: approximate leverages put a small error in every row's own delta, which refitting a
# few rows cannot correct. Detecting that would cost about this many solves, so they are added to
# the budget for a more accurate inverse.
_LEVERAGE_TRIAL_SOLVE_COUNT = 200
# Heuristic: on many rows, leaving one out changes its prediction so little that a relative error in
# that change is immaterial. The reference is at least this fraction of the predictions' spread.
_MIN_PREDICTION_CHANGE_FRACTION = 0.03

# Maps r row indices and the deltas in their own raw predictions, (K, r), to the reported values.
RawDeltaTransform = Callable[[RowIndexer, Array], Array]


class LooStatistics(NamedTuple):
    """Leave-one-out statistics of the training rows, each (n,)."""

    # The row's loss when it, or its group, is left out; NaN if a transformer was fitted with y.
    loo_loss: Array
    # The row's hat value, averaged over the outputs.
    leverage: Array
    self_influence: Array


def estimate_loo_raw_deltas(
    state: ExplainerState, transform_raw_delta: RawDeltaTransform, first_order: bool = False
) -> InfluenceResult:
    """Estimate the delta in each row's own raw prediction when it is dropped, (K, n).

    The estimate starts from the Newton step's ``Δ = L c + δ`` (docs/method.md), or from its
    derivative if `first_order`. Refits then refine it until the output of `transform_raw_delta`
    meets the tolerance. The returned relative error is that of the transformed values.
    """
    objective = state.optimum.objective
    raw_delta = np.empty(state.optimum.raw_prediction.shape)

    def compute_exact_values(row_indices: IndexArray, param_deltas: Array) -> Array:
        raw_delta[:, row_indices] = objective.to_test_design(
            objective.design.select_rows(row_indices)
        ).compute_rowwise_dot(param_deltas)
        return transform_raw_delta(row_indices, raw_delta[:, row_indices])

    def build_estimate(steps: NewtonSteps) -> RefinableEstimate:
        raw_delta[:] = (
            compute_first_order_self_raw_deltas(steps) if first_order else steps.self_raw_delta
        )
        # The raw delta is L c, so it inherits the relative error of the leverage L.
        extra_error = steps.optimum.inverse.form_relative_error
        values = np.array(transform_raw_delta(slice(None), raw_delta))
        return RefinableEstimate(values, compute_exact_values, extra_relative_error=extra_error)

    result = state.approximator.estimate_to_tolerance(
        build_estimate,
        first_order=first_order,
        n_solves=_LEVERAGE_TRIAL_SOLVE_COUNT,
        evaluated_on="perturbed_rows",
    )
    return InfluenceResult(raw_delta, result.relative_error)


def compute_self_influence(state: ExplainerState) -> InfluenceResult:
    """Compute the delta in each row's own loss when it is dropped, (n,)."""
    return _compute_own_loss_deltas(state, state.is_first_order)


def _compute_own_loss_deltas(state: ExplainerState, first_order: bool) -> InfluenceResult:
    compute_loss_deltas = partial(_compute_training_loss_deltas, state, first_order)
    raw_delta, relative_error = estimate_loo_raw_deltas(state, compute_loss_deltas, first_order)
    model_result = InfluenceResult(compute_loss_deltas(slice(None), raw_delta), relative_error)
    if not state.has_refittable_transformers:
        return model_result
    quantity = LeftOutQuantity(_build_training_loss_functional(state, first_order))
    return InfluenceEngine(state).estimate_all(quantity, model_result)


def compute_loo_statistics(state: ExplainerState) -> LooStatistics:
    """Compute each row's leave-one-out loss, hat value and self-influence.

    If the explainer has groups, the loss is that of a refit without the row's whole group.
    """
    influence = compute_self_influence(state).values
    functional = _build_training_loss_functional(state, first_order=False)
    if state.has_label_leakage:
        loo_loss = np.full(state.n_samples, np.nan)
    elif state.groups is not None:
        loo_loss = _compute_leave_group_out_values(
            state, functional, _select_removable_groups(state)
        )
    else:
        loss_deltas = (
            _compute_own_loss_deltas(state, False).values if state.is_first_order else influence
        )
        loo_loss = functional.compute_value_at_params(state.optimum.theta) + loss_deltas
    leverage = compute_hat_values(state.approximator.get_best_available_optimum(0))
    return LooStatistics(loo_loss, leverage, influence)


def compute_loo_predictions(state: ExplainerState, method: str) -> tuple[Any, float]:
    """Return the output of `method` without each row or its group, and its relative error.

    The *response* is a classifier's raw prediction, or the output of a regressor's ``predict``.
    """
    problem = state.problem
    check_prediction_method(state, method)
    state.check_no_label_leakage("loo_predict")
    is_regressor = problem.encoding.classes is None
    functional = PredictionFunctional(
        state.optimum,
        problem.prediction_map,
        state.training_evaluation_set,
        is_first_order=False,
        response_function=None if is_regressor else np.asarray,
    )
    if state.groups is not None:
        responses = _compute_leave_group_out_values(state, functional, state.groups)
        relative_error = 0.0
    else:
        raw, relative_error = _estimate_loo_raw_predictions(state, method)
        baseline = functional.compute_value(problem.prediction_map, state.optimum.raw_prediction)
        deltas = functional.compute_value(problem.prediction_map, raw) - baseline
        spread = float(np.linalg.norm(baseline - baseline.mean(axis=1, keepdims=True)))
        deltas, relative_error = InfluenceEngine(state).estimate_all(
            LeftOutQuantity(functional, _MIN_PREDICTION_CHANGE_FRACTION * spread),
            InfluenceResult(deltas, relative_error),
        )
        # The deltas are from the rows' predictions, which may differ from their fitted values.
        responses = functional.compute_value_at_params(state.optimum.theta).T + deltas
    if is_regressor:
        return _squeeze_single_output(problem, responses.T), relative_error
    return convert_raw_to_predictions(problem, responses, method), relative_error


def _build_training_loss_functional(state: ExplainerState, first_order: bool) -> LossFunctional:
    return LossFunctional(
        state.optimum, state.problem.prediction_map, state.training_evaluation_set, first_order
    )


def _compute_leave_group_out_values(
    state: ExplainerState, functional: Functional, groups: RowGroups
) -> Array:
    """Compute the functional at each row after an exact refit without its group, (..., n)."""
    raw = state.optimum.raw_prediction + compute_leave_group_out_raw_deltas(state, groups)
    model_values = functional.compute_value(functional.prediction_map, raw.T[:, :, None])[..., 0].T
    return InfluenceEngine(state).compute_left_out_values(functional, groups, model_values)


def _estimate_loo_raw_predictions(state: ExplainerState, method: str) -> InfluenceResult:
    """Estimate each row's raw prediction without that row, on fixed features, (K, n).

    The tolerance applies to the class probabilities if `method` is "predict" or "predict_proba"
    and the estimator has them, and otherwise to the raw deltas.
    """
    problem = state.problem
    baseline_raw = state.optimum.raw_prediction
    uses_probabilities = method in ("predict", "predict_proba") and problem.has_prediction_method(
        "predict_proba"
    )

    def transform_raw_delta(row_indices: RowIndexer, raw_delta: Array) -> Array:
        if not uses_probabilities:
            return raw_delta
        raw = baseline_raw[:, row_indices]
        loo_probabilities = problem.compute_class_probabilities(raw + raw_delta)
        return loo_probabilities - problem.compute_class_probabilities(raw)

    raw_delta, relative_error = estimate_loo_raw_deltas(state, transform_raw_delta)
    return InfluenceResult(baseline_raw + raw_delta, relative_error)


def convert_raw_to_predictions(
    problem: FittedProblem, raw_prediction: Array, method: str
) -> Array | list[Array]:
    """Convert `raw_prediction`, (K, n), to what the estimator's `method` returns."""
    if method.endswith("proba"):
        compute_probabilities = (
            problem.compute_class_probabilities
            if method == "predict_proba"
            else problem.prediction_map.predict_log_proba
        )
        probabilities = compute_probabilities(raw_prediction).T
        if not problem.has_list_proba_output:
            return probabilities
        column_stops = np.cumsum([len(classes) for classes in problem.encoding.classes or ()])
        return np.split(probabilities, column_stops[:-1], axis=1)
    if problem.encoding.classes is None or method == "decision_function":
        return _squeeze_single_output(
            problem, problem.prediction_map.apply_inverse_link(raw_prediction).T
        )
    return _squeeze_single_output(
        problem, problem.encoding.decode_labels(problem.predict_class_indices(raw_prediction))
    )


def _squeeze_single_output(problem: FittedProblem, values: Array) -> Array:
    return values[:, 0] if values.shape[1] == 1 and not problem.has_2d_predictions else values


def check_prediction_method(
    state: ExplainerState, method: object, allowed_methods: tuple[str, ...] = PREDICTION_METHODS
) -> None:
    available_methods = [
        name for name in allowed_methods if state.problem.has_prediction_method(name)
    ]
    check_method_available(method, available_methods, state.problem.structure.base_estimators[0])


def check_method_available(method: object, available_methods: list[str], model: Estimator) -> None:
    if not isinstance(method, str) or method not in available_methods:
        raise ValueError(
            f"method must be one of {available_methods} for "
            f"{type(model).__name__}; got {method!r:.40}."
        )


def compute_leave_group_out_raw_deltas(state: ExplainerState, groups: RowGroups) -> Array:
    """Compute each row's raw delta in an exact refit without its group, (K, n).

    Rows that are in none of `groups` get NaN.
    """
    raw_deltas = np.full(state.optimum.raw_prediction.shape, np.nan)
    summarize = partial(_compute_group_member_raw_deltas, state.optimum.objective)
    for row_indices, raw_delta in state.approximator.iter_refit_summaries(
        state.build_removal_perturbation(groups), summarize
    ):
        raw_deltas[:, row_indices] = raw_delta
    return raw_deltas


def _compute_training_loss_deltas(
    state: ExplainerState, first_order: bool, row_indices: RowIndexer, raw_delta: Array
) -> Array:
    prediction_map = state.problem.prediction_map
    y = state.problem.encoded_targets.loss_targets[:, row_indices]
    raw = state.optimum.raw_prediction[:, row_indices]
    if first_order:
        return (prediction_map.compute_metric_gradient(y, raw) * raw_delta).sum(axis=0)
    return prediction_map.compute_metric_delta(y, raw, raw_delta)


def _select_removable_groups(state: ExplainerState) -> RowGroups:
    """Return the groups whose removal leaves no class empty."""
    assert state.groups is not None
    group_ids = state.groups.to_group_ids(state.n_samples)
    weights = state.optimum.objective.weights
    required_group_ids = set()
    for stratum_ids in weights.stratum_ids:
        for stratum in np.unique(stratum_ids):
            stratum_group_ids = np.unique(
                group_ids[weights.nonzero_mask & (stratum_ids == stratum)]
            )
            if len(stratum_group_ids) == 1:
                required_group_ids.add(stratum_group_ids[0])
    return RowGroups(
        [
            row_indices
            for k, row_indices in enumerate(state.groups.row_indices)
            if k not in required_group_ids
        ]
    )


def _compute_group_member_raw_deltas(
    objective: Objective, perturbation: Perturbation, param_deltas: Array
) -> tuple[IndexArray, Array]:
    """Return the r dropped rows' indices, and their raw deltas in their group's refit, (K, r)."""
    member_indices = perturbation.drop_indicator.indices
    groups = np.split(member_indices, perturbation.drop_indicator.indptr[1:-1])
    raw_deltas = [
        objective.to_test_design(objective.design.select_rows(row_indices)).matmul(param_delta)
        for row_indices, param_delta in zip(groups, param_deltas, strict=True)
    ]
    return member_indices, np.hstack(raw_deltas)
