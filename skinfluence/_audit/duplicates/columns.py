"""Read the training and test rows into one table, whatever their container and storage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ..._utils import tables
from ..._utils.typing import Array, Data, Frame, Matrix
from ..frames import to_frame

# A heuristic: the fraction of distinct strings that must parse for a column to count as numeric.
_MIN_NUMBER_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class StackedRows:
    """The training rows, followed by the test rows."""

    # Finite numeric columns that are zero in most rows, as a canonical CSR array, (n, d).
    sparse_block: Matrix
    # The other columns, as pandas Series named as in X. Dates and durations are numeric.
    columns: list[Any]
    train_count: int


def stack_splits(X: Data, X_test: Data) -> StackedRows:
    """Validate and concatenate both splits. The result depends on values, not on storage."""
    splits = [_to_frame_or_csr(X, "X")]
    if 0 in splits[0].shape:
        raise ValueError(f"X has shape {splits[0].shape}; at least one row and column are needed.")
    if X_test is not None:
        test_split = _to_frame_or_csr(X_test, "X_test")
        if hasattr(X, "columns") or hasattr(X_test, "columns"):
            test_split = _match_columns_by_name(X, X_test, test_split)
        if test_split.shape[1] != splits[0].shape[1]:
            raise ValueError(
                f"X_test has {test_split.shape[1]} columns, but X has {splits[0].shape[1]}."
            )
        if test_split.shape[0]:
            splits.append(test_split)
    stack = _stack_matrices if any(map(sparse.issparse, splits)) else _stack_frames
    return StackedRows(*stack(splits), train_count=splits[0].shape[0])


def _to_frame_or_csr(data: Data, argument_name: str) -> Any:
    if not sparse.issparse(data):
        return to_frame(data, argument_name)
    return sparse.csr_array(data.reshape(-1, 1) if data.ndim == 1 else data)


def _match_columns_by_name(X: Data, X_test: Data, test_frame: Frame) -> Frame:
    if not (hasattr(X, "columns") and hasattr(X_test, "columns")):
        raise ValueError(
            "Only one of X and X_test has column names, so their columns cannot be matched. "
            "Pass two frames, or two arrays."
        )
    names, test_names = list(X.columns), list(X_test.columns)
    if names == test_names:
        return test_frame
    if set(names) != set(test_names):
        raise ValueError(
            "X_test must have the columns of X. "
            f"Missing: {[name for name in names if name not in test_names]}; "
            f"unexpected: {[name for name in test_names if name not in names]}."
        )
    if max(len(names), len(test_names)) > len(set(names)):
        raise ValueError("X and X_test have repeated column names in different orders.")
    return test_frame.iloc[:, [test_names.index(name) for name in names]]


def _stack_matrices(splits: list[Any]) -> tuple[Matrix, list[Any]]:
    """Return the sparse block and the other columns, if either split is sparse."""
    pd = tables.import_optional_dependency("pandas")
    matrices = [
        split if sparse.issparse(split) else sparse.csr_array(split.infer_objects().to_numpy())
        for split in splits
    ]
    if {matrix.dtype.name for matrix in matrices} == {"float32", "float64"}:
        matrices = [matrix.astype(np.float32) for matrix in matrices]
    matrix = sparse.csc_array(sparse.vstack(matrices), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    nonzero_counts = np.diff(matrix.indptr)
    is_sparse = 2 * nonzero_counts < matrix.shape[0]
    entry_columns = np.repeat(np.arange(matrix.shape[1]), nonzero_counts)
    is_sparse[entry_columns[~_is_finite_without_rounding(matrix.data)]] = False
    columns = [
        pd.Series(matrix[:, [index]].toarray()[:, 0], name=int(index))
        for index in np.flatnonzero(~is_sparse)
    ]
    return sparse.csr_array(matrix[:, np.flatnonzero(is_sparse)], dtype=float), columns


def _stack_frames(frames: list[Frame]) -> tuple[Matrix, list[Any]]:
    """Return the sparse block and the other columns."""
    row_count = sum(map(len, frames))
    sparse_columns = [sparse.csc_array((row_count, 0))]
    columns = []
    for column in _generate_columns(frames):
        values = column.to_numpy()
        is_sparse = values.dtype.kind in "biuf" and 2 * np.count_nonzero(values) < row_count
        if is_sparse and _is_finite_without_rounding(values).all():
            sparse_columns.append(sparse.csc_array(values.astype(float)[:, None]))
        else:
            columns.append(column)
    return sparse.csr_array(sparse.hstack(sparse_columns)), columns


def _generate_columns(frames: list[Frame]) -> Iterator[Any]:
    """Yield the concatenated columns; a column of embeddings yields one for each coordinate."""
    for index, name in enumerate(frames[0].columns):
        parts = [frame.iloc[:, index] for frame in frames]
        coordinate_frames = _expand_embeddings(parts)
        if coordinate_frames is None:
            yield _concatenate_column(parts, name)
            continue
        for coordinate in coordinate_frames[0]:
            coordinate_parts = [frame[coordinate] for frame in coordinate_frames]
            yield _concatenate_column(coordinate_parts, f"{name}[{coordinate}]")


def _expand_embeddings(parts: list[Any]) -> list[Frame] | None:
    """Return a frame of coordinates for each split, or None if the values are not embeddings.

    Embeddings are numeric vectors of one length, with some floats. A missing one becomes NaN.
    """
    pd = tables.import_optional_dependency("pandas")
    present_parts = [part.dropna() for part in parts]
    vector_types = (list, tuple, np.ndarray)
    if not all(isinstance(value, vector_types) for part in present_parts for value in part):
        return None
    try:
        arrays = [np.array(part.tolist()) for part in present_parts]
    except ValueError:  # The vectors differ in length.
        return None
    filled_arrays = [array for array in arrays if len(array)]
    kinds = {array.dtype.kind for array in filled_arrays}
    shapes = {array.shape[1:] for array in filled_arrays}
    if "f" not in kinds or not kinds <= set("iuf") or len(shapes) > 1:
        return None
    coordinate_count = filled_arrays[0][0].size
    if not coordinate_count:
        return None
    return [
        pd.DataFrame(array.reshape(len(array), coordinate_count), present.index).reindex(part.index)
        for array, present, part in zip(arrays, present_parts, parts, strict=True)
    ]


def _is_finite_without_rounding(values: Array) -> Array:
    """Return a mask of the values whose magnitude is below 2**53, where float64 holds integers."""
    return np.abs(values.astype(float)) < 2.0**53


def _concatenate_column(parts: list[Any], name: Any) -> Any:
    """Concatenate one column's splits, in a dtype in which equal values compare equal."""
    pd = tables.import_optional_dependency("pandas")
    parts, kinds = zip(*map(_normalize_column, parts), strict=True)
    if len(set(kinds) - {"missing"}) > 1 and "mixed" not in kinds:
        raise ValueError(
            f"Column {name!r} holds {kinds[0]} in X, but {kinds[1]} in X_test, so copies "
            "would not be equal. Convert both to one dtype."
        )
    if len({part.dtype for part in parts}) > 1:
        if all(part.dtype.kind == "f" for part in parts):
            # A copy that was stored in lower precision is equal only in that precision.
            dtype = np.dtype(f"f{min(part.dtype.itemsize for part in parts)}")
            with np.errstate(over="ignore"):
                parts = [part.astype(dtype) for part in parts]
        else:
            parts = [part.astype(object) for part in parts]
    return pd.concat(parts, ignore_index=True).rename(name)


