"""Validation of numeric parameters."""

import math
from numbers import Real
from typing import Any

from sklearn.utils import check_scalar


def check_finite_scalar(value: Any, name: str, **bounds: Any) -> None:
    """Validate a real number with ``check_scalar``, which accepts NaN, and require it finite."""
    check_scalar(value, name, Real, **bounds)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number; got {value}.")
