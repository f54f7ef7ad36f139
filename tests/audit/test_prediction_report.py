"""`create_report`: its numbers, the values that it shows, and the escaping of users' text."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

MODEL = LogisticRegression(tol=1e-10, solver="newton-cholesky")
MARKUP = '<img src="x" onerror="y">{{ 7 * 7 }}</table>'


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("class_count", [2, 3])
def test_report_shows_probability_points_of_refit(class_count, tmp_path):
    X, y = make_classification(60, 5, n_informative=3, n_classes=class_count, random_state=0)
    report = InfluenceExplainer(MODEL).fit(X[1:], y[1:]).create_report(X[:1], y[0])
    proba = clone(MODEL).fit(X[1:], y[1:]).predict_proba(X[:1])[0]
    class_index = 1 if class_count == 2 else proba.argmax()
    row_index = 1 + report.influences["position"][0]
    refit = clone(MODEL).fit(np.delete(X, [0, row_index], 0), np.delete(y, [0, row_index]))
    expected_points = 100 * (refit.predict_proba(X[:1])[0] - proba)[class_index]

    report.to_html(tmp_path / "report.html")
    texts = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8")).texts
    assert f"{proba[class_index]:.1%}" in texts
    first_change = next(text for text in texts if text[0] in "+-")
    assert float(first_change) == pytest.approx(expected_points, rel=0.02)
    is_supporting = (refit.predict_proba(X[:1])[0] - proba)[proba.argmax()] < 0
    first_effect = next(text for text in texts if text.endswith("s the prediction"))
    assert first_effect.startswith("supports" if is_supporting else "opposes")
    assert f"{X[row_index, 2]:.6g}" in texts


@pytest.mark.parametrize("is_text", [False, True])
def test_users_text_stays_text(is_text):
    X = pd.DataFrame({MARKUP: np.arange(12.0), "text": [f"{MARKUP} w{i % 3}" for i in range(12)]})
    X.index = [f"{MARKUP}{i}" for i in range(12)]
    y = np.where(np.arange(12) % 3, "<b>yes", "<b>no")
    if is_text:
        X, transformer = X["text"], TfidfVectorizer()
    else:
        transformer = make_column_transformer(("passthrough", [MARKUP]))
    explainer = InfluenceExplainer(make_pipeline(transformer, MODEL)).fit(X, y)
    page = ParsedPage(explainer.create_report(X.iloc[[0]], y[:1])._repr_html_())
    assert not page.tags & {"img", "b", "html"}
    assert f"{MARKUP} w0" in page.texts


def test_columns_are_matched_by_name():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"])
    model = make_pipeline(make_column_transformer(("passthrough", ["a", "b"])), Ridge())
    report = (
        InfluenceExplainer(model).fit(X, X["a"]).create_report(pd.DataFrame({"b": [2], "a": [1]}))
    )
    assert [texts[0] for texts in report.values.texts] == ["1", "2"]
    assert report.probability is None
    assert "change in the prediction" in report._repr_html_()


def test_sparse_rows_show_only_nonzero_columns():
    X = sparse.random(30, 500, 0.004, "csr", random_state=0)
    report = InfluenceExplainer(LinearSVC()).fit(X, np.arange(30) % 2).create_report(X[:1])
    expected = np.unique(X[[0, *report.influences["position"]]].indices)
    assert report.values.column_names == expected.tolist()
    assert report.quantity == "the score of class 1"


def test_several_rows_or_labels_are_refused():
    X, y = make_classification(30, 5, random_state=0)
    explainer = InfluenceExplainer(MODEL).fit(X, y)
    with pytest.raises(ValueError, match="must be one row"):
        explainer.create_report(X)
    with pytest.raises(ValueError, match="one label"):
        explainer.create_report(X[:1], y)


def test_rows_with_repeated_labels_are_named_by_position():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), [100000.25] * 20)
    report = InfluenceExplainer(Ridge()).fit(X, X[0].to_numpy()).create_report(X[:1])
    assert f"100000.25 (position {report.influences['position'][0]})" in report._repr_html_()
