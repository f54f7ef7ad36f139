"""Pointwise training losses, as functions of the targets and raw predictions only.

`y` and `raw_prediction` have shape (..., K, n): outputs on the second last axis, rows on the
last. K is 1 for binary and single-output models. The metrics reported on test rows are in
`prediction_maps`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, xlogy

from .._utils.typing import Array
from .pointwise_hessian import PointwiseHessian, get_block_slices

# Up to this absolute raw delta, four Taylor terms match the log loss difference to eight digits.
_MAX_TAYLOR_SERIES_DELTA = 0.03


@dataclass(frozen=True)
class Loss(ABC):
    """A convex function of one row's raw predictions.

    Each class attribute declares one property, and no other is inferred from it. The defaults
    are conservative, except that a loss with a discontinuous second derivative must set
    `is_smooth` to False.
    """

    # The Hessian does not depend on the raw predictions.
    is_quadratic = False
    # The outputs are coupled, and the loss is invariant to adding a constant to all of them.
    is_coupled = False
    # The second derivative is continuous.
    is_smooth = True
    # The loss is constant beyond a margin, and implements `compute_margin_excess`.
    has_margin = False
    # The loss is a negative log likelihood, so standard errors are defined.
    is_likelihood = False
    # The likelihood's dispersion is fixed at 1.
    has_unit_dispersion = False
    # The ratio of the scikit-learn metric to this loss.
    metric_scale = 1.0

    @abstractmethod
    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        """Compute each row's loss, summed over outputs, (..., n)."""

    @abstractmethod
    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        """Compute the gradient with respect to `raw_prediction` as a new array, (..., K, n)."""

    @abstractmethod
    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        """Compute each row's Hessian with respect to `raw_prediction`."""

    def compute_loss_delta(self, y: Array, raw_prediction: Array, raw_deltas: Array) -> Array:
        """Compute ``loss(raw_prediction + raw_deltas) − loss(raw_prediction)``, (..., n)."""
        return self.compute_pointwise_loss(
            y, raw_prediction + raw_deltas
        ) - self.compute_pointwise_loss(y, raw_prediction)

    def count_loss_terms(self, n_outputs: int) -> int:
        """Count the per-output losses that `compute_pointwise_loss` sums; a softmax is one."""
        return n_outputs

    def compute_third_derivative_bound(self, raw_prediction: Array) -> Array | float:
        """Bound ``|loss‴| / loss″``, the rate of relative change in the curvature."""
        return 0.0 if self.is_quadratic else 1.0

    def compute_margin_excess(self, y: Array, raw_prediction: Array) -> Array:
        """Compute the signed distance beyond the margin, positive where the loss is constant."""
        raise NotImplementedError

    def compute_squared_pearson_residuals(self, y: Array, raw_prediction: Array) -> Array:
        """Compute ``(y − mean)² / variance(mean)``, for a likelihood with a dispersion."""
        raise NotImplementedError

    def compute_initial_raw_prediction(self, y: Array) -> float:
        """Return a constant raw prediction in the loss's domain, to initialise a fit."""
        return 0.0

    def encode_targets(self, class_indices: Array, n_classes: int) -> Array:
        """Encode class indices as ±1 targets, (n_classes, n), or (1, n) for two classes."""
        classes = np.arange(n_classes)[1 if n_classes == 2 else 0 :]
        return np.where(class_indices == classes[:, None], 1.0, -1.0)

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        """Compute log probabilities, (..., n_classes, n), for classification likelihoods."""
        raise NotImplementedError


class SquaredErrorLoss(Loss):
    """``½ (raw_prediction − y)²``."""

    is_quadratic = True
    is_likelihood = True
    metric_scale = 2.0

    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        return _sum_over_outputs((raw_prediction - y) ** 2) / 2

    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        return raw_prediction - y

    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        return PointwiseHessian(np.ones((1, raw_prediction.shape[-1])))

    def compute_loss_delta(self, y: Array, raw_prediction: Array, raw_deltas: Array) -> Array:
        deltas = raw_deltas / 2
        deltas += raw_prediction - y
        deltas *= raw_deltas
        return _sum_over_outputs(deltas)

    def compute_squared_pearson_residuals(self, y: Array, raw_prediction: Array) -> Array:
        return (y - raw_prediction) ** 2


class SquaredHingeLoss(Loss):
    """``max(0, 1 − y raw_prediction)²``, for targets ±1."""

    is_smooth = False
    has_margin = True

    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        return _sum_over_outputs(np.maximum(1 - y * raw_prediction, 0) ** 2)

    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        gradient = y * raw_prediction
        gradient -= 1
        np.minimum(gradient, 0, out=gradient)
        gradient *= 2 * y
        return gradient

    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        return PointwiseHessian(2.0 * (y * raw_prediction < 1))

    def compute_margin_excess(self, y: Array, raw_prediction: Array) -> Array:
        return y * raw_prediction - 1


