"""Proxies that replace transformers in scikit-learn's containers, to record or skip their work.

The containers still select the columns and concatenate the outputs, so frames, feature names
and sparsity are handled exactly as in the user's own fit.
"""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, NamedTuple, Self

from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from ..._utils.typing import Data, Estimator
from ..routing import enable_routing_for_fit_params
from .transformers import is_builtin_transformer


class TransformRecord(NamedTuple):
    """The inputs and outputs of one transformer call."""

    inputs: Data
    outputs: Data


class TransformerProxy:
    """Delegates everything except fitting and transforming to `transformer`."""

    def __init__(self, transformer: Estimator) -> None:
        self.transformer = transformer

    def __getattr__(self, name: str) -> Any:
        if name == "transformer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.transformer, name)

    def __sklearn_clone__(self) -> Self:
        return copy(self)

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.transformer)

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.transformer)

    def fit(self, X: Data, y: Data = None, **params: Any) -> Self:
        self.fit_transform(X, y, **params)
        return self

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        raise NotImplementedError

    def transform(self, X: Data) -> Data:
        return self.transformer.transform(copy_if_mutated(self.transformer, X))


class RefitProxy(TransformerProxy):
    """Fits a clone of `transformer` with the stored `y` and `fit_params`, not the caller's."""

    def __init__(self, transformer: Estimator, y: Data, fit_params: dict[str, Any]) -> None:
        self.transformer = transformer
        self.y = y
        self.fit_params = fit_params

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        self.transformer = clone(self.transformer)
        return fit_transform_preserving_input(self.transformer, X, self.y, self.fit_params)


class CachedTransformer(TransformerProxy):
    """Returns `training_outputs` from ``fit_transform`` and `test_outputs` from ``transform``."""

    def __init__(self, transformer: Estimator, training_outputs: Data, test_outputs: Data) -> None:
        self.transformer = transformer
        self.training_outputs = training_outputs
        self.test_outputs = test_outputs

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        return self.training_outputs

    def transform(self, X: Data) -> Data:
        return self.test_outputs


class FrozenProxy(TransformerProxy):
    """Applies a fitted transformer without refitting it."""

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        return self.transform(X)


def fit_transform_preserving_input(
    transformer: Estimator, X: Data, y: Data, fit_params: dict[str, Any]
) -> Data:
    with enable_routing_for_fit_params(transformer, fit_params):
        if hasattr(transformer, "fit_transform"):
            return transformer.fit_transform(copy_if_mutated(transformer, X), y, **fit_params)
        fitted_transformer = transformer.fit(copy_if_mutated(transformer, X), y, **fit_params)
    return fitted_transformer.transform(copy_if_mutated(transformer, X))


def copy_if_mutated(transformer: Estimator, X: Data) -> Data:
    """Return a copy of X, or X itself for a scikit-learn transformer that never modifies it."""
    is_builtin = is_builtin_transformer(transformer) and not isinstance(
        transformer, FunctionTransformer | FrozenEstimator
    )
    copies_input = getattr(transformer, "copy", True) and getattr(transformer, "copy_x", True)
    return (
        X if is_builtin and copies_input and not hasattr(transformer, "estimator") else deepcopy(X)
    )


def is_passthrough_or_drop(transformer: Estimator) -> bool:
    """Return True if `transformer` passes its columns through unchanged or drops them."""
    is_identity = type(transformer) is FunctionTransformer and transformer.func is None
    return transformer is None or isinstance(transformer, str) or is_identity


