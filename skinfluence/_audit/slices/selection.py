"""Select the next slice by exact refits. Only the validation rows of the search are read."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array, IndexArray
from .beam import MAX_SLICE_FRACTION
from .conditions import Conjunction, remove_label_conditions
from .confirmation import compute_label_score
from .proposals import interleave_lists
from .state import Candidate, SearchState
from .statistics import compute_excess_statistic

# Heuristic: the weight of the search rows relative to the training rows, in the reference model
# that still contains the rule and in the one that is fitted without its region.
_INITIAL_VALIDATION_SHARE = 1.0
_FINAL_VALIDATION_SHARE = 0.3
# Heuristic: the cost of each condition, in units of a candidate's score.
_CONDITION_PENALTY = 0.5
# Heuristic: the z-score from which a part of a slice replaces it.
_MIN_DENSER_SCORE = 4.0
# Heuristic: the z-score that a part of a class is larger in the training rows, for a refit.
_MIN_EXCESS_SCORE = 1.28


class RefitCounts(NamedTuple):
    """The largest number of refits in each stage of `select_candidate`."""

    initial: int
    refined: int
    shortened: int


class Selection(NamedTuple):
    candidate: Candidate
    # The reference model's predictions for each output, (N, classes or 1).
    predictions: list[Array]


def select_candidate(state: SearchState, counts: RefitCounts) -> Selection | None:
    """Return the best candidate among the remaining rows, or None if there is no proposal."""
    proposer, is_active = state.proposer, state.is_active
    pool = _CandidatePool(state)
    predictions = proposer.predict_reference(is_active, _INITIAL_VALIDATION_SHARE)
    # To first order, this difference is the reference model's influence on the search rows' loss.
    train_only_predictions = proposer.predict_reference(is_active, 0.0)
    errors = proposer.compute_errors(predictions)
    harm = errors - proposer.compute_errors(train_only_predictions)
    proposal_lists = [
        proposer.propose_by_likelihood(predictions, is_active, counts.initial),
        proposer.propose_by_harm(harm, is_active, counts.initial),
    ]
    if not any(state.problem.class_counts):
        # An extreme target's errors are both clipped, so its harm is zero.
        by_error = proposer.propose_by_harm(errors, is_active, 1)
        proposal_lists.append([terms for terms in by_error if not remove_label_conditions(terms)])
    candidates = pool.refit_proposals(interleave_lists(proposal_lists), counts.initial)
    if not candidates:
        return None
    best = _select_best(state, candidates, predictions)

    # The reference has partly learnt the rule, so it is fitted again without the best region.
    is_region = state.index.compute_mask(remove_label_conditions(best.conjunction))
    if is_region[is_active].mean() > MAX_SLICE_FRACTION:
        is_region = best.mask
    predictions = proposer.predict_reference(is_active & ~is_region, _FINAL_VALIDATION_SHARE)
    proposals = proposer.propose_by_likelihood(predictions, is_active, 1)
    candidates += pool.refit_proposals(proposals, counts.refined)
    best = _select_best(state, candidates, predictions)
    candidates += pool.refit_proposals(_list_subsets(state, best.conjunction), counts.shortened)
    best = _select_best(state, candidates, predictions)

    # A wide condition may cover several rules, and the correct rows between them.
    errors = proposer.compute_errors(predictions)
    if parts := [part for part in candidates if _is_denser_part(state, part, best, errors)]:
        best = _select_best(state, parts, predictions)
    return Selection(best, predictions)


def _select_best(
    state: SearchState, candidates: list[Candidate], predictions: list[Array]
) -> Candidate:
    """Return the candidate with the highest sum of z-scores, for wrong labels and a lower loss.

    The losses of a few search rows are too noisy to decide alone. They share one standard error,
    since each candidate's own would favor small slices.
    """
    changes = np.array([candidate.loss_changes[state.is_search] for candidate in candidates])
    standard_error = np.median(changes.std(axis=1)) / np.sqrt(changes.shape[1])
    scores = -changes.mean(axis=1) / (standard_error or 1.0)
    for k, candidate in enumerate(candidates):
        scores[k] += compute_label_score(state, candidate, predictions, state.is_search)
        scores[k] -= _CONDITION_PENALTY * len(candidate.conjunction)
    return candidates[scores.argmax()]


def _is_denser_part(state: SearchState, part: Candidate, whole: Candidate, errors: Array) -> bool:
    """Return True if `part` is a harmful subset of `whole`, no longer, with higher `errors`."""
    is_part, is_whole = part.mask & state.is_active, whole.mask & state.is_active
    if len(part.conjunction) > len(whole.conjunction) or not is_whole[is_part].all():
        return False
    score, _ = compute_excess_statistic(errors, is_part, is_whole & ~is_part, state.strata)
    return score > _MIN_DENSER_SCORE and part.loss_changes[state.is_search].mean() < 0


def _list_subsets(state: SearchState, conjunction: Conjunction) -> list[Conjunction]:
    """Return the shorter conjunctions that are not too large for a slice, smallest first."""
    subsets = [
        subset
        for length in range(1, len(conjunction))
        for subset in combinations(conjunction, length)
        if state.count_active_rows(subset) <= MAX_SLICE_FRACTION * state.is_active.sum()
    ]
    return sorted(subsets, key=state.count_active_rows)


class _CandidatePool:
    """Refits proposals, once for each set of rows."""

    def __init__(self, state: SearchState) -> None:
        self.state = state
        self._changes_by_rows: dict[bytes, Array] = {}

    def refit_proposals(self, proposals: list[Conjunction], refit_count: int) -> list[Candidate]:
        """Return the removable `proposals` that the first `refit_count` new refits cover."""
        state = self.state
        proposals = [proposal for proposal in proposals if not self._is_prior_shift(proposal)]
        masks = [state.index.compute_mask(proposal) for proposal in proposals]
        keys = [np.packbits(mask & state.is_active).tobytes() for mask in masks]
        new_rows: dict[bytes, IndexArray] = {}
        for key, mask in zip(keys, masks, strict=True):
            is_new = key not in self._changes_by_rows and key not in new_rows
            if is_new and len(new_rows) < refit_count and state.is_removable(mask):
                new_rows[key] = state.get_training_rows(mask)
        if new_rows:
            changes = state.compute_further_changes(list(new_rows.values()))
            self._changes_by_rows.update(zip(new_rows, changes.T, strict=True))
        candidates = [
            Candidate(proposal, mask, self._changes_by_rows[key])
            for proposal, mask, key in zip(proposals, masks, keys, strict=True)
            if key in self._changes_by_rows
        ]
        return [c for c in candidates if np.isfinite(c.loss_changes[state.is_search]).all()]

    def _is_prior_shift(self, proposal: Conjunction) -> bool:
        """Return True if `proposal` selects a share of one class that the search rows have too."""
        state = self.state
        sources = {term.source for term in proposal}
        if sources != {"feature", "label"} or not any(state.problem.class_counts):
            return False
        indicator = state.index.compute_mask(proposal).astype(float)
        is_search = state.proposer.is_search
        score, _ = compute_excess_statistic(indicator, state.is_active, is_search, state.strata)
        return score < _MIN_EXCESS_SCORE
