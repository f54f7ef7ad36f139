"""Row selection and error metrics for comparing estimates with exact refits."""

from dataclasses import replace

import numpy as np
from sklearn.utils import Bunch

from ..._analysis.explainer_state import ExplainerState
from ..._analysis.functionals import LossFunctional
from ..._engine.engine import InfluenceEngine
from ..._engine.quantities import Quantity
from ..._objective.perturbation import Perturbation
from ..._utils.typing import Array, IndexArray
from ..mean_loss import compute_mean_influence

# The number of rows that `verify` selects by default from each end of the ranking.
_DEFAULT_ROWS_PER_SIGN = 50


def select_extreme_rows(state: ExplainerState, functional: LossFunctional) -> IndexArray:
    """Select the most helpful and most harmful rows, among those whose refit has an optimum."""
    order = np.argsort(-compute_mean_influence(state, functional).values, kind="stable")
    order = order[state.compute_removable_mask()[order]]
    while True:
        row_indices = select_from_both_ends(order)
        is_divergent = state.approximator.detect_divergence_on_removal(row_indices)
        if not is_divergent.any():
            return row_indices
        order = order[~np.isin(order, row_indices[is_divergent])]


def select_from_both_ends(ranked_indices: IndexArray) -> IndexArray:
    return np.delete(ranked_indices, slice(_DEFAULT_ROWS_PER_SIGN, -_DEFAULT_ROWS_PER_SIGN))


def compute_reference_loss_deltas(
    state: ExplainerState, functional: LossFunctional, perturbation: Perturbation
) -> Array:
    """Compute the test loss deltas, (t, m), by refits that share no shortcut with the estimate."""
    quantity = Quantity(replace(functional, is_first_order=False))
    return InfluenceEngine(state).compute_reference_removals(quantity, perturbation)


def build_verification_report(row_indices: IndexArray, predicted: Array, actual: Array) -> Bunch:
    squared_error = np.sum((predicted - actual) ** 2)
    return Bunch(
        rows=row_indices,
        predicted=predicted,
        actual=actual,
        r2=1 - compute_error_ratio(squared_error, np.sum((actual - actual.mean()) ** 2)),
        relative_error=compute_error_ratio(squared_error, np.sum(actual**2)) ** 0.5,
    )


def compute_error_ratio(squared_error: float, squared_norm: float) -> float:
    """Return ``squared_error / squared_norm``. For a zero norm, return 1 if the error is > 0."""
    return float(squared_error / squared_norm) if squared_norm else float(squared_error > 0)
