"""Short hashes that identify the data of a review log. They are part of the stored format."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from hashlib import sha256
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._utils.indexing import is_missing

_DIGEST_HEX_LENGTH = 16
# Below this magnitude, a fraction is hashed in single precision, so that float32 data resumes.
_MAX_SINGLE_PRECISION = 2**16
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")


def compute_digest(values: Iterable[Any], version: int) -> str:
    """Return a truncated SHA-256 of `values`, as that `version` of the format defines it."""
    if version == 1:
        text = "\x1f".join(map(_format_version_1_value, values))
    else:
        text = _format_sequence(values)
    return sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:_DIGEST_HEX_LENGTH]


def _format_sequence(values: Iterable[Any]) -> str:
    return f"[{','.join(map(_format_value, values))}]"


def _format_value(value: Any) -> str:
    """Return a text that depends on the content of `value`, and not on its dtype or identity."""
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64):
        return _format_number(value)
    if isinstance(value, Mapping):
        return _format_sequence(sorted(map(_format_sequence, value.items())))
    if isinstance(value, Set):
        return _format_sequence(sorted(map(_format_value, value)))
    if isinstance(value, list | tuple):
        return _format_sequence(value)
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    if is_array and not isinstance(value, np.generic):
        return _format_value(np.asarray(value).tolist())
    if not isinstance(value, Iterable) and is_missing(value):
        return "null"
    return json.dumps(_MEMORY_ADDRESS.sub("", str(value)))


def _format_number(value: Any) -> str:
    if isinstance(value, Integral):
        return str(int(value))
    number = float(value)
    if math.isnan(number):
        return "null"
    if number.is_integer():
        return str(int(value))
    if abs(number) < _MAX_SINGLE_PRECISION:
        # Adding zero turns -0.0 into 0.0.
        return f"{float(np.float32(number)) + 0.0:.9g}"
    return f"{number:.15g}"


def _format_version_1_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, Iterable) and is_missing(value):
        return ""
    if isinstance(value, Real | np.bool_):
        return f"{float(value) + 0.0:.6g}"
    return str(value)
