"""Detectors hold the posterior of every label in y, and update it from reviewed labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._sklearn.target_encoding import EncodedTargets, TargetEncoding
from .._utils.indexing import align_columns
from .._utils.typing import Array, IndexArray, Matrix
from .._utils.warning_filters import warn_at_user_call
from .annotator_effects import AnnotatorEffectModel, AnnotatorIds
from .class_noise.kernel import RBFKernel
from .class_noise.prior import compute_model_gain_and_pseudo_r2
from .class_noise.scorer import ClassLabelScorer
from .duplicates import Duplicates
from .posterior import LabelPosterior
from .report import LabelIssueReport
from .review.error_rate import estimate_corrections_only_proba, fit_gross_error_rate
from .review.model_averaging import average_noise_hypotheses
from .review.reviewed_labels import AMBIGUOUS_KEYS_MESSAGE, ReviewedLabels, validate_reviewed_labels

# Ambiguous dict keys are read as positions only if that makes the reviewed labels this many times
# more likely than reading them as index labels (a heuristic).
_MIN_POSITIONAL_LIKELIHOOD_RATIO = 100
# Added to the probability of each reviewed label in that comparison, since reviewers make errors.
_MIN_REVIEWED_LABEL_PROBA = 1e-3
# Below this pseudo-R², the model contradicts so few labels that most errors go unflagged.
_MIN_PSEUDO_R2 = 0.1


@dataclass(frozen=True, eq=False)
class LabelIssueDetector(ABC):
    encoding: TargetEncoding
    labels: EncodedTargets
    duplicates: Duplicates

    @property
    def inverse_indices(self) -> IndexArray:
        """Each row's index among the distinct rows, which are those that were scored."""
        return self.duplicates.inverse_indices

    @property
    @abstractmethod
    def priors(self) -> list[LabelPosterior]:
        """The posterior of each column of y before any review."""

    @property
    def weak_model_message(self) -> str | None:
        """The warning text if the model is too weak to detect most errors; otherwise None."""
        return None

    @property
    def _allows_input_dependence(self) -> bool:
        """Whether errors may depend on the input before a review, as under ``noise="any"``."""
        return False

    @abstractmethod
    def _compute_shifted_priors(self, annotator_shifts: Array) -> list[LabelPosterior]:
        """Compute `priors` with `annotator_shifts`, (columns, distinct rows), in the log-odds."""

    @abstractmethod
    def _update_posteriors(
        self,
        distinct_row_indices: IndexArray,
        true_classes_by_column: IndexArray,
        encoding: TargetEncoding,
        use_inputs: bool,
        annotator_shifts: Array,
    ) -> list[LabelPosterior]:
        """Return each column's posterior, given the true classes of m distinct rows.

        `distinct_row_indices` is (m,), and `true_classes_by_column` is (columns, m).
        `annotator_shifts`, (columns, m), is what the annotators added to those rows' log-odds.
        """

    def parse_reviewed_labels(
        self, reviewed: Any, index: Any, column_names: Any = None
    ) -> ReviewedLabels:
        """Validate `reviewed` against y's `index` and `column_names`, each of which may be None."""
        reviewed_labels = validate_reviewed_labels(
            align_columns(reviewed, column_names, "reviewed"), self.encoding, self.labels, index
        )
        if reviewed_labels.label_based_row_indices is not None:
            by_index_label = reviewed_labels._replace(
                row_indices=reviewed_labels.label_based_row_indices
            )
            position_log_likelihood = self._compute_review_log_likelihood(reviewed_labels)
            label_log_likelihood = self._compute_review_log_likelihood(by_index_label)
            log_likelihood_ratio = position_log_likelihood - label_log_likelihood
            if log_likelihood_ratio < np.log(_MIN_POSITIONAL_LIKELIHOOD_RATIO):
                raise ValueError(AMBIGUOUS_KEYS_MESSAGE)
        return reviewed_labels

    def build_report(
        self,
        reviewed_labels: ReviewedLabels,
        use_inputs: bool = True,
        annotator_ids: AnnotatorIds | None = None,
    ) -> LabelIssueReport:
        """Update the posteriors from `reviewed_labels`, and return the report.

        ``use_inputs=False`` is faster: the update then uses the predictions only, and not X.
        """
        effect_model = (
            None
            if annotator_ids is None
            else AnnotatorEffectModel.from_ids(annotator_ids, self.inverse_indices)
        )
        priors = self.priors
        annotator_shifts = np.zeros((len(priors), len(self.duplicates.first_row_indices)))
        if effect_model is not None:
            annotator_shifts = np.array(
                [
                    effect_model.estimate_shifts(prior, self._allows_input_dependence)
                    for prior in priors
                ]
            )
            priors = self._compute_shifted_priors(annotator_shifts)
        posteriors = priors
        if len(reviewed_labels.row_indices):
            # Copies are one observation.
            distinct_indices, first_indices = np.unique(
                self.inverse_indices[reviewed_labels.row_indices], return_index=True
            )
            true_classes = reviewed_labels.get_true_class_indices(self.labels)[:, first_indices]
            posteriors = self._update_posteriors(
                distinct_indices,
                true_classes,
                reviewed_labels.encoding,
                use_inputs,
                annotator_shifts[:, distinct_indices],
            )
            if effect_model is not None:
                is_corrected = reviewed_labels.compute_correction_mask(self.labels)
                posteriors = self._adjust_reviewed_posteriors(
                    effect_model,
                    posteriors,
                    priors,
                    distinct_indices,
                    is_corrected[:, first_indices],
                )
            reviewed_labels = reviewed_labels.extend_to_copies(self._get_copy_ids(reviewed_labels))
        return LabelIssueReport.from_posteriors(
            posteriors, self.labels, reviewed_labels, self.inverse_indices, priors
        )

    def _adjust_reviewed_posteriors(
        self,
        effect_model: AnnotatorEffectModel,
        posteriors: list[LabelPosterior],
        adjusted_priors: list[LabelPosterior],
        distinct_row_indices: IndexArray,
        is_corrected: Array,
    ) -> list[LabelPosterior]:
        """Apply the annotators' effects to the `posteriors` after a review.

        `is_corrected`, (columns, m), refers to the reviewed `distinct_row_indices`, (m,). In a
        column without corrections, no score may exceed that in `adjusted_priors`.
        """
        adjusted_posteriors = []
        for posterior, prior, is_wrong in zip(
            posteriors, adjusted_priors, is_corrected, strict=True
        ):
            reviewed_scores = np.full(posterior.classes.shape[1], np.nan)
            reviewed_scores[distinct_row_indices] = is_wrong
            shifts = effect_model.estimate_shifts(
                posterior, self._allows_input_dependence, reviewed_scores
            )
            adjusted = posterior.shift_log_odds(shifts)
            adjusted_posteriors.append(adjusted if is_wrong.any() else adjusted.cap_scores(prior))
        return adjusted_posteriors

    def _get_copy_ids(self, reviewed_labels: ReviewedLabels) -> IndexArray:
        """Return an id per row, (n,), which is equal among rows that share a reviewed label."""
        return self.duplicates.copy_ids

    def _compute_review_log_likelihood(self, reviewed_labels: ReviewedLabels) -> float:
        """Compute the log probability of `reviewed_labels` under the `priors`."""
        distinct_indices = self.inverse_indices[reviewed_labels.row_indices]
        log_likelihood = 0.0
        for prior, true_classes in zip(
            self.priors, reviewed_labels.get_true_class_indices(self.labels), strict=True
        ):
            is_true = prior.classes[:, distinct_indices] == true_classes
            proba = np.exp(
                prior.log_proba[:, distinct_indices] - prior.log_counts[:, distinct_indices]
            )
            log_likelihood += np.log(
                (proba * is_true).sum(axis=0) + _MIN_REVIEWED_LABEL_PROBA
            ).sum()
        return log_likelihood


