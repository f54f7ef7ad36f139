"""Every supported estimator against scikit-learn's refits."""

import data
import numpy as np
import pytest
import statsmodels.api as sm
from reference import (
    IS_OLD_SKLEARN,
    clone_with_tight_tolerance,
    compute_model_output,
    compute_refit_loss_changes,
    compute_relative_error,
    compute_row_losses,
    load_dataset,
    make_logistic_regression,
    make_sample_weights,
    refit_without_groups,
    select_check_rows,
)
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer, LiSSA

LOGISTIC_DATASETS = ["cancer", "cancer-scaled", "wine", "digits-scaled", "mnist", "adult", "text"]
EXACT_TOL, APPROX_TOL = 1e-6, 0.03

CASES = [
    (make_logistic_regression(class_weight="balanced"), "cancer-scaled", APPROX_TOL),
    (make_logistic_regression(class_weight="balanced", C=0.1), "wine-scaled", APPROX_TOL),
    (make_logistic_regression(class_weight={0: 3}, fit_intercept=False), "wine-scaled", APPROX_TOL),
    (
        make_logistic_regression(solver="liblinear", intercept_scaling=0.3),
        "cancer-scaled",
        APPROX_TOL,
    ),
    (make_logistic_regression(C=np.inf), "diabetes-binary", APPROX_TOL),
    (make_logistic_regression(C=np.inf), "diabetes-thirds", APPROX_TOL),
    (make_logistic_regression(), "digits-scaled-50", APPROX_TOL),
    (make_logistic_regression(1, solver="liblinear", C=0.3), "cancer-scaled-200", APPROX_TOL),
    (make_logistic_regression(0.5, solver="saga", C=0.2), "wine-scaled", APPROX_TOL),
    (
        make_logistic_regression(1, solver="saga", C=0.3, class_weight="balanced"),
        "wine-scaled",
        APPROX_TOL,
    ),
    (lm.Ridge(), "diabetes", EXACT_TOL),
    (lm.Ridge(fit_intercept=False), "diabetes", EXACT_TOL),
    (lm.Ridge(alpha=np.array([0.1, 5.0])), "diabetes-two", EXACT_TOL),
    (lm.Ridge(), "diabetes-two", EXACT_TOL),
    (lm.Ridge(), "digits-40", EXACT_TOL),
    (lm.Ridge(alpha=1e-6, solver="svd"), "digits-40", EXACT_TOL),
    (lm.LinearRegression(), "diabetes", EXACT_TOL),
    (lm.LinearRegression(), "digits-40", EXACT_TOL),
    (lm.LinearRegression(fit_intercept=False), "digits-40", EXACT_TOL),
    (lm.LinearRegression(), "digits-200", EXACT_TOL),
    (lm.RidgeClassifier(), "cancer", EXACT_TOL),
    (lm.RidgeClassifier(class_weight="balanced"), "wine", EXACT_TOL),
    (lm.RidgeClassifier(class_weight="balanced"), "digits-50", EXACT_TOL),
    (lm.PoissonRegressor(), "visits-scaled", APPROX_TOL),
    (lm.PoissonRegressor(alpha=0), "visits", APPROX_TOL),
    (lm.GammaRegressor(alpha=0.1), "diabetes-scaled", APPROX_TOL),
    (lm.TweedieRegressor(power=1.5, alpha=0.1), "visits-scaled", APPROX_TOL),
    (lm.TweedieRegressor(power=3, alpha=1e-3), "diabetes-scaled", APPROX_TOL),
    (lm.TweedieRegressor(power=0), "diabetes-scaled", APPROX_TOL),
    (lm.TweedieRegressor(power=1, link="identity", alpha=0.1), "diabetes-scaled", APPROX_TOL),
    (lm.Lasso(alpha=0.1), "diabetes", APPROX_TOL),
    (lm.Lasso(alpha=0.5), "diabetes-two", APPROX_TOL),
    (lm.Lasso(alpha=0.05), "digits-scaled-40", APPROX_TOL),
    (lm.ElasticNet(alpha=0.01), "diabetes", APPROX_TOL),
    (LinearSVC(C=0.1), "cancer-scaled", APPROX_TOL),
    (LinearSVC(C=0.1, class_weight="balanced"), "wine-scaled", APPROX_TOL),
    (LinearSVC(C=0.05, penalty="l1"), "wine-scaled", APPROX_TOL),
    (KernelRidge(kernel="rbf", alpha=0.1), "diabetes-scaled", EXACT_TOL),
    (KernelRidge(kernel="poly", alpha=np.array([1.0, 3.0])), "diabetes-scaled-two", EXACT_TOL),
    (KernelRidge(), "diabetes", EXACT_TOL),
]
if IS_OLD_SKLEARN:
    CASES += [
        (
            make_logistic_regression(solver="liblinear", class_weight="balanced"),
            "wine-scaled",
            APPROX_TOL,
        ),
        (
            make_logistic_regression(multi_class="ovr", class_weight={1: 2}),
            "wine-scaled",
            APPROX_TOL,
        ),
        (
            make_logistic_regression(multi_class="multinomial", solver="saga", C=0.1),
            "cancer-scaled-100",
            APPROX_TOL,
        ),
    ]
