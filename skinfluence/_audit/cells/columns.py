"""Conversion of the user's table to numeric and categorical columns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._utils.tables import import_optional_dependency
from ..._utils.typing import Array, Frame, IndexArray
from ..frames import to_frame

MAX_COLUMNS = 200
MIN_ROWS = 20

# The other constants are heuristics, set by judgment and not fitted to data.
# A column may hold a few entries of another type, such as "?" among numbers.
MIN_TYPE_SHARE = 0.8
# A category repeats its levels, and they are shorter than a sentence.
MAX_LEVEL_SHARE = 0.5
MAX_CATEGORY_LENGTH = 40
MAX_DATE_SHARE = 0.5
# A sequence of identifiers may have gaps: its range is up to this multiple of its length.
MAX_IDENTIFIER_RANGE_RATIO = 1.5
# Distinct integers of 9 or more digits and of one length are account numbers or timestamps.
MIN_LONG_IDENTIFIER = 1e8
# Day numbers and phone numbers are larger; a column such as "sales_to_date" may be too.
MIN_DATE_OR_PHONE_VALUE = 1e4
IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|zip|zipcode|postcode|rownames)$|^id[\W_])|[a-z](Id|ID)$"
)
DATE_OR_PHONE_NAME = re.compile(r"(?i)(^|[\W_])(phone|timestamp|date)$")
ZERO_PADDED_CODE = re.compile(r"\s*0\d")
DATE_TEXT = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}:\d\d")


class CategoricalColumn(NamedTuple):
    """`codes`, of shape (n,), index `levels`; -1 marks a missing value."""

    codes: IndexArray
    levels: list[Any]


class TableColumns(NamedTuple):
    """The columns that can be checked, by their index in the table."""

    numeric: dict[int, Array]
    categorical: dict[int, CategoricalColumn]


def convert_to_frame(X: Any) -> Frame:
    """Validate the shape of `X`, and return it as a pandas frame that may share its memory."""
    pandas = import_optional_dependency("pandas")
    if sparse.issparse(X):
        raise TypeError(
            "X is sparse, but find_feature_issues models dense measurements. Pass the table "
            f"before it is encoded, or X[:, columns].toarray() for at most {MAX_COLUMNS} columns."
        )
    if not hasattr(X, "shape"):
        X = np.asarray(X, dtype=object)
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have rows and columns, but has shape {X.shape}. Pass a single column as "
            "X.to_frame() or X.reshape(-1, 1)."
        )
    row_count, column_count = X.shape
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"X has {column_count} columns, over the limit of {MAX_COLUMNS}: each column is "
            "predicted from all others. Pass groups of related columns in separate calls."
        )
    if row_count < MIN_ROWS:
        raise ValueError(
            f"X has {row_count} rows, but at least {MIN_ROWS} are needed to estimate the "
            "distribution of a column. Pass more rows."
        )
    return X if isinstance(X, pandas.DataFrame) else to_frame(X, "X")


def read_columns(frame: Frame) -> TableColumns:
    """Classify the columns, and leave out dates, free text and identifiers."""
    columns = TableColumns({}, {})
    for column_index, name in enumerate(frame.columns):
        series = frame.iloc[:, column_index]
        if series.dtype.kind in "mMc" or IDENTIFIER_NAME.search(str(name)):
            continue
        is_present = series.notna().to_numpy()
        if not is_present.any():
            continue
        present = np.asarray(series[is_present])
        has_date_or_phone_name = DATE_OR_PHONE_NAME.search(str(name)) is not None
        values = np.full(len(frame), np.nan)
        values[is_present] = parse_numbers(present)
        numbers = values[~np.isnan(values)]
        if len(numbers) >= MIN_TYPE_SHARE * len(present):
            is_large = np.median(np.abs(numbers)) >= MIN_DATE_OR_PHONE_VALUE
            if not (is_identifier(numbers) or (has_date_or_phone_name and is_large)):
                columns.numeric[column_index] = round_to_single_precision(values)
        elif not has_date_or_phone_name:
            entries = series.astype(object)
            is_text = np.array([isinstance(entry, str) for entry in entries])
            codes, levels = entries.where(is_text).factorize()
            text_count = int(is_text.sum())
            if text_count >= MIN_TYPE_SHARE * len(present) and is_category(levels, text_count):
                columns.categorical[column_index] = CategoricalColumn(codes, list(levels))
    if not columns.numeric and not columns.categorical:
        raise ValueError(
            f"None of the {frame.shape[1]} columns of X is numeric or categorical; dates, free "
            "text and identifiers are skipped. Convert formatted numbers, such as "
            "'1,200' or '$5', to a numeric dtype."
        )
    return columns


def parse_numbers(entries: np.ndarray) -> Array:
    """Convert `entries` to floats, with NaN for each that is not a number or its text."""
    if entries.dtype.kind in "biuf":
        return entries.astype(float)
    numbers = np.full(len(entries), np.nan)
    for index, entry in enumerate(entries):
        if isinstance(entry, str) and ZERO_PADDED_CODE.match(entry):
            return np.full(len(entries), np.nan)
        if isinstance(entry, Real | Decimal | np.bool_ | str):
            with suppress(ValueError, OverflowError):
                numbers[index] = float(entry)
    return numbers


def round_to_single_precision(values: Array) -> Array:
    """Round to float32, so that both precisions give one result. An overflow becomes NaN."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32).astype(float)
    return np.where(np.isfinite(rounded), rounded, np.nan)


def is_identifier(values: Array) -> bool:
    """Heuristic: distinct integers that increase, fill their range, or have equal long lengths."""
    if not np.isfinite(values).all() or np.any(values != np.round(values)):
        return False
    if len(values) < MIN_ROWS or len(np.unique(values)) < len(values):
        return False
    is_increasing = np.all(np.diff(values) > 0)
    is_dense = np.ptp(values) < MAX_IDENTIFIER_RANGE_RATIO * len(values)
    is_long = values.min() >= MIN_LONG_IDENTIFIER and values.max() < 10 * values.min()
    return bool(is_increasing or is_dense or is_long)


def is_category(levels: Sequence[str], value_count: int) -> bool:
    """Heuristic: short strings that repeat and are not dates."""
    if len(levels) > MAX_LEVEL_SHARE * value_count:
        return False
    if np.median([len(level) for level in levels]) > MAX_CATEGORY_LENGTH:
        return False
    return bool(np.mean([DATE_TEXT.match(level) is not None for level in levels]) < MAX_DATE_SHARE)
