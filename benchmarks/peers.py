"""Time, memory and error of the same influences in skinfluence, pyinfluence and pyDVL."""

import numpy as np
import pyinfluence
import torch
from measure import compute_relative_error, measure_call, print_header, print_row
from problems import BenchmarkProblem, load_fashion_pair, make_logistic_regression
from pydvl.influence.torch import CgInfluence, LissaInfluence
from pydvl.influence.torch.preconditioner import NystroemPreconditioner
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge
from torch.utils.data import DataLoader, TensorDataset

from skinfluence import ConjugateGradient, LiSSA

TABLE_COLUMNS = ("Method", "Library", "Seconds", "MiB", "Error", "Our speed-up")
FASHION_CLASS_PAIRS = {
    "shirts": (0, 6),
    "pullovers and coats": (2, 4),
    "sneakers and boots": (7, 9),
}


def compute_first_order_reference(model, X, y, X_test, y_test):
    """Return first-order removal influences, (n_test, n_train), by a dense float64 solve.

    The formula of Koh and Liang (2017) is ``I[t, i] = g_t z_t' H^-1 z_i g_i``, with
    ``H = Z' diag(D) Z + l2 P``. Z is X with any intercept column, g and D are the first and second
    derivatives of a row's loss in its raw prediction, and P selects the penalised coefficients.
    `model` is a fitted `Ridge`, or a binary `LogisticRegression`, which is refitted to tol=1e-12.
    """
    if is_classifier(model):
        model = clone(model).set_params(solver="newton-cholesky", tol=1e-12).fit(X, y)
        p, p_test = (model.predict_proba(features)[:, 1] for features in (X, X_test))
        D, gradient, test_gradient, l2 = p * (1 - p), p - y, p_test - y_test, 1 / model.C
    else:
        D, l2 = np.ones(len(y)), model.alpha
        gradient, test_gradient = model.predict(X) - y, 2 * (model.predict(X_test) - y_test)
    Z, Z_test = (
        np.pad(features, ((0, 0), (0, int(model.fit_intercept))), constant_values=1)
        for features in (X, X_test)
    )
    H = Z.T * D @ Z + l2 * np.diag(np.arange(Z.shape[1]) < X.shape[1])
    return test_gradient[:, None] * np.linalg.solve(H, Z_test.T).T @ Z.T * gradient


def print_peer_comparison(title, expected, measurement, peer_measurements, columns=slice(None)):
    """Print a row per library, with the error of its result's `columns` against `expected`."""
    print_row(
        title,
        "skinfluence",
        measurement.seconds,
        measurement.memory_mib,
        compute_relative_error(measurement.result[:, columns], expected),
        "",
    )
    for name, peer in peer_measurements.items():
        relative_error = compute_relative_error(peer.result[:, columns], expected)
        print_row(
            "",
            name,
            peer.seconds,
            peer.memory_mib,
            relative_error,
            peer.seconds / measurement.seconds,
        )


def measure_pyinfluence(problem):
    model = problem.fit_measurement.result
    measurement = measure_call(
        lambda: pyinfluence.InfluenceFunctions().fit(model, *problem.train).explain(*problem.test)
    )
    # pyinfluence defines the squared loss with a factor of 1/2.
    measurement.result *= 1 if is_classifier(model) else 2
    return {"pyinfluence": measurement}


def iter_default_method_problems():
    """Yield a title, a problem, and the stride between the training rows to refit."""
    for name, class_pair in FASHION_CLASS_PAIRS.items():
        split = load_fashion_pair(class_pair)
        yield (
            f"{name}, C=1, default `tol`",
            BenchmarkProblem(make_logistic_regression(), *split),
            40,
        )
        yield (
            f"{name}, C=0.1, `tol=1e-8`",
            BenchmarkProblem(make_logistic_regression(0.1, tol=1e-8), *split),
            40,
        )
    X, y, X_test, y_test = load_fashion_pair()
    projection = np.random.default_rng(0).normal(size=(784, 4000)) / 28
    split = (
        np.maximum(X[:1000] @ projection, 0),
        y[:1000],
        np.maximum(X_test @ projection, 0),
        y_test,
    )
    for name, model in [("logistic", make_logistic_regression()), ("ridge", Ridge())]:
        yield f"1,000 × 4,000, {name}", BenchmarkProblem(model, *split), 1


