"""Factored representations of one parameter vector for each of m perturbations.

The dense form would be (m, K, p). Each representation can compute selected vectors, and can prepare
its inner products with other vectors, which is all that a query needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._objective.scaling.scaler_updates import FactoredMatrix
from ..._utils.arrays import expand_batch_dims, safe_divide
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, RowIndexer

# Takes r perturbation indices, and returns a newly allocated array of shape (..., r).
PerturbationReader = Callable[[RowIndexer], Array]


class FactoredVectors(Protocol):
    def compute_dense_vectors(self, perturbation_indices: RowIndexer) -> Array:
        """Return the vectors of the selected perturbations, (r, K, p)."""

    def prepare_inner_products(self, V: Array, per_output: bool) -> PerturbationReader:
        """Return a reader of the inner products with `V`, (t, 1 or K, p).

        The reader returns (t, r), or (t, K, r) if `per_output`.
        """


@dataclass(frozen=True, eq=False)
class RowOuterProductVectors:
    """``coef_i ⊗ z_i``, for the row z_i that perturbation i drops or adds."""

    design: DesignMatrix
    # (K, m)
    coef: Array
    # The dtype of the products with the rows.
    dtype: Any = np.float64

    def compute_dense_vectors(self, perturbation_indices: RowIndexer) -> Array:
        return self.design.select_rows(perturbation_indices).compute_rowwise_outer(
            self.coef[:, perturbation_indices]
        )

    def prepare_inner_products(self, V: Array, per_output: bool) -> PerturbationReader:
        design = self.design.astype(self.dtype)
        scale = None
        if self.dtype != np.float64:
            # Normalize V, so that float32 neither overflows nor underflows.
            scale = expand_batch_dims(np.abs(V).max(axis=(1, 2)))
            V = safe_divide(V, scale).astype(self.dtype)

        def read_products(perturbation_indices: RowIndexer) -> Array:
            row_products = design.select_rows(perturbation_indices).matmul(V)
            coef = self.coef[:, perturbation_indices]
            if per_output or len(coef) == 1:
                can_overwrite = row_products.dtype == np.float64 and row_products.shape[1] == len(
                    coef
                )
                products = np.multiply(
                    row_products, coef, out=row_products if can_overwrite else None
                )
            else:
                summed = np.einsum("tkr,kr->tr", row_products, coef.astype(self.dtype))
                products = summed[:, None].astype(np.float64, copy=False)
            if scale is not None:
                products *= scale
            return products if per_output else products[:, 0]

        return read_products


@dataclass(frozen=True, eq=False)
class LowRankVectors:
    """``Σ_s coef_si basis_s``: perturbation i combines S shared basis vectors, per output."""

    # (S, K, p) and (S, 1 or K, m)
    basis: Array
    coef: Array
    # If the right-hand side compensates for a shift of all predictions: the squared H-norm of that
    # shift per unit of `coef`, (S, K), which the solution cancels.
    canceled_squared_norm: Array | float = 0.0

    def compute_dense_vectors(self, perturbation_indices: RowIndexer) -> Array:
        coef = self.coef[..., perturbation_indices].transpose(1, 2, 0)
        output_major = coef @ self.basis.swapaxes(0, 1)
        return output_major.swapaxes(0, 1)

    def prepare_inner_products(self, V: Array, per_output: bool) -> PerturbationReader:
        # (K, t, S)
        basis_products = V.swapaxes(0, 1) @ self.basis.transpose(1, 2, 0)
        if not per_output and self.coef.shape[1] == 1:
            basis_products = basis_products.sum(axis=0, keepdims=True)

        def read_products(perturbation_indices: RowIndexer) -> Array:
            output_major = basis_products @ self.coef[..., perturbation_indices].swapaxes(0, 1)
            if per_output:
                return output_major.swapaxes(0, 1)
            return output_major[0] if len(output_major) == 1 else output_major.sum(axis=0)

        return read_products

    def compute_rowwise_dot(self, design: DesignMatrix) -> Array:
        """Compute the product of vector i with row i of `design`, for all i, (K, m)."""
        products = np.zeros((self.basis.shape[1], design.n))
        is_mostly_zero = np.count_nonzero(self.coef) < self.coef.size / 4
        if is_mostly_zero and len(products) > 1:
            for vector, coef in zip(self.basis, self.coef, strict=True):
                row_indices = np.flatnonzero(coef.any(axis=0))
                products[:, row_indices] += (
                    design.select_rows(row_indices).matmul(vector) * coef[:, row_indices]
                )
        else:
            for batch in generate_batches(len(self.basis), products.size):
                products += (design.matmul(self.basis[batch]) * self.coef[batch]).sum(axis=0)
        return products


@dataclass(frozen=True, eq=False)
class ColumnScaledVectors:
    """`base_vector`, (K, p), scaled for perturbation i by row i of `column_scales`, (m, p)."""

    base_vector: Array
    column_scales: FactoredMatrix

    @cached_property
    def scale_design(self) -> DesignMatrix:
        return DesignMatrix(
            self.column_scales.left_factor, False, dtype=self.column_scales.left_factor.dtype.type
        )

    def compute_dense_vectors(self, perturbation_indices: RowIndexer) -> Array:
        return self.base_vector * self.column_scales.to_dense(perturbation_indices)[:, None]

    def prepare_inner_products(self, V: Array, per_output: bool) -> PerturbationReader:
        column_products = V * self.base_vector
        if not per_output:
            column_products = column_products.sum(axis=1)
        flat_products = column_products.reshape(-1, column_products.shape[-1])
        factor_products = (self.column_scales.right_factor @ flat_products.T).T.reshape(
            *column_products.shape[:-1], -1
        )
        return lambda indices: self.scale_design.select_rows(indices).matmul(factor_products)
