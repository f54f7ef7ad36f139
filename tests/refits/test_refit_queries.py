"""Each public method under ``method="refit"`` matches scikit-learn's refits, at its stated cost."""

import pickle
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from refit_reference import (
    N_TRAIN,
    WEIGHTS,
    X,
    X_test,
    compute_changes,
    compute_hinge_losses,
    compute_squared_errors,
    fit_explainer,
    fit_without,
    get_targets,
)
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import HuberRegressor, Ridge
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import skinfluence
from skinfluence import InfluenceExplainer
from skinfluence._influence.refit import cache
from skinfluence._refits import refitter

y, y_test = get_targets("names")
TEST_WEIGHTS = np.array([1.0, 0, 2, 5])
GROUP_LABELS = np.arange(N_TRAIN) % 3


class CountingSVC(SVC):
    fit_count = 0

    def fit(self, X, y, sample_weight=None):
        CountingSVC.fit_count += 1
        return super().fit(X, y, sample_weight)


def count_fits(function, *args, **kwargs):
    initial_count = CountingSVC.fit_count
    function(*args, **kwargs)
    return CountingSVC.fit_count - initial_count


def compute_test_losses(model):
    return compute_hinge_losses(model, X_test, y_test)


@pytest.fixture(scope="module")
def explainer():
    return fit_explainer(SVC(), X, y)


@pytest.fixture(scope="module")
def loss_changes():
    return compute_changes(SVC(), X, y, compute_test_losses)


def test_explain_matches_refits(explainer, loss_changes):
    assert explainer.error_ == 0 and explainer.method_ == "refit" and explainer.solver_ is None
    assert_allclose(explainer.explain(X_test, y_test), loss_changes, atol=1e-12)
    assert_allclose(
        explainer.explain(X_test, y_test, reduce="mean", sample_weight=TEST_WEIGHTS),
        np.average(loss_changes, axis=0, weights=TEST_WEIGHTS),
        atol=1e-12,
    )
    assert explainer.error_ == 0
    assert explainer.explain_groups(X_test, y_test, []).shape == (4, 0)


def test_prediction_and_metric_changes_match_refits(explainer):
    expected = compute_changes(SVC(), X, y, lambda model: model.decision_function(X_test))
    assert_allclose(explainer.explain_prediction(X_test), expected.transpose(0, 2, 1), atol=1e-12)
    assert_allclose(explainer.explain_metric(X_test, np.sum), expected.sum((0, 1)), atol=1e-12)

    predicted_columns = np.searchsorted(explainer.classes_, explainer.predict(X_test))
    table = explainer.top_influences(X_test, k=1)
    expected_positions = np.abs(expected[range(4), predicted_columns]).argmax(axis=1)
    assert_array_equal(table["position"], expected_positions)


def test_probabilities_are_default_without_decision_function():
    model, labels = KNeighborsClassifier(weights="distance"), get_targets("binary")[0]
    expected = compute_changes(model, X, labels, lambda fitted: fitted.predict_proba(X_test))
    explainer = fit_explainer(model, X, labels)
    assert_allclose(explainer.explain_prediction(X_test), expected.transpose(0, 2, 1))
    table = explainer.top_influences(X_test, k=2)
    assert_allclose(table["change_if_removed"], expected[table["test"], 1, table["position"]])


@pytest.mark.parametrize("kind", ["both", "harmful", "helpful"])
def test_top_influences_lists_largest_changes(explainer, loss_changes, kind):
    for reduce, changes in [(None, loss_changes), ("mean", loss_changes.mean(0)[None])]:
        scores = {"both": np.abs(changes), "harmful": -changes, "helpful": changes}[kind]
        order = np.argsort(-scores, kind="stable")[:, :3]
        is_listed = (np.take_along_axis(scores, order, 1) > 0) | (kind == "both")
        table = explainer.top_influences(X_test, y_test, k=3, kind=kind, reduce=reduce)
        assert_array_equal(table["position"], order[is_listed])
        assert_array_equal(table["label"], y[order[is_listed]])


