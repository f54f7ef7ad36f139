"""The scales on which a target's residual can be measured. Each is increasing in the target."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._objective.losses import TweedieLoss
from ..._utils.typing import Array

# Maps targets, (k, n), to their residuals against the rows' predictions.
ResidualFunction = Callable[[Array], Array]

# Before their logarithm is taken, predictions are raised to this quantile of |y|.
_MIN_PREDICTION_QUANTILE = 0.05
# The line between log targets and log predictions ignores this fraction at each end of the latter.
_TRIMMED_FRACTION = 0.1
# That line's IRLS fit: the iteration count, and the Cauchy scale in median absolute residuals.
_IRLS_ITERATION_COUNT = 8
_CAUCHY_SCALE_FACTOR = 3.0


def build_linear_residual_function(
    y: Array, predicted: Array, is_continuous: Array
) -> ResidualFunction:
    """Return ``target − prediction``, minus its median, since a model may predict a quantile."""
    offset = np.median(y - predicted) if is_continuous.mean() > 0.5 else 0.0
    return lambda targets: targets - predicted - offset


def build_deviance_residual_function(
    y: Array, predicted: Array, loss: TweedieLoss
) -> ResidualFunction:
    """Return the deviance residual, ``sign(target − prediction) √deviance``.

    It is approximately normal under the Tweedie distribution of `loss`.
    """
    mean = np.maximum(predicted, 1e-12 * np.abs(y).mean())
    identity_loss = replace(loss, has_log_link=False)

    def compute_residuals(targets: Array) -> Array:
        deviance = 2 * np.array(
            [identity_loss.compute_pointwise_loss(row[None], mean[None]) for row in targets]
        )
        pearson = (targets - mean) / mean ** (loss.power / 2)
        # Near the mean the deviance suffers from cancellation, so use its limit, the Pearson
        # residual.
        is_near = np.abs(targets - mean) < 1e-4 * mean
        return np.where(is_near, pearson, np.sign(pearson) * np.sqrt(np.maximum(deviance, 0)))

    return compute_residuals


def build_log_residual_function(
    y: Array, predicted: Array, is_continuous: Array
) -> ResidualFunction:
    """Return ``g(target) − a − b g(prediction)``, for the signed logarithm ``g(y) = asinh(y / c)``.

    Costs, counts and prices have multiplicative errors, so their tails are light on this scale. a
    and b are fitted robustly to the rows where `is_continuous` is True.
    """
    magnitudes = np.abs(y[y != 0])
    rarer_sign_values = min(y[y > 0], y[y < 0], key=len)
    # g is linear below c, which must cover zeros and the values of the rarer sign.
    c = magnitudes.min() / 2
    if len(rarer_sign_values):
        c = min(np.median(np.abs(rarer_sign_values)), np.quantile(magnitudes, 0.25))
    if len(rarer_sign_values) < _MIN_PREDICTION_QUANTILE * len(magnitudes):
        # A linear model can predict values near zero or of the other sign, which are rare in y.
        sign = np.sign(np.median(y[y != 0]))
        min_magnitude = np.quantile(magnitudes, _MIN_PREDICTION_QUANTILE)
        predicted = sign * np.maximum(sign * predicted, min_magnitude)
    log_predicted = np.arcsinh(predicted / c)
    log_predicted -= np.median(log_predicted[is_continuous])
    intercept, slope = _fit_robust_line(
        log_predicted[is_continuous], np.arcsinh(y[is_continuous] / c)
    )
    return lambda targets: np.arcsinh(targets / c) - intercept - slope * log_predicted


def _fit_robust_line(x: Array, y: Array) -> Array:
    """Return the intercept and slope under Cauchy's loss, starting from a slope of 1."""
    low, high = np.quantile(x, [_TRIMMED_FRACTION, 1 - _TRIMMED_FRACTION], method="nearest")
    is_central = (low <= x) & (x <= high)
    design = np.column_stack([np.ones(len(x)), x])[is_central]
    y = y[is_central]
    coefficients = np.array([np.median(y - design[:, 1]), 1.0])
    for _ in range(_IRLS_ITERATION_COUNT):
        residuals = y - design @ coefficients
        scale = _CAUCHY_SCALE_FACTOR * np.median(np.abs(residuals)) + 1e-12
        weighted_design = design.T / (1 + (residuals / scale) ** 2)
        coefficients += np.linalg.lstsq(
            weighted_design @ design, weighted_design @ residuals, rcond=None
        )[0]
    return coefficients
