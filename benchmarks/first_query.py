"""Cost of the first query after `fit`, in seconds and as a multiple of scikit-learn's `fit`."""

from functools import partial
from pathlib import Path

import data
import numpy as np
import problems
import truth
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter
from measure import compute_relative_error, measure_call, print_header, print_row
from problems import BenchmarkProblem, make_logistic_regression
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance
from sklearn.svm import LinearSVC

PLOT_PATH = Path(__file__).parents[1] / "docs" / "first_answer.png"


def iter_logistic_datasets():
    yield "Fashion-MNIST shirts", problems.load_fashion_pair()
    yield "MNIST", data.split_train_test(*data.load_mnist())
    yield "MiniLM", problems.load_embedding_split()
    yield "clusters", problems.make_cluster_split(100)
    frame, income = data.load_adult_census()
    yield (
        "Adult, sparse",
        data.split_train_test(data.make_adult_encoder().fit_transform(frame), income.to_numpy()),
    )
    X, topics = problems.load_newsgroups_tfidf()
    yield "TF-IDF", data.split_train_test(X, topics < "rec.sport")
    yield "TF-IDF", data.split_train_test(*problems.load_newsgroups_tfidf(4100, min_df=3))


def iter_benchmark_cases():
    for name, split in iter_logistic_datasets():
        for C in (0.01, 1, 100):
            yield f"logistic, C={C}", name, BenchmarkProblem(make_logistic_regression(C), *split)
    yield "`LinearSVC`", "clusters", BenchmarkProblem(LinearSVC(), *problems.make_cluster_split(10))
    for name, problem in problems.iter_model_family_problems():
        yield f"`{type(problem.model).__name__}`", name, problem


def report_first_query_time():
    """Print the cost of `fit` plus one `top_influences` query, and of each further test row."""
    print_header(
        "Model",
        "Data",
        "Classes",
        "One fit, seconds",
        "First query, seconds",
        "First query, fits",
        "Next test row, fits",
    )
    for model_name, dataset_name, problem in iter_benchmark_cases():
        sklearn_fit = problem.fit_measurement
        first_query = problem.time_first_query(budget_seconds=1)
        explainer = first_query.result
        next_query_seconds = [
            measure_call(partial(explainer.top_influences, *problem.get_test_row(index)), 0).seconds
            for index in (1, 2, 3)
        ]
        print_row(
            model_name,
            f"{dataset_name}, {problem.shape_label}",
            len(getattr(sklearn_fit.result, "classes_", ())) or "",
            sklearn_fit.seconds,
            first_query.seconds,
            first_query.seconds / sklearn_fit.seconds,
            np.mean(next_query_seconds) / sklearn_fit.seconds,
        )


def report_first_query_scaling():
    """Print and plot the first query's time against the numbers of classes and features."""
    # Axis label: panel title, the parameter of `make_cluster_split` that varies, and its values.
    sweeps = {
        "Classes": ("5,000 × 384", "class_count", (2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100)),
        "Width": (
            "5,000 rows, 10 classes",
            "feature_count",
            (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536),
        ),
    }
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    print_header("Parameter", "Value", "One fit, seconds", "First query, seconds", "Fits")
    for ax, (xlabel, (title, param_name, values)) in zip(axes, sweeps.items(), strict=True):
        timings = []
        for value in values:
            split = problems.make_cluster_split(**{"class_count": 10, param_name: value})
            problem = BenchmarkProblem(make_logistic_regression(), *split)
            fit_seconds = problem.fit_measurement.seconds
            query_seconds = problem.time_first_query(budget_seconds=1).seconds
            timings.append((fit_seconds, query_seconds))
            print_row(param_name, value, fit_seconds, query_seconds, query_seconds / fit_seconds)
        fit_times, query_times = np.transpose(timings)
        ax.loglog(values, query_times, "o-", label="skinfluence: fit and top_influences")
        ax.loglog(values, fit_times, "s-", label="scikit-learn: one fit")
        ax.loglog(values, 10 * fit_times, ":", color="grey", label="ten fits")
        ax.set(title=title, xlabel=xlabel, xticks=values[::2])
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_locator(NullLocator())
    axes[0].set_ylabel("Seconds")
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PLOT_PATH, dpi=110)