def test_top_groups_matches_refits(explainer):
    groups = [np.flatnonzero(label == GROUP_LABELS) for label in range(3)]
    expected = compute_changes(SVC(), X, y, compute_test_losses, groups)
    table = explainer.top_groups(X_test, y_test, GROUP_LABELS).sort_index()
    assert_allclose(table["change_if_removed"], expected.mean(axis=0))
    assert_allclose(table["standard_error"], expected.std(axis=0, ddof=1) / 2)


def test_additions_and_relabelings_match_refits():
    explainer = fit_explainer(SVC(), X, y, WEIGHTS, GROUP_LABELS)
    before = compute_test_losses(SVC().fit(X, y, WEIGHTS))
    for groups, row_sets in [(None, [[0], [1], [2], [3]]), ([[0, 3]], [[0, 3]])]:
        actual = explainer.explain_additions(X_test, y_test, X_test + 1, y_test, groups=groups)
        for column, rows in zip(actual.T, row_sets, strict=True):
            data = np.r_[X, X_test[rows] + 1], np.r_[y, y_test[rows]]
            after = SVC().fit(*data, np.r_[WEIGHTS, np.ones(len(rows))])
            assert_allclose(column, compute_test_losses(after) - before, atol=1e-12)
    row = np.flatnonzero(y == "low")[0]
    after = SVC().fit(X, np.where(np.arange(N_TRAIN) == row, "middle", y), WEIGHTS)
    actual = explainer.explain_relabel(X_test, y_test, [row], ["middle"])
    assert_allclose(actual[:, 0], compute_test_losses(after) - before, atol=1e-12)
    assert explainer.explain_relabel(X_test, y_test, [], []).shape == (4, 0)


def test_relabeling_integer_targets_keeps_fraction():
    targets = np.arange(N_TRAIN)
    actual = fit_explainer(Ridge(), X, targets).explain_relabel(X, targets, [0], [2.5])
    before, after = (
        compute_squared_errors(Ridge().fit(X, np.r_[first, targets[1:]]), X, targets)
        for first in (0, 2.5)
    )
    assert_allclose(actual[:, 0], after - before)


def test_leave_one_out_results_match_cross_val_predict(explainer):
    for method in ("predict", "decision_function"):
        expected = cross_val_predict(SVC(), X, y, cv=LeaveOneOut(), method=method)
        assert_array_equal(explainer.loo_predict(method), expected)
    own_changes = compute_changes(SVC(), X, y, lambda model: compute_hinge_losses(model, X, y))
    assert_allclose(explainer.self_influence(), np.diag(own_changes), atol=1e-12)

    model, labels = KNeighborsClassifier(3), get_targets("multilabel")[0]
    grouped_explainer = fit_explainer(model, X, labels, groups=GROUP_LABELS)
    for method in ("predict", "predict_proba"):
        expected = cross_val_predict(
            model, X, labels, groups=GROUP_LABELS, cv=LeaveOneGroupOut(), method=method
        )
        assert_array_equal(grouped_explainer.loo_predict(method), expected)


def test_parameter_changes_match_refits():
    model, targets = make_pipeline(StandardScaler(), HuberRegressor()), get_targets("real")[0]
    expected = compute_changes(
        model, X, targets, lambda fitted: np.r_[fitted[-1].coef_, fitted[-1].intercept_], [4, 1]
    )
    explainer = fit_explainer(model, X, targets)
    for result in (explainer.explain_params([4, 1]), explainer.explain_params(groups=[[4], [1]])):
        assert_allclose(np.column_stack([result.coef, result.intercept]), expected.T)
    assert list(explainer.feature_names_) == ["x0", "x1", "x2"]


def test_refit_without_and_verify_match_refits(explainer, loss_changes):
    assert_array_equal(
        explainer.refit_without([3, 4]).decision_function(X_test),
        fit_without(SVC(), X, y, [3, 4]).decision_function(X_test),
    )
    result = explainer.verify(X_test, y_test)
    assert_array_equal(result.rows, np.argsort(-loss_changes.mean(axis=0), kind="stable"))
    assert_allclose(result.actual, loss_changes[:, result.rows], atol=1e-12)
    assert result.relative_error == 0


