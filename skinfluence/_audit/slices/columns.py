"""Read the raw inputs as typed columns, with the training rows above the validation rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from keyword import iskeyword
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from ..._utils.indexing import get_alignment_indexer
from ..._utils.tables import convert_polars_frame, import_optional_dependency
from ..._utils.typing import Array, Data, Frame, Matrix
from ..frames import to_frame

# Heuristic: strings are texts, not categories, from this many distinct values and mean words.
_MIN_DISTINCT_TEXTS = 50
_MIN_MEAN_WORD_COUNT = 2.0
# Heuristic: a sparse matrix's column gets thresholds if this share of its entries is nonzero.
_MIN_THRESHOLD_DENSITY = 0.2
# Heuristic: integers that are stored as text are codes up to this many distinct values.
_MAX_CODE_COUNT = 100
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")

ColumnKind = Literal["number", "date", "category", "text"]
# The values of a "metadata" column are missing in the validation rows.
ColumnSource = Literal["feature", "metadata", "label"]


@dataclass(frozen=True, eq=False)
class Column:
    """One column over the N training and validation rows."""

    # The name in a printed condition; empty for a plain list of texts.
    name: str
    kind: ColumnKind
    source: ColumnSource
    # (N,): floats for numbers, days since 1970 for dates, and objects otherwise.
    values: Array


class SparseColumns(NamedTuple):
    """The mostly zero columns of a sparse input: d names and a CSR matrix, (N, d)."""

    names: list[str]
    matrix: Matrix


class ColumnSet(NamedTuple):
    columns: list[Column]
    sparse_columns: SparseColumns | None


def read_features(X_train: Data, X_validation: Data, feature_names: Any) -> ColumnSet:
    """Read the estimator's input. `feature_names` name the columns of a matrix, or are None."""
    if sparse.issparse(X_train) or sparse.issparse(X_validation):
        return _read_sparse_features(X_train, X_validation, feature_names)
    pandas = import_optional_dependency("pandas")
    train, validation = _to_frame(X_train), _to_frame(X_validation)
    if not hasattr(X_train, "columns") and feature_names is not None:
        train = train.set_axis(list(feature_names), axis=1)
    is_named = all(isinstance(name, str) for name in [*train.columns, *validation.columns])
    if is_named and train.columns.is_unique:
        validation = validation.loc[:, ~validation.columns.duplicated()]
        validation = validation.reindex(columns=train.columns)
    is_text_list = train.shape[1] == 1 and not hasattr(X_train, "columns")
    columns = []
    for index, name in enumerate(train.columns):
        parts = [train.iloc[:, index]]
        source: ColumnSource = "metadata"
        if index < validation.shape[1] and validation.iloc[:, index].notna().any():
            parts.append(validation.iloc[:, index])
            source = "feature"
            if parts[0].dtype.kind == "f" and parts[1].dtype.kind in "OU":
                # A linear model's training rows are stored as the floats that it parsed.
                parts[1] = pandas.to_numeric(parts[1].astype(object), errors="coerce")
        values = pandas.concat(parts, ignore_index=True).reindex(
            range(len(train) + len(validation))
        )
        printed_name = 'X["label"]' if name == "label" else _format_name(name)
        if is_text_list and isinstance(values.iloc[0], str):
            columns.append(Column("", "text", source, values.to_numpy(object)))
        elif (column := _build_column(printed_name, source, values)) is not None:
            columns.append(_hide_uninformative_values(column, len(train)))
    return ColumnSet(columns, None)


def read_metadata(
    metadata: Data, train_count: int, row_count: int, train_index: Any, reserved_names: set[str]
) -> list[Column]:
    """Validate `metadata`, align it on `train_index`, and pad it to `row_count` rows."""
    if metadata is None:
        return []
    if isinstance(metadata, Mapping):
        parts = [(name, values) for name, values in metadata.items()]
    else:
        parts = [(getattr(metadata, "name", None), metadata)]
    columns: list[Column] = []
    for part_name, part in parts:
        if np.isscalar(part) or part is None or sparse.issparse(part):
            raise ValueError(
                "metadata must hold values for each training row, as a frame, a Series, a dense "
                f"array or a dict of columns; got {part!r:.60}."
            )
        frame = _to_frame(part)
        if len(frame) != train_count:
            raise ValueError(
                f"metadata has {len(frame)} rows, but there are {train_count} training rows. "
                "It describes the rows that were passed to fit, not the validation rows."
            )
        frame = frame.iloc[get_alignment_indexer(part, train_index, "metadata")]
        frame = frame.reset_index(drop=True)
        for index, name in enumerate(frame.columns):
            if frame.shape[1] == 1 and not hasattr(part, "columns"):
                name = part_name or "metadata"
            printed_name = _format_name(name) if isinstance(name, str) else f"metadata{name}"
            if printed_name in reserved_names:
                printed_name = f'metadata["{name}"]'
            if any(column.name == printed_name for column in columns):
                raise ValueError(
                    f"metadata has several columns named {printed_name}, so a condition on one "
                    "would be ambiguous. Give each column its own name."
                )
            values = frame.iloc[:, index]
            if values.dtype.kind in "iub":
                # Padding would convert these to floats, in which large ids collide.
                values = values.astype(object)
            column = _build_column(printed_name, "metadata", values.reindex(range(row_count)))
            if column is not None:
                columns.append(column)
    return columns


