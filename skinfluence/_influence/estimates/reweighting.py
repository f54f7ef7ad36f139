"""First-order terms from what ``fit`` recomputes: row weights and column scalers.

Each term is minus the change in the objective's gradient at the old optimum, so it adds to the
right-hand side of a step. `_objective.weights` and `_objective.scaling` define the changes. A
`scale_ratio` is a scaler's new scale over its old one.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..._objective.perturbation import Perturbation
from ..._objective.scaling.scaler_updates import FactoredMatrix, ScalerUpdates
from ..._optimize.optimum import Optimum
from ..._utils.arrays import safe_divide, to_dense
from ..._utils.memory import generate_batches
from ..._utils.typing import Array
from .factored_vectors import ColumnScaledVectors, LowRankVectors

# Heuristic: lower bound on the fraction of a column's variance that remains after a perturbation.
_MIN_REMAINING_VARIANCE_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class ReweightingTerms:
    """The right-hand side and offset terms of m single-row perturbations."""

    # The largest relative change in a weight, a penalty or a column, (m,). The omitted second-order
    # terms are smaller than the first-order ones by about this factor.
    max_relative_change: Array
    rhs_terms: tuple[LowRankVectors | ColumnScaledVectors, ...] = ()
    # These add to the step itself, with no solve.
    offset_terms: tuple[LowRankVectors, ...] = ()

    def __add__(self, other: "ReweightingTerms") -> "ReweightingTerms":
        return ReweightingTerms(
            self.max_relative_change + other.max_relative_change,
            self.rhs_terms + other.rhs_terms,
            self.offset_terms + other.offset_terms,
        )


def compute_reweighting_terms(
    optimum: Optimum, perturbation: Perturbation, first_order: bool
) -> ReweightingTerms:
    """Sum the terms for row weights, column scales, target scale and column shifts.

    Only those that the objective recomputes are included. If `first_order`, the weight changes are
    derivatives instead of finite changes.
    """
    objective = optimum.objective
    scalers = objective.scaler_updates
    terms = ReweightingTerms(np.zeros(len(perturbation)))
    if objective.weights.reweighting_rule != "fixed":
        terms += _compute_row_weight_terms(optimum, perturbation, first_order)
    if scalers is not None:
        shift, squared_scale_delta = _compute_scaler_update_matrices(optimum, scalers, perturbation)
        terms += _compute_column_rescaling_terms(optimum, squared_scale_delta)
        if scalers.target_scaling is not None:
            terms += _compute_target_rescaling_terms(optimum, scalers, perturbation)
        if shift is not None:
            terms += _compute_column_shift_terms(optimum, shift)
    return terms


def _compute_row_weight_terms(
    optimum: Optimum, perturbation: Perturbation, first_order: bool
) -> ReweightingTerms:
    """Compute ``−Σ_s ε_s G_s``, for stratum s with gradient G_s and relative weight change ε_s.

    ε_s is the sum of a part common to all strata and a part for the perturbed strata, and each part
    becomes one low-rank term.
    """
    weights = optimum.objective.weights
    common_delta, stratum_delta = weights.compute_relative_weight_deltas(
        perturbation.compute_stratum_weight_deltas(weights), first_order
    )
    relative_change = np.abs(common_delta).max(axis=(1, 2)) + np.abs(stratum_delta).max(axis=(1, 2))
    if not first_order:
        # Divide the new objective by the perturbed row's weight ratio, so its gradient is
        # unchanged.
        row_weight_ratio = 1 + common_delta + stratum_delta.sum(axis=-1, keepdims=True)
        common_delta = common_delta / row_weight_ratio
        stratum_delta = stratum_delta / row_weight_ratio

    gradients = _compute_stratum_gradients(optimum)
    terms = [LowRankVectors(gradients, -stratum_delta.T.copy())]
    if common_delta.any():
        terms.append(LowRankVectors(gradients.sum(axis=0, keepdims=True), -common_delta.T.copy()))
    return ReweightingTerms(relative_change, tuple(terms))


def _compute_stratum_gradients(optimum: Optimum) -> Array:
    """Sum the loss gradients over each stratum whose weights ``fit`` recomputes, (S, K, p)."""
    design = optimum.objective.design
    weights = optimum.objective.weights
    pointwise_gradient = optimum.pointwise_gradient * weights.broadcast_to_rows(
        weights.recomputed_mask
    )
    n_strata = weights.class_weights.shape[1]
    if n_strata == 1:
        return design.rmatmul(pointwise_gradient)[None]
    gradients = np.zeros((n_strata, *optimum.theta.shape))
    for stratum in range(n_strata):
        stratum_mask = weights.stratum_ids == stratum
        row_indices = np.flatnonzero(stratum_mask.any(axis=0))
        if len(row_indices):
            gradients[stratum] = design.select_rows(row_indices).rmatmul(
                pointwise_gradient[:, row_indices] * stratum_mask[:, row_indices]
            )
    return gradients


def _compute_column_rescaling_terms(
    optimum: Optimum, squared_scale_delta: FactoredMatrix
) -> ReweightingTerms:
    """Compute ``−(l2 θ + ½ l1 sign θ) (scale_ratio² − 1)``.

    `squared_scale_delta`, (m, p), is the last factor.
    """
    penalty_gradient = optimum.objective.l2 * optimum.theta + _compute_l1_gradient(optimum) / 2
    max_delta = _estimate_rowwise_max_abs(squared_scale_delta)
    # Dropping a row that holds nearly all of a column's variance removes nearly all of its penalty.
    relative_change = max_delta / np.maximum(1 - max_delta, _MIN_REMAINING_VARIANCE_FRACTION)
    return ReweightingTerms(
        relative_change, (ColumnScaledVectors(-penalty_gradient, squared_scale_delta),)
    )


def _estimate_rowwise_max_abs(factored_matrix: FactoredMatrix) -> Array:
    """Estimate each row's largest absolute entry, (m,), without multiplying the factors."""
    m = factored_matrix.left_factor.shape[0]
    right_max_abs = to_dense(abs(factored_matrix.right_factor).max(axis=1)).astype(np.float32).T
    max_abs = np.zeros(m)
    for batch in generate_batches(m, factored_matrix.left_factor.size / m):
        max_abs[batch] = to_dense(
            (abs(factored_matrix.left_factor[batch]) * right_max_abs).max(axis=1)
        ).ravel()
    return max_abs


