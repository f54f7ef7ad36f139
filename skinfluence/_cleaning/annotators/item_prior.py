"""Each item's class probabilities before its votes are seen, from a model's logits.

The prior is ``(1 − ε) softmax(β · logits + offsets) + ε f``, for the class frequencies f. The
failure rate ε allows for items that the model gets confidently wrong. The inverse temperature β and
the offsets maximise the likelihood of the votes, so an uninformative model gets β ≈ 0.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ..._utils.arrays import TINY
from ..._utils.typing import Array, IndexArray
from ..class_noise.class_scores import ClassScores
from ..class_noise.likelihood import LabelLikelihood, draw_sample_indices

# More cells of items by classes would not improve the estimates of so few parameters.
_MAX_SAMPLE_CELL_COUNT = 200_000
_MIN_SAMPLE_SIZE = 5_000


class ItemPrior:
    """The calibration of out-of-sample `logits`, (C, n), which each `update` refits."""

    def __init__(
        self, logits: Array, labels: IndexArray, class_pseudo_counts: Array, failure_rate: float
    ) -> None:
        """`class_pseudo_counts`, (C,), are a Dirichlet prior on the class frequencies."""
        self.failure_rate = failure_rate
        self.class_means = logits.mean(axis=1, keepdims=True)
        centered_logits = self._center_logits(logits)
        # `LabelLikelihood` expects a row's highest score to be about 2.
        self.scale = 2 / (centered_logits.max(axis=0).mean() or 1)
        sample_size = max(_MAX_SAMPLE_CELL_COUNT // len(logits), _MIN_SAMPLE_SIZE)
        item_count = logits.shape[1]
        self.sample_indices = draw_sample_indices(np.ones(item_count, bool), sample_size)
        self.class_pseudo_counts = class_pseudo_counts * len(self.sample_indices) / item_count
        values = self.scale * centered_logits.take(self.sample_indices, axis=1)
        classes = np.repeat(np.arange(len(logits))[:, None], values.shape[1], axis=1)
        self.scores = ClassScores(
            np.zeros(len(logits), bool), classes, values, np.zeros(values.shape)
        )

        # The likelihood of the votes has ridges and local maxima. That of the consensus `labels`,
        # (n,), has one maximum, from which the updates start.
        class_counts = np.bincount(labels, minlength=len(logits)) + 1
        self.params = np.append(-1, np.log(class_counts / class_counts.max()))
        self.class_frequencies = class_counts / class_counts.sum()
        self._fit_params(labels == np.arange(len(logits))[:, None])

    def update(self, likelihoods: Array) -> None:
        """Fit β and the offsets to the `likelihoods` of each item's votes, (C, n)."""
        failure_likelihoods = self.class_frequencies @ likelihoods
        self._fit_params(
            (1 - self.failure_rate) * likelihoods + self.failure_rate * failure_likelihoods
        )

    def _fit_params(self, likelihoods: Array) -> None:
        likelihood = _VoteLikelihood(
            self.scores, likelihoods.take(self.sample_indices, axis=1), self.class_pseudo_counts
        )
        self.params = likelihood.maximize_posterior(self.params).params

    def compute_log_prior(self, logits: Array) -> Array:
        """Calibrate the `logits` of any items, (C, items)."""
        inverse_temperature = np.exp(self.params[0])
        values = self.scale * self._center_logits(logits)
        proba = softmax(inverse_temperature * values + self.params[1:, None], axis=0)
        failure_proba = self.failure_rate * self.class_frequencies[:, None]
        return np.log((1 - self.failure_rate) * proba + failure_proba + TINY)

    def _center_logits(self, logits: Array) -> Array:
        values = logits - self.class_means
        return values - values.mean(axis=0)


@dataclass(frozen=True, eq=False)
class _VoteLikelihood(LabelLikelihood):
    """The marginal likelihood of the votes. Every row's entries are all C classes, in order."""

    # The likelihood of each item's votes under each class, (C, n), up to a factor per item.
    vote_likelihoods: Array
    class_pseudo_counts: Array

    def compute_log_posterior_and_gradient(self, params: Array) -> tuple[float, Array]:
        """Compute ``Σ_i log Σ_k p_ik L_ik + Σ_k c_k log mean_i p_ik`` and its gradient, (1 + C,).

        p is the prior, L the `vote_likelihoods`, and c the `class_pseudo_counts`.
        """
        proba = self.compute_true_class_prior(params)
        posterior = proba * self.vote_likelihoods
        evidence = posterior.sum(axis=0)
        posterior /= evidence
        class_totals = proba.sum(axis=1)
        class_shares = proba * (self.class_pseudo_counts / class_totals)[:, None]
        logit_gradient = posterior + class_shares - proba * (1 + class_shares.sum(axis=0))
        value = np.log(evidence).sum() + self.class_pseudo_counts @ np.log(
            class_totals / proba.shape[1]
        )
        return float(value), self.scores.compute_calibration_gradient(params[0], logit_gradient)
