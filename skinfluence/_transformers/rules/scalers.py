"""The rules for affine scalers, which shift and rescale each column."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from ..._objective.perturbation import Perturbation
from ..._objective.scaling.quantiles import ColumnQuantiles
from ..._objective.scaling.scaler_updates import (
    MIN_VARIANCE_RATIO,
    MinMaxScalerUpdate,
    ScalerUpdates,
)
from ..._sklearn.inputs import count_rows
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._sklearn.pipeline.scalers import (
    AFFINE_SCALER_OPTIONS,
    build_scaler_update,
    get_constant_column_mask,
)
from ..._utils.arrays import to_dense
from ..._utils.memory import generate_batches, get_working_memory_floats
from ..._utils.typing import Array, Estimator, IndexArray, Matrix
from ..adjoint import Adjoint, ElementwiseTerm
from .base import (
    DataChange,
    StateChange,
    TransformerRule,
    assign_unique_ids,
    classify_groups,
    is_directly_connected,
    pad_with_zero_rows,
    stack_train_and_test_rows,
    to_float64,
)
from .input_kinds import NUMERIC_KINDS

# Heuristic: a dense copy of a scaler's output may use this fraction of the working memory.
_MAX_DENSE_MEMORY_FRACTION = 1 / 8


def compute_scaler_loo_deltas(
    scaler: Estimator, Z: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """Compute ``shift`` and ``scale_ratio − 1`` from dropping each row, both (n, d).

    `Z` is the training output of `scaler`. A refit maps it to ``(Z − shift) / scale_ratio``.
    """
    n, d = Z.shape
    update = build_scaler_update(scaler, Z, np.arange(d), np.arange(d), 1.0, sample_weight)
    if update is None:
        return np.zeros((n, d)), np.zeros((n, d))
    shift, scale_ratio = ScalerUpdates((update,), d, False).compute_shift_and_scale(
        Z, Perturbation.from_dropped_rows(np.arange(n), n)
    )
    return shift, scale_ratio - 1


class InputScaling(NamedTuple):
    """Dropping row i maps the other rows' inputs x to ``(x − shift[i]) / scale_ratio[i]``."""

    # Both (n, d).
    shift: Array
    scale_ratio: Array


def compute_input_scaling(node: TransformerNode) -> InputScaling | None:
    """Compute the exact input change of `node`; None unless one scaler causes all of it."""
    if not node.upstream_nodes:
        return None
    scaler_node = node.upstream_nodes[-1]
    if (
        scaler_node.fixed_reason
        or not scaler_node.has_constant_input
        or not is_directly_connected(scaler_node, node)
        or not ScalerRule.supports_transformer(scaler_node)
    ):
        return None
    shift, scale_delta = compute_scaler_loo_deltas(
        scaler_node.transformer,
        to_dense(to_float64(scaler_node.training_outputs)),
        scaler_node.sample_weight,
    )
    return InputScaling(shift, 1 + scale_delta)


