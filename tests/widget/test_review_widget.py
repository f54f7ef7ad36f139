"""The widget, driven through its buttons."""

import re
import subprocess
import sys
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal
from reviewing import (
    click_button,
    get_displayed_row_index,
    get_remaining_error_count,
    get_visible_buttons,
    get_visible_text,
    make_classification_review,
    make_noisy_classification,
    send_message,
    submit_field_values,
    submit_true_labels,
)
from sklearn.datasets import make_classification, make_multilabel_classification, make_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier

from skinfluence import CleanedModel, InfluenceExplainer, ReviewWidget, find_label_issues
from skinfluence._cleaning.detector import LabelIssueDetector


def test_confirm_correct_skip_and_undo_update_review_state():
    X, y, proba, _ = make_noisy_classification()
    review = ReviewWidget.from_predictions(y, proba, X)
    top_issue = find_label_issues(y, proba).iloc[0]
    assert review.reviewed.empty and "Undo" not in get_visible_buttons(review)
    assert X[top_issue.name] in get_visible_text(review)
    assert f"Keep {top_issue.label}" in get_visible_buttons(review)

    displayed_texts, row_indices = [], []
    for action in ("Change to", "Keep", "Skip"):
        displayed_texts.append(get_visible_text(review))
        row_indices.append(get_displayed_row_index(review))
        click_button(review, action)
    expected = pd.Series([top_issue.alternative, y[row_indices[1]]], row_indices[:2], name="topic")
    assert_series_equal(review.reviewed, expected)
    assert review.skipped.tolist() == row_indices[2:]
    assert "1 confirmed, 1 corrected, 1 skipped" in get_visible_text(review)
    assert get_displayed_row_index(review) not in row_indices
    assert_frame_equal(review.issues, find_label_issues(y, proba, reviewed=review.reviewed))

    for displayed_text in reversed(displayed_texts):
        click_button(review, "Undo")
        assert get_visible_text(review) == displayed_text
    assert_frame_equal(review.issues, find_label_issues(y, proba, reviewed=review.reviewed))


@pytest.mark.parametrize("as_frame", [False, True])
def test_reviewed_labels_are_accepted_by_explainer_and_cleaned_model(as_frame):
    X, y_true = make_classification(300, 5, class_sep=2, flip_y=0, random_state=0)
    y = np.where(np.arange(300) % 10 == 0, 1 - y_true, y_true)
    if as_frame:
        index = np.arange(300)[::-1]
        X, y, y_true = pd.DataFrame(X, index), pd.Series(y, index), pd.Series(y_true, index)
    explainer = InfluenceExplainer(LogisticRegression()).fit(X, y)
    review = ReviewWidget.from_explainer(explainer, X)
    submit_true_labels(review, y_true, 20)
    reviewed = review.reviewed
    assert reviewed.dtype == y.dtype
    assert reviewed.tolist() == y_true[reviewed.index].tolist()
    assert_frame_equal(review.issues, explainer.label_issues(reviewed))
    issues = CleanedModel(LogisticRegression()).fit(X, y, reviewed=reviewed).issues_
    assert issues.loc[reviewed.index, "suggested"].tolist() == reviewed.tolist()


@pytest.mark.slow
def test_review_corrects_errors_samples_low_scores_and_estimates_remaining_errors():
    X, y, proba, y_true = make_noisy_classification(n=2000)
    review = ReviewWidget.from_predictions(y, proba, X)
    submit_true_labels(review, y_true, 60)
    row_indices = review.reviewed.index
    assert (y != y_true)[row_indices].sum() >= 42
    assert (find_label_issues(y, proba).loc[row_indices, "score"] < 0.5).sum() >= 3
    assert get_remaining_error_count(review) == round(
        review.issues["score"].drop(row_indices).sum()
    )
    assert get_remaining_error_count(review) == pytest.approx(
        (y != y_true).drop(row_indices).sum(), rel=0.2
    )


def test_queued_clicks_do_not_label_unseen_rows():
    review = make_classification_review()
    row_index = get_displayed_row_index(review)
    stale_buttons = get_visible_buttons(review)
    for name in [list(stale_buttons)[2]] * 3 + ["Skip"]:
        send_message(review, stale_buttons[name])
    assert "no longer shown" in get_visible_text(review)
    assert review.reviewed.index.tolist() == [row_index]
    assert review.skipped.empty


