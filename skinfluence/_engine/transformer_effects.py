"""The first-order effect that refitted transformers have on a functional of the test rows."""

from typing import NamedTuple

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional
from .._influence.estimates.newton_steps import NewtonSteps
from .._linalg import cost
from .._transformers.sensitivity import TransformerSensitivity
from .._utils.arrays import safe_divide
from .._utils.memory import generate_batches
from .._utils.typing import Array
from .first_order import compute_first_order_pipeline_effects, estimate_floats_per_direction


class TransformerEffect(NamedTuple):
    # The transformers' part of each entry, and an approximation of the whole entry, both (..., m).
    values: Array
    total_estimate: Array
    # It marks every transformer that the backward pass missed as unmodeled.
    sensitivity: TransformerSensitivity


def compute_directional_transformer_effects(
    state: ExplainerState,
    functional: Functional,
    sensitivity: TransformerSensitivity,
    directions: Array,
) -> TransformerEffect:
    """Compute the effects along B `directions`, (B, K, t), in the raw predictions, (B, n)."""
    newton_steps = _build_newton_steps(state, functional, len(directions))
    with state.executor.show_task_progress("Transformer effects"):
        model_effect, transformer_effect, names_without_derivative = (
            compute_first_order_pipeline_effects(
                state, newton_steps, sensitivity, functional.evaluation_set, directions
            )
        )
    return TransformerEffect(
        transformer_effect,
        model_effect + transformer_effect,
        sensitivity.mark_as_unmodeled(names_without_derivative),
    )


def are_transformer_effects_within_budget(state: ExplainerState, n_directions: int) -> bool:
    """Return True if `n_directions` backward passes fit in the budget, by a heuristic cost."""
    optimum = state.optimum
    cost_per_direction = (
        optimum.solve_cost
        + 4 * cost.estimate_iteration_cost(optimum.hessian)
        + 500 * estimate_floats_per_direction(state)
    )
    return (
        n_directions <= 8
        or n_directions * cost_per_direction <= optimum.budget.transformer_effect_flops
    )


def compute_pointwise_transformer_effects(
    state: ExplainerState, functional: Functional, sensitivity: TransformerSensitivity
) -> TransformerEffect:
    """Compute the effects of dropping each row on `functional` at each test row, (t, ..., n).

    The change in the raw predictions is computed along the functional's gradient in the K outputs
    if it has one, and otherwise along all K axes. With δ_model and δ_transformer its two parts, the
    transformer effect is ``f(raw + δ_model + δ_transformer) − f(raw + δ_model)``.
    """
    n = state.n_samples
    K = len(state.optimum.theta)
    newton_steps = _build_newton_steps(state, functional, functional.min_solve_count)
    directions_per_row = (
        1
        if functional.compute_raw_gradient(slice(None), functional.raw_prediction) is not None
        else K
    )
    effect_batches = []
    estimate_batches = []
    batches = generate_batches(
        functional.evaluation_set.n_samples,
        directions_per_row * estimate_floats_per_direction(state),
        max_mib=256,
    )
    for batch in state.executor.iterate_with_progress(batches, "Transformer effects"):
        batch_functional = functional.select_test_rows(batch)
        raw_prediction = batch_functional.raw_prediction
        t = len(raw_prediction)
        # The unit directions for each test row, (t, K, directions_per_row).
        unit_vectors = (
            batch_functional.compute_raw_gradient(slice(None), raw_prediction)
            if directions_per_row < K
            else np.broadcast_to(np.eye(K), (t, K, K))
        )
        assert unit_vectors is not None
        unit_vectors = safe_divide(
            unit_vectors, np.linalg.norm(unit_vectors, axis=1, keepdims=True)
        )
        directions = np.einsum("tkd,tu->tdku", unit_vectors, np.eye(t)).reshape(-1, K, t)
        model_effect, transformer_effect, names_without_derivative = (
            compute_first_order_pipeline_effects(
                state, newton_steps, sensitivity, batch_functional.evaluation_set, directions
            )
        )
        sensitivity = sensitivity.mark_as_unmodeled(names_without_derivative)
        model_delta, total_delta = (
            batch_functional.compute_delta(
                slice(None),
                raw_prediction,
                unit_vectors @ raw_delta.reshape(t, directions_per_row, n),
            )
            for raw_delta in (model_effect, model_effect + transformer_effect)
        )
        effect_batches.append(total_delta - model_delta)
        estimate_batches.append(total_delta)
    return TransformerEffect(
        np.concatenate(effect_batches), np.concatenate(estimate_batches), sensitivity
    )


def _build_newton_steps(
    state: ExplainerState, functional: Functional, n_solves: int
) -> NewtonSteps:
    approximator = state.approximator
    optimum = approximator.get_optimum_for_budget(
        approximator.budget.get_inverse_flops_for_solves(n_solves, approximator.optimum.solve_cost)
    )
    return approximator.get_leave_one_out_steps(
        optimum if functional.is_first_order else optimum.sketched_optimum,
        functional.is_first_order,
    )
