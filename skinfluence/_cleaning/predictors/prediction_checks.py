"""Checks for predictions that are well formed, but would silently produce wrong scores."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

from ..._objective.perturbation import build_indicator_matrix
from ..._utils.typing import Array, Data, IndexArray
from .user_predictions import ParsedPredictions

# With fewer rows, these conditions cannot be distinguished from chance (a heuristic).
_MIN_ROW_COUNT = 50
# The number of standard errors by which predictions must exceed chance, and by which another column
# order must exceed the given one to raise an error.
_MIN_AGREEMENT_Z_SCORE = 2.0
_COLUMN_ORDER_Z_THRESHOLD = 4.0
# Predictions count as in-sample if they contradict less than this fraction of the labels, and no
# label has under half of its row's highest probability (a heuristic).
_MIN_DISAGREEMENT_FRACTION = 0.002
# They count as degenerate if more than this fraction of the rows are one-hot, or equal y.
_MAX_DEGENERATE_ROW_FRACTION = 0.95

_OUT_OF_FOLD_HINT = "Pass out-of-fold predictions, as returned by cross_val_predict."


def align_predictions_to_labels(
    parsed_predictions: ParsedPredictions, y: Data, predictions: Data
) -> ParsedPredictions:
    """Align pandas `predictions` to a pandas `y` by index, if that agrees better with `y`.

    A frame that was built from an array has a default index, which may contain the same labels by
    coincidence. Of the two alignments, the wrong one agrees with `y` only at chance level.
    """
    first_output = (
        predictions[0] if isinstance(predictions, list) and len(predictions) else predictions
    )
    row_indices = _get_alignment_indices(first_output, y)
    if row_indices is None:
        return parsed_predictions
    aligned = parsed_predictions._replace(
        prediction_arrays=[array[row_indices] for array in parsed_predictions.prediction_arrays]
    )
    return max(parsed_predictions, aligned, key=_compute_max_agreement_z_score)


def check_predictions_informative(parsed_predictions: ParsedPredictions) -> None:
    """Raise a ``ValueError`` if the predictions would detect nothing, or flag correct labels.

    That covers permuted columns, in-sample predictions, one-hot probabilities and chance-level
    agreement. With fewer than `_MIN_ROW_COUNT` rows, only the column order is checked.
    """
    encoding, labels, arrays = parsed_predictions
    for classes, class_indices, proba in zip(
        encoding.classes or (), labels.class_indices, arrays, strict=False
    ):
        _check_column_order(classes, class_indices, proba)
    if len(labels.original_y) < _MIN_ROW_COUNT:
        return
    if encoding.classes is None:
        pairs = zip(labels.loss_targets, arrays, strict=True)
        if all(
            np.isclose(y, array[:, 0], 1e-7, 0).mean() > _MAX_DEGENERATE_ROW_FRACTION
            for y, array in pairs
        ):
            raise ValueError(
                f"predictions equals y, so it appears to be in-sample. {_OUT_OF_FOLD_HINT}"
            )
    elif all(map(_is_likely_in_sample, labels.class_indices, arrays)):
        raise ValueError(
            "predictions agrees with every label, as in-sample predictions do, so it cannot "
            f"detect a wrong one. {_OUT_OF_FOLD_HINT} If it is already out-of-fold, there are no "
            "label issues to report."
        )
    elif all(map(_is_mostly_one_hot, labels.class_indices, arrays)):
        raise ValueError(
            "predictions holds only zeros and ones, like the output of a single tree, so it "
            "cannot distinguish ambiguous rows from mislabelled ones. Use a model with continuous "
            "probabilities, such as a random forest."
        )
    if _compute_max_agreement_z_score(parsed_predictions) < _MIN_AGREEMENT_Z_SCORE:
        raise ValueError(
            "predictions is no better than chance, so it cannot find wrong labels. Check that "
            "its rows are in the order of y. If they are, use a better model or other features."
        )


def _get_alignment_indices(predictions: Any, y: Any) -> IndexArray | None:
    """Return the indices that align `predictions` to `y` if its index is permuted, else None."""
    if not hasattr(predictions, "iloc") or not hasattr(y, "iloc"):
        return None
    if predictions.index.equals(y.index) or not predictions.index.is_unique:
        return None
    row_indices = predictions.index.get_indexer(y.index)
    return row_indices if y.index.is_unique and (row_indices >= 0).all() else None


def _compute_max_agreement_z_score(parsed_predictions: ParsedPredictions) -> float:
    """Compute the largest z-score of agreement over y's columns, against permuted rows."""
    encoding, labels, arrays = parsed_predictions
    if encoding.classes is None:
        pairs = zip(labels.loss_targets, arrays, strict=True)
        return max(_compute_spearman_z_score(y, array[:, 0]) for y, array in pairs)
    return max(map(_compute_label_agreement_z_score, labels.class_indices, arrays))


