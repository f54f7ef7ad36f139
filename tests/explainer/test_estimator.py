"""Pipelines, searches, and scikit-learn's estimator contract."""

import pickle

import data
import numpy as np
import pytest
from imblearn.over_sampling import RandomOverSampler
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from pipelines import compute_expected_changes
from reference import (
    compute_relative_error,
    load_dataset,
    load_docstring_corpus,
    make_logistic_regression,
    make_sample_weights,
    refit_without_groups,
)
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, TargetEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from skinfluence import InfluenceExplainer, fidelity_score

X, y, X_test, y_test = load_dataset("wine")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [InfluenceExplainer(make_logistic_regression(tol=1e-8)), InfluenceExplainer(Ridge())]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def compute_expected_influence(C=1.0, weights=None):
    """Compute influence for the plain pipeline, which test_scalers.py compares with refits."""
    return (
        InfluenceExplainer(make_scaled_pipeline(make_logistic_regression(C=C)))
        .fit(X, y, weights)
        .explain(X_test, y_test)
    )


def make_scaled_pipeline(model=None):
    return make_pipeline(StandardScaler(), make_logistic_regression() if model is None else model)


WRAPPED_ESTIMATORS = [
    make_scaled_pipeline(),
    make_pipeline(
        "passthrough",
        make_pipeline(StandardScaler(), None),
        make_pipeline(make_logistic_regression()),
    ),
    make_pipeline(StandardScaler(copy=False), FunctionTransformer(), make_logistic_regression()),
    make_pipeline(StandardScaler().set_output(transform="pandas"), make_logistic_regression()),
    GridSearchCV(make_scaled_pipeline(), {"logisticregression__C": [1e-5, 1]}),
    RandomizedSearchCV(make_scaled_pipeline(), {"logisticregression__C": [1e-5, 1]}, n_iter=2),
    GridSearchCV(
        Pipeline([("s", StandardScaler()), ("m", RandomForestClassifier())]),
        {"m": [make_logistic_regression()]},
    ),
    make_scaled_pipeline(GridSearchCV(make_logistic_regression(), {"C": [1e-5, 1]})),
]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("estimator", WRAPPED_ESTIMATORS)
def test_wrapped_estimator_matches_plain_pipeline(estimator, frozen):
    estimator = FrozenEstimator(clone(estimator).fit(X.copy(), y)) if frozen else estimator
    X_train, X_test_copy = X.copy(), X_test.copy()
    explainer = InfluenceExplainer(estimator).fit(X_train, y)
    assert_allclose(explainer.explain(X_test_copy, y_test), compute_expected_influence(), atol=1e-7)
    assert explainer.score(X_test_copy, y_test) > 0.9
    assert_array_equal(X_train, X)
    assert_array_equal(X_test_copy, X_test)


@pytest.mark.filterwarnings("ignore:The scoring")
@pytest.mark.parametrize(
    "estimator", [WRAPPED_ESTIMATORS[0], WRAPPED_ESTIMATORS[4], WRAPPED_ESTIMATORS[7]]
)
def test_sample_weight_is_routed_to_final_estimator(estimator):
    explainer = InfluenceExplainer(estimator).fit(X, y, make_sample_weights(y))
    assert_allclose(
        explainer.explain(X_test, y_test),
        compute_expected_influence(1, make_sample_weights(y)),
        atol=1e-7,
    )


@pytest.mark.parametrize("scaler_requests_weights", [False, True])
def test_metadata_routing_matches_pipeline_fit(scaler_requests_weights):
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=scaler_requests_weights)
        pipeline = make_pipeline(
            scaler, make_logistic_regression().set_fit_request(sample_weight=True)
        )
        explainer = InfluenceExplainer(pipeline).fit(X, y, make_sample_weights(y))
        pipeline.fit(X, y, sample_weight=make_sample_weights(y))
        assert_allclose(explainer.predict_proba(X_test), pipeline.predict_proba(X_test))


def test_pipeline_with_memory_matches_plain_pipeline(tmp_path):
    explainer = InfluenceExplainer(make_scaled_pipeline().set_params(memory=str(tmp_path))).fit(
        X, y
    )
    assert_allclose(explainer.explain(X_test, y_test), compute_expected_influence(), atol=1e-7)


