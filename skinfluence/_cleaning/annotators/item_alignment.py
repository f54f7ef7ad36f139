"""Match the items of a table of votes with the rows of X.

Both public functions return the output position of each item, and the output's pandas Index.
"""

from typing import Any

import numpy as np

from ..._sklearn.inputs import count_rows
from ..._utils import tables
from ..._utils.typing import Data, IndexArray


def align_long_items(items: Any, X: Data) -> tuple[IndexArray, Any]:
    """Look up the distinct `items` in the index of a pandas X, or else in its row positions."""
    if X is None:
        return np.arange(len(items)), items
    X_index = _get_index(X)
    if not X_index.is_unique:
        raise ValueError(
            "X.index has duplicates, so the 'item' column of votes cannot identify its rows. Give "
            "X a unique index, or pass X.reset_index(drop=True) with row positions as items."
        )
    positions = _find_positions(items, X_index)
    unknown_items = items[positions < 0]
    if not len(unknown_items):
        return positions, X_index
    if _is_pandas(X):
        expected = f"labels of X.index, which starts with {X_index[:3].tolist()}"
    else:
        expected = f"row positions in X, from 0 to {len(X_index) - 1}"
    raise ValueError(
        f"The 'item' column of votes must hold {expected}, but {len(unknown_items)} of "
        f"{len(items)} items do not match, such as {unknown_items[:3].tolist()}. Pass X as a "
        "pandas object indexed by item, subtract 1 from positions that start at 1, or drop the "
        "votes on items that are not in X."
    )


def align_wide_items(table: Data, X: Data) -> tuple[IndexArray, Any]:
    """Match the rows of `table` with those of X: by label if both have them, else by position."""
    vote_index = _get_index(table)
    row_positions = np.arange(len(vote_index))
    if X is None:
        return row_positions, vote_index
    X_index = _get_index(X)
    has_equal_length = len(vote_index) == len(X_index)
    if not (_is_pandas(table) and _is_pandas(X)):
        if not has_equal_length:
            raise ValueError(
                f"votes has {len(vote_index)} rows and X has {len(X_index)}. A wide table needs "
                "one row per row of X, with missing values for an item with no vote, and one "
                "column per annotator. To match rows by label, pass both as pandas objects."
            )
        return row_positions, X_index if _is_pandas(X) else vote_index

    if vote_index.equals(X_index):
        return row_positions, X_index
    if vote_index.is_unique and X_index.is_unique:
        positions = _find_positions(vote_index, X_index)
        if (positions >= 0).all():
            return positions, X_index
    if has_equal_length and _is_default_index(vote_index):
        return row_positions, X_index
    if has_equal_length and _is_default_index(X_index):
        return row_positions, vote_index
    raise ValueError(
        f"The index of votes ({len(vote_index)} rows, starting with {vote_index[:3].tolist()}) "
        f"does not match the index of X ({len(X_index)} rows, starting with "
        f"{X_index[:3].tolist()}). To match rows by label, both must be unique and every label of "
        "votes must occur in X: for a subset of the items, pass votes.loc[X.index]. To match "
        "equally many rows by position, pass votes.set_axis(X.index)."
    )


def _is_pandas(data: Data) -> bool:
    pandas = tables.import_optional_dependency("pandas")
    return isinstance(data, pandas.DataFrame | pandas.Series)


def _get_index(data: Data) -> Any:
    if _is_pandas(data):
        return data.index.copy()
    return tables.import_optional_dependency("pandas").RangeIndex(count_rows(data))


def _is_default_index(index: Any) -> bool:
    return index.equals(tables.import_optional_dependency("pandas").RangeIndex(len(index)))


def _find_positions(labels: Any, index: Any) -> IndexArray:
    """Return the position of each label in the unique `index`, or -1."""
    return index.to_flat_index().get_indexer(labels.to_flat_index())
