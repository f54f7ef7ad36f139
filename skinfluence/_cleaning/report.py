"""Combine the posteriors of the columns of y into the table of label issues."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from .._sklearn.target_encoding import EncodedTargets
from .._utils import tables
from .._utils.typing import Array, Frame, IndexArray
from .posterior import LabelPosterior, compute_logsumexp
from .review.review_order import compute_review_order
from .review.reviewed_labels import ReviewedLabels

# After a review, no row with a score below this is flagged, however low the error rate is.
_MIN_FLAGGED_SCORE = 0.05
# After a review, another class is suggested only above this probability (a heuristic). The update
# is shared by many similar rows, so its errors would bias the class frequencies.
_MIN_SUGGESTED_PROBA = 0.6


@dataclass(frozen=True, eq=False)
class LabelIssueReport:
    """The per-row results, in training order. Labels are (n, columns); scores and flags (n,)."""

    given_labels: Array
    suggested_labels: Array
    alternative_labels: Array
    # The log-odds that any label of a row is wrong; infinite if it was reviewed.
    log_odds: Array
    is_issue: Array
    review_order: IndexArray
    # The index of the column of y that is most likely wrong.
    suspect_column_indices: IndexArray
    # The inputs of the arrays above. Row i is row ``inverse_indices[i]`` of each posterior.
    posteriors: list[LabelPosterior]
    inverse_indices: IndexArray
    reviewed_labels: ReviewedLabels

    @classmethod
    def from_posteriors(
        cls,
        posteriors: list[LabelPosterior],
        labels: EncodedTargets,
        reviewed_labels: ReviewedLabels,
        inverse_indices: IndexArray,
        priors: list[LabelPosterior],
    ) -> "LabelIssueReport":
        """Combine one posterior per column of y. `priors` are the posteriors before the review.

        Reviewed rows get log-odds of ±∞, and their reviewed labels as suggestions. A row is flagged
        if its log-odds exceed `flag_log_odds` before or after the review. After a review, its score
        must also exceed `_compute_f1_threshold`.
        """
        reviewed_indices = reviewed_labels.row_indices
        encoding = reviewed_labels.encoding
        is_corrected = reviewed_labels.compute_correction_mask(labels)
        column_log_odds = np.array([posterior.log_odds for posterior in posteriors])
        column_log_odds = column_log_odds[:, inverse_indices]
        column_log_odds[:, reviewed_indices] = np.where(is_corrected, np.inf, -np.inf)
        log_odds = compute_union_log_odds(column_log_odds)
        suspect_columns = column_log_odds.argmax(axis=0)
        column_alternatives = np.array([posterior.alternative_labels for posterior in posteriors])
        column_alternatives = column_alternatives[:, inverse_indices]

        if encoding.classes is None:
            alternative = column_alternatives.T
            suggested = alternative.copy()
            suggested[reviewed_indices] = reviewed_labels.confirmed_labels.original_y
        else:
            column_alternatives[:, reviewed_indices] = np.where(
                is_corrected,
                reviewed_labels.confirmed_labels.class_indices,
                column_alternatives[:, reviewed_indices],
            )
            is_suspect = suspect_columns == np.arange(len(posteriors))[:, None]
            if len(reviewed_indices):
                is_changed = np.array(
                    [posterior.alternative_proba > _MIN_SUGGESTED_PROBA for posterior in posteriors]
                )
                is_changed = is_changed[:, inverse_indices]
                is_changed[:, reviewed_indices] = is_corrected
            else:
                is_changed = (column_log_odds > 0) | (is_suspect & (log_odds > 0))
            suggested = encoding.decode_labels(
                np.where(is_changed, column_alternatives, labels.class_indices)
            )
            alternative = encoding.decode_labels(
                np.where(is_suspect, column_alternatives, labels.class_indices)
            )

        column_prior_log_odds = np.array([prior.log_odds for prior in priors])
        prior_log_odds = compute_union_log_odds(column_prior_log_odds)[inverse_indices]
        is_issue = np.maximum(prior_log_odds, log_odds) > priors[0].flag_log_odds
        if len(reviewed_indices):
            is_issue &= expit(log_odds) > _compute_f1_threshold(expit(log_odds))

        is_first_copy = np.zeros(len(inverse_indices), bool)
        is_first_copy[np.unique(inverse_indices, return_index=True)[1]] = True
        review_order = compute_review_order(
            log_odds, is_pending=is_first_copy & np.isfinite(log_odds)
        )
        return cls(
            given_labels=labels.original_y,
            suggested_labels=suggested,
            alternative_labels=alternative,
            log_odds=log_odds,
            is_issue=is_issue,
            review_order=review_order,
            suspect_column_indices=suspect_columns,
            posteriors=posteriors,
            inverse_indices=inverse_indices,
            reviewed_labels=reviewed_labels,
        )

    @property
    def labels_after_review(self) -> Array:
        """The given labels, with those of reviewed rows replaced by the reviewed labels."""
        is_reviewed = np.isin(np.arange(len(self.given_labels)), self.reviewed_labels.row_indices)
        return np.where(is_reviewed[:, None], self.suggested_labels, self.given_labels)

    def to_frame(self, index: Any, column_names: Any, **extra_columns: Array) -> Frame:
        """Return the table, sorted by descending score. `column_names` are y's, or None."""
        columns = {
            "label": tables.to_table_column(self.given_labels),
            "suggested": tables.to_table_column(self.suggested_labels),
            "alternative": tables.to_table_column(self.alternative_labels),
        }
        if self.given_labels.shape[1] > 1:
            columns["suspect_label"] = tables.get_index_labels(
                column_names, self.suspect_column_indices
            ).to_flat_index()
        return tables.build_ranked_table(
            index,
            np.argsort(-self.log_odds, kind="stable"),
            **columns,
            score=expit(self.log_odds),
            is_issue=self.is_issue,
            review_order=self.review_order,
            **extra_columns,
        )


def _compute_f1_threshold(scores: Array) -> float:
    """Return the score above which a flag raises the expected F1: half of its maximum.

    Flagging the k highest `scores` s has the expected F1 ``2 Σ_{i ≤ k} s_i / (Σ_i s_i + k)``. If
    errors are rare, useful flags can each have a score below 1/2, and a review that shows this
    should not remove them. The rule is from Lipton, Elkan and Naryanaswamy (2014).
    """
    expected_true_positives = np.cumsum(np.sort(scores)[::-1])
    expected_f1 = (
        2 * expected_true_positives / (expected_true_positives[-1] + np.arange(1, len(scores) + 1))
    )
    return max(expected_f1.max() / 2, _MIN_FLAGGED_SCORE)


def compute_union_log_odds(log_odds: Array) -> Array:
    """Compute the log-odds of the union of independent events: (events, n) to (n,)."""
    if len(log_odds) == 1:
        return log_odds[0]
    # P(union) = Σ_j p_j Π_{i < j} (1 − p_i), which avoids the cancellation in 1 − Π (1 − p_i).
    log_none_through = np.cumsum(log_expit(-log_odds), axis=0)
    log_none_before = np.vstack([np.zeros((1, log_odds.shape[1])), log_none_through[:-1]])
    return compute_logsumexp(log_expit(log_odds) + log_none_before) - log_none_through[-1]
