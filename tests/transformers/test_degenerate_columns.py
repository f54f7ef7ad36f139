"""Scaler refits with degenerate columns, and with scalers at any position in the pipeline."""

import numpy as np
import pytest
import sklearn
from pipelines import (
    build_pipeline,
    clone_pipeline_with_tight_tolerance,
    compute_pipeline_losses,
    load_pipeline_dataset,
)
from reference import (
    compute_refit_changes,
    compute_relative_error,
    make_logistic_regression,
    make_sample_weights,
    select_check_rows,
)
from refit_checks import (
    EXACT_TOLERANCE,
    PER_ROW_TOLERANCE,
    check_removal_influence,
    compute_perturbed_loss_changes,
    iter_datasets_with_added_rows,
)
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.feature_selection import SelectKBest, VarianceThreshold, chi2
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import FeatureUnion

from skinfluence import InfluenceExplainer

SCALERS = [pp.StandardScaler, pp.MinMaxScaler, pp.MaxAbsScaler, pp.RobustScaler]


def load_rescaled_diabetes(extra_column=None):
    """Return the diabetes data with unequal scales, nonzero means and `extra_column`, (170,)."""
    X, y, X_test, y_test = load_pipeline_dataset("diabetes")
    X = (np.vstack([X, X_test]) + 0.1) * np.arange(10, 110, 10)
    X = X if extra_column is None else np.column_stack([X, extra_column])
    return X[:150], y, X[150:], y_test


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("scaler", SCALERS)
def test_removing_sentinel_value_matches_refits(scaler, dtype):
    X, y, X_test, y_test = load_rescaled_diabetes()
    X[3, 2] = 99999999
    X, X_test = X.astype(dtype), X_test.astype(dtype)
    pipeline = build_pipeline(scaler(), lm.Ridge())
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    X, X_test = X.astype(float), X_test.astype(float)
    group_tolerance = EXACT_TOLERANCE if dtype is np.float64 else 1e-4
    check_removal_influence(pipeline, X, y, X_test, y_test, [3], explainer, group_tolerance)


@pytest.mark.parametrize("model", [lm.Ridge(), lm.Lasso(0.1), make_logistic_regression()], ids=repr)
@pytest.mark.parametrize("scaler", SCALERS[:3])
def test_adding_sentinel_value_matches_refits(scaler, model):
    X, y, X_test, y_test = load_rescaled_diabetes()
    if sklearn.base.is_classifier(model):
        y, y_test = y > 140, y_test > 140
    X_new, y_new = X_test[:3].copy(), y_test[:3]
    X_new[0, 2] = 99999999
    problem = build_pipeline(scaler(), model), X, y, X_test, y_test
    expected = compute_perturbed_loss_changes(
        *problem, iter_datasets_with_added_rows(X, y, X_new, y_new, [0, [0, 1, 2]])
    )
    explainer = InfluenceExplainer(problem[0]).fit(X, y)

    actual_rows = explainer.explain_additions(X_test, y_test, X_new, y_new)
    actual_batch = explainer.explain_additions(X_test, y_test, X_new, y_new, groups=[[0, 1, 2]])
    assert compute_relative_error(actual_rows[:, 0], expected[:, 0]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_batch[:, 0], expected[:, 1]) < EXACT_TOLERANCE


@pytest.mark.parametrize("model", [lm.Ridge(), make_logistic_regression()], ids=repr)
def test_adding_unscaled_sentinel_value_equals_zeroing_its_column(model):
    X, y, X_test, y_test = load_rescaled_diabetes()
    y, y_test = 1 * (y > 140), 1 * (y_test > 140)
    X_new = X_test[:1].copy()
    X_new[0, 2] = 99999999999
    # scikit-learn does not converge with that row, so the reference fit zeroes the column instead.
    X_zeroed_column = X * (np.arange(10) != 2)
    expected = compute_perturbed_loss_changes(
        build_pipeline(model), X, y, X_test, y_test, [(X_zeroed_column, y)]
    )
    explainer = InfluenceExplainer(model).fit(X, y)
    assert (
        compute_relative_error(explainer.explain_additions(X_test, y_test, X_new, [0]), expected)
        < EXACT_TOLERANCE
    )


