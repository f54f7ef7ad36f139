"""The density of a correct cell, given its row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special, stats

from ..._utils.typing import Array
from .marginal import Normalizer

DEGREES_OF_FREEDOM_GRID = np.array([1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0])
SCALE_GRID = np.geomspace(0.3, 3, 21)


@dataclass(frozen=True)
class CellDensity:
    """p(x) = student((t(x) - mean) / scale) t'(x) / scale, where t is the normalizer.

    `mean` and `scale` have one entry for each scored cell of a column. `scale` is at least
    `min_scale`, which accounts for rounding.
    """

    normalizer: Normalizer
    mean: Array
    scale: Array
    min_scale: Array
    degrees_of_freedom: float = 4.0

    def select_cells(self, cells: Any) -> "CellDensity":
        return replace(
            self, mean=self.mean[cells], scale=self.scale[cells], min_scale=self.min_scale[cells]
        )

    def standardize(self, values: Array) -> Array:
        return (self.normalizer.transform(values) - self.mean) / self.scale

    def compute_log_density(self, values: Array) -> Array:
        df = self.degrees_of_freedom
        log_constant = -special.betaln(0.5, df / 2) - np.log(df) / 2
        log_kernel = -(df + 1) / 2 * np.log1p(self.standardize(values) ** 2 / df)
        jacobian = self.normalizer.compute_derivative(values) / self.scale
        return log_constant + log_kernel + np.log(jacobian)

    def compute_median(self) -> Array:
        return self.normalizer.inverse_transform(self.mean)


def create_density(normalizer: Normalizer, values: Array, mean: Array, scale: Array) -> CellDensity:
    """Center and rescale a prediction by the quantiles of its residuals."""
    residuals = (normalizer.transform(values) - mean) / scale
    offset = np.median(residuals)
    mean = mean + offset * np.minimum(scale, np.median(scale))
    spread = np.quantile(np.abs(residuals - offset), 0.8) / stats.t.ppf(0.9, 4)
    derivative = normalizer.compute_derivative(normalizer.inverse_transform(mean))
    min_scale = np.clip(normalizer.resolution * derivative / 2, 0.01, 1)
    return CellDensity(normalizer, mean, np.maximum(scale * spread, min_scale), min_scale)


def fit_tail(density: CellDensity, values: Array, weights: Array) -> CellDensity:
    """Fit the degrees of freedom and a common scale by weighted likelihood, on a grid."""
    magnitudes = np.clip(np.abs(density.standardize(values)), 0.3, 1e4)
    counts, edges = np.histogram(np.log(magnitudes), bins=80, weights=weights)
    centers = np.exp((edges[1:] + edges[:-1]) / 2)
    log_densities = stats.t.logpdf(
        centers, DEGREES_OF_FREEDOM_GRID[:, None, None], scale=SCALE_GRID[:, None]
    )
    likelihoods = log_densities @ counts
    df_index, scale_index = np.unravel_index(np.argmax(likelihoods), likelihoods.shape)
    scale = np.maximum(density.scale * SCALE_GRID[scale_index], density.min_scale)
    return replace(density, scale=scale, degrees_of_freedom=DEGREES_OF_FREEDOM_GRID[df_index])
