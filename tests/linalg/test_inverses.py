"""Factorizations, preconditioners, inverse-Hessian forms and CG, against dense algebra."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_relative_error
from scipy import sparse

from skinfluence._linalg.cg import solve_conjugate_gradient
from skinfluence._linalg.factorization import primal
from skinfluence._linalg.factorization.hessian import HessianFactorization
from skinfluence._linalg.inverse_config import (
    InverseConfig,
    estimate_inverse_costs,
    select_inverse_within_budget,
)
from skinfluence._optimize.iterate import Iterate

DESIGN_OPTIONS = {"tall": {}, "wide": {"n": 15, "d": 30}, "sparse": {"store": sparse.csr_array}}


def to_form_blocks(form, K):
    """Convert an `InverseHessianForm` to dense blocks, (n, K, K)."""
    values = form.values
    if values.ndim == 2:
        return np.broadcast_to(values, (K, values.shape[1])).T[:, None] * np.eye(K)
    # Project out the shift of all classes, to which a softmax is invariant.
    return (np.eye(K) - 1 / K) @ values @ (np.eye(K) - 1 / K)


@pytest.mark.parametrize("design_kind", DESIGN_OPTIONS)
@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_factorization_solves_and_forms_equal_dense_algebra(loss_name, design_kind):
    optimum = dense.compute_optimum(loss_name, **DESIGN_OPTIONS[design_kind])
    hessian, K = optimum.hessian, len(optimum.theta)
    B = hessian.project_to_free_subspace(
        np.random.default_rng(0).normal(size=(1, *optimum.theta.shape))
    )
    inverse, L = HessianFactorization(hessian), dense.compute_inverse_hessian_forms(optimum)
    assert (
        compute_relative_error(
            inverse(B),
            dense.solve_with_pseudoinverse(
                dense.compute_numerical_hessian(optimum.objective, optimum.theta), B
            ),
        )
        < 1e-6
    )
    assert (
        compute_relative_error(to_form_blocks(inverse.compute_inverse_hessian_form(), K), L) < 1e-5
    )
    assert (
        compute_relative_error(
            to_form_blocks(
                inverse.compute_inverse_hessian_form(hessian.design.select_rows(slice(3, 9))), K
            ),
            L[3:9],
        )
        < 1e-6
    )

    D = np.broadcast_to(hessian.pointwise_hessian @ np.eye(K)[:, :, None], (K, K, len(L))).T
    form, gradient = inverse.compute_inverse_hessian_form(), optimum.pointwise_gradient
    hat_values = np.broadcast_to(optimum.hat_values, gradient.shape)
    assert_allclose(hat_values.sum(axis=0), np.einsum("nkl,nlk->n", D, L), atol=1e-5)
    assert (hat_values >= 0).all() and (
        hat_values <= np.linalg.eigvals(D @ L).real.max(axis=1) + 1e-5
    ).all()
    if not hessian.is_coupled:
        assert_allclose(hat_values.T, np.einsum("nkl,nlk->nk", D, L), atol=1e-5)
    assert (
        compute_relative_error(
            to_form_blocks(form.compute_leave_one_out_form(hessian.pointwise_hessian), K),
            np.linalg.solve(np.eye(K) - L @ D, L),
        )
        < 1e-3
    )
    expected = np.linalg.solve(np.eye(K) + D @ L, gradient.T[..., None])[..., 0].T
    assert (
        compute_relative_error(
            form.compute_added_row_gradient(hessian.pointwise_hessian, gradient), expected
        )
        < 1e-5
    )


@pytest.mark.parametrize(
    ("kind", "max_iter", "max_form_error"),
    [("nystrom", 12, 0.4), ("ekfac", 14, 0.4), ("block_jacobi", 10, 0.4)],
)
def test_preconditioners_are_accurate_on_scaled_and_offset_columns(kind, max_iter, max_form_error):
    optimum = dense.compute_optimum(
        "softmax", n=600, d=30, store=lambda X: X * np.geomspace(1, 100, 30) + 20
    )
    hessian, inverse = optimum.hessian, InverseConfig(kind).build_inverse(optimum.hessian)
    B = hessian.design.select_rows(slice(3)).compute_rowwise_outer(
        optimum.pointwise_gradient[:, :3]
    )
    solution = solve_conjugate_gradient(hessian, B, inverse, 1e-4)
    assert (
        solution.n_iter <= max_iter
        and compute_relative_error(solution.values, optimum.inverse(B)) < 1e-3
    )
    assert_allclose(np.vdot(B[:1], inverse(B[1:2])), np.vdot(B[1:2], inverse(B[:1])), rtol=1e-3)

    def compute_self_influence(form):
        g = optimum.pointwise_gradient
        return (g * (form.compute_leave_one_out_form(hessian.pointwise_hessian) @ g)).sum(axis=0)

    assert (
        compute_relative_error(
            compute_self_influence(inverse.compute_inverse_hessian_form()),
            compute_self_influence(optimum.leverage),
        )
        < max_form_error
    )
    new_row_forms = inverse.compute_inverse_hessian_form(
        hessian.design.select_rows(slice(50))
    ).values
    assert (
        compute_relative_error(new_row_forms, inverse.compute_inverse_hessian_form().values[:, :50])
        < 0.2
    )


def test_mean_field_forms_are_accurate_for_many_independent_columns():
    optimum = dense.compute_optimum("logistic", n=400, d=200)
    actual, expected = (
        form.compute_leave_one_out_form(optimum.hessian.pointwise_hessian).values
        for form in (
            InverseConfig("nystrom").build_inverse(optimum.hessian).compute_inverse_hessian_form(),
            optimum.leverage,
        )
    )
    assert compute_relative_error(actual, expected) < 0.2 and np.mean(
        actual / expected
    ) == pytest.approx(1, abs=0.1)


def test_cg_error_estimate_approximates_true_error_at_max_iter():
    optimum = dense.compute_optimum("logistic", n=200, d=60)
    B = optimum.hessian.design.select_rows(slice(4)).compute_rowwise_outer(np.ones((1, 4)))
    solution, expected = (
        solve_conjugate_gradient(optimum.hessian, B, lambda R: R * 1.0, 1e-9, 8),
        optimum.inverse(B),
    )
    true_errors = np.sqrt(
        optimum.hessian.compute_quadratic_form(solution.values - expected)
        / optimum.hessian.compute_quadratic_form(expected)
    )
    assert (solution.errors > true_errors / 2).all() and (solution.errors < 5 * true_errors).all()


def test_inverse_costs_are_ascending_and_budget_selects_each():
    hessian = dense.compute_optimum("softmax", n=2000, d=100).hessian
    costs = estimate_inverse_costs(hessian, "checked")
    assert [config.kind for config in costs] == ["nystrom", "ekfac", "block_jacobi", "factor"]
    assert list(costs.values()) == sorted(costs.values())
    assert [select_inverse_within_budget(costs, cost) for cost in costs.values()] == list(costs)


def test_small_factorization_is_selected_over_costlier_block_jacobi():
    costs = estimate_inverse_costs(dense.compute_optimum("softmax", n=600, d=30).hessian, "checked")
    assert select_inverse_within_budget(costs, costs[InverseConfig("factor")]) == InverseConfig(
        "factor"
    )
    assert costs[InverseConfig("factor")] < costs[InverseConfig("block_jacobi")]


def make_unpenalized_hessian(loss_name, transform, **objective_options):
    objective = dense.make_objective(loss_name, store=transform, **objective_options)
    return Iterate(
        replace(objective, l2=0 * objective.l2), objective.build_initial_params()
    ).hessian


def test_singular_factorization_returns_min_norm_solution():
    hessian = make_unpenalized_hessian("squares", lambda X: X[:, [0, 1, 2, 3, 0]] * [1, 1, 1, 1, 3])
    solution = HessianFactorization(hessian)(
        hessian.design.rmatmul(np.arange(40.0)[None, None])
    ).ravel()
    assert solution[4] == pytest.approx(3 * solution[0])


def test_hat_values_sum_to_rank_when_class_probabilities_vanish():
    objective = dense.make_objective("softmax", n=200)
    X = np.column_stack([objective.design.X[:, :2], np.eye(3)[np.arange(200) % 3]])
    objective = replace(objective, design=replace(objective.design, X=X), l2=0 * objective.l2)
    theta = np.zeros((4, 6))
    theta[0, 2], theta[1:3, 3], theta[3, 4] = -26, -34, -52
    hessian = Iterate(objective, theta).hessian
    inverse = HessianFactorization(hessian)
    # Without a penalty, the hat values sum to the rank.
    assert inverse.compute_inverse_hessian_form().compute_hat_values(
        hessian.pointwise_hessian
    ).sum() == pytest.approx(inverse.rank, abs=0.3)


def test_factorization_falls_back_to_float64_if_float32_is_inaccurate(monkeypatch):
    monkeypatch.setattr(primal, "MIN_FLOAT32_COST", 0)
    for offset, dtype in ((0, np.float32), (500, np.float64)):
        hessian = make_unpenalized_hessian("squares", lambda X, c=offset: X + c, n=200)
        x, inverse = np.ones((1, 1, 6)), HessianFactorization(hessian)
        assert (
            inverse.dtype == dtype
            and compute_relative_error(inverse(hessian.compute_hvp(x)), x) < 1e-4
        )


@pytest.mark.parametrize("l2", [0.1, 50.0])
def test_wide_single_output_is_factorized_accurately_in_float32(l2):
    objective = dense.make_objective("logistic", n=1200, d=300)
    objective = replace(objective, l2=l2 * (objective.l2 > 0))
    hessian = Iterate(objective, objective.build_initial_params()).hessian
    x, inverse = np.random.default_rng(0).normal(size=(3, 1, 301)), HessianFactorization(hessian)
    assert inverse.dtype == np.float32
    assert compute_relative_error(inverse(hessian.compute_hvp(x)), x) < 1e-4


def test_dual_factorization_includes_intercept_penalty():
    objective = dense.make_objective("logistic", n=15, d=30)
    objective = replace(objective, l2=np.full((1, 31), 0.7))
    B, theta = np.random.default_rng(0).normal(size=(1, 1, 31)), objective.build_initial_params()
    solution = HessianFactorization(Iterate(objective, theta).hessian)(B)
    assert (
        compute_relative_error(
            solution,
            dense.solve_with_pseudoinverse(dense.compute_numerical_hessian(objective, theta), B),
        )
        < 1e-6
    )


def test_cg_converges_within_two_iterations_per_parameter():
    hessian = make_unpenalized_hessian("squares", lambda X: X * [1, 3, 10, 30, 100])
    x = np.ones((1, 1, 6))
    solution = solve_conjugate_gradient(hessian, hessian.compute_hvp(x), np.copy, 1e-12, 12)
    assert compute_relative_error(solution.values, x) < 1e-6


def test_cg_predictions_are_accurate_when_penalty_dominates_hessian_norm():
    optimum = dense.compute_optimum("squares", n=60, d=600)
    B, hessian = np.random.default_rng(0).normal(size=(3, 1, 601)), optimum.hessian
    solution = solve_conjugate_gradient(
        hessian, B, InverseConfig("nystrom").build_inverse(hessian), 0.01
    )
    Z = hessian.design.to_dense()
    expected = np.linalg.solve(
        Z.T * hessian.pointwise_hessian.diagonal_term @ Z + np.diag(hessian.l2[0]), B[:, 0].T
    )
    assert compute_relative_error(Z @ solution.values[:, 0].T, Z @ expected) < 0.01
