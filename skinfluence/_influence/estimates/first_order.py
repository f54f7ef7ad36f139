"""Koh and Liang's (2017) influence: the derivative of the optimum as a row's weight decreases.

It is ``H⁻¹ (g ⊗ z + r) + o`` in the notation of `newton_steps`, with the row's pointwise gradient g
as its dual coefficient.
"""

import numpy as np

from ..._objective.perturbation import Perturbation
from ..._optimize.optimum import Optimum
from ..._utils.typing import Array
from ...solvers import BaseSolver
from .indirect_change import compute_indirect_prediction_change
from .newton_steps import NewtonSteps
from .reweighting import compute_reweighting_terms


def compute_first_order_steps(
    optimum: Optimum, solver: BaseSolver, perturbation: Perturbation
) -> NewtonSteps:
    """Return the derivatives as `NewtonSteps`, without any solve.

    `perturbation` must drop each training row in turn. The derivatives are the requested values, so
    their predicted error is zero.
    """
    reweighting = compute_reweighting_terms(optimum, perturbation, first_order=True)
    gradient = optimum.pointwise_gradient
    return NewtonSteps(
        optimum=optimum,
        solver=solver,
        perturbation=perturbation,
        is_first_order=True,
        design=optimum.objective.design,
        curvature_diagonal=optimum.hessian.pointwise_hessian.diagonal_term,
        dual_coef=gradient,
        other_rhs_terms=reweighting.rhs_terms,
        offset_terms=reweighting.offset_terms,
        # Both would require leverages, which most calls do not need. The norms only weight the rows
        # relative to each other, so every leverage is taken as 1.
        self_raw_delta=np.zeros(gradient.shape),
        squared_norm=np.sum(gradient**2, axis=0),
        predicted_relative_error=np.zeros(len(perturbation)),
    )


def compute_first_order_self_raw_deltas(steps: NewtonSteps) -> Array:
    """Compute the derivative of each dropped row's raw prediction, ``L g + δ``, (K, n).

    A preconditioner's leverages L lack the entries between a softmax's classes. Most of those come
    from the row's own curvature D, so L is rebuilt from the leverage V under the Hessian without
    the row, which is far closer to diagonal: ``L g = V (I + D V)⁻¹ g``, by the Woodbury identity.
    """
    optimum = steps.optimum
    reweighting = compute_reweighting_terms(optimum, steps.perturbation, first_order=True)
    indirect_change = compute_indirect_prediction_change(optimum, steps.design, reweighting)
    leverage, gradient = optimum.leverage, steps.dual_coef
    if optimum.hessian.is_coupled and leverage.is_diagonal:
        curvature = optimum.hessian.pointwise_hessian
        leverage = leverage.compute_leave_one_out_form(curvature)
        gradient = leverage.compute_added_row_gradient(curvature, gradient)
    return leverage @ gradient + indirect_change.raw_delta
