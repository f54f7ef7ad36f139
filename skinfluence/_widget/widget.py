"""The notebook widget."""

import os
from typing import Any, Self

import numpy as np

from .._cleaning.class_noise.prior import NoiseKind
from .._cleaning.detector import LabelIssueDetector, warn_if_weak_model
from .._cleaning.from_predictions import build_detector_from_predictions
from .._explainer import InfluenceExplainer
from .._explainer.view import ExplainerView
from .._utils import tables
from .._utils.indexing import get_pandas_index
from .._utils.typing import Data, Frame
from . import screen
from .digests import compute_digest
from .reruns import replace_cell_widget
from .review_log import FORMAT_VERSION, ReviewLog
from .row_reader import RowReader
from .session import ReviewSession

_REPLACED_MESSAGE = "This cell has run again, perhaps in another tab. Continue in its new widget."
_UNSAVED_NOTICE = "These labels are lost when the kernel stops. Pass path= to save them to a file."


class ReviewWidget:
    """Review suspect labels in a notebook: one key or click confirms, corrects or skips a row.

    Create it with `from_explainer` or `from_predictions`, and end a cell with it. Each reviewed
    label updates the scores of all other rows, and so the choice of the next one.

    Attributes
    ----------
    reviewed : Series or DataFrame
        The labels reviewed so far.
    issues : DataFrame
        The table of label issues given those labels.
    skipped : Index
        The rows that were skipped.
    widget : ipywidgets.DOMWidget
        What is displayed, to place in a layout of your own.

    See Also
    --------
    CleanedModel : Refit on what the reviewed labels imply.

    Examples
    --------
    >>> review = ReviewWidget.from_predictions([1, 2, 3, 40, 5], [1, 2, 3, 4, 5], list("abcde"))
    >>> len(review.reviewed)
    0
    """

    def __init__(self, session: ReviewSession, rows: RowReader) -> None:
        from .frontend import ReviewFrontend

        self._session = session
        self._row_reader = rows
        # Each screen has its own step, so that a late or repeated message is recognised.
        self._step = 0
        self._is_replaced = False
        self.widget: Any = ReviewFrontend()
        self.widget.on_msg(lambda _widget, message, _buffers: self._handle_message(message))
        # What a later run of the cell needs to keep unsaved decisions: hashes of y and of each row
        # as it was shown, and any earlier widget whose decisions were for other data.
        given_labels = session.detector.labels.original_y.ravel().tolist()
        self._labels_digest = compute_digest(given_labels, FORMAT_VERSION)
        self._shown_row_digests: dict[int, str] = {}
        self._unmatched_review: ReviewWidget | None = None
        previous = replace_cell_widget(self)
        error = "" if previous is None else self._take_over_review(previous)
        if session.rejected_row_indices:
            rejected_row_names = tables.get_index_labels(
                session.index, np.array(session.rejected_row_indices)
            ).tolist()
            error = (
                f"The file's targets for the rows {rejected_row_names} are outside the model's "
                "range, so those rows count as not reviewed."
            )
        self._send_screen(error)

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        X: Data,
        *,
        image_shape: tuple[int, ...] | None = None,
        path: str | os.PathLike[str] | None = None,
        noise: NoiseKind = "any",
    ) -> Self:
        """Review the training labels of a fitted explainer.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer.
        X : array-like, sparse matrix, DataFrame or documents
            What to show of each training row, in training order. It need not be the model's
            input: for example, pass the texts if the model was fitted on their embeddings.
        image_shape : tuple, default=None
            ``(height, width)`` or ``(height, width, channels)``, to show rows as images.
        path : str or path-like, default=None
            A JSON Lines file to which each click is appended. If it exists, the review resumes
            from it. Without one, the reviewed labels are lost when the kernel stops.
        noise : {"any", "random"}, default="any"
            As in `InfluenceExplainer.label_issues`.

        Returns
        -------
        ReviewWidget

        Raises
        ------
        ValueError
            If `X` does not match the training rows, or the file at `path` was made for other data.

        See Also
        --------
        ReviewWidget.from_predictions : Review the labels of any model.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.linear_model import LogisticRegression
        >>> X, y = load_iris(return_X_y=True)
        >>> explainer = InfluenceExplainer(LogisticRegression(max_iter=500)).fit(X, y)
        >>> ReviewWidget.from_explainer(explainer, X)
        <ReviewWidget: 0 confirmed, 0 corrected, 0 skipped>
        """
        _check_optional_dependencies(image_shape)
        view = ExplainerView(explainer)
        row_reader = RowReader(X, view.n_train, view.index, image_shape)
        detector = view.build_issue_detector(noise)
        warn_if_weak_model(detector.weak_model_message)
        return cls._from_detector(detector, row_reader, view.index, view.y, path)

    @classmethod
    def from_predictions(
        cls,
        y: Data,
        predictions: Data,
        X: Data,
        *,
        image_shape: tuple[int, ...] | None = None,
        path: str | os.PathLike[str] | None = None,
        noise: NoiseKind = "any",
        classes: Any = None,
    ) -> Self:
        """Review labels by the out-of-fold predictions of any model.

        Parameters
        ----------
        y : array-like of shape (n,) or (n, n_outputs)
            The given labels or targets.
        predictions : array-like
            As in `find_label_issues`: probabilities for classes, or predicted targets.
        X : array-like, sparse matrix, DataFrame or documents
            What to show of each row, in the order of `y`.
        image_shape, path, noise
            As in `from_explainer`.
        classes : array-like of shape (n_classes,), default=None
            As in `find_label_issues`.

        Returns
        -------
        ReviewWidget

        See Also
        --------
        ReviewWidget.from_explainer : Review the labels of a fitted explainer.

        Examples
        --------
        >>> weights = [1.1, 1.9, 3.0, 40.0, 5.1, 6.1]
        >>> review = ReviewWidget.from_predictions(weights, [1, 2, 3, 4, 5, 6], list("abcdef"))
        >>> review
        <ReviewWidget: 0 confirmed, 0 corrected, 0 skipped>
        """
        _check_optional_dependencies(image_shape)
        detector = build_detector_from_predictions(y, predictions, noise, classes)
        index = get_pandas_index(y, X)
        row_reader = RowReader(X, len(detector.inverse_indices), index, image_shape)
        warn_if_weak_model(detector.weak_model_message)
        return cls._from_detector(detector, row_reader, index, y, path)

    @classmethod
    def _from_detector(
        cls,
        detector: LabelIssueDetector,
        row_reader: RowReader,
        index: Any,
        y: Data,
        path: str | os.PathLike[str] | None,
    ) -> Self:
        # Fail before the review starts: `label_issues` would reject the reviewed labels after it.
        if index is not None and not index.is_unique:
            raise ValueError(
                "The index of X and y has repeated labels, so it cannot identify a reviewed row. "
                "Call reset_index(drop=True) on X and y first."
            )
        review_log = (
            None
            if path is None
            else ReviewLog(path, detector.encoding, detector.labels, row_reader)
        )
        return cls(ReviewSession(detector, index, y, review_log), row_reader)

    @property
    def reviewed(self) -> Frame:
        """The true labels of the rows reviewed so far, indexed like y, in the order of review.

        A Series, or a DataFrame if `y` is one or has several columns. Pass it as ``reviewed=``
        to `label_issues`, `find_label_issues` or `CleanedModel.fit`.
        """
        return self._session.build_reviewed_labels_table()

    @property
    def issues(self) -> Frame:
        """The table that `label_issues` or `find_label_issues` returns for `reviewed`.

        With an explainer, the first access after a click also uses the rows' inputs, as
        `label_issues` does.
        """
        return self._session.build_issues_table()

    @property
    def skipped(self) -> Any:
        """The index of the rows that were skipped."""
        return self._session.get_skipped_index()

    def __repr__(self) -> str:
        return f"<ReviewWidget: {self._format_review_counts()}>"

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(**kwargs)[0], "text/plain": repr(self)}

    def _take_over_review(self, previous: "ReviewWidget") -> str:
        """Disable the widget of the cell's last run, and keep its unsaved labels if they apply.

        Return the error to show, or "".
        """
        previous._is_replaced = True
        previous.widget.screen = previous.widget.screen | {
            "isReplaced": True,
            "error": _REPLACED_MESSAGE,
        }
        if not previous._session.decisions:
            previous = previous._unmatched_review or previous
        decisions = previous._session.decisions
        if previous._session.is_saved or not decisions:
            return ""
        row_digests = {row: previous._shown_row_digests[row] for row, _ in decisions}
        try:
            if self._labels_digest != previous._labels_digest or any(
                self._row_reader.compute_row_digest(row, FORMAT_VERSION) != digest
                for row, digest in row_digests.items()
            ):
                raise ValueError("X or y has changed")
            if self._session.decisions:
                raise ValueError("the file holds another review")
            self._session.record_decisions(decisions)
        except (OSError, ValueError) as error:
            self._unmatched_review = previous
            return (
                f"The {len(decisions)} unsaved decisions of this cell's earlier run are not "
                f"applied: {error}. To keep them, restore it and run it before any new decision."
            )
        self._shown_row_digests = row_digests
        return ""

    def _handle_message(self, message: dict[str, Any]) -> None:
        session = self._session
        if self._is_replaced:
            return self._send_screen(_REPLACED_MESSAGE)
        if message["step"] != self._step or message["position"] != session.current_row_index:
            return self._send_screen("Not saved: that input was for a row that is no longer shown.")
        try:
            if message["action"] == "undo":
                session.undo_last_decision()
            elif message["action"] == "skip":
                session.record_decision(None)
            else:
                session.record_decision(screen.parse_label(session, message["values"]))
        except (OSError, ValueError) as error:
            # An exception in a callback would reach only Jupyter's log.
            return self._send_screen(f"Not saved: {error}")
        self._send_screen()
        # The reviewer reads the new row meanwhile.
        session.prepare_next_scores()

    def _send_screen(self, error: str = "") -> None:
        session = self._session
        error_count = round(session.compute_review_counts().expected_remaining_errors)
        estimate = (
            f"about {error_count:,} wrong {'row' if error_count == 1 else 'rows'} likely left"
        )
        self._step += 1
        if (row_index := session.current_row_index) is not None:
            digest = self._row_reader.compute_row_digest(row_index, FORMAT_VERSION)
            self._shown_row_digests[row_index] = digest
        self.widget.columns = screen.describe_columns(session)
        self.widget.screen = {
            **screen.describe_row(session, self._row_reader),
            "step": self._step,
            "position": session.current_row_index,
            "canUndo": bool(session.decisions),
            "isReplaced": self._is_replaced,
            "error": error,
            "status": f"{self._format_review_counts()} · {estimate}",
            "notice": "" if session.is_saved else _UNSAVED_NOTICE,
        }

    def _format_review_counts(self) -> str:
        counts = self._session.compute_review_counts()
        return (
            f"{counts.n_confirmed} confirmed, {counts.n_corrected} corrected, "
            f"{counts.n_skipped} skipped"
        )


def _check_optional_dependencies(image_shape: tuple[int, ...] | None) -> None:
    """Raise before any computation if an optional dependency of the widget is missing."""
    tables.import_optional_dependency("anywidget")
    tables.import_optional_dependency("pandas")
    if image_shape is not None:
        tables.import_optional_dependency("matplotlib")
