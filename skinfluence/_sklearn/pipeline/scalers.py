"""Find the affine scalers whose outputs reach the linear model unchanged."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from ..._objective.design_matrix import DesignMatrix
from ..._objective.scaling.scaler_updates import (
    ConstantColumnRule,
    MinMaxScalerUpdate,
    RobustScalerUpdate,
    ScalerUpdate,
    StandardScalerUpdate,
)
from ..._utils.arrays import to_dense
from ..._utils.memory import get_working_memory_floats
from ..._utils.typing import Array, Estimator, IndexArray, Matrix
from .graph import TransformerGraph, flatten_pipeline, iter_union_branches
from .nodes import TransformerNode
from .options import BOOLEAN, OptionTable, has_supported_options
from .proxies import is_passthrough_or_drop

AFFINE_SCALER_OPTIONS: OptionTable = {
    StandardScaler: {"copy": BOOLEAN, "with_mean": BOOLEAN, "with_std": BOOLEAN},
    MinMaxScaler: {"copy": BOOLEAN, "feature_range": (tuple,), "clip": (False,)},
    MaxAbsScaler: {"copy": BOOLEAN, "clip": (False,)},
    RobustScaler: {
        "copy": BOOLEAN,
        "with_centering": BOOLEAN,
        "with_scaling": BOOLEAN,
        "quantile_range": (tuple,),
        "unit_variance": BOOLEAN,
    },
}
_EPS = np.finfo(np.float64).eps
# The index of a scaler's column that a feature selector removes before the model.
_NO_COLUMN_INDEX = -1


def is_affine_scaler(transformer: Estimator) -> bool:
    """Return True if `transformer` is a scaler that only shifts and rescales each column."""
    return has_supported_options(transformer, AFFINE_SCALER_OPTIONS)


def find_final_scalers(
    graph: TransformerGraph, X: Matrix, has_unpenalized_intercept: bool
) -> dict[TransformerNode, ScalerUpdate | None]:
    """Return a `ScalerUpdate` for each scaler node that produces columns of X and is refitted.

    X is the final estimator's input. The value is None if refitting the scaler changes no column.
    """
    updates = {}
    for node, column_indices, branch_weight in _iter_final_scalers(
        graph.transformers, np.arange(X.shape[1]), 1.0
    ):
        scaler_column_indices = np.flatnonzero(column_indices != _NO_COLUMN_INDEX)
        # Quantiles are computed from a dense copy.
        exceeds_memory = (
            type(node.transformer) is RobustScaler
            and sparse.issparse(X)
            and 4 * X.shape[0] * len(scaler_column_indices) > get_working_memory_floats()
        )
        if not node.fixed_reason and not exceeds_memory:
            scaler_column_indices = scaler_column_indices[
                np.argsort(column_indices[scaler_column_indices])
            ]
            updates[node] = build_scaler_update(
                node.transformer,
                X,
                column_indices[scaler_column_indices],
                scaler_column_indices,
                branch_weight,
                node.sample_weight,
                has_unpenalized_intercept,
            )
    return updates


def _iter_final_scalers(
    transformers: list[Estimator], column_indices: IndexArray, branch_weight: float
) -> Iterator[tuple[TransformerNode, IndexArray, float]]:
    """Yield each final scaler, the indices of its output columns in X, and its branch weight.

    `column_indices` maps the output columns of the last of `transformers` to columns of X.
    `branch_weight` is the product of the enclosing unions' ``transformer_weights``.
    """
    active_transformers = [
        transformer for transformer in transformers if not is_passthrough_or_drop(transformer)
    ]
    if not active_transformers:
        return
    *upstream_transformers, last_transformer = active_transformers
    if isinstance(last_transformer, TransformerNode) and is_affine_scaler(
        last_transformer.transformer
    ):
        yield last_transformer, column_indices, branch_weight
    elif isinstance(last_transformer, TransformerNode) and isinstance(
        last_transformer.transformer, SelectorMixin
    ):
        support = last_transformer.transformer.get_support()
        input_column_indices = np.full(len(support), _NO_COLUMN_INDEX)
        input_column_indices[support] = column_indices
        yield from _iter_final_scalers(upstream_transformers, input_column_indices, branch_weight)
    elif isinstance(last_transformer, ColumnTransformer | FeatureUnion):
        for transformer, output_slice, inner_weight, _ in iter_union_branches(
            last_transformer, len(column_indices)
        ):
            yield from _iter_final_scalers(
                list(flatten_pipeline(transformer)),
                column_indices[output_slice],
                branch_weight * inner_weight,
            )


def build_scaler_update(
    scaler: Estimator,
    X: Matrix,
    column_indices: IndexArray,
    scaler_column_indices: IndexArray,
    branch_weight: float,
    sample_weight: Array | None,
    has_unpenalized_intercept: bool = False,
) -> ScalerUpdate | None:
    """Build the `ScalerUpdate` that describes how a refit of `scaler` changes columns of X.

    ``X[:, column_indices]`` is `branch_weight` times the scaler's output columns
    `scaler_column_indices`. Thresholds for constant columns are converted to the units of X.
    Columns that the scaler found constant are excluded, except for ``RobustScaler``. Return
    None if no column remains.
    """
    if not branch_weight or not len(scaler_column_indices):
        return None
    scale_multipliers = abs(branch_weight) * _get_scale_multipliers(scaler)[scaler_column_indices]
    if isinstance(scaler, RobustScaler):
        return _build_robust_scaler_update(
            scaler, to_dense(X[:, column_indices]), column_indices, branch_weight, scale_multipliers
        )
    is_varying = ~get_constant_column_mask(scaler)[scaler_column_indices]
    if not is_varying.any():
        return None
    column_indices = column_indices[is_varying]
    scaler_column_indices = scaler_column_indices[is_varying]
    scale_multipliers = scale_multipliers[is_varying]
    if isinstance(scaler, StandardScaler):
        fallback_scale_ratio = (
            scale_multipliers / abs(branch_weight)
            if not (scaler.with_mean or has_unpenalized_intercept)
            else 0 * scale_multipliers + 1
        )
        # scikit-learn's bound on the rounding error of a standard deviation: n * eps * |mean|.
        spread_threshold = (
            X.shape[0] * _EPS * np.abs(scaler.mean_[scaler_column_indices]) * scale_multipliers
        )
        return _build_standard_scaler_update(
            scaler,
            DesignMatrix(X, False).select_columns(column_indices),
            column_indices,
            sample_weight,
            ConstantColumnRule(spread_threshold, fallback_scale_ratio),
        )
    constant_column_rule = ConstantColumnRule(
        10 * _EPS * scale_multipliers, np.ones(len(scaler_column_indices))
    )
    if isinstance(scaler, MaxAbsScaler):
        return MinMaxScalerUpdate(X, column_indices, None, abs(branch_weight), constant_column_rule)
    range_min, range_max = np.sort(branch_weight * np.array(scaler.feature_range))
    if range_min and not has_unpenalized_intercept:
        constant_column_rule = constant_column_rule._replace(
            fallback_scale_ratio=scale_multipliers / (range_max - range_min)
        )
    return MinMaxScalerUpdate(X, column_indices, range_min, range_max, constant_column_rule)


def get_constant_column_mask(scaler: Estimator) -> Array:
    """Return a boolean mask of the columns that `scaler` leaves unscaled as constant.

    For ``StandardScaler(with_std=False)`` it is all False if it centers, and otherwise all True.
    """
    if isinstance(scaler, StandardScaler):
        if not scaler.with_std:
            return np.full(scaler.n_features_in_, not scaler.with_mean)
        return ~np.isclose(scaler.scale_**2, scaler.var_, rtol=1e-6, atol=0)
    spread = scaler.max_abs_ if isinstance(scaler, MaxAbsScaler) else scaler.data_range_
    return spread < 10 * np.finfo(spread.dtype).eps


def _get_scale_multipliers(scaler: Estimator) -> Array:
    """Return the factor by which `scaler` multiplies each input column."""
    if scaler.scale_ is None:
        return np.ones(scaler.n_features_in_)
    scale = scaler.scale_.astype(np.float64)
    return scale if isinstance(scaler, MinMaxScaler) else 1 / scale


def _build_standard_scaler_update(
    scaler: Estimator,
    Z: DesignMatrix,
    column_indices: IndexArray,
    sample_weight: Array | None,
    constant_column_rule: ConstantColumnRule,
) -> StandardScalerUpdate:
    """Build the update from the weighted mean and variance of the scaled columns Z."""
    normalized_weights = (
        np.full(Z.n, 1 / Z.n) if sample_weight is None else sample_weight / sample_weight.sum()
    )
    mean = Z.rmatmul(normalized_weights)
    variance = (
        Z.compute_column_sum_squares(normalized_weights) - mean**2
        if scaler.with_std
        else np.ones(len(column_indices))
    )
    return StandardScalerUpdate(
        column_indices,
        sample_weight,
        scaler.with_mean,
        scaler.with_std,
        mean,
        variance,
        constant_column_rule,
    )


def _build_robust_scaler_update(
    scaler: Estimator,
    Z: Array,
    column_indices: IndexArray,
    branch_weight: float,
    scale_multipliers: Array,
) -> RobustScalerUpdate:
    """Build the update from the scaled columns Z, (n, columns).

    The scaler maps the quantile range to ``|branch_weight|``, times the standard normal's range
    if ``unit_variance=True``. A negative `branch_weight` mirrors the quantile levels.
    """
    lower_level, upper_level = np.array(scaler.quantile_range) / 100
    target_spread = abs(branch_weight) * (
        ndtri(upper_level) - ndtri(lower_level) if scaler.unit_variance else 1
    )
    quantile_range = (
        (lower_level, upper_level) if branch_weight > 0 else (1 - upper_level, 1 - lower_level)
    )
    constant_column_rule = ConstantColumnRule(
        10 * _EPS * scale_multipliers, scale_multipliers / target_spread
    )
    Z = Z.astype(np.float64)
    return RobustScalerUpdate(
        column_indices,
        Z,
        scaler.with_centering,
        quantile_range if scaler.with_scaling else None,
        target_spread,
        constant_column_rule,
    )
