"""Maps from raw predictions to responses, probabilities, classes and the evaluation metric.

Shapes are as in `losses`. A prediction map applies only to test rows and leave-one-out
predictions, so a meta-estimator that post-processes predictions does not change the training
objective.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax

from .._utils.arrays import TINY
from .._utils.typing import Array
from .losses import Loss, SoftmaxLoss, TweedieLoss, compute_softplus
from .pointwise_hessian import PointwiseHessian

# The step size of central differences, relative to the mean absolute raw prediction.
_RELATIVE_STEP_SIZE = 1e-5


@dataclass(frozen=True, eq=False)
class PredictionMap:
    """The map of an unwrapped estimator, whose metric is `loss` averaged over outputs."""

    loss: Loss
    # Maps scores, (n, K), to class indices, if a meta-estimator sets the decision threshold.
    decision_rule: Callable[[Array], Array] | None = field(default=None, kw_only=True)

    def compute_pointwise_metric(self, y: Array, raw_prediction: Array) -> Array:
        """Compute each row's term of the scikit-learn metric, (..., n)."""
        return self._apply_metric_scale(
            self.loss.compute_pointwise_loss(y, raw_prediction), raw_prediction
        )

    def compute_metric_delta(self, y: Array, raw_prediction: Array, raw_deltas: Array) -> Array:
        return self._apply_metric_scale(
            self.loss.compute_loss_delta(y, raw_prediction, raw_deltas), raw_prediction
        )

    def compute_metric_gradient(self, y: Array, raw_prediction: Array) -> Array:
        gradient = self.loss.compute_gradient(y, raw_prediction)
        if isinstance(self.loss, SoftmaxLoss):
            # The true class's entry p − 1 cancels as p → 1, so restore it from the other classes.
            gradient -= y * gradient.sum(axis=-2, keepdims=True)
        return self._apply_metric_scale(gradient, raw_prediction)

    def compute_metric_hessian(
        self, y: Array, raw_prediction: Array
    ) -> tuple[float, PointwiseHessian]:
        """Return ``(scale, D)``, where ``scale * D`` is the metric's unweighted Hessian per row."""
        scale = float(self._apply_metric_scale(np.ones(()), raw_prediction))
        return scale, self.loss.compute_pointwise_hessian(y, raw_prediction)

    def apply_inverse_link(self, raw_prediction: Array) -> Array:
        """Return the output of ``decision_function``, or of a regressor's ``predict``."""
        return (
            self.loss.apply_inverse_link(raw_prediction)
            if isinstance(self.loss, TweedieLoss)
            else raw_prediction
        )

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        return self.loss.predict_log_proba(raw_prediction)

    def predict_proba(self, raw_prediction: Array) -> Array:
        return np.exp(self.predict_log_proba(raw_prediction))

    def predict_class_indices(self, raw_prediction: Array) -> Array:
        """Return the predicted class indices: (..., K, n) to (..., n)."""
        if self.decision_rule is not None:
            return apply_rowwise(self.decision_rule, raw_prediction)[..., 0, :]
        return self._predict_most_probable_class(raw_prediction)

    def _predict_most_probable_class(self, raw_prediction: Array) -> Array:
        return (
            (raw_prediction[..., 0, :] > 0).astype(np.intp)
            if raw_prediction.shape[-2] == 1
            else raw_prediction.argmax(axis=-2)
        )

    def _apply_metric_scale(self, values: Array, raw_prediction: Array) -> Array:
        scale = self.loss.metric_scale / self.loss.count_loss_terms(raw_prediction.shape[-2])
        return values if scale == 1 else np.multiply(values, scale, out=values)


class _FiniteDifferenceMap(PredictionMap):
    """A map whose metric differs from the loss, and is differentiated by central differences.

    The Hessian is approximated by its diagonal.
    """

    def compute_metric_delta(self, y: Array, raw_prediction: Array, raw_deltas: Array) -> Array:
        return self.compute_pointwise_metric(
            y, raw_prediction + raw_deltas
        ) - self.compute_pointwise_metric(y, raw_prediction)

    def compute_metric_gradient(self, y: Array, raw_prediction: Array) -> Array:
        forward, backward, step_size = self._compute_metric_at_offsets(
            y, raw_prediction, _RELATIVE_STEP_SIZE
        )
        return (forward - backward) / (2 * step_size)

    def compute_metric_hessian(
        self, y: Array, raw_prediction: Array
    ) -> tuple[float, PointwiseHessian]:
        forward, backward, step_size = self._compute_metric_at_offsets(
            y, raw_prediction, 100 * _RELATIVE_STEP_SIZE
        )
        return 1.0, PointwiseHessian(
            (
                forward
                + backward
                - 2 * self.compute_pointwise_metric(y, raw_prediction)[..., None, :]
            )
            / step_size**2
        )

    def _compute_metric_at_offsets(
        self, y: Array, raw_prediction: Array, relative_step_size: float
    ) -> tuple[Array, Array, float]:
        """Evaluate the metric at ``raw_prediction ± h e_k`` for each output k.

        Returns the forward and backward values, (..., K, n) each, and the step size
        ``h = relative_step_size * mean(|raw_prediction|)``.
        """
        step_size = relative_step_size * (float(np.abs(raw_prediction).mean()) or 1)
        unit_vectors = np.eye(raw_prediction.shape[-2])[..., None]
        forward, backward = (
            np.stack(
                [
                    self.compute_pointwise_metric(
                        y, raw_prediction + sign * step_size * unit_vector
                    )
                    for unit_vector in unit_vectors
                ],
                axis=-2,
            )
            for sign in (1, -1)
        )
        return forward, backward, step_size


