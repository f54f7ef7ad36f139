"""Route ``sample_weight`` and ``groups`` to the components of an estimator that consume them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from inspect import signature
from itertools import takewhile
from typing import Any

from sklearn import config_context, get_config
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import get_scorer
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from .._utils.typing import Array, Data, Estimator
from .pipeline.transformers import is_resampling_step
from .wrappers import (
    WRAPPER_REGISTRY,
    get_wrapped_estimator,
    is_hyperparameter_search,
    iter_wrappers,
)

# These wrappers forward fit parameters without metadata routing; the others require it.
_FIT_PARAM_FORWARDING_WRAPPERS = (
    TransformedTargetRegressor,
    MultiOutputClassifier,
    MultiOutputRegressor,
)
# The metadata alias that routes sample weights to the final estimator only.
_FINAL_WEIGHT_ALIAS = "final_model_weight"


def is_metadata_routing_enabled() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def get_final_estimator(estimator: Estimator) -> Estimator:
    return [*iter_wrappers(estimator)][-1]


def supports_sample_weight(estimator: Estimator) -> bool:
    """Return True if the final estimator can receive one weight per input row."""
    accepts_weights = has_fit_parameter(get_final_estimator(estimator), "sample_weight")
    return accepts_weights and not has_resampler(estimator)


def has_resampler(estimator: Estimator) -> bool:
    return any(
        isinstance(layer, Pipeline) and is_resampling_step(layer)
        for layer in iter_wrappers(estimator)
    )


def iter_nested_params(estimator: Estimator) -> Iterator[Any]:
    """Yield `estimator` and all nested parameter values, unwrapping each ``FrozenEstimator``."""
    for value in (estimator, *estimator.get_params().values()):
        if isinstance(value, FrozenEstimator):
            yield from iter_nested_params(value.estimator)
        else:
            yield value


def is_sample_weight_declined(model: Estimator) -> bool:
    """Return True if metadata routing is enabled and withholds ``sample_weight`` from `model`."""
    if not is_metadata_routing_enabled():
        return False
    try:
        return not _route_to_method(model, "fit", "sample_weight")
    except UnsetMetadataPassedError:
        return False


def select_requested_metadata(
    transformer: Estimator, metadata: dict[str, Array | None]
) -> dict[str, Array]:
    """Return copies of the `metadata` that routing delivers in ``transformer.fit_transform``."""
    if not is_metadata_routing_enabled():
        return {}
    return {
        name: values.copy()
        for name, values in metadata.items()
        if values is not None and _is_routed_in_fit_transform(transformer, name)
    }


@contextmanager
def enable_routing_for_fit_params(
    transformer: Estimator, fit_params: dict[str, Any]
) -> Iterator[None]:
    """Enable metadata routing if `transformer` is a router that requests any of `fit_params`.

    A refit may run after the ``config_context`` of the first fit has ended.
    """
    is_routed = (
        bool(fit_params)
        and not _is_metadata_consumer(transformer)
        and any(_is_routed_in_fit_transform(transformer, name) for name in fit_params)
    )
    with config_context(enable_metadata_routing=True) if is_routed else nullcontext():
        yield


def _is_routed_in_fit_transform(transformer: Estimator, metadata_name: str) -> bool:
    """Return True if a component requests `metadata_name`, and ``fit_transform`` forwards it."""
    # A router such as ``SelectFromModel`` lists its requests only under "fit", which ``consumes``
    # does not find from an enclosing "fit_transform". So each component is queried separately.
    is_requested = any(
        get_routing_for_object(component).consumes(method, [metadata_name])
        for component in iter_nested_params(transformer)
        if hasattr(component, "get_metadata_routing") and not isinstance(component, type)
        for method in ("fit", "fit_transform")
    )
    if not is_requested:
        return False
    try:
        return bool(_route_to_method(transformer, "fit_transform", metadata_name))
    except UnsetMetadataPassedError:
        return True


def _route_to_method(estimator: Estimator, method_name: str, metadata_name: str) -> dict[str, Any]:
    """Return the arguments that a meta-estimator would pass on for `metadata_name`."""
    mapping = MethodMapping().add(caller="fit", callee=method_name)
    router = MetadataRouter(owner="InfluenceExplainer").add(model=estimator, method_mapping=mapping)
    return router.route_params(caller="fit", params={metadata_name: 1}).model[method_name]


def split_sample_weight(
    estimator: Estimator, fit_params: dict[str, Any]
) -> tuple[Data, dict[str, Any]]:
    """Split `fit_params` into the final estimator's weights (or None) and the other parameters.

    Without metadata routing, the weights are ``sample_weight`` or ``<step>__sample_weight``.
    With it, they are under the alias that the final estimator requests, if any, and also stay
    among the other parameters if another component requests them.
    """
    fit_params = dict(fit_params)
    if not is_metadata_routing_enabled():
        weight_param_names = dict.fromkeys(
            ["sample_weight", _get_final_estimator_prefix(estimator) + "sample_weight"]
        )
        passed_weights = [
            fit_params.pop(param_name)
            for param_name in weight_param_names
            if fit_params.get(param_name) is not None
        ]
        if len(passed_weights) > 1:
            raise ValueError(f"Pass only one of {' and '.join(weight_param_names)}.")
        fit_params.pop("sample_weight", None)
        return (passed_weights[0] if passed_weights else None), fit_params

    final_estimator = get_final_estimator(estimator)
    aliases = get_routing_for_object(final_estimator).consumes("fit", fit_params) - {
        "sample_weight"
    }
    param_name = next(
        (alias for alias in aliases if _is_sample_weight_alias(final_estimator, alias)),
        "sample_weight",
    )
    weights = (
        None
        if param_name == "sample_weight" and is_sample_weight_declined(final_estimator)
        else fit_params.get(param_name)
    )
    # A transformer or scorer that requests the same weights receives them unchanged.
    other_consumers = [
        component
        for component in iter_nested_params(estimator)
        if component is not final_estimator and _is_metadata_consumer(component)
    ]
    if not any(_is_metadata_requested(component, param_name) for component in other_consumers):
        fit_params.pop(param_name, None)
    return weights, fit_params


@contextmanager
def prepare_fit_params(
    estimator: Estimator,
    sample_weight: Array | None,
    groups: Array | None,
    extra_fit_params: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments for an ``estimator.fit`` call made inside this context.

    `sample_weight` is routed to the final estimator and `groups` to any hyperparameter search.
    `extra_fit_params` are the user's other fit parameters. Metadata requests may be set in
    place, so `estimator` must be a private copy.
    """
    if is_metadata_routing_enabled() and (
        extra_fit_params or (groups is not None and _is_metadata_requested(estimator, "groups"))
    ):
        yield extra_fit_params | _build_routed_fit_params(estimator, sample_weight, groups)
        return
    with (
        config_context(enable_metadata_routing=False),
        enable_routing_if_needed(estimator, sample_weight, groups),
    ):
        yield extra_fit_params | build_direct_fit_params(estimator, sample_weight, groups)


