"""`CleanedModel` accepts the inputs, fit parameters and metadata that its estimator accepts."""

import numpy as np
import pytest
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from numpy.testing import assert_allclose
from reference import load_dataset, make_logistic_regression, make_sample_weights
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from skinfluence import CleanedModel, InfluenceExplainer
from skinfluence._cleaning.predictors import linear

X, TRUE_LABELS, X_TEST, Y_TEST = load_dataset("wine-scaled")
IS_WRONG = np.arange(len(TRUE_LABELS)) % 9 == 0
GIVEN_LABELS, WEIGHTS = (TRUE_LABELS + IS_WRONG) % 3, make_sample_weights(TRUE_LABELS)


def get_correct_label_proba(cleaned):
    return 1 - cleaned.issues_.sort_index()["score"].to_numpy()


def has_high_average_precision(cleaned):
    return average_precision_score(IS_WRONG, -get_correct_label_proba(cleaned)) > 0.75


def test_step_prefixed_sample_weights_are_forwarded():
    pipeline = make_pipeline(StandardScaler(), make_logistic_regression())
    cleaned = CleanedModel(pipeline).fit(
        X,
        GIVEN_LABELS,
        logisticregression__sample_weight=WEIGHTS,
        standardscaler__sample_weight=WEIGHTS,
    )
    expected = pipeline.fit(
        X,
        GIVEN_LABELS,
        logisticregression__sample_weight=WEIGHTS * get_correct_label_proba(cleaned),
        standardscaler__sample_weight=WEIGHTS,
    )
    assert_allclose(cleaned.predict_proba(X_TEST), expected.predict_proba(X_TEST), atol=1e-6)


@pytest.mark.parametrize("weight_alias", ["sample_weight", "importance"])
@pytest.mark.parametrize("wraps_pipeline", [False, True])
def test_routed_weights_reach_requesting_estimators(weight_alias, wraps_pipeline):
    request = True if weight_alias == "sample_weight" else weight_alias
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=request)
        model = make_logistic_regression().set_fit_request(sample_weight=request)
        if wraps_pipeline:
            estimator = cleaned = CleanedModel(make_pipeline(scaler, model))
        else:
            estimator = make_pipeline(scaler, cleaned := CleanedModel(model))
        proba = estimator.fit(X, GIVEN_LABELS, **{weight_alias: WEIGHTS}).predict_proba(X_TEST)
    scaler = StandardScaler().fit(X, sample_weight=WEIGHTS)
    expected = make_logistic_regression().fit(
        scaler.transform(X), GIVEN_LABELS, WEIGHTS * get_correct_label_proba(cleaned)
    )
    assert_allclose(proba, expected.predict_proba(scaler.transform(X_TEST)), atol=1e-6)


def test_routed_weights_pass_through_cross_validation():
    with config_context(enable_metadata_routing=True):
        model = (
            make_logistic_regression()
            .set_fit_request(sample_weight=True)
            .set_score_request(sample_weight=True)
        )
        weights = {"sample_weight": np.where(GIVEN_LABELS == 0, 1e-6, 1)}
        cv_results = cross_validate(
            CleanedModel(model), X, GIVEN_LABELS, params=weights, return_estimator=True
        )
    assert all(0 not in fit.predict(X) for fit in cv_results["estimator"])


class EvalSetClassifier(DecisionTreeClassifier):
    """Requires `eval_set` in every fit, and checks that `margin` is sliced with the rows."""

    def fit(self, X, y, sample_weight=None, *, eval_set, margin):
        assert len(eval_set[0][0]) == len(X_TEST) and np.array_equal(margin, X[:, 0])
        return super().fit(X, y, sample_weight)


@pytest.mark.parametrize("strategy", ["weight", "drop"])
def test_fit_params_are_forwarded_to_every_fit(strategy):
    cleaned = CleanedModel(
        EvalSetClassifier(min_samples_leaf=12, random_state=0), strategy=strategy
    )
    assert (
        cleaned.fit(X, GIVEN_LABELS, eval_set=[(X_TEST, Y_TEST)], margin=X[:, 0]).score(
            X, TRUE_LABELS
        )
        > 0.8
    )


