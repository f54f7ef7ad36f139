"""Cost of small and large queries, by problem size and by number of threads."""

import time
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import data
import numpy as np
from joblib import cpu_count
from measure import measure_call, print_header, print_row
from problems import BenchmarkProblem, load_fashion_pair, make_logistic_regression
from sklearn.base import clone
from threadpoolctl import threadpool_limits


class ProblemShape(NamedTuple):
    rows: int
    columns: int
    classes: int
    test_rows: int


# Pairs of a shape and C. The library was not tuned on the second.
BASE_CONFIGURATIONS = [(ProblemShape(2000, 30, 3, 20), 1.0), (ProblemShape(1200, 60, 2, 50), 0.1)]


def build_cluster_problem(shape, C):
    X, y = data.make_gaussian_clusters(shape.rows + shape.test_rows, shape.columns, shape.classes)
    return BenchmarkProblem(
        make_logistic_regression(C), *data.split_train_test(X, y, shape.test_rows)
    )


def build_small_and_large_queries(problem):
    """Return a mapping from table label to a pair of functions of the explainer.

    The first function requests few test rows, training rows, groups or vectors, and the second
    many. An entry is None where the method has no query of that size.
    """
    test, test_row, (X, y) = problem.test, problem.get_test_row(0), problem.train
    few_rows, many_rows = np.arange(4), np.arange(200)
    new_labels = (y + 1) % (y.max() + 1)
    groups = many_rows.reshape(20, 10)
    output_count = problem.fit_measurement.result.coef_.shape[0]
    vectors = np.random.default_rng(0).normal(size=(20, output_count, X.shape[1] + 1))
    vectors = vectors.reshape(20, -1)
    arguments = {
        "explain": (test_row, test),
        "explain_prediction": (test_row[:1], test[:1]),
        "explain_params": ([few_rows], []),
        "top_influences": (test_row, test),
        "explain_features": ([*test_row, few_rows], [*test, many_rows]),
        "explain_metric": ([test_row[0], np.max], [test[0], np.max]),
        "explain_groups": ([*test_row, groups[:1]], [*test, groups]),
        "explain_additions": (
            [*test_row, X[few_rows], new_labels[few_rows]],
            [*test, X[many_rows], new_labels[many_rows]],
        ),
        "explain_relabel": (
            [*test_row, few_rows, new_labels[few_rows]],
            [*test, many_rows, new_labels[many_rows]],
        ),
        "refit_without": ([few_rows], [many_rows]),
        "smallest_flip": (test_row[:1], None),
        "inverse_hvp": ([vectors[0]], [vectors]),
        "s_test": (test_row, test),
        "check": (test_row, test),
        "self_influence": (None, []),
        "loo_predict": (None, []),
        "label_issues": (None, []),
        "diagnostics": (None, [] if y.max() == 1 else None),
    }
    queries = {
        f"`{name}`": [None if args is None else methodcaller(name, *args) for args in pair]
        for name, pair in arguments.items()
    }
    queries["`explain`, mean"] = None, methodcaller("explain", *test, reduce="mean")
    queries["`verify`"] = (
        methodcaller("verify", *test_row, rows=few_rows),
        methodcaller("verify", *test),
    )
    return queries


def measure_cpu_seconds(make_call, budget_seconds=0.1):
    """Return the minimum CPU time of up to ten calls, each of a new function from `make_call`."""
    durations = []
    while len(durations) < 10 and sum(durations) < budget_seconds:
        function = make_call()
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def measure_query_to_fit_time_ratios(problem):
    """Return a table column, as a mapping from (call, query size) to CPU time in scikit-learn fits.

    Each query runs on a new explainer, since queries cache their work. A query that does not exist
    maps to None. The first entry is the time of one fit, in milliseconds.
    """
    # Warm up, so that one-time work such as fitting the frozen model is not timed.
    problem.build_explainer().explain_params([0])
    fit_seconds = measure_cpu_seconds(
        lambda: partial(clone(problem.model).fit, *problem.train), budget_seconds=0.5
    )

    def measure_time_ratio(query):
        if query is None:
            return None
        return measure_cpu_seconds(lambda: partial(query, problem.build_explainer())) / fit_seconds

    return {
        ("One fit, ms", ""): 1000 * fit_seconds,
        ("Our `fit`", ""): measure_cpu_seconds(lambda: problem.build_explainer) / fit_seconds,
        **{
            (name, size): measure_time_ratio(query)
            for name, pair in build_small_and_large_queries(problem).items()
            for size, query in zip(("small", "large"), pair, strict=True)
        },
    }


def print_scaling_table(base_shape, C):
    shapes = {"{:,} × {}, {} classes, {} test rows".format(*base_shape): base_shape}
    for name, size in base_shape._asdict().items():
        shapes[f"10 × {name.replace('_', ' ')}"] = base_shape._replace(**{name: 10 * size})
    columns = [
        measure_query_to_fit_time_ratios(build_cluster_problem(shape, C))
        for shape in shapes.values()
    ]
    print_header("Fits", "Query", *shapes)
    for row_labels in columns[0]:
        values = [column[row_labels] for column in columns]
        if any(value is not None for value in values):
            print_row(*row_labels, *("–" if value is None else value for value in values))
    print()


def report_query_scaling():
    for base_shape, C in BASE_CONFIGURATIONS:
        print_scaling_table(base_shape, C)


def report_multithreading_speedup():
    """Print the wall time of each call with one thread and with one thread per core."""
    import pyinfluence  # Imported here, so that `report_query_scaling` does not require it.

    problem = BenchmarkProblem(make_logistic_regression(), *load_fashion_pair())
    model, test_row = problem.fit_measurement.result, problem.get_test_row(0)

    def bind_query(query, **params):
        return lambda: query(problem.build_explainer(**params))

    def run_pyinfluence():
        return pyinfluence.InfluenceFunctions().fit(model, *problem.train).explain(*problem.test)

    explain = methodcaller("explain", *problem.test)
    functions = {
        "scikit-learn's `fit`": lambda: clone(problem.model).fit(*problem.train),
        "pyinfluence, first order": run_pyinfluence,
        "`explain`, first order": bind_query(explain, method="first_order"),
        "`explain`": bind_query(explain),
        "`explain`, mean": bind_query(methodcaller("explain", *problem.test, reduce="mean")),
        "`top_influences`, 1 row": bind_query(methodcaller("top_influences", *test_row)),
        "`loo_predict`": bind_query(methodcaller("loo_predict")),
        "`refit_without`, 4 rows": bind_query(methodcaller("refit_without", np.arange(4))),
    }
    print_header(
        problem.shape_label, "One thread, seconds", f"{cpu_count()} threads, seconds", "Speed-up"
    )
    for name, function in functions.items():
        seconds = []
        for thread_count in (1, cpu_count()):
            with threadpool_limits(thread_count):
                seconds.append(measure_call(function).seconds)
        print_row(name, *seconds, seconds[0] / seconds[1])
