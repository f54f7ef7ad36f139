"""Give every component of an estimator a seed, so that all its refits start from the same one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from .._sklearn.cloning import is_from_library
from .._sklearn.seeding import set_random_state
from .._utils.typing import Data, Estimator

# In these libraries a missing seed means a constant, and a seed has several names.
_BOOSTING_LIBRARIES = ("catboost", "lightgbm", "xgboost")
_SEED_PARAM_NAMES = ("random_state", "random_seed", "seed")


def seed_estimator(estimator: Estimator, y: Data, seed: int, is_prefit: bool = False) -> Estimator:
    """Seed in place each unseeded component, including the final estimator.

    `is_prefit` means that `estimator` is a clone of a model that the user fitted. Boosters then
    keep their library's default seed, which reproduces that model. A ``RandomState`` is reseeded,
    since the user's fit has advanced it.
    """
    components = [
        component
        for _, component in iter_named_components(estimator)
        if not isinstance(component, FrozenEstimator)
    ]
    boosters = [model for model in components if is_from_library(model, *_BOOSTING_LIBRARIES)]
    preserved_boosters = [
        (model, getattr(model, "random_state", None))
        for model in boosters
        if is_prefit or get_seed_param_name(model)
    ]
    set_random_state(estimator, y, seed)
    rng = np.random.default_rng([seed, 1])
    for component in components:
        component_seed = int(rng.integers(2**31 - 1))
        random_state = getattr(component, "random_state", 0)
        if is_from_library(component, "catboost"):
            if not is_prefit and not get_seed_param_name(component):
                component.set_params(random_seed=component_seed)
        elif is_prefit and isinstance(random_state, np.random.RandomState):
            random_state.seed(component_seed)
    for model, random_state in preserved_boosters:
        if hasattr(model, "random_state"):
            model.random_state = random_state
    return estimator


def get_seed_param_name(component: Estimator) -> str | None:
    """Return the name of the parameter that holds the seed of `component`; None if it has none."""
    params = component.get_params(deep=False)
    # A deprecated parameter holds a string.
    seed_names = (
        name for name in _SEED_PARAM_NAMES if not isinstance(params.get(name), str | None)
    )
    has_seeded_splitter = getattr(params.get("cv"), "random_state", None) is not None
    return next(seed_names, "cv" if has_seeded_splitter else None)


def iter_named_components(estimator: Estimator) -> Iterator[tuple[str, Any]]:
    """Yield `estimator` under the name "", and each nested estimator under its parameter path.

    The contents of a ``FrozenEstimator`` are skipped.
    """
    frozen_prefixes: tuple[str, ...] = ()
    for name, value in sorted({"": estimator, **estimator.get_params()}.items()):
        if isinstance(value, type) or name.startswith(frozen_prefixes):
            continue
        if isinstance(value, FrozenEstimator):
            frozen_prefixes += (f"{name}__" if name else "",)
        if hasattr(value, "get_params"):
            yield name, value