def _normalize_column(column: Any) -> tuple[Any, str]:
    """Return the column with a NumPy numeric or object dtype, and the kind of its values."""
    pd = tables.import_optional_dependency("pandas")
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column, "numbers" if column.notna().any() else "missing"
    is_missing = column.isna()
    if is_missing.all():
        return pd.Series(np.full(len(column), np.nan)), "missing"
    if column.dtype.kind not in "mM":
        if column.dtype.kind == "f" and hasattr(column.dtype, "numpy_dtype"):
            return pd.Series(column.to_numpy(column.dtype.numpy_dtype, na_value=np.nan)), "numbers"
        column = column.astype(object).where(~is_missing, np.nan)
    inferred_type = pd.api.types.infer_dtype(column[~is_missing])
    if inferred_type in ("datetime64", "datetime", "date"):
        has_time_zone = getattr(column[~is_missing].iloc[0], "tzinfo", None) is not None
        kind = "dates with a time zone" if has_time_zone else "dates without a time zone"
        return _convert_to_nanoseconds(column, is_missing), kind
    if inferred_type in ("timedelta64", "timedelta"):
        return pd.to_timedelta(column).dt.total_seconds(), "durations"
    if inferred_type == "floating":
        return column.astype(float), "numbers"
    if inferred_type == "decimal":
        # Databases return long integer keys as Decimal, and float64 would round them.
        numbers = [int(value) if float(value).is_integer() else float(value) for value in column]
        return pd.Series(numbers, dtype=object), "numbers"
    if inferred_type in ("integer", "boolean", "mixed-integer-float"):
        return column, "numbers"
    if inferred_type == "string":
        return column, "strings"
    if inferred_type in ("bytes", "period", "time", "interval"):
        return column, f"{inferred_type} values"
    return column.map(_to_hashable), "mixed"


def _convert_to_nanoseconds(column: Any, is_missing: Any) -> Any:
    """Return Python integers since the epoch in UTC, which neither round nor overflow."""
    pd = tables.import_optional_dependency("pandas")
    instants = pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy()
    unit = np.datetime_data(instants.dtype)[0]
    nanoseconds_per_unit = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}[unit]
    nanoseconds = instants.astype(np.int64).astype(object) * nanoseconds_per_unit
    return pd.Series(nanoseconds, dtype=object).where(~is_missing, np.nan)


def _to_hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _to_hashable(item)) for key, item in value.items())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, np.ndarray):
        return _to_hashable(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_to_hashable, value))
    # Tuples compare their items by identity first, so one NaN object equals itself.
    return np.nan if isinstance(value, float | np.floating) and np.isnan(value) else value


def to_float_array(column: Any) -> Array | None:
    """Return a numeric column as float64, (n,), or None if it is not numeric.

    One placeholder such as "?" makes a CSV reader return a whole column as strings. So a column
    is also numeric if most distinct values parse as numbers, and not all of those are integers,
    which may be codes. Its other values become NaN.
    """
    pd = tables.import_optional_dependency("pandas")
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type in ("floating", "integer", "boolean", "mixed-integer-float"):
        return column.to_numpy(float)
    if inferred_type not in ("string", "mixed", "mixed-integer"):
        return None
    number_by_value = {value: _parse_float(value) for value in set(column.dropna())}
    numbers = np.array([number for number in number_by_value.values() if np.isfinite(number)])
    if len(numbers) < _MIN_NUMBER_FRACTION * len(number_by_value) or not (numbers % 1).any():
        return None
    return np.array([number_by_value.get(value, np.nan) for value in column])


def _parse_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan
