"""Regression diagnostics with zero sample weights, against statsmodels."""

import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from skinfluence import InfluenceExplainer


def test_zero_weight_rows_add_no_degrees_of_freedom():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2))
    y = X[:, 0] + rng.normal(size=30)
    has_weight = np.arange(30) % 3 > 0
    fit = sm.OLS(y[has_weight], sm.add_constant(X[has_weight])).fit()
    expected = fit.get_influence().summary_frame()[["cooks_d", "student_resid", "dffits"]]
    table = InfluenceExplainer(LinearRegression()).fit(X, y, 1.0 * has_weight).diagnostics()
    actual = table.loc[has_weight, ["cooks_distance", "studentized_residual", "dffits"]]
    assert_allclose(actual, expected, rtol=1e-8)
