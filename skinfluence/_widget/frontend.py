"""The anywidget model. Importing this module requires the ``notebook`` extra."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets

_STATIC_DIRECTORY = Path(__file__).parent / "static"


class ReviewFrontend(anywidget.AnyWidget):
    """Draws `screen`, and sends one custom message for each action. `screen.py` defines both."""

    _esm = (_STATIC_DIRECTORY / "review.js").read_text(encoding="utf-8")
    _css = (_STATIC_DIRECTORY / "review.css").read_text(encoding="utf-8")

    screen = traitlets.Dict().tag(sync=True)
    # For each column of y, its name and the names of its classes; None for a numeric target.
    columns: traitlets.List[dict[str, Any]] = traitlets.List().tag(sync=True)
