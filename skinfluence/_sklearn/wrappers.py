"""Unwrap pipelines, searches and other meta-estimators to reach their base estimators."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    ParameterGrid,
    ParameterSampler,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.validation import check_is_fitted

from .._utils.typing import Array, Estimator
from .pipeline.transformers import get_pipeline_transformers, iter_supported_transformers
from .support import get_adapter


class WrapperSpec(NamedTuple):
    # "per_output": fits one model per class or column of y. "target": transforms the target.
    # "scores": calibrates or thresholds the model's scores.
    role: Literal["per_output", "target", "scores"]
    # The constructor parameter that holds the wrapped estimator.
    estimator_param_name: str
    get_fitted_estimators: Callable[[Estimator], list[Estimator]]
    # The estimator that is used when that parameter is None.
    default_estimator_class: type | None = None


_PER_OUTPUT_WRAPPER_SPEC = WrapperSpec(
    "per_output", "estimator", lambda wrapper: wrapper.estimators_
)
_THRESHOLD_WRAPPER_SPEC = WrapperSpec(
    "scores", "estimator", lambda wrapper: [getattr(wrapper, "estimator_", wrapper.estimator)]
)
WRAPPER_REGISTRY: dict[type, WrapperSpec] = {
    OneVsRestClassifier: _PER_OUTPUT_WRAPPER_SPEC,
    MultiOutputClassifier: _PER_OUTPUT_WRAPPER_SPEC,
    MultiOutputRegressor: _PER_OUTPUT_WRAPPER_SPEC,
    FixedThresholdClassifier: _THRESHOLD_WRAPPER_SPEC,
    TunedThresholdClassifierCV: _THRESHOLD_WRAPPER_SPEC,
    TransformedTargetRegressor: WrapperSpec(
        "target", "regressor", lambda wrapper: [wrapper.regressor_], LinearRegression
    ),
    CalibratedClassifierCV: WrapperSpec(
        "scores",
        "estimator",
        lambda wrapper: [calibrated.estimator for calibrated in wrapper.calibrated_classifiers_],
        LinearSVC,
    ),
}


@dataclass(frozen=True)
class EstimatorStructure:
    """The transformers, base estimators and wrappers of a fitted estimator."""

    # The steps before the final estimator of each pipeline, outermost pipeline first.
    named_transformers: tuple[tuple[str, Estimator], ...]
    # The models fitted on the transformed features: one, or those of `per_output_wrapper`.
    base_estimators: tuple[Estimator, ...]
    per_output_wrapper: Estimator = None
    # The wrappers that transform targets or scores, outermost first.
    outer_wrappers: tuple[Estimator, ...] = ()
    # The user fitted the models, so their training data must be verified.
    is_frozen: bool = False
    # The transformers of the base estimators after the first, if each has its own pipeline.
    other_output_transformers: tuple[tuple[Estimator, ...], ...] = ()

    @property
    def transformers(self) -> tuple[Estimator, ...]:
        """The transformers of `named_transformers`, with nested pipelines flattened."""
        return tuple(
            transformer
            for _, step in self.named_transformers
            for transformer in iter_supported_transformers(step)
        )

    @property
    def target_wrappers(self) -> list[Estimator]:
        return [
            wrapper
            for wrapper in self.outer_wrappers
            if WRAPPER_REGISTRY[type(wrapper)].role == "target"
        ]

    def get_feature_names(self, n_features: int) -> Array:
        """Return the base estimator's input names, or ``x0, x1, ...`` if they are unavailable."""
        names = getattr(
            self.base_estimators[0],
            "feature_names_in_",
            get_output_feature_names(self.transformers),
        )
        return np.array([f"x{j}" for j in range(n_features)] if names is None else names, object)


def get_output_feature_names(transformers: Sequence[Estimator]) -> Array | None:
    """Return the output column names of a chain of fitted transformers; None if unavailable."""
    names = None
    try:
        for transformer in transformers:
            names = transformer.get_feature_names_out(names)
    except (AttributeError, ValueError):
        return None
    return names


def is_hyperparameter_search(estimator: Estimator) -> bool:
    """Return True for scikit-learn's searches and third-party ones with the same interface."""
    search_attributes = ("estimator", "refit", "scoring", "cv")
    is_known_wrapper = type(estimator) in WRAPPER_REGISTRY or isinstance(estimator, FrozenEstimator)
    return not is_known_wrapper and all(hasattr(estimator, name) for name in search_attributes)


