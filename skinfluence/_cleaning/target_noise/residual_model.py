"""The distribution of residuals: a mixture of correct targets and wrong ones.

A residual r is standardised as ``u = r / scale − location``. For a correct target,

    (asinh(u τ cosh κ + sinh κ) − κ) / τ

is standard normal. That is Johnson's SU family, which ranges from the normal (τ = 0) to heavy tails
with the skew κ. Half of the wrong targets are correct ones with a misplaced decimal point. For the
others u is Cauchy, with a scale of at least `_MIN_ERROR_WIDTH`. Each target represents an interval,
so its probability is a difference of distribution functions.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, log_ndtr

from ..._utils.arrays import TINY
from ..._utils.typing import Array, IndexArray
from ..class_noise.likelihood import MapEstimate
from .point_masses import PointMasses

# The factors by which a misplaced decimal point multiplies a target.
DECIMAL_FACTORS = (10, 0.1)
# The upper bound on the fraction of wrong targets.
_MAX_ERROR_RATE = 0.45
_MIN_ERROR_WIDTH = 3
# The normal prior of each parameter, as its mean and standard deviation.
_SHARED_PRIORS = {
    "tail_weight_logit": (-2.0, 1.0),
    "skew": (0.0, 1.5),
    "error_rate_logit": (-3.0, 1.5),
    "log_excess_error_width": (1.0, 1.0),
    "inflation_logit": (-3.0, 3.0),
}
# The coefficients of the location and of the log scale have a prior mean of zero. The covariates
# are a constant, three polynomials of the prediction's rank, and the log weight.
_LOCATION_PRIOR_SD = (1.0, 0.15, 0.15, 0.1, 0.15)
_LOG_SCALE_PRIOR_SD = (30.0, 0.2, 0.15, 0.1, 0.5)
_PRIOR_MEAN = np.concatenate([[mean for mean, _ in _SHARED_PRIORS.values()], np.zeros(10)])
_PRIOR_SD = np.concatenate(
    [[sd for _, sd in _SHARED_PRIORS.values()], _LOCATION_PRIOR_SD, _LOG_SCALE_PRIOR_SD]
)
# Fits start from light tails and common errors. From the prior's mean, a few clustered outliers can
# lead to a local optimum in which they are a skewed tail.
INITIAL_MIXTURE_PARAMS = np.concatenate([[-3.0, 0.0, -1.0], _PRIOR_MEAN[3:]])
_MAX_ITER = 60
# The optimiser stops when an iteration gains less than this in log posterior.
_LOG_POSTERIOR_TOL = 0.1
# The gradients are forward differences.
_FINITE_DIFFERENCE_STEP_SIZE = 1e-5
# A narrower interval would be lost in rounding.
_MIN_RELATIVE_HALF_WIDTH = 1e-6


class MixtureParams(NamedTuple):
    """Five unconstrained scalars that all rows share, and two arrays, (n,)."""

    # In order: logit(τ / max_tail_weight); κ; logit(error rate / _MAX_ERROR_RATE); log(Cauchy scale
    # / _MIN_ERROR_WIDTH − 1); the log-odds of the inflated value.
    tail_weight_logit: float
    skew: float
    error_rate_logit: float
    log_excess_error_width: float
    inflation_logit: float
    location: Array
    log_scale: Array

    @property
    def error_rate(self) -> float:
        return float(_MAX_ERROR_RATE * expit(self.error_rate_logit))

    @property
    def excess_error_log_odds(self) -> float:
        """The log-odds of a wrong target, less the prior's mean."""
        return float(
            np.log(self.error_rate / (1 - self.error_rate)) - _SHARED_PRIORS["error_rate_logit"][0]
        )


