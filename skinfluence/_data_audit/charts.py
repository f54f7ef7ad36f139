"""The data of a report's charts. Its template draws them, and escapes their text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._utils.typing import Array, IndexArray

# The most points of either colour, which bounds the size of the file.
_MAX_POINT_COUNT = 400
# A tick is drawn at a plotted value within this percentage of the plot's height from its target
# position. With targets 25% apart, the tick labels cannot overlap.
_TICK_COUNT = 5
_MAX_TICK_OFFSET = 8


class BarChart(NamedTuple):
    title: str
    # The name, the length and the printed value of each bar.
    bars: Sequence[tuple[str, float, str]]


class ScatterChart(NamedTuple):
    """Values by row. Coordinates are percentages of the plot, from its left and top edges."""

    title: str
    other_points: list[list[float]]
    flagged_points: list[list[float]]
    # The vertical coordinate and the value of each tick.
    ticks: list[tuple[float, float]]


Chart = BarChart | ScatterChart


def build_scatter_chart(title: str, column: Array, flagged: IndexArray) -> ScatterChart | None:
    """Plot evenly spaced samples of the `flagged` rows and of the others; None if they are equal.

    The vertical axis is ``asinh((value − median) / scale)``: linear among the usual values, and
    logarithmic beyond them, so that a code such as 99999 does not flatten the plot.
    """
    row_count = len(column)
    others = sample_evenly(np.setdiff1d(np.arange(row_count), flagged), _MAX_POINT_COUNT)
    positions = np.concatenate([others, sample_evenly(flagged, _MAX_POINT_COUNT)])
    values = column[positions]
    is_finite = np.isfinite(values)
    is_flagged = (np.arange(len(positions)) >= len(others))[is_finite]
    positions, values = positions[is_finite], values[is_finite]
    if len(np.unique(values)) < 2:
        return None
    median = np.median(values)
    deviations = np.abs(values - median)
    heights = np.arcsinh((values - median) / np.median(deviations[deviations > 0]))
    tops = 100 * (heights.max() - heights) / np.ptp(heights)
    points = np.column_stack([100 * positions / (row_count - 1), tops]).round(1)
    # Each tick is a plotted value, so it needs no rounding. A gap in the values has no tick.
    ticks: list[tuple[float, float]] = []
    for target in np.linspace(0, 100, _TICK_COUNT):
        index = np.abs(tops - target).argmin()
        if abs(tops[index] - target) < _MAX_TICK_OFFSET:
            ticks.append((round(tops[index], 1), values[index]))
    return ScatterChart(title, points[~is_flagged].tolist(), points[is_flagged].tolist(), ticks)


def sample_evenly(positions: IndexArray, max_count: int) -> IndexArray:
    count = min(len(positions), max_count)
    return positions[np.linspace(0, len(positions) - 1, count).astype(int)]
