"""The quantities that a result reports, each derived from a `Functional` of the test rows.

A functional has *values*, (t, ...). A quantity maps the values before and after one edit to that
edit's *entries*. It also states how the transformers' first-order effect on it is computed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional, LossFunctional
from .._sklearn.pipeline.transformers import are_tables_close
from .._transformers.dataset_edit import DatasetEdit
from .._transformers.sensitivity import TransformerSensitivity
from .._utils.memory import generate_batches
from .._utils.typing import Array, IndexArray
from .transformer_effects import (
    TransformerEffect,
    are_transformer_effects_within_budget,
    compute_directional_transformer_effects,
    compute_pointwise_transformer_effects,
)

# The step size of central differences, as a fraction of the mean absolute raw prediction.
_FINITE_DIFFERENCE_RELATIVE_STEP = 1e-5


@dataclass(frozen=True, eq=False)
class Quantity:
    """The change in the functional at each test row, with entries (t, ...)."""

    functional: Functional

    @property
    def min_reference_norm(self) -> float:
        """A lower bound on the norm to which the transformers' error is relative."""
        return 0.0

    def select_test_rows(self, edit: DatasetEdit, values: Array) -> tuple[Functional, Array]:
        """Restrict the functional and its `values` to the test rows that `edit` is evaluated on."""
        return self.functional, values

    def compute_entries(self, values: Array, baseline_values: Array) -> Array:
        return values - baseline_values

    def compute_entries_from_params(self, param_deltas: Array) -> Array:
        """Compute the entries, (..., r), for `param_deltas`, (r, K, p), on fixed features."""
        return self.functional.compute_deltas_from_params(param_deltas)

    def compute_group_residual(
        self, entries: Array, effect: Array, row_indices: IndexArray
    ) -> Array:
        """Subtract the `effect`, (..., n), of `row_indices` from the `entries` of their group."""
        return entries - effect[..., row_indices].sum(axis=-1)

    def estimate_transformer_effect(
        self, state: ExplainerState, sensitivity: TransformerSensitivity, model_effect: Array | None
    ) -> TransformerEffect:
        """Estimate the effect for each dropped row, (..., n).

        `model_effect` is the result on fixed features. It is None in a top-k query.
        """
        return compute_pointwise_transformer_effects(state, self.functional, sensitivity)


@dataclass(frozen=True, eq=False)
class SummaryQuantity(Quantity):
    """A summary of the test rows' changes, which only exact refits compute."""

    # Maps the changes, (t, ..., r), to entries, (..., r).
    summarize: Callable[[Array], Array]

    def compute_entries(self, values: Array, baseline_values: Array) -> Array:
        return self.summarize((values - baseline_values)[..., None])[..., 0]

    def compute_entries_from_params(self, param_deltas: Array) -> Array:
        return self.summarize(super().compute_entries_from_params(param_deltas))


@dataclass(frozen=True, eq=False)
class MeanLossQuantity(Quantity):
    """The change in the weighted mean test loss, with entries (1,)."""

    functional: LossFunctional

    def compute_entries(self, values: Array, baseline_values: Array) -> Array:
        return self.functional.evaluation_set.normalized_weights[None] @ (values - baseline_values)

    def compute_entries_from_params(self, param_deltas: Array) -> Array:
        return self.functional.compute_mean_deltas_from_params(param_deltas)[None]

    def estimate_transformer_effect(
        self, state: ExplainerState, sensitivity: TransformerSensitivity, model_effect: Array | None
    ) -> TransformerEffect:
        """Average the effects on each test row, (1, n).

        If that exceeds the budget, or the functional is first-order, the mean loss is linearized,
        which needs only one backward pass.
        """
        functional = self.functional
        t = functional.evaluation_set.n_samples
        if functional.is_first_order or not are_transformer_effects_within_budget(state, t):
            directions = functional.compute_mean_loss_raw_gradient()[None]
            return compute_directional_transformer_effects(
                state, functional, sensitivity, directions
            )
        mean_effect, mean_estimate = np.zeros((2, 1, state.n_samples))
        for batch in generate_batches(t, 2 * state.n_samples, max_mib=64):
            effect, estimate, sensitivity = compute_pointwise_transformer_effects(
                state, functional.select_test_rows(batch), sensitivity
            )
            weights = functional.evaluation_set.normalized_weights[batch]
            mean_effect += weights @ effect
            mean_estimate += weights @ estimate
        return TransformerEffect(mean_effect, mean_estimate, sensitivity)


