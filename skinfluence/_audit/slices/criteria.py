"""Scores of a set of rows that depend only on sums of per-row values.

Each score is on the scale of a log-likelihood ratio, so that a condition's description length
can be subtracted from it (Rissanen, 1978). They are heuristics, and only propose candidates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array

# Heuristic: the shares of a slice's labels that a rule is assumed to have overwritten.
_CORRUPTION_RATES = (0.5, 0.95)
# Heuristic: standardized residuals are clipped here, so that one outlier does not make a slice.
_MAX_RESIDUAL = 5.0


class Criterion(NamedTuple):
    """Per-row `values`, (N, d), and the map from their sums, (c, d), to scores, (c,).

    Column 0 of `values` is 1 in the training rows that the search may select, and 0 elsewhere.
    """

    values: Array
    compute_scores: Callable[[Array], Array]
    allows_label: bool


def build_harm_criterion(harm: Array, is_active: Array) -> Criterion:
    """Score a set S by ``z² / 2``, with ``z = max(Σ_S h, 0) / sqrt(|S|)``.

    h, (N,), is `harm` standardized over the rows of `is_active`.
    """
    harm = np.where(is_active, harm - harm[is_active].mean(), 0.0)
    harm = np.clip(harm / (harm[is_active].std() or 1.0), -_MAX_RESIDUAL, _MAX_RESIDUAL)

    def compute_scores(sums: Array) -> Array:
        return np.maximum(sums[:, 1], 0) ** 2 / (2 * np.maximum(sums[:, 0], 1))

    return Criterion(np.column_stack([is_active, harm]), compute_scores, True)


def build_class_criterion(
    y: Array, probabilities: Array, is_active: Array, is_search: Array
) -> Criterion:
    """Score a set by the likelihood ratio of a corruption of its labels against the reference.

    With reference probabilities q, (N, K), and a corruption rate r, row i contributes
    ``log(1 - r + r c_i / q[i, y_i])``. If labels are overwritten by class k, ``c_i = [y_i = k]``.
    If they are flipped, ``c_i = (1 - q[i, y_i]) / (K - 1)``. The score is the largest sum over
    these alternatives. A pattern that the validation rows of `is_search` share is an error of
    the reference, so their sum, scaled to the training size, is subtracted if it is positive.
    """
    log_ratios = compute_class_log_ratios(y, probabilities)
    validation_weights = is_search * is_active.sum() / is_search.sum()

    def compute_scores(sums: Array) -> Array:
        train_sums, validation_sums = np.hsplit(sums[:, 1:], 2)
        return (train_sums - np.maximum(validation_sums, 0)).max(axis=1)

    values = np.column_stack(
        [is_active, log_ratios * is_active[:, None], log_ratios * validation_weights[:, None]]
    )
    return Criterion(values, compute_scores, False)


def compute_class_log_ratios(y: Array, probabilities: Array) -> Array:
    """Compute the rows' terms in `build_class_criterion`, (N, 2 (K + 1))."""
    class_count = probabilities.shape[1]
    label_probabilities = probabilities[np.arange(len(y)), y][:, None]
    flipped = (1 - label_probabilities) / max(class_count - 1, 1)
    ratios = np.hstack([np.eye(class_count)[y], flipped]) / label_probabilities
    return np.hstack([np.log(1 - rate + rate * ratios) for rate in _CORRUPTION_RATES])


def build_residual_criterion(residuals: Array, is_active: Array, is_search: Array) -> Criterion:
    """Score a set by the likelihood ratio of N(m, v), v ≥ 1, against N(0, 1) for its `residuals`.

    For s rows with mean m and variance u, that is ``s (m² + u - u / v - log v) / 2`` at
    ``v = max(u, 1)``. The validation rows are used as in `build_class_criterion`.
    """
    moments = np.column_stack([np.ones(len(residuals)), residuals, residuals**2])
    validation_weights = is_search * is_active.sum() / is_search.sum()

    def compute_scores(sums: Array) -> Array:
        sizes = np.maximum(sums[:, 0], 1)
        means = sums[:, 1] / sizes
        variances = np.maximum(sums[:, 2] / sizes - means**2, 1)

        def sum_log_ratios(count: Array, total: Array, square_total: Array) -> Array:
            centered_total = square_total - 2 * means * total + count * means**2
            return (square_total - centered_total / variances - count * np.log(variances)) / 2

        return sum_log_ratios(*sums[:, :3].T) - np.maximum(sum_log_ratios(*sums[:, 3:].T), 0)

    values = np.hstack([moments * is_active[:, None], moments * validation_weights[:, None]])
    return Criterion(values, compute_scores, False)


def standardize_residuals(residuals: Array, is_search: Array) -> Array:
    """Divide `residuals`, (N,), by their root mean square over `is_search`, and clip them."""
    scale = np.sqrt(np.mean(residuals[is_search] ** 2)) or 1.0
    return np.clip(residuals / scale, -_MAX_RESIDUAL, _MAX_RESIDUAL)
