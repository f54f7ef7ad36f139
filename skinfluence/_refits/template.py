"""The unfitted estimator that each refit clones, with the selections of the first fit held fixed.

Searches, thresholds, calibrations and a ``FrozenEstimator`` around the model are removed before a
refit, and put back around the refitted model afterwards.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

from .._sklearn.cloning import clone_estimator, is_from_library
from .._sklearn.pipeline.fixed_steps import get_held_fixed_reasons
from .._sklearn.pipeline.graph import TransformerGraph
from .._sklearn.pipeline.nodes import REASON_FROZEN
from .._sklearn.support import get_adapter, get_unsupported_error
from .._sklearn.wrappers import get_wrapped_estimator, is_hyperparameter_search
from .._utils.typing import Data, Estimator
from .seeds import get_seed_param_name, iter_named_components, seed_estimator

_REASON_SEED = "every refit starts from this seed"
THRESHOLD_TYPES = FixedThresholdClassifier | TunedThresholdClassifierCV


@dataclass(frozen=True, eq=False)
class RefitTemplate:
    # Unfitted and seeded.
    estimator: Estimator
    # The fitted estimator whose wrappers are put back; None if `estimator` is complete.
    fitted_estimator: Estimator = None

    @classmethod
    def from_fitted(
        cls, fitted_estimator: Estimator, unfitted_estimator: Estimator, y: Data, seed: int
    ) -> "RefitTemplate":
        """Build the template of `fitted_estimator`, a fitted clone of `unfitted_estimator`.

        Parameters are read from the latter, in which no fit has advanced a ``RandomState``.
        """
        estimator = clone_estimator(_remove_held_wrappers(fitted_estimator, unfitted_estimator))
        template = cls(estimator, fitted_estimator)
        if template.is_prefit:
            seed_estimator(estimator, y, seed, is_prefit=True)
        return template

    @property
    def is_prefit(self) -> bool:
        """Whether the user fitted the model, so that its training data and seed are unknown."""
        return any(
            isinstance(layer, FrozenEstimator) or _has_prefit_cv(layer)
            for _, layer in _iter_named_layers(self.fitted_estimator)
        )

    @property
    def has_fixed_calibration(self) -> bool:
        layers = _iter_named_layers(self.fitted_estimator)
        return any(_is_single_calibration(layer) for _, layer in layers)

    def restore_wrappers(self, refitted_estimator: Estimator) -> Estimator:
        """Return `refitted_estimator` inside shallow copies of the wrappers that are held fixed."""
        if self.fitted_estimator is None:
            return refitted_estimator
        return _restore_held_wrappers(self.fitted_estimator, refitted_estimator)

    def get_held_fixed_reasons(self) -> dict[str, str]:
        """Return the value of ``fixed_steps_``."""
        reasons = {}
        for name, component in iter_named_components(self.estimator):
            if isinstance(component, FrozenEstimator):
                reasons[name] = REASON_FROZEN
            elif seed_name := get_seed_param_name(component):
                reasons[f"{name}__{seed_name}" if name else seed_name] = _REASON_SEED
        for prefix, layer in _iter_named_layers(self.fitted_estimator):
            reason = f"{type(layer).__name__} chose it"
            reasons |= {prefix + name: reason for name in _get_selected_param_names(layer)}
        return reasons


def get_held_inner_estimator(fitted: Estimator) -> Estimator:
    """Return the fitted model inside a wrapper that is held fixed; None for other estimators."""
    if isinstance(fitted, FrozenEstimator):
        return fitted.estimator
    if is_hyperparameter_search(fitted):
        return fitted.best_estimator_
    if isinstance(fitted, THRESHOLD_TYPES):
        return getattr(fitted, "estimator_", fitted.estimator)
    if _is_single_calibration(fitted):
        return fitted.calibrated_classifiers_[0].estimator
    return None


def _iter_named_layers(fitted: Estimator) -> Iterator[tuple[str, Estimator]]:
    """Yield each fitted layer, outermost first, with its parameter prefix in the template."""
    prefix = ""
    while fitted is not None:
        yield prefix, fitted
        if isinstance(fitted, Pipeline):
            name, fitted = fitted.steps[-1]
            prefix += f"{name}__"
        elif isinstance(fitted, TransformedTargetRegressor):
            fitted, prefix = fitted.regressor_, prefix + "regressor__"
        else:
            fitted = get_held_inner_estimator(fitted)


def _remove_held_wrappers(fitted: Estimator, unfitted: Estimator) -> Estimator:
    if (inner := get_held_inner_estimator(fitted)) is not None:
        unfitted_inner = get_wrapped_estimator(fitted)
        if is_hyperparameter_search(fitted):
            best_params = {
                name: clone_estimator(value) for name, value in fitted.best_params_.items()
            }
            unfitted_inner = clone_estimator(unfitted_inner).set_params(**best_params)
        return _remove_held_wrappers(inner, unfitted_inner)
    if isinstance(fitted, Pipeline):
        final_step = _remove_held_wrappers(fitted.steps[-1][1], unfitted.steps[-1][1])
        return _replace_final_step(unfitted, final_step)
    if isinstance(fitted, TransformedTargetRegressor):
        regressor = _remove_held_wrappers(fitted.regressor_, get_wrapped_estimator(unfitted))
        return _replace_attributes(unfitted, regressor=regressor)
    if is_from_library(fitted, "catboost") and "cat_features" not in unfitted.get_params():
        # A frozen model may have received these as an argument of ``fit``.
        indices = fitted.get_cat_feature_indices()
        return clone_estimator(unfitted).set_params(cat_features=indices) if indices else unfitted
    non_cv_estimator = _get_non_cv_estimator(fitted)
    return unfitted if non_cv_estimator is None else non_cv_estimator


def _restore_held_wrappers(fitted: Estimator, refitted: Estimator) -> Estimator:
    if isinstance(fitted, Pipeline):
        final_step = _restore_held_wrappers(fitted.steps[-1][1], refitted.steps[-1][1])
        return _replace_final_step(refitted, final_step)
    if isinstance(fitted, TransformedTargetRegressor):
        regressor = _restore_held_wrappers(fitted.regressor_, refitted.regressor_)
        return _replace_attributes(refitted, regressor_=regressor)
    if (inner := get_held_inner_estimator(fitted)) is None:
        return refitted
    refitted = _restore_held_wrappers(inner, refitted)
    if isinstance(fitted, FrozenEstimator):
        return FrozenEstimator(refitted)
    if isinstance(fitted, THRESHOLD_TYPES):
        return _replace_attributes(fitted, estimator_=refitted)
    if isinstance(fitted, CalibratedClassifierCV):
        # The first fit may have used class indices, whereas a refit uses the labels.
        calibrated = _replace_attributes(
            fitted.calibrated_classifiers_[0], estimator=refitted, classes=fitted.classes_
        )
        return _replace_attributes(fitted, calibrated_classifiers_=[calibrated])
    return _replace_attributes(fitted, best_estimator_=refitted)


def _get_selected_param_names(layer: Estimator) -> list[str]:
    """Return the names of the values that the fit of `layer` selected and refits keep."""
    if is_hyperparameter_search(layer):
        return list(layer.best_params_)
    if isinstance(layer, TunedThresholdClassifierCV):
        return ["threshold"]
    if _is_single_calibration(layer):
        return ["calibration"]
    if _get_non_cv_estimator(layer) is None:
        return []
    return list(get_held_fixed_reasons(layer, TransformerGraph([])))


def _get_non_cv_estimator(model: Estimator) -> Estimator:
    """Return the plain model with the penalty that a supported ``...CV`` model chose, or None."""
    if isinstance(model, FrozenEstimator) or not hasattr(model, "cv"):
        return None
    if get_unsupported_error(model) is not None:
        return None
    estimator = get_adapter(model).extract_spec(model).unfitted_clone
    return None if hasattr(estimator, "cv") else estimator


def _is_single_calibration(layer: Estimator) -> bool:
    return isinstance(layer, CalibratedClassifierCV) and len(layer.calibrated_classifiers_) == 1


def _has_prefit_cv(layer: Estimator) -> bool:
    return isinstance(cv := getattr(layer, "cv", None), str) and cv == "prefit"


def _replace_final_step(pipeline: Pipeline, final_step: Estimator) -> Pipeline:
    *steps, (name, _) = pipeline.steps
    return _replace_attributes(pipeline, steps=[*steps, (name, final_step)])


def _replace_attributes(estimator: Estimator, /, **attributes: object) -> Estimator:
    result = copy(estimator)
    vars(result).update(attributes)
    return result
