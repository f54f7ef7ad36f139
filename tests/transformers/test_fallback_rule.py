"""Transformers without a rule: refits measure their effect, and stateless ones are not rerun."""

import warnings

import numpy as np
import pandas as pd
import pytest
from pipelines import (
    build_pipeline,
    compute_expected_changes,
    load_pipeline_dataset,
    make_median_imputer,
)
from reference import compute_relative_error, make_logistic_regression
from refit_checks import (
    EXACT_TOLERANCE,
    PER_ROW_TOLERANCE,
    check_removal_influence,
    compute_perturbed_loss_changes,
)
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget


class TanhScaler(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.mean_ = np.mean(X, axis=0)
        self.std_ = np.std(X, axis=0)
        return self

    def transform(self, X):
        return np.tanh((X - self.mean_) / self.std_)


TRANSFORMERS_WITHOUT_RULE = {
    "quantiletransformer": pp.QuantileTransformer(n_quantiles=20),
    "tanhscaler": TanhScaler(),
}


@pytest.mark.parametrize("name", TRANSFORMERS_WITHOUT_RULE)
def test_reported_error_covers_transformer_without_rule(name):
    problem = (
        build_pipeline(TRANSFORMERS_WITHOUT_RULE[name], lm.Ridge(10)),
        *load_pipeline_dataset("diabetes", 80),
    )
    explainer = InfluenceExplainer(problem[0]).fit(*problem[1:3])
    actual_error = compute_relative_error(
        explainer.explain(*problem[3:]), compute_expected_changes(*problem, range(80))
    )
    assert actual_error < 0.05
    assert actual_error < 2 * explainer.error_ + 1e-3


@pytest.mark.parametrize("name", TRANSFORMERS_WITHOUT_RULE)
def test_budget_exceeded_warning_names_transformer(name, monkeypatch):
    monkeypatch.setattr(
        Budget,
        "get_max_pipeline_refit_flops",
        lambda self, refit_cost, is_cost_known: 20 * refit_cost,
    )
    monkeypatch.setattr(
        Budget, "get_pipeline_flops_to_target", lambda self, refit_cost: 20 * refit_cost
    )
    monkeypatch.setattr(Budget, "pipeline_flops_beyond_target", 0.0)
    problem = (
        build_pipeline(TRANSFORMERS_WITHOUT_RULE[name], PCA(3), lm.Ridge(10)),
        *load_pipeline_dataset("diabetes", 80),
    )
    explainer = InfluenceExplainer(problem[0]).fit(*problem[1:3])
    with pytest.warns(ConvergenceWarning, match=f"'{name}'.*FrozenEstimator"):
        scores = explainer.explain(*problem[3:])
    actual_error = compute_relative_error(scores, compute_expected_changes(*problem, range(80)))
    assert actual_error / 2 < explainer.error_ < 2 * actual_error

    frozen = FrozenEstimator(explainer.estimator_[:-1])
    with warnings.catch_warnings(action="error"):
        InfluenceExplainer(build_pipeline(frozen, lm.Ridge(10))).fit(*problem[1:3]).explain(
            *problem[3:]
        )


TRANSFORMED_ROW_COUNTS = []


def compute_embedding(X):
    TRANSFORMED_ROW_COUNTS.append(len(X))
    return np.arcsinh(30 * np.asarray(X))


class StatelessEmbedder(TransformerMixin, BaseEstimator):
    def __sklearn_is_fitted__(self):
        return True

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return compute_embedding(X)


class PretrainedEmbedder(StatelessEmbedder):
    def fit(self, X, y=None):
        self.layers_ = np.eye(3)
        return self


class FeatureCountingEmbedder(StatelessEmbedder):
    def fit(self, X, y=None):
        self.n_features_in_ = X.shape[1]
        return self


class FitTransformEmbedder(StatelessEmbedder):
    def fit_transform(self, X, y=None):
        return self.fit(X, y).transform(X)


class DuckTypedEmbedder:
    def get_params(self, deep=True):
        return {}

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return compute_embedding(X)


STATELESS_TRANSFORMERS = [
    pp.FunctionTransformer(compute_embedding),
    StatelessEmbedder(),
    PretrainedEmbedder(),
    FeatureCountingEmbedder(),
    FitTransformEmbedder(),
    DuckTypedEmbedder(),
]
TRANSFORMER_LAYOUTS = {
    "first": lambda transformer: [transformer, make_median_imputer(), PCA(4)],
    "in FeatureUnion": lambda transformer: [
        FeatureUnion([("embedder", transformer), ("imputer", make_median_imputer())]),
        make_median_imputer(),
    ],
    "in ColumnTransformer": lambda transformer: [
        ColumnTransformer([("embedder", transformer, [2, 3])], remainder=make_median_imputer()),
        make_median_imputer(),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transformer", "layout"),
    [(transformer, "first") for transformer in STATELESS_TRANSFORMERS]
    + [
        (STATELESS_TRANSFORMERS[0], "in FeatureUnion"),
        (StatelessEmbedder(), "in ColumnTransformer"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_stateless_transformer_transforms_training_rows_once(transformer, layout):
    X, y, X_test, y_test = load_pipeline_dataset("diabetes-gaps", 60)
    pipeline = build_pipeline(*TRANSFORMER_LAYOUTS[layout](transformer), lm.Ridge())
    TRANSFORMED_ROW_COUNTS.clear()
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    explainer.explain(X_test, y_test)
    explainer.top_influences(X_test, y_test, k=3)
    explainer.explain_additions(X_test, y_test, X_test[:3], y_test[:3])
    explainer.explain_relabel(X_test, y_test, [0], [3.0])
    explainer.verify(X_test, y_test, rows=[0, 1])
    explainer.refit_without([0, 1])
    explainer.loo_predict()
    explainer.self_influence()
    actual_groups = explainer.explain_groups(X_test, y_test, [np.arange(9)])
    assert [row_count for row_count in TRANSFORMED_ROW_COUNTS if row_count > len(y_test)] == [60]
    assert (
        compute_relative_error(
            actual_groups, compute_expected_changes(pipeline, X, y, X_test, y_test, [np.arange(9)])
        )
        < 1e-5
    )


def test_stateless_transformer_after_refitted_transformer_matches_refits():
    check_removal_influence(
        build_pipeline(make_median_imputer(), PCA(5), StatelessEmbedder(), lm.Ridge()),
        *load_pipeline_dataset("diabetes-gaps"),
    )


class InPlaceStateTransformer(TransformerMixin, BaseEstimator):
    """Stores its fitted state by mutating a container that exists before ``fit``."""

    def __init__(self):
        self.state = {}

    def __sklearn_is_fitted__(self):
        return bool(self.state)

    def fit(self, X, y=None):
        self.state["mean"] = np.mean(X, axis=0)
        return self

    def transform(self, X):
        return np.abs(X - self.state["mean"])


class MeanEncoder(TransformerMixin, BaseEstimator):
    """Aligns y with X on the pandas index, as the target encoders of other libraries do."""

    def fit(self, X, y):
        y = y if isinstance(y, pd.Series) else pd.Series(y, X.index)
        self.prior_ = y.mean()
        self.means_ = y.groupby(X["id"]).mean()
        return self

    def transform(self, X):
        return X["id"].map(self.means_).fillna(self.prior_).to_frame()


def test_transformer_that_mutates_state_in_place_is_refitted():
    explainer = check_removal_influence(
        build_pipeline(InPlaceStateTransformer(), lm.Ridge(0.01)),
        *load_pipeline_dataset("diabetes", 60),
    )
    assert not explainer.fixed_steps_


def make_random_label_dataset():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": rng.integers(40, size=100).astype(str)}, rng.permutation(100) + 7)
    return X, pd.Series(rng.integers(2, size=100), X.index)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("as_series", [False, True])
def test_loo_predict_rejects_label_leaking_index_aligned_encoder(frozen, as_series):
    X, y = make_random_label_dataset()
    y = y if as_series else y.to_numpy()
    pipeline = build_pipeline(MeanEncoder(), make_logistic_regression(tol=1e-10))
    pipeline = FrozenEstimator(pipeline.fit(X, y)) if frozen else pipeline
    with pytest.raises(ValueError, match="label"):
        InfluenceExplainer(pipeline).fit(X, y).loo_predict()


def test_index_aligned_encoder_matches_refits_for_every_edit():
    X, y = make_random_label_dataset()
    X_test, y_test = X[:20], 1.0 - y[:20].to_numpy()
    pipeline = build_pipeline(MeanEncoder(), lm.Ridge())
    explainer = InfluenceExplainer(pipeline).fit(X, 1.0 * y)
    y = 1.0 * y.to_numpy()
    check_removal_influence(pipeline, X, y, X_test, y_test, explainer=explainer)

    X_default_index = X.reset_index(drop=True)
    extended_dataset = pd.concat([X, X_test], ignore_index=True), np.append(y, y_test)
    relabeled_dataset = X_default_index, np.append(5, y[1:])
    expected = compute_perturbed_loss_changes(
        pipeline, X_default_index, y, X_test, y_test, [extended_dataset, relabeled_dataset]
    )
    actual_batch = explainer.explain_additions(
        X_test, y_test, X_test, y_test, groups=[np.arange(20)]
    )
    assert compute_relative_error(actual_batch, expected[:, :1]) < EXACT_TOLERANCE
    assert (
        compute_relative_error(
            explainer.explain_relabel(X_test, y_test, [0], [5.0]), expected[:, 1:]
        )
        < PER_ROW_TOLERANCE
    )
