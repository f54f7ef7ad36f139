"""Influence of groups, added rows and new labels, and weights on the test rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    clone_with_tight_tolerance,
    compute_model_output,
    compute_refit_changes,
    compute_refit_loss_changes,
    compute_relative_error,
    compute_row_losses,
    load_dataset,
    make_binary_dataset,
    make_datasets_without_groups,
    make_logistic_regression,
    make_sample_weights,
    measure_peak_mib,
)
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

CASES = [
    (make_logistic_regression(), "cancer-scaled"),
    (make_logistic_regression(class_weight="balanced", C=0.1), "wine-scaled"),
    (make_logistic_regression(class_weight={0: 3}), "cancer-scaled-200"),
    (make_logistic_regression(), "digits-scaled-50"),
    (make_logistic_regression(1, solver="liblinear", C=0.3), "cancer-scaled-200"),
    (lm.Ridge(), "diabetes"),
    (lm.Ridge(), "digits-40"),
    (lm.LinearRegression(), "digits-40"),
    (lm.LinearRegression(), "digits-200"),
    (lm.RidgeClassifier(class_weight="balanced"), "wine"),
    (lm.Lasso(0.1), "diabetes"),
    (lm.PoissonRegressor(), "visits-scaled"),
    (lm.GammaRegressor(alpha=0.1), "diabetes-scaled"),
    (LinearSVC(C=0.1, class_weight="balanced"), "wine-scaled"),
    (KernelRidge(kernel="rbf", alpha=0.1), "diabetes-scaled"),
]
CASE_IDS = [f"{k}-{type(model).__name__}-{name}" for k, (model, name) in enumerate(CASES)]
X, y, X_test, y_test = load_dataset("wine-scaled")
EXPLAINER = InfluenceExplainer(make_logistic_regression()).fit(X, y)
VENDORS = np.resize(["north", "east", "west", "east"], len(y))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("model", "dataset_name"), CASES, ids=CASE_IDS)
def test_additions_and_relabeling_match_refits(model, dataset_name, weighted):
    X, y, X_test, y_test = load_dataset(dataset_name)
    # Half of the new rows have another row's label.
    X_new, y_new, rows = X_test[10:], np.append(y_test[10:15], y_test[:5]), np.arange(10)
    test_set, labels = (X_test[:10], y_test[:10]), y[10:20]
    weights = make_sample_weights(y) if weighted else np.ones(len(y))
    explainer = InfluenceExplainer(model).fit(X, y, weights)
    edited_datasets = [
        (
            np.vstack([X, X_new[new_indices]]),
            np.append(y, y_new[new_indices]),
            np.append(weights, np.ones(len(new_indices))),
        )
        for new_indices in [*rows[:, None], rows[:4], rows[4:]]
    ] + [(X, np.where(np.arange(len(y)) == i, labels[i], y), weights) for i in rows]
    expected = compute_refit_changes(
        clone_with_tight_tolerance(model, X),
        (X, y, weights),
        edited_datasets,
        lambda m: compute_row_losses(m, *test_set),
    )
    tolerance = 1e-5 if isinstance(model, lm.Ridge | KernelRidge) else 0.03
    assert (
        compute_relative_error(
            explainer.explain_additions(*test_set, X_new, y_new), expected[:, :10]
        )
        < tolerance
    )
    group_deltas = explainer.explain_additions(
        *test_set, X_new, y_new, groups=["a"] * 4 + ["b"] * 6
    )
    assert compute_relative_error(group_deltas, expected[:, 10:12]) < 1e-4
    assert (
        compute_relative_error(explainer.explain_relabel(*test_set, rows, labels), expected[:, 12:])
        < tolerance
    )


@pytest.mark.parametrize(
    ("model", "dataset_name"), [CASES[0], CASES[1], CASES[11]], ids=["binary", "softmax", "counts"]
)
def test_many_additions_and_relabelings_need_few_refits(model, dataset_name, get_refit_count):
    X, y, X_test, y_test = load_dataset(dataset_name)
    rng = np.random.default_rng(0)
    X, y = np.tile(X, (12, 1)) + rng.normal(size=(12 * len(X), X.shape[1])) / 2, np.tile(y, 12)
    explainer, rows = InfluenceExplainer(model).fit(X, y), np.arange(1000)
    addition_deltas = explainer.explain_additions(X_test, y_test, X[rows], y[rows + 1])
    relabel_deltas = explainer.explain_relabel(X_test, y_test, rows, y[rows + 1])
    assert get_refit_count() < len(rows)
    check_indices = rows[y[rows] != y[rows + 1]][:6]
    edited_datasets = [(np.vstack([X, X[i]]), np.append(y, y[i + 1])) for i in check_indices]
    edited_datasets += [(X, np.where(np.arange(len(y)) == i, y[i + 1], y)) for i in check_indices]
    expected = compute_refit_changes(
        clone_with_tight_tolerance(model, X),
        (X, y),
        edited_datasets,
        lambda m: compute_row_losses(m, X_test, y_test),
    )
    assert (
        compute_relative_error(
            np.hstack([addition_deltas[:, check_indices], relabel_deltas[:, check_indices]]),
            expected,
        )
        < 0.03
    )


def test_explain_additions_stays_within_working_memory():
    X, y = make_binary_dataset(102_000, 20)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X[:2000], y[:2000])
    with config_context(working_memory=32):
        peak_mib = measure_peak_mib(
            lambda: explainer.explain_additions(X[:100], y[:100], X[2000:], y[2000:])
        )
    assert peak_mib < 100 * 100_000 * 8 / 2**20 + 32


def test_explain_groups_accepts_labels_dicts_and_columns():
    rows = [np.flatnonzero(name == VENDORS) for name in ("east", "north", "west")]
    expected = compute_refit_loss_changes(make_logistic_regression(), X, y, X_test, y_test, rows)
    codes = np.unique(VENDORS, return_inverse=True)[1]
    for groups in [
        VENDORS,
        VENDORS.tolist(),
        codes,
        pd.Series(VENDORS, dtype="category"),
        pd.Series(codes, dtype="Int64"),
        pd.DataFrame({"vendor": VENDORS}),
        pd.to_datetime(codes, unit="D"),
        {"z": rows[0], "b": VENDORS == "north", "a": pd.Series(rows[2], dtype="Int64")},
    ]:
        assert (
            compute_relative_error(EXPLAINER.explain_groups(X_test, y_test, groups), expected)
            < 1e-4
        )


@pytest.mark.parametrize("weighted", [False, True])
def test_top_groups_matches_refit_means_and_standard_errors(weighted):
    y_noisy = np.where(VENDORS == "west", (y + 1) % 3, y)
    weights = make_sample_weights(y_test) if weighted else np.ones(20)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y_noisy)
    ranking = explainer.top_groups(
        X_test, y_test, pd.Series(VENDORS, name="vendor"), sample_weight=weights
    )
    assert list(ranking) == ["size", "change_if_removed", "standard_error", "p_value"]
    assert (ranking.index.name, ranking.index[0]) == ("vendor", "west")
    rows = [np.flatnonzero(name == VENDORS) for name in ranking.index]
    loss_deltas, normalized_weights = (
        compute_refit_loss_changes(make_logistic_regression(), X, y_noisy, X_test, y_test, rows),
        weights / weights.sum(),
    )
    assert_array_equal(ranking["size"], list(map(len, rows)))
    assert_allclose(ranking["change_if_removed"], normalized_weights @ loss_deltas, rtol=1e-4)
    standard_errors = np.sqrt(
        normalized_weights**2 @ (loss_deltas - normalized_weights @ loss_deltas) ** 2 * 20 / 19
    )
    assert_allclose(
        ranking["standard_error"],
        standard_errors if weighted else loss_deltas.std(0, ddof=1) / 20**0.5,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("model", "dataset_name"), [CASES[1], CASES[6], CASES[10], CASES[11]], ids=str
)
def test_group_parameter_and_prediction_deltas_match_refits(model, dataset_name):
    X, y, X_test, _ = load_dataset(dataset_name)
    groups, reference_model = np.arange(len(y)) % 12, clone_with_tight_tolerance(model, X)
    explainer = InfluenceExplainer(model).fit(X, y, groups=groups)
    edited_datasets = make_datasets_without_groups(
        X, y, [np.flatnonzero(groups == g) for g in range(12)]
    )
    coef_deltas, prediction_deltas = (
        compute_refit_changes(reference_model, (X, y), edited_datasets, get_output)
        for get_output in (lambda m: m.coef_, lambda m: compute_model_output(m, X_test))
    )
    assert (
        compute_relative_error(
            explainer.explain_params(groups=groups).coef, np.moveaxis(coef_deltas, -1, 0)
        )
        < 1e-4
    )
    assert (
        compute_relative_error(
            explainer.explain_prediction(X_test, groups=groups),
            np.moveaxis(prediction_deltas, -1, 1),
        )
        < 1e-4
    )
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    expected = cross_val_predict(
        reference_model, X, y, groups=groups, cv=LeaveOneGroupOut(), method=method
    )
    assert compute_relative_error(explainer.loo_predict(method), expected) < 1e-5


@pytest.mark.parametrize("dataset_name", ["cancer-scaled", "wine-scaled"])
def test_probability_deltas_match_refits(dataset_name):
    X, y, X_test, _ = load_dataset(dataset_name)
    edited_datasets = make_datasets_without_groups(X, y, [*range(40), range(10)])
    expected = compute_refit_changes(
        clone_with_tight_tolerance(make_logistic_regression(), X),
        (X, y),
        edited_datasets,
        lambda m: m.predict_proba(X_test),
    ).swapaxes(1, 2)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    assert (
        compute_relative_error(
            explainer.explain_prediction(X_test, method="predict_proba")[:, :40], expected[:, :40]
        )
        < 0.01
    )
    assert (
        compute_relative_error(
            explainer.explain_prediction(X_test, groups=[range(10)], method="predict_proba"),
            expected[:, 40:],
        )
        < 1e-4
    )
    first_order_explainer = InfluenceExplainer(
        clone_with_tight_tolerance(make_logistic_regression(), X), method="first_order"
    ).fit(X, y)
    proba = first_order_explainer.predict_proba(X_test)[:, None, 0]
    loss_deltas = first_order_explainer.explain(X_test, np.zeros(20, int))
    assert (
        compute_relative_error(
            first_order_explainer.explain_prediction(X_test, method="predict_proba")[..., 0],
            -proba * loss_deltas,
        )
        < 0.01
    )


@pytest.mark.parametrize("method", ["newton", "first_order"])
def test_evaluation_weights_equal_repeated_rows(method):
    X, y, X_test, y_test = load_dataset("visits-scaled")
    explainer, counts = (
        InfluenceExplainer(lm.PoissonRegressor(), method=method).fit(X, y),
        np.arange(20) % 4,
    )
    repeated_test_set = X_test.repeat(counts, axis=0), y_test.repeat(counts)
    for call in (
        lambda *test_set, **kwargs: explainer.explain(*test_set, reduce="mean", **kwargs),
        lambda *test_set, **kwargs: explainer.explain_features(*test_set, [0, 1], **kwargs),
        lambda *test_set, **kwargs: explainer.top_influences(*test_set, reduce="mean", **kwargs)[
            "change_if_removed"
        ],
        lambda *test_set, **kwargs: np.sort(explainer.verify(*test_set, **kwargs).rows),
    ):
        assert_allclose(
            call(X_test, y_test, sample_weight=counts), call(*repeated_test_set), atol=1e-9
        )


def test_explain_relabel_aligns_series_by_index():
    index = [f"r{i}" for i in range(len(y))]
    explainer = InfluenceExplainer(make_logistic_regression()).fit(pd.DataFrame(X, index), y)
    relabel_table = pd.DataFrame(
        {"chosen": np.isin(np.arange(len(y)), [3, 9]), "new": np.arange(len(y)) % 2}, index
    )
    relabel_table.loc["r9", "new"] = 2
    reversed_table = relabel_table[::-1]
    assert_allclose(
        explainer.explain_relabel(
            X_test,
            y_test,
            reversed_table["chosen"],
            reversed_table["new"][reversed_table["chosen"]],
        ),
        explainer.explain_relabel(X_test, y_test, [3, 9], [1, 2]),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda e: e.explain_additions(X_test, y_test, X[:2], [0, 7]),
            "y_new contains the unseen label 7",
        ),
        (lambda e: e.explain_additions(X_test, y_test, X[:2], [0]), "X_new and y_new .* 2 and 1"),
        (
            lambda e: e.explain_additions(X_test, y_test, X[:2], y[:2], groups=[1, 1, 2]),
            "3 labels.* 2 new rows",
        ),
        (lambda e: e.explain_relabel(X_test, y_test, [0, 1], [0]), "rows and labels .* 2 and 1"),
        (
            lambda e: e.explain_relabel(X_test, y_test, [0], ["a"]),
            "labels contains the unseen label 'a'",
        ),
        (
            lambda e: e.explain(X_test, y_test, reduce="mean", sample_weight=-np.ones(20)),
            "negative",
        ),
        (lambda e: e.explain(X_test, y_test, sample_weight=np.ones(20)), "needs reduce='mean'"),
        (lambda e: e.top_groups(X_test, y_test, VENDORS[1:]), "157 labels.* 158 training rows"),
        (lambda e: e.top_groups(X_test, y_test, [None, *VENDORS[1:]]), "missing labels"),
        (lambda e: e.top_groups(X_test, y_test, y), "group 0 removes the whole class 0"),
        (lambda e: e.explain_params([0], groups=VENDORS), "not both"),
        (lambda e: e.explain_prediction(X_test, method="predict"), "method must be one of"),
        (
            lambda e: InfluenceExplainer(make_logistic_regression()).fit(X, y, groups=VENDORS[1:]),
            "157 labels",
        ),
        (
            lambda e: InfluenceExplainer(make_logistic_regression()).fit(X, y, groups=[[0], [1]]),
            "exactly one group",
        ),
    ],
)
def test_invalid_input_error_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(EXPLAINER)


def test_undefined_additions_raise_value_error():
    with pytest.raises(ValueError, match="non-negative targets"):
        InfluenceExplainer(lm.PoissonRegressor()).fit(X, y).explain_additions(X, y, X[:1], [-1])
    with pytest.raises(ValueError, match="precomputed"):
        InfluenceExplainer(KernelRidge(kernel="precomputed")).fit(
            G := X @ X.T, y
        ).explain_additions(G, y, G[:1], y[:1])
