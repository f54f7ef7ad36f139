"""Search for a small set of training rows whose removal flips a criterion.

The problem is that of Broderick, Giordano and Meager (2020). A row's *margin decrease* is the
estimated reduction of the criterion's margin when that row is dropped. The estimates only guide
the search. Each set is verified by an exact refit of the whole estimator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.utils import Bunch

from ..._analysis.explainer_state import ExplainerState
from ..._engine.engine import InfluenceEngine
from ..._influence.approximator import NewtonApproximator
from ..._objective.objective import Objective
from ..._optimize.errors import NoOptimumError
from ..._optimize.iterate import Iterate
from ..._sklearn.inputs import EvaluationSet
from ..._utils.typing import Array, IndexArray
from .criteria import FlipCriterion

# Heuristic: the number of criteria to search, if a conclusion has several.
_MAX_CRITERIA_SEARCHED = 3
# Heuristic: pruning stops after this many refits that do not keep the criterion flipped.
_MAX_PRUNING_FAILURES = 12
# The tolerance of the optima and solves that only guide the search.
_SEARCH_HEURISTIC_TOL = 1e-4

_EMPTY_INDICES = np.zeros(0, np.intp)


@dataclass(eq=False)
class _RemovalRefit:
    """An exact refit of `full_objective` without `dropped_indices`, and the criterion there."""

    full_objective: Objective
    criterion: FlipCriterion
    dropped_indices: IndexArray
    theta: Array
    # The optimum on the refitted features, if they change. `criterion` is then in their columns.
    new_features_iterate: Iterate | None = None

    @cached_property
    def iterate(self) -> Iterate:
        return Iterate(self.full_objective.drop_rows(self.dropped_indices), self.theta)

    @cached_property
    def margin(self) -> float:
        return self.criterion.compute_margin(self._criterion_iterate)

    @cached_property
    def is_flipped(self) -> bool:
        return self.criterion.is_flipped(self._criterion_iterate)

    @property
    def _criterion_iterate(self) -> Iterate:
        """The iterate for the criterion. Rows are only dropped if it depends on more than θ."""
        if self.new_features_iterate is not None:
            return self.new_features_iterate
        return (
            self.iterate
            if self.criterion.is_data_dependent
            else Iterate(self.full_objective, self.theta)
        )


def find_smallest_flip_set(
    state: ExplainerState,
    criteria: list[FlipCriterion],
    evaluation_set: EvaluationSet | None,
    max_dropped_rows: int,
) -> Bunch:
    """Search for a set of at most `max_dropped_rows` rows that flips one of `criteria`.

    Each criterion is searched greedily and by bisection. Each set found is pruned, and later
    searches must find a smaller one. The result need not be the global minimum. `evaluation_set`
    is the test row of a prediction criterion, or None for a coefficient.
    """
    best_refit = None
    with state.executor.create_progress_bar("Refits", None) as progress_bar:
        searches = [
            _FlipSearch(state, criterion, evaluation_set, progress_bar.update)
            for criterion in criteria
        ]
        # The criterion with the smallest margin does not always need the fewest rows.
        searches[1:] = sorted(searches[1:], key=_FlipSearch.estimate_flip_set_size)
        for search in searches[:_MAX_CRITERIA_SEARCHED]:
            for find_flip_set in (search.find_flip_set_greedily, search.find_flip_set_by_bisection):
                removal_refit = find_flip_set(max_dropped_rows)
                if removal_refit is not None:
                    best_refit = search.prune_flip_set(removal_refit)
                    max_dropped_rows = len(best_refit.dropped_indices) - 1
    if best_refit is None:
        return Bunch(rows=_EMPTY_INDICES.copy(), found=False)
    return Bunch(rows=best_refit.dropped_indices, found=True)


class _FlipSearch:
    """The search for one criterion. `on_refit` is called once per refit, to report progress."""

    def __init__(
        self,
        state: ExplainerState,
        criterion: FlipCriterion,
        evaluation_set: EvaluationSet | None,
        on_refit: Callable[[], object],
    ) -> None:
        self.state = state
        self.on_refit = on_refit
        self.evaluation_set = evaluation_set
        self.approximator = approximator = state.approximator
        self.criterion = criterion
        self.objective = approximator.optimum.objective
        self.initial_margin = criterion.compute_margin(approximator.optimum.iterate)
        self.margin_decreases = self._estimate_margin_decreases(approximator, use_leverage=False)
        self.first_order_ranking = self._rank_rows_by_margin_decrease(
            self.margin_decreases, _EMPTY_INDICES
        )

    def estimate_flip_set_size(self) -> int:
        """Count the top-ranked rows whose first-order decreases sum to less than the margin."""
        return _count_rows_below_cumulative_total(
            self.margin_decreases[self.first_order_ranking], self.initial_margin
        )

    def find_flip_set_greedily(self, max_dropped_rows: int) -> _RemovalRefit | None:
        """Drop the rows predicted to remove a third of the margin, refit, and repeat.

        The margin decreases are re-estimated at each refit. Return None if the criterion does not
        flip within `max_dropped_rows` rows, or a refit fails.
        """
        dropped_indices = _EMPTY_INDICES
        approximator = self.approximator
        margin = self.initial_margin
        while len(dropped_indices) < max_dropped_rows:
            margin_decreases = self._estimate_margin_decreases(
                approximator, use_leverage=approximator.optimum.inverse.is_exact
            )
            order = self._rank_rows_by_margin_decrease(margin_decreases, dropped_indices)
            order = order[: max_dropped_rows - len(dropped_indices)]
            if not len(order):
                return None
            # Heuristic: early batches are small too, since each removal increases the influence
            # of other rows.
            max_extra_rows = len(dropped_indices) // 2 + max_dropped_rows // 50
            row_count = 1 + min(
                _count_rows_below_cumulative_total(margin_decreases[order], margin / 3),
                max_extra_rows,
            )
            dropped_indices = np.append(dropped_indices, order[:row_count])
            removal_refit = self._refit_without_rows(dropped_indices)
            if removal_refit is None or removal_refit.is_flipped:
                return removal_refit
            margin = removal_refit.margin
            approximator = self.approximator.build_for_objective(
                removal_refit.iterate, _SEARCH_HEURISTIC_TOL, approximator.optimum.inverse
            )
        return None

    def find_flip_set_by_bisection(self, max_dropped_rows: int) -> _RemovalRefit | None:
        """Bisect for the shortest prefix of `first_order_ranking` that flips the criterion.

        Return None if no tested prefix of at most `max_dropped_rows` rows flips it.
        """
        best_refit = None
        lower_bound = 0
        upper_bound = min(max_dropped_rows, len(self.first_order_ranking)) + 1
        prefix_length = upper_bound - 1
        while lower_bound < prefix_length:
            removal_refit = self._refit_without_rows(self.first_order_ranking[:prefix_length])
            if removal_refit is not None and removal_refit.is_flipped:
                best_refit = removal_refit
                upper_bound = prefix_length
            elif removal_refit is not None and removal_refit.margin > 0:
                lower_bound = prefix_length
            else:
                # The refit has no optimum, or overshot to significance with the opposite sign.
                upper_bound = prefix_length
            prefix_length = (lower_bound + upper_bound) // 2
        return best_refit

    def prune_flip_set(self, removal_refit: _RemovalRefit) -> _RemovalRefit:
        """Reinsert dropped rows while the criterion stays flipped, by ascending margin increase.

        Each attempt reinserts half of the rows that are predicted to fit within the slack,
        ``−margin``. A failed attempt halves the batch size, or keeps a single row dropped.
        """
        margin_increases = self._estimate_reinsertion_margin_increases(removal_refit)
        order = removal_refit.dropped_indices[
            np.argsort(margin_increases[removal_refit.dropped_indices])
        ]
        max_batch_size = len(order)
        failure_count = 0
        while (
            failure_count < _MAX_PRUNING_FAILURES
            and len(order)
            and len(removal_refit.dropped_indices) > 1
        ):
            slack_row_count = int(
                np.sum(np.cumsum(margin_increases[order]) < -removal_refit.margin)
            )
            row_count = max(1, min(slack_row_count // 2, max_batch_size))
            pruned_refit = self._refit_without_rows(
                removal_refit.dropped_indices[
                    ~np.isin(removal_refit.dropped_indices, order[:row_count])
                ]
            )
            if pruned_refit is not None and pruned_refit.is_flipped:
                removal_refit = pruned_refit
                order = order[row_count:]
                continue
            failure_count += 1
            max_batch_size = row_count // 2
            if row_count == 1:
                # The flip requires this row to stay dropped.
                order = order[1:]
        return removal_refit

    def _refit_without_rows(self, row_indices: IndexArray) -> _RemovalRefit | None:
        """Refit the whole estimator without `row_indices`.

        Return None if the refit has no optimum, or lacks the criterion's feature.
        """
        self.on_refit()
        try:
            param_delta = self.approximator.compute_group_removal_delta(row_indices)
            refit = InfluenceEngine(self.state).refit_if_features_change(
                row_indices, self.evaluation_set
            )
        except NoOptimumError:
            return None
        theta = self.approximator.optimum.theta + param_delta
        if refit is None:
            return _RemovalRefit(self.objective, self.criterion, row_indices, theta)
        criterion = self.criterion.with_refitted_features(refit)
        if criterion is None:
            return None
        return _RemovalRefit(
            self.objective, criterion, row_indices, theta, refit.problem.fitted_iterate
        )

    def _estimate_margin_decreases(
        self, approximator: NewtonApproximator, use_leverage: bool
    ) -> Array:
        """Estimate each row's margin decrease, (n,), at the optimum of `approximator`."""
        theta_gradient, row_derivatives = self.criterion.compute_margin_gradient(
            approximator.optimum.iterate
        )
        return -(
            approximator.estimate_unrefined_influence(theta_gradient, use_leverage)
            + row_derivatives
        )

    def _estimate_reinsertion_margin_increases(self, removal_refit: _RemovalRefit) -> Array:
        """Estimate the margin increase from reinserting each row, (n,).

        To first order it is ``−(g_i ⊗ z_i) · H⁻¹ ∇margin``, at the optimum of `removal_refit`.
        """
        nearby_inverse = self.approximator.optimum.inverse
        optimum = self.approximator.build_for_objective(
            removal_refit.iterate, _SEARCH_HEURISTIC_TOL, nearby_inverse
        ).optimum
        theta_gradient, _ = self.criterion.compute_margin_gradient(optimum.iterate)
        products = self.objective.design.matmul(
            optimum.solve(theta_gradient, _SEARCH_HEURISTIC_TOL)
        )[0]
        g = self.objective.compute_pointwise_gradient(optimum.raw_prediction)
        return -(products * g).sum(axis=0)

    def _rank_rows_by_margin_decrease(
        self, margin_decreases: Array, dropped_indices: IndexArray
    ) -> IndexArray:
        """Return the rows with a positive margin decrease, in descending order of it.

        `dropped_indices` and the last row of each class are excluded.
        """
        order = np.argsort(-margin_decreases, kind="stable")
        order = self.objective.weights.exclude_last_row_per_class(
            order[~np.isin(order, dropped_indices)]
        )
        return order[margin_decreases[order] > 0]


def _count_rows_below_cumulative_total(margin_decreases: Array, total: float) -> int:
    return int(np.searchsorted(np.cumsum(margin_decreases), total))
