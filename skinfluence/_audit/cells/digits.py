"""Evidence from the number of decimals.

A column is usually recorded on a grid, such as integers or tenths. A value that was multiplied
by 2.54, or that comes from another column, leaves that grid unless it is rounded again.
"""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array, IndexArray
from .density import CellDensity
from .mixture import DECIMAL_FACTORS, MIN_FACTOR

# Two roundings to single precision, of a value and of the reference that defines a factor.
RELATIVE_TOLERANCE = 1.3e-7
MAX_DECIMAL_COUNT = 7
# Up to this many grid steps, a value is on a grid by chance with a probability under 3%.
MAX_STEP_COUNT = 100_000
# These bound the cost of the search for a factor.
MAX_FACTOR_COUNT = 2
REFERENCE_COUNT = 4
SAMPLE_SIZE = 12
MAX_CANDIDATE_COUNT = 64
# Heuristics, chosen on the development tables of benchmarks/feature_issues.py.
MIN_GRID_SHARE = 0.75
# Arithmetic in single precision leaves values such as 21.10001, which count as on the grid.
MAX_NOISE_RATIO = 10.0
# The log likelihood ratio of a factor's matches against chance, less the cost of the search.
MIN_GRID_SCORE = 2.0
MIN_DISTINCT_COUNT = 3
MAX_CELL_EVIDENCE = 5.0
MIN_EVIDENCE = 2.0
# Halves and tenths also come from finer recording, so a factor 1 / integer needs more evidence.
MIN_FRACTION_DENOMINATOR = 10
MIN_FRACTION_EVIDENCE = 15.0


class Grid(NamedTuple):
    """A column's values in `steps` of its grid, and the candidate `factors` of those off it."""

    steps: Array
    is_off_grid: np.ndarray
    factors: list[float]


class RescaledGroup(NamedTuple):
    """Cells that return to the grid of their column when divided by `factor`."""

    cells: IndexArray
    factor: float
    log_odds: float


def is_integer(values: Array | float) -> np.ndarray:
    return np.abs(values - np.round(values)) <= RELATIVE_TOLERANCE * np.abs(values)


def count_decimals(values: Array) -> IndexArray:
    """Return the number of decimals of each value, up to `MAX_DECIMAL_COUNT`."""
    counts = np.full(values.shape, MAX_DECIMAL_COUNT)
    for count in reversed(range(MAX_DECIMAL_COUNT)):
        counts[is_integer(values * 10**count)] = count
    return counts


def estimate_decimal_log_shares(decimal_counts: IndexArray) -> Array:
    """Return the log probability of each number of decimals, with add-one smoothing."""
    counts = np.bincount(decimal_counts, minlength=MAX_DECIMAL_COUNT + 1) + 1
    return np.log(counts / counts.sum())


def fit_grid(values: Array) -> Grid:
    """Find the decimal grid that holds most `values`, and the factors that suit the others."""
    for decimal_count in range(MAX_DECIMAL_COUNT):
        steps = values * 10**decimal_count
        noise = MAX_NOISE_RATIO * RELATIVE_TOLERANCE * np.abs(steps)
        is_off_grid = np.abs(steps - np.round(steps)) > noise
        # In single precision, a large value is on every fine grid.
        is_resolved = np.abs(steps) <= MAX_STEP_COUNT
        if is_off_grid[is_resolved].sum() <= (1 - MIN_GRID_SHARE) * is_resolved.sum():
            break
    levels = np.unique(np.abs(steps[is_off_grid]))
    grid = Grid(steps, is_off_grid, [])
    if np.mean(is_resolved & ~is_off_grid) <= 0.5:
        return grid
    max_step_count = min(np.abs(steps[~is_off_grid]).max(), MAX_STEP_COUNT)
    while len(levels) >= MIN_DISTINCT_COUNT and len(grid.factors) < MAX_FACTOR_COUNT:
        sample = levels[np.linspace(0, len(levels) - 1, min(len(levels), SAMPLE_SIZE)).astype(int)]
        factor = find_grid_factor(sample, max_step_count)
        if factor is None:
            break
        grid.factors.append(factor)
        levels = levels[~is_integer(levels / factor)]
    return grid


