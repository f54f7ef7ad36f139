"""Correct Newton steps for coefficients that enter or leave an L1 model's active set.

A Newton step assumes that the optimum's zeros and signs do not change. On large data, the steps
that violate this mostly do so in the same b *boundary coefficients*. With all others eliminated,
each perturbation's correction x, (b,), solves the small lasso problem

    min   gradient · x + ½ xᵀ S x + l1 · |coef + x|,

where `coef` and `gradient` are the values after its step, and S is the Schur complement of H on the
boundary coefficients. All perturbations share S, so coordinate descent solves their problems
together. Coefficients are indexed as in ``theta.ravel()``.
"""

from dataclasses import replace

import numpy as np

from ..._linalg.inverse import InverseHessianOperator
from ..._utils.arrays import safe_divide
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray
from .error_model import add_active_set_change_error
from .factored_vectors import LowRankVectors
from .newton_steps import NewtonSteps

# Limits on the coefficients that are tested, and on those that are corrected. Refits cover the
# rest.
_MAX_CANDIDATE_COEFFICIENTS = 512
_MAX_BOUNDARY_COEFFICIENTS = 128
# A coefficient is ignored if its KKT violation is below this fraction of the steps' total squared
# norm.
_MIN_KKT_VIOLATION_FRACTION = 1e-8
# A column is collinear with the free ones if S retains less than this fraction of its curvature.
_MIN_SCHUR_CURVATURE_FRACTION = 1e-10
# A corrected coefficient counts as zero below this fraction of its correction.
_ZERO_COEFFICIENT_RELATIVE_TOL = 1e-12
# Coordinate descent stops when a sweep's squared update norm is below this fraction of xᵀ S x.
_SWEEP_TOL = 1e-7
_MAX_SWEEPS = 200


def correct_active_set(steps: NewtonSteps) -> NewtonSteps:
    """Add each perturbation's correction x to its step. The optimum's inverse must be exact.

    The correction becomes an offset term ``Σ_j x_j v_j``, where v_j is the elimination direction of
    boundary coefficient j. `self_raw_delta`, `squared_norm` and `predicted_relative_error` are
    updated to match.
    """
    boundary_indices = _find_boundary_coefficients(steps)
    if not len(boundary_indices):
        return steps
    optimum = steps.optimum
    assert optimum.hessian.free_mask is not None
    interior_mask = optimum.hessian.free_mask.copy()
    interior_mask.flat[boundary_indices] = False
    inverse = optimum.inverse_config.build_inverse(
        replace(optimum.hessian, free_mask=interior_mask)
    )
    directions = _compute_elimination_directions(inverse, boundary_indices)
    hessian_products = replace(optimum.hessian, free_mask=None).compute_hvp(directions)
    schur = hessian_products.reshape(len(boundary_indices), -1)[:, boundary_indices]

    # theta and l1 are (b, 1). coef and the final gradient, both after the steps, are (b, m).
    theta = optimum.theta.flat[boundary_indices][:, None]
    l1 = _get_l1_strength_per_parameter(steps)[boundary_indices, None]
    coef = theta + _compute_coefficient_deltas(steps, boundary_indices)
    gradient = optimum.gradient.flat[boundary_indices][:, None]
    gradient = gradient + schur @ (coef - theta) - _project_rhs_onto(steps, directions)
    violates_kkt = np.where(theta == 0, np.abs(gradient) > l1, coef * theta < 0).any(axis=0)

    min_curvature = (
        _MIN_SCHUR_CURVATURE_FRACTION * optimum.hessian.compute_diagonal().flat[boundary_indices]
    )
    x = np.zeros(coef.shape)
    x[:, violates_kkt] = _solve_lasso_by_coordinate_descent(
        schur, min_curvature, l1[:, 0], coef[:, violates_kkt], gradient[:, violates_kkt]
    )
    correction = LowRankVectors(directions, x[:, None])
    ends_at_zero = np.abs(coef + x) <= _ZERO_COEFFICIENT_RELATIVE_TOL * np.abs(x)
    hat_value_delta = _compute_hat_value_deltas(
        steps, directions, schur, is_switched=ends_at_zero != (theta == 0)
    )
    return replace(
        steps,
        offset_terms=(*steps.offset_terms, correction),
        self_raw_delta=steps.self_raw_delta + correction.compute_rowwise_dot(steps.design),
        squared_norm=steps.squared_norm + (x * (schur @ x)).sum(axis=0),
        predicted_relative_error=add_active_set_change_error(
            steps.predicted_relative_error, hat_value_delta
        ),
    )