@dataclass(frozen=True)
class LogisticLoss(Loss):
    """``log(1 + exp(−slope y raw_prediction))``, for targets ±1."""

    slope: float = 1.0
    is_likelihood = True
    has_unit_dispersion = True

    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        return _sum_over_outputs(compute_softplus(raw_prediction * (-self.slope * y)))

    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        gradient = raw_prediction * (self.slope * y)
        with np.errstate(over="ignore"):
            np.exp(gradient, out=gradient)
        gradient += 1
        return np.divide(-self.slope * y, gradient, out=gradient)

    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        odds = np.exp(-np.abs(self.slope * raw_prediction))
        return PointwiseHessian(self.slope**2 * odds / (1 + odds) ** 2)

    def compute_loss_delta(self, y: Array, raw_prediction: Array, raw_deltas: Array) -> Array:
        """Compute the loss difference, by a fourth-order Taylor series for small `raw_deltas`.

        With ``s = −slope y``, ``p = sigmoid(s raw_prediction)``, ``v = p (1 − p)`` and
        ``t = s raw_deltas``:

            Δloss ≈ p t + v t² / 2 + v (1 − 2p) t³ / 6 + v (1 − 6v) t⁴ / 24

        Most deltas are small, and for those the series is faster and avoids cancellation.
        Deltas above `_MAX_TAYLOR_SERIES_DELTA` use the direct difference, as do all of them
        unless several share each raw prediction.
        """
        if raw_prediction.size == raw_deltas.size:
            return super().compute_loss_delta(y, raw_prediction, raw_deltas)
        sign = -self.slope * y
        p = expit(raw_prediction * sign)
        v = p * (1 - p)
        deltas = raw_deltas * (v * (1 - 6 * v) * sign**4 / 24)
        for coefficient in (v * (1 - 2 * p) * sign**3 / 6, v * sign**2 / 2, p * sign):
            deltas += coefficient
            deltas *= raw_deltas
        large_indices = np.unravel_index(
            np.flatnonzero(np.abs(raw_deltas) > _MAX_TAYLOR_SERIES_DELTA), raw_deltas.shape
        )
        base_raw, sign = (
            np.broadcast_to(a, raw_deltas.shape)[large_indices] for a in (raw_prediction, sign)
        )
        deltas[large_indices] = compute_softplus(
            (base_raw + raw_deltas[large_indices]) * sign
        ) - compute_softplus(base_raw * sign)
        return _sum_over_outputs(deltas)

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        return -compute_softplus(
            self.slope * np.concatenate([raw_prediction, -raw_prediction], axis=-2)
        )


class SoftmaxLoss(Loss):
    """``logsumexp(raw_prediction) − y · raw_prediction``, for one-hot targets."""

    is_coupled = True
    is_likelihood = True
    has_unit_dispersion = True

    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        # softplus(logsumexp over the other classes) keeps full relative precision for a tiny loss.
        logit_diffs = (
            raw_prediction - np.einsum("...kn,...kn->...n", raw_prediction, y)[..., None, :]
        )
        logit_diffs += np.where(y > 0, -np.inf, 0.0)
        max_diff = logit_diffs.max(axis=-2, keepdims=True)
        logit_diffs -= max_diff
        return compute_softplus(
            max_diff[..., 0, :] + np.log(np.exp(logit_diffs, out=logit_diffs).sum(axis=-2))
        )

    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        gradient = self._compute_softmax(raw_prediction)
        gradient -= y
        return gradient

    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        proba = self._compute_softmax(raw_prediction)
        return PointwiseHessian(proba, proba)

    def count_loss_terms(self, n_outputs: int) -> int:
        return 1

    def encode_targets(self, class_indices: Array, n_classes: int) -> Array:
        return (class_indices == np.arange(n_classes)[:, None]).astype(np.float64)

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        return log_softmax(raw_prediction, axis=-2)

    @staticmethod
    def _compute_softmax(raw_prediction: Array) -> Array:
        proba = raw_prediction - raw_prediction.max(axis=-2, keepdims=True)
        np.exp(proba, out=proba)
        proba *= 1 / proba.sum(axis=-2, keepdims=True)
        return proba


@dataclass(frozen=True)
class MultiOutputLoss(Loss):
    """The sum of independent `losses`, some of them softmax, over `block_sizes` outputs each."""

    losses: tuple[Loss, ...]
    block_sizes: tuple[int, ...]
    is_coupled = True

    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        return np.sum(
            [
                loss.compute_pointwise_loss(*block_args)
                for loss, *block_args in self._split_by_block(y, raw_prediction)
            ],
            axis=0,
        )

    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        gradients = [
            loss.compute_gradient(*block_args)
            for loss, *block_args in self._split_by_block(y, raw_prediction)
        ]
        return np.concatenate(gradients, axis=-2)

    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        hessians = [
            loss.compute_pointwise_hessian(*block_args)
            for loss, *block_args in self._split_by_block(y, raw_prediction)
        ]
        outer_factors = [
            0 * D.diagonal_term if D.outer_factor is None else D.outer_factor for D in hessians
        ]
        return PointwiseHessian(
            np.vstack([D.diagonal_term for D in hessians]),
            np.vstack(outer_factors),
            self.block_sizes,
        )

    def count_loss_terms(self, n_outputs: int) -> int:
        return len(self.block_sizes)

    def _split_by_block(self, y: Array, raw_prediction: Array) -> list[tuple[Loss, Array, Array]]:
        pairs = zip(self.losses, get_block_slices(self.block_sizes), strict=True)
        return [(loss, y[..., block, :], raw_prediction[..., block, :]) for loss, block in pairs]