def iter_multiclass_problems():
    yield (
        "MiniLM, 20 classes, C=10",
        BenchmarkProblem(make_logistic_regression(10), *problems.load_embedding_split()),
    )
    yield (
        "clusters, 30 classes",
        BenchmarkProblem(make_logistic_regression(), *problems.make_cluster_split(30)),
    )
    yield (
        "clusters, 100 classes",
        BenchmarkProblem(make_logistic_regression(), *problems.make_cluster_split(100)),
    )
    yield (
        "`LinearSVC`, clusters, 10 classes",
        BenchmarkProblem(LinearSVC(), *problems.make_cluster_split(10)),
    )


def iter_calls_with_expected_values(problem, row_indices):
    """Yield a method's name, its arguments, its expected values and their baseline.

    The expected values come from scikit-learn's refits, with `row_indices` on the last axis. The
    baseline is subtracted before comparing; it is 0 for methods that already return changes.
    """
    model, (X, y) = problem.model, problem.train
    yield "explain", problem.test, problem.compute_expected_changes(row_indices), 0

    full_model = truth.refit_with_sklearn(model, X, y)
    refits = [(truth.refit_with_sklearn(model, X, y, i), X[[i]], y[[i]]) for i in row_indices]
    loo_losses = np.concatenate([truth.compute_row_losses(*refit) for refit in refits])
    full_fit_losses = truth.compute_row_losses(full_model, X[row_indices], y[row_indices])
    yield "self_influence", (), loo_losses - full_fit_losses, 0

    method = "predict_proba" if hasattr(model, "predict_proba") else "decision_function"
    loo_predictions = np.vstack([getattr(loo_model, method)(x) for loo_model, x, _ in refits])
    yield "loo_predict", (method,), loo_predictions.T, getattr(full_model, method)(X[row_indices]).T


def report_all_row_queries():
    """Print the cost and error of queries over all training rows, for multiclass models."""
    print_header("Model", "Call", "Seconds", "MiB", "Fits", "Error", "`error_`")
    for name, problem in iter_multiclass_problems():
        row_indices, scale = truth.sample_rows_by_loss(problem.model, *problem.train, 30)
        calls = iter_calls_with_expected_values(problem, row_indices)
        for method_name, args, expected, baseline in calls:
            measurement, reported_error = problem.time_all_row_query(method_name, *args)
            result = measurement.result
            actual = result[:, row_indices] if method_name == "explain" else result[row_indices].T
            print_row(
                name,
                f"`{method_name}`",
                measurement.seconds,
                measurement.memory_mib,
                measurement.seconds / problem.fit_measurement.seconds,
                compute_relative_error(scale * (actual - baseline), scale * (expected - baseline)),
                reported_error,
            )
            name = ""


def report_mean_influence():
    """Print the cost of `explain(reduce="mean")`, and the error of its five largest entries."""
    print_header(
        "Poisson, training rows", "Test rows", "One fit, seconds", "Seconds", "Fits", "Error"
    )
    for n_train, n_test in [(54_000, 14_000), (540_000, 140_000)]:
        problem = BenchmarkProblem(
            PoissonRegressor(alpha=1e-4),
            *data.split_train_test(*data.make_poisson_dataset(n_train + n_test), n_test),
        )
        measurement, _ = problem.time_mean_influence()
        fit_seconds = problem.fit_measurement.seconds
        row_indices = np.argsort(-np.abs(measurement.result))[:5]
        X_test, y_test = problem.test
        baseline_loss, *refit_losses = (
            mean_poisson_deviance(
                y_test, truth.refit_with_sklearn(problem.model, *problem.train, i).predict(X_test)
            )
            for i in ((), *row_indices)
        )
        expected = np.subtract(refit_losses, baseline_loss)
        print_row(
            f"{n_train:,}",
            f"{n_test:,}",
            fit_seconds,
            measurement.seconds,
            measurement.seconds / fit_seconds,
            compute_relative_error(measurement.result[row_indices], expected),
        )


def report_linear_probe():
    """Print the first query's cost for a 100-class linear probe on float32 embeddings."""
    print_header("Data", "Data, MiB", "One fit, seconds", "First query, seconds", "Fits", "MiB")
    X, y = data.make_gaussian_clusters(50_100, 768, 100, spread=4)
    problem = BenchmarkProblem(
        make_logistic_regression(), *data.split_train_test(X.astype(np.float32), y)
    )
    measurement, fit_seconds = problem.time_first_query(), problem.fit_measurement.seconds
    print_row(
        f"{problem.shape_label}, 100 classes",
        problem.train[0].nbytes / 2**20,
        fit_seconds,
        measurement.seconds,
        measurement.seconds / fit_seconds,
        measurement.memory_mib,
    )