class ScalerRule(TransformerRule):
    """A refit maps an output column z to ``(z − shift) / scale_ratio``.

    The first-order effect is therefore

        −Σ_c [shift_c Σ_j G_jc + (scale_ratio_c − 1) Σ_j G_jc Z_jc].
    """

    supported_options = AFFINE_SCALER_OPTIONS
    supported_input_kinds = NUMERIC_KINDS
    supported_fit_params = frozenset({"sample_weight"})
    has_derivative = True
    # A higher heuristic limit, because `relative_state_change` is the maximum over the columns, and
    # the first-order effect uses the exact state change of that column.
    max_relative_change = 0.5

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        return (
            super().supports_transformer(node)
            and np.prod(node.training_outputs.shape)
            <= _MAX_DENSE_MEMORY_FRACTION * get_working_memory_floats()
            and np.isfinite(to_float64(node.training_outputs).sum())
        )

    @classmethod
    def classify_output_change(cls, node: TransformerNode, input_change: DataChange) -> DataChange:
        return max(input_change, DataChange.AFFINE)

    @property
    def is_approximate(self) -> bool:
        """False: an input change that makes a column constant also changes its scale greatly."""
        return False

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Unique ids for the rows whose removal makes a column's spread zero or nonzero, (n,).

        The spread is the quantile range of a ``RobustScaler``, and otherwise the full range. A
        scaler leaves a column without spread unscaled.
        """
        if self.transformer.scale_ is None:
            return np.zeros(self.n_samples, np.intp)
        lower_level, upper_level = (
            np.array(getattr(self.transformer, "quantile_range", (0, 100))) / 100
        )
        # Only a column whose middle value fills the range can have no spread.
        # For the full range, that value is in all rows but one, so three rows determine it.
        rows = slice(3 if upper_level - lower_level == 1 else None)
        middle_values = np.quantile(
            self._Z[rows], (lower_level + upper_level) / 2, 0, method="nearest"
        )
        min_tie_count = (upper_level - lower_level) * (self.n_samples - 2) - 1
        Z = self._Z[:, (middle_values == self._Z).sum(axis=0) >= min_tie_count]
        quantiles = ColumnQuantiles(Z)
        lower, upper = (
            quantiles.compute_quantile_without_row(level, Z) for level in (lower_level, upper_level)
        )
        has_spread = np.ptp(np.quantile(Z, [lower_level, upper_level], axis=0), axis=0) > 0
        return assign_unique_ids(((upper > lower) != has_spread).any(axis=1))

    @cached_property
    def _Z(self) -> Array:
        return to_dense(to_float64(self.node.training_outputs))

    @cached_property
    def _shift_scale_loo_deltas(self) -> tuple[Array, Array]:
        return compute_scaler_loo_deltas(self.transformer, self._Z, self.node.sample_weight)

    @cached_property
    def relative_state_change(self) -> Array:
        shift, scale_delta = self._shift_scale_loo_deltas
        stds = self._Z.std(axis=0)
        return (
            np.abs(scale_delta) / (1 + scale_delta) + np.abs(shift) / np.where(stds > 0, stds, 1)
        ).max(axis=1)

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        shift_gradient, scale_gradient = self._compute_shift_scale_gradients(adjoint, test_record)
        shift, scale_delta = self._shift_scale_loo_deltas
        return shift_gradient @ shift.T + scale_gradient @ scale_delta.T

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        """Compute the input adjoint, including the path through the fitted statistics.

        As in the backward pass of batch normalization, for each functional f it is

            [G_jc + Σ_φ (∂f / ∂φ_c) (∂φ_c / ∂Z_jc)] · multiplier_c,

        where φ is the shift or the scale ratio, and the scaler multiplies input column c by
        ``multiplier_c``. The sum is 0 for test rows.
        """
        N = adjoint.shape[1]
        derivatives_and_gradients = zip(
            self._shift_scale_derivatives,
            self._compute_shift_scale_gradients(adjoint, test_record),
            strict=True,
        )
        total_adjoint = adjoint.with_added_terms(
            *(
                ElementwiseTerm(pad_with_zero_rows(derivative, N), gradient)
                for derivative, gradient in derivatives_and_gradients
            )
        )
        scale = (
            np.ones(adjoint.shape[2])
            if self.transformer.scale_ is None
            else self.transformer.scale_
        )
        multipliers = scale if isinstance(self.transformer, MinMaxScaler) else 1 / scale
        return total_adjoint.right_multiply(
            sparse.diags_array(multipliers.astype(np.float64), format="csr")
        )

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        return classify_groups(group_matrix, self._find_varying_rows(added_record))

    def _find_varying_rows(self, added_record: TransformRecord) -> Array:
        """Return a mask of the added rows that vary a constant column, which is then scaled."""
        constant_columns = np.flatnonzero(~np.isnan(self._constant_column_values))
        if not len(constant_columns):
            return np.zeros(count_rows(added_record.outputs), bool)
        values = to_float64(added_record.outputs)[:, constant_columns]
        return np.concatenate(
            [
                (to_dense(values[batch]) != self._constant_column_values[constant_columns]).any(
                    axis=1
                )
                for batch in generate_batches(*values.shape)
            ]
        )

    @cached_property
    def _constant_column_values(self) -> Array:
        """The output value of each column that the scaler treats as constant; NaN for others."""
        if isinstance(self.transformer, RobustScaler):
            return np.full(self.transformer.n_features_in_, np.nan)
        first_row = to_dense(to_float64(self.node.training_outputs[:1])).ravel()
        return np.where(get_constant_column_mask(self.transformer), first_row, np.nan)

    def _compute_shift_scale_gradients(
        self, adjoint: Adjoint, test_record: TransformRecord
    ) -> tuple[Array, Array]:
        """Compute the gradients in the shift, ``−Σ_j G_jc``, and scale, ``−Σ_j G_jc Z_jc``."""
        Z = to_dense(stack_train_and_test_rows(self._Z, test_record.outputs))
        shift_gradient = -adjoint.compute_weighted_column_sums(np.ones(Z.shape))
        return shift_gradient, -adjoint.compute_weighted_column_sums(Z)

    @cached_property
    def _shift_scale_derivatives(self) -> tuple[Array, Array]:
        """The derivatives of the shift and of the scale ratio in each entry of Z, both (n, d).

        For ``MinMaxScaler`` the scale ratio is ``(max − min) / (range_max − range_min)`` and the
        shift is ``min − range_min · scale_ratio``. For ``MaxAbsScaler`` the scale ratio is
        ``max |z|``. For other scalers the update object computes the derivatives.
        """
        Z = self._Z
        all_columns = np.arange(Z.shape[1])
        shift_derivative, scale_derivative = np.zeros((2, *Z.shape))
        update = build_scaler_update(
            self.transformer, Z, all_columns, all_columns, 1.0, self.node.sample_weight
        )
        if isinstance(update, MinMaxScalerUpdate):
            Z_updated = Z[:, update.column_indices]
            if update.range_min is None:
                scale_derivative[:, update.column_indices] = ColumnQuantiles(
                    np.abs(Z_updated)
                ).compute_quantile_derivative(1) * np.sign(Z_updated)
            else:
                min_derivative, max_derivative = map(
                    ColumnQuantiles(Z_updated).compute_quantile_derivative, (0, 1)
                )
                scale_derivative[:, update.column_indices] = range_derivative = (
                    max_derivative - min_derivative
                ) / (update.range_max - update.range_min)
                shift_derivative[:, update.column_indices] = (
                    min_derivative - update.range_min * range_derivative
                )
        elif update is not None:
            (
                shift_derivative[:, update.column_indices],
                scale_derivative[:, update.column_indices],
            ) = update.compute_scaling_derivatives(Z, np.arange(self.n_samples))
        return shift_derivative, scale_derivative


class FinalScalerRule(ScalerRule):
    """A final scaler, whose refit the objective computes from the scaled columns.

    Two cases cannot be recovered from those columns, and are reported as discontinuities: removing
    outliers that caused a loss of precision, and adding a row that varies a constant column.
    """

    @cached_property
    def relative_state_change(self) -> Array:
        return np.zeros(self.n_samples)

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        if not len(self._precision_loss_masks):
            return np.zeros(self.n_samples, np.intp)
        return assign_unique_ids(
            self.classify_change_on_removal(sparse.eye_array(self.n_samples, format="csr")) > 0
        )

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        return (
            super().compute_vjp(adjoint, test_record)
            if ScalerRule.supports_transformer(self.node)
            else None
        )

    def classify_change_on_removal(self, group_matrix: Matrix) -> IndexArray:
        removes_all_outliers = np.zeros(group_matrix.shape[0], bool)
        for outlier_mask in self._precision_loss_masks:
            removes_all_outliers |= group_matrix @ outlier_mask == outlier_mask.sum()
        return StateChange.DISCRETE * removes_all_outliers

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        """Return DISCRETE for each group that varies a constant column, else NONE."""
        return StateChange.DISCRETE * (group_matrix @ self._find_varying_rows(added_record) > 0)

    @cached_property
    def _precision_loss_masks(self) -> list[Array]:
        """A 0/1 outlier mask, (n,), for each column in which scaling lost precision.

        Extreme outliers dominate the shift and the scale, so that the other rows' scaled values
        differ only in their last digits. A column is checked if its interquartile range, on at most
        1000 rows, is below a heuristic multiple of its rounding error.
        """
        Z = self.node.training_outputs
        if sparse.issparse(Z) or isinstance(self.transformer, RobustScaler):
            return []
        if isinstance(self.transformer, StandardScaler) and not self.transformer.with_std:
            return []
        Z = np.asarray(Z)
        resolution = np.finfo(Z.dtype).eps / MIN_VARIANCE_RATIO**0.5 / MIN_VARIANCE_RATIO**0.25
        subsample = slice(None, None, 1 + self.n_samples // 1000)
        lower_quartile, upper_quartile = np.quantile(Z[subsample], [0.25, 0.75], axis=0)
        masks = []
        for c in np.flatnonzero(
            upper_quartile - lower_quartile < resolution * np.abs(upper_quartile)
        ):
            outlier_mask = np.abs(Z[:, c] - upper_quartile[c]) > resolution * np.abs(
                upper_quartile[c]
            )
            if (
                outlier_mask.any()
                and np.ptp(to_float64(self.node.training_inputs)[~outlier_mask, c]) > 0
            ):
                masks.append(1.0 * outlier_mask)
        return masks
