"""The Display of the most influential training rows."""

import sys
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_scalar

from .._explainer import InfluenceExplainer
from .._explainer.view import ExplainerView
from .._utils.arrays import to_dense
from .._utils.indexing import get_pandas_index
from .._utils.tables import import_optional_dependency, to_table_column
from .._utils.typing import Array, Data, IndexArray
from ._base import (
    HARMFUL_COLOR,
    HELPFUL_COLOR,
    PLAIN_TEXT_KWARGS,
    BaseDisplay,
    build_view_for_plotting,
    draw_labeled_bars,
    draw_thumbnail_grid,
    format_truncated_label,
    reshape_to_images,
)

# Maximum characters of a document excerpt beside its bar, and of one line of a title.
_MAX_LINE_LENGTH = 50
# Maximum characters of one line of a thumbnail's caption.
_MAX_CAPTION_LENGTH = 17
# Test images fill one column beside the two rows of thumbnails.
_MAX_TEST_IMAGES = 2


class InfluenceDisplay(BaseDisplay):
    """The most helpful and most harmful training rows, as bars or thumbnails.

    Parameters
    ----------
    rows : ndarray of shape (m,)
        Positions of the rows, from most helpful to most harmful.
    changes : ndarray of shape (m,)
        Change in the mean test loss if each is dropped.
    names : list of str
        A caption for each.
    images : ndarray of shape (m, height, width) or (m, height, width, 3), default=None
        If given, thumbnails replace the bars.
    test_images : ndarray of shape (t, height, width) or (t, height, width, 3), default=None
        Test rows to show beside the thumbnails.
    test_names : list of str, default=None
        A caption for each of those.
    title : str, default=""
    quantity : str, default=None
        The prediction that `changes` refer to, if they are not changes in loss.

    Attributes
    ----------
    bars_ : BarContainer or None
    images_, test_images_ : list of AxesImage, or None
    ax_, figure_ : Axes, Figure

    See Also
    --------
    InfluenceExplainer.top_influences : List the most influential training rows.
    FeatureInfluenceDisplay : Plot the influence of one row's features.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from skinfluence import InfluenceDisplay
    >>> rows, changes = np.array([3, 4]), np.array([13.5, -16.0])
    >>> display = InfluenceDisplay(rows=rows, changes=changes, names=["a", "b"]).plot()
    >>> len(display.bars_)
    2
    >>> plt.close(display.figure_)
    """

    def __init__(
        self,
        *,
        rows: Array,
        changes: Array,
        names: list[str],
        images: Array | None = None,
        test_images: Array | None = None,
        test_names: list[str] | None = None,
        title: str = "",
        quantity: str | None = None,
    ) -> None:
        self.quantity = quantity
        self.rows, self.changes, self.names, self.images = rows, changes, names, images
        self.test_images = test_images
        self.test_names = test_names
        self.title = title

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        X: Data,
        y: Data = None,
        *,
        k: int = 5,
        image_shape: tuple[int, ...] | None = None,
        X_train: Data = None,
        test_images: Data = None,
        texts: Data = None,
        sample_weight: Data = None,
        ax: Any = None,
    ) -> Self:
        """Plot the training rows that most change the mean loss on some test rows.

        The values are those of ``top_influences``, and as accurate.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer.
        X : array-like
            One or more test rows.
        y : array-like, default=None
            Their labels. Without them, `X` must be one row, and the plot shows the changes in
            its prediction: in its probability, if the estimator has ``predict_proba``.
        k : int, default=5
            How many helpful rows to show, and how many harmful ones. Without `y`, the 2 k rows
            with the largest changes are shown.
        image_shape : tuple of int, default=None
            Show the rows as images of this shape, beside the test row, or the first two.
        X_train : array-like, default=None
            The training rows to take images from. A frame is matched on their index. By
            default they are the rows that `fit` was given, if those match `image_shape`,
            or else the final model's inputs.
        test_images : array-like, default=None
            An image for each test row, for when `X` holds something else, such as
            embeddings. By default `X` is shown, if its rows match `image_shape`.
        texts : array-like of shape (n_train,), default=None
            A text for each training row, such as its document, whose start is shown
            beside the row's name. A Series is matched on the training rows' index.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.
        ax : matplotlib Axes, default=None

        Returns
        -------
        InfluenceDisplay

        See Also
        --------
        InfluenceExplainer.top_influences : List the most influential training rows.

        Examples
        --------
        >>> import matplotlib.pyplot as plt
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceDisplay, InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> display = InfluenceDisplay.from_explainer(explainer, [[5]], [5], k=1)
        >>> display.rows.tolist()  # the most helpful row, then the most harmful
        [3, 4]
        >>> plt.close(display.figure_)
        """
        view = build_view_for_plotting(explainer)
        check_scalar(k, "k", Integral, min_val=1)
        if test_images is not None and image_shape is None:
            raise ValueError("test_images needs image_shape.")
        if texts is not None:
            if isinstance(texts, str) or getattr(texts, "ndim", 1) != 1:
                raise ValueError(
                    "texts must be a list or one column, with a text for each training row."
                )
            texts = list(view.select_training_rows(texts, np.arange(view.n_train), "texts"))
        quantity = None
        if y is None:
            table, quantity = view.explain_single_prediction(X, 2 * k)
            table = table.sort_values("change_if_removed", ascending=False)
        else:
            helpful, harmful = (
                explainer.top_influences(
                    X, y, k=k, reduce="mean", kind=kind, sample_weight=sample_weight
                )
                for kind in ("helpful", "harmful")
            )
            table = import_optional_dependency("pandas").concat([helpful, harmful[::-1]])
        row_indices, changes = table["position"].to_numpy(), table["change_if_removed"].to_numpy()
        names = _format_row_captions(
            table["train"], table["label"], is_for_thumbnails=image_shape is not None
        )
        if texts is not None:
            max_text_length = _MAX_LINE_LENGTH if image_shape is None else _MAX_CAPTION_LENGTH
            names = [
                f"{name}\n{format_truncated_label(texts[i], max_text_length)}"
                for name, i in zip(names, row_indices, strict=True)
            ]
        images = shown_test_images = test_names = None
        if image_shape is not None:
            images = _get_training_images(view, X_train, row_indices, image_shape)
            shown_test_images, test_names = _get_test_images_and_captions(
                X, y, test_images, image_shape
            )
        return cls(
            rows=row_indices,
            changes=changes,
            names=names,
            images=images,
            test_images=shown_test_images,
            test_names=test_names,
            title=_format_test_set_title(explainer, X, y, sample_weight is not None),
            quantity=quantity,
        ).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        self.bars_ = None
        self.images_: list[Any] | None = None
        self.test_images_: list[Any] | None = None
        helpful_mask = self.changes > 0
        if self.images is None:
            colors = [HELPFUL_COLOR if is_helpful else HARMFUL_COLOR for is_helpful in helpful_mask]
            self.bars_ = draw_labeled_bars(ax, self.changes, self.names, colors)
            legend = "\n(negative: harmful, positive: helpful)" if self.quantity is None else ""
            ax.set_xlabel(
                f"Change in {self._format_quantity()} if dropped{legend}", **PLAIN_TEXT_KWARGS
            )
            ax.set_ylabel("Training row: label")
            ax.set_title(self.title, fontsize=11, **PLAIN_TEXT_KWARGS)
            if self._count_caption_lines() > 1:
                ax.tick_params(axis="y", labelsize=8)
            return
        self._draw_images(ax, self.images)

    def _draw_images(self, ax: Any, images: Array) -> None:
        """Draw one row of helpful and one of harmful thumbnails, with any test images at the left.

        Each row starts with its largest absolute change in loss.
        """
        left = 0.0
        if self.test_images is not None:
            # A column for the test images, and a gap for the "helpful" and "harmful" labels.
            column_width = 1 / (self._count_thumbnail_columns() + 1.4)
            left = 1.4 * column_width
            names = self.test_names or ["test"] * len(self.test_images)
            thumbnail_rows = [
                [pair]
                for pair in zip(_rescale_to_unit_interval(self.test_images), names, strict=True)
            ]
            bounds = (
                (0, 0.25, column_width, 0.5)
                if len(thumbnail_rows) == 1
                else (0, 0, column_width, 1)
            )
            self.test_images_ = draw_thumbnail_grid(ax, thumbnail_rows, bounds, cmap="gray_r")

        images = _rescale_to_unit_interval(images)
        helpful_mask = self.changes > 0
        thumbnail_rows = [
            [(images[i], f"{self.names[i]}\n{self.changes[i]:+.2g}") for i in image_indices]
            for image_indices in (np.flatnonzero(helpful_mask), np.flatnonzero(~helpful_mask)[::-1])
        ]
        self.images_ = draw_thumbnail_grid(
            ax, thumbnail_rows, (left, 0, 1 - left, 1), cmap="gray_r"
        )
        style = {"rotation": 90, "ha": "right", "va": "center", "transform": ax.transAxes}
        headings = ("helpful", "harmful") if self.quantity is None else ("rises", "falls")
        ax.text(left, 0.69, headings[0], color=HELPFUL_COLOR, **style)
        ax.text(left, 0.19, headings[1], color=HARMFUL_COLOR, **style)
        caption_legend = f"Training row: label, and change in {self._format_quantity()} if dropped"
        ax.set_title(f"{self.title}\n{caption_legend}".strip(), fontsize=10, **PLAIN_TEXT_KWARGS)

    def _format_quantity(self) -> str:
        return format_truncated_label(self.quantity or "test loss", _MAX_LINE_LENGTH)

    def _count_thumbnail_columns(self) -> int:
        n_helpful = int(np.count_nonzero(self.changes > 0))
        return max(n_helpful, len(self.changes) - n_helpful, 1)

    def _count_caption_lines(self) -> int:
        return 1 + max((name.count("\n") for name in self.names), default=0)

    def _get_figure_size(self) -> tuple[float, float]:
        if self.images is None:
            extra_line_count = self._count_caption_lines() - 1
            return 6.0 + 2 * extra_line_count, 1.7 + (0.28 + 0.12 * extra_line_count) * len(
                self.rows
            )
        column_count = self._count_thumbnail_columns() + (0 if self.test_images is None else 1.4)
        return max(4.5, 1.3 * column_count), 2.6 + self._count_caption_lines()