def _find_boundary_coefficients(steps: NewtonSteps) -> IndexArray:
    """Return the indices of the coefficients whose KKT conditions the steps violate most.

    A coefficient's violation is its squared distance from that condition in the H-norm, summed over
    # A row of full leverage has an arbitrarily large step, which would hide all other violations.
    a zero one, it is ``max(|gradient| − l1, 0)² / H_jj``.
    """
    optimum = steps.optimum
    theta = optimum.theta.ravel()
    gradient = optimum.gradient.ravel()
    diagonal = optimum.hessian.compute_diagonal().ravel()
    l1 = _get_l1_strength_per_parameter(steps)
    candidate_indices = _select_candidate_coefficients(steps, diagonal)
    floats_per_coefficient = steps.self_raw_delta.size + len(theta)
    violation = np.zeros(len(theta))
    # A row that decides its own prediction has an arbitrarily large step, which hides the others.
    is_reliable = steps.predicted_relative_error < 1

    nonzero_indices = candidate_indices[theta[candidate_indices] != 0]
    for batch in generate_batches(len(nonzero_indices), floats_per_coefficient):
        j = nonzero_indices[batch]
        updated = theta[j, None] + _compute_coefficient_deltas(steps, j)
        sign_violation = np.minimum(updated * np.sign(theta[j, None]), 0)
        violation[j] = sign_violation**2 @ is_reliable * diagonal[j]

    zero_indices = candidate_indices[theta[candidate_indices] == 0]
    for batch in generate_batches(len(zero_indices), floats_per_coefficient):
        j = zero_indices[batch]
        updated = gradient[j, None] - _project_rhs_onto(
            steps, _compute_elimination_directions(optimum.inverse, j)
        )
        gradient_violation = np.maximum(np.abs(updated) - l1[j, None], 0)
        violation[j] = gradient_violation**2 @ is_reliable / diagonal[j]

    top_indices = np.argsort(-violation)[:_MAX_BOUNDARY_COEFFICIENTS]
    return top_indices[
        violation[top_indices] > _MIN_KKT_VIOLATION_FRACTION * steps.squared_norm[is_reliable].sum()
    ]


def _select_candidate_coefficients(steps: NewtonSteps, hessian_diagonal: Array) -> IndexArray:
    """Return the indices of the penalized coefficients nearest to entering or leaving.

    Distances are in the H-norm, with H approximated by `hessian_diagonal`, (K p,). Zero
    coefficients that no step is large enough to activate are excluded.
    """
    optimum = steps.optimum
    theta = optimum.theta.ravel()
    l1 = _get_l1_strength_per_parameter(steps)
    entry_distance = safe_divide(l1 - np.abs(optimum.gradient.ravel()), hessian_diagonal)
    distance = np.where(theta == 0, entry_distance, np.abs(theta)) * np.sqrt(hessian_diagonal)

    # A step affects a zero coefficient through the free ones, or through the perturbed row.
    leverages = steps.design.compute_row_sum_squares(
        safe_divide(1.0, hessian_diagonal).reshape(optimum.theta.shape)
    )
    row_squared_norm = (leverages * steps.dual_coef**2).sum(axis=0)
    is_reachable = distance**2 < 2 * np.max(steps.squared_norm + row_squared_norm)
    candidate_indices = np.flatnonzero(
        (l1 > 0) & (hessian_diagonal > 0) & ((theta != 0) | is_reachable)
    )
    return candidate_indices[np.argsort(distance[candidate_indices])[:_MAX_CANDIDATE_COEFFICIENTS]]