@dataclass(frozen=True, eq=False)
class ClassIssueDetector(LabelIssueDetector):
    """The detector for class labels, with one scorer per column of y."""

    scorers: list[ClassLabelScorer]
    # Returns the distinct rows' numeric inputs, or None if they are unknown.
    get_inputs: Callable[[], Matrix | None] = lambda: None

    @property
    def priors(self) -> list[LabelPosterior]:
        return [scorer.prior for scorer in self.scorers]

    @property
    def _allows_input_dependence(self) -> bool:
        return self.scorers[0].noise == "any"

    def _compute_shifted_priors(self, annotator_shifts: Array) -> list[LabelPosterior]:
        pairs = zip(self.scorers, annotator_shifts, strict=True)
        return [scorer.compute_prior(shifts) for scorer, shifts in pairs]

    @property
    def weak_model_message(self) -> str | None:
        pseudo_r2 = np.array(
            [compute_model_gain_and_pseudo_r2(scorer.noise_fit)[1] for scorer in self.scorers]
        )
        class_indices = self.labels.class_indices
        has_one_class = class_indices.min(axis=1) == class_indices.max(axis=1)
        weak_columns = np.flatnonzero((pseudo_r2 < _MIN_PSEUDO_R2) & ~has_one_class)
        if not len(weak_columns):
            return None
        subject = "y" if len(self.scorers) == 1 else f"the columns {weak_columns.tolist()} of y"
        return (
            f"The model barely predicts {subject}: its pseudo-R² is "
            f"{pseudo_r2[weak_columns].max():.3f}, below {_MIN_PSEUDO_R2}. It cannot contradict "
            "most wrong labels, so few flags do not show that the labels are correct. Review "
            "a sample in review_order to estimate the error rate, or use better features."
        )

    def _update_posteriors(
        self,
        distinct_row_indices: IndexArray,
        true_classes_by_column: IndexArray,
        encoding: TargetEncoding,
        use_inputs: bool,
        annotator_shifts: Array,
    ) -> list[LabelPosterior]:
        assert encoding.classes is not None

        def get_input_kernel() -> RBFKernel | None:
            return self._input_kernel if use_inputs else None

        return [
            scorer.update_posterior(
                distinct_row_indices, true_classes, len(classes), get_input_kernel, shifts
            )
            for scorer, true_classes, classes, shifts in zip(
                self.scorers,
                true_classes_by_column,
                encoding.classes,
                annotator_shifts,
                strict=True,
            )
        ]

    @cached_property
    def _input_kernel(self) -> RBFKernel | None:
        inputs = self.get_inputs()
        return None if inputs is None else RBFKernel(inputs)

    def _get_copy_ids(self, reviewed_labels: ReviewedLabels) -> IndexArray:
        _, _, copy_ids, input_ids = self.duplicates
        if self.scorers[0].noise == "random":
            return copy_ids
        # One input has one true class, so a correction also reaches copies with another label. A
        # confirmation does not, because it must never add a flag.
        corrected_indices = reviewed_labels.row_indices[
            reviewed_labels.compute_correction_mask(self.labels).any(axis=0)
        ]
        is_corrected = np.isin(input_ids, input_ids[corrected_indices])
        return np.where(is_corrected, len(copy_ids) + input_ids, copy_ids)


