"""Influences include the refit of column scalers, compared with refits of the whole pipeline."""

import data
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import (
    clone_with_tight_tolerance,
    compute_pipeline_loss_changes,
    compute_refit_changes,
    compute_refit_loss_changes,
    compute_relative_error,
    compute_row_losses,
    load_dataset,
    make_datasets_without_groups,
    make_logistic_regression,
    make_sample_weights,
    select_check_rows,
)
from scipy import sparse
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_breast_cancer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import LeaveOneOut, cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

MIXED_SCALERS = ColumnTransformer(
    [
        ("a", make_pipeline(SimpleImputer(), StandardScaler()), slice(0, 4)),
        ("b", MinMaxScaler((-1, 2)), slice(4, 7)),
        ("c", MaxAbsScaler(), slice(7, 10)),
    ],
    transformer_weights={"a": 0.5, "b": 2},
)
CASES = [
    (StandardScaler(), make_logistic_regression(), "cancer"),
    (StandardScaler(), make_logistic_regression(C=0.02), "cancer"),
    (StandardScaler(with_mean=False), make_logistic_regression(C=0.1), "wine"),
    (StandardScaler(with_std=False), lm.Ridge(0.1, fit_intercept=False), "diabetes"),
    (StandardScaler(), make_logistic_regression(C=0.1, fit_intercept=False), "wine"),
    (StandardScaler(), make_logistic_regression(C=0.1, class_weight="balanced"), "wine"),
    (StandardScaler(), make_logistic_regression(1, C=0.1, solver="liblinear"), "cancer-200"),
    (StandardScaler(), make_logistic_regression(C=0.1), "digits-50"),
    (StandardScaler(), LinearSVC(C=0.01), "wine"),
    (StandardScaler(), lm.Ridge(100), "digits-40"),
    (StandardScaler(), lm.Lasso(3), "diabetes"),
    (StandardScaler(), lm.LinearRegression(), "diabetes"),
    (StandardScaler(), lm.LinearRegression(fit_intercept=False), "diabetes"),
    (StandardScaler(), lm.PoissonRegressor(), "visits"),
    (MinMaxScaler(), make_logistic_regression(), "cancer"),
    (MinMaxScaler(), LinearSVC(C=0.1), "cancer"),
    (MinMaxScaler(), lm.Ridge(3, fit_intercept=False), "diabetes"),
    (MaxAbsScaler(), lm.ElasticNet(0.1), "diabetes"),
    (MIXED_SCALERS, make_logistic_regression(C=0.3), "wine"),
    (MIXED_SCALERS, lm.Ridge(30, fit_intercept=False), "diabetes"),
    (make_union(StandardScaler(), MinMaxScaler()), lm.Ridge(100), "diabetes"),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("scaler", "model", "name"), CASES, ids=lambda v: " ".join(str(v).split())[:45]
)
def test_influences_match_pipeline_refits(scaler, model, name):
    X, y, X_test, y_test = load_dataset(name)
    explainer = InfluenceExplainer(make_pipeline(scaler, model)).fit(X, y)
    scores = explainer.explain(X_test, y_test)
    row_indices = select_check_rows(scores, 5)
    row_indices = row_indices[explainer._state.compute_removable_mask()[row_indices]]
    group = np.arange(0, len(y), 15)
    pipeline = make_pipeline(scaler, clone_with_tight_tolerance(model, X))
    y_relabeled = np.where(np.arange(len(y)) == row_indices[0], y[y != y[row_indices[0]]][0], y)
    extended_datasets = [
        (np.vstack([X, X_test[added_rows]]), np.append(y, y_test[added_rows]))
        for added_rows in ([0], [1], [2, 3, 4])
    ]

    def compute_losses_and_params(fitted):
        final_estimator = fitted[-1]
        losses = compute_row_losses(fitted[-1], fitted[:-1].transform(X_test), y_test)
        return np.concatenate(
            [losses, np.ravel(final_estimator.coef_), np.ravel(final_estimator.intercept_)[:1]]
        )

    perturbed_datasets = [
        *make_datasets_without_groups(X, y, [*row_indices, group]),
        (X, y_relabeled),
        *extended_datasets,
    ]
    expected, expected_params = np.split(
        compute_refit_changes(pipeline, (X, y), perturbed_datasets, compute_losses_and_params), [20]
    )
    n_checked = len(row_indices)
    assert compute_relative_error(scores[:, row_indices], expected[:, :n_checked]) < 0.03
    assert (
        compute_relative_error(
            explainer.verify(X_test, y_test, rows=row_indices).actual, expected[:, :n_checked]
        )
        < 1e-4
    )
    assert (
        compute_relative_error(
            explainer.explain_groups(X_test, y_test, [group])[:, 0], expected[:, n_checked]
        )
        < 1e-4
    )
    assert (
        compute_relative_error(
            explainer.explain_params(row_indices).coef.reshape(n_checked, -1).T,
            expected_params[:-1, :n_checked],
        )
        < 0.03
    )
    group_deltas = explainer.explain_params(groups=[group])
    assert (
        compute_relative_error(
            np.append(group_deltas.coef, np.ravel(group_deltas.intercept)[0]),
            expected_params[:, n_checked],
        )
        < 1e-4
    )
    actual = explainer.explain_relabel(
        X_test, y_test, row_indices[:1], y_relabeled[row_indices[:1]]
    )
    assert compute_relative_error(actual[:, 0], expected[:, n_checked + 1]) < 0.03
    actual = explainer.explain_additions(X_test, y_test, X_test[:2], y_test[:2])
    assert compute_relative_error(actual, expected[:, n_checked + 2 : -1]) < 0.03
    actual = explainer.explain_additions(X_test, y_test, X_test, y_test, groups=[[2, 3, 4]])
    assert compute_relative_error(actual[:, 0], expected[:, -1]) < 1e-4
    assert (
        explainer.verify(
            X_test, y_test, rows=np.flatnonzero(explainer._state.compute_removable_mask())
        ).relative_error
        < 0.03
    )


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler(), MaxAbsScaler()], ids=repr)
@pytest.mark.parametrize("frozen", [False, True])
def test_outlier_influence_includes_scaler_refit(scaler, frozen):
    X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    X[5, 21] *= 100
    pipeline = make_pipeline(scaler, make_logistic_regression())
    explainer = InfluenceExplainer(FrozenEstimator(pipeline.fit(X, y)) if frozen else pipeline)
    expected = compute_pipeline_loss_changes(pipeline, X, y, X_test, y_test, [5])
    assert (
        compute_relative_error(explainer.fit(X, y).explain(X_test, y_test)[:, [5]], expected) < 0.01
    )
    top_rows = explainer.top_influences(X_test, y_test, reduce="mean", k=30).set_index("position")
    assert top_rows.loc[5, "change_if_removed"] == pytest.approx(expected.mean(), rel=0.02)


