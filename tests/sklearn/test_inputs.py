"""Each input format gives the correct result, or an error that names the cause."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    compute_refit_loss_changes,
    compute_relative_error,
    load_dataset,
    make_binary_dataset,
    make_logistic_regression,
    make_sample_weights,
)
from scipy import sparse
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer, LiSSA

RNG = np.random.default_rng(0)
X = (RNG.random((150, 6)) < 0.15).astype(float)
y = (X[:, 0] + X[:, 1] + RNG.logistic(size=150) > 1).astype(int)
COLUMN_NAMES = list("abcdef")
SOLVERS = ["cholesky", "cg", LiSSA(tol=1e-5)]


def fit_and_explain(X, y, model=None, **params):
    model = make_logistic_regression() if model is None else model
    return InfluenceExplainer(model, random_state=0, **params).fit(X, y).explain(X[:8], y[:8])


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_csr_with_duplicates(X):
    halved = sparse.csr_matrix(X / 2)
    return sparse.csr_matrix(
        (halved.data.repeat(2), halved.indices.repeat(2), 2 * halved.indptr), X.shape
    )


@pytest.mark.parametrize(
    "model",
    [make_logistic_regression(), lm.Ridge(), lm.Lasso(0.02), KernelRidge(kernel="rbf")],
    ids=repr,
)
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        make_read_only,
        sparse.csr_matrix,
        sparse.csc_array,
        lambda X: X.astype(np.uint8),
        lambda X: X.astype(bool),
        lambda X: X.astype(np.float32),
        lambda X: pd.DataFrame(X, columns=COLUMN_NAMES, index=["r"] * len(X)).astype(
            {"a": bool, "b": "Int64"}
        ),
        lambda X: pl.DataFrame(X, schema=COLUMN_NAMES),
    ],
)
def test_influences_are_invariant_to_feature_container(convert, model):
    assert_allclose(fit_and_explain(convert(X), y, model), fit_and_explain(X, y, model), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adult", "digits-scaled", "text"])
@pytest.mark.parametrize("solver", ["auto", "lissa"])
def test_refit_selection_is_invariant_to_sparsity_and_working_memory(name, solver):
    X, y, _, _ = load_dataset(name)
    X = sparse.csr_array(X)
    with config_context(working_memory=1):
        from_sparse = fit_and_explain(X, y, solver=solver)
    assert (
        compute_relative_error(from_sparse, fit_and_explain(X.toarray(), y, solver=solver)) < 1e-6
    )


def test_duplicate_sparse_entries_are_summed_without_modifying_input():
    matrix = make_csr_with_duplicates(X)
    model = FrozenEstimator(make_logistic_regression().fit(X, y))
    assert_allclose(
        fit_and_explain(matrix, y, model, copy_X=False), fit_and_explain(X, y), atol=1e-7
    )
    assert matrix.nnz == 2 * np.count_nonzero(X)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"])[y],
        y.astype(bool),
        2 * y - 1,
        y[:, None],
        y.tolist(),
        pd.Series(np.array(["no", "yes"])[y], index=RNG.permutation(150), dtype="category"),
        pd.Series(y, dtype="Int64"),
        pd.DataFrame({"label": y}),
        pl.Series(np.array(["no", "yes"])[y]),
    ],
)
def test_influences_are_invariant_to_label_container(labels):
    assert_allclose(fit_and_explain(X, labels), fit_and_explain(X, y), atol=1e-9)


def test_single_class_test_set_matches_rows_of_full_result():
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    assert_allclose(
        explainer.explain(X[y == 1], y[y == 1]), explainer.explain(X, y)[y == 1], atol=1e-12
    )


def test_invalid_test_data_raises():
    frame = pd.DataFrame(X, columns=COLUMN_NAMES)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(frame, y)
    for X_test, y_test, message in [
        (frame[COLUMN_NAMES[::-1]], y, "same order"),
        (frame[COLUMN_NAMES[1:]], y, "missing"),
        (frame.mask(frame > 0), y, "NaN"),
        (frame, y + 1, "unseen label 2"),
        (frame, y.astype(str), "unseen label"),
        (frame, y[1:], "inconsistent numbers"),
        (frame, None, "requires y"),
        (frame[:0], y[:0], "0 sample"),
    ]:
        with pytest.raises(ValueError, match=message):
            explainer.explain(X_test, y_test)
    with pytest.raises(ValueError, match="2D array"):
        InfluenceExplainer(make_logistic_regression()).fit(X, y).explain(X[0], y[:1])
    with pytest.raises(ValueError, match="reduce"):
        explainer.explain(frame, y, reduce="sum")
    with pytest.raises(NotFittedError):
        InfluenceExplainer(make_logistic_regression()).explain(X, y)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (make_logistic_regression(), "cancer-scaled"),
        (make_logistic_regression(), "wine-scaled"),
        (make_logistic_regression(), "adult"),
        (make_logistic_regression(1, solver="liblinear"), "cancer-scaled"),
        (lm.Ridge(), "diabetes-scaled"),
        (lm.Ridge(), "digits-scaled-50"),
        (lm.LinearRegression(), "diabetes-scaled"),
        (lm.Lasso(), "diabetes-scaled"),
        (lm.PoissonRegressor(), "visits-scaled"),
        (LinearSVC(), "wine-scaled"),
        (KernelRidge(kernel="poly"), "diabetes-scaled"),
    ],
)
def test_frozen_model_with_mismatched_data_raises(model, name):
    X, y, _, _ = load_dataset(name)
    X, n_half = X.toarray() if sparse.issparse(X) else X, len(y) // 2
    for training_data, explainer_data in [
        ((X[:n_half], y[:n_half]), (X[n_half : 2 * n_half], y[n_half : 2 * n_half])),
        ((X, y), (X[:n_half], y[:n_half])),
        ((X, y), (X[:, ::-1], y)),
        ((X, y), (3 * X + 1, y)),
        ((X, y, make_sample_weights(y)), (X, y)),
    ]:
        frozen = FrozenEstimator(deepcopy(model).fit(*training_data))
        with pytest.raises(ValueError, match="not fitted on this data"):
            InfluenceExplainer(frozen).fit(*explainer_data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["cancer", "cancer-scaled", "adult", "digits-50"])
def test_frozen_model_with_training_data_raises_only_if_unconverged(name, dtype):
    X, y, X_test, y_test = load_dataset(name)
    X, y, y_test = X.astype(dtype), y == y[0], y_test == y[0]
    equivalent_model_groups = [
        [
            make_logistic_regression(solver=solver)
            for solver in ("lbfgs", "newton-cg", "newton-cholesky", "sag", "saga")
        ],
        [lm.RidgeClassifier(solver=solver) for solver in ("auto", "lsqr", "sparse_cg", "sag")],
        [
            make_logistic_regression(solver="liblinear"),
            make_logistic_regression(solver="liblinear", dual=True),
        ],
        [LinearSVC(dual=False), LinearSVC(dual=True)],
    ]
    for models in equivalent_model_groups:
        results = []
        for model in models:
            explainer = InfluenceExplainer(FrozenEstimator(model.fit(X, y)), method="first_order")
            try:
                results.append(explainer.fit(X, y).explain(X_test, y_test))
            except ValueError as error:
                converged_explainer = InfluenceExplainer(model).fit(X, y)
                assert "stopped" in str(error)
                assert np.mean(converged_explainer.predict(X) != model.predict(X)) > 0.05
        assert all(compute_relative_error(result, results[0]) < 1e-5 for result in results)


def test_user_data_and_model_are_not_modified_or_aliased():
    X_user, y_user, weights = X.copy(), y.astype(float), make_sample_weights(y)
    model = lm.Ridge().fit(X_user, y_user, weights)
    pickled_model = pickle.dumps(model)
    explainer = InfluenceExplainer(FrozenEstimator(model)).fit(X_user, y_user, weights)
    InfluenceExplainer(lm.Ridge(copy_X=False)).fit(X_user, y_user, weights)
    before = explainer.verify(X, y), explainer.predict(X)
    assert pickle.dumps(model) == pickled_model
    for user_array, original in ((X_user, X), (y_user, y), (weights, make_sample_weights(y))):
        assert_array_equal(user_array, original)
        user_array[:] = 1
    model.coef_[:] = 0
    after = explainer.verify(X, y)
    assert_array_equal(after.actual, before[0].actual)
    assert_array_equal(after.predicted, before[0].predicted)
    assert_array_equal(explainer.predict(X), before[1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_are_accurate_on_rescaled_features(solver):
    X, y, X_test, y_test = load_dataset("cancer-scaled")
    expected = fit_and_explain(X, y, method="first_order")
    assert (
        compute_relative_error(
            fit_and_explain(
                X / 1000, y, make_logistic_regression(C=1e6), solver=solver, method="first_order"
            ),
            expected,
        )
        < 1e-4
    )
    X_rescaled = X * np.r_[1000, np.ones(29)]
    expected = fit_and_explain(X_rescaled, y, method="first_order")
    assert (
        compute_relative_error(
            fit_and_explain(X_rescaled, y, solver=solver, method="first_order"), expected
        )
        < 1e-4
    )


def make_ill_conditioned_dataset(kind):
    rng = np.random.default_rng(1)
    base_columns, levels = rng.normal(size=(90, 3)), rng.integers(0, 3, 90)
    extra_columns = {
        "dummies": np.eye(3)[levels],
        "repeated": base_columns[:, :2] * [1, 3],
        "constant": np.full((90, 2), [0.0, 0.1]),
        "timestamp": 1.7e9 + 1e4 * rng.normal(size=(90, 1)),
        "singleton": np.eye(4)[np.where(np.isin(np.arange(90), [0, 85]), 3, levels)],
        "powers": PolynomialFeatures(7, include_bias=False).fit_transform(
            rng.uniform(1, 3, (90, 1))
        ),
    }[kind]
    y = base_columns.sum(axis=1) + levels + 2 * rng.normal(size=90)
    return np.hstack([base_columns, extra_columns]), y


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "kind", ["dummies", "repeated", "constant", "timestamp", "singleton", "powers"]
)
def test_unpenalized_ill_conditioned_model_matches_refits(kind):
    X, y = make_ill_conditioned_dataset(kind)
    # Since scikit-learn 1.9, the default singular value cutoff would drop some of the powers.
    model = lm.LinearRegression()
    model.set_params(**{name: 1e-13 for name in model.get_params().keys() & {"tol"}})
    split = (X[:80], y[:80], X[80:], y[80:])
    explainer = InfluenceExplainer(model).fit(*split[:2])
    expected = compute_refit_loss_changes(model, *split, [*range(80), [0, 1, 2]])
    assert compute_relative_error(explainer.explain(*split[2:]), expected[:, :-1]) < 1e-6
    assert (
        compute_relative_error(
            explainer.explain_groups(*split[2:], [[0], [0, 1, 2]]), expected[:, [0, -1]]
        )
        < 1e-6
    )
    first_order_scores = [
        fit_and_explain(X, y, model, solver=solver, method="first_order") for solver in SOLVERS
    ]
    assert (
        max(compute_relative_error(scores, first_order_scores[0]) for scores in first_order_scores)
        < 1e-4
    )


@pytest.mark.parametrize("kind", ["dummies", "repeated", "constant"])
def test_collinear_columns_do_not_change_logistic_influences(kind):
    X, y = make_ill_conditioned_dataset(kind)
    y, model, X_full_rank = (
        y > 1,
        make_logistic_regression(C=np.inf),
        X[:, : 5 if kind == "dummies" else 3],
    )
    expected = compute_refit_loss_changes(model, X_full_rank, y, X_full_rank[:8], y[:8], range(90))
    assert compute_relative_error(fit_and_explain(X, y, model), expected) < 0.03


def test_zero_weight_has_zero_influence():
    weights = np.where(np.arange(150) % 10, 1.0, 0.0)
    for model in (
        make_logistic_regression(),
        lm.Ridge(),
        lm.Lasso(0.02),
        lm.PoissonRegressor(),
        KernelRidge(),
    ):
        scores = InfluenceExplainer(model).fit(X, y, weights).explain(X, y)
        assert np.abs(scores[:, ::10]).max() < 1e-14 < np.abs(scores).max()


def test_singleton_class_influence_is_finite_and_matches_refit():
    X, y, X_test, y_test = load_dataset("wine-scaled")
    y = np.append(3, y[1:])
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    assert np.isfinite(explainer.explain(X, y)).all()
    assert np.isfinite(explainer.label_issues()["score"]).all()
    proba_without_row = (
        make_logistic_regression(tol=1e-10)
        .fit(X[1:], y[1:])
        .predict_proba(X_test)[np.arange(20), y_test]
    )
    proba_with_row = (
        make_logistic_regression(tol=1e-10).fit(X, y).predict_proba(X_test)[np.arange(20), y_test]
    )
    assert (
        compute_relative_error(
            explainer.explain(X_test, y_test)[:, 0], np.log(proba_with_row / proba_without_row)
        )
        < 0.03
    )
    assert 0 not in explainer.verify(X_test, y_test).rows


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "cg", "lissa"])
@pytest.mark.parametrize("name", ["cancer-scaled", "wine", "digits-50"])
def test_separable_classes_without_penalty_raise(name, solver):
    X, y, _, _ = load_dataset(name)
    with pytest.raises(ValueError, match="no optimum"):
        InfluenceExplainer(make_logistic_regression(C=np.inf, max_iter=1000), solver=solver).fit(
            X, y
        )


def test_lasso_with_empty_active_set_matches_refits():
    model = lm.Lasso(alpha=100, fit_intercept=False)
    assert not fit_and_explain(X, y, model).any()
    assert (
        compute_relative_error(
            fit_and_explain(X, y, lm.Lasso(alpha=100)),
            compute_refit_loss_changes(lm.Lasso(alpha=100), X, y, X[:8], y[:8], range(150)),
        )
        < 1e-6
    )


@pytest.mark.parametrize(
    "model",
    [make_logistic_regression(), lm.RidgeClassifier(), make_logistic_regression(1, solver="saga")],
    ids=repr,
)
def test_working_memory_does_not_change_results(model):
    X, y, X_test, y_test = load_dataset("wine-scaled")

    def compute_results():
        explainer = InfluenceExplainer(model, method="first_order").fit(X, y)
        return (
            explainer.explain(X_test, y_test),
            explainer.top_influences(X_test, y_test)["change_if_removed"],
            explainer.explain_groups(X_test, y_test, [[0], [1, 2]]),
            explainer.self_influence(),
        )

    with config_context(working_memory=0.01):
        low_memory_results = compute_results()
    for actual, expected in zip(low_memory_results, compute_results(), strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


def test_arrays_above_memory_limit_raise_before_allocation():
    X, y = make_binary_dataset(50_000, 2)
    explainer = InfluenceExplainer(lm.Ridge()).fit(X, y)
    with pytest.raises(ValueError, match="16 GiB.*reduce.*top_influences"):
        explainer.explain(X, y)
    with pytest.raises(ValueError, match="16 GiB"):
        explainer.explain_prediction(X)
    X_wide = sparse.eye_array(50_000, format="csr")
    with pytest.raises(ValueError, match="16 GiB.*solver='cg'"):
        InfluenceExplainer(lm.Ridge(), solver="cholesky").fit(X_wide, y)
    with pytest.raises(ValueError, match="16 GiB"):
        InfluenceExplainer(KernelRidge()).fit(X, y)


def test_invalid_sample_weight_raises():
    for weights, message in [
        (-np.ones(150), "negative"),
        (np.ones(3), "shape"),
        (np.full(150, np.nan), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            InfluenceExplainer(lm.Ridge()).fit(X, y, weights)
