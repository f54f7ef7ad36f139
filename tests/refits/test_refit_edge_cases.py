"""What ``method="refit"`` holds fixed, and what it does where a refit has no answer."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from refit_reference import (
    N_TRAIN,
    WEIGHTS,
    X,
    X_test,
    compute_changes,
    compute_log_losses,
    compute_squared_errors,
    fit_explainer,
    fit_without,
    get_targets,
)
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.multiclass import OutputCodeClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC, SVR

from skinfluence import InfluenceExplainer

y, y_test = get_targets("real")
GROUPS = [[0], [3, 4]]


def assert_matches_refits(explainer, model, **fit_params):
    expected = compute_changes(
        model, X, y, lambda fit: compute_squared_errors(fit, X_test, y_test), GROUPS, **fit_params
    )
    assert_allclose(explainer.explain_groups(X_test, y_test, GROUPS), expected, atol=1e-12)


@pytest.mark.parametrize(
    "model",
    [ExtraTreesRegressor(2), MLPRegressor(hidden_layer_sizes=(2,), shuffle=False, max_iter=3)],
)
def test_unseeded_final_estimator_gets_one_seed(model):
    explainer = fit_explainer(model, X, y)
    assert model.random_state is None and list(explainer.fixed_steps_) == ["random_state"]
    assert_matches_refits(explainer, explainer.estimator_)


def test_search_keeps_selection_and_random_state_instance():
    model = SGDRegressor(random_state=np.random.RandomState(0), max_iter=5)
    search = GridSearchCV(model, {"alpha": [0.1, 1]}, cv=GroupKFold(2))
    explainer = fit_explainer(search, X, y, groups=np.arange(N_TRAIN) % 4)
    best_params = explainer.estimator_.best_params_
    assert_matches_refits(explainer, clone(model).set_params(**best_params))
    assert explainer.fixed_steps_["alpha"] == "GridSearchCV chose it"
    refitted = explainer.refit_without([0])
    assert refitted.best_params_ == best_params
    assert_array_equal(
        refitted.predict(X_test),
        fit_without(clone(model).set_params(**best_params), X, y, [0]).predict(X_test),
    )


def test_routed_weights_reach_transformer_after_context_exits():
    with config_context(enable_metadata_routing=True):
        steps = (step.set_fit_request(sample_weight=True) for step in (StandardScaler(), SVR()))
        explainer = fit_explainer(make_pipeline(*steps), X, y, WEIGHTS)
    reference = make_pipeline(StandardScaler(), SVR())
    assert_matches_refits(
        explainer, reference, standardscaler__sample_weight=WEIGHTS, svr__sample_weight=WEIGHTS
    )


def test_frozen_model_is_refitted_except_for_frozen_steps():
    model = make_pipeline(FrozenEstimator(PCA(2).fit(X_test)), StandardScaler(), SVR()).fit(X, y)
    pickled_model = pickle.dumps(model)
    explainer = fit_explainer(FrozenEstimator(model), X, y)
    assert_matches_refits(explainer, model)
    assert explainer.fixed_steps_ == {"frozenestimator": "it is in FrozenEstimator"}
    assert pickle.dumps(model) == pickled_model
    with pytest.raises(ValueError, match="Pass exactly the X, y and sample_weight"):
        fit_explainer(FrozenEstimator(model), X[4:], y[4:])


def test_frozen_model_with_unknown_seed_warns():
    model = ExtraTreesRegressor(5, max_depth=2).fit(X, y)
    with pytest.warns(UserWarning, match="seed is unknown"):
        explainer = fit_explainer(FrozenEstimator(model), X, y)
    assert_array_equal(explainer.predict(X_test), model.predict(X_test))
    assert not explainer.explain_groups(X_test, y_test, [[]]).any()


def test_data_is_not_modified_by_transformer():
    rows, test_rows = X.copy(), X_test.copy()
    explainer = fit_explainer(make_pipeline(StandardScaler(copy=False), SVR()), rows, y)
    explainer.explain(test_rows, y_test)
    assert np.array_equal(rows, X) and np.array_equal(test_rows, X_test)
    rows[:] = 0
    assert_matches_refits(explainer, make_pipeline(StandardScaler(), SVR()))


class NondeterministicRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.weights_ = np.random.default_rng().normal(size=X.shape[1])
        return self

    def predict(self, X):
        return X @ self.weights_


@pytest.mark.parametrize(
    ("model", "fit_params", "error", "message"),
    [
        (NondeterministicRegressor(), {}, ValueError, "Make the fit deterministic"),
        (StandardScaler(), {}, TypeError, "needs a classifier or a regressor"),
        (SVR, {}, TypeError, "rather than its class"),
        (GridSearchCV(SVR(), {"C": [1]}, refit=False), {}, ValueError, "Use refit=True"),
        (KNeighborsRegressor(), {"sample_weight": WEIGHTS}, ValueError, "fit takes none"),
        (SVR(), {"solver": "cg"}, ValueError, "solver must be 'auto'"),
    ],
)
def test_fit_refuses_with_cause(model, fit_params, error, message):
    with pytest.raises(error, match=message):
        fit_explainer(model, X, y, **fit_params)


def test_default_method_error_names_refit_option():
    with pytest.raises(TypeError, match='method="refit"'):
        InfluenceExplainer(SVR()).fit(X, y)


RARE_LABELS = np.array(["a", *np.where(y[1:] > 0, "b", "c")])


def test_only_row_of_class_has_zero_probability_without_it():
    model = KNeighborsClassifier(3)
    explainer = fit_explainer(model, X, RARE_LABELS)
    before = clone(model).fit(X, RARE_LABELS).predict_proba(X)
    after = np.insert(fit_without(model, X, RARE_LABELS, [0]).predict_proba(X), 0, 0, axis=1)
    assert_allclose(explainer.explain_prediction(X)[:, 0], after - before)
    assert_allclose(explainer.self_influence()[0], np.log(before[0, 0] / np.finfo(float).eps))
    assert 0 not in explainer.verify(X, RARE_LABELS).rows
    for call in (
        lambda: explainer.explain_groups(X, RARE_LABELS, [[0]]),
        lambda: explainer.verify(X, RARE_LABELS, rows=[0]),
        lambda: explainer.refit_without([0]),
    ):
        with pytest.raises(ValueError, match="removes the whole class 'a'"):
            call()


@pytest.mark.parametrize("labels", [RARE_LABELS, RARE_LABELS == "a"], ids=["three", "two"])
def test_only_row_of_class_has_undefined_scores(labels):
    explainer = fit_explainer(SVC(), X, labels)
    with pytest.warns(UserWarning, match=r"1 of 18 refits.*rows \[0\]: it removes a whole class"):
        changes = explainer.explain(X, labels)
        table = explainer.top_influences(X[:1], k=N_TRAIN)
    assert np.isnan(changes[:, 0]).all() and np.isfinite(changes[:, 1:]).all()
    assert sorted(table["position"]) == list(range(1, N_TRAIN))


CATEGORIES = pd.DataFrame({"colour": ["rare", *np.resize(["red", "blue"], N_TRAIN - 1)]})


def test_lost_one_hot_category_is_encoded_as_zeros():
    explainer = fit_explainer(make_pipeline(OneHotEncoder(), Ridge()), CATEGORIES, y)
    reference = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    expected = compute_changes(reference, CATEGORIES, y, lambda fit: fit.predict(CATEGORIES), [0])
    assert_allclose(explainer.explain_prediction(CATEGORIES, groups=[[0]]), expected)
    with pytest.raises(ValueError, match="unknown categories"):
        explainer.explain_prediction(pd.DataFrame({"colour": ["green"]}))
    with pytest.warns(UserWarning, match="other input columns"):
        coef = explainer.explain_params([0, 1]).coef
    assert np.isnan(coef[0]).all() and np.isfinite(coef[1]).all()


def test_row_that_refit_cannot_encode_is_undefined():
    model = make_pipeline(OrdinalEncoder(), Ridge())
    with pytest.warns(UserWarning, match="cannot predict row 0 .*unknown categories"):
        actual = fit_explainer(model, CATEGORIES, y).explain_prediction(CATEGORIES, groups=[[0]])
    expected = compute_changes(model, CATEGORIES, y, lambda fit: fit.predict(CATEGORIES[1:]), [0])
    assert_allclose(actual, np.vstack([[np.nan], expected]))


def test_nan_prediction_of_refit_warns():
    with pytest.warns(UserWarning, match="2 of 18 refits.*returns NaN"):
        predictions = fit_explainer(IsotonicRegression(), X[:, 0], y).loo_predict()
    assert set(np.flatnonzero(np.isnan(predictions))) == {X[:, 0].argmin(), X[:, 0].argmax()}


def test_calibrated_ensemble_has_feature_names():
    frame = pd.DataFrame(X, columns=list("abc"))
    explainer = fit_explainer(CalibratedClassifierCV(SVC(), cv=2), frame, y > 0)
    assert list(explainer.feature_names_) == list("abc")


@pytest.mark.filterwarnings("ignore:The model barely predicts")
def test_label_issues_need_scores():
    with pytest.raises(ValueError, match="neither predict_proba nor decision_function"):
        fit_explainer(OutputCodeClassifier(SVC()), X, get_targets("names")[0]).label_issues()
    rows = np.random.default_rng(0).normal(size=(90, 2))
    labels = np.column_stack([rows[:, 0] > 0, np.digitize(rows[:, 1], [-0.5, 0.5])])
    wrong_row = rows[:, 1].argmax()
    labels[wrong_row, 1] = 0
    model = MultiOutputClassifier(SVC(kernel="linear", decision_function_shape="ovo"))
    assert fit_explainer(model, rows, labels).label_issues()["position"].iloc[0] == wrong_row


def test_failed_refit_names_rows():
    explainer = fit_explainer(make_pipeline(PCA(3), SVR()), X[:3], y[:3])
    with pytest.raises(ValueError, match=r"refit without rows \[0\] failed with ValueError"):
        explainer.explain(X_test, y_test)


def test_coefficients_after_refitted_components_are_refused():
    with pytest.raises(ValueError, match="columns of PCA.*FrozenEstimator"):
        fit_explainer(make_pipeline(PCA(2), Ridge()), X, y).explain_params([0])


def test_added_row_extends_categorical_column():
    lightgbm = pytest.importorskip("lightgbm")
    model = lightgbm.LGBMRegressor(n_estimators=2, min_child_samples=2, n_jobs=1, verbose=-1)
    frame = CATEGORIES.assign(value=X[:, 0]).astype({"colour": "category"})
    new_row = pd.DataFrame({"colour": ["green"], "value": [0.0]})
    extended_frame = pd.concat([frame, new_row]).astype({"colour": "category"})
    before = compute_squared_errors(clone(model).fit(frame, y), frame, y)
    after = compute_squared_errors(clone(model).fit(extended_frame, np.r_[y, 9]), frame, y)
    actual = fit_explainer(model, frame, y).explain_additions(frame, y, new_row, [9])
    assert_allclose(actual[:, 0], after - before)


def test_pipeline_verification_recalibrates_frozen_model_in_sample():
    labels, model = y > 0, LogisticRegression(solver="newton-cg", tol=1e-10)

    def fit_calibrated(start):
        frozen = FrozenEstimator(clone(model).fit(X[start:], labels[start:]))
        return CalibratedClassifierCV(frozen, cv=2).fit(X[start:], labels[start:])

    before, after = (compute_log_losses(fit_calibrated(start), X, labels) for start in (0, 1))
    explainer = InfluenceExplainer(fit_calibrated(0)).fit(X, labels)
    actual = explainer.verify(X, labels, rows=[0], refit="pipeline").actual
    assert_allclose(actual[:, 0], after - before, atol=1e-6)
