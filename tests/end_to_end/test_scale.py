"""The code paths of large problems, and their peak memory."""

import data
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import (
    compute_refit_loss_changes,
    compute_relative_error,
    load_dataset,
    make_binary_dataset,
    make_logistic_regression,
    measure_peak_mib,
)
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.svm import LinearSVC

from skinfluence import ConjugateGradient, InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._linalg import cost
from skinfluence._queries import mean_loss

pytestmark = pytest.mark.slow


@pytest.fixture
def set_budget(monkeypatch):
    """Return a function that lowers `Budget` limits, so small problems take large-scale paths."""

    def override_limits(**flop_limits):
        for name, value in flop_limits.items():
            monkeypatch.setattr(Budget, name, value)

    return override_limits


LARGE_CASES = [
    (make_logistic_regression(C=100), "text-400"),
    (make_logistic_regression(C=100), "text-200-classes"),
    (make_logistic_regression(C=0.1), "digits-scaled-300"),
    (make_logistic_regression(class_weight="balanced"), "digits-scaled-300"),
    (LinearSVC(), "text-400"),
    (RidgeClassifier(), "text-400"),
]


def load_large_case_dataset(dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    if dataset_name.endswith("classes"):
        y, y_test = (
            np.char.add(b, (np.diff(a.indptr) // 8 % 3).astype(str))
            for a, b in ((X, y), (X_test, y_test))
        )
    return X, y, X_test, y_test


@pytest.mark.parametrize(("model", "dataset_name"), LARGE_CASES)
def test_top_k_converges_without_factorization(model, dataset_name, set_budget, get_refit_count):
    X, y, X_test, y_test = load_large_case_dataset(dataset_name)
    expected = InfluenceExplainer(model).fit(X, y).explain_groups(X_test, y_test, np.arange(len(y)))
    set_budget(negligible_flops=0, per_call_flops=0)
    explainer, initial_refit_count = InfluenceExplainer(model).fit(X, y), get_refit_count()
    assert isinstance(explainer.solver_, ConjugateGradient)
    single_ranking = explainer.top_influences(X_test[:1], y_test[:1])
    assert 0 < get_refit_count() - initial_refit_count < 0.6 * len(y)
    refit_deltas = compute_refit_loss_changes(
        model, X, y, X_test[:1], y_test[:1], single_ranking["position"][:3]
    )
    assert_allclose(single_ranking["change_if_removed"][:3], refit_deltas[0], rtol=0.02)

    ranking = explainer.top_influences(X_test, y_test)
    values = ranking["change_if_removed"].to_numpy()
    assert_allclose(values, expected[ranking["test"], ranking["position"]], rtol=0.02, atol=1e-12)
    assert_allclose(
        np.abs(values), -np.sort(-np.abs(expected))[:, :10].ravel(), rtol=0.02, atol=1e-12
    )
    for kind, sign in (("harmful", 1), ("helpful", -1)):
        ranking = explainer.top_influences(X_test, y_test, reduce="mean", kind=kind)
        assert_allclose(
            ranking["change_if_removed"],
            sign * np.sort(sign * expected.mean(axis=0))[:10],
            rtol=0.02,
        )


@pytest.mark.parametrize(("model", "dataset_name"), LARGE_CASES)
def test_all_row_results_meet_tolerance_without_factorization(
    model, dataset_name, set_budget, monkeypatch
):
    X, y, X_test, y_test = load_large_case_dataset(dataset_name)
    reference_explainer = InfluenceExplainer(model).fit(X, y)
    expected = reference_explainer.explain_groups(X_test, y_test, np.arange(len(y)))
    expected_self_influence = np.diag(reference_explainer.explain_groups(X, y, np.arange(len(y))))
    set_budget(negligible_flops=0, per_call_flops=0)
    monkeypatch.setattr(cost, "estimate_factorization_cost", lambda hessian: np.inf)
    explainer = InfluenceExplainer(model).fit(X, y)
    influence = explainer.explain(X_test, y_test)
    assert compute_relative_error(influence, expected) < 0.03 and explainer.error_ < 0.03
    assert (
        compute_relative_error(
            explainer.explain(X_test, y_test, reduce="mean"), expected.mean(axis=0)
        )
        < 0.03
    )
    assert compute_relative_error(explainer.self_influence(), expected_self_influence) < 0.03
    assert np.mean(explainer.loo_predict() == reference_explainer.loo_predict()) > 0.99
    # `verify` reproduces the earlier estimates, whatever queries ran in between.
    result = explainer.verify(X_test, y_test)
    assert_allclose(result.predicted, influence[:, result.rows], rtol=1e-9)


def test_exhausted_budget_warning_reports_estimated_error(set_budget):
    X, y, X_test, y_test = load_dataset("digits-scaled-600")
    expected = InfluenceExplainer(make_logistic_regression(C=30)).fit(X, y).explain(X_test, y_test)
    set_budget(negligible_flops=0, per_call_flops=0, max_flops=0)
    explainer = InfluenceExplainer(make_logistic_regression(C=30)).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="Estimated relative error") as caught:
        influence = explainer.explain(X_test, y_test)
    assert f"{explainer.error_:.3g}" in str(caught[0].message)
    assert (
        0.03
        < explainer.error_
        == pytest.approx(compute_relative_error(influence, expected), rel=0.6)
    )
    largest_indices = np.argsort(-np.linalg.norm(influence, axis=0))[:15]
    assert (
        max(
            map(
                compute_relative_error,
                influence[:, largest_indices].T,
                expected[:, largest_indices].T,
            )
        )
        < 0.02
    )


def test_fit_defers_refits_and_queries_cache_them(get_refit_count):
    X, y = make_binary_dataset(3000, 60)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(
        X, (y + (X[:, 3] > 0) + 2 * (X[:, 4] > 0))
    )
    assert not get_refit_count() and "leverage" not in vars(explainer._state.optimum)
    explainer.top_influences(X[:1], y[:1])
    first_refit_count = get_refit_count()
    explainer.top_influences(X[:1], y[:1])
    assert 0 < first_refit_count == get_refit_count() < 60


def test_many_rows_need_no_refits(get_refit_count):
    X, y = make_binary_dataset(100_000, 5)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    ranking = explainer.top_influences(X[:1], y[:1], k=3)
    assert explainer.explain(X[:5], y[:5]).any() and explainer.self_influence().any()
    assert not get_refit_count()
    assert_allclose(
        ranking["change_if_removed"],
        compute_refit_loss_changes(
            make_logistic_regression(), X, y, X[:1], y[:1], ranking["position"]
        )[0],
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    ("model", "tolerance"), [(make_logistic_regression(), 0.03), (RidgeClassifier(), 1e-6)]
)
@pytest.mark.parametrize("dataset_name", ["cancer-scaled", "wine-scaled"])
def test_mean_loss_expansion_matches_pairwise_mean(
    model, tolerance, dataset_name, set_budget, monkeypatch
):
    X, y, _, _ = load_dataset(dataset_name)
    test_set = np.tile(X[:60], (50, 1)), np.tile(y[:60], 50)
    expected = InfluenceExplainer(model).fit(X[60:], y[60:]).explain(X[:60], y[:60]).mean(axis=0)
    set_budget(negligible_flops=0)
    monkeypatch.setattr(mean_loss, "scan_influence_by_test_batch", None)
    assert (
        compute_relative_error(
            InfluenceExplainer(model).fit(X[60:], y[60:]).explain(*test_set, reduce="mean"),
            expected,
        )
        < tolerance
    )


def test_sketched_leverages_report_their_error_and_keep_verify_accurate():
    X, y = data.load_mnist()
    X, y = np.vstack([X, X[:2000, ::-1]]), np.append(y, y[:2000]) < 5
    explainer = InfluenceExplainer(make_logistic_regression(C=0.1, max_iter=1000)).fit(X, y)
    optimum = explainer._state.optimum
    sketched_leverage, exact_leverage = optimum.sketched_optimum.leverage, optimum.leverage.values
    assert 0.5 < np.mean(sketched_leverage.relative_error > 0) < 1
    assert np.std(sketched_leverage.values / exact_leverage) == pytest.approx(
        np.sqrt(np.mean(sketched_leverage.relative_error**2)), rel=0.2
    )
    assert explainer.verify(X[:20], y[:20], rows=range(0, 7000, 100)).relative_error < 0.015


@pytest.mark.parametrize("column_scale", [1, 1000])
def test_float32_factorization_matches_cg(column_scale):
    X, y = data.load_mnist()
    X, y = np.vstack([X, X[:2000, ::-1]]), np.append(y, y[:2000]) < 5
    X[:, 400] = column_scale * X[:, 400] + column_scale - 1
    model = FrozenEstimator(make_logistic_regression(C=0.01, solver="newton-cholesky").fit(X, y))
    actual, expected = (
        InfluenceExplainer(model, solver=solver, method="first_order")
        .fit(X, y)
        .explain(X[:40], y[:40])
        for solver in ("cholesky", "cg")
    )
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("model", "tolerance"), [(make_logistic_regression(), 0.03), (RidgeClassifier(), 1e-5)]
)
def test_cg_computes_exact_leverages_for_few_wide_rows(model, tolerance):
    X, y = make_binary_dataset(40, 2500)
    split = X[:30], y[:30] + (X[:30, 0] > 1), X[30:], y[30:]
    influence = (
        InfluenceExplainer(model, solver="cg", method="newton").fit(*split[:2]).explain(*split[2:])
    )
    assert (
        compute_relative_error(influence, compute_refit_loss_changes(model, *split, range(30)))
        < tolerance
    )


def test_large_sparse_problem_uses_cg_and_stays_sparse():
    rng = np.random.default_rng(0)
    X = sparse.random_array((20_000, 100_000), density=1e-4, format="csr", random_state=rng)
    y = rng.integers(0, 2, 20_000)
    explainer = InfluenceExplainer(make_logistic_regression(), method="first_order")
    assert (
        measure_peak_mib(lambda: explainer.fit(X, y).explain(X[:500], y[:500], reduce="mean")) < 100
    )
    assert isinstance(explainer.solver_, ConjugateGradient)


def test_reductions_do_not_allocate_full_matrix():
    X, y = make_binary_dataset(40_000, 5)
    explainer, test_set = (
        InfluenceExplainer(make_logistic_regression()).fit(X, y),
        (X[:500], y[:500]),
    )
    matrix_mib = 500 * 40_000 * 8 / 2**20
    assert measure_peak_mib(lambda: explainer.top_influences(*test_set)) < matrix_mib / 8
    assert measure_peak_mib(lambda: explainer.explain(*test_set, reduce="mean")) < matrix_mib / 8
    assert (
        measure_peak_mib(lambda: explainer.explain_metric(test_set[0], lambda raw: raw[0]))
        < matrix_mib / 8
    )
    with config_context(working_memory=32):
        assert measure_peak_mib(lambda: explainer.explain(*test_set)) < matrix_mib + 32


def test_memory_mapped_float32_is_not_copied(tmp_path):
    X, y = make_binary_dataset(60_000, 200)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    X_mmap = np.load(tmp_path / "X.npy", mmap_mode="r")
    for model in (make_logistic_regression(), Ridge()):
        explainer = InfluenceExplainer(FrozenEstimator(model.fit(X_mmap, y)), copy_X=False)
        with config_context(working_memory=16):
            peak_mib = measure_peak_mib(lambda: explainer.fit(X_mmap, y).explain(X[:2], y[:2]))  # noqa: B023
        assert peak_mib < X_mmap.nbytes / 2**20 / 2
        expected = InfluenceExplainer(model).fit(X, y).explain(X[:2], y[:2])
        assert compute_relative_error(explainer.explain(X[:2], y[:2]), expected) < 5e-3