def _rescale_to_unit_interval(images: Array) -> Array:
    """Rescale `images` jointly to [0, 1], as ``imshow`` requires of float RGB data."""
    minimum = images.min(initial=np.inf)
    value_range = images.max(initial=-np.inf) - minimum
    return (images - minimum) / (value_range or 1)


def _format_row_captions(row_names: Data, labels: Data, is_for_thumbnails: bool) -> list[str]:
    """Return "row: label" for each row, on two lines if any is too long for a thumbnail."""
    pairs = list(zip(row_names, labels, strict=True))
    captions = [
        f"{format_truncated_label(row)}: {format_truncated_label(label)}" for row, label in pairs
    ]
    if not is_for_thumbnails or all(len(caption) <= _MAX_CAPTION_LENGTH for caption in captions):
        return captions
    return [
        f"{_truncate_name_from_left(row)}:\n{format_truncated_label(label, _MAX_CAPTION_LENGTH)}"
        for row, label in pairs
    ]


def _truncate_name_from_left(row_name: Any) -> str:
    """Keep the end of `row_name`: long names, such as paths, tend to differ in their suffix."""
    text = format_truncated_label(row_name, sys.maxsize)
    return text if len(text) <= _MAX_CAPTION_LENGTH else "…" + text[1 - _MAX_CAPTION_LENGTH :]


