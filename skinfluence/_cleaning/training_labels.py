"""Derive the labels and weights on which `CleanedModel` trains from a `LabelIssueReport`."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from .._utils.arrays import safe_divide
from .._utils.typing import Array, IndexArray
from .posterior import LabelPosterior
from .report import LabelIssueReport

CleaningStrategy = Literal["weight", "drop", "relabel"]

# A heuristic factor on another class's probability when it is compared with the given label's. A
# wrong relabelling costs more than a missed one, because the errors of the posterior update are
# shared by many similar rows.
_RELABEL_DISCOUNT = 0.7
# A heuristic cap on the factor on a class's weights, so that a few rows cannot dominate the fit.
_MAX_CLASS_FACTOR = 4.0
# A flexible model memorises a wrong row even at a low weight, so the probabilities are raised to
# a power of 1 plus this. It is a heuristic, which gave the best test accuracy and log loss.
_EXTRA_WEIGHT_POWER = 0.5
# The class factors and that power take half their effect at this number of corrections (a
# heuristic). With fewer, the scores depend on the given labels alone, in which a skewed class can
# mimic one-sided errors.
_HALF_STRENGTH_CORRECTIONS = 2
# Smaller weights are set to zero. They change no fit, and linear programs fail on them.
_MIN_WEIGHT = 1e-6


class TrainingLabels(NamedTuple):
    # (n, columns) and (n,). A row of weight zero is dropped.
    labels: Array
    weights: Array


def compute_training_labels(
    report: LabelIssueReport, strategy: CleaningStrategy, sample_weight: Array | None
) -> TrainingLabels:
    """Apply `strategy`. The returned weights are factors on the user's `sample_weight`.

    With s a row's probability of being wrong, an unreviewed row is treated as follows:

    - "relabel" assigns the suggested label if s > 1/2.
    - "drop" sets the weight to 0 if s > 1/2 or, after a review of class labels, if another class is
      more probable than the given one.
    - "weight" uses ``1 − s`` for classes and ``min(1, 2 (1 − s))`` for numeric targets. After a
      review of class labels, it uses `_compute_posterior_weighted_labels`.

    If that would remove a class, its unreviewed rows keep their given labels, with weight 1.
    """
    is_classification = report.reviewed_labels.encoding.classes is not None
    is_reviewed = np.zeros(len(report.given_labels), bool)
    is_reviewed[report.reviewed_labels.row_indices] = True
    has_class_review = is_classification and is_reviewed.any()
    labels = report.labels_after_review
    is_likely_wrong = (report.log_odds > 0) & ~is_reviewed
    weights = np.ones(len(labels))

    if strategy == "relabel":
        labels[is_likely_wrong] = report.suggested_labels[is_likely_wrong]
    elif strategy == "drop":
        is_dropped = (
            _compute_likelier_alternative_mask(report) if has_class_review else is_likely_wrong
        )
        weights[is_dropped & ~is_reviewed] = 0
    elif has_class_review:
        labels, weights = _compute_posterior_weighted_labels(report, sample_weight)
    elif is_classification:
        weights = expit(-report.log_odds)
    else:
        # An extreme target that is probably correct keeps its full weight, or the mean would
        # shrink.
        weights = np.where(is_reviewed, 1, np.minimum(1, 2 * expit(-report.log_odds)))

    weights[weights < _MIN_WEIGHT] = 0

    # Only reviewed labels can remove a class.
    min_weight = 0.0 if has_class_review else 0.5
    for column_index in range(labels.shape[1] if is_classification else 0):
        is_class_removed = (
            ~np.isin(
                report.given_labels[:, column_index], labels[weights > min_weight, column_index]
            )
            & ~is_reviewed
        )
        labels[is_class_removed] = report.given_labels[is_class_removed]
        weights[is_class_removed] = 1
    return TrainingLabels(labels, weights)


def _compute_likelier_alternative_mask(report: LabelIssueReport) -> Array:
    """Return a mask of the rows in which another class is likelier than the given one."""
    masks = [
        posterior.alternative_proba > np.exp(posterior.log_proba[0])
        for posterior in report.posteriors
    ]
    return np.any(masks, axis=0)[report.inverse_indices]


def _compute_posterior_weighted_labels(
    report: LabelIssueReport, sample_weight: Array | None
) -> TrainingLabels:
    """Assign one class to each row, with a power of that class's probability as its weight.

    Each class's weights are then scaled to the class's expected total. That keeps the predicted
    class frequencies unbiased. The mean weight is 1, so the estimator's penalty keeps its strength.
    """
    reviewed_labels = report.reviewed_labels
    user_weights = np.ones(len(report.given_labels)) if sample_weight is None else sample_weight
    row_fractions = user_weights / user_weights.sum()
    class_indices_by_column = []
    weights = np.ones(len(report.given_labels))
    for posterior, true_classes in zip(
        report.posteriors, reviewed_labels.confirmed_labels.class_indices, strict=True
    ):
        class_indices, column_weights = (
            values[report.inverse_indices] for values in _select_classes_and_weights(posterior)
        )
        given_classes = posterior.classes[0, report.inverse_indices[reviewed_labels.row_indices]]
        correction_count = np.sum(true_classes != given_classes)
        strength = correction_count / (correction_count + _HALF_STRENGTH_CORRECTIONS)
        column_weights **= 1 + strength * _EXTRA_WEIGHT_POWER
        class_indices[reviewed_labels.row_indices] = true_classes
        column_weights[reviewed_labels.row_indices] = 1

        expected_frequencies = _estimate_class_frequencies(
            report, posterior, true_classes, row_fractions
        )
        weighted_frequencies = np.bincount(
            class_indices, row_fractions * column_weights, posterior.n_classes
        )
        class_factors = (
            np.minimum(safe_divide(expected_frequencies, weighted_frequencies), _MAX_CLASS_FACTOR)
            ** strength
        )
        weights *= column_weights * class_factors[class_indices]
        class_indices_by_column.append(class_indices)
    return TrainingLabels(
        reviewed_labels.encoding.decode_labels(np.array(class_indices_by_column)),
        weights / (row_fractions @ weights),
    )


def _estimate_class_frequencies(
    report: LabelIssueReport,
    posterior: LabelPosterior,
    true_classes: IndexArray,
    row_fractions: Array,
) -> Array:
    """Estimate the true class frequencies, (C,), shrunk towards those of `labels_after_review`.

    The posterior shifts the frequencies by δ. Under systematic noise, δ is known only from the m
    reviewed rows, with a total variance of about ``v = 2 · error rate / m``. So δ is multiplied by
    ``‖δ‖² / (‖δ‖² + 2 v)``; the 2 allows for a review that is not a uniform sample.
    """
    reviewed_indices = report.reviewed_labels.row_indices
    class_count = posterior.n_classes
    classes_after_review = posterior.classes[0, report.inverse_indices]
    classes_after_review[reviewed_indices] = true_classes
    unreviewed_fractions = row_fractions.copy()
    unreviewed_fractions[reviewed_indices] = 0
    error_mass = np.exp(posterior.log_proba[1:]) * np.bincount(
        report.inverse_indices, unreviewed_fractions
    )
    shift = np.bincount(posterior.classes[1:].ravel(), error_mass.ravel(), class_count)
    shift -= np.bincount(posterior.classes[0], error_mass.sum(axis=0), class_count)
    variance = posterior.systematic_proba * 2 * error_mass.sum() / len(reviewed_indices)
    shift *= safe_divide(shift @ shift, shift @ shift + 2 * variance)
    return np.bincount(classes_after_review, row_fractions, class_count) + shift


def _select_classes_and_weights(posterior: LabelPosterior) -> tuple[IndexArray, Array]:
    """Return each distinct row's class and weight.

    Random errors need no relabelling, since the correctly labelled rows are an unbiased sample. So
    the probability of another class is multiplied by `posterior.systematic_proba`.
    """
    label_weights = np.exp(posterior.log_proba[0])
    alternative_weights = (
        _RELABEL_DISCOUNT * posterior.systematic_proba * posterior.alternative_proba
    )
    class_indices = np.where(
        alternative_weights > label_weights, posterior.alternative_labels, posterior.classes[0]
    )
    return class_indices, np.maximum(label_weights, alternative_weights)
