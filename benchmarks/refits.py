"""Time and error of skinfluence, compared with refitting in scikit-learn."""

from copy import deepcopy

import data
import numpy as np
import problems
import truth
from measure import compute_relative_error, measure_call, print_header, print_row
from problems import BenchmarkProblem, make_logistic_regression
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression


def report_default_method():
    """Compare `explain` with one default fit, and `verify` with warm-started refits.

    The time of `verify`'s baseline is extrapolated from five refits.
    """
    print_header(
        "Call",
        "Seconds",
        "MiB",
        "Error",
        "Reference error",
        "scikit-learn, seconds",
        "Fits",
        "Speed-up",
    )
    problem = BenchmarkProblem(LogisticRegression(), *problems.load_fashion_pair())
    (X, y), fit_seconds = problem.train, problem.fit_measurement.seconds
    measurement, row_indices = problem.time_explain(), np.arange(0, len(y), 40)
    expected, reference_error = problem.compute_exact_changes_and_error(row_indices)
    print_row(
        "`explain`",
        measurement.seconds,
        measurement.memory_mib,
        compute_relative_error(measurement.result[:, row_indices], expected),
        reference_error,
        fit_seconds,
        f"{measurement.seconds / fit_seconds:.1f}",
        "",
    )

    measurement = problem.time_query(lambda explainer: explainer.verify(*problem.test))
    row_indices = measurement.result.rows[:5]
    full_model = deepcopy(truth.refit_with_sklearn(problem.model, X, y)).set_params(
        solver="newton-cholesky"
    )
    refits = [
        measure_call(lambda i=i: deepcopy(full_model).fit(np.delete(X, i, 0), np.delete(y, i)), 0)
        for i in row_indices
    ]
    expected = problem.compute_expected_changes(row_indices)
    sklearn_seconds = len(measurement.result.rows) * np.mean([refit.seconds for refit in refits])
    print_row(
        "`verify`, 100 rows",
        measurement.seconds,
        measurement.memory_mib,
        "",
        compute_relative_error(measurement.result.actual[:, :5], expected),
        sklearn_seconds,
        "",
        f"{sklearn_seconds / measurement.seconds:.0f}",
    )


def report_model_families():
    """Print the cost and error of `explain` per family, and its speed-up over a refit per row."""
    print_header("Model", "Data", "Seconds", "MiB", "Error", "Reference error", "Speed-up")
    for name, problem in problems.iter_model_family_problems():
        measurement, row_count = problem.time_explain(budget_seconds=1), len(problem.train[1])
        row_indices = np.arange(0, row_count, 20)
        expected, reference_error = problem.compute_exact_changes_and_error(row_indices)
        print_row(
            f"`{type(problem.model).__name__}`",
            name,
            measurement.seconds,
            measurement.memory_mib,
            compute_relative_error(measurement.result[:, row_indices], expected),
            reference_error,
            row_count * problem.fit_measurement.seconds / measurement.seconds,
        )


def iter_large_problems():
    for name, n_test in (("10 classes", 1000), ("all test rows", 10_000)):
        test = (array[:n_test] for array in data.load_fashion_mnist(subset="t10k"))
        yield (
            f"Fashion-MNIST, {name}",
            BenchmarkProblem(make_logistic_regression(0.1), *data.load_fashion_mnist(), *test),
        )
    documents, y = data.load_newsgroups()
    test_documents, y_test = data.load_newsgroups(subset="test")
    vectorizer = TfidfVectorizer().fit(documents)
    X, X_test = vectorizer.transform(documents), vectorizer.transform(test_documents[:1000])
    yield (
        "TF-IDF, 20 classes",
        BenchmarkProblem(make_logistic_regression(10), X, y, X_test, y_test[:1000]),
    )


def report_large_problems():
    """Print the cost of `explain(reduce="mean")`, and its error at ranks 1, 10 and 50."""
    print_header("Data", "Seconds", "MiB", "One fit, seconds", "Fits", "Error", "`error_`")
    for name, problem in iter_large_problems():
        measurement, reported_error = problem.time_mean_influence()
        fit_seconds = problem.fit_measurement.seconds
        row_indices = np.argsort(-np.abs(measurement.result))[[0, 9, 49]]
        expected = problem.compute_expected_changes(row_indices).mean(axis=0)
        print_row(
            f"{name}, {problem.shape_label}",
            measurement.seconds,
            measurement.memory_mib,
            fit_seconds,
            measurement.seconds / fit_seconds,
            compute_relative_error(measurement.result[row_indices], expected),
            reported_error,
        )