@dataclass(frozen=True, eq=False)
class TargetIssueDetector(LabelIssueDetector):
    """The detector for numeric targets."""

    initial_posteriors: list[LabelPosterior]
    # Refits and rescores, given a weight for each reviewed row and NaN for the others. None if the
    # model cannot be refitted.
    rescore_targets: Callable[[Array], list[LabelPosterior]] | None = None

    @property
    def priors(self) -> list[LabelPosterior]:
        return self.initial_posteriors

    def _compute_shifted_priors(self, annotator_shifts: Array) -> list[LabelPosterior]:
        pairs = zip(self.initial_posteriors, annotator_shifts, strict=True)
        return [prior.shift_log_odds(shifts) for prior, shifts in pairs]

    def _update_posteriors(
        self,
        distinct_row_indices: IndexArray,
        true_classes_by_column: IndexArray,
        encoding: TargetEncoding,
        use_inputs: bool,
        annotator_shifts: Array,
    ) -> list[LabelPosterior]:
        """Refit without the corrected rows if possible, then shift each column's log-odds.

        If no target of a column was corrected, none of its scores may increase.
        """
        rescored_priors = self.initial_posteriors
        if use_inputs and self.rescore_targets is not None:
            reviewed_weights = np.full(self.inverse_indices.max() + 1, np.nan)
            reviewed_weights[distinct_row_indices] = ~true_classes_by_column.any(axis=0)
            rescored_priors = self.rescore_targets(reviewed_weights)
        posteriors = []
        for prior, rescored_prior, true_classes in zip(
            self.initial_posteriors, rescored_priors, true_classes_by_column, strict=True
        ):
            is_wrong = true_classes > 0
            hypothesis = fit_gross_error_rate(rescored_prior, distinct_row_indices, is_wrong)
            corrections_only_proba = estimate_corrections_only_proba(
                rescored_prior, distinct_row_indices, is_wrong
            )
            posterior = average_noise_hypotheses(
                rescored_prior, [hypothesis], corrections_only_proba
            )
            posteriors.append(posterior if is_wrong.any() else posterior.cap_scores(prior))
        return posteriors


def warn_if_weak_model(message: str | None) -> None:
    """Warn with a detector's `weak_model_message`, attributed to the public method's caller."""
    if message is not None:
        warn_at_user_call(
            message,
            UserWarning,
        )
