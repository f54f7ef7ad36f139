"""Detect a classifier whose accuracy degrades when it is fitted on the cleaned data.

Cleaning can remove a class's only rows with some feature value. Gaussian naive Bayes then estimates
a variance of zero, and predicts far worse than with the wrong labels left in.
"""

from collections.abc import Callable

import numpy as np

from .._sklearn.fitting import clone_with_frozen_parts
from .._sklearn.training_set import TrainingSet
from .._utils.typing import Array, Estimator, IndexArray
from .._utils.warning_filters import warn_at_user_call
from .class_noise.likelihood import draw_sample_indices
from .report import LabelIssueReport
from .training_labels import TrainingLabels

_MAX_SAMPLE_SIZE = 2000
# A larger loss of accuracy triggers the fallback (a heuristic).
_MAX_ACCURACY_LOSS = 0.01


def fit_fallback_if_cleaning_degrades(
    estimator: Estimator,
    training_set: TrainingSet,
    report: LabelIssueReport,
    cleaned_labels: TrainingLabels,
    predict_cleaned: Callable[[IndexArray], Array],
) -> Estimator | None:
    """Return a fit to the uncleaned data, with a warning, if it is more accurate; otherwise None.

    The fallback is fitted on `report.labels_after_review`. Both fits are scored against
    `cleaned_labels` on a sample of the rows, which favours the cleaned fit. `predict_cleaned` maps
    row indices of `training_set` to that fit's predictions.
    """
    if np.all(cleaned_labels.weights == 1) and np.array_equal(
        cleaned_labels.labels, report.labels_after_review
    ):
        return None
    weights = (
        cleaned_labels.weights
        if training_set.sample_weight is None
        else cleaned_labels.weights * training_set.sample_weight
    )
    sample_indices = draw_sample_indices(weights > 0, _MAX_SAMPLE_SIZE)
    labels = cleaned_labels.labels[sample_indices]

    def compute_accuracy(predicted: Array) -> float:
        is_correct = np.reshape(predicted, labels.shape) == labels
        return float(np.average(is_correct.mean(axis=1), weights=weights[sample_indices]))

    cleaned_accuracy = compute_accuracy(predict_cleaned(sample_indices))
    if cleaned_accuracy >= 1 - _MAX_ACCURACY_LOSS:
        return None
    fallback_estimator = training_set.with_labels(report.labels_after_review).fit_estimator(
        clone_with_frozen_parts(estimator)
    )
    fallback_accuracy = compute_accuracy(
        fallback_estimator.predict(
            training_set.select_inputs(sample_indices, np.arange(len(weights)))
        )
    )
    if fallback_accuracy <= cleaned_accuracy + _MAX_ACCURACY_LOSS:
        return None
    warn_at_user_call(
        f"Cleaning lowers this estimator's accuracy on the cleaned labels from "
        f"{fallback_accuracy:.3f} to {cleaned_accuracy:.3f}. So it was fitted on y as given, with "
        "only the reviewed labels applied. A regularised estimator, such as LogisticRegression, "
        "is less sensitive to the removal of rows.",
        UserWarning,
    )
    return fallback_estimator
