"""Rendering of a row as HTML. All user data must pass through `to_escaped_html`."""

import base64
import html
import io
from typing import Any

import numpy as np

from .._utils.row_display import format_plain_text
from .._utils.tables import import_optional_dependency
from .._utils.typing import Array
from .row_reader import RowReader

# Heuristic limit: more than a reviewer reads of one row, and small enough for one message.
_MAX_TABLE_CELLS = 500

# Translucent greys and inherited colours suit light and dark themes alike.
_BORDER_CSS = "1px solid rgba(128,128,128,.35)"
_TEXT_CSS = "white-space:pre-wrap;overflow-wrap:anywhere"
_FRAME_CSS = (
    f"max-height:22em;overflow:auto;padding:.6em .8em;line-height:1.45;border:{_BORDER_CSS}"
)
_CELL_CSS = f"padding:.1em 1.5em .1em 0;text-align:left;vertical-align:top;{_TEXT_CSS}"
_IMAGE_CSS = "height:14em;max-width:100%;object-fit:contain;image-rendering:pixelated;display:block"


def to_escaped_html(value: Any) -> str:
    return html.escape(format_plain_text(value))


def render_row_html(row_reader: RowReader, row_index: int) -> str:
    """Render a row as an image if `image_shape` is set, as text if a string, else as a table."""
    if row_reader.image_shape is not None:
        content = _render_image_html(row_reader.get_row_image(row_index))
    else:
        values = row_reader.get_row_values(row_index)
        if row_reader.column_names is None and len(values) == 1 and isinstance(values[0], str):
            content = f'<div dir="auto" style="{_TEXT_CSS}">{to_escaped_html(values[0])}</div>'
        else:
            cells = list(zip(row_reader.column_names or range(len(values)), values, strict=True))
            if row_reader.is_sparse:
                cells = [(name, value) for name, value in cells if value != 0]
            content = _render_table_html(cells)
    # The classes keep MathJax from reading two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME_CSS}">{content}</div>'


def _render_table_html(name_value_pairs: list[tuple[Any, Any]]) -> str:
    table_rows = [
        f'<tr><th style="{_CELL_CSS};min-width:8em;font-weight:normal;opacity:.7">'
        f"{to_escaped_html(name)}</th>"
        f'<td style="{_CELL_CSS}">{to_escaped_html(value)}</td></tr>'
        for name, value in name_value_pairs[:_MAX_TABLE_CELLS]
    ]
    table = f"<table>{''.join(table_rows)}</table>"
    if len(name_value_pairs) > _MAX_TABLE_CELLS:
        table += f"… and {len(name_value_pairs) - _MAX_TABLE_CELLS:,} more columns"
    return table


def _render_image_html(pixels: Array) -> str:
    pixels = np.where(np.isfinite(pixels), pixels, 0)
    is_color = pixels.ndim == 3
    if is_color and pixels.min() >= 0 and pixels.max() <= 255:
        # Values in [0, 1] or [0, 255] are not min-max scaled, which would change the colours.
        scaled = pixels if pixels.max() <= 1 else pixels / 255
    else:
        scaled = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    png = io.BytesIO()
    style = {"cmap": "gray_r", "vmin": 0, "vmax": 1, "origin": "upper"}
    import_optional_dependency("matplotlib.image").imsave(png, scaled, format="png", **style)
    data_uri = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode("ascii")
    return f'<img alt="The row as an image" style="{_IMAGE_CSS}" src="{data_uri}">'