def test_float32_column_with_large_offset_matches_refits():
    X, y, X_test, y_test = load_rescaled_diabetes(
        np.random.default_rng(0).normal(-73.98, 0.004, 170)
    )
    X, X_test = X.astype(np.float32), X_test.astype(np.float32)
    pipeline = build_pipeline(pp.StandardScaler(), lm.Ridge(100))
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    check_removal_influence(
        pipeline, X.astype(float), y, X_test.astype(float), y_test, [0], explainer, 1e-3
    )


@pytest.mark.parametrize("scaler", SCALERS)
def test_column_constant_up_to_rounding_matches_refits(scaler):
    column = np.where(np.arange(170) % 3, 0.3, 0.1 + 0.2)
    check_removal_influence(build_pipeline(scaler(), lm.Ridge(10)), *load_rescaled_diabetes(column))


def make_standard_scaler():
    return pp.StandardScaler()


TRANSFORMER_LAYOUTS = {
    "branch without names": [
        FeatureUnion(
            [("log", pp.FunctionTransformer(np.arcsinh)), ("scaled", make_standard_scaler())]
        )
    ],
    "repeated names": [
        FeatureUnion(
            [("a", make_standard_scaler()), ("b", pp.MinMaxScaler())],
            verbose_feature_names_out=False,
        )
    ],
    "weight of zero in a union": [
        FeatureUnion(
            [("a", pp.MinMaxScaler()), ("b", make_standard_scaler())], transformer_weights={"a": 0}
        )
    ],
    "weights of zero and below": [
        ColumnTransformer(
            [("a", make_standard_scaler(), [0, 1]), ("b", pp.MinMaxScaler(), [2, 3])],
            remainder=make_standard_scaler(),
            transformer_weights={"a": 0, "b": -3},
        )
    ],
    "weight of zero before a scaler": [
        FeatureUnion(
            [("a", pp.MinMaxScaler()), ("b", make_standard_scaler())], transformer_weights={"a": 0}
        ),
        make_standard_scaler(),
    ],
    "constant column removed": [make_standard_scaler(), VarianceThreshold()],
    "narrow columns removed": [pp.MinMaxScaler(), VarianceThreshold(0.035)],
}


@pytest.mark.parametrize("name", TRANSFORMER_LAYOUTS)
def test_scaler_in_composite_pipeline_matches_refits(name):
    check_removal_influence(
        build_pipeline(*TRANSFORMER_LAYOUTS[name], lm.Ridge(30)),
        *load_rescaled_diabetes(np.full(170, 2.0)),
    )


@pytest.mark.parametrize(
    "selector", [VarianceThreshold(0.03), SelectKBest(chi2, k=9)], ids=["variance", "chi2"]
)
def test_selection_change_caused_by_rescaling_matches_refits(selector):
    X, y, X_test, y_test = load_pipeline_dataset("cancer")
    extreme_rows = np.unique(X.argmax(axis=0))
    check_removal_influence(
        build_pipeline(pp.MinMaxScaler(), selector, make_logistic_regression()),
        X,
        y,
        X_test,
        y_test,
        extreme_rows,
    )


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("constant_value", [0.0, 2.0])
@pytest.mark.parametrize("selectors", [[], [VarianceThreshold()]], ids=["last", "selected"])
def test_addition_that_varies_constant_column_matches_refits(scaler, constant_value, selectors):
    X, y, X_test, y_test = load_rescaled_diabetes(np.full(170, constant_value))
    X_test[::2, -1] += 0.01
    X_new, y_new = X_test[:4], y_test[:4] + 50
    problem = build_pipeline(scaler(), *selectors, lm.Ridge()), X, y, X_test, y_test
    groups = [[0, 1], [1, 3]]
    expected = compute_perturbed_loss_changes(
        *problem, iter_datasets_with_added_rows(X, y, X_new, y_new, [*range(4), *groups])
    )
    explainer = InfluenceExplainer(problem[0]).fit(X, y)

    actual_rows = explainer.explain_additions(X_test, y_test, X_new, y_new)
    actual_groups = explainer.explain_additions(X_test, y_test, X_new, y_new, groups=groups)
    assert max(map(compute_relative_error, actual_rows.T, expected[:, :4].T)) < PER_ROW_TOLERANCE
    assert max(map(compute_relative_error, actual_groups.T, expected[:, 4:].T)) < EXACT_TOLERANCE


