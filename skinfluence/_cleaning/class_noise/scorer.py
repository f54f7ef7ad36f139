"""Score one column of class labels against out-of-sample logits, before and after a review."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit

from ..._utils.arrays import TINY, canonicalize_sparse
from ..._utils.typing import Array, IndexArray
from ..posterior import LabelPosterior, NoiseHypothesis, compress_tails
from ..review.error_rate import estimate_corrections_only_proba
from ..review.model_averaging import (
    average_noise_hypotheses,
    compute_reviewed_label_likelihoods,
    compute_true_entry_mask,
)
from .class_scores import ClassScores
from .kernel import RBFKernel
from .likelihood import CleanLikelihood
from .prior import (
    NoiseKind,
    NoiseKindOrAuto,
    build_systematic_prior,
    compute_label_posterior,
    compute_model_gain_and_pseudo_r2,
    compute_random_error_log_odds,
)
from .random_noise import RandomNoiseFit, RandomNoiseModel
from .random_noise_update import RandomNoiseUpdater
from .systematic_noise import fit_systematic_noise

# Maps labels and sample weights, both (n,), to leave-one-out logits, (C, n).
LooLogitFunction = Callable[[IndexArray, Array | None], Array]

# A column is scored with uniform weights, and then with probable errors down-weighted.
SCORING_ROUND_COUNT = 2
# The second fit is skipped if no weight is below this (a heuristic), since it would barely differ.
_REFIT_WEIGHT_THRESHOLD = 0.8
_MIN_SAMPLE_WEIGHT = 1e-4
# A larger decrease in log likelihood is not attributed to chance (a heuristic).
_MAX_LOG_LIKELIHOOD_DECREASE = 1.0
# The prior log-odds of systematic against random errors, by `noise`. `CleanedModel` acts on its
# posterior, so "auto" requires evidence first.
_SYSTEMATIC_LOG_ODDS = {"any": 3.0, "auto": -2.0}
# A hypothesis and the prior get equal weights at these heuristic values of the model's gain in log
# likelihood over the class frequencies. The gain is summed over all rows for random noise, and over
# the reviewed ones for systematic noise. Near chance, the estimation error of the update would
# outweigh the signal in the labels.
_HALF_RELIABLE_GAIN_RANDOM = 10.0
_HALF_RELIABLE_GAIN_SYSTEMATIC = 2.5
# The prior of ``noise="any"`` was calibrated on real errors, and neither hypothesis starts from it.
# So the update and that prior get equal weights at this number of reviewed rows.
_HALF_RELIABLE_REVIEW_COUNT = 10
# On real outcomes with correct labels, noise raises the log likelihood by up to this per row.
_MISSPECIFICATION_GAIN = 0.03
# The no-noise hypothesis lowers the log-odds by this finite amount, so that they still rank rows.
_NO_NOISE_LOG_ODDS_SHIFT = 12.0


@dataclass(frozen=True, eq=False)
class ClassLabelScorer:
    noise_fit: RandomNoiseFit
    noise: NoiseKindOrAuto
    # The number of columns in y.
    column_count: int

    @classmethod
    def from_logits(
        cls,
        logits: Array,
        labels: IndexArray,
        has_weight: Array,
        noise: NoiseKindOrAuto,
        column_count: int,
    ) -> "ClassLabelScorer":
        """Fit the noise model to fixed out-of-sample `logits`, (C, n)."""
        return cls(
            RandomNoiseModel(labels, len(logits), has_weight).fit(logits), noise, column_count
        )

    @classmethod
    def from_classifiers(
        cls,
        classifiers: Sequence[LooLogitFunction],
        labels: IndexArray,
        has_weight: Array,
        noise: NoiseKindOrAuto,
        column_count: int,
        on_round_end: Callable[[], object],
    ) -> "ClassLabelScorer":
        """Fit the noise model to the classifier with the highest calibrated log likelihood.

        That classifier is then refitted once, with each row weighted by the probability that its
        label is correct. `on_round_end` is called after each of the `SCORING_ROUND_COUNT` rounds.
        """
        candidates = [(classifier, classifier(labels, None)) for classifier in classifiers]
        if len(candidates) > 1:
            candidates.sort(key=lambda pair: -_compute_calibrated_log_likelihood(pair[1], labels))
        classifier, logits = candidates[0]
        noise_model = RandomNoiseModel(labels, len(logits), has_weight)
        noise_fit = noise_model.fit(logits)
        on_round_end()
        sample_weight = expit(-compute_random_error_log_odds(noise_fit))
        if sample_weight.min() < _REFIT_WEIGHT_THRESHOLD:
            reweighted_fit = noise_model.fit(
                classifier(labels, np.maximum(sample_weight, _MIN_SAMPLE_WEIGHT))
            )
            # Down-weighting can reinforce its own errors, and predict worse than the first fit.
            if (
                reweighted_fit.log_likelihood
                > noise_fit.log_likelihood - _MAX_LOG_LIKELIHOOD_DECREASE
            ):
                noise_fit = reweighted_fit
        on_round_end()
        return cls(noise_fit, noise, column_count)

    @cached_property
    def prior(self) -> LabelPosterior:
        """The posterior before any review."""
        return self.compute_prior(0.0)

    def compute_prior(self, annotator_shifts: Array | float) -> LabelPosterior:
        """Compute `prior` with `annotator_shifts`, (n,), added to its log-odds."""
        noise: NoiseKind = "any" if self.noise == "any" else "random"
        return compute_label_posterior(self.noise_fit, noise, self.column_count, annotator_shifts)

    def update_posterior(
        self,
        row_indices: IndexArray,
        true_classes: IndexArray,
        class_count: int,
        get_input_kernel: Callable[[], RBFKernel | None],
        annotator_shifts: Array | float = 0.0,
    ) -> LabelPosterior:
        """Return the posterior, given the `true_classes` of the distinct `row_indices`, both (m,).

        It averages these hypotheses by their evidence: random noise; no noise, unless `noise` is
        "any"; and systematic noise, under "any", or under "auto" once a label is corrected. If no
        label is corrected, no score may increase. `class_count` includes the classes that occur
        only in the review. `annotator_shifts` is as in `fit_systematic_noise`.
        """
        prior = self.prior.add_classes(class_count)
        is_true = compute_true_entry_mask(prior, row_indices, true_classes)
        has_corrections = not is_true[0].all()
        hypotheses = [self._fit_random_noise(row_indices, true_classes, class_count)]
        if self.noise != "any":
            hypotheses.append(self._fit_no_noise(prior, is_true))
        if self.noise == "any" or (self.noise == "auto" and has_corrections):
            systematic_prior = self._systematic_prior.add_classes(class_count)
            kernels = self._prediction_kernel, get_input_kernel()
            systematic = fit_systematic_noise(
                systematic_prior, row_indices, is_true, *kernels, annotator_shifts
            )
            if self.noise == "auto":
                gain = (
                    compute_model_gain_and_pseudo_r2(self.noise_fit)[0]
                    * len(row_indices)
                    / len(self.noise_fit.scores.labels)
                )
                systematic = _shrink_to_prior(
                    systematic, prior, gain / _HALF_RELIABLE_GAIN_SYSTEMATIC
                )
            log_evidence = systematic.log_evidence + _SYSTEMATIC_LOG_ODDS[self.noise]
            hypotheses.append(systematic._replace(log_evidence=log_evidence))

        corrections_only_proba = estimate_corrections_only_proba(
            self._systematic_prior, row_indices, ~is_true[0]
        )
        posterior = average_noise_hypotheses(prior, hypotheses, corrections_only_proba)
        if self.noise == "any":
            reliability_ratio = len(row_indices) / _HALF_RELIABLE_REVIEW_COUNT
            log_proba = _mix_with_prior(posterior.log_proba, prior, reliability_ratio)
            posterior = replace(posterior, log_proba=log_proba)
        return posterior if has_corrections else posterior.cap_scores(prior)

    def _fit_random_noise(
        self, row_indices: IndexArray, true_classes: IndexArray, class_count: int
    ) -> NoiseHypothesis:
        """Return the hypothesis of random noise, extended to `class_count` classes."""
        is_true = compute_true_entry_mask(self.prior, row_indices, true_classes)
        hypothesis = self._random_noise_updater.fit(row_indices, is_true)
        gain, _ = compute_model_gain_and_pseudo_r2(self.noise_fit)
        hypothesis = _shrink_to_prior(hypothesis, self.prior, gain / _HALF_RELIABLE_GAIN_RANDOM)
        posterior = replace(self.prior, log_proba=hypothesis.log_proba).add_classes(class_count)
        # `LabelPosterior.add_classes` gives each new class this fraction of the errors.
        new_class_term = -np.log(class_count) * np.sum(true_classes >= self.prior.n_classes)
        return NoiseHypothesis(posterior.log_proba, hypothesis.log_evidence + new_class_term, False)

    def _fit_no_noise(self, prior: LabelPosterior, is_true: Array) -> NoiseHypothesis:
        """Return the hypothesis that all labels are correct, and the model's link is misspecified.

        An outcome whose probability has a lower bound looks like random noise. Only a review can
        distinguish the two.
        """
        log_prior = min(
            0.0,
            _MISSPECIFICATION_GAIN * len(self.noise_fit.sample_indices)
            - self.noise_fit.noise_log_likelihood_gain,
        )
        log_likelihood = np.log(compute_reviewed_label_likelihoods(is_true)[0]).sum()
        log_odds = compress_tails(prior.log_odds) - _NO_NOISE_LOG_ODDS_SHIFT
        return NoiseHypothesis(
            prior.with_log_odds(log_odds).log_proba, log_prior + log_likelihood, False
        )

    @cached_property
    def _systematic_prior(self) -> LabelPosterior:
        return build_systematic_prior(self.noise_fit, self.column_count)

    @cached_property
    def _random_noise_updater(self) -> RandomNoiseUpdater:
        return RandomNoiseUpdater(self.noise_fit)

    @cached_property
    def _prediction_kernel(self) -> RBFKernel:
        """The kernel of the calibrated probabilities, (n, C)."""
        scores = self.noise_fit.scores
        entry_count, row_count = scores.classes.shape
        proba = self.noise_fit.calibrated_proba / np.exp(scores.log_counts)
        row_starts = entry_count * np.arange(row_count + 1)
        matrix = sparse.csr_array(
            (proba.T.ravel(), scores.classes.T.ravel(), row_starts), (row_count, scores.n_classes)
        )
        is_dense = entry_count == scores.n_classes
        return RBFKernel(matrix.toarray() if is_dense else canonicalize_sparse(matrix))


def _shrink_to_prior(
    hypothesis: NoiseHypothesis, prior: LabelPosterior, reliability_ratio: float
) -> NoiseHypothesis:
    return hypothesis._replace(
        log_proba=_mix_with_prior(hypothesis.log_proba, prior, reliability_ratio)
    )


def _mix_with_prior(log_proba: Array, prior: LabelPosterior, reliability_ratio: float) -> Array:
    """Mix with the `prior`, giving `log_proba`, (E, n), the weight ``ratio² / (ratio² + 1)``."""
    weight = reliability_ratio**2 / (reliability_ratio**2 + 1)
    return np.log(weight * np.exp(log_proba) + (1 - weight) * np.exp(prior.log_proba) + TINY)


def _compute_calibrated_log_likelihood(logits: Array, labels: IndexArray) -> float:
    return (
        CleanLikelihood(ClassScores.from_logits(logits, labels)).maximize_posterior().log_posterior
    )
