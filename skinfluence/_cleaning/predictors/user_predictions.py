"""Parse and validate a user's out-of-fold predictions together with their labels."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ..._sklearn.inputs import check_targets, count_rows
from ..._sklearn.target_encoding import (
    EncodedTargets,
    TargetEncoding,
    build_classification_encoding,
    build_regression_encoding,
)
from ..._utils.indexing import align_columns, is_missing
from ..._utils.typing import Array, Data

_ALL_COLUMNS_HINT = "Pass all the columns of predict_proba."
# y is taken for class labels if it has at most this many distinct values per row, and every
# prediction equals one of them (a heuristic).
_MAX_CLASS_CARDINALITY_RATIO = 0.2


class ParsedPredictions(NamedTuple):
    encoding: TargetEncoding
    labels: EncodedTargets
    # For each column of y: probabilities, (n, C), or predicted targets, (n, 1).
    prediction_arrays: list[Array]


def parse_predictions(y: Data, predictions: Data, classes: Any) -> ParsedPredictions:
    """Infer the task from the shapes of `y` and `predictions`, and reject ambiguous input.

    If the shapes are equal, `predictions` holds numeric targets or, if `y` has several columns of
    zeros and ones, multilabel probabilities. Otherwise it is an (n, C) array of probabilities, or a
    list with one such array per column of `y`.
    """
    if len(getattr(y, "columns", ())) > 1:
        predictions = align_columns(predictions, y.columns, "predictions")
    is_list = isinstance(predictions, list) and len(predictions) and np.ndim(predictions[0]) == 2
    raw_outputs = list(predictions) if is_list else [predictions]
    arrays = [_to_prediction_array(output) for output in raw_outputs]
    row_count = len(arrays[0])
    given_labels = check_targets(y, row_count, None, ("predictions", "y"))
    if given_labels.dtype.kind in "fO" and any(map(is_missing, set(given_labels.flat))):
        raise ValueError("y has missing values. Remove those rows from y and predictions.")

    if not is_list:
        _check_not_annotator_votes(given_labels, arrays[0])
    if not is_list and arrays[0].shape == given_labels.shape:
        is_multilabel = given_labels.shape[1] > 1 and set(given_labels.flat) <= {0, 1}
        if not is_multilabel:
            _check_regression_targets(given_labels, arrays[0], classes)
            encoding = build_regression_encoding(given_labels.shape[1])
            return ParsedPredictions(
                encoding,
                encoding.encode_targets(given_labels, row_count),
                list(arrays[0].T[:, :, None]),
            )
        encoding = build_classification_encoding(
            given_labels, [np.array([0, 1], given_labels.dtype)] * given_labels.shape[1]
        )
        arrays = [np.column_stack([1 - column, column]) for column in arrays[0].T]
    else:
        if len(arrays) != given_labels.shape[1]:
            raise ValueError(
                f"y has {given_labels.shape[1]} columns, but predictions has probabilities for "
                f"{len(arrays)}. Pass predict_proba's list, or a prediction for each target."
            )
        declared_classes = [classes] if classes is None or given_labels.shape[1] == 1 else classes
        declared_classes = (
            declared_classes * len(raw_outputs) if classes is None else declared_classes
        )
        classes_by_column = [
            _infer_column_classes(*column)
            for column in zip(given_labels.T, raw_outputs, declared_classes, strict=True)
        ]
        encoding = build_classification_encoding(given_labels, classes_by_column)
    assert encoding.classes is not None
    for array, column in zip(arrays, encoding.classes, strict=True):
        _check_probabilities(array, row_count, column)
    return ParsedPredictions(encoding, encoding.encode_targets(given_labels, row_count), arrays)


def convert_proba_to_logits(proba: Array) -> Array:
    """Return the logarithm of `proba`, (n, C), transposed to (C, n), with zeros smoothed."""
    if proba.all():
        return np.log(proba).T
    # A zero from a forest means less than one vote, so add half the smallest positive value.
    min_positive_proba = proba.min(where=proba > 0, initial=1)
    logits = np.add(proba, min_positive_proba / 2, dtype=np.float64)
    return np.log(np.maximum(logits, np.finfo(np.float64).tiny, out=logits), out=logits).T


def _to_prediction_array(predictions: Data) -> Array:
    if isinstance(next(np.asarray(predictions).flat, 0), str):
        raise ValueError(f"predictions holds class labels. {_ALL_COLUMNS_HINT}")
    array = check_array(
        predictions, ensure_2d=False, dtype=[np.float64, np.float32], input_name="predictions"
    )
    return array.reshape(count_rows(array), -1)


def _infer_column_classes(labels: Array, predictions: Data, classes: Any) -> Array:
    """Return the class of each column, from the frame's column names, `classes` or `labels`."""
    present_classes = np.unique(labels)
    column_names = list(getattr(predictions, "columns", ()))
    if classes is None:
        return (
            _to_class_array(column_names, present_classes)
            if set(column_names) >= set(present_classes.tolist())
            else present_classes
        )
    classes = list(classes)
    if len(set(classes)) < len(classes):
        raise ValueError("classes contains duplicates. List each class once.")
    undeclared_labels = set(present_classes.tolist()) - set(classes)
    if undeclared_labels:
        raise ValueError(
            f"y has the label {undeclared_labels.pop()!r}, which is not among classes."
        )
    has_default_names = column_names == list(range(len(column_names)))
    return _to_class_array(
        column_names if set(column_names) == set(classes) and not has_default_names else classes,
        present_classes,
    )