@pytest.mark.parametrize("enable_routing", [False, True])
def test_inner_search_receives_all_groups(enable_routing):
    search = GridSearchCV(SVC(), {"C": [0.5, 1]}, cv=GroupKFold(5))
    with config_context(enable_metadata_routing=enable_routing):
        cleaned = CleanedModel(search).fit(X, GIVEN_LABELS, groups=np.arange(len(X)) % 5)
    assert has_high_average_precision(cleaned)


def test_named_class_weights_work_with_singleton_class():
    y = np.array(["a", "b", "c", "d"])[np.append(GIVEN_LABELS[:-1], 3)]
    cleaned = CleanedModel(SVC(class_weight={"a": 1, "b": 2, "c": 1, "d": 1})).fit(X, y)
    assert has_high_average_precision(cleaned) and list(cleaned.classes_) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("strategy", ["weight", "drop"])
def test_precomputed_kernel_matches_rbf_kernel(strategy):
    rbf_model = CleanedModel(SVC(gamma=0.05), strategy=strategy).fit(X, GIVEN_LABELS)
    cleaned = CleanedModel(SVC(kernel="precomputed"), strategy=strategy)
    cleaned.fit(rbf_kernel(X, gamma=0.05), GIVEN_LABELS)
    scores = cleaned.decision_function(rbf_kernel(X_TEST, X, gamma=0.05))
    assert has_high_average_precision(cleaned)
    assert_allclose(scores, rbf_model.decision_function(X_TEST), atol=0.01)


def test_weight_strategy_drops_rows_in_resampling_pipeline():
    pipeline = make_sampling_pipeline(
        RandomUnderSampler(random_state=0), make_logistic_regression(C=0.1)
    )
    cleaned = CleanedModel(pipeline).fit(X, GIVEN_LABELS)
    is_kept = get_correct_label_proba(cleaned) > 0.5
    assert has_high_average_precision(cleaned)
    assert_allclose(
        cleaned.estimator_[-1].coef_,
        clone(pipeline).fit(X[is_kept], GIVEN_LABELS[is_kept])[-1].coef_,
    )


@pytest.mark.parametrize("class_size", [1, 2, 4])
def test_clean_class_too_small_to_learn_keeps_its_weight(class_size):
    X, y, _, _ = load_dataset("digits-500")
    row_indices = np.flatnonzero((y < 3) | ((y == 8) & (np.cumsum(y == 8) <= class_size)))
    cleaned = CleanedModel(HistGradientBoostingClassifier(max_iter=20)).fit(
        X[row_indices], y[row_indices]
    )
    assert get_correct_label_proba(cleaned)[y[row_indices] == 8].mean() > 0.75


def test_internal_error_is_propagated(monkeypatch):
    def raise_value_error(*args):
        raise ValueError("internal error")

    monkeypatch.setattr(linear, "LooLogisticClassifier", raise_value_error)
    with pytest.raises(ValueError, match="internal error"):
        CleanedModel(make_logistic_regression()).fit(X, GIVEN_LABELS)


@pytest.mark.parametrize("model", [KernelRidge(), GridSearchCV(KernelRidge(), {"alpha": [1]})])
def test_kernel_memory_limit_is_enforced(model):
    with pytest.raises(ValueError, match="above the limit"):
        CleanedModel(model).fit(np.zeros((60_000, 1)), np.arange(60_000.0))


def test_unpenalized_models_fit_on_wide_or_separable_data():
    rng = np.random.default_rng(0)
    X_wide = rng.normal(size=(30, 40))
    scaled = CleanedModel(make_pipeline(StandardScaler(), LinearRegression()))
    assert scaled.fit(X_wide, X_wide[:, 0]).score(X_wide, X_wide[:, 0]) > 0.99
    assert (
        CleanedModel(make_logistic_regression(C=np.inf)).fit(X, TRUE_LABELS).score(X_TEST, Y_TEST)
        > 0.9
    )


@pytest.mark.parametrize(
    "model",
    [
        make_logistic_regression(C=np.inf, fit_intercept=False),
        PoissonRegressor(alpha=0, fit_intercept=False),
    ],
    ids=["logistic", "poisson"],
)
def test_scores_are_valid_with_min_max_scaler_and_no_penalty_or_intercept(model):
    pipeline = make_pipeline(MinMaxScaler(), model.set_params(max_iter=1000))
    issues = InfluenceExplainer(pipeline).fit(X[:, :4], GIVEN_LABELS == 1).label_issues()
    assert issues["score"].between(0, 1).all() and len(issues) == len(X)
