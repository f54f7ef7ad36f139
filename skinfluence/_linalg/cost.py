"""The cost model, in floating-point operations (FLOPs).

Costs count dense float64 FLOPs, of which a core performs about 5e10 per second. They are never
wall times, so results do not depend on the machine's speed. The counts for products and
factorizations are derived; those for memory traffic and iterations are approximate measurements
on the benchmark models. The limits on these costs are in `_budget`.
"""

import numpy as np

from .._objective.hessian import Hessian
from .._utils.memory import MAX_ARRAY_BYTES
from .factorization.dual import should_use_dual_factorization
from .inverse import InverseHessianOperator

# The memory traffic of one optimiser iteration, in FLOPs per raw prediction and per parameter.
_COST_PER_PREDICTION = 400
_COST_PER_PARAMETER = 1200
# A product with fewer vectors is memory-bound, and takes as long as one with this many.
_MIN_COMPUTE_BOUND_VECTORS = 8
# The iterations of a typical scikit-learn fit.
_TYPICAL_FIT_ITERATIONS = 40
# The ratio of the iterations of a non-smooth refit to those of a smooth one.
_NONSMOOTH_ITERATION_FACTOR = 4
# The fixed overhead of one block's factorization.
_BLOCK_SETUP_COST = 2e7
# Peak bytes per matrix entry during a factorization: four copies in float64, or in float32.
_BYTES_PER_ENTRY = 32
_BYTES_PER_FLOAT32_ENTRY = 16


def estimate_iteration_cost(hessian: Hessian, inverse_cost: float = 0.0) -> float:
    """Estimate the cost per vector of one batched HVP or optimiser iteration."""
    design = hessian.design
    matvec_cost = 2 * design.matvec_cost
    memory_cost = _COST_PER_PREDICTION * design.n + _COST_PER_PARAMETER * design.p
    return hessian.n_distinct_outputs * (matvec_cost + memory_cost) + inverse_cost


def estimate_fit_cost(hessian: Hessian) -> float:
    """Estimate the cost of the estimator's ``fit``, which solves independent blocks separately."""
    design = hessian.design
    iteration_cost = estimate_iteration_cost(hessian)
    if design.is_dense:
        idle_vectors = sum(
            max(0, _MIN_COMPUTE_BOUND_VECTORS - block.n_distinct_outputs)
            for _, block in hessian.split_independent_blocks()
        )
        iteration_cost += 2 * design.matvec_cost * idle_vectors
    return _TYPICAL_FIT_ITERATIONS * iteration_cost


def estimate_solve_cost(hessian: Hessian, inverse: InverseHessianOperator) -> float:
    """Estimate the cost of one solve: one application of an exact `inverse`, or else a CG run."""
    if inverse.is_exact:
        return inverse.apply_cost
    n_iter = 3 + 20 * inverse.form_relative_error
    return n_iter * estimate_iteration_cost(hessian, inverse.apply_cost)


def estimate_refit_cost(
    hessian: Hessian, inverse: InverseHessianOperator, is_nonsmooth: bool
) -> float:
    """Estimate the cost of one refit to a loose tolerance, warm-started from its Newton step."""
    n_iter = 2 + 8 * inverse.form_relative_error
    if is_nonsmooth:
        n_iter *= _NONSMOOTH_ITERATION_FACTOR
    return n_iter * estimate_iteration_cost(hessian, inverse.apply_cost)


def estimate_factorization_cost(hessian: Hessian) -> float:
    """Estimate the cost of an exact factorization and all rows' inverse-Hessian forms.

    It is the sum over independent blocks: ``O(n³)`` for a dual one, and ``O(n P² + P³ + n K³)``
    for a primal one with P free parameters and K outputs. It is infinite if the arrays would
    exceed `MAX_ARRAY_BYTES`.
    """
    design = hessian.design
    total_cost = n_entries = 0.0
    for _, block in hessian.split_independent_blocks():
        if should_use_dual_factorization(block):
            size = design.n
            # X Xᵀ is computed once and shared by all blocks.
            if design.precomputed_kernel is None and not total_cost:
                total_cost += size * design.matvec_cost
            total_cost += size**3
        else:
            size = block.n_free_params
            gram_and_forms_cost = 0.75 * design.matvec_cost / design.p * size**2
            cholesky_cost = size**3 / 2
            loo_forms_cost = 20 * design.n * block.n_distinct_outputs**3
            total_cost += gram_and_forms_cost + cholesky_cost + loo_forms_cost
        n_entries += size**2 + design.n * block.n_distinct_outputs**2
    return total_cost if _BYTES_PER_ENTRY * n_entries <= MAX_ARRAY_BYTES else np.inf


def estimate_row_span_factorization_cost(hessian: Hessian) -> float:
    """Estimate the cost of factorizing wide data in its row span, or inf above the memory limit."""
    n = hessian.design.n
    output_counts = [block.n_distinct_outputs for _, block in hessian.split_independent_blocks()]
    if (
        _BYTES_PER_ENTRY * sum((n * n_outputs) ** 2 for n_outputs in output_counts)
        > MAX_ARRAY_BYTES
    ):
        return np.inf
    total_cost = n * hessian.design.matvec_cost / 2
    for n_outputs in output_counts:
        total_cost += n**3
        if n_outputs > 1:
            total_cost += 2.0 * (n * n_outputs) ** 3
    return total_cost


def estimate_block_jacobi_cost(hessian: Hessian) -> float:
    """Estimate the cost of one float32 factorization per class, or inf above the memory limit."""
    size = min(hessian.design.n, hessian.design.p)
    if _BYTES_PER_FLOAT32_ENTRY * hessian.n_distinct_outputs * size**2 > MAX_ARRAY_BYTES:
        return np.inf
    return hessian.n_distinct_outputs * (
        _BLOCK_SETUP_COST + estimate_factorization_cost(hessian.select_outputs(slice(0, 1)))
    )


def estimate_ekfac_cost(hessian: Hessian) -> float:
    """Estimate the cost of EK-FAC, or inf unless X is dense, n ≥ d and all parameters are free."""
    design = hessian.design
    if hessian.free_mask is not None or not design.is_dense or design.n < design.d:
        return np.inf
    rotation_cost = 2.0 * design.n * design.p**2
    eigh_cost = 10.0 * design.p**3
    return rotation_cost + eigh_cost
