"""Find the optimum of a fitted model's objective, and select the initial inverse Hessian."""

import numpy as np

from ..._budget.budget import Budget
from ..._linalg import cost
from ..._linalg.factorization.dense import Precision
from ..._linalg.inverse_config import (
    InverseConfig,
    estimate_inverse_costs,
    select_inverse_within_budget,
)
from ..._optimize.approximate import ApproximateOptimum, minimize_approximately
from ..._optimize.descent import center_softmax_params
from ..._optimize.errors import NoOptimumError, SeparationError
from ..._optimize.iterate import Iterate
from ..._optimize.lazy_optimum import LazyOptimum
from ..._optimize.minimize import MAX_FORCED_FACTORIZATION_PARAMS, complete_minimization
from ..._optimize.optimum import Optimum
from ..._utils.memory import check_array_size
from ..._utils.typing import Data
from ...solvers import BaseSolver
from .convergence_check import check_convergence, has_small_gradient, matches_optimum
from .fitted_problem import FittedProblem

# Heuristic: the relative error in the residuals at which an approximate optimum is accurate
# enough for `matches_optimum`.
_APPROXIMATE_OPTIMUM_TOL = 2e-3
# A column's sum of squares divided by its L2 penalty bounds the Hessian's condition number. Above
# this heuristic limit, an approximate float32 inverse could miss a low-curvature direction along
# which scikit-learn's solver has stalled.
_MAX_SQUARED_NORM_TO_L2_RATIO = 4e6


def find_optimum(
    problem: FittedProblem, X: Data, solver: BaseSolver | None, precision: Precision
) -> tuple[FittedProblem, LazyOptimum]:
    """Minimize the objective of `problem`, and check the fitted model against the optimum.

    `X` is the final estimator's training input. If an approximate optimum already agrees with the
    fitted model, full convergence is deferred to the `LazyOptimum`. The returned problem may be
    in a row-span basis; see `select_initial_inverse_config`.
    """
    problem, inverse_config = select_initial_inverse_config(problem, solver, precision)
    approximate_optimum = ApproximateOptimum(problem.fitted_iterate, None, is_converged=False)
    if solver is None and _can_defer_minimization(problem, inverse_config):
        approximate_optimum = minimize_approximately(
            center_softmax_params(problem.fitted_iterate), _APPROXIMATE_OPTIMUM_TOL, max_restarts=1
        )
    solution: ApproximateOptimum | Optimum = approximate_optimum
    if not (
        approximate_optimum.is_converged and matches_optimum(problem, approximate_optimum.iterate)
    ):
        solution = _minimize_to_convergence(problem, approximate_optimum, inverse_config)
        check_convergence(problem, solution.iterate, X)
    # Release the arrays cached at the fitted parameters, which are as large as the optimum's.
    problem.fitted_iterate = Iterate(problem.fitted_iterate.objective, problem.fitted_iterate.theta)
    return problem, LazyOptimum(solution, inverse_config)


def _can_defer_minimization(problem: FittedProblem, inverse_config: InverseConfig) -> bool:
    """Return True if an approximate optimum is reliable and deferring can save an inverse.

    Only classifiers benefit, because their labels are scored without the exact optimum. A Nyström
    inverse costs no more than an approximate one. Reliability requires an L2 penalty, no L1
    penalty, and ``column_sum_squares <= _MAX_SQUARED_NORM_TO_L2_RATIO * l2`` for every feature.
    """
    objective = problem.fitted_iterate.objective
    if (
        problem.encoding.classes is None
        or objective.is_quadratic
        or inverse_config.kind == "nystrom"
    ):
        return False
    if objective.l1 is not None or objective.is_unpenalized:
        return False
    feature_slice = slice(objective.design.d)
    column_sum_squares = objective.column_sum_squares[..., feature_slice]
    return bool(
        (column_sum_squares <= _MAX_SQUARED_NORM_TO_L2_RATIO * objective.l2[:, feature_slice]).all()
    )


