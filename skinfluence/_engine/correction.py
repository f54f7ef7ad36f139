"""The transformers' effect on one result, and the refits that correct it.

Each entry is the *model effect*, computed as for an estimator on fixed features, plus the
transformers' first-order effect. Where that is not accurate, the whole pipeline is refitted.
"""

from collections.abc import Iterator

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._analysis.explainer_state import ExplainerState
from .._influence.refit.base import BudgetedRefitter
from .._influence.result import MAX_RELATIVE_ERROR
from .._optimize.errors import NoOptimumError
from .._transformers.dataset_edit import DatasetEdit
from .._utils.typing import Array, IndexArray, RowIndexer
from .._utils.warning_filters import warn_at_user_call
from .edits import EditSet
from .error_bounds import compute_root_mean_square, estimate_linearization_error_bounds
from .pipeline_refitter import PipelineRefitter, RefitOutcome
from .quantities import Quantity
from .transformer_effects import TransformerEffect

# Heuristic: the relative error that is tolerated in the parameter delta of a refit.
_REFIT_RELATIVE_ERROR = 2e-3


class TransformerCorrection(BudgetedRefitter):
    """Holds the transformer effect and its error bounds, and records each refit in them.

    All arrays have the shape of the result, (..., m), with at least two axes.
    """

    def __init__(self, quantity: Quantity, edits: EditSet, effect: TransformerEffect) -> None:
        self.state = edits.state
        self.quantity = quantity
        self.edits = edits
        self.effect, self.total_estimate, self.sensitivity = effect
        self.pipeline_refitter = PipelineRefitter(
            quantity, edits, _compute_refit_tolerance(self.state)
        )
        self.is_feasible = edits.compute_feasible_mask()
        # For these perturbations, `total_estimate` holds the exact entries.
        self.is_refitted = np.zeros(len(edits), bool)
        # The refits so far, including those of groups.
        self.refit_count = 0
        self.entry_rms = compute_root_mean_square(self.total_estimate, -1)
        self.error_bounds = estimate_linearization_error_bounds(self.state, effect)
        self.error_bounds *= self.is_feasible
        # The entries at which the result is undefined, which stay zero, (...).
        self.undefined_mask: Array = np.zeros(self.effect.shape[:-1], bool)
        self.has_unmeasured_discontinuity = self.has_discontinuity & self.is_feasible

    @property
    def has_discontinuity(self) -> Array:
        return self.sensitivity.discontinuity_ids != 0

    @property
    def is_pending(self) -> Array:
        """A mask of the perturbations that can be refitted, but are not, (m,)."""
        return self.is_feasible & ~self.is_refitted

    @property
    def refit_cost(self) -> float:
        return self.pipeline_refitter.refit_cost

    @property
    def max_refit_flops(self) -> float:
        rules = self.state.sensitivity_analyzer.rules.values()
        return self.state.optimum.budget.get_max_pipeline_refit_flops(
            self.refit_cost, all(rule.is_cheap_to_fit for rule in rules)
        )

    def count_refits_within(self, flop_budget: float) -> int:
        """Count the further refits until all refits cost `flop_budget`, or `max_refit_flops`."""
        max_count = round(min(flop_budget, self.max_refit_flops) / self.refit_cost)
        return max(0, max_count - self.refit_count)

    @property
    def remaining_refit_count(self) -> int:
        return self.count_refits_within(np.inf)

    @property
    def remaining_cheap_refit_count(self) -> int:
        return self.count_refits_within(self.state.optimum.budget.pipeline_flops_beyond_target)

    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        if len(perturbation_indices):
            self.refit_perturbations(perturbation_indices)
            yield perturbation_indices, self.total_estimate[..., perturbation_indices]

    def refit_perturbations(self, perturbation_indices: IndexArray) -> None:
        """Store the exact entries of those `perturbation_indices` that are not refitted yet.

        If a refit has no optimum, its true entries are infinite, and its estimate is kept.
        """
        indices = perturbation_indices[~self.is_refitted[perturbation_indices]].tolist()
        edits = [self.edits.build_edit(index) for index in indices]
        for index, edit, outcome in zip(indices, edits, self.iter_outcomes(edits), strict=True):
            if not isinstance(outcome.error, NoOptimumError):
                entries = np.where(self.undefined_mask, 0, outcome.get_entries(edit))
                if self.has_unmeasured_discontinuity[index]:
                    self._share_discontinuity(index, entries - self.total_estimate[..., index])
                self.total_estimate[..., index] = entries
            self.is_refitted[index] = True
            self.has_unmeasured_discontinuity[index] = False
            self.error_bounds[..., index] = 0

    def iter_outcomes(self, edits: list[DatasetEdit]) -> Iterator[RefitOutcome]:
        """Refit after each of `edits`, and charge that to the budget."""
        self.refit_count += len(edits)
        return self.pipeline_refitter.iter_outcomes(edits)

    def measure_discontinuities(self) -> None:
        """Refit one perturbation for each discontinuity id, if the budget allows all of them."""
        indices = np.flatnonzero(self.has_unmeasured_discontinuity)
        ids = self.sensitivity.discontinuity_ids[indices]
        indices = np.sort(indices[np.unique(ids, return_index=True)[1]])
        if len(indices) <= self.remaining_refit_count:
            self.refit_perturbations(indices)

    def add_effect(
        self, perturbation_indices: RowIndexer, model_effect: Array, test_slice: slice = slice(None)
    ) -> Array:
        """Return `model_effect`, (..., r), plus the effect of r perturbations; exact if refitted.

        `test_slice` selects the test rows that `model_effect` covers.
        """
        return np.where(
            self.is_refitted[perturbation_indices],
            self.total_estimate[test_slice][..., perturbation_indices],
            model_effect + self.effect[test_slice][..., perturbation_indices],
        )

    def warn_budget_exceeded(self, relative_error: float | None = None) -> None:
        sensitivity = self.sensitivity
        names = sensitivity.names_with_unknown_discontinuities or sensitivity.transformer_names
        error_summary = (
            "is unknown and may exceed the tolerance"
            if relative_error is None
            else f"{relative_error:.3g} exceeds the tolerance {MAX_RELATIVE_ERROR}"
        )
        warn_at_user_call(
            f"Estimated relative error {error_summary}; dropping or adding a row changes the "
            f"fitted transformer {', '.join(map(repr, names))}, and the pipeline refit budget is "
            "exhausted. Call explain_groups or verify, which stay exact, or fit the transformer "
            "first and wrap it in FrozenEstimator to compute influence on fixed features.",
            ConvergenceWarning,
        )

    def _share_discontinuity(self, index: int, discontinuity_effect: Array) -> None:
        """Add the effect measured at perturbation `index` to all with the same discontinuity id.

        Their error bounds grow, because their own effects were estimated for the model before the
        discontinuity.
        """
        ids = self.sensitivity.discontinuity_ids
        indices = np.flatnonzero((ids == ids[index]) & self.is_pending)
        self.error_bounds[..., indices] += 2 * (
            np.abs(self.total_estimate[..., indices]) + self.entry_rms
        )
        self.effect[..., indices] += discontinuity_effect[..., None]
        self.total_estimate[..., indices] += discontinuity_effect[..., None]
        self.has_unmeasured_discontinuity[indices] = False


def _compute_refit_tolerance(state: ExplainerState) -> float:
    """Compute the residual tolerance at which a typical parameter delta is accurate enough.

    Dropping a typical row changes the residuals by about ``√(mean hat value / n)`` of their norm.
    """
    mean_hat_value = state.optimum.sketched_optimum.hat_values.mean()
    return _REFIT_RELATIVE_ERROR * float(
        np.sqrt(max(mean_hat_value, 1 / state.n_samples) / state.n_samples)
    )
