"""Fit label noise that is independent of the input, given out-of-sample logits.

`likelihood` defines the model. Its error probabilities are weighted by its posterior probability
against the model without noise, in which every disagreement is class overlap.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ..._utils.typing import Array, IndexArray
from .class_scores import ClassScores
from .likelihood import CleanLikelihood, MapEstimate, NoisyLikelihood, draw_sample_indices
from .quadratic_calibration import fit_quadratic_calibration
from .transition_matrix import build_uniform_transition_matrix, estimate_transition_matrix

# More rows would not improve the estimates of so few parameters.
_MAX_SAMPLE_SIZE = 20_000
# A log Bayes factor above this counts as significant evidence (a heuristic).
_SIGNIFICANT_LOG_BAYES_FACTOR = 2.5
# Above this, the probability of noise rounds to 1, with or without an Occam factor.
_SATURATED_LOG_BAYES_FACTOR = 45.0
# Heuristic values of `prior_pseudo_count`: before the evidence for noise is significant, and after.
_INITIAL_PSEUDO_COUNT = 16.0
FINAL_PSEUDO_COUNT = 4.0
# The fit with noise starts from twice the logits of the fit without, and these log-odds of ρ.
_INITIAL_ERROR_LOG_ODDS = -2.5
# Flips between tight clusters are identifiable only at low error rates. So the weight of the Occam
# factor decreases linearly to zero at this rate (a heuristic).
_MAX_OCCAM_FACTOR_ERROR_RATE = 0.15
# Heuristics: the quadratic calibration is used if its gain in log likelihood exceeds this multiple
# of the noise model's. It is tried in the first round, and later if the estimated error rate
# exceeds _QUADRATIC_RETRY_ERROR_RATE.
_MIN_QUADRATIC_GAIN_RATIO = 1.1
_QUADRATIC_RETRY_ERROR_RATE = 0.2


class RandomNoiseFit(NamedTuple):
    """The fitted models. Each `*_proba` array is P(true class) per entry of `scores`, (E, n)."""

    scores: ClassScores
    # The posterior probability of the model with noise.
    noise_model_proba: float
    # Before observing the row's label: under the model without noise, and under that with noise.
    calibrated_proba: Array
    denoised_proba: Array
    # After observing it, under the model with noise.
    posterior_proba: Array
    # The rows to which the parameters were fitted, and their labels' log likelihood with noise.
    sample_indices: IndexArray
    log_likelihood: float
    # The parameters of the fit without noise.
    clean_params: Array

    @property
    def noise_log_likelihood_gain(self) -> float:
        """The gain in the sample's log likelihood over the fit without noise."""
        return max(
            0.0, self.log_likelihood - np.log(self.calibrated_proba[0, self.sample_indices]).sum()
        )


