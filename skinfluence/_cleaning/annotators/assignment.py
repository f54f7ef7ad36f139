"""Annotators who were assigned items of different classes, as when work is split by topic.

Under one class prior for all items, a team that only saw cats could only be explained as biased
towards "cat", and its votes would be discounted. So each annotator's items have their own class
frequencies, with a Dirichlet prior of concentration 1 / ρ about the overall frequencies π:

    π[a, k] = (ρ M[a, k] + π_k) / (ρ n_a + 1)

M[a, k] is the expected number of a's n_a items that have the class k. An item's prior is multiplied
by a weighted geometric mean of ``π[a, k] / π_k`` over its annotators.
"""

import numpy as np

from ..._utils.arrays import TINY, safe_divide
from ..._utils.typing import Array
from .vote_matrix import VoteMatrix

# Items up to this quantile of the vote counts are taken to have no later votes (a heuristic).
_FIRST_ROUND_QUANTILE = 0.1
# Gives an item's annotators equal weights if none of them seems to be of the first round.
_MIN_ANNOTATOR_WEIGHT = 1e-3


class AssignmentModel:
    """The class frequencies of each annotator's items, which each `update` recomputes."""

    def __init__(self, votes: VoteMatrix, intraclass_correlation: float) -> None:
        self.votes = votes
        self.intraclass_correlation = intraclass_correlation
        # Subtracting 1 from M approximates leaving each item out of its own prior. It is scaled by
        # the fraction of items with several votes, since a single vote should keep its label.
        self.count_discount = np.mean(votes.item_vote_counts > 1)
        self.annotator_weights = _estimate_first_round_weights(votes) + _MIN_ANNOTATOR_WEIGHT
        self.item_weight_sums = votes.sum_over_item_annotators(self.annotator_weights[None])
        self.log_factors = np.zeros((votes.class_count, len(votes.item_vote_counts)))

    def compute_log_likelihoods(self) -> Array:
        """Return the log of the factor on each item's prior, (C, n)."""
        return self.log_factors

    def update(self, proba: Array, class_frequencies: Array) -> None:
        """Recompute the factors from each item's class probabilities, (C, n), given π, (C,)."""
        class_counts = self.votes.sum_over_annotator_items(proba)
        scaled_counts = self.intraclass_correlation * np.maximum(
            class_counts - self.count_discount, 0
        )
        log_ratios = np.log(
            (scaled_counts / class_frequencies[:, None] + 1) / (scaled_counts.sum(axis=0) + 1)
        )
        log_ratio_sums = self.votes.sum_over_item_annotators(self.annotator_weights * log_ratios)
        log_factors = log_ratio_sums / np.maximum(self.item_weight_sums, TINY)
        # A factor that all items share belongs to π.
        self.log_factors = log_factors - np.log(np.exp(log_factors).mean(axis=1, keepdims=True))


def _estimate_first_round_weights(votes: VoteMatrix) -> Array:
    """Estimate to what degree each annotator's items were chosen before any vote, (A,).

    The items of a tie-breaker were chosen by earlier votes, which the likelihood already counts.
    Such an annotator never votes on the items with the fewest votes. The weight is the ratio of the
    annotator's votes on those items to the number expected, up to 1.
    """
    vote_counts = votes.item_vote_counts
    has_few_votes = vote_counts <= np.quantile(vote_counts[vote_counts > 0], _FIRST_ROUND_QUANTILE)
    observed = has_few_votes @ votes.item_annotator_indicators
    total_counts = votes.annotator_vote_counts
    expected = total_counts * observed.sum() / total_counts.sum()
    return np.minimum((observed + 1) / (expected + 1), 1)


def estimate_intraclass_correlation(votes: VoteMatrix) -> float:
    """Estimate ρ from the labels that *other* annotators gave to each one's items.

    An annotator's own labels would confuse a bias with an assignment. Let O and E be the results of
    `VoteMatrix.count_other_labels`, and m_a the number of a's shared items. For
    Dirichlet-multinomial counts,

        mean(Σ_l (O − E)² / E) = (C − 1) (1 + (m_a − 1) ρ)

    which is solved for ρ over all annotators. The result may be negative.
    """
    observed, expected = votes.count_other_labels()
    shared_counts = observed.sum(axis=0).round()
    chi_squared = safe_divide((observed - expected) ** 2, expected).sum() / (votes.class_count - 1)
    active_count = np.count_nonzero(shared_counts)
    return float(safe_divide(chi_squared - active_count, shared_counts.sum() - active_count))
