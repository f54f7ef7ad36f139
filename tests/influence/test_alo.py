"""Newton steps before refinement, so that refits cannot mask a bug, against dense references."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from reference import (
    compute_pipeline_loss_changes,
    compute_relative_error,
    load_dataset,
    make_logistic_regression,
    refit_without_groups,
)
from sklearn import linear_model as lm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer
from skinfluence._influence.approximator import build_default_solver
from skinfluence._influence.estimates.alo import compute_newton_steps
from skinfluence._influence.estimates.first_order import (
    compute_first_order_self_raw_deltas,
    compute_first_order_steps,
)
from skinfluence._influence.refit.model import refit_model
from skinfluence._objective.perturbation import AddedRows, Perturbation


def compute_unrefined_steps(optimum, perturbation=None):
    n = optimum.objective.design.n
    return compute_newton_steps(
        optimum,
        build_default_solver(optimum),
        perturbation or Perturbation.from_dropped_rows(np.arange(n), n),
    )


@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_leave_one_out_step_matches_dense_newton_step(loss_name):
    optimum = dense.compute_optimum(loss_name)
    objective, theta, steps = optimum.objective, optimum.theta, compute_unrefined_steps(optimum)
    expected = []
    for row in range(40):
        weights = objective.weights.values * (np.arange(40) != row)
        expected.append(
            -dense.solve_with_pseudoinverse(
                dense.compute_numerical_hessian(objective, theta, weights),
                dense.compute_dense_gradient(objective, theta, weights),
            )
        )
    expected, Z = np.array(expected), objective.design.to_dense()
    assert compute_relative_error(steps.compute_param_deltas(slice(None))[0], expected) < 1e-5
    assert compute_relative_error(steps.self_raw_delta, np.einsum("nkp,np->kn", expected, Z)) < 1e-5
    assert (
        compute_relative_error(steps.squared_norm, optimum.hessian.compute_quadratic_form(expected))
        < 1e-5
    )
    assert (
        compute_relative_error(
            steps.compute_prediction_deltas(objective.design.select_rows(slice(3)))[0](slice(None)),
            (expected @ Z[:3].T).T,
        )
        < 1e-5
    )
    B = np.random.default_rng(0).normal(size=(2, *theta.shape))
    assert (
        compute_relative_error(
            steps.project_onto(B)(np.arange(5)), np.einsum("tkp,nkp->tn", B, expected[:5])
        )
        < 1e-5
    )


@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_first_order_step_equals_inverse_hessian_times_gradient(loss_name):
    optimum = dense.compute_optimum(loss_name)
    steps = compute_first_order_steps(
        optimum, build_default_solver(optimum), Perturbation.from_dropped_rows(np.arange(40), 40)
    )
    H, design = (
        dense.compute_numerical_hessian(optimum.objective, optimum.theta),
        optimum.objective.design,
    )
    expected = np.array(
        [
            dense.solve_with_pseudoinverse(H, g)
            for g in design.compute_rowwise_outer(optimum.pointwise_gradient)
        ]
    )
    assert compute_relative_error(steps.compute_param_deltas(slice(None))[0], expected) < 1e-5
    assert (
        compute_relative_error(
            compute_first_order_self_raw_deltas(steps), design.compute_rowwise_dot(expected)
        )
        < 1e-5
    )


@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize("loss_name", ["squares", "logistic", "poisson", "softmax"])
def test_added_row_step_uses_exact_new_loss_and_quadratic_training_loss(loss_name, relabel):
    optimum, row_indices = dense.compute_optimum(loss_name), np.arange(8)
    objective, theta = optimum.objective, optimum.theta
    new_rows = AddedRows(
        objective.design.select_rows(row_indices),
        objective.y[:, row_indices + 8],
        objective.weights.select_rows(row_indices),
    )
    perturbation = (
        Perturbation.from_relabeled_rows(row_indices, new_rows, 40)
        if relabel
        else Perturbation.from_added_rows(new_rows, row_indices, 40)
    )
    for row, param_delta in enumerate(
        compute_unrefined_steps(optimum, perturbation).compute_param_deltas(slice(None))[0]
    ):
        weights = objective.weights.values * ((np.arange(40) != row) | (not relabel))
        added_row_objective = replace(
            objective,
            design=new_rows.design.select_rows([row]),
            y=new_rows.y[:, [row]],
            weights=new_rows.weights.select_rows([row]),
            l2=0,
        )
        residual = dense.compute_dense_gradient(
            objective, theta, weights
        ) + dense.compute_dense_gradient(added_row_objective, theta + param_delta)
        assert (
            np.abs(
                residual.ravel()
                + dense.compute_numerical_hessian(objective, theta, weights) @ param_delta.ravel()
            ).max()
            < 1e-5
        )


@pytest.mark.parametrize(
    ("model", "dataset_name", "tolerance"),
    [
        (lm.PoissonRegressor(), "visits-scaled", 0.02),
        (lm.ElasticNet(), "diabetes-scaled", 0.003),
        (lm.Lasso(1.65), "diabetes-scaled", 0.01),
        (make_logistic_regression(C=0.01, class_weight="balanced"), "cancer-scaled", 0.01),
        (make_logistic_regression(C=0.01, class_weight="balanced"), "wine-scaled", 0.02),
    ],
)
def test_steps_account_for_reweighting_and_active_set_changes(model, dataset_name, tolerance):
    X, y, _, _ = load_dataset(dataset_name)
    full_model, refitted_models = refit_without_groups(model, X, y, range(60))
    expected = np.array(
        [
            np.column_stack(
                [
                    np.atleast_2d(refitted.coef_ - full_model.coef_),
                    refitted.intercept_ - full_model.intercept_,
                ]
            )
            for refitted in refitted_models
        ]
    )
    optimum = InfluenceExplainer(model).fit(X, y)._state.optimum
    steps = compute_unrefined_steps(optimum)
    assert compute_relative_error(steps.compute_param_deltas(slice(60))[0], expected) < tolerance
    assert (
        compute_relative_error(
            steps.self_raw_delta,
            optimum.objective.design.compute_rowwise_dot(
                steps.compute_param_deltas(slice(None))[0]
            ),
        )
        < 1e-6
    )


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()], ids=repr)
@pytest.mark.parametrize(
    ("model", "dataset_name"),
    [
        (make_logistic_regression(C=0.02), "cancer"),
        (make_logistic_regression(C=0.02, solver="liblinear"), "cancer"),
        (make_logistic_regression(C=0.02, fit_intercept=False), "wine"),
        (lm.Ridge(100, fit_intercept=False), "diabetes"),
        (lm.Lasso(2), "diabetes"),
    ],
)
def test_steps_account_for_refitted_scaler(scaler, model, dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    pipeline = make_pipeline(scaler, model)
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    optimum = explainer._state.optimum
    steps = compute_unrefined_steps(optimum)
    row_indices = np.flatnonzero(steps.predicted_relative_error < 0.1)[:25]
    row_indices = np.union1d(
        row_indices,
        [row for row in X.argmin(axis=0) if steps.predicted_relative_error[row] < 0.1][:5],
    ).astype(int)
    actual = explainer._build_loss_functional(X_test, y_test).build_influence_reader(
        steps, slice(0, 20)
    )[0](row_indices)
    assert (
        compute_relative_error(
            actual, compute_pipeline_loss_changes(pipeline, X, y, X_test, y_test, row_indices)
        )
        < 0.05
    )
    expected_self_deltas = optimum.objective.to_test_design(steps.design).compute_rowwise_dot(
        steps.compute_param_deltas(slice(None))[0]
    )
    assert compute_relative_error(steps.self_raw_delta, expected_self_deltas) < 1e-5


@pytest.mark.parametrize("loss_name", ["logistic", "poisson", "softmax"])
@pytest.mark.parametrize("row_count", [100, 3000])
def test_predicted_step_error_bounds_most_observed_errors_tightly(loss_name, row_count):
    optimum = dense.compute_optimum(loss_name, n=row_count)
    steps, row_indices = compute_unrefined_steps(optimum), np.arange(100)
    step_errors = (
        refit_model(optimum, steps.perturbation[row_indices])
        - steps.compute_param_deltas(row_indices)[0]
    )
    error_ratios = (
        np.sqrt(
            optimum.hessian.compute_quadratic_form(step_errors) / steps.squared_norm[row_indices]
        )
        / steps.predicted_relative_error[row_indices]
    )
    assert np.mean(error_ratios < 1.5) > 0.9 and np.median(error_ratios) > 0.05


def test_quadratic_step_is_exact_unless_added_row_has_null_space_component():
    assert not compute_unrefined_steps(
        dense.compute_optimum("squares")
    ).predicted_relative_error.any()
    X, y, X_test, y_test = load_dataset("digits-200")
    state = InfluenceExplainer(lm.LinearRegression()).fit(X, y)._state
    X_added = np.vstack([X[0], X[0] + np.eye(64)[0]])
    new_rows = state.problem.build_added_rows(
        state.problem.build_objective_design(X_added),
        state.problem.encoded_targets.select_rows([0, 1]),
        np.ones(2),
    )
    assert list(
        compute_unrefined_steps(
            state.optimum, Perturbation.from_added_rows(new_rows, np.arange(2), 200)
        ).predicted_relative_error
        > 1
    ) == [False, True]


def test_step_matches_least_squares_when_dropping_only_nonzero_row_of_column():
    rng = np.random.default_rng(0)
    X, y = np.column_stack([rng.normal(size=(30, 2)), np.eye(30)[0]]), rng.normal(size=30)
    full_model, (refitted_model,) = refit_without_groups(lm.LinearRegression(), X, y, [0])
    steps = compute_unrefined_steps(
        InfluenceExplainer(lm.LinearRegression()).fit(X, y)._state.optimum
    )
    assert (
        compute_relative_error(
            steps.compute_param_deltas([0])[0][0, 0, :3], refitted_model.coef_ - full_model.coef_
        )
        < 1e-8
    )


def test_step_norm_excludes_shift_canceled_by_intercept():
    X = np.random.default_rng(0).normal(size=(500, 3))
    pipeline = make_pipeline(StandardScaler(), LinearSVC())
    optimum = InfluenceExplainer(pipeline).fit(X, X[:, 0] > 1)._state.optimum
    steps = compute_unrefined_steps(optimum)
    expected = optimum.hessian.compute_quadratic_form(refit_model(optimum, steps.perturbation))
    assert steps.squared_norm.sum() == pytest.approx(expected.sum(), rel=0.5)


def test_predicted_error_covers_lasso_active_set_changes():
    optimum = dense.compute_optimum("squares", n=200, d=30, l1=8)
    steps = compute_unrefined_steps(optimum)
    squared_errors = optimum.hessian.compute_quadratic_form(
        refit_model(optimum, steps.perturbation) - steps.compute_param_deltas(slice(None))[0]
    )
    assert (
        squared_errors.any()
        and np.mean(squared_errors <= 4 * steps.squared_norm * steps.predicted_relative_error**2)
        > 0.95
    )
