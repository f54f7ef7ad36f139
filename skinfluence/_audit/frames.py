"""Convert the user's rows to a pandas frame, for every check of the audit."""

from typing import Any

import numpy as np

from .._utils import tables
from .._utils.typing import Data, Frame


def to_frame(data: Data, argument_name: str) -> Frame:
    """Convert a frame, series, array or list to a pandas frame with a default index."""
    pd = tables.import_optional_dependency("pandas")
    if hasattr(data, "iloc"):
        return pd.DataFrame(data).reset_index(drop=True)
    if hasattr(data, "get_columns"):
        # polars' own conversion to pandas needs pyarrow.
        return pd.DataFrame({column.name: _read_polars_column(column) for column in data})
    if not isinstance(data, list | tuple) and not hasattr(data, "__array__"):
        raise TypeError(
            f"{argument_name} must be a frame, an array, a sparse matrix or a list, "
            f"got {type(data).__name__}."
        )
    if np.ma.isMaskedArray(data):
        data = data.tolist()  # Masked entries become None.
    array = np.asarray(data, object if isinstance(data, list | tuple) else None)
    if array.ndim == 1 and any(isinstance(row, list | tuple | np.ndarray) for row in array):
        raise ValueError(
            f"{argument_name} has a sequence in each row. Stack them into a 2-D array, or join "
            "tokens into one string per row."
        )
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{argument_name} has shape {array.shape}, expected 1 or 2 dimensions. "
            f"Flatten each row with {argument_name}.reshape(len({argument_name}), -1)."
        )
    return pd.DataFrame(array)


def _read_polars_column(column: Any) -> Any:
    pd = tables.import_optional_dependency("pandas")
    # NumPy would hold integers with nulls as floats, which rounds those above 2**53.
    if column.dtype.is_nested() or (column.dtype.is_integer() and column.null_count()):
        return pd.Series(column.to_list(), dtype=object)
    if getattr(column.dtype, "time_zone", None):
        return pd.to_datetime(column.to_numpy(), utc=True)
    return column.to_numpy()
