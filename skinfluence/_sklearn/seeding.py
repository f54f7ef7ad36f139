"""Seed the unseeded components of an estimator, so that its fits are reproducible."""

from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import check_cv
from sklearn.preprocessing import TargetEncoder

from .._utils.typing import Data, Estimator


def set_random_state(
    estimator: Estimator, y: Data, seed: int, exclude: Estimator | None = None
) -> Estimator:
    """Seed in place each component that has ``random_state=None``, except `exclude`.

    Each component gets a distinct seed derived from `seed`. Frozen components are not modified.
    """
    rng = np.random.default_rng(seed)
    for component, component_y in _iter_components_with_targets(estimator, y):
        component_seed = int(rng.integers(2**31 - 1))
        if component is exclude:
            continue
        # A splitter with shuffle=False rejects a seed. Other components may still draw.
        is_splitter = hasattr(component, "split") or isinstance(component, TargetEncoder)
        accepts_seed = not is_splitter or getattr(component, "shuffle", True)
        if getattr(component, "random_state", 0) is None and accepts_seed:
            component.random_state = component_seed
        if isinstance(component, TargetEncoder) and component.random_state == "deprecated":
            component.cv = build_target_encoder_splitter(component, component_y, component_seed)
        if _is_unseeded_mutual_info(getattr(component, "score_func", None)):
            component.score_func = partial(component.score_func, random_state=component_seed)
    return estimator


def build_target_encoder_splitter(encoder: TargetEncoder, y: Data, seed: Any) -> Any:
    """Return the splitter with which `encoder` cross-fits. ``y=None`` is a continuous target."""
    splitter = check_cv(encoder.cv, y, classifier=encoder.target_type != "continuous")
    if encoder.cv is not None and not isinstance(encoder.cv, Integral):
        return splitter
    shuffle = bool(encoder.shuffle)
    return type(splitter)(
        splitter.n_splits, shuffle=shuffle, random_state=seed if shuffle else None
    )


def _is_unseeded_mutual_info(score_func: Any) -> bool:
    if isinstance(score_func, partial) and score_func.keywords.get("random_state") is None:
        score_func = score_func.func
    return score_func in (mutual_info_classif, mutual_info_regression)


def _iter_components_with_targets(component: Any, y: Data) -> Iterator[tuple[Any, Data]]:
    """Yield `component` and its parameters at any depth, each with its training target.

    Lists and dicts are searched too, which covers the candidates in a parameter grid.
    """
    if isinstance(component, type | FrozenEstimator):
        return
    if isinstance(component, list | tuple | dict):
        children = component.values() if isinstance(component, dict) else component
    else:
        yield component, y
        children = (
            component.get_params(deep=False).values() if hasattr(component, "get_params") else ()
        )
    child_y = None if isinstance(component, TransformedTargetRegressor) else y
    for child in children:
        if not np.isscalar(child):
            yield from _iter_components_with_targets(child, child_y)
