"""An index of all single conditions, which sums per-row values over each in one product.

With indicators B, (N, b), of bins, categories and words, and the 0/1 matrix M, (c, b), of the
indicators that make up each condition, the sums of values V, (N, d), are ``M Bᵀ V``, (c, d).
A numeric column thus costs one entry per row, whatever its number of thresholds.
"""

import re
import unicodedata
from collections import Counter
from functools import cache

import numpy as np
from scipy import sparse

from ..._utils.tables import import_optional_dependency
from ..._utils.typing import Array, IndexArray, Matrix
from .columns import Column, ColumnSet, SparseColumns
from .conditions import Condition, Conjunction, select_round_threshold

# The smallest slice, in training rows.
MIN_SLICE_SIZE = 5
# Heuristic: the quantiles of the initial thresholds, which the search then refines.
_THRESHOLD_QUANTILES = np.r_[0.01, 0.025, np.linspace(0.05, 0.95, 19), 0.975, 0.99]
# Heuristic: the most frequent words or categories of a column that are indexed.
_MAX_VALUES_PER_COLUMN = 5000


class ConditionIndex:
    """The conditions on N rows, of which the first `train_count` are training rows.

    Only the training rows determine which conditions exist.
    """

    def __init__(self, column_set: ColumnSet, train_count: int) -> None:
        self.train_count = train_count
        self.row_count = len(column_set.columns[0].values)
        self.conditions: list[Condition] = []
        # The indicators of each column's categories or words, (N, values).
        self.value_indicators: dict[Column, Matrix] = {}
        self._blocks: list[Matrix] = []
        self._indicator_count = 0
        self._indicator_ranges: list[range] = []
        for column in column_set.columns:
            if column.kind == "text":
                self._add_words(column)
                continue
            if column.kind != "date":
                self._add_values(column)
            if column.kind != "category":
                self._add_thresholds(column)
            self._add_missing(column)
        if column_set.sparse_columns is not None:
            self._add_nonzeros(column_set.sparse_columns)

        empty_block = sparse.csc_array((self.row_count, 0))
        self._indicators_by_column = sparse.hstack([empty_block, *self._blocks], format="csc")
        self._indicators = self._indicators_by_column.tocsr()
        self._blocks.clear()
        members = np.array([k for span in self._indicator_ranges for k in span], np.intp)
        offsets = np.cumsum([0, *map(len, self._indicator_ranges)])
        self._membership = sparse.csr_array(
            (np.ones(len(members)), members, offsets), (len(self.conditions), self._indicator_count)
        )
        self.is_label_condition = np.array([c.source == "label" for c in self.conditions], bool)
        # The log of the number of columns times the number of conditions on the same column.
        counts = Counter(condition.name for condition in self.conditions)
        self.description_lengths = {
            name: float(np.log(len(counts) * count)) for name, count in counts.items()
        }
        self.condition_lengths = np.array(
            [self.description_lengths[condition.name] for condition in self.conditions]
        )

    def compute_sums(self, row_indices: IndexArray, values: Array) -> Array:
        """Sum `values`, (N, d), over those of `row_indices` that meet each condition, (c, d)."""
        return self._membership @ (self._indicators[row_indices].T @ values[row_indices])

    def compute_mask(self, conjunction: Conjunction) -> Array:
        """Return the mask of the rows that meet every condition, (N,)."""
        mask = np.ones(self.row_count, bool)
        indicators = self._indicators_by_column
        for condition in conjunction:
            if condition.column is not None:
                mask &= condition.compare_with_threshold()
                continue
            start, stop = indicators.indptr[condition.indicator_index + np.arange(2)]
            is_match = np.zeros(self.row_count, bool)
            is_match[indicators.indices[start:stop]] = True
            mask &= is_match
        return mask

    def _add_block(self, block: Matrix) -> int:
        """Append indicators, (N, k), and return the index of the first."""
        self._blocks.append(sparse.csc_array(block, dtype=float))
        self._indicator_count += block.shape[1]
        return self._indicator_count - block.shape[1]

    def _add_indicator_conditions(self, block: Matrix, fields: list[tuple]) -> Matrix:
        """Add a condition with `fields` for each frequent column of `block`; return those."""
        counts = np.asarray(block[: self.train_count].sum(axis=0)).ravel()
        frequent = np.argsort(-counts, kind="stable")[:_MAX_VALUES_PER_COLUMN]
        frequent = frequent[counts[frequent] >= MIN_SLICE_SIZE]
        block = block[:, frequent]
        for index, k in enumerate(frequent, self._add_block(block)):
            name, source, operator, value = fields[k]
            self.conditions.append(Condition(name, source, operator, value, None, index))
            self._indicator_ranges.append(range(index, index + 1))
        return block

    def _add_values(self, column: Column) -> None:
        values = column.values
        if column.kind == "number":
            # Only integers are tested for equality: they may be codes, and print exactly.
            values = np.where(np.isfinite(values) & (values == np.round(values)), values, np.nan)
        codes, uniques = import_optional_dependency("pandas").factorize(values)
        fields = [(column.name, column.source, "==", value) for value in uniques]
        block = _encode_one_hot(codes, len(uniques))
        self.value_indicators[column] = self._add_indicator_conditions(block, fields)

    def _add_missing(self, column: Column) -> None:
        is_missing = import_optional_dependency("pandas").isna(column.values)
        if column.source == "metadata":
            is_missing[self.train_count :] = False
        if is_missing.any():
            block = _encode_one_hot(np.where(is_missing, 0, -1), 1)
            self._add_indicator_conditions(
                block, [(column.name, column.source, "is missing", None)]
            )

    def _add_words(self, column: Column) -> None:
        vocabulary: dict[str, int] = {}
        word_indices: list[int] = []
        offsets = [0]
        word_pattern = _compile_word_pattern()
        for text in column.values:
            words = word_pattern.findall(text.lower()) if isinstance(text, str) else []
            word_indices.extend(
                vocabulary.setdefault(word, len(vocabulary)) for word in dict.fromkeys(words)
            )
            offsets.append(len(word_indices))
        block = sparse.csr_array(
            (np.ones(len(word_indices)), np.array(word_indices, np.intp), offsets),
            (self.row_count, len(vocabulary)),
        )
        fields = [(column.name, column.source, "contains", word) for word in vocabulary]
        self.value_indicators[column] = self._add_indicator_conditions(block, fields)

    def _add_nonzeros(self, sparse_columns: SparseColumns) -> None:
        fields = [(name, "feature", "!=", 0) for name in sparse_columns.names]
        self._add_indicator_conditions((sparse_columns.matrix != 0).astype(float), fields)

    def _add_thresholds(self, column: Column) -> None:
        train_values = column.values[: self.train_count]
        train_values = train_values[np.isfinite(train_values)]
        distinct = np.unique(train_values)
        if len(distinct) < 2:
            return
        quantiles = np.quantile(train_values, _THRESHOLD_QUANTILES, method="lower")
        gaps = np.unique(np.minimum(np.searchsorted(distinct, quantiles), len(distinct) - 2))
        thresholds = [select_round_threshold(*distinct[gap : gap + 2]) for gap in gaps]
        bins = np.where(np.isnan(column.values), -1, np.searchsorted(thresholds, column.values))
        first = self._add_block(_encode_one_hot(bins, len(thresholds) + 1))
        stop = self._indicator_count
        for boundary, threshold in enumerate(thresholds, first + 1):
            self.conditions.append(Condition(column.name, column.source, "<=", threshold, column))
            self.conditions.append(Condition(column.name, column.source, ">", threshold, column))
            self._indicator_ranges += [range(first, boundary), range(boundary, stop)]


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    """Compile the pattern of a word, with the combining accents and vowel signs that it has."""
    marks = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
    return re.compile(rf"\w[\w{marks}]*")


def _encode_one_hot(codes: Array, code_count: int) -> Matrix:
    """Return the indicators of `codes`, (N, code_count). A code of -1 has none."""
    rows = np.flatnonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), (len(codes), code_count))
