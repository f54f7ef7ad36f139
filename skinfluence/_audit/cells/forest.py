"""Nonlinear corrections to the mean and the scale of a linear prediction."""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from ..._utils.typing import Array, IndexArray

TREE_COUNT = 16
MIN_LEAF_SIZE = 6
MIN_TRAINING_ROWS = 50


def fit_residual_forest(
    predictors: Array, residuals: Array, training_rows: IndexArray
) -> tuple[Array, Array]:
    """Return the local mean and relative scale of `residuals`, each of shape (n,).

    Both are averages over the training rows in a row's leaves, without the row itself.
    """
    row_count = len(residuals)
    if len(training_rows) < MIN_TRAINING_ROWS or predictors.shape[1] == 0:
        return np.zeros(row_count), np.ones(row_count)
    targets = residuals[training_rows]
    limit = 2 * np.quantile(np.abs(targets), 0.98)
    targets = np.clip(targets, -limit, limit)
    forest = ExtraTreesRegressor(
        TREE_COUNT, min_samples_leaf=MIN_LEAF_SIZE, max_features=0.6, random_state=0
    )
    forest.fit(predictors[training_rows], targets)
    leaves = [tree.apply(predictors, check_input=False) for tree in forest.estimators_]
    mean = average_over_leaves(leaves, training_rows, targets)
    deviations = np.abs(targets - mean[training_rows])
    local_deviation = average_over_leaves(leaves, training_rows, deviations)
    typical_deviation = deviations.mean() + 1e-9
    # Shrinkage bounds the scale from below where the leaves hold tied values.
    return mean, 0.75 * local_deviation / typical_deviation + 0.25


def average_over_leaves(
    leaves: list[IndexArray], training_rows: IndexArray, targets: Array
) -> Array:
    """Average each tree's leave-one-out leaf means of `targets`; `leaves` are each (n,)."""
    total = np.zeros(len(leaves[0]))
    for leaf_ids in leaves:
        training_ids = leaf_ids[training_rows]
        sums = np.bincount(training_ids, targets)
        counts = np.bincount(training_ids)
        means = (sums / np.maximum(counts, 1))[leaf_ids]
        means[training_rows] = (sums[training_ids] - targets) / (counts[training_ids] - 1)
        total += means
    return total / len(leaves)
