"""Parse and validate the `reviewed` argument."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._sklearn.target_encoding import EncodedTargets, TargetEncoding
from ..._utils.indexing import check_row_indices, is_missing
from ..._utils.typing import Array, IndexArray
from .new_classes import add_reviewed_classes

# Allows for a reviewed target that was rounded to float32.
_TARGET_RTOL = 2e-7

# The ``attrs`` key of reviewed labels whose index is known to differ from their positions.
NONPOSITIONAL_INDEX_ATTR = "skinfluence_nonpositional_index"

AMBIGUOUS_KEYS_MESSAGE = (
    "reviewed is a dict, whose keys are read as positions, but they could be labels of your "
    "index, which select other rows. Pass a Series with your index: pd.Series(reviewed) if they "
    "are labels, or pd.Series(list(reviewed.values()), index[list(reviewed)]) if positions."
)


class ReviewedLabels(NamedTuple):
    """The confirmed labels of m reviewed rows."""

    row_indices: IndexArray
    confirmed_labels: EncodedTargets
    # The encoding of y, extended by any classes that occur only in the review.
    encoding: TargetEncoding
    # The rows that a dict's keys would select as index labels, if they differ from `row_indices`.
    label_based_row_indices: IndexArray | None = None

    def compute_correction_mask(self, given_labels: EncodedTargets) -> Array:
        """Return a boolean mask of the given labels that the review changed, (columns, m)."""
        given = given_labels.select_rows(self.row_indices)
        if self.encoding.classes is not None:
            return self.confirmed_labels.class_indices != given.class_indices
        return ~np.isclose(self.confirmed_labels.loss_targets, given.loss_targets, _TARGET_RTOL, 0)

    def get_true_class_indices(self, given_labels: EncodedTargets) -> IndexArray:
        """Return the true classes as `LabelPosterior` encodes them, (columns, m)."""
        if self.encoding.classes is not None:
            return self.confirmed_labels.class_indices
        return self.compute_correction_mask(given_labels).astype(np.intp)

    def extend_to_copies(self, copy_ids: IndexArray) -> "ReviewedLabels":
        """Propagate each reviewed label to the unreviewed rows with the same id in `copy_ids`.

        If two reviewed rows with the same id have different labels, the later one is used.
        """
        source_by_id = np.full(copy_ids.max() + 1, -1)
        np.maximum.at(source_by_id, copy_ids[self.row_indices], np.arange(len(self.row_indices)))
        source_indices = source_by_id[copy_ids]
        source_indices[self.row_indices] = np.arange(len(self.row_indices))
        row_indices = np.flatnonzero(source_indices >= 0)
        return ReviewedLabels(
            row_indices,
            self.confirmed_labels.select_rows(source_indices[row_indices]),
            self.encoding,
        )


def validate_reviewed_labels(
    reviewed: Any, encoding: TargetEncoding, labels: EncodedTargets, index: Any
) -> ReviewedLabels:
    """Parse `reviewed`: None, ``{position: label}``, or a Series or frame with labels of `index`.

    `encoding` and `labels` are those of y, and `index` is its pandas index or None. Rows with a
    missing label are skipped. The result's encoding includes any new classes.
    """
    row_count = len(labels.original_y)
    if index is None and hasattr(reviewed, "iloc") and len(reviewed) == row_count:
        # Cross-validation slices a full-length Series with the rows, so its index may still refer
        # to the unsplit data.
        index = None if reviewed.index.isin(range(row_count)).all() else reviewed.index
    elif index is None and getattr(reviewed, "attrs", {}).get(NONPOSITIONAL_INDEX_ATTR):
        raise ValueError(
            "reviewed has the index labels of the reviewed data, but y has no index, so they "
            "would be read as positions of other rows. Pass y as pd.Series(y, X.index)."
        )
    keys, label_array = _extract_keys_and_labels(reviewed)
    if not len(label_array):
        no_indices = np.zeros(0, np.intp)
        return ReviewedLabels(no_indices, labels.select_rows(no_indices), encoding)
    label_based_indices = None
    if isinstance(reviewed, Mapping):
        row_indices, label_based_indices = _resolve_dict_keys_to_indices(keys, index, row_count)
    else:
        row_indices = _resolve_index_labels_to_indices(keys, index, row_count)
    all_boolean = all(isinstance(value, bool | np.bool_) for value in label_array.flat)
    if all_boolean and not isinstance(labels.original_y.flat[0], bool | np.bool_):
        raise ValueError("reviewed must hold each row's confirmed label, not True or False.")
    if encoding.classes is None:
        _check_numeric_targets(label_array)
    encoding = add_reviewed_classes(encoding, labels, label_array)
    confirmed = encoding.encode_targets(label_array, len(row_indices), ("rows", "reviewed"))
    return ReviewedLabels(row_indices, confirmed, encoding, label_based_indices)


def _check_numeric_targets(targets: Array) -> None:
    try:
        targets.astype(np.float64)
    except ValueError as error:
        raise ValueError(f"reviewed must hold numbers, as y does: {error}.") from None


def _extract_keys_and_labels(reviewed: Any) -> tuple[Any, Array]:
    """Return the keys and the labels, (m, columns), of `reviewed`.

    Rows with a missing label, which means "unsure", are omitted.
    """
    if reviewed is None:
        return [], np.zeros((0, 0))
    if isinstance(reviewed, Mapping):
        values = list(reviewed.values())
    elif hasattr(reviewed, "iloc"):
        values = reviewed.to_numpy(object).tolist()
    else:
        raise ValueError(
            "reviewed must be a pandas Series with your index, or a dict, {position: confirmed "
            f"label}}; got a {type(reviewed).__name__}."
        )
    labels = [np.array(value, object).ravel() for value in values]
    nonmissing_indices = [k for k, label in enumerate(labels) if not any(map(is_missing, label))]
    if len({len(labels[k]) for k in nonmissing_indices}) > 1:
        raise ValueError("reviewed must have the same number of labels for every row.")
    label_array = np.array([labels[k] for k in nonmissing_indices], object)
    if isinstance(reviewed, Mapping):
        keys = list(reviewed)
        return [keys[k] for k in nonmissing_indices], label_array
    return reviewed.index[nonmissing_indices], label_array


def _resolve_dict_keys_to_indices(
    keys: list[Any], index: Any, row_count: int
) -> tuple[IndexArray, IndexArray | None]:
    """Return the row indices for `keys` read as positions, and for `keys` read as index labels.

    The second result is None unless both readings are valid and select different rows.
    """
    are_integers = np.asarray(keys).dtype.kind in "iu"
    if index is not None and not are_integers:
        raise ValueError(
            f"reviewed is a dict, whose keys must be integer positions; got {keys[0]!r}. For "
            "labels of your index, pass pd.Series(reviewed)."
        )
    if index is None or index.dtype.kind not in "iu":
        return check_row_indices(keys, row_count, None, "reviewed"), None
    first_indices = np.flatnonzero(~index.duplicated())
    matches = index[first_indices].get_indexer(keys)
    if (matches < 0).any() or np.array_equal(first_indices[matches], keys):
        return check_row_indices(keys, row_count, None, "reviewed"), None
    if min(keys) < 0 or max(keys) >= row_count:
        raise ValueError(AMBIGUOUS_KEYS_MESSAGE)
    return np.array(keys, np.intp), first_indices[matches]


def _resolve_index_labels_to_indices(index_labels: Any, index: Any, row_count: int) -> IndexArray:
    """Return the row index of each of `index_labels`, which are positions if `index` is None.

    Raise a ``ValueError`` if a label is unknown, is repeated, or matches several rows.
    """
    if index is None:
        row_indices = check_row_indices(index_labels.to_numpy(), row_count, None, "reviewed")
    else:
        row_indices, unmatched_indices = index.get_indexer_non_unique(index_labels)
        if len(unmatched_indices):
            raise ValueError(
                f"reviewed has the row {index_labels.tolist()[unmatched_indices[0]]!r}, which is "
                f"not in your index. {_format_index_mismatch_hint(index_labels, index)}"
            )
    if not index_labels.is_unique:
        repeated_label = index_labels[index_labels.duplicated()].tolist()[0]
        raise ValueError(
            f"reviewed has the index label {repeated_label!r} twice. Keep one reviewed label per "
            "row; if several rows share that index label, pass a dict, {position: label}."
        )
    if len(row_indices) != len(index_labels):
        raise ValueError(
            "reviewed has an index label that several rows share. Pass a dict, {position: label}."
        )
    return row_indices


def _format_index_mismatch_hint(index_labels: Any, index: Any) -> str:
    position_hint = "To select rows by position, pass a dict."
    if index_labels.inferred_type != index.inferred_type:
        return (
            f"Its index holds {index_labels.inferred_type} values, and yours "
            f"{index.inferred_type} ones; reading a CSV file changes them unless you specify a "
            f"dtype. {position_hint}"
        )
    return (
        f"{position_hint} In cross-validation or a search, pass reviewed.reindex(X.index), so "
        "that the reviewed labels are split with the rows."
    )
