"""The public solvers: accuracy, determinism, memory use, divergence and parameter search."""

import re

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    compute_relative_error,
    load_dataset,
    make_binary_dataset,
    make_logistic_regression,
    measure_peak_mib,
)
from scipy.stats import spearmanr
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

from skinfluence import Cholesky, ConjugateGradient, InfluenceExplainer, LiSSA, fidelity_score
from skinfluence.solvers._lissa_recursion import LissaRecursion

X, y, X_test, y_test = load_dataset("cancer-scaled")
ESTIMATOR = make_logistic_regression(C=0.1)


def fit_explainer(solver, **params):
    return InfluenceExplainer(ESTIMATOR, solver=solver, random_state=0, **params).fit(X, y)


def compute_dense_hessian():
    p = (
        make_logistic_regression(C=0.1, solver="newton-cholesky", tol=1e-12)
        .fit(X, y)
        .predict_proba(X)[:, 1]
    )
    Z = np.column_stack([X, np.ones(len(y))])
    return Z.T * (p * (1 - p)) @ Z + np.diag([10.0] * 30 + [0])


@pytest.mark.parametrize("solver", [Cholesky(), ConjugateGradient(), LiSSA(tol=1e-7)])
def test_solve_equals_dense_solve_at_any_rhs_scale(solver):
    B = np.random.default_rng(0).normal(size=(4, 31)) * np.array([[1e-200], [1], [0], [1e200]])
    solution = fit_explainer(solver).solver_.solve(B[:, None])
    assert_allclose(
        solution.values[:, 0], np.linalg.solve(compute_dense_hessian(), B.T).T, rtol=1e-4
    )
    assert not hasattr(solver, "hessian_")


def test_solver_name_selects_method_and_solver_class():
    for solver, method, solver_class in [
        ("auto", "newton", Cholesky),
        ("cholesky", "newton", Cholesky),
        ("cg", "first_order", ConjugateGradient),
        ("lissa", "first_order", LiSSA),
    ]:
        explainer = fit_explainer(solver)
        assert (explainer.method_, type(explainer.solver_)) == (method, solver_class)


def test_lissa_with_numeric_params_equals_published_recursion():
    # When all rows have the same outer product, every batch has the full Hessian.
    signs = np.resize([1.0, -1.0], 20)
    X_train, y_train = signs[:, None] * [1.0, 2.0], np.arange(20.0)
    lissa = LiSSA(depth=30, scale=40, batch_size=3, damping=0.1, repeats=2, tol=1)
    estimator = Ridge(alpha=4, fit_intercept=False)
    solver = InfluenceExplainer(estimator, solver=lissa).fit(X_train, y_train).solver_
    mean_hessian, v = (X_train.T @ X_train + 4 * np.eye(2)) / 20, np.array([1.0, -3.0])
    u = v
    for _ in range(30):
        u = v + u - (mean_hessian + 0.1 * np.eye(2)) @ u / 40
    assert_allclose(20 * solver.solve(v[None, None]).values[0, 0], u / 40)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", [LiSSA(), LiSSA(depth=300, scale=20, batch_size=1)])
