"""The Hessian as a dense matrix, and its Cholesky factor."""

from itertools import combinations, pairwise, product
from typing import Any, Literal

import numpy as np
from scipy.linalg import get_lapack_funcs

from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._objective.pointwise_hessian import PointwiseHessian
from ..._utils.blas import limit_scipy_threads
from ..._utils.typing import Array, IndexArray

# "double": always float64. "checked": float32 on large problems if a test solve is accurate.
# "single": float32 whenever the factorization succeeds in it.
Precision = Literal["double", "checked", "single"]

# Heuristic: factorizing in float32 loses another digit, so only matrices above this order do so.
_MIN_FLOAT32_MATRIX_SIZE = 2500


def build_dense_hessian(hessian: Hessian, dtype: Any) -> Array:
    """Build ``Zᵀ D Z + diag(l2)`` on the P free parameters of one output or softmax, (P, P).

    The parameters are ordered by output, then by column. Products are computed in `dtype`, but
    the result is float64 unless P exceeds `_MIN_FLOAT32_MATRIX_SIZE`. For a softmax, curvature
    is added along the shift of all classes, which would otherwise be in the null space.
    """
    column_indices, free_mask = find_active_columns(hessian)
    design = hessian.design.astype(dtype)
    storage_dtype = dtype if free_mask.sum() > _MIN_FLOAT32_MATRIX_SIZE else np.float64
    if hessian.is_coupled:
        H = _compute_softmax_gram(
            design, hessian.pointwise_hessian, column_indices, free_mask, storage_dtype
        )
    else:
        H = design.compute_weighted_gram(
            hessian.pointwise_hessian.diagonal_term[0], column_indices, dtype
        ).astype(storage_dtype, copy=False)
    add_to_diagonal(H, np.broadcast_to(hessian.l2[:, column_indices], free_mask.shape)[free_mask])
    if hessian.sum_to_zero_mask is not None:
        # Solutions sum to zero over the classes, so curvature along the common shift does not
        # affect them. The mean of the classes' diagonal entries keeps H well scaled.
        param_indices = np.cumsum(free_mask).reshape(free_mask.shape) - 1
        shift_indices = param_indices[:, hessian.sum_to_zero_mask[column_indices]]
        H[shift_indices[:, None], shift_indices] += (
            H[shift_indices, shift_indices].sum(axis=0) / len(free_mask) ** 2
        )
    return H


def _compute_softmax_gram(
    design: DesignMatrix,
    pointwise_hessian: PointwiseHessian,
    column_indices: IndexArray,
    free_mask: Array,
    storage_dtype: Any,
) -> Array:
    """Compute ``Zᵀ D Z`` for a softmax as a sum over pairs of classes, (P, P).

        D = Σ_{k<j} w p_k p_j (e_k − e_j)(e_k − e_j)ᵀ

    Unlike ``diag(p) − p pᵀ``, this has no cancellation when a probability is close to 1.
    """
    assert pointwise_hessian.outer_factor is not None
    offsets = np.append(0, np.cumsum(free_mask.sum(axis=1)))
    class_slices = [slice(start, stop) for start, stop in pairwise(offsets)]
    H = np.zeros((offsets[-1], offsets[-1]), storage_dtype)
    for k, j in combinations(range(len(free_mask)), 2):
        active_columns = np.flatnonzero(free_mask[k] | free_mask[j])
        gram = design.compute_weighted_gram(
            pointwise_hessian.outer_factor[k] * pointwise_hessian.outer_factor[j],
            column_indices[active_columns],
            design.dtype,
        )
        for a, b in product((k, j), repeat=2):
            block = (
                gram
                if free_mask.all()
                else gram[np.ix_(free_mask[a, active_columns], free_mask[b, active_columns])]
            )
            if a == b:
                H[class_slices[a], class_slices[b]] += block
            else:
                H[class_slices[a], class_slices[b]] -= block
    return H


def find_active_columns(hessian: Hessian) -> tuple[IndexArray, Array]:
    """Return the indices of the q columns with a free parameter, and their free mask, (K, q)."""
    free_mask = np.ones(hessian.shape, bool) if hessian.free_mask is None else hessian.free_mask
    column_indices = np.flatnonzero(free_mask.any(axis=0))
    return column_indices, free_mask[:, column_indices]


def add_to_diagonal(A: Array, values: Array | float) -> None:
    np.einsum("ii->i", A)[...] += values


def compute_inverse_cholesky(A: Array) -> Array | None:
    """Compute the lower triangular C⁻¹ for the symmetric ``A = C Cᵀ``, overwriting A.

    Returns None if A is not positive definite.
    """
    if not A.size:
        return A
    potrf, trtri = get_lapack_funcs(("potrf", "trtri"), (A,))
    with limit_scipy_threads(len(A)):
        # The transpose is in Fortran's order, so LAPACK needs no copy.
        lower, info = potrf(A.T, lower=True, overwrite_a=True)
        if info:
            return None
        return trtri(lower, lower=True, overwrite_c=True)[0]
