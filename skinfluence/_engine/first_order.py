"""The first-order effect of dropping each row on test predictions, through the transformers.

For a direction u, (K, t), in the test rows' raw predictions, let ``s = H⁻¹ Σ_t u_t ⊗ z_t``. As
derived in `input_gradient`, the adjoint of the final estimator's input is

    −(g_jᵀ s + a_jᵀ θ)   for training row j, with a_j = D_j s z_j,
    u_tᵀ θ               for test row t,

where g_j and D_j are the gradient and the Hessian of row j's loss in its raw prediction.
`BackwardPass` propagates this adjoint through the transformers.
"""

from typing import NamedTuple

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.scan import LazyInfluenceMatrix
from .._influence.estimates.newton_steps import NewtonSteps
from .._objective.prediction_maps import PredictionMap, compute_function_delta
from .._sklearn.inputs import EvaluationSet
from .._transformers.adjoint import Adjoint, LowRankTerm
from .._transformers.backward import BackwardPass
from .._transformers.sensitivity import TransformerSensitivity
from .._utils.arrays import safe_divide, stack_rows, to_dense
from .._utils.typing import Array
from .._utils.warning_filters import suppress_warnings

# A heuristic limit on the number of features, because the adjoint of a kernel model is dense.
_MAX_KERNEL_ADJOINT_COLUMNS = 500


class FirstOrderEffects(NamedTuple):
    """The change in B functionals from dropping each training row."""

    # The parts due to the model's Newton step and due to the transformers, both (B, n).
    model_effect: Array
    transformer_effect: Array
    # The names of the transformers whose first-order effects are missing or incomplete.
    names_without_derivative: frozenset[str]


def compute_first_order_pipeline_effects(
    state: ExplainerState,
    newton_steps: NewtonSteps,
    sensitivity: TransformerSensitivity,
    evaluation_set: EvaluationSet,
    directions: Array,
) -> FirstOrderEffects:
    """Compute the effects along B `directions`, (B, K, t), in the test rows' raw predictions.

    The transformer effect sums that of the target's scaler, if any, and those of the nodes in
    ``sensitivity.nodes_with_derivative`` that the backward pass reaches.
    """
    problem = state.problem
    optimum = newton_steps.optimum
    projection = newton_steps.project_onto(evaluation_set.compute_weighted_row_sum(directions))
    model_effect = LazyInfluenceMatrix(
        projection, newton_steps.n_perturbations, len(directions)
    ).to_dense()
    transformer_effect = np.zeros(model_effect.shape)
    s_test = projection.s_test
    s_test_projections = optimum.objective.design.matmul(s_test)

    if state.sensitivity_analyzer.target_scaler_loo_deltas is not None:
        transformer_effect += _compute_target_scaler_effect(
            state, evaluation_set, directions, s_test_projections
        )
    unreached_nodes = sensitivity.nodes_with_derivative
    kernel = problem.specs[0].kernel
    has_adjoint = kernel is None or (
        kernel.has_gradient and problem.n_features <= _MAX_KERNEL_ADJOINT_COLUMNS
    )
    if sensitivity.nodes_with_derivative and has_adjoint:
        a = optimum.hessian.pointwise_hessian @ s_test_projections
        if kernel is None:
            adjoint = _compute_linear_model_adjoint(state, evaluation_set, directions, s_test, a)
        else:
            adjoint = _compute_kernel_model_adjoint(state, evaluation_set, directions, a)
        backward_pass = BackwardPass(
            state.sensitivity_analyzer.rules,
            set(sensitivity.nodes_with_derivative),
            evaluation_set.trace,
        )
        with suppress_warnings():
            backward_pass.accumulate_effects(problem.graph, adjoint)
        transformer_effect += backward_pass.first_order_effect
        unreached_nodes = (
            sensitivity.nodes_with_derivative
            if backward_pass.is_partial
            else unreached_nodes - backward_pass.reached_nodes
        )
    return FirstOrderEffects(
        model_effect, transformer_effect, frozenset(node.name for node in unreached_nodes)
    )


def estimate_floats_per_direction(state: ExplainerState) -> int:
    """Estimate how many floats `compute_first_order_pipeline_effects` stores per direction."""
    problem = state.problem
    K = len(state.optimum.theta)
    has_dense_adjoint = problem.has_kernel or any(
        node.upstream_nodes and not node.has_constant_input for node in problem.graph.nodes
    )
    return (
        state.n_samples * (3 * K + 3 + has_dense_adjoint * min(problem.n_features, 200))
        + 4 * K * problem.n_features
    )


