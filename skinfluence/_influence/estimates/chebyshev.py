"""Chebyshev's third-order correction, for a softmax whose Hessian is too large to factorize.

A step v changes other rows' raw predictions, and so their curvature. Chebyshev's method adds
``−½ ∇³J[v, v]`` to the right-hand side. Nearly all of that lies in the two classes in which the
dropped row's dual coefficient is largest. The term for class k is computed from its Hessian block:

    −½ Σ_j t_jk (z_j · v_k)² z_j,   with t_jk = w_j p_jk (1 − p_jk) (1 − 2 p_jk),

over all rows j but the dropped one. That is far cheaper than a refit.

The term for class k is subtracted from the classes that it is confused with. Otherwise a whole
group of similar classes would shift together, a direction in which the Hessian has little
curvature.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._linalg.preconditioners.block_jacobi import BlockJacobiPreconditioner
from ..._objective.losses import SoftmaxLoss
from ..._utils.arrays import safe_divide
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray, RowIndexer
from ..refit.cache import MAX_CACHED_FLOATS
from .factored_vectors import PerturbationReader
from .newton_steps import NewtonSteps

_CORRECTED_CLASS_COUNT = 2
# The rows in a class's sum must cover this fraction of its total absolute third derivative.
_MIN_THIRD_DERIVATIVE_COVERAGE = 0.99


@dataclass(frozen=True, eq=False)
class ClassSparseVectors:
    """Vectors stored for only r perturbations, and for only S classes of each.

    `values` is (r, S, p), and `class_indices` is (r, S).
    """

    values: Array
    class_indices: IndexArray
    # Row k holds the weight with which a vector for class k enters each class, (K, K).
    class_mixing: Array
    # Each perturbation's index into `values`, or -1 if it has no vector, (m,).
    storage_indices: IndexArray

    def compute_dense_vectors(self, perturbation_indices: RowIndexer) -> Array:
        storage_indices = self.storage_indices[perturbation_indices]
        vectors = np.zeros((len(storage_indices), len(self.class_mixing), self.values.shape[-1]))
        stored = np.flatnonzero(storage_indices >= 0)
        slots = storage_indices[stored]
        vectors[stored[:, None], self.class_indices[slots]] = self.values[slots]
        return self.class_mixing.T @ vectors

    def prepare_inner_products(self, V: Array, per_output: bool) -> PerturbationReader:
        assert not per_output
        # The last column stays zero, for the perturbations whose storage index is -1.
        products = np.zeros((len(V), len(self.values) + 1))
        V = self.class_mixing @ V
        for k in range(len(self.class_mixing)):
            slots, class_ranks = np.nonzero(self.class_indices == k)
            products[:, slots] += V[:, k] @ self.values[slots, class_ranks].T
        return lambda perturbation_indices: products[:, self.storage_indices[perturbation_indices]]


class ChebyshevCorrection(NamedTuple):
    rhs: ClassSparseVectors
    # Its change to each dropped row's raw prediction, under the old Hessian, (K, n).
    raw_delta: Array


def compute_chebyshev_correction(steps: NewtonSteps) -> ChebyshevCorrection | None:
    """Compute the correction for the largest leave-one-out steps, as many as the budget allows.

    Return None unless the objective is a smooth softmax with more rows than columns, and the
    inverse is block Jacobi.
    """
    optimum = steps.optimum
    objective = optimum.objective
    inverse = optimum.inverse
    design = steps.design
    squared_norm = steps.squared_norm
    if not isinstance(inverse, BlockJacobiPreconditioner) or not isinstance(
        objective.loss, SoftmaxLoss
    ):
        return None
    # With n ≤ p the rows are nearly orthogonal, so they barely affect each other's predictions.
    if objective.is_nonsmooth or design.n <= design.p or not squared_norm.any():
        return None

    proba = np.exp(objective.loss.predict_log_proba(optimum.raw_prediction))
    third_derivatives = optimum.hessian.pointwise_hessian.compute_diagonal() * (1 - 2 * proba)
    row_indices_per_class = [
        _select_dominant_rows(np.abs(class_derivatives)) for class_derivatives in third_derivatives
    ]
    n_corrected = min(
        _count_corrections_within_budget(steps, row_indices_per_class),
        int(np.count_nonzero(squared_norm)),
    )
    corrected_indices = np.argsort(-squared_norm, kind="stable")[:n_corrected]
    class_order = np.argsort(-np.abs(steps.dual_coef[:, corrected_indices].T), kind="stable")
    class_indices = class_order[:, :_CORRECTED_CLASS_COUNT]

    values = np.zeros((*class_indices.shape, design.p))
    raw_delta = np.zeros(third_derivatives.shape)
    for k, (block_inverse, dominant_indices) in enumerate(
        zip(inverse.blocks, row_indices_per_class, strict=True)
    ):
        dominant_design = design.select_rows(dominant_indices).astype(optimum.working_dtype)
        slots, class_ranks = np.nonzero(class_indices == k)
        for batch in generate_batches(len(slots), 2 * (dominant_design.n + design.p), max_mib=16):
            row_indices = corrected_indices[slots[batch]]
            solution = block_inverse(design.select_rows(row_indices).to_dense()[:, None])[:, 0]
            row_coef = dominant_design.matmul(solution * steps.dual_coef[k, row_indices, None])
            row_coef *= row_coef
            row_coef *= (-third_derivatives[k, dominant_indices] / 2).astype(row_coef.dtype)
            # Exclude the dropped row from the sum.
            row_coef[dominant_indices == row_indices[:, None]] = 0
            rhs = dominant_design.rmatmul(row_coef)
            values[slots[batch], class_ranks[batch]] = rhs
            raw_delta[k, row_indices] = (solution * rhs).sum(axis=1)

    storage_indices = np.full(steps.n_perturbations, -1)
    storage_indices[corrected_indices] = np.arange(n_corrected)
    return ChebyshevCorrection(
        ClassSparseVectors(
            values,
            class_indices,
            _compute_class_mixing_matrix(proba, third_derivatives),
            storage_indices,
        ),
        raw_delta,
    )


def _compute_class_mixing_matrix(proba: Array, third_derivatives: Array) -> Array:
    """Compute ``I − Q``, where Q_kl is class l's fraction of the probability outside class k.

    That fraction is averaged over the rows j, weighted by their third derivatives in class k:

        Q_kl ∝ Σ_j |t_jk| p_jl / (1 − p_jk)   for l ≠ k.

    `proba` and `third_derivatives` are (K, n). Each row of Q, (K, K), sums to 1.
    """
    confusion = safe_divide(np.abs(third_derivatives), 1 - proba) @ proba.T
    np.fill_diagonal(confusion, 0)
    return np.eye(len(proba)) - safe_divide(confusion, confusion.sum(axis=1, keepdims=True))


def _count_corrections_within_budget(
    steps: NewtonSteps, row_indices_per_class: list[IndexArray]
) -> int:
    """Count the steps whose corrections fit in the budget and in memory."""
    optimum = steps.optimum
    design = steps.design
    product_cost = (
        design.matvec_cost * np.mean([len(indices) for indices in row_indices_per_class]) / design.n
    )
    block_solve_cost = optimum.inverse.apply_cost / len(row_indices_per_class)
    correction_cost = _CORRECTED_CLASS_COUNT * (product_cost + block_solve_cost)
    flop_budget = optimum.budget.get_chebyshev_correction_flops(optimum.refit_cost)
    return int(
        min(flop_budget / correction_cost, MAX_CACHED_FLOATS / (_CORRECTED_CLASS_COUNT * design.p))
    )


def _select_dominant_rows(magnitudes: Array) -> IndexArray:
    """Return the sorted indices of the fewest `magnitudes` that cover nearly all of their sum."""
    order = np.argsort(-magnitudes, kind="stable")
    row_count = 1 + np.searchsorted(
        np.cumsum(magnitudes[order]), _MIN_THIRD_DERIVATIVE_COVERAGE * magnitudes.sum()
    )
    return np.sort(order[:row_count])
