"""Refine top-k rankings by refitting the rows that are in the top k, or could enter it.

`rankings` defines the terms and shapes.
"""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..._utils.typing import Array, IndexArray
from ..._utils.warning_filters import warn_at_user_call
from ..approximator import NewtonApproximator
from ..estimates.newton_steps import NewtonSteps
from ..refit.base import BudgetedRefitter
from ..refit.deltas import ModelRefitter
from .rankings import RankingKind, TopKCandidates, TopKRanking, TopKRefinementState

# The candidate count grows by this factor when a contender is near the cutoff.
_CANDIDATE_GROWTH_FACTOR = 4
# Heuristic: `transformer_bound` is multiplied by this while the refits are cheap.
_TRANSFORMER_BOUND_SAFETY_FACTOR = 3

_BUDGET_EXHAUSTED_MESSAGE = (
    "The refit budget is exhausted before the top-k ranking converged (k={k}). The listed values "
    "are accurate, but an unlisted row whose error bound overlaps them may belong in a list. "
    "Decrease k, or increase regularization (lower C or raise alpha)."
)


def refine_top_k(
    approximator: NewtonApproximator,
    find_candidates: Callable[[NewtonSteps, int], TopKCandidates],
    evaluate_param_deltas: Callable[[IndexArray, Array], Array],
    n_rankings: int,
    k: int,
    kind: RankingKind,
    first_order: bool,
    estimator_refitter: BudgetedRefitter | None = None,
) -> TopKRanking:
    """Refit in batches until every ranking has converged; warn if a budget is exhausted first.

    ``find_candidates(steps, M)`` returns the estimates.
    ``evaluate_param_deltas(row_indices, param_deltas)`` returns the values, (t, r), after refits of
    the model, (r, K, p). A row that is still inaccurate after such a refit, because of its
    `transformer_bound`, goes to `estimator_refitter`.

    The search restarts if M proves too small, or if a more accurate inverse Hessian would cost less
    than the pending refits.
    """
    # Selecting an optimum selects its inverse Hessian. Budgets and costs are in FLOPs.
    budget = approximator.budget
    optimum = approximator.get_best_available_optimum(
        budget.get_inverse_flops_for_solves(n_rankings, approximator.optimum.solve_cost)
    )
    # With `first_order`, the estimates are the requested values, so k candidates suffice.
    n_candidates = k if first_order else 3 * k + 40
    refitted_indices: set[int] = set()
    transformer_policy = _TransformerBoundPolicy(estimator_refitter, k)
    while True:
        steps = approximator.get_leave_one_out_steps(
            optimum if first_order else optimum.sketched_optimum, first_order
        )
        model_refitter = ModelRefitter(
            steps,
            evaluate_param_deltas,
            "top_k_value",
            approximator.executor,
            np.arange(steps.n_perturbations),
        )
        state = TopKRefinementState(find_candidates(steps, n_candidates), k, kind)
        upgrade_cost = approximator.get_inverse_upgrade_cost(optimum)
        # Each batch makes at least one new refit, so the loop terminates.
        for refit_batch_index in count():
            spent_flops = len(refitted_indices) * optimum.refit_cost
            state.is_over_budget = (
                spent_flops > len(state.row_indices) * budget.conservative_top_k_refit_flops
            )
            listed_mask, contender_mask = transformer_policy.find_unconverged_candidates(state)
            # Before the first batch has calibrated the bounds, there are far too many contenders.
            pending_mask = listed_mask | contender_mask if refit_batch_index else listed_mask
            pending_model_refit_count = state.count_rows(pending_mask & state.needs_model_refit)
            if pending_model_refit_count * optimum.refit_cost > upgrade_cost:
                optimum = approximator.get_optimum_for_budget(upgrade_cost)
                break
            has_contender_at_cutoff = (contender_mask & state.candidates.is_near_cutoff).any()
            # The bounds are tight enough for this test only after two batches.
            if (
                refit_batch_index > 1
                and has_contender_at_cutoff
                and n_candidates < steps.n_perturbations
            ):
                n_candidates *= _CANDIDATE_GROWTH_FACTOR
                break
            is_model_budget_exhausted = spent_flops > budget.get_top_k_refit_flops(
                len(state.row_indices), optimum.refit_cost
            )
            if not listed_mask.any() and (is_model_budget_exhausted or not contender_mask.any()):
                if contender_mask.any():
                    warn_at_user_call(_BUDGET_EXHAUSTED_MESSAGE.format(k=k), ConvergenceWarning)
                transformer_policy.warn_if_budget_exceeded()
                return state.build_ranking()
            model_indices, estimator_indices = state.select_next_refit_batch(
                listed_mask, contender_mask, refit_batch_index
            )
            refitted_indices.update(model_indices.tolist())
            for row_indices, values in model_refitter.iter_exact_values(model_indices):
                state.record_model_refits(row_indices, values)
            for row_indices, values in transformer_policy.iter_exact_values(estimator_indices):
                state.record_estimator_refits(row_indices, values)