def test_label_issues_match_cleaned_model_scores():
    rows = np.random.default_rng(0).normal(size=(90, 2))
    labels = (rows[:, 0] > 0) ^ (np.arange(90) % 30 == 0)
    issues = fit_explainer(SVC(), rows, labels).label_issues(noise="random")
    assert issues.equals(skinfluence.CleanedModel(SVC()).fit(rows, labels).issues_)
    assert issues["position"].iloc[0] % 30 == 0


def test_each_call_costs_stated_number_of_fits():
    explainer = InfluenceExplainer(CountingSVC(), method="refit")
    assert count_fits(explainer.fit, X, y) == 2
    assert count_fits(explainer.explain_groups, X_test, y_test, GROUP_LABELS) == 3
    assert count_fits(partial(explainer.top_groups, n_random=0), X_test, y_test, GROUP_LABELS) == 0
    assert count_fits(partial(explainer.top_groups, n_random=9), X_test, y_test, GROUP_LABELS) == 9
    assert count_fits(explainer.explain_additions, X_test, y_test, X, y, groups=GROUP_LABELS) == 3
    assert count_fits(explainer.explain_relabel, X_test, y_test, [0, 1], ["low"] * 2) == 2
    assert count_fits(explainer.refit_without, [0, 1]) == 1
    assert count_fits(explainer.verify, X_test, y_test, rows=[0, 1]) == 2
    assert count_fits(explainer.explain, X_test, y_test) == N_TRAIN - 2
    assert count_fits(explainer.verify, X_test, y_test, rows=[0, 1, 2]) == 3
    assert count_fits(explainer.top_influences, X, y) == 0
    assert count_fits(explainer.self_influence) == count_fits(explainer.loo_predict) == 0
    assert count_fits(explainer.label_issues) == 5


def test_full_cache_only_costs_further_fits(monkeypatch, loss_changes):
    explainer = fit_explainer(CountingSVC(), X, y)
    monkeypatch.setattr(cache, "MAX_CACHED_FLOATS", 5 * explainer._backend.state.floats_per_refit)
    explainer.self_influence()
    assert count_fits(explainer.self_influence) == N_TRAIN - 5
    assert_allclose(explainer.explain(X_test, y_test), loss_changes, atol=1e-12)


@pytest.mark.parametrize(("limit", "value"), [("MAX_REFIT_COUNT", 17), ("MAX_REFIT_SECONDS", 0)])
def test_calls_over_every_row_are_refused_before_any_fit(monkeypatch, limit, value):
    explainer = fit_explainer(CountingSVC(kernel="linear"), X, y)
    monkeypatch.setattr(refitter, limit, value)
    initial_count = CountingSVC.fit_count
    for name, args in [
        ("explain", (X, y)),
        ("explain_prediction", (X,)),
        ("explain_metric", (X, np.sum)),
        ("explain_params", ()),
        ("explain_additions", (X, y, X, y)),
        ("top_influences", (X,)),
        ("self_influence", ()),
        ("loo_predict", ()),
        ("verify", (X, y)),
    ]:
        with pytest.raises(ValueError, match="needs 18 fits of .* minutes.*pass groups"):
            getattr(explainer, name)(*args)
    assert CountingSVC.fit_count == initial_count
    assert count_fits(explainer.explain, X, y, groups=np.arange(N_TRAIN)[:, None]) == N_TRAIN


def test_progress_is_shown_only_if_verbose(capsys):
    for verbose in (0, 1):
        fit_explainer(SVC(), X, y, verbose=verbose).explain(X_test, y_test)
        assert ("18/18" in capsys.readouterr().err) == verbose


@pytest.mark.slow
def test_worker_processes_fill_cache(loss_changes):
    model = make_pipeline(FunctionTransformer(lambda rows: rows), SVC())
    explainer = fit_explainer(model, X, y, n_jobs=2)
    for _ in range(2):
        assert_allclose(explainer.explain(X_test, y_test), loss_changes, atol=1e-12)
    assert len(explainer._backend.state.cache._refits) == N_TRAIN


