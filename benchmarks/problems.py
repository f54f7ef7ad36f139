"""Models and data sets that several suites share, and timing of explainer queries on them."""

from functools import cached_property

import data
import numpy as np
import truth
from measure import compute_relative_error, measure_call
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer


class BenchmarkProblem:
    """An unfitted model with its training and test rows."""

    def __init__(self, model, X, y, X_test, y_test):
        self.model, self.train, self.test = model, (X, y), (X_test, y_test)

    @cached_property
    def fit_measurement(self):
        """The `Measurement` of scikit-learn's `fit`; its result is the fitted model."""
        return measure_call(lambda: clone(self.model).fit(*self.train), budget_seconds=1)

    @property
    def shape_label(self):
        return "{:,} × {:,}".format(*self.train[0].shape)

    def get_test_row(self, row_index):
        return tuple(array[row_index : row_index + 1] for array in self.test)

    def build_explainer(self, **params):
        frozen = FrozenEstimator(self.fit_measurement.result)
        return InfluenceExplainer(frozen, random_state=0, **params).fit(*self.train)

    def time_query(self, query, budget_seconds=2.0, **params):
        """Time `fit` plus `query(explainer)`, on a new explainer since queries cache their work."""
        _ = self.fit_measurement  # Evaluate the cached property outside the timed region.
        return measure_call(lambda: query(self.build_explainer(**params)), budget_seconds)

    def time_explain(self, **params):
        return self.time_query(lambda explainer: explainer.explain(*self.test), **params)

    def time_all_row_query(self, method_name, *args, **options):
        """Time a query over all training rows; return the `Measurement` and `error_`."""
        measurement = self.time_query(
            lambda explainer: (getattr(explainer, method_name)(*args, **options), explainer.error_)
        )
        measurement.result, reported_error = measurement.result
        return measurement, reported_error

    def time_mean_influence(self):
        return self.time_all_row_query("explain", *self.test, reduce="mean")

    def time_first_query(self, budget_seconds=2.0):
        """Time `fit` plus `top_influences` for one test row. The result is the explainer."""

        def run_query(explainer):
            explainer.top_influences(*self.get_test_row(0))
            return explainer

        return self.time_query(run_query, budget_seconds)

    def compute_expected_changes(self, groups):
        """Return the test loss changes, (n_test, n_groups), from scikit-learn's refits."""
        return truth.compute_refit_loss_changes(self.model, *self.train, *self.test, groups)

    def compute_exact_changes_and_error(self, row_indices, n_checked=5):
        """Return the loss changes from `explain_groups`, and their relative error.

        The error is measured against scikit-learn's refits, on the `n_checked` rows of
        `row_indices` with the largest changes.
        """
        changes = self.build_explainer().explain_groups(*self.test, row_indices[:, None])
        checked_indices = np.argsort(-np.linalg.norm(changes, axis=0))[:n_checked]
        return changes, compute_relative_error(
            changes[:, checked_indices], self.compute_expected_changes(row_indices[checked_indices])
        )


def make_logistic_regression(C=1.0, **params):
    return lm.LogisticRegression(C=C, max_iter=10_000, **params)


def load_fashion_pair(class_pair=(0, 6), n_test=100):
    """Return a train-test split of two Fashion-MNIST classes; by default T-shirts and shirts."""
    (X, y), (X_test, y_test) = (
        data.load_fashion_mnist(class_pair),
        data.load_fashion_mnist(class_pair, "t10k"),
    )
    return X, (y == class_pair[1]) * 1, X_test[:n_test], (y_test[:n_test] == class_pair[1]) * 1


def load_embedding_split():
    X, y = data.load_newsgroup_embeddings()
    return data.split_train_test(X[:3600], y[:3600])


def make_cluster_split(class_count, feature_count=384, row_count=5000):
    return data.split_train_test(
        *data.make_gaussian_clusters(row_count + 100, feature_count, class_count)
    )


def load_newsgroups_tfidf(row_count=None, classes=None, **params):
    documents, topics = (array[:row_count] for array in data.load_newsgroups(classes))
    return TfidfVectorizer(**params).fit_transform(documents), topics


def iter_model_family_problems():
    """Yield a data set name and a `BenchmarkProblem` for each model family."""
    frame, income = data.load_adult_census()
    adult = data.make_adult_encoder().set_params(sparse_threshold=0).fit_transform(frame)
    is_high_income, hours = (
        income.to_numpy() != income.min(),
        frame["hours-per-week"].to_numpy(float),
    )
    rand_features, visit_counts = data.load_rand_visits()
    adult_without_hours = np.delete(
        adult, frame.select_dtypes("number").columns.get_loc("hours-per-week"), axis=1
    )
    for model, name, X, y in [
        (lm.LinearRegression(), "RAND", scale(rand_features), visit_counts),
        (lm.Ridge(), "Adult", adult_without_hours, hours),
        (lm.RidgeClassifier(), "Adult", adult, is_high_income),
        (lm.PoissonRegressor(), "RAND", scale(rand_features), visit_counts),
        (lm.TweedieRegressor(power=1.5), "RAND", scale(rand_features), visit_counts),
        (lm.GammaRegressor(), "Adult", adult_without_hours, hours),
        (lm.Lasso(0.05), "Adult", adult_without_hours, hours),
        (lm.ElasticNet(0.05), "Adult", adult_without_hours, hours),
        (
            lm.LogisticRegression(l1_ratio=1, solver="liblinear", C=0.1),
            "Adult",
            adult,
            is_high_income,
        ),
        (LinearSVC(), "Adult", adult, is_high_income),
        (KernelRidge(kernel="rbf"), "Adult", adult_without_hours, hours),
    ]:
        row_count = 3000 if isinstance(model, KernelRidge) else 20_000
        yield name, BenchmarkProblem(model, X[:row_count], y[:row_count], X[-100:], y[-100:])
