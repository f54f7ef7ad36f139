"""The RBF kernel that generalises a reviewed label to similar rows, and its Nyström features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

from ..._objective.design_matrix import DesignMatrix
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray, Matrix, RowIndexer
from ..predictors.loo_predictor import compute_column_variances

# Each column's variance is capped at this multiple of the median (a heuristic), so that a column in
# large units does not dominate the kernel.
_MAX_RELATIVE_VARIANCE = 30
# The maximum number of reviewed rows that span the Nyström approximation.
_MAX_LANDMARKS = 256


class _KernelMoments(NamedTuple):
    # The diagonal of W, (d,). Then for each row, (n,): xᵀ W μ − μᵀ W μ / 2, 1 / s, and ‖z‖².
    column_weights: Array
    row_offsets: Array
    row_factors: Array
    squared_norms: Array


@dataclass(frozen=True, eq=False)
class RBFKernel:
    """``k(i, j) = exp(−‖z_i − z_j‖²)``, with ``z = W^(1/2) (x − μ) / s`` for a row x of X, (n, d).

    μ is the mean row, and the diagonal W caps the columns' variances. s is the larger of the row's
    centred norm and the root mean square of those norms, so that ``‖z‖ <= 1``. Unlike a linear
    kernel, this one does not push the rows opposite a reviewed row towards the opposite result.
    """

    X: Matrix

    def compute_kernel_matrix(self, row_indices: RowIndexer, column_indices: IndexArray) -> Array:
        """Compute k between two sets of rows of X, (len(row_indices), len(column_indices))."""
        column_weights, row_offsets, row_factors, squared_norms = self._moments
        weighted_rows = self.X[column_indices] @ sparse.diags_array(column_weights)
        exponents = safe_sparse_dot(self.X[row_indices], weighted_rows.T, dense_output=True)
        exponents -= row_offsets[row_indices, None]
        exponents -= row_offsets[column_indices]
        exponents *= 2 * row_factors[row_indices, None]
        exponents *= row_factors[column_indices]
        exponents -= squared_norms[row_indices, None]
        exponents -= squared_norms[column_indices]
        return np.exp(exponents, out=exponents)

    @cached_property
    def _moments(self) -> _KernelMoments:
        """The per-column and per-row terms of ``‖z_i − z_j‖²``.

        They give ``z_i · z_j = (x_iᵀ W x_j − o_i − o_j) / (s_i s_j)``, with o the `row_offsets`, so
        that a sparse X is never centred.
        """
        design = DesignMatrix(self.X, False)
        variances = compute_column_variances(design, np.ones(design.n))
        has_variance = variances > 0
        column_weights = np.zeros(design.d)
        if has_variance.any():
            max_variance = _MAX_RELATIVE_VARIANCE * np.median(variances[has_variance])
            column_weights[has_variance] = np.minimum(1, max_variance / variances[has_variance])
        mean = design.rmatmul(np.full(design.n, 1 / design.n))
        weighted_mean = column_weights * mean
        row_offsets = design.matmul(weighted_mean) - mean @ weighted_mean / 2
        centered_squares = design.compute_row_sum_squares(column_weights) - 2 * row_offsets
        squared_scales = np.maximum(centered_squares, column_weights @ variances or 1.0)
        return _KernelMoments(
            column_weights, row_offsets, squared_scales**-0.5, centered_squares / squared_scales
        )


class KernelFeatures:
    """Features Φ with ``Φ Φᵀ = Σ_b sd_b² k_b`` on the reviewed rows.

    `scaled_kernels` holds the pairs (sd_b, k_b). With ``V Λ Vᵀ`` the summed kernel of the landmark
    rows L, row i has the features ``k(i, L) V Λ^(−1/2)``.
    """

    def __init__(
        self, scaled_kernels: Sequence[tuple[float, RBFKernel]], reviewed_row_indices: IndexArray
    ) -> None:
        self._scaled_kernels = scaled_kernels
        stride = -(-len(reviewed_row_indices) // _MAX_LANDMARKS)
        self._landmarks = np.sort(reviewed_row_indices)[::stride]
        eigenvalues, eigenvectors = np.linalg.eigh(self._compute_landmark_kernel(self._landmarks))
        is_kept = eigenvalues > 1e-6
        self._projection = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])

    def transform(self, row_indices: IndexArray) -> Array:
        """Return Φ at `row_indices`, (len(row_indices), feature_count)."""
        return self._compute_landmark_kernel(row_indices) @ self._projection

    def predict(self, weights: Array, output_indices: IndexArray) -> Array:
        """Return ``Φ_i · weights[:, output_indices[e, i]]`` for every entry e and row i."""
        dual_weights = self._projection @ weights
        result = np.empty(output_indices.shape)
        for batch in generate_batches(output_indices.shape[1], sum(dual_weights.shape), max_mib=2):
            values = self._compute_landmark_kernel(batch) @ dual_weights
            result[:, batch] = np.take_along_axis(values.T, output_indices[:, batch], axis=0)
        return result

    def _compute_landmark_kernel(self, row_indices: RowIndexer) -> Array:
        terms = (
            sd**2 * kernel.compute_kernel_matrix(row_indices, self._landmarks)
            for sd, kernel in self._scaled_kernels
        )
        return np.asarray(sum(terms))
