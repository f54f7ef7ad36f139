"""The proximal Newton method for an L1 objective (Lee, Sun and Saunders, 2014).

Each step minimizes the smooth part's quadratic model plus the L1 term. That yields exact zeros, and
tolerates collinear columns and more columns than rows.
"""

from dataclasses import replace

import numpy as np

from .._linalg.factorization.dense import build_dense_hessian
from .._linalg.factorization.hessian import HessianFactorization
from .._linalg.inverse_config import InverseConfig
from .._objective.hessian import Hessian
from .._utils.arrays import safe_divide
from .._utils.typing import Array
from .active_set import solve_lasso
from .batch_state import BatchState
from .descent import (
    build_positive_definite_hessian,
    build_warm_up_preconditioner,
    center_softmax_params,
    run_lbfgs,
)
from .errors import make_not_converged_error
from .iterate import Iterate
from .line_search import run_line_search
from .optimum import Optimum

_MAX_ITER = 200
# Upper bound on `tol`, since the active set must be exact.
_MAX_TOL = 1e-8
# After this many iterations only rounding prevents convergence, so the tolerance is relaxed.
_MAX_STRICT_TOL_ITER = 30
_RELAXED_TOL = 1e-6
# With more non-zero coefficients than this, OWL-QN first identifies most zeros, to _WARM_UP_TOL.
_WARM_UP_NONZERO_THRESHOLD = 300
_WARM_UP_TOL = 1e-5
# A zero coefficient may join the working set if |gradient| / l1 exceeds this ratio. At most
# _BASE_CANDIDATE_COUNT, plus half the number of free coefficients, join in one step.
_MIN_CANDIDATE_GRADIENT_RATIO = 0.5
_BASE_CANDIDATE_COUNT = 64


def minimize_l1_objective(iterate: Iterate, inverse_config: InverseConfig, tol: float) -> Optimum:
    """Minimize from `iterate` by proximal Newton, to a relative error `tol` in the residuals.

    It has converged when a step's squared H-norm is within the tolerance, and no coefficient
    outside the working set violates the KKT conditions.
    """
    objective = iterate.objective
    assert objective.l1 is not None
    if np.count_nonzero(iterate.theta) > _WARM_UP_NONZERO_THRESHOLD:
        iterate = _run_owlqn_warm_up(iterate, max(tol, _WARM_UP_TOL))
    tol = min(tol, _MAX_TOL)
    for iteration in range(_MAX_ITER):
        hessian = build_positive_definite_hessian(iterate)
        newton_step, is_working_set_complete = compute_proximal_newton_step(
            hessian, iterate.theta, iterate.gradient, objective.l1
        )
        squared_norm = float(hessian.compute_quadratic_form(newton_step[None])[0])
        tolerance = iterate.compute_decrement_tolerance(
            _RELAXED_TOL if iteration > _MAX_STRICT_TOL_ITER else tol
        )
        is_converged = squared_norm <= tolerance
        if not is_converged:
            newton_step *= _find_step_length(iterate, newton_step, squared_norm)
        iterate = Iterate(objective, iterate.theta + newton_step)
        if is_converged and is_working_set_complete:
            return _build_l1_optimum(center_softmax_params(iterate), inverse_config)
    raise make_not_converged_error()


def compute_proximal_newton_step(
    hessian: Hessian, theta: Array, gradient: Array, l1: Array
) -> tuple[Array, bool]:
    """Minimize ``gradient · x + ½ xᵀ H x + l1 · |theta + x|`` over x, (K, p), on a working set.

    The working set holds the free coefficients and the zero ones with the largest
    ``|gradient| / l1``. Return x, and whether that set includes every coefficient whose gradient
    exceeds its penalty. `hessian` must be positive definite.
    """
    assert hessian.free_mask is not None
    l1 = np.broadcast_to(l1, theta.shape)
    gradient_ratio = np.where(hessian.free_mask, 0, safe_divide(np.abs(gradient), l1))
    n_candidates = _BASE_CANDIDATE_COUNT + hessian.free_mask.sum() // 2
    candidate_indices = np.argsort(-gradient_ratio, axis=None)[:n_candidates]
    working_mask = hessian.free_mask.copy()
    is_near_entry = gradient_ratio.flat[candidate_indices] > _MIN_CANDIDATE_GRADIENT_RATIO
    working_mask.flat[candidate_indices[is_near_entry]] = True

    newton_step = np.zeros(theta.shape)
    working_hessian = replace(hessian, free_mask=working_mask, sum_to_zero_mask=None)
    for output_slice, block in working_hessian.split_independent_blocks():
        block_mask = working_mask[output_slice]
        newton_step[output_slice][block_mask] = solve_lasso(
            build_dense_hessian(block, np.float64),
            theta[output_slice][block_mask],
            gradient[output_slice][block_mask],
            l1[output_slice][block_mask],
        )
    return newton_step, bool((gradient_ratio[~working_mask] <= 1).all())


def _run_owlqn_warm_up(iterate: Iterate, tol: float) -> Iterate:
    for _ in range(10):
        iterate, remaining_decrement = run_lbfgs(
            iterate, build_warm_up_preconditioner(iterate), tol, max_iter=200
        )
        if not remaining_decrement:
            break
    return iterate


def _find_step_length(iterate: Iterate, newton_step: Array, squared_norm: float) -> float:
    """Run a line search on [0, 1] along `newton_step`, bounding the L1 term by its chord."""
    objective = iterate.objective
    l1_delta = objective.l1 * (np.abs(iterate.theta + newton_step) - np.abs(iterate.theta))
    decrease = -float(np.sum(iterate.gradient * newton_step + l1_delta))
    # Only rounding can make the decrease less than the step's squared H-norm.
    decrement = np.array([max(squared_norm, decrease)])
    state = BatchState(objective.to_batch(), iterate.initial_state, None, np.float64)
    return float(run_line_search(state, newton_step[None], decrement, max_length=np.ones(1))[0])


def _build_l1_optimum(iterate: Iterate, inverse_config: InverseConfig) -> Optimum:
    """Use `inverse_config`, unless collinear free columns require an exact factorization."""
    factorization = HessianFactorization(iterate.hessian, inverse_config.precision)
    if inverse_config.is_exact or factorization.is_singular:
        return Optimum(iterate, replace(inverse_config, kind="factor"), factorization)
    return Optimum.from_iterate(iterate, inverse_config)