class _TransformerBoundPolicy:
    """Decides how strictly `transformer_bound` is enforced, given the budget of `refitter`.

    The policy only ever relaxes. It starts with a safety factor on the bounds, and drops that once
    it requires more than the cheap refits. If the budget is insufficient even so, it ignores the
    bounds of unlisted candidates, and after 3 k more refits all of them.
    """

    def __init__(self, refitter: BudgetedRefitter | None, k: int) -> None:
        self.refitter = refitter
        self.safety_factor = _TRANSFORMER_BOUND_SAFETY_FACTOR
        self.is_budget_exceeded = False
        self.remaining_refits_over_budget = 3 * k

    def find_unconverged_candidates(self, state: TopKRefinementState) -> tuple[Array, Array]:
        """Return boolean masks of the inaccurate listed candidates and contenders, both (t, M)."""
        if self.refitter is None:
            return state.find_unconverged_candidates(0.0, 0.0)
        bounds = state.compute_transformer_bounds()

        def count_pending_refits() -> int:
            scaled_bounds = self.safety_factor * bounds
            masks = state.find_unconverged_candidates(scaled_bounds, scaled_bounds)
            return state.count_rows((masks[0] | masks[1]) & state.is_inaccurate(scaled_bounds))

        if count_pending_refits() > self.refitter.remaining_cheap_refit_count:
            self.safety_factor = 1
        # Refits eliminate most contenders, and the first ones calibrate the bounds.
        max_pending_count = 4 * self.refitter.remaining_refit_count
        if state.is_transformer_bound_calibrated or not max_pending_count:
            self.is_budget_exceeded |= count_pending_refits() > max_pending_count
        bounds = self.safety_factor * bounds
        if not self.is_budget_exceeded:
            return state.find_unconverged_candidates(bounds, bounds)
        return state.find_unconverged_candidates(bounds if self._max_batch_size else 0.0, 0.0)

    def iter_exact_values(self, row_indices: IndexArray) -> Iterator[tuple[IndexArray, Array]]:
        """Refit as many of `row_indices` as the budget allows."""
        if self.refitter is None:
            return
        row_indices = row_indices[: self._max_batch_size]
        if self.is_budget_exceeded:
            self.remaining_refits_over_budget -= len(row_indices)
        yield from self.refitter.iter_exact_values(row_indices)

    def warn_if_budget_exceeded(self) -> None:
        if self.refitter is not None and self.is_budget_exceeded:
            self.refitter.warn_budget_exceeded()

    @property
    def _max_batch_size(self) -> int:
        assert self.refitter is not None
        if self.is_budget_exceeded:
            return min(self.refitter.remaining_refit_count, self.remaining_refits_over_budget)
        return self.refitter.remaining_refit_count
