"""Resuming from a review log, and rejecting a log that is corrupt or does not match the data."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_series_equal
from reviewing import (
    click_button,
    get_displayed_row_index,
    get_visible_text,
    make_classification_review,
    make_noisy_classification,
    submit_field_values,
)
from sklearn.linear_model import GammaRegressor

from skinfluence import InfluenceExplainer, ReviewWidget

VERSION_1_LOG_PATH = Path(__file__).parent / "verdicts_v1.jsonl"


def make_version_1_review(path):
    """Build a review of the data of `VERSION_1_LOG_PATH`, which is fixed: it uses no RNG."""
    row_indices = np.arange(60)
    true_classes = row_indices % 3
    given_classes = np.where(row_indices % 10 == 0, (true_classes + 1) % 3, true_classes)
    y = pd.Series(np.array(["cat", "dog", "émeu"])[given_classes], row_indices + 100)
    X = pd.DataFrame(
        {"note": [f"n° {k}" for k in row_indices], "legs": row_indices, "kg": row_indices / 7},
        y.index,
    )
    X["age"] = np.nan
    proba = 0.05 + 0.85 * np.eye(3)[true_classes]
    return ReviewWidget.from_predictions(y, proba, X, path=path)


@pytest.fixture
def log_path(tmp_path):
    """A log with a correction, a skip, an undone confirmation, and a final confirmation."""
    path = tmp_path / "review.jsonl"
    review = make_classification_review(path)
    for action in ("Change to", "Skip", "Keep", "Undo", "Keep"):
        click_button(review, action)
    return path


def assert_log_rejected(path, match, make_review=make_classification_review):
    original_content = path.read_bytes()
    with pytest.raises(ValueError, match=match):
        make_review(path)
    assert path.read_bytes() == original_content


def test_version_1_log_is_loaded(tmp_path):
    review = make_version_1_review(shutil.copy(VERSION_1_LOG_PATH, tmp_path))
    assert review.reviewed.to_dict() == {100: "cat", 110: "dog", 124: "cat", 140: "émeu"}
    assert review.skipped.tolist() == [130]


def test_version_1_log_is_migrated_by_first_click(tmp_path):
    path = Path(shutil.copy(VERSION_1_LOG_PATH, tmp_path))
    review = make_version_1_review(path)
    assert path.read_bytes() == VERSION_1_LOG_PATH.read_bytes()
    click_button(review, "Keep")
    header, *records = map(json.loads, path.read_bytes().splitlines())
    old_records = list(map(json.loads, VERSION_1_LOG_PATH.read_bytes().splitlines()[1:]))
    assert header["version"] == 2
    assert [r | {"row": 0} for r in records[:-1]] == [r | {"row": 0} for r in old_records]
    resumed = make_version_1_review(path)
    assert_series_equal(resumed.reviewed, review.reviewed)
    assert (len(resumed.reviewed), resumed.skipped.tolist()) == (5, [130])
    assert list(tmp_path.iterdir()) == [path]


def test_version_2_log_is_loaded(tmp_path):
    path = shutil.copy(VERSION_1_LOG_PATH.with_name("verdicts_v2.jsonl"), tmp_path)
    review = make_version_1_review(path)
    expected = {100: "cat", 110: "dog", 124: "cat", 140: "émeu", 150: "wombat"}
    assert review.reviewed.to_dict() == expected
    assert review.skipped.tolist() == [130]


@pytest.mark.parametrize("prefix", [b"\n", b" \r\n\n", b"\xef\xbb\xbf\n"])
def test_leading_blank_lines_are_ignored(log_path, prefix):
    log_path.write_bytes(prefix + log_path.read_bytes())
    click_button(make_classification_review(log_path), "Keep")
    assert len(make_classification_review(log_path).reviewed) == 3


def test_log_for_other_large_ids_is_rejected(tmp_path):
    _, y, proba, _ = make_noisy_classification()

    def make_review(path, first_id=10**8 + 1):
        return ReviewWidget.from_predictions(y, proba, first_id + np.zeros((300, 1)), path=path)

    click_button(make_review(tmp_path / "v.jsonl", 10**8), "Keep")
    assert_log_rejected(tmp_path / "v.jsonl", "different row", make_review)


def test_click_succeeds_after_write_to_full_disk(log_path, monkeypatch):
    def write_partially(file, content):
        file.write(content[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    review, content = make_classification_review(log_path), log_path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("skinfluence._widget.review_log._write_and_sync", write_partially)
        click_button(review, "Keep")
    assert "No space left" in get_visible_text(review)
    assert log_path.read_bytes() == content
    click_button(review, "Keep")
    assert "Not saved" not in get_visible_text(review)
    assert len(make_classification_review(log_path).reviewed) == 3


def test_resume_restores_display_and_undo_history(log_path):
    uninterrupted = make_classification_review()
    for action in ("Change to", "Skip", "Keep"):
        click_button(uninterrupted, action)
    review = make_classification_review(str(log_path))
    assert get_visible_text(review) == get_visible_text(uninterrupted)
    assert_series_equal(review.reviewed, uninterrupted.reviewed)
    click_button(review, "Undo")
    assert_series_equal(
        make_classification_review(log_path).reviewed, uninterrupted.reviewed.iloc[:1]
    )


@pytest.mark.parametrize("classes", [[False, True], [1.0, 2.0], [-3, 2**40], ["1", "1.0"]])
def test_resume_preserves_label_type(tmp_path, classes):
    X, y, proba, _ = make_noisy_classification(n_classes=2)
    y = np.array(classes)[(y == "class 01").to_numpy(int)]
    review = ReviewWidget.from_predictions(y, proba, X, path=tmp_path / "v.jsonl")
    click_button(review, "Change to")
    resumed = ReviewWidget.from_predictions(y, proba, X, path=tmp_path / "v.jsonl")
    assert_series_equal(resumed.reviewed, review.reviewed)
    assert type(resumed.reviewed.tolist()[0]) is type(classes[0])


def test_resume_preserves_target_precision(tmp_path):
    data = [1.1, 1.9, 3.0, 40.0, 5.1, 6.1], [1, 2, 3, 4, 5, 6], list("abcdef")
    submit_field_values(
        ReviewWidget.from_predictions(*data, path=tmp_path / "v.jsonl"), "4.000000000123"
    )
    resumed = ReviewWidget.from_predictions(*data, path=tmp_path / "v.jsonl")
    assert resumed.reviewed.to_dict() == {3: 4.000000000123}


@pytest.mark.parametrize(("truncated_byte_count", "expected_count"), [(1, 2), (2, 1), (40, 1)])
def test_truncated_last_line_preserves_earlier_records(
    log_path, truncated_byte_count, expected_count
):
    log_path.write_bytes(log_path.read_bytes()[:-truncated_byte_count])
    review = make_classification_review(log_path)
    assert len(review.reviewed) == expected_count
    click_button(review, "Keep")
    assert len(make_classification_review(log_path).reviewed) == expected_count + 1
    assert all(json.loads(line) for line in log_path.read_bytes().splitlines())


@pytest.mark.parametrize("kept_byte_count", [0, 25])
def test_truncated_header_is_rewritten(log_path, kept_byte_count):
    header = log_path.read_bytes().splitlines(keepends=True)[0]
    log_path.write_bytes(header[:kept_byte_count])
    assert make_classification_review(log_path).reviewed.empty
    assert log_path.read_bytes() == header


def test_log_with_bom_and_crlf_is_loaded(log_path):
    expected = make_classification_review(log_path).reviewed
    log_path.write_bytes(b"\xef\xbb\xbf" + log_path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    review = make_classification_review(log_path)
    assert_series_equal(review.reviewed, expected)
    click_button(review, "Keep")
    assert len(make_classification_review(log_path).reviewed) == 3


def test_log_for_other_data_is_rejected(log_path):
    X, y, proba, y_true = make_noisy_classification()
    # Even a truncated last line must be left unmodified.
    log_path.write_bytes(log_path.read_bytes() + b'{"act')
    assert_log_rejected(
        log_path, "300 rows and not 200", lambda path: make_classification_review(path, n=200)
    )

    def make_review_factory(y, X):
        return lambda path: ReviewWidget.from_predictions(y, proba, X, path=path)

    assert_log_rejected(
        log_path, "labels differ", make_review_factory(y.mask(np.arange(300) < 50, y_true), X)
    )
    assert_log_rejected(
        log_path, "line 2 was made for other data", make_review_factory(y, X.tolist()[::-1])
    )


def test_resume_accepts_different_model_index_and_dtype(tmp_path):
    _, y, proba, _ = make_noisy_classification()
    X = np.arange(600).reshape(300, 2)
    review = ReviewWidget.from_predictions(y, proba, X, path=tmp_path / "v.jsonl")
    position = y.index.get_loc(get_displayed_row_index(review))
    click_button(review, "Keep")
    converted_data = y.to_numpy(), 0.5 * proba + 0.5 / 3, pd.DataFrame(X, dtype="float32")
    resumed = ReviewWidget.from_predictions(*converted_data, path=tmp_path / "v.jsonl")
    assert resumed.reviewed.to_dict() == {position: y.iloc[position]}


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        (b'"version": 2', b'"version": 3', "format version 3"),
        (b"skinfluence-review", b"other", "not a review file"),
        (b'"skip",', b'"skip"', "line 3 is not a JSON object"),
        (b'"skip"', b'"pass"', "line 3 has the unknown action 'pass'"),
        (b'"position": ', b'"position": -', "line 2 has the position -"),
        (b'"class ', b'"kind ', "line 2 has the label 'kind "),
    ],
)
def test_corrupt_log_is_rejected(log_path, old, new, match):
    log_path.write_bytes(log_path.read_bytes().replace(old, new))
    assert_log_rejected(log_path, match)


@pytest.mark.parametrize("content", [b"my notes", b"a,b\n1,2\n", b"\x89PNG\r\n\xff", b"[1]\n"])
def test_file_without_review_header_is_rejected(log_path, content):
    log_path.write_bytes(content)
    assert_log_rejected(log_path, "not a review file")


def test_stale_writer_shows_error_and_does_not_modify_log(log_path):
    stale_review = make_classification_review(log_path)
    click_button(make_classification_review(log_path), "Keep")
    original_content = log_path.read_bytes()
    click_button(stale_review, "Change to")
    visible_text = get_visible_text(stale_review)
    assert "Not saved" in visible_text and "Run the cell again" in visible_text
    assert len(stale_review.reviewed) == 2
    assert log_path.read_bytes() == original_content


def test_unwritable_path_raises_at_construction(tmp_path):
    with pytest.raises(FileNotFoundError):
        make_classification_review(tmp_path / "missing" / "review.jsonl")


def make_gamma_review(path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 2))
    explainer = InfluenceExplainer(GammaRegressor()).fit(X, rng.gamma(2, np.exp(X[:, 0])))
    return ReviewWidget.from_explainer(explainer, X, path=path)


def test_rejected_target_is_not_stored(tmp_path):
    path = tmp_path / "review.jsonl"
    review = make_gamma_review(path)
    row, content = get_displayed_row_index(review), path.read_bytes()
    submit_field_values(review, "0")
    assert "Not saved" in get_visible_text(review) and "positive" in get_visible_text(review)
    assert path.read_bytes() == content and get_displayed_row_index(review) == row
    click_button(review, "Skip")
    assert review.skipped.tolist() == [row] and review.reviewed.empty


def test_file_with_rejected_target_resumes(tmp_path):
    path = tmp_path / "review.jsonl"
    review = make_gamma_review(path)
    for target in ("1.5", "2.5"):
        submit_field_values(review, target)
    first_row, second_row = review.reviewed.index
    path.write_text(path.read_text().replace('"label": 2.5', '"label": 0.0'))
    resumed = make_gamma_review(path)
    assert resumed.reviewed.to_dict() == {first_row: 1.5}
    assert f"rows [{second_row}] are outside the model's range" in get_visible_text(resumed)
    assert get_displayed_row_index(resumed) == second_row
    submit_field_values(resumed, "3.5")
    assert make_gamma_review(path).reviewed.to_dict() == {first_row: 1.5, second_row: 3.5}
