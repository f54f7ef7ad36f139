"""Refit ``PCA`` without some rows by downdating the scatter matrix of the full data."""

import numpy as np
from scipy.linalg import eigh
from sklearn.utils.extmath import svd_flip

from ..._sklearn.pipeline.proxies import TransformerProxy
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, Data, Estimator
from .base import to_float64

# Heuristic: if less than this fraction of a column's sum of squares remains, cancellation has lost
# too many digits, and its entries of the scatter matrix are recomputed.
_MIN_REMAINING_SCATTER_FRACTION = 1e-4


class DowndatedPCA(TransformerProxy):
    """A PCA fitted from a downdated scatter matrix.

    `scatter_matrix` is ``S = XᵀX``, (d, d), of all n centered rows, and `centered_dropped_rows` is
    D, (m, d). With s the column sums of D, the scatter matrix of the remaining rows is

        S − DᵀD − s sᵀ / (n − m).

    If `is_rescaled`, upstream scalers have been refitted, so that matrix is multiplied on both
    sides by the diagonal matrix of the columns' scale factors.
    """

    def __init__(
        self,
        transformer: Estimator,
        scatter_matrix: Array,
        centered_dropped_rows: Array,
        is_rescaled: bool,
    ) -> None:
        self.transformer = transformer
        self.scatter_matrix = scatter_matrix
        self.centered_dropped_rows = centered_dropped_rows
        self.is_rescaled = is_rescaled

    def fit_transform(self, X: Data, y: Data = None, **params: object) -> Array:
        X = to_float64(X)
        self.column_means = X.mean(axis=0)
        d = X.shape[1]
        k = self.transformer.n_components_
        eigenvalues, eigenvectors = eigh(
            self._downdate_scatter_matrix(X), subset_by_index=(d - k, d - 1)
        )
        _, components = svd_flip(None, eigenvectors.T[::-1].copy(), u_based_decision=False)
        self.projection_matrix = components.T
        if self.transformer.whiten:
            component_stds = np.sqrt(np.maximum(eigenvalues[::-1], 0) / (len(X) - 1))
            self.projection_matrix /= np.maximum(component_stds, np.finfo(float).eps)
        return self.transform(X)

    def transform(self, X: Data) -> Array:
        return to_float64(X) @ self.projection_matrix - self.column_means @ self.projection_matrix

    def _downdate_scatter_matrix(self, X: Array) -> Array:
        """Compute the scatter matrix of the remaining rows `X`, (d, d).

        Each scale factor is the square root of the column's sum of squares in `X` over the
        downdated one. Columns with cancellation are recomputed from `X`.
        """
        dropped_sum = self.centered_dropped_rows.sum(axis=0)
        scatter = (
            self.scatter_matrix
            - self.centered_dropped_rows.T @ self.centered_dropped_rows
            - np.outer(dropped_sum, dropped_sum) / len(X)
        )
        remaining_diagonal = scatter.diagonal().copy()
        has_cancellation = (
            remaining_diagonal < _MIN_REMAINING_SCATTER_FRACTION * self.scatter_matrix.diagonal()
        )
        if not self.is_rescaled and not has_cancellation.any():
            return scatter
        X_centered = X - self.column_means
        scale_factors = np.sqrt(
            safe_divide(
                np.einsum("ij,ij->j", X_centered, X_centered),
                remaining_diagonal * ~has_cancellation,
            )
        )
        scatter *= np.outer(scale_factors, scale_factors)
        scatter[has_cancellation] = X_centered[:, has_cancellation].T @ X_centered
        scatter[:, has_cancellation] = scatter[has_cancellation].T
        return scatter
