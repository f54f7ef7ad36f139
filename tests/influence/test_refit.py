"""Working sets and fallbacks of `refit_model`, against the KKT conditions or scikit-learn."""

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
from scipy.optimize import minimize
from scipy.special import huber
from sklearn.linear_model import Lasso, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer
from skinfluence._influence.refit.model import refit_model
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.lbfgs import Lbfgs


def compute_max_refit_kkt_violation(optimum, groups):
    n = optimum.objective.design.n
    param_deltas = refit_model(optimum, Perturbation.from_dropped_rows(groups, n))
    return max(
        dense.compute_kkt_violation(
            optimum.objective,
            optimum.theta + param_delta,
            optimum.objective.weights.values * ~np.isin(np.arange(n), group),
        )
        for group, param_delta in zip(groups, param_deltas, strict=True)
    )


def test_refit_handles_rows_entering_margin_from_outside_working_set():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    optimum = InfluenceExplainer(LinearSVC()).fit(X, X[:, 0] > 0)._state.optimum
    assert (
        compute_max_refit_kkt_violation(
            optimum, [np.flatnonzero(np.abs(optimum.raw_prediction[0]) < 1.2)]
        )
        < 1e-4
    )


def test_refit_of_nonsmooth_loss_without_margin_matches_scipy():
    optimum, groups = dense.compute_optimum("huber", n=200), [np.arange(k) for k in (1, 5, 40)]
    objective, Z = optimum.objective, optimum.objective.design.to_dense()
    for group, param_delta in zip(
        groups, refit_model(optimum, Perturbation.from_dropped_rows(groups, 200)), strict=True
    ):
        weights = objective.weights.values[0] * (np.arange(200) > group[-1])

        def compute_objective_value(theta, weights=weights):
            return weights @ huber(1.0, Z @ theta - objective.y[0]) + objective.l2[0] @ theta**2 / 2

        expected = (
            minimize(compute_objective_value, optimum.theta[0], jac="3-point", tol=1e-10).x
            - optimum.theta
        )
        assert compute_relative_error(param_delta, expected) < 1e-4


def test_column_outside_working_set_can_enter_active_set():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(50, 200)), (2, 1)), np.tile(rng.normal(size=50), 2)
    # The two halves' gradients cancel in the first column, until one half is dropped.
    X[50:, 0] *= -1
    y += np.tile(X[:50, 0], 2)
    full_model, (half_model,) = refit_without_groups(Lasso(0.5), X, y, [np.arange(50)])
    assert full_model.coef_[0] == 0 != half_model.coef_[0]
    actual = InfluenceExplainer(Lasso(0.5)).fit(X, y).explain_params(groups=[np.arange(50)])
    assert compute_relative_error(actual.coef[0], half_model.coef_ - full_model.coef_) < 1e-4


def test_unconverged_objective_falls_back_to_single_refit(monkeypatch):
    original_minimize_batch = Lbfgs.minimize_batch

    def minimize_with_one_iteration(self, rtol, atol, max_iter):
        # Only the batched run in refit_model has a non-zero rtol.
        return original_minimize_batch(self, rtol, atol, 1 if np.any(rtol) else max_iter)

    monkeypatch.setattr(Lbfgs, "minimize_batch", minimize_with_one_iteration)
    assert (
        compute_max_refit_kkt_violation(dense.compute_optimum("logistic"), [np.arange(15)]) < 1e-4
    )


@pytest.mark.parametrize(
    "model", [Ridge(10, fit_intercept=False), make_logistic_regression(solver="liblinear")]
)
def test_scaler_shift_is_applied_with_refitted_coefficients(model):
    X, y, X_test, y_test = load_dataset("cancer-100")
    pipeline, groups = make_pipeline(StandardScaler(), model), [np.argsort(X[:, 0])[:30]]
    actual = InfluenceExplainer(pipeline).fit(X, y).explain_groups(X_test, y_test, groups)
    assert (
        compute_relative_error(
            actual, compute_pipeline_loss_changes(pipeline, X, y, X_test, y_test, groups)
        )
        < 1e-4
    )
