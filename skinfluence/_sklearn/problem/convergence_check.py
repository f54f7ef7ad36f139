"""Check that the user's fitted model agrees with the optimum that is explained.

If they differ, refits with scikit-learn identify the cause: a frozen model was fitted on other
data, the solver stopped early, or the extracted objective is not the one that it minimises.
"""

import warnings
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from ..._objective.objective import compute_min_norm_subgradient
from ..._objective.pointwise_hessian import get_block_slices
from ..._optimize.iterate import Iterate
from ..._utils.arrays import safe_divide, to_dense
from ..._utils.typing import Array, Data, Estimator
from ..._utils.warning_filters import warn_at_user_call
from ..fitting import fit_and_capture_inputs
from ..registry import get_high_precision_params
from ..support import get_adapter
from .fitted_problem import DATA_MISMATCH_MESSAGE, FittedProblem
from .objective_builder import count_outputs_per_estimator

# Limits on `_compute_prediction_discrepancy`. Above the first, a warning is issued and a model that
# is not frozen is moved to the optimum. Above the second, a frozen model is rejected.
_MAX_SILENT_DISCREPANCY, _MAX_FROZEN_DISCREPANCY = 0.01, 0.05
# Half of the limit is reserved for the error of the approximate optimum itself.
_MAX_APPROXIMATE_DISCREPANCY = _MAX_SILENT_DISCREPANCY / 2
# A predicted class that changes under a smaller change of the raw predictions counts as a tie.
_SCORE_TIE_TOL = 1e-3
# Heuristic limits on the gradient divided by its sampling error. On other data that ratio is 0.3 or
# more. A direct solver leaves far less, and one that stopped at tol or max_iter comes closest.
_MAX_RELATIVE_GRADIENT = {"direct": 0.01, "iterative": 0.05, "stopped": 0.2}


def check_convergence(problem: FittedProblem, optimum: Iterate, X: Data) -> None:
    """Compare the fitted model with `optimum`; raise, warn or correct it if they differ.

    `X` is the final estimator's training input. Unless the difference is within rounding error:

    1. A frozen model with a large gradient is rejected as fitted on other data, unless one of up
       to six scikit-learn refits has at least 1/25 of its suboptimality (both are heuristics).
    2. If the difference is significant, the objective is verified against scikit-learn's solver.
    3. A prediction discrepancy above `_MAX_SILENT_DISCREPANCY` is handled as non-convergence.
    """
    _check_rank_stability(problem)
    fitted_iterate, is_frozen = problem.fitted_iterate, problem.structure.is_frozen
    discrepancy = _compute_prediction_discrepancy(problem, optimum)
    twice_suboptimality = _estimate_twice_suboptimality(fitted_iterate, optimum)
    residual_scale = optimum.residual_scale
    # The suboptimality that rounding the coefficients to float32 can cause.
    rounding_error = 1e-8 * residual_scale + 1e16 * optimum.rounding_decrement
    if twice_suboptimality <= rounding_error and discrepancy <= _MAX_SILENT_DISCREPANCY:
        return
    is_significant = (
        twice_suboptimality > _MAX_SILENT_DISCREPANCY**2 * residual_scale + rounding_error
    )
    has_large_gradient = (is_frozen or is_significant) and not has_small_gradient(problem)
    if is_frozen and has_large_gradient:
        refit_suboptimalities = [0.0]
        # A stochastic solver gives a new result each time; a repeated value ends the retries.
        while twice_suboptimality > rounding_error + 25 * refit_suboptimalities[-1]:
            if (
                len(refit_suboptimalities) > 6
                or refit_suboptimalities[-1] in refit_suboptimalities[1:-1]
            ):
                raise ValueError(DATA_MISMATCH_MESSAGE)
            refit_suboptimalities.append(
                _estimate_twice_suboptimality(_refit_with_sklearn(problem, X)[0], optimum)
            )
    if discrepancy > _MAX_SILENT_DISCREPANCY or (is_significant and has_large_gradient):
        _check_objective_matches_sklearn(
            problem, optimum, X, twice_suboptimality / 4 + rounding_error
        )
    if discrepancy > _MAX_SILENT_DISCREPANCY:
        _handle_unconverged_estimator(problem, optimum, discrepancy)


def matches_optimum(problem: FittedProblem, approximate_optimum: Iterate) -> bool:
    """Return True if `check_convergence` would pass silently, with a margin for approximation."""
    discrepancy = _compute_prediction_discrepancy(problem, approximate_optimum)
    return discrepancy <= _MAX_APPROXIMATE_DISCREPANCY and has_small_gradient(problem)


