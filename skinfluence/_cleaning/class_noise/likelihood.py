"""The likelihood of the given labels, without and with random label noise.

True classes follow ``p = softmax(β · scores + offsets)``, with the inverse temperature β. Without
noise, a label l has the probability p_l. With noise, a row of true class k is mislabelled at the
rate ρ_k, and then receives the label l with the transition probability S_kl:

    P(l) = p_l (1 − ρ_l) + Σ_{k ≠ l} p_k ρ_k S_kl

The parameters are one vector: log β, C offsets and, with noise, C log-odds of ρ.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from ..._utils.blas import limit_scipy_threads
from ..._utils.typing import Array, IndexArray
from .class_scores import ClassScores

# Above this log β, the probabilities are saturated, and a larger β changes only the rounding.
_MAX_UNPENALIZED_LOG_INV_TEMPERATURE = 1.0
# The bounds of log β, of the offsets and of the log-odds of ρ.
_PARAM_BOUNDS = ((-6.0, 5.0), (-200.0, 200.0), (-12.0, 1.5))
# Approximate values for the same three kinds of parameter; for the last two, per row of that class.
_FISHER_INFORMATION_PER_ROW = (1 / 2, 1 / 8, 1 / 20)
# The optimiser stops when an iteration gains less than this in log posterior.
_LOG_POSTERIOR_TOL = 0.02
_MAX_ITER = 60
# The changes in log β over which the Occam factor is integrated.
_OCCAM_FACTOR_GRID = np.array([-1.0, -0.3, -0.06, 0, 0.06, 0.3, 1, 2, 3])


class MapEstimate(NamedTuple):
    params: Array
    log_posterior: float


def draw_sample_indices(has_weight: Array, max_row_count: int) -> IndexArray:
    """Return the sorted indices of up to `max_row_count` random rows where `has_weight` is True."""
    return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(has_weight))[:max_row_count])


@dataclass(frozen=True, eq=False)
class LabelLikelihood(ABC):
    scores: ClassScores

    @abstractmethod
    def compute_log_posterior_and_gradient(self, params: Array) -> tuple[float, Array]:
        """Compute the unnormalised log posterior and its gradient in `params`."""

    def compute_true_class_prior(self, params: Array) -> Array:
        """Compute p, (E, n): each entry's probability of being true, before observing the label."""
        return self.scores.compute_entry_proba(params[0], params[1 : 1 + self.scores.n_classes])

    def maximize_posterior(self, initial_params: Array | None = None) -> MapEstimate:
        """Find the posterior mode by L-BFGS-B, within `_PARAM_BOUNDS`.

        `initial_params` is (1 + C,) without noise and (1 + 2 C,) with it. The default is the
        former, with β = 1 and zero offsets.
        """
        C = self.scores.n_classes
        initial_params = np.zeros(1 + C) if initial_params is None else initial_params
        n = len(self.scores.labels)
        param_kinds = np.repeat([0, 1, 2], [1, C, C])[: len(initial_params)]
        # Diagonal preconditioning: scale each parameter by its approximate standard error.
        param_scales = (
            1 + np.array(_FISHER_INFORMATION_PER_ROW)[param_kinds] * np.where(param_kinds, n / C, n)
        ) ** -0.5

        def compute_loss_and_gradient(scaled_params: Array) -> tuple[float, Array]:
            value, gradient = self.compute_log_posterior_and_gradient(scaled_params * param_scales)
            return -value, -gradient * param_scales

        with limit_scipy_threads():
            result = minimize(
                compute_loss_and_gradient,
                initial_params / param_scales,
                method="L-BFGS-B",
                jac=True,
                bounds=np.array(_PARAM_BOUNDS)[param_kinds] / param_scales[:, None],
                options={
                    "ftol": _LOG_POSTERIOR_TOL / n,
                    "gtol": _LOG_POSTERIOR_TOL,
                    "maxiter": _MAX_ITER,
                },
            )
        return MapEstimate(result.x * param_scales, -result.fun)

    def compute_log_occam_factor(self, map_estimate: MapEstimate) -> float:
        """Compute the log of the posterior's width in log β: an Occam factor.

        It is ``log ∫ min(1, P(δ) / P(0)) dδ`` over `_OCCAM_FACTOR_GRID`, where P(δ) is the
        posterior density with β and the offsets of `map_estimate` multiplied by exp(δ).

        If the classes form tight clusters, a small β fits flipped labels as well as an error rate
        does. But that β must lie in a narrow range, while with noise any large β fits.
        """
        log_ratios = []
        for delta in _OCCAM_FACTOR_GRID:
            params = map_estimate.params.copy()
            params[0] += delta
            params[1 : 1 + self.scores.n_classes] *= np.exp(delta)
            log_ratios.append(
                self.compute_log_posterior_and_gradient(params)[0] - map_estimate.log_posterior
            )
        return float(logsumexp(np.minimum(log_ratios, 0), b=np.gradient(_OCCAM_FACTOR_GRID)))


