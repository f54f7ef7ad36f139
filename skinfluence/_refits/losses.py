"""Each test row's loss under any fitted estimator, from its own prediction methods."""

import re

import numpy as np
from scipy.special import log_softmax, xlogy
from sklearn import linear_model
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import mean_tweedie_deviance
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC

from .._sklearn.cloning import is_from_library
from .._sklearn.target_encoding import EncodedTargets, TargetEncoding, build_classification_encoding
from .._utils.typing import Array, Data, Estimator, IndexArray
from .predictions import (
    align_probabilities,
    get_output_models,
    predict_class_scores,
    predict_table,
    to_table,
)

_RIDGE_CLASSIFIERS = linear_model.RidgeClassifier | linear_model.RidgeClassifierCV


def compute_losses(
    model: Estimator, X: Data, targets: EncodedTargets, encoding: TargetEncoding
) -> Array:
    """Compute each row's loss, averaged over the columns of y, (n,)."""
    outputs = get_output_models(model, X)
    losses = []
    for output_index, (output_model, rows) in enumerate(outputs):
        columns = slice(None) if len(outputs) == 1 else slice(output_index, output_index + 1)
        if encoding.classes is None:
            y = targets.original_y[:, columns]
            losses.append(_compute_regression_losses(output_model, rows, y))
        else:
            class_indices, classes = targets.class_indices[columns].T, encoding.classes[columns]
            losses.append(_compute_class_losses(output_model, rows, class_indices, classes))
    return np.mean([terms.mean(axis=1) for terms in losses], axis=0)


def requires_every_class(model: Estimator) -> bool:
    """Return True if the loss reads ``decision_function``, whose meaning depends on the classes."""
    return any(
        hasattr(inner, "decision_function") and not hasattr(inner, "predict_proba")
        for inner, _ in get_output_models(model)
    )


def _compute_regression_losses(model: Estimator, X: Data, y: Array) -> Array:
    predictions = to_table(model.predict(X))
    if (quantiles := _get_quantiles(model)) is not None:
        return np.maximum(quantiles * (y - predictions), (1 - quantiles) * (predictions - y))
    if predictions.shape != y.shape:
        raise ValueError(
            f"{type(model).__name__}.predict returns {predictions.shape[1]} columns for "
            f"{y.shape[1]} in y, so there is no squared error. Use explain_prediction or "
            "explain_metric."
        )
    if power := _get_tweedie_power(model):
        return _compute_unit_deviance(y, predictions, power)
    return (predictions - y) ** 2


def _get_tweedie_power(model: Estimator) -> float:
    if isinstance(model, linear_model.TweedieRegressor):
        return model.power
    if isinstance(model, linear_model.GammaRegressor):
        return 2
    return 1 if isinstance(model, linear_model.PoissonRegressor) else 0


def _compute_unit_deviance(y: Array, mean: Array, power: float) -> Array:
    # Called for its validation of the domain.
    mean_tweedie_deviance(y, mean, power=power)
    if power == 1:
        return 2 * (xlogy(y, y / mean) - y + mean)
    if power == 2:
        return 2 * (np.log(mean / y) + y / mean - 1)
    return 2 * (
        np.maximum(y, 0) ** (2 - power) / ((1 - power) * (2 - power))
        - y * mean ** (1 - power) / (1 - power)
        + mean ** (2 - power) / (2 - power)
    )


def _get_quantiles(model: Estimator) -> Array | None:
    """Return the quantile of each predicted column; None if `model` is not a quantile model."""
    if isinstance(model, TransformedTargetRegressor):
        # A monotonic transformation of the target preserves quantiles.
        return _get_quantiles(get_output_models(model.regressor_)[0].model)
    params = model.get_params(deep=False)
    objective = str(params.get("loss_function") or params.get("objective"))
    if is_from_library(model, "catboost"):
        if not re.match("(Multi)?Quantile", objective):
            return None
        alpha = re.search(r"alpha=([^;]+)", objective)
        quantiles: Data = alpha[1].split(",") if alpha else 0.5
    elif objective == "reg:quantileerror":
        quantiles = params["quantile_alpha"]
    elif objective == "quantile":
        # LightGBM's default.
        quantiles = params.get("alpha", 0.9)
    elif isinstance(model, linear_model.QuantileRegressor) or "quantile" in (
        str(params.get("loss")),
        str(params.get("strategy")),
    ):
        quantiles = params.get("quantile", params.get("alpha"))
    else:
        return None
    return np.atleast_1d(np.asarray(quantiles, np.float64))


