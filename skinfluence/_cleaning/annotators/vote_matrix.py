"""The votes as a sparse matrix of items by the (annotator, label) pairs that occur."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, IndexArray


@dataclass(frozen=True, eq=False)
class VoteMatrix:
    """The votes of A annotators on n items, among C classes, with P distinct pairs."""

    # 1 where an item has a vote of that pair, (n, P).
    indicators: sparse.csr_array
    # Each pair's annotator and label, (P,).
    pair_annotators: IndexArray
    pair_labels: IndexArray
    annotator_count: int
    class_count: int

    @classmethod
    def from_indices(
        cls,
        item_indices: IndexArray,
        annotator_indices: IndexArray,
        class_indices: IndexArray,
        shape: tuple[int, int, int],
    ) -> "VoteMatrix":
        """Build the matrix from three indices per vote. `shape` is (n, A, C)."""
        item_count, annotator_count, class_count = shape
        pair_ids, pair_indices = np.unique(
            annotator_indices * class_count + class_indices, return_inverse=True
        )
        indicators = sparse.csr_array(
            (np.ones(len(item_indices)), (item_indices, pair_indices)), (item_count, len(pair_ids))
        )
        return cls(indicators, *np.divmod(pair_ids, class_count), annotator_count, class_count)

    def select_pairs(self, is_selected: Array) -> "VoteMatrix":
        """Return the votes of the pairs in the mask `is_selected`, (P,), with the same shape."""
        if is_selected.all():
            return self
        return VoteMatrix(
            self.indicators[:, is_selected],
            self.pair_annotators[is_selected],
            self.pair_labels[is_selected],
            self.annotator_count,
            self.class_count,
        )

    def select_items(self, item_indices: IndexArray) -> "VoteMatrix":
        """Return the votes on the items at `item_indices`, with the same pairs."""
        return replace(self, indicators=self.indicators[item_indices])

    @cached_property
    def pair_vote_counts(self) -> Array:
        """The number of votes of each pair, (P,)."""
        return self.indicators.sum(axis=0)

    @cached_property
    def annotator_vote_counts(self) -> Array:
        """The number of votes of each annotator, (A,)."""
        return self.sum_by_annotator(self.pair_vote_counts)

    @cached_property
    def annotator_label_counts(self) -> Array:
        """The number of each annotator's votes for each label, (C, A)."""
        return self.scatter_pairs(self.pair_vote_counts)

    @cached_property
    def item_vote_counts(self) -> Array:
        """The number of votes on each item, (n,)."""
        return np.diff(self.indicators.indptr)

    @cached_property
    def item_label_counts(self) -> Array:
        """The number of votes for each label on each item, (C, n)."""
        return self.sum_label_scores(np.ones(len(self.pair_labels)))

    @cached_property
    def item_annotator_indicators(self) -> sparse.csr_array:
        """1 where an annotator voted on an item, (n, A)."""
        indicators = self.indicators
        return sparse.csr_array(
            (indicators.data, self.pair_annotators[indicators.indices], indicators.indptr),
            (indicators.shape[0], self.annotator_count),
        )

    def sum_label_scores(self, pair_scores: Array) -> Array:
        """Add each vote's value in `pair_scores`, (P,), to its item and label, (C, n)."""
        item_count = self.indicators.shape[0]
        sums = np.bincount(
            self._vote_cell_indices,
            pair_scores.take(self.indicators.indices),
            self.class_count * item_count,
        )
        return sums.reshape(self.class_count, item_count)

    def sum_label_values(self, item_values: Array) -> Array:
        """Sum ``item_values[label, item]``, from (C, n), over each pair's votes, (P,)."""
        return np.bincount(
            self.indicators.indices,
            item_values.take(self._vote_cell_indices),
            len(self.pair_labels),
        )

    def sum_by_annotator(self, pair_values: Array) -> Array:
        """Sum `pair_values`, (P,), by annotator, (A,)."""
        return np.bincount(self.pair_annotators, pair_values, self.annotator_count)

    def scatter_pairs(self, pair_values: Array) -> Array:
        """Arrange `pair_values`, (P,), by label and annotator, (C, A), with zeros elsewhere."""
        values = np.zeros((self.class_count, self.annotator_count))
        values[self.pair_labels, self.pair_annotators] = pair_values
        return values

    def sum_over_annotator_items(self, item_values: Array) -> Array:
        """Sum `item_values`, (C, n), over the items on which each annotator voted, (C, A)."""
        return _multiply_transposed(item_values, self._annotator_item_indicators)

    def sum_over_pair_items(self, item_values: Array) -> Array:
        """Sum `item_values`, (C, n), over the items that have a vote of each pair, (C, P)."""
        return _multiply_transposed(item_values, self._pair_item_indicators)

    def sum_over_item_annotators(self, annotator_values: Array) -> Array:
        """Sum `annotator_values`, (C, A), over each item's annotators, (C, n)."""
        return _multiply_transposed(annotator_values, self.item_annotator_indicators)

    def sum_over_item_pairs(self, pair_values: Array) -> Array:
        """Sum `pair_values`, (C, P), over each item's votes, (C, n)."""
        return _multiply_transposed(pair_values, self.indicators)

    def count_other_labels(self) -> tuple[Array, Array]:
        """Count the labels that others gave to each annotator's items, each (C, A).

        Each shared item counts once, divided among its other votes. The second result is the
        expectation under the label frequencies of all other annotators.
        """
        other_vote_weights = safe_divide(1, self.item_vote_counts - 1)
        is_shared = other_vote_weights > 0
        observed = self.sum_over_annotator_items(self.item_label_counts * other_vote_weights)
        observed -= self.scatter_pairs(other_vote_weights @ self.indicators)
        shared_counts = is_shared @ self.item_annotator_indicators
        own_counts = self.scatter_pairs(is_shared @ self.indicators)
        other_counts = own_counts.sum(axis=1, keepdims=True) - own_counts + 1
        expected = shared_counts * other_counts / other_counts.sum(axis=0)
        return observed, expected

    @cached_property
    def _annotator_item_indicators(self) -> sparse.csc_array:
        return self.item_annotator_indicators.T

    @cached_property
    def _pair_item_indicators(self) -> sparse.csc_array:
        return self.indicators.T

    @cached_property
    def _vote_cell_indices(self) -> IndexArray:
        """Each vote's flat index into an array of shape (C, n)."""
        item_count = self.indicators.shape[0]
        item_indices = np.repeat(np.arange(item_count), self.item_vote_counts)
        return self.pair_labels[self.indicators.indices] * item_count + item_indices


def _multiply_transposed(values: Array, matrix: sparse.sparray) -> Array:
    """Compute ``values @ matrix.T``. Written so, SciPy would build two transposes in each call."""
    return np.ascontiguousarray((matrix @ values.T).T)
