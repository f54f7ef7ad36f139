"""The data of a search, and the training rows that remain after the slices found so far."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array, IndexArray
from .columns import ColumnSet
from .conditions import Conjunction
from .index import MIN_SLICE_SIZE, ConditionIndex
from .proposals import SliceProposer
from .statistics import split_validation_rows


@dataclass(frozen=True, eq=False)
class SliceProblem:
    """The input of a search. Its N rows are n training rows, and then t validation rows."""

    column_set: ColumnSet
    # (outputs, N): class indices or targets; and each output's class count, 0 for regression.
    targets: Array
    class_counts: list[int]
    # The mask of the training rows with a positive sample weight, (n,).
    has_weight: Array
    # Maps m sets of training rows to the exact change in each validation loss, (t, m).
    compute_loss_changes: Callable[[list[IndexArray]], Array]
    # Maps a set of training rows to the targets or class indicators of the validation rows minus
    # the predictions of an exact refit without it, (t, d). None if predictions are not means.
    compute_residuals: Callable[[IndexArray], Array] | None


class Candidate(NamedTuple):
    conjunction: Conjunction
    # The rows that meet the conjunction, (N,).
    mask: Array
    # The further change in each validation loss, after the earlier slices were dropped, (t,).
    loss_changes: Array


class SearchState:
    """The index of conditions, the split of the validation rows, and the dropped rows."""

    def __init__(self, problem: SliceProblem) -> None:
        self.problem = problem
        self.train_count = len(problem.has_weight)
        self.index = ConditionIndex(problem.column_set, self.train_count)
        row_count = self.index.row_count
        # Each row's combination of classes, (N,).
        self.strata = np.zeros(row_count, np.intp)
        if any(problem.class_counts):
            self.strata = np.unique(problem.targets, axis=1, return_inverse=True)[1].ravel()
        # Masks of the validation rows, (t,).
        self.is_search = split_validation_rows(self.strata[self.train_count :])
        self.is_held_out = ~self.is_search
        # The training rows that have weight and are in no earlier slice, (N,).
        self.is_active = np.pad(problem.has_weight, (0, row_count - self.train_count))
        self.proposer = SliceProposer(
            problem.column_set,
            self.index,
            problem.targets,
            problem.class_counts,
            np.pad(self.is_search, (self.train_count, 0)),
        )
        self._dropped_rows = np.zeros(0, np.intp)
        self._dropped_loss_changes = np.zeros(len(self.is_search))

    def get_training_rows(self, mask: Array) -> IndexArray:
        return np.flatnonzero(mask[: self.train_count])

    def count_active_rows(self, conjunction: Conjunction) -> int:
        return int((self.index.compute_mask(conjunction) & self.is_active).sum())

    def is_removable(self, mask: Array) -> bool:
        """Return True if the rows of `mask` are enough for a slice, and leave every class."""
        is_kept = self.is_active & ~mask
        if (self.is_active & mask).sum() < MIN_SLICE_SIZE or not is_kept.any():
            return False
        return not any(self.problem.class_counts) or all(
            np.isin(y[self.is_active], y[is_kept]).all() for y in self.problem.targets
        )

    def compute_further_changes(self, row_sets: list[IndexArray]) -> Array:
        """Compute the loss changes if each set is dropped after the earlier slices, (t, m)."""
        unions = [np.union1d(rows, self._dropped_rows) for rows in row_sets]
        return self.problem.compute_loss_changes(unions) - self._dropped_loss_changes[:, None]

    def compute_residuals(self, mask: Array) -> tuple[Array, Array]:
        """Compute the residuals before and after the rows of `mask` are dropped too, (t, d)."""
        assert self.problem.compute_residuals is not None
        union = np.union1d(self.get_training_rows(mask), self._dropped_rows)
        compute = self.problem.compute_residuals
        return compute(self._dropped_rows), compute(union)

    def drop_slice(self, candidate: Candidate) -> None:
        self._dropped_rows = np.union1d(self._dropped_rows, self.get_training_rows(candidate.mask))
        self._dropped_loss_changes = self._dropped_loss_changes + candidate.loss_changes
        self.is_active = self.is_active & ~candidate.mask
