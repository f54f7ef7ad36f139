"""Validation of user-supplied row selections and groups, and their conversion to indices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .typing import Data, IndexArray, RowIndexer

# The ``attrs`` key of result tables that are not in training order. Their columns inherit it.
SORTED_TABLE_ATTR = "skinfluence_sorted"


def check_row_indices(
    rows: Data, n_samples: int, train_index: Any, argument_name: str = "rows"
) -> IndexArray:
    """Validate integer positions or a boolean mask, and return an array of row indices.

    `train_index` is the pandas index of the training data, or None. A mask that is a Series is
    aligned on it. Index labels are rejected unless they coincide with positions.
    `argument_name` is used in error messages.
    """
    row_array = np.atleast_1d(np.asarray(sorted(rows) if isinstance(rows, set) else rows))
    if row_array.dtype == object:
        # Before pandas 2.2, nullable integer and boolean arrays convert to dtype object.
        row_array = np.array(row_array.tolist())
    if row_array.ndim != 1:
        raise ValueError(
            f"{argument_name} must be a flat list of positions; got shape {row_array.shape}."
        )
    if row_array.dtype == bool:
        if len(row_array) != n_samples:
            raise ValueError(
                f"{argument_name} is a boolean mask of length {len(row_array)}, but there are "
                f"{n_samples} training rows."
            )
        return np.flatnonzero(row_array[get_alignment_indexer(rows, train_index, argument_name)])
    has_index_labels = hasattr(rows, "get_indexer") or getattr(rows, "name", None) == "train"
    if (
        has_index_labels
        and train_index is not None
        and train_index.tolist() != list(range(n_samples))
    ):
        raise ValueError(
            f"{argument_name} holds index labels, but must hold positions. Use a table's "
            "'position' column, X_train.index.get_indexer(labels), or a boolean mask."
        )
    if len(row_array) and row_array.dtype.kind not in "iu":
        raise ValueError(
            f"{argument_name} must be integer positions, not index labels or other "
            f"{row_array.dtype} values. Use a table's 'position' column."
        )
    out_of_range = row_array[(row_array < 0) | (row_array >= n_samples)]
    if len(out_of_range):
        raise ValueError(
            f"{argument_name} contains position {out_of_range[0]}, which is out of range for "
            f"{n_samples} training rows. Positions run from 0 to {n_samples - 1}, regardless of "
            "the pandas index."
        )
    return row_array.astype(np.intp)


def align_columns(table: Any, target_names: Any, argument_name: str) -> Any:
    """Reorder the columns of `table` to match `target_names`, the column names of y.

    A table that has none of those names is returned unchanged, to be matched by position. One
    that has only some of them raises a ``ValueError``.
    """
    if (
        target_names is None
        or not hasattr(table, "columns")
        or list(table.columns) == list(target_names)
    ):
        return table
    if set(target_names) <= set(table.columns):
        return table[list(target_names)]
    if set(target_names) & set(table.columns):
        raise ValueError(
            f"{argument_name} has the columns {list(table.columns)}, but y has "
            f"{list(target_names)}. Provide one column for each column of y."
        )
    return table


def get_alignment_indexer(values: Data, train_index: Any, argument_name: str) -> RowIndexer:
    """Return the indexer that puts `values`, such as a sorted table's column, in training order.

    Only pandas objects are reordered, by aligning their index on `train_index`. Raises a
    ``ValueError`` if the index does not determine a unique order.
    """
    if not hasattr(values, "iloc"):
        return slice(None)
    labels, positions = values.index, np.arange(len(values))
    # With duplicate labels, a reordered table can still have an index equal to `train_index`.
    is_ambiguous = not labels.is_unique and (
        values.attrs.get(SORTED_TABLE_ATTR) or labels.nunique() == 1
    )
    if train_index is not None and labels.equals(train_index) and not is_ambiguous:
        return slice(None)
    indexer = np.full(len(values), -1)
    if labels.is_unique:
        indexer = labels.get_indexer(positions if train_index is None else train_index)
    is_permutation = np.array_equal(np.sort(indexer), positions)
    if train_index is not None and is_permutation:
        return indexer
    # Without `train_index`, only a non-identity permutation of the positions is ambiguous.
    if train_index is None and (not is_permutation or np.array_equal(indexer, positions)):
        return slice(None)
    cause = "does not match the training rows" if labels.is_unique else "has repeated labels"
    raise ValueError(
        f"{argument_name} is a Series whose index {cause}, so its order is ambiguous. Pass "
        "positions, such as table.loc[mask, 'position'], or a NumPy array in training order."
    )


@dataclass(frozen=True, eq=False)
class RowGroups:
    """Groups of rows, as one array of row indices per group. Groups may overlap."""

    row_indices: list[IndexArray]
    # The user's label for each group; None if the groups were passed as a list.
    names: list[Any] | None = None

    def make_empty_refit_error(self, group_index: int) -> ValueError:
        return ValueError(
            f"Dropping {self.describe_group(group_index)} removes every row, so there is nothing "
            "to refit."
        )

    def make_lost_class_error(self, group_index: int, label: object) -> ValueError:
        return ValueError(
            f"Dropping {self.describe_group(group_index)} removes the whole class {label!r}, so "
            "the refit would be a different model. Keep at least one row of each class."
        )

    def describe_group(self, group_index: int) -> str:
        if self.names is None:
            return f"rows {np.array2string(self.row_indices[group_index], threshold=8)}"
        return f"group {self.names[group_index]!r}"

    def to_group_ids(self, n_samples: int) -> IndexArray:
        """Return each row's group index, (n_samples,). The groups must partition the rows."""
        group_ids = np.zeros(n_samples, np.intp)
        group_ids[np.concatenate(self.row_indices)] = np.repeat(
            np.arange(len(self.row_indices)), list(map(len, self.row_indices))
        )
        return group_ids


