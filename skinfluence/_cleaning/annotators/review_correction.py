"""Correct the posterior by a regression on the reviewed items.

In EM, a few reviewed items are outweighed by all others, so they cannot overturn an error that most
annotators share. This regression uses the reviewed items alone. With p the posterior before the
review, the logit of class k on an item is

    log p_k + a compress_tails(log p_k) + o_k + Σ_{votes (j, l) on the item} [l = k] (t_j + u_jl)

So a recalibrates p, o shifts the classes, and t and u change the weight of annotator j. All have
normal priors with mean zero.

Choosing the reviewed items by their votes does not bias this fit. Choosing them by their true class
does, as in a list of corrections only. Such a review is recognised, and corrects no other item.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp, softmax
from scipy.stats import rankdata

from ..._utils.arrays import TINY
from ..._utils.blas import limit_scipy_threads
from ..._utils.typing import Array, IndexArray
from ..class_noise.class_scores import apply_softmax_inplace
from ..posterior import compress_tails
from .shared_errors import SharedErrorCalibration, get_two_highest
from .vote_matrix import VoteMatrix

# These heuristics were chosen on the development sets of benchmarks/vote_sets.py. First the prior
# standard deviations of a, o, t and u.
_PRIOR_SDS = (0.3, 0.5, 0.7, 0.5)
# The factors on them, with their prior probabilities. The rest is for no correction.
_SD_FACTORS = {0.5: 0.25, 2.0: 0.05}
# The prequential blocks end at these fractions of the review, which bounds the number of fits.
_BLOCK_END_FRACTIONS = 2.0 ** np.arange(-5, 1)
# Added to the probability of each reviewed class, so that a few inexplicable ones decide nothing.
_MIN_REVIEWED_PROBA = 1e-3
# The prior probability that the review selects by the true class, and the equally likely log odds
# ratios by which it favours an outcome.
_SELECTIVE_REVIEW_PROBA = 0.2
_SELECTION_LOG_ODDS_RATIOS = np.array([2.0, 2.5, 3.0, 4.0, 6.0, 10.0])
# A reviewed item supports the correction of items that rank up to this fraction higher in
# confidence.
_SUPPORT_RANK_FRACTION = 0.1


class ReviewCorrection(NamedTuple):
    # The probabilities that the review implies, (C, n), and their weight in each item, (n,).
    proba: Array
    weights: Array

    def apply(self, values: Array) -> Array:
        """Blend `values`, (C, n), with `proba`."""
        return self.weights * self.proba + (1 - self.weights) * values


def fit_review_correction(
    votes: VoteMatrix,
    proba: Array,
    calibration: SharedErrorCalibration,
    reviewed_indices: IndexArray,
    reviewed_classes: IndexArray,
) -> ReviewCorrection:
    """Refit the `calibration` of the posterior `proba`, (C, n), and the regression, to the review.

    Reviewed near-ties say little about confident items. So an item that c reviewed items support
    gets the refitted result with the weight ``c / (c + 1)``, times the probability that the review
    is not selective.
    """
    refitted_calibration = calibration.fit_intercept(proba[:, reviewed_indices], reviewed_classes)
    corrected_proba, log_evidence = _average_regressions(
        votes, refitted_calibration.calibrate(proba), reviewed_indices, reviewed_classes
    )
    highest, second_highest = get_two_highest(proba)
    ranks = rankdata(highest / second_highest) / len(highest)
    support_counts = len(reviewed_indices) - np.searchsorted(
        np.sort(ranks[reviewed_indices]), ranks - _SUPPORT_RANK_FRACTION
    )
    calibrated_proba = calibration.calibrate(proba)
    selective_log_evidence = _compute_selective_log_evidence(
        calibrated_proba, reviewed_indices, reviewed_classes
    )
    unbiased_proba = expit(log_evidence - selective_log_evidence - logit(_SELECTIVE_REVIEW_PROBA))
    return ReviewCorrection(corrected_proba, unbiased_proba * support_counts / (support_counts + 1))


def _compute_selective_log_evidence(
    proba: Array, reviewed_indices: IndexArray, reviewed_classes: IndexArray
) -> float:
    """Compute the log probability of `reviewed_classes` if the review favours some outcomes.

    `proba`, (C, n), is right for a random item. Three selections are equally likely: equally many
    items of each class, any class but the consensus, and the most frequent reviewed class. A
    selection also gains the evidence that it predicts which items were reviewed. It loses none
    otherwise, since the user may have looked at only some of the items.
    """
    classes = np.arange(len(proba))[:, None]
    outcomes = [
        (1.0, classes != proba.argmax(axis=0)),
        (1 / len(proba), classes == np.bincount(reviewed_classes).argmax()),
    ]

    def compute_log_evidence(selection_rates: Array) -> float:
        joint = proba * selection_rates
        item_rates = joint.sum(axis=0)
        reviewed_rates = item_rates[reviewed_indices]
        item_evidence = max(0, np.log(reviewed_rates / item_rates.mean()).sum())
        return item_evidence + _sum_log_proba(
            joint[:, reviewed_indices] / reviewed_rates, reviewed_classes
        )

    log_terms = [compute_log_evidence(1 / proba.mean(axis=1, keepdims=True))]
    log_terms += [
        compute_log_evidence(np.exp(log_ratio * is_favored))
        + np.log(outcome_proba / len(_SELECTION_LOG_ODDS_RATIOS))
        for outcome_proba, is_favored in outcomes
        for log_ratio in _SELECTION_LOG_ODDS_RATIOS
    ]
    return float(logsumexp(log_terms) - np.log(3))


def _average_regressions(
    votes: VoteMatrix, proba: Array, reviewed_indices: IndexArray, reviewed_classes: IndexArray
) -> tuple[Array, float]:
    """Return the corrected `proba`, (C, n), and the log probability of the `reviewed_classes`.

    The regression is fitted for each of `_SD_FACTORS`. Those fits and `proba` itself are averaged,
    weighted by their prior and their evidence. The evidence is prequential (Dawid, 1984): in a
    random order, each block of the reviewed items is predicted from the blocks before it.
    """
    all_items = _Items(votes, np.log(proba + TINY))
    order = np.random.default_rng(0).permutation(np.argsort(reviewed_indices))
    reviewed_items = all_items.select_items(reviewed_indices[order])
    classes = reviewed_classes[order]
    block_ends = np.unique(np.ceil(len(order) * _BLOCK_END_FRACTIONS).astype(np.intp))

    candidates = [proba]
    log_weights = [
        np.log(1 - sum(_SD_FACTORS.values()))
        + _sum_log_proba(proba[:, reviewed_indices], reviewed_classes)
    ]
    for sd_factor, factor_proba in _SD_FACTORS.items():
        log_weight = np.log(factor_proba)
        coefficients = np.zeros(sum(all_items.coefficient_counts))
        for start, end in zip([0, *block_ends[:-1]], block_ends, strict=True):
            block_proba = reviewed_items.select_items(np.arange(start, end)).predict_proba(
                coefficients
            )
            log_weight += _sum_log_proba(block_proba, classes[start:end])
            coefficients = _fit_regression(
                reviewed_items.select_items(np.arange(end)), classes[:end], sd_factor
            )
        candidates.append(all_items.predict_proba(coefficients))
        log_weights.append(log_weight)
    return np.tensordot(softmax(log_weights), candidates, axes=1), float(logsumexp(log_weights))


@dataclass(frozen=True, eq=False)
class _Items:
    """The regression's inputs. Its coefficients are one vector: a, o, t and u."""

    votes: VoteMatrix
    # log p, (C, n).
    log_proba: Array

    @property
    def coefficient_counts(self) -> list[int]:
        votes = self.votes
        return [1, votes.class_count, votes.annotator_count, len(votes.pair_labels)]

    def select_items(self, item_indices: IndexArray) -> "_Items":
        return _Items(
            self.votes.select_items(item_indices), self.log_proba.take(item_indices, axis=1)
        )

    def predict_proba(self, coefficients: Array) -> Array:
        slope, offsets, annotator_weights, pair_weights = np.split(
            coefficients, np.cumsum(self.coefficient_counts[:-1])
        )
        logits = self.log_proba + slope * compress_tails(self.log_proba) + offsets[:, None]
        logits += self.votes.sum_label_scores(
            annotator_weights[self.votes.pair_annotators] + pair_weights
        )
        return apply_softmax_inplace(logits)

    def backpropagate(self, logit_gradient: Array) -> Array:
        """Convert a gradient in the logits, (C, n), to one in the coefficients."""
        pair_gradient = self.votes.sum_label_values(logit_gradient)
        return np.concatenate(
            [
                [np.vdot(logit_gradient, compress_tails(self.log_proba))],
                logit_gradient.sum(axis=1),
                self.votes.sum_by_annotator(pair_gradient),
                pair_gradient,
            ]
        )


