"""Validate user data and convert it to the arrays of `Objective`."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._objective.bases import Basis
from .._objective.design_matrix import DesignMatrix
from .._utils import tables
from .._utils.arrays import canonicalize_sparse, stack_rows, to_dense
from .._utils.memory import generate_batches, get_working_memory_floats
from .._utils.typing import Array, Data, Estimator, IndexArray, Matrix, RowIndexer

_COLLECTION_TYPES = (list, tuple, Set, np.ndarray)


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """The test rows to explain, mapped to the objective's coordinates in batches."""

    X: Matrix
    y: Array | None
    has_intercept: bool
    basis: Basis | None
    # Weights of the mean over rows, (n,); they sum to one.
    normalized_weights: Array
    # The `TransformTrace` of these rows through the pipeline's transformers.
    trace: Any = None

    @property
    def n_samples(self) -> int:
        return self.X.shape[0]

    def select_rows(self, row_indices: RowIndexer) -> "EvaluationSet":
        y = None if self.y is None else self.y[:, row_indices]
        weights = self.normalized_weights[row_indices]
        trace = None if self.trace is None else self.trace.select_rows(row_indices)
        matrix = self.build_design_matrix(row_indices).X
        return replace(self, X=matrix, y=y, basis=None, normalized_weights=weights, trace=trace)

    def build_design_matrix(self, row_indices: RowIndexer = slice(None)) -> DesignMatrix:
        design = DesignMatrix(self.X, self.has_intercept).select_rows(row_indices)
        return design if self.basis is None else self.basis.transform(design.X)

    def generate_batches(self, floats_per_row: float) -> list[slice]:
        return generate_batches(
            self.n_samples, floats_per_row + (0 if self.basis is None else self.basis.design.n)
        )

    def compute_raw_predictions(self, theta: Array) -> Array:
        """Compute the raw predictions ``theta @ Zᵀ`` for design Z: (..., p) to (..., n)."""
        batch_predictions = [
            self.build_design_matrix(batch).matmul(theta) for batch in self.generate_batches(0)
        ]
        return np.concatenate(batch_predictions, axis=-1)

    def compute_weighted_row_sum(self, row_weights: Array) -> Array:
        """Compute ``row_weights @ Z`` for design Z: (..., n) to (..., p)."""
        return np.sum(
            [
                self.build_design_matrix(batch).rmatmul(row_weights[..., batch])
                for batch in self.generate_batches(0)
            ],
            axis=0,
        )


def check_feature_matrix(model: Estimator, X: Data, copy: bool = False) -> Matrix:
    """Validate X as the ``predict`` method of the fitted `model` would."""
    X_checked = validate_data(
        model, X, reset=False, accept_sparse="csr", dtype=_get_accepted_dtypes(X), copy=copy
    )
    return _convert_to_efficient_storage(model, X_checked)


def to_feature_matrix(model: Estimator, X: Data) -> Matrix:
    """Convert X to float64 without checking its column count or names against `model`."""
    return _convert_to_efficient_storage(
        model, check_array(X, accept_sparse="csr", dtype=np.float64)
    )


def _convert_to_efficient_storage(model: Estimator, X: Matrix) -> Matrix:
    # A callable kernel must receive the sparse type that scikit-learn passes to it.
    if sparse.issparse(X) and not callable(getattr(model, "kernel", None)):
        # Above one-third density, a dense array is much faster and at most twice the size.
        if 3 * X.nnz > X.shape[0] * X.shape[1]:
            return X.toarray()
        return sparse.csr_array(canonicalize_sparse(X))
    return X


def _get_accepted_dtypes(X: Data) -> list[Any]:
    """Return the dtypes to keep. Large arrays stay narrow and are upcast batch by batch."""
    if isinstance(X, np.ndarray) and (
        isinstance(X, np.memmap) or 4 * X.size > get_working_memory_floats()
    ):
        return [np.float64, np.float32, np.float16, np.uint8, np.bool_]
    return [np.float64]


def check_targets(
    y: Data, n_rows: int, dtype: Any, argument_names: tuple[str, str] = ("X", "y")
) -> Array:
    """Return a validated copy of y, (n_rows, n_columns).

    `dtype` is None for class labels, which keep their type. `argument_names` are the names of
    X and y in error messages.
    """
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")
    check_labels_not_ragged(y)
    y = np.atleast_1d(y) if np.isscalar(y) else to_dense(y)
    # A missing class label is reported later, as an unseen label.
    requires_finite = dtype is not None
    y = check_array(
        y,
        ensure_2d=False,
        dtype=dtype,
        copy=True,
        input_name=argument_names[1],
        ensure_all_finite=requires_finite,
    )
    if len(y) != n_rows:
        raise ValueError(
            f"{' and '.join(argument_names)} have inconsistent numbers of samples: "
            f"{n_rows} and {len(y)} rows."
        )
    return y.reshape(n_rows, -1)


