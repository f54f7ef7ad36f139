"""Pipeline transformers and searches: label leakage, frozen fits, and agreement with refits."""

import numpy as np
import optuna
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from optuna_integration import OptunaSearchCV
from reference import (
    compute_pipeline_loss_changes,
    compute_refit_loss_changes,
    compute_relative_error,
    load_dataset,
    load_docstring_corpus,
    make_logistic_regression,
    make_sample_weights,
)
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.decomposition import NMF, PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder
from skopt import BayesSearchCV

from skinfluence import InfluenceExplainer


class OptionallySupervisedTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.weights_ = np.ones(X.shape[1]) if y is None else X.T @ (y - np.mean(y))
        return self

    def transform(self, X):
        return X * self.weights_


@pytest.mark.parametrize(
    "transformer",
    [SelectKBest(), SelectFromModel(lm.Ridge()), OptionallySupervisedTransformer()],
    ids=repr,
)
def test_loo_predict_raises_for_supervised_transformer(transformer):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 200)), rng.integers(0, 2, 60)
    explainer = InfluenceExplainer(make_pipeline(transformer, make_logistic_regression())).fit(X, y)
    with pytest.raises(ValueError, match="would leak.*cross_val_predict"):
        explainer.loo_predict()
    assert explainer.label_issues(influence=True)["loo_loss"].isna().all()
    assert explainer.explain(X, y).shape == (60, 60)
    frozen_transformer = FrozenEstimator(clone(transformer).fit(X[::-1], y))
    for leak_free_transformer in (
        frozen_transformer,
        PCA(5, svd_solver="randomized", iterated_power=0),
    ):
        loo_predictions = (
            InfluenceExplainer(make_pipeline(leak_free_transformer, make_logistic_regression()))
            .fit(X, y)
            .loo_predict()
        )
        assert np.mean(loo_predictions == y) < 0.7


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "transformer",
    [PCA(20, svd_solver="randomized", iterated_power=1, random_state=0), NMF(8, random_state=0)],
    ids=["PCA", "NMF"],
)
def test_frozen_pipeline_reconstructs_fit_transform_outputs(transformer):
    X, y, X_test, y_test = load_dataset("digits-300")
    pipeline = make_pipeline(transformer, lm.Ridge()).fit(X, y)
    training_outputs = clone(transformer).fit_transform(X)
    assert compute_relative_error(transformer.transform(X), training_outputs) > 1e-4
    explainer = InfluenceExplainer(FrozenEstimator(pipeline)).fit(X, y)
    groups = [[0], [1], [2]]
    expected = compute_pipeline_loss_changes(pipeline, X, y, X_test, y_test, groups)
    assert compute_relative_error(explainer.explain_groups(X_test, y_test, groups), expected) < 1e-6


def test_irreproducible_frozen_transformer_is_named_in_error():
    X, y, _, _ = load_dataset("digits-300")
    pipeline = make_pipeline(PCA(20, svd_solver="randomized", iterated_power=1), lm.Ridge()).fit(
        X, y
    )
    with pytest.raises(
        ValueError, match="PCA transforms its training rows.*without FrozenEstimator"
    ):
        InfluenceExplainer(FrozenEstimator(pipeline)).fit(X, y)


def test_frozen_target_encoder_is_supported_in_frozen_pipeline():
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 6, (100, 2)), rng.normal(size=100)
    encoder = FrozenEstimator(TargetEncoder().fit(X[:50], X[:50, 0] + y[:50]))
    pipeline = make_pipeline(encoder, lm.Ridge())
    frozen = InfluenceExplainer(FrozenEstimator(clone(pipeline).fit(X, y))).fit(X, y)
    assert_allclose(
        frozen.self_influence(), InfluenceExplainer(pipeline).fit(X, y).self_influence()
    )


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("n_jobs", [None, 2])
def test_verify_with_pipeline_refit_matches_sklearn_refits(frozen, n_jobs):
    X, y, X_test, y_test = load_dataset("cancer")
    pipeline = make_pipeline(StandardScaler(), PCA(3), make_logistic_regression())
    estimator = FrozenEstimator(clone(pipeline).fit(X, y)) if frozen else pipeline
    explainer = InfluenceExplainer(estimator, n_jobs=n_jobs).fit(X, y)
    result = explainer.verify(X_test, y_test, rows=range(6), refit="pipeline")
    assert (
        compute_relative_error(
            result.actual, compute_pipeline_loss_changes(pipeline, X, y, X_test, y_test, range(6))
        )
        < 1e-4
    )
    assert result.relative_error < 0.03
    assert (
        compute_relative_error(
            explainer.verify(X_test, y_test, rows=range(6)).actual, result.actual
        )
        < 1e-4
    )
    with pytest.raises(ValueError, match="refit must be"):
        explainer.verify(X_test, y_test, refit="all")


