"""Products with the Newton steps that a preconditioner approximates, against exact solves."""

import data
import numpy as np
from numpy.testing import assert_allclose
from reference import compute_relative_error, make_logistic_regression
from scipy.special import logsumexp, softmax

from skinfluence import InfluenceExplainer
from skinfluence._influence.approximator import build_default_solver
from skinfluence._influence.estimates.alo import compute_newton_steps
from skinfluence._linalg.inverse_config import InverseConfig
from skinfluence._objective.design_matrix import DesignMatrix
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.optimum import Optimum


def test_one_solve_per_test_row_approximates_loss_deltas_of_many_classes():
    X, y, X_test, y_test = data.split_train_test(*data.make_gaussian_clusters(1010, 100, 50), 10)
    iterate = InfluenceExplainer(make_logistic_regression(C=1)).fit(X, y)._state.optimum.iterate
    optimum = Optimum.from_iterate(iterate, InverseConfig("block_jacobi"))
    perturbation = Perturbation.from_dropped_rows(np.arange(len(y)), len(y))
    steps = compute_newton_steps(optimum, build_default_solver(optimum), perturbation)
    test_design = DesignMatrix(X_test, True)
    raw_prediction = test_design.matmul(optimum.theta).T[:, :, None]
    gradient = softmax(raw_prediction, axis=1) - np.eye(50)[y_test, :, None]

    def compute_loss_deltas(raw_deltas):
        return (
            logsumexp(raw_prediction + raw_deltas, axis=1)
            - logsumexp(raw_prediction, axis=1)
            - raw_deltas[np.arange(len(y_test)), y_test]
        )

    actual = steps.approximate_prediction_deltas(test_design, gradient).read_entries(slice(None))
    expected = steps.compute_prediction_deltas(test_design).read_entries(slice(None))
    assert_allclose((gradient * actual).sum(axis=1), (gradient * expected).sum(axis=1), atol=1e-6)
    assert compute_relative_error(*map(compute_loss_deltas, (actual, expected))) < 0.012
