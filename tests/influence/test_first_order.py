"""First-order changes in a dropped row's prediction, against finite differences of refits."""

import data
import numpy as np
import pytest
from reference import compute_relative_error, make_logistic_regression
from sklearn.linear_model import PoissonRegressor

from skinfluence import InfluenceExplainer
from skinfluence._influence.approximator import build_default_solver
from skinfluence._influence.estimates.first_order import (
    compute_first_order_self_raw_deltas,
    compute_first_order_steps,
)
from skinfluence._linalg.inverse_config import InverseConfig
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.optimum import Optimum


@pytest.mark.parametrize("alpha", [0.1, 2.0])
def test_raw_derivative_includes_weight_normalization(alpha):
    # PoissonRegressor averages its loss, so lowering one weight raises all the others.
    rng = np.random.default_rng(0)
    row_count, step_size = 12, 1e-3
    X = rng.normal(size=(row_count, 2))
    y = rng.poisson(np.exp(1 + X[:, 0]))
    model = PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-12)
    optimum = InfluenceExplainer(model).fit(X, y)._state.optimum

    def refit_raw_prediction(row, weight_delta):
        sample_weight = 1 + weight_delta * (np.arange(row_count) == row)
        return np.log(model.fit(X, y, sample_weight).predict(X)[row])

    differences = [
        refit_raw_prediction(row, -step_size) - refit_raw_prediction(row, step_size)
        for row in range(row_count)
    ]
    perturbation = Perturbation.from_dropped_rows(np.arange(row_count), row_count)
    actual = compute_first_order_self_raw_deltas(
        compute_first_order_steps(optimum, build_default_solver(optimum), perturbation)
    )
    assert compute_relative_error(actual[0], np.divide(differences, 2 * step_size)) < 1e-4


def test_block_jacobi_raw_derivative_includes_coupling_between_classes():
    X, y = data.make_gaussian_clusters(600, 60, 8)
    exact_optimum = InfluenceExplainer(make_logistic_regression()).fit(X, y)._state.optimum
    approximate_optimum = Optimum.from_iterate(exact_optimum.iterate, InverseConfig("block_jacobi"))
    perturbation = Perturbation.from_dropped_rows(np.arange(len(y)), len(y))

    def compute_loss_derivatives(optimum):
        steps = compute_first_order_steps(optimum, build_default_solver(optimum), perturbation)
        return (compute_first_order_self_raw_deltas(steps) * steps.dual_coef).sum(axis=0)

    assert exact_optimum.inverse.is_exact
    actual, expected = map(compute_loss_derivatives, (approximate_optimum, exact_optimum))
    assert compute_relative_error(actual, expected) < 0.03


def test_default_solver_meets_its_reported_error_without_factorization():
    X, y, X_test, y_test = data.split_train_test(*data.make_gaussian_clusters(1510, 200, 10), 10)
    explainer = InfluenceExplainer(make_logistic_regression(), method="first_order").fit(X, y)
    actual = explainer.explain(X_test, y_test)
    reference = InfluenceExplainer(make_logistic_regression(), solver="cg").fit(X, y)
    assert 1e-4 < explainer.error_ <= 1.5e-3
    assert compute_relative_error(actual, reference.explain(X_test, y_test)) < explainer.error_
