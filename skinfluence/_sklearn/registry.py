"""One adapter per estimator family, to extract the objective that a fitted model minimises.

To add a family, register its ``_extract_*_spec`` function here. `wrappers` handles
meta-estimators, and `problem.convergence_check` verifies each extracted objective against
scikit-learn's own solver.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import (
    ElasticNet,
    ElasticNetCV,
    GammaRegressor,
    Lasso,
    LassoCV,
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
    TweedieRegressor,
)
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_class_weight

from .._objective.kernels import Kernel
from .._objective.losses import (
    LogisticLoss,
    Loss,
    SoftmaxLoss,
    SquaredErrorLoss,
    SquaredHingeLoss,
    TweedieLoss,
)
from .._utils.arrays import to_dense
from .._utils.typing import Array, Estimator, Matrix

# class_weight="balanced" sums sample weights since scikit-learn 1.7, and counted rows before.
_BALANCED_USES_SAMPLE_WEIGHT = "sample_weight" in signature(compute_class_weight).parameters


@dataclass(frozen=True)
class ModelSpec:
    """A fitted estimator in the terms of `Objective`."""

    loss: Loss
    # In the estimator's own shapes, but dense.
    coef: Array
    intercept: Array | None
    # An unfitted estimator with the same objective and solver.
    unfitted_clone: Estimator
    # Penalty strengths: scalars, or one per output.
    l2: Any = 0.0
    l1: Any = 0.0
    # The intercept is penalised like the coefficient of a constant column with this value;
    # infinity means no penalty.
    intercept_scaling: float = np.inf
    # The penalty is added to the weighted mean of the losses rather than to their sum.
    is_loss_averaged: bool = False
    class_weight: Any = None
    is_balanced_by_sample_weight: bool = False
    # In the one-vs-rest problem of class k, only the rows of class k get their class weight.
    has_positive_class_weight_only: bool = False
    kernel: Kernel | None = None
    # The training rows, if `coef` holds dual coefficients.
    X_fit: Matrix = None
    # The number of singular directions that least squares keeps; None if it keeps all.
    rank: int | None = None


@dataclass(frozen=True)
class EstimatorAdapter:
    extract_spec: Callable[[Estimator], ModelSpec]
    # Maps an unsupported (parameter name, value) to the reason and the remedy.
    unsupported_params: dict[tuple[str, Any], str] = field(default_factory=dict)
    # There is one coefficient per training row, so a fit takes O(n²) memory.
    has_dual_coef: bool = False


ADAPTER_REGISTRY: dict[type, EstimatorAdapter] = {}


def _register_adapter(
    *estimator_classes: type, unsupported_params: Any = (), has_dual_coef: bool = False
) -> Callable[[Any], Any]:
    def register_extractor(extract_spec: Any) -> Any:
        ADAPTER_REGISTRY.update(
            dict.fromkeys(
                estimator_classes,
                EstimatorAdapter(extract_spec, dict(unsupported_params), has_dual_coef),
            )
        )
        return extract_spec

    return register_extractor


_UNSUPPORTED_POSITIVE_PARAM = {
    ("positive", True): "it constrains the coefficients. Use positive=False"
}


def _build_linear_spec(
    model: Estimator, loss: Loss, unfitted_clone: Estimator = None, **spec_fields: Any
) -> ModelSpec:
    intercept = np.asarray(model.intercept_) if model.fit_intercept else None
    if unfitted_clone is None:
        unfitted_clone = clone(model)
    return ModelSpec(loss, to_dense(model.coef_), intercept, unfitted_clone, **spec_fields)


def _build_non_cv_estimator(
    estimator_class: type, cv_estimator: Estimator, **selected_params: Any
) -> Estimator:
    """Return an `estimator_class` with `selected_params` and those shared with `cv_estimator`."""
    shared_param_names = estimator_class().get_params().keys() & cv_estimator.get_params().keys()
    return estimator_class(
        **{name: getattr(cv_estimator, name) for name in shared_param_names} | selected_params
    )


@_register_adapter(
    LogisticRegression,
    LogisticRegressionCV,
    unsupported_params={
        ("refit", False): "it averages the folds' coefficients, which is not an optimum. "
        "Use refit=True"
    },
)
def _extract_logistic_spec(model: Estimator) -> ModelSpec:
    """Extract the objective of ``LogisticRegression`` or ``LogisticRegressionCV``.

    The loss is summed, with ``l2 = (1 − l1_ratio) / C`` and ``l1 = l1_ratio / C``. More than two
    classes use the softmax loss, or one logistic loss per class with liblinear or
    ``multi_class="ovr"``. Only liblinear penalises the intercept.
    """
    is_liblinear = model.solver == "liblinear"
    is_multiclass = len(model.classes_) > 2
    intercept_scaling, unfitted_clone = model.intercept_scaling, None
    is_cv_estimator = hasattr(model, "C_")
    if is_cv_estimator:
        C = np.ravel(model.C_)
        l1_ratio = np.array([value or 0.0 for value in np.ravel(model.l1_ratio_)])
        # The final refit of LogisticRegressionCV ignores intercept_scaling.
        intercept_scaling = 1.0
        l1_ratio_param = {"l1_ratio": l1_ratio[0]} if l1_ratio[0] else {}
        unfitted_clone = _build_non_cv_estimator(
            LogisticRegression, model, C=C[0], intercept_scaling=1, **l1_ratio_param
        )
    else:
        C, l1_ratio = np.array([model.C]), np.array([model.l1_ratio or 0.0])

    # In versions of scikit-learn that have `penalty`, an explicit value overrides l1_ratio.
    penalty = getattr(model, "penalty", "deprecated")
    strength = np.zeros(1) if penalty is None else 1 / C
    l1_ratio = {"l1": np.ones(1), "l2": np.zeros(1)}.get(penalty, l1_ratio)

    multi_class = getattr(model, "multi_class", None)
    loss: Loss = LogisticLoss()
    if is_multiclass and (is_liblinear or multi_class == "ovr"):
        if not is_liblinear and model.class_weight == "balanced" and not is_cv_estimator:
            raise ValueError(
                "multi_class='ovr' with class_weight='balanced' is not supported. Leave "
                "multi_class at its default, or pass class_weight as a dict."
            )
        # Each class may have selected its own C, which LogisticRegression cannot represent.
        unfitted_clone = None
    elif is_multiclass:
        loss = SoftmaxLoss()
    elif multi_class == "multinomial":
        # The softmax has coefficient rows -coef and +coef, and only +coef is stored.
        loss, strength = LogisticLoss(slope=2.0), 2 * strength
    return _build_linear_spec(
        model,
        loss,
        unfitted_clone,
        l2=strength * (1 - l1_ratio),
        l1=strength * l1_ratio,
        intercept_scaling=intercept_scaling if is_liblinear else np.inf,
        class_weight=model.class_weight,
        is_balanced_by_sample_weight=_BALANCED_USES_SAMPLE_WEIGHT,
        has_positive_class_weight_only=is_liblinear and is_multiclass and not is_cv_estimator,
    )


@_register_adapter(LinearRegression, unsupported_params=_UNSUPPORTED_POSITIVE_PARAM)
def _extract_least_squares_spec(model: Estimator) -> ModelSpec:
    # Sparse data is fitted iteratively, with no singular value cutoff.
    is_rank_deficient = len(getattr(model, "singular_", ())) > getattr(model, "rank_", 0) > 0
    return _build_linear_spec(
        model, SquaredErrorLoss(), rank=model.rank_ if is_rank_deficient else None
    )


@_register_adapter(
    Ridge,
    RidgeCV,
    RidgeClassifier,
    RidgeClassifierCV,
    unsupported_params=_UNSUPPORTED_POSITIVE_PARAM,
)
def _extract_ridge_spec(model: Estimator) -> ModelSpec:
    if hasattr(model, "alpha_"):
        alpha = model.alpha_
        non_cv_class = RidgeClassifier if hasattr(model, "class_weight") else Ridge
        unfitted_clone = _build_non_cv_estimator(non_cv_class, model, alpha=alpha)
    else:
        alpha, unfitted_clone = model.alpha, None
    class_weight = getattr(model, "class_weight", None)
    return _build_linear_spec(
        model, SquaredErrorLoss(), unfitted_clone, l2=alpha, class_weight=class_weight
    )


@_register_adapter(
    Lasso, LassoCV, ElasticNet, ElasticNetCV, unsupported_params=_UNSUPPORTED_POSITIVE_PARAM
)
def _extract_elastic_net_spec(model: Estimator) -> ModelSpec:
    """Extract the mean squared loss with ``l1 = alpha * l1_ratio`` and ``l2 = alpha − l1``."""
    is_cv_estimator = hasattr(model, "alpha_")
    alpha = model.alpha_ if is_cv_estimator else model.alpha
    l1_ratio = getattr(model, "l1_ratio_" if is_cv_estimator else "l1_ratio", 1.0)
    unfitted_clone = _build_non_cv_estimator(
        ElasticNet, model, alpha=alpha, l1_ratio=l1_ratio, precompute=False
    )
    return _build_linear_spec(
        model,
        SquaredErrorLoss(),
        unfitted_clone,
        l2=alpha * (1 - l1_ratio),
        l1=alpha * l1_ratio,
        is_loss_averaged=True,
    )


@_register_adapter(PoissonRegressor, GammaRegressor, TweedieRegressor)
def _extract_tweedie_spec(model: Estimator) -> ModelSpec:
    power = getattr(model, "power", 1 if isinstance(model, PoissonRegressor) else 2)
    link = getattr(model, "link", "log")
    has_log_link = link == "log" or (link == "auto" and power > 0)
    loss = TweedieLoss(power, has_log_link) if has_log_link or power else SquaredErrorLoss()
    return _build_linear_spec(model, loss, l2=model.alpha, is_loss_averaged=True)


@_register_adapter(
    LinearSVC,
    unsupported_params={
        ("loss", "hinge"): "the hinge loss has no curvature. Use loss='squared_hinge'",
        ("multi_class", "crammer_singer"): "that loss has no curvature. Use multi_class='ovr'",
    },
)
def _extract_linear_svc_spec(model: Estimator) -> ModelSpec:
    return _build_linear_spec(
        model,
        SquaredHingeLoss(),
        l2=(model.penalty == "l2") / model.C,
        l1=(model.penalty == "l1") / model.C,
        intercept_scaling=model.intercept_scaling,
        class_weight=model.class_weight,
        is_balanced_by_sample_weight=_BALANCED_USES_SAMPLE_WEIGHT,
        has_positive_class_weight_only=len(model.classes_) > 2,
    )


@_register_adapter(
    KernelRidge,
    has_dual_coef=True,
    unsupported_params={
        ("kernel", name): "that kernel is not positive semi-definite. Use kernel='rbf'"
        for name in ("sigmoid", "additive_chi2")
    }
    | {("alpha", 0): "the fit is not stable without a penalty. Use a positive alpha"},
)
def _extract_kernel_ridge_spec(model: Estimator) -> ModelSpec:
    kernel_params = {name: getattr(model, name) for name in ("gamma", "degree", "coef0")}
    kernel = Kernel(
        model.kernel, model.kernel_params or {} if callable(model.kernel) else kernel_params
    )
    return ModelSpec(
        SquaredErrorLoss(),
        model.dual_coef_.T,
        None,
        clone(model),
        l2=model.alpha,
        kernel=kernel,
        X_fit=model.X_fit_,
    )


def has_l1_penalty(model: Estimator) -> bool:
    """Return True if a classifier's given or cross-validated parameters include an L1 penalty."""
    if getattr(model, "penalty", None) in ("l1", "elasticnet"):
        return True
    return bool(getattr(model, "l1_ratio", 0) or np.any(getattr(model, "l1_ratio_", 0)))


