"""Look up the adapter of an estimator, or build the error that says why it is unsupported."""

import re

import numpy as np
from sklearn.base import ClassifierMixin

from .._utils.typing import Estimator
from .registry import ADAPTER_REGISTRY, EstimatorAdapter

_REASON_NOT_CONVEX = "it does not minimise a convex loss of a linear prediction"
_REFIT_ADVICE = 'Pass method="refit" to explain it by refits.'
_REASON_TREE_MODEL = "trees minimise no convex loss"

# Values of the placeholders in suggestions. The "on_leaves" penalties did best in
# ``benchmarks/trees.py``.
_SUGGESTED_CLASSIFIERS = {"linear": "LogisticRegression", "on_leaves": "LogisticRegression(C=0.01)"}
_SUGGESTED_REGRESSORS = {"linear": "Ridge", "on_leaves": "Ridge(alpha=1000)"}

# (regular expression for the class name, reason, suggested alternative); the first match is used.
_UNSUPPORTED_ESTIMATOR_PATTERNS = [
    (
        "SGD|Perceptron|PassiveAggressive",
        "stochastic updates do not converge to the optimum",
        "LogisticRegression or Ridge",
    ),
    ("Huber", "it estimates a scale parameter jointly with its coefficients", "Ridge"),
    ("Quantile|SVR", "its loss is not smooth", "Ridge or KernelRidge"),
    ("SVC", "the hinge loss has no curvature", "LinearSVC, after Nystroem for a kernel"),
    ("MultiTask", "its penalty couples the outputs", "Lasso or ElasticNet"),
    ("Lars|OrthogonalMatching", "it selects features greedily", "Lasso"),
    ("Bayesian|ARD", "it estimates its penalty from the data", "Ridge or RidgeCV"),
    ("GaussianProcessRegressor", "it estimates its kernel from the data", "KernelRidge"),
    (
        "OneVsOne|OutputCode",
        "its models vote, so there is no smooth loss to explain",
        "OneVsRestClassifier(LogisticRegression())",
    ),
    (
        "CleanedModel",
        "it selects its training rows during fit",
        "the estimator inside it, with sample_weight=1 - score from its issues_",
    ),
    (
        "ClassifierChain",
        "its models use each other's predictions as features",
        "MultiOutputClassifier",
    ),
    (
        "RegressorChain",
        "its models use each other's predictions as features",
        "MultiOutputRegressor",
    ),
    (
        "LeafEncoder|ColumnTransformer|FeatureUnion|Scaler|Vectorizer",
        "it is a transformer, not a predictor",
        "make_pipeline(transformer, linear_model)",
    ),
    # `LeafEncoder` cannot read the leaves of these.
    ("AdaBoost|IsolationForest", _REASON_TREE_MODEL, "{linear}"),
    (
        "Tree|Forest|Boost|LGBM|XGB",
        _REASON_TREE_MODEL,
        "make_pipeline(LeafEncoder(model), {on_leaves}), which gives a ranking. For wrong labels, "
        "use find_label_issues",
    ),
]


def get_adapter(model: Estimator) -> EstimatorAdapter:
    """Return the adapter of a fitted or unfitted estimator; raise if it is unsupported."""
    error = get_unsupported_error(model)
    if error is not None:
        raise error
    return next(ADAPTER_REGISTRY[cls] for cls in type(model).__mro__ if cls in ADAPTER_REGISTRY)


def get_unsupported_error(model: Estimator) -> Exception | None:
    """Return the exception that says why `model` is unsupported, or None if it is supported.

    It is a TypeError for an unregistered class or a subclass that overrides a method of a
    registered one, and a ValueError for an unsupported parameter value.
    """
    if isinstance(model, type):
        return TypeError(f"Pass an estimator, {model.__name__}(), rather than its class.")
    class_name = type(model).__name__
    mro = type(model).__mro__
    supported_base = next((cls for cls in mro if cls in ADAPTER_REGISTRY), None)
    overridden_methods = (
        []
        if supported_base is None
        else _find_overridden_methods(mro[: mro.index(supported_base)], supported_base)
    )
    if supported_base is None or overridden_methods:
        reason, suggestion = next(
            (
                advice
                for pattern, *advice in _UNSUPPORTED_ESTIMATOR_PATTERNS
                if re.search(pattern, class_name)
            ),
            (_REASON_NOT_CONVEX, "{linear}"),
        )
        suggested_models = (
            _SUGGESTED_CLASSIFIERS
            if isinstance(model, ClassifierMixin) or "Classifier" in class_name
            else _SUGGESTED_REGRESSORS
        )
        suggestion = suggestion.format_map(suggested_models)
        if supported_base is not None and not type(model).__module__.startswith("sklearn."):
            reason = (
                f"it overrides {overridden_methods[0]}, so it may minimise a different objective"
            )
            suggestion = supported_base.__name__
        refit_advice = f" {_REFIT_ADVICE}" if "predict" in dir(type(model)) else ""
        return TypeError(
            f"{class_name} is not supported: {reason}.{refit_advice} The nearest supported model "
            f"is {suggestion}."
        )
    for (param_name, value), advice in ADAPTER_REGISTRY[supported_base].unsupported_params.items():
        if np.any(np.asarray(getattr(model, param_name, None)) == value):
            return ValueError(
                f"{class_name}({param_name}={value!r}) is not supported: {advice}. " + _REFIT_ADVICE
            )
    return None


def _find_overridden_methods(subclasses: tuple[type, ...], base_class: type) -> list[str]:
    """Return the names of the attributes of `base_class` that `subclasses` override."""
    return [
        name
        for cls in subclasses
        for name in vars(cls)
        # scikit-learn writes the set_*_request methods into every subclass.
        if hasattr(base_class, name)
        and not re.fullmatch(r"__\w+__|_abc_impl|set_\w+_request", name)
    ]