@dataclass(frozen=True)
class TweedieLoss(Loss):
    """Half the Tweedie unit deviance, with a log or an identity link.

    With the mean μ, its derivative in μ is ``(μ − y) / μ^power``.
    """

    power: float
    has_log_link: bool = True
    is_likelihood = True
    metric_scale = 2.0

    @property
    def has_unit_dispersion(self) -> bool:  # type: ignore[override]
        return self.power == 1

    def compute_pointwise_loss(self, y: Array, raw_prediction: Array) -> Array:
        """Compute half the unit deviance for the mean μ and the power p, (..., n).

        Constant terms are included, so that the loss is zero at ``μ = y``:

            p = 1:      μ − y + y log(y / μ)
            p = 2:      y / μ + log(μ / y) − 1
            otherwise:  μ^(2−p) / (2−p) − y μ^(1−p) / (1−p) + y^(2−p) / ((1−p) (2−p))
        """
        p = self.power
        self.check_targets(y)
        if not self.has_log_link and (raw_prediction <= 0).any():
            raise ValueError(
                "A predicted mean is not positive under link='identity', so its deviance is "
                "undefined. Use link='log'."
            )
        log_mean = raw_prediction if self.has_log_link else np.log(raw_prediction)
        if p == 1:
            half_deviance = (
                self.apply_inverse_link(raw_prediction) - y * log_mean + (xlogy(y, y) - y)
            )
        elif p == 2:
            half_deviance = (
                y * self._compute_mean_power(raw_prediction, -1) + log_mean - (np.log(y) + 1)
            )
        else:
            half_deviance = self._compute_mean_power(raw_prediction, 2 - p) / (2 - p)
            half_deviance -= y / (1 - p) * self._compute_mean_power(raw_prediction, 1 - p)
            half_deviance += (y if p == 0 else np.maximum(y, 0)) ** (2 - p) / ((1 - p) * (2 - p))
        return _sum_over_outputs(half_deviance)

    def compute_gradient(self, y: Array, raw_prediction: Array) -> Array:
        if not self.has_log_link:
            return (raw_prediction - y) * self._compute_mean_power(raw_prediction, -self.power)
        return self._compute_mean_power(
            raw_prediction, 2 - self.power
        ) - y * self._compute_mean_power(raw_prediction, 1 - self.power)

    def compute_pointwise_hessian(self, y: Array, raw_prediction: Array) -> PointwiseHessian:
        p, mean = self.power, self.apply_inverse_link(raw_prediction)
        if self.has_log_link:
            return PointwiseHessian(
                ((2 - p) * mean - (1 - p) * y) * self._compute_mean_power(raw_prediction, 1 - p)
            )
        return PointwiseHessian(
            ((1 - p) * mean + p * y) * self._compute_mean_power(raw_prediction, -p - 1)
        )

    def compute_third_derivative_bound(self, raw_prediction: Array) -> Array | float:
        rate = 1 + abs(self.power - 1.5)
        return rate if self.has_log_link else 2 * rate / np.abs(raw_prediction)

    def compute_initial_raw_prediction(self, y: Array) -> float:
        mean = float(np.abs(y).mean()) or 1.0
        return float(np.log(mean)) if self.has_log_link else mean

    def apply_inverse_link(self, raw_prediction: Array) -> Array:
        return np.exp(raw_prediction) if self.has_log_link else raw_prediction

    def compute_squared_pearson_residuals(self, y: Array, raw_prediction: Array) -> Array:
        mean = self.apply_inverse_link(raw_prediction)
        return (y - mean) ** 2 / mean**self.power

    def check_targets(self, y: Array) -> None:
        p = self.power
        if (p >= 1 and (y < 0).any()) or (p >= 2 and (y == 0).any()):
            requirement = "positive" if p >= 2 else "non-negative"
            raise ValueError(f"The deviance with power={p:g} requires {requirement} targets.")

    def _compute_mean_power(self, raw_prediction: Array, exponent: float) -> Array:
        if exponent == 0:
            return np.ones((), raw_prediction.dtype)
        if self.has_log_link:
            return np.exp(exponent * raw_prediction)
        # NaN outside the domain makes the line search backtrack.
        return np.where(raw_prediction > 0, raw_prediction, np.nan) ** exponent


def _sum_over_outputs(values: Array) -> Array:
    return values[..., 0, :] if values.shape[-2] == 1 else values.sum(axis=-2)


def compute_softplus(x: Array) -> Array:
    """Compute ``log(1 + exp(x))``, several times faster than ``np.logaddexp``."""
    result = np.minimum(x, 40.0)
    np.log1p(np.exp(result, out=result), out=result)
    return np.maximum(result, x, out=result)
