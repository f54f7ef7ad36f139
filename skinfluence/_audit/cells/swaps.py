"""Rows in which two columns hold each other's value."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array, IndexArray
from .component_selection import OutlierSample, fit_component_odds
from .digits import count_decimals, estimate_decimal_log_shares
from .joint import ROW_DEGREES_OF_FREEDOM, Conditionals, JointModel
from .marginal import Normalizer
from .mixture import MAX_LOG_RATIO, count_equal_values

# Heuristics, chosen on the development tables of benchmarks/feature_issues.py.
SWAP_PRIOR = 1e-5
MAX_SWAPPED_VALUE = 4.0
SINGLE_CELL_MARGIN = 4.0
TYPICAL_ROW_SHARE = 0.9
# The gain in log likelihood that a pair of columns needs for its prior to be fitted.
MIN_PAIR_GAIN = 12.0
# The fit is skipped for a pair with fewer rows over this likelihood ratio.
MIN_SUPPORTING_ROWS = 3
MIN_SUPPORTING_RATIO = 10.0


class Swap(NamedTuple):
    row: int
    first: int
    second: int
    log_odds: float


def find_swaps(
    model: JointModel,
    conditionals: Conditionals,
    features: Array,
    values: Array,
    normalizers: dict[int, Normalizer],
) -> list[Swap]:
    """Find atypical rows that one exchange makes typical, as well as any single repair does.

    `values`, (n, q), is NaN where a cell is not scored; `features` is (n, p), with p >= q.
    An exchange adds a vector d with two entries to the centered row x, and so adds
    2 d'Px + d'Pd to its squared distance D. The log density is -(df + p) / 2 log(df + D),
    plus the log derivatives of the normalizers and the log probabilities of the decimals.
    """
    if len(normalizers) < 2:
        return []
    decimal_counts = count_decimals(values)
    log_shares = np.array(
        [
            estimate_decimal_log_shares(counts[~np.isnan(column)])
            for counts, column in zip(decimal_counts.T, values.T, strict=True)
        ]
    )
    own_log_shares = log_shares[np.arange(values.shape[1]), decimal_counts]
    own_log_shares[np.isnan(values)] = 0
    surprisal = conditionals.distance / 2 - own_log_shares.min(axis=1)
    rows = np.flatnonzero(surprisal > np.quantile(surprisal, TYPICAL_ROW_SHARE))
    completed = np.where(np.isnan(features[rows]), conditionals.mean[rows], features[rows])
    precision = model.precision
    gradient = (completed - model.mean) @ precision
    distance = conditionals.distance[rows]
    single_repair_distance = conditionals.other_distance[rows].min(axis=1)
    max_distance = 2 * np.quantile(conditionals.distance, TYPICAL_ROW_SHARE)
    df = ROW_DEGREES_OF_FREEDOM
    exponent = (df + np.median(conditionals.distance)) / 2
    raw, decimal_counts, own_log_shares = values[rows], decimal_counts[rows], own_log_shares[rows]
    best: dict[int, Swap] = {}
    for (first, first_map), (second, second_map) in combinations(normalizers.items(), 2):
        first_value = first_map.transform(raw[:, second])
        second_value = second_map.transform(raw[:, first])
        first_step = first_value - completed[:, first]
        second_step = second_value - completed[:, second]
        swapped = distance + 2 * first_step * second_step * precision[first, second]
        for column, step in ((first, first_step), (second, second_step)):
            swapped += step * (2 * gradient[:, column] + step * precision[column, column])
        digit_gains = (
            log_shares[first, decimal_counts[:, second]]
            + log_shares[second, decimal_counts[:, first]]
            - own_log_shares[:, first]
            - own_log_shares[:, second]
        )
        is_in_range = np.maximum(abs(first_value), abs(second_value)) < MAX_SWAPPED_VALUE
        margins = SINGLE_CELL_MARGIN + 2 * np.maximum(digit_gains, 0)
        is_repaired = swapped < np.minimum(single_repair_distance + margins, max_distance)
        indices = np.flatnonzero(is_in_range & is_repaired)
        if len(indices) == 0:
            continue
        pairs = raw[indices[:, None], [first, second]]
        log_slopes = np.log(
            first_map.compute_derivative(pairs) / second_map.compute_derivative(pairs)
        )
        log_ratios = exponent * np.log((df + distance[indices]) / (df + swapped[indices]))
        log_ratios += log_slopes[:, 1] - log_slopes[:, 0] + digit_gains[indices]
        priors = estimate_pair_priors(log_ratios, rows[indices], pairs, len(values))
        log_odds = log_ratios + np.log(SWAP_PRIOR / len(normalizers) + priors)
        for row, row_log_odds in zip(rows[indices].tolist(), log_odds, strict=True):
            if row not in best or row_log_odds > best[row].log_odds:
                best[row] = Swap(row, first, second, row_log_odds)
    return list(best.values())


def estimate_pair_priors(
    log_ratios: Array, rows: IndexArray, pairs: Array, row_count: int
) -> Array:
    """Return each row's prior of a swap of one pair of columns, fitted to the other `rows`.

    Swaps recur in the same two columns. The prior is 0 unless the rows together support it.
    """
    if np.sum(log_ratios > np.log(MIN_SUPPORTING_RATIO)) < MIN_SUPPORTING_ROWS:
        return np.zeros(len(rows))
    ratios = np.exp(np.clip(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO))
    run_lengths = count_equal_values(rows - np.arange(len(rows)))
    # Equal or adjacent values are not independent: they may be a point mass or a group.
    weights = 1 / np.max([*map(count_equal_values, pairs.T), run_lengths], axis=0)
    sample = OutlierSample(np.ones(len(rows)), weights, weights, row_count)
    odds, gain = fit_component_odds(sample, ratios[None, :])
    return odds[0] / ratios if gain > MIN_PAIR_GAIN else np.zeros(len(rows))
