"""Comparison of solvers with high-precision conjugate gradients, by first-order influence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import spearmanr
from sklearn.utils import Bunch

from ..._analysis.explainer_state import ExplainerState
from ..._sklearn.inputs import EvaluationSet
from ..._utils.arrays import compute_batched_dot
from ..._utils.memory import generate_batches
from ..._utils.typing import Array
from ...solvers import BaseSolver, ConjugateGradient
from .exact_refits import compute_error_ratio

# Rounding may stop the reference solver before _REFERENCE_TOL. That only causes a warning if its
# error exceeds _MAX_REFERENCE_ERROR.
_REFERENCE_TOL = 1e-10
_MAX_REFERENCE_ERROR = 1e-6


def compare_solvers_with_reference(
    state: ExplainerState, evaluation_set: EvaluationSet, solvers: Sequence[BaseSolver]
) -> list[Bunch]:
    """Return the error metrics of each of `solvers`, which solve ``H s = B`` per test row.

    B holds the test rows' loss gradients, and I is the resulting first-order influence, (t, n):

        relative_error     ‖I − I_reference‖ / ‖I_reference‖
        rank_correlation   Spearman's correlation of I and I_reference, averaged over test rows
        residual           ‖B − H s‖ / ‖B‖
    """
    optimum = state.optimum
    hessian = optimum.hessian
    steps = state.approximator.get_leave_one_out_steps(optimum, first_order=True)
    preconditioner = state.approximator.get_optimum_for_precise_solves(
        evaluation_set.n_samples
    ).inverse
    reference_solver = ConjugateGradient(_REFERENCE_TOL).fit(hessian, preconditioner)
    accumulators = [_SolverErrorAccumulator() for _ in solvers]
    reference_error = 0.0
    assert evaluation_set.y is not None
    batches = generate_batches(
        evaluation_set.n_samples,
        len(optimum.theta) * (state.n_samples + hessian.design.p),
        max_mib=64,
    )
    for batch in state.executor.iterate_with_progress(batches, "Test rows"):
        design = evaluation_set.build_design_matrix(batch)
        gradient = state.problem.prediction_map.compute_metric_gradient(
            evaluation_set.y[:, batch], design.matmul(optimum.theta)
        )
        B = hessian.project_to_free_subspace(design.compute_rowwise_outer(gradient))
        reference_projection = steps.with_solver(reference_solver).project_onto(B)
        reference_influence = reference_projection(slice(None))
        reference_error = max(reference_error, reference_projection.solve_error)
        for solver, accumulator in zip(solvers, accumulators, strict=True):
            projection = steps.with_solver(solver).project_onto(B)
            accumulator.accumulate_batch(
                projection(slice(None)),
                reference_influence,
                B - hessian.compute_hvp(projection.s_test),
                B,
            )
    if reference_error > _MAX_REFERENCE_ERROR:
        reference_solver.warn_if_inaccurate(reference_error)
    return [accumulator.compute_error_metrics() for accumulator in accumulators]


@dataclass
class _SolverErrorAccumulator:
    """One solver's sums over the test rows."""

    squared_error_sum: float = 0.0
    squared_influence_sum: float = 0.0
    squared_residual_sum: float = 0.0
    squared_rhs_sum: float = 0.0
    rank_correlation_sum: float = 0.0
    n_ranked_test_rows: int = 0

    def accumulate_batch(
        self, influence: Array, reference_influence: Array, residual: Array, rhs: Array
    ) -> None:
        self.squared_error_sum += np.sum((influence - reference_influence) ** 2)
        self.squared_influence_sum += np.sum(reference_influence**2)
        self.squared_residual_sum += compute_batched_dot(residual, residual).sum()
        self.squared_rhs_sum += compute_batched_dot(rhs, rhs).sum()
        for t in np.flatnonzero(np.ptp(reference_influence, axis=1) > 0):
            self.rank_correlation_sum += spearmanr(influence[t], reference_influence[t]).statistic
            self.n_ranked_test_rows += 1

    def compute_error_metrics(self) -> Bunch:
        return Bunch(
            relative_error=compute_error_ratio(self.squared_error_sum, self.squared_influence_sum)
            ** 0.5,
            rank_correlation=float(self.rank_correlation_sum / self.n_ranked_test_rows)
            if self.n_ranked_test_rows
            else 1.0,
            residual=compute_error_ratio(self.squared_residual_sum, self.squared_rhs_sum) ** 0.5,
        )