def build_direct_fit_params(
    estimator: Estimator, sample_weight: Array | None, groups: Array | None
) -> dict[str, Any]:
    """Return the ``estimator.fit`` arguments that a user would pass for weights and groups."""
    if not is_metadata_routing_enabled():
        return _build_prefixed_fit_params(estimator, sample_weight, groups)
    fit_params = _build_routed_fit_params(estimator, None, groups)
    if sample_weight is not None and not _is_frozen_without_calibration(estimator):
        fit_params["sample_weight"] = sample_weight
    return fit_params


@contextmanager
def enable_routing_if_needed(
    estimator: Estimator, sample_weight: Array | None, groups: Array | None
) -> Iterator[None]:
    """Enable metadata routing if `sample_weight` or `groups` cannot be forwarded without it.

    scikit-learn rejects such a fit without routing, so no valid fit changes its result.
    """
    layers = list(
        takewhile(lambda layer: not isinstance(layer, FrozenEstimator), iter_wrappers(estimator))
    )
    needs_routing = groups is not None and (
        any(map(_requires_routing_for_groups, layers))
        or any(map(_has_group_splitter, _iter_transformer_components(estimator)))
    )
    needs_routing |= sample_weight is not None and any(map(_requires_routing_for_weights, layers))
    if not needs_routing or is_metadata_routing_enabled():
        yield
        return
    with config_context(enable_metadata_routing=True):
        if sample_weight is not None:
            _set_sample_weight_requests(estimator)
        yield


def _set_sample_weight_requests(estimator: Estimator) -> None:
    """Request ``sample_weight`` in place for every predictor and scorer, but no transformer.

    Candidate estimators in the parameter grid of a search are included. A predictor inside a
    transformer, as in ``SelectFromModel``, gets no weights, just as without routing.
    """
    transformer_component_ids = set(map(id, _iter_transformer_components(estimator)))
    for component in iter_nested_params(estimator):
        is_weighted = id(component) not in transformer_component_ids
        if _can_request_sample_weight(component, "fit"):
            component.set_fit_request(
                sample_weight=is_weighted and not hasattr(component, "transform")
            )
        if _can_request_sample_weight(component, "score"):
            component.set_score_request(sample_weight=is_weighted)
        if isinstance(component, LogisticRegressionCV) and component.scoring in (None, "warn"):
            component.scoring = "accuracy"
        if getattr(component, "scoring", None) is not None:
            component.scoring = _build_routed_scorer(component.scoring, is_weighted)
        grids = getattr(component, "param_grid", getattr(component, "param_distributions", []))
        for grid in [grids] if isinstance(grids, dict) else grids:
            for param_values in filter(
                lambda param_values: isinstance(param_values, list | tuple), grid.values()
            ):
                for candidate in filter(lambda value: hasattr(value, "fit"), param_values):
                    _set_sample_weight_requests(candidate)


