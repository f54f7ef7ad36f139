"""CPU time of four kinds of query on bare models, against their cost targets."""

import time

import data
import numpy as np
import problems
import pyinfluence
import truth
from measure import compute_relative_error, print_header, print_row
from problems import BenchmarkProblem, make_logistic_regression
from sklearn.base import clone


def measure_interleaved_calls(functions, repeat_count):
    """Return each function's minimum CPU time, and its last result.

    The functions are called in turn, so that a change in the machine's load affects all of them.
    """
    seconds, results = np.full(len(functions), np.inf), [None] * len(functions)
    for _ in range(repeat_count):
        for index, function in enumerate(functions):
            start = time.process_time()
            results[index] = function()
            seconds[index] = min(seconds[index], time.process_time() - start)
    return seconds, results


def print_cost_row(title, target, problem, query, compute_error, repeat_count, baseline=None):
    """Print the time of `query()`, divided by that of `baseline()`.

    The default `baseline` is scikit-learn's fit. `compute_error` maps the result to its error.
    """
    # The first explainer fits the frozen model, which must not be timed.
    problem.build_explainer()
    (baseline_seconds, seconds), (_, result) = measure_interleaved_calls(
        [baseline or (lambda: clone(problem.model).fit(*problem.train)), query], repeat_count
    )
    print_row(
        title, seconds, baseline_seconds, seconds / baseline_seconds, target, compute_error(result)
    )


def print_explain_row(title, target, problem, sample_count, repeat_count, baseline=None):
    """Print a row for `explain`, with its error on `sample_count` rows, sampled by their loss.

    The reference is `explain_groups`, of which two columns must agree with scikit-learn's refits.
    """
    row_indices, scale = truth.sample_rows_by_loss(problem.model, *problem.train, sample_count)
    expected, reference_error = problem.compute_exact_changes_and_error(row_indices, n_checked=2)
    assert reference_error < 1e-3, f"reference_error={reference_error:.2g}"
    print_cost_row(
        title,
        target,
        problem,
        lambda: problem.build_explainer().explain(*problem.test),
        lambda result: compute_relative_error(scale * result[:, row_indices], scale * expected),
        repeat_count,
        baseline,
    )


def print_narrow_query_rows():
    split = data.split_train_test(*data.make_gaussian_clusters(1201, 600, 2), 1)
    problem, group = BenchmarkProblem(make_logistic_regression(0.1), *split), np.arange(10)
    print_cost_row(
        "one group, 1,200 × 600, over one fit",
        5,
        problem,
        lambda: problem.build_explainer().explain_groups(*problem.test, [group]),
        lambda result: compute_relative_error(result, problem.compute_expected_changes([group])),
        repeat_count=20,
    )
    print_cost_row(
        "`top_influences`, 1,200 × 600, over one fit",
        5,
        problem,
        lambda: problem.build_explainer().top_influences(*problem.test),
        lambda table: compute_relative_error(
            table["change_if_removed"], problem.compute_expected_changes(table["position"])[0]
        ),
        repeat_count=20,
    )


def print_first_order_row():
    """Print a row for the first-order method, with its error against CG at a tight tolerance."""
    problem = BenchmarkProblem(make_logistic_regression(), *problems.make_cluster_split(10))
    print_cost_row(
        '`method="first_order"`, ten classes, over the default method',
        1,
        problem,
        lambda: problem.build_explainer(method="first_order").explain(*problem.test),
        lambda result: compute_relative_error(
            result, problem.build_explainer(solver="cg").explain(*problem.test)
        ),
        repeat_count=3,
        baseline=lambda: problem.build_explainer().explain(*problem.test),
    )


def print_pyinfluence_row(name, class_pair):
    problem = BenchmarkProblem(make_logistic_regression(), *problems.load_fashion_pair(class_pair))
    model = problem.fit_measurement.result
    print_explain_row(
        f"`explain`, {name}, C=1, over pyinfluence",
        0.5,
        problem,
        sample_count=300,
        repeat_count=5,
        baseline=lambda: (
            pyinfluence.InfluenceFunctions().fit(model, *problem.train).explain(*problem.test)
        ),
    )


def report_cost_targets():
    """Print each query's time, including `fit`, as a multiple of its baseline's, and its error."""
    print_header("Work", "Seconds", "Baseline, seconds", "Ratio", "Target, at most", "Error")
    problem = BenchmarkProblem(make_logistic_regression(), *problems.make_cluster_split(100))
    print_explain_row(
        "`explain`, 100 classes, over one fit", 60, problem, sample_count=30, repeat_count=2
    )
    print_narrow_query_rows()
    print_first_order_row()
    for name, class_pair in [
        ("shirts", (0, 6)),
        ("pullovers and coats", (2, 4)),
        ("sneakers and boots", (7, 9)),
    ]:
        print_pyinfluence_row(name, class_pair)
