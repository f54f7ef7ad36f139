"""Tables, exact refits, leave-one-out predictions and label issues."""

import sys

import data
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    clone_with_tight_tolerance,
    compute_relative_error,
    load_dataset,
    make_logistic_regression,
)
from sklearn import linear_model as lm
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score, r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

X, y, X_test, y_test = load_dataset("wine-scaled")
EXPLAINER = InfluenceExplainer(make_logistic_regression()).fit(X, y)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.random.default_rng(0).permutation(len(y))),
        pd.Index([f"r{i // 2}" for i in range(len(y))]),
        pd.MultiIndex.from_product([["a", "b"], range(len(y) // 2)]),
        pd.date_range("2020", periods=len(y)),
    ],
)
def test_tables_preserve_pandas_index(index):
    class_names = np.array(["a", "b", "c"])
    frame, labels = pd.DataFrame(X, index), pd.Series(class_names[y], index)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(frame, labels)
    table = explainer.top_influences(frame[5:9], labels[5:9], k=3)
    scores = explainer.explain(frame[5:9], labels[5:9])
    top_indices = np.argsort(-np.abs(scores), axis=1)[:, :3]
    assert list(table) == ["test", "train", "position", "label", "change_if_removed"]
    assert list(table["test"]) == list(index[5:9].repeat(3))
    assert list(table["train"]) == list(index[top_indices.ravel()])
    assert_array_equal(table["position"], top_indices.ravel())
    assert_array_equal(table["label"], class_names[y[top_indices.ravel()]])
    assert_allclose(table["change_if_removed"], np.take_along_axis(scores, top_indices, 1).ravel())
    issues = explainer.label_issues()
    assert list(issues.index) == list(index[issues["position"]])
    assert_array_equal(issues["label"], class_names[y[issues["position"]]])


@pytest.mark.parametrize(
    ("model", "dataset_name"),
    [
        (make_logistic_regression(), "wine-scaled"),
        (make_logistic_regression(), "cancer-scaled"),
        (lm.PoissonRegressor(), "visits-scaled"),
    ],
)
def test_top_influences_without_labels_match_explain_prediction(model, dataset_name):
    X, y, X_test, _ = load_dataset(dataset_name)
    explainer = InfluenceExplainer(model).fit(X, y)
    changes = explainer.explain_prediction(X_test)
    if changes.ndim == 3:
        changes = changes[np.arange(20), :, explainer.predict(X_test)]
    table = explainer.top_influences(X_test, k=10_000)
    # Each call selects its own rows to refit. The tolerance on a listed value is 2%.
    listed_changes = table["change_if_removed"]
    assert_allclose(
        listed_changes, changes[table["test"], table["position"]], rtol=0.01, atol=1e-12
    )
    assert_allclose(
        listed_changes.abs(), np.sort(np.abs(changes))[:, ::-1].ravel(), rtol=0.01, atol=1e-12
    )


def test_verify_selects_rows_with_extreme_influence():
    result, scores = EXPLAINER.verify(X_test, y_test), EXPLAINER.explain(X_test, y_test)
    order = np.argsort(-scores.mean(axis=0))
    assert_array_equal(result.rows, np.r_[order[:50], order[-50:]])
    assert_allclose(result.predicted, scores[:, result.rows], atol=1e-12)
    assert result.r2 == pytest.approx(r2_score(result.actual.ravel(), result.predicted.ravel()))
    assert result.relative_error == pytest.approx(
        compute_relative_error(result.predicted, result.actual)
    )


def test_explain_groups_accepts_masks_sets_and_empty_lists():
    mask = np.arange(len(y)) < 5
    changes = EXPLAINER.explain_groups(X_test, y_test, [range(5), mask, {0, 1, 2, 3, 4}, []])
    assert_allclose(changes[:, 1:3], changes[:, [0, 0]], atol=1e-12)
    assert not changes[:, 3].any() and changes[:, 0].any()
    assert EXPLAINER.explain_groups(X_test, y_test, []).shape == (20, 0)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([[len(y)]], "out of range"),
        ([[-1]], "out of range"),
        ([[1, 2, 1]], "Row 1 is repeated"),
        ([[True, False]], "boolean mask of length 2"),
        ([["a"]], "integer positions"),
        ([[0.5]], "integer positions"),
        ([1, 2], "list of lists"),
        ([y == 2], "whole class 2"),
        ([y >= 0], "every row"),
    ],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(ValueError, match=message):
        EXPLAINER.explain_groups(X_test, y_test, groups)


def test_group_whose_removal_leaves_no_optimum_is_rejected():
    X_small, labels = np.arange(8.0)[:, None], np.array([0, 0, 0, 1, 0, 1, 1, 1])
    explainer = InfluenceExplainer(make_logistic_regression(C=np.inf)).fit(X_small, labels)
    assert np.isfinite(explainer.explain(X_small, labels)).all()
    with pytest.raises(ValueError, match=r"without rows \[3\].*no optimum"):
        explainer.explain_groups(X_small, labels, [[3]])