def _minimize_to_convergence(
    problem: FittedProblem, approximate_solution: ApproximateOptimum, inverse_config: InverseConfig
) -> Optimum:
    try:
        return complete_minimization(approximate_solution, inverse_config)
    except SeparationError as error:
        raise NoOptimumError(
            f"{error} {_format_separation_suggestion(problem, error.optimum)}"
        ) from None
    except NoOptimumError as error:
        if problem.structure.is_frozen and not has_small_gradient(problem):
            error.add_note("Also check that the frozen model was fitted on this data.")
        raise


def select_initial_inverse_config(
    problem: FittedProblem, solver: BaseSolver | None, precision: Precision
) -> tuple[FittedProblem, InverseConfig]:
    """Select the best inverse Hessian that costs at most a few fits, or that `solver` needs.

    A factorization counts as free if `solver` needs one, if the objective is unpenalized and small
    enough, or if the user's fit was itself a factorization. Otherwise an explicit `solver` excludes
    it. If a model with fewer rows than features is to be factored, the returned problem is in the
    row-span basis.
    """
    objective = problem.fitted_iterate.objective
    hessian = problem.fitted_iterate.hessian
    design = objective.design
    budget = Budget.from_hessian(hessian)
    factor_config = InverseConfig("factor", precision)
    costs = estimate_inverse_costs(hessian, precision)
    if hessian.is_coupled:
        costs[InverseConfig("ekfac")] = budget.discount_ekfac_cost(costs[InverseConfig("ekfac")])

    # With fewer rows than features, the Hessian can be factored in the span of the rows.
    is_wide = design.n < design.d and objective.l1 is None and objective.scaler_updates is None
    if is_wide:
        costs[factor_config] = cost.estimate_row_span_factorization_cost(hessian)
        factor_size = max(
            block.n_distinct_outputs for _, block in hessian.split_independent_blocks()
        ) * min(design.n + 1, design.p)
    else:
        factor_size = max(block.n_free_params for _, block in hessian.split_independent_blocks())

    if solver is not None and solver.needs_factor:
        check_array_size(
            (factor_size, factor_size), "The Hessian", "Use solver='cg' or solver='auto'."
        )
        costs[factor_config] = 0
    elif objective.is_unpenalized and factor_size <= MAX_FORCED_FACTORIZATION_PARAMS:
        costs[factor_config] = 0
    elif solver is not None:
        del costs[factor_config]
    elif (
        objective.is_quadratic
        and design.matvec_cost >= design.n * design.d
        and np.isfinite(costs[factor_config])
    ):
        # On dense data, the user's own fit already cost one such factorization.
        costs[factor_config] = 0
    inverse_config = select_inverse_within_budget(
        costs, budget.get_initial_inverse_flops(objective.is_quadratic)
    )
    if is_wide and inverse_config == factor_config:
        problem = problem.with_row_span_basis()
    return problem, InverseConfig(inverse_config.kind, precision)


def _format_separation_suggestion(problem: FittedProblem, separated_optimum: Optimum) -> str:
    """Return a message that names the separating columns and suggests a penalty.

    Columns are ranked by ``max_k |coef[k, j]| * std(X[:, j])`` on at most 1000 rows. As a
    heuristic, up to five that reach a quarter of the largest value are named.
    """
    X_sample = problem.X[:: 1 + problem.n_samples // 1000]
    column_std = np.sqrt(
        np.maximum((X_sample * X_sample).mean(axis=0) - X_sample.mean(axis=0) ** 2, 0)
    )
    coef = problem.to_estimator_coordinates(separated_optimum.theta)[:, : problem.n_features]
    standardized_coef = np.abs(coef).max(axis=0) * column_std
    top_columns = [
        j
        for j in np.argsort(-standardized_coef)[:5]
        if standardized_coef[j] >= standardized_coef.max() / 4
    ]
    column_names = ", ".join(
        map(repr, problem.structure.get_feature_names(problem.n_features)[top_columns].tolist())
    )
    penalty = (
        "alpha=0.01" if problem.encoding.classes is None else "the default L2 penalty, with C=1.0"
    )
    return (
        f"The columns that separate them most: {column_names}. Drop any that leak the target, "
        f"or use {penalty}."
    )
