"""Under ``method="refit"``, each kind of estimator has its documented loss."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from refit_reference import (
    WEIGHTS,
    X,
    X_test,
    compute_changes,
    compute_hinge_losses,
    compute_log_losses,
    compute_squared_errors,
    fit_explainer,
    get_targets,
)
from sklearn import ensemble, svm
from sklearn import linear_model as lm
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skinfluence import InfluenceExplainer

GROUPS = [[0], [5], [1, 2, 9]]


class ThresholdClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that has only ``predict``."""

    def fit(self, X, y):
        self.classes_, self.threshold_ = np.unique(y), 9 * (X[0, 0] - X[1, 0])
        return self

    def predict(self, X):
        return self.classes_[(X[:, 0] > self.threshold_).astype(int)]


def compute_pinball_losses(quantile, model, X, y):
    predictions = model.predict(X).reshape(len(y), -1).astype(float)
    losses = [
        mean_pinball_loss([y], [column], alpha=alpha, multioutput="raw_values")
        for alpha, column in zip(np.atleast_1d(quantile), predictions.T, strict=True)
    ]
    return np.mean(losses, axis=0)


def compute_multilabel_log_losses(model, X, y):
    pairs = zip(model.predict_proba(X), y.T, strict=True)
    eps = np.finfo(float).eps
    return -np.mean([np.log(p[range(len(y)), label].clip(eps)) for p, label in pairs], axis=0)