def report_direct_solvers():
    """Compare with pyinfluence: first order against a dense solve, the default against refits."""
    print_header("First order", *TABLE_COLUMNS[1:])
    split = load_fashion_pair()
    for name, model in [
        ("shirts, `tol=1e-8`", make_logistic_regression(tol=1e-8)),
        ("shirts, default `tol`", make_logistic_regression()),
        ("shirts, ridge", Ridge()),
    ]:
        problem = BenchmarkProblem(model, *split)
        expected = compute_first_order_reference(problem.fit_measurement.result, *split)
        print_peer_comparison(
            name, expected, problem.time_explain(method="first_order"), measure_pyinfluence(problem)
        )

    print()
    print_header("Default method", *TABLE_COLUMNS[1:])
    reference_errors = []
    for name, problem, row_stride in iter_default_method_problems():
        row_indices = np.arange(0, len(problem.train[1]), row_stride)
        expected, reference_error = problem.compute_exact_changes_and_error(
            row_indices, n_checked=3
        )
        print_peer_comparison(
            name, expected, problem.time_explain(), measure_pyinfluence(problem), row_indices
        )
        reference_errors.append(reference_error)
    print(f"\nMaximum error of exact refits against scikit-learn's: {max(reference_errors):.2g}.")


def report_iterative_solvers():
    """Compare conjugate gradient and LiSSA with pyDVL's, against a dense first-order solve."""
    print_header(*TABLE_COLUMNS)
    split, weight_decay = load_fashion_pair(n_test=10), 0.01
    X, y, X_test, y_test = (torch.tensor(array, dtype=torch.float32) for array in split)
    # pyDVL penalises every parameter, so the model has no intercept.
    problem = BenchmarkProblem(
        make_logistic_regression(1 / (weight_decay * len(y)), fit_intercept=False, tol=1e-8), *split
    )
    expected = compute_first_order_reference(problem.fit_measurement.result, *split)
    network = torch.nn.Linear(784, 1, bias=False)
    network.weight.data = torch.tensor(problem.fit_measurement.result.coef_, dtype=torch.float32)

    def measure_pydvl(influence_class, batch_size, **params):
        def compute_influences():
            torch.manual_seed(0)
            loss = torch.nn.functional.binary_cross_entropy_with_logits
            influence_model = influence_class(
                network, loss, weight_decay, warn_on_max_iteration=False, **params
            )
            influence_model.fit(DataLoader(TensorDataset(X, y[:, None]), batch_size))
            influences = influence_model.influences(X_test, y_test[:, None], X, y[:, None])
            return influences.numpy() / len(y)

        return measure_call(compute_influences)

    peer_measurements = {
        "pyDVL, defaults": measure_pydvl(CgInfluence, 2000),
        "pyDVL, block CG with Nyström": measure_pydvl(
            CgInfluence, 2000, solve_simultaneously=True, preconditioner=NystroemPreconditioner(50)
        ),
    }
    print_peer_comparison(
        "CG", expected, problem.time_explain(solver=ConjugateGradient(1e-5)), peer_measurements
    )

    depth, scale, batch_size = 5000, 25.0, 256
    peer_measurements = {
        "pyDVL": measure_pydvl(LissaInfluence, batch_size, maxiter=depth, scale=scale)
    }
    lissa_measurement = problem.time_explain(
        solver=LiSSA(depth, scale, repeats=1, batch_size=batch_size)
    )
    print_peer_comparison(
        "LiSSA, the same recursion", expected, lissa_measurement, peer_measurements
    )
    peer_measurements = {"pyDVL, as above": peer_measurements["pyDVL"]}
    print_peer_comparison(
        "LiSSA, our defaults", expected, problem.time_explain(solver="lissa"), peer_measurements
    )
