"""The rule for ``TargetEncoder``, with each row's cross-fitting fold held fixed."""

from collections.abc import Iterator
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import TargetEncoder

from ..._objective.perturbation import build_indicator_matrix
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.options import ANY_VALUE, BOOLEAN
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, IndexArray, Matrix
from ..adjoint import Adjoint
from .base import assign_unique_ids, classify_groups
from .categories import CategoryCoder
from .input_kinds import DENSE_TABLE_KINDS
from .target_encoder_folds import FixedFoldsEncoderRule

# The step size of forward differences, relative to the target's standard deviation.
_RELATIVE_STEP_SIZE = 1e-6


class _TargetMoments(NamedTuple):
    """The count, sum and sum of squares of the centered targets, per category."""

    row_count: Array
    target_sum: Array
    sum_of_squares: Array

    @classmethod
    def from_category_codes(
        cls, codes: IndexArray, n_categories: int, y: Array
    ) -> "_TargetMoments":
        return cls(*(np.bincount(codes, y**power, n_categories) for power in range(3)))

    def compute_loo_moments(self, category_indices: IndexArray, y: Array) -> "_TargetMoments":
        """Return, for each row i, the moments of ``category_indices[i]`` without ``y[i]``."""
        return _TargetMoments(
            *(moment[category_indices] - y**power for power, moment in enumerate(self))
        )

    @property
    def mean(self) -> Array:
        return safe_divide(self.target_sum, self.row_count)

    @property
    def variance(self) -> Array:
        return np.maximum(safe_divide(self.sum_of_squares, self.row_count) - self.mean**2, 0)


