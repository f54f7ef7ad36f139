"""The LiSSA recursion (Agarwal, Bullins and Hazan, 2017)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._linalg.inverse import InverseHessianOperator
from .._objective.hessian import Hessian
from .._utils.arrays import compute_batched_dot, expand_batch_dims, safe_divide
from .._utils.typing import Array


class DivergenceError(ValueError):
    """The LiSSA recursion grew without bound."""


@dataclass(frozen=True, eq=False)
class LissaRecursion:
    """``x ← x + M (b − H_batch x) / scale``, from ``x = M b / scale``.

    With ``M = I / n`` and uniform sampling this is the published recursion
    ``u ← v + u − H_mean u / scale`` for ``u = n · scale · x``.
    """

    hessian: Hessian
    preconditioner: InverseHessianOperator | None
    scale: float
    batch_size: int
    # Cumulative sampling probabilities; None for uniform.
    sampling_cdf: Array | None = None
    # Return the mean of the second half of the iterates, not the last one.
    is_tail_averaged: bool = False

    def estimate_inverse_hvp(self, B: Array, depth: int, seed: np.random.SeedSequence) -> Array:
        """Estimate ``H⁻¹ B``, (m, K, p), by `depth` iterations on batches drawn from `seed`.

        Raises `DivergenceError` if an iterate exceeds 1000 times the linear growth bound.
        """
        x = self._apply_preconditioner(B) / self.scale
        # While every iteration is a contraction, x grows at most linearly.
        initial_norm, tail_sum = np.sqrt(compute_batched_dot(x, x)), np.zeros(B.shape)
        tail_length = depth - depth // 2
        with np.errstate(over="ignore", invalid="ignore"):
            for iteration, batch_hessian in enumerate(
                self.iter_batch_hessians(depth, seed), start=1
            ):
                x += self._apply_preconditioner(B - batch_hessian.compute_hvp(x)) / self.scale
                if self.is_tail_averaged and iteration > depth - tail_length:
                    tail_sum += x
                is_check_due = iteration % 16 == 0 or iteration == depth
                if (
                    is_check_due
                    and not (
                        np.abs(x).max(axis=(1, 2)) <= 1e3 * (iteration + 1) * initial_norm
                    ).all()
                ):
                    raise DivergenceError
        return tail_sum / tail_length if self.is_tail_averaged else x

    def iter_batch_hessians(
        self, n_batches: int, seed: np.random.SeedSequence | int
    ) -> Iterator[Hessian]:
        """Yield unbiased estimates of H, from rows drawn with replacement."""
        rng, n = np.random.default_rng(seed), self.hessian.design.n
        for _ in range(n_batches):
            draws = rng.random(self.batch_size)
            if self.sampling_cdf is None:
                yield self.hessian.select_weighted_rows(
                    (draws * n).astype(np.intp), n / self.batch_size
                )
            else:
                row_indices = np.searchsorted(self.sampling_cdf, draws, side="right") - 1
                proba = self.sampling_cdf[row_indices + 1] - self.sampling_cdf[row_indices]
                yield self.hessian.select_weighted_rows(row_indices, 1 / (self.batch_size * proba))

    def estimate_batch_spectral_norm(self) -> float:
        """Estimate the spectral norm of M H_batch by power iteration on a few batches."""
        norms = []
        for batch_hessian in self.iter_batch_hessians(3, 0):
            b = np.random.default_rng(0).standard_normal((1, *self.hessian.shape))
            x = self._apply_preconditioner(self.hessian.project_to_free_subspace(b))
            for _ in range(6):
                b = batch_hessian.compute_hvp(x)
                next_x = self._apply_preconditioner(b)
                norm = safe_divide(compute_batched_dot(b, next_x), compute_batched_dot(b, x))
                x = safe_divide(next_x, expand_batch_dims(norm))
            norms.append(norm[0])
        return float(max(norms)) or 1.0

    def _apply_preconditioner(self, B: Array) -> Array:
        return B / self.hessian.design.n if self.preconditioner is None else self.preconditioner(B)


def compute_sampling_cdf(hessian: Hessian, inverse: InverseHessianOperator) -> Array:
    """Compute cumulative sampling probabilities that favour high hat values, (n + 1,).

    Preconditioning amplifies rare directions. Under uniform sampling, the few rows along them
    would force a tiny step size. The probabilities are a heuristic 4:1 mixture of the
    normalised hat values, estimated from Rademacher probes, and the normalised curvature, plus
    a small uniform floor.
    """
    design, D = hessian.design, np.abs(hessian.pointwise_hessian.compute_diagonal())
    noise = np.random.default_rng(0).choice([-1.0, 1.0], (8, hessian.n_distinct_outputs, design.n))
    raw_deltas = design.matmul(inverse(design.rmatmul(noise * np.sqrt(D))))
    hat_values, curvature = (D * (raw_deltas**2).mean(axis=0)).sum(axis=0), D.sum(axis=0)
    sampling_weights = 4 * safe_divide(hat_values, hat_values.sum()) + safe_divide(
        curvature, curvature.sum()
    )
    sampling_cdf = np.append(0, np.cumsum(sampling_weights + 1e-3 / design.n))
    return sampling_cdf / sampling_cdf[-1]
