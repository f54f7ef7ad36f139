"""The base class of the Displays, and their common drawing functions."""

import math
from datetime import datetime
from typing import Any, Self

import numpy as np

from .._explainer import InfluenceExplainer
from .._explainer.view import ExplainerView
from .._utils.tables import import_optional_dependency
from .._utils.typing import Array

HELPFUL_COLOR, HARMFUL_COLOR, NEUTRAL_COLOR = "#2166ac", "#d6604d", "#8c8c8c"
# User-supplied labels must not be parsed as mathtext or TeX.
PLAIN_TEXT_KWARGS = {"parse_math": False, "usetex": False}


class BaseDisplay:
    def plot(self, ax: Any = None) -> Self:
        """Draw the stored results.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; a new figure by default.

        Returns
        -------
        self
            With the artists stored in attributes, among them ``ax_`` and ``figure_``.
        """
        if ax is None:
            pyplot = import_optional_dependency("matplotlib.pyplot")
            _, ax = pyplot.subplots(figsize=self._get_figure_size(), layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        self._draw_artists(ax)
        return self

    def _draw_artists(self, ax: Any) -> None:
        raise NotImplementedError

    def _get_figure_size(self) -> tuple[float, float]:
        return 6.0, 4.2


def build_view_for_plotting(explainer: InfluenceExplainer) -> ExplainerView:
    """Return a view of `explainer`; raise before any computation if matplotlib is missing."""
    import_optional_dependency("matplotlib")
    return ExplainerView(explainer)


def format_truncated_label(label: Any, max_length: int = 40) -> str:
    """Format `label` as a single line of at most `max_length` characters."""
    if isinstance(label, tuple):
        text = f"({', '.join(map(format_truncated_label, label))})"
    elif isinstance(label, float | np.floating):
        text = f"{label:.4g}"
    elif isinstance(label, datetime):
        text = str(label).removesuffix(" 00:00:00")
    else:
        # Fonts have no glyphs for control characters.
        text = " ".join("".join(c if c.isprintable() else " " for c in str(label)).split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def draw_labeled_bars(ax: Any, values: Array, tick_labels: list[str], colors: list[str]) -> Any:
    """Draw horizontal bars, the first on top."""
    y_positions = -np.arange(len(values))
    bars = ax.barh(y_positions, values, color=colors)
    ax.set_yticks(y_positions, tick_labels, **PLAIN_TEXT_KWARGS)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.locator_params(axis="x", nbins=5)
    return bars


def reshape_to_images(pixel_rows: Array, image_shape: tuple[int, ...]) -> Array:
    values_per_row = math.prod(pixel_rows.shape[1:])
    if len(image_shape) not in (2, 3) or math.prod(image_shape) != values_per_row:
        raise ValueError(
            f"image_shape={image_shape} does not match rows of {values_per_row} values."
        )
    return pixel_rows.reshape(len(pixel_rows), *image_shape).astype(float)


def draw_thumbnail_grid(
    ax: Any,
    thumbnail_rows: list[list[tuple[Array, str]]],
    bounds: tuple[float, float, float, float],
    **imshow_kwargs: Any,
) -> list[Any]:
    """Draw rows of (image, title) pairs as insets of `ax`, and return the AxesImage artists.

    `bounds` is the grid's (left, bottom, width, height) in Axes coordinates.
    """
    ax.set_axis_off()
    left, bottom, width, height = bounds
    cell_width = width / max(*map(len, thumbnail_rows), 1)
    cell_height = height / len(thumbnail_rows)
    artists = []
    for i, thumbnail_row in enumerate(thumbnail_rows):
        for j, (image, title) in enumerate(thumbnail_row):
            x = left + (j + 0.06) * cell_width
            y = bottom + height - (i + 0.97) * cell_height
            cell_ax = ax.inset_axes([x, y, 0.88 * cell_width, 0.68 * cell_height])
            artists.append(cell_ax.imshow(image, **imshow_kwargs))
            cell_ax.set(xticks=[], yticks=[])
            cell_ax.set_title(title, fontsize=8, pad=2, **PLAIN_TEXT_KWARGS)
    return artists
