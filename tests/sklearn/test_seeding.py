"""`random_state` makes an explainer reproducible, whatever its transformers draw."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from reference import load_dataset, make_logistic_regression
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectFromModel, SelectKBest, mutual_info_classif
from sklearn.kernel_approximation import RBFSampler
from sklearn.model_selection import KFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import TargetEncoder

from skinfluence import CleanedModel, InfluenceExplainer
from skinfluence._sklearn.seeding import set_random_state

X, y, X_TEST, _ = load_dataset("wine-scaled")
X, X_TEST = X.round(), X_TEST.round()
SELECTOR = SelectFromModel(RandomForestClassifier(3))
MODELS = {
    "selector": make_pipeline(SELECTOR, make_logistic_regression()),
    "in columns": make_pipeline(
        make_column_transformer((SELECTOR, slice(0, 13))), make_logistic_regression()
    ),
    "target encoder": make_pipeline(
        make_column_transformer((TargetEncoder(), [0, 1]), remainder="passthrough"),
        make_logistic_regression(),
    ),
    "mutual information": make_pipeline(
        SelectKBest(mutual_info_classif, k=5), make_logistic_regression()
    ),
    "search": RandomizedSearchCV(
        make_pipeline(SELECTOR, make_logistic_regression()),
        {"logisticregression__C": np.logspace(-2, 2, 50)},
        n_iter=2,
        cv=KFold(2, shuffle=True),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_random_state_makes_fit_and_label_issues_reproducible(name):
    first, second = (InfluenceExplainer(MODELS[name], random_state=1).fit(X, y) for _ in range(2))
    assert_array_equal(first.predict_proba(X_TEST), second.predict_proba(X_TEST))
    expected = first.label_issues()
    assert_frame_equal(first.label_issues(), expected)
    assert_frame_equal(second.label_issues(), expected)
    assert SELECTOR.estimator.random_state is None


def test_label_issues_repeat_without_random_state():
    explainer = InfluenceExplainer(MODELS["in columns"]).fit(X, y)
    assert_frame_equal(explainer.label_issues(), explainer.label_issues())


def test_cleaned_model_scores_repeat_with_unseeded_forest():
    cleaned = CleanedModel(RandomForestClassifier(10))
    assert_frame_equal(cleaned.fit(X, y).issues_, cleaned.fit(X, y).issues_)


def test_transformers_get_distinct_seeds_and_keep_given_ones():
    union = make_union(RBFSampler(), RBFSampler(), RBFSampler(random_state=7))
    fitted = InfluenceExplainer(
        make_pipeline(union, make_logistic_regression()), random_state=0
    ).fit(X, y)
    seeds = [sampler.random_state for _, sampler in fitted.estimator_[0].transformer_list]
    assert len(set(seeds)) == 3 and seeds[2] == 7
    assert fitted.estimator_[-1].random_state is None


@pytest.mark.parametrize("target_type", ["auto", "continuous"])
def test_target_encoder_shuffles_with_cv_none(target_type):
    if TargetEncoder().random_state is None:
        pytest.skip("This scikit-learn version requires an integer cv.")
    actual, expected = (
        set_random_state(TargetEncoder(cv=cv, target_type=target_type), y, 0).fit_transform(X, y)
        for cv in (None, 5)
    )
    assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "transformer",
    [
        MiniBatchDictionaryLearning(20, shuffle=False, max_iter=1),
        SelectKBest(partial(mutual_info_classif, n_neighbors=2), k=5),
    ],
    ids=["shuffle=False", "partial"],
)
def test_seeded_transformer_repeats_its_fit(transformer):
    first, second = (set_random_state(clone(transformer), y, 0).fit(X, y) for _ in range(2))
    attribute = "scores_" if hasattr(first, "scores_") else "components_"
    assert_array_equal(getattr(first, attribute), getattr(second, attribute))
