"""Approximate leave-one-out (ALO): one Newton step for each single-row perturbation, vectorized.

The step is taken on the perturbed objective, from the old optimum (Rahnama Rad and Maleki, 2020).
It equals the refit for a quadratic objective. For the row z that a perturbation drops or adds:

    g   the loss's weighted derivative in the row's raw prediction, (K,)
    D   its weighted second derivative, (K, K)
    L   the leverage zᵀ H⁻¹ z, (K, K), under the old Hessian H
    δ   the indirect change: the change in that prediction from the weights and scalers that
        ``fit`` recomputes, which add r to the right-hand side
    Δ   the total change in that prediction, after minus before

The parameters change by ``H⁻¹ (c ⊗ z + r)``, so that ``Δ = L c + δ``. This module computes the dual
coefficient c. Vectors are stacked over the m perturbations, as (K, m), and ``@`` multiplies each
perturbation's matrix by its vector.
"""

from typing import NamedTuple

import numpy as np

from ..._linalg.leverage import MIN_HAT_COMPLEMENT, InverseHessianForm
from ..._objective.perturbation import AddedRows, Perturbation
from ..._objective.pointwise_hessian import PointwiseHessian
from ..._optimize.optimum import Optimum
from ..._utils.arrays import safe_divide
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray, RowIndexer
from ...solvers import BaseSolver
from ..refit.null_space import has_null_space_component
from . import error_model
from .active_set import correct_active_set
from .indirect_change import compute_indirect_prediction_change
from .newton_steps import NewtonSteps
from .reweighting import compute_reweighting_terms

# Newton's method for an added row stops when its curvature's relative change is below this.
_ADDED_ROW_TOL = 1e-6
_ADDED_ROW_MAX_ITER = 50
# A direction is in the null space if less than this fraction of the row's curvature remains.
_MIN_REMAINING_CURVATURE_FRACTION = 1e-14


class LeaveOneOutStep(NamedTuple):
    dual_coef: Array
    raw_delta: Array
    # The row's leverage under the Hessian without it.
    loo_leverage: InverseHessianForm


def compute_leave_one_out_step(
    leverage: InverseHessianForm,
    curvature: PointwiseHessian,
    gradient: Array,
    indirect_raw_delta: Array | float = 0.0,
) -> LeaveOneOutStep:
    """Compute c and Δ, both (K, m), for dropping each row.

    The objective loses the row's quadratic model, whose derivative at the new prediction is
    ``c = g + D Δ``. With ``Δ = L c + δ``, where δ is `indirect_raw_delta`,

        Δ = (I − L D)⁻¹ L (g + D δ) + δ.
    """
    indirect_raw_delta = np.broadcast_to(indirect_raw_delta, gradient.shape)
    loo_leverage = leverage.compute_leave_one_out_form(curvature)
    raw_delta = loo_leverage @ (gradient + curvature @ indirect_raw_delta) + indirect_raw_delta
    dual_coef = gradient + curvature @ raw_delta
    return LeaveOneOutStep(dual_coef, raw_delta, loo_leverage)


class _RowStepSolutions(NamedTuple):
    """c and Δ for each perturbed row, with the inputs of the error model."""

    dual_coef: Array
    raw_delta: Array
    # The row's raw prediction before the perturbation.
    raw_prediction: Array
    # The dropped row's g, minus the added row's g at its new prediction.
    gradient: Array
    # The diagonal of D; for a relabeled row, the maximum over the old and the new label.
    curvature_diagonal: Array
    leverage: InverseHessianForm
    # The dropped row's hat value, D L, split over the outputs; zero if none is dropped.
    hat_values: Array
    # True where the step's error is unknown, (m,).
    is_unreliable: Array