def test_missing_pandas_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pandas.*notebook"):
        EXPLAINER.label_issues()


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "lissa"])
@pytest.mark.parametrize(
    ("model", "dataset_name", "method", "atol"),
    [
        (lm.Ridge(), "diabetes-100", "predict", 1e-7),
        (lm.Ridge(), "digits-40", "predict", 1e-7),
        (KernelRidge(kernel="rbf"), "diabetes-scaled-100", "predict", 1e-7),
        (lm.RidgeClassifier(), "wine-scaled", "decision_function", 1e-7),
        (lm.PoissonRegressor(), "visits-scaled-100", "predict", 0.01),
        (make_logistic_regression(), "cancer-scaled", "predict_proba", 0.01),
        (make_logistic_regression(C=10), "wine-scaled", "predict_proba", 0.01),
        (make_logistic_regression(class_weight="balanced"), "iris", "predict_proba", 0.01),
        (make_logistic_regression(), "wine-scaled", "predict", 0),
    ],
)
def test_loo_predict_equals_cross_val_predict(model, dataset_name, method, atol, solver):
    X, y, _, _ = load_dataset(dataset_name)
    expected = cross_val_predict(
        clone_with_tight_tolerance(model, X), X, y, cv=LeaveOneOut(), method=method
    )
    actual = InfluenceExplainer(model, solver=solver).fit(X, y).loo_predict(method)
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, atol=atol, rtol=0)


def test_loo_predict_error_lists_available_methods():
    with pytest.raises(ValueError, match="decision_function.*RidgeClassifier"):
        InfluenceExplainer(lm.RidgeClassifier()).fit(X, y).loo_predict("predict_proba")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "dataset_name"),
    [
        (make_logistic_regression(), "cancer-scaled"),
        (make_logistic_regression(), "digits-scaled-700"),
        (make_logistic_regression(), "mnist"),
        (make_logistic_regression(class_weight="balanced"), "cancer-scaled"),
        (make_logistic_regression(C=np.inf), "cancer-scaled"),
        (make_logistic_regression(1, solver="liblinear"), "cancer-scaled"),
        (lm.RidgeClassifier(), "wine-scaled"),
        (LinearSVC(C=0.1), "cancer-scaled"),
    ],
)
def test_flipped_labels_rank_first(model, dataset_name):
    X, y, _, _ = load_dataset(dataset_name)
    rng, classes = np.random.default_rng(0), np.unique(y)
    is_flipped = rng.random(len(y)) < 0.1
    shift = is_flipped * rng.integers(1, len(classes), len(y))
    noisy_labels = classes[(np.searchsorted(classes, y) + shift) % len(classes)]
    explainer = InfluenceExplainer(model).fit(X, noisy_labels)
    issues = explainer.label_issues(noise="random", influence=True)
    columns = "position label suggested alternative score is_issue review_order"
    assert list(issues) == [*columns.split(), "loo_loss", "leverage", "self_influence"]
    assert issues["score"].is_monotonic_decreasing
    issues = issues.sort_values("position")
    assert average_precision_score(is_flipped, issues["score"]) > 0.9
    assert np.mean(issues["is_issue"] == is_flipped) > 0.96
    assert np.mean(issues["suggested"] == y) > 0.96
    assert_allclose(issues["self_influence"], explainer.self_influence())


def test_clean_adult_data_has_few_issues_and_rare_categories_do_not_rank_first():
    frame, income = data.load_adult_census()
    model = make_pipeline(data.make_adult_encoder(), make_logistic_regression(max_iter=1000))
    explainer = InfluenceExplainer(model).fit(frame, income)
    assert explainer.label_issues(noise="random")["is_issue"].mean() <= 0.02
    issues = explainer.label_issues()
    assert issues["is_issue"].mean() < 0.04
    is_foreign_born = frame["native-country"].str.strip() != "United-States"
    assert is_foreign_born.loc[issues.index[:100]].mean() < 2 * is_foreign_born.mean()


