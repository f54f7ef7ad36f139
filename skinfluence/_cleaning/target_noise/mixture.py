"""Score one column of numeric targets against out-of-sample predictions.

`residual_model` defines the fitted distribution, and `point_masses` the interval that each value
represents.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, ndtri
from scipy.stats import rankdata

from ..._objective.losses import Loss, TweedieLoss
from ..._utils.typing import Array
from ..class_noise.likelihood import MapEstimate, draw_sample_indices
from ..posterior import LabelPosterior, apply_score_floor, compute_entry_log_proba
from .point_masses import estimate_target_resolution, find_point_masses
from .residual_model import DECIMAL_FACTORS, INITIAL_MIXTURE_PARAMS, ResidualMixture
from .residual_scales import (
    build_deviance_residual_function,
    build_linear_residual_function,
    build_log_residual_function,
)

ResidualScale = Literal["linear", "deviance", "log"]

# More rows would not improve the estimates of so few parameters.
_MAX_SAMPLE_SIZE = 5000
# Heuristic upper bounds on τ for correct targets: for linear and log residuals, and for deviance
# residuals, from which the GLM's distribution has removed most of the skew.
_MAX_TAIL_WEIGHT = 0.7
_MAX_GLM_TAIL_WEIGHT = 0.35
# The same bound, by residual scale, for the alternative model in which every target is correct.
_MAX_TAIL_WEIGHT_WITHOUT_ERRORS = {"linear": 2.0, "deviance": 2.0, "log": 0.9}
# Clip prediction quantiles at max(_MIN_TAIL_ROWS / n_samples, _MIN_TAIL_FRACTION), so that outliers
# cannot determine their own residual scale.
_MIN_TAIL_ROWS = 12
_MIN_TAIL_FRACTION = 0.005
# A target may be inherently heavy-tailed if the 95th percentile of its nonzero magnitudes exceeds
# this multiple of the 5th (a heuristic). Then the log scale and a fit without errors are tried.
_MIN_HEAVY_TAIL_RATIO = 2.0
# A heavy tail above an offset fails that test. So the fit without errors is also tried if the
# outer deciles' distances from the median differ by this factor.
_MIN_SKEW_RATIO = 3.0
# The log scale has two more parameters, so it must fit better by this log likelihood.
_LOG_SCALE_PENALTY = 2.0
# A scale that fits worse by this log likelihood is not tried in later rounds.
_MAX_LOG_LIKELIHOOD_DEFICIT = 20.0
# Outliers that significantly exceed this fraction of the rows are a second population, such as the
# upper mode of a bimodal target. The decision is a logistic function of width _ERROR_RATE_WIDTH.
# Both values are heuristics.
_MAX_ERROR_RATE = 0.14
_ERROR_RATE_WIDTH = 0.01


class TargetNoiseFit(NamedTuple):
    # Each target's log-odds of being wrong, (n,): at the fitted error rate, and at the prior's.
    log_odds: Array
    log_odds_at_prior_rate: Array

    def to_posterior(self, predicted_targets: Array) -> LabelPosterior:
        """Return the posterior, with `predicted_targets`, (n,), as the suggested values."""
        shape = 2, len(predicted_targets)
        classes = np.broadcast_to(np.arange(2)[:, None], shape)
        log_proba = compute_entry_log_proba(
            apply_score_floor(self.log_odds, expit(self.log_odds_at_prior_rate))
        )
        return LabelPosterior(
            2, classes, np.zeros(shape), log_proba, np.zeros(shape), predicted_targets
        )


class TargetNoiseModel:
    """The noise model of one column of targets. Each fit is warm-started from the previous one.

    A Tweedie `loss` selects deviance residuals. The residual scale may depend on `weights`, (n,).
    All rows are scored, but the distribution is fitted only where `has_weight` is True.
    """

    def __init__(
        self, y: Array, weights: Array, has_weight: Array, loss: Loss | None = None
    ) -> None:
        self.y = y
        self.has_weight = has_weight
        self.glm_loss = loss if isinstance(loss, TweedieLoss) and loss.power else None
        self.sample_indices = draw_sample_indices(has_weight, _MAX_SAMPLE_SIZE)
        self.log_weights = np.log(weights) - np.log(weights).mean()
        self.half_resolution = estimate_target_resolution(y, weights) / 2
        self.point_masses = find_point_masses(y)
        self.is_continuous = has_weight & ~(
            self.point_masses.is_left_censored
            | self.point_masses.is_right_censored
            | self.point_masses.is_inflated
        )
        if not self.is_continuous.any():
            self.is_continuous = has_weight
        # The scales that are still candidates, each with the parameters of its latest fit.
        self.initial_params_by_scale: dict[ResidualScale, Array] = {
            "linear" if self.glm_loss is None else "deviance": INITIAL_MIXTURE_PARAMS
        }
        magnitudes = np.abs(y[has_weight & (y != 0)])
        low, high = np.quantile(magnitudes, [0.05, 0.95]) if len(magnitudes) else (0, 0)
        spans_magnitudes = high > _MIN_HEAVY_TAIL_RATIO * low
        if spans_magnitudes:
            self.initial_params_by_scale["log"] = INITIAL_MIXTURE_PARAMS
        shorter_tail, longer_tail = np.sort(np.diff(np.quantile(y[has_weight], [0.1, 0.5, 0.9])))
        self.may_have_heavy_tail = spans_magnitudes or longer_tail > _MIN_SKEW_RATIO * shorter_tail

    def fit(self, predicted: Array, relative_variance: Array | float = 0.0) -> TargetNoiseFit:
        """Compute each target's log-odds of being wrong, given its `predicted` value, (n,).

        The probability is the posterior of the mixture's error component, times the probability
        that the outliers are errors at all. `relative_variance` is the variance of each prediction
        divided by that of its target.
        """
        scale, mixture, estimate = self._fit_best_residual_scale(predicted, relative_variance)
        params = mixture.unpack_params(estimate.params)
        log_correct, log_wrong = mixture.compute_component_log_joint(params)
        log_odds = log_wrong - log_correct
        log_odds_at_prior_rate = log_odds - params.excess_error_log_odds
        is_regular = self.has_weight & ~self.point_masses.is_sentinel
        if self.point_masses.is_sentinel.any():
            # Sentinels must not raise the error rate that is applied to the other targets.
            error_rate = (expit(log_odds[is_regular]).sum() + 1) / (is_regular.sum() + 2)
            log_odds[is_regular] += min(0, logit(error_rate) - logit(params.error_rate))
        if log_odds.max() > 0:
            # Each score is multiplied by the probability that the outliers are errors at all.
            error_count = expit(log_odds[is_regular]).sum()
            model_log_odds = self._compute_error_model_log_odds(
                scale, mixture, estimate, error_count
            )
            log_odds = -np.logaddexp(-log_odds, -model_log_odds - log_expit(log_odds))
        return TargetNoiseFit(log_odds, log_odds_at_prior_rate)

    def _fit_best_residual_scale(
        self, predicted: Array, relative_variance: Array | float
    ) -> tuple[ResidualScale, ResidualMixture, MapEstimate]:
        """Fit each candidate scale, and return the best with its mixture and its estimate.

        The log posteriors are comparable, because each is a probability of the same target
        intervals. Scales that are worse by `_MAX_LOG_LIKELIHOOD_DEFICIT` are dropped for later
        calls.
        """
        fits = {}
        scale_scores = {}
        for scale, initial_params in self.initial_params_by_scale.items():
            mixture = self._build_residual_mixture(predicted, relative_variance, scale)
            estimate = mixture.select_rows(self.sample_indices).maximize_posterior(initial_params)
            fits[scale] = mixture, estimate
            scale_scores[scale] = estimate.log_posterior - (
                _LOG_SCALE_PENALTY if scale == "log" else 0
            )
        best_scale = max(scale_scores, key=scale_scores.__getitem__)
        self.initial_params_by_scale = {
            scale: estimate.params
            for scale, (_, estimate) in fits.items()
            if scale_scores[scale] >= scale_scores[best_scale] - _MAX_LOG_LIKELIHOOD_DEFICIT
        }
        return best_scale, *fits[best_scale]

    def _compute_error_model_log_odds(
        self,
        scale: ResidualScale,
        mixture: ResidualMixture,
        map_estimate: MapEstimate,
        error_count: float,
    ) -> float:
        """Return the log-odds that outliers are errors, and not a second mode or a heavy tail."""
        # Two standard errors below the estimate, so that a few outliers in a small table count.
        min_error_rate = (error_count - 2 * np.sqrt(error_count)) / self.has_weight.sum()
        log_odds = (_MAX_ERROR_RATE - min_error_rate) / _ERROR_RATE_WIDTH
        if not self.may_have_heavy_tail:
            return log_odds
        error_free_mixture = replace(
            mixture, has_errors=False, max_tail_weight=_MAX_TAIL_WEIGHT_WITHOUT_ERRORS[scale]
        )
        sample_mixture = error_free_mixture.select_rows(self.sample_indices)
        error_free_estimate = sample_mixture.maximize_posterior(map_estimate.params)
        return min(log_odds, map_estimate.log_posterior - error_free_estimate.log_posterior)

    def _build_residual_mixture(
        self, predicted: Array, relative_variance: Array | float, scale: ResidualScale
    ) -> ResidualMixture:
        """Map each target's interval to residuals on `scale`.

        The residuals are divided by the standard error ``√(1 + relative_variance)``, and then by
        their median magnitude.
        """
        y = self.y
        if scale == "log":
            compute_residuals = build_log_residual_function(y, predicted, self.is_continuous)
        elif self.glm_loss is not None:
            compute_residuals = build_deviance_residual_function(y, predicted, self.glm_loss)
        else:
            compute_residuals = build_linear_residual_function(y, predicted, self.is_continuous)
        lower_ends = y - self.half_resolution
        if self.glm_loss is not None and self.glm_loss.power > 0:
            # An interval must stay within the distribution's support.
            lower_ends = np.maximum(lower_ends, y / 2)
        factors = np.array([1, *DECIMAL_FACTORS])[:, None]
        low = compute_residuals(lower_ends / factors)
        high = compute_residuals((y + self.half_resolution) / factors)

        standard_error = np.sqrt(1 + np.fmin(np.abs(relative_variance), 1e12))
        midpoints = (high + low) / 2 / standard_error
        half_widths = (high - low) / 2 / standard_error
        # A zero cannot result from a misplaced decimal point.
        half_widths[1:, y == 0] = 0
        typical_residual = np.median((np.abs(midpoints[0]) + half_widths[0])[self.is_continuous])
        max_tail_weight = _MAX_GLM_TAIL_WEIGHT if scale == "deviance" else _MAX_TAIL_WEIGHT
        return ResidualMixture(
            midpoints / typical_residual,
            half_widths / typical_residual,
            self.point_masses,
            self._build_covariates(predicted),
            max_tail_weight,
        )

    def _build_covariates(self, predicted: Array) -> Array:
        """Return Hermite polynomials of the predictions' normal scores, and log weights, (5, n)."""
        n = len(predicted)
        tail_fraction = np.clip(_MIN_TAIL_ROWS / n, _MIN_TAIL_FRACTION, 0.5)
        z = ndtri(np.clip((rankdata(predicted) - 0.5) / n, tail_fraction, 1 - tail_fraction))
        hermite = [np.ones(n), z, (z**2 - 1) / np.sqrt(2), (z**3 - 3 * z) / np.sqrt(6)]
        return np.array([*hermite, self.log_weights])


def score_targets(y: Array, predicted: Array, has_weight: Array) -> LabelPosterior:
    """Score `y` against `predicted`, both (n,), with equal weights and no prediction variance."""
    return TargetNoiseModel(y, np.ones(len(y)), has_weight).fit(predicted).to_posterior(predicted)