def check_groups(
    groups: Any, n_samples: int, train_index: Any, rows_description: str = "training rows"
) -> RowGroups:
    """Validate `groups` and convert it to `RowGroups`.

    It may be one label per row, a list of row selections (positions or boolean masks), or a
    dict of such selections. A row may be in several groups, but only once in each.
    `rows_description` is used in error messages.
    """
    if isinstance(groups, Mapping):
        names, members = list(groups), list(groups.values())
    elif np.isscalar(groups) or groups is None:
        raise ValueError(
            "groups must be one label per training row, such as X_train[name], or a dict or a list "
            f"of row sets; got {groups!r}."
        )
    else:
        if hasattr(groups, "columns"):
            if groups.shape[1] != 1:
                raise ValueError(f"groups must be one column of labels; got {groups.shape[1]}.")
            groups = groups[groups.columns[0]]
        is_flat_array = (
            isinstance(groups, np.ndarray) and groups.ndim == 1 and groups.dtype.kind != "M"
        )
        names, members = None, groups.tolist() if is_flat_array else list(groups)
        if members and not any(map(_is_row_collection, members)):
            return _group_rows_by_label(groups, members, n_samples, train_index, rows_description)
    row_groups = RowGroups(
        [
            check_row_indices(
                group,
                n_samples,
                train_index,
                f"Group {group_index if names is None else repr(names[group_index])}",
            )
            for group_index, group in enumerate(members)
        ],
        names,
    )
    for group in row_groups.row_indices:
        if len(group) > 1 and (unique_counts := np.unique(group, return_counts=True))[1].max() > 1:
            raise ValueError(
                f"Row {unique_counts[0][unique_counts[1].argmax()]} is repeated within a group."
            )
    return row_groups


def check_group_labels(groups: Any, n_samples: int, train_index: Any) -> RowGroups | None:
    """Validate that `groups` partitions the training rows, matching by position as for y.

    Raises a ``ValueError`` if aligning `groups` on `train_index` would assign different labels.
    Returns None if `groups` is None.
    """
    if groups is None:
        return None
    _check_not_reordered(groups, train_index, "groups")
    if hasattr(groups, "shape") and groups.shape[1:] in ((), (1,)):
        groups = np.asarray(groups).ravel()
    row_groups = check_groups(groups, n_samples, None)
    if not np.array_equal(
        np.sort(np.concatenate([[], *row_groups.row_indices])), np.arange(n_samples)
    ):
        raise ValueError(
            f"groups must put each of the {n_samples} training rows in exactly one group."
        )
    return row_groups


