"""A diagonal plus low-rank preconditioner, applicable to any objective."""

import numpy as np
from numpy.linalg import eigh

from ..._objective.hessian import Hessian
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array
from .mean_field import MeanFieldPreconditioner, from_centered_coordinates, to_centered_coordinates
from .subsample import subsample_hessian

# The thresholds below are heuristics.
# The range of useful ranks, and the maximum number of entries in the low-rank part.
_MIN_RANK = 16
_MAX_RANK = 128
_MAX_LOW_RANK_ENTRIES = 2**22
# Applying the low-rank part must be this many times cheaper than a product with the design
# matrix, unless it has at most _NEGLIGIBLE_ENTRY_COUNT entries.
_MIN_MATVEC_COST_RATIO = 16
_NEGLIGIBLE_ENTRY_COUNT = 2**15
# The number of rows subsampled for the sketch, per unit of rank.
_SKETCH_ROWS_PER_RANK = 20
# On wide, sparse data, a diagonal entry is shrunk by at most this factor.
_MAX_DIAGONAL_SHRINKAGE = 6
# The relative rounding error of the sketch's eigenvalues, and the floor on the residual diagonal.
_EIGENVALUE_RTOL = 1e-13
_MIN_RESIDUAL_DIAGONAL = 1e-8
# Directions whose eigenvalue λ is below this are not deflated.
_MIN_DEFLATED_EIGENVALUE = 1e-3


