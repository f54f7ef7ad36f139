"""Self-influence, metrics, flips and refitted copies of pipelines, against scikit-learn refits."""

import warnings

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from pipelines import (
    PIPELINE_CASES,
    clone_pipeline_with_tight_tolerance,
    compute_expected_changes,
    compute_pipeline_losses,
    load_pipeline_dataset,
)
from reference import (
    clone_with_tight_tolerance,
    compute_relative_error,
    load_dataset,
    make_logistic_regression,
)
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import (
    GridSearchCV,
    LeaveOneGroupOut,
    TunedThresholdClassifierCV,
    cross_val_predict,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from skinfluence import InfluenceExplainer


def refit_without_rows(pipeline, X, y, dropped):
    kept_indices = np.delete(np.arange(len(y)), dropped)
    return clone_pipeline_with_tight_tolerance(pipeline).fit(
        X.iloc[kept_indices] if hasattr(X, "iloc") else X[kept_indices], y[kept_indices]
    )


def compute_decision_scores(model, X):
    scores = getattr(model, "decision_function", model.predict)(X)
    # Softmax is invariant to a common shift of the scores, along which scikit-learn's solvers
    # drift.
    is_softmax = hasattr(model, "predict_proba") and scores.ndim == 2
    return scores - scores.mean(axis=1, keepdims=True) if is_softmax else scores


@pytest.mark.parametrize("name", PIPELINE_CASES)
def test_refit_without_matches_sklearn_pipeline_fit(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, X_test, _ = load_pipeline_dataset(dataset_name)
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    baseline_scores = compute_decision_scores(explainer, X_test)
    dropped = np.arange(0, 150, 6)
    refitted = explainer.refit_without(dropped)
    assert (
        compute_relative_error(
            compute_decision_scores(refitted, X_test),
            compute_decision_scores(refit_without_rows(pipeline, X, y, dropped), X_test),
        )
        < 1e-5
    )
    assert np.array_equal(compute_decision_scores(explainer, X_test), baseline_scores)
    clone(refitted).fit(X, y)


@pytest.mark.parametrize(
    "model, dataset_name",
    [
        (make_logistic_regression(C=0.1), "cancer"),
        (OneVsRestClassifier(lm.RidgeClassifier()), "wine"),
        (lm.Lasso(0.3), "diabetes"),
        (lm.LinearRegression(), "diabetes"),
        (KernelRidge(kernel="rbf"), "diabetes"),
    ],
    ids=str,
)
def test_refit_without_matches_sklearn_fit_without_pipeline(model, dataset_name):
    X, y, X_test, _ = load_dataset(dataset_name)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    is_dropped = np.arange(len(y)) % 9 == 0
    params = {} if dataset_name == "wine" else {"sample_weight": weights}
    refitted = InfluenceExplainer(model).fit(X, y, **params).refit_without(is_dropped)
    kept_params = {name: values[~is_dropped] for name, values in params.items()}
    expected = (model if dataset_name == "wine" else clone_with_tight_tolerance(model, X)).fit(
        X[~is_dropped], y[~is_dropped], **kept_params
    )
    assert type(refitted) is type(model)
    assert (
        compute_relative_error(
            compute_decision_scores(refitted, X_test), compute_decision_scores(expected, X_test)
        )
        < 1e-6
    )


def test_refit_without_keeps_and_reports_grid_search_params():
    pipeline, dataset_name = PIPELINE_CASES["scaler, PCA"]
    X, y, X_test, _ = load_pipeline_dataset(dataset_name)
    search = GridSearchCV(pipeline, {"pca__n_components": [2, 4]}).fit(X, y)
    explainer = InfluenceExplainer(FrozenEstimator(search)).fit(X, y)
    refitted = explainer.refit_without(np.arange(30))
    expected = refit_without_rows(search.best_estimator_, X, y, np.arange(30))
    assert (
        compute_relative_error(refitted.predict_proba(X_test), expected.predict_proba(X_test))
        < 1e-6
    )
    assert explainer.fixed_steps_ == {"pca__n_components": "GridSearchCV chose it"}
    assert explainer.feature_names_.tolist()[:2] == ["pca0", "pca1"]


def test_refit_without_rejects_dropping_whole_class():
    X, y, *_ = load_dataset("wine")
    with pytest.raises(ValueError, match="whole class"):
        InfluenceExplainer(make_logistic_regression()).fit(X, y).refit_without(y == y[0])


def test_fixed_steps_lists_frozen_transformers_and_tuned_params():
    X, y, *_ = load_pipeline_dataset("cancer")

    def get_fixed_step_names(*steps):
        return list(InfluenceExplainer(make_pipeline(*steps)).fit(X, y).fixed_steps_)

    scaler = pp.StandardScaler()
    assert (
        get_fixed_step_names(scaler, PCA(3), pp.PolynomialFeatures(), make_logistic_regression())
        == []
    )
    assert get_fixed_step_names(FrozenEstimator(PCA(3).fit(X)), lm.RidgeClassifierCV()) == [
        "frozenestimator",
        "ridgeclassifiercv__alpha",
    ]
    assert get_fixed_step_names(scaler, TunedThresholdClassifierCV(make_logistic_regression())) == [
        "tunedthresholdclassifiercv__threshold"
    ]
    assert get_fixed_step_names(
        scaler, CalibratedClassifierCV(make_logistic_regression(), ensemble=False)
    ) == ["calibratedclassifiercv__calibration"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaler, PCA, classes", "TF-IDF", "median, lasso", "rbf"])
def test_self_influence_and_explain_metric_match_refits(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, X_test, _ = load_pipeline_dataset(dataset_name)
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    self_influence, std_deltas = (
        explainer.self_influence(),
        explainer.explain_metric(X_test, np.std),
    )
    check_rows = np.union1d(np.argsort(-self_influence)[:6], np.argsort(-np.abs(std_deltas))[:6])
    full_fit = refit_without_rows(pipeline, X, y, [])
    loo_fits = [refit_without_rows(pipeline, X, y, [row]) for row in check_rows]
    baseline_losses = compute_pipeline_losses(full_fit, X, y)[check_rows]
    loo_losses = [
        compute_pipeline_losses(loo_fit, X, y)[row]
        for row, loo_fit in zip(check_rows, loo_fits, strict=True)
    ]
    assert compute_relative_error(self_influence[check_rows], loo_losses - baseline_losses) < 0.03
    score_stds = np.array(
        [compute_decision_scores(model, X_test).std() for model in (full_fit, *loo_fits)]
    )
    assert compute_relative_error(std_deltas[check_rows], score_stds[1:] - score_stds[0]) < 0.03


@pytest.mark.parametrize("name", ["scaler, PCA", "TF-IDF", "selection"])
def test_smallest_flip_is_confirmed_by_pipeline_refit(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, X_test, _ = load_pipeline_dataset(dataset_name)
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    sorted_proba = np.sort(explainer.predict_proba(X_test))
    for row in np.argsort(sorted_proba[:, -1] - sorted_proba[:, -2])[:2]:
        flip = explainer.smallest_flip(X_test[[row]], max_fraction=0.3)
        assert flip.found
        refitted_prediction = refit_without_rows(pipeline, X, y, flip.rows).predict(X_test[[row]])
        assert refitted_prediction != explainer.predict(X_test[[row]])


def test_smallest_flip_tracks_coefficient_by_name_when_column_is_removed():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"site": rng.choice(list("bcd"), 80), "dose": rng.normal(size=80)})
    y = rng.normal(size=80) * 0.1 - 0.1 * X["dose"].to_numpy()
    # The only two rows of site "a" make the slope positive.
    X.loc[:1, "site"], X.loc[:1, "dose"], y[:2] = "a", [-5, 5], [-4, 4]
    encoder = make_column_transformer(
        (pp.OneHotEncoder(drop="first"), ["site"]), remainder="passthrough"
    )
    pipeline = make_pipeline(encoder, lm.Ridge())
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    flip = explainer.smallest_flip(coef="dose")
    assert flip.found
    assert (
        explainer.estimator_[-1].coef_[-1]
        > 0
        > refit_without_rows(pipeline, X, y, flip.rows)[-1].coef_[-1]
    )


def test_threaded_refits_preserve_warning_filters():
    pipeline, dataset_name = PIPELINE_CASES["scaler, PCA"]
    X, y, X_test, y_test = load_pipeline_dataset(dataset_name)
    explainer = InfluenceExplainer(pipeline, n_jobs=4).fit(X, y)
    filters = list(warnings.filters)
    with parallel_config(backend="threading"):
        result = explainer.verify(X_test, y_test, rows=np.arange(16), refit="pipeline")
    assert result.relative_error < 0.03
    assert warnings.filters == filters


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [120, 400])
def test_top_influences_finds_rows_acting_through_transformer_without_rule(row_count):
    X, y, X_test, y_test = load_pipeline_dataset("cancer", row_count)
    X, X_test = X[:, :4], X_test[:, :4]
    transformer = pp.QuantileTransformer(n_quantiles=50, output_distribution="normal")
    pipeline = make_pipeline(transformer, make_logistic_regression())
    top = InfluenceExplainer(pipeline).fit(X, y).top_influences(X_test, y_test, k=3, reduce="mean")
    candidate_rows = np.union1d(np.append(X.argmax(axis=0), X.argmin(axis=0)), top["position"])
    expected_deltas = compute_expected_changes(pipeline, X, y, X_test, y_test, candidate_rows).mean(
        axis=0
    )
    assert set(top["position"]) == set(candidate_rows[np.argsort(-np.abs(expected_deltas))[:3]])


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["linear kernel", "target"])
def test_loo_predict_refits_kernel_input_scaler_and_target_scaler(name, grouped):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, *_ = load_pipeline_dataset(dataset_name, 80)
    groups = np.arange(80) // (8 if grouped else 1)
    explainer = InfluenceExplainer(pipeline).fit(X, y, groups=groups if grouped else None)
    expected = cross_val_predict(pipeline, X, y, groups=groups, cv=LeaveOneGroupOut())
    baseline_predictions = explainer.predict(X)
    assert (
        compute_relative_error(
            explainer.loo_predict() - baseline_predictions, expected - baseline_predictions
        )
        < 0.01
    )