class _LogLossMap(_FiniteDifferenceMap):
    """A map whose metric is the log loss of `predict_log_proba`."""

    def compute_pointwise_metric(self, y: Array, raw_prediction: Array) -> Array:
        label_mask = y > 0 if y.shape[-2] > 1 else np.concatenate([y < 0, y > 0], axis=-2)
        return -(self.predict_log_proba(raw_prediction) * label_mask).sum(axis=-2)


class NormalizedOneVsRestMap(_LogLossMap):
    """One logistic model per class, with probabilities normalised to sum to one."""

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        return log_softmax(-compute_softplus(-raw_prediction), axis=-2)

    def compute_metric_gradient(self, y: Array, raw_prediction: Array) -> Array:
        return (self.predict_proba(raw_prediction) - (y > 0)) * np.exp(
            -compute_softplus(raw_prediction)
        )


class MultilabelMap(PredictionMap):
    """One independent logistic model per label."""

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        return -compute_softplus(-raw_prediction)


@dataclass(frozen=True, eq=False)
class CalibratedMap(_LogLossMap):
    # Maps scores, (n, K), to probabilities, (n, n_classes).
    calibrator: Callable[[Array], Array]

    def predict_proba(self, raw_prediction: Array) -> Array:
        return apply_rowwise(self.calibrator, raw_prediction)

    def predict_log_proba(self, raw_prediction: Array) -> Array:
        # Isotonic calibration can return exactly zero. Clip at eps, as ``log_loss`` does.
        return np.log(np.maximum(self.predict_proba(raw_prediction), np.finfo(np.float64).eps))

    def _predict_most_probable_class(self, raw_prediction: Array) -> Array:
        return self.predict_proba(raw_prediction).argmax(axis=-2)


@dataclass(frozen=True, eq=False)
class TransformedTargetMap(_FiniteDifferenceMap):
    """Predictions on the original target scale, with squared error as the metric."""

    base_map: PredictionMap
    inverse_transform: Callable[[Array], Array]

    def apply_inverse_link(self, raw_prediction: Array) -> Array:
        return apply_rowwise(
            self.inverse_transform, self.base_map.apply_inverse_link(raw_prediction)
        )

    def compute_pointwise_metric(self, y: Array, raw_prediction: Array) -> Array:
        return ((self.apply_inverse_link(raw_prediction) - y) ** 2).mean(axis=-2)


def apply_rowwise(function: Callable[[Array], Array], values: Array) -> Array:
    """Apply a function that takes samples by outputs, (n, K), to `values`, (..., K, n)."""
    table = np.swapaxes(values, -1, -2)
    result = np.asarray(function(table.reshape(-1, table.shape[-1])))
    return np.swapaxes(result.reshape(*table.shape[:-1], -1), -1, -2)


def compute_function_delta(
    function: Callable[[Array], Array], raw_prediction: Array, raw_deltas: Array, linearize: bool
) -> Array:
    """Compute ``function(raw_prediction + raw_deltas) − function(raw_prediction)``.

    If `linearize`, compute the directional derivative along `raw_deltas` instead, by central
    differences. Each row's delta is normalised first, so that the step size does not depend on
    its magnitude. If `function` is the identity, `raw_deltas` itself is returned.
    """
    base_value = function(raw_prediction)
    if base_value is raw_prediction:
        return raw_deltas
    if not linearize:
        return function(raw_prediction + raw_deltas) - base_value
    max_abs_delta = np.abs(raw_deltas).max(axis=-2, keepdims=True, initial=TINY)
    step_size = _RELATIVE_STEP_SIZE * (float(np.abs(raw_prediction).mean()) or 1)
    offset = step_size * (raw_deltas / max_abs_delta)
    return (function(raw_prediction + offset) - function(raw_prediction - offset)) * (
        max_abs_delta / (2 * step_size)
    )