CASE_IDS = [f"{' '.join(repr(model).split())}-{name}" for model, name, _ in CASES]


def load_recoded_dataset(dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    recode_target = {
        "binary": lambda X, y: y > 140,
        "thirds": lambda X, y: np.digitize(y, [100, 180]),
        "two": lambda X, y: np.column_stack([y, y * X[:, 0] / X[0].std()]),
    }.get(dataset_name.split("-")[-1], lambda X, y: y)
    return X, recode_target(X, y), X_test, recode_target(X_test, y_test)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dataset_name", LOGISTIC_DATASETS)
def test_default_logistic_matches_refits(dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    influence = explainer.explain(X_test, y_test)
    rows = select_check_rows(influence)
    expected = compute_refit_loss_changes(make_logistic_regression(), X, y, X_test, y_test, rows)
    assert compute_relative_error(influence[:, rows], expected) < APPROX_TOL
    assert (
        compute_relative_error(explainer.verify(X_test, y_test, rows=rows).actual, expected) < 1e-4
    )
    # Our exact refits match scikit-learn's, so they serve as the reference for the other rows.
    assert explainer.verify(X_test, y_test, rows=np.arange(len(y))).relative_error < APPROX_TOL


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dataset_name", LOGISTIC_DATASETS)
def test_default_lissa_matches_cg(dataset_name):
    X, y, X_test, y_test = load_dataset(dataset_name)
    model = FrozenEstimator(make_logistic_regression().fit(X, y))
    lissa_influence, cg_influence = (
        InfluenceExplainer(model, solver=solver, random_state=0).fit(X, y).explain(X_test, y_test)
        for solver in (LiSSA(), "cg")
    )
    assert compute_relative_error(lissa_influence, cg_influence) < 0.02


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("model", "dataset_name", "tolerance"), CASES, ids=CASE_IDS)
def test_supported_estimator_matches_refits(model, dataset_name, tolerance, weighted):
    X, y, X_test, y_test = load_recoded_dataset(dataset_name)
    weights = make_sample_weights(y) if weighted else None
    explainer = InfluenceExplainer(model).fit(X, y, sample_weight=weights)
    influence = explainer.explain(X_test, y_test)
    rows = select_check_rows(influence, 6)
    rows = (
        rows[np.bincount(codes := np.unique(y, return_inverse=True)[1].ravel())[codes[rows]] > 1]
        if hasattr(explainer, "classes_")
        else rows
    )
    group = np.arange(0, len(y), 15)
    full_model, refits = refit_without_groups(model, X, y, [*rows, group], weights)
    baseline_losses = compute_row_losses(full_model, X_test, y_test)
    expected = np.column_stack(
        [compute_row_losses(refit, X_test, y_test) - baseline_losses for refit in refits]
    )

    assert compute_relative_error(influence[:, rows], expected[:, :-1]) < tolerance
    assert (
        compute_relative_error(explainer.verify(X_test, y_test, rows=rows).actual, expected[:, :-1])
        < 1e-4
    )
    assert (
        compute_relative_error(explainer.explain_groups(X_test, y_test, [group]), expected[:, -1:])
        < 1e-4
    )
    # Each call selects its own rows to refit.
    mean_influence = explainer.explain(X_test, y_test, reduce="mean")
    assert compute_relative_error(mean_influence, influence.mean(0)) < tolerance / 10

    single_row_refits = refits[:-1]
    prediction_deltas = np.stack(
        [
            compute_model_output(refit, X_test) - compute_model_output(full_model, X_test)
            for refit in single_row_refits
        ],
        axis=1,
    )
    assert (
        compute_relative_error(explainer.explain_prediction(X_test)[:, rows], prediction_deltas)
        < tolerance
    )
    self_influence = [
        compute_row_losses(m, X[[i]], y[[i]]) - compute_row_losses(full_model, X[[i]], y[[i]])
        for i, m in zip(rows, single_row_refits, strict=True)
    ]
    assert (
        compute_relative_error(explainer.self_influence()[rows], np.ravel(self_influence))
        < tolerance
    )
    params, coef_attribute = (
        explainer.explain_params(rows),
        "coef_" if hasattr(full_model, "coef_") else "dual_coef_",
    )
    coefs = [
        m.coef_ if coef_attribute == "coef_" else np.insert(m.dual_coef_, i, 0, axis=0)
        for i, m in zip(rows, single_row_refits, strict=True)
    ]
    assert (
        compute_relative_error(params.coef, np.array(coefs) - getattr(full_model, coef_attribute))
        < tolerance
    )
    assert params.intercept.shape == (len(rows), *np.shape(getattr(full_model, "intercept_", 0)))
    assert explainer.verify(X_test, y_test, rows=np.arange(len(y))).relative_error < tolerance


DERIVATIVE_CASES = [
    (make_logistic_regression(), "cancer-scaled"),
    (make_logistic_regression(), "wine-scaled"),
    (make_logistic_regression(), "digits-scaled-50"),
    (lm.Ridge(), "diabetes-two"),
    (lm.PoissonRegressor(), "visits-scaled"),
    (lm.ElasticNet(alpha=0.01), "diabetes"),
    (LinearSVC(C=0.1), "wine-scaled"),
    (KernelRidge(kernel="rbf"), "diabetes-scaled"),
    # Older scikit-learn computes balanced class weights from counts, ignoring sample_weight.
    *(
        []
        if IS_OLD_SKLEARN
        else [(make_logistic_regression(class_weight="balanced", C=0.1), "wine-scaled")]
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "dataset_name"), DERIVATIVE_CASES)
def test_first_order_matches_finite_difference_in_sample_weight(model, dataset_name):
    X, y, X_test, y_test = load_recoded_dataset(dataset_name)
    weights, rows, expected, self_influence = make_sample_weights(y), np.arange(0, 45, 5), [], []
    for row in rows:
        perturbed_models = []
        for factor in (0.999, 1.001):
            perturbed_weights = weights.copy()
            perturbed_weights[row] *= factor
            perturbed_models.append(
                clone_with_tight_tolerance(model, X).fit(X, y, sample_weight=perturbed_weights)
            )
        expected.append(
            (
                compute_row_losses(perturbed_models[0], X_test, y_test)
                - compute_row_losses(perturbed_models[1], X_test, y_test)
            )
            / 0.002
        )
        self_influence.append(
            (
                compute_row_losses(perturbed_models[0], X, y)
                - compute_row_losses(perturbed_models[1], X, y)
            )[row]
            / 0.002
        )
    for solver in ("cholesky", "cg", LiSSA(tol=1e-5)):
        explainer = InfluenceExplainer(model, solver=solver, method="first_order", random_state=0)
        explainer.fit(X, y, sample_weight=weights)
        influence = explainer.explain(X_test, y_test)
        assert compute_relative_error(influence[:, rows], np.transpose(expected)) < 1e-4
        assert (
            compute_relative_error(
                explainer.explain(X_test, y_test, reduce="mean"), influence.mean(0)
            )
            < 1e-4
        )
        assert (
            compute_relative_error(explainer.self_influence()[rows], np.array(self_influence))
            < 1e-4
        )


@pytest.mark.parametrize(("model", "dataset_name"), DERIVATIVE_CASES)
def test_newton_with_cg_matches_refits(model, dataset_name):
    X, y, X_test, y_test = load_recoded_dataset(dataset_name)
    explainer = InfluenceExplainer(model, solver="cg", method="newton").fit(X, y)
    influence = explainer.explain(X_test, y_test)
    rows = select_check_rows(influence, 6)
    assert (
        compute_relative_error(
            influence[:, rows], compute_refit_loss_changes(model, X, y, X_test, y_test, rows)
        )
        < APPROX_TOL
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "dataset_name", "make_fixed_estimator"),
    [
        (lm.RidgeCV(), "diabetes", lambda m: lm.Ridge(m.alpha_)),
        (lm.RidgeCV(alpha_per_target=True), "diabetes-two", lambda m: lm.Ridge(m.alpha_)),
        (lm.RidgeClassifierCV(), "wine", lambda m: lm.RidgeClassifier(m.alpha_)),
        (lm.LassoCV(), "diabetes", lambda m: lm.Lasso(m.alpha_)),
        (
            lm.ElasticNetCV(l1_ratio=[0.7, 0.9]),
            "diabetes",
            lambda m: lm.ElasticNet(m.alpha_, l1_ratio=m.l1_ratio_),
        ),
        (
            lm.LogisticRegressionCV(Cs=[0.1, 1]),
            "wine-scaled",
            lambda m: make_logistic_regression(C=np.ravel(m.C_)[0]),
        ),
        (
            lm.LogisticRegressionCV(Cs=[0.1], solver="liblinear", intercept_scaling=9),
            "cancer-scaled",
            lambda m: make_logistic_regression(C=0.1, solver="liblinear"),
        ),
        (
            lm.LogisticRegressionCV(
                Cs=[0.2],
                solver="saga",
                l1_ratios=[0.5],
                **({"penalty": "elasticnet"} if IS_OLD_SKLEARN else {}),
            ),
            "wine-scaled",
            lambda m: make_logistic_regression(0.5, C=0.2, solver="saga"),
        ),
    ],
)
def test_cv_estimator_keeps_selected_hyperparameters_fixed(
    model, dataset_name, make_fixed_estimator
):
    X, y, X_test, y_test = load_recoded_dataset(dataset_name)
    fitted = clone(model).fit(X, y)
    influence = InfluenceExplainer(FrozenEstimator(fitted)).fit(X, y).explain(X_test, y_test)
    rows = select_check_rows(influence, 5)
    assert (
        compute_relative_error(
            influence[:, rows],
            compute_refit_loss_changes(make_fixed_estimator(fitted), X, y, X_test, y_test, rows),
        )
        < APPROX_TOL
    )
    with pytest.raises(ValueError, match="not fitted on this data"):
        InfluenceExplainer(FrozenEstimator(fitted)).fit(X[::2], y[::2])


