"""`find_label_issues` on any model's predictions, and `CleanedModel` as an estimator."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import load_dataset, make_logistic_regression
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from skinfluence import CleanedModel, InfluenceExplainer, find_label_issues

X, TRUE_LABELS, X_TEST, Y_TEST = load_dataset("digits-700")
X, X_TEST, IS_WRONG = X / 16, X_TEST / 16, np.arange(700) % 7 == 0
GIVEN_LABELS = (TRUE_LABELS + IS_WRONG * np.random.default_rng(0).integers(1, 10, 700)) % 10
MODEL, FOREST = make_logistic_regression(max_iter=1000), RandomForestClassifier(50, random_state=0)
PROBA = cross_val_predict(FOREST, X, GIVEN_LABELS, method="predict_proba")


def test_find_label_issues_preserves_index_and_string_labels():
    class_names = np.array(list("abcdefghij"))
    y = pd.Series(class_names[GIVEN_LABELS], np.arange(700)[::-1])
    issues = find_label_issues(y, PROBA)
    explainer_issues = InfluenceExplainer(MODEL).fit(X, GIVEN_LABELS).label_issues()
    assert list(issues) == list(explainer_issues)
    assert_array_equal(issues.index, y.index[issues["position"]])
    assert f1_score(IS_WRONG, issues.sort_values("position")["is_issue"]) > 0.88
    random_noise_issues = find_label_issues(y, PROBA, noise="random")
    assert random_noise_issues["score"].sum() == pytest.approx(IS_WRONG.sum(), rel=0.25)
    reversed_columns = pd.DataFrame(PROBA, columns=class_names).iloc[:, ::-1]
    pd.testing.assert_frame_equal(find_label_issues(y, reversed_columns), issues)
    assert find_label_issues(y, PROBA, reviewed=y.iloc[:1])["score"].loc[699] == 0


def test_multilabel_probabilities_as_array_or_list_yield_equal_issues():
    rng = np.random.default_rng(0)
    true_labels = rng.integers(2, size=(500, 2))
    proba, y = (
        np.clip(0.1 + 0.8 * true_labels + rng.normal(0, 0.05, (500, 2)), 0, 1),
        true_labels.copy(),
    )
    y[:30, 1] ^= 1
    issues = find_label_issues(y, proba)
    assert set(issues.query("is_issue and suspect_label == 1").index) == set(range(30))
    proba_list = [np.column_stack([1 - column, column]) for column in proba.T]
    pd.testing.assert_frame_equal(find_label_issues(y, proba_list), issues)


@pytest.mark.parametrize(
    ("y", "predictions", "message"),
    [
        (GIVEN_LABELS, PROBA[:, :9], r"shape \(700, 9\).*10 distinct"),
        (GIVEN_LABELS, PROBA[:-1], "699 and 700 rows"),
        (GIVEN_LABELS, np.where(IS_WRONG[:, None], np.nan, PROBA), "predictions contains NaN"),
        (GIVEN_LABELS, PROBA * 2, "summing to 1"),
        (GIVEN_LABELS, PROBA.argmax(axis=1), "all the columns of predict_proba"),
        (GIVEN_LABELS.astype(str), GIVEN_LABELS.astype(str), "all the columns of predict_proba"),
        (GIVEN_LABELS, PROBA[:, ::-1], "another order"),
        (GIVEN_LABELS == 1, PROBA[:, 1], "all the columns of predict_proba"),
        (np.where(IS_WRONG, np.nan, GIVEN_LABELS), PROBA, "y has missing"),
    ],
)
def test_invalid_predictions_are_rejected(y, predictions, message):
    with pytest.raises(ValueError, match=message):
        find_label_issues(y, predictions)


@pytest.mark.slow
@parametrize_with_checks(
    [
        CleanedModel(lm.LogisticRegression()),
        CleanedModel(lm.Ridge(), strategy="relabel"),
        CleanedModel(DecisionTreeClassifier(max_depth=4, random_state=0), strategy="drop"),
    ]
)
def test_cleaned_model_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("strategy", ["weight", "drop", "relabel"])
def test_strategy_matches_manual_cleaning(strategy):
    weights = 1.0 + np.arange(700) % 2
    cleaned = CleanedModel(MODEL, strategy=strategy).fit(X, GIVEN_LABELS, sample_weight=weights)
    issues = cleaned.issues_.sort_index()
    is_kept = ~issues["is_issue"]
    fit_args = {
        "weight": (X, GIVEN_LABELS, weights * (1 - issues["score"])),
        "drop": (X[is_kept], GIVEN_LABELS[is_kept], weights[is_kept]),
        "relabel": (X, issues["suggested"], weights),
    }[strategy]
    proba = cleaned.predict_proba(X_TEST)
    assert_allclose(
        proba,
        make_logistic_regression(max_iter=1000).fit(*fit_args).predict_proba(X_TEST),
        atol=1e-4,
    )
    uncleaned = make_logistic_regression(max_iter=1000).fit(X, GIVEN_LABELS, weights)
    assert log_loss(Y_TEST, proba, labels=range(10)) < 0.8 * log_loss(
        Y_TEST, uncleaned.predict_proba(X_TEST), labels=range(10)
    )


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), make_logistic_regression(C=0.1)),
        make_pipeline(SelectKBest(k=40), MODEL),
        OneVsRestClassifier(MODEL),
        make_pipeline(StandardScaler(), SVC()),
    ],
    ids=["scaler", "selection", "one-vs-rest", "svc"],
)
@pytest.mark.filterwarnings("ignore:Features.*constant", "ignore::RuntimeWarning:sklearn")
def test_errors_are_flagged_with_pipelines_wrappers_and_nonlinear_models(model, routing):
    with config_context(enable_metadata_routing=routing):
        cleaned = CleanedModel(model).fit(X, GIVEN_LABELS)
    assert f1_score(IS_WRONG, cleaned.issues_.sort_index()["is_issue"]) > 0.8
    assert cleaned.score(X[IS_WRONG], GIVEN_LABELS[IS_WRONG]) < 0.1


def test_cleaned_model_works_inside_and_around_grid_search():
    grid = {"cleanedmodel__strategy": ["weight", "drop"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), CleanedModel(MODEL)), grid, cv=2)
    assert search.fit(X, GIVEN_LABELS).score(X_TEST, Y_TEST) > 0.85
    inner_search = GridSearchCV(MODEL, {"C": [0.1, 1]}, cv=GroupKFold(2))
    cleaned = CleanedModel(inner_search, strategy="drop").fit(
        X, GIVEN_LABELS, groups=np.arange(700) // 5
    )
    assert cleaned.score(X_TEST, Y_TEST) > 0.85


def test_drop_strategy_keeps_singleton_class():
    y = np.where(np.arange(700) == 3, 10, GIVEN_LABELS)
    assert 10 in CleanedModel(MODEL, strategy="drop").fit(X, y).classes_


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CleanedModel(MODEL, strategy="fix"), "strategy must be"),
        (CleanedModel(KNeighborsClassifier()), "no sample_weight.*'drop'"),
        (CleanedModel(FrozenEstimator(lm.Ridge().fit(X, GIVEN_LABELS))), "frozen"),
    ],
)
def test_invalid_cleaned_model_params_are_rejected(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, GIVEN_LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("has_mixed_dtypes", [False, True])
def test_duplicates_do_not_leak_labels_across_folds(has_mixed_dtypes):
    X_original = pd.DataFrame(X).astype({5: object}) if has_mixed_dtypes else X
    X_duplicated = pd.concat([X_original, X_original]) if has_mixed_dtypes else np.vstack([X, X])
    original_issues = (
        CleanedModel(FOREST, strategy="drop")
        .fit(X_original, GIVEN_LABELS)
        .issues_.sort_values("position")
    )
    duplicated_issues = (
        CleanedModel(FOREST, strategy="drop").fit(X_duplicated, np.tile(GIVEN_LABELS, 2)).issues_
    )
    assert f1_score(IS_WRONG, original_issues["is_issue"]) > 0.85
    assert_array_equal(
        duplicated_issues.sort_values("position")["score"], np.tile(original_issues["score"], 2)
    )
