"""Perturbations of the training data: dropped, added or relabelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from .._utils.typing import Array, IndexArray, Matrix, RowIndexer
from .design_matrix import DesignMatrix
from .weights import RowWeights


@dataclass(frozen=True, eq=False)
class AddedRows:
    """Rows outside the training set, encoded like the objective's design, targets and weights."""

    design: DesignMatrix
    y: Array
    weights: RowWeights

    def select_rows(self, row_indices: RowIndexer) -> "AddedRows":
        return AddedRows(
            self.design.select_rows(row_indices),
            self.y[:, row_indices],
            self.weights.select_rows(row_indices),
        )


@dataclass(frozen=True, eq=False)
class Perturbation:
    """A batch of m separate perturbations, each dropping training rows and adding `new_rows`.

    Relabelling is a drop plus an addition. `Objective.apply_perturbation` computes the
    resulting class weights and penalties.
    """

    # Sparse 0/1 matrices, (m, n) and (m, n_new_rows).
    drop_indicator: Matrix
    add_indicator: Matrix = None
    new_rows: AddedRows | None = None

    @classmethod
    def from_dropped_rows(
        cls, groups: Sequence[IndexArray] | IndexArray, n_samples: int
    ) -> "Perturbation":
        """Create one perturbation per group, or per row index if `groups` is a 1-D array."""
        return cls(build_indicator_matrix(groups, n_samples))

    @classmethod
    def from_added_rows(
        cls, new_rows: AddedRows, groups: Sequence[IndexArray] | IndexArray, n_samples: int
    ) -> "Perturbation":
        return cls(
            sparse.csr_array((len(groups), n_samples)),
            build_indicator_matrix(groups, new_rows.design.n),
            new_rows,
        )

    @classmethod
    def from_relabeled_rows(
        cls, row_indices: IndexArray, new_rows: AddedRows, n_samples: int
    ) -> "Perturbation":
        return cls(
            build_indicator_matrix(row_indices, n_samples),
            build_indicator_matrix(np.arange(len(row_indices)), len(row_indices)),
            new_rows,
        )

    def __len__(self) -> int:
        return self.drop_indicator.shape[0]

    def __getitem__(self, perturbation_indices: RowIndexer) -> "Perturbation":
        """Select perturbations, keeping only the `new_rows` that they add."""
        if self.new_rows is None:
            return replace(self, drop_indicator=self.drop_indicator[perturbation_indices])
        add_indicator = self.add_indicator[perturbation_indices]
        new_row_indices = np.unique(add_indicator.indices)
        return Perturbation(
            self.drop_indicator[perturbation_indices],
            add_indicator[:, new_row_indices],
            self.new_rows.select_rows(new_row_indices),
        )

    def compute_stratum_weight_deltas(self, weights: RowWeights) -> Array:
        """Compute each perturbation's change in `weights.stratum_totals`, (m, 1 or K, S)."""
        deltas = -weights.sum_per_stratum(self.drop_indicator * weights.stratum_weight)
        if self.new_rows is not None:
            deltas += self.new_rows.weights.sum_per_stratum(
                self.add_indicator * self.new_rows.weights.stratum_weight
            )
        return deltas


def build_indicator_matrix(groups: Sequence[IndexArray] | IndexArray, n_samples: int) -> Matrix:
    """Build a CSR indicator matrix, (len(groups), n_samples). A 1-D array means singletons."""
    if isinstance(groups, np.ndarray) and groups.ndim == 1:
        indices, indptr = groups, np.arange(len(groups) + 1)
    else:
        indices = np.concatenate([np.zeros(0, np.intp), *groups])
        indptr = np.cumsum([0, *map(len, groups)])
    return sparse.csr_array(
        (np.ones(len(indices)), indices.copy(), indptr), (len(groups), n_samples)
    )
