"""Updates of column quantiles when one row is added or dropped."""

import numpy as np

from ..._utils.arrays import safe_divide
from ..._utils.typing import Array


class ColumnQuantiles:
    """Quantiles of the columns of X, (n, d), interpolated as in ``np.nanquantile``.

    With S a column's sorted non-NaN values and ``j + f = q (len(S) − 1)`` for an integer j and
    a fraction f, the quantile q is ``(1 − f) S[j] + f S[j + 1]``.
    """

    def __init__(self, X: Array) -> None:
        self.X = X
        self.sorted_values = np.sort(X, axis=0)
        self.non_missing_counts = np.count_nonzero(~np.isnan(X), axis=0)

    def compute_quantile(self, q: float) -> Array:
        """Compute the quantile `q` of each column, (d,)."""
        order_index, fraction = _compute_order_index(q, self.non_missing_counts)
        lower = self._get_order_statistic(order_index)
        upper = self._get_order_statistic(order_index + 1)
        return (1 - fraction) * lower + fraction * upper

    def compute_quantile_without_row(self, q: float, X_dropped: Array) -> Array:
        """Compute the quantile `q` after dropping each row of `X_dropped` separately, (r, d).

        Without the value x, the j-th order statistic is ``S[j]`` if ``x > S[j]``, and else
        ``S[j + 1]``. Dropping a NaN leaves the quantile unchanged.
        """
        order_index, fraction = _compute_order_index(q, self.non_missing_counts - 1)
        lower, upper = (
            np.where(
                X_dropped > self._get_order_statistic(j),
                self._get_order_statistic(j),
                self._get_order_statistic(j + 1),
            )
            for j in (order_index, order_index + 1)
        )
        return np.where(
            np.isnan(X_dropped), self.compute_quantile(q), lower + fraction * (upper - lower)
        )

    def compute_quantile_with_row(self, q: float, X_added: Array) -> Array:
        """Compute the quantile `q` after adding each row of `X_added` separately, (r, d).

        With the value x, the j-th order statistic is ``clip(x, S[j − 1], S[j])``. `X_added`
        must not contain NaN.
        """
        order_index, fraction = _compute_order_index(q, self.non_missing_counts + 1)
        lower, upper = (
            np.clip(
                X_added,
                np.where(j > 0, self._get_order_statistic(j - 1), -np.inf),
                np.where(j < self.non_missing_counts, self._get_order_statistic(j), np.inf),
            )
            for j in (order_index, order_index + 1)
        )
        return lower + fraction * (upper - lower)

    def compute_quantile_derivative(self, q: float) -> Array:
        """Compute the derivative of the quantile in each entry of X, (n, d), split over ties."""
        order_index, fraction = _compute_order_index(q, self.non_missing_counts)
        lower, upper = (
            np.equal(self.X, self._get_order_statistic(j)) for j in (order_index, order_index + 1)
        )
        return (
            safe_divide(1 - fraction, lower.sum(axis=0)) * lower
            + safe_divide(fraction, upper.sum(0)) * upper
        )

    def _get_order_statistic(self, order_indices: Array) -> Array:
        order_indices = np.clip(order_indices, 0, np.maximum(self.non_missing_counts - 1, 0))
        return self.sorted_values[order_indices, np.arange(len(order_indices))]


def _compute_order_index(q: float, counts: Array) -> tuple[Array, Array]:
    """Return the integer and fractional parts of ``q (counts − 1)``."""
    order_index, fraction = np.divmod(q * np.maximum(counts - 1, 0), 1)
    return order_index.astype(np.intp), fraction