class NystromPreconditioner(MeanFieldPreconditioner):
    """Centre and scale the columns, then treat H as the identity plus a low-rank part.

    With the scaling S, and the low-rank part's eigenvectors U and eigenvalues λ,

        H⁻¹ ≈ S (I + Uᵀ diag(1 / (1 + λ) − 1) U) S.

    That part is a randomised Nyström approximation (Frangella, Tropp and Udell, 2023).
    """

    def __init__(self, hessian: Hessian, max_rank: int = _MAX_RANK) -> None:
        self.hessian = hessian
        design = hessian.design
        self.center, diagonal = self._compute_feature_moments(
            design, hessian.pointwise_hessian.compute_diagonal()
        )
        self.inverse_diagonal = self._zero_inactive_params(safe_divide(1.0, diagonal))
        is_wide_and_sparse = design.n < design.d and not design.is_dense
        if is_wide_and_sparse and hessian.free_mask is None:
            diagonal = _shrink_diagonal_toward_penalty(diagonal, hessian.l2)
        self.scale = np.sqrt(self._zero_inactive_params(safe_divide(1.0, diagonal)))

        # U, (rank, K p), and 1 / (1 + λ) − 1, (rank,).
        self.eigenvectors = np.zeros((0, self.scale.size))
        self.eigenvalue_corrections = np.zeros(0)
        rank = self._select_rank(max_rank, is_wide_and_sparse)
        if rank:
            use_all_rows = rank == self.scale.size or design.n < 2 * _SKETCH_ROWS_PER_RANK * rank
            self._fit_low_rank_correction(
                hessian
                if use_all_rows
                else subsample_hessian(hessian, _SKETCH_ROWS_PER_RANK * rank),
                rank,
            )
        # Two products with U, plus memory traffic.
        self.apply_cost = (4.0 * rank + 200) * self.scale.size

    def __call__(self, B: Array) -> Array:
        center = self.center.astype(B.dtype, copy=False)
        scale = self.scale.astype(B.dtype, copy=False)
        V = to_centered_coordinates(B, center)
        V *= scale
        if len(self.eigenvalue_corrections):
            flat_view = V.reshape(-1, scale.size)
            flat_view += (
                flat_view @ self.eigenvectors.T * self.eigenvalue_corrections
            ) @ self.eigenvectors
        V *= scale
        return self.hessian.project_to_free_subspace(from_centered_coordinates(V, center))

    def solve_per_output(self, B: Array) -> Array:
        return from_centered_coordinates(
            to_centered_coordinates(B, self.center) * self.inverse_diagonal, self.center
        )

    def _select_rank(self, max_rank: int, is_wide_and_sparse: bool) -> int:
        """Return the largest rank within the cost and memory limits, or 0 to skip deflation."""
        design = self.hessian.design
        n_params = self.scale.size
        affordable_rank = max(
            design.matvec_cost / design.p / _MIN_MATVEC_COST_RATIO,
            _NEGLIGIBLE_ENTRY_COUNT / n_params,
        )
        rank = int(min(max_rank, affordable_rank, _MAX_LOW_RANK_ENTRIES / n_params))
        if rank >= n_params:
            return n_params
        # Wide sparse data, such as text, has no small set of dominant eigenvalues to deflate.
        if rank < _MIN_RANK or is_wide_and_sparse:
            return 0
        return rank

    def _fit_low_rank_correction(self, hessian: Hessian, rank: int) -> None:
        """Set `eigenvectors` and `eigenvalue_corrections` from a Nyström approximation ``Fᵀ F``.

        The scaled Hessian has about a unit diagonal, so it is modelled as
        ``Fᵀ F + diag(1 − diag(Fᵀ F))``, with the second term at least the penalty. `scale` and
        F are divided by that term's square root, which turns it into the identity. The
        eigenpairs of ``Fᵀ F`` then follow from the smaller ``F Fᵀ``.
        """
        F = self._compute_nystrom_factor(hessian, rank)
        penalty = (hessian.l2 * self.scale**2).ravel() + _MIN_RESIDUAL_DIAGONAL
        residual_scale = np.sqrt(np.maximum(1 - np.einsum("rp,rp->p", F, F), penalty))
        F /= residual_scale
        self.scale = self.scale / residual_scale.reshape(self.scale.shape)

        eigenvalues, eigenvectors = eigh(F @ F.T)
        keep_mask = eigenvalues > _MIN_DEFLATED_EIGENVALUE
        self.eigenvectors = (eigenvectors[:, keep_mask] / np.sqrt(eigenvalues[keep_mask])).T @ F
        self.eigenvalue_corrections = 1 / (1 + eigenvalues[keep_mask]) - 1

    def _compute_nystrom_factor(self, hessian: Hessian, rank: int) -> Array:
        """Compute F, (rank, K p), with ``Fᵀ F = A Ω (Ωᵀ A Ω)⁺ Ωᵀ A`` for Gaussian probes Ω.

        A is the data term of H, in the centred and scaled coordinates. F has fewer rows if
        ``Ωᵀ A Ω`` is numerically singular.
        """
        probes = np.random.default_rng(0).standard_normal((rank, *self.scale.shape))
        V = hessian.project_to_free_subspace(
            from_centered_coordinates(probes * self.scale, self.center)
        )
        sketch = (
            to_centered_coordinates(hessian.drop_penalty().compute_hvp(V), self.center) * self.scale
        )
        sketch = sketch.reshape(rank, -1)
        eigenvalues, eigenvectors = eigh(sketch @ probes.reshape(rank, -1).T)
        keep_mask = eigenvalues > _EIGENVALUE_RTOL * abs(eigenvalues[-1])
        return (eigenvectors[:, keep_mask] / np.sqrt(eigenvalues[keep_mask])).T @ sketch


def _shrink_diagonal_toward_penalty(diagonal: Array, l2: Array) -> Array:
    """Return ``√(diagonal l2)``, but at least ``diagonal / _MAX_DIAGONAL_SHRINKAGE``.

    With more columns than rows, most directions have only the penalty's curvature. They share
    one eigenvalue, which speeds up CG, and full diagonal scaling would split that cluster.
    Unpenalised parameters keep their `diagonal`.
    """
    shrunk = np.maximum(np.sqrt(diagonal * l2), diagonal / _MAX_DIAGONAL_SHRINKAGE)
    return np.where(l2 > 0, shrunk, diagonal)
