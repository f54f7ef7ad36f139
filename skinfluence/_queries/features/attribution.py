"""Attribution of a training row's influence on the mean test loss to that row's features.

Dropping the row z changes the parameters by about ``H⁻¹ (c ⊗ z + r)``; see
`_influence.estimates.newton_steps`. With Koh and Liang's ``s = H⁻¹ ∇loss``, (K, p), the mean test
loss therefore changes by

    Σ_j (c · s_j) z_j  +  remainder.

Term j is feature j's attribution (``kind="share"``). The dual coefficient is ``c = g + D Δ``, (K,),
with the row's pointwise gradient g, its curvature D, and the delta Δ in its own raw prediction. To
first order, ``c = g``. Δ and the total come from an exact refit, so no leverage is needed.

The remainder holds the intercept's term, the recomputed weights and penalties r, and all terms
beyond first order in the parameter delta, such as a change in the L1 active set. It also holds
the effect of any change in the features themselves.
"""

from functools import partial

import numpy as np

from ..._analysis.explainer_state import ExplainerState
from ..._analysis.functionals import LossFunctional
from ..._engine.engine import InfluenceEngine
from ..._engine.quantities import MeanLossQuantity
from ..._objective.perturbation import Perturbation
from ..._utils.arrays import to_dense
from ..._utils.baseline_values import get_baseline_values
from ..._utils.indexing import RowGroups
from ..._utils.memory import check_array_size, generate_batches
from ..._utils.typing import Array, IndexArray
from ..mean_loss import compute_mean_influence


def compute_feature_attributions(
    state: ExplainerState, loss_functional: LossFunctional, row_indices: IndexArray
) -> Array:
    """Compute the d attributions of each of `row_indices`, then its remainder, (r, d + 1).

    z_j is measured from the feature's baseline value, so that a feature which the row lacks gets
    zero even after centring.
    """
    problem = state.problem
    check_array_size((len(row_indices), problem.n_features + 1), "The result", "Pass fewer rows.")
    _check_attributions_defined(state)
    loss_functional.check_values_bounded()
    attributions = np.empty((len(row_indices), problem.n_features + 1))
    if not len(row_indices):
        return attributions

    gradient = loss_functional.evaluation_set.compute_weighted_row_sum(
        loss_functional.compute_mean_loss_raw_gradient()
    )
    if state.is_first_order:
        steps = state.approximator.get_leave_one_out_steps(state.optimum, first_order=True)
        projection = steps.project_onto(gradient[None])
        steps.solver.warn_if_inaccurate(projection.solve_error)
        s = projection.s_test[0]
        dual_coef = steps.dual_coef[:, row_indices]
        loss_deltas = projection(row_indices)[0]
    else:
        solution = state.solver.solve(gradient[None])
        state.solver.warn_if_inaccurate(solution.errors.max())
        s = solution.values[0]
        dual_coef, loss_deltas = _compute_refit_dual_coefs_and_loss_deltas(
            state, loss_functional, row_indices
        )

    if not InfluenceEngine(state).has_fixed_features(loss_functional.evaluation_set):
        loss_deltas = _compute_whole_estimator_loss_deltas(state, loss_functional, row_indices)

    s = _convert_s_test_to_feature_space(state, loss_functional, s)
    baseline_values = get_baseline_values(problem.X)
    for batch in generate_batches(len(row_indices), 3 * problem.n_features):
        feature_values = to_dense(problem.X[row_indices[batch]]) - baseline_values
        attributions[batch, :-1] = (dual_coef[:, batch].T @ s) * feature_values
    attributions[:, -1] = loss_deltas - attributions[:, :-1].sum(axis=1)
    return attributions


def is_linear_in_features(state: ExplainerState) -> bool:
    kernel = state.problem.specs[0].kernel
    return kernel is None or kernel.metric == "linear"


def _check_attributions_defined(state: ExplainerState) -> None:
    problem = state.problem
    optimum = state.optimum
    if not is_linear_in_features(state):
        raise ValueError(
            "kind='share' is not defined for a kernel other than 'linear': a row's influence is "
            "not a sum over its features. Use kind='gradient'."
        )
    if optimum.objective.is_unpenalized and (
        optimum.inverse.is_singular or problem.basis is not None
    ):
        raise ValueError(
            "kind='share' is not defined for a model with collinear columns and no penalty: the "
            "attributions to those columns are not unique. Add a penalty."
        )


def _compute_whole_estimator_loss_deltas(
    state: ExplainerState, loss_functional: LossFunctional, row_indices: IndexArray
) -> Array:
    """Compute the mean test loss delta for each of `row_indices`, as `explain` defines it, (r,)."""
    if state.is_first_order:
        return compute_mean_influence(state, loss_functional).values[row_indices]
    perturbation = state.build_removal_perturbation(RowGroups(list(row_indices[:, None])))
    return InfluenceEngine(state).compute_exact_removals(
        np.empty((1, len(row_indices))), MeanLossQuantity(loss_functional), perturbation
    )[0]


def _compute_refit_dual_coefs_and_loss_deltas(
    state: ExplainerState, loss_functional: LossFunctional, row_indices: IndexArray
) -> tuple[Array, Array]:
    """Return each row's dual coefficient c, (K, r), and its mean test loss delta, (r,)."""
    perturbation = state.build_removal_perturbation(RowGroups(list(row_indices[:, None])))
    results = state.approximator.iter_refit_summaries(
        perturbation, partial(_compute_self_raw_and_mean_loss_deltas, loss_functional)
    )
    raw_deltas, loss_deltas = zip(*results, strict=True)
    optimum = state.optimum
    pointwise_hessian = optimum.hessian.pointwise_hessian.select_rows(row_indices)
    dual_coef = optimum.pointwise_gradient[:, row_indices] + pointwise_hessian @ np.hstack(
        raw_deltas
    )
    return dual_coef, np.concatenate(loss_deltas)


def _compute_self_raw_and_mean_loss_deltas(
    loss_functional: LossFunctional, perturbation: Perturbation, param_deltas: Array
) -> tuple[Array, Array]:
    """Return Δ, (K, m), and the mean test loss delta, (m,), for a batch of m refits."""
    objective = loss_functional.optimum.objective
    dropped_design = objective.to_test_design(
        objective.design.select_rows(perturbation.drop_indicator.indices)
    )
    self_raw_deltas = dropped_design.compute_rowwise_dot(param_deltas)
    return self_raw_deltas, loss_functional.compute_mean_deltas_from_params(param_deltas)


def _convert_s_test_to_feature_space(
    state: ExplainerState, loss_functional: LossFunctional, s_test: Array
) -> Array:
    """Convert `s_test` from the objective's coordinates to the estimator's features, (K, d)."""
    problem = state.problem
    if problem.basis is None:
        return s_test[:, : problem.n_features]
    gradient = problem.build_estimator_design(loss_functional.evaluation_set.X).rmatmul(
        loss_functional.compute_mean_loss_raw_gradient()
    )
    if not problem.has_kernel:
        return problem.expand_inverse_hvp(s_test[None], gradient[None])[0, :, : problem.n_features]
    # A linear kernel stores no coefficient per feature, so use ``Xᵀ D X s + λ s = ∇loss``.
    hessian = state.optimum.hessian
    data_term = problem.build_estimator_design(problem.X).rmatmul(
        hessian.pointwise_hessian @ hessian.design.matmul(s_test)
    )
    return (gradient - data_term) / hessian.l2[:, :1]
