"""Minimize the objective of a refitted pipeline, starting from the original parameters."""

from typing import NamedTuple

import numpy as np

from .._budget.budget import Budget
from .._linalg import cost
from .._linalg.inverse import InverseHessianOperator
from .._linalg.inverse_config import (
    InverseConfig,
    estimate_inverse_costs,
    select_inverse_within_budget,
)
from .._optimize.descent import center_softmax_params, run_lbfgs
from .._optimize.iterate import Iterate
from .._optimize.minimize import minimize_objective
from .._optimize.optimum import Optimum
from .._sklearn.problem.fitted_problem import FittedProblem
from .._utils.typing import Array

# Up to this cost in FLOPs, a refit factorizes its own Hessian instead of reusing the full-data
# inverse as a preconditioner. This threshold and the iteration limit are heuristics.
_MAX_CHEAP_FACTORIZATION_COST = 1e7
_MAX_REUSED_INVERSE_ITERATIONS = 60


class WarmStart(NamedTuple):
    # The initial parameters, (K, p), in estimator coordinates.
    theta: Array
    preconditioner: InverseHessianOperator | None


def build_warm_start(problem: FittedProblem, optimum: Optimum) -> WarmStart:
    """Start from `optimum`, with its inverse Hessian if that is in estimator coordinates."""
    has_estimator_coordinates = problem.basis is None and not problem.has_shift_parameter
    reuses_inverse = has_estimator_coordinates and _should_reuse_preconditioner(optimum.iterate)
    theta = problem.to_estimator_coordinates(optimum.theta)
    return WarmStart(theta, optimum.inverse if reuses_inverse else None)


def build_warm_start_for_many_refits(
    baseline_problem: FittedProblem, inverse: InverseHessianOperator | None
) -> WarmStart:
    """Start from the optimum of `baseline_problem`. If `inverse` is None, build one if it pays."""
    iterate = baseline_problem.fitted_iterate
    if inverse is None and baseline_problem.basis is None and _should_reuse_preconditioner(iterate):
        flop_budget = Budget.from_hessian(iterate.hessian).per_call_flops
        inverse = select_inverse_within_budget(
            estimate_inverse_costs(iterate.hessian, "checked"), flop_budget
        ).build_inverse(iterate.hessian)
    return WarmStart(baseline_problem.to_estimator_coordinates(iterate.theta), inverse)


def _should_reuse_preconditioner(iterate: Iterate) -> bool:
    objective = iterate.objective
    is_smooth = objective.l1 is None and not objective.is_unpenalized
    return (
        is_smooth
        and cost.estimate_factorization_cost(iterate.hessian) > _MAX_CHEAP_FACTORIZATION_COST
    )


def minimize_from_warm_start(problem: FittedProblem, tol: float, warm_start: WarmStart) -> Iterate:
    """Minimize the objective of `problem`, to a relative error `tol` in the residuals.

    Start from `theta` if its shape matches and its loss is at most that of the cold start. From
    `theta`, try L-BFGS with `preconditioner` first. If that is not possible or does not converge,
    build an inverse of the new Hessian.
    """
    theta, preconditioner = warm_start
    cold_start = start = problem.fitted_iterate
    objective = start.objective
    if problem.basis is None and theta.shape == objective.shape:
        warm_iterate = center_softmax_params(Iterate(objective, theta))
        # Equal shapes do not imply equal features: a selector may have chosen other columns.
        if _compute_weighted_loss(warm_iterate) <= _compute_weighted_loss(cold_start):
            start = warm_iterate
        if preconditioner is not None and start is warm_iterate:
            start, remaining_decrement = run_lbfgs(
                start, preconditioner, tol, _MAX_REUSED_INVERSE_ITERATIONS
            )
            if not remaining_decrement:
                return start
    inverse_costs = estimate_inverse_costs(
        start.hessian, "double" if objective.is_quadratic else "checked"
    )
    needs_factorization = problem.basis is not None or objective.is_unpenalized
    budget = Budget.from_hessian(start.hessian)
    inverse_config: InverseConfig = select_inverse_within_budget(
        inverse_costs,
        budget.quadratic_factorization_flops if needs_factorization else budget.fit_cost,
    )
    return minimize_objective(start, inverse_config, tol).iterate


def _compute_weighted_loss(iterate: Iterate) -> float:
    objective = iterate.objective
    with np.errstate(all="ignore"):
        losses = objective.loss.compute_pointwise_loss(objective.y, iterate.raw_prediction)
    return float(np.sum(objective.weights.values.mean(axis=0) * losses))
