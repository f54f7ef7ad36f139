"""Sparse input with unsorted or repeated indices, in read-only buffers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    compute_refit_changes,
    compute_relative_error,
    make_datasets_without_groups,
    make_logistic_regression,
)
from scipy import sparse
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.feature_selection import SelectKBest, VarianceThreshold, chi2, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from skinfluence import CleanedModel, InfluenceExplainer, LeafEncoder, ReviewWidget

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(0.25, (70, 12))
LABELS = (COUNTS[:, :4].sum(axis=1) + RNG.normal(0, 0.5, 70) > 0.8).astype(int)
MODELS = {
    "logistic": make_logistic_regression(),
    "hinge": LinearSVC(random_state=0),
    "lasso": lm.Lasso(0.01),
    "kernel": KernelRidge(kernel="rbf"),
    "selector": make_pipeline(SelectKBest(chi2, k=6), make_logistic_regression()),
    "variance": make_pipeline(VarianceThreshold(0.2), make_logistic_regression()),
    "scaler": make_pipeline(pp.StandardScaler(with_mean=False), make_logistic_regression()),
    "max-abs, polynomial": make_pipeline(
        pp.MaxAbsScaler(), pp.PolynomialFeatures(), make_logistic_regression()
    ),
    "imputer": make_pipeline(SimpleImputer(), make_logistic_regression()),
    "tf-idf": make_pipeline(TfidfTransformer(), make_logistic_regression()),
    "svd": make_pipeline(TruncatedSVD(4, random_state=0), make_logistic_regression()),
    "columns": make_pipeline(
        ColumnTransformer([("scaler", pp.MaxAbsScaler(), [0, 1])], remainder="passthrough"),
        make_logistic_regression(),
    ),
    "trees": make_pipeline(
        LeafEncoder(RandomForestClassifier(3, random_state=0)), make_logistic_regression()
    ),
}


def make_read_only_matrix(counts, dtype):
    """Return `counts` as read-only CSR with one entry per unit, in descending column order."""
    columns = [np.repeat(np.arange(len(row)), row)[::-1] for row in counts]
    indices = np.concatenate(columns).astype(np.int32)
    indptr = np.append(0, np.cumsum(counts.sum(axis=1))).astype(np.int32)
    matrix = sparse.csr_matrix((np.ones(len(indices), dtype), indices, indptr), counts.shape)
    for buffer in (matrix.data, matrix.indices, matrix.indptr):
        buffer.flags.writeable = False
    return matrix


def run_public_methods(model, X, X_test):
    y, y_test = LABELS[:60], LABELS[60:]
    explainer = InfluenceExplainer(model, copy_X=False).fit(X, y)
    return [
        explainer.predict(X_test),
        explainer.score(X_test, y_test),
        explainer.explain(X_test, y_test),
        explainer.explain_groups(X_test, y_test, [range(5)]),
        explainer.explain_additions(X_test, y_test, X_test, y_test),
        explainer.verify(X_test, y_test, rows=[0, 1]).actual,
        explainer.refit_without([0]).predict(sparse.csr_matrix(COUNTS[60:])),
        explainer.label_issues().sort_index()["score"],
        CleanedModel(model).fit(X, y).predict(X_test),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("name", MODELS)
def test_read_only_unsorted_input_equals_canonical_input(name, dtype):
    splits = COUNTS[:60], COUNTS[60:]
    expected = run_public_methods(
        MODELS[name], *(sparse.csr_matrix(split, dtype=dtype) for split in splits)
    )
    actual = run_public_methods(
        MODELS[name], *(make_read_only_matrix(split, dtype) for split in splits)
    )
    for actual_result, expected_result in zip(actual, expected, strict=True):
        assert_allclose(actual_result, expected_result, atol=1e-9)


def test_frozen_model_leaf_encoder_and_widget_accept_read_only_unsorted_input():
    X = make_read_only_matrix(COUNTS, np.int64)
    fitted = make_pipeline(SelectKBest(chi2, k=6), make_logistic_regression()).fit(COUNTS, LABELS)
    explainer = InfluenceExplainer(FrozenEstimator(fitted), copy_X=False).fit(X, LABELS)
    assert_array_equal(explainer.predict(X), fitted.predict(COUNTS))
    assert ReviewWidget.from_explainer(explainer, X).reviewed.empty
    encoder = LeafEncoder(RandomForestClassifier(3, random_state=0)).fit(X, LABELS)
    assert_array_equal(encoder.transform(X).toarray(), encoder.transform(COUNTS).toarray())


def test_count_vectorizer_before_selector_matches_refits():
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 101)
    word_ids = rng.choice(100, (90, 12), p=frequencies / frequencies.sum())
    documents = np.array([" ".join(f"w{word_id}" for word_id in row) for row in word_ids], object)
    y = rng.normal(size=100)[word_ids].sum(axis=1)[:80]
    X, X_test = documents[:80], documents[80:]
    model = make_pipeline(CountVectorizer(), SelectKBest(f_regression, k=20), lm.Ridge(tol=1e-10))
    expected = compute_refit_changes(
        model,
        (X, y),
        make_datasets_without_groups(X, y, range(80)),
        lambda fitted: fitted.predict(X_test),
    )
    assert (
        compute_relative_error(
            InfluenceExplainer(model).fit(X, y).explain_prediction(X_test), expected
        )
        < 0.03
    )
