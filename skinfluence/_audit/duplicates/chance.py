"""The number of rows that would match a row as well as its neighbour does, by chance.

The test of distance ratios assumes one dimension for all rows. But rows that share their categories
or zeros differ in few columns, and are often close. So each column's own distribution is used
here, with the columns taken as independent, as in record linkage (Fellegi and Sunter, 1969).
"""

import numpy as np
from scipy.special import gammaincc

from ..._utils.typing import Array, IndexArray
from .columns import StackedRows, to_float_array
from .exact import factorize_column, factorize_sparse_rows, refine_row_ids
from .features import generate_numeric_columns, is_text, select_separate_columns

# A heuristic: the number of distinct values on each side from which their spacing is estimated.
_SPACING_WINDOW = 5


def estimate_chance_matches(
    rows: StackedRows, row_indices: IndexArray, first: IndexArray, second: IndexArray
) -> Array:
    """Return the expected number, (n_pairs,), of chance matches as good as each pair.

    `first` and `second` index into `row_indices`. The result is 0 where there is no model for the
    match: if `rows` has a text column, or the pair differs in columns that are too many to
    test one by one, such as term weights.
    """
    columns = (column.iloc[row_indices] for column in rows.columns)
    other_columns = [column for column in columns if to_float_array(column) is None]
    if not len(first) or any(map(is_text, other_columns)):
        return np.zeros(len(first))
    match_counts = np.full(len(first), float(len(row_indices)))
    for column in other_columns:
        match_counts *= _estimate_tie_probabilities(factorize_column(column) + 1, first, second)
    joint_columns = np.flatnonzero(~select_separate_columns(rows.sparse_block))
    joint_ids = factorize_sparse_rows(rows.sparse_block[:, joint_columns].sorted_indices())
    joint_ids = joint_ids[row_indices]
    match_counts *= joint_ids[first] == joint_ids[second]
    indicator_probabilities = np.ones(len(first))
    surprisals, difference_counts = np.zeros((2, len(first)))
    for values in generate_numeric_columns(rows, row_indices):
        tie_probabilities = _estimate_tie_probabilities(factorize_column(values) + 1, first, second)
        if np.isin(values, (0, 1)).all():
            indicator_probabilities *= tie_probabilities
            joint_ids = refine_row_ids(joint_ids, [values])
            continue
        match_counts *= tie_probabilities
        is_finite = np.isfinite(values)
        differs = (values[first] != values[second]) & is_finite[first] & is_finite[second]
        surprisals[differs] -= _estimate_log_interval_probabilities(
            values[is_finite], values[first[differs]], values[second[differs]]
        )
        difference_counts += differs
    # One-hot columns are far from independent, so equal indicators count as one category.
    match_counts *= np.where(
        joint_ids[first] == joint_ids[second],
        _estimate_tie_probabilities(joint_ids, first, second),
        indicator_probabilities,
    )
    # Fisher's method: the sum of k surprisals of uniform probabilities has a gamma distribution.
    return match_counts * gammaincc(np.maximum(difference_counts, 1), surprisals)


def _estimate_tie_probabilities(ids: IndexArray, first: IndexArray, second: IndexArray) -> Array:
    """Return the probability that another row has a pair's common id, or 1 if its ids differ."""
    counts = np.bincount(ids)[ids]
    # The pair itself counts only as much as values recur at all, as in the Good-Turing estimate.
    other_counts = counts[first] - 2 + np.mean(counts > 1)
    return np.where(ids[first] == ids[second], other_counts / len(ids), 1)


def _estimate_log_interval_probabilities(values: Array, first: Array, second: Array) -> Array:
    """Return the log probability that one of `values` is as close to `first` as `second` is."""
    distinct_values, counts = np.unique(values, return_counts=True)
    low, high = np.sort(np.searchsorted(distinct_values, [first, second]), axis=0)
    cumulative_counts = np.cumsum(counts)
    # Of the two ends, the rarer value is the one that chance has to produce.
    interval_counts = (
        cumulative_counts[high - 1] - cumulative_counts[low] + np.minimum(counts[low], counts[high])
    )
    # Ranks cannot resolve a difference below the spacing of the values, so it is interpolated.
    start = np.maximum(low - _SPACING_WINDOW, 0)
    stop = np.minimum(high + _SPACING_WINDOW, len(counts) - 1)
    spacings = (distinct_values[stop] - distinct_values[start]) / (stop - start)
    fractions = np.minimum(np.abs(first - second) / spacings, 1)
    probabilities = 2 * interval_counts * fractions / len(values)
    return np.log(np.clip(probabilities, np.finfo(float).tiny, 1))
