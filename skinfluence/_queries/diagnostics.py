"""Classical regression diagnostics, computed from leave-one-out parameter deltas.

For least squares they are those of Belsley, Kuh and Welsch (1980). For other losses, ``φ H⁻¹``
replaces the coefficients' covariance, and the sum of the hat values replaces their count. For one
row z, let g be its pointwise gradient and ``L = zᵀ H⁻¹ z``. Dropping it gives the parameter
delta v, the delta Δ in its own raw prediction, and the dispersion φ′ in place of φ:

    Cook's distance        vᵀ H v / (φ Σ hat)
    studentized residual   −sign(g) √((deviance + g Δ) / φ′)
    DFFITS                 −Δ / √(φ′ L)
    DFBETAS                −v_j / √(φ′ H⁻¹_jj)
"""

from typing import NamedTuple

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.scan import scan_param_deltas_by_batch
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.result import InfluenceResult, RefinableEstimate
from .._linalg.leverage import MIN_HAT_COMPLEMENT
from .._optimize.optimum import Optimum
from .._utils import tables
from .._utils.arrays import TINY, compute_batched_dot, safe_divide
from .._utils.memory import check_array_size, generate_batches
from .._utils.typing import Array, Frame, IndexArray
from .hat_values import compute_hat_values
from .parameters import compute_unbounded_param_mask


class RegressionDiagnostics(NamedTuple):
    table: Frame
    # The estimated relative error of the standardised deltas from which `table` is computed.
    relative_error: float


def compute_regression_diagnostics(state: ExplainerState) -> RegressionDiagnostics:
    """Compute the hat value and the statistics above for every training row.

    There is one DFBETAS column per feature and intercept, and none for a kernel model. It is NaN
    for a parameter that is unbounded or that L1 holds at zero. The exact inverse is required.
    """
    problem = state.problem
    _check_diagnostics_supported(state)
    param_names = []
    if not problem.has_kernel:
        param_names = problem.structure.get_feature_names(problem.n_features).tolist()
        if problem.has_intercept:
            param_names.append("intercept")
    check_array_size(
        (state.n_samples, len(param_names)), "The table", "Use explain_params on some rows."
    )
    optimum = state.approximator.get_optimum_for_budget(state.approximator.budget.max_flops)
    if not optimum.inverse.is_exact:
        raise ValueError(
            "diagnostics needs exact leverages, but factorizing the Hessian of "
            f"{optimum.theta.size} parameters exceeds the budget. Use self_influence and "
            "explain_params."
        )
    unscaled_standard_errors = (
        np.sqrt(_compute_inverse_hessian_diagonal(state, optimum)) if param_names else np.zeros(0)
    )
    standardized_deltas, relative_error = _compute_standardized_loo_deltas(
        state, optimum, unscaled_standard_errors
    )
    standardized_raw_delta, param_delta_norm = standardized_deltas[:2]

    objective = optimum.objective
    hat = optimum.hat_values[0]
    g = optimum.pointwise_gradient[0]
    # Dropping the row lowers the other rows' deviance by about g Δ.
    deviance_decrease = g * (standardized_raw_delta * np.sqrt(optimum.leverage.values[0]))
    deviance = (
        2
        * objective.weights.values[0]
        * objective.loss.compute_pointwise_loss(objective.y, optimum.raw_prediction)
    )
    dispersion, loo_dispersion = _estimate_full_and_loo_dispersions(optimum, deviance_decrease)
    with np.errstate(divide="ignore", invalid="ignore"):
        # The statistics are undefined for an interpolated row, whose hat value is 1.
        inverse_loo_scale = np.where(
            hat > 1 - MIN_HAT_COMPLEMENT**2, np.nan, 1 / np.sqrt(loo_dispersion)
        )
        columns = {
            "leverage": compute_hat_values(optimum),
            "cooks_distance": param_delta_norm**2 / (hat.sum() * dispersion),
            "studentized_residual": -np.sign(g)
            * np.sqrt(np.abs(deviance + deviance_decrease))
            * inverse_loo_scale,
            "dffits": -standardized_raw_delta * inverse_loo_scale,
        }
        dfbetas = np.full((len(param_names), state.n_samples), np.nan)
        dfbetas[unscaled_standard_errors > 0] = -standardized_deltas[2:] * inverse_loo_scale
    column_names = [*columns, *(f"dfbetas_{name}" for name in param_names)]
    index = tables.get_index_labels(state.pandas_index, np.arange(state.n_samples))
    values = np.vstack([*columns.values(), dfbetas]).T
    return RegressionDiagnostics(
        tables.import_optional_dependency("pandas").DataFrame(values, index, column_names),
        relative_error,
    )


def _check_diagnostics_supported(state: ExplainerState) -> None:
    objective = state.optimum.objective
    if len(objective.y) == 1 and objective.loss.is_likelihood:
        return
    estimator_name = type(state.problem.structure.base_estimators[0]).__name__
    cause = "has several outputs or classes" if len(objective.y) > 1 else "has no likelihood"
    raise ValueError(
        f"diagnostics is not defined for this {estimator_name}, which {cause}. Use label_issues "
        "for leverage and self-influence, and explain_params for the coefficients."
    )


