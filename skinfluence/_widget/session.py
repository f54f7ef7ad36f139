"""The state of a review: the decisions, the updated scores, and the next row to show."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from .._cleaning.detector import LabelIssueDetector
from .._cleaning.report import LabelIssueReport
from .._cleaning.review.reviewed_labels import NONPOSITIONAL_INDEX_ATTR, ReviewedLabels
from .._utils import tables
from .._utils.typing import Frame, IndexArray
from .review_log import ReviewDecision, ReviewLog, RowLabel

# Above this many rows, updating the scores takes noticeable time. The next row is then selected by
# the scores before the last decision, so that they can be updated while that row is read.
_MAX_ROWS_WITHOUT_LAG = 10_000
# The scores on screen, those of the next row, and those to which an undo returns.
_CACHED_REPORT_COUNT = 3


class ReviewCounts(NamedTuple):
    n_confirmed: int
    n_corrected: int
    n_skipped: int
    # The expected number of wrong labels among the unreviewed rows.
    expected_remaining_errors: float


class ReviewSession:
    """A review whose state is a function of `decisions`, so that undo and resume are exact.

    `index` is the user's pandas index, or None. `y` supplies only the name or the column names
    of the results.
    """

    # The row to show, or None once all have been seen.
    current_row_index: int | None
    _reviewed_labels: ReviewedLabels
    # Scores updated from the reviewed labels and the existing predictions; fast, as X is not read.
    _report_without_inputs: LabelIssueReport
    # Scores that also use X. Computed on demand, and reset by each decision.
    _report_with_inputs: LabelIssueReport | None

    def __init__(
        self, detector: LabelIssueDetector, index: Any, y: Any, review_log: ReviewLog | None
    ) -> None:
        self.detector = detector
        self.index = index
        self.target_column_names = getattr(y, "columns", None)
        self._target_name = getattr(y, "name", None)
        self._review_log = review_log
        self.decisions = [] if review_log is None else review_log.load_decisions_or_create_file()
        # The rows whose stored targets the model rejects. They are shown again.
        self.rejected_row_indices = [] if review_log is None else review_log.rejected_row_indices

        self._recent_reports: dict[tuple[ReviewDecision, ...], LabelIssueReport] = {}
        initial_report = self._get_report([])
        # Duplicates of a row share its reviewed label, so only the first is shown.
        self._unique_row_indices = np.sort(
            np.unique(detector.inverse_indices, return_index=True)[1]
        )
        self._initial_review_order = self._unique_row_indices[
            np.argsort(initial_report.review_order[self._unique_row_indices])
        ]
        ranks = np.argsort(
            np.lexsort(
                (self._initial_review_order, -initial_report.log_odds[self._initial_review_order])
            )
        )
        # Where `review_order` takes a row ahead of its rank by score, that row was sampled.
        self._is_sampling_iteration = ranks > np.arange(len(ranks))
        self._update_scores_and_advance()

    @property
    def is_saved(self) -> bool:
        return self._review_log is not None

    def record_decision(self, label: RowLabel | None) -> None:
        """Record `label` as the current row's true label, or skip the row if it is None."""
        assert self.current_row_index is not None
        self.record_decisions([ReviewDecision(self.current_row_index, label)])

    def record_decisions(self, decisions: list[ReviewDecision]) -> None:
        # This raises for a label that the model rejects, such as 0 for a gamma regressor.
        self.detector.parse_reviewed_labels(dict(self.decisions + decisions), None)
        for decision in decisions:
            # Write to the log first, so that a failed write leaves the session unchanged.
            if self._review_log is not None:
                self._review_log.append_decision(decision)
            self.decisions.append(decision)
        self._update_scores_and_advance()

    def prepare_next_scores(self) -> None:
        """Compute the scores that will select the row after the next decision, if they lag."""
        self._get_report(self.decisions)

    def get_classes(self) -> list[list[Any] | None]:
        """Return each column's classes, those of y first and then new ones; None if numeric."""
        if self.detector.encoding.classes is None:
            return [None] * len(self.detector.encoding.output_counts)
        labels = [label for _, label in self.decisions if label is not None]
        return [
            list(dict.fromkeys([*classes.tolist(), *(label[column] for label in labels)]))
            for column, classes in enumerate(self.detector.encoding.classes)
        ]

    def undo_last_decision(self) -> None:
        """Undo the last decision, and return to its row."""
        row_index = self.decisions[-1].row_index
        if self._review_log is not None:
            self._review_log.append_undo(row_index)
        self.decisions.pop()
        self._update_scores_and_advance()
        self.current_row_index = row_index

    def get_given_label(self, row_index: int) -> RowLabel:
        return tuple(self.detector.labels.original_y[row_index].tolist())

    def compute_error_probability(self, row_index: int) -> float:
        return float(expit(self._report_without_inputs.log_odds[row_index]))

    def get_suggested_label(self, row_index: int) -> RowLabel:
        """Return the most probable alternative label, or the predicted target."""
        return tuple(self._report_without_inputs.alternative_labels[row_index].tolist())

    def rank_alternative_labels(self, row_index: int, max_count: int) -> list[RowLabel]:
        """Return up to `max_count` alternative labels, most probable first; [] if numeric."""
        classes = self.detector.encoding.classes
        if classes is None:
            return []
        candidates = [self.get_suggested_label(row_index)]
        if len(classes) == 1:
            prior = self.detector.priors[0]
            distinct_index = self.detector.inverse_indices[row_index]
            order = np.argsort(
                prior.log_counts[:, distinct_index] - prior.log_proba[:, distinct_index]
            )
            candidates += [
                (label,) for label in classes[0][prior.classes[order, distinct_index]].tolist()
            ]
        given_label = self.get_given_label(row_index)
        return [label for label in dict.fromkeys(candidates) if label != given_label][:max_count]

    def compute_review_counts(self) -> ReviewCounts:
        reviewed_labels = self._reviewed_labels
        inverse_indices = self.detector.inverse_indices
        n_corrected = int(
            reviewed_labels.compute_correction_mask(self.detector.labels).any(axis=0).sum()
        )
        is_unreviewed = ~np.isin(inverse_indices, inverse_indices[reviewed_labels.row_indices])
        return ReviewCounts(
            n_confirmed=len(reviewed_labels.row_indices) - n_corrected,
            n_corrected=n_corrected,
            n_skipped=len(self.decisions) - len(reviewed_labels.row_indices),
            expected_remaining_errors=float(
                expit(self._report_without_inputs.log_odds[is_unreviewed]).sum()
            ),
        )

    def build_reviewed_labels_table(self) -> Frame:
        pandas = tables.import_optional_dependency("pandas")
        index = tables.get_index_labels(self.index, self._reviewed_labels.row_indices)
        values = self._reviewed_labels.confirmed_labels.original_y.tolist()
        # The reviewed labels were validated as objects, so pandas infers their dtype again.
        dtype = None if values else self.detector.labels.original_y.dtype
        column_names = (
            range(len(self.detector.encoding.output_counts))
            if self.target_column_names is None
            else self.target_column_names
        )
        table = pandas.DataFrame(values, index, column_names, dtype)
        if self.target_column_names is None and table.shape[1] == 1:
            table = table[0].rename(self._target_name)
        if index.tolist() != self._reviewed_labels.row_indices.tolist():
            table.attrs[NONPOSITIONAL_INDEX_ATTR] = True
        return table

    def get_skipped_index(self) -> Any:
        row_indices = [row_index for row_index, label in self.decisions if label is None]
        return tables.get_index_labels(self.index, np.array(row_indices, np.intp))

    def build_issues_table(self) -> Frame:
        if self._report_with_inputs is None:
            self._report_with_inputs = self.detector.build_report(self._reviewed_labels)
        return self._report_with_inputs.to_frame(self.index, self.target_column_names)

    def _update_scores_and_advance(self) -> None:
        self._reviewed_labels = self.detector.parse_reviewed_labels(dict(self.decisions), None)
        is_lagging = len(self.detector.inverse_indices) > _MAX_ROWS_WITHOUT_LAG
        self._report_without_inputs = self._get_report(
            self.decisions[:-1] if is_lagging else self.decisions
        )
        self._report_with_inputs = None
        self.current_row_index = self._select_next_row()

    def _get_report(self, decisions: list[ReviewDecision]) -> LabelIssueReport:
        """Return the scores after `decisions`, without reading X. The latest few are cached."""
        key = tuple(decision for decision in decisions if decision.label is not None)
        report = self._recent_reports.pop(key, None)
        if report is None:
            reviewed_labels = self.detector.parse_reviewed_labels(dict(key), None)
            report = self.detector.build_report(reviewed_labels, use_inputs=False)
        # The dict is in order of use, so its first key is the least recently used.
        self._recent_reports[key] = report
        if len(self._recent_reports) > _CACHED_REPORT_COUNT:
            del self._recent_reports[next(iter(self._recent_reports))]
        return report

    def _select_next_row(self) -> int | None:
        """Return the index of the next row to show, or None if all have been seen.

        A sampling iteration takes its row from the initial review order, if that row is unseen.
        Any other takes the unseen row with the highest current log-odds of a wrong label.
        The updated `review_order` cannot be used: it always starts with the highest-scoring row,
        so the sampled rows, from which the error rate is estimated, would never be shown.
        """
        inverse_indices = self.detector.inverse_indices
        seen_distinct_indices = inverse_indices[[row_index for row_index, _ in self.decisions]]
        unseen_row_indices: IndexArray = self._unique_row_indices[
            ~np.isin(inverse_indices[self._unique_row_indices], seen_distinct_indices)
        ]
        if not len(unseen_row_indices):
            return None
        iteration = len(self._unique_row_indices) - len(unseen_row_indices)
        if (
            self._is_sampling_iteration[iteration]
            and self._initial_review_order[iteration] in unseen_row_indices
        ):
            return int(self._initial_review_order[iteration])
        return int(
            unseen_row_indices[self._report_without_inputs.log_odds[unseen_row_indices].argmax()]
        )
