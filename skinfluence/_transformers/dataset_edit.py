"""One perturbation of the untransformed training data."""

from dataclasses import dataclass, field

import numpy as np

from .._sklearn.inputs import concatenate_rows, count_rows, take_rows
from .._sklearn.pipeline.graph import TransformTrace
from .._sklearn.target_encoding import EncodedTargets
from .._utils.typing import Array, Data, IndexArray


def _make_empty_indices() -> IndexArray:
    return np.zeros(0, np.intp)


@dataclass(frozen=True, eq=False)
class DatasetEdit:
    """A removal, relabeling or addition of rows, on a training set of `n_samples` rows.

    The rows are specified by `dropped_indices`, `relabeled_indices` or `added_trace`, respectively.
    With none of them, the edit is the identity.
    """

    n_samples: int
    dropped_indices: IndexArray = field(default_factory=_make_empty_indices)
    relabeled_indices: IndexArray = field(default_factory=_make_empty_indices)
    added_trace: TransformTrace | None = None
    # The targets of the relabeled rows, or of the added rows.
    new_targets: EncodedTargets | None = None

    @property
    def kept_indices(self) -> IndexArray:
        return np.delete(np.arange(self.n_samples), self.dropped_indices)

    @property
    def n_added(self) -> int:
        return (
            0
            if self.added_trace is None or self.new_targets is None
            else len(self.new_targets.original_y)
        )

    def apply_to_rows(self, training_data: Data, added_data: Data = None) -> Data:
        """Return the kept rows of `training_data`, followed by `added_data` if rows are added."""
        # Index even if no row is dropped, so that every refit has the same memory layout. Another
        # layout changes the rounding, and so how a transformer such as KNNImputer breaks ties.
        kept_rows = take_rows(training_data, self.kept_indices)
        return kept_rows if self.added_trace is None else concatenate_rows(kept_rows, added_data)

    def apply_to_weights(self, sample_weight: Array | None) -> Array | None:
        return (
            None
            if sample_weight is None
            else self.apply_to_rows(sample_weight, np.ones(self.n_added))
        )

    def apply_to_fit_params(self, fit_params: dict[str, Array]) -> dict[str, Array]:
        """Return the edited version of a transformer's `fit_params`, which have one entry per row.

        A metadata request may rename them, so they are distinguished by dtype: weights are floats
        and group ids are integers. An added row has weight 1 and a group of its own.
        """
        return {
            name: self.apply_to_rows(
                values,
                np.ones(self.n_added)
                if values.dtype.kind == "f"
                else values.max() + 1 + np.arange(self.n_added),
            )
            for name, values in fit_params.items()
        }

    def apply_to_targets(self, y: Data) -> Data:
        """Return the edited version of `y`, the targets before encoding."""
        if self.new_targets is None:
            return self.apply_to_rows(y)
        new_y = self.new_targets.original_y.reshape(-1, *np.shape(y)[1:])
        if self.added_trace is not None:
            return self.apply_to_rows(y if hasattr(y, "iloc") else np.asarray(y), new_y)
        source_indices = np.arange(self.n_samples)
        source_indices[self.relabeled_indices] = self.n_samples + np.arange(count_rows(new_y))
        edited_y = take_rows(
            concatenate_rows(y if hasattr(y, "iloc") else np.asarray(y), new_y), source_indices
        )
        return edited_y.set_axis(y.index) if hasattr(y, "iloc") else edited_y
