"""Row weights, and how an estimator's ``fit`` recomputes them when rows are added or dropped.

Two settings make a row's weight depend on the other rows. ``class_weight="balanced"`` divides
by the size of the row's class. An estimator that averages its loss divides by the total weight;
at a fixed penalty, dropping rows then increases the remaining weights. In both cases, all rows
of one *stratum* (a class, or the whole training set) are multiplied by the same factor.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from .._utils.arrays import safe_divide
from .._utils.typing import Array, IndexArray, Matrix, RowIndexer


@dataclass(frozen=True, eq=False)
class RowWeights:
    """Sample weights times class weights, for n rows in S strata.

    The leading axis of an array has length 1, or K if the outputs differ.
    """

    # (1 or K, n)
    sample_weight: Array
    # Each row's class, (1 or K, n); zero for regression.
    stratum_ids: IndexArray
    # The class weights, and a mask of those that `reweighting_rule` updates, (1 or K, S).
    class_weights: Array
    recomputed_mask: Array
    # Each row's contribution to its stratum total, (n,): its weight, or 1 if `is_count_based`.
    stratum_weight: Array
    reweighting_rule: Literal["fixed", "averaged", "balanced"] = "fixed"
    is_count_based: bool = False

    @classmethod
    def from_sample_weight(cls, sample_weight: Array) -> "RowWeights":
        """Create fixed weights with a single stratum from `sample_weight`, (n,) or (K, n)."""
        sample_weight = np.atleast_2d(sample_weight)
        n_rows = sample_weight.shape[1]
        return cls(
            sample_weight,
            np.zeros((1, n_rows), np.intp),
            np.ones((1, 1)),
            np.ones((1, 1)),
            np.ones(n_rows),
        )

    @cached_property
    def values(self) -> Array:
        """Each row's weight in the objective, (1 or K, n)."""
        return self.sample_weight * self.broadcast_to_rows(self.class_weights)

    @cached_property
    def nonzero_mask(self) -> Array:
        """A boolean mask of the rows with positive weight in any output, (n,)."""
        return self.values.sum(axis=0) > 0

    @cached_property
    def stratum_totals(self) -> Array:
        """The sum of `stratum_weight` in each stratum, (1 or K, S)."""
        return self.sum_per_stratum(sparse.csr_array(self.stratum_weight[None]))[0]

    def broadcast_to_rows(self, stratum_values: Array) -> Array:
        """Look up the value of each row's stratum: (..., 1 or K, S) to (..., 1 or K, n)."""
        output_indices = np.arange(stratum_values.shape[-2])[:, None]
        return stratum_values[..., output_indices, self.stratum_ids]

    def sum_per_stratum(self, row_values: Matrix) -> Array:
        """Sum sparse `row_values` over the rows of each stratum: (m, n) to (m, 1 or K, S)."""
        (n_outputs, n_rows), n_strata = self.stratum_ids.shape, self.class_weights.shape[1]
        indices = (self.stratum_ids + n_strata * np.arange(n_outputs)[:, None]).T.ravel()
        membership = sparse.csr_array(
            (np.ones(n_outputs * n_rows), indices, n_outputs * np.arange(n_rows + 1)),
            (n_rows, n_outputs * n_strata),
        )
        return (row_values @ membership).toarray().reshape(-1, n_outputs, n_strata)

    def compute_relative_weight_deltas(
        self, stratum_weight_deltas: Array, linearize: bool = False
    ) -> tuple[Array, Array]:
        """Compute the relative change in class weights when the stratum totals t change by Δ.

        Δ is `stratum_weight_deltas`, (m, 1 or K, S). A stratum's weight is proportional to
        ``1 / t_s``, and under the "balanced" rule also to the mean total t̄ of the non-empty
        strata. The relative change is the sum of the two results:

            shared = t̄_new / t̄ − 1 if balanced, else 0       (m, 1 or K, 1)
            per stratum = −(1 + shared) Δ_s / (t_s + Δ_s)    (m, 1 or K, S)

        If `linearize`, they are the first-order terms: ``ΣΔ / Σt`` or 0, and ``−Δ_s / t_s``.
        """
        old_totals, is_balanced = self.stratum_totals, self.reweighting_rule == "balanced"
        if linearize:
            shared_delta = stratum_weight_deltas.sum(-1, keepdims=True) / old_totals.sum(
                -1, keepdims=True
            )
            return is_balanced * shared_delta, -safe_divide(stratum_weight_deltas, old_totals)
        new_totals = old_totals + stratum_weight_deltas
        new_totals[new_totals <= 1e-13 * old_totals] = 0
        # The mean total of the non-empty strata.
        old_mean, new_mean = (
            safe_divide(totals.sum(-1, keepdims=True), (totals > 0).sum(-1, keepdims=True))
            for totals in (old_totals, new_totals)
        )
        shared_delta = is_balanced * (new_mean / old_mean - 1)
        return shared_delta, -(1 + shared_delta) * safe_divide(stratum_weight_deltas, new_totals)

    def compute_updated_class_weights(self, stratum_weight_deltas: Array) -> Array:
        """Compute the class weights after the stratum totals change, (m, 1 or K, S)."""
        shared_delta, stratum_delta = self.compute_relative_weight_deltas(stratum_weight_deltas)
        return self.class_weights * (1 + (shared_delta + stratum_delta) * self.recomputed_mask)

    def build_for_new_rows(self, sample_weight: Array, stratum_ids: IndexArray) -> "RowWeights":
        """Return the weights of new rows under the current class weights."""
        stratum_weight = np.ones(len(sample_weight)) if self.is_count_based else sample_weight
        return replace(
            self,
            sample_weight=sample_weight[None],
            stratum_ids=stratum_ids,
            stratum_weight=stratum_weight,
        )

    def select_rows(self, row_indices: RowIndexer) -> "RowWeights":
        sample_weight, stratum_ids = (
            self.sample_weight[:, row_indices],
            self.stratum_ids[:, row_indices],
        )
        return replace(
            self,
            sample_weight=sample_weight,
            stratum_ids=stratum_ids,
            stratum_weight=self.stratum_weight[row_indices],
        )

    def drop_rows(self, row_indices: IndexArray) -> "RowWeights":
        """Set the weights of `row_indices` to zero, and recompute the class weights."""
        keep_mask = np.ones(len(self.stratum_weight))
        keep_mask[row_indices] = 0
        remaining = replace(
            self,
            sample_weight=self.sample_weight * keep_mask,
            stratum_weight=self.stratum_weight * keep_mask,
        )
        if self.reweighting_rule == "fixed":
            return remaining
        return replace(
            remaining,
            class_weights=self.compute_updated_class_weights(
                (remaining.stratum_totals - self.stratum_totals)[None]
            )[0],
        )

    def with_fixed_values(self, values: Array) -> "RowWeights":
        return replace(
            self,
            sample_weight=values,
            class_weights=np.ones((1, self.class_weights.shape[1])),
            reweighting_rule="fixed",
        )

    def count_rows_per_stratum(self) -> Array:
        """Count the rows with positive weight in each stratum, (1 or K, S)."""
        return self.sum_per_stratum(sparse.csr_array(self.nonzero_mask[None] * 1.0))[0]

    def exclude_last_row_per_class(self, removal_order: IndexArray) -> IndexArray:
        """Return `removal_order` without zero-weight rows and the last row of each class."""
        return exclude_last_row_per_stratum(removal_order, self.nonzero_mask, self.stratum_ids)


def exclude_last_row_per_stratum(
    removal_order: IndexArray, has_weight: Array, stratum_ids: IndexArray
) -> IndexArray:
    """Keep the rows with `has_weight`, except the last of each of `stratum_ids`, (outputs, n)."""
    reversed_order = removal_order[has_weight[removal_order]][::-1]
    last_offsets = [np.unique(ids[reversed_order], return_index=True)[1] for ids in stratum_ids]
    return np.delete(reversed_order, np.concatenate(last_offsets))[::-1]
