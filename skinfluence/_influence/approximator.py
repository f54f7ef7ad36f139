"""The Newton steps of one optimum, and the inverse Hessians from which they are computed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._linalg.inverse import InverseHessianOperator
from .._linalg.inverse_config import (
    InverseConfig,
    estimate_inverse_costs,
    select_inverse_within_budget,
)
from .._objective.perturbation import Perturbation
from .._optimize.iterate import Iterate
from .._optimize.minimize import minimize_objective
from .._optimize.optimum import Optimum
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, IndexArray
from .._utils.warning_filters import warn_at_user_call
from ..solvers import BaseSolver, Cholesky, ConjugateGradient
from .estimates.alo import compute_leave_one_out_step, compute_newton_steps
from .estimates.first_order import compute_first_order_steps
from .estimates.newton_steps import NewtonSteps
from .refinement.bias_correction import correct_leverage_bias
from .refinement.tolerance import ErrorTarget
from .refit.deltas import RefitPurpose
from .refit.model import iter_refit_summaries, refit_model
from .refit.null_space import detect_divergence
from .result import MAX_RELATIVE_ERROR, TARGET_RELATIVE_ERROR, InfluenceResult, RefinableEstimate

T = TypeVar("T")

# If the tolerance cannot be met within the budget, this many of the largest entries are refitted.
_LARGEST_ENTRY_REFIT_COUNT = 20
# Heuristic: iterations of a full-precision solve or refit, as a multiple of the usual count.
_HIGH_PRECISION_COST_MULTIPLE = 4
# The smallest `tol` for which a solve may use float32.
_MIN_FLOAT32_TOL = 1e-3
# The `tol` of the default solver in a result over all rows, to which it adds a negligible error.
_ESTIMATE_SOLVE_TOL = TARGET_RELATIVE_ERROR / 10


class NewtonApproximator:
    """Selects inverse Hessians, caches Newton steps, and refines estimates by refits.

    Cached objects are built on demand and never mutated, so threads can share them. `solver` is the
    user's solver for the test-side solves, or None to select one automatically.
    """

    def __init__(
        self, optimum: Optimum, solver: BaseSolver | None, executor: ParallelExecutor
    ) -> None:
        self.optimum = optimum
        self.solver = solver
        self.executor = executor
        self.n_samples = optimum.objective.design.n
        self.budget = optimum.budget
        self._optimum_cache: dict[InverseConfig, Optimum] = {optimum.inverse_config: optimum}
        self._steps_cache: dict[tuple[Optimum, str], NewtonSteps] = {}

    def build_for_objective(
        self,
        iterate: Iterate,
        tol: float | None = None,
        nearby_inverse: InverseHessianOperator | None = None,
    ) -> "NewtonApproximator":
        """Minimize the objective of `iterate`, and return the approximator there."""
        return NewtonApproximator(
            minimize_objective(iterate, self.optimum.inverse_config, tol, nearby_inverse),
            None,
            self.executor,
        )

    # Selection of the inverse Hessian.

    @cached_property
    def _inverse_costs(self) -> dict[InverseConfig, float]:
        """The cost in FLOPs of the initial inverse (zero), then of each more accurate one."""
        initial_config = self.optimum.inverse_config
        costs = list(estimate_inverse_costs(self.optimum.hessian, initial_config.precision).items())
        config_index = [config.kind for config, _ in costs].index(initial_config.kind)
        return {initial_config: 0.0} | dict(costs[config_index + 1 :])

    def get_optimum_for_budget(self, flop_budget: float) -> Optimum:
        """Return the optimum with the most accurate inverse that costs at most `flop_budget`.

        A smaller `flop_budget` than `Budget.per_call_flops` is raised to that.
        """
        return self._get_optimum_within_budget(max(self.budget.per_call_flops, flop_budget))

    def _get_optimum_within_budget(self, flop_budget: float) -> Optimum:
        config = select_inverse_within_budget(self._inverse_costs, flop_budget)
        if config not in self._optimum_cache:
            with self.executor.show_task_progress("Inverse"):
                optimum = type(self.optimum).from_iterate(self.optimum.iterate, config)
            self._optimum_cache.setdefault(config, optimum)
        return self._optimum_cache[config]

    def get_best_available_optimum(self, flop_budget: float) -> Optimum:
        """Return `get_optimum_for_budget(flop_budget)`, or a cached optimum with a better inverse.

        Use it only where the choice of inverse cannot change the result beyond its tolerance.
        """
        return self.get_optimum_for_budget(max(flop_budget, self._max_cached_inverse_cost))

    @property
    def _max_cached_inverse_cost(self) -> float:
        return max(self._inverse_costs[config] for config in list(self._optimum_cache))

    def get_inverse_upgrade_cost(self, optimum: Optimum) -> float:
        """Return the FLOPs of the cheapest more accurate inverse, or infinity if there is none."""
        config_index = list(self._inverse_costs).index(optimum.inverse_config)
        return min(list(self._inverse_costs.values())[config_index + 1 :], default=np.inf)

    def select_solver(self, n_solves: int) -> BaseSolver:
        """Return the user's solver, or else the cheapest high-precision one for `n_solves`."""
        return self.solver or build_default_solver(self.get_optimum_for_precise_solves(n_solves))

    def get_optimum_for_precise_solves(self, n_solves: int) -> Optimum:
        flop_budget = self.budget.get_inverse_flops_for_solves(
            _HIGH_PRECISION_COST_MULTIPLE * n_solves, self.optimum.solve_cost
        )
        return self._get_optimum_within_budget(flop_budget)

    # Estimates for single rows.

    def get_leave_one_out_steps(self, optimum: Optimum, first_order: bool) -> NewtonSteps:
        """Return the cached Newton or first-order steps for dropping each training row."""
        key = optimum, "first_order" if first_order else "newton"
        if key not in self._steps_cache:
            if first_order:
                solver = self.solver or build_default_solver(optimum)
                steps = compute_first_order_steps(
                    optimum, solver, self._build_leave_one_out_perturbation()
                )
            else:
                steps = self._build_newton_steps(optimum, self._build_leave_one_out_perturbation())
            self._steps_cache.setdefault(key, steps)
        return self._steps_cache[key]

    def estimate_to_tolerance(
        self,
        build_estimate: Callable[[NewtonSteps], RefinableEstimate],
        *,
        first_order: bool = False,
        n_solves: int = 0,
        evaluated_on: Literal["test_rows", "perturbed_rows"] = "test_rows",
        perturbation: Perturbation | None = None,
    ) -> InfluenceResult:
        """Build an estimate and refine it by refits; warn if its error exceeds MAX_RELATIVE_ERROR.

        `build_estimate` maps the steps to the result's entries, in about `n_solves` solves.
        `perturbation=None` drops each training row in turn. `evaluated_on` states whether the
        entries are evaluated on test rows or on the perturbed rows themselves, which determines the
        accuracy required of the leverages and the refits.

        If the refits would cost too much, the computation restarts with a more accurate inverse.
        """
        flop_budget = self.budget.get_inverse_flops_for_solves(n_solves, self.optimum.solve_cost)
        if self.optimum.objective.is_quadratic and not first_order:
            flop_budget = max(flop_budget, self.budget.quadratic_factorization_flops)
        optimum = self.get_optimum_for_budget(flop_budget)
        purpose: RefitPurpose = "aggregate" if evaluated_on == "test_rows" else "self_prediction"
        while True:
            if perturbation is not None:
                steps = self._build_newton_steps(optimum, perturbation)
            elif first_order:
                steps = self.get_leave_one_out_steps(optimum, first_order=True).with_solver(
                    self.solver or build_default_solver(optimum, _ESTIMATE_SOLVE_TOL)
                )
            else:
                steps = self._get_bias_corrected_steps(
                    optimum.sketched_optimum if evaluated_on == "test_rows" else optimum
                )
            estimate = build_estimate(steps)
            upgrade_cost = self.get_inverse_upgrade_cost(optimum)
            is_final_inverse = upgrade_cost > self.budget.max_flops
            error_targets = self._build_error_targets(
                self.budget.get_refit_flops_before_upgrade(upgrade_cost)
            )
            relative_error = estimate.refine_in_place(
                steps,
                error_targets,
                self.executor,
                purpose,
                _LARGEST_ENTRY_REFIT_COUNT if is_final_inverse else 0,
            )
            if is_final_inverse or relative_error <= error_targets[-1].relative_error:
                break
            optimum = self.get_optimum_for_budget(upgrade_cost)

        steps.solver.warn_if_inaccurate(estimate.solve_error)
        if relative_error > MAX_RELATIVE_ERROR:
            warn_at_user_call(
                f"Estimated relative error {relative_error:.3g} exceeds the tolerance "
                f"{MAX_RELATIVE_ERROR}; the refit budget is exhausted. Increase regularization "
                "(lower C or raise alpha), or call top_influences, verify or explain_groups, "
                "which stay accurate.",
                ConvergenceWarning,
            )
        return InfluenceResult(estimate.values, max(relative_error, estimate.solve_error))

    def estimate_for_row_subset(
        self, build_estimate: Callable[[NewtonSteps], RefinableEstimate], first_order: bool
    ) -> Array:
        """Return refined values for a few dropped rows, refitting without a budget limit.

        Bias correction and inverse upgrades are skipped: they are worthwhile only for all rows.
        """
        optimum = self.get_optimum_for_budget(0)
        steps = self.get_leave_one_out_steps(
            optimum if first_order else optimum.sketched_optimum, first_order
        )
        estimate = build_estimate(steps)
        estimate.refine_in_place(
            steps, [ErrorTarget(TARGET_RELATIVE_ERROR, np.inf)], self.executor, "aggregate", 0
        )
        steps.solver.warn_if_inaccurate(estimate.solve_error)
        return estimate.values

    def estimate_unrefined_influence(self, B: Array, with_leverage: bool) -> Array:
        """Estimate the change in ``B · θ`` from dropping each row, (n,), with one solve.

        `B` is (1, K, p). The estimate is the derivative or, if `with_leverage`, uses the dual
        coefficients of the Newton steps. No error is estimated, so use it only to guide a search
        that exact refits then confirm.
        """
        optimum = self.optimum
        steps = compute_first_order_steps(
            optimum, build_default_solver(optimum, 1e-6), self._build_leave_one_out_perturbation()
        )
        if with_leverage:
            loo_step = compute_leave_one_out_step(
                optimum.leverage, optimum.hessian.pointwise_hessian, steps.dual_coef
            )
            steps = replace(steps, dual_coef=loo_step.dual_coef)
        return steps.project_onto(B)(slice(None))[0]

    # Refits.

    def iter_refit_summaries(
        self, perturbation: Perturbation, summarize_batch: Callable[[Perturbation, Array], T]
    ) -> Iterator[T]:
        """Yield ``summarize_batch(perturbation, param_deltas)`` for each batch of exact refits."""
        flop_budget = _HIGH_PRECISION_COST_MULTIPLE * len(perturbation) * self.optimum.refit_cost
        optimum = self._get_optimum_within_budget(max(flop_budget, self._max_cached_inverse_cost))
        return iter_refit_summaries(optimum, perturbation, summarize_batch, self.executor)

    def compute_group_removal_delta(self, row_indices: IndexArray) -> Array:
        """Return the exact parameter delta from dropping all of `row_indices`, (K, p).

        The refit is preconditioned by the initial inverse.
        """
        return refit_model(
            self.optimum, Perturbation.from_dropped_rows([row_indices], self.n_samples)
        )[0]

    def detect_divergence_on_removal(self, row_indices: IndexArray) -> Array:
        """Return a boolean mask of the `row_indices` whose removal may leave no optimum."""
        objective = self.optimum.objective
        if not objective.is_unpenalized or objective.is_quadratic:
            return np.zeros(len(row_indices), bool)
        param_deltas = refit_model(
            self.optimum,
            Perturbation.from_dropped_rows(row_indices, self.n_samples),
            1e-2,
            on_failure="keep",
        )
        return detect_divergence(self.optimum, param_deltas)

    def _build_leave_one_out_perturbation(self) -> Perturbation:
        return Perturbation.from_dropped_rows(np.arange(self.n_samples), self.n_samples)

    def _build_newton_steps(self, optimum: Optimum, perturbation: Perturbation) -> NewtonSteps:
        # Use the default solver, so that the user's solver adds no error to that of the steps.
        with self.executor.show_task_progress("Newton steps", len(perturbation)):
            steps = compute_newton_steps(
                optimum, build_default_solver(optimum, _ESTIMATE_SOLVE_TOL), perturbation
            )
        return steps if self.solver is None else steps.with_solver(self.solver)

    def _get_bias_corrected_steps(self, optimum: Optimum) -> NewtonSteps:
        key = optimum, "bias_corrected"
        if key not in self._steps_cache:
            steps = correct_leverage_bias(
                self.get_leave_one_out_steps(optimum, first_order=False), self.executor
            )
            self._steps_cache.setdefault(key, steps)
        return self._steps_cache[key]

    def _build_error_targets(self, flop_budget: float) -> list[ErrorTarget]:
        """Return the error targets, strictest first, each with its budget in FLOPs.

        All are below MAX_RELATIVE_ERROR, since the error is itself an estimate. The more expensive
        the refits, the smaller that margin.
        """
        return [
            ErrorTarget(0.0, self.budget.full_refit_flops),
            ErrorTarget(TARGET_RELATIVE_ERROR / 10, self.budget.negligible_flops),
            ErrorTarget(TARGET_RELATIVE_ERROR / 3, self.budget.negligible_flops),
            ErrorTarget(TARGET_RELATIVE_ERROR, min(flop_budget, self.budget.refit_flops_to_target)),
            ErrorTarget(2 * MAX_RELATIVE_ERROR / 3, flop_budget),
            ErrorTarget(5 * MAX_RELATIVE_ERROR / 6, flop_budget),
        ]


def build_default_solver(optimum: Optimum, tol: float = 1e-8) -> BaseSolver:
    """Return a fitted Cholesky solver if the inverse is exact, or else preconditioned CG."""
    if optimum.inverse.is_exact:
        return Cholesky().fit(optimum.hessian, optimum.inverse)
    hessian = optimum.hessian
    if tol >= _MIN_FLOAT32_TOL:
        hessian = hessian.astype(optimum.working_dtype)
    return ConjugateGradient(tol).fit(hessian, optimum.inverse)
