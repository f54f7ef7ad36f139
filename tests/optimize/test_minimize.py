"""The optimizers' results, against the KKT conditions and dense Newton steps."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from dense import compute_kkt_violation
from reference import compute_relative_error

from skinfluence._linalg.factorization.hessian import HessianFactorization
from skinfluence._linalg.inverse_config import InverseConfig
from skinfluence._linalg.preconditioners.nystrom import NystromPreconditioner
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.approximate import minimize_approximately
from skinfluence._optimize.errors import SeparationError
from skinfluence._optimize.iterate import Iterate
from skinfluence._optimize.minimize import minimize_objective
from skinfluence._optimize.owlqn import select_quasi_newton_class
from skinfluence._optimize.proximal_newton import compute_proximal_newton_step


def run_quasi_newton(
    batch, initial_state, preconditioner, *, rtol, atol, max_iter, **optimizer_options
):
    return select_quasi_newton_class(batch)(
        batch, initial_state, preconditioner, **optimizer_options
    ).minimize_batch(rtol, atol, max_iter)


@pytest.mark.parametrize("inverse_kind", ["factor", "nystrom"])
@pytest.mark.parametrize("l1", [0, 3])
@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_minimize_objective_satisfies_kkt_conditions(loss_name, l1, inverse_kind):
    optimum = dense.compute_optimum(loss_name, inverse_kind, l1=l1, d=12)
    assert compute_kkt_violation(optimum.objective, optimum.theta) < 1e-6
    assert (optimum.theta == 0).any() == bool(l1)


@pytest.mark.parametrize("l1", [0, 3])
@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_batched_objectives_converge_in_few_iterations(loss_name, l1):
    optimum = dense.compute_optimum(loss_name, l1=l1, n=200)
    batch = optimum.objective.apply_perturbation(
        Perturbation.from_dropped_rows([np.arange(k) for k in (1, 5, 40)], 200)
    )
    param_deltas, remaining_decrement = run_quasi_newton(
        batch,
        optimum.iterate.initial_state,
        optimum.inverse,
        rtol=1e-7,
        atol=0,
        max_iter=40 if l1 else 20,
    )
    assert not remaining_decrement.any()
    for param_delta, weights in zip(param_deltas, batch.weights, strict=True):
        assert compute_kkt_violation(optimum.objective, optimum.theta + param_delta, weights) < 1e-4
    assert (
        run_quasi_newton(
            batch, optimum.iterate.initial_state, optimum.inverse, rtol=1e-7, atol=0, max_iter=1
        )[1][-1]
        > 0
    )


@pytest.mark.parametrize("loss_name", ["logistic", "poisson", "softmax"])
def test_overshooting_warm_start_is_rejected(loss_name):
    optimum = dense.compute_optimum(loss_name)
    batch = optimum.objective.apply_perturbation(Perturbation.from_dropped_rows(np.arange(40), 40))
    rhs = 500 * optimum.objective.design.compute_rowwise_outer(optimum.pointwise_gradient)
    warm_start = {"initial_deltas": optimum.inverse(rhs), "rhs": rhs}
    param_deltas, remaining_decrement = run_quasi_newton(
        batch,
        optimum.iterate.initial_state,
        optimum.inverse,
        rtol=1e-5,
        atol=0,
        max_iter=12,
        **warm_start,
    )
    assert not remaining_decrement.any()
    for param_delta, weights in zip(param_deltas, batch.weights, strict=True):
        assert compute_kkt_violation(optimum.objective, optimum.theta + param_delta, weights) < 1e-3


def test_unbounded_objective_stops_unconverged():
    objective = dense.make_objective("logistic")
    iterate = Iterate(objective, objective.build_initial_params())
    # An intercept gradient above the total row weight makes the objective unbounded below.
    initial_state = replace(iterate.initial_state, gradient=1000 * np.eye(1, 6, 5))
    param_deltas, remaining_decrement = run_quasi_newton(
        objective.to_batch(),
        initial_state,
        lambda B: B * np.eye(1, 6, 5),
        rtol=0,
        atol=0,
        max_iter=50,
    )
    assert remaining_decrement.all() and np.abs(param_deltas).max() < 1e4


def test_lbfgs_converges_with_poor_preconditioner():
    objective = dense.make_objective("squares", store=lambda X: X * [1, 2, 4, 8, 16])
    iterate = Iterate(objective, objective.build_initial_params())
    param_deltas, remaining_decrement = run_quasi_newton(
        objective.to_batch(),
        iterate.initial_state,
        lambda B: B / 100,
        rtol=1e-6,
        atol=0,
        max_iter=120,
    )
    assert (
        not remaining_decrement.any()
        and compute_relative_error(
            param_deltas, -HessianFactorization(iterate.hessian)(iterate.gradient[None])
        )
        < 1e-4
    )


def test_float32_matches_float64_for_small_param_delta():
    optimum = dense.compute_optimum("softmax", n=5000)
    batch = optimum.objective.apply_perturbation(Perturbation.from_dropped_rows(np.arange(5), 5000))
    float32_deltas, float64_deltas = (
        run_quasi_newton(
            batch,
            optimum.iterate.initial_state,
            optimum.inverse,
            rtol=1e-3,
            atol=0,
            max_iter=9,
            dtype=dtype,
        )[0]
        for dtype in (np.float32, np.float64)
    )
    assert 0 < compute_relative_error(float32_deltas, float64_deltas) < 1e-3


def test_working_dtype_is_float64_if_columns_have_large_offset():
    for offset, expected_dtype in ((0, np.float32), (1e5, np.float64)):
        assert (
            dense.compute_optimum(
                "logistic", n=30_000, d=70, store=lambda X, c=offset: X + c
            ).working_dtype
            == expected_dtype
        )


def test_single_proximal_newton_step_solves_lasso():
    objective = dense.make_objective("squares", d=20, l1=4)
    iterate = Iterate(objective, objective.build_initial_params())
    newton_step, is_working_set_complete = compute_proximal_newton_step(
        iterate.hessian, iterate.theta, iterate.gradient, objective.l1
    )
    assert compute_kkt_violation(objective, newton_step) < 1e-8 or not is_working_set_complete
    assert 0 < np.count_nonzero(newton_step[:, :-1]) < 40


def test_final_full_step_uses_perturbed_l2_penalty():
    optimum = dense.compute_optimum("squares")
    perturbed_objective = replace(optimum.objective, l2=1.1 * optimum.objective.l2)
    param_deltas, _ = run_quasi_newton(
        perturbed_objective.to_batch(),
        optimum.iterate.initial_state,
        optimum.inverse,
        rtol=0,
        atol=np.inf,
        max_iter=9,
    )
    expected = -dense.solve_with_pseudoinverse(
        dense.compute_numerical_hessian(perturbed_objective, optimum.theta),
        dense.compute_dense_gradient(perturbed_objective, optimum.theta),
    )
    assert compute_relative_error(param_deltas[0], expected) < 0.01


@pytest.mark.parametrize("loss_name", ["logistic", "poisson", "softmax"])
def test_inverse_matches_hessian_at_final_iterate(loss_name):
    objective = dense.make_objective(loss_name, n=300)
    optimum = minimize_objective(
        Iterate(objective, objective.build_initial_params()), InverseConfig("factor"), tol=1e-5
    )
    B = objective.design.select_rows([0]).compute_rowwise_outer(optimum.pointwise_gradient[:, :1])
    assert (
        compute_relative_error(
            optimum.inverse(B),
            dense.solve_with_pseudoinverse(
                dense.compute_numerical_hessian(objective, optimum.theta), B
            ),
        )
        < 5e-3
    )


def test_single_separable_softmax_class_raises_separation_error():
    objective = dense.make_objective("softmax", n=200)
    X = objective.design.X.copy()
    X[:, -1] = objective.y[0]
    objective = replace(objective, design=replace(objective.design, X=X), l2=0 * objective.l2)
    with pytest.raises(SeparationError):
        minimize_objective(
            Iterate(objective, objective.build_initial_params()), InverseConfig("factor")
        )


def test_slow_convergence_upgrades_preconditioner():
    assert dense.compute_optimum("softmax", "ekfac").inverse_config.kind == "ekfac"
    objective = dense.make_objective("softmax", n=400, d=120)
    objective = replace(objective, l2=1e-4 * objective.l2)
    optimum = minimize_objective(
        Iterate(objective, objective.build_initial_params()), InverseConfig("ekfac")
    )
    assert optimum.inverse_config.kind == "block_jacobi"
    assert compute_kkt_violation(objective, optimum.theta) < 1e-6


@pytest.mark.parametrize(("l2", "is_diagonal"), [(50.0, True), (0.1, False)])
def test_diagonal_preconditioner_is_used_only_under_strong_penalty(l2, is_diagonal):
    objective = dense.make_objective("logistic", n=1200, d=300)
    objective = replace(objective, l2=l2 * (objective.l2 > 0))
    initial_iterate = Iterate(objective, objective.build_initial_params())
    result = minimize_approximately(initial_iterate, tol=1e-3, max_restarts=5)
    assert result.is_converged
    assert isinstance(result.inverse, NystromPreconditioner) == is_diagonal
    optimum = minimize_objective(initial_iterate, InverseConfig("factor", "double"))
    error = (result.iterate.theta - optimum.theta)[None]
    assert optimum.hessian.compute_quadratic_form(error) < 1e-6 * optimum.iterate.residual_scale
