"""The rule for ``SimpleImputer``."""

from collections import Counter
from contextlib import suppress
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.utils import check_array

from ..._objective.scaling.quantiles import ColumnQuantiles
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.options import ANY_VALUE, BOOLEAN
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._utils.arrays import safe_divide
from ..._utils.indexing import is_missing
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from ..adjoint import Adjoint
from .base import DataChange, StateChange, TransformerRule, generate_hash_keys, to_float64
from .input_kinds import DENSE_TABLE_KINDS

_CONTINUOUS_STRATEGIES = ("mean", "median")


class SimpleImputerRule(TransformerRule):
    """All missing entries of column c are set to its statistic, so the first-order effect is

        Σ_c Δstatistic_c Σ_{j missing in c} G_jc.

    This applies to the mean and the median. A mode changes only discontinuously, and a constant
    does not change.
    """

    supported_options = {
        SimpleImputer: {
            "missing_values": ANY_VALUE,
            "strategy": (*_CONTINUOUS_STRATEGIES, "most_frequent", "constant"),
            "fill_value": (None, str, Real),
            "copy": BOOLEAN,
            "add_indicator": BOOLEAN,
            "keep_empty_features": BOOLEAN,
        }
    }
    supported_input_kinds = DENSE_TABLE_KINDS
    has_derivative = True

    @classmethod
    def classify_output_change(cls, node: TransformerNode, input_change: DataChange) -> DataChange:
        imputer = node.transformer
        imputes_continuously = (
            imputer.strategy in _CONTINUOUS_STRATEGIES
            and _find_missing_entries(imputer, _convert_input(imputer, node.training_inputs)).any()
        )
        return DataChange.ARBITRARY if input_change or imputes_continuously else DataChange.NONE

    def affects_outputs(self, other_record: TransformRecord) -> bool:
        return bool(
            self._training_missing_mask.any()
            or self._compute_missing_mask(other_record.inputs).any()
        )

    @cached_property
    def relative_state_change(self) -> Array:
        """``max_c |Δstatistic_c| √(missing fraction_c) / std_c`` for each dropped row, (n,)."""
        if self.transformer.strategy not in _CONTINUOUS_STRATEGIES:
            return np.zeros(self.n_samples)
        imputed = to_float64(self.node.training_outputs)[:, : len(self._kept_column_indices)]
        # The floor 1/n covers columns that have missing values only in test rows.
        missing_fractions = np.maximum(
            self._training_missing_mask[:, self._kept_column_indices].mean(axis=0),
            1 / self.n_samples,
        )
        return safe_divide(
            np.abs(self._statistic_loo_deltas) * np.sqrt(missing_fractions), imputed.std(axis=0)
        ).max(axis=1)

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Unique ids for rows whose removal changes the output columns, (n,).

        With ``strategy="most_frequent"``, other rows that change the modes of the same columns
        share an id: each such mode goes to its runner-up.
        """
        mode_hashes = np.zeros(self.n_samples, np.uint64)
        keys = generate_hash_keys(self.transformer.n_features_in_)
        for c, column_mode in self._column_modes.items():
            if column_mode.is_changed_by_removal():
                mode_hashes[column_mode.is_mode] += keys[c]
        return self._assign_discontinuity_ids(
            mode_hashes,
            self._find_column_changing_groups(sparse.eye_array(self.n_samples, format="csr")),
        )

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        missing_mask = np.vstack(
            [self._training_missing_mask, self._compute_missing_mask(test_record.inputs)]
        )[:, self._kept_column_indices]
        imputed_adjoint = adjoint.select_columns(slice(len(self._kept_column_indices)))
        return (
            imputed_adjoint.compute_weighted_column_sums(1.0 * missing_mask)
            @ self._statistic_loo_deltas.T
        )

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        return None if self.affects_outputs(test_record) else adjoint

    def classify_change_on_removal(self, group_matrix: Matrix) -> IndexArray:
        if self.transformer.strategy == "constant":
            return StateChange.DISCRETE * self._find_column_changing_groups(group_matrix)
        return super().classify_change_on_removal(group_matrix)

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        values = _convert_input(self.transformer, added_record.inputs)
        missing_mask = _find_missing_entries(self.transformer, values)
        is_discontinuous = np.asarray(
            (~missing_mask & self._training_missing_mask.all(axis=0)).any(axis=1)
        )
        if self.transformer.add_indicator:
            is_discontinuous |= (missing_mask & ~self._training_missing_mask.any(axis=0)).any(
                axis=1
            )
        max_group_size = group_matrix.sum(axis=1).max(initial=0)
        for c, column_mode in self._column_modes.items():
            is_observed = ~missing_mask[:, c]
            is_discontinuous[is_observed] |= column_mode.find_rivals(
                values[is_observed, c], max_group_size
            )
        is_continuous = self.transformer.strategy in _CONTINUOUS_STRATEGIES
        return np.where(
            group_matrix @ is_discontinuous > 0,
            StateChange.DISCRETE,
            StateChange.CONTINUOUS if is_continuous else StateChange.NONE,
        )

    @cached_property
    def _training_missing_mask(self) -> Array:
        return self._compute_missing_mask(self.node.training_inputs)

    def _compute_missing_mask(self, X: Data) -> Array:
        return _find_missing_entries(self.transformer, _convert_input(self.transformer, X))

    @cached_property
    def _column_modes(self) -> dict[int, "_ColumnMode"]:
        """The mode of each input column with observed values; empty for other strategies."""
        if self.transformer.strategy != "most_frequent":
            return {}
        values = _convert_input(self.transformer, self.node.training_inputs)
        return {
            c: _ColumnMode(values[:, c], ~missing_mask)
            for c, missing_mask in enumerate(self._training_missing_mask.T)
            if not missing_mask.all()
        }

    @cached_property
    def _kept_column_indices(self) -> IndexArray:
        """The indices of the input columns that the imputer outputs."""
        n_kept_columns = self.node.training_outputs.shape[1]
        if self.transformer.add_indicator:
            n_kept_columns -= len(self.transformer.indicator_.features_)
        has_values = np.asarray(~self._training_missing_mask.all(axis=0))
        return (
            np.arange(n_kept_columns)
            if n_kept_columns == len(has_values)
            else np.flatnonzero(has_values)
        )

    @cached_property
    def _statistic_loo_deltas(self) -> Array:
        """The change in each statistic from dropping each row, (n, n_kept_columns).

        For a mean of n_c observed values it is ``(mean_c − x_ic) / (n_c − 1)``, or 0 if x_ic is
        missing. For a median it is computed from the order statistics.
        """
        imputed = to_float64(self.node.training_outputs)[:, : len(self._kept_column_indices)]
        missing_mask = self._training_missing_mask[:, self._kept_column_indices]
        if self.transformer.strategy == "mean":
            statistics = self.transformer.statistics_[self._kept_column_indices]
            return safe_divide(
                (statistics - imputed) * ~missing_mask, (~missing_mask).sum(axis=0) - 1
            )
        quantiles = ColumnQuantiles(np.where(missing_mask, np.nan, imputed))
        return np.nan_to_num(
            quantiles.compute_quantile_without_row(0.5, quantiles.X)
            - quantiles.compute_quantile(0.5)
        )

    def _find_column_changing_groups(self, group_matrix: Matrix) -> Array:
        """Return a boolean mask of the groups whose removal removes an output column, (m,).

        Such a group holds all observed values of a column, or all missing values of a column with
        an indicator. The latter is ignored if `ignores_zero_columns`.
        """
        masks = [~self._training_missing_mask]
        if self.transformer.add_indicator and not self.ignores_zero_columns:
            masks.append(self._training_missing_mask)
        entry_indicators = np.hstack(masks)
        entry_indicators = (
            1.0
            * entry_indicators[
                :,
                entry_indicators.any(axis=0)
                & (entry_indicators.sum(axis=0) <= group_matrix.sum(axis=1).max()),
            ]
        )
        return (group_matrix @ entry_indicators == entry_indicators.sum(axis=0)).any(axis=1)


class _ColumnMode:
    """The counts of a column's observed values. As in ``SimpleImputer``, ties go to the minimum."""

    def __init__(self, values: Array, is_observed: Array) -> None:
        self.values = values
        self.is_observed = is_observed
        self.counts = Counter(values[is_observed].tolist())
        max_count = max(self.counts.values())
        self.modes = [value for value, count in self.counts.items() if count == max_count]
        # Between values without an order, such as None and a string, any may have won the tie.
        with suppress(TypeError):
            self.modes = [min(self.modes)]
        self.mode_count = max_count

    @property
    def is_mode(self) -> Array:
        """A mask of the rows that hold the mode, (n,)."""
        modes = set(self.modes)
        return self.is_observed & [value in modes for value in self.values.tolist()]

    def is_changed_by_removal(self) -> bool:
        """Return True if the mode may change when it loses one row."""
        return any(self._may_replace_mode(value, 1) for value in self.counts)

    def find_rivals(self, values: Array, count_gain: int) -> Array:
        """Return a mask of the `values` that may become the mode with `count_gain` more rows."""
        return np.array(
            [self._may_replace_mode(value, count_gain) for value in values.tolist()], bool
        )

    def _may_replace_mode(self, value: Any, count_gain: int) -> bool:
        margin = self.counts[value] + count_gain - self.mode_count
        if margin < 0 or [value] == self.modes:
            return False
        try:
            return bool(margin > 0 or value < min(self.modes))
        except TypeError:
            return True


def _convert_input(imputer: Estimator, X: Data) -> Array:
    """Convert `X` to the array that `imputer` works on, in which None and NA may become NaN."""
    dtype: Any = [np.float64, np.float32]
    if imputer.strategy not in _CONTINUOUS_STRATEGIES:
        has_strings = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
        dtype = object if has_strings else None
    return check_array(X, dtype=dtype, ensure_all_finite=False, ensure_min_samples=0)


def _find_missing_entries(imputer: Estimator, values: Array) -> Array:
    """Return a mask of the entries that equal ``imputer.missing_values``, (n, d)."""
    marker = imputer.missing_values
    if marker is None or not is_missing(marker):
        return np.asarray(values == marker)
    if isinstance(marker, Real) or values.dtype != object:
        return np.asarray(values != values)
    # The marker ``pd.NA`` also matches None and NaN.
    return np.vectorize(is_missing, otypes=[bool])(values)
