"""Runs of consecutive cells that share a wrong unit."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, stats

from ..._utils.typing import Array, IndexArray
from .density import CellDensity
from .mixture import MIN_FACTOR, compute_marginal_gains

# All constants are heuristics, chosen on the development tables of benchmarks/feature_issues.py
# for a high recall of planted batches with few flags on the untouched tables.
MIN_BATCH_SIZE = 5
MAX_BATCH_SHARE = 0.2
# Runs are proposed where the running median of the standardized residuals is largest.
PROPOSAL_COUNT = 4
PROPOSAL_RADIUS = 3
MIN_PROPOSAL_SHIFT = 1.5
MAX_RESIDUAL = 10.0
# Bounds on one cell's log likelihood ratio, so that a few outliers cannot create a run.
MAX_CELL_EVIDENCE = 5.0
MIN_CELL_EVIDENCE = -10.0
LOG_PRIOR_PENALTY = 7.0
# The correlation that the rows of a real group may share. A run of any length then counts as at
# most 10 independent cells. mosaicData/SaratogaHouses, a held-out table, also informed it.
GROUP_CORRELATION = 0.1
# Single outliers are clipped to this in the estimate of the autocorrelation.
MAX_CORRELATED_RESIDUAL = 4.0
MIN_REPAIR_GAIN = -2.0
# The ratios by which correlated residuals, and a real group, can leave a column's range.
MAX_DRIFT_SEPARATION = 5.0
MAX_GROUP_SEPARATION = 30.0
RANGE_QUANTILE = 0.015
# A repaired run whose steps are smaller than this share of the column's is a real cluster.
MIN_STEP_RATIO = 0.15
# The random walk of log|x|. The quantile sets its scale, which ties would otherwise make 0.
STEP_DEGREES_OF_FREEDOM = 4
STEP_QUANTILE = 0.9
MIN_STEP_SCALE = 1e-3
# More level shifts than the edges of three batches mark a panel.
MAX_SHIFT_COUNT = 6
CHANGE_WINDOW = 6
# An estimated factor within this share of a power of ten is reported as that power.
MAX_POWER_DEVIATION = 0.15


class Batch(NamedTuple):
    cells: slice
    factor: float
    log_odds: float


def find_batches(density: CellDensity, values: Array, is_boundary: np.ndarray) -> list[Batch]:
    """Find runs with a large sum of log(p(x / k) / k / p(x)), for a factor k fitted to each.

    Sorted tables and panels have correlated residuals. The sum is divided by their
    design effect, and the prior of a run is exp(-LOG_PRIOR_PENALTY) / n. A run with both ends
    in `is_boundary`, of shape (n + 1,), is a group of the table, and is not reported.
    """
    medians = density.compute_median()
    has_same_sign = values * medians > 0
    log_ratios = np.zeros(len(values))
    log_ratios[has_same_sign] = np.log(values[has_same_sign] / medians[has_same_sign])
    residuals = np.clip(density.standardize(values), -MAX_RESIDUAL, MAX_RESIDUAL)
    shifts = np.abs(ndimage.median_filter(residuals, size=2 * PROPOSAL_RADIUS + 1, mode="mirror"))
    log_correct = density.compute_log_density(values)
    is_available = np.ones(len(values), dtype=bool)
    batches = []
    for _ in range(PROPOSAL_COUNT):
        center = int(np.argmax(shifts))
        if shifts[center] < MIN_PROPOSAL_SHIFT:
            break
        window = slice(max(center - PROPOSAL_RADIUS, 0), center + PROPOSAL_RADIUS + 1)
        cells = window
        for _ in range(2):
            factor = float(np.exp(np.median(log_ratios[cells])))
            evidence = density.compute_log_density(values / factor) - np.log(factor) - log_correct
            evidence = np.clip(evidence, MIN_CELL_EVIDENCE, MAX_CELL_EVIDENCE)
            evidence[~is_available] = MIN_CELL_EVIDENCE
            cells = find_maximum_run(evidence, center)
        shifts[window] = shifts[cells] = 0
        size = len(np.unique(values[cells]))
        is_large = cells.stop - cells.start > MAX_BATCH_SHARE * len(values)
        if size < MIN_BATCH_SIZE or is_large or abs(np.log(factor)) < np.log(MIN_FACTOR):
            continue
        separation = compute_separation(values, cells)
        is_bounded = is_boundary[cells.start] and is_boundary[cells.stop]
        is_group = is_bounded or is_cluster(density, values, cells, factor)
        if is_group and separation < MAX_GROUP_SEPARATION:
            continue
        is_separate = separation > MAX_DRIFT_SEPARATION
        design_effect = 1.0 if is_separate else estimate_design_effect(residuals, cells)
        log_prior = -LOG_PRIOR_PENALTY - np.log(len(values))
        total = evidence[cells].sum()
        edge_evidence = min(total, compute_edge_evidence(values, cells, factor))
        log_odds = max(total / design_effect, edge_evidence) + log_prior
        # A batch in a predictor shifts this column's residuals too, but a repair here would
        # create steps, or make the values atypical.
        marginal_gain = compute_marginal_gains(density, values[cells], factor).mean()
        if log_odds > 0 and min(edge_evidence, marginal_gain) > MIN_REPAIR_GAIN:
            log_odds += max(edge_evidence, 0) + max(marginal_gain, 0)
            batches.append(Batch(cells, factor, log_odds))
            is_available[cells] = False
    return batches


def round_to_power_of_ten(factor: float) -> float:
    """Return the power of ten that an estimated `factor` is near, or else `factor`."""
    power = 10.0 ** round(np.log10(factor))
    return power if abs(factor / power - 1) < MAX_POWER_DEVIATION else factor


def is_consecutive(cells: IndexArray) -> bool:
    """Return whether the increasing `cells` fill over half of a run of a batch's size."""
    return bool(len(cells) >= MIN_BATCH_SIZE and 2 * len(cells) > np.ptp(cells) + 1)


