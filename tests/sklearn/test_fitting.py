"""The explainer fits wrapped estimators as scikit-learn does, including weights and groups."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import (
    IS_OLD_SKLEARN,
    compute_relative_error,
    load_dataset,
    make_logistic_regression,
    make_sample_weights,
)
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

X_WINE, Y_WINE, X_WINE_TEST, Y_WINE_TEST = load_dataset("wine-scaled")
WEIGHTS, GROUPS = make_sample_weights(Y_WINE), np.arange(len(Y_WINE)) % 6


@pytest.mark.filterwarnings("ignore:.*sample_weight")
@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
@pytest.mark.parametrize(
    ("wrapper", "estimator_param"),
    [(TransformedTargetRegressor, "regressor"), (MultiOutputRegressor, "estimator")],
)
def test_weighted_search_over_wrapped_regressor_matches_sklearn(wrapper, estimator_param, scoring):
    X, y, step_name = X_WINE[:, 2:], X_WINE[:, :2], wrapper.__name__.lower()
    pipeline = make_pipeline(StandardScaler(), wrapper(lm.Ridge()))
    search = GridSearchCV(
        pipeline, {f"{step_name}__{estimator_param}__alpha": [1e6, 1]}, scoring=scoring
    )
    actual = InfluenceExplainer(search).fit(X, y, WEIGHTS).estimator_
    expected = clone(search).fit(X, y, **{f"{step_name}__sample_weight": WEIGHTS})
    assert actual.best_score_ == pytest.approx(expected.best_score_) and actual.best_index_ == 1
    assert_allclose(actual.predict(X), expected.predict(X))


ESTIMATOR_GRID = {"estimator": [make_logistic_regression(C=1e-5), LinearSVC()]}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(OneVsRestClassifier(make_logistic_regression()), ESTIMATOR_GRID),
        GridSearchCV(
            OneVsRestClassifier(make_logistic_regression()), [ESTIMATOR_GRID], scoring="f1_macro"
        ),
        GridSearchCV(
            OneVsRestClassifier(make_logistic_regression()),
            ESTIMATOR_GRID,
            scoring=["accuracy", "f1_macro"],
            refit="accuracy",
        ),
        GridSearchCV(
            OneVsRestClassifier(make_logistic_regression()), ESTIMATOR_GRID, cv=GroupKFold(3)
        ),
        OneVsRestClassifier(lm.LogisticRegressionCV(Cs=[0.1, 1])),
        OneVsRestClassifier(lm.LogisticRegressionCV(Cs=[0.1, 1], scoring="neg_log_loss")),
        OneVsRestClassifier(lm.RidgeClassifierCV(scoring="accuracy")),
        OneVsRestClassifier(GridSearchCV(make_logistic_regression(), {"C": [1]}, cv=GroupKFold(3))),
        make_pipeline(
            StandardScaler(), GridSearchCV(make_logistic_regression(), {"C": [1]}, cv=GroupKFold(3))
        ),
        CalibratedClassifierCV(
            GridSearchCV(make_logistic_regression(), {"C": [1]}, cv=GroupKFold(2)), ensemble=False
        ),
    ],
    ids=lambda estimator: " ".join(str(estimator).split())[:90],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_weights_and_groups_are_routed_through_nested_wrappers(estimator, weights):
    explainer = InfluenceExplainer(estimator).fit(X_WINE, Y_WINE, weights, GROUPS)
    assert explainer.score(X_WINE_TEST, Y_WINE_TEST) > 0.9 or hasattr(estimator, "scoring")
    assert np.mean(explainer.predict(X_WINE_TEST) == Y_WINE_TEST) > 0.9
    assert explainer.verify(X_WINE_TEST, Y_WINE_TEST, rows=range(9)).relative_error < 0.03


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrapper", [FixedThresholdClassifier, TunedThresholdClassifierCV])
def test_cv_estimator_inside_threshold_wrapper_receives_weights(wrapper):
    model, y = lm.LogisticRegressionCV(Cs=[0.5], tol=1e-8), Y_WINE == 0
    actual = InfluenceExplainer(wrapper(model)).fit(X_WINE, y, WEIGHTS).estimator_.estimator_
    assert_allclose(actual.coef_, model.fit(X_WINE, y, WEIGHTS).coef_, atol=1e-4)


def test_search_inside_transformed_target_regressor_receives_groups():
    search = GridSearchCV(lm.Ridge(), {"alpha": [1, 10]}, cv=GroupKFold(3))
    X, y = X_WINE[:, 1:], X_WINE[:, 0]
    actual = InfluenceExplainer(TransformedTargetRegressor(search)).fit(X, y, groups=GROUPS)
    assert_allclose(actual.predict(X), search.fit(X, y, groups=GROUPS).predict(X))


def test_transformer_declining_sample_weight_is_fitted_unweighted():
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(
            scaler, make_logistic_regression().set_fit_request(sample_weight=True)
        )
        fitted = InfluenceExplainer(pipeline).fit(X_WINE, Y_WINE, WEIGHTS).estimator_
    assert_allclose(fitted[0].mean_, X_WINE.mean(axis=0))


@pytest.mark.parametrize("wrapper", [OneVsRestClassifier, MultiOutputClassifier])
def test_regressor_inside_classifier_wrapper_raises(wrapper):
    with pytest.raises(TypeError, match="Ridge is a regressor.*RidgeClassifier"):
        InfluenceExplainer(wrapper(lm.Ridge())).fit(X_WINE, Y_WINE)


@pytest.mark.filterwarnings("ignore")
def test_float32_kernel_ridge_predictions_match_float64_fit():
    X, y, _, _ = load_dataset("cancer-200")
    explainer = InfluenceExplainer(KernelRidge(alpha=0.01)).fit(
        X.astype(np.float32), y.astype(np.float32)
    )
    assert (
        compute_relative_error(explainer.predict(X), KernelRidge(alpha=0.01).fit(X, y).predict(X))
        < 0.01
    )


@pytest.mark.skipif(IS_OLD_SKLEARN, reason="temperature scaling is new")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_temperature_scaling_is_invariant_to_string_labels(n_classes):
    model = CalibratedClassifierCV(make_logistic_regression(), method="temperature", ensemble=False)
    class_indices, class_names = np.minimum(Y_WINE, n_classes - 1), np.array(["a", "b", "c"])
    expected, actual = (
        InfluenceExplainer(model).fit(X_WINE, y).explain(X_WINE[:5], y[:5])
        for y in (class_indices, class_names[class_indices])
    )
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize(
    "model",
    [
        OneVsRestClassifier(make_logistic_regression()),
        MultiOutputClassifier(make_logistic_regression()),
        lm.RidgeClassifier(),
    ],
    ids=repr,
)
def test_multilabel_sign_encoding_matches_indicator_encoding(model):
    X, indicators = X_WINE[:, 3:], X_WINE[:, :3] > 0
    signs = np.where(indicators, 1, -1)
    expected = InfluenceExplainer(model).fit(X, 1 * indicators).explain(X[:5], 1 * indicators[:5])
    assert_allclose(
        InfluenceExplainer(model).fit(X, signs).explain(X[:5], signs[:5]), expected, atol=1e-8
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: FixedThresholdClassifier(FrozenEstimator(model), threshold=0.3),
        lambda model: FrozenEstimator(FixedThresholdClassifier(model, threshold=0.3)),
        lambda model: TunedThresholdClassifierCV(FrozenEstimator(model)),
        lambda model: TunedThresholdClassifierCV(FrozenEstimator(model), cv="prefit", refit=False),
        lambda model: TunedThresholdClassifierCV(model, cv="prefit", refit=False),
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_threshold_wrapper_preserves_influences_of_prefit_model(wrap, weights):
    y, y_test = Y_WINE == 1, Y_WINE_TEST == 1
    model = make_logistic_regression(tol=1e-10, solver="newton-cg").fit(X_WINE, y, weights)
    actual = InfluenceExplainer(wrap(model)).fit(X_WINE, y, weights)
    expected = InfluenceExplainer(FrozenEstimator(model)).fit(X_WINE, y, weights)
    assert_allclose(
        actual.explain(X_WINE_TEST, y_test), expected.explain(X_WINE_TEST, y_test), atol=1e-7
    )
    assert np.mean(actual.loo_predict() == y) > 0.9
    assert actual.verify(X_WINE_TEST, y_test, rows=[0, 1], refit="pipeline").relative_error < 0.03
