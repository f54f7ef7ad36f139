"""Predictions of any fitted estimator, as floats with the columns of the original fit."""

from copy import copy
from typing import NamedTuple

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline

from .._sklearn.target_encoding import TargetEncoding, get_class_indices
from .._utils.arrays import to_dense
from .._utils.typing import Array, Data, Estimator
from .template import get_held_inner_estimator


class OutputModel(NamedTuple):
    """A model that predicts some columns of y, and the test rows as it receives them."""

    model: Estimator
    X: Data


def get_output_models(model: Estimator, X: Data = None) -> list[OutputModel]:
    """Return the models that produce the scores of `model`: one, or one per column of y.

    Pipelines are applied to X, unless it is None.
    """
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            # A resampler has no ``transform``, and acts only in ``fit``.
            if X is not None and hasattr(step, "transform"):
                X = step.transform(X)
        return get_output_models(model.steps[-1][1], X)
    inner = None if isinstance(model, CalibratedClassifierCV) else get_held_inner_estimator(model)
    if inner is not None:
        return get_output_models(inner, X)
    if isinstance(model, MultiOutputClassifier | MultiOutputRegressor):
        return [output for inner in model.estimators_ for output in get_output_models(inner, X)]
    return [OutputModel(model, X)]


def get_default_method(model: Estimator, encoding: TargetEncoding) -> str:
    """Return the name of the method whose output is the prediction, if none is specified."""
    if encoding.classes is not None:
        for method in ("decision_function", "predict_proba"):
            if all(hasattr(output.model, method) for output in get_output_models(model)):
                return method
    return "predict"


def predict_table(model: Estimator, X: Data, method: str, encoding: TargetEncoding) -> Array:
    """Return the output of `method` as floats, (n, d).

    Labels become class indices. A list of probabilities is concatenated, and a class that `model`
    was not fitted on has probability zero.
    """
    if method == "decision_function":
        outputs = get_output_models(model, X)
        return np.hstack([to_table(inner.decision_function(rows)) for inner, rows in outputs])
    predictions = getattr(model, method)(X)
    if encoding.classes is None:
        return to_table(predictions)
    if method == "predict":
        labels = np.reshape(to_dense(predictions), (-1, len(encoding.classes)))
        return np.column_stack(list(map(get_class_indices, labels.T, encoding.classes))) * 1.0
    fill_value = -np.inf if method == "predict_log_proba" else 0.0
    return np.hstack(align_probabilities(model, predictions, encoding.classes, fill_value))


def convert_table_to_predictions(
    table: Array, example: Data, method: str, encoding: TargetEncoding
) -> Array | list[Array]:
    """Invert `predict_table`, in the format of `example`, an output of `method` for any rows."""
    if isinstance(example, list):
        return np.split(table, np.cumsum(encoding.output_counts)[:-1], axis=1)
    if method == "predict" and encoding.classes is not None:
        if np.isnan(table).any():
            raise ValueError(
                f"Row {np.isnan(table).any(axis=1).argmax()} has no prediction without it, and a "
                "label cannot be NaN; the warning gives the cause. Drop that row, or use "
                "method='predict_proba' or 'decision_function'."
            )
        table = encoding.decode_labels(table.T.astype(np.intp))
    return table[:, 0] if np.ndim(example) == 1 else table


def align_probabilities(
    model: Estimator, probabilities: Data, classes: tuple[Array, ...], fill_value: float = 0.0
) -> list[Array]:
    """Return the blocks of `probabilities`, with a column for each of their `classes`.

    A multilabel array, which has one column per label, is returned as a single block.
    """
    if not isinstance(probabilities, list):
        if len(classes) > 1:
            return [to_table(probabilities)]
        probabilities = [probabilities]
    fitted_classes = model.classes_ if np.ndim(model.classes_[0]) else [model.classes_]
    blocks = []
    for values, present, expected in zip(probabilities, fitted_classes, classes, strict=True):
        block = np.full((len(values), len(expected)), fill_value)
        # A model that was fitted on one class may still return two columns.
        values = to_table(values)[:, : len(present)]
        block[:, get_class_indices(np.asarray(present), expected)] = values
        blocks.append(block)
    return blocks


def predict_class_scores(model: Estimator, X: Data) -> Array:
    """Return ``decision_function`` with one column per class, or one for two classes."""
    if getattr(model, "decision_function_shape", None) == "ovo":
        model = copy(model).set_params(decision_function_shape="ovr")
    return to_table(model.decision_function(X))


def to_table(values: Data) -> Array:
    array = np.asarray(to_dense(values), np.float64)
    return array.reshape(len(array), -1)
