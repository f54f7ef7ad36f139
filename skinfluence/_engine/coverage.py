"""Cover every row of a correction, so that no discontinuity of a transformer goes unnoticed."""

from collections.abc import Callable

import numpy as np

from .._influence.refinement.group_testing import (
    MIN_GROUP_TEST_REFIT_COUNT,
    GroupTester,
    run_group_test,
)
from .._influence.refit.model import refit_model
from .._objective.perturbation import Perturbation
from .._transformers.dataset_edit import DatasetEdit
from .._utils.typing import Array, IndexArray
from .correction import TransformerCorrection
from .edits import RowRemovals

# The relative error of a refit on fixed features, far below the tolerance of a residual.
_MODEL_REFIT_TOL = 5e-4
# Heuristic: a single row whose unexpected error has this score shows that the rules are incomplete.
_MIN_MISSED_DISCONTINUITY_SCORE = 1.0
# Heuristic: a row's error is expected up to this multiple of its bound, plus this fraction of its
# estimate, which covers the error of the model effect.
_EXPECTED_BOUND_MULTIPLE = 3
_EXPECTED_ESTIMATE_FRACTION = 0.5

# Maps errors, (..., r), to their squares in units of the squared tolerance, (r,).
ErrorScorer = Callable[[Array], Array]


def refit_all_if_affordable(correction: TransformerCorrection) -> None:
    """Refit every perturbation if a transformer has no rule, and the budget allows that.

    Only row removals can be group-tested, so other edits may use the whole budget.
    """
    if not correction.sensitivity.names_with_unknown_discontinuities:
        return
    flop_budget = np.inf
    if isinstance(correction.edits, RowRemovals):
        budget = correction.state.optimum.budget
        flop_budget = budget.get_pipeline_flops_to_target(correction.refit_cost)
    if np.count_nonzero(correction.is_pending) <= correction.count_refits_within(flop_budget):
        correction.refit_perturbations(np.flatnonzero(correction.is_pending))


def measure_remaining_errors(
    correction: TransformerCorrection, compute_scores: ErrorScorer, combine_scores: np.ufunc
) -> Array:
    """Group-test the rows that are not refitted, and return their residuals, (..., G).

    The residuals are infinite if the edits cannot be group-tested. If every transformer has a rule,
    the test is only a safety net. It then runs only if it is cheap, and its residuals count only if
    it finds a row that the rules missed, since groups cross thresholds that no single row does.
    """
    no_residuals = np.zeros((*correction.effect.shape[:-1], 1))
    has_rules = not correction.sensitivity.names_with_unknown_discontinuities
    if not correction.is_pending.any():
        return no_residuals
    if not isinstance(correction.edits, RowRemovals):
        return no_residuals if has_rules else no_residuals + np.inf

    if has_rules:
        budget = correction.state.optimum.budget
        max_refit_count = min(
            int(budget.pipeline_flops_beyond_target / correction.refit_cost),
            correction.remaining_refit_count,
        )
        if max_refit_count < MIN_GROUP_TEST_REFIT_COUNT:
            return no_residuals
        tester = _RemovalTester(correction, compute_scores, combine_scores, max_refit_count)
        run_group_test(tester, tester.find_untested_rows())
        if not tester.has_found_unexpected_error:
            return no_residuals
    tester = _RemovalTester(
        correction, compute_scores, combine_scores, correction.remaining_refit_count
    )
    residuals = run_group_test(tester, tester.find_untested_rows())
    return no_residuals if residuals is None else residuals


class _RemovalTester(GroupTester):
    """Tests groups of training rows.

    The residual of a group S is ``F(pipeline refit) − F(model refit) − Σ_{i∈S} effect_i``. Both
    refits are without S, and the second is on fixed features.
    """

    def __init__(
        self,
        correction: TransformerCorrection,
        score_errors: ErrorScorer,
        combine_scores: np.ufunc,
        max_refit_count: int,
    ) -> None:
        self.correction = correction
        self.state = correction.state
        self.score_errors = score_errors
        self.combine_scores = combine_scores
        self.final_refit_count = correction.refit_count + max_refit_count
        self.has_found_unexpected_error = False

    @property
    def remaining_refit_count(self) -> int:
        return self.final_refit_count - self.correction.refit_count

    def find_untested_rows(self) -> IndexArray:
        """Return the rows that are not refitted, except those with a known discontinuity."""
        return np.flatnonzero(self.correction.is_pending & ~self.correction.has_discontinuity)

    def compute_residuals(self, groups: list[IndexArray]) -> Array:
        correction = self.correction
        quantity = correction.quantity
        functional = quantity.functional
        optimum = self.state.optimum
        residuals = np.full((*correction.effect.shape[:-1], len(groups)), np.inf)
        perturbation = Perturbation.from_dropped_rows(groups, self.state.n_samples)
        feasible_indices = np.flatnonzero(~self.state.find_class_removals(perturbation))
        if not len(feasible_indices):
            return residuals
        param_deltas = refit_model(
            optimum, perturbation[feasible_indices], _MODEL_REFIT_TOL, on_failure="keep"
        )
        edits = [DatasetEdit(self.state.n_samples, groups[k]) for k in feasible_indices]
        outcomes = correction.iter_outcomes(edits)
        baseline_values = functional.compute_value_at_params(optimum.theta)
        for k, edit, outcome, param_delta in zip(
            feasible_indices, edits, outcomes, param_deltas, strict=True
        ):
            if outcome.entries is None:
                continue
            group_functional, group_baseline = quantity.select_test_rows(edit, baseline_values)
            model_entries = quantity.compute_entries(
                group_functional.compute_value_at_params(optimum.theta + param_delta),
                group_baseline,
            )
            residuals[..., k] = quantity.compute_group_residual(
                outcome.entries - model_entries, correction.effect, groups[k]
            )
        residuals[correction.undefined_mask] = 0
        return np.nan_to_num(residuals, nan=np.inf, posinf=np.inf, neginf=np.inf)

    def compute_scores(self, residuals: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.score_errors(residuals)

    def refit_rows(self, row_indices: IndexArray) -> None:
        correction = self.correction
        estimates = correction.total_estimate[..., row_indices]
        expected_errors = _EXPECTED_BOUND_MULTIPLE * correction.error_bounds[..., row_indices]
        expected_errors += _EXPECTED_ESTIMATE_FRACTION * np.abs(estimates)
        correction.refit_perturbations(row_indices)
        errors = np.abs(correction.total_estimate[..., row_indices] - estimates)
        scores = self.compute_scores(np.maximum(errors - expected_errors, 0))
        self.has_found_unexpected_error |= bool(scores.max() > _MIN_MISSED_DISCONTINUITY_SCORE)