def get_high_precision_params(model: Estimator, has_few_features: bool = False) -> dict[str, Any]:
    """Return parameter overrides with which `model` converges closely to the same optimum.

    If `has_few_features`, they may select ``newton-cholesky``, which forms the Hessian. The
    values of ``tol`` and ``max_iter`` are heuristic.
    """
    params = model.get_params()
    if isinstance(model, LinearRegression):
        # On dense data, `tol` is the singular value cutoff, so changing it changes the model.
        return {} if hasattr(model, "rank_") or "tol" not in params else {"tol": 1e-12}
    overrides: dict[str, Any] = {
        name: value for name, value in (("tol", 1e-10), ("max_iter", 20_000)) if name in params
    }
    solver = params.get("solver")
    has_l1 = has_l1_penalty(model)
    if isinstance(model, LogisticRegression) and solver in ("lbfgs", "sag", "saga") and not has_l1:
        overrides |= {
            "solver": "newton-cholesky" if has_few_features else "newton-cg",
            "max_iter": 200,
        }
    elif isinstance(model, Ridge | RidgeClassifier) and solver in ("sag", "saga"):
        overrides["solver"] = "auto"
    elif solver == "lbfgs":
        overrides |= {"solver": "newton-cholesky"} if has_few_features else {}
    elif isinstance(model, LinearSVC):
        overrides["dual"] = False
    return overrides
