"""Beam search for the conjunctions with the highest score under a `Criterion`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array
from .conditions import Condition, Conjunction, select_round_threshold
from .criteria import Criterion
from .index import MIN_SLICE_SIZE, ConditionIndex

MAX_CONDITION_COUNT = 3
# The largest slice, as a share of the remaining training rows.
MAX_SLICE_FRACTION = 0.5
_BEAM_WIDTH = 10
# Heuristic: a further condition must raise the score by this factor, and by its description length.
_MIN_GAIN_FACTOR = 1.1
# Heuristic: results with a higher Jaccard similarity than this are duplicates.
_MAX_SIMILARITY = 0.7


class _ScoredConjunction(NamedTuple):
    score: float
    conjunction: Conjunction


def search_conjunctions(
    index: ConditionIndex, criterion: Criterion, result_count: int
) -> list[Conjunction]:
    """Return up to `result_count` dissimilar conjunctions, best first."""
    search = _BeamSearch(index, criterion)
    beam: list[Conjunction] = [()]
    found: list[_ScoredConjunction] = []
    for _ in range(MAX_CONDITION_COUNT):
        children = [child for parent in beam for child in search.extend_conjunction(parent)]
        best_children = search.select_dissimilar(children, _BEAM_WIDTH)
        refined = [search.refine_thresholds(child) for child in best_children]
        found += refined
        beam = [child.conjunction for child in refined]
    found = [item for item in found if search.has_valid_size(item.conjunction)]
    return search.select_dissimilar(found, result_count)


class _BeamSearch:
    def __init__(self, index: ConditionIndex, criterion: Criterion) -> None:
        self.index = index
        self.criterion = criterion
        self.is_active = criterion.values[:, 0] > 0
        self.is_used = criterion.values.any(axis=1)

    def has_valid_size(self, conjunction: Conjunction) -> bool:
        size = (self.index.compute_mask(conjunction) & self.is_active).sum()
        return bool(MIN_SLICE_SIZE <= size <= MAX_SLICE_FRACTION * self.is_active.sum())

    def extend_conjunction(self, parent: Conjunction) -> list[_ScoredConjunction]:
        """Return the best extensions of `parent` by one condition."""
        index = self.index
        mask = index.compute_mask(parent)
        sums = index.compute_sums(np.flatnonzero(mask & self.is_used), self.criterion.values)
        scores = self._compute_penalized_scores(sums, parent, index.condition_lengths)
        is_allowed = (sums[:, 0] >= MIN_SLICE_SIZE) & (sums[:, 0] < (mask & self.is_active).sum())
        if not self.criterion.allows_label:
            is_allowed &= ~index.is_label_condition
        allowed = np.flatnonzero(is_allowed)
        children: list[_ScoredConjunction] = []
        used_directions = {(term.name, term.operator) for term in parent}
        for k in allowed[np.argsort(-scores[allowed], kind="stable")]:
            condition = index.conditions[k]
            if condition.column is not None:
                # One threshold per column and direction suffices, since it is refined later.
                if (condition.name, condition.operator) in used_directions:
                    continue
                used_directions.add((condition.name, condition.operator))
            children.append(_ScoredConjunction(scores[k], (*parent, condition)))
            if len(children) == _BEAM_WIDTH:
                break
        return children

    def refine_thresholds(self, conjunction: Conjunction) -> _ScoredConjunction:
        """Optimize each threshold in turn, with the other conditions held fixed."""
        terms = list(conjunction)
        for k, term in enumerate(terms):
            if term.column is not None:
                other_mask = self.index.compute_mask((*terms[:k], *terms[k + 1 :]))
                terms[k] = self._optimize_threshold(term, other_mask & self.is_used)
        sums = self.criterion.values[self.index.compute_mask(tuple(terms))].sum(axis=0)
        last_length = self.index.description_lengths[terms[-1].name]
        scores = self._compute_penalized_scores(sums[None], tuple(terms[:-1]), last_length)
        return _ScoredConjunction(scores[0], tuple(terms))

    def select_dissimilar(self, items: list[_ScoredConjunction], count: int) -> list[Conjunction]:
        """Return the `count` best of `items`, without those similar to a better one."""
        selected: list[Conjunction] = []
        masks: list[Array] = []
        for _, conjunction in sorted(items, key=lambda item: -item.score):
            mask = self.index.compute_mask(conjunction) & self.is_active
            if all((mask & m).sum() <= _MAX_SIMILARITY * (mask | m).sum() for m in masks):
                selected.append(conjunction)
                masks.append(mask)
            if len(selected) == count:
                break
        return selected

    def _compute_penalized_scores(
        self, sums: Array, parent: Conjunction, last_lengths: Array | float
    ) -> Array:
        parent_length = sum(self.index.description_lengths[term.name] for term in parent)
        scores = self.criterion.compute_scores(sums)
        discounted = np.minimum(scores, scores / _MIN_GAIN_FACTOR ** len(parent))
        return discounted - parent_length - last_lengths

    def _optimize_threshold(self, term: Condition, mask: Array) -> Condition:
        """Return `term` with the best threshold between two values of the rows of `mask`."""
        assert term.column is not None
        rows = np.flatnonzero(mask & ~np.isnan(term.column.values))
        sign = -1.0 if term.operator == ">" else 1.0
        rows = rows[np.argsort(sign * term.column.values[rows], kind="stable")]
        values = term.column.values[rows]
        sums = np.cumsum(self.criterion.values[rows], axis=0)[:-1]
        is_finite = np.isfinite(values)
        is_gap = (values[:-1] != values[1:]) & is_finite[:-1] & is_finite[1:]
        gaps = np.flatnonzero(is_gap & (sums[:, 0] >= MIN_SLICE_SIZE))
        if not len(gaps):
            return term
        best_gap = gaps[self.criterion.compute_scores(sums[gaps]).argmax()]
        return replace(term, value=select_round_threshold(*sorted(values[best_gap : best_gap + 2])))
