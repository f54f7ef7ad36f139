"""Bounds on the scores of univariate selectors without each row, from downdated sums.

A score is an increasing function of scikit-learn's, so it ranks the columns identically. Its bounds
enclose the rounding errors of both computations. The formulas follow scikit-learn's
``feature_selection/_univariate_selection.py``.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from ..._objective.perturbation import build_indicator_matrix
from ..._utils.arrays import safe_divide, to_dense
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray, Matrix
from .base import generate_hash_keys
from .scalers import InputScaling

# scikit-learn ranks a NaN score below all others, which are not negative.
_NAN_SCORE = -1.0
# The number of temporary floats per score, for batch sizes.
FLOATS_PER_SCORE = 16

Bounds = tuple[Array, Array]


class VarianceScorer:
    """The variance of each column of X, (n, d), without each row.

    The methods take entries ``x = X[rows, columns]`` and their indices, which broadcast together.
    If `is_rescaled`, a refit also shifts and rescales the columns, by `scaling` if that is known.
    `input_dtype` is the dtype that scikit-learn receives.
    """

    def __init__(
        self,
        X: Matrix,
        y: Array,
        input_dtype: np.dtype,
        is_rescaled: bool,
        scaling: InputScaling | None,
    ) -> None:
        self.X: Matrix = X if scaling is None else to_dense(X)
        self.y = y
        self.input_dtype = input_dtype
        self.is_rescaled = is_rescaled
        self.scaling = scaling
        self.n_samples = n = X.shape[0]
        # Dropping a centered value x lowers the sum of squares by this factor times x².
        self.downdate_factor = n / (n - 1)
        self.means = np.ravel(X.sum(axis=0)) / n
        self.nonzero_counts = np.ravel((X != 0).sum(axis=0))
        self.is_constant = np.ravel(to_dense(X.max(axis=0)) == to_dense(X.min(axis=0)))
        if sparse.issparse(X):
            squared_deviations = (X.data - self.means[X.indices]) ** 2
            absent_counts = n - np.bincount(X.indices, minlength=X.shape[1])
            self.centered_squares = absent_counts * self.means**2 + np.bincount(
                X.indices, squared_deviations, X.shape[1]
            )
        else:
            self.centered_squares = ((X - self.means) ** 2).sum(axis=0)
        self.raw_squares = np.ravel((X * X).sum(axis=0))
        # A bound on the relative error of a sum of n terms.
        self.sum_rtol = 4 * (n + 8) * np.finfo(np.float64).eps

    def compute_bounds(self, x: Array, rows: IndexArray, columns: IndexArray) -> Bounds:
        """Bound ``(SS − (x − mean)² n / (n − 1)) / (n − 1)``, for the sum of squares SS."""
        squares = self.centered_squares[columns]
        error = self.sum_rtol * (
            squares + np.abs(self.means[columns]) * np.sqrt(self.n_samples * squares)
        )
        remaining_squares = self._compute_remaining_squares(x, columns)
        denominator = self.n_samples - 1.0
        if self.scaling is not None:
            denominator = denominator * self.scaling.scale_ratio[rows, columns] ** 2
        return _replace_bounds(
            ((remaining_squares - error) / denominator, (remaining_squares + error) / denominator),
            self.is_constant[columns] | self._is_zero_without_row(x, columns),
            0.0,
        )

    def compute_signatures(self, x: Array, rows: IndexArray, columns: IndexArray) -> Array:
        """Return hashes that are equal only where scikit-learn's scores are bitwise equal."""
        return np.broadcast_to(1 + columns, x.shape).astype(np.uint64)

    def compute_column_bounds(self) -> Bounds:
        """Bound each column's score over all n removals, (d,), in time linear in X's entries."""
        X = self.X
        if not sparse.issparse(X):
            return self._reduce_dense_bounds(X, np.arange(self.n_samples))
        lower, upper = self._compute_absent_entry_bounds()
        rows = np.repeat(np.arange(self.n_samples), np.diff(X.indptr))
        for batch in generate_batches(X.nnz, FLOATS_PER_SCORE):
            bounds = self.compute_bounds(X.data[batch], rows[batch], X.indices[batch])
            np.minimum.at(lower, X.indices[batch], bounds[0])
            np.maximum.at(upper, X.indices[batch], bounds[1])
        return lower, upper

    def _compute_absent_entry_bounds(self) -> Bounds:
        """Bound each column's score over the removals of rows in which it is zero, (d,)."""
        rows = self._select_representative_rows()
        return self._reduce_dense_bounds(np.broadcast_to(0.0, (len(rows), self.X.shape[1])), rows)

    def _select_representative_rows(self) -> IndexArray:
        """Return rows whose targets attain the extremes of the score for any fixed x."""
        return np.zeros(1, np.intp)

    def _reduce_dense_bounds(self, X: Array, rows: IndexArray) -> Bounds:
        columns = np.arange(X.shape[1])
        lower, upper = np.full(len(columns), np.inf), np.full(len(columns), -np.inf)
        for batch in generate_batches(len(rows), FLOATS_PER_SCORE * len(columns)):
            bounds = self.compute_bounds(X[batch], rows[batch, None], columns)
            lower = np.minimum(lower, bounds[0].min(axis=0))
            upper = np.maximum(upper, bounds[1].max(axis=0))
        return lower, upper

    def _compute_remaining_squares(self, x: Array, columns: IndexArray) -> Array:
        deviations = x - self.means[columns]
        return self.centered_squares[columns] - self.downdate_factor * deviations**2

    def _is_zero_without_row(self, x: Array, columns: IndexArray) -> Array:
        """Return True where the refit's column is all zeros. A refitted scaler may shift it."""
        return self.nonzero_counts[columns] == (x != 0) * (not self.is_rescaled)


