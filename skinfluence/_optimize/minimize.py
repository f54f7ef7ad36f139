"""Converge a fitted model's parameters to the exact optimum of its objective.

Unpenalized models use Newton's method (`separation`), and small L1 models the proximal Newton
method (`proximal_newton`). All others use restarted, preconditioned L-BFGS, in this module.
"""

from dataclasses import replace

import numpy as np

from .._budget.budget import Budget
from .._linalg.factorization.primal import is_large_factorization
from .._linalg.inverse import InverseHessianOperator
from .._linalg.inverse_config import InverseConfig, select_preconditioner
from .._objective.hessian import Hessian
from .._objective.objective import Objective
from .._utils.arrays import safe_divide
from .approximate import ApproximateOptimum, minimize_approximately
from .descent import build_positive_definite_hessian, center_softmax_params, run_lbfgs
from .errors import make_not_converged_error
from .iterate import Iterate
from .optimum import Optimum
from .proximal_newton import minimize_l1_objective
from .separation import minimize_unpenalized_objective

# Up to this parameter count, the Hessian of an unpenalized model is factorized whatever the solver:
# only a factorization reveals its null space, and whether an optimum exists.
MAX_FORCED_FACTORIZATION_PARAMS = 4000
# Proximal Newton factorizes many times, so its limit is a quarter of that.
_MAX_FORCED_PROXIMAL_NONZEROS = MAX_FORCED_FACTORIZATION_PARAMS // 4
_MAX_RESTARTS = 100
# Iteration limit for L-BFGS preconditioned by `nearby_inverse`.
_MAX_REUSED_INVERSE_ITER = 20
# If a run reduces `residual_scale` below this ratio, its tolerance was too loose, so it is
# repeated.
_MIN_RESIDUAL_SCALE_RATIO = 1e-2
# Rounding can stall the squared decrement at up to this fraction of `residual_scale`.
_MAX_STALLED_DECREMENT_RATIO = 1e-9
# A factorization computed within this multiple of `tol` need not be recomputed at the optimum.
_APPROXIMATE_TOL_MULTIPLE = 200


def minimize_objective(
    iterate: Iterate,
    inverse_config: InverseConfig,
    tol: float | None = None,
    nearby_inverse: InverseHessianOperator | None = None,
) -> Optimum:
    """Minimize from `iterate`, to a relative error `tol` in the residuals.

    `inverse_config` specifies the inverse Hessian of the result; a more accurate kind replaces it
    if the problem requires one. `tol=None` selects a tolerance by the problem's size.
    `nearby_inverse` is the inverse Hessian of a similar objective, to try as a preconditioner.

    Raise `NoOptimumError` if there is no optimum, or if the optimizer does not converge.
    """
    objective = iterate.objective
    is_large = _is_large_problem(objective)
    if tol is None:
        tol = _select_default_tolerance(inverse_config, is_large)
    if objective.is_unpenalized and (
        inverse_config.is_exact
        or _count_hessian_block_params(objective) <= MAX_FORCED_FACTORIZATION_PARAMS
    ):
        return minimize_unpenalized_objective(objective, tol)

    iterate = center_softmax_params(iterate)
    has_few_nonzeros = np.count_nonzero(iterate.theta) < _MAX_FORCED_PROXIMAL_NONZEROS
    if objective.l1 is not None and (inverse_config.is_exact or has_few_nonzeros):
        return minimize_l1_objective(iterate, inverse_config, tol)
    # With few rows per column, a subsampled Hessian for one output would need all the rows.
    is_approximation_cheaper = (
        objective.loss.is_coupled or 2 * objective.design.p <= objective.design.n
    )
    # One exact Newton step solves a quadratic, so cheaper preconditioners would save nothing.
    if nearby_inverse is not None and not objective.is_quadratic:
        iterate, remaining_decrement = run_lbfgs(
            iterate, nearby_inverse, tol, _MAX_REUSED_INVERSE_ITER
        )
        if not remaining_decrement:
            return Optimum(
                iterate,
                inverse_config,
                inverse_config.build_inverse(iterate.hessian, nearby_inverse),
            )
    elif (
        is_large
        and inverse_config.is_exact
        and not objective.is_quadratic
        and is_approximation_cheaper
    ):
        iterate = minimize_approximately(
            iterate, _APPROXIMATE_TOL_MULTIPLE * tol, _MAX_RESTARTS
        ).iterate
    return _run_restarted_lbfgs(iterate, inverse_config, tol, nearby_inverse, is_large)


