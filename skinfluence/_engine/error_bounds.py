"""Heuristic bounds on the error of the transformers' first-order effect."""

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._utils.arrays import safe_divide
from .._utils.typing import Array
from .transformer_effects import TransformerEffect

# Until refits have measured it, a transformer without a derivative is assumed to change each entry
# by this fraction.
_NO_DERIVATIVE_RELATIVE_ERROR = 0.3


def estimate_linearization_error_bounds(state: ExplainerState, effect: TransformerEffect) -> Array:
    """Bound the error of each entry that is due to the transformers with a rule, (..., m).

    With ρ the relative state change capped at 1, h the dropped row's hat value, and M the result of
    `_compute_smoothed_magnitudes`, the bound is

        min(ρ + h, 1) M(effect) + ρ M(total estimate).

    The first term is the error of linearizing at the full-data optimum. The second arises because
    the state change also alters the row's effect on the model.
    """
    relative_change = np.minimum(effect.sensitivity.relative_state_change, 1)
    bounds = relative_change * _compute_smoothed_magnitudes(effect.total_estimate)
    if effect.values.any():
        hat_values = state.optimum.sketched_optimum.hat_values.mean(axis=0)
        bounds += np.minimum(relative_change + hat_values, 1) * _compute_smoothed_magnitudes(
            effect.values
        )
    return bounds


def estimate_missing_derivative_bounds(total_estimate: Array) -> Array:
    """Bound the effect of the transformers that have no derivative, (..., m).

    The bound includes the root mean square of each test row's entries, since a row may affect a
    transformer even if it has no effect on the model. It only sets the order of the refits and of
    their sample, which then measure its scale.
    """
    return _NO_DERIVATIVE_RELATIVE_ERROR * (
        _compute_smoothed_magnitudes(total_estimate) + compute_root_mean_square(total_estimate, -1)
    )


def compute_root_mean_square(values: Array, axis: int) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis, keepdims=True))


def _compute_smoothed_magnitudes(values: Array) -> Array:
    """Compute ``(|v_ti| + a_t b_i) / 2``: each magnitude averaged with a rank-one approximation.

    ``a_t`` is the root mean square of row t of `values`, and ``b_i`` that of ``v_ti / a_t`` over t.
    An entry that is small by chance may have as large an error as the others.
    """
    flat = values.reshape(-1, values.shape[-1])
    test_row_rms = compute_root_mean_square(flat, 1)
    typical_magnitudes = test_row_rms * compute_root_mean_square(safe_divide(flat, test_row_rms), 0)
    return (np.abs(flat) + typical_magnitudes).reshape(values.shape) / 2