def _to_class_array(class_names: list[Any], labels: Array) -> Array:
    return np.array(class_names, object if labels.dtype == object else None)


def _check_not_annotator_votes(given_labels: Array, predictions: Array) -> None:
    """Reject several columns of labels if `predictions` is the distribution of a single label."""

    def has_unit_sums(array: Array) -> bool:
        return array.dtype.kind in "biuf" and np.allclose(array.sum(axis=1), 1, atol=1e-3)

    is_one_distribution = predictions.shape[1] > 1 and has_unit_sums(predictions)
    # One-hot labels and compositional targets add up to 1 as their predictions do.
    if given_labels.shape[1] > 1 and is_one_distribution and not has_unit_sums(given_labels):
        raise ValueError(
            f"y has {given_labels.shape[1]} columns, but each row of predictions sums "
            "to 1, like the probabilities of a single label. If y holds several annotators' votes, "
            "pass them to aggregate_labels instead. If it holds several labels or targets, "
            "pass predictions for each of them."
        )


def _check_regression_targets(targets: Array, predictions: Array, classes: Any) -> None:
    """Reject one prediction per row if `classes` is given or `targets` look like class labels."""
    if classes is not None:
        raise ValueError(
            f"classes is given, but predictions has one value per row. {_ALL_COLUMNS_HINT}"
        )
    for column, predicted in zip(targets.T, predictions.T, strict=True):
        unique_values = np.unique(column)
        is_low_cardinality = (
            len(unique_values) <= _MAX_CLASS_CARDINALITY_RATIO * len(column)
            and np.isin(predicted, unique_values).all()
        )
        if len(unique_values) == 2 or isinstance(unique_values[0], str) or is_low_cardinality:
            raise ValueError(
                f"y looks like {len(unique_values)} classes, but predictions has one value per "
                f"row. {_ALL_COLUMNS_HINT}"
            )


def _check_probabilities(proba: Array, row_count: int, classes: Array) -> None:
    if proba.shape != (row_count, len(classes)):
        raise ValueError(
            f"predictions has shape {proba.shape}, but there are {row_count} rows and "
            f"{len(classes)} distinct classes. Pass predict_proba's column for each class, or one "
            "prediction for each numeric target. If y lacks some classes, pass "
            "classes=model.classes_."
        )
    # Probabilities may have been rounded to two digits.
    sums_to_one = np.allclose(proba.sum(axis=1), 1, atol=0.01 * proba.shape[1] ** 0.5)
    if proba.min() < 0 or not sums_to_one:
        raise ValueError(
            "predictions must be probabilities: non-negative, with each row summing to 1."
        )
