"""The arguments of an estimator's ``fit``, stored so that it can be repeated on other rows."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.utils import get_tags

from .._utils.arrays import to_dense
from .._utils.typing import Array, Data, Estimator, IndexArray
from .inputs import check_sample_weight, concatenate_rows, count_rows, take_rows
from .routing import prepare_fit_params, split_sample_weight


@dataclass(frozen=True, eq=False)
class TrainingSet:
    X: Data
    y: Data
    # The final estimator's sample weights, and each row's group index.
    sample_weight: Array | None = None
    groups: IndexArray | None = None
    # The user's other fit parameters. Those with one entry per row are indexed with the rows.
    fit_params: dict[str, Any] = field(default_factory=dict)
    # X is a precomputed kernel, with a column for each training row.
    is_pairwise: bool = False

    @classmethod
    def for_estimator(
        cls,
        estimator: Estimator,
        X: Data,
        y: Data,
        sample_weight: Data,
        groups: IndexArray | None,
        fit_params: dict[str, Any] | None = None,
    ) -> "TrainingSet":
        """Build the arguments of ``estimator.fit``; `fit_params` may hold the weights instead."""
        fit_params = dict(fit_params or {})
        if sample_weight is not None:
            fit_params["sample_weight"] = sample_weight
        weights, other_params = split_sample_weight(estimator, fit_params)
        checked_weights = check_sample_weight(weights, count_rows(y))
        is_pairwise = get_tags(estimator).input_tags.pairwise
        return cls(X, y, checked_weights, groups, other_params, is_pairwise)

    def select_rows(self, row_indices: IndexArray) -> "TrainingSet":
        """Return the subset at `row_indices`, which must be strictly increasing."""
        n_samples = count_rows(self.y)
        if len(row_indices) == n_samples:
            return self
        return replace(
            self,
            X=self.select_inputs(row_indices, row_indices),
            y=take_rows(self.y, row_indices),
            sample_weight=None if self.sample_weight is None else self.sample_weight[row_indices],
            groups=None if self.groups is None else self.groups[row_indices],
            fit_params={
                name: take_rows(value, row_indices)
                if _is_sample_aligned(value, n_samples)
                else value
                for name, value in self.fit_params.items()
            },
        )

    def select_inputs(self, row_indices: IndexArray, train_indices: IndexArray) -> Data:
        """Return a copy of ``X[row_indices]`` as input for a model fitted on `train_indices`."""
        X = take_rows(self.X, row_indices)
        return select_kernel_columns(X, train_indices) if self.is_pairwise else X

    def with_labels(self, labels: Array) -> "TrainingSet":
        """Return a copy whose y is `labels`, (n, columns), with the shape and index of y."""
        labels = labels.reshape(np.shape(self.y))
        if not hasattr(self.y, "iloc"):
            return replace(self, y=labels)
        name_kwargs = {"name": self.y.name} if self.y.ndim == 1 else {"columns": self.y.columns}
        return replace(self, y=type(self.y)(labels, self.y.index, **name_kwargs).infer_objects())

    def with_added_rows(self, X: Data, labels: Array) -> "TrainingSet":
        """Append X with `labels`, (r, columns). Each row has weight 1 and a group of its own."""
        ones, groups = np.ones(len(labels)), self.groups
        if groups is not None:
            groups = np.concatenate([groups, groups.max() + 1 + np.arange(len(labels))])
        y = self.y if hasattr(self.y, "iloc") else np.asarray(to_dense(self.y))
        return replace(
            self,
            X=concatenate_rows(self.X, X),
            y=concatenate_rows(y, labels.reshape(-1, *y.shape[1:])),
            sample_weight=None if self.sample_weight is None else np.r_[self.sample_weight, ones],
            groups=groups,
            fit_params={
                name: np.r_[value, ones] if name == "sample_weight" else value
                for name, value in self.fit_params.items()
            },
        )

    def with_scaled_weights(self, weight_factors: Array) -> "TrainingSet":
        weights = (
            weight_factors if self.sample_weight is None else self.sample_weight * weight_factors
        )
        return replace(self, sample_weight=weights)

    def fit_estimator(self, estimator: Estimator) -> Estimator:
        """Fit a private `estimator` in place, on copies of the data that it could modify."""
        weights = None if self.sample_weight is None else self.sample_weight.copy()
        with prepare_fit_params(estimator, weights, self.groups, self.fit_params) as fit_params:
            return estimator.fit(deepcopy(self.X), deepcopy(self.y), **fit_params)


def select_kernel_columns(X: Data, column_indices: IndexArray) -> Data:
    if hasattr(X, "iloc"):
        return X.iloc[:, column_indices]
    return X.tocsr()[:, column_indices] if hasattr(X, "tocsr") else np.asarray(X)[:, column_indices]


def _is_sample_aligned(value: Any, n_samples: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == n_samples
    return getattr(value, "shape", ())[:1] == (n_samples,)
