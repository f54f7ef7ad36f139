"""Feature attributions of a row's loss delta, against refits and dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    clone_with_tight_tolerance,
    compute_model_output,
    compute_pipeline_loss_changes,
    compute_refit_loss_changes,
    compute_row_losses,
    load_dataset,
    make_logistic_regression,
    make_sample_weights,
    refit_without_groups,
)
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso, LinearRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import skinfluence as si

ROWS = [7, 0, 31, 7]
GROUPS = [[row] for row in ROWS]


def compute_attributions(model, X, y, X_test, y_test, **options):
    explainer = si.InfluenceExplainer(model, **options).fit(X, y)
    return explainer.explain_features(X_test, y_test, ROWS, kind="share")


def assert_close(actual, expected, tol):
    assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())


def append_intercept_column(X):
    return np.column_stack([X.toarray() if sparse.issparse(X) else X, np.ones(X.shape[0])])


def compute_least_squares_attributions(fitted, X, y, X_test, y_test, l2, first_order=False):
    """Compute ``c s_j x_j``. c is the residual, divided by ``1 − hat`` unless `first_order`."""
    Z, Z_test = append_intercept_column(X), append_intercept_column(X_test)
    free_mask = np.append(np.ones(X.shape[1], bool), getattr(fitted, "fit_intercept", False))
    if isinstance(fitted, Lasso):
        free_mask[:-1] = fitted.coef_ != 0
    Z, Z_test = Z * free_mask, Z_test * free_mask
    penalty = np.append(np.full(X.shape[1], l2), 0)
    H = Z.T @ Z + np.diag(penalty + ~free_mask)
    s = np.linalg.solve(H, 2 * Z_test.T @ (fitted.predict(X_test) - y_test) / len(y_test))
    c = (fitted.predict(X) - y)[ROWS]
    if not first_order:
        c /= 1 - np.diag(Z[ROWS] @ np.linalg.solve(H, Z[ROWS].T))
    return (c[:, None] * s * Z[ROWS])[:, :-1]


def load_continuous_diabetes():
    """Load diabetes without the sex indicator, whose baseline value is not 0."""
    X, y, X_test, y_test = load_dataset("diabetes")
    return np.delete(X, 1, axis=1), y, np.delete(X_test, 1, axis=1), y_test


def make_wide_dataset(container):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 300)) * (rng.random((60, 300)) < 0.1)
    y = X[:, :30].sum(axis=1) + 1
    return container(X[20:]), y[20:], container(X[:20]), y[:20]


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("shape", ["tall", "wide", "sparse"])
@pytest.mark.parametrize("model", [Ridge(), Ridge(fit_intercept=False), KernelRidge()], ids=repr)
def test_ridge_attributions_match_dense_algebra(model, shape, first_order):
    container = sparse.csr_array if shape == "sparse" else np.asarray
    dataset = load_continuous_diabetes() if shape == "tall" else make_wide_dataset(container)
    attributions = compute_attributions(
        model, *dataset, method="first_order" if first_order else "newton"
    )
    X, y, X_test, y_test = dataset
    X, X_test = append_intercept_column(X)[:, :-1], append_intercept_column(X_test)[:, :-1]
    full_model, refits = refit_without_groups(model, X, y, GROUPS)
    expected = compute_least_squares_attributions(
        full_model, X, y, X_test, y_test, 1.0, first_order
    )
    assert_close(attributions[:, :-1], expected, 1e-6)
    assert_array_equal(attributions[:, :-1] == 0, X[ROWS] == 0)
    if not first_order:
        baseline_loss = compute_row_losses(full_model, X_test, y_test).mean()
        loss_deltas = [
            compute_row_losses(refit, X_test, y_test).mean() - baseline_loss for refit in refits
        ]
        assert_close(attributions.sum(axis=1), loss_deltas, 1e-6)


def test_lasso_attributes_zero_to_inactive_features():
    X, y, X_test, y_test = load_continuous_diabetes()
    model = Lasso(alpha=0.5)
    attributions = compute_attributions(model, X, y, X_test, y_test, method="first_order")
    fitted = clone_with_tight_tolerance(model, X).fit(X, y)
    inactive_mask = fitted.coef_ == 0
    assert 0 < inactive_mask.sum() < len(inactive_mask)
    assert_close(
        attributions[:, :-1],
        compute_least_squares_attributions(fitted, X, y, X_test, y_test, 0, True),
        1e-6,
    )
    assert not compute_attributions(model, X, y, X_test, y_test)[:, :-1][:, inactive_mask].any()


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize("n_features", [4, 70])
def test_multinomial_attributions_match_dense_algebra(n_features, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, n_features))
    y = (X[:, :3] + rng.normal(size=(60, 3))).argmax(axis=1)
    X, y, X_test, y_test = X[20:], y[20:], X[:20], y[:20]
    full_model, refits = refit_without_groups(make_logistic_regression(), X, y, GROUPS)
    Z, proba = append_intercept_column(X), full_model.predict_proba(X)
    D = [np.diag(p) - np.outer(p, p) for p in proba]
    H = sum(np.kron(D_i, np.outer(z, z)) for D_i, z in zip(D, Z, strict=True))
    H += np.diag(np.tile(np.append(np.ones(n_features), 0), 3))
    gradient = (
        (full_model.predict_proba(X_test) - np.eye(3)[y_test]).T
        @ append_intercept_column(X_test)
        / 20
    )
    s = (np.linalg.pinv(H, 1e-10) @ gradient.ravel()).reshape(3, -1)
    expected = []
    for row, refit in zip(ROWS, refits, strict=True):
        raw_delta = compute_model_output(refit, X)[row] - compute_model_output(full_model, X)[row]
        c = proba[row] - np.eye(3)[y[row]] + D[row] @ raw_delta
        expected.append(c @ s[:, :-1] * X[row])
    explainer = si.InfluenceExplainer(
        make_logistic_regression(), solver=solver, method="newton"
    ).fit(X, y)
    attributions = explainer.explain_features(X_test, y_test, ROWS, kind="share")
    assert_close(attributions[:, :-1], expected, 1e-4)


@pytest.mark.parametrize(
    "model, dataset_name",
    [
        (make_logistic_regression(), "digits-scaled-200"),
        (make_logistic_regression(class_weight="balanced"), "cancer-scaled-150"),
        (make_logistic_regression(l1_ratio=1, solver="saga"), "wine-scaled"),
        (make_logistic_regression(C=10), "text"),
        (Lasso(alpha=0.5), "diabetes"),
        (LinearRegression(), "diabetes"),
        (LinearSVC(C=0.01), "wine-scaled"),
        (PoissonRegressor(), "diabetes-scaled"),
    ],
    ids=str,
)
def test_attributions_sum_to_refit_loss_delta(model, dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    weights, test_weights = make_sample_weights(y), make_sample_weights(y_test)
    explainer = si.InfluenceExplainer(model).fit(X, y, sample_weight=weights)
    attributions = explainer.explain_features(
        X_test, y_test, ROWS, kind="share", sample_weight=test_weights
    )
    loss_deltas = compute_refit_loss_changes(model, X, y, X_test, y_test, GROUPS, weights)
    assert attributions.shape == (len(ROWS), X.shape[1] + 1)
    assert_close(
        attributions.sum(axis=1), np.average(loss_deltas, axis=0, weights=test_weights), 1e-3
    )


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_attributions_include_scaler_refit_and_are_zero_for_absent_features(fit_intercept):
    X, y, X_test, y_test = load_dataset("diabetes-60")
    # The second column is the sex indicator, which has no zeros after centring.
    model = make_pipeline(StandardScaler(), Ridge(alpha=10, fit_intercept=fit_intercept))
    attributions = compute_attributions(model, X, y, X_test, y_test)
    loss_deltas = compute_pipeline_loss_changes(model, X, y, X_test, y_test, GROUPS)
    assert_close(attributions.sum(axis=1), loss_deltas.mean(axis=0), 1e-6)
    is_absent = X[ROWS, 1] == X[:, 1].min()
    assert 0 < is_absent.sum() < len(ROWS)
    assert_array_equal(attributions[:, 1] == 0, is_absent)


def test_first_order_attributions_sum_to_sample_weight_derivative():
    X, y, X_test, y_test = load_dataset("diabetes")
    model = Lasso(alpha=0.5)
    attributions = compute_attributions(model, X, y, X_test, y_test, method="first_order")

    def compute_loss_at_weight(row, weight):
        weights = np.where(np.arange(len(y)) == row, weight, 1)
        return compute_row_losses(
            clone_with_tight_tolerance(model, X).fit(X, y, sample_weight=weights), X_test, y_test
        ).mean()

    derivatives = [
        (compute_loss_at_weight(row, 0.99) - compute_loss_at_weight(row, 1.01)) / 0.02
        for row in ROWS
    ]
    assert_close(attributions.sum(axis=1), derivatives, 1e-4)


def test_attributions_accept_empty_and_full_row_selections():
    X, y, X_test, y_test = load_continuous_diabetes()
    explainer = si.InfluenceExplainer(Ridge(), n_jobs=2).fit(X, y)
    assert explainer.explain_features(X_test, y_test, [], kind="share").shape == (0, 10)
    rows = np.arange(len(y))[::-1]
    attributions = explainer.explain_features(X_test, y_test, rows, kind="share")[::-1]
    expected = compute_least_squares_attributions(Ridge().fit(X, y), X, y, X_test, y_test, 1.0)
    assert_close(attributions[ROWS, :-1], expected, 1e-6)


def test_undefined_attributions_raise_value_error():
    X, y, X_test, y_test = load_dataset("diabetes-60")
    with pytest.raises(ValueError, match="not a sum over its features"):
        compute_attributions(KernelRidge(kernel="rbf"), X, y, X_test, y_test)
    with pytest.raises(ValueError, match="collinear columns and no penalty"):
        compute_attributions(LinearRegression(), X[:, [0, 1, 1]], y, X_test[:, [0, 1, 1]], y_test)
    labels = np.where(np.arange(len(y)) == ROWS[0], 2, y > 150)
    with pytest.raises(ValueError, match="whole class"):
        compute_attributions(
            make_logistic_regression(), X, labels, X_test, (y_test > 150).astype(int)
        )