def get_wrapped_estimator(estimator: Estimator) -> Estimator:
    """Return the estimator that a wrapper was constructed with; None for a non-wrapper."""
    if isinstance(estimator, Pipeline):
        return estimator.steps[-1][1]
    if isinstance(estimator, FrozenEstimator) or is_hyperparameter_search(estimator):
        return estimator.estimator
    if (wrapper_spec := WRAPPER_REGISTRY.get(type(estimator))) is None:
        return None
    wrapped_estimator = getattr(estimator, wrapper_spec.estimator_param_name)
    return (
        wrapper_spec.default_estimator_class()
        if wrapped_estimator is None and wrapper_spec.default_estimator_class
        else wrapped_estimator
    )


def iter_wrappers(estimator: Estimator) -> Iterator[Estimator]:
    """Yield `estimator` and each nested estimator, outermost first, including the final one."""
    while estimator is not None:
        yield estimator
        estimator = get_wrapped_estimator(estimator)


def clone_best_estimator(fitted_estimator: Estimator) -> Estimator:
    """Return an unfitted copy in which each search is replaced by its ``best_estimator_``.

    A ``FrozenEstimator`` around the model is removed. Frozen transformers stay frozen.
    """
    if isinstance(fitted_estimator, FrozenEstimator):
        return clone_best_estimator(fitted_estimator.estimator)
    if is_hyperparameter_search(fitted_estimator):
        return clone_best_estimator(fitted_estimator.best_estimator_)
    if isinstance(fitted_estimator, Pipeline):
        name, final_step = fitted_estimator.steps[-1]
        result = copy(fitted_estimator)
        result.steps = [*fitted_estimator.steps[:-1], (name, clone_best_estimator(final_step))]
        return clone(result)
    wrapper_spec = WRAPPER_REGISTRY.get(type(fitted_estimator))
    if wrapper_spec is None:
        return clone(fitted_estimator)
    result = copy(fitted_estimator)
    # Per-output searches may have selected different parameters, so they are kept as searches.
    wrapped_estimator = (
        get_wrapped_estimator(fitted_estimator)
        if wrapper_spec.role == "per_output"
        else clone_best_estimator(wrapper_spec.get_fitted_estimators(fitted_estimator)[0])
    )
    setattr(result, wrapper_spec.estimator_param_name, wrapped_estimator)
    return clone(result)


def check_estimator_supported(estimator: Estimator) -> None:
    """Raise TypeError or ValueError for an unsupported estimator, without fitting it.

    A search passes if any of its candidates is supported; otherwise the error of the first
    candidate is raised.
    """
    if isinstance(estimator, FrozenEstimator):
        # FixedThresholdClassifier can predict without being fitted itself.
        wrapped_estimator = estimator.estimator
        is_threshold = isinstance(wrapped_estimator, FixedThresholdClassifier)
        is_unfitted_threshold = is_threshold and not hasattr(wrapped_estimator, "estimator_")
        check_is_fitted(wrapped_estimator.estimator if is_unfitted_threshold else estimator)
        for base_estimator in unwrap_estimator(estimator).base_estimators:
            get_adapter(base_estimator)
    elif is_hyperparameter_search(estimator):
        _check_wrapper_params(estimator)
        errors = []
        for candidate in _iter_search_candidates(estimator):
            try:
                return check_estimator_supported(candidate)
            except (TypeError, ValueError) as error:
                errors.append(error)
        raise errors[0]
    elif get_wrapped_estimator(estimator) is None:
        get_adapter(estimator)
    else:
        _check_wrapper_params(estimator)
        check_estimator_supported(get_wrapped_estimator(estimator))


