"""Find the tree-based transformers in an estimator, whose splits are never refitted."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.frozen import FrozenEstimator

from ..._utils.typing import Estimator
from ..routing import get_final_estimator
from ..wrappers import iter_wrappers


class BaseLeafEncoder(TransformerMixin, BaseEstimator):
    """The base class of `LeafEncoder`, by which the lower layers recognize it."""

    estimator: Estimator


def has_frozen_estimator(encoder: BaseLeafEncoder) -> bool:
    return any(isinstance(layer, FrozenEstimator) for layer in iter_wrappers(encoder.estimator))


class LeafEncoderUsage(NamedTuple):
    """The properties of one `LeafEncoder` nested in an estimator."""

    # The trees are fitted on the labels.
    is_supervised: bool
    # Fitting the enclosing estimator does not refit the trees.
    is_frozen: bool


def iter_leaf_encoder_usages(component: Any, is_frozen: bool = False) -> Iterator[LeafEncoderUsage]:
    """Yield a `LeafEncoderUsage` for each `LeafEncoder` in `component`, at any depth."""
    if isinstance(component, BaseLeafEncoder):
        is_supervised = not isinstance(
            get_final_estimator(component.estimator), RandomTreesEmbedding
        )
        yield LeafEncoderUsage(is_supervised, is_frozen or has_frozen_estimator(component))
    elif isinstance(component, list | tuple):
        for item in component:
            yield from iter_leaf_encoder_usages(item, is_frozen)
    elif hasattr(component, "get_params") and not isinstance(component, type):
        param_values = list(component.get_params(deep=False).values())
        yield from iter_leaf_encoder_usages(
            param_values, is_frozen or isinstance(component, FrozenEstimator)
        )
