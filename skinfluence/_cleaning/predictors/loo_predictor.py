"""Approximate leave-one-out predictions from an internal model that can be refitted.

Wrong labels also bias the predictions for other rows, so the model can be refitted with probable
errors down-weighted, or with other labels.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._influence.estimates.alo import compute_leave_one_out_step
from ..._influence.refit.model import refit_model
from ..._linalg.inverse import InverseHessianOperator
from ..._linalg.inverse_config import InverseConfig
from ..._objective.design_matrix import DesignMatrix
from ..._objective.objective import Objective
from ..._objective.perturbation import Perturbation
from ..._optimize.iterate import Iterate
from ..._optimize.minimize import minimize_objective
from ..._optimize.optimum import Optimum
from ..._utils.typing import Array, IndexArray

# A loose tolerance is sufficient for scoring labels.
_CONVERGENCE_TOL = 1e-2
# Groups are left out in this number of folds, and not one at a time.
_GROUP_FOLD_COUNT = 10


class LooPredictions(NamedTuple):
    optimum: Optimum
    # Each row's leave-one-out raw prediction, and the diagonal of zᵀ H⁻¹ z under the Hessian
    # without that row, both (K, n).
    raw_prediction: Array
    inverse_hessian_form: Array


class LooPredictor:
    """Refits an objective, warm-started from the previous fit, and predicts out of sample.

    Rows with the same id in `groups`, (n,), are left out together. The first fit uses
    `preconditioner`, if one is given.
    """

    def __init__(
        self,
        initial_iterate: Iterate,
        inverse_config: InverseConfig,
        groups: IndexArray | None,
        preconditioner: InverseHessianOperator | None = None,
    ) -> None:
        self.objective = initial_iterate.objective
        self.inverse_config = (
            inverse_config
            if self.objective.is_quadratic
            else replace(inverse_config, precision="single")
        )
        self.fold_row_indices = None if groups is None else _assign_groups_to_folds(groups)
        self.theta = initial_iterate.theta
        self.preconditioner = preconditioner

    def fit(self, sample_weight: Array | float = 1.0, y: Array | None = None) -> LooPredictions:
        """Fit with the row weights multiplied by `sample_weight`, and with targets `y` if given.

        Each row's prediction is one Newton step on the objective without that row (Rahnama Rad and
        Maleki, 2020). With groups, it comes from a refit without the row's fold.
        """
        objective = self.objective.with_fixed_weights(self.objective.weights.values * sample_weight)
        if y is not None:
            objective = replace(objective, y=y)
        tol = None if objective.is_quadratic else _CONVERGENCE_TOL
        optimum = minimize_objective(
            Iterate(objective, self.theta), self.inverse_config, tol, self.preconditioner
        )
        self.theta = optimum.theta
        self.preconditioner = optimum.inverse

        pointwise_hessian = optimum.hessian.pointwise_hessian
        loo_step = compute_leave_one_out_step(
            optimum.sketched_optimum.leverage, pointwise_hessian, optimum.pointwise_gradient
        )
        raw_delta = loo_step.raw_delta
        if self.fold_row_indices is not None:
            design = objective.design
            perturbation = Perturbation.from_dropped_rows(self.fold_row_indices, design.n)
            param_deltas = refit_model(optimum, perturbation, _CONVERGENCE_TOL, on_failure="keep")
            for row_indices, param_delta in zip(self.fold_row_indices, param_deltas, strict=True):
                raw_delta[:, row_indices] = design.select_rows(row_indices).matmul(param_delta)
        inverse_hessian_form = np.broadcast_to(
            loo_step.loo_leverage.get_diagonal(), raw_delta.shape
        )
        return LooPredictions(optimum, optimum.raw_prediction + raw_delta, inverse_hessian_form)


def compute_column_variances(design: DesignMatrix, weights: Array) -> Array:
    """Compute each feature's weighted variance, (d,). Values at rounding level become zero."""
    normalized_weights = weights / weights.sum()
    mean_squares = design.compute_column_sum_squares(normalized_weights)
    variances = mean_squares - design.rmatmul(normalized_weights) ** 2
    return np.where(variances > 1e-12 * mean_squares, variances, 0)[: design.d]


def with_l2_penalty(
    objective: Objective, l2: Array | float, intercept_l2: float = 0.0
) -> Objective:
    """Return `objective` with the penalty `l2` on features and `intercept_l2` on the intercept."""
    design = objective.design
    penalty = np.full((1, design.p), intercept_l2)
    penalty[:, : design.d] = l2
    return replace(objective, l2=penalty)


def _assign_groups_to_folds(groups: IndexArray) -> list[IndexArray]:
    """Return each fold's row indices. Groups are assigned round-robin, by descending size."""
    size_ranks = np.argsort(np.argsort(-np.bincount(groups), kind="stable"))
    fold_ids = size_ranks[groups] % _GROUP_FOLD_COUNT
    return [np.flatnonzero(fold_ids == fold_id) for fold_id in np.unique(fold_ids)]