class CorrelationScorer(VarianceScorer):
    """For ``f_regression``: the squared correlation with y, times the sum of squares of y."""

    def compute_bounds(self, x: Array, rows: IndexArray, columns: IndexArray) -> Bounds:
        """Bound ``cross² / SS``, for the centered cross product with y and sum of squares SS."""
        raw_squares = self.raw_squares[columns]
        cross_products = np.abs(self._compute_cross_products(x, rows, columns))
        cross_error = self.sum_rtol * np.sqrt(raw_squares * self._raw_target_squares)
        squares, error = self._compute_remaining_squares(x, columns), self.sum_rtol * raw_squares
        # For a constant column, scikit-learn gets either the score 0 or a rounding residue in SS.
        min_squares = np.where(
            self.is_constant[columns], np.finfo(np.float64).eps / 4 * raw_squares, squares - error
        )
        lower = safe_divide(np.maximum(cross_products - cross_error, 0) ** 2, squares + error)
        upper = safe_divide((cross_products + cross_error) ** 2, min_squares)
        targets = self._centered_targets
        min_target_squares = (
            targets @ targets
            - self.downdate_factor * targets[rows] ** 2
            - self.sum_rtol * self._raw_target_squares
        )
        # If rounding lifts the squared correlation above 1, the F statistic is negative.
        is_unbounded = (min_squares <= 0) | (upper >= min_target_squares)
        return _replace_bounds(
            _remove_bounds((lower, upper), is_unbounded), self._is_zero_without_row(x, columns), 0.0
        )

    @cached_property
    def _centered_targets(self) -> Array:
        y = self.y.astype(np.float64)
        return y - y.mean()

    @cached_property
    def _raw_target_squares(self) -> float:
        return float(np.sum(self.y.astype(np.float64) ** 2))

    @cached_property
    def _full_cross_products(self) -> Array:
        return self._centered_targets @ self.X

    def _compute_cross_products(self, x: Array, rows: IndexArray, columns: IndexArray) -> Array:
        row_terms = (x - self.means[columns]) * self._centered_targets[rows]
        return self._full_cross_products[columns] - self.downdate_factor * row_terms

    def _select_representative_rows(self) -> IndexArray:
        return np.array([self._centered_targets.argmin(), self._centered_targets.argmax()])

    def _compute_absent_entry_bounds(self) -> Bounds:
        lower, upper = super()._compute_absent_entry_bounds()
        # The cross product is linear in the dropped target, so it may vanish between the extremes.
        first, last = self._compute_cross_products(
            np.zeros(1), self._select_representative_rows()[:, None], np.arange(len(lower))
        )
        return np.where(first * last <= 0, np.minimum(lower, 0), lower), upper


