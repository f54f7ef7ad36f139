"""Cost of accounting for refitted transformers, relative to freezing the first transformer."""

import time
import warnings
from functools import partial

import data
import numpy as np
import skrub
from measure import compute_relative_error, measure_call, print_header, print_row
from problems import make_logistic_regression
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import randhie

from skinfluence import InfluenceExplainer

N_TRAIN, N_TEST = 10_000, 100
N_CHECKED_ROWS = 40


def iter_pipeline_cases():
    rng = np.random.default_rng(0)
    table = randhie.load_pandas().data
    y = (table.pop("mdvis") > 2).to_numpy()
    X = np.where(rng.random(table.shape) < 0.1, np.nan, table.to_numpy(float))
    yield "RAND, 10% missing: mean imputer, scaler", [SimpleImputer(), StandardScaler()], X, y
    yield "Fashion-MNIST shirts: `PCA(30)`", [PCA(30)], *data.load_fashion_mnist((0, 6))
    yield "posts: TF-IDF", [TfidfVectorizer()], *load_technical_posts()


def load_technical_posts():
    documents, topics = data.load_newsgroups()
    is_technical = np.array([str(topic).startswith(("comp", "sci", "misc")) for topic in topics])
    return np.array(documents, object), is_technical


def iter_full_matrix_cases():
    """Yield transformers that nearly every dropped row changes too much for a derivative."""
    posts = load_technical_posts()
    yield (
        "1,000 posts: `TfidfVectorizer(max_features=500)`",
        TfidfVectorizer(max_features=500),
        1000,
        *posts,
    )
    X, digits = data.load_mnist()
    for solver in ("auto", "full"):
        pca = PCA(150, svd_solver=solver, random_state=0)
        yield f'800 digits, 0-4 or 5-9: `PCA(150, svd_solver="{solver}")`', pca, 800, X, digits > 4


def report_pipeline_cost():
    print_header(
        "Transformers",
        "One fit, seconds",
        "First query, fits",
        "100 test rows, seconds",
        "Frozen, seconds",
        "Ratio",
        "Warned",
    )
    for name, transformers, X, y in iter_pipeline_cases():
        order = np.random.default_rng(0).permutation(len(y))
        train, test = ((X[indices], y[indices]) for indices in (order[:N_TRAIN], order[-N_TEST:]))
        print_row(name, *measure_pipeline_times(transformers, train, test))
    print()
    print_header("Transformer", "One fit, seconds", "`explain`, fits", "Error")
    for name, transformer, row_count, X, y in iter_full_matrix_cases():
        train, test = (X[:row_count], y[:row_count]), (X[-N_TEST:], y[-N_TEST:])
        print_row(name, *measure_full_matrix(transformer, train, test))


def report_further_test_row_cost():
    """Print the cost of successive `top_influences` calls behind skrub's ``tabular_pipeline``."""
    X, y = data.load_adult_census()
    pipeline = skrub.tabular_pipeline(make_logistic_regression())
    train = X[:2000], y[:2000]
    fit_seconds = min(measure_cpu_seconds(lambda: clone(pipeline).fit(*train))[1] for _ in range(3))
    explainer = InfluenceExplainer(pipeline, random_state=0).fit(*train)
    print_header("Call", "Test rows", "Fits", "Fits per test row")
    for index, (start, stop) in enumerate([(0, 1), (1, 2), (2, 3), (3, 23)]):
        test = X[2000 + start : 2000 + stop], y[2000 + start : 2000 + stop]
        fit_count = measure_cpu_seconds(partial(explainer.top_influences, *test))[1] / fit_seconds
        print_row(index + 1, stop - start, fit_count, fit_count / (stop - start))


def measure_cpu_seconds(function):
    start = time.process_time()
    return function(), time.process_time() - start


def measure_full_matrix(transformer, train, test):
    """Return the CPU seconds of a fit, the cost of `explain` in fits, and its relative error.

    The error is against converged scikit-learn refits without each of `N_CHECKED_ROWS` rows.
    """
    pipeline = make_pipeline(transformer, make_logistic_regression())

    def compute_test_losses(dropped_indices):
        model = make_pipeline(
            clone(transformer), make_logistic_regression(solver="newton-cholesky", tol=1e-10)
        )
        model.fit(*(np.delete(array, dropped_indices, axis=0) for array in train))
        return np.logaddexp(0, np.where(test[1], -1, 1) * model.decision_function(test[0]))

    fit_seconds = min(measure_cpu_seconds(lambda: clone(pipeline).fit(*train))[1] for _ in range(3))
    actual, seconds = measure_cpu_seconds(
        lambda: InfluenceExplainer(pipeline, random_state=0).fit(*train).explain(*test)
    )
    rows = np.random.default_rng(0).choice(len(train[1]), N_CHECKED_ROWS, replace=False)
    losses = np.column_stack([compute_test_losses(dropped) for dropped in [[], *rows]])
    error = compute_relative_error(actual[:, rows], losses[:, 1:] - losses[:, :1])
    return fit_seconds, seconds / fit_seconds, error


def measure_pipeline_times(transformers, train, test):
    """Return one row of `report_pipeline_cost`'s table, without the first column."""
    pipeline = make_pipeline(*transformers, make_logistic_regression())

    def query_top_influences(model, test_row_count):
        test_rows = (array[:test_row_count] for array in test)
        return InfluenceExplainer(model).fit(*train).top_influences(*test_rows)

    def query_frozen_pipeline():
        frozen = FrozenEstimator(clone(transformers[0]).fit(train[0]))
        model = make_pipeline(frozen, *transformers[1:], make_logistic_regression())
        return query_top_influences(model, N_TEST)

    fit_seconds = measure_call(lambda: clone(pipeline).fit(*train)).seconds
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first_query_seconds = measure_call(lambda: query_top_influences(pipeline, 1)).seconds
        batch_seconds = measure_call(lambda: query_top_influences(pipeline, N_TEST)).seconds
    frozen_seconds = measure_call(query_frozen_pipeline).seconds
    return (
        fit_seconds,
        first_query_seconds / fit_seconds,
        batch_seconds,
        frozen_seconds,
        batch_seconds / frozen_seconds,
        "yes" if caught else "no",
    )
