"""Each annotator's confusion matrix, as in Dawid and Skene (1979), under a hierarchical prior.

Annotator a gives the label l to an item of class k with the prior probability

    B[a, k, l] = G[k, l] exp(b[a, l] + s[a] [k = l]) / Z[a, k]

G is the confusion matrix of a typical annotator. The skill s has a normal prior, and the label
biases b a heavy-tailed one. The biases matter because an annotator who favours a frequent class
only seems skilled.

With N[a, k, l] the expected number of such votes, a frequent pair (a, l) has the probability

    (N[a, k, l] + α B[a, k, l]) / (Σ_l N[a, k, l] + α)

and any other pair has B. No array has the shape (A, C, C).
"""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array
from ..class_noise.transition_matrix import ErrorCounts
from .vote_matrix import VoteMatrix

# These heuristics were chosen on the development sets of benchmarks/vote_sets.py. First the prior
# standard deviations of s and b.
_SKILL_SD = 0.7
_BIAS_SD = 0.5
_BIAS_DEGREES_OF_FREEDOM = 2.0
# α, and the concentration of each row of G's errors, both per class. With less in each cell, one
# item would create the confusion that explains its own votes.
_ANNOTATOR_CONCENTRATION_PER_CLASS = 15.0
_POOLED_CONCENTRATION_PER_CLASS = 8.0
# A pair with fewer votes would mostly confirm those votes themselves.
_MIN_FREQUENT_PAIR_VOTES = 10
# The weight of the prior in each row of G, in votes.
_POOLED_PSEUDO_COUNT = 20.0
# Cohen's κ between a typical annotator and the truth, unless overlapping votes show otherwise, and
# the weight of that value, in votes.
PRIOR_KAPPA = 0.8
_KAPPA_PSEUDO_COUNT = 40.0
# The fit starts from errors that follow the label frequencies. This outweighs their smoothing.
_INITIAL_ERROR_COUNT = 1e7
_MAX_NEWTON_STEP = 1.0
# The weight of everyone's label frequencies in one annotator's, in votes.
_LABEL_PSEUDO_COUNT = 20.0


class _UnnormalizedPrior(NamedTuple):
    """The factors of B, each (C, A)."""

    # exp(b).
    label_factors: Array
    # The numerator for l = k, and Z.
    diagonal: Array
    normalizers: Array


