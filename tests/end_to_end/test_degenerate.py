"""Random problems with ties, collinear columns and more columns than rows."""

import numpy as np
import pytest
from reference import compute_refit_loss_changes, compute_relative_error, make_logistic_regression
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn import linear_model as lm
from sklearn.frozen import FrozenEstimator
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_one_hot_collinear_dataset(seed):
    rng = np.random.default_rng(seed)
    first_factor, second_factor = np.append(3, rng.integers(0, 3, 39)), rng.integers(0, 2, 40)
    X = np.hstack([rng.normal(size=(40, 3)), np.eye(4)[first_factor], np.eye(2)[second_factor]])
    return X, X[:, 0] + first_factor - second_factor + rng.normal(size=40)


@pytest.mark.parametrize("seed", range(6))
def test_lasso_matches_refits_on_collinear_indicators(seed):
    X, y = make_one_hot_collinear_dataset(seed)
    # The coefficients are not unique, but the predictions for the remaining rows are.
    expected = compute_refit_loss_changes(lm.Lasso(0.003), X, y, X[20:], y[20:], range(20))
    explainer = InfluenceExplainer(lm.Lasso(0.003)).fit(X, y)
    assert compute_relative_error(explainer.explain(X[20:], y[20:])[:, :20], expected) < 0.01
    assert (
        compute_relative_error(explainer.verify(X[20:], y[20:], rows=range(20)).actual, expected)
        < 1e-4
    )


@pytest.mark.parametrize("seed", range(4))
def test_multinomial_l1_matches_refits_on_collinear_indicators(seed):
    X, target = make_one_hot_collinear_dataset(seed)
    y = np.digitize(target, np.quantile(target, [1 / 3, 2 / 3]))

    def compute_losses_without_row(row):
        """Minimise over the positive and negative parts of the coefficients."""
        keep_mask = np.arange(40) != row

        def compute_log_proba(v):
            return log_softmax(X @ (v[:27] - v[27:54]).reshape(9, 3) + v[54:], axis=1)

        def compute_objective_and_gradient(v):
            raw_gradient = (np.exp(compute_log_proba(v)) - np.eye(3)[y]) * keep_mask[:, None]
            coef_gradient = (X.T @ raw_gradient).ravel()
            value = v[:54].sum() - compute_log_proba(v)[keep_mask, y[keep_mask]].sum()
            return value, np.concatenate(
                [1 + coef_gradient, 1 - coef_gradient, raw_gradient.sum(axis=0)]
            )

        bounds, options = [(0, None)] * 54 + [(None, None)] * 3, {"ftol": 0, "gtol": 1e-10}
        solution = minimize(
            compute_objective_and_gradient, np.zeros(57), jac=True, bounds=bounds, options=options
        )
        return -compute_log_proba(solution.x)[np.arange(40), y][20:]

    expected = (
        np.column_stack([compute_losses_without_row(row) for row in range(20)])
        - compute_losses_without_row(-1)[:, None]
    )
    explainer = InfluenceExplainer(
        make_logistic_regression(1, solver="saga", random_state=seed)
    ).fit(X, y)
    assert compute_relative_error(explainer.explain(X[20:], y[20:])[:, :20], expected) < 0.01
    assert (
        compute_relative_error(explainer.verify(X[20:], y[20:], rows=range(20)).actual, expected)
        < 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "model",
    [lm.Lasso(0.005), lm.ElasticNet(0.005), LinearSVC(C=50), make_logistic_regression(C=300)],
    ids=repr,
)
def test_weak_penalty_on_wide_data_matches_refits(model, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(34, 40))
    y = (X[:, 0] + rng.normal(size=34) > 0) * 1
    split = X[:24], y[:24], X[24:], y[24:]
    influence = InfluenceExplainer(model).fit(*split[:2]).explain(*split[2:])
    assert (
        compute_relative_error(influence, compute_refit_loss_changes(model, *split, range(24)))
        < 0.01
    )
    lissa_influence, cholesky_influence = (
        InfluenceExplainer(model, solver=solver, method="first_order", random_state=0)
        .fit(*split[:2])
        .explain(*split[2:])
        for solver in ("lissa", "cholesky")
    )
    assert compute_relative_error(lissa_influence, cholesky_influence) < 0.02


def test_lasso_with_empty_active_set_matches_refits():
    X, y = make_one_hot_collinear_dataset(0)
    model = lm.Lasso(1.01 * np.abs(X.T @ y).max() / 40, fit_intercept=False)
    influence = InfluenceExplainer(model).fit(X, y).explain(X, y)
    assert (
        compute_relative_error(influence, compute_refit_loss_changes(model, X, y, X, y, range(40)))
        < 1e-4
    )


def test_group_influence_matches_refits_with_per_output_penalties():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(34, 50)), rng.normal(size=(34, 2))
    model, split = lm.Ridge(np.array([0.01, 100])), (X[:24], y[:24], X[24:], y[24:])
    groups = [rng.choice(24, 4, replace=False) for _ in range(20)]
    loss_deltas = InfluenceExplainer(model).fit(*split[:2]).explain_groups(*split[2:], groups)
    assert (
        compute_relative_error(loss_deltas, compute_refit_loss_changes(model, *split, groups))
        < 1e-5
    )


def test_wide_least_squares_with_duplicate_rows_matches_refits():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(18, 12)), rng.normal(size=18)
    X[[1, 3]] = X[[0, 2]]
    split = X[:8], y[:8], X[8:], y[8:]
    result = (
        InfluenceExplainer(lm.LinearRegression()).fit(*split[:2]).verify(*split[2:], rows=range(8))
    )
    expected = compute_refit_loss_changes(lm.LinearRegression(), *split, range(8))
    assert (
        max(
            compute_relative_error(result.actual, expected),
            compute_relative_error(result.predicted, expected),
        )
        < 1e-6
    )


def test_early_stop_of_stochastic_solver_is_not_reported_as_data_mismatch():
    X, target = make_one_hot_collinear_dataset(0)
    for _ in range(20):
        model = make_logistic_regression(0.5, C=0.01, solver="saga").fit(X, target > 1)
        try:
            InfluenceExplainer(FrozenEstimator(model)).fit(X, target > 1)
        except ValueError as error:
            # All coefficients are zero at the optimum, so it predicts the majority class.
            assert "stopped early" in str(error) and model.score(X, target > 1) < 0.5
