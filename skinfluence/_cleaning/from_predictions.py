"""Label issues from the out-of-fold predictions of any model."""

from typing import Any

import numpy as np

from .._utils import tables
from .._utils.indexing import get_pandas_index
from .._utils.typing import Data, Frame
from .annotator_effects import parse_annotator_ids
from .class_noise.prior import NoiseKind, check_noise_kind
from .class_noise.scorer import ClassLabelScorer
from .detector import (
    ClassIssueDetector,
    LabelIssueDetector,
    TargetIssueDetector,
    warn_if_weak_model,
)
from .duplicates import Duplicates
from .predictors.prediction_checks import align_predictions_to_labels, check_predictions_informative
from .predictors.user_predictions import convert_proba_to_logits, parse_predictions
from .target_noise.mixture import score_targets


def find_label_issues(
    y: Data,
    predictions: Data,
    *,
    reviewed: Any = None,
    noise: NoiseKind = "any",
    classes: Any = None,
    annotators: Data = None,
) -> Frame:
    """Rank rows by the probability that their label is wrong, for any kind of model.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, n_outputs)
        The given labels or targets.
    predictions : array-like
        Out-of-fold predictions, as returned by ``cross_val_predict``: ``predict_proba`` for
        classes, or ``predict`` for numeric targets. Rows are in the order of `y`, or aligned
        to it by their pandas index.
    reviewed : Series or dict, default=None
        Confirmed labels or targets of some rows, whether or not they differ from `y`: a Series
        indexed like `y`, or ``{position: label}``. A missing value means "unsure", and is skipped.
    noise : {"any", "random"}, default="any"
        As in `InfluenceExplainer.label_issues`.
    classes : array-like of shape (n_classes,), default=None
        The class of each column of `predictions`, of which `y` may lack some. By default
        they are a frame's column names, or else ``np.unique(y)``.
    annotators : array-like of shape (n,), default=None
        The id of whoever gave each row's label, as in `InfluenceExplainer.label_issues`.

    Returns
    -------
    DataFrame
        The table of `InfluenceExplainer.label_issues`, without the influence columns.

    Raises
    ------
    ValueError
        If the predictions are no better than chance, seem to be in-sample, are only zeros and
        ones, or have their columns in another order.

    See Also
    --------
    InfluenceExplainer.label_issues : Rank the training rows by the probability of a wrong label.
    CleanedModel : Fit an estimator on cleaned labels.
    aggregate_labels : Combine several annotators' votes.

    References
    ----------
    Lipton, Elkan and Naryanaswamy (2014), Optimal thresholding of classifiers to maximize F1
    measure.

    Examples
    --------
    >>> find_label_issues([1.1, 1.9, 3.0, 40.0, 5.1, 6.1], [1, 2, 3, 4, 5, 6]).index[0].item()
    3
    """
    tables.import_optional_dependency("pandas")
    index = get_pandas_index(y, None)
    detector = build_detector_from_predictions(y, predictions, noise, classes)
    column_names = getattr(y, "columns", None)
    report = detector.build_report(
        detector.parse_reviewed_labels(reviewed, index, column_names),
        annotator_ids=parse_annotator_ids(annotators, len(detector.inverse_indices), index),
    )
    warn_if_weak_model(detector.weak_model_message)
    return report.to_frame(index, column_names)


def build_detector_from_predictions(
    y: Data, predictions: Data, noise: NoiseKind, classes: Any
) -> LabelIssueDetector:
    """Validate the arguments of `find_label_issues`, and score each column of `y`."""
    check_noise_kind(noise)
    parsed_predictions = align_predictions_to_labels(
        parse_predictions(y, predictions, classes), y, predictions
    )
    check_predictions_informative(parsed_predictions)
    encoding, labels, prediction_arrays = parsed_predictions
    duplicates = Duplicates.from_row_count(len(labels.original_y))
    has_weight = np.ones(len(labels.original_y), bool)
    if encoding.classes is None:
        pairs = zip(labels.loss_targets, prediction_arrays, strict=True)
        priors = [
            score_targets(targets, predicted[:, 0], has_weight) for targets, predicted in pairs
        ]
        return TargetIssueDetector(encoding, labels, duplicates, priors)
    scorers = [
        ClassLabelScorer.from_logits(
            convert_proba_to_logits(proba), class_indices, has_weight, noise, len(prediction_arrays)
        )
        for proba, class_indices in zip(prediction_arrays, labels.class_indices, strict=True)
    ]
    return ClassIssueDetector(encoding, labels, duplicates, scorers)
