"""The objective's Hessian as a linear operator on batches of parameters, (m, K, p)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._utils.arrays import compute_batched_dot, select_outputs
from .._utils.memory import generate_batches
from .._utils.typing import Array, IndexArray
from .design_matrix import DesignMatrix
from .pointwise_hessian import PointwiseHessian, get_block_slices, sum_per_block


@dataclass(frozen=True, eq=False)
class Hessian:
    """``H = Zᵀ D Z + diag(l2)``, restricted to the free parameters.

    Z is `design`, (n, p); D is the weighted `pointwise_hessian`; `l2` is (1 or K, p).
    """

    design: DesignMatrix
    pointwise_hessian: PointwiseHessian
    l2: Array
    # (K, p): the active set, which an L1 penalty does not fix at zero. None means all parameters.
    free_mask: Array | None = None
    # (p,): the columns whose softmax parameters sum to zero over the classes.
    sum_to_zero_mask: Array | None = None
    # (p,): the columns over which the estimator minimises the norm if the optimum is not unique.
    min_norm_mask: Array | None = None

    @property
    def is_coupled(self) -> bool:
        return self.pointwise_hessian.outer_factor is not None

    @cached_property
    def n_distinct_outputs(self) -> int:
        """The number of outputs, or 1 if all outputs share the same Hessian."""
        arrays = (self.pointwise_hessian.diagonal_term, self.l2, self.free_mask)
        return max(len(array) for array in arrays if array is not None)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_distinct_outputs, self.design.p

    @property
    def solves_per_row(self) -> int:
        """The number of solves for all outputs of one row. Independent outputs share a solve."""
        return self.n_distinct_outputs if self.is_coupled else 1

    @property
    def n_free_params(self) -> int:
        """The order of the dense matrix: the number of parameters in `free_mask`."""
        return (
            self.n_distinct_outputs * self.design.p
            if self.free_mask is None
            else int(self.free_mask.sum())
        )

    def astype(self, dtype: Any) -> "Hessian":
        return replace(
            self,
            design=self.design.astype(dtype),
            pointwise_hessian=self.pointwise_hessian.astype(dtype),
        )

    def project_to_free_subspace(self, V: Array) -> Array:
        """Project V, (m, K, p), onto the constraints of `sum_to_zero_mask` and `free_mask`."""
        if self.sum_to_zero_mask is not None:
            block_sizes = sum_per_block(
                np.ones((self.n_distinct_outputs, 1)), self.pointwise_hessian.block_sizes
            )
            V = V - sum_per_block(V, self.pointwise_hessian.block_sizes) * (
                self.sum_to_zero_mask * (block_sizes > 1) / block_sizes
            ).astype(V.dtype)
        return V if self.free_mask is None else V * self.free_mask

    def compute_hvp(self, V: Array) -> Array:
        """Compute the Hessian-vector products (HVPs) ``H v`` for V, (m, K, p).

        V must be invariant under `project_to_free_subspace`.
        """
        hvp = self.l2 * V
        for design, pointwise_hessian in self._split_row_batches(V):
            hvp += design.rmatmul(pointwise_hessian @ design.matmul(V))
        return hvp if self.free_mask is None else self.project_to_free_subspace(hvp)

    def compute_quadratic_form(self, V: Array) -> Array:
        """Compute ``|vᵀ H v|``, ignoring `free_mask`: (m, K, p) to (m,)."""
        squared_norms = compute_batched_dot(V, self.l2 * V)
        for design, pointwise_hessian in self._split_row_batches(V):
            raw_deltas = design.matmul(V)
            squared_norms += compute_batched_dot(raw_deltas, pointwise_hessian @ raw_deltas)
        return np.abs(squared_norms)

    def _split_row_batches(self, V: Array) -> list[tuple[DesignMatrix, PointwiseHessian]]:
        """Split the rows into batches whose raw predictions for V fit in memory."""
        batches = generate_batches(self.design.n, 2 * len(V) * V.shape[1], max_mib=64)
        if len(batches) == 1:
            return [(self.design, self.pointwise_hessian)]
        return [
            (self.design.select_rows(batch), self.pointwise_hessian.select_rows(batch))
            for batch in batches
        ]

    def compute_diagonal(self) -> Array:
        data_diagonal = self.design.compute_column_sum_squares(
            self.pointwise_hessian.compute_diagonal()
        )
        return np.broadcast_to(data_diagonal + self.l2, self.shape)

    def select_weighted_rows(self, row_indices: IndexArray, weights: Array | float) -> "Hessian":
        """Return the Hessian of `row_indices`, multiplied by `weights`, with the full penalty."""
        pointwise_hessian = self.pointwise_hessian.select_weighted_rows(weights, row_indices)
        return Hessian(
            self.design.select_rows(row_indices),
            pointwise_hessian,
            self.l2,
            self.free_mask,
            self.sum_to_zero_mask,
            self.min_norm_mask,
        )

    def drop_penalty(self) -> "Hessian":
        """Return the data term ``Zᵀ D Z`` alone."""
        return replace(self, l2=np.zeros_like(self.l2))

    def select_columns(self, column_indices: IndexArray) -> "Hessian":
        """Return the principal submatrix for the parameters of `column_indices`."""
        masks = (self.free_mask, self.sum_to_zero_mask, self.min_norm_mask)
        selected_masks = [None if mask is None else mask[..., column_indices] for mask in masks]
        return Hessian(
            self.design.select_columns(column_indices),
            self.pointwise_hessian,
            self.l2[:, column_indices],
            *selected_masks,
        )

    def split_independent_blocks(self) -> list[tuple[slice, "Hessian"]]:
        """Return the output slice and Hessian of each diagonal block of coupled outputs.

        If all outputs share the same Hessian, there is a single block.
        """
        block_sizes = self.pointwise_hessian.block_sizes
        if self.n_distinct_outputs == 1 or (self.is_coupled and block_sizes is None):
            return [(slice(None), self)]
        return [
            (output_slice, self.select_outputs(output_slice))
            for output_slice in get_block_slices(block_sizes or (1,) * self.n_distinct_outputs)
        ]

    def select_outputs(self, output_slice: slice) -> "Hessian":
        """Return the diagonal block of one output, or of all outputs of one softmax."""
        is_softmax_block = output_slice.stop - output_slice.start > 1
        return replace(
            self,
            pointwise_hessian=self.pointwise_hessian.select_outputs(output_slice),
            l2=select_outputs(self.l2, output_slice),
            free_mask=None
            if self.free_mask is None
            else select_outputs(self.free_mask, output_slice),
            sum_to_zero_mask=self.sum_to_zero_mask if is_softmax_block else None,
        )
