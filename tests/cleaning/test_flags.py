"""The flag count follows the noise rate, and a weak model raises a warning."""

import warnings

import numpy as np
import pytest
from reference import load_dataset, make_logistic_regression
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

from skinfluence import CleanedModel, InfluenceExplainer, ReviewWidget, find_label_issues

MODEL = make_logistic_regression(max_iter=500)
WEAK_MODEL_PATTERN = "barely predicts y.*few flags do not show"


def compute_flags(X, y, model=MODEL):
    return InfluenceExplainer(model).fit(X, y).label_issues().sort_index()["is_issue"].to_numpy()


@pytest.mark.filterwarnings("ignore:The model barely predicts")
@pytest.mark.parametrize("seed", range(4))
def test_flag_count_follows_noise_rate(seed):
    X, true_labels = make_classification(
        600, 8, n_informative=5, n_classes=3, n_clusters_per_class=1, class_sep=2, flip_y=0,
        random_state=0,
    )  # fmt: skip
    for noise_rate in (0.1, 0.2, 0.3, 0.35, 0.4, 0.45):
        rng = np.random.default_rng(seed)
        is_wrong = rng.random(600) < noise_rate
        is_flagged = compute_flags(
            X, np.where(is_wrong, (true_labels + rng.integers(1, 3, 600)) % 3, true_labels)
        )
        assert is_flagged.sum() == pytest.approx(is_wrong.sum(), rel=0.3)
        assert f1_score(is_wrong, is_flagged) > 0.75


@pytest.mark.parametrize("class_count", [2, 10, 40])
def test_model_at_chance_warns_and_flags_few_rows(class_count):
    rng = np.random.default_rng(class_count)
    X, y = rng.normal(size=(1200, 5)), rng.integers(class_count, size=1200)
    with pytest.warns(UserWarning, match=WEAK_MODEL_PATTERN):
        assert compute_flags(X, y).mean() < 0.1


def test_every_interface_reports_weak_model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = 0.3 * X[:, 0] + rng.logistic(size=2000) > 0
    proba = cross_val_predict(MODEL, X, y, method="predict_proba")
    with pytest.warns(UserWarning, match=WEAK_MODEL_PATTERN) as records:
        find_label_issues(y, proba)
    assert records[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        cleaned = CleanedModel(MODEL).fit(X, y)
    with pytest.warns(UserWarning, match=WEAK_MODEL_PATTERN):
        assert not cleaned.issues_["is_issue"].any()
    with pytest.warns(UserWarning, match=WEAK_MODEL_PATTERN):
        ReviewWidget.from_predictions(y, proba, X)


@pytest.mark.filterwarnings("error")
def test_strong_model_does_not_warn():
    assert compute_flags(*load_dataset("cancer-scaled")[:2]).mean() < 0.05


@pytest.mark.filterwarnings("ignore:The model barely predicts")
@pytest.mark.parametrize("label_count", [3, 10, 30])
def test_clean_multilabel_data_gets_few_flags(label_count):
    X, Y = make_multilabel_classification(2000, 20, n_classes=label_count, random_state=2)
    assert compute_flags(X, Y, OneVsRestClassifier(MODEL)).mean() < 0.2


def test_nonlinear_boundary_is_not_treated_as_one_sided_noise():
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.5
    X = np.where(y, rng.normal(1, 0.6, 3000), rng.normal(0, 1.5, 3000))[:, None]
    expected = make_logistic_regression().fit(X, y).predict_proba(X)[:, 1].mean()
    actual = CleanedModel(MODEL).fit(X, y).predict_proba(X)[:, 1].mean()
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_single_reviewed_row_barely_changes_expected_error_count(seed):
    X, y = make_classification(800, 8, class_sep=0.8, flip_y=0.3, random_state=seed)
    explainer = InfluenceExplainer(MODEL).fit(X, y)
    issues_before = explainer.label_issues()
    row_index = issues_before["position"].iloc[0]
    for label in (0, 1):
        issues_after = explainer.label_issues({row_index: label})
        assert issues_after["score"].sum() == pytest.approx(issues_before["score"].sum(), rel=0.05)