def test_lasso_matches_refits_across_active_set_changes():
    X, y, X_test, y_test = load_dataset("diabetes")
    # Close to a knot of the regularization path, many rows change the active set.
    knots = lm.lars_path(X - X.mean(0), y - y.mean(), method="lasso")[0]
    for alpha in (knots[5] * 1.002, knots[7] * 0.998):
        model = lm.Lasso(alpha)
        full_model, refits = refit_without_groups(model, X, y, range(len(y)))
        assert np.mean([((m.coef_ == 0) != (full_model.coef_ == 0)).any() for m in refits]) > 0.2
        expected = np.column_stack(
            [
                compute_row_losses(m, X_test, y_test)
                - compute_row_losses(full_model, X_test, y_test)
                for m in refits
            ]
        )
        assert (
            compute_relative_error(
                InfluenceExplainer(model).fit(X, y).explain(X_test, y_test), expected
            )
            < 0.01
        )


def test_lasso_on_many_rows_matches_refits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8020, 40))
    y = X[:, :5].sum(axis=1) + 3 * rng.normal(size=len(X))
    model, test_set = lm.Lasso(0.02), (X[8000:], y[8000:])
    influence = InfluenceExplainer(model).fit(X[:8000], y[:8000]).explain(*test_set)
    rows = np.arange(0, 8000, 80)
    assert (
        compute_relative_error(
            influence[:, rows],
            compute_refit_loss_changes(model, X[:8000], y[:8000], *test_set, rows),
        )
        < 0.01
    )


