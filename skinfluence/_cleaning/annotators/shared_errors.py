"""Calibrate the posterior for errors that annotators share.

The posterior T assumes that votes are independent given the class. Real annotators misread the
same items, so T is overconfident, and the votes alone cannot show by how much. Annotators who
favour some labels, and so do not err at random, tend to share more errors. Item i's calibrated
probabilities are

    (1 − w_i) T_i + w_i π,    w_i = u_i expit(c₀ + c₁ E + c₂ log(1 + g_i))

where π holds the class frequencies and E is `compute_bias_level`. g_i is the log ratio of the
item's two highest probabilities. u_i is a multiple of their difference, reduced if necessary so
that the most probable class stays the same.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit

from ..._utils.arrays import TINY, safe_divide
from ..._utils.typing import Array, IndexArray
from .vote_matrix import VoteMatrix

# c. The suite ``calibration`` of benchmarks/real_votes.py fits it on the development sets.
COEFFICIENTS = (31.8, 5.3, -2.8)
# ε and s (heuristics), between which the evidence has an effect.
_EVIDENCE_OFFSET = 1e-3
_EVIDENCE_SATURATION = 0.1
# The weight of the mean evidence in each annotator's, in votes (a heuristic).
_EVIDENCE_PSEUDO_COUNT = 30.0
# The prior standard deviation of the biases, under the hypothesis that there are any.
_BIAS_SD = 0.2
# An annotator at or below chance keeps this weight per vote, so that the mean is always defined.
_MIN_KAPPA = 0.01
# The largest u, relative to the margin (a heuristic).
_MAX_WEIGHT = 0.55
# The fraction of its margin that a most probable class keeps at least.
_MIN_MARGIN_FRACTION = 0.1
# The prior standard deviation of c₀, about that between data sets, when reviewed labels refit it.
_INTERCEPT_SD = 0.7


def compute_bias_level(votes: VoteMatrix, proba: Array) -> float:
    """Compute the typical annotator's log evidence for label biases, given `proba`, (C, n).

    Annotator a has the log Bayes factor E_a per vote, shrunk towards the mean and at least 0. It is
    divided by √(C − 1), a heuristic, since more classes allow more biases. The result averages
    ``log((E_a + ε) / (1 + E_a / s))``, weighted by a's number of correct votes above chance. So a
    few careless annotators, whose votes are discounted anyway, do not set it.

    The hypothesis without biases has errors that are uniform, or else proportional to the label
    frequencies, whichever fits better.
    """
    label_counts = votes.annotator_label_counts
    vote_counts = label_counts.sum(axis=0)
    correct_counts = votes.sum_by_annotator(votes.sum_label_values(proba))
    class_counts = votes.sum_over_annotator_items(proba)
    accuracies = (correct_counts + 1) / (vote_counts + 2)
    candidates = [
        _compute_log_bayes_factors(label_counts, class_counts, accuracies, counts / counts.sum())
        for counts in (np.ones(len(proba)), label_counts.sum(axis=1) + 1)
    ]
    log_bayes_factors = min(candidates, key=np.sum) / np.sqrt(len(proba) - 1)

    chance_counts = proba.mean(axis=1) @ label_counts
    kappas = np.clip(
        safe_divide(correct_counts - chance_counts, vote_counts - chance_counts), _MIN_KAPPA, 1
    )
    capped_factors = np.minimum(log_bayes_factors, _EVIDENCE_SATURATION * vote_counts)
    mean_evidence = max(0, kappas @ capped_factors / (kappas @ vote_counts))
    evidence = np.maximum(log_bayes_factors + _EVIDENCE_PSEUDO_COUNT * mean_evidence, 0) / (
        vote_counts + _EVIDENCE_PSEUDO_COUNT
    )
    levels = np.log((evidence + _EVIDENCE_OFFSET) / (1 + evidence / _EVIDENCE_SATURATION))
    return float(np.average(levels, weights=kappas * vote_counts))


def _compute_log_bayes_factors(
    label_counts: Array, class_counts: Array, accuracies: Array, error_frequencies: Array
) -> Array:
    """Compute each annotator's log Bayes factor for label biases, (A,).

    Without biases, annotator a labels class k correctly at the rate r_a, and otherwise gives the
    label l with the probability ``u_l / (1 − u_k)``, for the `error_frequencies` u, (C,). Given the
    `class_counts` of a's items, (C, A), each of a's `label_counts` O has a mean μ and a variance v.
    With biases of standard deviation τ, and ``t = v τ² C / (C − 1)``, the normal approximation is

        (C − 1) / C · Σ_l ((O − μ)² / v · t / (1 + t) − log(1 + t)) / 2
    """
    C = len(label_counts)
    frequencies = error_frequencies[:, None]

    def sum_error_proba_powers(power: int) -> Array:
        terms = class_counts / (1 - frequencies) ** power
        return ((1 - accuracies) * frequencies) ** power * (terms.sum(axis=0) - terms)

    means = class_counts * accuracies + sum_error_proba_powers(1)
    variances = means - class_counts * accuracies**2 - sum_error_proba_powers(2)
    prior_variance = _BIAS_SD**2 * C / (C - 1)
    variance_ratios = prior_variance * variances
    terms = prior_variance * (label_counts - means) ** 2 / (1 + variance_ratios)
    return (C - 1) / C * (terms - np.log1p(variance_ratios)).sum(axis=0) / 2


@dataclass(frozen=True, eq=False)
class SharedErrorCalibration:
    # π, (C, 1).
    class_frequencies: Array
    bias_level: float
    coefficients: Array

    @classmethod
    def from_posterior(cls, votes: VoteMatrix, proba: Array) -> "SharedErrorCalibration":
        """Build the calibration from the `votes` and their posterior, (C, n)."""
        return cls(
            proba.mean(axis=1, keepdims=True),
            compute_bias_level(votes, proba),
            np.array(COEFFICIENTS),
        )

    def calibrate(self, proba: Array) -> Array:
        """Apply the formula of the module docstring to `proba`, (C, items)."""
        highest, second_highest = get_two_highest(proba)
        margins = highest - second_highest
        frequencies = self.class_frequencies[:, 0]
        # The margin after mixing is at least (1 − w) · margin − w · frequency_deficit.
        frequency_deficits = frequencies.max() - frequencies[proba.argmax(axis=0)]
        max_weights = margins * np.minimum(
            _MAX_WEIGHT, safe_divide(1 - _MIN_MARGIN_FRACTION, margins + frequency_deficits)
        )
        intercept, bias_coef, ratio_coef = self.coefficients
        weights = max_weights * expit(
            intercept
            + bias_coef * self.bias_level
            + ratio_coef * np.log1p(np.log(highest / second_highest))
        )
        return (1 - weights) * proba + weights * self.class_frequencies

    def fit_intercept(self, proba: Array, true_classes: IndexArray) -> "SharedErrorCalibration":
        """Refit c₀ to reviewed items, given their posterior before the review, (C, m)."""

        def shift_intercept(shift: float) -> SharedErrorCalibration:
            return replace(self, coefficients=self.coefficients + [shift, 0, 0])

        def compute_loss(shift: float) -> float:
            calibrated = shift_intercept(shift).calibrate(proba)
            true_proba = calibrated[true_classes, np.arange(len(true_classes))]
            return (shift / _INTERCEPT_SD) ** 2 / 2 - np.log(true_proba + TINY).sum()

        return shift_intercept(minimize_scalar(compute_loss, bounds=(-10, 10)).x)


def get_two_highest(proba: Array) -> tuple[Array, Array]:
    """Return each item's highest and second highest probability, from (C, n)."""
    second_highest, highest = np.partition(proba, -2, axis=0)[-2:]
    return highest, second_highest
