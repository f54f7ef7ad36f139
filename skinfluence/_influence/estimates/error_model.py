"""A model of each Newton step's relative error e against its refit, in the H-norm.

    e = s / √(1 + s²) + max_relative_change
    s = third-order error + leverage error + omitted indirect change + nonsmoothness error

Each component states whether it is derived, measured or heuristic. The model only has to rank the
steps and have the right order of magnitude: `refinement` calibrates it by refits.
"""

import numpy as np

from ..._linalg.leverage import InverseHessianForm
from ..._optimize.optimum import Optimum
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array

# Sentinel for an unknown relative error. Such a step is refitted first.
UNKNOWN_RELATIVE_ERROR = 100.0
# Measured: a step's relative error per unit change in the raw predictions. On tables, images, text
# and embeddings the median is 0.01 to 0.1, and few rows exceed this value.
_ERROR_PER_UNIT_RAW_DELTA = 0.25
# Heuristic: lower bound on 1 − hat, which limits how much a hat value near 1 amplifies that error.
_MIN_ONE_MINUS_HAT = 0.1
# Heuristic: the error from an indirect change that was too expensive to solve for.
_OMITTED_INDIRECT_CHANGE_ERROR = 0.02
# Heuristic: the error of a typical step across non-differentiable points of the L1 term, and of a
# nonsmooth loss. No formula bounds it, so it is set high enough that every call measures it.
_NONSMOOTH_L1_ERROR = 0.02
_NONSMOOTH_LOSS_ERROR = 0.05
# Measured on embeddings: the fraction of a step's error that remains after Chebyshev's correction.
_CHEBYSHEV_REMAINING_ERROR_FRACTION = 0.5


def estimate_third_order_error(
    optimum: Optimum,
    raw_prediction: Array,
    raw_delta: Array,
    squared_norm: Array,
    hat_values: Array,
) -> Array:
    """Estimate the error from the change in other rows' curvature, (m,).

        _ERROR_PER_UNIT_RAW_DELTA × max(|Δ|, √L ‖step‖ / 2) × |loss‴| / loss″ / √(1 − hat)

    Derived, except for the measured factor: a prediction change Δ changes its row's curvature by a
    fraction of at most ``|Δ| |loss‴| / loss″``. Rows similar to the perturbed one change by about
    its `raw_delta`. By Cauchy-Schwarz, a row of typical leverage L changes by at most
    ``√L ‖step‖``, of which half is counted. `squared_norm` is (m,); the other arrays are (1 or K,
    m).
    """
    third_derivative_bound = optimum.objective.loss.compute_third_derivative_bound(raw_prediction)
    if not np.any(third_derivative_bound):
        return np.zeros(len(squared_norm))
    weights = np.abs(optimum.hat_values)
    typical_leverage = safe_divide(np.sum(weights * optimum.leverage.get_diagonal()), weights.sum())
    typical_raw_delta = np.sqrt(squared_norm * typical_leverage) / 2
    curvature_change = (
        third_derivative_bound * np.maximum(np.abs(raw_delta), typical_raw_delta)
    ).max(axis=0)
    # The Hessian without the row has less curvature along the step, which amplifies the error.
    one_minus_hat = np.maximum(1 - hat_values.max(axis=0), _MIN_ONE_MINUS_HAT)
    return _ERROR_PER_UNIT_RAW_DELTA * curvature_change / one_minus_hat**0.5


def estimate_error_from_leverage(
    leverage: InverseHessianForm, gradient: Array, dual_coef: Array
) -> Array:
    """Estimate the error from approximate leverages, (m,), given their measured relative error.

    Derived: in ``c = g + D Δ``, only ``D Δ`` depends on the leverage, so that relative error is
    multiplied by ``min(‖c − g‖₁ / ‖c‖₁, 1)``.
    """
    leverage_term = np.abs(dual_coef - gradient).sum(axis=0)
    leverage_fraction = safe_divide(leverage_term, np.abs(dual_coef).sum(axis=0))
    return leverage.relative_error * np.minimum(leverage_fraction, 1)


def get_omitted_indirect_change_error(is_incomplete: bool) -> float:
    return _OMITTED_INDIRECT_CHANGE_ERROR if is_incomplete else 0.0


def estimate_nonsmoothness_error(optimum: Optimum, squared_norm: Array) -> Array | float:
    """Estimate the error from crossing non-differentiable points, as ∝ √‖step‖ (heuristic)."""
    objective = optimum.objective
    if not objective.is_nonsmooth:
        return 0.0
    typical_error = _NONSMOOTH_L1_ERROR if objective.loss.is_smooth else _NONSMOOTH_LOSS_ERROR
    return typical_error * safe_divide(squared_norm, squared_norm.mean()) ** 0.25


def combine_error_components(
    error_component_sum: Array, max_relative_change: Array, is_unreliable: Array
) -> Array:
    """Combine the sum s of the error components into the relative error e, (m,).

    The components saturate at 1, since such a step still has about the right magnitude. Derived:
    the second-order terms in the weights and penalties add `max_relative_change`.
    """
    error = error_component_sum / np.sqrt(1 + error_component_sum**2) + max_relative_change
    return np.where(
        is_unreliable, UNKNOWN_RELATIVE_ERROR, np.minimum(error, UNKNOWN_RELATIVE_ERROR)
    )


def compute_squared_norm_floor(
    squared_norm: Array, max_relative_change: Array, is_unreliable: Array
) -> Array:
    """Compute a heuristic lower bound on each step's squared H-norm, (m,).

    A row can change a penalty or the Hessian's null space even though its step is zero. Its
    relative error then needs a non-zero norm to refer to.
    """
    return squared_norm.mean() * (np.minimum(max_relative_change, 1) ** 2 + is_unreliable)


def add_active_set_change_error(relative_error: Array, hat_value_delta: Array) -> Array:
    """Add the error from L1 coefficients that enter or leave the active set.

    Derived: the step uses the row's old hat value, so its relative error is about
    `hat_value_delta`.
    """
    return np.hypot(relative_error, np.minimum(hat_value_delta, 1))


def reduce_chebyshev_corrected_error(relative_error: Array, is_corrected: Array) -> Array:
    """Reduce `relative_error` where `is_corrected`, unless it exceeds 1."""
    return np.where(
        is_corrected & (relative_error <= 1),
        _CHEBYSHEV_REMAINING_ERROR_FRACTION * relative_error,
        relative_error,
    )