def has_small_gradient(problem: FittedProblem) -> bool:
    """Return True if the fitted model's gradient is small relative to its sampling error.

    Let G be the minimum-norm subgradient, (K, p), and ``S[k, j] = Σ_i (g[k, i] z[i, j])²`` the
    variance that it would have if the row gradients were independent with zero mean. Both
    ``median(|G| / √S)`` and ``‖G‖ / √ΣS`` must be below `_MAX_RELATIVE_GRADIENT`.
    """
    fitted_iterate, base_estimator = problem.fitted_iterate, problem.structure.base_estimators[0]
    objective = fitted_iterate.objective
    gradient = np.abs(
        compute_min_norm_subgradient(fitted_iterate.theta, fitted_iterate.gradient, objective.l1)
    )
    # Heuristic: about 1000 rows suffice to estimate the variance.
    stride = max(1, objective.design.n // 1000)
    sampled_rows = slice(None, None, stride)
    squared_gradients = fitted_iterate.pointwise_gradient[:, sampled_rows] ** 2
    sampled_design = objective.design.select_rows(sampled_rows)
    gradient_variance = stride * sampled_design.compute_column_sum_squares(squared_gradients)
    # A parameter that the L1 penalty holds at zero has a zero subgradient on any data.
    is_informative = (gradient_variance > 0) & (
        True if fitted_iterate.hessian.free_mask is None else fitted_iterate.hessian.free_mask
    )
    if not is_informative.any():
        return not gradient.any()
    median_ratio = np.median(gradient[is_informative] / np.sqrt(gradient_variance[is_informative]))
    norm_ratio = np.linalg.norm(gradient) / np.sqrt(gradient_variance[is_informative].sum())
    solver_kind = "direct" if getattr(base_estimator, "n_iter_", None) is None else "iterative"
    is_within_tol = (
        gradient.max() <= getattr(base_estimator, "tol", 0) * objective.weights.values[0].sum()
    )
    if solver_kind == "iterative" and (
        is_within_tol or any(map(_has_reached_max_iter, problem.structure.base_estimators))
    ):
        solver_kind = "stopped"
    return bool(max(median_ratio, norm_ratio) < _MAX_RELATIVE_GRADIENT[solver_kind])


def _check_rank_stability(problem: FittedProblem) -> None:
    """Raise ValueError if dropping one row changes the rank of a ``LinearRegression`` fit.

    If the smallest retained singular value is below twice the cutoff ``tol * singular_[0]``, the
    model is refitted without the row that has the largest entry in that left singular vector.
    """
    base_estimator = problem.structure.base_estimators[0]
    design = problem.build_estimator_design(problem.X)
    singular_values = getattr(base_estimator, "singular_", [])
    rank = getattr(base_estimator, "rank_", 0)
    # Only a row that dominates a singular direction can more than halve its singular value.
    cutoff = getattr(base_estimator, "tol", 0) * singular_values[0] if rank else 0
    if not cutoff or not cutoff < singular_values[rank - 1] < 2 * cutoff:
        return
    X, weights = to_dense(design.X), problem.fitted_iterate.objective.weights.values[0].copy()
    X_centered = (X - design.has_intercept * np.average(X, 0, weights)) * np.sqrt(weights)[:, None]
    weights[np.abs(np.linalg.svd(X_centered, full_matrices=False)[0][:, rank - 1]).argmax()] = 0
    if clone(base_estimator).fit(X, X[:, 0], weights).rank_ != rank:
        raise ValueError(
            f"LinearRegression has rank_={rank}, and its smallest retained singular value "
            f"({singular_values[rank - 1]:.3g}) is close to the cutoff ({cutoff:.3g}), so dropping "
            "a row changes its rank. Scale the columns, or lower its tol."
        )


def _compute_prediction_discrepancy(problem: FittedProblem, optimum: Iterate) -> float:
    """Compare the predictions of the fitted model and `optimum` on rows with non-zero weight.

    For classification, return the fraction of predicted classes that differ, excluding ties. For
    regression, return the maximum over outputs of ``sqrt(mean((ŷ_fitted − ŷ_optimum)²) / var(y))``.
    """
    has_weight = optimum.objective.weights.nonzero_mask
    fitted_raw = problem.fitted_iterate.raw_prediction[:, has_weight]
    optimal_raw = optimum.raw_prediction[:, has_weight]
    if problem.encoding.classes is not None:
        exceeds_tie_tol = np.abs(fitted_raw - optimal_raw).max(axis=0) > _SCORE_TIE_TOL
        fitted_classes = problem.predict_class_indices(fitted_raw)
        optimal_classes = problem.predict_class_indices(optimal_raw)
        return float(np.mean((fitted_classes != optimal_classes) & exceeds_tie_tol))
    fitted_prediction = problem.prediction_map.apply_inverse_link(fitted_raw)
    optimal_prediction = problem.prediction_map.apply_inverse_link(optimal_raw)
    mean_squared_difference = ((fitted_prediction - optimal_prediction) ** 2).mean(axis=1)
    target_variance = problem.encoded_targets.loss_targets[:, has_weight].var(axis=1)
    return float(np.sqrt(safe_divide(mean_squared_difference, target_variance).max()))


def _estimate_twice_suboptimality(iterate: Iterate, optimum: Iterate) -> float:
    """Estimate ``2 (J(θ) − J(θ*))`` for the parameters θ of `iterate` and θ* of `optimum`.

    With pointwise gradients g and raw predictions f, both (K, n), and Δθ = θ − θ*, it is::

        <g − g*, f − f*> + Σ l2 Δθ² + 2 (Σ l1 (|θ| − |θ*|) + <∇J_smooth(θ*), Δθ>)

    This is exact for a quadratic loss. An unpenalized model with n <= p adds ``Σ diag(H) Δθ²``.
    """
    objective, param_delta = iterate.objective, iterate.theta - optimum.theta
    twice_suboptimality = np.vdot(
        iterate.pointwise_gradient - optimum.pointwise_gradient,
        iterate.raw_prediction - optimum.raw_prediction,
    )
    twice_suboptimality += np.sum(objective.l2 * param_delta**2)
    if objective.l1 is not None:
        magnitude_deltas = np.abs(iterate.theta) - np.abs(optimum.theta)
        twice_suboptimality += 2 * (
            np.sum(objective.l1 * magnitude_deltas) + np.vdot(optimum.gradient, param_delta)
        )
    if objective.is_unpenalized and objective.design.n <= objective.design.p:
        # An interpolating model also fits every subset of its rows, so compare the parameters.
        twice_suboptimality += np.sum(optimum.hessian.compute_diagonal() * param_delta**2)
    return float(twice_suboptimality)


def _check_objective_matches_sklearn(
    problem: FittedProblem, optimum: Iterate, X: Data, max_suboptimality: float
) -> None:
    """Raise ValueError if scikit-learn converges to a point other than `optimum`.

    The check passes as soon as a refit is within `max_suboptimality`, in the units of
    `_estimate_twice_suboptimality`, or is inconclusive because it reaches ``max_iter``. It tries a
    warm start at `optimum`, then smaller tolerances. Finally, a high-precision fit on rescaled
    columns must reduce the subgradient norm to 1e-6 of its initial value. All these factors are
    heuristics.
    """
    base_estimator, objective = problem.specs[0].unfitted_clone, optimum.objective
    params = base_estimator.get_params()
    high_precision_params = get_high_precision_params(base_estimator, problem.n_features < 200)
    # A solver with the same objective stops almost immediately when started at the optimum.
    if "warm_start" in params and params.get("solver") not in ("liblinear", "sag", "saga"):
        solver_params = {"warm_start": True, "tol": params["tol"] / 10}
        iterate, _ = _refit_with_sklearn(problem, X, solver_params, optimum.theta)
        if _estimate_twice_suboptimality(iterate, optimum) <= max_suboptimality / 100:
            return
    if (params | high_precision_params).get("solver") == "saga":
        # SAGA stops when the coefficients stop changing, which does not imply optimality.
        return
    intermediate_params = (
        [high_precision_params | {"tol": params["tol"] / 100}]
        if "tol" in high_precision_params
        else []
    )
    for solver_params in (*intermediate_params, high_precision_params):
        iterate, has_reached_max_iter = _refit_with_sklearn(problem, X, solver_params)
        if (
            has_reached_max_iter
            or _estimate_twice_suboptimality(iterate, optimum) <= max_suboptimality
        ):
            return
    if problem.basis is None:
        # A solver can stall on badly scaled columns. The extracted objective's form does not depend
        # on their units, so verify it on columns scaled to a unit mean square.
        column_mean_squares = problem.build_estimator_design(problem.X).compute_column_sum_squares(
            np.full(problem.n_samples, 1 / problem.n_samples)
        )
        X = problem.X @ sparse.diags_array(
            safe_divide(1.0, np.sqrt(column_mean_squares[: problem.n_features]))
        )
        objective = replace(objective, design=problem.build_objective_design(X))
        iterate = Iterate(
            objective, _refit_with_sklearn(problem, X, high_precision_params)[0].theta
        )
    final_norm, initial_norm = (
        np.linalg.norm(
            compute_min_norm_subgradient(evaluated.theta, evaluated.gradient, objective.l1)
        )
        for evaluated in (iterate, Iterate(objective, objective.build_initial_params()))
    )
    if final_norm > 1e-6 * initial_norm:
        raise ValueError(
            f"Even with a small tol, {type(base_estimator).__name__} does not reach the optimum of "
            "the objective that skinfluence derives from its parameters, so influences would "
            "describe a different model. Scale the features or try another solver. If that does "
            "not help, this version of scikit-learn minimises a different objective: please "
            "report it."
        )


def _handle_unconverged_estimator(
    problem: FittedProblem, optimum: Iterate, prediction_discrepancy: float
) -> None:
    """Issue a ``ConvergenceWarning``, and move a model that is not frozen to `optimum`.

    Raise ValueError for a frozen model whose `prediction_discrepancy` exceeds
    `_MAX_FROZEN_DISCREPANCY`.
    """
    base_estimator, is_frozen = problem.structure.base_estimators[0], problem.structure.is_frozen
    overrides = get_high_precision_params(base_estimator, problem.n_features < 200)
    suggested_params = ", ".join(f"{name}={value!r}" for name, value in overrides.items())
    unit = (
        "the target's standard deviation"
        if problem.encoding.classes is None
        else "the training rows' predicted classes"
    )
    cause = (
        f"at max_iter={base_estimator.max_iter}"
        if any(map(_has_reached_max_iter, problem.structure.base_estimators))
        else "early"
    )
    message = f"{type(base_estimator).__name__} stopped {cause}: "
    message += f"it differs from its optimum by {prediction_discrepancy:.1%} of {unit}."
    remedy = f"To converge, scale the features or fit with {suggested_params or 'float64 data'}"
    if is_frozen and prediction_discrepancy > _MAX_FROZEN_DISCREPANCY:
        raise ValueError(
            f"{message} Influences would describe a different model. {remedy}; or remove "
            "FrozenEstimator, so that a copy is fitted to convergence."
        )
    if is_frozen:
        message += " Influences describe the optimum, while predict uses the frozen model."
    else:
        problem.set_coefficients(problem.structure.base_estimators, optimum.theta)
        message += " The coefficients of estimator_ have been moved to the optimum."
    warn_at_user_call(
        f"{message} {remedy}.",
        ConvergenceWarning,
    )


def _has_reached_max_iter(model: Estimator) -> bool:
    max_iter, n_iter = getattr(model, "max_iter", None), getattr(model, "n_iter_", None)
    # The multi-dimensional n_iter_ of a CV estimator describes its folds, not the final fit.
    return (
        max_iter is not None
        and n_iter is not None
        and np.ndim(n_iter) <= 1
        and np.max(n_iter) >= max_iter
    )


def _refit_with_sklearn(
    problem: FittedProblem,
    X: Data,
    solver_params: dict[str, Any] | None = None,
    initial_theta: Array | None = None,
) -> tuple[Iterate, bool]:
    """Refit each base estimator with scikit-learn on X.

    `solver_params` override the estimators' parameters, and `initial_theta`, (K, p), is the warm
    start. Return the fitted parameters as an `Iterate`, and whether any fit reached ``max_iter``.
    """
    base_estimators = [deepcopy(clone(spec.unfitted_clone)) for spec in problem.specs]
    if initial_theta is not None:
        problem.set_coefficients(base_estimators, initial_theta)
    # A high-precision fit uses float64; a fit without overrides must reproduce the user's.
    inputs = X if solver_params is None else check_array(X, accept_sparse=True, dtype=np.float64)
    objective = problem.fitted_iterate.objective
    encoded_targets = problem.encoded_targets
    output_counts = count_outputs_per_estimator(problem.specs)
    for k, (base_estimator, output_slice) in enumerate(
        zip(base_estimators, get_block_slices(output_counts), strict=True)
    ):
        y = (
            objective.y[output_slice].T
            if problem.encoding.classes is None
            else encoded_targets.original_y
        )
        if problem.encoding.classes is not None and (
            problem.structure.per_output_wrapper is not None or y.shape[1] == 1
        ):
            y = problem.structure.base_estimators[k].classes_[
                objective.weights.stratum_ids[output_slice.start], None
            ]
        base_estimator.set_params(**solver_params or {})
        with warnings.catch_warnings(action="ignore"):
            fit_and_capture_inputs(
                base_estimator, inputs, y[:, 0] if y.shape[1] == 1 else y, problem.sample_weight
            )
    specs = [
        get_adapter(base_estimator).extract_spec(base_estimator)
        for base_estimator in base_estimators
    ]
    iterate = Iterate(objective, problem.build_theta_from_specs(specs))
    return iterate, any(map(_has_reached_max_iter, base_estimators))
