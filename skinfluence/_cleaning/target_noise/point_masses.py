"""Detect discreteness in a numeric target: its resolution, censoring, inflation and sentinels."""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array

# The smallest resolution, as a fraction of the distinct values' median absolute deviation.
_MIN_RELATIVE_RESOLUTION = 1e-4
# The relative tolerance for an integer that was computed in float32.
_INTEGER_RTOL = 3e-7
# The minimum number of rows in a point mass (a heuristic).
_MIN_POINT_MASS_ROWS = 5
# The most frequent value counts as inflated if at least this fraction of the rows have it (a
# heuristic).
_MIN_INFLATED_FRACTION = 0.1
# A point mass far from all other values counts as a sentinel for "missing", unless at least this
# fraction of the rows have it (a heuristic).
_MAX_SENTINEL_FRACTION = 0.25


class PointMasses(NamedTuple):
    """Boolean masks, (n,), of the rows at a value that many rows share."""

    # The minimum and the maximum, which represent all values beyond them.
    is_left_censored: Array
    is_right_censored: Array
    # A value with a probability mass of its own, such as zero claims.
    is_inflated: Array
    # A candidate for any of those three that is more likely a code for "missing".
    is_sentinel: Array


def estimate_target_resolution(y: Array, weights: Array) -> Array:
    """Estimate the resolution to which each target is recorded, (n,).

    It is the smallest spacing between distinct values. If most of `y` are integers, it is at least
    1. Otherwise, if most of ``y · weights`` are, `y` is a rate and it is at least ``1 / weights``.
    """
    values = np.unique(y)
    scale = np.median(np.abs(values - np.median(values))) or np.abs(y).max() or 1.0
    # Every value is a multiple of the resolution. With few distinct values, the smallest spacing
    # may be the distance to an outlier.
    max_resolution = np.abs(values[values != 0]).min(initial=scale)
    min_spacing = np.diff(values).min(
        initial=max_resolution if len(values) < _MIN_POINT_MASS_ROWS else scale
    )
    resolution = np.full(len(y), max(min_spacing, _MIN_RELATIVE_RESOLUTION * scale))
    for exposure in (np.ones(len(y)), weights):
        counts = (y * exposure)[y != 0]
        is_integer = np.abs(counts - np.round(counts)) < _INTEGER_RTOL * np.abs(counts)
        # A majority is sufficient, since wrong targets can have any value.
        if 2 * is_integer.sum() > len(counts):
            return np.maximum(resolution, 1 / exposure)
    return resolution


def find_point_masses(y: Array) -> PointMasses:
    """Test the minimum, the maximum and the mode of `y`, (n,), for point masses.

    A point mass is a sentinel if it is neither frequent nor near the range of the other values.
    """
    values, counts = np.unique(y, return_counts=True)
    min_spacing = np.diff(values).min(initial=np.inf)
    masks = np.zeros((3, len(y)), bool)
    is_sentinel = np.zeros(len(y), bool)
    # Each candidate's index into `values`, and the minimum fraction of the rows that it needs.
    candidates = [(0, 0.0), (-1, 0.0), (int(counts.argmax()), _MIN_INFLATED_FRACTION)]
    for mask, (value_index, min_fraction) in zip(masks, candidates, strict=True):
        if not max(_MIN_POINT_MASS_ROWS, min_fraction * len(y)) <= counts[value_index] < len(y):
            continue
        if values[value_index] != 0 and len(y) - counts[value_index] < _MIN_POINT_MASS_ROWS:
            # The target is constant except in a few rows, so there is no distribution to censor.
            continue
        is_at_value = y == values[value_index]
        if counts[value_index] >= _MAX_SENTINEL_FRACTION * len(y) or _is_near_value_range(
            values[value_index], y[~is_at_value], min_spacing
        ):
            mask[is_at_value] = True
        else:
            is_sentinel[is_at_value] = True
    return PointMasses(masks[0], masks[1], masks[2], is_sentinel)


def _is_near_value_range(value: float, other_values: Array, min_spacing: float) -> bool:
    """Return True if `value` is within a margin of the 2% to 98% range of `other_values`.

    The margin is half their interdecile range, and at least `min_spacing`.
    """
    lower_end, first_decile, last_decile, upper_end = np.quantile(
        other_values, [0.02, 0.1, 0.9, 0.98]
    )
    margin = max((last_decile - first_decile) / 2, 1.01 * min_spacing)
    return bool(lower_end - margin <= value <= upper_end + margin)
