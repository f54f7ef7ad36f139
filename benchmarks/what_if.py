"""Time and error of `diagnostics`, `top_groups` and `explain_additions`."""

import data
import numpy as np
import statsmodels.api as sm
import truth
from measure import compute_relative_error, measure_call, print_header, print_row
from problems import BenchmarkProblem, make_logistic_regression
from sklearn.linear_model import LinearRegression


def report_regression_diagnostics():
    """Compare `diagnostics` with statsmodels' `OLSInfluence.summary_frame`."""
    print_header("Least squares", "Seconds", "statsmodels, seconds", "Speed-up", "Largest error")
    X, y = (array[:10_100] for array in data.load_rand_visits())
    problem = BenchmarkProblem(LinearRegression(), *data.split_train_test(X, y))
    measurement = problem.time_query(lambda explainer: explainer.diagnostics())
    X, y = problem.train
    ols_fit = sm.OLS(y, sm.add_constant(X, prepend=False)).fit()
    peer = measure_call(lambda: ols_fit.get_influence().summary_frame())
    columns = ["hat_diag", "cooks_d", "student_resid", "dffits", *peer.result.filter(like="dfb_")]
    actual, expected = measurement.result.to_numpy(), peer.result[columns].to_numpy()
    print_row(
        f"RAND, {problem.shape_label}",
        measurement.seconds,
        peer.seconds,
        peer.seconds / measurement.seconds,
        max(map(compute_relative_error, actual.T, expected.T)),
    )


def report_top_groups():
    """Print the cost of `top_groups`, and the error of its first and last three groups."""
    print_header("`top_groups`", "Groups", "Seconds", "MiB", "Fits", "Error")
    frame, income = data.load_adult_census()
    X = data.make_adult_encoder().fit_transform(frame)
    problem = BenchmarkProblem(
        make_logistic_regression(), *data.split_train_test(X, income.to_numpy(), 1000)
    )
    group_ids = np.arange(len(problem.train[1])) % 3000
    measurement = problem.time_query(
        lambda explainer: explainer.top_groups(*problem.test, group_ids, n_random=0)
    )
    actual = measurement.result["change_if_removed"].iloc[[0, 1, 2, -3, -2, -1]]
    expected = problem.compute_expected_changes(
        [np.flatnonzero(group_ids == group_id) for group_id in actual.index]
    )
    print_row(
        f"Adult, {problem.shape_label}",
        f"{len(measurement.result):,}",
        measurement.seconds,
        measurement.memory_mib,
        measurement.seconds / problem.fit_measurement.seconds,
        compute_relative_error(actual, expected.mean(axis=0)),
    )


def report_additions():
    """Print the cost of `explain_additions`, and the error of its five largest columns."""
    print_header("`explain_additions`", "Candidates", "Seconds", "MiB", "Result, MiB", "Error")
    X, y, X_new, y_new = data.split_train_test(*data.make_logistic_dataset(110_100), 100_000)
    problem = BenchmarkProblem(make_logistic_regression(), *data.split_train_test(X, y))
    measurement = problem.time_query(
        lambda explainer: explainer.explain_additions(*problem.test, X_new, y_new)
    )
    X, y = problem.train
    checked_indices, expected = np.argsort(-np.linalg.norm(measurement.result, axis=0))[:5], []
    for i in checked_indices:
        # The effect of adding a row is minus that of removing it from the augmented set.
        augmented = np.vstack([X, X_new[i]]), np.append(y, y_new[i])
        expected.append(
            -truth.compute_refit_loss_changes(problem.model, *augmented, *problem.test, [len(y)])
        )
    print_row(
        f"logistic, {problem.shape_label}",
        f"{len(y_new):,}",
        measurement.seconds,
        measurement.memory_mib,
        measurement.result.nbytes / 2**20,
        compute_relative_error(measurement.result[:, checked_indices], np.hstack(expected)),
    )


def report_what_if_queries():
    for print_table in (report_regression_diagnostics, report_top_groups, report_additions):
        print_table()
        print()
