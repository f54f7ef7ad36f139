"""Returned estimators are plain scikit-learn objects that unpickle without skinfluence."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pipelines import PIPELINE_CASES, load_pipeline_dataset
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from skinfluence import InfluenceExplainer


def make_column_transformer(remainder, columns=(0, 1)):
    return ColumnTransformer([("scaler", MinMaxScaler(), list(columns))], remainder=remainder)


TRANSFORMERS = {
    "single": make_column_transformer(StandardScaler()),
    "pipeline": make_column_transformer(make_pipeline(SimpleImputer(), StandardScaler())),
    "nested": make_column_transformer(make_column_transformer(StandardScaler())),
    "in union": FeatureUnion([("columns", make_column_transformer(StandardScaler()))]),
    "no remaining column": make_column_transformer(StandardScaler(), range(10)),
}


@pytest.mark.parametrize("in_search", [False, True])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_remainder_leaves_no_proxy_or_label_in_pickle(name, in_search):
    X, y, X_test, _ = load_pipeline_dataset("diabetes")
    y = y + np.pi
    pipeline = make_pipeline(TRANSFORMERS[name], Ridge())
    model = GridSearchCV(pipeline, {"ridge__alpha": [1.0]}, cv=2) if in_search else pipeline
    explainer = InfluenceExplainer(model).fit(X, y)
    for first_row, fitted in enumerate([explainer.estimator_, explainer.refit_without([0])]):
        pickled = pickle.dumps(fitted)
        assert b"skinfluence" not in pickled
        assert y[5].tobytes() not in pickled
        expected = clone(pipeline).fit(X[first_row:], y[first_row:]).predict(X_test)
        assert_allclose(pickle.loads(pickled).predict(X_test), expected)


@pytest.mark.parametrize("name", PIPELINE_CASES)
def test_pipeline_pickles_do_not_need_skinfluence(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    explainer = InfluenceExplainer(pipeline).fit(*load_pipeline_dataset(dataset_name)[:2])
    assert b"skinfluence" not in pickle.dumps([explainer.estimator_, explainer.refit_without([0])])
