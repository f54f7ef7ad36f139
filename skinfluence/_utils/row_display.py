"""Read single rows of any container, and format their values for a person."""

from typing import Any

import numpy as np
from scipy import sparse

from .tables import get_index_labels
from .typing import Data, IndexArray

# Heuristic: more than anyone reads of one value.
_MAX_TEXT_LENGTH = 20_000


def get_row_values(X: Data, row_index: int) -> list[Any]:
    """Return one row's values as a flat list. A sparse `X` should be CSR."""
    if sparse.issparse(X):
        return X.tocsr()[[row_index]].toarray()[0].tolist()
    if not hasattr(X, "columns"):
        row = X.iloc[row_index] if hasattr(X, "iloc") else X[row_index]
        return np.asarray(row, object).ravel().tolist()
    if hasattr(X, "iloc"):
        # A frame of one row keeps each column's dtype, which a Series would not.
        return X.iloc[[row_index]].to_numpy(object)[0].tolist()
    return list(X.row(row_index))


def format_row_names(index: Any, positions: IndexArray) -> list[str]:
    """Return the rows' labels in the pandas `index`, in full, with positions if labels repeat."""
    names = list(map(str, get_index_labels(index, positions).tolist()))
    if index is None or index.is_unique:
        return names
    return [f"{name} (position {row})" for name, row in zip(names, positions, strict=True)]


def format_plain_text(value: Any, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Format a value, or a tuple of values, as plain text of at most `max_length` characters."""
    if isinstance(value, tuple):
        text = ", ".join(map(format_plain_text, value))
    elif isinstance(value, float | np.floating):
        # Large values keep all integer digits, so that a misplaced decimal point is visible.
        text = f"{value:.0f}" if 1e6 <= abs(float(value)) < 1e15 else f"{value:.6g}"
    else:
        text = str(value)
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    # A lone surrogate, left by a decoding error, cannot be sent to the browser.
    return text.encode("utf-8", "replace").decode("utf-8")
