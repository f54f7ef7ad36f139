"""Helpers for dense and sparse arrays, and for batches of parameters, (m, K, p)."""

from typing import Any

import numpy as np
from scipy import sparse

from .typing import Array, Data, Matrix

# A floor that keeps logarithms and quotients finite, and is negligible for any other value.
TINY = 1e-300


def to_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def canonicalize_sparse(data: Data) -> Data:
    """Return a sorted, duplicate-free copy of a non-canonical sparse matrix, and other data as is.

    SciPy sorts such a matrix in place, even in ``sum`` and ``astype``. That fails on read-only
    buffers, and corrupts every other matrix that shares its ``indices`` but not its ``data``.
    """
    if not sparse.issparse(data):
        return data
    # SciPy caches the flag, which is stale after a caller such as CountVectorizer replaces indices.
    uncached = type(data)(data) if data.format in ("csr", "csc") else data
    if getattr(uncached, "has_canonical_format", True):
        return data
    canonical = data.copy()
    canonical.sum_duplicates()
    return canonical


def stack_rows(top: Matrix, bottom: Matrix) -> Matrix:
    """Concatenate matrices vertically. The result is CSR if `top` is sparse, and else dense."""
    if sparse.issparse(top):
        return sparse.vstack([top, sparse.csr_array(bottom)], format="csr")
    return np.vstack([top, to_dense(bottom)])


def stack_columns(left: Matrix, right: Matrix) -> Matrix:
    """Concatenate matrices horizontally. The result is CSR if `left` is sparse, and else dense."""
    return (
        stack_rows(left.T, right.T).T.tocsr()
        if sparse.issparse(left)
        else np.hstack([left, to_dense(right)])
    )


def compute_batched_dot(A: Array, B: Array) -> Array:
    """Compute ``Σ_kp A[i, k, p] B[i, k, p]`` for each i: (m, K, p) to float64 (m,)."""
    shape = len(A), 1, A.shape[1] * A.shape[2]
    return (A.reshape(shape) @ B.reshape(shape).transpose(0, 2, 1))[:, 0, 0].astype(np.float64)


def select_batch_entries(keep_mask: Array, *arrays: Array) -> list[Any]:
    """Index the first axis of each of `arrays` with `keep_mask`."""
    return [array[keep_mask] for array in arrays]


def expand_batch_dims(values: Array) -> Array:
    """Reshape (m,) to (m, 1, 1), so that it broadcasts against (m, K, p)."""
    return values[:, None, None]


def safe_divide(numerator: Array | float, denominator: Array | float) -> Array:
    """Divide elementwise, returning zero where `denominator` is not positive."""
    quotient = np.zeros(np.broadcast_shapes(np.shape(numerator), np.shape(denominator)))
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def select_outputs(values: Array, output_slice: slice) -> Array:
    """Slice the output axis of (..., K, n). An axis of length 1 is shared, and is left as is."""
    return values if values.shape[-2] == 1 else values[..., output_slice, :]
