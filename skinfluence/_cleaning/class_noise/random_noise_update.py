"""Refit the random noise of `likelihood` to the given and the reviewed labels together.

With l_i the given labels and t_i the reviewed ones, the objective is

    Σ_{all rows} log P(l_i) + Σ_{reviewed rows} log P(t_i | l_i) + log prior

The reviewed rows identify what the given labels cannot: whether a disagreement with the model is an
error or class overlap. The other rows keep the estimate precise.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..._utils.arrays import TINY
from ..._utils.typing import Array, IndexArray
from ..posterior import NoiseHypothesis
from ..review.model_averaging import compute_reviewed_label_likelihoods
from .likelihood import LabelLikelihood, MapEstimate, NoisyLikelihood
from .random_noise import FINAL_PSEUDO_COUNT, RandomNoiseFit, build_initial_noisy_params
from .transition_matrix import build_uniform_transition_matrix, estimate_transition_matrix

# A multivariate Student's t prior on the deviations of the classes' error log-odds from their
# mean. It pools similar rates, which a short review estimates poorly, and allows one-sided noise.
_RATE_DEVIATION_SCALE = 0.25
_RATE_DEVIATION_DOF = 4.0


class RandomNoiseUpdater:
    """Refits the noise for each review. Evidences are relative to the fit without a review."""

    def __init__(self, noise_fit: RandomNoiseFit) -> None:
        self._scores = noise_fit.scores
        self._sample_indices = noise_fit.sample_indices
        self._initial_params = build_initial_noisy_params(noise_fit.clean_params)
        self._transition_proba = self._estimate_transition_proba(noise_fit.posterior_proba)
        no_indices = np.zeros(0, np.intp)
        self._baseline_estimate = self._maximize_joint_posterior(
            self._transition_proba,
            no_indices,
            noise_fit.posterior_proba[:, :0],
            self._initial_params,
        )

    def fit(self, row_indices: IndexArray, is_true: Array) -> NoiseHypothesis:
        """Fit to the reviewed `row_indices`. `is_true`, (E, m), masks their true entries."""
        transition_proba = self._transition_proba
        estimate = self._maximize_joint_posterior(
            transition_proba, row_indices, is_true, self._initial_params
        )
        if self._scores.n_classes > 2:
            proba = NoisyLikelihood(self._scores, transition_proba).compute_true_class_posterior(
                estimate.params
            )
            proba[:, row_indices] = is_true / is_true.sum(axis=0)
            transition_proba = self._estimate_transition_proba(proba)
            estimate = self._maximize_joint_posterior(
                transition_proba, row_indices, is_true, estimate.params
            )
        proba = NoisyLikelihood(self._scores, transition_proba).compute_true_class_posterior(
            estimate.params
        )
        log_evidence = estimate.log_posterior - self._baseline_estimate.log_posterior
        return NoiseHypothesis(np.log(proba + TINY), log_evidence, is_systematic=False)

    def _estimate_transition_proba(self, true_class_proba: Array) -> Array:
        scores = self._scores
        return (
            estimate_transition_matrix(scores, true_class_proba)
            if scores.n_classes > 2
            else build_uniform_transition_matrix(scores)
        )

    def _maximize_joint_posterior(
        self,
        transition_proba: Array,
        row_indices: IndexArray,
        is_true: Array,
        initial_params: Array,
    ) -> MapEstimate:
        """Maximise the module's objective, with `transition_proba`, (E − 1, n), held fixed."""
        sample_scores = self._scores.select_rows(self._sample_indices)
        given_likelihood = NoisyLikelihood(
            sample_scores, transition_proba.take(self._sample_indices, axis=1), FINAL_PSEUDO_COUNT
        )
        reviewed_likelihood = NoisyLikelihood(
            self._scores.select_rows(row_indices), transition_proba.take(row_indices, axis=1)
        )
        likelihood = _JointLikelihood(sample_scores, given_likelihood, reviewed_likelihood, is_true)
        return likelihood.maximize_posterior(initial_params)


@dataclass(frozen=True, eq=False)
class _JointLikelihood(LabelLikelihood):
    given_likelihood: NoisyLikelihood
    reviewed_likelihood: NoisyLikelihood
    is_true: Array

    def compute_log_posterior_and_gradient(self, params: Array) -> tuple[float, Array]:
        """Compute the module's objective and its gradient, (1 + 2 C,).

        With d the centred log-odds of ρ, the Student's t prior of ν degrees of freedom and scale s
        adds ``−(ν + C − 1) / 2 · log(1 + ‖d‖² / (ν s²))``.
        """
        value, gradient = self.given_likelihood.compute_log_posterior_and_gradient(params)
        if self.is_true.size:
            # log P(t | l) = log P(t, l) − log P(l), in which the priors cancel.
            joint_likelihood = replace(
                self.reviewed_likelihood,
                entry_weights=compute_reviewed_label_likelihoods(self.is_true),
            )
            for sign, likelihood in ((1, joint_likelihood), (-1, self.reviewed_likelihood)):
                term_value, term_gradient = likelihood.compute_log_posterior_and_gradient(params)
                value += sign * term_value
                gradient += sign * term_gradient

        class_count = self.scores.n_classes
        deviations = params[-class_count:] - params[-class_count:].mean()
        exponent = (_RATE_DEVIATION_DOF + class_count - 1) / 2
        squared_scale = _RATE_DEVIATION_DOF * _RATE_DEVIATION_SCALE**2
        value -= exponent * np.log1p(deviations @ deviations / squared_scale)
        gradient[-class_count:] -= (
            2 * exponent * deviations / (squared_scale + deviations @ deviations)
        )
        return value, gradient
