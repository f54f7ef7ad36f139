"""`ModelRefitter`: cached refits of the final model, warm-started from its `NewtonSteps`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from ..._optimize.optimum import Optimum
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array, IndexArray
from ...solvers import ConjugateGradient
from ..estimates.newton_steps import NewtonSteps
from .base import Refitter
from .model import refit_model, split_refit_batches

# What a refit is used for. The perturbed row's prediction converges first; errors average out in an
# aggregate of many entries; a top-k value must be accurate by itself.
RefitPurpose = Literal["self_prediction", "aggregate", "top_k_value"]
# The relative error in the H-norm that each purpose requires.
_TOL_BY_PURPOSE = {"self_prediction": 8e-2, "aggregate": 2.5e-2, "top_k_value": 5e-3}
# Tolerances for refits of negligible cost.
_HIGH_PRECISION_QUADRATIC_TOL = 1e-7
_HIGH_PRECISION_TOL = 2e-5
# A step with at least this predicted relative error is not used as a warm start.
_MAX_WARM_START_ERROR = 10.0
# Lower bound on the fraction of curvature that remains after a drop, which scales the tolerance.
_MIN_REMAINING_CURVATURE_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class ModelRefitter(Refitter):
    """Refits the final model on fixed features. For first-order steps, it solves accurately."""

    steps: NewtonSteps
    # Maps r indices of steps and their refitted parameter deltas, (r, K, p), to entries, (..., r).
    evaluate_param_deltas: Callable[[IndexArray, Array], Array]
    purpose: RefitPurpose
    executor: ParallelExecutor
    # The sorted indices of the steps that the result covers, one per index of its last axis.
    step_indices: IndexArray

    @property
    def refit_cost(self) -> float:
        optimum = self.steps.optimum
        return optimum.solve_cost if self.steps.is_first_order else optimum.refit_cost

    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        for batch, param_deltas in compute_refit_deltas(
            self.steps, self.step_indices[perturbation_indices], self.purpose, self.executor
        ):
            values = self.evaluate_param_deltas(batch, param_deltas)
            yield np.searchsorted(self.step_indices, batch), values


def compute_refit_deltas(
    steps: NewtonSteps,
    perturbation_indices: IndexArray,
    purpose: RefitPurpose,
    executor: ParallelExecutor,
) -> Iterator[tuple[IndexArray, Array]]:
    """Yield batches of `perturbation_indices` with their refitted parameter deltas, (r, K, p).

    Cached refits come first, and each batch preserves the given order. New refits are added to
    `steps.refit_cache`. For first-order steps, the deltas are the derivatives from an accurate
    solve.
    """
    optimum = steps.optimum
    tol = select_refit_tolerance(optimum, purpose)
    cache = steps.refit_cache
    is_cached = np.array([(index, tol) in cache for index in perturbation_indices.tolist()], bool)
    for chunk in split_refit_batches(optimum, is_cached.sum(), ParallelExecutor()):
        batch = perturbation_indices[is_cached][chunk]
        yield batch, np.array([cache[index, tol] for index in batch.tolist()])

    uncached_indices = perturbation_indices[~is_cached]
    if not len(uncached_indices):
        return
    batches = [
        uncached_indices[chunk]
        for chunk in split_refit_batches(optimum, len(uncached_indices), executor)
    ]
    results = executor.map_with_progress(
        partial(_compute_batch_deltas, steps, tol), batches, "Refits"
    )
    for batch, param_deltas in zip(batches, results, strict=True):
        for index, param_delta in zip(batch.tolist(), param_deltas, strict=True):
            # The caller may modify `param_deltas`.
            cache.store_refit((index, tol), param_delta.copy(), param_delta.size)
        yield batch, param_deltas


def select_refit_tolerance(optimum: Optimum, purpose: RefitPurpose) -> float:
    if optimum.budget.should_refit_at_high_precision(optimum.refit_cost):
        return (
            _HIGH_PRECISION_QUADRATIC_TOL if optimum.objective.is_quadratic else _HIGH_PRECISION_TOL
        )
    if purpose == "top_k_value":
        return _TOL_BY_PURPOSE[purpose]
    # Heuristic: an inaccurate preconditioner understates the remaining error, by up to twofold.
    return _TOL_BY_PURPOSE[purpose] / (1 + 10 * optimum.inverse.form_relative_error**2)


def draw_systematic_sample(weights: Array, sample_size: int) -> IndexArray:
    """Sample indices in proportion to `weights`, at even intervals of their cumulative sum.

    The sample is deterministic. An index with a large weight may occur several times.
    """
    if not len(weights):
        return np.zeros(0, np.intp)
    quantiles = (np.arange(sample_size) + 0.5) / sample_size
    return np.searchsorted(np.cumsum(weights), quantiles * weights.sum())


def _compute_batch_deltas(
    steps: NewtonSteps, tol: float, perturbation_indices: IndexArray
) -> Array:
    """Refit one batch to a relative error `tol`, warm-started from its steps, (r, K, p)."""
    optimum = steps.optimum
    if steps.is_first_order:
        hessian = optimum.hessian.astype(optimum.working_dtype)
        solver = ConjugateGradient(tol / 3).fit(hessian, optimum.inverse)
        return steps.with_solver(solver).compute_param_deltas(perturbation_indices)[0]
    relative_error = steps.predicted_relative_error[perturbation_indices]
    rhs = steps.compute_rhs(perturbation_indices)
    rhs[relative_error >= _MAX_WARM_START_ERROR] = 0

    # From an accurate step, a refit can stop before L-BFGS has detected that the drop reduced the
    # curvature, so the tolerance is tightened. An inaccurate preconditioner takes more iterations,
    # which do detect it, so it needs less tightening.
    perturbation = steps.perturbation[perturbation_indices]
    hat_values = perturbation.drop_indicator @ optimum.hat_values.max(axis=0)
    remaining_curvature = np.maximum(
        (1 - hat_values) * np.maximum(1 - relative_error, 0), _MIN_REMAINING_CURVATURE_FRACTION
    )
    tol_factors = remaining_curvature ** (1 - 2 * optimum.inverse.form_relative_error)
    return refit_model(optimum, perturbation, tol, rhs, tol_factors, on_failure="keep")