def _compute_standardized_loo_deltas(
    state: ExplainerState, optimum: Optimum, unscaled_standard_errors: Array
) -> InfluenceResult:
    """Stack ``Δ / √L``, ``√(vᵀ H v)`` and ``v_j / √(H⁻¹_jj)`` for every row, (2 + q, n).

    `unscaled_standard_errors` holds ``√(H⁻¹_jj)``. Only its q positive entries are included.
    """
    objective = optimum.objective
    sqrt_leverage = np.sqrt(optimum.leverage.values[0] + TINY)
    free_param_indices = np.flatnonzero(unscaled_standard_errors > 0)

    def standardize_param_deltas(param_deltas: Array) -> Array:
        return (
            state.problem.to_estimator_coordinates(param_deltas)[:, 0, free_param_indices]
            / unscaled_standard_errors[free_param_indices]
        ).T

    def compute_exact_values(row_indices: IndexArray, param_deltas: Array) -> Array:
        raw_delta = objective.to_test_design(
            objective.design.select_rows(row_indices)
        ).compute_rowwise_dot(param_deltas)
        norms = np.sqrt(optimum.hessian.compute_quadratic_form(param_deltas))
        return np.vstack(
            [raw_delta / sqrt_leverage[row_indices], norms, standardize_param_deltas(param_deltas)]
        )

    def build_estimate(steps: NewtonSteps) -> RefinableEstimate:
        row_indices = np.arange(state.n_samples)
        values = np.empty((2 + len(free_param_indices), state.n_samples))
        values[0] = steps.self_raw_delta[0] / sqrt_leverage

        def store_batch(batch: slice, param_deltas: Array) -> None:
            # For a Newton step v, H v is its right-hand side, so no pass over the rows is needed.
            values[1, batch] = np.sqrt(
                np.abs(compute_batched_dot(steps.compute_rhs(row_indices[batch]), param_deltas))
            )
            values[2:, batch] = standardize_param_deltas(param_deltas)

        solve_error = scan_param_deltas_by_batch(steps, row_indices, state.executor, store_batch)
        return RefinableEstimate(values, compute_exact_values, solve_error)

    return state.approximator.estimate_to_tolerance(
        build_estimate, n_solves=state.n_samples, evaluated_on="perturbed_rows"
    )


def _compute_inverse_hessian_diagonal(state: ExplainerState, optimum: Optimum) -> Array:
    """Compute the diagonal of H⁻¹ in the estimator's coordinates; 0 where it is undefined.

    It takes one solve per column, or one per row for the penalised columns of a wide design.
    """
    problem = state.problem
    hessian = optimum.hessian
    p = hessian.design.p
    diagonal = np.zeros(problem.n_features + problem.has_intercept)
    column_indices = np.arange(p)
    if problem.basis is None and hessian.free_mask is None and hessian.design.n < p:
        diagonal = problem.to_estimator_coordinates(_compute_penalized_inverse_diagonal(optimum))
        column_indices = np.flatnonzero(hessian.l2[0] == 0)

    # The squared norm of each estimator axis's projection onto the basis.
    fraction_in_basis = np.zeros(len(diagonal))
    for batch in generate_batches(len(column_indices), 4 * len(diagonal)):
        unit_vectors = (column_indices[batch, None, None] == np.arange(p)).astype(np.float64)
        basis_vectors = problem.to_estimator_coordinates(unit_vectors)
        diagonal += (
            basis_vectors * problem.to_estimator_coordinates(optimum.inverse(unit_vectors))
        ).sum(axis=(0, 1))
        fraction_in_basis += (basis_vectors**2).sum(axis=(0, 1))
    if problem.basis is not None:
        # On the orthogonal complement of the basis, H is the L2 penalty alone.
        diagonal += safe_divide(1 - fraction_in_basis, hessian.l2[0, 0])
    return np.where(
        compute_unbounded_param_mask(state, state.optimum)[0], 0, np.maximum(diagonal, 0)
    )


def _compute_penalized_inverse_diagonal(optimum: Optimum) -> Array:
    """Compute the diagonal of H⁻¹ for the penalised columns, (p,), with one solve per row.

    It follows from ``H⁻¹ diag(l2) = I − H⁻¹ Zᵀ D Z``. Unpenalised columns get 0.
    """
    hessian = optimum.hessian
    design = hessian.design
    data_term = np.zeros(design.p)
    for batch in generate_batches(design.n, 4 * design.p, max_mib=32):
        Z = design.select_rows(batch).to_dense()
        solutions = optimum.inverse(Z[:, None])[:, 0]
        data_term += hessian.pointwise_hessian.diagonal_term[0, batch] @ (Z * solutions)
    return safe_divide(1 - data_term, hessian.l2[0])


def _estimate_full_and_loo_dispersions(
    optimum: Optimum, deviance_decrease: Array
) -> tuple[float, Array | float]:
    """Return Pearson's dispersion estimate φ, and the estimate φ′ without each row, (n,).

    With the weighted squared Pearson residuals r², and ``df = n − Σ hat`` for n rows of nonzero
    weight:

        φ = Σ r² / df,    φ′_i = (Σ r² − r²_i − deviance_decrease_i) / (df − 1).

    Both are 1 if the loss has unit dispersion.
    """
    objective = optimum.objective
    if objective.loss.has_unit_dispersion:
        return 1.0, 1.0
    pearson = objective.loss.compute_squared_pearson_residuals(objective.y, optimum.raw_prediction)
    squared_residuals = objective.weights.values[0] * pearson[0]
    degrees_of_freedom = objective.weights.nonzero_mask.sum() - optimum.hat_values[0].sum()
    loo_residual_sum = squared_residuals.sum() - squared_residuals - deviance_decrease
    with np.errstate(divide="ignore", invalid="ignore"):
        return squared_residuals.sum() / degrees_of_freedom, loo_residual_sum / (
            degrees_of_freedom - 1
        )