def assert_changes_match_refits(model, target_name, compute_losses, **fit_params):
    y, y_test = get_targets(target_name)
    expected = compute_changes(
        model, X, y, lambda fitted: compute_losses(fitted, X_test, y_test), GROUPS, **fit_params
    )
    actual = fit_explainer(model, X, y, **fit_params).explain_groups(X_test, y_test, GROUPS)
    assert np.abs(expected).max() > 1e-4
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "target_name", "compute_losses"),
    [
        (svm.SVC(), "binary", compute_hinge_losses),
        (make_pipeline(StandardScaler(), PCA(2), svm.SVC()), "names", compute_hinge_losses),
        (svm.LinearSVC(loss="hinge", random_state=0), "binary", compute_hinge_losses),
        (lm.SGDClassifier(random_state=np.random.RandomState(0)), "names", compute_hinge_losses),
        (KNeighborsClassifier(3), "names", compute_log_losses),
        (ensemble.RandomForestClassifier(3, random_state=0), "names", compute_log_losses),
        (CalibratedClassifierCV(svm.SVC(), cv=2), "binary", compute_log_losses),
        (KNeighborsClassifier(3), "multilabel", compute_multilabel_log_losses),
        (ThresholdClassifier(), "binary", lambda model, X, y: 1.0 * (model.predict(X) != y)),
        (lm.HuberRegressor(), "real", compute_squared_errors),
        (KNeighborsRegressor(3), "two real", compute_squared_errors),
        (MultiOutputRegressor(svm.SVR()), "two real", compute_squared_errors),
        (
            lm.QuantileRegressor(quantile=0.8, alpha=0),
            "real",
            partial(compute_pinball_losses, 0.8),
        ),
        (
            ensemble.GradientBoostingRegressor(
                loss="quantile", alpha=0.3, n_estimators=2, random_state=0
            ),
            "real",
            partial(compute_pinball_losses, 0.3),
        ),
        (
            ensemble.HistGradientBoostingRegressor(loss="quantile", quantile=0.7, max_iter=2),
            "real",
            partial(compute_pinball_losses, 0.7),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_loss_changes_match_sklearn_refits(model, target_name, compute_losses):
    assert_changes_match_refits(model, target_name, compute_losses)


def test_sample_weight_reaches_every_refit():
    assert_changes_match_refits(svm.SVC(), "binary", compute_hinge_losses, sample_weight=WEIGHTS)


BOOSTER_PARAMS = {
    "lightgbm": {"n_estimators": 3, "n_jobs": 1, "verbose": -1, "min_child_samples": 2},
    "xgboost": {"n_estimators": 3, "n_jobs": 1, "subsample": 0.8},
    "catboost": {"iterations": 3, "thread_count": 1, "verbose": 0, "allow_writing_files": False},
}


@pytest.mark.parametrize(
    ("library", "class_name", "params", "quantile"),
    [
        ("lightgbm", "LGBMClassifier", {"random_state": 1}, None),
        ("xgboost", "XGBClassifier", {"seed": 1}, None),
        ("catboost", "CatBoostClassifier", {"random_state": 1}, None),
        ("lightgbm", "LGBMRegressor", {"objective": "quantile", "seed": 1}, 0.9),
        (
            "xgboost",
            "XGBRegressor",
            {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.7], "random_state": 1},
            [0.2, 0.7],
        ),
        (
            "catboost",
            "CatBoostRegressor",
            {"loss_function": "Quantile:alpha=0.3", "random_seed": 1},
            0.3,
        ),
    ],
)
def test_boosters_keep_their_seed_and_loss(library, class_name, params, quantile):
    model = getattr(pytest.importorskip(library), class_name)(**BOOSTER_PARAMS[library], **params)
    if quantile is None:
        assert_changes_match_refits(model, "binary", compute_log_losses)
    else:
        assert_changes_match_refits(model, "real", partial(compute_pinball_losses, quantile))


@pytest.mark.parametrize("library", ["xgboost", "catboost"])
def test_unseeded_boosters_get_seed_from_random_state(library):
    class_name = {"xgboost": "XGBRegressor", "catboost": "CatBoostRegressor"}[library]
    model = getattr(pytest.importorskip(library), class_name)(**BOOSTER_PARAMS[library])
    y, y_test = get_targets("real")
    first, same, other = (
        fit_explainer(model, X, y, random_state=seed).explain_groups(X_test, y_test, [[0]])
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, same) and not np.allclose(first, other)


def test_one_vs_one_scores_are_not_read_as_class_scores():
    y, y_test = get_targets("names")
    pairwise, per_class = (
        fit_explainer(svm.SVC(decision_function_shape=shape), X, y) for shape in ("ovo", "ovr")
    )
    assert_allclose(pairwise.explain(X_test, y_test), per_class.explain(X_test, y_test))
    assert pairwise.top_influences(X_test).equals(per_class.top_influences(X_test))


def make_logistic_regression(**params):
    return lm.LogisticRegression(solver="newton-cg", tol=1e-12, **params)


@pytest.mark.parametrize(
    ("model", "target_name"),
    [
        (make_logistic_regression(), "binary"),
        (make_logistic_regression(), "names"),
        (OneVsRestClassifier(make_logistic_regression()), "names"),
        (OneVsRestClassifier(make_logistic_regression()), "multilabel"),
        (lm.RidgeClassifier(), "names"),
        (lm.RidgeClassifier(), "multilabel"),
        (svm.LinearSVC(tol=1e-12, dual=False), "names"),
        (MultiOutputClassifier(lm.RidgeClassifier()), "multilabel"),
        (lm.PoissonRegressor(solver="newton-cholesky", tol=1e-12), "positive"),
        (lm.GammaRegressor(solver="newton-cholesky", tol=1e-12), "positive"),
        (lm.TweedieRegressor(power=1.5, solver="newton-cholesky", tol=1e-12), "positive"),
        (TransformedTargetRegressor(lm.RidgeCV(), func=np.log, inverse_func=np.exp), "positive"),
        (GridSearchCV(lm.Ridge(), {"alpha": [0.1, 3, 30]}, cv=2), "two real"),
        (CalibratedClassifierCV(lm.RidgeClassifier(), ensemble=False, cv=2), "names"),
        (TunedThresholdClassifierCV(make_logistic_regression(), cv=2, thresholds=5), "binary"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_losses_and_fixed_steps_match_default_method(model, target_name):
    y, y_test = get_targets(target_name)
    # At this distance, a logistic loss exceeds the clipping of ``log_loss``.
    rows = X_test * (100 if isinstance(model, lm.LogisticRegression) else 1)
    by_refits, by_default = fit_explainer(model, X, y), InfluenceExplainer(model).fit(X, y)
    expected = by_default.explain_groups(rows, y_test, GROUPS)
    actual = by_refits.explain_groups(rows, y_test, GROUPS)
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
    selected_names = {name for name in by_refits.fixed_steps_ if "random_state" not in name}
    assert selected_names == set(by_default.fixed_steps_)
