"""The K × K Hessian of each row's loss with respect to its raw predictions."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from .._utils.arrays import safe_divide, select_outputs
from .._utils.typing import Array, RowIndexer

# The number of outputs in each independent block; None if there is a single block.
BlockSizes = tuple[int, ...] | None


def get_block_slices(block_sizes: tuple[int, ...]) -> list[slice]:
    return [
        slice(end - size, end)
        for size, end in zip(block_sizes, accumulate(block_sizes), strict=True)
    ]


def sum_per_block(values: Array, block_sizes: BlockSizes) -> Array:
    """Sum (..., K, n) over the outputs of each block. The result broadcasts against `values`."""
    if block_sizes is None:
        return values.sum(axis=-2, keepdims=True)
    sums = np.add.reduceat(
        values, [block.start for block in get_block_slices(block_sizes)], axis=-2
    )
    return np.repeat(sums, block_sizes, axis=-2)


@dataclass(frozen=True, eq=False)
class PointwiseHessian:
    """``D_i = diag(d_i) − u_i u_iᵀ`` for each row i, with one rank-one term per output block.

    d is `diagonal_term`, (K, n), or (1, n) if all outputs share it. u is `outer_factor`,
    (K, n), or None if the outputs are independent. A softmax with probabilities p and row
    weight w has ``d = w p`` and ``u = √w p``.
    """

    diagonal_term: Array
    outer_factor: Array | None = None
    block_sizes: BlockSizes = None

    def __matmul__(self, raw_deltas: Array) -> Array:
        result = self.diagonal_term * raw_deltas
        if self.outer_factor is not None:
            result -= self.outer_factor * sum_per_block(
                self.outer_factor * raw_deltas, self.block_sizes
            )
        return result

    def remove_common_shift(self, raw_deltas: Array) -> Array:
        """Subtract the probability-weighted mean over classes from `raw_deltas`, (..., K, n).

        A shift of all classes is in the null space of D, so it contributes only rounding error.
        """
        if self.outer_factor is None:
            return raw_deltas
        return raw_deltas - sum_per_block(
            safe_divide(self.outer_factor**2, self.diagonal_term) * raw_deltas, self.block_sizes
        )

    def compute_diagonal(self) -> Array:
        """Compute the diagonal of D, including the rank-one term, (1 or K, n)."""
        return (
            self.diagonal_term
            if self.outer_factor is None
            else self.diagonal_term - self.outer_factor**2
        )

    def astype(self, dtype: Any) -> "PointwiseHessian":
        outer_factor = (
            None if self.outer_factor is None else self.outer_factor.astype(dtype, copy=False)
        )
        return PointwiseHessian(
            self.diagonal_term.astype(dtype, copy=False), outer_factor, self.block_sizes
        )

    def select_rows(self, row_indices: RowIndexer) -> "PointwiseHessian":
        outer_factor = None if self.outer_factor is None else self.outer_factor[:, row_indices]
        return PointwiseHessian(self.diagonal_term[:, row_indices], outer_factor, self.block_sizes)

    def select_weighted_rows(
        self, weights: Array | float, row_indices: RowIndexer
    ) -> "PointwiseHessian":
        """Return ``weights * D`` for the rows at `row_indices`."""
        outer_factor = (
            None if self.outer_factor is None else self.outer_factor[:, row_indices] * weights**0.5
        )
        return PointwiseHessian(
            self.diagonal_term[:, row_indices] * weights, outer_factor, self.block_sizes
        )

    def select_outputs(self, output_slice: slice) -> "PointwiseHessian":
        """Return the diagonal block of one output, or of all outputs of one softmax."""
        outer_factor = None if self.outer_factor is None else self.outer_factor[output_slice]
        selected = PointwiseHessian(select_outputs(self.diagonal_term, output_slice), outer_factor)
        return (
            selected
            if output_slice.stop - output_slice.start > 1
            else PointwiseHessian(selected.compute_diagonal())
        )

    def compute_effective_hessian(self, inverse_hessian_form: Array) -> "PointwiseHessian":
        """Compute ``(I + D V)⁻¹ D``, the curvature of a row once the fit has adapted to it.

        V is the diagonal `inverse_hessian_form`, (1 or K, n). By the Sherman-Morrison formula,
        with ``s = 1 / (1 + d V)``, the result has the diagonal term ``s d`` and the outer
        factor ``s u / √(1 − Σ_k s_k u_k² V_k)``.
        """
        shrinkage = 1 / (1 + self.diagonal_term * inverse_hessian_form)
        if self.outer_factor is None:
            return PointwiseHessian(self.diagonal_term * shrinkage)
        outer_factor = self.outer_factor * shrinkage
        denominator = np.maximum(
            1
            - sum_per_block(
                outer_factor * self.outer_factor * inverse_hessian_form, self.block_sizes
            ),
            1e-12,
        )
        return replace(
            self,
            diagonal_term=self.diagonal_term * shrinkage,
            outer_factor=outer_factor / np.sqrt(denominator),
        )

    def sample_probe_vectors(
        self, rng: np.random.Generator, n_probes: int, n_outputs: int
    ) -> Array:
        """Draw random vectors with covariance D, (n_probes, n_outputs, n). D must be unweighted.

        With Rademacher signs ε and ``x = ε √d``, a probe is ``x − u Σ_k x_k``. Negative entries
        of d are clipped to zero.
        """
        signs = rng.choice([-1.0, 1.0], (n_probes, n_outputs, self.diagonal_term.shape[1]))
        noise = signs * np.sqrt(np.maximum(self.diagonal_term, 0))
        return (
            noise
            if self.outer_factor is None
            else noise - self.outer_factor * sum_per_block(noise, self.block_sizes)
        )