def _iter_transformer_components(estimator: Estimator) -> Iterator[Any]:
    """Yield the transformers of the pipelines that `estimator` wraps, and their parameters."""
    for layer in iter_wrappers(estimator):
        for _, step in layer.steps[:-1] if isinstance(layer, Pipeline) else []:
            if hasattr(step, "get_params"):
                yield from iter_nested_params(step)


def _can_request_sample_weight(component: Any, method_name: str) -> bool:
    setter = getattr(component, f"set_{method_name}_request", None)
    return setter is not None and "sample_weight" in signature(setter).parameters


def _build_routed_scorer(scoring: Any, is_weighted: bool) -> Any:
    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    if isinstance(scoring, dict):
        return {name: _build_routed_scorer(scorer, is_weighted) for name, scorer in scoring.items()}
    scorer = get_scorer(scoring)
    if hasattr(scorer, "set_score_request"):
        scorer.set_score_request(sample_weight=is_weighted)
    return scorer


def _is_routing_only_wrapper(estimator: Estimator) -> bool:
    return type(estimator) in WRAPPER_REGISTRY and not isinstance(
        estimator, _FIT_PARAM_FORWARDING_WRAPPERS
    )


def _requires_routing_for_weights(estimator: Estimator) -> bool:
    if isinstance(get_wrapped_estimator(estimator), FrozenEstimator):
        return False
    if isinstance(estimator, CalibratedClassifierCV):
        # It forwards sample_weight by keyword if the wrapped estimator's fit accepts it.
        return not has_fit_parameter(get_wrapped_estimator(estimator), "sample_weight")
    return _is_routing_only_wrapper(estimator)


def _requires_routing_for_groups(estimator: Estimator) -> bool:
    """Return True if a nested splitter consumes ``groups`` that only routing can deliver.

    Without routing, only a search accepts ``groups``, and only some wrappers forward them.
    """
    if not _is_routing_only_wrapper(estimator) and get_wrapped_estimator(estimator) is not None:
        return False
    return any(map(_has_group_splitter, iter_wrappers(estimator)))


def _has_group_splitter(component: Any) -> bool:
    splitter = getattr(component, "cv", None)
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def _build_prefixed_fit_params(
    estimator: Estimator, sample_weight: Array | None, groups: Array | None
) -> dict[str, Any]:
    """Return fit parameters with pipeline prefixes, such as ``step__sample_weight``."""
    fit_params = {}
    prefix = ""
    for layer in iter_wrappers(estimator):
        if isinstance(layer, Pipeline):
            prefix += f"{layer.steps[-1][0]}__"
        elif _is_routing_only_wrapper(layer):
            groups = None
        elif is_hyperparameter_search(layer) and groups is not None:
            fit_params[prefix + "groups"] = groups
    if sample_weight is not None and not _is_frozen_without_calibration(estimator):
        fit_params[prefix + "sample_weight"] = sample_weight
    return fit_params


def _is_frozen_without_calibration(estimator: Estimator) -> bool:
    """Return True if the model is frozen and not calibrated, so that no fit consumes weights."""
    layers = list(iter_wrappers(estimator))
    has_calibration = any(isinstance(layer, CalibratedClassifierCV) for layer in layers)
    return not has_calibration and any(isinstance(layer, FrozenEstimator) for layer in layers)


def _build_routed_fit_params(
    estimator: Estimator, sample_weight: Array | None, groups: Array | None
) -> dict[str, Any]:
    fit_params = {}
    if groups is not None and _is_metadata_requested(estimator, "groups"):
        fit_params["groups"] = groups
    final_estimator = get_final_estimator(estimator)
    if sample_weight is not None and (
        final_estimator is estimator or not _is_metadata_consumer(final_estimator)
    ):
        fit_params["sample_weight"] = sample_weight
    elif sample_weight is not None:
        final_estimator.set_fit_request(sample_weight=_FINAL_WEIGHT_ALIAS)
        fit_params[_FINAL_WEIGHT_ALIAS] = sample_weight
    return fit_params


def _get_final_estimator_prefix(estimator: Estimator) -> str:
    pipelines = [layer for layer in iter_wrappers(estimator) if isinstance(layer, Pipeline)]
    return "".join(f"{pipeline.steps[-1][0]}__" for pipeline in pipelines)


def _is_metadata_consumer(component: Any) -> bool:
    """Return True if `component` is a metadata consumer rather than a router."""
    if isinstance(component, type) or not hasattr(component, "get_metadata_routing"):
        return False
    return not isinstance(get_routing_for_object(component), MetadataRouter)


def _is_metadata_requested(component: Any, metadata_name: str) -> bool:
    routing = get_routing_for_object(component)
    return any(routing.consumes(method, [metadata_name]) for method in ("fit", "score"))


def _is_sample_weight_alias(model: Estimator, metadata_name: str) -> bool:
    return (
        _is_metadata_consumer(model)
        and model.get_metadata_routing().fit.requests.get("sample_weight") == metadata_name
    )
