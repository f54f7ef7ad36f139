"""Refit a ``TargetEncoder`` with each row's cross-fitting fold held fixed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import TargetEncoder

from ..._sklearn.inputs import count_rows, take_rows
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.proxies import RefitProxy, TransformerProxy, TransformRecord
from ..._sklearn.seeding import build_target_encoder_splitter
from ..._utils.typing import Array, Data, Estimator, IndexArray
from ..dataset_edit import DatasetEdit
from .base import TransformerRule


class FixedFoldsEncoderRule(TransformerRule):
    """Any ``TargetEncoder`` whose splits partition the rows. It takes the general path."""

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        if not isinstance(node.transformer, TargetEncoder) or not super().supports_transformer(
            node
        ):
            return False
        return all(
            np.array_equal(np.sort(np.concatenate(split)), np.arange(count_rows(node.y)))
            for split in _iter_splits(node)
        )

    def build_refit_proxy(
        self, edit: DatasetEdit, y: Data, test_record: TransformRecord | None
    ) -> TransformerProxy | None:
        # Added rows are assigned to the folds round-robin.
        added_fold_ids = np.arange(edit.n_added) % (self._fold_ids.max() + 1)
        return _FixedFoldsEncoderProxy(
            self.node.unfitted_transformer, y, edit.apply_to_rows(self._fold_ids, added_fold_ids)
        )

    @cached_property
    def _fold_ids(self) -> IndexArray:
        fold_ids = np.zeros(self.n_samples, np.intp)
        for fold, (_, row_indices) in enumerate(_iter_splits(self.node)):
            fold_ids[row_indices] = fold
        return fold_ids


def _iter_splits(node: TransformerNode) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield the training and held-out rows of each fold with which `node` was cross-fitted."""
    encoder = clone(node.unfitted_transformer)
    splitter = build_target_encoder_splitter(encoder, node.y, encoder.random_state)
    yield from splitter.split(node.training_inputs, node.y, node.fit_params.get("groups"))


class _FixedFoldsEncoderProxy(RefitProxy):
    """Refits a ``TargetEncoder`` with the given `fold_ids` instead of a new split."""

    def __init__(self, transformer: Estimator, y: Data, fold_ids: IndexArray) -> None:
        super().__init__(transformer, y, {})
        self.fold_ids = fold_ids

    def fit_transform(self, X: Data, y: Data = None, **params: object) -> Data:
        """Fit on all rows, and return each fold encoded by a fit on the other folds.

        The result has the container type that the encoder's ``set_output`` specifies.
        """
        self.transformer = clone(self.transformer).fit(X, self.y)
        full_fit_outputs = self.transformer.transform(X)
        encoded = np.array(full_fit_outputs)
        fold_encoder = clone(self.transformer).set_params(target_type=self.transformer.target_type_)
        for fold in np.unique(self.fold_ids):
            training_indices = np.flatnonzero(self.fold_ids != fold)
            held_out_indices = np.flatnonzero(self.fold_ids == fold)
            encoded[held_out_indices] = self._encode_held_out_fold(
                fold_encoder, X, training_indices, held_out_indices
            )
        if isinstance(full_fit_outputs, np.ndarray):
            return encoded
        return (
            type(full_fit_outputs)(encoded, full_fit_outputs.index, full_fit_outputs.columns)
            if hasattr(full_fit_outputs, "iloc")
            else type(full_fit_outputs)(encoded, full_fit_outputs.columns, orient="row")
        )

    def _encode_held_out_fold(
        self,
        encoder: Estimator,
        X: Data,
        training_indices: IndexArray,
        held_out_indices: IndexArray,
    ) -> Array:
        """Encode the rows `held_out_indices` with `encoder` fitted on `training_indices`.

        The result has the columns of the fit on all rows, even if a class is absent.
        """
        y = np.ravel(self.y)
        if (
            self.transformer.classes_ is None
            or np.isin(self.transformer.classes_, y[training_indices]).all()
        ):
            return np.asarray(
                encoder.fit(take_rows(X, training_indices), y[training_indices]).transform(
                    take_rows(X, held_out_indices)
                )
            )
        # A class occurs only in this fold. Encode each class indicator separately to keep its
        # columns.
        classes = self.transformer.classes_[len(self.transformer.classes_) == 2 :]
        continuous_encoder = clone(encoder).set_params(target_type="continuous")
        class_encodings = [
            continuous_encoder.fit(
                take_rows(X, training_indices), 1.0 * (y[training_indices] == label)
            ).transform(take_rows(X, held_out_indices))
            for label in classes
        ]
        return np.stack(class_encodings, axis=-1).reshape(len(held_out_indices), -1)