class ConfusionModel:
    """The parameters of the module docstring, which each `update` improves by one step."""

    def __init__(self, votes: VoteMatrix) -> None:
        self.votes = votes
        self.frequent_votes = votes.select_pairs(votes.pair_vote_counts >= _MIN_FREQUENT_PAIR_VOTES)
        C = votes.class_count
        self.label_counts = votes.annotator_label_counts
        label_totals = self.label_counts.sum(axis=1) + 1
        self.label_frequencies = label_totals / label_totals.sum()
        self._set_pooled_matrix(_smooth_pooled_counts(np.zeros((C, C)), self.label_frequencies))
        self.skills = np.zeros(votes.annotator_count)
        self.biases = _estimate_initial_biases(votes, self.label_frequencies)
        # The log ratio of each frequent pair's probability to B, (C, pairs).
        self.log_residuals = np.zeros((C, len(self.frequent_votes.pair_labels)))

    def compute_log_likelihoods(self) -> Array:
        """Compute the log probability of each item's votes under each class, (C, n).

        Terms that are equal for all classes, such as the biases in the numerator, are omitted.
        """
        votes = self.votes
        log_likelihoods = np.log(self._get_pooled_matrix()) @ votes.item_label_counts
        log_likelihoods += votes.sum_label_scores(self.skills[votes.pair_annotators])
        log_normalizers = np.log(self._compute_prior().normalizers)
        log_likelihoods -= votes.sum_over_item_annotators(log_normalizers)
        log_likelihoods += self.frequent_votes.sum_over_item_pairs(self.log_residuals)
        return log_likelihoods

    def update(self, proba: Array) -> None:
        """Take one generalised M-step, given each item's class probabilities, (C, n)."""
        votes = self.votes
        class_counts = votes.sum_over_annotator_items(proba)
        self._update_pooled_matrix(proba @ votes.item_label_counts.T, class_counts)
        self._update_skills(votes.sum_by_annotator(votes.sum_label_values(proba)), class_counts)
        self._update_biases(class_counts)
        self._update_residuals(self.frequent_votes.sum_over_pair_items(proba), class_counts)

    def _get_pooled_matrix(self) -> Array:
        return self.pooled_errors + np.diag(self.pooled_diagonal[:, 0])

    def _compute_prior(self) -> _UnnormalizedPrior:
        label_factors = np.exp(self.biases)
        diagonal = self.pooled_diagonal * label_factors * np.exp(self.skills)
        normalizers = self.pooled_errors @ label_factors + diagonal
        return _UnnormalizedPrior(label_factors, diagonal, normalizers)

    def _update_pooled_matrix(self, pooled_counts: Array, class_counts: Array) -> None:
        """Scale G by the ratio of smoothed to predicted counts: iterative proportional fitting.

        `pooled_counts`, (C, C), is Σ_a N[a, k, l], and `class_counts`, (C, A), is Σ_l N[a, k, l].
        """
        prior = self._compute_prior()
        count_ratios = class_counts / prior.normalizers
        predicted_counts = self.pooled_errors * (count_ratios @ prior.label_factors.T)
        np.fill_diagonal(predicted_counts, (count_ratios * prior.diagonal).sum(axis=1))
        matrix = self._get_pooled_matrix()
        predicted_counts += _POOLED_PSEUDO_COUNT * matrix
        smoothed_counts = _smooth_pooled_counts(pooled_counts, self.label_frequencies)
        self._set_pooled_matrix(matrix * smoothed_counts / predicted_counts)

    def _set_pooled_matrix(self, matrix: Array) -> None:
        """Normalise the rows of `matrix`, and store G as its diagonal, (C, 1), and the rest."""
        matrix = matrix / matrix.sum(axis=1, keepdims=True)
        self.pooled_diagonal = matrix.diagonal()[:, None].copy()
        np.fill_diagonal(matrix, 0)
        self.pooled_errors = matrix

    def _update_skills(self, correct_counts: Array, class_counts: Array) -> None:
        """Take a Newton step in s. `correct_counts`, (A,), is Σ_k N[a, k, k]."""
        prior = self._compute_prior()
        accuracies = prior.diagonal / prior.normalizers
        predicted_counts = class_counts * accuracies
        gradient = correct_counts - predicted_counts.sum(axis=0)
        curvature = (predicted_counts * (1 - accuracies)).sum(axis=0)
        self.skills += _compute_newton_step(self.skills, gradient, curvature, _SKILL_SD**2)

    def _update_biases(self, class_counts: Array) -> None:
        """Take a diagonal Newton step in b.

        The curvature omits the squares of the error probabilities, so it is an upper bound. It is
        multiplied by C / (C − 1), because the C biases have C − 1 degrees of freedom.
        """
        prior = self._compute_prior()
        count_ratios = class_counts / prior.normalizers
        correct_counts = count_ratios * prior.diagonal
        error_counts = prior.label_factors * (self.pooled_errors.T @ count_ratios)
        gradient = self.label_counts - correct_counts - error_counts
        curvature = error_counts + correct_counts * (1 - prior.diagonal / prior.normalizers)
        C = self.votes.class_count
        curvature *= C / (C - 1)
        # The E-step of a Student t prior, which widens the prior of a strongly biased annotator.
        variances = (_BIAS_DEGREES_OF_FREEDOM * _BIAS_SD**2 + np.sum(self.biases**2, axis=0)) / (
            _BIAS_DEGREES_OF_FREEDOM + C - 1
        )
        variances = np.maximum(variances, _BIAS_SD**2)
        self.biases += _compute_newton_step(self.biases, gradient, curvature, variances)

    def _update_residuals(self, pair_counts: Array, class_counts: Array) -> None:
        """Compute `log_residuals`, from N for the frequent pairs, (C, pairs)."""
        annotators = self.frequent_votes.pair_annotators
        labels = self.frequent_votes.pair_labels
        prior = self._compute_prior()
        prior_proba = self.pooled_errors[:, labels] * prior.label_factors[labels, annotators]
        prior_proba[labels, np.arange(len(labels))] = prior.diagonal[labels, annotators]
        prior_proba /= prior.normalizers[:, annotators]
        concentration = _ANNOTATOR_CONCENTRATION_PER_CLASS * self.votes.class_count
        self.log_residuals = np.log(
            (pair_counts / prior_proba + concentration)
            / (class_counts[:, annotators] + concentration)
        )


