"""Update the posterior of every row from the reviewed labels of some.

Each hypothesis about the noise gives a posterior and an evidence: the probability of the reviewed
labels, given the labels in y. The result is their Bayesian average.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from ..._utils.arrays import TINY
from ..._utils.typing import Array, IndexArray
from ..posterior import LabelPosterior, NoiseHypothesis

# The assumed probability that a reviewed label is itself wrong. Without it, one reviewer error on a
# confidently predicted row would refute every hypothesis that predicts well.
_REVIEWER_ERROR_PROBA = 0.005


def compute_true_entry_mask(
    posterior: LabelPosterior, row_indices: IndexArray, true_classes: IndexArray
) -> Array:
    """Return a mask of the entries that agree with the reviewed classes, (E, m).

    If a row has no entry for its true class, then all entries but its given label agree.
    """
    is_true = posterior.classes[:, row_indices] == true_classes
    is_true[1:] |= ~is_true.any(axis=0)
    return is_true


def compute_reviewed_label_likelihoods(is_true: Array) -> Array:
    """Return the likelihood of each reviewed label if an entry is the true class, (E, m)."""
    return np.where(is_true, 1 - _REVIEWER_ERROR_PROBA, _REVIEWER_ERROR_PROBA / (len(is_true) - 1))


def average_noise_hypotheses(
    prior: LabelPosterior, hypotheses: Sequence[NoiseHypothesis], corrections_only_proba: float
) -> LabelPosterior:
    """Average the `hypotheses`, whose evidences include their log prior probabilities.

    A review that lists only corrections says nothing about the other rows. So the `prior` keeps
    the weight `corrections_only_proba`.
    """
    weights = (1 - corrections_only_proba) * softmax(
        [hypothesis.log_evidence for hypothesis in hypotheses]
    )
    proba = corrections_only_proba * np.exp(prior.log_proba)
    systematic_proba = 0.0
    for weight, hypothesis in zip(weights, hypotheses, strict=True):
        proba += weight * np.exp(hypothesis.log_proba)
        if hypothesis.is_systematic:
            systematic_proba += weight
    return replace(prior, log_proba=np.log(proba + TINY), systematic_proba=systematic_proba)
