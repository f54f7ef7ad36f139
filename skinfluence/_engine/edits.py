"""The m edits of the user's training data that index the last axis of a result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._objective.perturbation import Perturbation, build_indicator_matrix
from .._sklearn.inputs import count_rows
from .._sklearn.pipeline.graph import TransformTrace
from .._sklearn.target_encoding import EncodedTargets
from .._transformers.dataset_edit import DatasetEdit
from .._transformers.sensitivity import TransformerSensitivity, compute_state_change_mask
from .._utils.typing import Array, IndexArray


@dataclass(frozen=True, eq=False)
class EditSet(ABC):
    """Edits of the training data of `state`, each of which is applied alone."""

    state: ExplainerState

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def build_edit(self, index: int) -> DatasetEdit: ...

    @abstractmethod
    def classify_changes(self, test_trace: TransformTrace) -> dict[str, IndexArray]:
        """Return, by transformer name, the `StateChange` from each edit, (m,)."""

    def compute_feasible_mask(self) -> Array:
        """Return a mask of the edits after which the estimator can be refitted, (m,)."""
        return np.ones(len(self), bool)

    def compute_state_change_mask(self, test_trace: TransformTrace) -> Array:
        """Return a mask of the edits that change a transformer, (m,)."""
        return compute_state_change_mask(self.classify_changes(test_trace), len(self))

    def compute_sensitivity(self, test_trace: TransformTrace) -> TransformerSensitivity | None:
        """Compute how each edit changes the transformers; None if none does."""
        return self.state.sensitivity_analyzer.build_refit_only_sensitivity(
            self.classify_changes(test_trace), len(self)
        )


@dataclass(frozen=True, eq=False)
class GroupRemovals(EditSet):
    """Edit k drops the rows that perturbation k drops."""

    perturbation: Perturbation

    def __len__(self) -> int:
        return len(self.perturbation)

    def build_edit(self, index: int) -> DatasetEdit:
        indicator = self.perturbation.drop_indicator
        start, stop = indicator.indptr[index : index + 2]
        return DatasetEdit(self.state.n_samples, np.sort(indicator.indices[start:stop]))

    def classify_changes(self, test_trace: TransformTrace) -> dict[str, IndexArray]:
        return self.state.sensitivity_analyzer.classify_changes_on_removal(
            self.perturbation.drop_indicator, test_trace
        )


class RowRemovals(EditSet):
    """Edit i drops training row i. Only these edits have first-order transformer effects."""

    def __len__(self) -> int:
        return self.state.n_samples

    def build_edit(self, index: int) -> DatasetEdit:
        return DatasetEdit(len(self), np.array([index]))

    def classify_changes(self, test_trace: TransformTrace) -> dict[str, IndexArray]:
        return self.state.sensitivity_analyzer.classify_changes_on_removal(
            build_indicator_matrix(np.arange(len(self)), len(self)), test_trace
        )

    def compute_feasible_mask(self) -> Array:
        return self.state.compute_removable_mask()

    def compute_sensitivity(self, test_trace: TransformTrace) -> TransformerSensitivity | None:
        return self.state.sensitivity_analyzer.compute_loo_sensitivity(test_trace)


@dataclass(frozen=True, eq=False)
class Relabelings(EditSet):
    """Edit k gives row ``row_indices[k]`` the label in row k of `new_targets`."""

    row_indices: IndexArray
    new_targets: EncodedTargets

    def __len__(self) -> int:
        return len(self.row_indices)

    def build_edit(self, index: int) -> DatasetEdit:
        return DatasetEdit(
            self.state.n_samples,
            relabeled_indices=self.row_indices[[index]],
            new_targets=self.new_targets.select_rows(np.array([index])),
        )

    def classify_changes(self, test_trace: TransformTrace) -> dict[str, IndexArray]:
        return self.state.sensitivity_analyzer.classify_changes_on_relabeling(len(self))

    def compute_feasible_mask(self) -> Array:
        return self.state.compute_removable_mask()[self.row_indices]


@dataclass(frozen=True, eq=False)
class Additions(EditSet):
    """Edit k adds the new rows ``member_indices[k]``, which is one index or an array of them."""

    new_rows_trace: TransformTrace
    new_targets: EncodedTargets
    member_indices: IndexArray | list[IndexArray]

    def __len__(self) -> int:
        return len(self.member_indices)

    def build_edit(self, index: int) -> DatasetEdit:
        row_indices = np.atleast_1d(self.member_indices[index])
        return DatasetEdit(
            self.state.n_samples,
            added_trace=self.new_rows_trace.select_rows(row_indices),
            new_targets=self.new_targets.select_rows(row_indices),
        )

    def classify_changes(self, test_trace: TransformTrace) -> dict[str, IndexArray]:
        n_new_rows = count_rows(self.new_rows_trace.outputs)
        return self.state.sensitivity_analyzer.classify_changes_on_addition(
            build_indicator_matrix(self.member_indices, n_new_rows), self.new_rows_trace, test_trace
        )
