"""The L-BFGS two-loop recursion and line search, against dense linear algebra."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

from skinfluence._objective.losses import SquaredErrorLoss
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.batch_state import BatchState
from skinfluence._optimize.iterate import Iterate
from skinfluence._optimize.lbfgs import Lbfgs, LbfgsHistory
from skinfluence._optimize.line_search import run_line_search
from skinfluence._optimize.minimize import minimize_objective


def test_two_loop_recursion_matches_bfgs_updates_of_latest_pairs():
    rng, history = np.random.default_rng(0), LbfgsHistory(3)
    H, M = np.cov(rng.normal(size=(6, 20))), np.diag(rng.uniform(1, 2, 6))
    param_steps, gradient = rng.normal(size=(5, 6)), rng.normal(size=6)
    for s in param_steps:
        history.append_pair(s[None, None], (H @ s)[None, None], np.ones(1))
    expected_inverse = 0.5 * M
    for s in param_steps[-3:]:
        y = H @ s
        V = np.eye(6) - np.outer(y, s) / (s @ y)
        expected_inverse = V.T @ expected_inverse @ V + np.outer(s, s) / (s @ y)
    direction = history.compute_two_loop_direction(
        gradient[None, None], lambda B: B @ M, np.array([0.5])
    )
    assert_allclose(direction.ravel(), -expected_inverse @ gradient)


def test_warm_start_pair_gives_newton_step_of_objective_without_row():
    optimum = dense.compute_optimum("logistic")
    objective = replace(optimum.objective, loss=SquaredErrorLoss())
    optimum = minimize_objective(Iterate(objective, optimum.theta), optimum.inverse_config)
    batch = objective.apply_perturbation(Perturbation.from_dropped_rows(np.arange(40), 40))
    # The first-order step has the right direction, but is too short by a factor of 1 − hat.
    rhs = objective.design.compute_rowwise_outer(optimum.pointwise_gradient)
    first_order_steps = optimum.inverse(rhs)
    optimizer = Lbfgs(batch, optimum.iterate.initial_state, optimum.inverse, first_order_steps, rhs)
    param_deltas = first_order_steps + optimizer.compute_search_direction().direction
    for weights, param_delta in zip(batch.weights, param_deltas, strict=True):
        assert dense.compute_kkt_violation(objective, optimum.theta + param_delta, weights) < 1e-7


@pytest.mark.parametrize("direction_scale", [0.01, 1, 100])
@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_line_search_meets_curvature_condition(loss_name, direction_scale):
    optimum = dense.compute_optimum(loss_name)
    objective = optimum.objective
    batch = objective.apply_perturbation(
        Perturbation.from_dropped_rows([np.arange(3), np.arange(20)], 40)
    )
    state = BatchState(batch, optimum.iterate.initial_state, None, np.float64)
    gradients = state.compute_gradient()
    directions = -direction_scale * optimum.inverse(gradients)
    decrements = -(gradients * directions).sum(axis=(1, 2))
    step_lengths = run_line_search(state, directions, decrements, np.full(2, np.inf))
    for j, weights in enumerate(batch.weights):
        assert_allclose(
            gradients[j], dense.compute_dense_gradient(objective, optimum.theta, weights), atol=1e-7
        )
        final_gradient = dense.compute_dense_gradient(
            objective, optimum.theta + step_lengths[j] * directions[j], weights
        )
        assert -0.3 <= np.vdot(final_gradient, directions[j]) / decrements[j] <= 0.2