def unwrap_estimator(estimator: Estimator, is_frozen: bool = False) -> EstimatorStructure:
    """Decompose a fitted estimator recursively into an `EstimatorStructure`.

    A search is replaced by its ``best_estimator_``. `is_frozen` is True inside a
    ``FrozenEstimator`` or a wrapper with ``cv="prefit"``.
    """
    if isinstance(estimator, FrozenEstimator):
        return unwrap_estimator(estimator.estimator, True)
    if get_wrapped_estimator(estimator) is None:
        return EstimatorStructure((), (estimator,), is_frozen=is_frozen)
    _check_wrapper_params(estimator)
    if is_hyperparameter_search(estimator):
        return unwrap_estimator(estimator.best_estimator_, is_frozen)
    if isinstance(estimator, Pipeline):
        inner_structure = unwrap_estimator(get_wrapped_estimator(estimator), is_frozen)
        outer_transformers = tuple(get_pipeline_transformers(estimator))
        other_output_transformers = tuple(
            outer_transformers + transformers
            for transformers in inner_structure.other_output_transformers
        )
        named_transformers = (*estimator.steps[:-1], *inner_structure.named_transformers)
        return replace(
            inner_structure,
            named_transformers=named_transformers,
            other_output_transformers=other_output_transformers,
        )
    wrapper_spec = WRAPPER_REGISTRY[type(estimator)]
    is_frozen |= getattr(estimator, "cv", None) == "prefit"
    first_structure, *other_structures = structures = [
        unwrap_estimator(wrapped_estimator, is_frozen)
        for wrapped_estimator in wrapper_spec.get_fitted_estimators(estimator)
    ]
    if wrapper_spec.role != "per_output":
        return replace(first_structure, outer_wrappers=(estimator, *first_structure.outer_wrappers))
    base_estimators = tuple(structure.base_estimators[0] for structure in structures)
    if constant_outputs := [k for k, model in enumerate(base_estimators) if hasattr(model, "y_")]:
        raise ValueError(
            f"Label {constant_outputs[0]} is the same in every row, so {type(estimator).__name__} "
            "fits no model for it. Remove that column from y."
        )
    per_output_transformers = tuple(
        structure.transformers for structure in other_structures if structure.transformers
    )
    return replace(
        first_structure,
        base_estimators=base_estimators,
        per_output_wrapper=estimator,
        other_output_transformers=per_output_transformers,
    )


def _check_wrapper_params(estimator: Estimator) -> None:
    """Raise unless the wrapper has exactly one supported model per output, fitted on all rows."""
    wrapper_name = type(estimator).__name__
    inner_layers = list(iter_wrappers(get_wrapped_estimator(estimator)))
    if isinstance(estimator, Pipeline):
        get_pipeline_transformers(estimator)
    elif not getattr(estimator, "refit", True) and estimator.cv != "prefit":
        raise ValueError(
            f"{wrapper_name} with refit=False has no model fitted on all rows. Use refit=True."
        )
    elif isinstance(estimator, CalibratedClassifierCV):
        is_prefit = isinstance(inner_layers[0], FrozenEstimator) or estimator.cv == "prefit"
        calibrated_classifiers = getattr(estimator, "calibrated_classifiers_", None)
        if (
            len(calibrated_classifiers) > 1
            if calibrated_classifiers
            else estimator.ensemble is True or (estimator.ensemble and not is_prefit)
        ):
            raise ValueError(
                f"This {wrapper_name} averages one model per fold, so there is no single model "
                "to explain. Use ensemble=False."
            )
    elif WRAPPER_REGISTRY.get(type(estimator)) is _PER_OUTPUT_WRAPPER_SPEC:
        if is_classifier(estimator) and is_regressor(inner_layers[-1]):
            raise TypeError(
                f"{type(inner_layers[-1]).__name__} is a regressor, which is not supported inside "
                f"{wrapper_name}. Use a classifier, such as RidgeClassifier or LogisticRegression."
            )
        for inner in filter(lambda layer: type(layer) in WRAPPER_REGISTRY, inner_layers):
            raise TypeError(
                f"{type(inner).__name__} inside {wrapper_name} is not supported: each output "
                "would have a different scale. Wrap the base estimator directly, or explain one "
                "output at a time."
            )


def _iter_search_candidates(search: Estimator) -> Iterator[Estimator]:
    """Yield candidates of `search`, whose parameter grid may replace the model itself.

    A randomized search is sampled with 20 seeds (a heuristic). For a third-party search, only
    ``search.estimator`` is yielded.
    """
    yield search.estimator
    if not type(search).__module__.startswith("sklearn."):
        return
    if hasattr(search, "param_grid"):
        candidate_params = ParameterGrid(search.param_grid)
    else:
        candidate_params = (
            next(iter(ParameterSampler(search.param_distributions, 1, random_state=seed)))
            for seed in range(20)
        )
    for params in candidate_params:
        yield clone(search.estimator).set_params(**clone(params, safe=False))
