"""`explain_features`, `explain_metric` and `smallest_flip`, against refits."""

import numpy as np
import pytest
from reference import (
    clone_with_tight_tolerance,
    compute_model_output,
    compute_relative_error,
    compute_row_losses,
    load_dataset,
    make_logistic_regression,
    make_sample_weights,
    refit_without_groups,
)
from scipy.special import expit
from sklearn import linear_model as lm
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer
from skinfluence._queries.flip import criteria, flip_search


@pytest.mark.parametrize(
    ("model", "dataset_name"),
    [
        (make_logistic_regression(), "cancer-scaled"),
        (make_logistic_regression(class_weight="balanced"), "wine-scaled"),
        (make_logistic_regression(), "digits-scaled-50"),
        (lm.Ridge(), "digits-40"),
        (lm.RidgeClassifier(), "wine-scaled"),
        (lm.LinearRegression(), "diabetes-scaled"),
        (lm.Lasso(), "diabetes-scaled"),
        (lm.PoissonRegressor(), "visits-scaled"),
        (LinearSVC(C=0.01), "wine-scaled"),
        *(
            (KernelRidge(kernel=k), "diabetes-scaled-80")
            for k in ("linear", "rbf", "poly", "cosine")
        ),
    ],
)
def test_explain_features_matches_finite_differences(model, dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    weights, rows, rng = make_sample_weights(y), [0, 3, 7], np.random.default_rng(0)
    gradient = InfluenceExplainer(model).fit(X, y, weights).explain_features(X_test, y_test, rows)
    assert gradient.shape == (3, X.shape[1])
    directions, expected = rng.normal(size=(4, *gradient.shape)), []
    for direction in directions:
        losses = []
        for step_size in (1e-4, -1e-4):
            X_perturbed = X.copy()
            X_perturbed[rows] += step_size * direction
            losses.append(
                compute_row_losses(
                    clone_with_tight_tolerance(model, X).fit(X_perturbed, y, weights),
                    X_test,
                    y_test,
                ).mean()
            )
        expected.append((losses[0] - losses[1]) / 2e-4)
    assert (
        compute_relative_error((directions * gradient).sum(axis=(1, 2)), np.array(expected)) < 1e-3
    )


def test_explain_features_raises_where_gradient_is_undefined():
    X, y, _, _ = load_dataset("diabetes")
    for model, X_train, message in [
        (KernelRidge(kernel="laplacian"), X, "kernel's derivative"),
        (lm.LinearRegression(), X[:, [0, 1, 1]], "collinear"),
    ]:
        with pytest.raises(ValueError, match=message):
            InfluenceExplainer(model).fit(X_train, y).explain_features(X_train, y, [0])


@pytest.mark.parametrize("n_test", [20, 400])
@pytest.mark.parametrize(
    ("model", "dataset_name"),
    [
        (make_logistic_regression(), "cancer-scaled-150"),
        (make_logistic_regression(), "wine-scaled"),
        (lm.PoissonRegressor(), "visits-scaled-150"),
    ],
)
def test_explain_metric_matches_refits(model, dataset_name, n_test):
    X, y, X_test, _ = load_dataset(dataset_name)
    X_test = np.resize(X_test, (n_test, X.shape[1]))
    group_mask = X_test[:, 0] > np.median(X_test[:, 0])

    def compute_rate_difference(raw):
        rate = expit(raw.reshape(n_test, -1)[:, 0])
        return rate[group_mask].mean() - rate[~group_mask].mean()

    full_model, refits = refit_without_groups(model, X, y, range(len(y)))
    expected = np.array(
        [compute_rate_difference(compute_model_output(m, X_test)) for m in refits]
    ) - compute_rate_difference(compute_model_output(full_model, X_test))
    assert (
        compute_relative_error(
            InfluenceExplainer(model).fit(X, y).explain_metric(X_test, compute_rate_difference),
            expected,
        )
        < 0.03
    )


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda raw: np.nan, "NaN"),
        (lambda raw: raw, r"array of shape \(20,\)"),
        (lambda raw: None, "None"),
    ],
)
def test_invalid_metric_value_raises_value_error(func, message):
    X, y, X_test, _ = load_dataset("diabetes")
    with pytest.raises(ValueError, match=message):
        InfluenceExplainer(lm.Ridge()).fit(X, y).explain_metric(X_test, func)


