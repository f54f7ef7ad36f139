"""Fit the user's estimator as scikit-learn would, and record its final estimator's inputs."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._objective.bases import check_kernel_matrix_size
from .._utils.typing import Array, Data, Estimator
from .cloning import clone_estimator, deepcopy_estimator
from .inputs import count_rows
from .pipeline.graph import TransformerGraph, fit_and_record, record_prefit_transformers
from .pipeline.transformers import apply_transformers, are_tables_close, get_pipeline_transformers
from .registry import ADAPTER_REGISTRY
from .routing import (
    build_direct_fit_params,
    enable_routing_if_needed,
    get_final_estimator,
    is_sample_weight_declined,
    iter_nested_params,
)
from .support import get_adapter
from .wrappers import (
    WRAPPER_REGISTRY,
    get_wrapped_estimator,
    is_hyperparameter_search,
    iter_wrappers,
    unwrap_estimator,
)


def clone_with_frozen_parts(estimator: Estimator) -> Estimator:
    """Clone `estimator`, and deep-copy the frozen components that ``clone`` would share."""
    if any(getattr(layer, "cv", None) == "prefit" for layer in iter_wrappers(estimator)):
        # It wraps a fitted model, which cloning would reset.
        return deepcopy_estimator(estimator)
    cloned = clone_estimator(estimator)
    # A generator of splits cannot be copied, and is exhausted in a fitted estimator.
    deepcopy_memo: dict[int, Any] = {
        id(value): [] for value in iter_nested_params(cloned) if isinstance(value, Iterator)
    }
    return deepcopy_estimator(cloned, deepcopy_memo)


def check_kernel_memory_limit(estimator: Estimator, n_samples: int) -> None:
    """Raise before fitting if a kernel model's (n_samples, n_samples) matrix is too large."""
    final_estimator = get_final_estimator(estimator)
    if any(
        isinstance(final_estimator, cls) and adapter.has_dual_coef
        for cls, adapter in ADAPTER_REGISTRY.items()
    ):
        check_kernel_matrix_size(n_samples)


class FinalEstimatorInputs(NamedTuple):
    """The final estimator's training inputs, and the transformers that produced them."""

    X: Data
    sample_weight: Array | None
    graph: TransformerGraph


def fit_and_capture_inputs(
    estimator: Estimator, X: Data, y: Data, sample_weight: Array | None, groups: Array | None = None
) -> FinalEstimatorInputs:
    """Fit `estimator` in place, unless it is frozen, and return its final estimator's inputs.

    These can differ from ``transform(X)``, because some transformers cross-fit in
    ``fit_transform``. The returned weights are None if metadata routing withholds them.
    """
    with enable_routing_if_needed(estimator, sample_weight, groups):
        X_transformed, transformers = _fit_nested_estimator(estimator, X, y, sample_weight, groups)
        structure = unwrap_estimator(estimator)
        if not all(
            are_tables_close(
                apply_transformers(transformers, X), apply_transformers(structure.transformers, X)
            )
            for transformers in structure.other_output_transformers
        ):
            raise ValueError(
                f"The pipelines inside this {type(structure.per_output_wrapper).__name__} produce "
                "different features for each output. Move the transformers into one pipeline "
                "before it."
            )
        is_wrapped = any(
            not isinstance(layer, FrozenEstimator) for layer in [*iter_wrappers(estimator)][:-1]
        )
        is_weight_declined = is_wrapped and is_sample_weight_declined(structure.base_estimators[0])
        return FinalEstimatorInputs(
            X_transformed,
            None if is_weight_declined else sample_weight,
            TransformerGraph(transformers),
        )


