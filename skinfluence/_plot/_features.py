"""The Display of one training row's influence by feature."""

from collections import Counter
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from sklearn.utils import check_scalar

from .._explainer import InfluenceExplainer
from .._utils.arrays import to_dense
from .._utils.baseline_values import get_baseline_values
from .._utils.indexing import check_row_indices
from .._utils.typing import Array, Data
from ._base import (
    HARMFUL_COLOR,
    HELPFUL_COLOR,
    NEUTRAL_COLOR,
    PLAIN_TEXT_KWARGS,
    BaseDisplay,
    build_view_for_plotting,
    draw_labeled_bars,
    format_truncated_label,
    reshape_to_images,
)

_VALID_KINDS = ("share", "gradient_times_input", "gradient", "auto")


class FeatureInfluenceDisplay(BaseDisplay):
    """Which features of one training row make it helpful or harmful.

    Parameters
    ----------
    feature_names : sequence of str
    shares : ndarray of shape (n_features + 1,), default=None
        The row's result from ``explain_features`` with ``kind="share"``.
    gradient : ndarray of shape (n_features,), default=None
        Its result with ``kind="gradient"``. Pass either this or `shares`.
    inputs : ndarray of shape (n_features,), default=None
        The row's values. If given, the gradient times these is shown, and a feature
        whose value is 0 gets no bar.
    title : str, default=""
    k : int, default=15
        How many of the largest entries to show as bars.
    image_shape : tuple of int, default=None
        If given, a heat map replaces the bars. Colour channels are summed.

    Attributes
    ----------
    bars_ : BarContainer or None
        The features' bars. With `shares`, grey bars follow for the remainder.
    image_ : AxesImage or None
    ax_, figure_ : Axes, Figure

    See Also
    --------
    InfluenceExplainer.explain_features : Attribute a row's influence to its features.
    InfluenceDisplay : Plot the most helpful and most harmful rows.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from skinfluence import FeatureInfluenceDisplay
    >>> gradient = np.array([0.5, -2.0])
    >>> display = FeatureInfluenceDisplay(feature_names=["age", "bmi"], gradient=gradient).plot()
    >>> len(display.bars_)
    2
    >>> plt.close(display.figure_)
    """

    def __init__(
        self,
        *,
        feature_names: Any,
        shares: Array | None = None,
        gradient: Array | None = None,
        inputs: Array | None = None,
        title: str = "",
        k: int = 15,
        image_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.feature_names = feature_names
        self.shares = shares
        self.gradient = gradient
        self.inputs = inputs
        self.title = title
        self.k = k
        self.image_shape = image_shape

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        X: Data,
        y: Data,
        row: int,
        *,
        k: int = 15,
        image_shape: tuple[int, ...] | None = None,
        kind: Literal["share", "gradient_times_input", "gradient", "auto"] = "auto",
        sample_weight: Data = None,
        ax: Any = None,
    ) -> Self:
        """Plot the effect of each feature of one training row on the mean test loss.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer.
        X, y : array-like
            Test rows and their labels.
        row : int
            The training row's position.
        k : int, default=15
            How many features to show as bars.
        image_shape : tuple of int, default=None
            Show a heat map of this shape instead.
        kind : {"share", "gradient_times_input", "gradient", "auto"}, default="auto"
            "share" splits the change in test loss if the row is dropped over the row's
            features. As in `InfluenceDisplay`, positive and blue is helpful, and negative
            and red is harmful. Of the transformers, only the last scalers are refitted.
            "auto" is "share", or "gradient" for a nonlinear kernel, which has no attributions.
            "gradient" is the derivative of the test loss with respect to each feature, and
            "gradient_times_input" multiplies that by the feature's value. Both describe
            editing the row, not removing it.
            Values are the final model's inputs, so a standardised feature is measured from
            its mean. Except with "gradient", categories and words that the row lacks get
            no bar, even if a scaler has centred them.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean.
        ax : matplotlib Axes, default=None

        Returns
        -------
        FeatureInfluenceDisplay

        See Also
        --------
        InfluenceExplainer.explain_features : Attribute a row's influence to its features.

        Examples
        --------
        >>> import matplotlib.pyplot as plt
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import FeatureInfluenceDisplay, InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> display = FeatureInfluenceDisplay.from_explainer(explainer, [[5]], [5], row=4)
        >>> round(float(display.shares.sum()), 2)  # the change in loss without row 4
        -16.0
        >>> plt.close(display.figure_)
        """
        view = build_view_for_plotting(explainer)
        check_scalar(k, "k", Integral, min_val=1)
        if kind not in _VALID_KINDS:
            raise ValueError(
                f"kind must be 'auto', 'share', 'gradient_times_input' or 'gradient'; got {kind!r}."
            )
        row_indices = check_row_indices(row, view.n_train, view.index, "row")
        if len(row_indices) != 1:
            raise ValueError(f"row must be one position; got {len(row_indices)} positions.")
        shares = gradient = inputs = None
        explain_features = partial(
            explainer.explain_features, X, y, row_indices, sample_weight=sample_weight
        )
        if kind == "share" or (kind == "auto" and view.has_feature_attributions):
            shares = explain_features(kind="share")[0]
        else:
            gradient = explain_features(kind="gradient")[0]
        if kind == "gradient_times_input":
            X_final = view.final_estimator_inputs
            inputs = to_dense(X_final[row_indices])[0] - get_baseline_values(X_final)
        row_name = row_indices[0] if view.index is None else view.index[row_indices[0]]
        return cls(
            feature_names=explainer.feature_names_,
            shares=shares,
            gradient=gradient,
            inputs=inputs,
            title=f"Training row {format_truncated_label(row_name)}",
            k=k,
            image_shape=image_shape,
        ).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        self.bars_ = self.image_ = None
        if self.shares is not None and self.gradient is None:
            self._draw_attributions(ax, self.shares)
        elif self.gradient is not None and self.shares is None:
            self._draw_gradient(ax, self.gradient)
        else:
            raise ValueError("Pass either shares or gradient; exactly one must be None.")

    def _draw_attributions(self, ax: Any, attributions: Array) -> None:
        """Draw `attributions`, (n_features + 1,), as a heat map or as the `k` largest bars.

        The last entry is the residual that belongs to no feature, including the intercept's.
        """
        values = attributions[:-1]
        residual = attributions[-1]
        total = attributions.sum()
        # A vectoriser or encoder is not refitted, so this can differ from InfluenceDisplay's bar.
        summary = f"Change in test loss if the final model drops it: {total:+.2g}"
        if total:
            summary += " (helpful)" if total > 0 else " (harmful)"
        if self.image_shape is not None:
            summary += f"\nPixels {total - residual:+.2g}, intercept and the rest {residual:+.2g}"
        ax.set_title(f"{self.title}\n{summary}".strip(), fontsize=10, **PLAIN_TEXT_KWARGS)
        axis_label = "Share of that change\n(negative: harmful, positive: helpful)"
        if self.image_shape is not None:
            self._draw_heatmap(ax, values, self.image_shape, "RdBu", axis_label)
            return

        order = np.argsort(-np.abs(values), kind="stable")[: np.count_nonzero(values)]
        top_indices = order[: self.k]
        other_indices = order[self.k :]
        # The remainder bars make all bars sum to `total`.
        remainder_bars = {}
        if len(other_indices):
            plural_suffix = "s" if len(other_indices) > 1 else ""
            remainder_bars[f"({len(other_indices):,} other feature{plural_suffix})"] = values[
                other_indices
            ].sum()
        remainder_bars["(intercept and the rest)"] = residual
        colors = [HELPFUL_COLOR if value > 0 else HARMFUL_COLOR for value in values[top_indices]]
        self.bars_ = draw_labeled_bars(
            ax,
            np.append(values[top_indices], list(remainder_bars.values())),
            [*self._format_feature_labels(top_indices), *remainder_bars],
            colors + [NEUTRAL_COLOR] * len(remainder_bars),
        )
        ax.set_xlabel(axis_label)

    def _draw_gradient(self, ax: Any, gradient: Array) -> None:
        """Draw `gradient`, (n_features,), times `inputs` if given, as a heat map or as bars.

        A positive value raises the loss, so the colours are the reverse of the attributions'.
        """
        if self.inputs is None:
            values = gradient
            axis_label = "Change in test loss per unit increase"
        else:
            values = gradient * self.inputs
            axis_label = "Gradient of the test loss × input"
        ax.set_title(self.title, **PLAIN_TEXT_KWARGS)
        if self.image_shape is not None:
            self._draw_heatmap(ax, values, self.image_shape, "RdBu_r", axis_label)
            return

        order = np.argsort(-np.abs(values), kind="stable")
        if self.inputs is not None:
            order = order[self.inputs[order] != 0]
        top_indices = order[: self.k]
        colors = [HARMFUL_COLOR if value > 0 else HELPFUL_COLOR for value in values[top_indices]]
        self.bars_ = draw_labeled_bars(
            ax, values[top_indices], self._format_feature_labels(top_indices), colors
        )
        ax.set_xlabel(f"{axis_label}\n(red raises the loss)")

    def _draw_heatmap(
        self, ax: Any, values: Array, image_shape: tuple[int, ...], cmap: str, colorbar_label: str
    ) -> None:
        image = np.atleast_3d(reshape_to_images(values[None], image_shape)[0]).sum(axis=2)
        color_limit = np.abs(image).max() or 1
        self.image_ = ax.imshow(image, cmap=cmap, vmin=-color_limit, vmax=color_limit)
        ax.set(xticks=[], yticks=[])
        ax.figure.colorbar(self.image_, ax=ax, label=colorbar_label)

    def _get_figure_size(self) -> tuple[float, float]:
        return (7.0, 4.8) if self.image_shape is None else super()._get_figure_size()

    def _format_feature_labels(self, column_indices: Array) -> list[str]:
        """Return the names of `column_indices`, with the index appended to duplicate names."""
        names = list(map(format_truncated_label, self.feature_names))
        name_counts = Counter(names)
        return [
            names[j] if name_counts[names[j]] == 1 else f"{names[j]} [{j}]" for j in column_indices
        ]