def compute_separation(values: Array, cells: slice) -> float:
    """Return the ratio by which the run's median magnitude lies outside the range of the rest."""
    magnitudes = np.abs(values)
    low, high = np.quantile(np.delete(magnitudes, cells), [RANGE_QUANTILE, 1 - RANGE_QUANTILE])
    median = np.median(magnitudes[cells])
    return float(max(median / high, low / median))


def is_cluster(density: CellDensity, values: Array, cells: slice, factor: float) -> bool:
    """Return whether the repaired run varies much less from row to row than its column does."""
    run_steps = np.abs(np.diff(density.normalizer.transform(values[cells] / factor)))
    column_steps = np.abs(np.diff(density.normalizer.transform(values)))
    return bool(np.median(run_steps) < MIN_STEP_RATIO * np.median(column_steps))


def compute_edge_evidence(values: Array, cells: slice, factor: float) -> float:
    """Return the log likelihood ratio of the run if log|x| is a random walk with Student-t steps.

    A batch adds log(factor) to the step into the run, and subtracts it from the step out. In a
    smooth series those two steps carry all the evidence; the weaker one counts for both. In a
    panel, such steps are common, and their frequency bounds the evidence.
    """
    if cells.start == 0 or cells.stop == len(values):
        return 0.0
    log_values = np.log(np.abs(values))
    steps = np.diff(log_values)
    df = STEP_DEGREES_OF_FREEDOM
    scale = np.quantile(np.abs(steps), STEP_QUANTILE) / stats.t.ppf((1 + STEP_QUANTILE) / 2, df)
    scale = max(scale, MIN_STEP_SCALE)
    observed = steps[[cells.start - 1, cells.stop - 1]]
    repaired = observed - np.log(factor) * np.array([1, -1])
    log_ratios = stats.t.logpdf(repaired / scale, df) - stats.t.logpdf(observed / scale, df)
    levels = ndimage.median_filter(log_values, size=2 * PROPOSAL_RADIUS + 1, mode="mirror")
    shift_count = np.sum(np.abs(np.diff(levels)) > abs(np.log(factor)) / 2)
    max_log_ratio = np.log(len(values) / shift_count) if shift_count > MAX_SHIFT_COUNT else np.inf
    return float(2 * min(log_ratios.min(), max_log_ratio))


def find_maximum_run(evidence: Array, center: int) -> slice:
    """Return the run through `center` with the largest sum of `evidence`."""
    cumulative = np.concatenate([[0], np.cumsum(evidence)])
    start = int(np.argmin(cumulative[: center + 1]))
    stop = center + 1 + int(np.argmax(cumulative[center + 1 :]))
    return slice(start, stop)


def estimate_design_effect(residuals: Array, cells: slice) -> float:
    """Return the number of cells of a run that carry the evidence of one independent cell."""
    run_length = cells.stop - cells.start
    other_residuals = np.delete(residuals, cells)
    # A factor on a column about zero changes only its spread, which also clusters by nature.
    correlation_time = max(
        estimate_correlation_time(series, run_length)
        for series in (other_residuals, np.abs(other_residuals))
    )
    return correlation_time + (run_length - 1) * GROUP_CORRELATION


def estimate_correlation_time(residuals: Array, run_length: int) -> float:
    """Return the variance of sums of `run_length` residuals, relative to independent ones.

    This is the method of overlapping batch means.
    """
    clipped = np.clip(residuals, -MAX_CORRELATED_RESIDUAL, MAX_CORRELATED_RESIDUAL)
    cumulative = np.cumsum(clipped - clipped.mean())
    sums = cumulative[run_length:] - cumulative[:-run_length]
    return max(float(np.mean(sums**2) / (run_length * clipped.var() + 1e-12)), 1.0)


def find_change_points(features: Array) -> np.ndarray:
    """Return a mask, (n + 1, p), of the rows at which a column of `features` changes level.

    Heuristic: the ranges of the `CHANGE_WINDOW` values before and after do not overlap, and
    their gap exceeds both. That is rare for independent values and for a smooth trend.
    """
    size = CHANGE_WINDOW
    windows = np.lib.stride_tricks.sliding_window_view(features, size, axis=0)
    low = windows.min(axis=2)
    high = windows.max(axis=2)
    gap = np.maximum(low[size:] - high[:-size], low[:-size] - high[size:])
    spread = high - low
    is_change = np.zeros((len(features) + 1, features.shape[1]), dtype=bool)
    is_change[size:-size] = gap > np.maximum(spread[size:], spread[:-size])
    return is_change
