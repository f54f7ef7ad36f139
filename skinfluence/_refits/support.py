"""Reject, before fitting, an estimator that refits cannot explain."""

from inspect import Parameter, signature

from sklearn.base import is_classifier, is_regressor
from sklearn.model_selection import TunedThresholdClassifierCV

from .._sklearn.routing import get_final_estimator
from .._sklearn.wrappers import is_hyperparameter_search, iter_wrappers
from .._utils.typing import Estimator


def check_estimator_refittable(estimator: Estimator, has_sample_weight: bool) -> None:
    """Raise TypeError or ValueError unless `estimator` is a classifier or regressor to refit."""
    if isinstance(estimator, type):
        raise TypeError(f"Pass an estimator, {estimator.__name__}(), rather than its class.")
    has_tags = hasattr(estimator, "__sklearn_tags__")
    if not has_tags or not (is_classifier(estimator) or is_regressor(estimator)):
        raise TypeError(
            f"method='refit' needs a classifier or a regressor, but this "
            f"{type(estimator).__name__} is neither. Put a transformer in a pipeline before a "
            "model; derive your own model from BaseEstimator and ClassifierMixin or RegressorMixin."
        )
    for layer in iter_wrappers(estimator):
        is_tuned = isinstance(layer, TunedThresholdClassifierCV) and layer.cv != "prefit"
        if (is_tuned or is_hyperparameter_search(layer)) and not layer.refit:
            raise ValueError(
                f"{type(layer).__name__} with refit=False has no model fitted on all rows. Use "
                "refit=True."
            )
    model = get_final_estimator(estimator)
    if has_sample_weight and not any(
        name == "sample_weight" or parameter.kind is Parameter.VAR_KEYWORD
        for name, parameter in signature(model.fit).parameters.items()
    ):
        raise ValueError(
            f"sample_weight was passed, but {type(model).__name__}.fit takes none. Omit it, and "
            "repeat or drop rows instead."
        )