@dataclass(frozen=True, eq=False)
class MetricQuantity(Quantity):
    """The change in a scalar function of all test rows' values, with entries (1,)."""

    # Maps r sets of values, (r, outputs, t), to the metric of each, (r,).
    evaluate_metric: Callable[[Array], Array]

    def compute_entries(self, values: Array, baseline_values: Array) -> Array:
        return np.diff(self.evaluate_metric(np.stack([baseline_values.T, values.T])))

    def estimate_transformer_effect(
        self, state: ExplainerState, sensitivity: TransformerSensitivity, model_effect: Array | None
    ) -> TransformerEffect:
        """Evaluate the metric with and without the effect on every prediction, (1, n).

        If that exceeds the budget, one backward pass follows the metric's numerical gradient.
        """
        assert model_effect is not None
        functional = self.functional
        if are_transformer_effects_within_budget(state, functional.raw_prediction.size):
            effects, deltas, sensitivity = compute_pointwise_transformer_effects(
                state, functional, sensitivity
            )
            values = functional.compute_value(functional.prediction_map, functional.raw_prediction)
            values = (values + deltas).T
            effect = (self.evaluate_metric(values) - self.evaluate_metric(values - effects.T))[None]
        else:
            effect, _, sensitivity = compute_directional_transformer_effects(
                state, functional, sensitivity, self._compute_numerical_gradient(state)[None]
            )
            # The metric need not be smooth, so refits must measure the error of its gradient.
            sensitivity = sensitivity.mark_as_without_derivative()
        return TransformerEffect(effect, model_effect + effect, sensitivity)

    def _compute_numerical_gradient(self, state: ExplainerState) -> Array:
        """Compute the metric's gradient in the raw predictions by central differences, (K, t)."""
        functional = self.functional
        raw = functional.raw_prediction.T[0]
        step_size = _FINITE_DIFFERENCE_RELATIVE_STEP * (np.abs(raw).mean() or 1)
        gradient = np.empty(raw.shape)
        for flat_index in state.executor.iterate_with_progress(range(raw.size), "Metric gradient"):
            k, row = np.unravel_index(flat_index, raw.shape)
            perturbed_raw = np.stack([raw, raw])
            perturbed_raw[:, k, row] += step_size, -step_size
            upper_value, lower_value = self.evaluate_metric(
                functional.compute_value(functional.prediction_map, perturbed_raw)
            )
            gradient[k, row] = (upper_value - lower_value) / (2 * step_size)
        return gradient


@dataclass(frozen=True, eq=False)
class LeftOutQuantity(Quantity):
    """The change in the functional at the g dropped rows themselves, with entries (g, ...).

    The functional's test rows are the training rows.
    """

    min_reference_norm: float = 0.0

    def select_test_rows(self, edit: DatasetEdit, values: Array) -> tuple[Functional, Array]:
        return self.functional.select_test_rows(edit.dropped_indices), values[edit.dropped_indices]

    def compute_group_residual(
        self, entries: Array, effect: Array, row_indices: IndexArray
    ) -> Array:
        """Return the root sum of squares of each row's own residual, (1, ...).

        This overstates the error, as it includes the effect of the group's other rows on each row.
        """
        residuals = entries - np.moveaxis(effect[0][..., row_indices], -1, 0)
        return np.linalg.norm(residuals, axis=0, keepdims=True)

    def estimate_transformer_effect(
        self, state: ExplainerState, sensitivity: TransformerSensitivity, model_effect: Array | None
    ) -> TransformerEffect:
        """Return the diagonal of the pointwise effects, (1, ..., n), or 0 if over the budget."""
        assert model_effect is not None
        functional = self.functional
        model_effect = model_effect[None]
        diagonal_effect = np.zeros(model_effect.shape)
        # A cross-fitting transformer outputs different features in `transform` and `fit_transform`.
        # `model_effect` is for the latter, so the difference counts as the transformer's effect.
        is_cross_fitted = not are_tables_close(functional.evaluation_set.X, state.problem.X)
        if functional.is_first_order or are_transformer_effects_within_budget(
            state, model_effect.size
        ):
            for batch in generate_batches(state.n_samples, 2 * model_effect.size, max_mib=64):
                effect, estimate, sensitivity = compute_pointwise_transformer_effects(
                    state, functional.select_test_rows(batch), sensitivity
                )
                if is_cross_fitted:
                    effect = estimate - model_effect
                diagonal_effect[..., batch] = effect[..., batch].diagonal(0, 0, -1)
        # A state change affects the dropped row far more than other rows, so refits must measure
        # the error for every transformer.
        return TransformerEffect(
            diagonal_effect,
            model_effect + diagonal_effect,
            sensitivity.mark_as_without_derivative(),
        )
