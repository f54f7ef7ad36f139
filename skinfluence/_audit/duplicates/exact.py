"""Group equal rows by comparing their values, so that a hash collision cannot join two rows."""

from itertools import pairwise
from typing import Any

import numpy as np

from ..._cleaning.duplicates import factorize_key_combinations
from ..._utils import tables
from ..._utils.typing import IndexArray, Matrix


def factorize_column(column: Any) -> IndexArray:
    """Return ids, (n,), in order of first appearance. All missing values have the id −1."""
    pd = tables.import_optional_dependency("pandas")
    if column.dtype != object:
        return pd.factorize(column)[0]
    # pandas.factorize compares strings only up to their first null character.
    ids = np.full(len(column), -1, np.intp)
    is_present = np.asarray(pd.notna(column))
    id_by_value: dict[Any, int] = {}
    ids[is_present] = [
        id_by_value.setdefault(value, len(id_by_value)) for value in np.asarray(column)[is_present]
    ]
    return ids


def factorize_sparse_rows(matrix: Matrix) -> IndexArray:
    """Return ids, (n,), that are equal exactly for equal rows of a canonical CSR array."""
    if not matrix.nnz:
        return np.zeros(matrix.shape[0], np.intp)
    keys = [
        matrix.indices[start:stop].tobytes() + matrix.data[start:stop].tobytes()
        for start, stop in pairwise(matrix.indptr.tolist())
    ]
    return factorize_column(np.array(keys, object))


def refine_row_ids(row_ids: IndexArray, columns: list[Any]) -> IndexArray:
    """Split the groups of `row_ids`, (n,), by the values of `columns`.

    The new ids are 0, 1, ... in order of first appearance.
    """
    return factorize_column(factorize_key_combinations([row_ids, *map(factorize_column, columns)]))


def find_first_rows(row_ids: IndexArray) -> IndexArray:
    """Return the index of the first row with each id, in the order of the ids."""
    return np.unique(row_ids, return_index=True)[1]
