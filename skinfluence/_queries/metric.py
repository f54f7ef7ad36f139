"""The influence of each training row on an arbitrary scalar function of the predictions."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import PredictionFunctional
from .._analysis.scan import scan_param_deltas_by_batch
from .._engine.engine import InfluenceEngine
from .._engine.quantities import MetricQuantity
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.result import InfluenceResult, RefinableEstimate
from .._sklearn.inputs import EvaluationSet
from .._utils.memory import generate_batches, get_working_memory_floats
from .._utils.typing import Array, IndexArray

# The user's function of the predictions.
MetricFunction = Callable[[Array], Any]


def compute_metric_influence(
    state: ExplainerState,
    evaluation_set: EvaluationSet,
    metric_func: MetricFunction,
    response_function: Callable[[Array], Array] | None,
) -> InfluenceResult:
    """Compute the delta in ``metric_func(predictions)`` when each row is dropped, (n,).

    The predictions are `response_function` of the raw predictions; by default, the inverse link.
    """
    prediction_map = state.problem.prediction_map
    functional = PredictionFunctional(
        state.optimum, prediction_map, evaluation_set, state.is_first_order, response_function
    )
    result = _compute_model_only_metric_influence(state, functional, metric_func)
    quantity = MetricQuantity(functional, partial(evaluate_metric_batch, metric_func))
    return InfluenceEngine(state).estimate_all(quantity, result)


def _compute_model_only_metric_influence(
    state: ExplainerState, functional: PredictionFunctional, metric_func: MetricFunction
) -> InfluenceResult:
    """Compute ``metric(raw + raw_delta_i) − metric(raw)`` for each row i, on fixed features.

    The metric is evaluated, not linearised, so it need not be differentiable. The raw deltas come
    from Newton steps, and the result, (n,), is refined by refits.
    """
    evaluation_set = functional.evaluation_set
    approximator = state.approximator
    hessian = state.optimum.hessian
    raw = evaluation_set.compute_raw_predictions(state.optimum.theta)
    n_solves = evaluation_set.n_samples * hessian.solves_per_row
    # Solve for the test rows if that takes fewer solves and fits in memory; else for each step.
    solution_float_count = n_solves * hessian.n_distinct_outputs * hessian.design.p
    should_solve_for_test_rows = (
        n_solves < state.n_samples and 8 * solution_float_count < get_working_memory_floats()
    )

    def evaluate_metric(raw_deltas: Array) -> Array:
        """Evaluate the metric at ``raw + raw_deltas``, for `raw_deltas` of shape (r, K, t)."""
        return evaluate_metric_batch(
            metric_func, functional.compute_value(functional.prediction_map, raw + raw_deltas)
        )

    baseline_value = evaluate_metric(np.zeros((1, *raw.shape)))

    def compute_metric_deltas(row_indices: IndexArray | slice, param_deltas: Array) -> Array:
        batches = generate_batches(len(param_deltas), raw.size, max_mib=4)
        return (
            np.concatenate(
                [
                    evaluate_metric(evaluation_set.compute_raw_predictions(param_deltas[batch]))
                    for batch in batches
                ]
            )
            - baseline_value
        )

    def build_estimate(steps: NewtonSteps) -> RefinableEstimate:
        values = np.empty(steps.n_perturbations)
        with approximator.executor.create_progress_bar(
            "Training rows", steps.n_perturbations
        ) as progress_bar:

            def store_batch(batch: slice, metric_deltas: Array) -> None:
                values[batch] = metric_deltas
                progress_bar.update(len(metric_deltas))

            if should_solve_for_test_rows:
                read_raw_deltas, solve_error = steps.compute_prediction_deltas(
                    evaluation_set.build_design_matrix()
                )
                for batch in generate_batches(
                    steps.n_perturbations, n_solves * len(raw), max_mib=4
                ):
                    store_batch(
                        batch,
                        evaluate_metric(np.ascontiguousarray(read_raw_deltas(batch).T))
                        - baseline_value,
                    )
            else:
                solve_error = scan_param_deltas_by_batch(
                    steps,
                    np.arange(steps.n_perturbations),
                    approximator.executor,
                    lambda batch, param_deltas: store_batch(
                        batch, compute_metric_deltas(batch, param_deltas)
                    ),
                )
        return RefinableEstimate(values, compute_metric_deltas, solve_error)

    return approximator.estimate_to_tolerance(
        build_estimate, first_order=state.is_first_order, n_solves=min(n_solves, state.n_samples)
    )


def evaluate_metric_batch(metric_func: MetricFunction, predictions: Array) -> Array:
    """Evaluate `metric_func` on each of r sets of `predictions`, (r, outputs, t)."""
    return np.array(
        [
            _validate_metric_value(
                metric_func(prediction[0] if len(prediction) == 1 else prediction.T)
            )
            for prediction in predictions
        ]
    )


def _validate_metric_value(value: Any) -> float:
    # Fast path: the checks below take longer than most metric functions.
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, Real):
        description = f"an array of shape {np.shape(value)}" if np.ndim(value) else repr(value)
        raise ValueError(f"func must return one number (a scalar), but it returned {description}.")
    if not np.isfinite(float(value)):
        description = "NaN" if np.isnan(float(value)) else str(value)
        raise ValueError(f"func must return a finite number, but it returned {description}.")
    return float(value)
