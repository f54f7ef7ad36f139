"""`find_duplicates`: cluster the copies, and list each cluster as pairs."""

import contextlib
import warnings
from dataclasses import replace

import numpy as np
from scipy import sparse

from ..._sklearn.inputs import check_labels_not_ragged
from ..._utils import tables
from ..._utils.arrays import to_dense
from ..._utils.indexing import SORTED_TABLE_ATTR, get_alignment_indexer, get_pandas_index
from ..._utils.typing import Data, Frame, IndexArray
from ..frames import to_frame
from .columns import StackedRows, stack_splits
from .exact import factorize_sparse_rows, find_first_rows, refine_row_ids
from .features import compute_pair_distances, encode_rows
from .identifiers import are_repeats_likely_by_chance, find_identifier_columns
from .near import cluster_near_copies


def find_duplicates(X: Data, y: Data = None, *, X_test: Data = None) -> Frame:
    """List exact and near copies among the training rows, and between them and the test rows.

    Rows are exact copies if they are equal in every column but identifiers. They are near copies
    if they are much closer to each other than to any other row, which is a heuristic. Each copy
    is paired with one training row of its cluster, so k copies give k − 1 pairs.

    Parameters
    ----------
    X : DataFrame, array, sparse matrix or list of str, of n_samples rows
        Training rows. A pandas or polars frame may hold numbers, categories, dates, text,
        identifiers and missing values.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Training labels, matched to the rows of `X` by position. A pandas `y` with the index
        labels of `X` in another order raises a ``ValueError``.
    X_test : same kind as `X`, default=None
        Test rows. A frame's columns are matched by name.

    Returns
    -------
    pairs : DataFrame
        One row per pair, closest first, under the index label of the row at `position`.

        - ``position``: the position of a row in `X`.
        - ``other_position``: the position of its copy, in `X` or `X_test`.
        - ``other_split``: "train" or "test".
        - ``distance``: Euclidean, after scaling the columns; 0 for an exact copy.
        - ``has_label_conflict``: whether two training rows differ in `y`. It is False for a
          test row, and without `y`.

        ``pairs.attrs["identifier_columns"]`` names the columns that were ignored.

    Warns
    -----
    UserWarning
        If only the identifiers tell the rows apart. They are then compared too.

    See Also
    --------
    InfluenceExplainer.explain_groups : The change in test loss if the copies are removed.

    Examples
    --------
    >>> from skinfluence import find_duplicates
    >>> X = [[1.0, 5.0], [2.0, 3.0], [1.0, 5.0], [4.0, 8.0]]
    >>> find_duplicates(X, ["a", "b", "b", "a"], X_test=[[4.0, 8.0]])
       position  other_position other_split  distance  has_label_conflict
    0         0               2       train       0.0                True
    3         3               0        test       0.0               False
    """
    pd = tables.import_optional_dependency("pandas")
    all_rows = stack_splits(X, X_test)
    train_count = all_rows.train_count
    label_ids = _factorize_labels(y, train_count)
    _check_label_order(X, y, label_ids)

    full_row_ids = _factorize_rows(all_rows)
    identifier_indices = find_identifier_columns(all_rows, full_row_ids)
    identifier_names = [all_rows.columns[index].name for index in identifier_indices]
    other_columns = [
        column for index, column in enumerate(all_rows.columns) if index not in identifier_indices
    ]
    rows = replace(all_rows, columns=other_columns)
    row_ids = _factorize_rows(rows) if identifier_indices else full_row_ids
    if identifier_indices and are_repeats_likely_by_chance(rows, row_ids):
        warnings.warn(
            f"Without the identifier columns {identifier_names}, many rows of X are equal by "
            "chance, so only rows with equal identifiers are listed. Drop those columns to list "
            "all equal rows.",
            stacklevel=2,
        )
        identifier_names = []
        positions, others = _select_pairs(full_row_ids, full_row_ids, train_count)
        distances = np.zeros(len(positions))
    else:
        distinct_rows = find_first_rows(row_ids)
        features = encode_rows(rows, distinct_rows)
        cluster_ids = cluster_near_copies(features, rows, distinct_rows)[row_ids]
        positions, others = _select_pairs(row_ids, cluster_ids, train_count)
        distances = compute_pair_distances(features, row_ids[positions], row_ids[others])

    is_test = others >= train_count
    has_conflict = label_ids[positions] != label_ids[np.where(is_test, positions, others)]
    pairs = pd.DataFrame(
        {
            "position": positions,
            "other_position": np.where(is_test, others - train_count, others),
            "other_split": np.where(is_test, "test", "train"),
            "distance": distances,
            "has_label_conflict": has_conflict,
        },
        index=tables.get_index_labels(get_pandas_index(X, y), positions),
    )
    pairs = pairs.iloc[np.lexsort((others, positions, distances))].copy()
    pairs.attrs[SORTED_TABLE_ATTR] = True
    pairs.attrs["identifier_columns"] = identifier_names
    return pairs


def _factorize_rows(rows: StackedRows) -> IndexArray:
    return refine_row_ids(factorize_sparse_rows(rows.sparse_block), rows.columns)


def _factorize_labels(y: Data, train_count: int) -> IndexArray:
    """Return ids, (train_count,), that are equal for equal labels; all equal if `y` is None."""
    label_ids = np.zeros(train_count, np.intp)
    if y is None:
        return label_ids
    check_labels_not_ragged(y)
    labels = to_frame(to_dense(y) if sparse.issparse(y) else y, "y")
    if len(labels) != train_count:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {train_count} and {len(labels)} rows."
        )
    return refine_row_ids(label_ids, [column for _, column in labels.items()])


def _check_label_order(X: Data, y: Data, label_ids: IndexArray) -> None:
    """Raise a ``ValueError`` if aligning `y` on the index of `X` would change a row's label."""
    aligned_ids = label_ids
    # An index that is not a permutation of X.index leaves only the match by position.
    with contextlib.suppress(ValueError):
        aligned_ids = label_ids[get_alignment_indexer(y, get_pandas_index(X, None), "y")]
    if not np.array_equal(aligned_ids, label_ids):
        raise ValueError(
            "y has the index labels of X in another order, so it could be matched by position or "
            "by index. Pass y.loc[X.index] to match by index, or y.to_numpy() to match by position."
        )


def _select_pairs(
    row_ids: IndexArray, cluster_ids: IndexArray, train_count: int
) -> tuple[IndexArray, IndexArray]:
    """Return the two stacked row indices of each pair; the first is a training row.

    A row is paired with its first exact copy in training, or else with the first row of its
    cluster. The pairs of a cluster form a tree, so unequal labels always meet in some pair.
    """
    row_indices = np.arange(len(row_ids))
    first_equal_rows = find_first_rows(row_ids)[row_ids]
    first_cluster_rows = find_first_rows(cluster_ids)[cluster_ids]
    has_exact_partner = first_equal_rows < np.minimum(row_indices, train_count)
    partners = np.where(has_exact_partner, first_equal_rows, first_cluster_rows)
    is_paired = partners < np.minimum(row_indices, train_count)
    return partners[is_paired], row_indices[is_paired]
