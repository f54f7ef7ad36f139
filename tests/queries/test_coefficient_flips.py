"""Regression diagnostics, coefficient flips and quasi-separation, against statsmodels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import (
    clone_with_tight_tolerance,
    compute_relative_error,
    load_dataset,
    load_r_dataset,
    make_logistic_regression,
    make_sample_weights,
)
from sklearn import linear_model as lm
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer, LiSSA

JOBS = load_r_dataset("wooldridge", "jtrain2")
COVARIATES = JOBS[["train", "age", "educ", "black", "hisp", "married", "re74", "re75"]]
STATSMODELS_COLUMNS = {
    "leverage": "hat_diag",
    "cooks_distance": "cooks_d",
    "studentized_residual": "student_resid",
    "dffits": "dffits",
    **{f"dfbetas_{name}": f"dfb_{name}" for name in COVARIATES},
    "dfbetas_intercept": "dfb_const",
}


@pytest.mark.parametrize("weighted", [False, True])
def test_least_squares_diagnostics_match_statsmodels(weighted):
    X, y = COVARIATES.set_axis(JOBS.index[::-1]), JOBS["re78"].to_numpy()
    weights = make_sample_weights(y) if weighted else np.ones(len(y))
    whitened = sm.add_constant(X).mul(np.sqrt(weights), axis=0)
    expected = sm.OLS(y * np.sqrt(weights), whitened).fit().get_influence().summary_frame()
    actual = InfluenceExplainer(lm.LinearRegression()).fit(X, y, weights).diagnostics()
    assert list(actual) == list(STATSMODELS_COLUMNS) and actual.index.equals(X.index)
    assert_allclose(actual, expected[list(STATSMODELS_COLUMNS.values())], rtol=1e-8, atol=1e-10)
    pipeline = make_pipeline(StandardScaler(), lm.LinearRegression())
    scaled_diagnostics = InfluenceExplainer(pipeline).fit(X, y, weights).diagnostics()
    pd.testing.assert_frame_equal(
        scaled_diagnostics.iloc[:, :-1], actual.iloc[:, :-1], rtol=1e-8, atol=1e-10
    )


@pytest.mark.parametrize(
    ("model", "family", "y"),
    [
        (
            make_logistic_regression(C=np.inf, max_iter=1000),
            sm.families.Binomial(),
            JOBS["re78"] > 0,
        ),
        (lm.PoissonRegressor(alpha=0, max_iter=1000), sm.families.Poisson(), JOBS["re78"].round()),
    ],
)
def test_glm_diagnostics_match_statsmodels_refits(model, family, y):
    Z, y = sm.add_constant(COVARIATES, prepend=False).to_numpy(), y.to_numpy(float)
    full_fit = sm.GLM(y, Z, family).fit(tol=1e-12)
    param_deltas = full_fit.params - [
        sm.GLM(np.delete(y, i), np.delete(Z, i, 0), family).fit(full_fit.params, tol=1e-12).params
        for i in range(len(y))
    ]
    actual, cov = InfluenceExplainer(model).fit(COVARIATES, y).diagnostics(), full_fit.cov_params()
    assert_allclose(actual["leverage"], full_fit.get_hat_matrix_diag(), rtol=1e-6)
    assert compute_relative_error(actual.iloc[:, 4:].to_numpy(), param_deltas / full_fit.bse) < 2e-3
    assert (
        compute_relative_error(
            actual["cooks_distance"],
            np.sum(param_deltas @ np.linalg.inv(cov) * param_deltas, axis=1) / 9,
        )
        < 4e-3
    )
    assert (
        compute_relative_error(
            actual["dffits"],
            np.sum(param_deltas * Z, axis=1) / np.sqrt(np.sum(Z @ cov * Z, axis=1)),
        )
        < 2e-3
    )
    assert compute_relative_error(actual["studentized_residual"], full_fit.resid_deviance) < 0.05


def test_diagnostics_support_penalty_and_reject_unsupported_models():
    X, y, _, _ = load_dataset("digits-40")
    Z = np.column_stack([X, np.ones(40)])
    inverse = np.linalg.inv(Z.T @ Z + np.diag([50.0] * 64 + [0]))
    explainer = InfluenceExplainer(lm.Ridge(50)).fit(X, y)
    actual = explainer.diagnostics()
    assert_allclose(actual["leverage"], np.diag(Z @ inverse @ Z.T))
    unscaled_dfbetas = -explainer.explain_params().coef / np.sqrt(np.diag(inverse)[:64])
    ratio = actual.iloc[:, 4:-1].to_numpy()[:, 20:23] / unscaled_dfbetas[:, 20:23]
    assert_allclose(ratio, ratio[:, [0, 0, 0]])
    assert len(InfluenceExplainer(KernelRidge()).fit(X, y).diagnostics().columns) == 4
    for model, labels in ((make_logistic_regression(), y), (LinearSVC(), y > 4)):
        with pytest.raises(ValueError, match=f"not defined for this {type(model).__name__}"):
            InfluenceExplainer(model).fit(X / 16, labels).diagnostics()


def test_wide_diagnostics_are_independent_of_basis():
    X, y, _, _ = load_dataset("digits-40")
    model = make_logistic_regression().set_params(C=0.01)
    row_span_table, feature_space_table = (
        InfluenceExplainer(model, solver=solver, method="newton").fit(X, y > 4).diagnostics()
        for solver in ("cholesky", "cg")
    )
    assert compute_relative_error(feature_space_table.to_numpy(), row_span_table.to_numpy()) < 1e-4


def compute_coefs_and_robust_t_values(y, rows=range(0), family=None):
    Z, y = sm.add_constant(COVARIATES).drop(index=rows), y.drop(index=rows).astype(float)
    if family is None:
        fit = sm.OLS(y, Z).fit(cov_type="HC1")
        return fit.params, fit.params / fit.bse
    fit = sm.GLM(y, Z, family).fit(cov_type="HC0")
    return fit.params, fit.params / fit.bse * np.sqrt(1 - Z.shape[1] / len(y))


@pytest.mark.parametrize("scaled", [False, True])
def test_few_rows_flip_treatment_sign_and_significance(scaled):
    model = (
        make_pipeline(StandardScaler(), lm.LinearRegression()) if scaled else lm.LinearRegression()
    )
    explainer, y = InfluenceExplainer(model).fit(COVARIATES, JOBS["re78"]), JOBS["re78"]
    assert compute_coefs_and_robust_t_values(y)[1]["train"] > 1.96
    sign_flip, significance_loss = (
        explainer.smallest_flip(coef="train", change=c) for c in ("sign", "significance")
    )
    assert (
        sign_flip.found
        and len(sign_flip.rows) <= 16
        and compute_coefs_and_robust_t_values(y, sign_flip.rows)[0]["train"] < 0
    )
    assert (
        significance_loss.found
        and len(significance_loss.rows) <= 4
        and compute_coefs_and_robust_t_values(y, significance_loss.rows)[1]["train"] < 1.95996
    )
    assert list(explainer.smallest_flip(coef=0).rows) == list(sign_flip.rows)
    significance_gain = explainer.smallest_flip(coef="age", change="significance")
    assert (
        abs(compute_coefs_and_robust_t_values(y)[1]["age"])
        < 1.96
        < abs(compute_coefs_and_robust_t_values(y, significance_gain.rows)[1]["age"])
    )


def test_logistic_significance_flip_matches_statsmodels():
    y, family = JOBS["re78"] > 0, sm.families.Binomial()
    explainer = InfluenceExplainer(make_logistic_regression(C=np.inf, max_iter=1000)).fit(
        COVARIATES, y
    )
    rows = explainer.smallest_flip(coef="train", change="significance").rows
    assert (
        compute_coefs_and_robust_t_values(y, rows, family)[1]["train"]
        < 1.96
        < compute_coefs_and_robust_t_values(y, rows[:-1], family)[1]["train"]
    )


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lm.Ridge(), {"coef": "wage"}, "coef='wage' is not one coefficient.*'train'"),
        (lm.Ridge(), {"coef": 8}, "from 0 to 7"),
        (lm.Ridge(), {"coef": 0, "change": "significance"}, "without a penalty"),
        (lm.Ridge(), {"coef": 0, "change": "size"}, "change must be"),
        (lm.Ridge(), {}, "exactly one of X"),
        (lm.Lasso(100), {"coef": 0}, "is zero"),
        (KernelRidge(), {"coef": 0}, "one coefficient per feature"),
    ],
)
def test_invalid_coefficient_flip_raises_value_error(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        InfluenceExplainer(model).fit(COVARIATES, JOBS["re78"]).smallest_flip(**arguments)


@pytest.mark.parametrize("baseline_site", [0, 3])
def test_quasi_separated_site_leaves_bounded_results_accurate(baseline_site):
    trial = load_r_dataset("medicaldata", "indo_rct")
    sites = pd.get_dummies(trial["site"], dtype=float)
    X = sites.drop(columns=sites.columns[baseline_site]).assign(
        rx=1.0 * (trial["rx"] == "1_indomethacin"), risk=trial["risk"]
    )
    y, bounded_mask = (
        (trial["outcome"] == "1_yes").to_numpy(),
        (trial["site"] != "4_Case").to_numpy(),
    )
    explainer = InfluenceExplainer(make_logistic_regression(C=np.inf, max_iter=1000)).fit(X, y)
    Z = np.column_stack([sites.iloc[:, :3], X[["rx", "risk"]]])

    def fit_glm_params(keep_mask):
        return (
            sm.GLM(y[keep_mask & bounded_mask], Z[keep_mask & bounded_mask], sm.families.Binomial())
            .fit(tol=1e-12)
            .params
        )

    rows = np.r_[0:8, np.flatnonzero(y)[:8], np.flatnonzero(~bounded_mask)[0]]
    param_deltas = np.array(
        [fit_glm_params(np.arange(len(y)) != i) for i in rows]
    ) - fit_glm_params(bounded_mask)
    params = explainer.explain_params(rows)
    assert compute_relative_error(params.coef[:, 0, -2:], param_deltas[:, -2:]) < 0.01
    assert list(np.isnan(params.coef[0, 0])) == [baseline_site == 3] * 2 + [True, False, False]
    assert np.isnan(params.intercept).all() == (baseline_site == 3)
    logit_deltas = explainer.explain_prediction(X)
    assert (
        compute_relative_error(
            logit_deltas[bounded_mask][:, rows], Z[bounded_mask] @ param_deltas.T
        )
        < 0.01
        and np.isnan(logit_deltas[~bounded_mask]).all()
    )
    assert np.abs(explainer.explain(X, y)[~bounded_mask]).max() < 1e-6
    assert explainer.verify(X, y).relative_error < 0.03
    assert explainer.loo_predict("predict_proba")[~bounded_mask, 1].max() < 1e-6
    assert explainer.smallest_flip(coef="rx", change="significance").found
    assert np.isfinite(explainer.diagnostics()["dfbetas_rx"]).all()
    assert np.isfinite(explainer.label_issues()["score"]).all()
    with pytest.raises(ValueError, match="quasi-separated"):
        explainer.top_influences(X[~bounded_mask], ~y[~bounded_mask])


def test_dropping_only_event_of_category_gives_nan_coefficient():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=200), np.arange(200) < 6])
    y = np.append([1, 0, 0, 0, 0, 0], rng.poisson(2, 194))
    explainer = InfluenceExplainer(lm.PoissonRegressor(alpha=0)).fit(X, y)
    result = explainer.verify(X, y)
    assert 0 not in result.rows and result.relative_error < 0.03
    coef = explainer.explain_params([0, 1]).coef
    assert np.isnan(coef).tolist() == [[False, True], [False, False]]
    full_params, reduced_params = (
        sm.GLM(y[i:], sm.add_constant(X[i:, : 2 - (i > 0)]), sm.families.Poisson())
        .fit(tol=1e-13)
        .params
        for i in (0, 6)
    )
    assert coef[0, 0] == pytest.approx(reduced_params[1] - full_params[1], rel=1e-3)


def test_multinomial_quasi_separation_matches_weak_penalty_limit():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(220, 2)), np.arange(220) % 10 == 0])
    y = np.where(X[:, 2], rng.integers(0, 2, 220), rng.integers(0, 3, 220))
    actual = (
        InfluenceExplainer(make_logistic_regression(C=np.inf))
        .fit(X[20:], y[20:])
        .explain(X[:20], y[:20])
    )
    expected = (
        InfluenceExplainer(make_logistic_regression(C=1e7))
        .fit(X[20:], y[20:])
        .explain(X[:20], y[:20])
    )
    assert compute_relative_error(actual, expected) < 0.01


def test_complete_separation_error_names_columns_and_penalty():
    X, y = COVARIATES.assign(leak=JOBS["re78"] > 0), JOBS["re78"] > 0
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ValueError, match=r"no optimum.*most: 'leak'\..*C=1"),
    ):
        InfluenceExplainer(make_logistic_regression(C=np.inf)).fit(X, y)


@pytest.mark.parametrize("solver", ["auto", "cg", LiSSA(tol=1e-7)])
@pytest.mark.parametrize("dataset_name", ["wine-scaled", "digits-scaled-30", "cancer-scaled-20"])
def test_inverse_hvp_and_s_test_match_dense_algebra(dataset_name, solver):
    X, y, X_test, y_test = load_dataset(dataset_name)
    X_test, y_test = X_test[np.isin(y_test, y)][:3], y_test[np.isin(y_test, y)][:3]
    model = clone_with_tight_tolerance(make_logistic_regression(), X).fit(X, y)
    K, Z, Z_test = len(model.coef_), *(np.column_stack([A, np.ones(len(A))]) for A in (X, X_test))
    P = model.predict_proba(X)[:, -K:]
    H = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(z, z)) for p, z in zip(P, Z, strict=True))
    inverse = np.linalg.pinv(
        H + np.diag(np.tile([1.0] * X.shape[1] + [0], K)), hermitian=True, rcond=1e-12
    )
    explainer = InfluenceExplainer(make_logistic_regression(), solver=solver, random_state=0).fit(
        X, y
    )
    V = np.random.default_rng(0).normal(size=(2, len(H)))
    assert compute_relative_error(explainer.inverse_hvp(V), V @ inverse) < 1e-4
    assert explainer.inverse_hvp(V[0]).shape == (len(H),)
    raw_gradients = (model.predict_proba(X_test) - (y_test[:, None] == model.classes_))[:, -K:]
    gradients = (raw_gradients[:, :, None] * Z_test[:, None]).reshape(3, -1)
    assert compute_relative_error(explainer.s_test(X_test, y_test), gradients @ inverse) < 1e-4
    with pytest.raises(ValueError, match=f"has {len(H)} parameters"):
        explainer.inverse_hvp(V[:, 1:])
