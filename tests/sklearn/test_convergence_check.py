"""The explained optimum matches the fitted model, or a warning or error reports the cause."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    IS_OLD_SKLEARN,
    clone_with_tight_tolerance,
    compute_refit_changes,
    compute_refit_loss_changes,
    compute_relative_error,
    compute_row_losses,
    load_dataset,
    load_r_dataset,
    make_datasets_without_groups,
    make_logistic_regression,
    make_sample_weights,
)
from scipy import sparse
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer
from skinfluence._sklearn import registry


def load_numeric_columns(package, name, target):
    frame = load_r_dataset(package, name).dropna()
    X = frame.drop(columns=target).select_dtypes("number").to_numpy(float)
    return X, frame[target].to_numpy()


def test_class_weight_keys_match_labels_as_in_sklearn():
    X, y, X_test, y_test = load_dataset("cancer-scaled")
    model = make_logistic_regression(
        class_weight={"0": 1, "1": 2} if IS_OLD_SKLEARN else {0: 1, 1: 2}
    )
    y, y_test = y.astype(str), y_test.astype(str)
    scores = InfluenceExplainer(model).fit(X, y).explain(X_test, y_test)
    assert (
        compute_relative_error(
            scores[:, :30], compute_refit_loss_changes(model, X, y, X_test, y_test, range(30))
        )
        < 0.01
    )


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("wrap", [lambda m: GridSearchCV(m, {"alpha": [1.0]}), make_pipeline])
def test_model_declining_sample_weight_is_explained_unweighted(wrap, frozen):
    X, y, X_test, y_test = load_dataset("diabetes")
    with config_context(enable_metadata_routing=True):
        model = wrap(
            lm.Ridge().set_fit_request(sample_weight=False).set_score_request(sample_weight=True)
        )
        model = FrozenEstimator(model.fit(X, y)) if frozen else model
        scores = InfluenceExplainer(model).fit(X, y, make_sample_weights(y)).explain(X_test, y_test)
    assert (
        compute_relative_error(
            scores[:, :9], compute_refit_loss_changes(lm.Ridge(), X, y, X_test, y_test, range(9))
        )
        < 1e-6
    )


@pytest.mark.skipif(not IS_OLD_SKLEARN, reason="liblinear no longer supports multiclass targets")
def test_liblinear_cv_applies_class_weight_to_every_row():
    X, y, _, _ = load_dataset("wine-scaled")
    model = lm.LogisticRegressionCV(
        Cs=[0.1], solver="liblinear", class_weight="balanced", tol=1e-10
    )
    expected = compute_refit_changes(
        model, (X, y), make_datasets_without_groups(X, y, range(8)), lambda m: m.coef_
    )
    actual = InfluenceExplainer(model).fit(X, y).explain_params(range(8)).coef
    assert compute_relative_error(actual, np.moveaxis(expected, -1, 0)) < 0.01


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csr_array])
def test_callable_kernel_receives_original_sparse_type(container):
    X, y, X_test, y_test = (array[:30] for array in load_dataset("diabetes-scaled"))

    def compute_linear_kernel(a, b):
        assert type(a) is type(b) is container
        return a.multiply(b).sum()

    scores = (
        InfluenceExplainer(KernelRidge(kernel=compute_linear_kernel))
        .fit(container(X), y)
        .explain(container(X_test), y_test)
    )
    assert (
        compute_relative_error(
            scores, compute_refit_loss_changes(KernelRidge(), X, y, X_test, y_test, range(30))
        )
        < 1e-6
    )


@pytest.mark.parametrize(
    "kind", ["float32", "rounded", "proportions", "large_scale", "extreme_scale"]
)
def test_least_squares_matches_refits_at_fitted_rank(kind):
    rng = np.random.default_rng(0)
    inches, other_features, proportions = (
        rng.normal(68, 4, 220),
        rng.normal(size=(220, 2)),
        rng.dirichlet([2, 3, 4], 220),
    )
    X = {
        "float32": np.column_stack([inches, 2.54 * inches, other_features]).astype(np.float32),
        "rounded": np.column_stack([inches, 2.54 * inches, other_features]).round(6),
        "proportions": np.column_stack([proportions, other_features]).astype(np.float32),
        "large_scale": np.column_stack([1e7 * inches, other_features]),
        "extreme_scale": np.column_stack(
            [1e14 * inches, 1e13 * other_features[:, 0], 1e-3 * other_features[:, 1]]
        ),
    }[kind]
    y = inches / 4 + other_features.sum(axis=1) + 3 * proportions[:, 0] + rng.normal(size=220)
    explainer = InfluenceExplainer(lm.LinearRegression()).fit(X[20:], y[20:])

    def fit_truncated_least_squares(row_selector):
        """Return the coefficients and test losses of a float64 fit at the model's rank."""
        X_train, y_train = X[20:][row_selector].astype(float), y[20:][row_selector]
        U, s, Vt = np.linalg.svd(X_train - X_train.mean(axis=0), full_matrices=False)
        rank = explainer.estimator_.rank_
        coef = Vt[:rank].T @ (U[:, :rank].T @ (y_train - y_train.mean()) / s[:rank])
        return coef, ((X[:20] - X_train.mean(axis=0)) @ coef + y_train.mean() - y[:20]) ** 2

    (coef, baseline_losses), refits = (
        fit_truncated_least_squares(slice(None)),
        [fit_truncated_least_squares(np.arange(200) != i) for i in range(200)],
    )
    assert (
        compute_relative_error(
            explainer.explain(X[:20], y[:20]),
            np.transpose([refit[1] - baseline_losses for refit in refits]),
        )
        < 1e-3
    )
    assert (
        compute_relative_error(
            explainer.explain_params().coef, np.array([refit[0] - coef for refit in refits])
        )
        < 1e-3
    )