def _compute_hat_value_deltas(
    steps: NewtonSteps, directions: Array, schur_complement: Array, is_switched: Array
) -> Array:
    """Estimate the magnitude of the change in each perturbed row's hat value, (m,).

    `is_switched`, (b, m), is True where a coefficient enters or leaves the active set. Such a
    coefficient j, with the elimination direction v, contributes ``D (z · v)² / S_jj``.
    """
    hat_value_deltas = np.zeros(steps.n_perturbations)
    for batch in generate_batches(len(directions), steps.self_raw_delta.size):
        row_curvature = (
            steps.curvature_diagonal * steps.design.matmul(directions[batch]) ** 2
        ).sum(axis=1)
        hat_value_deltas += safe_divide(1.0, schur_complement.diagonal()[batch]) @ (
            row_curvature * is_switched[batch]
        )
    return hat_value_deltas


def _get_l1_strength_per_parameter(steps: NewtonSteps) -> Array:
    objective = steps.optimum.objective
    assert objective.l1 is not None
    return np.broadcast_to(objective.l1, objective.shape).ravel()


def _build_unit_vectors(shape: tuple[int, ...], coef_indices: IndexArray) -> Array:
    unit_vectors = np.zeros((len(coef_indices), *shape))
    unit_vectors.reshape(len(coef_indices), -1)[np.arange(len(coef_indices)), coef_indices] = 1
    return unit_vectors


def _compute_coefficient_deltas(steps: NewtonSteps, coef_indices: IndexArray) -> Array:
    """Compute each step's change in the coefficients `coef_indices`, (b, m)."""
    return steps.project_onto(_build_unit_vectors(steps.optimum.theta.shape, coef_indices))(
        slice(None)
    )


def _compute_elimination_directions(
    inverse: InverseHessianOperator, coef_indices: IndexArray
) -> Array:
    """Compute ``e_j − H_FF⁻¹ H_Fj`` for each j in `coef_indices`, (b, K, p).

    This increases the fixed coefficient j by 1 and re-optimizes the free coefficients F of
    `inverse`.
    """
    unit_vectors = _build_unit_vectors(inverse.hessian.shape, coef_indices)
    return unit_vectors - inverse(
        replace(inverse.hessian, free_mask=None).compute_hvp(unit_vectors)
    )


def _project_rhs_onto(steps: NewtonSteps, directions: Array) -> Array:
    """Compute the inner products of `directions` with each step's right-hand side, (b, m)."""
    products = np.zeros((len(directions), steps.n_perturbations))
    for batch in generate_batches(len(directions), steps.self_raw_delta.size):
        for term in steps.rhs_terms:
            products[batch] += term.prepare_inner_products(directions[batch], per_output=False)(
                slice(None)
            )
    return products


def _solve_lasso_by_coordinate_descent(
    S: Array, min_curvature: Array, l1: Array, coef: Array, gradient: Array
) -> Array:
    """Solve the module's lasso problem for each column of `coef` and `gradient`, both (b, r).

    `S` is (b, b); `l1` and `min_curvature` are (b,). Each update soft-thresholds one coordinate in
    all r problems. A coordinate with ``S_jj ≤ min_curvature`` keeps ``x_j = 0``.
    """
    x = np.zeros(coef.shape)
    curvature = S.diagonal()
    coef = np.ascontiguousarray(coef)
    gradient = np.ascontiguousarray(gradient)
    for _ in range(_MAX_SWEEPS):
        squared_update_norm = 0.0
        for j in np.flatnonzero(curvature > min_curvature):
            unpenalized = coef[j] + x[j] - (gradient[j] + S[j] @ x) / curvature[j]
            threshold = l1[j] / curvature[j]
            soft_thresholded = unpenalized - np.clip(unpenalized, -threshold, threshold)
            updated = soft_thresholded - coef[j]
            squared_update_norm += curvature[j] * np.sum((updated - x[j]) ** 2)
            x[j] = updated
        if squared_update_norm <= _SWEEP_TOL * np.vdot(x, S @ x):
            break
    return x
