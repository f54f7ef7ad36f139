"""Out-of-sample logits of the items, from a model of their features trained on the consensus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._sklearn.inputs import check_feature_matrix, count_rows, take_rows
from ..._sklearn.pipeline.transformers import apply_transformers
from ..._sklearn.registry import has_l1_penalty
from ..._sklearn.target_encoding import build_classification_encoding
from ..._sklearn.training_set import TrainingSet
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from ..detector_builder import fit_label_independent_linear_model, prepare_estimator
from ..duplicates import find_duplicate_rows, to_numeric_matrix
from ..predictors.cross_validation import OutOfFoldPredictor
from ..predictors.loo_classifier import LooLogisticClassifier
from .item_features import scale_features

# Keeps a tied item in the fit.
_MIN_ITEM_WEIGHT = 1e-3
# A model such as naive Bayes gives extreme logits, which would dominate the calibration.
_MAX_LOGIT_RANGE = 15.0


def predict_item_logits(
    X: Data,
    estimator: Estimator,
    classes: Array,
    labelled_indices: IndexArray,
    labels: IndexArray,
    margins: Array,
) -> Array:
    """Predict every row of X without its own label, (C, items).

    `check_features` has validated `X` and `estimator`. The ascending `labelled_indices` have the
    class indices `labels`, of which at least two differ. A linear model gives leave-one-out logits,
    with the `margins` between each item's two highest probabilities as weights. Any other estimator
    is cross-validated. Copies of an item are one training row, or they would leak its label.
    """
    labelled_X = take_rows(X, labelled_indices)
    copies = find_duplicate_rows(to_numeric_matrix(labelled_X), labels[None], labelled_X, None)
    first_indices = copies.first_row_indices
    item_count = count_rows(X)
    predictor = _ItemPredictor(
        X,
        classes,
        labelled_indices[first_indices],
        np.setdiff1d(np.arange(item_count), labelled_indices, assume_unique=True),
        labels[first_indices],
        margins[first_indices] + _MIN_ITEM_WEIGHT,
    )
    train_logits, unlabelled_logits = predictor.predict_logits(estimator)
    logits = np.empty((len(classes), item_count))
    logits[:, labelled_indices] = train_logits[:, copies.inverse_indices]
    logits[:, predictor.unlabelled_indices] = unlabelled_logits
    return logits


@dataclass(frozen=True, eq=False)
class _ItemPredictor:
    """Its methods return the logits of the training rows, (C, n), and of the unlabelled ones."""

    X: Data
    classes: Array
    train_indices: IndexArray
    unlabelled_indices: IndexArray
    # The class index and the weight of each training row, (n,).
    labels: IndexArray
    weights: Array

    def predict_logits(self, estimator: Estimator) -> Sequence[Array]:
        if estimator is None:
            return self._predict_leave_one_out(scale_features(self.X, self.train_indices), False)
        y = np.zeros(count_rows(self.X), np.intp)
        y[self.train_indices] = self.labels
        all_items = TrainingSet.for_estimator(estimator, self.X, self.classes[y], None, None)
        training_set = all_items.select_rows(self.train_indices)
        estimator = prepare_estimator(estimator, training_set)
        linear_fit = fit_label_independent_linear_model(estimator, training_set)
        if linear_fit is None:
            return self._predict_out_of_fold(estimator, all_items)
        structure, final_inputs = linear_fit
        X = final_inputs.X
        if len(self.train_indices) < len(y):
            X = apply_transformers(structure.transformers, self.X)
        model = structure.base_estimators[0]
        return self._predict_leave_one_out(check_feature_matrix(model, X), has_l1_penalty(model))

    def _predict_leave_one_out(self, X: Matrix, use_l1: bool) -> Sequence[Array]:
        X_train = X if len(self.train_indices) == X.shape[0] else X[self.train_indices]
        classifier = LooLogisticClassifier(
            X_train, self.labels, len(self.classes), self.weights, None, use_l1
        )
        logits = classifier(self.labels, None)
        if not len(self.unlabelled_indices):
            return logits, logits[:, :0]
        return logits, classifier.predict_logits(X[self.unlabelled_indices])

    def _predict_out_of_fold(self, estimator: Estimator, all_items: TrainingSet) -> Sequence[Array]:
        training_set = all_items.select_rows(self.train_indices)
        y = training_set.y[:, None]
        encoding = build_classification_encoding(y)
        labels = encoding.encode_targets(y, len(y))
        predictor = OutOfFoldPredictor(
            estimator, training_set, encoding, labels, ParallelExecutor()
        )
        (logits,) = predictor.predict()
        if len(self.unlabelled_indices):
            X = all_items.select_inputs(self.unlabelled_indices, self.train_indices)
            logits = np.hstack([logits, *predictor.predict_new_rows(X)])
        logits = np.maximum(logits, logits.max(axis=0) - _MAX_LOGIT_RANGE)
        # The estimator's classes are sorted, and lack any that is no item's label. Such a class
        # gets the mean logit, which is constant once the logits are centred.
        first_indices = np.unique(training_set.y, return_index=True)[1]
        all_logits = np.tile(logits.mean(axis=0), (len(self.classes), 1))
        all_logits[self.labels[first_indices]] = logits
        return np.split(all_logits, [len(y)], axis=1)