def _compute_linear_model_adjoint(
    state: ExplainerState, evaluation_set: EvaluationSet, directions: Array, s_test: Array, a: Array
) -> Adjoint:
    """Compute the adjoint in the module docstring, (B, N, d), as two terms of rank K.

    `s_test` has shape (B, K, p) and `a` has shape (B, K, n). Without an L1 penalty, the gradient in
    the diagonal of the Gram matrix is ``Σ_k a_jk g_jk / λ_k``, for the L2 strength λ.
    """
    problem = state.problem
    optimum = state.optimum
    objective = optimum.objective
    V = problem.build_estimator_design(problem.get_evaluation_features(evaluation_set)).rmatmul(
        directions
    )
    s_test = problem.expand_inverse_hvp(s_test, V)[..., : problem.n_features]
    theta = problem.to_estimator_coordinates(optimum.theta)[:, : problem.n_features]
    g = optimum.pointwise_gradient
    s_test_term = LowRankTerm(np.pad(-g.T, ((0, evaluation_set.n_samples), (0, 0))), s_test, None)
    theta_term = LowRankTerm(None, np.concatenate([-a, directions], axis=-1).swapaxes(1, 2), theta)
    gram_diagonal_gradient = None
    if objective.l1 is None:
        gram_diagonal_gradient = np.einsum("bkn,kn->bn", a, safe_divide(g, objective.l2[:, :1]))
    return Adjoint(
        (s_test_term, theta_term),
        (len(s_test), state.n_samples + evaluation_set.n_samples, problem.n_features),
        gram_diagonal_gradient,
    )


def _compute_kernel_model_adjoint(
    state: ExplainerState, evaluation_set: EvaluationSet, directions: Array, a: Array
) -> Adjoint:
    """Compute the dense adjoint, (B, N, d), from the gradient in the (N, N) kernel matrix.

    That gradient is ``α βᵀ``, summed over the K outputs. The dual coefficients α are ``−g / λ`` for
    training rows and 0 for test rows, and β is ``−a`` and u, respectively. Each x_i enters both a
    row and a column of the kernel matrix, so

        G_i = Σ_j (β_i α_j + α_i β_j) ∂k(x_i, x_j)/∂x_i,

    with ``∂k(x_i, x_j)/∂x_i = P_ij x_j − Q_ij x_i``.
    """
    problem = state.problem
    kernel = problem.specs[0].kernel
    assert kernel is not None
    optimum = state.optimum
    X = to_dense(stack_rows(problem.X, problem.get_evaluation_features(evaluation_set))).astype(
        np.float64
    )
    N, d = X.shape
    alpha = np.pad(
        -optimum.pointwise_gradient / optimum.objective.l2[:, :1],
        ((0, 0), (0, evaluation_set.n_samples)),
    )
    beta = np.concatenate([-a, directions], axis=-1)
    P, Q = (
        np.broadcast_to(coefficients, (N, N)).copy()
        for coefficients in kernel.compute_gradient_coefficients(X, X)
    )

    def sum_kernel_gradients(weights: Array) -> Array:
        """Compute ``Σ_j w_j ∂k(x_i, x_j)/∂x_i``, (m, N, d), for each w in `weights`, (m, N)."""
        weighted_rows = (weights.T[:, :, None] * X[:, None]).reshape(N, -1)
        neighbor_sums = (P @ weighted_rows).reshape(N, -1, d).swapaxes(0, 1)
        return neighbor_sums - (weights @ Q.T)[:, :, None] * X

    G = np.zeros((len(beta), N, d))
    for k, alpha_gradients in enumerate(sum_kernel_gradients(alpha)):
        G += beta[:, k, :, None] * alpha_gradients + alpha[k, :, None] * sum_kernel_gradients(
            beta[:, k]
        )
    return Adjoint.from_dense(G)


def _compute_target_scaler_effect(
    state: ExplainerState,
    evaluation_set: EvaluationSet,
    directions: Array,
    s_test_projections: Array,
) -> Array:
    """Compute the first-order effect of refitting the target's scaler, (B, n).

    Dropping row i lowers each scaled training target by ``shift_i + scale_delta_i · y_j``, and the
    inverse transform raises each test response μ_t by ``shift_i + scale_delta_i · μ_t``. With
    `s_test_projections` holding ``s z_j``, (B, K, n), the effect, summed over the K outputs, is

        Σ_j (s z_j) (∂g_j/∂y_j) (shift_i + scale_delta_i y_j)
        + Σ_t (u_t / μ'_t) (shift_i + scale_delta_i μ_t),

    where μ' is the derivative of the inverse link.
    """
    assert state.sensitivity_analyzer.target_scaler_loo_deltas is not None
    shift, scale_delta = state.sensitivity_analyzer.target_scaler_loo_deltas
    optimum = state.optimum
    objective = optimum.objective
    # The loss gradient is linear in y, so a unit difference is its exact derivative.
    gradient_at_y_plus_one = objective.weights.values * objective.loss.compute_gradient(
        objective.y + 1, optimum.raw_prediction
    )
    training_gradient = s_test_projections * (gradient_at_y_plus_one - optimum.pointwise_gradient)
    inverse_link = PredictionMap(objective.loss).apply_inverse_link
    raw_prediction = evaluation_set.compute_raw_predictions(optimum.theta)
    test_gradient = directions / compute_function_delta(
        inverse_link, raw_prediction, np.ones(raw_prediction.shape), linearize=True
    )
    shift_gradient = training_gradient.sum(axis=-1) + test_gradient.sum(axis=-1)
    scale_gradient = (training_gradient * objective.y).sum(axis=-1) + (
        test_gradient * inverse_link(raw_prediction)
    ).sum(axis=-1)
    return shift_gradient @ shift.T + scale_gradient @ scale_delta.T
