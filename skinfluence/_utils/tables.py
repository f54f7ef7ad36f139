"""Construction of result DataFrames that carry the user's index labels."""

from importlib import import_module
from typing import Any

import numpy as np

from .indexing import SORTED_TABLE_ATTR
from .typing import Array, Frame, IndexArray


def import_optional_dependency(module_name: str) -> Any:
    """Import a module of the ``notebook`` extra."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f"This call needs {module_name.split('.')[0]}, which is part of skinfluence's "
            "'notebook' extra. In a clone of skinfluence, run: pip install '.[notebook]'"
        ) from error


def convert_polars_frame(frame: Any) -> Frame:
    """Return a polars frame as a pandas one. polars' own ``to_pandas`` requires pyarrow."""
    columns = {column.name: column.to_list() for column in frame.get_columns()}
    return import_optional_dependency("pandas").DataFrame(columns)


def get_index_labels(index: Any, row_indices: IndexArray) -> Any:
    return (
        import_optional_dependency("pandas").Index(row_indices)
        if index is None
        else index.take(row_indices)
    )


def to_table_column(values: Array) -> Any:
    """Convert (n, n_outputs) to one column, whose entries are tuples if n_outputs > 1."""
    return values[:, 0] if values.shape[1] == 1 else list(map(tuple, values.tolist()))


def build_influence_table(
    test_index: Any, train_index: Any, labels: Array, row_indices: IndexArray, influences: Array
) -> Frame:
    """Build a table of the training rows at `row_indices` and their `influences`.

    Unless `test_index` is None, a "test" column holds the index label of each entry's test row.
    """
    columns = {} if test_index is None else {"test": test_index.to_flat_index()}
    columns |= {
        "train": get_index_labels(train_index, row_indices).to_flat_index(),
        "position": row_indices,
        "label": to_table_column(labels[row_indices]),
        "change_if_removed": influences,
    }
    return import_optional_dependency("pandas").DataFrame(columns)


def build_ranked_table(index: Any, sort_order: IndexArray, **columns: Any) -> Frame:
    """Build a table of per-row `columns`, labelled by `index` and sorted by `sort_order`."""
    table = import_optional_dependency("pandas").DataFrame(
        {"position": np.arange(len(sort_order)), **columns}
    )
    table.attrs[SORTED_TABLE_ATTR] = True
    return table.iloc[sort_order].set_axis(get_index_labels(index, sort_order))
