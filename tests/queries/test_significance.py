"""The significance margin and its gradient, against statsmodels and finite differences."""

import numpy as np
import pytest
import statsmodels.api as sm
from reference import compute_relative_error, make_logistic_regression
from scipy.stats import norm
from sklearn.linear_model import LinearRegression

from skinfluence import InfluenceExplainer
from skinfluence._queries.flip.coefficient_criteria import build_coefficient_flip_criteria

CRITICAL_Z_VALUE = norm.ppf(0.975)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Z = sm.add_constant(X, prepend=False)
# The first column is significant and the second is not. The noise is heteroscedastic.
Y = X[:, 0] + RNG.normal(size=40) * np.exp(X[:, 1] / 2)


def build_criterion_and_optimum(coef, model, y):
    state = InfluenceExplainer(model).fit(X, y)._state
    return build_coefficient_flip_criteria(state, coef, "significance")[0], state.optimum


@pytest.mark.parametrize("coef", [0, 1])
def test_margin_matches_statsmodels_hc1_standard_error(coef):
    criterion, optimum = build_criterion_and_optimum(coef, LinearRegression(), Y)
    fit = sm.OLS(Y, Z).fit(cov_type="HC1")
    expected = abs(abs(fit.params[coef]) - CRITICAL_Z_VALUE * fit.bse[coef])
    assert criterion.compute_margin(optimum.iterate) == pytest.approx(expected, rel=1e-9)


def test_logistic_margin_uses_hc1_small_sample_factor():
    criterion, optimum = build_criterion_and_optimum(0, make_logistic_regression(C=np.inf), Y > 0)
    fit = sm.Logit(Y > 0, Z).fit(cov_type="HC0", disp=0, tol=1e-12)
    standard_error = fit.bse[0] * np.sqrt(40 / 36)
    expected = abs(abs(fit.params[0]) - CRITICAL_Z_VALUE * standard_error)
    assert criterion.compute_margin(optimum.iterate) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("coef", [0, 1])
def test_margin_gradient_matches_finite_differences(coef):
    criterion, optimum = build_criterion_and_optimum(coef, LinearRegression(), Y)

    def compute_margin(theta, weights):
        bread = np.linalg.inv(Z.T * weights @ Z)
        meat = Z.T * (weights * (Y - Z @ theta) ** 2) @ Z
        variance = 40 / 36 * (bread @ meat @ bread)[coef, coef]
        return abs(abs(theta[coef]) - CRITICAL_Z_VALUE * np.sqrt(variance))

    theta, ones, h = optimum.theta[0], np.ones(40), 1e-6
    theta_differences = [
        compute_margin(theta + h * e, ones) - compute_margin(theta - h * e, ones) for e in np.eye(4)
    ]
    weight_differences = [
        compute_margin(theta, ones - h * e) - compute_margin(theta, ones + h * e)
        for e in np.eye(40)
    ]
    gradient, row_derivatives = criterion.compute_margin_gradient(optimum.iterate)
    assert compute_relative_error(gradient.ravel(), np.divide(theta_differences, 2 * h)) < 1e-6
    assert compute_relative_error(row_derivatives, np.divide(weight_differences, 2 * h)) < 1e-6
