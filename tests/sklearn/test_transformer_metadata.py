"""Transformers receive the weights and groups that scikit-learn routes, also in refits."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFECV, SelectFromModel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from skinfluence import InfluenceExplainer

rng = np.random.default_rng(0)
X, X_TEST = np.split(rng.normal(size=(65, 4)), [60])
# Column 0 predicts the rows of low weight, and column 1 the others.
WEIGHTS = np.where(np.arange(60) % 4, 0.02, 1.0)
y = np.where(WEIGHTS < 1, X[:, 0], X[:, 1]) + 0.1 * rng.normal(size=60)
GROUPS = rng.integers(0, 6, 60)
DROPPED_INDICES = np.arange(0, 60, 7)


class WeightedCenterer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None, importance=None):
        self.mean_ = np.average(X, axis=0, weights=importance)
        return self

    def transform(self, X):
        return np.tanh(X - self.mean_)


def make_selector():
    return SelectFromModel(Ridge().set_fit_request(sample_weight=True), max_features=1)


def make_group_selector():
    return RFECV(Ridge(), cv=GroupKFold(3))


CASES = {
    "weights": (make_selector, {"sample_weight": WEIGHTS}),
    "nested weights": (
        lambda: make_column_transformer((make_pipeline(make_selector()), [0, 1, 2])),
        {"sample_weight": WEIGHTS},
    ),
    "alias": (
        lambda: WeightedCenterer().set_fit_request(importance="sample_weight"),
        {"sample_weight": WEIGHTS},
    ),
    "groups": (make_group_selector, {"groups": GROUPS}),
}


@pytest.mark.parametrize("name", CASES)
def test_fit_and_refit_match_scikit_learn_under_routing(name):
    make_transformer, metadata = CASES[name]
    kept = np.delete(np.arange(len(y)), DROPPED_INDICES)
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(make_transformer(), Ridge().set_fit_request(sample_weight=True))
        try:
            before = clone(model).fit(X, y, **metadata).predict(X_TEST)
        except TypeError:
            pytest.skip("This scikit-learn version routes no metadata to a nested fit_transform.")
        kept_metadata = {key: values[kept] for key, values in metadata.items()}
        after = clone(model).fit(X[kept], y[kept], **kept_metadata).predict(X_TEST)
        explainer = InfluenceExplainer(model).fit(X, y, **metadata)
    assert_allclose(explainer.predict(X_TEST), before)
    assert_allclose(explainer.refit_without(DROPPED_INDICES).predict(X_TEST), after, atol=1e-7)


def test_groups_reach_a_selector_without_routing():
    if sklearn.__version__.startswith("1.6."):
        pytest.skip("This scikit-learn version routes no metadata to a nested fit_transform.")
    model = make_pipeline(make_group_selector(), Ridge())
    expected = clone(model).fit(X, y, rfecv__groups=GROUPS).predict(X_TEST)
    assert_allclose(InfluenceExplainer(model).fit(X, y, groups=GROUPS).predict(X_TEST), expected)


def test_weights_for_a_wrapped_final_model_skip_the_selector():
    selector = SelectFromModel(Ridge(), max_features=1)
    model = make_pipeline(selector, OneVsRestClassifier(LogisticRegression()))
    fitted = InfluenceExplainer(model).fit(X, y > 0, sample_weight=WEIGHTS).estimator_
    assert_array_equal(fitted[0].get_support(), clone(selector).fit(X, y > 0).get_support())