def _estimate_initial_biases(votes: VoteMatrix, label_frequencies: Array) -> Array:
    """Return the centred log ratio of each annotator's labels to all votes on those items, (C, A).

    From zero biases, EM could take a nearly constant annotator for the accurate one.
    """
    is_shared = votes.item_vote_counts > 1
    proportions = is_shared * votes.item_label_counts / np.maximum(votes.item_vote_counts, 1)
    pseudo_counts = _LABEL_PSEUDO_COUNT * label_frequencies[:, None]
    own_counts = votes.scatter_pairs(is_shared @ votes.indicators) + pseudo_counts
    log_ratios = np.log(own_counts / (votes.sum_over_annotator_items(proportions) + pseudo_counts))
    return log_ratios - log_ratios.mean(axis=0)


def _smooth_pooled_counts(counts: Array, label_frequencies: Array) -> Array:
    """Shrink `counts`, (C, C), towards ``κ [k = l] + (1 − κ) f_l``, for the label frequencies f.

    That annotator is right with the probability κ and otherwise guesses. Its votes for a rare class
    remain credible, which under uniform errors they would not. κ is estimated from `counts`.
    No class's prior accuracy is below the mean, or noise would be read as a rare class.
    """
    class_indices = np.arange(len(counts))
    correct_counts = counts.diagonal()
    chance_count = counts.sum(axis=1) @ label_frequencies
    kappa = (max(0, correct_counts.sum() - chance_count) + _KAPPA_PSEUDO_COUNT * PRIOR_KAPPA) / (
        counts.sum() - chance_count + _KAPPA_PSEUDO_COUNT
    )
    chance_rates = np.maximum(label_frequencies, label_frequencies @ label_frequencies)
    prior_accuracies = kappa + (1 - kappa) * chance_rates

    error_counts = counts - np.diag(correct_counts)
    source_counts = error_counts.sum(axis=1)
    concentration = _POOLED_CONCENTRATION_PER_CLASS * len(counts)
    transition_proba = ErrorCounts(
        class_indices[:, None],
        class_indices,
        error_counts,
        source_counts[:, None],
        error_counts.sum(axis=0) if counts.any() else _INITIAL_ERROR_COUNT * label_frequencies,
    ).estimate_transition_proba(concentration)
    source_counts += _POOLED_PSEUDO_COUNT * (1 - prior_accuracies)
    smoothed_counts = transition_proba * source_counts[:, None]
    np.fill_diagonal(smoothed_counts, correct_counts + _POOLED_PSEUDO_COUNT * prior_accuracies)
    return smoothed_counts


def _compute_newton_step(
    values: Array, gradient: Array, curvature: Array, variance: Array | float
) -> Array:
    """Compute the clipped step on a log likelihood plus a normal log prior with mean zero."""
    step = (gradient - values / variance) / (curvature + 1 / variance)
    return np.clip(step, -_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
