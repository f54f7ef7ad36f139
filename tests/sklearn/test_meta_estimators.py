"""Per-output, target, calibration and threshold wrappers, compared with scikit-learn refits."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    clone_with_tight_tolerance,
    compute_refit_changes,
    compute_relative_error,
    load_dataset,
    make_datasets_without_groups,
    make_logistic_regression,
    make_sample_weights,
    select_check_rows,
)
from sklearn import config_context
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    LeaveOneOut,
    TunedThresholdClassifierCV,
    cross_val_predict,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from skinfluence import InfluenceExplainer

SINGLE_FEATURE_X = np.zeros((1, 1))
LOGISTIC, BALANCED_LOGISTIC = (
    clone_with_tight_tolerance(
        make_logistic_regression(C=0.3, class_weight=class_weight), SINGLE_FEATURE_X
    )
    for class_weight in (None, "balanced")
)
SVC, POISSON = (
    clone_with_tight_tolerance(LinearSVC(C=0.05), SINGLE_FEATURE_X),
    clone_with_tight_tolerance(lm.PoissonRegressor(), SINGLE_FEATURE_X),
)
LASSO = clone_with_tight_tolerance(lm.Lasso(0.1), SINGLE_FEATURE_X)


def load_task(name):
    X, y, X_test, y_test = load_dataset(
        {"classes": "wine-scaled", "two": "cancer-scaled-200"}.get(name, "diabetes-scaled-200")
    )

    def encode_targets(X, y):
        second_target = X[:, 2] + np.sin(y)
        return {
            "labels": np.column_stack([y > 140, y > 220, second_target > 0]) * 1,
            "columns": np.column_stack(
                [
                    np.digitize(y, [100, 180]),
                    second_target > 0,
                    np.digitize(second_target, [-1, 0, 1]),
                ]
            ),
            "targets": np.column_stack([y, np.exp(second_target)]),
        }.get(name, y)

    return X, encode_targets(X, y), X_test, encode_targets(X_test, y_test)


def compute_wrapper_losses(model, X, y):
    """Compute each row's loss, averaged over outputs, from the wrapper's public predictions."""
    if not is_classifier(model):
        mean = model.predict(X).reshape(len(y), -1)
        y = y.reshape(mean.shape)
        is_poisson = isinstance(getattr(model, "estimator", None), lm.PoissonRegressor)
        return np.mean(
            2 * (y * np.log(y / mean) - y + mean) if is_poisson else (y - mean) ** 2, axis=1
        )
    if not hasattr(model, "predict_proba"):
        signs = 2 * (y if y.ndim == 2 else np.eye(3)[y]) - 1
        margin_deficits = 1 - signs * model.decision_function(X)
        is_hinge = isinstance(getattr(model, "estimator", None), LinearSVC)
        return np.mean(
            (np.maximum(margin_deficits, 0) if is_hinge else margin_deficits) ** 2, axis=1
        )
    proba, row_indices = model.predict_proba(X), np.arange(len(y))
    if isinstance(proba, list):
        return -np.mean(
            [np.log(p[row_indices, column]) for p, column in zip(proba, y.T, strict=True)], axis=0
        )
    if y.ndim == 2:
        return -np.log(np.where(y, proba, 1 - proba)).mean(axis=1)
    return -np.log(np.maximum(proba[row_indices, y], np.finfo(float).eps))


CASES = [
    (OneVsRestClassifier(LOGISTIC), "classes"),
    (OneVsRestClassifier(LOGISTIC), "two"),
    (OneVsRestClassifier(BALANCED_LOGISTIC), "classes"),
    (OneVsRestClassifier(SVC), "classes"),
    (OneVsRestClassifier(make_pipeline(StandardScaler(), LOGISTIC)), "classes"),
    (OneVsRestClassifier(BALANCED_LOGISTIC), "labels"),
    (make_pipeline(StandardScaler(), OneVsRestClassifier(LOGISTIC)), "labels"),
    (lm.RidgeClassifier(), "labels"),
    (MultiOutputClassifier(LOGISTIC), "labels"),
    (MultiOutputClassifier(LOGISTIC), "columns"),
    (MultiOutputClassifier(BALANCED_LOGISTIC), "columns"),
    (MultiOutputRegressor(lm.Ridge()), "targets"),
    (MultiOutputRegressor(POISSON), "targets"),
    (MultiOutputRegressor(LASSO), "targets"),
    (MultiOutputRegressor(KernelRidge(kernel="rbf")), "targets"),
    (TransformedTargetRegressor(lm.Ridge(), func=np.log, inverse_func=np.exp), "target"),
    (TransformedTargetRegressor(func=np.sqrt, inverse_func=np.square), "targets"),
    (TransformedTargetRegressor(LASSO, transformer=StandardScaler()), "target"),
    (
        TransformedTargetRegressor(
            make_pipeline(StandardScaler(), lm.Ridge(50)), func=np.log1p, inverse_func=np.expm1
        ),
        "target",
    ),
    (FixedThresholdClassifier(LOGISTIC, threshold=0.8), "two"),
    (
        FixedThresholdClassifier(
            LOGISTIC, threshold=1.0, pos_label=0, response_method="decision_function"
        ),
        "two",
    ),
]
CASE_IDS = [f"{k}-{type(model).__name__}-{name}" for k, (model, name) in enumerate(CASES)]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "name"), CASES, ids=CASE_IDS)
def test_influences_match_wrapper_refits(model, name):
    X, y, X_test, y_test = load_task(name)
    explainer = InfluenceExplainer(model).fit(X, y)
    scores = explainer.explain(X_test, y_test)
    row_indices, group = select_check_rows(scores, 5), np.arange(0, len(y), 15)
    y_relabeled = y.copy()
    y_relabeled[0] = y[(y != y[0]).reshape(len(y), -1).any(axis=1)][0]
    extended_dataset = np.vstack([X, X_test[:1]]), np.concatenate([y, y_test[:1]])
    perturbed_datasets = [
        *make_datasets_without_groups(X, y, [*row_indices, group]),
        (X, y_relabeled),
        extended_dataset,
    ]
    expected = compute_refit_changes(
        model,
        (X, y),
        perturbed_datasets,
        lambda fitted: compute_wrapper_losses(fitted, X_test, y_test),
    )

    assert compute_relative_error(scores[:, row_indices], expected[:, :-3]) < 0.03
    assert (
        compute_relative_error(
            explainer.explain_groups(X_test, y_test, [group])[:, 0], expected[:, -3]
        )
        < 1e-4
    )
    assert (
        compute_relative_error(
            explainer.explain_relabel(X_test, y_test, [0], y_relabeled[:1])[:, 0], expected[:, -2]
        )
        < 0.03
    )
    assert (
        compute_relative_error(
            explainer.explain_additions(X_test, y_test, X_test[:1], y_test[:1])[:, 0],
            expected[:, -1],
        )
        < 0.03
    )
    assert (
        compute_relative_error(
            explainer.verify(X_test, y_test, rows=row_indices, refit="pipeline").actual,
            expected[:, :-3],
        )
        < 1e-3
    )
    assert (
        compute_relative_error(
            explainer.explain(X_test, y_test, reduce="mean"), scores.mean(axis=0)
        )
        < 0.01
    )

    frozen = FrozenEstimator(clone(model).fit(X, y))
    unpickled = pickle.loads(pickle.dumps(InfluenceExplainer(frozen).fit(X, y)))
    assert compute_relative_error(unpickled.explain(X_test, y_test), scores) < 1e-4
    with pytest.raises(ValueError, match="not fitted on this data"):
        InfluenceExplainer(frozen).fit(X[::2], y[::2])
    lissa, cg = (
        InfluenceExplainer(model, solver=solver, random_state=0).fit(X, y).explain(X_test, y_test)
        for solver in ("lissa", "cg")
    )
    assert compute_relative_error(lissa, cg) < 0.02 and compute_relative_error(cg, scores) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(("model", "name"), CASES, ids=CASE_IDS)
def test_loo_predict_matches_wrapper_refits(model, name):
    X, y, _, _ = (array[:60] for array in load_task(name))
    explainer = InfluenceExplainer(model).fit(X, y)
    for method in filter(
        lambda method_name: hasattr(model, method_name), ["predict", "predict_proba"]
    ):
        expected = [
            getattr(clone(model).fit(*make_datasets_without_groups(X, y, [i])[0]), method)(X[[i]])
            for i in range(len(y))
        ]
        actual = explainer.loo_predict(method)
        if isinstance(actual, list):
            actual, expected = (
                np.hstack(actual),
                [np.hstack(output_probas) for output_probas in expected],
            )
        assert actual.shape == np.concatenate(expected).shape
        assert_allclose(actual, np.concatenate(expected), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("index", "method"), [(15, "predict"), (0, "predict_proba"), (5, "predict_proba")]
)
def test_explain_prediction_matches_refits_on_output_scale(index, method):
    model, (X, y, X_test, _) = CASES[index][0], load_task(CASES[index][1])
    expected = compute_refit_changes(
        model,
        (X, y),
        make_datasets_without_groups(X, y, range(8)),
        lambda fitted: getattr(fitted, method)(X_test),
    )
    actual = InfluenceExplainer(model).fit(X, y).explain_prediction(X_test, method=method)
    assert compute_relative_error(np.moveaxis(actual, 1, -1)[..., :8], expected) < 0.01


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
@pytest.mark.parametrize(("model", "name"), [(SVC, "two"), (LOGISTIC, "classes")])
def test_influences_match_refits_with_fixed_calibration(model, name, method):
    X, y, X_test, y_test = load_task(name)
    wrapper = CalibratedClassifierCV(model, method=method, ensemble=False)
    explainer = InfluenceExplainer(wrapper).fit(X, y)
    scores, fitted = explainer.explain(X_test, y_test), deepcopy(explainer.estimator_)
    row_indices, baseline_losses, expected = (
        select_check_rows(scores, 6),
        compute_wrapper_losses(fitted, X_test, y_test),
        [],
    )
    for dataset in make_datasets_without_groups(X, y, row_indices):
        fitted.calibrated_classifiers_[0].estimator.fit(*dataset)
        expected.append(compute_wrapper_losses(fitted, X_test, y_test) - baseline_losses)
    assert compute_relative_error(scores[:, row_indices], np.transpose(expected)) < 0.03
    assert_array_equal(
        explainer.loo_predict(), explainer.loo_predict("predict_proba").argmax(axis=1)
    )


def test_frozen_model_calibrated_on_held_out_rows_matches_refits():
    X, y, X_test, y_test = load_task("two")
    wrapper = CalibratedClassifierCV(FrozenEstimator(clone(SVC).fit(X[:120], y[:120]))).fit(
        X[120:], y[120:]
    )
    explainer = InfluenceExplainer(FrozenEstimator(wrapper)).fit(X[:120], y[:120])
    assert_allclose(explainer.predict_proba(X_test), wrapper.predict_proba(X_test))
    assert explainer.verify(X_test, y_test).relative_error < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    [
        FixedThresholdClassifier(LOGISTIC, threshold=0.9),
        FixedThresholdClassifier(LOGISTIC, threshold=0.1, pos_label=0),
        TunedThresholdClassifierCV(LOGISTIC, scoring="precision"),
    ],
)
def test_smallest_flip_and_loo_predict_use_decision_threshold(wrapper):
    X, y, X_test, _ = load_task("two")
    explainer = InfluenceExplainer(wrapper).fit(X, y)
    threshold = getattr(explainer.estimator_, "best_threshold_", 0.9)
    fixed_threshold_model = FixedThresholdClassifier(LOGISTIC, threshold=threshold)
    assert_array_equal(
        explainer.loo_predict(), cross_val_predict(fixed_threshold_model, X, y, cv=LeaveOneOut())
    )
    X_row = X_test[[np.abs(explainer.predict_proba(X_test)[:, 1] - threshold).argmin()]]
    flip = explainer.smallest_flip(X_row)
    assert flip.found and len(flip.rows) < 15
    assert fixed_threshold_model.fit(*make_datasets_without_groups(X, y, [flip.rows])[0]).predict(
        X_row
    ) != explainer.predict(X_row)


@pytest.mark.parametrize("index", [2, 4, 12, 15, 19])
def test_sample_weight_reaches_wrapped_estimator(index):
    model, (X, y, X_test, y_test) = clone(CASES[index][0]), load_task(CASES[index][1])
    weights = np.round(make_sample_weights(y)) + 1
    scores = InfluenceExplainer(model).fit(X, y, weights).explain(X_test, y_test)
    with config_context(enable_metadata_routing=True):
        for component in model.get_params().values():
            if hasattr(component, "set_fit_request") and not hasattr(component, "steps"):
                component.set_fit_request(sample_weight=not hasattr(component, "transform"))
        baseline_losses, *refit_losses = (
            compute_wrapper_losses(
                clone(model).fit(X[i:j], y[i:j], sample_weight=weights[i:j]), X_test, y_test
            )
            for i, j in ((0, None), (1, None), (0, -1))
        )
    assert (
        compute_relative_error(
            scores[:, [0, -1]], np.transpose(refit_losses) - baseline_losses[:, None]
        )
        < 0.03
    )


def test_explain_params_uses_per_class_penalties():
    X, y, X_test, y_test = load_task("classes")
    search = GridSearchCV(LOGISTIC, {"C": [0.01, 0.1, 1]})
    explainer = InfluenceExplainer(OneVsRestClassifier(search)).fit(X, y)
    base_estimators = [fitted.best_estimator_ for fitted in explainer.estimator_.estimators_]
    assert len({base_estimator.C for base_estimator in base_estimators}) > 1
    expected = [
        compute_refit_changes(
            base_estimator,
            (X, y == k),
            make_datasets_without_groups(X, y == k, range(5)),
            lambda fitted: fitted.coef_[0],
        )
        for k, base_estimator in enumerate(base_estimators)
    ]
    assert (
        compute_relative_error(
            explainer.explain_params(range(5)).coef, np.moveaxis(expected, -1, 0)
        )
        < 0.01
    )


@pytest.mark.filterwarnings("ignore:Label not")
@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (CalibratedClassifierCV(LOGISTIC), "two", "ensemble=False"),
        (TunedThresholdClassifierCV(LOGISTIC, cv=0.3, refit=False), "two", "refit=True"),
        (OneVsRestClassifier(CalibratedClassifierCV(SVC, ensemble=False)), "classes", "inside"),
        (
            OneVsRestClassifier(make_pipeline(SelectKBest(k=3), LOGISTIC)),
            "classes",
            "different features",
        ),
        (OneVsRestClassifier(lm.SGDClassifier()), "classes", "SGDClassifier is not supported"),
    ],
)
def test_unsupported_wrapper_configuration_raises(model, name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        InfluenceExplainer(model).fit(*load_task(name)[:2])


@pytest.mark.filterwarnings("ignore:Label")
def test_constant_label_column_raises():
    X, y, _, _ = load_task("labels")
    with pytest.raises(ValueError, match="Label 3 is the same in every row"):
        InfluenceExplainer(OneVsRestClassifier(LOGISTIC)).fit(X, np.pad(y, ((0, 0), (0, 1))))
