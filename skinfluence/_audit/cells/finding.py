"""The record that every cell check returns."""

from typing import Any, NamedTuple

import numpy as np


class Finding(NamedTuple):
    """One suspect cell. `log_odds` is the evidence for an error, and is positive."""

    position: int | np.integer
    column_index: int
    expected: Any
    kind: str
    log_odds: float
