"""Read the columns of a pandas frame, a polars frame or an array of votes."""

from typing import Any

import numpy as np

from ..._utils import tables
from ..._utils.typing import Array, Data, Frame, IndexArray
from .vote_classes import MULTI_LABEL_MESSAGE, NO_VOTES_MESSAGE


def get_level_names(table: Data) -> list[Any]:
    """Return the names of the index levels, which only a pandas frame has."""
    return list(table.index.names) if hasattr(table, "index") else []


def get_named_column(table: Frame, name: str) -> Data:
    """Return the column `name`, or else the index level of that name."""
    column_count = list(table.columns).count(name)
    if column_count > 1:
        raise ValueError(f"votes has {column_count} columns named {name!r}. Keep one of them.")
    return table[name] if column_count else table.index.get_level_values(name)


def read_wide_labels(table: Data) -> tuple[IndexArray, IndexArray, Array]:
    """Return the row index, the column index and the label of each vote, in column-major order."""
    if 0 in table.shape:
        raise ValueError(NO_VOTES_MESSAGE)
    if isinstance(table, np.ndarray):
        columns = iter(table.T)
    elif hasattr(table, "get_columns"):
        columns = table.get_columns()
    else:
        columns = (column for _, column in table.items())
    row_indices, labels = zip(*map(read_labels, columns), strict=True)
    column_indices = np.repeat(np.arange(len(labels)), list(map(len, labels)))
    return np.concatenate(row_indices), column_indices, np.concatenate(labels)


def read_labels(column: Data) -> tuple[IndexArray, Array]:
    """Return the row indices of the votes in `column`, and their labels as an object array."""
    row_indices, values = _read_non_missing(column)
    if values.dtype.kind in "mM":
        # NumPy would convert nanosecond timestamps to integers.
        values = tables.import_optional_dependency("pandas").Index(values)
    labels = np.asarray(values, dtype=object)
    try:
        is_vote = labels != ""
    except ValueError as error:
        # A cell that holds an array has no truth value.
        raise ValueError(MULTI_LABEL_MESSAGE) from error
    return row_indices[is_vote], labels[is_vote]


def _read_non_missing(column: Data) -> tuple[IndexArray, Data]:
    pandas = tables.import_optional_dependency("pandas")
    if hasattr(column, "is_not_null"):
        column = column.to_numpy()
    if column.ndim > 1:
        raise ValueError(MULTI_LABEL_MESSAGE)
    if isinstance(column, np.ma.MaskedArray):
        return _read_stored_values(np.flatnonzero(~np.ma.getmaskarray(column)), column.compressed())
    values: Data = getattr(column, "array", column)
    if isinstance(values, pandas.arrays.SparseArray):
        if not (pandas.isna(values.fill_value) or values.fill_value == ""):
            raise ValueError(
                f"The sparse column {column.name!r} of votes has fill_value={values.fill_value}, "
                "which may be a class or no vote. Use NaN as the fill_value for no vote, or "
                "votes.sparse.to_dense() if it is a class."
            )
        return _read_stored_values(values.sp_index.to_int_index().indices, values.sp_values)
    row_indices = np.flatnonzero(~pandas.isna(values))
    return row_indices, values[row_indices]


def _read_stored_values(row_indices: Array, values: Array) -> tuple[IndexArray, Array]:
    """Drop the missing values among those that a sparse or masked column stores."""
    is_present = ~tables.import_optional_dependency("pandas").isna(values)
    return row_indices[is_present].astype(np.intp), values[is_present]


def encode_identifiers(column: Data, name: str) -> tuple[IndexArray, Any]:
    """Return the code of each row, and the sorted pandas Index of distinct identifiers."""
    pandas = tables.import_optional_dependency("pandas")
    values = column.to_numpy() if hasattr(column, "is_not_null") else column
    try:
        codes, distinct_values = pandas.factorize(values)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The {name!r} column of votes must hold one hashable identifier per row, such as an "
            "integer or a string."
        ) from error
    # A list drops the dtype, so that neither the order of categories nor nullability matters.
    identifiers = pandas.Index(distinct_values.tolist())
    is_missing = codes < 0
    if identifiers.dtype.kind == "O":
        is_missing |= np.isin(codes, np.flatnonzero(identifiers.to_flat_index() == ""))
    if is_missing.any():
        raise ValueError(
            f"The {name!r} column of votes is missing in {is_missing.sum()} of {len(codes)} rows, "
            f"first at position {is_missing.argmax()}. Fill in the {name} or drop these rows."
        )
    sort_order = _argsort_identifiers(identifiers, name)
    identifiers = identifiers[sort_order]
    if identifiers.nlevels == 1:
        identifiers = identifiers.rename(name)
    return np.argsort(sort_order)[codes], identifiers


def _argsort_identifiers(identifiers: Any, name: str) -> IndexArray:
    """Sort by value, or by text if the types are not comparable."""
    try:
        return identifiers.argsort()
    except TypeError:
        texts = identifiers.map(str)
    if texts.has_duplicates:
        text = texts[texts.duplicated()][0]
        raise ValueError(
            f"The {name!r} column of votes has mixed types: both {text} and {text!r}. Convert "
            "the column to one type."
        )
    return texts.argsort()
