"""Build the detector for any estimator, from its cross-validated predictions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from ..._refits.predictions import get_output_models, predict_class_scores
from ..._sklearn.fitting import clone_with_frozen_parts
from ..._sklearn.inputs import check_targets, count_rows
from ..._sklearn.pipeline.transformers import apply_transformers
from ..._sklearn.target_encoding import (
    EncodedTargets,
    TargetEncoding,
    build_classification_encoding,
    build_regression_encoding,
)
from ..._sklearn.training_set import TrainingSet
from ..._utils.arrays import canonicalize_sparse
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from ..._utils.warning_filters import suppress_warnings
from ..class_noise.prior import NoiseKindOrAuto
from ..class_noise.scorer import ClassLabelScorer
from ..detector import ClassIssueDetector, LabelIssueDetector, TargetIssueDetector
from ..duplicates import find_duplicate_rows, to_numeric_matrix
from ..posterior import LabelPosterior
from ..target_noise.mixture import score_targets
from .user_predictions import convert_proba_to_logits

_FOLD_COUNT = 5
# Heuristics: a gross residual exceeds this multiple of the median one, or 7 standard deviations of
# a normal distribution. If more than this fraction of the rows have one, they are not errors.
_GROSS_RESIDUAL_RATIO = 10
_MAX_EXCLUDED_FRACTION = 0.1


def build_cross_validated_detector(
    estimator: Estimator,
    training_set: TrainingSet,
    noise: NoiseKindOrAuto,
    executor: ParallelExecutor,
) -> LabelIssueDetector:
    """Build the detector from the out-of-fold predictions of an unfitted `estimator`.

    Any hyperparameter search must already be replaced by its best estimator. Duplicate rows are
    scored once, and the rows of a group share a fold.
    """
    row_count = count_rows(training_set.y)
    given_labels = check_targets(training_set.y, row_count, None)
    encoding = (
        build_classification_encoding(given_labels)
        if is_classifier(estimator)
        else build_regression_encoding(given_labels.shape[1])
    )
    if any(len(classes) < 2 for classes in encoding.classes or ()):
        raise ValueError("y has only one class, but detecting wrong labels requires at least two.")
    labels = encoding.encode_targets(given_labels, row_count)
    label_keys = labels.loss_targets if encoding.classes is None else labels.class_indices
    has_weight = (
        np.ones(row_count, bool)
        if training_set.sample_weight is None
        else training_set.sample_weight > 0
    )
    label_keys = np.vstack([label_keys, has_weight])
    duplicates = find_duplicate_rows(
        to_numeric_matrix(training_set.X), label_keys, training_set.X, training_set.groups
    )
    distinct_indices = duplicates.first_row_indices
    predictor = OutOfFoldPredictor(
        estimator,
        training_set.select_rows(distinct_indices),
        encoding,
        labels.select_rows(distinct_indices),
        executor,
    )

    if encoding.classes is None:
        priors = _score_numeric_targets(predictor, has_weight[distinct_indices])
        return TargetIssueDetector(encoding, labels, duplicates, priors)
    scorers = [
        ClassLabelScorer.from_logits(
            logits, class_indices, has_weight[distinct_indices], noise, len(encoding.classes)
        )
        for logits, class_indices in zip(
            predictor.predict(), labels.class_indices[:, distinct_indices], strict=True
        )
    ]
    return ClassIssueDetector(
        encoding, labels, duplicates, scorers, predictor.compute_final_estimator_inputs
    )


def _score_numeric_targets(
    predictor: "OutOfFoldPredictor", has_weight: Array
) -> list[LabelPosterior]:
    """Score each column of y. If there are gross outliers, the folds are refitted without them.

    A flexible model copies a gross error to the predictions of similar rows. Their residuals then
    get false flags, or look like a heavy tail, which hides the error.
    """
    targets = predictor.labels.loss_targets
    predictions = np.vstack(predictor.predict())
    is_gross = np.any(list(map(_find_gross_outliers, targets, predictions)), axis=0)
    if 0 < is_gross.mean() <= _MAX_EXCLUDED_FRACTION:
        predictions = np.vstack(replace(predictor, is_excluded=is_gross).predict())
    pairs = zip(targets, predictions, strict=True)
    return [score_targets(y, predicted, has_weight) for y, predicted in pairs]


def _find_gross_outliers(y: Array, predicted: Array) -> Array:
    """Return a mask, (n,), of the targets that are far from their predictions and their median."""
    residuals = np.abs(y - predicted)
    # Each value counts once, so that a point mass, such as zero claims, does not set the scale.
    typical_residual = np.median(residuals[np.unique(y, return_index=True)[1]])
    # An error's residual is about its distance from the median. That of its neighbours is much
    # larger, and that of an extreme target which the model predicts is much smaller.
    distances = np.abs(y - np.median(y))
    is_unexplained = (distances / 2 < residuals) & (residuals < 2 * distances)
    return is_unexplained & (residuals > _GROSS_RESIDUAL_RATIO * typical_residual)


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictor:
    """Cross-validates an unfitted `estimator`. `labels` is the y of `training_set`, encoded."""

    estimator: Estimator
    training_set: TrainingSet
    encoding: TargetEncoding
    labels: EncodedTargets
    executor: ParallelExecutor
    # A mask of the rows that are predicted, but train no fold.
    is_excluded: Array | bool = False

    def predict(self) -> list[Array]:
        """Return each column's out-of-fold logits, (C, n), or predicted targets, (1, n)."""
        fold_predictions = list(
            self.executor.map_with_progress(
                self._predict_fold, range(len(self._fold_test_indices)), "Folds", None
            )
        )
        order = np.argsort(np.concatenate(self._fold_test_indices))
        return self._convert_to_logits(
            [np.concatenate(column)[order] for column in zip(*fold_predictions, strict=True)]
        )

    def predict_new_rows(self, X: Data) -> list[Array]:
        """Fit on all training rows, and return the predictions for `X` as `predict` does."""
        return self._convert_to_logits(self._fit_and_predict(self.training_set, X))

    def _convert_to_logits(self, arrays: list[Array]) -> list[Array]:
        if self._prediction_method_name == "predict_proba":
            return [convert_proba_to_logits(array) for array in arrays]
        # A decision function needs no scaling, since the noise model fits a temperature.
        return [array.T for array in arrays]

    def compute_final_estimator_inputs(self) -> Matrix | None:
        """Return the final model's numeric inputs, or None if it has none."""
        X = self.training_set.X
        estimator = self.estimator
        if isinstance(estimator, Pipeline):
            estimator = self.training_set.fit_estimator(clone_with_frozen_parts(estimator))
        while isinstance(estimator, Pipeline):
            *transformers, estimator = (step for _, step in estimator.steps)
            X = apply_transformers([step for step in transformers if hasattr(step, "transform")], X)
        return _standardize_inputs(X)

    @cached_property
    def _fold_test_indices(self) -> list[IndexArray]:
        row_indices = np.arange(len(self.labels.original_y))
        groups = row_indices if self.training_set.groups is None else self.training_set.groups
        n_groups = len(np.unique(groups))
        if n_groups < 2:
            raise ValueError(
                "Cross-validation needs at least two distinct rows or groups; got 1 sample."
            )
        splitter = GroupKFold(min(_FOLD_COUNT, n_groups), shuffle=True, random_state=0)
        return [test_indices for _, test_indices in splitter.split(row_indices, groups=groups)]

    @property
    def _prediction_method_name(self) -> str:
        if self.encoding.classes is None:
            return "predict"
        return "predict_proba" if hasattr(self.estimator, "predict_proba") else "decision_function"

    def _predict_fold(self, fold_index: int) -> list[Array]:
        """Fit on the other folds, and return this fold's predictions for each column of y."""
        test_indices = self._fold_test_indices[fold_index]
        is_train = np.ones(len(self.labels.original_y), bool)
        is_train[test_indices] = False
        is_train &= np.logical_not(self.is_excluded)
        # A class that lies entirely in this fold cannot be predicted out of sample. Its rows stay
        # in the training set, so that every fit has every class.
        for class_indices in self.labels.class_indices:
            is_train |= ~np.isin(class_indices, class_indices[is_train])
        train_indices = np.flatnonzero(is_train)
        return self._fit_and_predict(
            self.training_set.select_rows(train_indices),
            self.training_set.select_inputs(test_indices, train_indices),
        )

    def _fit_and_predict(self, training_set: TrainingSet, X: Data) -> list[Array]:
        fitted_estimator = training_set.fit_estimator(clone_with_frozen_parts(self.estimator))
        if self._prediction_method_name == "decision_function":
            return self._predict_decision_scores(fitted_estimator, X)
        predicted = getattr(fitted_estimator, self._prediction_method_name)(X)
        return self._split_predictions_by_output(predicted)

    def _predict_decision_scores(self, fitted_estimator: Estimator, X: Data) -> list[Array]:
        outputs = get_output_models(fitted_estimator, X)
        if not all(hasattr(model, "decision_function") for model, _ in outputs):
            raise ValueError(
                f"{type(outputs[0].model).__name__} has neither predict_proba nor "
                "decision_function, so its predictions cannot score labels. Use a classifier "
                "that has one of them."
            )
        scores = [predict_class_scores(*output) for output in outputs]
        if len(scores) == 1:
            return self._split_predictions_by_output(scores[0])
        return [block if block.shape[1] > 1 else np.hstack([-block, block]) for block in scores]

    def _split_predictions_by_output(self, predictions: Any) -> list[Array]:
        """Return one array, (rows, C or 1), for each column of y."""
        if isinstance(predictions, list):
            return predictions
        array: Data = np.asarray(predictions, np.float64).reshape(len(predictions), -1)
        if self.encoding.classes is None:
            return list(array.T[:, :, None])
        if array.shape[1] > len(self.encoding.classes):
            return [array]
        # Each value is for the second of two classes.
        first_class_values = (
            1 - array if self._prediction_method_name == "predict_proba" else -array
        )
        return [np.column_stack(pair) for pair in zip(first_class_values.T, array.T, strict=True)]


def _standardize_inputs(X: Data) -> Matrix | None:
    """Return a sparse X as it is, or else its numeric columns standardised, or None."""
    if sparse.issparse(X):
        return sparse.csr_array(canonicalize_sparse(X), dtype=np.float64)
    if hasattr(X, "select_dtypes"):
        X = X.select_dtypes(["number", "bool"]).to_numpy(np.float64, na_value=np.nan)
    array = np.asarray(X, object if isinstance(X, list) and isinstance(X[0], str) else None)
    if array.dtype.kind not in "biuf" or not array.size:
        return None
    array = array.reshape(len(array), -1)
    with suppress_warnings():
        scaler = StandardScaler().fit(array := np.where(np.isfinite(array), array, np.nan))
    # Columns that hardly vary, such as an image's corners, are not amplified.
    scales = np.maximum(scaler.scale_, np.nanmedian(scaler.scale_))
    return np.nan_to_num((array - scaler.mean_) / scales)
