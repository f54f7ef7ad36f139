"""Sentinel codes: numbers such as -1 or 9999 that stand for a missing value.

The rules are heuristics on the spelling of a value and on its distance from the others.
"""

import re

import numpy as np

from ..._utils.typing import Array

# Codes are matched at the 7 digits of single precision, which round 99999999 to 1e+08.
CODE_PATTERN = re.compile(r"-?(9+[789](\.9+)?|8{3,}|7{3,}|1e\+\d+)|-9")
# The limits of integer and float types, and the fill values of netCDF and LAS files.
FILL_MAGNITUDES = (
    2**15 - 1,
    2**15,
    2**16 - 1,
    2**31,
    2**32,
    2**63,
    3.402823e38,
    9.96921e36,
    999.25,
)
FILL_CODES = frozenset(f"{magnitude:.7g}" for magnitude in FILL_MAGNITUDES)
MIN_GAP_RATIO = 3.0
MAX_ZERO_SHARE = 0.02


def has_code_pattern(value: float) -> bool:
    text = f"{value:.7g}"
    return CODE_PATTERN.fullmatch(text) is not None or text.lstrip("-") in FILL_CODES


def find_sentinel_mask(values: Array) -> np.ndarray:
    """Return the mask, of shape (n,), of the cells of one column that hold a sentinel code."""
    remaining = values[~np.isnan(values)]
    levels = np.unique(remaining)
    is_extreme = np.zeros(len(levels), dtype=bool)
    is_extreme[:200] = is_extreme[-200:] = True
    candidates = [v for v in levels[is_extreme] if v in (0, -1) or has_code_pattern(v)]
    codes = []
    for code in sorted(candidates, key=abs, reverse=True):
        others = remaining[remaining != code]
        if is_sentinel(code, len(remaining) - len(others), others):
            codes.append(code)
            remaining = others
    return np.isin(values, codes)


def is_sentinel(code: float, count: int, others: Array) -> bool:
    """Decide whether `code`, which occurs `count` times, is detached from the `others`."""
    level_count = len(np.unique(others))
    if len(others) < 10 or level_count < 2:
        return False
    # In a scale that starts at 1, -1 is detached however few levels the scale has.
    if code == -1 and level_count > 2 and others.min() >= 1:
        return True
    if code in (0, -1) and (level_count < 10 or others.min() < code):
        return False
    if code == 0:
        is_rare = count <= MAX_ZERO_SHARE * len(others)
        return is_rare and others.min() > np.median(others) / 4 and is_detached(0.0, -others)
    if code < 0 and others.min() >= 0:
        return True
    oriented = np.sign(code) * others
    magnitude = abs(code)
    if np.mean(oriented > magnitude) > 0.03 or code == -1:
        return False
    is_isolated = not np.any(np.abs(oriented - magnitude) < 0.2 * magnitude)
    if count >= 3 and is_isolated:
        return True
    return oriented.max() < magnitude and is_detached(magnitude, oriented)


def is_detached(value: float, smaller: Array) -> bool:
    """Compare the gap under `value` with the mean excess of the next 5 to 50 values.

    In an exponential tail, the gap under the maximum has the same mean as that excess.
    """
    tail_size = int(np.clip(len(smaller) // 20, 5, 50))
    tail = np.sort(smaller)[-tail_size - 1 :]
    levels = np.unique(smaller)
    mean_excess = max(np.mean(tail[1:] - tail[0]), levels[-1] - levels[-2])
    return bool(value - tail[-1] > MIN_GAP_RATIO * mean_excess)