def _fit_regression(items: _Items, true_classes: IndexArray, sd_factor: float) -> Array:
    """Return the coefficients at the posterior mode, by L-BFGS in units of their prior's scale."""
    sds = sd_factor * np.repeat(_PRIOR_SDS, items.coefficient_counts)

    def compute_loss_and_gradient(scaled_coefficients: Array) -> tuple[float, Array]:
        proba = items.predict_proba(sds * scaled_coefficients)
        loss = scaled_coefficients @ scaled_coefficients / 2 - _sum_log_proba(proba, true_classes)
        true_cells = true_classes, np.arange(len(true_classes))
        # The factor that `_MIN_REVIEWED_PROBA` puts on each item's gradient.
        responsibilities = proba[true_cells] / (proba[true_cells] + _MIN_REVIEWED_PROBA)
        proba[true_cells] -= 1
        proba *= responsibilities
        return loss, scaled_coefficients + sds * items.backpropagate(proba)

    with limit_scipy_threads():
        result = minimize(
            compute_loss_and_gradient, np.zeros(len(sds)), method="L-BFGS-B", jac=True, tol=1e-5
        )
    return sds * result.x


def _sum_log_proba(proba: Array, classes: IndexArray) -> float:
    return float(np.log(proba[classes, np.arange(len(classes))] + _MIN_REVIEWED_PROBA).sum())
