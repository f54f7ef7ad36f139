"""The odds that a cell is wrong, from a mixture of error models.

With p the density of a correct cell given its row, an observed x has the density

    p(x) + sum_t w_t h_t(x) + sum_k pi_k p(x / k) / k + pi_gross g(x) + pi_misplaced m(x)

where h_t is a one-sided tail of correct values, k is a factor, g is a Cauchy density of the
normalized value, and m is the marginal. The odds are the ratio of the last three terms to
the first two. Outliers that thin out gradually raise w, and a cluster at one ratio raises pi.
The priors are heuristics, chosen on the development tables of benchmarks/feature_issues.py.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._utils.typing import Array
from .component_selection import OutlierSample, fit_errors_and_tails
from .density import CellDensity, fit_tail

DECIMAL_FACTORS = np.array([10, 100, 1000, 0.1, 0.01, 0.001])
DECIMAL_PRIOR = 2e-5
GROSS_PRIOR = 1e-4
MISPLACED_PRIOR = 1e-4
MIN_FACTOR = 1.5
MIN_RESIDUAL = 2.5
PROPOSAL_COUNT = 4
GROSS_SCALE = 5.0
MAX_LOG_RATIO = 200.0
TAIL_WIDTHS = np.array([1.0, 3.0])
RESIDUAL_TAIL_WIDTH = 2.5


class CellScores(NamedTuple):
    """For each cell, the log odds of an error and the likeliest factor, or NaN for none."""

    log_odds: Array
    factor: Array
    density: CellDensity


def score_cells(density: CellDensity, values: Array) -> CellScores:
    """Alternate between scoring the cells and fitting the tail to the probably correct ones."""
    for _ in range(2):
        scores = compute_scores(density, values)
        density = fit_tail(density, values, special.expit(-scores.log_odds))
    return compute_scores(density, values)


def compute_scores(density: CellDensity, values: Array) -> CellScores:
    """Evaluate the mixture on the outlying cells; all others get log odds of minus infinity."""
    scores = CellScores(np.full(len(values), -np.inf), np.full(len(values), np.nan), density)
    cells = np.flatnonzero(np.abs(density.standardize(values)) > MIN_RESIDUAL)
    if len(cells) == 0:
        return scores
    outliers = values[cells]
    density = density.select_cells(cells)
    factors = np.concatenate([DECIMAL_FACTORS, propose_factors(density, outliers)])[:, None]
    error_ratios, tail_ratios = compute_density_ratios(density, outliers, factors)
    base_priors = np.zeros((len(error_ratios), 1))
    base_priors[: len(DECIMAL_FACTORS)] = DECIMAL_PRIOR
    base_priors[-2:, 0] = MISPLACED_PRIOR, GROSS_PRIOR
    error_odds = base_priors * error_ratios

    # Equal or adjacent outliers are not independent: they may be a point mass or a group.
    tie_counts = count_equal_values(outliers)
    run_lengths = count_equal_values(cells - np.arange(len(cells)))
    sample = OutlierSample(
        fixed_odds=1 + error_odds.sum(axis=0),
        weights=1 / tie_counts,
        evidence_weights=1 / np.maximum(tie_counts, np.sqrt(run_lengths)),
        cell_count=len(values),
    )
    candidates = select_plausible_factors(density, outliers, factors, error_ratios)
    candidates.append(len(factors))
    fitted_odds, tail_odds = fit_errors_and_tails(sample, error_ratios, tail_ratios, candidates)
    error_odds += fitted_odds

    odds = error_odds.sum(axis=0) / (1 + tail_odds) / tie_counts
    scores.log_odds[cells] = np.log(odds + 1e-300)
    likeliest = error_odds.argmax(axis=0)
    has_factor = likeliest < len(factors)
    scores.factor[cells[has_factor]] = factors[likeliest[has_factor], 0]
    return scores


def count_equal_values(values: np.ndarray) -> np.ndarray:
    _, level_indices, level_counts = np.unique(values, return_inverse=True, return_counts=True)
    return level_counts[level_indices]


def compute_log_marginal(density: CellDensity, values: Array) -> Array:
    """Return log m(x), for which the normalized value is standard normal."""
    normalized = density.normalizer.transform(values)
    jacobian = density.normalizer.compute_derivative(values)
    return np.log(jacobian / np.sqrt(2 * np.pi)) - normalized**2 / 2


def compute_marginal_gains(density: CellDensity, values: Array, factors: Array | float) -> Array:
    """Return log(m(x / k) / k / m(x)), clipped because m has lighter tails than real data."""
    log_repaired = compute_log_marginal(density, values / factors) - np.log(factors)
    return np.clip(log_repaired - compute_log_marginal(density, values), -5, 5)


def compute_density_ratios(
    density: CellDensity, outliers: Array, factors: Array
) -> tuple[Array, Array]:
    """Return the densities of the errors (each factor, m, g) and of the tails, over p(x)."""
    log_correct = density.compute_log_density(outliers)
    log_scaled = density.compute_log_density(outliers / factors) - np.log(factors)
    normalized = density.normalizer.transform(outliers)
    cauchy = GROSS_SCALE / np.pi / (GROSS_SCALE**2 + normalized**2)
    log_gross = np.log(cauchy * density.normalizer.compute_derivative(outliers))
    log_errors = np.vstack([log_scaled, compute_log_marginal(density, outliers), log_gross])
    log_tails = compute_log_tail_densities(density, outliers)
    error_ratios = np.exp(np.minimum(log_errors - log_correct, MAX_LOG_RATIO))
    tail_ratios = np.exp(np.minimum(log_tails - log_correct, MAX_LOG_RATIO))
    return error_ratios, tail_ratios


def select_plausible_factors(
    density: CellDensity, outliers: Array, factors: Array, ratios: Array
) -> list[int]:
    """Return the factors that suit at least 3 outliers and do not make them atypical.

    On average, the repair of a true error raises the marginal density. If it lowers that
    density, the prediction is at fault and the values are not.
    """
    gains = compute_marginal_gains(density, outliers, factors)
    is_suited = ratios[: len(factors)] > 10
    is_plausible = np.sum(gains, axis=1, where=is_suited) > -2
    return np.flatnonzero(is_plausible & (is_suited.sum(axis=1) >= 3)).tolist()


def propose_factors(density: CellDensity, outliers: Array) -> Array:
    """Return the centers of the densest clusters of outlier / predicted, on a log scale."""
    medians = density.compute_median()
    has_same_sign = outliers * medians > 0
    log_ratios = np.sort(np.log(outliers[has_same_sign] / medians[has_same_sign]))
    log_ratios = log_ratios[np.abs(log_ratios) > np.log(MIN_FACTOR)]
    log_factors: list[float] = []
    while len(log_ratios) >= 3 and len(log_factors) < PROPOSAL_COUNT:
        ends = np.searchsorted(log_ratios, log_ratios + 0.7)
        start = int(np.argmax(ends - np.arange(len(ends))))
        log_factors.append(float(np.median(log_ratios[start : ends[start]])))
        log_ratios = np.delete(log_ratios, slice(start, ends[start]))
    return np.exp(log_factors)


def compute_log_tail_densities(density: CellDensity, outliers: Array) -> Array:
    """Return log h_t(x), of shape (n_tails, n_outliers).

    On each side, log(x / predicted) is exponential, with each mean in `TAIL_WIDTHS`; a value
    whose sign differs from that of its prediction has density 0 there. In two more tails, the
    excess of the standardized residual over `MIN_RESIDUAL` is exponential.
    """
    medians = density.compute_median()
    has_same_sign = outliers * medians > 0
    log_ratios = np.log(np.abs(outliers) / np.maximum(np.abs(medians), 1e-300))
    widths = TAIL_WIDTHS[:, None]
    log_densities = -np.abs(log_ratios) / widths - np.log(widths * np.abs(outliers))
    sides = [has_same_sign & (log_ratios > 0), has_same_sign & (log_ratios < 0)]
    tails = [np.where(side, log_densities, -np.inf) for side in sides]

    residuals = density.standardize(outliers)
    jacobian = density.normalizer.compute_derivative(outliers) / density.scale
    excess = (np.abs(residuals) - MIN_RESIDUAL) / RESIDUAL_TAIL_WIDTH
    log_density = np.log(jacobian / RESIDUAL_TAIL_WIDTH) - excess
    tails += [np.where(side, log_density, -np.inf) for side in (residuals > 0, residuals < 0)]
    return np.vstack(tails)
