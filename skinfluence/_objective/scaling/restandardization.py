"""Rescaling of columns that have become nearly constant after rows are dropped."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ..._utils.arrays import to_dense
from ..._utils.typing import Array
from ..design_matrix import DesignMatrix
from ..objective import Objective
from .scaler_updates import MIN_VARIANCE_RATIO

# A column whose range is below this fraction of its magnitude is constant up to rounding.
_MIN_RELATIVE_RANGE = 1e-14


@dataclass(frozen=True, eq=False)
class RestandardizedObjective:
    """An equivalent objective on the columns ``(z − center) / scale``; both arrays are (p,)."""

    objective: Objective
    center: Array
    scale: Array

    @classmethod
    def from_objective(
        cls, objective: Objective, original_objective: Objective
    ) -> "RestandardizedObjective":
        """Rescale the columns of `objective` that have become nearly constant.

        A column qualifies if its variance is below `MIN_VARIANCE_RATIO` times its mean square
        in `original_objective`, and it is not constant to rounding. Its `scale` is its range
        over the remaining rows. Its `center` is its minimum if there is an unpenalised
        intercept, and else 0. The penalties become ``l2 / scale²`` and ``l1 / scale``.
        """
        design = objective.design
        center = np.zeros(design.p)
        scale = np.ones(design.p)
        weights = objective.weights.values.sum(axis=0)
        normalized_weights = weights / weights.sum()
        variances = (
            design.compute_column_sum_squares(normalized_weights)
            - design.rmatmul(normalized_weights) ** 2
        )
        original_mean_squares = (
            original_objective.column_sum_squares.sum(axis=0)
            / original_objective.weights.values.sum()
        )
        near_constant_columns = np.flatnonzero(
            (variances < MIN_VARIANCE_RATIO * original_mean_squares)[: design.d]
        )
        remaining_values = design.X[:, near_constant_columns][weights > 0]
        minima, maxima = (
            to_dense(extrema).ravel()
            for extrema in (remaining_values.min(axis=0), remaining_values.max(axis=0))
        )
        ranges = maxima - minima
        is_varying = ranges > _MIN_RELATIVE_RANGE * np.abs(maxima)
        column_indices = near_constant_columns[is_varying]
        # Without a penalty, the minimum-norm solution depends on the column scales.
        if not len(column_indices) or (objective.is_unpenalized and design.n <= design.p):
            return cls(objective, center, scale)

        scale[column_indices] = ranges[is_varying]
        is_intercept_penalized = objective.l2[:, -1].any() or (
            objective.l1 is not None and objective.l1[:, -1].any()
        )
        if design.has_intercept and not is_intercept_penalized:
            center[column_indices] = minima[is_varying]
        X = design.X.tolil() if sparse.issparse(design.X) else design.X.astype(np.float64)
        rescaled_columns = (to_dense(design.X[:, column_indices]) - center[column_indices]) / scale[
            column_indices
        ]
        # Zero the dropped rows, whose rescaled values would be very large.
        X[:, column_indices] = rescaled_columns * (weights > 0)[:, None]
        objective = replace(
            objective,
            design=DesignMatrix(
                sparse.csr_array(X) if sparse.issparse(X) else X, design.has_intercept
            ),
            l2=objective.l2 / scale**2,
            l1=None if objective.l1 is None else objective.l1 / scale,
        )
        return cls(objective, center, scale)

    def to_basis(self, theta: Array) -> Array:
        """Convert parameters, (K, p), to the rescaled columns, preserving the predictions."""
        converted = theta * self.scale
        converted[:, -1] += theta @ self.center
        return converted

    def from_basis(self, theta: Array) -> Array:
        """Invert `to_basis`."""
        converted = theta / self.scale
        converted[:, -1] -= converted @ self.center
        return converted