def test_frozen_or_externally_fitted_scaler_is_held_fixed():
    X, y, X_test, y_test = load_dataset("wine")
    model, prefit_scaler = make_logistic_regression(C=0.1), StandardScaler().fit(X[::2])
    assembled_pipeline = make_pipeline(
        prefit_scaler, make_logistic_regression(C=0.1).fit(prefit_scaler.transform(X), y)
    )
    for pipeline in (
        make_pipeline(FrozenEstimator(StandardScaler().fit(X)), model),
        FrozenEstimator(assembled_pipeline),
    ):
        explainer = InfluenceExplainer(pipeline).fit(X, y)
        preprocessing = getattr(explainer.estimator_, "estimator", explainer.estimator_)[:-1]
        expected = compute_refit_loss_changes(
            model, preprocessing.transform(X), y, preprocessing.transform(X_test), y_test, range(30)
        )
        assert compute_relative_error(explainer.explain(X_test, y_test)[:, :30], expected) < 1e-3


@pytest.mark.parametrize("scaler", [StandardScaler(with_mean=False), MaxAbsScaler()], ids=repr)
def test_scaler_on_sparse_input_matches_pipeline_refits(scaler):
    X, y, X_test, y_test = load_dataset("text-150")
    columns = np.flatnonzero((X != 0).sum(axis=0) > 0)
    X, X_test = sparse.csr_array(X[:, columns]), X_test[:, columns]
    pipeline = make_pipeline(scaler, make_logistic_regression(C=0.05))
    scores = InfluenceExplainer(pipeline).fit(X, y).explain(X_test, y_test)
    row_indices = select_check_rows(scores, 6)
    assert (
        compute_relative_error(
            scores[:, row_indices],
            compute_pipeline_loss_changes(pipeline, X, y, X_test, y_test, row_indices),
        )
        < 0.03
    )


