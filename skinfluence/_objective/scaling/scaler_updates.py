"""The effect on the objective of refitting column scalers after a perturbation.

A refitted scaler maps an already scaled column z to ``(z − shift) / scale_ratio``. In the
original units, that multiplies the column's L2 penalty by ``scale_ratio²`` and its L1 penalty
by ``scale_ratio``. An unpenalised intercept absorbs the shift; otherwise every raw prediction
changes by ``−coef · shift``.

Shapes use m for the number of perturbations, c for a scaler's columns and r for selected rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import neg, pos
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._utils.arrays import safe_divide, stack_columns, to_dense
from ..._utils.typing import Array, IndexArray, Matrix, RowIndexer
from ..perturbation import Perturbation
from .quantiles import ColumnQuantiles

# Heuristic: below this ratio of new to old variance, the update suffers too much cancellation.
MIN_VARIANCE_RATIO = 1e-6


class ConstantColumnRule(NamedTuple):
    """How a scaler treats a column that has become constant. Each field is (c,)."""

    # The largest spread, in the original scaled units, at which a column counts as constant.
    spread_threshold: Array
    # The scale ratio that leaves a constant column unscaled, or 1 if its scale has no effect.
    fallback_scale_ratio: Array


@dataclass(frozen=True, eq=False)
class FactoredMatrix:
    """A matrix of perturbations by columns, stored sparsely as ``left_factor @ right_factor``."""

    left_factor: Matrix
    right_factor: Matrix

    def __add__(self, other: "FactoredMatrix") -> "FactoredMatrix":
        right_factor = sparse.vstack([self.right_factor, other.right_factor], format="csr")
        return FactoredMatrix(stack_columns(self.left_factor, other.left_factor), right_factor)

    def to_dense(self, perturbation_indices: RowIndexer = slice(None)) -> Array:
        return to_dense(self.left_factor[perturbation_indices] @ self.right_factor)


@dataclass(frozen=True, eq=False)
class StandardScalerUpdate:
    """The update of the columns that a ``StandardScaler`` produces."""

    column_indices: IndexArray
    # The weights that the scaler was fitted with, if any.
    sample_weight: Array | None
    with_mean: bool
    with_std: bool
    # The moments of the scaled columns, (c,).
    mean: Array
    variance: Array
    constant_column_rule: ConstantColumnRule

    @property
    def has_shift(self) -> bool:
        return self.with_mean

    def compute_scaling_deltas(
        self, X: Matrix, X_added: Matrix, perturbation: Perturbation
    ) -> tuple[FactoredMatrix, FactoredMatrix]:
        """Compute the change in the mean and in the second moment about the old mean, (m, c).

        Let s_i be a row's weight, negated if it is dropped, and W the total weight after the
        perturbation. With sums over the dropped and added rows, the results are

            shift = Σ s_i (z_i − mean) / W
            square_delta = Σ s_i ((z_i − mean)² − variance) / (W variance)

        For sparse X, the terms without z are a separate column of the factors, which keeps them
        sparse. `with_mean` and `with_std` are not applied here.
        """
        weights = np.ones(X.shape[0]) if self.sample_weight is None else self.sample_weight
        weighted_blocks = [((perturbation.drop_indicator * -weights).tocsr(), X)]
        if perturbation.new_rows is not None:
            added_weight = perturbation.new_rows.weights.sample_weight[0]
            signed_weights = perturbation.add_indicator * (
                1.0 if self.sample_weight is None else added_weight
            )
            weighted_blocks.append((signed_weights.tocsr(), X_added))
        weight_delta: Any = sum(signed_weights.sum(axis=1) for signed_weights, _ in weighted_blocks)
        inverse_total = safe_divide(1.0, weights.sum() + weight_delta)[:, None]
        first_moment: Matrix = 0
        second_moment: Matrix = 0
        # Dense rows are centred before the products, which avoids cancellation.
        mean = self.mean if sparse.issparse(X) else 0 * self.mean
        for signed_weights, X_block in weighted_blocks:
            row_indices = np.unique(signed_weights.indices)
            signed_weights, Z = (
                (signed_weights * inverse_total).tocsr()[:, row_indices],
                _select_float64_columns(X_block[row_indices], self.column_indices),
            )
            Z = Z if sparse.issparse(X) else to_dense(Z) - self.mean
            first_moment = first_moment + signed_weights @ Z
            second_moment = second_moment + signed_weights @ (Z * Z - Z * (2 * mean))
        weight_delta = weight_delta[:, None] * inverse_total
        identity = sparse.eye_array(len(self.column_indices))
        return (
            FactoredMatrix(
                stack_columns(first_moment, weight_delta), sparse.vstack([identity, -mean[None]])
            ),
            FactoredMatrix(
                stack_columns(second_moment, weight_delta),
                sparse.vstack([identity, mean[None] ** 2 - self.variance]) * (1 / self.variance),
            ),
        )

    def compute_scaling_derivatives(
        self, X: Matrix, row_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Compute the derivatives of the shift and scale ratio in each row's entries, (r, c).

        With the normalised weight w, they are ``w`` and ``w (z − mean) / variance``.
        """
        weights = np.ones(X.shape[0]) if self.sample_weight is None else self.sample_weight
        normalized_weights, Z = (
            weights[row_indices, None] / weights.sum(),
            to_dense(X[row_indices][:, self.column_indices]),
        )
        scale_derivative = self.with_std * normalized_weights * (Z - self.mean) / self.variance
        return self.with_mean * normalized_weights, scale_derivative

    def fit_shift_and_scale(
        self, Z: Array, weights: Array, local_column_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Compute the shift and scale ratio directly from the perturbed data `Z`.

        `Z` has one column per entry of `local_column_indices`, which index `column_indices`.
        The shift is the change in the mean, and the scale ratio is that of the standard
        deviations, except where `constant_column_rule` applies.
        """
        mean = np.average(Z, 0, None if self.sample_weight is None else weights)
        variance = np.average((Z - mean) ** 2, 0, None if self.sample_weight is None else weights)
        is_varying = (
            np.sqrt(variance) > self.constant_column_rule.spread_threshold[local_column_indices]
        ) & (np.ptp(Z, axis=0) > 0)
        scale_ratio = np.where(
            is_varying,
            np.sqrt(variance / self.variance[local_column_indices]),
            self.constant_column_rule.fallback_scale_ratio[local_column_indices],
        )
        return self.with_mean * (mean - self.mean[local_column_indices]), scale_ratio


class MinMaxScalerUpdate:
    """The update of the columns of a ``MinMaxScaler``, or a ``MaxAbsScaler`` if no `range_min`."""

    sample_weight = None

    def __init__(
        self,
        X: Matrix,
        column_indices: IndexArray,
        range_min: float | None,
        range_max: float,
        constant_column_rule: ConstantColumnRule,
    ) -> None:
        self.column_indices = column_indices
        self.range_min, self.range_max = range_min, range_max
        self.constant_column_rule = constant_column_rule
        self.has_shift = range_min is not None
        Z = _select_float64_columns(X, column_indices)
        Z = Z.tocsc() if sparse.issparse(Z) else Z
        self.extrema = [
            _ColumnExtremum(Z, sign_transform)
            for sign_transform in ((abs,) if range_min is None else (pos, neg))
        ]

    def compute_scaling_deltas(
        self, X_added: Matrix, perturbation: Perturbation
    ) -> tuple[Matrix, Matrix]:
        """Compute the shift and ``scale_ratio − 1``, (m, c), sparse since few rows are extrema.

        For a ``MinMaxScaler``, with Δmax and Δmin the changes in a column's extrema:

            scale_ratio − 1 = (Δmax − Δmin) / (range_max − range_min)
            shift = Δmin − range_min (scale_ratio − 1)
        """
        X_added = None if X_added is None else _select_float64_columns(X_added, self.column_indices)
        max_deltas = [
            extremum.compute_max_deltas(X_added, perturbation) for extremum in self.extrema
        ]
        if self.range_min is None:
            return 0 * max_deltas[0], max_deltas[0] / self.range_max
        scale_delta = (max_deltas[0] + max_deltas[1]) / (self.range_max - self.range_min)
        return -max_deltas[1] - self.range_min * scale_delta, scale_delta

    def compute_scaling_derivatives(
        self, X: Matrix, row_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Compute the derivatives of the shift and scale ratio in each row's entries, (r, c).

        Where several rows tie for an extremum, these are one-sided derivatives for an increase.
        """
        Z = to_dense(X[row_indices][:, self.column_indices])
        is_max = self.extrema[0].sign_transform(Z) == self.extrema[0].max_values
        if self.range_min is None:
            return 0 * Z, is_max * np.sign(Z) / self.range_max
        minimum = self.extrema[1]
        has_unique_min = np.ravel((to_dense(minimum.Z) == -minimum.max_values).sum(axis=0)) == 1
        is_unique_min = (-minimum.max_values == Z) & has_unique_min
        scale_derivative = (1.0 * is_max - is_unique_min) / (self.range_max - self.range_min)
        return is_unique_min - self.range_min * scale_derivative, scale_derivative

    def fit_shift_and_scale(
        self, Z: Array, weights: Array, local_column_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Compute the shift and scale ratio directly from the extrema of the perturbed data `Z`.

        `Z` has one column per entry of `local_column_indices`, which index `column_indices`.
        `weights` is ignored.
        """
        spread = np.abs(Z).max(axis=0) if self.range_min is None else np.ptp(Z, axis=0)
        is_varying = spread > self.constant_column_rule.spread_threshold[local_column_indices]
        scale_ratio = np.where(
            is_varying,
            spread / (self.range_max - (self.range_min or 0)),
            self.constant_column_rule.fallback_scale_ratio[local_column_indices],
        )
        shift = (
            0 * scale_ratio
            if self.range_min is None
            else Z.min(axis=0) - self.range_min * scale_ratio
        )
        return shift, scale_ratio


@dataclass(frozen=True, eq=False)
class RobustScalerUpdate:
    """The update of the columns that a ``RobustScaler`` produces."""

    column_indices: IndexArray
    # The scaled columns, (n, c).
    Z: Array
    has_shift: bool
    # The two quantile levels whose distance is scaled to `target_spread`; None without scaling.
    quantile_range: tuple[float, float] | None
    target_spread: float
    constant_column_rule: ConstantColumnRule

    @cached_property
    def quantiles(self) -> ColumnQuantiles:
        return ColumnQuantiles(self.Z)

    def compute_scaling_deltas(
        self, X_added: Matrix, perturbation: Perturbation
    ) -> tuple[Matrix, Matrix]:
        """Compute the shift and ``scale_ratio − 1`` as CSR arrays, (m, c).

        The shift is the change in the median. The scale ratio is the new distance between the
        quantiles of `quantile_range` divided by the old one.
        """
        Z_added = (
            None
            if X_added is None
            else to_dense(_select_float64_columns(X_added, self.column_indices))
        )
        quantile_levels = [0.5, *(self.quantile_range or ())]
        median, *range_quantiles = self._compute_perturbed_quantiles(
            quantile_levels, Z_added, perturbation
        )
        shift = self.has_shift * (median - self.quantiles.compute_quantile(0.5))
        scale_delta = np.zeros(shift.shape)
        if self.quantile_range is not None:
            original_ratio = self._compute_scale_ratio(
                *map(self.quantiles.compute_quantile, self.quantile_range)
            )
            scale_delta = self._compute_scale_ratio(*range_quantiles) / original_ratio - 1
        return sparse.csr_array(shift), sparse.csr_array(scale_delta)

    def compute_scaling_derivatives(
        self, X: Matrix, row_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Compute the derivatives of the shift and scale ratio in each row's entries, (r, c)."""
        shift_derivative = (
            self.has_shift * self.quantiles.compute_quantile_derivative(0.5)[row_indices]
        )
        if self.quantile_range is None:
            return shift_derivative, 0 * shift_derivative
        lower, upper = (
            self.quantiles.compute_quantile_derivative(q)[row_indices] for q in self.quantile_range
        )
        return shift_derivative, (upper - lower) / self.target_spread

    def _compute_scale_ratio(self, lower_quantile: Array, upper_quantile: Array) -> Array:
        is_varying = upper_quantile - lower_quantile > self.constant_column_rule.spread_threshold
        return np.where(
            is_varying,
            (upper_quantile - lower_quantile) / self.target_spread,
            self.constant_column_rule.fallback_scale_ratio,
        )

    def _compute_perturbed_quantiles(
        self, quantile_levels: list[float], X_added: Matrix, perturbation: Perturbation
    ) -> Array:
        """Compute each quantile after each perturbation, (len(quantile_levels), m, c).

        If all perturbations drop one row, add one row or relabel one row, the result follows
        from the order statistics. Otherwise each perturbation calls ``np.quantile``.
        """
        dropped = perturbation.drop_indicator
        added = (
            sparse.csr_array((len(perturbation), 0))
            if X_added is None
            else perturbation.add_indicator
        )
        drop_add_counts = set(zip(np.diff(dropped.indptr), np.diff(added.indptr), strict=True))
        if drop_add_counts == {(1, 0)}:
            return np.array(
                [
                    self.quantiles.compute_quantile_without_row(q, self.Z[dropped.indices])
                    for q in quantile_levels
                ]
            )
        if drop_add_counts == {(0, 1)}:
            return np.array(
                [
                    self.quantiles.compute_quantile_with_row(q, X_added[added.indices])
                    for q in quantile_levels
                ]
            )
        quantiles = np.empty((len(quantile_levels), len(perturbation), len(self.column_indices)))
        if drop_add_counts == {(1, 1)} and np.array_equal(
            self.Z[dropped.indices], X_added[added.indices]
        ):
            # Relabelling leaves the features unchanged.
            quantiles[:] = np.array([self.quantiles.compute_quantile(q) for q in quantile_levels])[
                :, None
            ]
            return quantiles
        for k in range(len(perturbation)):
            Z_perturbed = np.delete(self.Z, dropped[[k]].indices, axis=0)
            Z_perturbed = (
                Z_perturbed
                if X_added is None
                else np.vstack([Z_perturbed, X_added[added[[k]].indices]])
            )
            quantiles[:, k] = np.quantile(Z_perturbed, quantile_levels, axis=0)
        return quantiles


ScalerUpdate = StandardScalerUpdate | MinMaxScalerUpdate | RobustScalerUpdate


class _ColumnExtremum:
    """The maximum of ``sign_transform(Z)`` in each column, for `pos`, `neg` or `abs`."""

    def __init__(self, Z: Matrix, sign_transform: Callable[[Matrix], Matrix]) -> None:
        self.Z, self.sign_transform = Z, sign_transform
        values = Z if sign_transform is pos else sign_transform(Z)
        self.max_values, self.argmax_rows = (
            to_dense(values.max(axis=0)).ravel(),
            np.ravel(values.argmax(axis=0)),
        )

    def compute_max_deltas(self, X_added: Matrix, perturbation: Perturbation) -> Matrix:
        """Compute the change in `max_values` under each perturbation, as a CSR array, (m, c).

        A column's maximum is recomputed only if its row in `argmax_rows` is dropped, and is
        then compared with the added rows.
        """
        dropped = perturbation.drop_indicator
        deltas = dropped.tocsc()[:, self.argmax_rows].tocsr()
        for k in np.flatnonzero(np.diff(deltas.indptr)):
            entries = slice(*deltas.indptr[k : k + 2])
            column_indices = deltas.indices[entries]
            remaining = self.sign_transform(to_dense(self.Z[:, column_indices]))
            remaining[dropped.indices[slice(*dropped.indptr[k : k + 2])]] = -np.inf
            deltas.data[entries] = remaining.max(axis=0) - self.max_values[column_indices]
        if X_added is None:
            return deltas
        has_added_rows, added_deltas = (
            np.diff(perturbation.add_indicator.indptr) > 0,
            np.full(deltas.shape, -np.inf),
        )
        added_values = self.sign_transform(to_dense(X_added[perturbation.add_indicator.indices]))
        added_deltas[has_added_rows] = (
            np.maximum.reduceat(
                added_values, perturbation.add_indicator.indptr[:-1][has_added_rows]
            )
            - self.max_values
        )
        return sparse.csr_array(np.maximum(deltas.toarray(), added_deltas))


@dataclass(frozen=True, eq=False)
class ScalerUpdates:
    """All scaler updates of one objective, whose design matrix has `p` columns."""

    column_updates: tuple[ScalerUpdate, ...]
    p: int
    # True if no unpenalised intercept absorbs the shifts. They then appear in the last parameter.
    has_shift: bool
    # The target's scaler and the scaled target, (n, 1). Its scale ratio multiplies the L1 penalty.
    target_scaling: tuple[StandardScalerUpdate, Array] | None = None

    def compute_factored_deltas(
        self, X: Matrix, perturbation: Perturbation
    ) -> tuple[FactoredMatrix, FactoredMatrix, FactoredMatrix]:
        """Compute ``(shift, square_delta, relative_shift)`` for each perturbation, (m, p) each.

        A variance is the second moment about the old mean minus the squared shift, so

            scale_ratio² = 1 + square_delta − relative_shift².

        `relative_shift` is the change in the mean in standard deviations, and is zero except
        for a ``StandardScaler``. To first order, `square_delta` is ``scale_ratio² − 1``.
        """
        X_added = None if perturbation.new_rows is None else perturbation.new_rows.design.X
        deltas_per_update: list[list[FactoredMatrix]] = []
        for update in self.column_updates:
            embedding = sparse.eye_array(self.p, format="csr")[update.column_indices]
            if isinstance(update, StandardScalerUpdate):
                shift, square_delta = update.compute_scaling_deltas(X, X_added, perturbation)
                multipliers = (
                    1.0 * update.with_mean,
                    1.0 * update.with_std,
                    update.with_std / update.variance**0.5,
                )
                pairs = zip((shift, square_delta, shift), multipliers, strict=True)
                deltas_per_update.append(
                    [
                        FactoredMatrix(
                            delta.left_factor, (delta.right_factor * multiplier).tocsr() @ embedding
                        )
                        for delta, multiplier in pairs
                    ]
                )
            else:
                sparse_shift, scale_delta = update.compute_scaling_deltas(X_added, perturbation)
                square_delta = scale_delta * scale_delta + 2 * scale_delta
                deltas_per_update.append(
                    [
                        FactoredMatrix(F.tocsr(), embedding)
                        for F in (sparse_shift, square_delta, 0 * sparse_shift)
                    ]
                )
        if not deltas_per_update:
            deltas_per_update = [
                [FactoredMatrix(np.zeros((len(perturbation), 1)), sparse.csr_array((1, self.p)))]
                * 3
            ]
        shift, square_delta, relative_shift = (
            sum(summands[1:], summands[0]) for summands in zip(*deltas_per_update, strict=True)
        )
        return shift, square_delta, relative_shift

    def compute_shift_and_scale(self, X: Matrix, perturbation: Perturbation) -> tuple[Array, Array]:
        """Compute each perturbation's shift and scale ratio, (m, p) each.

        Columns with ``scale_ratio² < MIN_VARIANCE_RATIO`` are recomputed from the data, because
        the update formula suffers cancellation there.
        """
        shift, variance_ratio, relative_shift = (
            factored.to_dense() for factored in self.compute_factored_deltas(X, perturbation)
        )
        variance_ratio += 1 - relative_shift**2
        scale_ratio = np.sqrt(np.abs(variance_ratio))
        for update in self.column_updates:
            is_near_constant = variance_ratio[:, update.column_indices] < MIN_VARIANCE_RATIO
            if not isinstance(update, RobustScalerUpdate) and is_near_constant.any():
                _refit_near_constant_columns(
                    update, X, perturbation, is_near_constant, shift, scale_ratio
                )
        return shift, scale_ratio

    def compute_scaling_derivatives(
        self, X: Matrix, row_indices: IndexArray
    ) -> tuple[Array, Array]:
        """Compute the derivatives of the shift and scale ratio in each row's entries, (r, p)."""
        shift_derivative, scale_derivative = np.zeros((2, len(row_indices), self.p))
        for update in self.column_updates:
            (
                shift_derivative[:, update.column_indices],
                scale_derivative[:, update.column_indices],
            ) = update.compute_scaling_derivatives(X, row_indices)
        return shift_derivative, scale_derivative

    def compute_target_shift_and_scale(self, perturbation: Perturbation) -> tuple[Array, Array]:
        """Compute each perturbation's shift and scale ratio of the target, (m,) each."""
        if self.target_scaling is None:
            return np.zeros(len(perturbation)), np.ones(len(perturbation))
        update, y = self.target_scaling
        y_added = None if perturbation.new_rows is None else perturbation.new_rows.y.T
        shift, square_delta = (
            factored.to_dense()[:, 0]
            for factored in update.compute_scaling_deltas(y, y_added, perturbation)
        )
        variance = 1 + update.with_std * (square_delta - shift**2)
        return update.with_mean * shift, np.sqrt(np.maximum(variance, MIN_VARIANCE_RATIO**2))


def _refit_near_constant_columns(
    scaler_update: StandardScalerUpdate | MinMaxScalerUpdate,
    X: Matrix,
    perturbation: Perturbation,
    is_near_constant: Array,
    shift: Array,
    scale_ratio: Array,
) -> None:
    """Recompute `shift` and `scale_ratio`, (m, p), in place where `is_near_constant`, (m, c).

    Such a column is either constant after the perturbation, or has lost a sentinel value such
    as 99999999 that dominated its spread.
    """
    if sparse.issparse(X) and perturbation.new_rows is None:
        # Fast path: most such columns, like those of rare words, have become all zero.
        nonzero_pattern = 1.0 * (X[:, scaler_update.column_indices] != 0)
        is_all_zero = is_near_constant & (
            to_dense(perturbation.drop_indicator @ nonzero_pattern) == nonzero_pattern.sum(axis=0)
        )
        scale_ratio[:, scaler_update.column_indices] = np.where(
            is_all_zero, 1, scale_ratio[:, scaler_update.column_indices]
        )
        is_near_constant = is_near_constant & ~is_all_zero
    weights = (
        np.ones(X.shape[0]) if scaler_update.sample_weight is None else scaler_update.sample_weight
    )
    for k in np.flatnonzero(is_near_constant.any(axis=1)).tolist():
        local_indices = np.flatnonzero(is_near_constant[k])
        column_indices = scaler_update.column_indices[local_indices]
        selected = perturbation[[k]]
        remaining_rows = np.setdiff1d(np.flatnonzero(weights), selected.drop_indicator.indices)
        Z = to_dense(_select_float64_columns(X, column_indices)[remaining_rows])
        row_weights = weights[remaining_rows]
        if selected.new_rows is not None:
            Z = np.vstack([Z, to_dense(selected.new_rows.design.X[:, column_indices])])
            row_weights = np.append(row_weights, selected.new_rows.weights.sample_weight[0])
        shift[k, column_indices], scale_ratio[k, column_indices] = (
            scaler_update.fit_shift_and_scale(Z, row_weights, local_indices)
        )


def _select_float64_columns(X: Matrix, column_indices: IndexArray) -> Matrix:
    return (X if len(column_indices) == X.shape[1] else X[:, column_indices]).astype(
        np.float64, copy=False
    )