class RandomNoiseModel:
    """The noise model of one column of labels. Each fit is warm-started from the previous one."""

    def __init__(self, labels: IndexArray, n_classes: int, has_weight: Array) -> None:
        self.labels = labels
        self.n_classes = n_classes
        self.sample_indices = draw_sample_indices(has_weight, _MAX_SAMPLE_SIZE)
        # If True, the logits misfit the class boundaries, so their confusions are no evidence of
        # class-conditional noise.
        self.has_quadratic_calibration = False
        self._reset_warm_start()

    def fit(self, logits: Array) -> RandomNoiseFit:
        """Fit to `logits`, (C, n), or to their quadratic calibration if that fits better.

        The calibration is tried only if there is some evidence of noise. Once selected, it is used
        in every later call.
        """
        if self.has_quadratic_calibration:
            return self._fit_clean_and_noisy_models(
                fit_quadratic_calibration(logits, self.labels, self.sample_indices)[0]
            )
        is_first_round = self.noisy_params is None
        noise_fit = self._fit_clean_and_noisy_models(logits)
        has_high_error_rate = 1 - noise_fit.posterior_proba[0].mean() > _QUADRATIC_RETRY_ERROR_RATE
        if self.log_evidence <= _SIGNIFICANT_LOG_BAYES_FACTOR / 2 or not (
            is_first_round or has_high_error_rate
        ):
            return noise_fit
        quadratic_logits, log_likelihood = fit_quadratic_calibration(
            logits, self.labels, self.sample_indices
        )
        noise_gain = max(0, noise_fit.log_likelihood - self.clean_estimate.log_posterior)
        quadratic_gain = log_likelihood - self.clean_estimate.log_posterior
        if quadratic_gain <= _MIN_QUADRATIC_GAIN_RATIO * noise_gain + _SIGNIFICANT_LOG_BAYES_FACTOR:
            return noise_fit
        self.has_quadratic_calibration = True
        self._reset_warm_start()
        return self._fit_clean_and_noisy_models(quadratic_logits)

    def _reset_warm_start(self) -> None:
        self.clean_estimate = MapEstimate(np.zeros(1 + self.n_classes), 0.0)
        self.noisy_params: Array | None = None
        self.log_evidence = -np.inf

    def _fit_clean_and_noisy_models(self, logits: Array) -> RandomNoiseFit:
        """Fit both models to `logits`, (C, n), and update `log_evidence`.

        `log_evidence` is the log Bayes factor for noise: the difference of the maximum log
        posteriors, plus that of the log Occam factors at low error rates. It never decreases
        between calls, and is fixed once it reaches `_SIGNIFICANT_LOG_BAYES_FACTOR`.
        """
        scores = ClassScores.from_logits(logits, self.labels)
        clean_likelihood = CleanLikelihood(scores.select_rows(self.sample_indices))
        self.clean_estimate = clean_likelihood.maximize_posterior(self.clean_estimate.params)
        full_likelihood = NoisyLikelihood(scores, build_uniform_transition_matrix(scores))
        estimates_transitions = self.n_classes > 2 and not self.has_quadratic_calibration
        if self.noisy_params is None:
            self.noisy_params = build_initial_noisy_params(self.clean_estimate.params)

        # Alternate between the transition matrix and the other parameters.
        true_class_proba = full_likelihood.compute_true_class_prior(self.noisy_params)
        for _ in range(2 if estimates_transitions else 1):
            if estimates_transitions:
                full_likelihood = replace(
                    full_likelihood,
                    transition_proba=estimate_transition_matrix(scores, true_class_proba),
                )
            pseudo_count = (
                _INITIAL_PSEUDO_COUNT
                if self.log_evidence < _SIGNIFICANT_LOG_BAYES_FACTOR
                else FINAL_PSEUDO_COUNT
            )
            transition_proba = full_likelihood.transition_proba.take(self.sample_indices, axis=1)
            noisy_likelihood = NoisyLikelihood(
                clean_likelihood.scores, transition_proba, pseudo_count
            )
            noisy_estimate = noisy_likelihood.maximize_posterior(self.noisy_params)
            self.noisy_params = noisy_estimate.params
            true_class_proba = full_likelihood.compute_true_class_posterior(noisy_estimate.params)

        if self.log_evidence < _SIGNIFICANT_LOG_BAYES_FACTOR:
            log_evidence = noisy_estimate.log_posterior - self.clean_estimate.log_posterior
            occam_weight = 1 - (1 - true_class_proba[0].mean()) / _MAX_OCCAM_FACTOR_ERROR_RATE
            if occam_weight > 0 and log_evidence < _SATURATED_LOG_BAYES_FACTOR:
                log_evidence += occam_weight * (
                    noisy_likelihood.compute_log_occam_factor(noisy_estimate)
                    - clean_likelihood.compute_log_occam_factor(self.clean_estimate)
                )
            self.log_evidence = max(self.log_evidence, log_evidence)
        return RandomNoiseFit(
            scores=scores,
            noise_model_proba=float(expit(self.log_evidence)),
            calibrated_proba=full_likelihood.compute_true_class_prior(self.clean_estimate.params),
            denoised_proba=full_likelihood.compute_true_class_prior(noisy_estimate.params),
            posterior_proba=true_class_proba,
            sample_indices=self.sample_indices,
            log_likelihood=noisy_likelihood.compute_log_likelihood(noisy_estimate.params),
            clean_params=self.clean_estimate.params,
        )


def build_initial_noisy_params(clean_params: Array) -> Array:
    """Return the parameters from which a fit with noise starts."""
    log_inverse_temperature, offsets = np.split(clean_params, [1])
    rate_logits = np.full(len(offsets), _INITIAL_ERROR_LOG_ODDS)
    return np.concatenate([log_inverse_temperature + np.log(2), 2 * offsets, rate_logits])