def test_many_classes_show_top_alternatives_as_buttons_and_all_in_search():
    X, y, proba, _ = make_noisy_classification(n=1200, n_classes=40)
    review = ReviewWidget.from_predictions(y, proba, X)
    row_index = get_displayed_row_index(review)
    change_buttons = [name for name in get_visible_buttons(review) if name.startswith("Change")]
    assert len(change_buttons) == 3
    assert change_buttons[0] == f"Change to class {proba[y.index.get_loc(row_index)].argmax():02}"
    assert len(review.widget.columns[0]["classes"]) == 40
    submit_field_values(review, "class 39")
    assert review.reviewed.to_dict() == {row_index: "class 39"}


def test_few_classes_keep_their_keys_and_positions():
    review = make_classification_review(n_classes=5)
    for _ in range(6):
        choices = [(choice["key"], choice["text"]) for choice in review.widget.screen["choices"]]
        assert choices == [(str(k + 1), f"class {k:02}") for k in range(5)]
        click_button(review, "Keep")


@pytest.mark.parametrize(("class_count", "expected_keys"), [(3, ["0", "1", "2"]), (20, [""] * 4)])
def test_digit_keys_do_not_conflict_with_numeric_classes(class_count, expected_keys):
    X, y, proba, _ = make_noisy_classification(600, class_count)
    review = ReviewWidget.from_predictions(y.str[-2:].astype(int), proba, X)
    assert [choice["key"] for choice in review.widget.screen["choices"]] == expected_keys


@pytest.mark.parametrize(("classes", "new_class"), [(["cat", "dog"], "wombat"), ([0, 1], 7)])
def test_new_class_is_recorded_offered_and_resumed(tmp_path, classes, new_class):
    X, y, proba, _ = make_noisy_classification(n_classes=2)
    data = np.array(classes)[(y == "class 01").to_numpy(int)], proba, X.tolist()
    review = ReviewWidget.from_predictions(*data, path=tmp_path / "v.jsonl")
    submit_field_values(review, new_class)
    click_button(review, f"Change to {new_class}")
    resumed = ReviewWidget.from_predictions(*data, path=tmp_path / "v.jsonl")
    assert resumed.reviewed.tolist() == review.reviewed.tolist() == [new_class] * 2
    assert_frame_equal(resumed.issues, find_label_issues(*data[:2], reviewed=review.reviewed))


def test_large_review_shows_next_row_before_scoring_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("skinfluence._widget.session._MAX_ROWS_WITHOUT_LAG", 100)
    review = make_classification_review(tmp_path / "v.jsonl")
    events = []
    build_report = LabelIssueDetector.build_report
    review.widget.observe(lambda _: events.append("screen"), "screen")
    monkeypatch.setattr(
        LabelIssueDetector,
        "build_report",
        lambda *args, **kwargs: events.append("scores") or build_report(*args, **kwargs),
    )
    for action in ("Keep", "Change to", "Keep"):
        click_button(review, action)
    assert events == ["screen", "scores"] * 3
    resumed = make_classification_review(tmp_path / "v.jsonl")
    assert get_visible_text(resumed) == get_visible_text(review)


def test_rerun_keeps_each_widgets_decisions_and_reports_changed_data(monkeypatch):
    X, y, proba, _ = make_noisy_classification()
    cell_id = uuid4().hex

    def run_cell(y):
        request = {"metadata": {"cellId": cell_id}, "header": {"msg_id": uuid4().hex}}
        shell = SimpleNamespace(get_parent=lambda: request)
        monkeypatch.setattr("IPython.get_ipython", lambda: shell)
        return [ReviewWidget.from_predictions(y, proba, X) for _ in range(2)]

    first, second = run_cell(y)
    click_button(first, "Keep")
    click_button(second, "Skip")
    changed, _ = run_cell(y.mask(y.index == y.index[0], "class 02"))
    assert changed.reviewed.empty
    assert "X or y has changed" in get_visible_text(changed)
    click_button(first, "Keep")
    assert "This cell has run again" in get_visible_text(first)
    restored = run_cell(y)
    assert [(len(r.reviewed), len(r.skipped)) for r in restored] == [(1, 0), (0, 1)]


def test_index_labels_of_review_are_not_read_as_positions():
    X, y, proba, _ = make_noisy_classification()
    X = X.set_axis(np.arange(300)[::-1])
    review = ReviewWidget.from_predictions(y.to_numpy(), proba, X)
    click_button(review, "Change to")
    with pytest.raises(ValueError, match="y has no index"):
        find_label_issues(y.to_numpy(), proba, reviewed=review.reviewed)
    issues = find_label_issues(y.set_axis(X.index), proba, reviewed=review.reviewed)
    assert_frame_equal(issues, review.issues)


