"""Replace suspect cells in a copy of the table, so that they do not mask other faults."""

import numpy as np

from .._audit.cells.columns import convert_to_frame
from .._utils.tables import import_optional_dependency
from .._utils.typing import Array, Data, Frame, IndexArray


def repair_cells(X: Data, cell_issues: Frame) -> Data:
    """Return a copy of `X` in which each of `cell_issues` holds about its expected value.

    The value comes from the unsuspected cell of the same column that is nearest to the expected
    one, as in predictive mean matching (Little, 1988). So every dtype and category is preserved.
    """
    frame = convert_to_frame(X)
    is_frame = hasattr(X, "columns")
    repaired: Data = X if is_frame else np.array(X, None if hasattr(X, "dtype") else object)
    if hasattr(X, "iloc"):
        repaired = X.copy()
    for column_index, name in enumerate(frame.columns):
        cells = cell_issues[[other == name for other in cell_issues["column"]]]
        if cells.empty:
            continue
        source_rows = _find_source_rows(frame.iloc[:, column_index], cells)
        if hasattr(X, "iloc"):
            repaired.isetitem(column_index, X.iloc[:, column_index].array.take(source_rows))
        elif is_frame:
            repaired = repaired.with_columns(X[name].gather(source_rows))
        else:
            repaired[:, column_index] = repaired[source_rows, column_index]
    return repaired


def read_numbers(column: Data) -> Array:
    """Return a Series as floats. Numbers may be stored as text; other text becomes NaN."""
    numbers = import_optional_dependency("pandas").to_numeric(column.astype(object), "coerce")
    return numbers.to_numpy(float, na_value=np.nan)


def _find_source_rows(column: Data, cells: Frame) -> IndexArray:
    """Return the row whose value each row takes, (n,): itself, unless it is among `cells`."""
    source_rows = np.arange(len(column))
    positions = cells["position"].to_numpy()
    value_type = object if isinstance(cells["expected"].iloc[0], str) else float
    values = read_numbers(column) if value_type is float else column.to_numpy(object)
    is_present = np.isfinite(values) if value_type is float else column.notna()
    donors = np.setdiff1d(np.flatnonzero(is_present), positions)
    sorted_values, first_offsets = np.unique(values[donors], return_index=True)
    # An expected spelling occurs in its column, so it is matched exactly.
    boundaries = sorted_values
    if value_type is float:
        boundaries = (sorted_values[:-1] + sorted_values[1:]) / 2
    nearest = np.searchsorted(boundaries, np.asarray(cells["expected"], value_type))
    source_rows[positions] = donors[first_offsets[nearest.clip(max=len(sorted_values) - 1)]]
    return source_rows
