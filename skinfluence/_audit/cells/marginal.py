"""The marginal distribution of a numeric column."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from ..._utils.typing import Array

# Heuristics, chosen on the development tables of benchmarks/feature_issues.py.
MIN_LEVEL_COUNT = 10
MIN_VALUE_COUNT = 20
POINT_MASS_SHARE = 0.05
MIN_CLUSTER_GAP = 3.0
MIN_MAIN_SHARE = 0.8


@dataclass(frozen=True)
class Normalizer:
    """The increasing map t(x) = (asinh((x - center) / width) - location) / scale.

    It is Johnson's S_U family, which runs from linear to logarithmic as `width` decreases.
    `resolution` is the typical difference between adjacent values of x.
    """

    center: float
    width: float
    location: float
    scale: float
    resolution: float

    def transform(self, values: Array) -> Array:
        return (np.arcsinh((values - self.center) / self.width) - self.location) / self.scale

    def inverse_transform(self, normalized: Array) -> Array:
        argument = np.clip(normalized * self.scale + self.location, -100, 100)
        return self.center + self.width * np.sinh(argument)

    def compute_derivative(self, values: Array) -> Array:
        return 1 / (self.scale * np.hypot(values - self.center, self.width))


def find_scored_mask(values: Array) -> np.ndarray:
    """Return the mask of the cells that a continuous density describes.

    It excludes zeros, point masses at the extremes such as top-coding, and discrete columns.
    """
    is_scored = ~np.isnan(values) & (values != 0)
    levels, counts = np.unique(values[is_scored], return_counts=True)
    if len(levels) < MIN_LEVEL_COUNT:
        return np.zeros(len(values), dtype=bool)
    for index, adjacent in ((0, 1), (-1, -2)):
        is_frequent = counts[index] > max(4, POINT_MASS_SHARE * counts.sum())
        if is_frequent and counts[index] > 3 * counts[adjacent]:
            is_scored &= values != levels[index]
    if is_scored.sum() < MIN_VALUE_COUNT:
        is_scored[:] = False
    return is_scored


def select_main_cluster(values: Array) -> Array:
    """Drop a minority that a wide gap in magnitude separates from the other nonzero `values`.

    Otherwise a frequent unit error would shape the normalizer, and look typical.
    """
    magnitudes = np.sort(np.abs(values))
    cluster_ids = np.cumsum(np.r_[0, magnitudes[1:] > MIN_CLUSTER_GAP * magnitudes[:-1]])
    main = magnitudes[cluster_ids == np.bincount(cluster_ids).argmax()]
    if len(main) < MIN_MAIN_SHARE * len(values) or len(np.unique(main)) < MIN_LEVEL_COUNT:
        return values
    return values[(np.abs(values) >= main[0]) & (np.abs(values) <= main[-1])]


def fit_normalizer(values: Array) -> Normalizer:
    """Choose the map whose quantiles from 4% to 96% correlate best with the normal ones.

    `values` has at least two distinct entries, and no NaN or zero.
    """
    values = select_main_cluster(values)
    levels = np.unique(values)
    resolution = float(np.median(np.diff(levels)))
    probabilities = np.linspace(0.04, 0.96, 47)
    quantiles = np.quantile(values, probabilities)
    if quantiles[0] == quantiles[-1]:
        quantiles = np.quantile(levels, probabilities)
    normal_quantiles = stats.norm.ppf(probabilities)
    widths = np.ptp(quantiles) * np.logspace(0.5, -4, 19)
    centers = [0.0] if quantiles[0] >= 0 else [0.0, float(np.median(quantiles))]
    candidates = [(center, width) for width in widths for center in centers]
    mapped = np.array([np.arcsinh((quantiles - center) / width) for center, width in candidates])
    slopes = (mapped - mapped.mean(axis=1, keepdims=True)) @ normal_quantiles
    correlations = slopes / (mapped.std(axis=1) * normal_quantiles.std() * len(quantiles))
    # Of the maps that fit almost equally well, take the most nearly linear.
    best = int(np.argmax(1 - correlations <= 1.1 * (1 - correlations.max()) + 1e-9))
    center, width = candidates[best]
    scale = mapped[best].std() / normal_quantiles.std()
    return Normalizer(center, width, mapped[best].mean(), scale, resolution)