def test_transformer_that_drops_rows_raises():
    X, y, X_test, _ = load_dataset("diabetes")
    row_dropper = FunctionTransformer(lambda rows: rows[~np.isnan(rows).any(axis=1)])
    explainer = InfluenceExplainer(make_pipeline(row_dropper, lm.Ridge())).fit(X, y)
    with pytest.raises(ValueError, match="turned 20 rows into 19"):
        explainer.top_influences(np.where(np.arange(20)[:, None] == 3, np.nan, X_test))


def test_series_is_accepted_as_pipeline_input():
    texts, subjects = load_docstring_corpus()
    colours = pd.Series(np.resize(["red", "green", "blue"], 90), name="colour")
    for X, y, transformers in [
        (pd.Series(texts[:90], name="text"), subjects[:90], [TfidfVectorizer()]),
        (colours, np.arange(90) % 2, [FunctionTransformer(pd.Series.to_frame), OneHotEncoder()]),
    ]:
        explainer = InfluenceExplainer(
            make_pipeline(*transformers, make_logistic_regression())
        ).fit(X, y)
        assert explainer.verify(X[:5], y[:5], rows=[0, 1], refit="pipeline").predicted.shape == (
            5,
            2,
        )
        assert explainer.explain(X[:5], y[:5]).shape == (5, 90)


@pytest.mark.filterwarnings("ignore")
def test_third_party_searches_and_exhausted_cv_generators_match_refits():
    X, y, X_test, y_test = load_dataset("diabetes")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    alphas = optuna.distributions.FloatDistribution(0.1, 1)
    for estimator in [
        OptunaSearchCV(lm.Ridge(), {"alpha": alphas}, n_trials=2, random_state=0),
        BayesSearchCV(lm.Ridge(), {"alpha": (0.1, 1.0)}, n_iter=2, random_state=0),
        FrozenEstimator(GridSearchCV(lm.Ridge(), {"alpha": [0.3]}, cv=KFold().split(X)).fit(X, y)),
        FrozenEstimator(lm.LassoCV(cv=KFold().split(X)).fit(X, y)),
    ]:
        explainer = InfluenceExplainer(estimator).fit(X, y)
        fitted = explainer.estimator_
        model = (
            fitted.best_estimator_
            if hasattr(fitted, "best_estimator_")
            else lm.Lasso(fitted.alpha_)
        )
        assert (
            compute_relative_error(
                explainer.explain(X_test, y_test)[:, :5],
                compute_refit_loss_changes(model, X, y, X_test, y_test, range(5)),
            )
            < 0.01
        )


def test_weighted_outer_search_scores_explainer_wrapping_inner_search():
    X, y, _, _ = load_dataset("diabetes")
    inner_search, weights = GridSearchCV(lm.Ridge(), {"alpha": [0.1]}), make_sample_weights(y)
    outer_search, reference_search = (
        GridSearchCV(estimator, {}, error_score="raise").fit(X, y, sample_weight=weights)
        for estimator in (InfluenceExplainer(inner_search), lm.Ridge(0.1))
    )
    assert outer_search.best_score_ == pytest.approx(reference_search.best_score_)


@pytest.mark.parametrize("routed", [False, True])
def test_groups_reach_search_splitter(routed):
    X, y, _, _ = load_dataset("diabetes")
    search, groups = (
        GridSearchCV(lm.Ridge(), {"alpha": [0.1]}, cv=GroupKFold(3)),
        np.arange(len(y)) % 7,
    )
    expected = cross_val_score(lm.Ridge(0.1), X, y, groups=groups, cv=GroupKFold(3)).mean()
    with config_context(enable_metadata_routing=routed):
        explainer = InfluenceExplainer(search).fit(X, y, groups=groups)
        # An outer search passes groups only to its splitter, unless the explainer requests them.
        outer_search = GridSearchCV(InfluenceExplainer(lm.Ridge(0.1)), {}, cv=GroupKFold(3)).fit(
            X, y, groups=groups
        )
    assert explainer.estimator_.best_score_ == pytest.approx(expected) == outer_search.best_score_


def test_predict_log_proba_matches_estimator():
    X, y, _, _ = load_dataset("wine-scaled")
    assert_allclose(
        InfluenceExplainer(make_logistic_regression()).fit(X, y).predict_log_proba(X),
        make_logistic_regression().fit(X, y).predict_log_proba(X),
    )