SCALED_TARGET_CASES = {
    "no intercept": (lm.Ridge(0.1, fit_intercept=False), {}),
    "lasso": (lm.Lasso(0.005), {}),
    "lasso, not centred, no intercept": (
        lm.Lasso(0.005, fit_intercept=False),
        {"with_mean": False},
    ),
    "lasso, only centred": (lm.Lasso(0.3), {"with_std": False}),
    "Poisson": (lm.PoissonRegressor(alpha=0.001), {"with_mean": False}),
    "kernel": (KernelRidge(kernel="rbf", gamma=10), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCALED_TARGET_CASES)
def test_target_scaler_influence_matches_refits(name):
    model, scaler_params = SCALED_TARGET_CASES[name]
    wrapper = TransformedTargetRegressor(model, transformer=pp.StandardScaler(**scaler_params))
    X, y, X_test, y_test = load_pipeline_dataset("diabetes")
    explainer = InfluenceExplainer(wrapper).fit(X, y)
    scores = explainer.explain_prediction(X_test)
    check_rows = select_check_rows(scores, 4)
    reduced_datasets = [(np.delete(X, row, 0), np.delete(y, row)) for row in check_rows]
    expected = compute_refit_changes(
        clone_pipeline_with_tight_tolerance(build_pipeline(wrapper)),
        (X, y),
        reduced_datasets,
        lambda fitted: fitted.predict(X_test),
    )
    assert compute_relative_error(scores[:, check_rows], expected) < PER_ROW_TOLERANCE


def test_multi_output_lasso_with_target_scaler_matches_refits():
    X, y, X_test, y_test = load_pipeline_dataset("diabetes")
    Y, Y_test = (np.column_stack([b, 900 * A[:, 4]]) for A, b in [(X, y), (X_test, y_test)])
    pipeline = build_pipeline(
        TransformedTargetRegressor(lm.Lasso(0.01), transformer=make_standard_scaler())
    )
    check_removal_influence(pipeline, X[:, :4], Y, X_test[:, :4], Y_test)


@pytest.mark.parametrize("model", [lm.Ridge(), lm.LinearRegression(), lm.Lasso()], ids=repr)
def test_centering_without_intercept_matches_refits(model):
    model = sklearn.clone(model).set_params(fit_intercept=False)
    check_removal_influence(
        build_pipeline(pp.StandardScaler(with_std=False), model), *load_rescaled_diabetes()
    )


@pytest.mark.parametrize(
    ("scaler_requests_weights", "model_requests_weights"),
    [(True, False), (False, True), (True, True)],
)
def test_sample_weight_follows_metadata_routing(scaler_requests_weights, model_requests_weights):
    X, y, X_test, y_test = load_rescaled_diabetes()
    weights = make_sample_weights(y) ** 3
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = build_pipeline(
            make_standard_scaler().set_fit_request(sample_weight=scaler_requests_weights),
            lm.Ridge(300).set_fit_request(sample_weight=model_requests_weights),
        )
        explainer = InfluenceExplainer(pipeline).fit(X, y, sample_weight=weights)
        scores = explainer.explain(X_test, y_test)
        groups = [*select_check_rows(scores, 4), np.arange(30)]
        actual_groups = explainer.explain_groups(X_test, y_test, groups[-1:])

        def compute_losses_without(group):
            X_kept, y_kept, kept_weights = (np.delete(data, group, 0) for data in (X, y, weights))
            fitted = sklearn.clone(pipeline).fit(X_kept, y_kept, sample_weight=kept_weights)
            return compute_pipeline_losses(fitted, X_test, y_test)

        expected = np.column_stack(
            [compute_losses_without(g) - compute_losses_without([]) for g in groups]
        )
    assert compute_relative_error(scores[:, groups[:-1]], expected[:, :-1]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_groups, expected[:, -1:]) < EXACT_TOLERANCE
