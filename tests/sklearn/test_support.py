"""Supported estimators match refits; unsupported ones raise an error with a suggestion."""

import re
from pathlib import Path

import numpy as np
import pytest
from reference import (
    compute_refit_loss_changes,
    compute_relative_error,
    load_dataset,
    make_logistic_regression,
)
from sklearn import linear_model as lm
from sklearn.base import is_classifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import LinearSVC
from sklearn.utils import all_estimators

from skinfluence import InfluenceExplainer
from skinfluence._sklearn.registry import ADAPTER_REGISTRY
from skinfluence._sklearn.wrappers import WRAPPER_REGISTRY

WRAPPER_ARGUMENTS = {
    "estimator": lm.Ridge(),
    "base_estimator": lm.Ridge(),
    "estimators": [("ridge", lm.Ridge())],
}


def instantiate_estimator(cls):
    try:
        return cls()
    except TypeError as error:
        return cls(**{k: v for k, v in WRAPPER_ARGUMENTS.items() if f"'{k}'" in str(error)})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "cls"), all_estimators(["classifier", "regressor"]))
def test_every_sklearn_estimator_matches_refits_or_raises(name, cls):
    model = instantiate_estimator(cls)
    if cls in WRAPPER_REGISTRY:
        pytest.skip("see test_meta_estimators.py")
    if cls not in ADAPTER_REGISTRY:
        # X and y are None, so the error must be raised before fitting.
        with pytest.raises(TypeError, match=f"{name} is not supported: .*nearest") as exc_info:
            InfluenceExplainer(model).fit(None, None)
        explanation, advice, suggestion = str(exc_info.value).partition(
            ' Pass method="refit" to explain it by refits.'
        )
        assert advice and len(explanation + suggestion) < 260
        return
    X, y, X_test, y_test = load_dataset(
        "wine-scaled" if is_classifier(model) else "diabetes-scaled"
    )
    explainer = InfluenceExplainer(model).fit(X, y)
    if name.endswith("CV"):
        fitted, model = explainer.estimator_, getattr(lm, name[:-2])()
        selected_params = [
            param_name for param_name in ("C", "alpha") if hasattr(fitted, param_name + "_")
        ]
        model.set_params(
            **{
                param_name: np.ravel(getattr(fitted, param_name + "_"))[0]
                for param_name in selected_params
            }
        )
    scores = explainer.explain(X_test, y_test)
    row_indices = np.argsort(-np.abs(scores).sum(axis=0))[:6]
    assert (
        compute_relative_error(
            scores[:, row_indices],
            compute_refit_loss_changes(model, X, y, X_test, y_test, row_indices),
        )
        < 0.03
    )


@pytest.mark.parametrize(
    ("model", "suggestion"),
    [
        (lm.Ridge(positive=True), "positive=False"),
        (lm.LinearRegression(positive=True), "positive=False"),
        (lm.LassoCV(positive=True), "positive=False"),
        (LinearSVC(loss="hinge"), "squared_hinge"),
        (LinearSVC(multi_class="crammer_singer"), "ovr"),
        (lm.LogisticRegressionCV(refit=False), "refit=True"),
        (KernelRidge(kernel="sigmoid"), "rbf"),
        (KernelRidge(alpha=0), "positive alpha"),
    ],
)
def test_unsupported_params_raise_before_fitting(model, suggestion):
    with pytest.raises(ValueError, match=f"not supported.*{suggestion}"):
        InfluenceExplainer(model).fit(None, None)


def test_subclass_is_supported_unless_it_overrides_methods():
    class ExtendedRidge(lm.Ridge):
        def describe(self):
            return "ridge"

    class LogTargetRidge(lm.Ridge):
        def fit(self, X, y, sample_weight=None):
            return super().fit(X, np.log(y), sample_weight)

    X, y, _, _ = load_dataset("diabetes")
    actual, expected = (
        InfluenceExplainer(model).fit(X, y).self_influence()
        for model in (ExtendedRidge(), lm.Ridge())
    )
    assert compute_relative_error(actual, expected) == 0
    with pytest.raises(TypeError, match="overrides fit.*nearest supported model is Ridge"):
        InfluenceExplainer(LogTargetRidge()).fit(X, y)


def test_multilabel_ridge_classifier_with_class_weight_raises():
    X, y, _, _ = load_dataset("wine")
    with pytest.raises(ValueError, match="several labels.*OneVsRestClassifier"):
        InfluenceExplainer(lm.RidgeClassifier(class_weight="balanced")).fit(X, np.eye(3)[y])


def test_invalid_solver_or_method_raises():
    for params in ({"solver": "lu"}, {"solver": 3}, {"method": "exact"}):
        with pytest.raises(ValueError, match=f"{next(iter(params))} must be"):
            InfluenceExplainer(make_logistic_regression(), **params).fit(None, None)


def test_documented_models_match_adapter_registry():
    text = (Path(__file__).parents[2] / "docs/models.md").read_text().split("\n## ")[0]
    cells = " ".join(line.split("|")[1] for line in text.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`([A-Z]\w+)`", cells)) == {cls.__name__ for cls in ADAPTER_REGISTRY}