def complete_minimization(
    approximate_optimum: ApproximateOptimum, inverse_config: InverseConfig
) -> Optimum:
    """Converge from the result of `minimize_approximately` to the exact optimum."""
    # A small problem is converged to full precision, for which an approximate inverse is too slow.
    # EK-FAC is reused regardless, since `inverse_config` would recompute its eigenbasis.
    should_reuse_inverse = (
        _is_large_problem(approximate_optimum.iterate.objective) or inverse_config.kind == "ekfac"
    )
    return minimize_objective(
        approximate_optimum.iterate,
        inverse_config,
        nearby_inverse=approximate_optimum.inverse if should_reuse_inverse else None,
    )


def _count_hessian_block_params(objective: Objective) -> int:
    """Count the parameters in one independent block of the Hessian."""
    K, p = objective.shape
    return K * p if objective.loss.is_coupled else p


def _is_large_problem(objective: Objective) -> bool:
    return is_large_factorization(
        objective.design.n, _count_hessian_block_params(objective), objective.loss.is_coupled
    )


def _select_default_tolerance(inverse_config: InverseConfig, is_large: bool) -> float:
    """Return full precision where it is cheap, or else a tolerance far below one row's effect."""
    if not is_large or inverse_config.precision == "double":
        return 1e-10
    return 1e-6 if inverse_config.is_exact else 1e-5


def _run_restarted_lbfgs(
    iterate: Iterate,
    inverse_config: InverseConfig,
    tol: float,
    inverse: InverseHessianOperator | None,
    is_large: bool,
) -> Optimum:
    """Invert the Hessian, run L-BFGS with that preconditioner, and repeat until convergence.

    The loop also ends if rounding stalls the decrement. A Nyström or EK-FAC preconditioner that
    does not converge in one run is upgraded, if the budget allows. `inverse`, if given, is that of
    a similar Hessian, and parts of it are reused.
    """
    previous_decrement = np.inf
    # Iterations with `nearby_inverse` count towards the limit that triggers an upgrade.
    n_prior_iter = 0 if inverse is None or inverse_config.is_exact else _MAX_REUSED_INVERSE_ITER
    for restart_index in range(_MAX_RESTARTS):
        hessian = build_positive_definite_hessian(iterate)
        # Every third restart builds the inverse from scratch, since the reused parts become stale.
        inverse = inverse_config.build_inverse(hessian, None if restart_index % 3 == 2 else inverse)
        initial_residual_scale = iterate.residual_scale
        max_iter = _select_max_iter(inverse_config, is_large, restart_index) - (
            0 if restart_index else n_prior_iter
        )
        iterate, remaining_decrement = run_lbfgs(iterate, inverse, tol, max_iter)

        is_converged = (
            not remaining_decrement
            and iterate.residual_scale >= _MIN_RESIDUAL_SCALE_RATIO * initial_residual_scale
        )
        is_stalled = (
            restart_index > 3
            and previous_decrement / 4
            < remaining_decrement
            <= _MAX_STALLED_DECREMENT_RATIO * initial_residual_scale
        )
        if is_converged or is_stalled:
            if _is_inverse_stale(inverse, hessian, iterate, tol):
                inverse = inverse_config.build_inverse(iterate.hessian, inverse)
            return Optimum(iterate, inverse_config, inverse)
        previous_decrement = remaining_decrement
        if remaining_decrement and inverse_config.kind in ("nystrom", "ekfac"):
            flop_budget = Budget.from_hessian(iterate.hessian).slow_convergence_inverse_flops
            inverse_config = replace(
                inverse_config, kind=select_preconditioner(iterate.hessian, flop_budget).kind
            )
    raise make_not_converged_error()


def _select_max_iter(inverse_config: InverseConfig, is_large: bool, restart_index: int) -> int:
    """Return an iteration limit whose cost is about that of a new inverse (heuristic)."""
    if inverse_config.is_exact:
        return 25 if is_large else 10
    return 60 + 10 * restart_index


def _is_inverse_stale(
    inverse: InverseHessianOperator, inverted_hessian: Hessian, iterate: Iterate, tol: float
) -> bool:
    """Return True if the curvature at `iterate` differs too much from `inverted_hessian`'s."""
    if iterate.objective.l1 is not None:
        # The active set may have changed.
        return True
    old_curvature = inverted_hessian.pointwise_hessian.compute_diagonal()
    new_curvature = iterate.hessian.pointwise_hessian.compute_diagonal()
    relative_change = np.sqrt(
        safe_divide(np.sum((new_curvature - old_curvature) ** 2), np.sum(new_curvature**2))
    )
    # Heuristic: accept a change of the order of `tol`, or one well below the inverse's own error.
    max_relative_change = min(400 * tol, 0.03) + inverse.form_relative_error / 10
    return bool(relative_change > max_relative_change)