@pytest.mark.parametrize(
    ("model", "dataset_name"),
    [
        (make_logistic_regression(), "adult"),
        (make_logistic_regression(class_weight="balanced"), "cancer-scaled"),
        (make_logistic_regression(), "wine-scaled"),
        (make_logistic_regression(1, solver="liblinear", C=0.3), "cancer-scaled-200"),
        (lm.RidgeClassifier(), "wine-scaled"),
        (LinearSVC(C=0.1), "cancer-scaled"),
    ],
)
def test_flip_set_changes_prediction_and_is_no_larger_than_first_order_prefix(model, dataset_name):
    X, y, X_test, _ = load_dataset(dataset_name)
    explainer = InfluenceExplainer(model, method="first_order").fit(X, y)
    raw = explainer.decision_function(X_test)
    margins = np.abs(raw) if raw.ndim == 1 else np.diff(np.sort(raw))[:, -1]
    for t in np.argsort(margins)[:3]:
        row = X_test[[t]]
        result = explainer.smallest_flip(row, max_fraction=0.3)
        assert result.found and len(set(result.rows)) == len(result.rows) <= 0.3 * len(y)
        prediction_deltas = explainer.explain_prediction(row)[0]
        if raw.ndim == 1:
            ranking = np.argsort(np.sign(raw[t]) * prediction_deltas)
        else:
            second_class, top_class = np.argsort(raw[t])[-2:]
            ranking = np.argsort(
                prediction_deltas[:, top_class] - prediction_deltas[:, second_class]
            )
        full_model, (flip_refit, prefix_refit) = refit_without_groups(
            model, X, y, [result.rows, ranking[: len(result.rows) - 1]]
        )
        assert flip_refit.predict(row) != full_model.predict(row)
        assert prefix_refit.predict(row) == full_model.predict(row)


def test_smallest_flip_reports_not_found_and_rejects_invalid_input():
    X, y, X_test, _ = load_dataset("cancer-scaled")
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    most_confident_row = X_test[[np.abs(explainer.decision_function(X_test)).argmax()]]
    for fraction in (0.01, 1e-6):
        result = explainer.smallest_flip(most_confident_row, max_fraction=fraction)
        assert not result.found and len(result.rows) == 0
    with pytest.raises(ValueError, match="exactly one test row"):
        explainer.smallest_flip(X_test)
    with pytest.raises(ValueError, match="max_fraction"):
        explainer.smallest_flip(most_confident_row, max_fraction=2)
    with pytest.raises(ValueError, match="needs a classifier"):
        InfluenceExplainer(lm.Ridge()).fit(X, y).smallest_flip(most_confident_row)


def test_pruning_reinserts_unneeded_rows():
    X, y, X_test, _ = load_dataset("cancer-scaled")
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    row = X_test[[np.abs(explainer.decision_function(X_test)).argsort()[1]]]
    state = explainer._state
    (criterion,) = criteria.build_class_flip_criteria(
        state, state.problem.build_evaluation_set(row, requires_y=False)
    )
    search = flip_search._FlipSearch(state, criterion, None, on_refit=lambda: None)
    flip_indices = search.find_flip_set_by_bisection(100).dropped_indices
    padded_refit = search._refit_without_rows(
        np.union1d(flip_indices, search.first_order_ranking[-60:])
    )
    assert padded_refit.is_flipped and len(
        search.prune_flip_set(padded_refit).dropped_indices
    ) <= len(flip_indices)


def test_every_flip_set_is_pruned(monkeypatch):
    X, y, X_test, _ = load_dataset("adult")
    explainer, sizes, prune_flip_set = (
        InfluenceExplainer(make_logistic_regression()).fit(X, y),
        [],
        flip_search._FlipSearch.prune_flip_set,
    )

    def prune_and_record_sizes(search, refit):
        sizes.append(
            (
                len(refit.dropped_indices),
                len((refit := prune_flip_set(search, refit)).dropped_indices),
            )
        )
        return refit

    monkeypatch.setattr(flip_search._FlipSearch, "prune_flip_set", prune_and_record_sizes)
    result_sizes = [
        len(explainer.smallest_flip(X_test[[t]], max_fraction=0.3).rows) for t in range(6)
    ]
    assert any(after < before for before, after in sizes)
    assert set(result_sizes) - {0} <= {after for _, after in sizes}