def test_poisson_matches_statsmodels_on_rand_visits():
    X, y = data.load_rand_visits()
    explainer = InfluenceExplainer(lm.PoissonRegressor(alpha=0, solver="newton-cholesky")).fit(X, y)
    Z, rows = np.column_stack([X, np.ones(len(y))]), [0, 1, 2, int(y.argmax())]

    def fit_glm_params(kept_rows):
        return (
            sm.GLM(y[kept_rows], Z[kept_rows], family=sm.families.Poisson()).fit(tol=1e-12).params
        )

    expected = np.array(
        [fit_glm_params(np.arange(len(y)) != row) for row in rows]
    ) - fit_glm_params(slice(None))
    params = explainer.explain_params(rows)
    for actual_delta, expected_delta in zip(
        np.column_stack([params.coef, params.intercept]), expected, strict=True
    ):
        assert compute_relative_error(actual_delta, expected_delta) < 0.01


@pytest.mark.parametrize("seed", range(12))
def test_random_ridge_problems_are_exact(seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(4, 30, 2)
    X = rng.normal(size=(n + 5, d)) * 10 ** rng.uniform(-1, 1, d) + rng.normal(size=d)
    y, weights = rng.normal(size=n + 5), rng.integers(1, 4, n).astype(float)
    model = lm.Ridge(10 ** rng.uniform(-3, 2), fit_intercept=bool(seed % 2), solver="svd")
    influence = InfluenceExplainer(model).fit(X[:n], y[:n], weights).explain(X[n:], y[n:])
    assert (
        compute_relative_error(
            influence,
            compute_refit_loss_changes(model, X[:n], y[:n], X[n:], y[n:], range(n), weights),
        )
        < EXACT_TOL
    )
