"""Clone and copy estimators that may contain a CatBoost model.

CatBoost's ``get_params`` returns deep copies, so the identity check of ``clone`` fails for every
mutable parameter, such as ``cat_features``.
"""

from collections.abc import Iterator
from copy import copy, deepcopy
from typing import Any

from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator


class CloneMixin(BaseEstimator):
    """Makes ``clone`` accept a meta-estimator that contains a CatBoost model."""

    def __sklearn_clone__(self) -> Any:
        return clone_estimator(self) if _contains_catboost(self) else super().__sklearn_clone__()


def is_from_library(model: Any, *library_names: str) -> bool:
    """Return True if a class of `model` is defined in one of the top-level `library_names`."""
    return any(cls.__module__.split(".")[0] in library_names for cls in type(model).__mro__)


def clone_estimator(estimator: Any) -> Any:
    """Return ``clone(estimator)``, with CatBoost models supported at any depth."""
    if not _contains_catboost(estimator):
        return clone(estimator, safe=False)
    if isinstance(estimator, dict):
        return {name: clone_estimator(value) for name, value in estimator.items()}
    if isinstance(estimator, list | tuple):
        return type(estimator)(map(clone_estimator, estimator))
    params = estimator.get_params(deep=False)
    if is_from_library(estimator, "catboost"):
        return type(estimator)().set_params(**params)
    catboost_params = {name: value for name, value in params.items() if _contains_catboost(value)}
    remainder = copy(estimator)
    vars(remainder).update(dict.fromkeys(catboost_params))
    cloned = clone(remainder)
    vars(cloned).update(clone_estimator(catboost_params))
    return cloned


def deepcopy_estimator(estimator: Any, memo: dict[int, Any] | None = None) -> Any:
    """Return ``deepcopy(estimator, memo)``, with every ``FrozenEstimator`` preserved.

    That class forwards ``__deepcopy__`` to a model that defines it, as CatBoost does, so a plain
    copy would be the unfrozen model.
    """
    memo = dict(memo or {})
    for value in iter_nested_estimators(estimator):
        if isinstance(value, FrozenEstimator) and hasattr(value.estimator, "__deepcopy__"):
            memo[id(value)] = FrozenEstimator(deepcopy_estimator(value.estimator, memo))
    return deepcopy(estimator, memo)


def iter_nested_estimators(value: Any, visited_ids: set[int] | None = None) -> Iterator[Any]:
    """Yield the estimators in `value`, including fitted copies that are not parameters."""
    visited_ids = set() if visited_ids is None else visited_ids
    if id(value) in visited_ids or isinstance(value, type):
        return
    visited_ids.add(id(value))
    if hasattr(value, "get_params"):
        yield value
        value = getattr(value, "__dict__", None)
    if isinstance(value, list | tuple | dict):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_nested_estimators(child, visited_ids)


def _contains_catboost(value: Any) -> bool:
    """Return True if cloning `value` would clone a CatBoost model."""
    if isinstance(value, list | tuple | dict):
        return any(map(_contains_catboost, value.values() if isinstance(value, dict) else value))
    if isinstance(value, type | FrozenEstimator) or not hasattr(value, "get_params"):
        return False
    return is_from_library(value, "catboost") or _contains_catboost(value.get_params(deep=False))
