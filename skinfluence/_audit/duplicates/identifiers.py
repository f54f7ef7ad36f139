"""Detect identifier columns, which may differ between the copies of a row. All are heuristics."""

import re
from typing import Any

import numpy as np

from ..._utils.typing import IndexArray
from .columns import StackedRows, to_float_array
from .exact import factorize_column, factorize_sparse_rows, find_first_rows, refine_row_ids
from .features import is_text

_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key)$|^id[\W_]|^(index|rownames|unnamed: 0)$)|[a-z](Id|ID)$"
)
# Printable ASCII without spaces, which excludes text in scripts that have no spaces.
_IDENTIFIER_VALUE = re.compile(r"\s*[!-~]+\s*")
# The fractions of distinct values in an identifier, with and without such a name. They are below
# 1 because a near copy may keep the identifier of its original.
_MIN_DISTINCT_FRACTION_IF_NAMED = 0.5
_MIN_DISTINCT_FRACTION = 0.9
# With fewer rows, distinct values are no evidence of an identifier.
_MIN_ROW_COUNT = 20
# Identifiers are kept if, without them, more than this fraction of the rows repeat by chance.
_MAX_CHANCE_REPEAT_FRACTION = 0.2
# Or if few distinct rows remain, and the median one occurs more often than this.
_MAX_MEDIAN_COPY_COUNT = 10
# Distinct integers of one length in this range are account numbers or similar, not measurements.
_MIN_SERIAL_NUMBER, _MAX_SERIAL_NUMBER = 1e7, 1e16
_MIN_SERIAL_LENGTH_FRACTION = 0.85
# The fraction of a counter's sorted values that follow their predecessor by 1.
_MIN_UNIT_STEP_FRACTION = 0.4


def find_identifier_columns(rows: StackedRows, row_ids: IndexArray) -> list[int]:
    """Return the indices of the identifiers in `rows.columns`. Equal rows share `row_ids`."""
    if len(rows.columns) + rows.sparse_block.shape[1] == 1:
        return []
    # Only training rows count, since the test rows may reuse their identifiers.
    distinct_rows = find_first_rows(row_ids[: rows.train_count])
    return [
        index
        for index, column in enumerate(rows.columns)
        if _is_identifier(column.iloc[distinct_rows].dropna(), len(distinct_rows))
    ]


def _is_identifier(column: Any, row_count: int) -> bool:
    has_identifier_name = bool(_IDENTIFIER_NAME.search(str(column.name)))
    if not has_identifier_name and row_count < _MIN_ROW_COUNT:
        return False
    values = to_float_array(column)
    if values is not None and not (np.isfinite(values) & (values == np.round(values))).all():
        return False
    distinct_fraction = column.nunique() / row_count
    if has_identifier_name:
        return distinct_fraction >= _MIN_DISTINCT_FRACTION_IF_NAMED
    if distinct_fraction < _MIN_DISTINCT_FRACTION:
        return False
    if values is None:
        return all(
            isinstance(value, str) and _IDENTIFIER_VALUE.fullmatch(value) for value in column
        )
    if values.min() >= _MIN_SERIAL_NUMBER and values.max() < _MAX_SERIAL_NUMBER:
        digit_counts = np.floor(np.log10(values))
        if np.mean(digit_counts == digit_counts.max()) >= _MIN_SERIAL_LENGTH_FRACTION:
            return True
    # A counter keeps its step of 1 between many rows after a random split.
    return bool(np.mean(np.diff(np.unique(values)) == 1) >= _MIN_UNIT_STEP_FRACTION)


def are_repeats_likely_by_chance(rows: StackedRows, row_ids: IndexArray) -> bool:
    """Return True if the columns of `rows` have too few values to tell independent rows apart.

    That is assumed if a few distinct rows are all frequent, or if the distinct rows often repeat
    after each column is shuffled on its own. The sparse block is shuffled as one column.
    """
    if not rows.columns and not rows.sparse_block.nnz:
        return True
    distinct_rows = find_first_rows(row_ids)
    is_median_row_frequent = np.median(np.bincount(row_ids)) > _MAX_MEDIAN_COPY_COUNT
    if len(distinct_rows) < _MIN_ROW_COUNT and is_median_row_frequent:
        return True
    if len(row_ids) < _MIN_ROW_COUNT:
        return False
    if len(rows.columns) == 1 and not rows.sparse_block.nnz and not is_text(rows.columns[0]):
        # Shuffling a single column changes nothing, so its own repeats are the only estimate.
        return bool(1 - len(distinct_rows) / len(row_ids) > _MAX_CHANCE_REPEAT_FRACTION)
    rng = np.random.default_rng(0)
    column_ids = [factorize_sparse_rows(rows.sparse_block), *map(factorize_column, rows.columns)]
    shuffled_columns = [rng.permutation(ids[distinct_rows]) for ids in column_ids]
    shuffled_ids = refine_row_ids(np.zeros(len(distinct_rows), np.intp), shuffled_columns)
    return bool(1 - (shuffled_ids.max() + 1) / len(distinct_rows) > _MAX_CHANCE_REPEAT_FRACTION)
