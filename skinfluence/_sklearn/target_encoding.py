"""Convert between the user's labels or targets and the targets of a `Loss`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._objective.losses import Loss, TweedieLoss
from .._objective.pointwise_hessian import get_block_slices
from .._utils.typing import Array, Data, IndexArray, RowIndexer
from .inputs import check_targets


class EncodedTargets(NamedTuple):
    # The user's values, (n, columns).
    original_y: Array
    # In the encoding of the loss, (K, n).
    loss_targets: Array
    # Indices into each column's classes, (columns, n); one row of zeros for regression.
    class_indices: IndexArray

    def select_rows(self, row_indices: RowIndexer) -> "EncodedTargets":
        return EncodedTargets(
            self.original_y[row_indices],
            self.loss_targets[:, row_indices],
            self.class_indices[:, row_indices],
        )


@dataclass(frozen=True, eq=False)
class TargetEncoding:
    """The classes, the loss and the number of outputs of each column of y."""

    # None for regression.
    classes: tuple[Array, ...] | None
    # Empty if the encoding only serves label scoring. The targets are then the class indices.
    losses: tuple[Loss, ...]
    output_counts: tuple[int, ...]
    # A loss with a restricted domain, against which the targets are validated.
    domain_loss: TweedieLoss | None = None

    @property
    def output_slices(self) -> list[slice]:
        return get_block_slices(self.output_counts)

    def encode_targets(
        self, y: Data, n_samples: int, argument_names: tuple[str, str] = ("X", "y")
    ) -> EncodedTargets:
        """Validate and encode y, which must have `n_samples` rows.

        `argument_names` are the names of X and y in error messages.
        """
        original_y = check_targets(
            y, n_samples, np.float64 if self.classes is None else None, argument_names
        )
        if original_y.shape[1] != len(self.output_counts):
            raise ValueError(
                f"{argument_names[1]} has {original_y.shape[1]} columns, but the model "
                f"predicts {len(self.output_counts)}."
            )
        if self.domain_loss is not None:
            self.domain_loss.check_targets(original_y)
        if self.classes is None:
            return EncodedTargets(
                original_y, np.ascontiguousarray(original_y.T), np.zeros((1, n_samples), np.intp)
            )
        class_indices = np.array(
            [
                get_class_indices(*pair, argument_names[1])
                for pair in zip(original_y.T, self.classes, strict=True)
            ]
        )
        if not self.losses:
            return EncodedTargets(original_y, class_indices, class_indices)
        columns = zip(self.losses, class_indices, self.classes, strict=True)
        loss_targets = np.vstack(
            [
                loss.encode_targets(column_classes, len(classes))
                for loss, column_classes, classes in columns
            ]
        )
        return EncodedTargets(original_y, loss_targets, class_indices)

    def decode_labels(self, class_indices: IndexArray) -> Array:
        """Convert class indices, (columns, n), to labels, (n, columns)."""
        assert self.classes is not None
        columns = [
            classes[column_classes]
            for classes, column_classes in zip(self.classes, class_indices, strict=True)
        ]
        return np.column_stack(columns)


def build_classification_encoding(
    y: Array, classes: Sequence[Array] | None = None
) -> TargetEncoding:
    """Build the encoding of y, (n, columns). By default, `classes` are its unique labels."""
    if classes is None:
        classes = [np.unique(column) for column in y.T]
    return TargetEncoding(tuple(classes), (), tuple(map(len, classes)))


def build_regression_encoding(n_columns: int) -> TargetEncoding:
    return TargetEncoding(None, (), (1,) * n_columns)


def get_class_indices(labels: Array, classes: Array, argument_name: str = "y") -> IndexArray:
    """Return the index of each label in `classes`; raise ValueError for an unseen label."""
    index_by_label = {label: k for k, label in enumerate(classes.tolist())}
    try:
        return np.array([index_by_label[label] for label in labels.tolist()], np.intp)
    except KeyError as error:
        raise ValueError(
            f"{argument_name} contains the unseen label {error.args[0]!r}; the model was "
            f"fitted on the classes {classes.tolist()}."
        ) from None