def test_dataframe_with_categorical_columns_matches_pipeline_refits():
    frame, income = (column_data[:1500] for column_data in data.load_adult_census())
    split = frame[20:], income.to_numpy()[20:], frame[:20], income.to_numpy()[:20]
    pipeline = make_pipeline(data.make_adult_encoder(), make_logistic_regression(C=0.05))
    scores = InfluenceExplainer(pipeline).fit(*split[:2]).explain(*split[2:])
    row_indices = select_check_rows(scores, 6)
    assert (
        compute_relative_error(
            scores[:, row_indices], compute_pipeline_loss_changes(pipeline, *split, row_indices)
        )
        < 0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()], ids=repr)
@pytest.mark.parametrize("intercept", [True, False])
def test_loo_predict_and_input_gradients_match_pipeline_refits(scaler, intercept):
    X, y, X_test, y_test = load_dataset("wine")
    pipeline = make_pipeline(
        scaler,
        clone_with_tight_tolerance(make_logistic_regression(C=0.1, fit_intercept=intercept), X),
    )
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    expected = cross_val_predict(pipeline, X, y, cv=LeaveOneOut(), method="predict_proba")
    assert_allclose(explainer.loo_predict("predict_proba"), expected, atol=2e-3)

    row_indices = [0, X[:, 0].argmax(), X[:, 1].argmin()]
    direction = np.random.default_rng(0).normal(size=(3, X.shape[1]))
    fitted_scaler = explainer.estimator_[0]
    X_delta = (
        1e-6
        * direction
        * (fitted_scaler.scale_ if hasattr(fitted_scaler, "var_") else 1 / fitted_scaler.scale_)
    )
    X_perturbed = X.copy()
    X_perturbed[row_indices] += X_delta
    loss_change = compute_refit_changes(
        pipeline,
        (X, y),
        [(X_perturbed, y)],
        lambda refitted: compute_row_losses(refitted, X_test, y_test).mean(),
    )
    directional_derivative = np.sum(
        explainer.explain_features(X_test, y_test, row_indices) * direction
    )
    assert directional_derivative == pytest.approx(loss_change[0] / 1e-6, rel=2e-3)


@pytest.mark.parametrize("intercept", [True, False])
def test_first_order_with_weighted_scaler_matches_finite_differences(intercept):
    X, y, X_test, y_test = load_dataset("cancer")
    # The derivative and a full removal differ by the row's fraction of the total weight, 1/549.
    weights, expected = make_sample_weights(y), []
    with config_context(enable_metadata_routing=True):
        model = clone_with_tight_tolerance(
            make_logistic_regression(C=0.02, fit_intercept=intercept), X
        )
        steps = (step.set_fit_request(sample_weight=True) for step in (StandardScaler(), model))
        pipeline = make_pipeline(*steps)
        scores = (
            InfluenceExplainer(pipeline, method="first_order")
            .fit(X, y, weights)
            .explain(X_test, y_test)
        )
        for row in range(6):
            perturbed_weights = [
                weights * np.where(np.arange(len(y)) == row, factor, 1) for factor in (0.999, 1.001)
            ]
            lower_weight_losses, higher_weight_losses = (
                compute_row_losses(pipeline.fit(X, y, sample_weight=w), X_test, y_test)
                for w in perturbed_weights
            )
            expected.append((lower_weight_losses - higher_weight_losses) / 0.002)
    assert compute_relative_error(scores[:, :6], np.transpose(expected)) < 5e-3


def test_underdetermined_least_squares_after_scaler_raises():
    X, y, _, _ = load_dataset("digits-40")
    with pytest.raises(ValueError, match="depends on the scaler.*FrozenEstimator"):
        InfluenceExplainer(make_pipeline(StandardScaler(), lm.LinearRegression())).fit(X, y)
