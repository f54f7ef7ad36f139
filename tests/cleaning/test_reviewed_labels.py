"""Reviewed labels that name a new class, and reviewed rows that have copies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import load_dataset, make_logistic_regression
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

from skinfluence import CleanedModel, InfluenceExplainer, find_label_issues

MODEL = make_logistic_regression(max_iter=1000)
X, CLASS_INDICES, _, _ = load_dataset("wine-scaled")
CLASS_NAMES = np.array(["cat", "type 1", "negative"])


@pytest.mark.parametrize("model", [MODEL, RandomForestClassifier(30, random_state=0)], ids=repr)
@pytest.mark.parametrize(
    "class_names", [np.arange(3) * 5, np.array(["a", "bb", "a longer name"])], ids=str
)
def test_new_class_is_learnt_for_unreviewed_rows(class_names, model):
    true_labels, given_labels = (
        class_names[CLASS_INDICES],
        class_names[np.minimum(CLASS_INDICES, 1)].tolist(),
    )
    reviewed = pd.Series(true_labels[:40]).reindex(range(len(X)))
    cleaned = CleanedModel(model).fit(X, given_labels, reviewed=reviewed)
    labels_after_review = np.append(true_labels[:40], given_labels[40:])
    assert set(cleaned.classes_) == set(class_names)
    assert (
        cleaned.score(X, true_labels)
        > model.fit(X, labels_after_review).score(X, true_labels) + 0.1
    )


def test_tables_suggest_new_class():
    given_labels = np.minimum(CLASS_INDICES, 1)
    proba = cross_val_predict(MODEL, X, given_labels, method="predict_proba")
    reviewed = pd.Series(CLASS_INDICES[:40])
    explainer = InfluenceExplainer(MODEL).fit(X, given_labels)
    for noise in ("any", "random"):
        for issues in (
            explainer.label_issues(reviewed, noise=noise),
            find_label_issues(given_labels, proba, reviewed=reviewed, noise=noise),
        ):
            assert_array_equal(issues.sort_index()["suggested"][:40], CLASS_INDICES[:40])


@pytest.mark.parametrize(
    "label", ["Cat", "cat ", "cta", "cats", "Type_1", "negtive", "neagtvie", "neg"]
)
def test_misspelled_class_is_rejected(label):
    with pytest.raises(ValueError, match=f"unseen label {label!r}.*misspelling of"):
        CleanedModel(MODEL).fit(X, CLASS_NAMES[CLASS_INDICES], reviewed={0: label})


@pytest.mark.parametrize("label", ["dog", "type 2", "positive", "non-negative"])
def test_distinct_name_is_new_class(label):
    assert (
        label
        in CleanedModel(MODEL).fit(X, CLASS_NAMES[CLASS_INDICES], reviewed={0: label}).classes_
    )


@pytest.mark.parametrize(
    ("class_names", "label"),
    [(["grade_A", "grade_B", "fail"], "grade_C"), (["relevant", "spam", "other"], "irrelevant")],
)
def test_series_member_or_negation_is_new_class(class_names, label):
    y = np.array(class_names)[CLASS_INDICES]
    assert label in CleanedModel(MODEL).fit(X, y, reviewed={0: label}).classes_


@pytest.mark.parametrize("label", ["?", "??", "-", "", "unsure", "Not sure", "N/A", "nan"])
def test_placeholder_is_not_new_class(label):
    with pytest.raises(ValueError, match="placeholder.*pass None"):
        CleanedModel(MODEL).fit(X, CLASS_NAMES[CLASS_INDICES], reviewed={0: label})


@pytest.mark.parametrize(
    ("y", "label"),
    [(CLASS_INDICES, "1"), (CLASS_NAMES[CLASS_INDICES], 1), (CLASS_NAMES[CLASS_INDICES], " ")],
)
def test_label_of_other_type_is_rejected(y, label):
    with pytest.raises(ValueError, match="unseen label"):
        CleanedModel(MODEL).fit(X, y, reviewed={0: label})


@pytest.mark.parametrize("model", [MODEL, RandomForestClassifier(10, random_state=0)], ids=repr)
def test_reviewed_label_applies_to_copies_in_same_group(model):
    # The last three rows copy row 0. The last one is in another group, and its label is 1 too.
    X_copied = np.vstack([X, X[[0, 0, 0]]])
    y = np.append(np.append(1, CLASS_INDICES[1:]), [1, 1, 1])
    groups = np.append(np.arange(len(X)) // 4, [0, 0, 1])
    issues = CleanedModel(model).fit(X_copied, y, groups=groups, reviewed={0: 2}).issues_
    issues = issues.sort_index().iloc[[0, -3, -2, -1]]
    assert issues["suggested"].tolist()[:3] == [2, 2, 2]
    assert (issues["score"] == 1).tolist() == [True, True, True, False]


@pytest.mark.parametrize(("noise", "expected"), [("any", True), ("random", False)])
def test_correction_propagates_to_conflicting_copy_unless_noise_is_random(noise, expected):
    y = np.append(CLASS_INDICES, (CLASS_INDICES[0] + 1) % 3)
    explainer = InfluenceExplainer(MODEL).fit(np.vstack([X, X[:1]]), y)
    issues = explainer.label_issues({0: (CLASS_INDICES[0] + 2) % 3}, noise=noise)
    assert (issues["score"][len(X)] == 1) == expected
    assert explainer.label_issues({0: CLASS_INDICES[0]}, noise=noise)["score"][len(X)] < 1


def test_reviewed_target_applies_to_copies():
    X = np.append(np.arange(30.0), [29, 29])[:, None]
    y = np.append(np.arange(29.0), [500, 500, 500])
    cleaned = CleanedModel(Ridge(1e-9)).fit(X, y, reviewed={29: 29.5})
    assert_allclose(cleaned.issues_.sort_index()["suggested"][29:], 29.5)


def test_texts_with_equal_features_are_not_copies():
    documents = [f"{word} item{k}" for k in range(30) for word in ("good", "bad")]
    y = np.arange(60) % 2
    vectorizer = CountVectorizer(vocabulary=["good", "bad", *(f"item{k}" for k in range(28))])
    explainer = InfluenceExplainer(make_pipeline(vectorizer, MODEL)).fit(documents, y)
    issues = explainer.label_issues({56: 1})
    assert issues["score"][56] == 1 and issues["score"][58] < 1


@pytest.mark.filterwarnings("ignore:The model barely predicts")
@pytest.mark.parametrize(("column_count", "threshold"), [(3, 0.5), (7, 1.7)])
def test_review_does_not_propagate_to_equal_rows_of_low_cardinality_data(column_count, threshold):
    # With the higher threshold one class is rare, so equal rows mostly agree by chance.
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(500, column_count))
    y = (X[:, 0] + rng.normal(0, 0.4, 500) > threshold).astype(int)
    issues = InfluenceExplainer(MODEL).fit(X, y).label_issues(pd.Series(1 - y[:5]))
    assert issues["score"].isin([0, 1]).sum() == 5


def test_dict_with_index_labels_is_rejected_with_remedy():
    y = pd.Series(CLASS_INDICES, [f"row {i}" for i in range(len(CLASS_INDICES))])
    with pytest.raises(ValueError, match=r"got 'row 3'.*pd.Series\(reviewed\)"):
        CleanedModel(MODEL).fit(X, y, reviewed={"row 3": 1})


def test_non_numeric_reviewed_target_is_rejected():
    with pytest.raises(ValueError, match="reviewed must hold numbers.*'4,200'"):
        CleanedModel(Ridge()).fit(X[:, 1:], X[:, 0], reviewed={0: "4,200"})


@pytest.mark.parametrize("label", ["N", "noo", "ye"])
def test_variant_of_short_name_is_rejected(label):
    with pytest.raises(ValueError, match="misspelling of"):
        CleanedModel(MODEL).fit(
            X, np.array(["no", "yes", "maybe"])[CLASS_INDICES], reviewed={0: label}
        )


def test_columns_of_reviewed_and_predictions_are_matched_by_name():
    noise = np.random.default_rng(0).normal(0, 0.1, (len(X), 2))
    noiseless_targets = pd.DataFrame({"price": 100 + X[:, 0], "age": 30 + X[:, 1]})
    y = noiseless_targets + noise
    swapped_columns = y.iloc[:20, ::-1]
    for issues in (
        CleanedModel(Ridge()).fit(X, y, reviewed=swapped_columns).issues_,
        InfluenceExplainer(Ridge()).fit(X, y).label_issues(swapped_columns),
        find_label_issues(y, noiseless_targets.iloc[:, ::-1], reviewed=swapped_columns),
    ):
        assert not issues["is_issue"].any()
        assert_allclose(np.stack(issues.sort_index()["suggested"]), noiseless_targets, atol=0.5)
    with pytest.raises(ValueError, match=r"reviewed has the columns \['years', 'price'\]"):
        CleanedModel(Ridge()).fit(X, y, reviewed=swapped_columns.rename(columns={"age": "years"}))