def read_labels(y: Array, is_classification: bool) -> list[Column]:
    """Return one column per output of `y`, (N, outputs)."""
    names = ["label"] if y.shape[1] == 1 else [f"label[{k}]" for k in range(y.shape[1])]
    if is_classification:
        return [Column(n, "category", "label", y[:, k].astype(object)) for k, n in enumerate(names)]
    return [Column(n, "number", "label", y[:, k].astype(float)) for k, n in enumerate(names)]


def _read_sparse_features(X_train: Data, X_validation: Data, feature_names: Any) -> ColumnSet:
    parts = [
        sparse.csr_array(X if sparse.issparse(X) else np.asarray(X, float), dtype=float)
        for X in (X_train, X_validation)
    ]
    matrix = sparse.csc_array(sparse.vstack(parts))
    matrix.eliminate_zeros()
    labels = range(matrix.shape[1]) if feature_names is None else feature_names
    names = [_format_name(label) for label in labels]
    densities = (parts[0] != 0).sum(axis=0) / parts[0].shape[0]
    columns = [
        Column(names[index], "number", "feature", matrix[:, [index]].toarray()[:, 0])
        for index in np.flatnonzero(densities >= _MIN_THRESHOLD_DENSITY)
    ]
    sparse_indices = np.flatnonzero((densities > 0) & (densities < _MIN_THRESHOLD_DENSITY))
    if not len(sparse_indices):
        return ColumnSet(columns, None)
    sparse_names = [names[index] for index in sparse_indices]
    return ColumnSet(columns, SparseColumns(sparse_names, matrix[:, sparse_indices].tocsr()))


def _hide_uninformative_values(column: Column, train_count: int) -> Column:
    """Treat `column` as metadata if its validation values are constant or outside the training's.

    That is usual for a source or a date, and leaves no trusted rows to compare a slice with.
    """
    if column.kind == "text" or column.source == "metadata":
        return column
    is_known = import_optional_dependency("pandas").notna(column.values)
    train, validation = (
        column.values[rows][is_known[rows]] for rows in (np.s_[:train_count], np.s_[train_count:])
    )
    if not len(train) or not len(validation):
        return column
    if column.kind == "category":
        is_disjoint = set(train).isdisjoint(validation)
    else:
        is_disjoint = train.max() <= validation.min() or validation.max() <= train.min()
    is_constant = is_known[train_count:].all() and len(set(validation)) == 1
    if not (is_disjoint or is_constant):
        return column
    values = column.values.copy()
    values[train_count:] = np.nan
    return replace(column, source="metadata", values=values)


def _to_frame(data: Data) -> Frame:
    pandas = import_optional_dependency("pandas")
    if hasattr(data, "iloc"):
        return data if data.ndim == 2 else data.to_frame(0)
    if hasattr(data, "get_columns"):
        return convert_polars_frame(data)
    if isinstance(data, np.ndarray):
        return to_frame(data.reshape(len(data), -1), "metadata")
    rows = list(data)
    if rows and isinstance(rows[0], Mapping | list | tuple | np.ndarray):
        return pandas.DataFrame(rows)
    return pandas.DataFrame({0: rows})


def _format_name(name: Any) -> str:
    """Return a column's name as ``DataFrame.query`` reads it; "x3" for the integer 3."""
    if isinstance(name, int | np.integer):
        return f"x{name}"
    is_bare = str(name).isidentifier() and not iskeyword(str(name))
    return str(name) if is_bare else f"`{name}`"


def _is_numeric_text(texts: Any) -> bool:
    """Heuristic: strings are numbers, not codes, if all parse, and they are decimal or many."""
    distinct_texts = texts.drop_duplicates().astype(object)
    numbers = import_optional_dependency("pandas").to_numeric(distinct_texts, errors="coerce")
    if not (numbers.abs() < 2**53).all():
        return False
    return len(numbers) > _MAX_CODE_COUNT or any("." in text for text in distinct_texts)


def _build_column(name: str, source: ColumnSource, values: Any) -> Column | None:
    """Infer the kind of the Series `values`. Return None if its entries are not hashable."""
    pandas = import_optional_dependency("pandas")
    inferred_type = pandas.api.types.infer_dtype(values, skipna=True)
    if inferred_type == "string" and source == "feature" and _is_numeric_text(values.dropna()):
        values, inferred_type = pandas.to_numeric(values.astype(object)), "floating"
    if inferred_type in _NUMERIC_TYPES:
        numbers = values.mask(values.isna(), np.nan).to_numpy(float, na_value=np.nan)
        has_large_integers = inferred_type == "integer" and (np.abs(numbers) > 2**53).any()
        if not has_large_integers:
            return Column(name, "number", source, numbers)
    if inferred_type in ("datetime64", "datetime", "date"):
        if values.dtype == object:
            # The objects may have different time zones. A printed date is each one's local date.
            values = values.map(
                lambda time: time.date() if isinstance(time, datetime) else time, "ignore"
            )
        times = pandas.to_datetime(values, errors="coerce").dt.tz_localize(None)
        days = (times.dt.floor("D") - pandas.Timestamp(0).as_unit("s")).dt.days
        return Column(name, "date", source, days.to_numpy(float, na_value=np.nan))
    objects = values.to_numpy(object)
    try:
        distinct_values = set(objects[values.notna().to_numpy()])
    except TypeError:
        return None
    if len(distinct_values) >= _MIN_DISTINCT_TEXTS and inferred_type == "string":
        mean_word_count = np.mean([len(text.split()) for text in distinct_values])
        is_mostly_distinct = 10 * len(distinct_values) > values.notna().sum()
        if mean_word_count >= _MIN_MEAN_WORD_COUNT and is_mostly_distinct:
            return Column(name, "text", source, objects)
    return Column(name, "category", source, objects)
