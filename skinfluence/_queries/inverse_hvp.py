"""Inverse Hessian-vector products in the estimator's coordinates, using the user's solver."""

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._sklearn.inputs import EvaluationSet
from .._utils.arrays import safe_divide
from .._utils.memory import generate_batches
from .._utils.typing import Array
from .parameters import check_param_result_size


def compute_inverse_hvp(state: ExplainerState, V: Array) -> Array:
    """Compute ``H⁻¹ V`` for m vectors, (m, K, p), in the estimator's coordinates.

    `V` is mapped to the objective's coordinates, solved in batches, and mapped back. A warning is
    issued if the solver does not reach its tolerance.
    """
    problem = state.problem
    hessian = state.optimum.hessian
    if problem.has_kernel:
        raise ValueError(
            "H⁻¹ v is not defined for KernelRidge, which has no coefficient per feature. "
            "Use Ridge after Nystroem."
        )
    B = problem.to_objective_coordinates(V.reshape(-1, V.shape[-1])).reshape(*V.shape[:2], -1)
    result = np.empty(V.shape)
    solver = state.approximator.select_solver(len(B))
    max_solve_error = 0.0
    for batch in state.executor.iterate_with_progress(
        generate_batches(len(B), 8 * V[0].size, max_mib=64), "Solves"
    ):
        solutions, errors, _ = solver.solve(B[batch])
        if hessian.is_coupled and hessian.free_mask is None:
            # Solvers project out the shift common to all classes, on which H is the L2 penalty.
            solutions = solutions + safe_divide(
                B[batch] - hessian.project_to_free_subspace(B[batch]), hessian.l2
            )
        result[batch] = problem.expand_inverse_hvp(solutions, V[batch])
        max_solve_error = max(max_solve_error, errors.max())
    solver.warn_if_inaccurate(max_solve_error)
    return result


def compute_s_test(state: ExplainerState, evaluation_set: EvaluationSet) -> Array:
    """Compute Koh and Liang's ``s_test = H⁻¹ ∇loss`` for each test row, (t, K, p)."""
    problem = state.problem
    check_param_result_size(state, evaluation_set.n_samples)
    assert evaluation_set.y is not None
    gradient = problem.prediction_map.compute_metric_gradient(
        evaluation_set.y, evaluation_set.compute_raw_predictions(state.optimum.theta)
    )
    return compute_inverse_hvp(
        state, problem.build_estimator_design(evaluation_set.X).compute_rowwise_outer(gradient)
    )
