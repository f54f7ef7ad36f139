"""Access to single rows of X, at a cost that is independent of the number of rows."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from .._utils.row_display import get_row_values
from .._utils.typing import Array, Data
from .digests import compute_digest


class RowReader:
    """Reads rows of `X`: documents, an array, a sparse matrix, or a pandas or polars frame."""

    def __init__(
        self, X: Data, n_samples: int, index: Any, image_shape: tuple[int, ...] | None
    ) -> None:
        if isinstance(X, str | bytes | dict) or not hasattr(X, "__len__"):
            raise TypeError(f"X must hold the rows to show; got a {type(X).__name__}.")
        self._X = sparse.csr_array(X) if sparse.issparse(X) else X
        row_count = X.shape[0] if hasattr(X, "shape") else len(X)
        if row_count != n_samples:
            raise ValueError(f"X has {row_count} rows, but there are {n_samples} labels to review.")
        if hasattr(X, "iloc") and index is not None and not X.index.equals(index):
            raise ValueError(
                "X.index differs from the index of the labels, so the rows may be misaligned. "
                "Reorder X with X.loc[y.index], or pass X.to_numpy() if it is already in order."
            )
        self.is_sparse = sparse.issparse(X)
        self.column_names = list(X.columns) if hasattr(X, "columns") else None
        self.image_shape = None if image_shape is None else self._check_image_shape(image_shape)

    def get_row_values(self, row_index: int) -> list[Any]:
        """Return one row's values as a flat list."""
        return get_row_values(self._X, row_index)

    def get_row_image(self, row_index: int) -> Array:
        assert self.image_shape is not None
        return np.array(self.get_row_values(row_index), float).reshape(self.image_shape)

    def compute_row_digest(self, row_index: int, version: int) -> str:
        return compute_digest(self.get_row_values(row_index), version)

    def _check_image_shape(self, image_shape: Any) -> tuple[int, ...]:
        shape = tuple(np.ravel(image_shape).tolist())
        are_positive_integers = all(isinstance(size, int) and size > 0 for size in shape)
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)) or not are_positive_integers:
            raise ValueError(
                "image_shape must be (height, width), or (height, width, channels) with 1, 3 or 4 "
                f"channels; got {image_shape!r}."
            )
        values_per_row = len(self.get_row_values(0))
        if math.prod(shape) != values_per_row:
            raise ValueError(f"image_shape={shape} does not match rows of {values_per_row} values.")
        return shape[:2] if shape[2:] == (1,) else shape