def test_explainer_as_last_pipeline_step_matches_frozen_transformer():
    pipeline = make_scaled_pipeline(InfluenceExplainer(make_logistic_regression())).fit(X, y)
    assert_array_equal(
        pipeline.predict_proba(X_test), make_scaled_pipeline().fit(X, y).predict_proba(X_test)
    )
    frozen_pipeline = make_pipeline(FrozenEstimator(pipeline[0]), make_logistic_regression())
    assert_allclose(
        pipeline[-1].explain(pipeline[:-1].transform(X_test), y_test),
        InfluenceExplainer(frozen_pipeline).fit(X, y).explain(X_test, y_test),
        atol=1e-9,
    )
    assert fidelity_score(pipeline, X_test, y_test) > 1 - 1e-7
    assert not hasattr(InfluenceExplainer(Ridge()), "predict_proba")


@pytest.mark.parametrize("solver", ["auto", "cg", "lissa"])
def test_pickle_round_trip_preserves_influence(solver):
    explainer = InfluenceExplainer(make_scaled_pipeline(), solver=solver).fit(X, y)
    unpickled = pickle.loads(pickle.dumps(explainer))
    assert_array_equal(unpickled.explain(X_test, y_test), explainer.explain(X_test, y_test))


def test_text_and_dataframe_pipelines_match_refits():
    frame, income = (array[:1000] for array in data.load_adult_census())
    for transformer, X_train, labels in (
        (TfidfVectorizer(), *load_docstring_corpus()),
        (data.make_adult_encoder(), frame, income),
    ):
        actual = (
            InfluenceExplainer(make_pipeline(transformer, make_logistic_regression()))
            .fit(X_train, labels)
            .explain(X_train[:5], labels[:5])
        )
        X_train = np.array(X_train, object) if isinstance(X_train, list) else X_train
        labels = np.asarray(labels)
        expected = compute_expected_changes(
            make_pipeline(transformer, make_logistic_regression()),
            X_train,
            labels,
            X_train[:5],
            labels[:5],
            range(8),
        )
        assert compute_relative_error(actual[:, :8], expected) < 0.03


def test_target_encoder_pipeline_uses_cross_fitted_matrix():
    rng = np.random.default_rng(0)
    X_train = rng.integers(0, 12, (120, 2))
    target = X_train[:, 0] + 3 * rng.normal(size=120)
    encoder = TargetEncoder(shuffle=False)
    pipeline = make_pipeline(encoder, Ridge())
    X_encoded = clone(encoder).fit_transform(X_train, target)
    full_model, refitted_models = refit_without_groups(Ridge(), X_encoded, target, range(120))
    expected_deltas = np.array([model.coef_ - full_model.coef_ for model in refitted_models])
    for estimator in (pipeline, GridSearchCV(pipeline, {"ridge__alpha": [1.0]})):
        explainer = InfluenceExplainer(estimator).fit(X_train, target)
        assert compute_relative_error(explainer.explain_params().coef, expected_deltas) < 1e-6
    with pytest.raises(ValueError, match="TargetEncoder"):
        InfluenceExplainer(FrozenEstimator(pipeline.fit(X_train, target))).fit(X_train, target)


def test_precomputed_kernel_matches_rbf_kernel():
    X, y, X_test, y_test = load_dataset("diabetes")
    explainer = InfluenceExplainer(KernelRidge(kernel="precomputed")).fit(rbf_kernel(X), y)
    expected = InfluenceExplainer(KernelRidge(kernel="rbf")).fit(X, y).explain(X_test, y_test)
    assert compute_relative_error(explainer.explain(rbf_kernel(X_test, X), y_test), expected) < 1e-8


def test_fit_rejects_unsupported_wrappers():
    for estimator, message in [
        (make_sampling_pipeline(RandomOverSampler(), make_logistic_regression()), "resamples"),
        (GridSearchCV(make_logistic_regression(), {"C": [1]}, refit=False), "refit=True"),
        (
            GridSearchCV(make_scaled_pipeline(RandomForestClassifier()), {}),
            "trees minimise no convex loss",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            InfluenceExplainer(estimator).fit(X, y)
