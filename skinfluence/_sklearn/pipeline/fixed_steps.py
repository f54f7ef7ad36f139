"""Build ``fixed_steps_``: the transformers and hyperparameters that refits hold fixed."""

from collections.abc import Iterator

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder

from ..._utils.typing import Estimator
from ..wrappers import WRAPPER_REGISTRY, is_hyperparameter_search
from .graph import TransformerGraph
from .nodes import REASON_FROZEN, REASON_RANDOM_DRAW, REASON_STATELESS, TransformerNode
from .transformers import is_builtin_transformer

# A parameter path as in ``get_params``, and the reason why it is held fixed.
NameAndReason = tuple[str, str]

# The hyperparameters that the ``...CV`` estimators select.
_CV_SELECTED_PARAMS = ("alpha", "C", "l1_ratio")


def get_held_fixed_reasons(fitted_estimator: Estimator, graph: TransformerGraph) -> dict[str, str]:
    transformer_reasons = [
        entry for node in graph.nodes for entry in _iter_fixed_transformer_reasons(node)
    ]
    return dict([*transformer_reasons, *_iter_fixed_hyperparameter_reasons(fitted_estimator, "")])


def _iter_fixed_transformer_reasons(node: TransformerNode) -> Iterator[NameAndReason]:
    has_random_state = getattr(node.transformer, "random_state", None) is not None
    if node.fixed_reason == REASON_STATELESS and is_builtin_transformer(node.transformer):
        # These are known to have no data-dependent state, so only a random draw is reported.
        if has_random_state:
            yield node.name, REASON_RANDOM_DRAW
    elif node.fixed_reason:
        yield node.name, node.fixed_reason
    elif isinstance(node.transformer, TargetEncoder):
        yield f"{node.name}__cv", "the folds are a random draw, so each row keeps its own"


def _iter_fixed_hyperparameter_reasons(
    fitted_estimator: Estimator, param_prefix: str
) -> Iterator[NameAndReason]:
    """Yield the hyperparameters that were selected during the fit, recursively.

    These are the results of searches and ``...CV`` estimators, tuned thresholds and
    calibrations. A frozen target transformer is reported too. Names start with `param_prefix`.
    """
    reason = f"{type(fitted_estimator).__name__} chose it"
    if isinstance(fitted_estimator, FrozenEstimator):
        yield from _iter_fixed_hyperparameter_reasons(fitted_estimator.estimator, param_prefix)
    elif isinstance(fitted_estimator, Pipeline):
        name, final_step = fitted_estimator.steps[-1]
        yield from _iter_fixed_hyperparameter_reasons(final_step, f"{param_prefix}{name}__")
    elif is_hyperparameter_search(fitted_estimator):
        yield from ((param_prefix + name, reason) for name in fitted_estimator.best_params_)
        yield from _iter_fixed_hyperparameter_reasons(
            fitted_estimator.best_estimator_, param_prefix
        )
    elif wrapper_spec := WRAPPER_REGISTRY.get(type(fitted_estimator)):
        if isinstance(fitted_estimator, TunedThresholdClassifierCV):
            yield f"{param_prefix}threshold", reason
        if isinstance(fitted_estimator, CalibratedClassifierCV):
            yield f"{param_prefix}calibration", reason
        if isinstance(getattr(fitted_estimator, "transformer_", None), FrozenEstimator):
            yield f"{param_prefix}transformer", REASON_FROZEN
        yield from _iter_fixed_hyperparameter_reasons(
            wrapper_spec.get_fitted_estimators(fitted_estimator)[0],
            f"{param_prefix}{wrapper_spec.estimator_param_name}__",
        )
    elif hasattr(fitted_estimator, "cv"):
        for name in _CV_SELECTED_PARAMS:
            if f"{name}_" in vars(fitted_estimator) and (
                name != "l1_ratio" or _has_multiple_l1_ratios(fitted_estimator)
            ):
                yield param_prefix + name, reason


def _has_multiple_l1_ratios(model: Estimator) -> bool:
    l1_ratios = getattr(model, "l1_ratios", getattr(model, "l1_ratio", None))
    return np.asarray(l1_ratios).size > 1
