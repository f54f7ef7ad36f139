"""Mixing weights of the error components and the tails, by EM and forward selection.

Ratios are densities over that of a correct cell, with shape (n_components, n_outliers).
"""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array

# Heuristics, chosen on the development tables of benchmarks/feature_issues.py.
MAX_COMPONENT_COUNT = 3
# Subtracted from the cells that support a component, so that two outliers cannot create one.
SUPPORT_DISCOUNT = 1.0
# The gain in log likelihood that an error component needs for its weight to be fitted.
MIN_GAIN = 4.0


class OutlierSample(NamedTuple):
    """The outliers among `cell_count` cells; each array has shape (n_outliers,).

    `fixed_odds` sums the components with fixed weights. `weights` apply in EM, and
    `evidence_weights` in the comparison of models.
    """

    fixed_odds: Array
    weights: Array
    evidence_weights: Array
    cell_count: int


def fit_errors_and_tails(
    sample: OutlierSample, error_ratios: Array, tail_ratios: Array, candidates: list[int]
) -> tuple[Array, Array]:
    """Add the `candidates` that improve on the tails; return each error's odds and the tails'."""
    selected: list[int] = []
    odds, likelihood = fit_component_odds(sample, tail_ratios)
    for _ in range(MAX_COMPONENT_COUNT):
        trials = {}
        for index in candidates:
            ratios = np.vstack([tail_ratios, error_ratios[[*selected, index]]])
            trials[index] = fit_component_odds(sample, ratios)
        candidates = [index for index in trials if trials[index][1] > likelihood + MIN_GAIN]
        if not candidates:
            break
        best = max(candidates, key=lambda index: trials[index][1])
        candidates.remove(best)
        selected.append(best)
        odds, likelihood = trials[best]
    error_odds = np.zeros_like(error_ratios)
    error_odds[selected] = odds[len(tail_ratios) :]
    return error_odds, odds[: len(tail_ratios)].sum(axis=0)


def fit_component_odds(sample: OutlierSample, ratios: Array) -> tuple[Array, float]:
    """Fit the mixing weights by EM; return them times `ratios`, and the log likelihood.

    Each cell's mixing weights come from the responsibilities of the other cells.
    """
    odds = 0.003 * ratios
    for _ in range(8):
        responsibilities = sample.weights * odds / (sample.fixed_odds + odds.sum(axis=0))
        totals = responsibilities.sum(axis=1, keepdims=True)
        support = np.maximum(totals - responsibilities - SUPPORT_DISCOUNT, 0)
        odds = support / sample.cell_count * ratios
    log_odds = np.log(sample.fixed_odds + odds.sum(axis=0))
    # The components take their share of the probability from every other cell.
    expected_count = np.sum(responsibilities @ (sample.evidence_weights / sample.weights))
    return odds, float(sample.evidence_weights @ log_odds - expected_count)
