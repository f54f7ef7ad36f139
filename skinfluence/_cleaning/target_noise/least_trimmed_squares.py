"""A robust initial estimate of the wrong targets, by least trimmed squares (LTS).

Clustered outliers mask each other under leave-one-out. The search is that of Rousseeuw and Van
Driessen (2006): fit many minimal subsets, and repeatedly refit each to the half of the rows with
the smallest residuals.
"""

import numpy as np
from scipy.special import ndtri

from ..._objective.design_matrix import DesignMatrix
from ..._utils.arrays import TINY
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray

# With more columns, a minimal subset is unlikely to be free of outliers.
_MAX_COLUMN_COUNT = 40
_MIN_ROWS_PER_COLUMN = 5
# The number of rows searched, and the number of subsets kept after each concentration step.
_MAX_SAMPLE_SIZE = 500
_SUBSET_COUNT_SCHEDULE = (200, *[8] * 9, 1)
# A residual above this number of standard deviations is an outlier (a heuristic).
_OUTLIER_Z_THRESHOLD = 3.5
# On whitened columns. It keeps the Gram matrix of a rank-deficient subset invertible.
_RIDGE_PENALTY = 1e-9


def find_lts_outliers(design: DesignMatrix, y: Array) -> Array:
    """Return a boolean mask, (n,), of the outliers of the LTS fit of `y`, (n,).

    With G the Gram matrix of the LTS subset, a row z with the residual r is an outlier if
    ``|r| / √(1 + zᵀ G⁻¹ z)`` exceeds `_OUTLIER_Z_THRESHOLD` robust standard deviations. The mask is
    all False if there are too many columns, or too few rows per column.
    """
    if design.p > _MAX_COLUMN_COUNT or design.n < _MIN_ROWS_PER_COLUMN * design.p:
        return np.zeros(design.n, bool)
    rng = np.random.default_rng(0)
    sample_indices = rng.permutation(design.n)[:_MAX_SAMPLE_SIZE]
    Z = design.select_rows(sample_indices).to_dense()
    whitening = _compute_whitening_matrix(Z)
    Z = Z @ whitening
    y_sample = y[sample_indices]
    coefs, gram_matrices = _fit_least_squares_per_subset(
        Z, y_sample, _find_lts_subset(Z, y_sample, rng)
    )

    inverse_gram = np.linalg.inv(gram_matrices[0])
    abs_residuals = np.empty(design.n)
    for batch in generate_batches(design.n, 3 * design.p):
        Z_batch = design.select_rows(batch).to_dense() @ whitening
        # A row far from the subset has an uncertain prediction, which is no evidence of an error.
        leverage = (Z_batch @ inverse_gram * Z_batch).sum(axis=1)
        abs_residuals[batch] = np.abs(Z_batch @ coefs[0] - y[batch]) / np.sqrt(1 + leverage)
    # Convert the median to a standard deviation, with Rousseeuw and Leroy's small-sample factor.
    residual_sd = np.median(abs_residuals) / ndtri(0.75) * (1 + 5 / (len(Z) - design.p))
    rounding_error = 1e-9 * np.abs(y_sample).mean()
    return abs_residuals > _OUTLIER_Z_THRESHOLD * max(residual_sd, rounding_error)


def _compute_whitening_matrix(Z: Array) -> Array:
    """Compute W, (p, p), such that ``Z W`` has orthonormal columns, up to the rank of Z."""
    column_scales = np.abs(Z).max(axis=0)
    _, singular_values, right_vectors = np.linalg.svd(
        Z / (column_scales + TINY), full_matrices=False
    )
    whitening = right_vectors.T / np.maximum(singular_values, 1e-7 * singular_values[0] + TINY)
    return whitening / np.where(column_scales > 0, column_scales, np.inf)[:, None]


def _find_lts_subset(Z: Array, y: Array, rng: np.random.Generator) -> IndexArray:
    """Return the row indices, (1, (n + p + 1) // 2), with the least trimmed sum of squares."""
    n, p = Z.shape
    subset_size = (n + p + 1) // 2
    subsets = np.argsort(rng.random((_SUBSET_COUNT_SCHEDULE[0], n)), axis=1)[:, :p]
    for subset_count in _SUBSET_COUNT_SCHEDULE:
        squared_residuals = (_fit_least_squares_per_subset(Z, y, subsets)[0] @ Z.T - y) ** 2
        subsets = np.argpartition(squared_residuals, subset_size - 1, axis=1)[:, :subset_size]
        trimmed_sums = np.take_along_axis(squared_residuals, subsets, axis=1).sum(axis=1)
        subsets = subsets[np.argsort(trimmed_sums)[:subset_count]]
    return subsets


def _fit_least_squares_per_subset(
    Z: Array, y: Array, subset_indices: IndexArray
) -> tuple[Array, Array]:
    """Return the coefficients, (s, p), and Gram matrices, (s, p, p), of s subsets of the rows."""
    transposed = Z[subset_indices].swapaxes(1, 2)
    gram_matrices = transposed @ Z[subset_indices] + _RIDGE_PENALTY * np.eye(Z.shape[1])
    return np.linalg.solve(gram_matrices, transposed @ y[subset_indices][..., None])[
        ..., 0
    ], gram_matrices