def _compute_spearman_z_score(y: Array, predicted: Array) -> float:
    """Compute Spearman's correlation times √(n − 1)."""
    y_ranks, predicted_ranks = (rankdata(values) - (len(y) + 1) / 2 for values in (y, predicted))
    standard_error = np.sqrt(
        (y_ranks @ y_ranks) * (predicted_ranks @ predicted_ranks) / max(len(y) - 1, 1)
    )
    return float(y_ranks @ predicted_ranks / standard_error) if standard_error else 0.0


def _compute_label_agreement_z_score(label_codes: IndexArray, proba: Array) -> float:
    """Standardise ``Σ_i proba[i, label_i]`` by its mean and variance under permuted labels."""
    n, C = proba.shape
    class_frequencies = np.bincount(label_codes, minlength=C) / n
    if class_frequencies.max() == 1:
        # Shuffling would change nothing.
        return np.inf
    means = proba.mean(axis=0, dtype=np.float64)
    excess = proba[np.arange(n), label_codes].sum(dtype=np.float64) - n * class_frequencies @ means
    column_variances = np.einsum("nc,nc->c", proba, proba, dtype=np.float64) / n - means**2
    variance = n * (class_frequencies @ column_variances - np.var(proba @ class_frequencies))
    return float(excess / np.sqrt(variance)) if variance > 1e-12 else 0.0


def _is_likely_in_sample(label_codes: IndexArray, proba: Array) -> bool:
    label_proba = proba[np.arange(len(label_codes)), label_codes]
    max_proba = proba.max(axis=1)
    # A tie is no agreement.
    agrees = np.count_nonzero(proba >= label_proba[:, None], axis=1) == 1
    return bool(
        np.mean(~agrees) < _MIN_DISAGREEMENT_FRACTION and (2 * label_proba >= max_proba).all()
    )


def _is_mostly_one_hot(label_codes: IndexArray, proba: Array) -> bool:
    """Return True if nearly all rows are one-hot, as are at least half of the misclassified."""
    max_proba = proba.max(axis=1)
    is_one_hot = np.count_nonzero(proba, axis=1) == 1
    disagrees = proba[np.arange(len(label_codes)), label_codes] < max_proba
    return bool(
        is_one_hot.mean() > _MAX_DEGENERATE_ROW_FRACTION
        and is_one_hot[disagrees].sum() >= disagrees.sum() / 2
    )


def _check_column_order(classes: Array, label_codes: IndexArray, proba: Array) -> None:
    """Raise a ``ValueError`` if a permutation of the columns of `proba`, (n, C), fits far better.

    The best permutation maximises the labels' total probability, a linear assignment problem. It
    must more than double that total on the affected rows, and their gains g must satisfy
    ``Σ g > _COLUMN_ORDER_Z_THRESHOLD · ‖g‖``.
    """
    n, C = proba.shape
    class_indicator: sparse.csr_array = build_indicator_matrix(label_codes, C).T.tocsr()
    # totals[k, c] is the sum of column c over the rows with the label k.
    totals = class_indicator @ proba
    _, best_columns = linear_sum_assignment(totals, maximize=True)
    row_indices = np.flatnonzero(best_columns[label_codes] != label_codes)
    label_proba = proba[row_indices, label_codes[row_indices]]
    permuted_proba = proba[row_indices, best_columns[label_codes[row_indices]]]
    gains = permuted_proba - label_proba
    is_significant = (
        gains.sum() > _COLUMN_ORDER_Z_THRESHOLD * np.sqrt(gains @ gains)
        and permuted_proba.sum() > 2 * label_proba.sum()
    )
    # A single class can match an absent class's column, as when all its rows are mislabelled.
    if is_significant and len(np.unique(label_codes[row_indices])) > 1:
        permuted_classes = classes[np.unique(label_codes[row_indices])]
        raise ValueError(
            "predictions fits y far better with its columns in another order, in the classes "
            f"{np.array2string(permuted_classes, threshold=12)}. They must be in the order "
            f"{np.array2string(classes, threshold=12)}, or pass their order as classes=[...]."
        )