def check_labels_not_ragged(y: Data) -> None:
    """Raise ValueError if y has a collection of labels per row instead of an indicator matrix."""
    if isinstance(y, list | tuple):
        nested_rows = [row for row in y if isinstance(row, _COLLECTION_TYPES)]
        is_rectangular = len(nested_rows) == len(y) and len(set(map(len, nested_rows))) == 1
        is_ragged = bool(nested_rows) and (not is_rectangular or isinstance(nested_rows[0], Set))
    else:
        is_object_vector = getattr(y, "dtype", None) == np.dtype(object) and y.ndim == 1
        is_ragged = is_object_vector and any(isinstance(row, _COLLECTION_TYPES) for row in y)
    if is_ragged:
        raise ValueError(
            "y contains a list of labels for each row. Convert it to an indicator matrix with "
            "sklearn.preprocessing.MultiLabelBinarizer, and use OneVsRestClassifier."
        )


def count_rows(data: Data) -> int:
    return int(data.shape[0] if hasattr(data, "shape") else len(np.asarray(data, object)))


def check_sample_weight(sample_weight: Data, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, copy=True, input_name="sample_weight"
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, expected {(n_rows,)}.")
    if (weights < 0).any():
        raise ValueError("sample_weight has negative values; weights must be zero or more.")
    if not weights.any():
        raise ValueError("sample_weight is all zero: at least one weight must be non-zero.")
    return weights


def take_rows(data: Data, row_indices: IndexArray) -> Data:
    """Select rows by position from any container that scikit-learn can split."""
    if hasattr(data, "iloc"):
        return data.iloc[row_indices]
    if isinstance(data, list | tuple):
        return [data[row] for row in row_indices]
    return (data.tocsr() if sparse.issparse(data) else data)[row_indices]


def concatenate_rows(top: Data, bottom: Data) -> Data:
    """Append the rows of `bottom` to `top`, in the container type of `top` with a new index."""
    if hasattr(top, "iloc"):
        if not hasattr(bottom, "iloc") or bottom.ndim != top.ndim:
            values = to_dense(bottom) if top.ndim == 2 else np.ravel(np.asarray(bottom, object))
            bottom = type(top)(values, **({"columns": top.columns} if top.ndim == 2 else {}))
        combined = tables.import_optional_dependency("pandas").concat(
            [top, bottom.infer_objects()], ignore_index=True
        )
        if top.ndim == 1:
            return combined.rename(top.name)
        return _restore_categorical_dtypes(combined[top.columns].copy(), top)
    if isinstance(top, list | tuple):
        return [*top, *(bottom.to_numpy() if hasattr(bottom, "iloc") else bottom)]
    if sparse.issparse(top):
        return type(top.tocsr())(stack_rows(top, bottom))
    if isinstance(top, np.ndarray):
        return np.concatenate([top, np.reshape(to_dense(bottom), (-1, *top.shape[1:]))])
    # A polars frame or series.
    return top.clone().extend(bottom)


def _restore_categorical_dtypes(X: Data, original_X: Data) -> Data:
    """Undo pandas' conversion of concatenated categorical columns whose categories differ."""
    for name, column in original_X.select_dtypes("category").items():
        new_categories = X[name].dropna().astype(object).drop_duplicates()
        new_categories = new_categories[~new_categories.isin(column.cat.categories)].tolist()
        X[name] = X[name].astype(object).astype(column.cat.add_categories(new_categories).dtype)
    return X


def has_float32(X: Data) -> bool:
    dtypes = X.dtypes if hasattr(X, "select_dtypes") else [getattr(X, "dtype", None)]
    return any(isinstance(dtype, np.dtypes.Float32DType) for dtype in dtypes)


def upcast_float32(X: Data) -> Data:
    """Convert float32 data to float64, which a fit needs to converge to a small tolerance."""
    if hasattr(X, "select_dtypes"):
        return X.astype(dict.fromkeys(X.select_dtypes(np.float32), np.float64))
    return X.astype(np.float64) if has_float32(X) else X
