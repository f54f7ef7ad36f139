"""Rules: annotators that abstain unless they recognise one of a few classes, such as by a keyword.

Given that a one-class rule voted, its label is certain, so a confusion matrix would find it
uninformative. The evidence is that it voted at all. With r the precision of a rule's votes for the
class l, and π_l the frequency of that class, such a vote multiplies the odds of l by

    odds(r) / odds(π_l)

A person who always gives the same label has r = π_l, and so has no effect.
"""

import numpy as np
from scipy.special import comb, expit, logit

from ..._utils.typing import Array
from .vote_matrix import VoteMatrix

# These heuristics were chosen on the development sets of benchmarks/vote_sets.py. Rules overlap too
# little to identify their precision. So on an item that only rules judged, a vote counts as correct
# with this weight, and by the posterior with the rest.
_MAX_PRESUMED_CORRECT_WEIGHT = 0.5
# That weight and the initial log odds ratios are multiplied by this power of the fraction of such
# items, or of rules among the annotators if that is larger. So the presumption does not extend to a
# few careless members of a crowd.
_PRESUMPTION_POWER = 3
_INITIAL_PRECISION = 0.8
# The weight of the mean precision in each rule's, in votes.
_PRECISION_PSEUDO_COUNT = 15.0
# A biased person or model may also omit some labels. Under this cap on the evidence, annotators
# with several labels count as rules only if about half of all annotators omit labels.
_MAX_SEVERAL_LABEL_LIKELIHOOD_RATIO = 3.0
# They must also tend to abstain on the classes that they omit.
_SELECTIVE_RATE_RATIO = 0.8
_MIXTURE_ITERATION_COUNT = 20


def find_rule_pairs(votes: VoteMatrix) -> Array:
    """Return a mask of the pairs, (P,), whose annotator is more likely a rule than not.

    A rule uses d of the C labels, and otherwise abstains. Its prior on d is ``2 ** −d``, and
    all subsets of that size are equally likely. If the labels of an annotator's n votes have the
    total frequency f among all votes, the likelihood ratio for a rule is about

        f ** −n / (2 ** d · binomial(C, d))

    The fraction of rules among the annotators is fitted by EM.
    """
    pair_counts = votes.pair_vote_counts
    label_frequencies = np.bincount(votes.pair_labels, pair_counts) / pair_counts.sum()
    label_count = np.count_nonzero(label_frequencies)
    active_indices, annotator_indices, used_label_counts = np.unique(
        votes.pair_annotators, return_inverse=True, return_counts=True
    )
    used_frequencies = np.bincount(annotator_indices, label_frequencies[votes.pair_labels])
    vote_counts = np.bincount(annotator_indices, pair_counts)
    log_ratios = -vote_counts * np.log(used_frequencies) - used_label_counts * np.log(2)
    log_ratios -= np.log(comb(label_count, used_label_counts))
    can_be_rule = used_label_counts < label_count
    max_log_ratios = np.select(
        [~can_be_rule, used_label_counts > 1],
        [-np.inf, np.log(_MAX_SEVERAL_LABEL_LIKELIHOOD_RATIO)],
        np.inf,
    )
    log_ratios = np.minimum(log_ratios, max_log_ratios)
    has_several_labels = can_be_rule & (used_label_counts > 1)
    selectivity = _compute_selectivity_evidence(votes)[active_indices] @ has_several_labels
    log_ratios[has_several_labels] += min(selectivity, 0)
    # Repetition is the only evidence for a rule, so the fraction starts near zero.
    rule_proba = np.zeros(len(log_ratios))
    for _ in range(_MIXTURE_ITERATION_COUNT):
        rule_fraction = (rule_proba.sum() + 0.5) / (len(rule_proba) + 2)
        rule_proba = expit(log_ratios + logit(rule_fraction))
    return (rule_proba > 0.5)[annotator_indices]


def _compute_selectivity_evidence(votes: VoteMatrix) -> Array:
    """Compute each annotator's log likelihood ratio for abstaining on the classes that it omits.

    If it does, others give its items those labels at `_SELECTIVE_RATE_RATIO` times the usual rate.
    The number of such labels is taken to be Poisson.
    """
    is_omitted = votes.annotator_label_counts == 0
    observed, expected = (
        np.sum(counts * is_omitted, axis=0) for counts in votes.count_other_labels()
    )
    return observed * np.log(_SELECTIVE_RATE_RATIO) + (1 - _SELECTIVE_RATE_RATIO) * expected


class RuleModel:
    """The weight of each rule's vote, which each `update` recomputes."""

    def __init__(self, votes: VoteMatrix, is_rule_only_item: Array, rule_fraction: float) -> None:
        """`votes` are the rules', which are `rule_fraction` of the annotators.

        `is_rule_only_item`, (n,), marks the items that have no other vote.
        """
        self.votes = votes
        self.presumption = max(is_rule_only_item.mean(), rule_fraction) ** _PRESUMPTION_POWER
        self.presumed_correct_weights = (
            _MAX_PRESUMED_CORRECT_WEIGHT * self.presumption * is_rule_only_item
        )
        initial_log_odds_ratio = logit(_INITIAL_PRECISION) - logit(1 / votes.class_count)
        self.log_odds_ratios = np.full(
            len(votes.pair_labels), self.presumption * initial_log_odds_ratio
        )

    def compute_log_likelihoods(self) -> Array:
        """Compute the log likelihood of each item's votes, (C, n), up to a constant per item."""
        return self.votes.sum_label_scores(self.log_odds_ratios)

    def update(self, proba: Array, class_frequencies: Array) -> None:
        """Estimate r from each item's class probabilities, (C, n), given π, (C,)."""
        vote_counts = self.votes.pair_vote_counts
        correct_counts = self.votes.sum_label_values(
            proba + self.presumed_correct_weights * (1 - proba)
        )
        mean_precision = (correct_counts.sum() + _INITIAL_PRECISION) / (vote_counts.sum() + 1)
        precisions = (correct_counts + _PRECISION_PSEUDO_COUNT * mean_precision) / (
            vote_counts + _PRECISION_PSEUDO_COUNT
        )
        self.log_odds_ratios = logit(precisions) - logit(class_frequencies)[self.votes.pair_labels]
