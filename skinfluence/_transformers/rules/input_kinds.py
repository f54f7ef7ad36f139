"""The kinds of input data that a rule can declare support for."""

from enum import Enum, auto
from typing import Any

import numpy as np
from scipy import sparse

from ..._utils.typing import Data


class InputKind(Enum):
    # The columns of a dense table. FLOAT is float32 or float64.
    FLOAT = auto()
    INTEGER = auto()
    BOOLEAN = auto()
    OBJECT = auto()
    STRING = auto()
    CATEGORICAL = auto()
    # A numeric or boolean pandas dtype with ``pd.NA``.
    NULLABLE = auto()
    # A SciPy sparse matrix of floats, integers or booleans.
    SPARSE = auto()
    # A one-dimensional sequence of documents.
    TEXT = auto()
    # No rule supports these, such as dates, float16 and sparse pandas columns.
    OTHER = auto()


_KIND_BY_DTYPE_KIND = {
    "f": InputKind.FLOAT,
    "i": InputKind.INTEGER,
    "u": InputKind.INTEGER,
    "b": InputKind.BOOLEAN,
    "O": InputKind.OBJECT,
    "U": InputKind.STRING,
}
_NUMPY_NUMBER_KINDS = frozenset({InputKind.FLOAT, InputKind.INTEGER, InputKind.BOOLEAN})
# The kinds that a numeric transformer converts to floats.
DENSE_NUMERIC_KINDS = _NUMPY_NUMBER_KINDS | {InputKind.OBJECT, InputKind.NULLABLE}
NUMERIC_KINDS = DENSE_NUMERIC_KINDS | {InputKind.SPARSE}
DENSE_TABLE_KINDS = DENSE_NUMERIC_KINDS | {InputKind.STRING, InputKind.CATEGORICAL}


def find_input_kinds(X: Data) -> set[InputKind]:
    """Return the kinds of the columns of `X`, or the kind of `X` if it is sparse or text."""
    if sparse.issparse(X):
        is_numeric = _classify_dtype(X.dtype) in _NUMPY_NUMBER_KINDS
        return {InputKind.SPARSE if is_numeric else InputKind.OTHER}
    if hasattr(X, "iloc") and X.ndim == 2:
        return set(map(_classify_dtype, set(X.dtypes)))
    # A list of documents as a string array would pad each one to the longest.
    values = np.asarray(X, object if isinstance(X, list | tuple) else None)
    if values.ndim == 1 and all(isinstance(value, str | bytes) for value in values):
        return {InputKind.TEXT}
    return {_classify_dtype(values.dtype) if values.ndim == 2 else InputKind.OTHER}


def _classify_dtype(dtype: Any) -> InputKind:
    if isinstance(dtype, np.dtype):
        if dtype.kind == "f" and dtype.itemsize not in (4, 8):
            return InputKind.OTHER
        return _KIND_BY_DTYPE_KIND.get(dtype.kind, InputKind.OTHER)
    if dtype.name == "category":
        return InputKind.CATEGORICAL
    if dtype.type is str:
        return InputKind.STRING
    is_nullable_number = hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf"
    return InputKind.NULLABLE if is_nullable_number else InputKind.OTHER
