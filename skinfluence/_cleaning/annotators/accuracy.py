"""Each annotator's accuracy and its standard error, from the items' class probabilities."""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array
from .vote_matrix import VoteMatrix

# The weight of the mean accuracy in each annotator's, in votes (a heuristic). It is small because
# the class probabilities already reflect the prior on annotators.
_ACCURACY_PSEUDO_COUNT = 0.5
# The standard error of the correction for shared errors, relative to that correction (a heuristic).
_RELATIVE_CALIBRATION_ERROR = 0.5


class AnnotatorAccuracy(NamedTuple):
    """Each array is (A,). An annotator with no vote has NaN as accuracy and standard error."""

    accuracy: Array
    accuracy_std: Array
    vote_count: Array


def estimate_annotator_accuracy(
    votes: VoteMatrix, proba: Array, total_variations: Array
) -> AnnotatorAccuracy:
    """Estimate the rate at which each annotator is correct.

    Let p_v be the probability of vote v's label in `proba`, (C, n), and m its mean over all votes.
    For an annotator with n votes, and the pseudo-count κ,

        accuracy r = (Σ_v p_v + κ m) / (n + κ)
        variance   = q (1 − q) / (n + 3) + Σ_v p_v (1 − p_v) / (n + 2)² + (ρ Δ)²

    The first term is the variance of a beta posterior, whose mean is q = (Σ_v p_v + 1) / (n + 2).
    The second is for the unknown classes, and the third for the calibration. Δ is the mean of the
    `total_variations`, (n,), by which it changed the annotator's items, and ρ is
    `_RELATIVE_CALIBRATION_ERROR`.
    """

    def sum_by_annotator(item_values: Array) -> Array:
        return votes.sum_by_annotator(votes.sum_label_values(item_values))

    vote_counts = votes.annotator_vote_counts
    total_counts = np.where(vote_counts > 0, vote_counts + _ACCURACY_PSEUDO_COUNT, np.nan)
    correct_counts = sum_by_annotator(proba)
    mean_accuracy = correct_counts.sum() / vote_counts.sum()
    accuracies = (correct_counts + _ACCURACY_PSEUDO_COUNT * mean_accuracy) / total_counts

    calibration_shifts = total_variations @ votes.item_annotator_indicators / total_counts
    beta_means = (correct_counts + 1) / (vote_counts + 2)
    variances = (
        beta_means * (1 - beta_means) / (vote_counts + 3)
        + sum_by_annotator(proba * (1 - proba)) / (vote_counts + 2) ** 2
        + (_RELATIVE_CALIBRATION_ERROR * calibration_shifts) ** 2
    )
    return AnnotatorAccuracy(accuracies, np.sqrt(variances), vote_counts.astype(np.intp))