@dataclass(frozen=True, eq=False)
class ResidualMixture:
    # The midpoint and the half width of each residual interval, (3, n): for the given target, then
    # for that target divided by each of the `DECIMAL_FACTORS`.
    midpoints: Array
    half_widths: Array
    point_masses: PointMasses
    # The covariates of the location and the log scale, (5, n).
    covariates: Array
    # The largest τ. At 1 the tails are a standard lognormal's.
    max_tail_weight: float
    # If False, the mixture has only the component of correct targets.
    has_errors: bool = True

    def select_rows(self, row_indices: IndexArray) -> "ResidualMixture":
        point_masses = PointMasses(*(mask[row_indices] for mask in self.point_masses))
        midpoints, half_widths, covariates = (
            values.take(row_indices, axis=1)
            for values in (self.midpoints, self.half_widths, self.covariates)
        )
        return replace(
            self,
            midpoints=midpoints,
            half_widths=half_widths,
            point_masses=point_masses,
            covariates=covariates,
        )

    def unpack_params(self, param_vector: Array) -> MixtureParams:
        shared_params, coefficients = np.split(param_vector, [len(_SHARED_PRIORS)])
        return MixtureParams(*shared_params, *(coefficients.reshape(2, -1) @ self.covariates))

    def compute_component_log_joint(self, params: MixtureParams) -> tuple[Array, Array]:
        """Compute ``log P(correct, interval)`` and ``log P(wrong, interval)``, each (n,).

        With the error rate ε, the inflation probability π (0 without an inflated value), and J, K
        and D the interval's probabilities under Johnson's SU, Cauchy and decimal errors,

            P(correct, interval) = (1 − ε) ((1 − π) J + π [the target is the inflated value])
            P(wrong, interval) = ε (K + D) / 2
        """
        scale = np.exp(params.log_scale)
        u = self.midpoints[0] / scale - params.location
        # Too narrow an interval is widened, and its probability scaled back.
        half_width = np.maximum(
            self.half_widths[0] / scale, _MIN_RELATIVE_HALF_WIDTH * (1 + np.abs(u))
        )
        log_narrowing = np.log(self.half_widths[0] / scale / half_width + TINY)

        log_correct = self._compute_johnson_interval_log_proba(
            params, u - half_width, u + half_width
        )
        log_correct += np.where(
            self.point_masses.is_left_censored | self.point_masses.is_right_censored,
            0,
            log_narrowing,
        )
        is_inflated = self.point_masses.is_inflated
        if is_inflated.any():
            log_correct += log_expit(-params.inflation_logit)
            log_correct[is_inflated] = np.logaddexp(
                log_correct[is_inflated], log_expit(params.inflation_logit)
            )

        if not self.has_errors:
            return log_correct, np.full(len(log_correct), -np.inf)

        error_width = _MIN_ERROR_WIDTH * (1 + np.exp(params.log_excess_error_width))
        # arctan(b / w) − arctan(a / w) = arctan2((b − a) w, w² + a b), without cancellation.
        cauchy_proba = (
            np.arctan2(
                2 * half_width * error_width, error_width**2 + (u - half_width) * (u + half_width)
            )
            / np.pi
        )
        wrong_proba = (
            cauchy_proba * np.exp(log_narrowing) + self._compute_decimal_error_proba(params)
        ) / 2
        log_wrong = np.log(params.error_rate * wrong_proba + TINY)
        return log_correct + np.log1p(-params.error_rate), log_wrong

    def maximize_posterior(self, initial_params: Array) -> MapEstimate:
        """Find the posterior mode by the BHHH method, from `initial_params`, (15,).

        With G, (15, n), the rows' log likelihood gradients and Λ the prior precision, the search
        direction is ``(G Gᵀ + Λ)⁻¹ gradient``. It is scaled to a maximum norm of at most 1, and
        followed by a backtracking line search.
        """
        precision = _PRIOR_SD**-2
        param_vector = initial_params
        value, row_log_likelihoods = self._compute_log_posterior(param_vector)
        for _ in range(_MAX_ITER):
            row_gradients = self._compute_row_gradients(
                self.unpack_params(param_vector), row_log_likelihoods
            )
            gradient = row_gradients.sum(axis=1) - precision * (param_vector - _PRIOR_MEAN)
            direction = np.linalg.solve(
                row_gradients @ row_gradients.T + np.diag(precision), gradient
            )
            direction /= max(1, np.abs(direction).max())
            for step_size in 0.3 ** np.arange(6):
                trial_value, trial_log_likelihoods = self._compute_log_posterior(
                    param_vector + step_size * direction
                )
                if trial_value > value:
                    break
            else:
                break
            param_vector = param_vector + step_size * direction
            gain = trial_value - value
            value = trial_value
            row_log_likelihoods = trial_log_likelihoods
            if gain < _LOG_POSTERIOR_TOL:
                break
        return MapEstimate(param_vector, value)

    def _compute_decimal_error_proba(self, params: MixtureParams) -> Array:
        """Compute each interval's probability under a misplaced decimal point, (n,).

        It is the density of a correct target at the restored value times the interval's width,
        averaged over `DECIMAL_FACTORS`.
        """
        scale = np.exp(params.log_scale)
        tau = self.max_tail_weight * expit(params.tail_weight_logit)
        slope = tau * np.cosh(params.skew)
        inner = (self.midpoints[1:] / scale - params.location) * slope + np.sinh(params.skew)
        normal_scores = (np.arcsinh(inner) - params.skew) / tau
        density = (
            np.exp(-(normal_scores**2) / 2) * slope / tau / np.sqrt(2 * np.pi * (1 + inner**2))
        )
        proba = np.minimum(density * 2 * self.half_widths[1:] / scale, 1).mean(axis=0)
        return (
            proba * expit(-params.inflation_logit) if self.point_masses.is_inflated.any() else proba
        )

    def _compute_johnson_interval_log_proba(
        self, params: MixtureParams, low: Array, high: Array
    ) -> Array:
        """Compute ``log P(low < u < high)`` for correct targets, (n,); censored ends are ±∞."""
        tau = self.max_tail_weight * expit(params.tail_weight_logit)
        kappa = params.skew

        def compute_normal_score(u: Array) -> Array:
            return (np.arcsinh(u * tau * np.cosh(kappa) + np.sinh(kappa)) - kappa) / tau

        low = np.where(self.point_masses.is_left_censored, -np.inf, compute_normal_score(low))
        high = np.where(self.point_masses.is_right_censored, np.inf, compute_normal_score(high))
        # Reflect into the lower tail, where the difference does not suffer from cancellation.
        log_cdf_high = log_ndtr(np.minimum(high, -low))
        log_cdf_low = log_ndtr(np.minimum(low, -high))
        return log_cdf_high + np.log(-np.expm1(np.minimum(log_cdf_low - log_cdf_high, -1e-15)))

    def _compute_log_posterior(self, param_vector: Array) -> tuple[float, Array]:
        """Compute the unnormalised log posterior, and each row's log likelihood, (n,)."""
        row_log_likelihoods = np.logaddexp(
            *self.compute_component_log_joint(self.unpack_params(param_vector))
        )
        prior_penalty = np.sum(((param_vector - _PRIOR_MEAN) / _PRIOR_SD) ** 2) / 2
        return row_log_likelihoods.sum() - prior_penalty, row_log_likelihoods

    def _compute_row_gradients(self, params: MixtureParams, row_log_likelihoods: Array) -> Array:
        """Compute the gradient of each row's log likelihood, (15, n), by forward differences.

        The location and the log scale need one difference each, which the chain rule multiplies by
        the covariates.
        """
        unused_names = set() if self.has_errors else {"error_rate_logit", "log_excess_error_width"}
        if not self.point_masses.is_inflated.any():
            unused_names.add("inflation_logit")
        row_gradients = []
        for name, value in params._asdict().items():
            if name in unused_names:
                row_gradients.append(np.zeros(len(row_log_likelihoods)))
                continue
            perturbed_params = params._replace(**{name: value + _FINITE_DIFFERENCE_STEP_SIZE})
            derivative = (
                np.logaddexp(*self.compute_component_log_joint(perturbed_params))
                - row_log_likelihoods
            ) / _FINITE_DIFFERENCE_STEP_SIZE
            row_gradients.append(
                derivative if name in _SHARED_PRIORS else derivative * self.covariates
            )
        return np.vstack(row_gradients)