def load_journals():
    frame = load_r_dataset("Ecdat", "Journals").drop(columns=["title", "pub"])
    return pd.get_dummies(frame.drop(columns="oclc")).to_numpy(float), frame["oclc"].to_numpy()


UNCONVERGED_CASES = [
    (make_logistic_regression(max_iter=2), lambda: load_dataset("cancer-scaled")[:2], np.asarray),
    (LinearSVC(), lambda: load_numeric_columns("wooldridge", "fringe", "tenuresq"), np.asarray),
    (lm.Ridge(), load_journals, sparse.csr_array),
]


@pytest.mark.parametrize(
    ("model", "load_data", "to_container"),
    UNCONVERGED_CASES,
    ids=["max_iter", "fringe", "journals"],
)
def test_unconverged_model_warns_and_is_moved_to_optimum(model, load_data, to_container):
    X, y = load_data()
    y = y > np.median(y) if isinstance(model, LinearSVC) else y
    with pytest.warns(ConvergenceWarning, match=r"differs from its optimum by \d+\.\d%.*moved"):
        explainer = InfluenceExplainer(model).fit(to_container(X), y)
    # The optimum must score better on the training rows than the unconverged fit.
    converged_model = explainer.estimator_
    assert converged_model.score(X, y) > model.fit(to_container(X), y).score(X, y)
    if not isinstance(model, LinearSVC):
        assert_allclose(
            compute_row_losses(converged_model, X, y),
            compute_row_losses(clone_with_tight_tolerance(model, X).fit(X, y), X, y),
            rtol=1e-4,
            atol=1e-8,
        )
    frozen = InfluenceExplainer(FrozenEstimator(converged_model)).fit(X, y)
    assert_allclose(frozen.self_influence(), explainer.self_influence(), rtol=1e-3, atol=1e-8)


