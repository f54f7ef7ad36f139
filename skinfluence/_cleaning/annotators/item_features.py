"""Validate the items' features and their estimator, and scale a bare feature matrix."""

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array, indexable

from ..._sklearn.wrappers import iter_wrappers
from ..._utils.arrays import canonicalize_sparse, safe_divide, stack_columns, to_dense
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix

# A matrix or a column with a smaller fraction of nonzero values is sparse. In a sparse matrix, the
# bound for a column is higher, so that frequent words do not dominate TF-IDF. Both are heuristics.
_MIN_DENSITY = 1 / 3
_MIN_DENSITY_IN_SPARSE_MATRIX = 0.9
# Bounds outliers, and the rare values of a nearly constant column (a heuristic).
_MAX_Z_SCORE = 5.0
_SAMPLE_SIZE = 300


def check_features(X: Data, estimator: Estimator) -> Data:
    """Validate the arguments. Without an `estimator`, return X as a float64 array or CSR array."""
    if estimator is not None:
        _check_estimator(estimator, X)
        return indexable(canonicalize_sparse(X))[0]
    if X is None:
        return None
    try:
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(np.float64), np.nan)
        matrix = check_array(
            canonicalize_sparse(X),
            accept_sparse="csr",
            dtype=np.float64,
            ensure_all_finite=True if sparse.issparse(X) else "allow-nan",
            input_name="X",
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            "Without estimator, X must be a 2-D numeric matrix with one row per item. Make any "
            "column of ids the index. For texts or mixed columns, pass a classifier that takes "
            "them, such as estimator=make_pipeline(TfidfVectorizer(), LogisticRegression()). "
            f"Converting X failed with: {str(error).splitlines()[0][:200]}"
        ) from None
    return sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix


def _check_estimator(estimator: Estimator, X: Data) -> None:
    if X is None:
        raise ValueError("estimator needs X, with one row per item. Pass X, or omit estimator.")
    if not hasattr(estimator, "fit") or not is_classifier(estimator):
        raise ValueError(
            "estimator must be a classifier, or a pipeline that ends in one; got "
            f"{type(estimator).__name__}."
        )
    if any(isinstance(wrapper, FrozenEstimator) for wrapper in iter_wrappers(estimator)):
        raise ValueError(
            "estimator is frozen, so it cannot be fitted without the item that it predicts. Pass "
            "it without FrozenEstimator. If it was fitted on other data, add its predictions to "
            "votes as one more annotator, or pass its predict_proba(X) as X."
        )


def scale_features(X: Matrix, reference_indices: IndexArray) -> Matrix:
    """Return a copy of X, scaled by the rows at `reference_indices`, whatever its storage format.

    A column with many nonzero values is standardised. Any other, such as a TF-IDF or one-hot
    column, is scaled down if it exceeds 1, and its NaN become 0. The columns may be reordered.
    """
    densities = (_select_reference_rows(X, reference_indices) != 0).sum(axis=0) / len(
        reference_indices
    )
    is_dense_matrix = densities.mean() >= _MIN_DENSITY
    is_dense = densities >= (_MIN_DENSITY if is_dense_matrix else _MIN_DENSITY_IN_SPARSE_MATRIX)
    if is_dense.all():
        return _standardize_columns(to_dense(X), reference_indices)
    dense_part = _standardize_columns(to_dense(X[:, is_dense]), reference_indices)
    sparse_part = sparse.csr_array(X[:, ~is_dense])
    max_values = abs(sparse_part[reference_indices]).nanmax(axis=0).toarray().ravel()
    sparse_part.data = np.nan_to_num(sparse_part.data / np.fmax(max_values, 1)[sparse_part.indices])
    if is_dense_matrix:
        return stack_columns(dense_part, sparse_part)
    return stack_columns(sparse_part, dense_part)


def _standardize_columns(X: Array, reference_indices: IndexArray) -> Array:
    """Return clipped z-scores, with 0 for NaN."""
    X = np.clip(X, *_compute_outlier_bounds(X, reference_indices))
    reference = _select_reference_rows(X, reference_indices)
    is_observed = ~np.isnan(reference)
    counts = is_observed.sum(axis=0)
    means = safe_divide(reference.sum(axis=0, where=is_observed), counts)
    X -= means
    X[np.isnan(X)] = 0
    reference = _select_reference_rows(X, reference_indices)
    scales = np.sqrt(safe_divide(np.einsum("ij,ij->j", reference, reference), counts))
    # A constant column's deviations are rounding errors.
    X *= safe_divide(1, np.where(scales > 1e-12 * np.abs(means), scales, 0))
    return np.clip(X, -_MAX_Z_SCORE, _MAX_Z_SCORE, out=X)


def _compute_outlier_bounds(X: Array, reference_indices: IndexArray) -> tuple[Array, Array]:
    """Return bounds, each (d,), three times the range of the middle 90% beyond that range.

    Without them, one extreme value would shrink all other z-scores to zero. The range is estimated
    from a strided sample. A column in which it is zero is not bounded.
    """
    sample = np.sort(X[reference_indices[:: 1 + len(reference_indices) // _SAMPLE_SIZE]], axis=0)
    last_indices = np.maximum(np.count_nonzero(~np.isnan(sample), axis=0) - 1, 0)
    quantile_indices = np.array([0.05 * last_indices, 0.95 * last_indices]).round().astype(np.intp)
    low, high = np.nan_to_num(np.take_along_axis(sample, quantile_indices, axis=0))
    margins = np.where(high > low, 3 * (high - low), np.inf)
    return low - margins, high + margins


def _select_reference_rows(X: Matrix, reference_indices: IndexArray) -> Matrix:
    return X if len(reference_indices) == X.shape[0] else X[reference_indices]