@pytest.mark.parametrize(
    "model", [lm.Ridge(), lm.LinearRegression(), lm.Lasso(0.01), KernelRidge()], ids=repr
)
def test_corrupted_targets_rank_first_at_any_leverage(model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    X[:20] *= 6
    true_mean = X @ rng.normal(size=5)
    y_clean = true_mean + 0.5 * rng.normal(size=300)
    corrupted_indices = np.r_[0:6, 100:110]
    y_corrupted = y_clean.copy()
    y_corrupted[corrupted_indices] += rng.choice([-1, 1], 16) * rng.uniform(4, 30, 16)
    issues = InfluenceExplainer(model).fit(X, y_corrupted).label_issues()
    assert set(issues["position"][:16]) == set(corrupted_indices)
    assert 16 <= issues["is_issue"].sum() <= 18
    assert_allclose(issues["suggested"][:16], true_mean[issues["position"][:16]], atol=1)
    assert InfluenceExplainer(model).fit(X, y_clean).label_issues()["is_issue"].sum() <= 2


def test_leverage_equals_hat_matrix_diagonal():
    X, y, _, _ = load_dataset("diabetes")
    Z = np.column_stack([X, np.ones(len(y))])
    explainer = InfluenceExplainer(lm.LinearRegression()).fit(X, y)
    issues = explainer.label_issues(influence=True).sort_index()
    assert_allclose(issues["leverage"], np.diag(Z @ np.linalg.pinv(Z)))
    loo_predictions = cross_val_predict(lm.LinearRegression(), X, y, cv=LeaveOneOut())
    assert_allclose(issues["loo_loss"], (loo_predictions - y) ** 2)


def test_influence_columns_are_computed_only_on_request(monkeypatch):
    X, y, _, _ = load_dataset("wine-scaled")
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    with_influence = explainer.label_issues(influence=True)
    monkeypatch.delattr("skinfluence._queries.leave_one_out.compute_loo_statistics")
    without_influence = explainer.label_issues()
    assert without_influence.equals(
        with_influence.drop(columns=["loo_loss", "leverage", "self_influence"])
    )
    with pytest.raises(TypeError, match="influence must be"):
        explainer.label_issues(influence="no")


@pytest.mark.parametrize("verbose", [0, 1])
def test_label_issues_show_progress_under_verbose(verbose, capsys):
    X, y, _, _ = load_dataset("wine-scaled")
    explainer = InfluenceExplainer(make_logistic_regression(), verbose=verbose).fit(X, y)
    capsys.readouterr()
    explainer.label_issues({0: y[0]})
    stderr = capsys.readouterr().err
    assert "Rounds: 100%" in stderr and "Table: 100%" in stderr if verbose else not stderr


def test_verify_shows_progress_only_if_verbose(capsys):
    InfluenceExplainer(make_logistic_regression()).fit(X, y).verify(X_test, y_test)
    assert capsys.readouterr() == ("", "")
    InfluenceExplainer(make_logistic_regression(), verbose=1).fit(X, y).verify(X_test, y_test)
    assert "Refits: 100%" in capsys.readouterr().err


def test_pandas_masks_are_aligned_and_index_labels_rejected():
    index = np.random.default_rng(0).permutation(len(y))
    noisy_labels = np.append(y[:-5], (y[-5:] + 1) % 3)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(
        pd.DataFrame(X, index), noisy_labels
    )
    issues = explainer.label_issues()
    row_indices = explainer.verify(X_test, y_test, rows=issues["is_issue"]).rows
    assert set(row_indices) == set(issues.query("is_issue")["position"]) != set()
    for labels in (issues.index[:3], explainer.top_influences(X_test, y_test)["train"]):
        with pytest.raises(ValueError, match="index labels"):
            explainer.verify(X_test, y_test, rows=labels)
    with pytest.raises(ValueError, match="does not match"):
        EXPLAINER.verify(X_test, y_test, rows=EXPLAINER.label_issues()["is_issue"])


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_distinguished_from_underconfidence_and_uninformative_features(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(400, 5)), rng.random(400) < 0.3
    assert (
        InfluenceExplainer(make_logistic_regression()).fit(X, y).label_issues()["is_issue"].mean()
        < 0.05
    )
    X[:, 0] += 10 * y
    is_flipped = rng.random(400) < 0.04
    issues = (
        InfluenceExplainer(make_logistic_regression())
        .fit(X, y ^ is_flipped)
        .label_issues(noise="random")
        .sort_index()
    )
    assert issues["is_issue"][is_flipped].mean() > 0.7 and not issues["is_issue"][~is_flipped].any()


@pytest.mark.parametrize("index", [["r"] * len(y), np.repeat(["b", "a"], [len(y) - 1, 1])])
def test_mask_from_sorted_table_is_rejected_if_index_has_duplicates(index):
    noisy_labels = pd.Series(np.append(y[:-9], (y[-9:] + 1) % 3), index)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(
        pd.DataFrame(X, index), noisy_labels
    )
    issues = explainer.label_issues(noise="random")
    for mask in (issues["is_issue"], issues["score"] > 0.9):
        with pytest.raises(ValueError, match="repeated labels.*'position'"):
            explainer.explain_params(mask)
    flagged_indices = issues.loc[issues["is_issue"], "position"].astype("Int64")
    assert len(flagged_indices) and set(flagged_indices) <= set(range(len(y) - 9, len(y)))
    assert len(explainer.explain_params(flagged_indices).coef) == len(flagged_indices)


def test_explain_relabel_aligns_new_labels_to_rows_by_index():
    explainer = InfluenceExplainer(make_logistic_regression()).fit(
        pd.DataFrame(X, np.arange(len(y))[::-1]), y
    )
    table = explainer.label_issues().head(8)
    row_indices, labels = table["position"], table["alternative"]
    expected = explainer.explain_relabel(X_test, y_test, row_indices.to_numpy(), labels.to_numpy())
    assert_allclose(
        explainer.explain_relabel(X_test, y_test, row_indices, labels.sort_index()), expected
    )
