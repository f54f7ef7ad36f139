"""`find_label_issues` aligns its predictions, or rejects them with an error naming the cause."""

import numpy as np
import pandas as pd
import pytest
from reference import load_dataset, make_logistic_regression
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from skinfluence import InfluenceExplainer, find_label_issues

X, TRUE_LABELS, _, _ = load_dataset("digits-700")
X, IS_WRONG = X / 16, np.arange(700) % 7 == 0
GIVEN_LABELS = (TRUE_LABELS + IS_WRONG * np.random.default_rng(0).integers(1, 10, 700)) % 10
PROBA = cross_val_predict(
    make_logistic_regression(max_iter=1000), X, GIVEN_LABELS, method="predict_proba"
)
PERMUTATION = np.random.default_rng(0).permutation(700)


@pytest.mark.parametrize("index", [PERMUTATION, PERMUTATION.astype(str)], ids=["numbers", "names"])
def test_prediction_frame_is_aligned_by_index_unless_built_from_array(index):
    y = pd.Series(GIVEN_LABELS, index)
    expected = find_label_issues(y, PROBA)
    for frame in (pd.DataFrame(PROBA, index).sort_index(), pd.DataFrame(PROBA)):
        pd.testing.assert_frame_equal(find_label_issues(y, frame), expected)


def test_predicted_targets_are_aligned_by_index():
    rng = np.random.default_rng(0)
    predicted = pd.Series(rng.normal(size=700), PERMUTATION)
    y = predicted + rng.normal(0, 0.1, 700) + 2 * IS_WRONG
    expected = find_label_issues(y, predicted.to_numpy())
    pd.testing.assert_frame_equal(find_label_issues(y, predicted.sort_index()), expected)


@pytest.mark.parametrize(
    ("y", "predictions", "message"),
    [
        (GIVEN_LABELS, PROBA[PERMUTATION], "no better than chance"),
        (GIVEN_LABELS, np.full((700, 10), 0.1), "no better than chance"),
        (X[:, 20] + PERMUTATION / 1e4, X[PERMUTATION, 20] + 0.01, "no better than chance"),
        (
            GIVEN_LABELS,
            RandomForestClassifier(random_state=0).fit(X, GIVEN_LABELS).predict_proba(X),
            "in-sample",
        ),
        (X.sum(axis=1) + PERMUTATION, X.sum(axis=1) + PERMUTATION, "equals y.*in-sample"),
        (
            GIVEN_LABELS,
            cross_val_predict(DecisionTreeClassifier(), X, GIVEN_LABELS, method="predict_proba"),
            "only zeros and ones",
        ),
        (GIVEN_LABELS, PROBA[:, [0, 1, 2, 8, 4, 5, 6, 7, 3, 9]], r"another order.*\[3 8\]"),
        (np.minimum(GIVEN_LABELS, 8), PROBA, "pass classes="),
    ],
    ids=["shuffled", "uniform", "targets", "in-sample", "repeated", "tree", "swapped", "absent"],
)
def test_misleading_predictions_are_rejected(y, predictions, message):
    with pytest.raises(ValueError, match=message):
        find_label_issues(y, predictions)


def test_class_absent_from_labels_is_suggested():
    class_names = np.array(list("jihgfedcba"))
    is_selected = GIVEN_LABELS != 4
    y, proba = class_names[GIVEN_LABELS[is_selected]], PROBA[is_selected]
    issues = find_label_issues(y, proba, classes=class_names).sort_index()
    assert f1_score(IS_WRONG[is_selected], issues["is_issue"]) > 0.8
    assert (issues["suggested"][TRUE_LABELS[is_selected] == 4] == "f").mean() > 0.8
    issues_from_frame = find_label_issues(y, pd.DataFrame(proba, columns=class_names)).sort_index()
    pd.testing.assert_frame_equal(issues_from_frame, issues)
    with pytest.raises(ValueError, match="not among classes"):
        find_label_issues(y, proba, classes=range(10))


def test_errors_are_flagged_in_single_class_labels():
    spam_proba = np.append(np.full(5, 0.99), np.random.default_rng(0).uniform(0, 0.2, 195))
    proba = np.column_stack([1 - spam_proba, spam_proba])
    issues = find_label_issues(["ham"] * 200, proba, classes=["ham", "spam"])
    assert set(issues.query("is_issue and suggested == 'spam'").index) == set(range(5))


@pytest.mark.parametrize("container", [list, pd.Series])
@pytest.mark.parametrize("labels", [[["a"], ["a", "b"], []], [{"a"}, {"b"}, {"a"}]])
def test_label_list_error_names_multilabel_binarizer(labels, container):
    y = container(labels * 10)
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        find_label_issues(y, np.full((30, 2), 0.5))
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        InfluenceExplainer(make_logistic_regression()).fit(X[:30], y)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("annotator_count", [2, 3])
def test_annotator_vote_table_is_rejected(annotator_count, class_count):
    rng = np.random.default_rng(0)
    true_labels = rng.integers(class_count, size=300)
    proba = 0.8 * np.eye(class_count)[true_labels] + 0.2 * rng.dirichlet(np.ones(class_count), 300)
    guesses = rng.integers(class_count, size=(300, annotator_count))
    votes = np.where(rng.random(guesses.shape) < 0.2, guesses, true_labels[:, None])
    with pytest.raises(ValueError, match="annotators' votes"):
        find_label_issues(pd.DataFrame(votes), proba)


def test_compositional_targets_are_not_rejected_as_votes():
    rng = np.random.default_rng(0)
    predicted = rng.dirichlet([3, 3, 3], 300)
    y = 0.9 * predicted + 0.1 * rng.dirichlet([3, 3, 3], 300)
    assert not find_label_issues(y, predicted)["is_issue"].any()
