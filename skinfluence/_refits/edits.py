"""The changes to a training set after which an estimator is refitted."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from .._sklearn.inputs import check_targets, count_rows, take_rows
from .._sklearn.training_set import TrainingSet, select_kernel_columns
from .._utils.typing import Array, Data, IndexArray


class Edit(ABC):
    @abstractmethod
    def apply_to(self, training_set: TrainingSet) -> TrainingSet:
        """Return the edited copy of `training_set`."""

    @abstractmethod
    def describe_refit(self) -> str:
        """Return the phrase that follows "The refit" in a message."""

    @property
    def cache_key(self) -> Hashable:
        """The key of the refit in a `RefitCache`; None if it is not cached."""
        return None

    def adapt_kernel(self, test_kernel: Data) -> Data:
        """Return a precomputed kernel with one column for each row of the edited training set."""
        return test_kernel


@dataclass(frozen=True, eq=False)
class Removal(Edit):
    row_indices: IndexArray

    def apply_to(self, training_set: TrainingSet) -> TrainingSet:
        return training_set.select_rows(self._get_kept_indices(count_rows(training_set.y)))

    def describe_refit(self) -> str:
        return f"without rows {np.array2string(self.row_indices, threshold=8)}"

    @property
    def cache_key(self) -> Hashable:
        return np.sort(self.row_indices).tobytes()

    def adapt_kernel(self, test_kernel: Data) -> Data:
        return select_kernel_columns(test_kernel, self._get_kept_indices(np.shape(test_kernel)[1]))

    def _get_kept_indices(self, n_samples: int) -> IndexArray:
        return np.delete(np.arange(n_samples), self.row_indices)


NO_EDIT = Removal(np.zeros(0, np.intp))


def build_row_removals(row_indices: IndexArray) -> list[Removal]:
    """Build one removal for each of `row_indices`."""
    return list(map(Removal, row_indices[:, None]))


@dataclass(frozen=True, eq=False)
class Relabeling(Edit):
    row_index: int
    # The new label in each column of y, (columns,).
    label: Array

    def apply_to(self, training_set: TrainingSet) -> TrainingSet:
        labels = check_targets(training_set.y, count_rows(training_set.y), None)
        labels = labels.astype(np.result_type(labels, self.label))
        labels[self.row_index] = self.label
        return training_set.with_labels(labels)

    def describe_refit(self) -> str:
        return f"with row {self.row_index} relabeled"


@dataclass(frozen=True, eq=False)
class Addition(Edit):
    # All candidate rows and their labels, (n_new, columns), and the indices of those to add.
    X: Data
    labels: Array
    row_indices: IndexArray

    def apply_to(self, training_set: TrainingSet) -> TrainingSet:
        if not len(self.row_indices):
            return training_set
        return training_set.with_added_rows(
            take_rows(self.X, self.row_indices), self.labels[self.row_indices]
        )

    def describe_refit(self) -> str:
        return f"with new rows {np.array2string(self.row_indices, threshold=8)}"
