"""CatBoost models with categorical features, and LightGBM's linear trees."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from skinfluence import CleanedModel, InfluenceExplainer, LeafEncoder, find_label_issues

rng = np.random.default_rng(0)
X = pd.DataFrame({"value": rng.normal(size=90), "colour": rng.choice(["red", "blue", "tan"], 90)})
true_y = np.where(X["value"] + (X["colour"] == "red") > 0.3, "yes", "no")
wrong_rows = np.argsort(X["value"].to_numpy())[:2]
y = np.where(np.isin(np.arange(90), wrong_rows), "yes", true_y)


def make_catboost():
    return pytest.importorskip("catboost").CatBoostClassifier(
        iterations=8,
        learning_rate=0.5,
        depth=2,
        cat_features=["colour"],
        class_weights={"no": 1, "yes": 1},
        random_seed=0,
        thread_count=1,
        verbose=0,
        allow_writing_files=False,
    )


def test_leaves_match_calc_leaf_indexes():
    trees = make_catboost().fit(X, y)
    expected = OneHotEncoder().fit_transform(trees.calc_leaf_indexes(X)).toarray()
    for encoder in (LeafEncoder(FrozenEstimator(trees)), clone(LeafEncoder(make_catboost()))):
        assert_array_equal(encoder.fit(X, y).transform(X).toarray(), expected)
        assert_array_equal(encoder.transform(X[:1]).toarray(), expected[:1])
    with pytest.raises(ValueError, match="same order"):
        encoder.transform(X[["colour", "value"]])


def test_frozen_catboost_stays_frozen_in_explainer():
    trees = make_catboost().fit(X[:50], y[:50])
    surrogate = make_pipeline(LeafEncoder(FrozenEstimator(trees)), LogisticRegression())
    for method in ("auto", "refit"):
        encoder = InfluenceExplainer(surrogate, method=method).fit(X, y).estimator_[0]
        assert_array_equal(encoder.estimator_.predict_proba(X), trees.predict_proba(X))


def test_surrogate_flip_is_confirmed_on_catboost():
    trees = make_catboost().fit(X, y)
    surrogate = make_pipeline(LeafEncoder(FrozenEstimator(trees)), LogisticRegression(C=0.1))
    row = X.iloc[[np.abs(trees.predict_proba(X)[:, 0] - 0.5).argmin()]]
    result = InfluenceExplainer(surrogate).fit(X, y).smallest_flip(row)
    refitted = make_catboost().fit(X.drop(result.rows), np.delete(y, result.rows))
    assert result.found and refitted.predict(row) != trees.predict(row)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_cleaned_model_fits_categorical_features(in_pipeline):
    model = make_catboost()
    estimator = make_pipeline(FunctionTransformer(), model) if in_pipeline else model
    reviewed = pd.Series("no", wrong_rows)
    cleaned = clone(CleanedModel(estimator, strategy="relabel")).fit(X, y, reviewed=reviewed)
    assert not model.is_fitted()
    assert_array_equal(cleaned.issues_["suggested"].sort_index(), true_y)
    assert_allclose(cleaned.predict_proba(X), make_catboost().fit(X, true_y).predict_proba(X))


def test_wrong_labels_are_found_from_catboost_predictions():
    probabilities = np.empty((90, 2))
    for fold in range(3):
        is_test = np.arange(90) % 3 == fold
        trees = make_catboost().fit(X[~is_test], y[~is_test])
        probabilities[is_test] = trees.predict_proba(X[is_test])
    explainer = InfluenceExplainer(make_catboost(), method="refit").fit(X, y)
    for issues in (find_label_issues(y, probabilities), explainer.label_issues()):
        assert set(wrong_rows) <= set(issues["position"][:5])


def test_frozen_catboost_is_refitted_with_categorical_features_of_its_fit():
    params = make_catboost().get_params()
    cat_features = params.pop("cat_features")
    trees = type(make_catboost())(**params).fit(X, y, cat_features=cat_features)
    explainer = InfluenceExplainer(FrozenEstimator(trees), method="refit").fit(X, y)
    expected = make_catboost().fit(X[2:], y[2:]).predict_proba(X) - trees.predict_proba(X)
    assert_allclose(explainer.explain_prediction(X, groups=[[0, 1]])[:, 0], expected)


@pytest.mark.parametrize("params", [{"linear_tree": True}, {"linear_trees": "true"}])
def test_lightgbm_linear_trees_are_refused(params):
    model = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=2, verbose=-1, **params)
    rows, targets = X[["value"]], X["value"]
    for estimator in (model, FrozenEstimator(clone(model).fit(rows, targets))):
        with pytest.raises(ValueError, match="linear model in each leaf"):
            LeafEncoder(estimator).fit(rows, targets)
