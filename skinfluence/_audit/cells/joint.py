"""A multivariate Student-t model of the normalized columns, with missing values."""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array

ROW_DEGREES_OF_FREEDOM = 5.0
MAX_TRAINING_VALUE = 5.0
MAX_BLOCK_ENTRIES = 2_000_000


class JointModel(NamedTuple):
    """`mean` has shape (p,), and `precision` (p, p)."""

    mean: Array
    precision: Array


class Conditionals(NamedTuple):
    """The Gaussian distribution of each cell given the other observed cells of its row.

    `mean`, `variance` and `other_distance` have shape (n, p). `other_distance` is the squared
    Mahalanobis distance of those other cells, and `distance`, of shape (n,), that of the row.
    """

    mean: Array
    variance: Array
    other_distance: Array
    distance: Array


def fit_joint_model(features: Array) -> JointModel:
    """Estimate the mean and precision of `features`, (n, p), by EM over its NaN entries.

    The covariance is shrunk by (p / n)², which keeps it invertible when p is near n.
    """
    features = np.clip(features, -MAX_TRAINING_VALUE, MAX_TRAINING_VALUE)
    row_count, column_count = features.shape
    is_missing = np.isnan(features)
    ridge = (1e-4 + (column_count / row_count) ** 2) * np.eye(column_count)
    completed = np.where(is_missing, 0.0, features)
    missing_covariance = np.diag(is_missing.sum(axis=0).astype(float))
    for _ in range(8 if is_missing.any() else 1):
        mean = completed.mean(axis=0)
        centered = completed - mean
        covariance = (centered.T @ centered + missing_covariance) / row_count
        model = JointModel(mean, np.linalg.inv(covariance + ridge))
        completed, _, missing_covariance = impute_missing(model, features)
    return model


def impute_missing(model: JointModel, features: Array) -> tuple[Array, Array, Array]:
    """Return the completed rows, each cell's conditional variance, and the sum of C over rows.

    With precision P, centered row x, missing columns M and C = inverse(P[M, M]), the missing
    cells have mean -C P[M, O] x[O] and covariance C. An observed cell j has the precision
    P[j, j] - P[j, M] C P[M, j] (Bishop, Pattern Recognition and Machine Learning, 2.3.1).
    """
    precision = model.precision
    is_missing = np.isnan(features)
    centered = np.where(is_missing, 0.0, features - model.mean)
    gradient = centered @ precision
    variance = np.tile(1 / np.diag(precision), (len(features), 1))
    covariance_sum = np.zeros_like(precision)
    missing_counts = is_missing.sum(axis=1)
    for count in np.unique(missing_counts[missing_counts > 0]):
        group = np.flatnonzero(missing_counts == count)
        block_size = max(1, MAX_BLOCK_ENTRIES // (count * len(precision)))
        for start in range(0, len(group), block_size):
            rows = group[start : start + block_size]
            missing = np.nonzero(is_missing[rows])[1].reshape(-1, count)
            cells = (rows[:, None], missing)
            block = (missing[:, :, None], missing[:, None, :])
            covariance = np.linalg.inv(precision[block])
            np.add.at(covariance_sum, block, covariance)
            centered[cells] = -np.einsum("rab,rb->ra", covariance, gradient[cells])
            cross = precision[missing]
            reduction = np.sum(cross * (covariance @ cross), axis=1)
            variance[rows] = 1 / np.maximum(np.diag(precision) - reduction, 1e-12)
            variance[cells] = np.einsum("raa->ra", covariance)
    return centered + model.mean, variance, covariance_sum


def compute_conditionals(model: JointModel, features: Array) -> Conditionals:
    """Condition each cell on its row: the residual is variance * (P x), for the completed x."""
    completed, variance, _ = impute_missing(model, features)
    centered = completed - model.mean
    gradient = centered @ model.precision
    distance = np.sum(centered * gradient, axis=1)
    other_distance = np.maximum(distance[:, None] - variance * gradient**2, 0)
    return Conditionals(completed - variance * gradient, variance, other_distance, distance)


def compute_conditional_scale(conditionals: Conditionals) -> Array:
    """Return the scales, (n, p), which are larger in a row whose other cells are atypical.

    A multivariate t multiplies the variance by (df + other_distance) / (df + p - 1). The
    median distance replaces p - 1, and the factor is kept over 1.
    """
    numerator = ROW_DEGREES_OF_FREEDOM + conditionals.other_distance
    inflation = np.maximum(numerator / np.median(numerator, axis=0), 1)
    return np.sqrt(conditionals.variance * inflation)