def _get_training_images(
    view: ExplainerView, X_train: Data, row_indices: IndexArray, image_shape: tuple[int, ...]
) -> Array:
    """Return the training rows at `row_indices` as images, (len(row_indices), *image_shape).

    The source is `X_train` if given. Otherwise it is the X passed to `fit` or, if that cannot be
    reshaped, the final estimator's inputs.
    """

    def extract_images(data: Data) -> Array:
        return reshape_to_images(
            np.asarray(to_dense(view.select_training_rows(data, row_indices, "X_train"))),
            image_shape,
        )

    if X_train is not None:
        return extract_images(X_train)
    try:
        return extract_images(view.X)
    except (TypeError, ValueError):
        # A transformer produces the pixels, for example from file names.
        return extract_images(view.final_estimator_inputs)


def _get_test_images_and_captions(
    X: Data, y: Data, test_images: Data, image_shape: tuple[int, ...]
) -> tuple[Array | None, list[str] | None]:
    """Return up to `_MAX_TEST_IMAGES` test images and their captions.

    The source is `test_images` if given, and otherwise `X`. Return (None, None) if the source is
    `X` and its rows cannot be reshaped to `image_shape`.
    """
    labels = np.array(["no label"]) if y is None else np.asarray(to_dense(y))
    source = X if test_images is None else test_images
    is_sparse = sparse.issparse(source)
    if (source.shape[0] if is_sparse else len(source)) != len(labels):
        raise ValueError(f"test_images must hold an image for each of {len(labels)} test rows.")
    first_rows = (
        source.tocsr()[:_MAX_TEST_IMAGES].toarray() if is_sparse else source[:_MAX_TEST_IMAGES]
    )
    try:
        images = reshape_to_images(np.asarray(first_rows), image_shape)
    except (TypeError, ValueError):
        if test_images is not None:
            raise
        # X holds something else, such as embeddings or file names.
        return None, None
    label_texts = [
        format_truncated_label(label)
        for label in to_table_column(labels.reshape(len(labels), -1)[: len(images)])
    ]
    if len(labels) == 1:
        return images, [f"test: {label_texts[0]}"]
    return images, [
        f"test {i} of {len(labels):,}\nlabel {name}" for i, name in enumerate(label_texts, 1)
    ]


def _format_test_set_title(
    explainer: InfluenceExplainer, X: Data, y: Data, is_weighted: bool
) -> str:
    """Return the title that describes the test set.

    For one test row, it has the row's name, label and prediction. For several, it has their count.
    """
    labels = np.zeros(1) if y is None else np.asarray(to_dense(y))
    if len(labels) > 1:
        return f"{'Weighted mean' if is_weighted else 'Mean'} over {len(labels):,} test rows"
    label, predicted = (
        format_truncated_label(to_table_column(np.reshape(values, (1, -1)))[0])
        for values in (labels, to_dense(explainer.predict(X)))
    )
    index, name = get_pandas_index(X, y), "Test row"
    if index is not None:
        name += f" {format_truncated_label(index[0])}"
    elif np.ndim(X) == 1 and isinstance(document := next(iter(X)), str):
        name += f" “{format_truncated_label(document)}”"
    actual_text, predicted_text = (
        f"{name}:" if y is None else f"{name}: actual {label},",
        f"predicted {predicted}",
    )
    return (
        actual_text
        + (" " if len(actual_text + predicted_text) <= _MAX_LINE_LENGTH else "\n")
        + predicted_text
    )
