"""Koh and Liang's ``I_pert,loss``: the mean test loss's gradient in a training row's features.

Let ``s = H⁻¹ ∇loss``, (K, p), and ``a_i = D_i s z_i``, (K,), for the row z_i with the pointwise
gradient g_i and the curvature D_i. By the implicit function theorem, the gradient of the test loss
in that row's features is

    −(g_iᵀ s + a_iᵀ θ).
"""

from typing import NamedTuple

import numpy as np

from ..._analysis.explainer_state import ExplainerState
from ..._analysis.functionals import LossFunctional
from ..._objective.bases import Basis
from ..._objective.scaling.scaler_updates import ScalerUpdates
from ..._sklearn.inputs import EvaluationSet
from ..._utils.memory import check_array_size, generate_batches
from ..._utils.typing import Array, IndexArray


class _MeanLossAdjoint(NamedTuple):
    # The mean test loss's derivative in each test row's raw prediction, (K, t).
    test_gradient: Array
    # s, (K, p), and a for every training row, (K, n).
    s_test: Array
    hessian_weighted_projections: Array


def compute_input_gradient(
    state: ExplainerState, functional: LossFunctional, row_indices: IndexArray
) -> Array:
    """Compute the mean test loss's gradient in the features of each of `row_indices`, (r, d).

    It includes the effect of refitting the scalers that are part of the objective.
    """
    optimum = state.optimum
    objective = optimum.objective
    basis = state.problem.basis
    d = state.problem.n_features
    check_array_size((len(row_indices), d), "The result", "Pass fewer rows.")
    if objective.is_unpenalized and (optimum.inverse.is_singular or basis is not None):
        raise ValueError(
            "explain_features is not defined for a model with collinear columns and no "
            "penalty: the optimum is discontinuous in the training rows. Add a penalty."
        )
    functional.check_values_bounded()
    adjoint = _compute_mean_loss_adjoint(state, functional)
    if basis is not None:
        return _compute_kernel_input_gradient(
            state, basis, functional.evaluation_set, adjoint, row_indices
        )
    g = optimum.pointwise_gradient[:, row_indices]
    gradient = -(
        g.T @ adjoint.s_test[:, :d]
        + adjoint.hessian_weighted_projections[:, row_indices].T @ optimum.theta[:, :d]
    )
    if objective.scaler_updates is not None:
        gradient += _compute_scaler_input_gradient(
            state, objective.scaler_updates, adjoint, row_indices
        )[:, :d]
    return gradient


def _compute_mean_loss_adjoint(
    state: ExplainerState, functional: LossFunctional
) -> _MeanLossAdjoint:
    hessian = state.optimum.hessian
    test_gradient = functional.compute_mean_loss_raw_gradient()
    solution = state.solver.solve(
        functional.evaluation_set.compute_weighted_row_sum(test_gradient)[None]
    )
    state.solver.warn_if_inaccurate(solution.errors.max())
    s = solution.values[0]
    return _MeanLossAdjoint(test_gradient, s, hessian.pointwise_hessian @ hessian.design.matmul(s))


def _compute_kernel_input_gradient(
    state: ExplainerState,
    basis: Basis,
    evaluation_set: EvaluationSet,
    adjoint: _MeanLossAdjoint,
    row_indices: IndexArray,
) -> Array:
    """Compute the gradient, (r, d), for a model whose basis is the span of the training rows.

    A perturbed row leaves that span, so s and θ are expanded in the rows. With the L2 penalty λ and
    the test rows' gradients e_t, the optimality conditions give ``θ = −Σ_j g_j z_j / λ`` and
    ``s = (Σ_t e_t z_t − Σ_j a_j z_j) / λ``. So for any kernel k, the gradient is

        [Σ_j (g_i · a_j + a_i · g_j) ∂k(x_i, x_j) − Σ_t (g_i · e_t) ∂k(x_i, x_t)] / λ
    """
    g = state.optimum.pointwise_gradient
    l2 = state.optimum.objective.l2[:, :1]
    gradient = np.empty((len(row_indices), state.problem.n_features))
    for batch in generate_batches(
        len(row_indices), 4 * (state.n_samples + evaluation_set.n_samples)
    ):
        batch_indices = row_indices[batch]
        scaled_g = (g[:, batch_indices] / l2).T
        scaled_a = (adjoint.hessian_weighted_projections[:, batch_indices] / l2).T
        gradient[batch] = basis.compute_kernel_gradient(
            batch_indices, scaled_g @ adjoint.hessian_weighted_projections + scaled_a @ g
        )
        gradient[batch] -= basis.compute_kernel_gradient(
            batch_indices, scaled_g @ adjoint.test_gradient, evaluation_set.X
        )
    return gradient


def _compute_scaler_input_gradient(
    state: ExplainerState,
    scalers: ScalerUpdates,
    adjoint: _MeanLossAdjoint,
    row_indices: IndexArray,
) -> Array:
    """Compute the part of the gradient that is due to refitting the scalers, (r, p).

    A column's scale ratio ρ acts through the penalty, as ``l2 ρ²`` and ``l1 ρ``. Its term is
    ``−s · (2 l2 θ + l1 sign θ) ∂ρ/∂x``. A shift lowers the feature in every row, so its term is
    ``−∂shift/∂x`` times the sum of the input gradients of all training and test rows.
    """
    objective = state.optimum.objective
    theta = state.optimum.theta
    shift_derivative, scale_derivative = scalers.compute_scaling_derivatives(
        objective.design.X, row_indices
    )
    penalty_derivative = 2 * objective.l2 * theta
    if objective.l1 is not None:
        penalty_derivative = penalty_derivative + objective.l1 * np.sign(theta)
    gradient = -(adjoint.s_test * penalty_derivative).sum(axis=0) * scale_derivative
    if scalers.has_shift:
        total_g = state.optimum.pointwise_gradient.sum(axis=1)
        training_gradient_sum = -(
            total_g @ adjoint.s_test + adjoint.hessian_weighted_projections.sum(axis=1) @ theta
        )
        test_gradient_sum = adjoint.test_gradient.sum(axis=1) @ theta
        gradient -= (training_gradient_sum + test_gradient_sum) * shift_derivative
    return gradient