def _compute_target_rescaling_terms(
    optimum: Optimum, scalers: ScalerUpdates, perturbation: Perturbation
) -> ReweightingTerms:
    """Compute ``−l1 sign θ (scale_ratio − 1)``. In the old units, only the L1 penalty changes."""
    _, scale_ratio = scalers.compute_target_shift_and_scale(perturbation)
    scale_delta = scale_ratio - 1
    term = LowRankVectors(-_compute_l1_gradient(optimum)[None], scale_delta[None, None])
    return ReweightingTerms(safe_divide(np.abs(scale_delta), scale_ratio), (term,))


def _compute_column_shift_terms(optimum: Optimum, shift: FactoredMatrix) -> ReweightingTerms:
    """Compute the terms for subtracting `shift`, (m, p), from every row, without a free intercept.

    The predictions decrease by ``o = θ · shift``, and the right-hand side is
    ``(Σ_j g_j) ⊗ shift + Σ_j (D_j o) ⊗ z_j``. Test predictions decrease by o too, through an offset
    on the last parameter.
    """
    design = optimum.objective.design
    curvature = optimum.hessian.pointwise_hessian
    K, p = optimum.theta.shape
    total_gradient = optimum.pointwise_gradient.sum(axis=1, keepdims=True)
    gradient_term = ColumnScaledVectors(np.repeat(total_gradient, p, axis=1), shift)

    # (K, m)
    raw_decrease = to_dense(shift.left_factor @ (shift.right_factor @ optimum.theta.T)).T
    total_curvature = curvature.compute_diagonal().sum(axis=1)
    if optimum.hessian.is_coupled:
        basis = np.array([design.rmatmul(curvature @ unit[:, None]) for unit in np.eye(K)])
        curvature_term = LowRankVectors(basis, raw_decrease[:, None], np.diag(total_curvature))
    else:
        basis = np.broadcast_to(design.rmatmul(curvature.diagonal_term), (1, K, p))
        curvature_term = LowRankVectors(basis, raw_decrease[None], total_curvature)

    last_parameter = np.broadcast_to(np.eye(1, p, p - 1), (1, K, p))
    offset = LowRankVectors(last_parameter, -raw_decrease[None])
    terms = gradient_term, curvature_term
    return ReweightingTerms(_compute_max_relative_shift(optimum, shift), terms, (offset,))


def _compute_max_relative_shift(optimum: Optimum, shift: FactoredMatrix) -> Array:
    """Estimate each perturbation's largest shift, relative to its column's RMS, (m,)."""
    design = optimum.objective.design
    column_rms = np.sqrt(design.compute_column_sum_squares(np.full(design.n, 1 / design.n)))
    return _estimate_rowwise_max_abs(
        FactoredMatrix(shift.left_factor, shift.right_factor * safe_divide(1.0, column_rms))
    )


def _compute_l1_gradient(optimum: Optimum) -> Array:
    l1 = optimum.objective.l1
    return np.zeros(optimum.theta.shape) if l1 is None else l1 * np.sign(optimum.theta)


def _compute_scaler_update_matrices(
    optimum: Optimum, scalers: ScalerUpdates, perturbation: Perturbation
) -> tuple[FactoredMatrix | None, FactoredMatrix]:
    """Return the column shifts (None if they have no effect) and ``scale_ratio² − 1``, (m, p)."""
    X = optimum.objective.design.X
    shifts = []
    squared_scale_deltas = []
    for batch in generate_batches(len(perturbation), 8 * X.size / X.shape[0], max_mib=64):
        shift, squared_scale_delta, _ = scalers.compute_factored_deltas(X, perturbation[batch])
        squared_scale_deltas.append(_cast_to_float32(squared_scale_delta))
        if scalers.has_shift:
            shifts.append(_cast_to_float32(shift))
    stacked_shifts = _stack_factored_matrices(shifts) if scalers.has_shift else None
    return stacked_shifts, _stack_factored_matrices(squared_scale_deltas)


def _cast_to_float32(factored_matrix: FactoredMatrix) -> FactoredMatrix:
    """Cast the left factor to halve its memory. Float32 suffices for a first-order term."""
    return FactoredMatrix(
        factored_matrix.left_factor.astype(np.float32), factored_matrix.right_factor
    )


def _stack_factored_matrices(factored_matrices: list[FactoredMatrix]) -> FactoredMatrix:
    stack = sparse.vstack if sparse.issparse(factored_matrices[0].left_factor) else np.vstack
    return FactoredMatrix(
        stack([matrix.left_factor for matrix in factored_matrices]),
        factored_matrices[0].right_factor,
    )