class _ClassSumScorer(VarianceScorer):
    """A score that depends on y through the sums of each column over each of K classes."""

    # Whether the score depends on the sum of squares, besides the class sums.
    uses_squares = True

    def compute_signatures(self, x: Array, rows: IndexArray, columns: IndexArray) -> Array:
        """Hash the sums without the row, where they are exact, and else the column index.

        scikit-learn computes a score elementwise from those sums, so equal sums give equal bits.
        """
        keys = self._hash_keys
        values = _to_wrapping_integers(x * self._has_exact_sums[columns])
        row_hashes = (keys[self._class_indices[rows]] + keys[-1] * values) * values
        return np.where(
            self._has_exact_sums[columns],
            self._column_hashes[columns] - row_hashes,
            super().compute_signatures(x, rows, columns),
        )

    @property
    def _working_dtype(self) -> type:
        """The dtype of scikit-learn's sums. Refits convert float32 input to float64."""
        return np.float64

    @cached_property
    def _class_indices(self) -> IndexArray:
        return np.unique(self.y, return_inverse=True)[1]

    @cached_property
    def _class_counts(self) -> IndexArray:
        return np.bincount(self._class_indices)

    @cached_property
    def _class_sums(self) -> Array:
        indicator = build_indicator_matrix(self._class_indices, len(self._class_counts))
        return to_dense(indicator.T @ self.X)

    @cached_property
    def _full_between_class_squares(self) -> Array:
        counts = self._class_counts[:, None]
        return ((self._class_sums - counts * self.means) ** 2 / counts).sum(axis=0)

    @cached_property
    def _has_exact_sums(self) -> Array:
        """A mask of the columns of integers whose sums scikit-learn computes exactly, (d,)."""
        fractions = self.X - (self.X.rint() if sparse.issparse(self.X) else np.rint(self.X))
        is_integer = np.ravel(abs(fractions).sum(axis=0)) == 0
        is_small = self.raw_squares * np.finfo(self._working_dtype).eps < 1
        return is_integer & is_small & (not self.is_rescaled)

    @cached_property
    def _hash_keys(self) -> Array:
        """One key per class, then one for the sum of squares."""
        keys = generate_hash_keys(len(self._class_counts) + 1)
        keys[-1] *= np.uint64(self.uses_squares)
        return keys

    @cached_property
    def _column_hashes(self) -> Array:
        sums = np.vstack([self._class_sums, self.raw_squares]) * self._has_exact_sums
        return self._hash_keys @ _to_wrapping_integers(sums)

    @cached_property
    def _square_errors(self) -> Array:
        """A bound on the absolute error of each column's sums of squares, (d,)."""
        # For float32, the worst case n·eps would make every score uncertain, so rounding errors are
        # assumed to accumulate as a random walk.
        growth = np.where(self._has_exact_sums, 1, np.sqrt(self.n_samples))
        return (self.sum_rtol + 8 * growth * np.finfo(self._working_dtype).eps) * self.raw_squares

    def _select_representative_rows(self) -> IndexArray:
        return np.unique(self._class_indices, return_index=True)[1]

    def _compute_between_class_squares(
        self, x: Array, rows: IndexArray, columns: IndexArray
    ) -> Array:
        """Compute the between-class sum of squares without each row.

        For a centered value x whose class has n_k rows and the centered sum s_k, it changes by

            (s_k − x)² / (n_k − 1) − s_k² / n_k − x² / (n − 1).
        """
        class_indices = self._class_indices[rows]
        class_sizes = self._class_counts[class_indices]
        x = x - self.means[columns]
        class_sums = self._class_sums[class_indices, columns] - class_sizes * self.means[columns]
        return (
            self._full_between_class_squares[columns]
            + (class_sums - x) ** 2 * safe_divide(1.0, class_sizes - 1)
            - class_sums**2 / class_sizes
            - x**2 / (self.n_samples - 1)
        )


class AnovaScorer(_ClassSumScorer):
    """For ``f_classif``: the between-class sum of squares over the total sum of squares."""

    def compute_bounds(self, x: Array, rows: IndexArray, columns: IndexArray) -> Bounds:
        between_squares = self._compute_between_class_squares(x, rows, columns)
        squares, error = self._compute_remaining_squares(x, columns), self._square_errors[columns]
        lower = safe_divide(between_squares - error, squares + error)
        upper = safe_divide(between_squares + error, squares - error)
        # If rounding makes the within-class sum of squares negative, so is the F statistic.
        is_unbounded = (squares <= error) | (upper >= 1)
        return _replace_bounds(
            _remove_bounds((lower, upper), is_unbounded),
            self._is_exactly_constant[columns] | self._is_zero_without_row(x, columns),
            _NAN_SCORE,
        )

    @property
    def _working_dtype(self) -> type:
        is_narrow_integer = self.input_dtype.kind in "biu" and self.input_dtype.itemsize <= 4
        return np.float32 if is_narrow_integer else np.float64

    @cached_property
    def _is_exactly_constant(self) -> Array:
        """A mask of the constant columns whose squared sums are exact, so the score is 0 / 0."""
        significand_bits = np.finfo(self._working_dtype).nmant // 2 - self.n_samples.bit_length()
        first_row = np.ravel(to_dense(self.X[:1]))
        return self.is_constant & (np.ldexp(np.frexp(first_row)[0], significand_bits) % 1 == 0)


class ChiSquaredScorer(_ClassSumScorer):
    """For ``chi2``: the between-class sum of squares over the column mean."""

    uses_squares = False

    def compute_bounds(self, x: Array, rows: IndexArray, columns: IndexArray) -> Bounds:
        between_squares = self._compute_between_class_squares(x, rows, columns)
        error = self._square_errors[columns]
        means = self.means[columns] - (x - self.means[columns]) / (self.n_samples - 1)
        mean_error = self.sum_rtol * self.means[columns]
        if self.scaling is not None:
            scale_ratios = self.scaling.scale_ratio[rows, columns]
            means = (means - self.scaling.shift[rows, columns]) * scale_ratios
            mean_error = mean_error * scale_ratios
        lower = safe_divide(np.maximum(between_squares - error, 0), means + mean_error)
        upper = safe_divide(between_squares + error, means - mean_error)
        return _replace_bounds(
            _remove_bounds((lower, upper), means <= mean_error),
            self._is_zero_without_row(x, columns),
            _NAN_SCORE,
        )


def _replace_bounds(bounds: Bounds, mask: Array, score: float) -> Bounds:
    return np.where(mask, score, bounds[0]), np.where(mask, score, bounds[1])


def _remove_bounds(bounds: Bounds, mask: Array) -> Bounds:
    return np.where(mask, -np.inf, bounds[0]), np.where(mask, np.inf, bounds[1])


def _to_wrapping_integers(values: Array) -> Array:
    return values.astype(np.int64).astype(np.uint64)
