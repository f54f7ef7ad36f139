"""Encode rows as vectors whose Euclidean distance does not depend on the columns' units."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from ..._utils.arrays import to_dense
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray, Matrix
from .columns import StackedRows, to_float_array
from .exact import factorize_column

# All of these constants are heuristics.
# More mostly-zero columns than this are assumed to share one unit, as term weights do, except
# those whose scale exceeds the shared one by more than _MAX_SCALE_RATIO.
_MAX_SEPARATELY_SCALED_COLUMNS = 100
_MAX_SCALE_RATIO = 10
# From this many mostly-zero columns, no scale is below their median. Otherwise noise in a constant
# column, such as an image's border, would count as much as a real difference.
_MIN_COLUMNS_FOR_SCALE_FLOOR = 10
# Scaled values beyond this grow logarithmically, so that squared distances keep their precision.
_MAX_LINEAR_VALUE = 100
# Strings with at most this many distinct values, which repeat, are categories and not text.
_MAX_CATEGORY_COUNT = 100
# A sparse matrix is searched as a dense one above this fraction of non-zero entries.
_MIN_DENSITY = 0.05


def encode_rows(rows: StackedRows, row_indices: IndexArray) -> Matrix:
    """Return the features, (len(row_indices), d), with scales fitted on those rows.

    A typical deviation of a number, another category, a missing value and an unrelated text each
    add about 1 to the squared distance.
    """
    dense_columns = []
    sparse_blocks = [_scale_sparse_block(rows.sparse_block[row_indices])]
    for stacked_column in rows.columns:
        column = stacked_column.iloc[row_indices]
        values = to_float_array(column)
        if values is None:
            sparse_blocks.append(
                _encode_text(column) if is_text(column) else _encode_one_hot(column)
            )
            continue
        dense_columns.append(_scale_numbers(values))
        if not np.isfinite(values).all():
            sparse_blocks.append(_encode_one_hot(column.mask(np.isfinite(values), 0)))
    dense_block = np.reshape(dense_columns, (len(dense_columns), len(row_indices))).T
    sparse_block = sparse.csr_array(sparse.hstack(sparse_blocks))
    entry_count = dense_block.size + len(row_indices) * sparse_block.shape[1]
    if dense_block.size + sparse_block.nnz >= _MIN_DENSITY * entry_count:
        return np.ascontiguousarray(np.hstack([dense_block, sparse_block.toarray()]))
    return sparse.csr_array(sparse.hstack([sparse.csr_array(dense_block), sparse_block]))


def select_separate_columns(block: Matrix) -> Array:
    """Return a mask, (d,), of the sparse block's columns that are few enough to test one by one.

    These are all columns, or else all but the indicators, or else none.
    """
    if block.shape[1] <= _MAX_SEPARATELY_SCALED_COLUMNS:
        return np.ones(block.shape[1], bool)
    has_unit = np.bincount(block.indices, np.abs(block.data) != 1, block.shape[1]) > 0
    return has_unit & (has_unit.sum() <= _MAX_SEPARATELY_SCALED_COLUMNS)


def generate_numeric_columns(rows: StackedRows, row_indices: IndexArray) -> Iterator[Array]:
    """Yield the unscaled numeric columns; of the sparse block, see `select_separate_columns`."""
    for column in rows.columns:
        values = to_float_array(column.iloc[row_indices])
        if values is not None:
            yield values
    block = sparse.csc_array(rows.sparse_block[row_indices])
    for index in np.flatnonzero(select_separate_columns(rows.sparse_block)):
        yield block[:, [index]].toarray()[:, 0]


def compute_pair_distances(features: Matrix, first: IndexArray, second: IndexArray) -> Array:
    """Compute ``‖features[first[i]] − features[second[i]]‖``, (n_pairs,), without cancellation."""
    distances = np.zeros(len(first))
    floats_per_row = features.size / features.shape[0]
    for batch in generate_batches(len(first), floats_per_row):
        differences = features[first[batch]] - features[second[batch]]
        distances[batch] = np.sqrt(to_dense((differences * differences).sum(axis=1)))
    return distances


def _scale_numbers(values: Array) -> Array:
    """Centre on the median, and divide by the root mean square of the non-zero deviations.

    Non-finite values become 0.
    """
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return np.zeros(len(values))
    deviations = np.where(is_finite, values - np.median(values[is_finite]), 0)
    magnitudes = np.abs(deviations[deviations != 0])
    if not len(magnitudes):
        return deviations
    scales = _compute_scales(magnitudes, np.zeros(len(magnitudes), np.intp))
    return _compress_tails(deviations / scales[0])


def _compute_scales(magnitudes: Array, column_indices: IndexArray) -> Array:
    """Return each column's root mean square, (d,), of positive `magnitudes`, (n_entries,).

    They are capped at a multiple of the column's upper decile, so that an extreme value does not
    make all the others look equal.
    """
    counts = np.bincount(column_indices)
    sorted_magnitudes = magnitudes[np.lexsort((magnitudes, column_indices))]
    decile_indices = np.cumsum(counts) - counts + 9 * (counts - 1) // 10
    caps = _MAX_SCALE_RATIO * sorted_magnitudes[decile_indices]
    entry_caps = caps[column_indices]
    fractions = np.minimum(magnitudes, entry_caps) / entry_caps
    return caps * np.sqrt(np.bincount(column_indices, fractions**2) / counts)


def _scale_sparse_block(block: Matrix) -> Matrix:
    """Divide each column by the root mean square of its non-zero values, or by a shared scale."""
    if not block.nnz:
        return block[:, :0]
    used_columns, indices = np.unique(block.indices, return_inverse=True)
    scales = _compute_scales(np.abs(block.data), indices)
    # An indicator has no unit, so it neither takes a shared scale nor affects one.
    has_unit = np.bincount(indices, np.abs(block.data) != 1) > 0
    if has_unit.sum() > _MAX_SEPARATELY_SCALED_COLUMNS:
        shared_scale = np.median(scales[has_unit])
        scales = np.where(has_unit, np.maximum(shared_scale, scales / _MAX_SCALE_RATIO), scales)
    elif has_unit.sum() >= _MIN_COLUMNS_FOR_SCALE_FLOOR:
        # Noise does not repeat its values, as counts do.
        distinct_columns = np.unique(indices + 1j * block.data).real.astype(np.intp)
        may_be_noise = has_unit & (2 * np.bincount(distinct_columns) > np.bincount(indices))
        scales = np.where(may_be_noise, np.maximum(np.median(scales[has_unit]), scales), scales)
    values = _compress_tails(block.data / scales[indices])
    return sparse.csr_array((values, indices, block.indptr), (block.shape[0], len(used_columns)))


def _compress_tails(values: Array) -> Array:
    return _MAX_LINEAR_VALUE * np.arcsinh(values / _MAX_LINEAR_VALUE)


def is_text(column: Any) -> bool:
    present_values = column.dropna()
    distinct_values = present_values.unique()
    if len(distinct_values) <= min(_MAX_CATEGORY_COUNT, len(present_values) / 2):
        return False
    if not all(isinstance(value, str) for value in distinct_values):
        return False
    return bool(np.mean([len(value.split()) > 1 for value in distinct_values]) >= 0.5)


def _encode_text(column: Any) -> Matrix:
    # With IDF weights, one rare word would outweigh the words that many copies have in common.
    vectorizer = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", sublinear_tf=True, use_idf=False)
    return vectorizer.fit_transform(column.where(column.notna(), "")) / np.sqrt(2)


def _encode_one_hot(column: Any) -> Matrix:
    ids = factorize_column(column) + 1
    return sparse.csr_array((np.full(len(ids), np.sqrt(0.5)), (np.arange(len(ids)), ids)))
