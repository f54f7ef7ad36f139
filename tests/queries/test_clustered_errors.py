"""Clustered standard errors, coefficient flips and leverages, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import load_r_dataset, make_logistic_regression
from sklearn import linear_model as lm
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from skinfluence import InfluenceExplainer
from skinfluence._queries.flip.sandwich import SandwichEstimator


def make_cluster_randomized_trial(seed=3, n_villages=24):
    """Assign the treatment by village, and give each village a random intercept."""
    rng = np.random.default_rng(seed)
    village = np.repeat(np.arange(n_villages), rng.integers(10, 40, n_villages))
    X = pd.DataFrame({"treated": village % 2, "age": rng.normal(size=len(village))})
    noise = rng.normal(size=n_villages)[village] + rng.normal(size=len(village))
    return X, 0.7 * X["treated"].to_numpy() + 0.2 * X["age"].to_numpy() + noise, village


def fit_statsmodels(X, y, clusters=None, dropped=(), family=None):
    kept_indices = np.delete(np.arange(len(y)), dropped) if len(dropped) else np.arange(len(y))
    Z = sm.add_constant(X.iloc[kept_indices])
    model = sm.OLS(y[kept_indices], Z) if family is None else sm.GLM(y[kept_indices], Z, family)
    if clusters is None:
        return model.fit(cov_type="HC1")
    return model.fit(cov_type="cluster", cov_kwds={"groups": clusters[kept_indices]})


@pytest.mark.parametrize("binary", [False, True])
def test_clustered_standard_error_matches_statsmodels(binary):
    X, y, village = make_cluster_randomized_trial()
    y = 1.0 * (y > 0) if binary else y
    model = make_logistic_regression(C=np.inf) if binary else lm.LinearRegression()
    iterate = InfluenceExplainer(model).fit(X, y)._state.optimum.iterate
    expected = fit_statsmodels(X, y, village, family=sm.families.Binomial() if binary else None)
    actual = SandwichEstimator(iterate, np.eye(1, 3)[None], village).standard_error
    assert actual == pytest.approx(expected.bse["treated"], rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_significance_flip_uses_clustered_standard_error(seed):
    X, y, village = make_cluster_randomized_trial(seed)
    explainer = InfluenceExplainer(lm.LinearRegression()).fit(X, y, groups=village)
    flip = explainer.smallest_flip(coef="treated", change="significance", max_fraction=0.4)
    p_value_before, p_value_after = (
        fit_statsmodels(X, y, village, rows).pvalues["treated"] for rows in ([], flip.rows)
    )
    assert flip.found and (p_value_before < 0.05) != (p_value_after < 0.05)


def test_cluster_ids_stay_aligned_after_pipeline_refit():
    X, y, village = make_cluster_randomized_trial()
    X.loc[::7, "age"] = np.nan
    pipeline = make_pipeline(SimpleImputer(), lm.LinearRegression())
    explainer = InfluenceExplainer(pipeline).fit(X, y, groups=village)
    rows = explainer.smallest_flip(coef="treated", change="significance", max_fraction=0.4).rows
    p_value_before = fit_statsmodels(X.fillna(X.mean()), y, village).pvalues["treated"]
    p_value_after = fit_statsmodels(X.fillna(X.drop(rows).mean()), y, village, rows).pvalues[
        "treated"
    ]
    assert (p_value_before < 0.05) != (p_value_after < 0.05)


def test_reversal_is_significant_with_opposite_sign():
    jobs = load_r_dataset("wooldridge", "jtrain2")
    X, y = jobs[["train", "age", "educ", "re74"]], jobs["re78"].to_numpy()
    flip = (
        InfluenceExplainer(lm.LinearRegression())
        .fit(X, y)
        .smallest_flip(coef="train", change="reversal", max_fraction=0.2)
    )
    assert fit_statsmodels(X, y).tvalues["train"] > 1.96
    assert fit_statsmodels(X, y, dropped=flip.rows).tvalues["train"] < -1.95996


def test_leverage_uses_expected_curvature_when_observed_is_negative():
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 3, (200, 2))
    y = rng.gamma(2, (1 + X.sum(axis=1)) / 2)
    model = lm.TweedieRegressor(power=2, link="identity", alpha=0, max_iter=1000)
    explainer = InfluenceExplainer(model).fit(X, y)
    with pytest.warns(sm.tools.sm_exceptions.DomainWarning):
        glm = sm.GLM(y, sm.add_constant(X), sm.families.Gamma(sm.families.links.Identity()))
    expected = glm.fit(tol=1e-12).get_hat_matrix_diag(observed=False)
    assert_allclose(explainer.diagnostics()["leverage"], expected, rtol=1e-4)
    assert_allclose(
        explainer.label_issues(influence=True).sort_index()["leverage"], expected, rtol=1e-4
    )


def test_t_statistic_search_finds_mutually_masking_rows():
    houses = load_r_dataset("wooldridge", "hprice1")
    X, y = houses[["assess", "bdrms", "lotsize", "sqrft", "colonial"]], houses["price"].to_numpy()
    rows = InfluenceExplainer(lm.LinearRegression()).fit(X, y).smallest_flip(coef="lotsize").rows
    coef_before, coef_after = (
        fit_statsmodels(X, y, dropped=r).params["lotsize"] for r in ([], rows)
    )
    # A search on the coefficient alone needs seven rows.
    assert len(rows) <= 4 and coef_before * coef_after < 0