def map_transformers(
    transformer: Estimator,
    function: Callable[[Any], Any],
    param_path: str | None = None,
    is_leaf: Callable[[Estimator], bool] | None = None,
) -> Any:
    """Return a copy of nested containers with each transformer t replaced by ``function(t)``.

    If `param_path` is not None, `function` receives ``(path, t)``, where ``path`` is
    `param_path` extended by the step names as in ``get_params``. A container for which `is_leaf`
    returns True is treated as one transformer.
    """

    def map_child(name: str, child: Estimator) -> Any:
        return map_transformers(
            child,
            function,
            None if param_path is None else f"{param_path}__{name}".lstrip("_"),
            is_leaf,
        )

    if is_passthrough_or_drop(transformer):
        return copy(transformer)
    is_container = isinstance(transformer, Pipeline | FeatureUnion | ColumnTransformer)
    if not is_container or (is_leaf is not None and is_leaf(transformer)):
        return function(transformer if param_path is None else (param_path, transformer))
    result = copy(transformer)
    if isinstance(transformer, Pipeline):
        result.steps = [(name, map_child(name, child)) for name, child in transformer.steps]
    elif isinstance(transformer, FeatureUnion):
        result.transformer_list = [
            (name, map_child(name, child)) for name, child in transformer.transformer_list
        ]
    else:
        _map_column_transformer_branches(result, map_child)
    return result


def _map_column_transformer_branches(
    column_transformer: ColumnTransformer, map_branch: Callable[[str, Estimator], Any]
) -> None:
    """Apply `map_branch` in place to each branch, including the remainder.

    If `column_transformer` is fitted, ``transformers_`` is mapped and the parameters
    ``transformers`` and ``remainder`` are set to the same objects.
    """
    branch_params = {name: branch for name, branch, _ in column_transformer.transformers} | {
        "remainder": column_transformer.remainder
    }
    if hasattr(column_transformer, "transformers_"):
        column_transformer.transformers_ = [
            (name, map_branch(name, branch), columns)
            for name, branch, columns in column_transformer.transformers_
        ]
        fitted_branches = {name: branch for name, branch, _ in column_transformer.transformers_}
        branch_params = {
            name: branch if is_passthrough_or_drop(branch) else fitted_branches.get(name, "drop")
            for name, branch in branch_params.items()
        }
    else:
        branch_params = {name: map_branch(name, branch) for name, branch in branch_params.items()}
    column_transformer.transformers = [
        (name, branch_params[name], columns) for name, _, columns in column_transformer.transformers
    ]
    column_transformer.remainder = branch_params["remainder"]


def unwrap_proxies(transformer: Estimator, original_container: Estimator) -> Estimator:
    """Return a copy of fitted containers with each proxy replaced by its transformer.

    Constructor parameters such as ``memory`` and ``n_jobs`` are restored from
    `original_container`, of which `transformer` is a mapped copy.
    """
    if isinstance(transformer, TransformerProxy):
        return transformer.transformer
    if not isinstance(transformer, Pipeline | FeatureUnion | ColumnTransformer):
        return transformer
    result = copy(transformer)
    restored_params = {"memory", "n_jobs", "verbose", "transformers", "remainder"}
    for name in restored_params & vars(transformer).keys():
        setattr(result, name, getattr(original_container, name))
    original_children = _get_named_children(original_container)
    if isinstance(transformer, ColumnTransformer):
        result.transformers_ = [
            (name, unwrap_proxies(child, original_children.get(name)), columns)
            for name, child, columns in transformer.transformers_
        ]
        _restore_remainder(result, transformer.remainder)
    else:
        children = [
            (name, unwrap_proxies(child, original_children[name]))
            for name, child in _get_named_children(transformer).items()
        ]
        setattr(
            result, "steps" if isinstance(transformer, Pipeline) else "transformer_list", children
        )
    return result


def _restore_remainder(column_transformer: ColumnTransformer, proxy: Estimator) -> None:
    """Replace `proxy` in the ``(name, remainder, columns)`` tuple that ``fit`` stores."""
    for attribute, value in vars(column_transformer).items():
        if isinstance(value, tuple):
            restored = (column_transformer.remainder if item is proxy else item for item in value)
            setattr(column_transformer, attribute, tuple(restored))


def _get_named_children(container: Estimator) -> dict[str, Estimator]:
    if isinstance(container, ColumnTransformer):
        children = {name: transformer for name, transformer, _ in container.transformers}
        return children | {"remainder": container.remainder}
    return dict(container.steps if isinstance(container, Pipeline) else container.transformer_list)