def test_numeric_target_input_is_validated_and_recorded():
    X, y = make_regression(200, 3, noise=5, random_state=0)
    y[7] += 5000
    explainer = InfluenceExplainer(Ridge()).fit(X, y)
    review = ReviewWidget.from_explainer(explainer, X)
    assert get_displayed_row_index(review) == 7
    for invalid_text in ("1,5", "nan", "inf"):
        submit_field_values(review, invalid_text)
        assert f"{invalid_text!r} is not a number" in get_visible_text(review)
        assert review.reviewed.empty
    submit_field_values(review, " -12.5 ")
    assert "Not saved" not in get_visible_text(review)
    second_row_index = get_displayed_row_index(review)
    submit_field_values(review, "")
    assert review.reviewed.to_dict() == {7: -12.5, second_row_index: y[second_row_index]}
    assert "1 confirmed, 1 corrected" in get_visible_text(review)
    assert_frame_equal(review.issues, explainer.label_issues(review.reviewed))


def test_multilabel_review_is_recorded_and_resumed(tmp_path):
    X, Y = make_multilabel_classification(200, n_classes=3, random_state=0)
    Y = pd.DataFrame(Y, columns=["a", "b", "c"])
    explainer = InfluenceExplainer(OneVsRestClassifier(LogisticRegression())).fit(X, Y)
    review = ReviewWidget.from_explainer(explainer, X, path=tmp_path / "v.jsonl")
    row_index = get_displayed_row_index(review)
    assert re.search(r"labelled a = ., b = ., c = .", get_visible_text(review))
    submit_field_values(review, 1, 0, 1)
    click_button(review, "Change to")
    assert review.reviewed.loc[row_index].to_dict() == {"a": 1, "b": 0, "c": 1}
    assert_frame_equal(review.issues, explainer.label_issues(review.reviewed))
    resumed = ReviewWidget.from_explainer(explainer, X, path=tmp_path / "v.jsonl")
    assert_frame_equal(resumed.reviewed, review.reviewed)


def test_review_ends_after_showing_each_distinct_row_once():
    X, y = make_classification(30, 4, class_sep=2, random_state=0)
    X, y = np.vstack([X, X[:10]]), np.append(y, y[:10])
    review = ReviewWidget.from_explainer(InfluenceExplainer(LogisticRegression()).fit(X, y), X)
    for iteration in range(30):
        last_row_index = get_displayed_row_index(review)
        click_button(review, "Keep" if iteration % 5 else "Skip")
    assert sorted([*review.reviewed.index, *review.skipped]) == list(range(30))
    assert "Every row has been seen" in get_visible_text(review)
    assert list(get_visible_buttons(review)) == ["Undo"]
    click_button(review, "Undo")
    assert get_displayed_row_index(review) == last_row_index


def test_click_does_not_read_inputs(monkeypatch):
    X, y = make_classification(200, 5, random_state=0)
    review = ReviewWidget.from_explainer(InfluenceExplainer(LogisticRegression()).fit(X, y), X)
    monkeypatch.delattr("skinfluence._cleaning.detector.ClassIssueDetector._input_kernel")
    submit_true_labels(review, y, 3)
    assert len(review.reviewed) == 3


def test_constructors_reject_mismatched_or_invalid_arguments():
    X, y, proba, _ = make_noisy_classification()
    with pytest.raises(ValueError, match="X has 299 rows, but there are 300"):
        ReviewWidget.from_predictions(y, proba, X.iloc[1:])
    with pytest.raises(ValueError, match="X.index differs"):
        ReviewWidget.from_predictions(y, proba, X.sort_index())
    with pytest.raises(ValueError, match="repeated labels"):
        ReviewWidget.from_predictions(y.set_axis(y.index // 2), proba, X.tolist())
    with pytest.raises(TypeError, match="rows to show"):
        ReviewWidget.from_predictions(y, proba, None)
    with pytest.raises(TypeError, match="fitted InfluenceExplainer"):
        ReviewWidget.from_explainer(LogisticRegression(), X)


@pytest.mark.slow
def test_missing_dependency_allows_import_and_widget_error_names_extra():
    script = (
        "import sys; sys.modules.update(anywidget=None, pandas=None, matplotlib=None)\n"
        "from skinfluence import ReviewWidget\n"
        "ReviewWidget.from_predictions([], [], [])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs anywidget, which is part of skinfluence's 'notebook' extra" in process.stderr