@dataclass(frozen=True, eq=False)
class CleanLikelihood(LabelLikelihood):
    """The model without noise. Fitting it is temperature scaling, with an offset per class."""

    def compute_log_posterior_and_gradient(self, params: Array) -> tuple[float, Array]:
        proba = self.compute_true_class_prior(params)
        value = np.log(proba[0]).sum()
        logit_gradient = -proba
        logit_gradient[0] += 1
        return float(value), self.scores.compute_calibration_gradient(params[0], logit_gradient)


@dataclass(frozen=True, eq=False)
class NoisyLikelihood(LabelLikelihood):
    """The model with random noise. Its prior has three terms, which all limit the inferred noise.

    - `prior_pseudo_count` pseudo-observations, spread evenly over the labels, whose labels are
      confirmed as correct. They keep a class that is merely unpredictable from being flagged.
    - Each class's log-odds of ρ are standard normal about their mean over the classes.
    - The excess of log β over `_MAX_UNPENALIZED_LOG_INV_TEMPERATURE` has a squared penalty.
    """

    # S, from each other entry's class to the row's label, (E − 1, n).
    transition_proba: Array
    prior_pseudo_count: float = 0.0
    # The likelihood of each row's reviewed label if an entry is true, (E, n).
    entry_weights: Array | None = None

    def compute_true_class_posterior(self, params: Array) -> Array:
        """Compute each entry's probability of being true, given the row's label, (E, n)."""
        joint = self._compute_joint_proba(params, self.compute_true_class_prior(params))
        return joint / joint.sum(axis=0)

    def compute_log_likelihood(self, params: Array) -> float:
        """Compute ``Σ_i log P(l_i)``, without the prior."""
        joint = self._compute_joint_proba(params, self.compute_true_class_prior(params))
        return float(np.log(joint.sum(axis=0)).sum())

    def compute_log_posterior_and_gradient(self, params: Array) -> tuple[float, Array]:
        """Compute the unnormalised log posterior and its gradient, (1 + 2 C,).

        Let n_l be the number of rows with the label l, c_l the expected number of them that are
        correct, m the `prior_pseudo_count`, and r the log-odds of ρ. The value is

            Σ_i log P(l_i) + (m / C) Σ_l log((c_l + 1/2) / (n_l + 1/2))
            − ‖r − mean(r)‖² / 2 − max(0, log β − _MAX_UNPENALIZED_LOG_INV_TEMPERATURE)²
        """
        scores = self.scores
        rate_logits = params[1 + scores.n_classes :]
        proba = self.compute_true_class_prior(params)
        posterior = self._compute_joint_proba(params, proba)
        label_proba = posterior.sum(axis=0)
        posterior /= label_proba
        value = np.log(label_proba).sum()

        # A pseudo-observation's likelihood is the fraction of its label's rows that are correct.
        # Adding 1/2 to both counts keeps the logarithm finite.
        label_counts = scores.sum_by_label(np.ones(len(label_proba)))
        correct_counts = scores.sum_by_label(posterior[0]) + 0.5
        pseudo_counts = np.where(label_counts > 0, self.prior_pseudo_count / scores.n_classes, 0)
        value += pseudo_counts @ np.log(correct_counts / (label_counts + 0.5))

        # The gradient in the log of each entry's joint probability.
        pseudo_count_term = (pseudo_counts / correct_counts)[scores.labels] * posterior[0]
        log_joint_gradient = posterior * (1 - pseudo_count_term)
        log_joint_gradient[0] += pseudo_count_term
        gradient = scores.compute_calibration_gradient(params[0], log_joint_gradient - proba)
        # d log ρ = 1 − ρ for the other entries, and d log (1 − ρ) = −ρ for the label's.
        rate_gradient = scores.sum_by_class(log_joint_gradient) * (1 - expit(rate_logits))
        rate_gradient -= scores.sum_by_label(log_joint_gradient[0])

        deviations = rate_logits - rate_logits.mean()
        excess = max(0.0, params[0] - _MAX_UNPENALIZED_LOG_INV_TEMPERATURE)
        value -= deviations @ deviations / 2 + excess**2
        gradient[0] -= 2 * excess
        return float(value), np.append(gradient, rate_gradient - deviations)

    def _compute_joint_proba(self, params: Array, true_class_prior: Array) -> Array:
        """Compute the joint probability that each entry is true and of the row's label, (E, n)."""
        joint = expit(params[1 + self.scores.n_classes :]).take(self.scores.classes)
        joint[0] = 1 - joint[0]
        joint[1:] *= self.transition_proba
        joint *= true_class_prior
        return joint if self.entry_weights is None else joint * self.entry_weights
