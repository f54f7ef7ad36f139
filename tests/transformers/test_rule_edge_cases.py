"""Pipelines with rare discontinuities or unusual inputs, against a scikit-learn refit per row."""

import numpy as np
import pandas as pd
import pytest
from reference import compute_relative_error
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, chi2, f_regression
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import _safe_indexing

from skinfluence import InfluenceExplainer


def make_documents(rng, row_count):
    frequencies = 1 / np.arange(1, 101)
    word_ids = rng.choice(100, (row_count, 12), p=frequencies / frequencies.sum())
    documents = [" ".join(f"w{word_id}" for word_id in row) for row in word_ids]
    return documents, rng.normal(size=100)[word_ids].sum(axis=1)


def build_counts_then_selector(rng):
    """A dtype conversion shares `indices` with the count matrix, and sum() sorts them in place."""
    documents, y = make_documents(rng, 90)
    model = make_pipeline(CountVectorizer(), SelectKBest(f_regression, k=20), Ridge(tol=1e-10))
    return model, documents[:80], y[:80], documents[80:]


def build_counts_then_sublinear_tfidf(rng):
    """Explicit zeros reach the logarithm."""
    documents, y = make_documents(rng, 90)
    model = make_pipeline(CountVectorizer(), TfidfTransformer(sublinear_tf=True), Ridge(tol=1e-10))
    return model, documents[:80], y[:80], documents[80:]


def build_infrequent_category(rng):
    """Without its only row, an infrequent category becomes unknown."""
    X = np.array(["a"] * 50 + ["b"] * 44 + list("uvwxyz"), object)[:, None]
    y = rng.normal(size=100) + 5 * (np.arange(100) >= 94)
    encoder = OneHotEncoder(min_frequency=5, handle_unknown="ignore", sparse_output=False)
    return make_pipeline(encoder, Ridge()), X, y, X[[0, -1]]


def build_selector_tie(rng):
    """Dropping a row ties two scores, and scikit-learn selects the later column."""
    X = (rng.random((260, 60)) < 0.05).astype(float)
    y = (X[:, :20].sum(axis=1) + 0.5 * rng.normal(size=260) > 1).astype(int)
    return make_pipeline(SelectKBest(chi2, k=10), Ridge()), X[:200], y[:200], X[200:]


def build_pca_variance_fraction(rng):
    """The component count changes once the scaler is refitted too."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(420, 6)) @ (np.eye(6) + 0.4 * rng.normal(size=(6, 6)))
    y = X @ rng.normal(size=6) + rng.normal(size=420)
    return make_pipeline(StandardScaler(), PCA(0.921), Ridge()), X[:400], y[:400], X[400:]


def build_none_as_missing(rng):
    X = rng.normal(size=(120, 3)) + 3
    y = X.sum(axis=1) + rng.normal(size=120)
    X = np.where(rng.random(X.shape) < 0.2, None, X)
    return make_pipeline(SimpleImputer(), Ridge()), X[:100], y[:100], X[100:]


def build_nullable_dtypes(rng):
    X = pd.DataFrame({"age": rng.integers(20, 70, 60).astype(float), "pay": rng.normal(size=60)})
    X.iloc[::5, 0] = np.nan
    X = X.convert_dtypes()
    return make_pipeline(SimpleImputer(), Ridge()), X[:50], rng.normal(size=50), X[50:]


def build_max_features_ties(rng):
    """An unstable sort decides which of the equally frequent words are kept."""
    documents, y = make_documents(rng, 90)
    model = make_pipeline(TfidfVectorizer(max_features=50), Ridge(tol=1e-10))
    return model, documents[:80], y[:80], documents[80:]


def build_counts_then_kernel(rng):
    """The default gamma depends on the size of the vocabulary."""
    documents, y = make_documents(rng, 70)
    model = make_pipeline(
        CountVectorizer(min_df=2), TfidfTransformer(), KernelRidge(0.01, kernel="rbf")
    )
    return model, documents[:60], y[:60], documents[60:]


def compute_refit_deltas(model, X, y, X_test):
    """Return the change in each test prediction per dropped row, (n_test, n_train)."""
    baseline = clone(model).fit(X, y).predict(X_test)
    deltas = []
    for row_index in range(len(y)):
        kept_indices = np.delete(np.arange(len(y)), row_index)
        refitted = clone(model).fit(_safe_indexing(X, kept_indices), y[kept_indices])
        deltas.append(refitted.predict(X_test) - baseline)
    return np.column_stack(deltas)


@pytest.mark.parametrize(
    "build_case",
    [
        build_counts_then_selector,
        build_counts_then_sublinear_tfidf,
        build_infrequent_category,
        pytest.param(build_selector_tie, marks=pytest.mark.slow),
        pytest.param(build_pca_variance_fraction, marks=pytest.mark.slow),
        build_none_as_missing,
        build_nullable_dtypes,
        pytest.param(build_max_features_ties, marks=pytest.mark.slow),
        pytest.param(build_counts_then_kernel, marks=pytest.mark.slow),
    ],
)
def test_prediction_changes_match_refits(build_case):
    model, X, y, X_test = build_case(np.random.default_rng(0))
    expected = compute_refit_deltas(model, X, y, X_test)
    explainer = InfluenceExplainer(model, random_state=0).fit(X, y)
    listed = np.sort(np.abs(explainer.top_influences(X_test[:1], k=5)["change_if_removed"]))
    assert compute_relative_error(listed, np.sort(np.abs(expected[0]))[-5:]) < 0.02
    assert compute_relative_error(explainer.explain_prediction(X_test), expected) < 0.03