def _fit_nested_estimator(
    estimator: Estimator, X: Data, y: Data, sample_weight: Array | None, groups: Array | None
) -> tuple[Data, list[Estimator]]:
    """Fit recursively; return the final estimator's X and the recorded transformers.

    Each transformer is wrapped in a `TransformerNode`. A search or wrapper fits its pipeline
    internally, where nothing is recorded, so that pipeline is then fitted or applied again.
    """
    if isinstance(estimator, FrozenEstimator):
        return record_prefit_transformers(
            unwrap_estimator(estimator).named_transformers, X, y, sample_weight
        )
    if isinstance(estimator, Pipeline):
        transformers: list[Estimator] = []
        if get_pipeline_transformers(estimator):
            X, transformers = fit_and_record(estimator, X, y, sample_weight, groups)
        final_step = get_wrapped_estimator(estimator)
        is_weight_declined = get_wrapped_estimator(
            final_step
        ) is None and is_sample_weight_declined(final_step)
        X, inner_transformers = _fit_nested_estimator(
            final_step, X, y, None if is_weight_declined else sample_weight, groups
        )
        return X, transformers + inner_transformers

    fit_params = build_direct_fit_params(
        estimator, None if sample_weight is None else sample_weight.copy(), groups
    )
    if get_wrapped_estimator(estimator) is None:
        get_adapter(estimator)
        check_kernel_memory_limit(estimator, count_rows(y))
        estimator.fit(X if getattr(estimator, "copy_X", True) else deepcopy(X), y, **fit_params)
        return X, []
    structure = unwrap_estimator(estimator.fit(deepcopy(X), y, **fit_params))
    if not structure.transformers:
        return X, []
    if is_hyperparameter_search(estimator):
        return _fit_nested_estimator(estimator.best_estimator_, X, y, sample_weight, groups)
    wrapper_spec = WRAPPER_REGISTRY[type(estimator)]
    if wrapper_spec.role == "per_output" or structure.is_frozen:
        return record_prefit_transformers(
            structure.named_transformers, X, y, sample_weight if structure.is_frozen else None
        )
    if wrapper_spec.role != "target":
        return _fit_nested_estimator(
            wrapper_spec.get_fitted_estimators(estimator)[0], X, y, sample_weight, groups
        )
    y = transform_target(estimator, np.asarray(y, np.float64).reshape(len(y), -1)).squeeze()
    X, transformers = _fit_nested_estimator(
        wrapper_spec.get_fitted_estimators(estimator)[0], X, y, sample_weight, groups
    )
    for node in TransformerGraph(transformers).nodes:
        node.has_transformed_target = True
    return X, transformers


def transform_target(target_regressor: Estimator, y: Array) -> Array:
    """Return y, (n, columns), as a ``TransformedTargetRegressor`` passes it to its regressor."""
    with np.errstate(all="ignore"):
        y_transformed = np.asarray(target_regressor.transformer_.transform(y.copy()), np.float64)
    if not np.isfinite(y_transformed).all():
        raise ValueError("y has values for which the target transformation is not finite.")
    return y_transformed.reshape(len(y), -1)


def compute_estimator_score(estimator: Estimator, X: Data, y: Data, sample_weight: Data) -> float:
    """Compute ``estimator.score`` with optional `sample_weight`.

    The ``score`` method of a search accepts no weights, so its scorer is called directly.
    """
    if sample_weight is None:
        return estimator.score(X, y)
    if isinstance(estimator, FrozenEstimator):
        return compute_estimator_score(estimator.estimator, X, y, sample_weight)
    if isinstance(estimator, Pipeline):
        return compute_estimator_score(
            get_wrapped_estimator(estimator),
            apply_transformers(get_pipeline_transformers(estimator), X),
            y,
            sample_weight,
        )
    if not is_hyperparameter_search(estimator):
        return estimator.score(X, y, sample_weight=sample_weight)
    if estimator.scoring is None:
        return compute_estimator_score(estimator.best_estimator_, X, y, sample_weight)
    scorers = estimator.scorer_
    scorer = scorers[estimator.refit] if isinstance(scorers, dict) else scorers
    return scorer(estimator.best_estimator_, X, y, sample_weight=sample_weight)