def test_frames_and_sparse_matrices_give_same_changes(loss_changes):
    index = [f"row{i // 2}" for i in range(N_TRAIN)]
    frame, test_frame = pd.DataFrame(X, index, list("abc")), pd.DataFrame(X_test, None, list("abc"))
    explainer = fit_explainer(SVC(), frame, pd.Series(y, index, "category"))
    assert_allclose(explainer.explain(test_frame, y_test), loss_changes, atol=1e-12)
    table = explainer.top_influences(test_frame, list(y_test), k=2)
    assert list(table["train"]) == [index[position] for position in table["position"]]
    for convert in (sparse.coo_matrix, np.ndarray.tolist):
        actual = fit_explainer(SVC(), convert(X), list(y)).explain(convert(X_test), y_test)
        assert_allclose(actual, loss_changes, atol=1e-9)


def test_precomputed_kernel_matches_named_kernel():
    by_kernel = fit_explainer(SVC(kernel="precomputed", tol=1e-9), X @ X.T, y)
    by_features = fit_explainer(SVC(kernel="linear", tol=1e-9), X, y)
    assert_allclose(
        by_kernel.explain(X_test @ X.T, y_test), by_features.explain(X_test, y_test), atol=1e-5
    )
    assert_allclose(by_kernel.self_influence(), by_features.self_influence(), atol=1e-5)
    with pytest.raises(ValueError, match="cannot extend a precomputed kernel"):
        by_kernel.explain_additions(X_test @ X.T, y_test, X_test @ X.T, y_test)


def test_explainer_predicts_pickles_and_clones(explainer, loss_changes):
    assert explainer.score(X_test, y_test) == SVC().fit(X, y).score(X_test, y_test)
    for copied in (pickle.loads(pickle.dumps(explainer)), clone(explainer).fit(X, y)):
        assert_allclose(copied.explain(X_test, y_test), loss_changes, atol=1e-12)


def test_displays_use_refits(explainer, loss_changes):
    mean_changes = loss_changes.mean(axis=0)
    display = skinfluence.InfluenceDisplay.from_explainer(explainer, X_test, y_test, k=2)
    assert_allclose(display.changes, mean_changes[display.rows])
    display = skinfluence.VerificationDisplay.from_explainer(explainer, X_test, y_test, rows=[1, 2])
    assert_allclose(display.actual, loss_changes[:, 1:3], atol=1e-12)
    display = skinfluence.RemovalCurveDisplay.from_explainer(
        explainer, X_test, y_test, max_fraction=0.1, n_steps=1, n_random=1
    )
    refits = (fit_without(SVC(), X, y, np.argsort(mean_changes)[:count]) for count in (0, 2))
    assert_allclose(display.loss, [compute_test_losses(model).mean() for model in refits])
    plt.close("all")


def test_calls_that_need_derivatives_name_alternative(explainer):
    for call in [
        lambda: explainer.explain_features(X_test, y_test, [0]),
        lambda: explainer.smallest_flip(X_test[:1]),
        lambda: explainer.diagnostics(),
        lambda: explainer.label_issues(influence=True),
        lambda: explainer.check(X_test, y_test),
        lambda: explainer.inverse_hvp(np.ones(4)),
        lambda: explainer.s_test(X_test, y_test),
        lambda: skinfluence.FeatureInfluenceDisplay.from_explainer(explainer, X_test, y_test, 0),
    ]:
        with pytest.raises(ValueError, match="method='refit' does not compute. Instead"):
            call()
    with pytest.raises(ValueError, match="has no solver"):
        skinfluence.LiSSAErrorDisplay.from_explainer(explainer, X_test, y_test)
    with pytest.raises(ValueError, match="needs a model with coef_"):
        explainer.explain_params()
    with pytest.raises(ValueError, match="method must be one of"):
        explainer.explain_prediction(X_test, method="predict_proba")
