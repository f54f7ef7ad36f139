"""Build the `PredictionMap` that applies an estimator's wrappers to raw predictions.

Calibration and thresholding are delegated to a copy of the fitted wrapper, whose model is
replaced by a `_RawPredictionClassifier` that takes raw predictions instead of features.
"""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.utils.metaestimators import available_if

from ..._objective.losses import LogisticLoss, Loss
from ..._objective.prediction_maps import (
    CalibratedMap,
    MultilabelMap,
    NormalizedOneVsRestMap,
    PredictionMap,
    TransformedTargetMap,
)
from ..._utils.typing import Array, Estimator
from ..target_encoding import TargetEncoding, get_class_indices
from ..wrappers import WRAPPER_REGISTRY, EstimatorStructure


def build_prediction_map(
    structure: EstimatorStructure, loss: Loss, encoding: TargetEncoding
) -> PredictionMap:
    """Compose the map from raw predictions to the outputs of the outermost wrapper.

    It starts with the link function of `loss`, and applies the inverse target transformations,
    calibrations and thresholds of ``structure.outer_wrappers``, innermost first.
    """
    prediction_map = PredictionMap(loss)
    if isinstance(loss, LogisticLoss) and sum(encoding.output_counts) > 1:
        map_class = NormalizedOneVsRestMap if len(encoding.output_counts) == 1 else MultilabelMap
        prediction_map = map_class(loss)
    has_proba = hasattr(structure.base_estimators[0], "predict_proba")
    for wrapper in reversed(structure.outer_wrappers):
        if WRAPPER_REGISTRY[type(wrapper)].role == "target":
            prediction_map = TransformedTargetMap(
                loss, prediction_map, wrapper.transformer_.inverse_transform
            )
            continue
        assert encoding.classes is not None
        is_calibrated = isinstance(prediction_map, CalibratedMap)
        raw_classifier = _RawPredictionClassifier(
            prediction_map, encoding.classes[0], has_proba, is_calibrated
        )
        wrapper = copy(wrapper)
        if isinstance(wrapper, CalibratedClassifierCV):
            wrapper.calibrated_classifiers_ = [copy(wrapper.calibrated_classifiers_[0])]
            wrapper.calibrated_classifiers_[0].estimator = raw_classifier
            prediction_map, has_proba = CalibratedMap(loss, wrapper.predict_proba), True
        else:
            wrapper.estimator = wrapper.estimator_ = raw_classifier
            prediction_map = replace(
                prediction_map, decision_rule=_ThresholdPredictor(wrapper, encoding.classes[0])
            )
    return prediction_map


@dataclass(frozen=True, eq=False)
class _ThresholdPredictor:
    threshold_classifier: Estimator
    classes: Array

    def __call__(self, raw_prediction: Array) -> Array:
        return get_class_indices(self.threshold_classifier.predict(raw_prediction), self.classes)


class _RawPredictionClassifier(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose input is the raw predictions, (n, K)."""

    def __init__(
        self, prediction_map: PredictionMap, classes: Array, has_proba: bool, is_calibrated: bool
    ) -> None:
        self.prediction_map, self.classes, self.classes_ = prediction_map, classes, classes
        self.has_proba, self.is_calibrated = has_proba, is_calibrated

    def fit(self, X: Array, y: Array) -> "_RawPredictionClassifier":
        return self

    @available_if(lambda self: not self.is_calibrated)
    def decision_function(self, raw_prediction: Array) -> Array:
        return raw_prediction[:, 0] if raw_prediction.shape[1] == 1 else raw_prediction

    @available_if(lambda self: self.has_proba)
    def predict_proba(self, raw_prediction: Array) -> Array:
        return np.ascontiguousarray(self.prediction_map.predict_proba(raw_prediction.T).T)