def find_grid_factor(sample: Array, max_step_count: float) -> float | None:
    """Return the largest k that makes more of `sample` / k integers than chance does, or None.

    One value, the reference, is k times an integer, so the candidates are the reference over
    each integer. Without a fit, the values just have more decimals, and k is a power of ten.
    """
    finer_steps = 10.0 ** -count_decimals(sample)
    multiples = np.arange(1, max_step_count + 1)
    best_score, best_factor = MIN_GRID_SCORE, None
    for reference in sample[:: max(len(sample) // REFERENCE_COUNT, 1)]:
        # The prior is 1 / multiple, and 1 / 2 that each value has this factor.
        scores = -np.log(multiples) - len(sample) * np.log(2)
        match_counts = np.ones(len(multiples))
        is_other = sample != reference
        for value, finer_step in zip(sample[is_other], finer_steps[is_other], strict=True):
            quotients = multiples * (value / reference)
            matches = np.flatnonzero(is_integer(quotients))
            chances = quotients[matches] * max(2 * RELATIVE_TOLERANCE, finer_step / value)
            scores[matches] -= np.log(np.minimum(chances, 1))
            match_counts[matches] += 1
        scores[match_counts < max(MIN_DISTINCT_COUNT, len(sample) / 3)] = -np.inf
        if len(scores) > 0 and scores.max() > best_score:
            best_score, best_factor = scores.max(), reference / multiples[scores.argmax()]
    typical_step = float(np.quantile(finer_steps, 0.25, method="lower"))
    if best_factor is None and np.isclose(typical_step, DECIMAL_FACTORS).any():
        return typical_step
    return best_factor


def find_rescaled_group(
    density: CellDensity, values: Array, grid: Grid, grid_factor: float
) -> RescaledGroup | None:
    """Find off-grid cells that one factor returns to the grid and makes more probable.

    The digits show that the cells share a conversion, and the density that it was wrong.
    """
    members = np.flatnonzero(grid.is_off_grid & is_integer(grid.steps / grid_factor))
    # Equal values are not independent evidence.
    distinct = members[np.unique(values[members], return_index=True)[1]]
    log_correct = density.compute_log_density(values)
    # If the original values were all even, half of `grid_factor` is the true factor.
    factors = grid_factor / np.arange(1, MAX_CANDIDATE_COUNT + 1)[:, None]
    log_repaired = density.select_cells(distinct).compute_log_density(values[distinct] / factors)
    gains = log_repaired - np.log(factors) - log_correct[distinct]
    best = np.argmax(gains.sum(axis=1))
    factor = float(factors[best, 0])
    evidence = float(np.clip(gains[best], -MAX_CELL_EVIDENCE, MAX_CELL_EVIDENCE).sum())
    if evidence < MIN_EVIDENCE or abs(np.log(factor)) < np.log(MIN_FACTOR):
        return None
    if is_integer(1 / grid_factor) and not is_distinct_from_finer_recording(
        values, members, grid_factor, evidence
    ):
        return None
    # A product can land on the grid, as 5 * 2.2 does. Its probability is p(x / k) per step.
    log_ratios = density.compute_log_density(values / factor) - log_correct
    is_probable = log_ratios + np.log(len(members) / len(values)) > 0
    coincident = np.flatnonzero(is_probable & is_integer(grid.steps / factor))
    return RescaledGroup(np.union1d(members, coincident), factor, evidence)


def is_distinct_from_finer_recording(
    values: Array, members: IndexArray, factor: float, evidence: float
) -> bool:
    """Rule out a fixed number of significant digits, which gives all small values more decimals."""
    if round(1 / factor) < MIN_FRACTION_DENOMINATOR or evidence < MIN_FRACTION_EVIDENCE:
        return False
    small_count = np.sum(np.abs(values) <= np.abs(values[members]).max())
    return bool(len(members) < MIN_GRID_SHARE * small_count)