def test_unconverged_frozen_model_warns_or_raises_without_modification():
    X, y, _, _ = load_dataset("cancer")
    optimal_predictions, covered_ranges = (
        clone_with_tight_tolerance(make_logistic_regression(), X).fit(X, y).predict(X),
        set(),
    )
    for max_iter in (3, 10, 20, 40, 100, 400, 10_000):
        model = make_logistic_regression(max_iter=max_iter).fit(X, y)
        discrepancy, explainer = (
            np.mean(model.predict(X) != optimal_predictions),
            InfluenceExplainer(FrozenEstimator(model)),
        )
        covered_ranges.add(int(np.digitize(discrepancy, [0.01, 0.05])))
        if discrepancy > 0.05:
            with pytest.raises(ValueError, match=f"max_iter={max_iter}.*solver='newton"):
                explainer.fit(X, y)
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            explainer.fit(X, y)
        assert [f"{discrepancy:.1%}" in str(w.message) for w in caught] == [True] * bool(
            discrepancy > 0.01
        )
        assert_array_equal(explainer.predict_proba(X), model.predict_proba(X))
    assert covered_ranges == {0, 1, 2}


def test_smallest_flip_is_not_found_when_predict_differs_from_optimum():
    X, y, _, _ = load_dataset("cancer")
    model = make_logistic_regression(max_iter=100).fit(X, y)
    X_row = X[
        model.predict(X)
        != clone_with_tight_tolerance(make_logistic_regression(), X).fit(X, y).predict(X)
    ][:1]
    with warnings.catch_warnings(action="ignore"):
        explainer = InfluenceExplainer(FrozenEstimator(model)).fit(X, y)
    with pytest.warns(UserWarning, match="another class"):
        assert not explainer.smallest_flip(X_row).found


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (make_logistic_regression(C=0.1), "cancer-scaled"),
        (LinearSVC(C=0.01), "wine-scaled"),
        (lm.Ridge(), "diabetes"),
        (lm.PoissonRegressor(), "visits-scaled"),
        (lm.ElasticNet(), "diabetes-scaled"),
    ],
)
def test_incorrectly_extracted_objective_raises(model, name, frozen, monkeypatch):
    X, y, _, _ = load_dataset(name)
    adapter = registry.ADAPTER_REGISTRY[type(model)]

    def extract_spec_with_doubled_l2(fitted):
        spec = adapter.extract_spec(fitted)
        return registry.ModelSpec(**vars(spec) | {"l2": 2 * spec.l2})

    monkeypatch.setitem(
        registry.ADAPTER_REGISTRY,
        type(model),
        registry.EstimatorAdapter(extract_spec_with_doubled_l2),
    )
    with pytest.raises(ValueError, match="minimises a different objective"):
        InfluenceExplainer(FrozenEstimator(model.fit(X, y)) if frozen else model).fit(X, y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ill_conditioned_problem_converges_despite_rounding():
    frame = load_r_dataset("plm", "RiceFarms")
    X, y = pd.get_dummies(frame.drop(columns="region")).to_numpy(float), frame["region"].to_numpy()
    for features in (X, load_numeric_columns("plm", "RiceFarms", "region")[0]):
        explainer = InfluenceExplainer(make_logistic_regression()).fit(features[:-20], y[:-20])
        assert explainer.verify(features[-20:], y[-20:]).relative_error < 0.03


@pytest.mark.skipif(IS_OLD_SKLEARN, reason="the singular value cutoff is at machine precision")
def test_rank_dependent_on_single_row_raises():
    X = np.linalg.qr(np.c_[np.ones(50), np.random.default_rng(0).normal(size=(50, 2))])[0][:, 1:]
    X[:, 1] *= 1.01e-6
    model = lm.LinearRegression()
    ranks = {model.fit(np.delete(X, i, axis=0), np.zeros(49)).rank_ for i in range(50)}
    assert ranks == {1, 2}
    with pytest.raises(ValueError, match="changes its rank"):
        InfluenceExplainer(model).fit(X, X[:, 0])
