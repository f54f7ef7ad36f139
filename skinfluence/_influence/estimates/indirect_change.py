"""The indirect change δ: the effect of the reweighting terms on the perturbed row's prediction."""

from typing import NamedTuple

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._optimize.optimum import Optimum
from ..._utils.arrays import compute_batched_dot, safe_divide
from ..._utils.memory import generate_batches
from ..._utils.typing import Array
from .factored_vectors import ColumnScaledVectors, LowRankVectors
from .reweighting import ReweightingTerms

# Heuristic: the memory traffic of one solve, in equivalent FLOPs per parameter.
_SOLVE_OVERHEAD_FLOPS_PER_PARAM = 100


class IndirectPredictionChange(NamedTuple):
    # δ = z · (H⁻¹ r + o), for each perturbed row z, (K, m).
    raw_delta: Array
    # Approximately rᵀ H⁻¹ r, (m,). Cross products between the terms of r are omitted.
    squared_norm: Array
    # True if δ omits a term of r that was too expensive to solve for each perturbation.
    is_incomplete: bool = False


def compute_indirect_prediction_change(
    optimum: Optimum, design: DesignMatrix, reweighting_terms: ReweightingTerms
) -> IndirectPredictionChange:
    """Sum δ and ``rᵀ H⁻¹ r`` over `reweighting_terms`.

    Row i of `design` is the row that perturbation i drops or adds.
    """
    raw_delta = np.zeros((len(optimum.theta), design.n))
    squared_norm = np.zeros(design.n)
    is_incomplete = False
    for offset in reweighting_terms.offset_terms:
        raw_delta += offset.compute_rowwise_dot(optimum.objective.to_test_design(design))
    for term in reweighting_terms.rhs_terms:
        if isinstance(term, LowRankVectors):
            term_change = _compute_low_rank_indirect_change(optimum, design, term)
        else:
            term_change = _compute_column_scaled_indirect_change(optimum, design, term)
        raw_delta += term_change.raw_delta
        squared_norm += term_change.squared_norm
        is_incomplete |= term_change.is_incomplete
    return IndirectPredictionChange(raw_delta, squared_norm, is_incomplete)


def _compute_low_rank_indirect_change(
    optimum: Optimum, design: DesignMatrix, rhs_term: LowRankVectors
) -> IndirectPredictionChange:
    """Compute δ and ``rᵀ H⁻¹ r`` with one solve per basis vector of `rhs_term`."""
    solution = optimum.inverse(rhs_term.basis)
    raw_delta = LowRankVectors(solution, rhs_term.coef).compute_rowwise_dot(design)
    # (S, K)
    basis_squared_norms = np.abs(
        (solution * rhs_term.basis).sum(axis=-1) - rhs_term.canceled_squared_norm
    )
    if rhs_term.coef.shape[1] == 1:
        squared_norm = basis_squared_norms.sum(axis=1) @ rhs_term.coef[:, 0] ** 2
    else:
        squared_norm = (basis_squared_norms[..., None] * rhs_term.coef**2).sum(axis=(0, 1))
    return IndirectPredictionChange(raw_delta, squared_norm)


def _compute_column_scaled_indirect_change(
    optimum: Optimum, design: DesignMatrix, rhs_term: ColumnScaledVectors
) -> IndirectPredictionChange:
    """Compute δ and ``rᵀ H⁻¹ r`` with one solve per perturbation.

    If that exceeds `Budget.per_call_flops`, δ is omitted, and the norm is approximated from the
    Hessian's diagonal.
    """
    raw_delta = np.zeros((len(optimum.theta), design.n))
    solve_cost = optimum.inverse.apply_cost + _SOLVE_OVERHEAD_FLOPS_PER_PARAM * optimum.theta.size
    if design.n * solve_cost > optimum.budget.per_call_flops:
        column_squared_norms = safe_divide(
            rhs_term.base_vector**2, optimum.hessian.compute_diagonal()
        ).sum(axis=0)
        right_factor = rhs_term.column_scales.right_factor
        squared_norm = rhs_term.scale_design.compute_row_sum_squares(
            (right_factor * right_factor) @ column_squared_norms
        )
        return IndirectPredictionChange(raw_delta, squared_norm, is_incomplete=True)

    squared_norm = np.zeros(design.n)
    for batch in generate_batches(design.n, optimum.theta.size, max_mib=4):
        rhs = rhs_term.compute_dense_vectors(batch)
        solution = optimum.inverse(rhs)
        raw_delta[:, batch] = design.select_rows(batch).compute_rowwise_dot(solution)
        squared_norm[batch] = compute_batched_dot(rhs, solution)
    return IndirectPredictionChange(raw_delta, squared_norm)