def _compute_class_losses(
    model: Estimator, X: Data, class_indices: IndexArray, classes: tuple[Array, ...]
) -> Array:
    """Compute the terms of each row's loss, (n, terms), for `class_indices`, (n, columns)."""
    base_model = model
    if isinstance(model, OneVsRestClassifier):
        base_model = get_output_models(model.estimators_[0])[0].model
    if hasattr(model, "predict_proba"):
        return _compute_log_losses(model, base_model, X, class_indices, classes)
    if not hasattr(model, "decision_function"):
        encoding = build_classification_encoding(class_indices, classes)
        return 1.0 * (predict_table(model, X, "predict", encoding) != class_indices)
    scores = predict_class_scores(model, X)
    has_score_per_class = scores.shape[1] > len(classes)
    is_true_class = (
        class_indices == np.arange(scores.shape[1]) if has_score_per_class else class_indices == 1
    )
    margins = np.where(is_true_class, scores, -scores)
    if isinstance(base_model, _RIDGE_CLASSIFIERS):
        return (1 - margins) ** 2
    is_one_vs_rest_svc = isinstance(base_model, LinearSVC) and base_model.multi_class == "ovr"
    if is_one_vs_rest_svc and base_model.loss == "squared_hinge":
        return np.maximum(1 - margins, 0) ** 2
    if has_score_per_class:
        # Crammer and Singer's margin, as in ``sklearn.metrics.hinge_loss``.
        best_other_scores = np.where(is_true_class, -np.inf, scores).max(axis=1)
        margins = (scores[is_true_class] - best_other_scores)[:, None]
    return np.maximum(1 - margins, 0)


def _compute_log_losses(
    model: Estimator,
    base_model: Estimator,
    X: Data,
    class_indices: IndexArray,
    classes: tuple[Array, ...],
) -> Array:
    probabilities = model.predict_proba(X)
    blocks = align_probabilities(model, probabilities, classes)
    is_multilabel = len(blocks) < len(classes)
    if is_multilabel:
        blocks = [np.column_stack([1 - column, column]) for column in blocks[0].T]
    dtype = getattr(probabilities, "dtype", np.dtype(np.float64))
    eps = np.finfo(dtype if dtype.kind == "f" else np.float64).eps
    log_blocks = [np.log(np.clip(block, eps, 1 - eps)) for block in blocks]
    if isinstance(base_model, linear_model.LogisticRegression) and hasattr(
        model, "decision_function"
    ):
        log_blocks = _recompute_from_logits(log_blocks, predict_class_scores(model, X))
    row_indices = np.arange(len(class_indices))
    pairs = zip(log_blocks, class_indices.T, strict=True)
    return -np.column_stack([block[row_indices, column] for block, column in pairs])


def _recompute_from_logits(log_blocks: list[Array], logits: Array) -> list[Array]:
    """Return a logistic model's log probabilities without clipping, as the default method has.

    `log_blocks` is returned if it is not a softmax or normalized sigmoid of `logits`, as after a
    refit that lacks a class.
    """
    if logits.shape[1] == len(log_blocks):
        candidates = [[np.column_stack([0 * column, column]) for column in logits.T]]
    else:
        candidates = [[logits], [-np.logaddexp(0, -logits)]]
    for logit_blocks in candidates:
        exact_blocks = [log_softmax(block, axis=1) for block in logit_blocks]
        exact, clipped = np.hstack(exact_blocks), np.hstack(log_blocks)
        if exact.shape == clipped.shape and np.allclose(np.exp(exact), np.exp(clipped), atol=1e-6):
            return exact_blocks
    return log_blocks
