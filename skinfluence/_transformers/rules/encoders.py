"""The rule for ``OneHotEncoder`` and ``OrdinalEncoder``."""

import math
from functools import cached_property, partial
from numbers import Integral, Real

import numpy as np
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from ..._sklearn.pipeline.options import ANY_VALUE, BOOLEAN
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._utils.typing import Array, IndexArray, Matrix
from .base import PiecewiseConstantRule, StateChange, assign_unique_ids
from .categories import CategoryCoder, count_categories_per_group, evaluate_distinct_count_deltas
from .input_kinds import DENSE_TABLE_KINDS

_SHARED_OPTIONS = {
    "categories": ("auto", list),
    "dtype": ANY_VALUE,
    "min_frequency": (None, Real),
    "max_categories": (None, Integral),
}
# The output code of an unknown category, which a one-hot encoder represents by zeros.
_UNKNOWN_CODE = -1
# The output code of NaN in an ordinal encoder.
_MISSING_CODE = -2


class CategoricalEncoderRule(PiecewiseConstantRule):
    """An encoder's state is a function of the category counts and the number of rows.

    The rule evaluates that function for the counts after each removal or addition.
    """

    supported_options = {
        OneHotEncoder: _SHARED_OPTIONS
        | {
            "drop": (None, "first", "if_binary", list, np.ndarray),
            "handle_unknown": ("error", "ignore", "infrequent_if_exist", "warn"),
            "sparse_output": BOOLEAN,
            "feature_name_combiner": ANY_VALUE,
        },
        OrdinalEncoder: _SHARED_OPTIONS
        | {
            "handle_unknown": ("error", "use_encoded_value"),
            "unknown_value": (None, Real),
            "encoded_missing_value": (Real,),
        },
    }
    supported_input_kinds = DENSE_TABLE_KINDS

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        is_discontinuous = np.zeros(self.n_samples, bool)
        for feature_index in self._get_removal_dependent_features():
            codes = self._coder.training_codes[:, feature_index]
            is_discontinuous |= self._find_changing_categories(feature_index)[codes]
        return assign_unique_ids(is_discontinuous)

    def classify_change_on_removal(self, group_matrix: Matrix) -> IndexArray:
        """Return DISCRETE for each group whose removal changes the encoding, else NONE."""
        is_discontinuous = np.zeros(group_matrix.shape[0], bool)
        for feature_index in self._get_removal_dependent_features():
            codes = self._coder.training_codes[:, feature_index]
            is_discontinuous |= self._find_changing_groups(feature_index, -group_matrix, codes)
        return StateChange.DISCRETE * is_discontinuous

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        """Return DISCRETE for each group that has a new category or changes the encoding."""
        added_codes = self._coder.compute_codes(added_record.inputs)
        is_discontinuous = group_matrix @ (added_codes < 0).any(axis=1) > 0
        for feature_index, codes in enumerate(added_codes.T if self._has_grouping else ()):
            is_discontinuous |= self._find_changing_groups(feature_index, group_matrix, codes)
        return StateChange.DISCRETE * is_discontinuous

    @cached_property
    def _coder(self) -> CategoryCoder:
        return CategoryCoder(self.transformer, self.node.training_inputs)

    @cached_property
    def _category_counts(self) -> list[IndexArray]:
        return [
            np.bincount(codes[codes >= 0], minlength=len(categories))
            for codes, categories in zip(
                self._coder.training_codes.T, self.transformer.categories_, strict=True
            )
        ]

    @cached_property
    def _baseline_output_codes(self) -> list[IndexArray]:
        return [
            self._compute_output_codes(feature_index, counts, self.n_samples)
            for feature_index, counts in enumerate(self._category_counts)
        ]

    @property
    def _has_independent_columns(self) -> bool:
        """Whether a category's column can disappear without affecting the model."""
        return self.ignores_zero_columns and isinstance(self.transformer, OneHotEncoder)

    @property
    def _has_grouping(self) -> bool:
        """Whether the encoder groups infrequent categories."""
        return (
            self.transformer.min_frequency is not None
            or self.transformer.max_categories is not None
        )

    def _get_removal_dependent_features(self) -> range:
        """Return the indices of the input columns whose encoding a removal may change."""
        is_invariant = (
            self._has_independent_columns
            and not self._has_grouping
            and self.transformer.drop is None
        )
        return range(0 if is_invariant else self.transformer.n_features_in_)

    def _find_changing_groups(
        self, feature_index: int, signed_group_matrix: Matrix, codes: IndexArray
    ) -> Array:
        """Return a mask of the groups that change the encoding, (m,). Removed rows have sign −1."""
        n_categories = len(self._category_counts[feature_index])
        return evaluate_distinct_count_deltas(
            count_categories_per_group(signed_group_matrix, codes, n_categories),
            signed_group_matrix.sum(axis=1),
            partial(self._is_encoding_changed, feature_index),
        )

    def _find_changing_categories(self, feature_index: int) -> Array:
        """Return whether dropping one row of each category changes the encoding, (C + 1,).

        The last entry is for a row of an unknown category. Categories with equal counts are
        interchangeable, unless ``drop`` or a tie under ``max_categories`` depends on their order.
        So one evaluation per count suffices for the many rare categories of an identifier.
        """
        counts = np.append(self._category_counts[feature_index], 0)
        output_codes = self._baseline_output_codes[feature_index][: len(counts)]
        _, code_indices, code_sizes = np.unique(
            output_codes, return_inverse=True, return_counts=True
        )
        is_grouped = code_sizes[code_indices] > 1
        is_order_dependent = (output_codes < 0) & (self.transformer.max_categories is not None)
        if self.transformer.max_categories is not None:
            is_order_dependent |= ~is_grouped
        is_order_dependent[-2:] = True
        keys = np.column_stack([counts, output_codes < 0, assign_unique_ids(is_order_dependent)])
        _, representatives, key_indices = np.unique(
            keys, return_index=True, return_inverse=True, axis=0
        )
        category_indices = np.arange(len(counts) - 1)
        is_changed = [
            self._is_encoding_changed(feature_index, -1 * (category_indices == category), -1)
            for category in representatives
        ]
        return np.array(is_changed)[key_indices.ravel()]

    def _is_encoding_changed(
        self, feature_index: int, count_deltas: IndexArray, size_delta: int
    ) -> bool:
        counts = self._category_counts[feature_index] + count_deltas
        output_codes = self._compute_output_codes(
            feature_index, counts, self.n_samples + size_delta
        )
        baseline_codes = self._baseline_output_codes[feature_index]
        is_changed = output_codes != baseline_codes
        if self._has_independent_columns:
            # For a category without rows, its own column of zeros is equivalent to no column.
            is_changed[: len(counts)] &= ~(
                (counts == 0)
                & (output_codes[: len(counts)] == _UNKNOWN_CODE)
                & (baseline_codes[: len(counts)] == np.arange(len(counts)))
            )
        return bool(is_changed.any())

    def _compute_output_codes(
        self, feature_index: int, counts: IndexArray, n_rows: int
    ) -> IndexArray:
        """Compute the code of each category, then of an unknown one, after a fit with `counts`.

        The code, (C + 1,), is the ordinal value or the index of the one-hot column. If
        `_has_independent_columns`, a column is instead identified by its category's index, or
        by C for the infrequent categories. Source: scikit-learn's ``preprocessing/_encoders.py``.
        """
        encoder = self.transformer
        categories = encoder.categories_[feature_index]
        codes = np.full(len(counts) + 1, _UNKNOWN_CODE)
        is_known = (counts > 0) | (not isinstance(encoder.categories, str))
        has_nan = isinstance(categories[-1], Real) and math.isnan(categories[-1])
        if isinstance(encoder, OrdinalEncoder) and has_nan and is_known[-1]:
            codes[-2], is_known[-1] = _MISSING_CODE, False
        known_indices = np.flatnonzero(is_known)
        is_infrequent = self._find_infrequent_categories(counts[known_indices], n_rows)
        frequent_indices = known_indices[~is_infrequent]
        column_codes = np.append(frequent_indices, len(counts))
        if not self._has_independent_columns:
            column_codes = np.arange(len(column_codes))
        codes[frequent_indices] = column_codes[:-1]
        codes[known_indices[is_infrequent]] = column_codes[-1]
        if is_infrequent.any() and encoder.handle_unknown in ("infrequent_if_exist", "warn"):
            codes[np.append(~is_known, True)] = column_codes[-1]

        drop = getattr(encoder, "drop", None)
        if isinstance(drop, str):
            if drop == "first" or len(frequent_indices) + is_infrequent.any() == 2:
                codes[codes == column_codes[0]] = _UNKNOWN_CODE
        elif drop is not None and is_known[dropped_index := encoder.drop_idx_[feature_index]]:
            codes[codes == codes[dropped_index]] = _UNKNOWN_CODE
        return codes

    def _find_infrequent_categories(self, counts: IndexArray, n_rows: int) -> Array:
        """Return a mask of the categories that ``min_frequency`` and ``max_categories`` group."""
        min_frequency = self.transformer.min_frequency or 0
        max_categories = self.transformer.max_categories
        is_infrequent = counts < min_frequency * (
            1 if isinstance(min_frequency, Integral) else n_rows
        )
        if max_categories is not None and max_categories <= np.count_nonzero(~is_infrequent):
            # Among equal counts, the later categories stay frequent.
            ascending_indices = np.argsort(counts, kind="stable")
            is_infrequent[ascending_indices[: len(counts) - max_categories + 1]] = True
        return is_infrequent