def test_lissa_is_independent_of_n_jobs_and_test_batch(solver):
    serial = fit_explainer(solver).explain(X_test, y_test)
    assert_array_equal(fit_explainer(solver, n_jobs=2).explain(X_test, y_test), serial)
    assert_allclose(
        fit_explainer(solver).explain(X_test[3:4], y_test[3:4]), serial[3:4], atol=1e-12
    )
    assert (
        compute_relative_error(
            fit_explainer(solver).set_params(random_state=1).fit(X, y).explain(X_test, y_test),
            serial,
        )
        > 0
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_lissa_memory_does_not_grow_with_depth():
    def measure_explain_peak_mib(depth):
        explainer = fit_explainer(LiSSA(depth=depth, scale=50, batch_size=8, repeats=1))
        return measure_peak_mib(lambda: explainer.explain(X_test[:1], y_test[:1]))

    assert measure_explain_peak_mib(10 * len(y)) < 1.2 * measure_explain_peak_mib(50)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("depth", [3, 500, "auto"])
@pytest.mark.parametrize("batch_size", [1, "auto"])
def test_divergence_error_suggests_stable_scale(depth, batch_size):
    lissa = LiSSA(depth=depth, scale=0.01, batch_size=batch_size, tol=0.1)
    with pytest.raises(ValueError, match="diverged") as exc_info:
        fit_explainer(lissa).explain(X_test, y_test)
    scale = float(re.search(r"Use scale=(\S+)", str(exc_info.value))[1])
    assert (
        fit_explainer(lissa.set_params(scale=scale, depth=2000))
        .check(X_test, y_test)
        .relative_error
        < 0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize(
    "solver", [LiSSA(depth=5, scale=1e6), ConjugateGradient(max_iter=1, tol=1e-30)]
)
def test_unconverged_solve_warns_with_relative_error(solver, n_jobs):
    with pytest.warns(ConvergenceWarning, match="relative error of about"):
        fit_explainer(solver, n_jobs=n_jobs).explain(X_test, y_test)


def test_check_reports_true_error():
    explainer = fit_explainer(LiSSA(depth=20, scale=10, tol=1))
    actual, expected = (
        explainer.explain(X_test, y_test),
        fit_explainer("cholesky", method="first_order").explain(X_test, y_test),
    )
    result = explainer.check(X_test, y_test)
    assert result.relative_error == pytest.approx(compute_relative_error(actual, expected))
    assert result.rank_correlation == pytest.approx(
        np.mean(
            [
                spearmanr(actual_row, expected_row)[0]
                for actual_row, expected_row in zip(actual, expected, strict=True)
            ]
        )
    )
    assert 0.01 < result.residual < 1
    assert fit_explainer("auto").check(X_test, y_test).relative_error < 1e-8


@pytest.mark.filterwarnings("ignore")
def test_fidelity_grid_search_ranks_by_true_error_and_handles_divergence():
    X_all, y_all = np.vstack([X, X_test]), np.append(y, y_test)
    param_grid = {
        "solver__depth": [10, 100, 1000],
        "solver__scale": [0.01, 5],
        "solver__repeats": [2],
    }
    explainer = InfluenceExplainer(ESTIMATOR, solver=LiSSA(), random_state=0)
    split = [(np.arange(len(y)), np.arange(len(y), len(y_all)))]
    search = GridSearchCV(
        explainer, param_grid, scoring=fidelity_score, cv=split, error_score="raise"
    )
    results = search.fit(X_all, y_all).cv_results_
    expected = fit_explainer("cholesky", method="first_order").explain(X_test, y_test)
    for params, score in zip(results["params"], results["mean_test_score"], strict=True):
        if params["solver__scale"] < 1:
            assert score == -np.inf
        else:
            actual = explainer.set_params(**params).fit(X, y).explain(X_test, y_test)
            assert score == pytest.approx(1 - compute_relative_error(actual, expected))
    assert search.best_params_["solver__depth"] == 1000


@pytest.mark.parametrize("solver", ["cg", "lissa"])
def test_iterative_solvers_do_not_allocate_dense_hessian(solver):
    X, y = make_binary_dataset(200, 4000)
    explainer = InfluenceExplainer(
        FrozenEstimator(make_logistic_regression().fit(X, y)), solver=solver
    )
    assert (
        measure_peak_mib(lambda: explainer.fit(X, y).explain(X[:3], y[:3]))
        < 4000**2 * 8 / 2**20 / 3
    )


@pytest.mark.parametrize(
    "solver",
    [
        LiSSA(depth=0),
        LiSSA(scale=-1),
        LiSSA(scale="big"),
        LiSSA(repeats=1.5),
        LiSSA(damping=-1),
        ConjugateGradient(tol=0),
    ],
)
def test_invalid_solver_params_raise(solver):
    with pytest.raises((TypeError, ValueError), match="must be"):
        fit_explainer(solver)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_default_scoring_grid_search_selects_convergent_lissa():
    param_grid = {"solver__depth": [1, 3000], "solver__scale": [0.001, 2], "solver__repeats": [2]}
    explainer = InfluenceExplainer(ESTIMATOR, solver=LiSSA(tol=0.05), random_state=0)
    search, estimator_search = (
        GridSearchCV(explainer, param_grid, cv=2).fit(X, y),
        GridSearchCV(ESTIMATOR, {}, cv=2).fit(X, y),
    )
    scores = search.cv_results_["mean_test_score"]
    assert (
        search.best_params_["solver__depth"] == 3000
        and search.best_score_ == estimator_search.best_score_
    )
    assert list(scores[[0, 2]]) == [-np.inf] * 2 and scores[1] < 0.5
    for solver in ("lissa", "cg", "auto"):
        assert fit_explainer(solver).score(X_test, y_test) == ESTIMATOR.fit(X, y).score(
            X_test, y_test
        )


def test_default_lissa_solution_lies_in_span_of_recursion_estimates(monkeypatch):
    solver, estimates, original_method = (
        fit_explainer(LiSSA()).solver_,
        [],
        LissaRecursion.estimate_inverse_hvp,
    )
    monkeypatch.setattr(
        LissaRecursion,
        "estimate_inverse_hvp",
        lambda *arguments: estimates.append(original_method(*arguments)) or estimates[-1],
    )
    B = np.random.default_rng(0).normal(size=(1, 1, 31))
    solution = solver.solve(B).values
    assert len(estimates) > solver.repeats
    # There are fewer estimates than parameters, so their span is a proper subspace.
    basis = np.array(estimates).reshape(-1, 31).T
    squared_residual = np.linalg.lstsq(basis, solution.ravel(), rcond=None)[1]
    assert basis.shape[1] < 20 and squared_residual < 1e-12 * np.sum(solution**2)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_lissa_with_shared_memory_backend_matches_serial_results():
    lissa = LiSSA(depth=20, scale=10)
    explainer = fit_explainer(lissa, n_jobs=2)
    with parallel_config(require="sharedmem"):
        actual = explainer.explain(X_test, y_test)
    assert_array_equal(actual, fit_explainer(lissa).explain(X_test, y_test))


def test_importance_sampled_batch_hessians_are_unbiased():
    recursion = fit_explainer(LiSSA()).solver_._recursion
    assert recursion.sampling_cdf is not None
    unit_vectors = np.eye(31)[:, None]
    mean_hessian = np.mean(
        [batch.compute_hvp(unit_vectors)[:, 0] for batch in recursion.iter_batch_hessians(100, 0)],
        axis=0,
    )
    assert compute_relative_error(mean_hessian, compute_dense_hessian()) < 0.05


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scoring", ["roc_auc", "accuracy", "neg_log_loss"])
@pytest.mark.parametrize("depth", [3, 300])
def test_grid_search_rejects_diverging_scale_under_any_scoring(scoring, depth):
    explainer = InfluenceExplainer(ESTIMATOR, solver=LiSSA(depth=depth), random_state=0)
    search = GridSearchCV(explainer, {"solver__scale": [0.01, 30]}, scoring=scoring, cv=2).fit(X, y)
    assert search.best_params_ == {"solver__scale": 30}
    assert np.isfinite(search.best_estimator_.explain(X_test, y_test)).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("scale", [0.01, 0.1, 0.3, 1, 3, 30])
def test_predict_raises_if_explain_diverges(scale):
    explainer = fit_explainer(LiSSA(depth=200, scale=scale, batch_size=4))
    try:
        explainer.explain(X_test, y_test)
    except ValueError:
        with pytest.raises(ValueError, match="diverged"):
            explainer.predict(X_test)
    else:
        assert_array_equal(explainer.predict(X_test), explainer.estimator_.predict(X_test))
