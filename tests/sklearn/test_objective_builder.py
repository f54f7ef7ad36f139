"""Penalties and class weights that are read from an estimator, against scikit-learn's refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_logistic_regression, refit_without_groups
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

RNG = np.random.default_rng(0)
LABELS = np.repeat([0, 1, 2], [10, 20, 40])
X = RNG.normal(size=(70, 3)) + np.eye(3)[LABELS]
DROPPED_ROWS = [0, 1, 2, 3, 15, 40]


def assert_param_deltas_equal_refit(model, y):
    actual = InfluenceExplainer(model).fit(X, y).explain_params(groups=[DROPPED_ROWS])
    full, (reduced,) = refit_without_groups(model, X, y, [DROPPED_ROWS])
    assert_allclose(actual.coef[0], reduced.coef_ - full.coef_, atol=1e-4)
    assert_allclose(actual.intercept[0], reduced.intercept_ - full.intercept_, atol=1e-4)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_intercept_penalty_follows_intercept_scaling(l1_ratio):
    model = make_logistic_regression(
        l1_ratio, C=0.5, solver="liblinear", intercept_scaling=3.0, random_state=0
    )
    assert_param_deltas_equal_refit(model, LABELS > 0)


def test_one_vs_rest_liblinear_rebalances_only_positive_class():
    model = LinearSVC(C=0.1, class_weight="balanced", random_state=0)
    assert_param_deltas_equal_refit(model, LABELS)