def compute_newton_steps(
    optimum: Optimum, solver: BaseSolver, perturbation: Perturbation
) -> NewtonSteps:
    """Compute the Newton steps and their predicted errors for m single-row perturbations.

    `perturbation` must drop every training row in turn, or else add or relabel one row in each
    perturbation. `solver` is stored for later products with the steps. With an L1 term and an exact
    inverse, the steps are also corrected for changes in the active set.
    """
    objective = optimum.objective
    design = objective.design if perturbation.new_rows is None else perturbation.new_rows.design
    reweighting = compute_reweighting_terms(optimum, perturbation, first_order=False)
    indirect_change = compute_indirect_prediction_change(optimum, design, reweighting)
    if perturbation.new_rows is None:
        solutions = _solve_row_removal_steps(optimum, indirect_change.raw_delta)
        has_no_reweighting = not reweighting.max_relative_change.any()
        if has_no_reweighting:
            solutions = _correct_interpolated_row_steps(optimum, solutions)
    else:
        solutions = _solve_addition_or_relabel_steps(
            optimum,
            perturbation.new_rows,
            perturbation.drop_indicator.indices,
            indirect_change.raw_delta,
        )

    # ‖step‖² = cᵀ L c + 2 c · δ + rᵀ H⁻¹ r = c · (Δ + δ) + rᵀ H⁻¹ r. The last term is
    # approximate, so a sum near zero can come out negative.
    row_squared_norm = (
        solutions.dual_coef * (solutions.raw_delta + indirect_change.raw_delta)
    ).sum(axis=0)
    squared_norm = np.abs(row_squared_norm + indirect_change.squared_norm)
    error_component_sum = (
        error_model.estimate_third_order_error(
            optimum,
            solutions.raw_prediction,
            solutions.raw_delta,
            squared_norm,
            solutions.hat_values,
        )
        + error_model.estimate_error_from_leverage(
            solutions.leverage, solutions.gradient, solutions.dual_coef
        )
        + error_model.get_omitted_indirect_change_error(indirect_change.is_incomplete)
        + error_model.estimate_nonsmoothness_error(optimum, squared_norm)
    )
    # A row can change a penalty or the Hessian's null space even if its step is zero.
    min_squared_norm = error_model.compute_squared_norm_floor(
        squared_norm, reweighting.max_relative_change, solutions.is_unreliable
    )
    steps = NewtonSteps(
        optimum=optimum,
        solver=solver,
        perturbation=perturbation,
        is_first_order=False,
        design=design,
        curvature_diagonal=solutions.curvature_diagonal,
        dual_coef=solutions.dual_coef,
        other_rhs_terms=reweighting.rhs_terms,
        offset_terms=reweighting.offset_terms,
        self_raw_delta=solutions.raw_delta,
        squared_norm=np.maximum(squared_norm, min_squared_norm),
        predicted_relative_error=error_model.combine_error_components(
            error_component_sum, reweighting.max_relative_change, solutions.is_unreliable
        ),
    )
    if objective.l1 is not None and optimum.inverse.is_exact:
        return correct_active_set(steps)
    return steps


def _solve_row_removal_steps(optimum: Optimum, indirect_raw_delta: Array) -> _RowStepSolutions:
    """Compute c and Δ for dropping each training row in turn."""
    curvature = optimum.hessian.pointwise_hessian
    loo_step = compute_leave_one_out_step(
        optimum.leverage, curvature, optimum.pointwise_gradient, indirect_raw_delta
    )
    return _RowStepSolutions(
        dual_coef=loo_step.dual_coef,
        raw_delta=loo_step.raw_delta,
        raw_prediction=optimum.raw_prediction,
        gradient=optimum.pointwise_gradient,
        curvature_diagonal=curvature.compute_diagonal(),
        leverage=optimum.leverage,
        hat_values=optimum.hat_values,
        is_unreliable=_is_interpolated_row(optimum.hat_values),
    )


def _solve_addition_or_relabel_steps(
    optimum: Optimum, new_rows: AddedRows, dropped_indices: IndexArray, indirect_raw_delta: Array
) -> _RowStepSolutions:
    """Compute c and Δ for adding each of `new_rows`, after dropping its old label if it has one.

    `dropped_indices` is empty for additions, and (m,) for relabeled rows. The added row's
    derivative at its new prediction, a, acts on the objective after the drop. So it subtracts
    ``L′ a`` from Δ, where L′ is the leverage under that objective, and ``c = g − a + D Δ``.
    """
    if len(dropped_indices):
        curvature, gradient, leverage, hat_values = _get_row_derivatives_and_leverage(
            optimum, dropped_indices
        )
        _, raw_delta, remaining_leverage = compute_leave_one_out_step(
            leverage, curvature, gradient, indirect_raw_delta
        )
    else:
        hat_values = np.zeros((1, new_rows.design.n))
        curvature = PointwiseHessian(np.zeros(hat_values.shape))
        gradient = np.zeros(indirect_raw_delta.shape)
        leverage = remaining_leverage = optimum.inverse.compute_inverse_hessian_form(
            new_rows.design
        )
        raw_delta = indirect_raw_delta

    raw_prediction = new_rows.design.matmul(optimum.theta)
    added_gradient, added_curvature = _solve_added_row_derivatives(
        optimum, new_rows, remaining_leverage, raw_prediction + raw_delta
    )
    raw_delta = raw_delta - remaining_leverage @ added_gradient
    gradient = gradient - added_gradient
    return _RowStepSolutions(
        dual_coef=gradient + curvature @ raw_delta,
        raw_delta=raw_delta,
        raw_prediction=raw_prediction,
        gradient=gradient,
        curvature_diagonal=np.maximum(
            curvature.compute_diagonal(), added_curvature.compute_diagonal()
        ),
        leverage=leverage,
        hat_values=hat_values,
        is_unreliable=_is_interpolated_row(hat_values)
        | has_null_space_component(optimum, new_rows.design),
    )


def _get_row_derivatives_and_leverage(
    optimum: Optimum, row_indices: RowIndexer
) -> tuple[PointwiseHessian, Array, InverseHessianForm, Array]:
    """Return D, g, L and the hat values of the training rows `row_indices`."""
    return (
        optimum.hessian.pointwise_hessian.select_rows(row_indices),
        optimum.pointwise_gradient[:, row_indices],
        optimum.leverage.select_rows(row_indices),
        optimum.hat_values[:, row_indices],
    )