class TargetEncoderRule(FixedFoldsEncoderRule):
    """Category c is encoded as ``λ_c mean_c + (1 − λ_c) global_mean``.

    There is one encoding table per fold, fitted on the rows outside that fold, and one for the test
    rows, fitted on all rows. In each table, the change in a dropped row's own category is exact.
    The change in the other entries, through the global mean and variance, is linearized.
    """

    supported_options = {
        TargetEncoder: {
            "categories": ("auto", list),
            "target_type": ("auto", "continuous", "binary", "multiclass"),
            "smooth": ("auto", Real),
            # `supports_transformer` checks the splits.
            "cv": ANY_VALUE,
            "shuffle": (*BOOLEAN, "deprecated"),
            "random_state": ANY_VALUE,
        }
    }
    supported_input_kinds = DENSE_TABLE_KINDS
    supported_fit_params = frozenset({"groups"})
    has_derivative = True

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        if not super().supports_transformer(node):
            return False
        encoder = node.transformer
        if encoder.target_type_ == "binary" and len(encoder.classes_) != 2:
            return False
        # scikit-learn encodes an unknown training category by the last fold's mean, in all folds.
        return encoder.categories == "auto" or bool(
            CategoryCoder(encoder, node.training_inputs).training_codes.min() >= 0
        )

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Unique ids for the rows whose removal changes the classes or the target type, (n,)."""
        y = np.ravel(self.node.y)
        if self.transformer.classes_ is not None:
            _, class_indices, class_counts = np.unique(y, return_inverse=True, return_counts=True)
            return assign_unique_ids(class_counts[class_indices] == 1)
        # Without its only fraction, a continuous target is inferred to hold class labels.
        is_fraction = y.astype(np.float64) % 1 != 0
        is_inferred = self.transformer.target_type == "auto"
        return assign_unique_ids(is_fraction & (is_inferred and is_fraction.sum() == 1))

    @cached_property
    def relative_state_change(self) -> Array:
        """``|Δencoding_c| √(frequency_c) / std`` for each dropped row's category c, (n,).

        It is the maximum over the output columns and the encoding tables.
        """
        max_changes = np.zeros(self.n_samples)
        for feature_index, y in self._iter_feature_target_pairs():
            codes = self._training_category_codes[:, feature_index]
            for row_indices in self._training_indices_per_fold:
                encodings, category_deltas, *_ = self._compute_encodings_and_loo_deltas(
                    codes, y, row_indices
                )
                category_fractions = np.bincount(codes)[codes[row_indices]] / self.n_samples
                relative_changes = safe_divide(
                    np.abs(category_deltas) * np.sqrt(category_fractions), encodings[codes].std()
                )
                max_changes[row_indices] = np.maximum(max_changes[row_indices], relative_changes)
        return max_changes

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        """Compute ``Σ_c T_c Δencoding_c``, summed over output columns and tables, (B, n).

        ``T_c`` is the sum of G over the rows of category c that the table encodes. Dropping a row
        changes only the tables that were fitted on it.
        """
        test_codes = self._coder.compute_codes(test_record.inputs) + 1
        table_ids = np.append(self._fold_ids, np.full(len(test_codes), self._fold_ids.max() + 1))
        effect = np.zeros((adjoint.shape[0], self.n_samples))
        for column, (feature_index, y) in enumerate(self._iter_feature_target_pairs()):
            G = adjoint.select_columns(np.array([column])).to_dense()[..., 0]
            codes = self._training_category_codes[:, feature_index]
            all_codes = np.append(codes, test_codes[:, feature_index])
            for fold, row_indices in enumerate(self._training_indices_per_fold):
                encodings, category_deltas, global_derivatives, global_deltas = (
                    self._compute_encodings_and_loo_deltas(codes, y, row_indices)
                )
                uses_table = table_ids == fold
                table_gradient = G[:, uses_table] @ build_indicator_matrix(
                    all_codes[uses_table], len(encodings)
                )
                effect[:, row_indices] += (
                    table_gradient[:, codes[row_indices]] * category_deltas
                    + table_gradient @ global_derivatives.T @ global_deltas
                )
        return effect

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        is_unknown = self._coder.compute_codes(added_record.inputs) < 0
        return classify_groups(group_matrix, np.asarray(is_unknown.any(axis=1)))

    @cached_property
    def _training_indices_per_fold(self) -> list[IndexArray]:
        """The rows on which each fold's table is fitted, then all rows for the test table."""
        return [np.flatnonzero(self._fold_ids != fold) for fold in range(self._fold_ids.max() + 2)]

    @cached_property
    def _coder(self) -> CategoryCoder:
        return CategoryCoder(self.transformer, self.node.training_inputs)

    @cached_property
    def _training_category_codes(self) -> IndexArray:
        """Category codes that start at 1, with 0 for an unknown category."""
        return self._coder.training_codes + 1

    def _iter_feature_target_pairs(self) -> Iterator[tuple[int, Array]]:
        """Yield the input feature index and the centered target of each output column."""
        y = np.ravel(self.node.y)
        classes = self.transformer.classes_
        targets = [y] if classes is None else [y == label for label in classes[len(classes) == 2 :]]
        for feature_index in range(self._training_category_codes.shape[1]):
            for target in np.array(targets, np.float64):
                yield feature_index, target - target.mean()

    def _compute_encodings_and_loo_deltas(
        self, codes: IndexArray, y: Array, row_indices: IndexArray
    ) -> tuple[Array, ...]:
        """Compute the table fitted on the r `row_indices`, and its change without each of them.

        Returns
        -------
        encodings : ndarray of shape (C,)
            The encoding of each category code.
        category_deltas : ndarray of shape (r,)
            The change in the dropped row's own category, minus the linear term below.
        global_derivatives : ndarray of shape (2, C)
            The encodings' derivatives in the global mean and variance, by forward differences.
        global_deltas : ndarray of shape (2, r)
            The changes in the global mean and variance. The linear term of the table's change
            is ``global_derivatives.T @ global_deltas``.
        """
        table_size = len(max(self.transformer.categories_, key=len)) + 1
        row_codes = codes[row_indices]
        y = y[row_indices]
        category_moments = _TargetMoments.from_category_codes(row_codes, table_size, y)
        # Unknown categories are not counted.
        category_moments.row_count[0] = 0
        global_moments = _TargetMoments.from_category_codes(0 * row_codes, 1, y)
        loo_moments = global_moments.compute_loo_moments(0 * row_codes, y)
        encodings = self._compute_smoothed_encodings(
            category_moments, global_moments.mean, global_moments.variance
        )
        step_size = _RELATIVE_STEP_SIZE * (y.std() or 1)
        global_derivatives = np.array(
            [
                (
                    self._compute_smoothed_encodings(
                        category_moments, global_moments.mean + step_size, global_moments.variance
                    )
                    - encodings
                )
                / step_size,
                (
                    self._compute_smoothed_encodings(
                        category_moments,
                        global_moments.mean,
                        global_moments.variance + step_size**2 / _RELATIVE_STEP_SIZE,
                    )
                    - encodings
                )
                * _RELATIVE_STEP_SIZE
                / step_size**2,
            ]
        )
        global_deltas = np.array(
            [loo_moments.mean - global_moments.mean, loo_moments.variance - global_moments.variance]
        )
        loo_encodings = self._compute_smoothed_encodings(
            category_moments.compute_loo_moments(row_codes, y),
            loo_moments.mean,
            loo_moments.variance,
        )
        return (
            encodings,
            loo_encodings
            - encodings[row_codes]
            - (global_derivatives[:, row_codes] * global_deltas).sum(axis=0),
            global_derivatives,
            global_deltas,
        )

    def _compute_smoothed_encodings(
        self, category_moments: _TargetMoments, global_mean: Array, global_variance: Array
    ) -> Array:
        """Compute ``λ_c mean_c + (1 − λ_c) global_mean``, as ``TargetEncoder`` does.

        ``λ_c = n_c / (n_c + smooth)``, where ``smooth="auto"`` means
        ``variance_c / global_variance``.
        """
        count = np.maximum(category_moments.row_count, 0)
        if self.transformer.smooth == "auto":
            weight = safe_divide(
                global_variance * count, global_variance * count + category_moments.variance
            )
        else:
            weight = safe_divide(count, count + self.transformer.smooth)
        return weight * category_moments.mean + (1 - weight) * global_mean
