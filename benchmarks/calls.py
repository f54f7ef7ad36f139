"""Run time of each public method, by data set, number of rows and `n_jobs`."""

from functools import partial
from operator import methodcaller

import data
import numpy as np
import problems
from measure import measure_call, print_header, print_row
from problems import BenchmarkProblem, make_logistic_regression
from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale

from skinfluence import LiSSA


def build_public_calls(problem):
    """Return a mapping from table label to a function of the explainer that makes the call."""
    test, test_row, row_indices = problem.test, problem.get_test_row(0), np.arange(100)
    classes, class_indices = np.unique(
        np.asarray(problem.train[1])[row_indices], return_inverse=True
    )
    groups = np.arange(200).reshape(10, 20)
    return {
        "`predict`, 1 row": methodcaller("predict", test_row[0]),
        "`explain`, 1 row": methodcaller("explain", *test_row),
        "`explain`": methodcaller("explain", *test),
        "`explain`, mean": methodcaller("explain", *test, reduce="mean"),
        "`explain_prediction`": methodcaller("explain_prediction", test[0]),
        "`explain_params`, 100 rows": methodcaller("explain_params", row_indices),
        "`self_influence`": methodcaller("self_influence"),
        "`check`": methodcaller("check", *test),
        "`s_test`": methodcaller("s_test", *test),
        "`top_influences`": methodcaller("top_influences", *test),
        "`verify`": methodcaller("verify", *test),
        "`explain_groups`, 10 of 20 rows": methodcaller("explain_groups", *test, groups),
        "`explain_additions`, 100 rows": methodcaller("explain_additions", *test, *test),
        "`explain_relabel`, 100 rows": methodcaller(
            "explain_relabel", *test, row_indices, classes[1 - class_indices]
        ),
        "`loo_predict`": methodcaller("loo_predict"),
        "`label_issues`": methodcaller("label_issues"),
        "`diagnostics`": methodcaller("diagnostics"),
        "`explain_features`, 100 rows": methodcaller("explain_features", *test, row_indices),
        "`explain_metric`": methodcaller("explain_metric", test[0], np.mean),
        "`smallest_flip`": methodcaller("smallest_flip", test_row[0]),
    }


def time_first_and_repeated_call(problem, query):
    """Return the milliseconds of `fit` plus `query(explainer)`, and of a repeated `query`."""
    first = problem.time_query(lambda explainer: (explainer, query(explainer)), budget_seconds=0.3)
    repeated = measure_call(partial(query, first.result[0]), budget_seconds=0.1)
    return 1000 * first.seconds, 1000 * repeated.seconds


def report_call_times():
    cancer, columns = load_breast_cancer(), {}
    for name, model, X, y in [
        ("Array", make_logistic_regression(), scale(cancer.data), cancer.target),
        ("Array", make_logistic_regression(), *data.load_fashion_mnist([2, 4])),
        (
            "Sparse",
            make_logistic_regression(),
            *problems.load_newsgroups_tfidf(classes=["sci.med", "sci.space"]),
        ),
        (
            "DataFrame in a Pipeline",
            make_pipeline(data.make_adult_encoder(), make_logistic_regression()),
            *data.load_adult_census(),
        ),
    ]:
        problem = BenchmarkProblem(model, *data.split_train_test(X, y))
        milliseconds = {("scikit-learn's `fit`", ""): 1000 * problem.fit_measurement.seconds}
        fit_measurement = problem.time_query(lambda explainer: explainer, budget_seconds=0.5)
        milliseconds["`fit`", ""] = 1000 * fit_measurement.seconds
        for call_name, query in build_public_calls(problem).items():
            first, repeated = time_first_and_repeated_call(problem, query)
            milliseconds[call_name, "first"] = first
            milliseconds[call_name, "repeated"] = repeated
        columns[f"{name}, {problem.shape_label}"] = milliseconds
    print_header("Milliseconds", "Run", *columns)
    for row_labels in milliseconds:
        print_row(*row_labels, *(column[row_labels] for column in columns.values()))


def report_row_count_scaling():
    print_header(
        "Rows × 50",
        "Data, MiB",
        "`fit`, seconds",
        "`fit`, MiB",
        "With 1 test row, seconds",
        "With 1,000 test rows, seconds",
        "With 1,000 test rows, MiB",
    )
    for row_count in (10_000, 100_000, 1_000_000):
        split = data.split_train_test(*data.make_logistic_dataset(row_count + 1000), 1000)
        problem = BenchmarkProblem(make_logistic_regression(), *split)
        fit_only = problem.time_query(lambda explainer: None, budget_seconds=4)
        single_query = problem.time_first_query(budget_seconds=4)
        batch_query = problem.time_query(methodcaller("top_influences", *problem.test))
        print_row(
            f"{row_count:,}",
            problem.train[0].nbytes / 2**20,
            fit_only.seconds,
            fit_only.memory_mib,
            single_query.seconds,
            batch_query.seconds,
            batch_query.memory_mib,
        )


def report_n_jobs_speedup():
    print_header(
        "LiSSA, depth 50,000, batch 1", "`n_jobs=1`, seconds", "`n_jobs=2`, seconds", "Speed-up"
    )
    problem = BenchmarkProblem(
        make_logistic_regression(0.1), *data.split_train_test(*data.load_mnist([1, 7]), 1)
    )
    for repeats in (4, 5):
        lissa = LiSSA(depth=50_000, scale=50, batch_size=1, repeats=repeats)
        serial_seconds, parallel_seconds = (
            problem.time_explain(budget_seconds=6, solver=lissa, n_jobs=n_jobs).seconds
            for n_jobs in (1, 2)
        )
        print_row(
            f"{repeats} repeats",
            serial_seconds,
            parallel_seconds,
            serial_seconds / parallel_seconds,
        )