def _solve_added_row_derivatives(
    optimum: Optimum, new_rows: AddedRows, leverage: InverseHessianForm, raw_prediction: Array
) -> tuple[Array, PointwiseHessian]:
    """Compute each new row's g, (K, m), and D at its prediction after it is added.

    A new row may have a large residual, so its loss is not approximated by a quadratic. With raw
    for `raw_prediction`, its derivative a solves ``a = g(raw − L a)``, by damped Newton iterations:

        a ← a + (I + D L)⁻¹ (g(raw − L a) − a)
    """
    loss = optimum.objective.loss
    weights = new_rows.weights.values
    a = np.zeros(raw_prediction.shape)
    for _ in range(_ADDED_ROW_MAX_ITER):
        new_raw_prediction = raw_prediction - leverage @ a
        curvature = loss.compute_pointwise_hessian(
            new_rows.y, new_raw_prediction
        ).select_weighted_rows(weights, slice(None))
        residual = weights * loss.compute_gradient(new_rows.y, new_raw_prediction) - a
        update = leverage.compute_added_row_gradient(curvature, residual)
        # Damp the update where it changes the curvature much, since Newton's method would
        # overshoot.
        relative_changes = np.abs(
            loss.compute_third_derivative_bound(new_raw_prediction) * (leverage @ update)
        )
        curvature_change = relative_changes.max(axis=0)
        a += update / np.maximum(1, curvature_change)
        if curvature_change.max() < _ADDED_ROW_TOL:
            break
    return a, curvature


def _is_interpolated_row(hat_values: Array) -> Array:
    """Return a boolean mask of the rows with hat ≈ 1, for which ``g / (1 − hat)`` is 0 / 0."""
    return np.asarray((hat_values > 1 - MIN_HAT_COMPLEMENT).any(axis=0))


def _correct_interpolated_row_steps(
    optimum: Optimum, row_solutions: _RowStepSolutions
) -> _RowStepSolutions:
    """Recompute c and Δ in place for dropped rows that the model interpolates. δ must be zero.

    This requires an exact inverse, independent outputs and no L1 term. Otherwise these steps stay
    unreliable, and are refitted later.
    """
    objective = optimum.objective
    if not optimum.inverse.is_exact or optimum.hessian.is_coupled or objective.l1 is not None:
        return row_solutions
    interpolated_indices = np.flatnonzero(row_solutions.is_unreliable)
    for batch in generate_batches(len(interpolated_indices), 4 * optimum.raw_prediction.size):
        row_indices = interpolated_indices[batch]
        row_solutions.dual_coef[:, row_indices] = _compute_dual_coef_from_other_rows(
            optimum, row_indices
        )
        row_solutions.raw_delta[:, row_indices] = (
            row_solutions.leverage.values[:, row_indices] * row_solutions.dual_coef[:, row_indices]
        )
    if objective.is_quadratic:
        return row_solutions._replace(
            is_unreliable=np.zeros(len(row_solutions.is_unreliable), bool)
        )
    return row_solutions


def _compute_dual_coef_from_other_rows(optimum: Optimum, row_indices: IndexArray) -> Array:
    """Compute c, (K, r), for the r `row_indices`, without using the dropped row's g and D.

    The step is ``c u``, with ``u = H⁻¹ z``. Along u, Newton's method on the objective without the
    row gives ``c = −slope / curvature``. If that objective is constant along u, the refit has the
    minimum-norm parameters, as in least squares: ``c = −⟨u, θ⟩ / ⟨u, u⟩``.
    """
    hessian = optimum.hessian
    theta = optimum.theta
    # u is (r, K, p). raw_deltas, each training row's change per unit of c, is (r, K, n).
    u = optimum.inverse(
        hessian.design.select_rows(row_indices).compute_rowwise_outer(
            np.ones((hessian.n_distinct_outputs, len(row_indices)))
        )
    )
    raw_deltas = hessian.design.matmul(u)
    diagonal_index = (np.arange(len(row_indices)), slice(None), row_indices)
    self_leverage = raw_deltas[diagonal_index]
    raw_deltas[diagonal_index] = 0

    slope = (raw_deltas * optimum.pointwise_gradient).sum(-1) + (hessian.l2 * u * theta).sum(-1)
    curvature = (hessian.pointwise_hessian.diagonal_term * raw_deltas**2).sum(-1) + (
        hessian.l2 * u**2
    ).sum(-1)
    newton_coef = -safe_divide(slope, curvature)
    if not optimum.objective.is_unpenalized:
        return newton_coef.T
    min_norm_coef = -safe_divide(
        (hessian.min_norm_mask * u * theta).sum(-1), (hessian.min_norm_mask * u**2).sum(-1)
    )
    return np.where(
        curvature < _MIN_REMAINING_CURVATURE_FRACTION * self_leverage, min_norm_coef, newton_coef
    ).T