def check_annotator_ids(annotators: Any, n_samples: int, train_index: Any) -> IndexArray:
    """Validate one annotator id per row, matching by position as `check_group_labels` does.

    Returns each row's index among the unique ids, (n_samples,), which is -1 for a missing id.
    """
    if np.ma.isMaskedArray(annotators):
        annotators = annotators.tolist()
    # NumPy would convert nullable integers to floats, in which large ids collide.
    ids = np.asarray(annotators.to_list() if hasattr(annotators, "to_list") else annotators, object)
    if ids.shape not in ((n_samples,), (n_samples, 1)):
        description = f"shape {ids.shape}" if ids.ndim else f"a {type(annotators).__name__}"
        raise ValueError(
            f"annotators must hold one id for each of the {n_samples} rows, such as "
            f"table['annotator']; got {description}."
        )
    _check_not_reordered(annotators, train_index, "annotators")
    index_by_id: dict[Any, int] = {}
    try:
        indices = [index_by_id.setdefault(value, len(index_by_id)) for value in ids.flat]
    except TypeError as error:
        raise ValueError(
            f"annotators must hold one id per row, such as a string or an integer; got {error}."
        ) from None
    is_unknown = np.array([is_missing(value) or value == "" for value in index_by_id], bool)
    return np.where(is_unknown[indices], -1, indices)


def _check_not_reordered(values: Any, train_index: Any, argument_name: str) -> None:
    if _is_reordered_by_index(values, train_index):
        raise ValueError(
            f"{argument_name} has the training rows' index labels in another order, so it could be "
            f"matched by position or by index. Pass {argument_name}.loc[X.index] to match by "
            f"index, or {argument_name}.to_numpy() to match by position."
        )


def _is_reordered_by_index(values: Any, train_index: Any) -> bool:
    """Return True if aligning pandas `values` on `train_index` would change any row's value."""
    if not hasattr(values, "iloc") or train_index is None or len(values) != len(train_index):
        return False
    if not values.index.is_unique or values.index.equals(train_index):
        return False
    indexer = values.index.get_indexer(train_index)
    return (indexer >= 0).all() and not values.iloc[indexer].set_axis(values.index).equals(values)


def is_missing(value: Any) -> bool:
    """Return True for None, and for values that do not equal themselves: NaN, NaT and NA."""
    equals_itself = value == value
    return value is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def _is_row_collection(member: Any) -> bool:
    return isinstance(member, Iterable) and not isinstance(member, str | bytes)


def _group_rows_by_label(
    groups: Any, labels: list[Any], n_samples: int, train_index: Any, rows_description: str
) -> RowGroups:
    """Build one group per distinct value of `labels`, sorted by label with strings last.

    `labels` is `groups` as a list. `groups` itself supplies only the pandas index for
    alignment.
    """
    if len(labels) != n_samples:
        raise ValueError(
            f"groups has {len(labels)} labels, but there are {n_samples} {rows_description}. "
            "Pass one label per row, or a list of lists of positions: for a single group, [rows]."
        )
    indexer = np.arange(n_samples)[get_alignment_indexer(groups, train_index, "groups")]
    rows_by_label = defaultdict(list)
    for row_index, label_index in enumerate(indexer.tolist()):
        rows_by_label[labels[label_index]].append(row_index)
    if any(map(is_missing, rows_by_label)):
        raise ValueError("groups has missing labels. Replace None and NaN with an explicit label.")
    names = sorted(rows_by_label, key=lambda label: (isinstance(label, str), label))
    return RowGroups([np.array(rows_by_label[name], np.intp) for name in names], names)


def get_pandas_index(X: Data, y: Data) -> Any:
    """Return a copy of the pandas index of `X`, or else of `y`, or None if neither has one."""
    return next((data.index.copy(deep=True) for data in (X, y) if hasattr(data, "iloc")), None)
