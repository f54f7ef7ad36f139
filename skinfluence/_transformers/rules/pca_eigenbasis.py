"""Refit ``PCA`` without one row in the eigenbasis of the full data, where that row is rank one."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack, lu
from sklearn.base import clone
from sklearn.utils import check_random_state

from ..._utils.typing import Array, Estimator, IndexArray

# Directions below this fraction of the largest eigenvalue hold only rounding errors.
_NULL_EIGENVALUE_RATIO = 1e-14
# Heuristic: the solvers below keep about 7 digits up to this condition number.
_MAX_CONDITION_NUMBER = 1e9
# Heuristic: power iterations may raise the condition number to this before a normalization.
_MAX_POWER_CONDITION_NUMBER = 1e6
# The heuristic cost of `downdate_eigenpairs`, per entry of the eigenvectors.
SECULAR_FLOPS_PER_ENTRY = 1500
# The secular equation needs nonzero weights. This floor is relative to their norm.
_MIN_SECULAR_WEIGHT = 1e-14
# The relative tolerance to which the randomized solver must reproduce the user's fit.
_REPRODUCTION_RTOL = 1e-8


class _Components(NamedTuple):
    # The k leading eigenvalues of the scatter matrix.
    eigenvalues: Array
    # The matrices that map centered scores to outputs, (r, k). A randomized solver approximates the
    # training rows by a low-rank matrix, so ``fit_transform`` differs from ``transform``.
    training_map: Array
    test_map: Array


def downdate_eigenpairs(eigenvalues: Array, z: Array, k: int) -> tuple[Array, Array]:
    """Compute the k leading eigenvalues and eigenvectors, (r, k), of ``Λ − z zᵀ``; NaN on failure.

    The first k + 1 of the r descending `eigenvalues` λ must be distinct. The new ones are the roots
    μ of ``Σ_l z_l² / (λ_l − μ) = 1``, and the eigenvector of μ is proportional to ``z / (λ − μ)``.
    Source: Bunch, Nielsen and Sorensen, "Rank-one modification of the symmetric eigenproblem".
    """
    squared_norm = z @ z
    if not squared_norm:
        return eigenvalues[:k], np.eye(len(z), k)
    weights = z / np.sqrt(squared_norm)
    weights = np.copysign(np.maximum(np.abs(weights), _MIN_SECULAR_WEIGHT), weights)
    # LAPACK's dlasd4 updates a positive diagonal, so it is applied to (λ_1 − Λ + z zᵀ) / λ_1.
    scale = eigenvalues[0]
    poles = np.sqrt(1 - eigenvalues / scale)
    gaps = np.empty((k, len(z)))
    for j in range(k):
        differences, _, sums, info = lapack.dlasd4(j, poles, weights, squared_norm / scale)
        gaps[j] = np.nan if info else differences * sums
    eigenvectors = weights / gaps
    eigenvectors /= np.linalg.norm(eigenvectors, axis=1, keepdims=True)
    return eigenvalues[:k] + scale * gaps.diagonal(), eigenvectors.T


class EigenbasisRefitter:
    """Computes the outputs of `pca` without at most one row of X, (n, d), up to their signs.

    The scatter matrix of the centered X has the descending `eigenvalues` λ and the `eigenvectors`,
    (d, r). With q the scores of a row in that basis, it becomes ``Λ − q qᵀ n / (n − 1)``. A refit
    costs O(n r k), against O(n d r) for scikit-learn's. `pca` is unfitted, and has k components.
    """

    def __init__(
        self, pca: Estimator, X: Array, eigenvalues: Array, eigenvectors: Array, is_randomized: bool
    ) -> None:
        self.pca = pca
        self.X = X
        self.is_randomized = is_randomized
        self.mean = X.mean(axis=0)
        self.rank = int(np.sum(eigenvalues > _NULL_EIGENVALUE_RATIO * eigenvalues[0]))
        self.eigenvalues = eigenvalues[: self.rank]
        self.eigenvectors = np.ascontiguousarray(eigenvectors[:, : self.rank])
        self._test_scores_cache: tuple[Array, Array] | None = None

    def is_accurate(self, fitted_pca: Estimator) -> bool:
        """Return True if the spectrum is well conditioned, and the solver repeats `fitted_pca`."""
        if (
            self._subspace_size >= self.rank
            or self.eigenvalues[0] > _MAX_CONDITION_NUMBER * self.eigenvalues[self._subspace_size]
        ):
            return False
        return not self.is_randomized or np.allclose(
            self._baseline.eigenvalues, fitted_pca.singular_values_**2, _REPRODUCTION_RTOL, 0
        )

    def estimate_cost(self) -> float:
        """Estimate the FLOPs of `compute_outputs`, with heuristic rates for the solvers."""
        flops_per_entry = (
            25 * self._subspace_size if self.is_randomized else SECULAR_FLOPS_PER_ENTRY
        )
        return 2e7 + self.rank * self._subspace_size * (2.0 * len(self.X) + flops_per_entry)

    def compute_outputs(
        self, dropped_indices: IndexArray, X_test: Array
    ) -> tuple[Array, Array] | None:
        """Return the outputs for the kept rows and for `X_test`; None if the solver fails.

        Only the change in the training outputs is computed in float32, so the rounding error is
        relative to that change.
        """
        n_kept = len(self.X) - len(dropped_indices)
        q = self._compute_scores(self.X[dropped_indices]).sum(axis=0)
        components = self._solve(q * np.sqrt(len(self.X) / n_kept))
        if not np.isfinite(components.test_map).all():
            return None
        signs = np.where(
            np.einsum("rk,rk->k", components.test_map, self._baseline.test_map) < 0, -1, 1
        )
        training_map, test_map = components.training_map * signs, components.test_map * signs
        scores, baseline_outputs = self._training_scores_and_outputs
        map_delta = (training_map - self._baseline.training_map).astype(np.float32)
        outputs = np.delete(baseline_outputs + scores @ map_delta, dropped_indices, axis=0)
        # Without the row, the mean of the scores is −q / (n − 1).
        outputs += q @ training_map / n_kept
        test_outputs = (self._get_test_scores(X_test) + q / n_kept) @ test_map
        if not self.pca.whiten:
            return outputs, test_outputs
        stds = np.sqrt(components.eigenvalues / (n_kept - 1))
        return outputs / stds, test_outputs / stds

    @property
    def _subspace_size(self) -> int:
        return self.pca.n_components + self.is_randomized * self.pca.n_oversamples

    @cached_property
    def _baseline(self) -> _Components:
        return self._solve(np.zeros(self.rank))

    @cached_property
    def _training_scores_and_outputs(self) -> tuple[Array, Array]:
        scores = self._compute_scores(self.X)
        return scores.astype(np.float32), scores @ self._baseline.training_map

    @cached_property
    def _random_start(self) -> Array:
        """The Gaussian matrix Ω that scikit-learn draws, in the eigenbasis, (r, l)."""
        random_state = check_random_state(clone(self.pca).random_state)
        return self.eigenvectors.T @ random_state.normal(size=(len(self.mean), self._subspace_size))

    def _compute_scores(self, X: Array) -> Array:
        return (X - self.mean) @ self.eigenvectors

    def _get_test_scores(self, X_test: Array) -> Array:
        """Return the scores of `X_test`, cached because all refits of a query share them."""
        cache = self._test_scores_cache
        if cache is None or not np.array_equal(cache[0], X_test):
            cache = self._test_scores_cache = X_test.copy(), self._compute_scores(X_test)
        return cache[1]

    def _solve(self, z: Array) -> _Components:
        """Compute the components of the scatter matrix ``S = Λ − z zᵀ``."""
        if self.is_randomized:
            return self._solve_randomized(z)
        eigenvalues, eigenvectors = downdate_eigenpairs(self.eigenvalues, z, self.pca.n_components)
        return _Components(eigenvalues, eigenvectors, eigenvectors)

    def _solve_randomized(self, z: Array) -> _Components:
        """Repeat ``randomized_svd`` of the centered rows A, with ``S = AᵀA`` and p iterations.

        It takes the SVD of the projection of A onto the span of ``A Y``, for ``Y = Sᵖ Ω``. With the
        solutions of ``Yᵀ S² Y e = σ² Yᵀ S Y e``, the singular vectors are ``A Y e`` on the left and
        ``S Y e / σ`` on the right. Source: Halko, Martinsson and Tropp (2011), algorithm 4.4.
        """
        k = self.pca.n_components
        n_iterations = self.pca.iterated_power
        if n_iterations == "auto":
            n_iterations = 7 if k < 0.1 * len(self.mean) else 4

        def multiply_by_scatter(Y: Array) -> Array:
            return self.eigenvalues[:, None] * Y - np.outer(z, z @ Y)

        condition_number = self.eigenvalues[0] / self.eigenvalues[self._subspace_size]
        period = max(1, int(np.log(_MAX_POWER_CONDITION_NUMBER) / np.log1p(condition_number)))
        Y = self._random_start
        for remaining_count in reversed(range(n_iterations)):
            Y = multiply_by_scatter(Y)
            if remaining_count % period == 0:
                Y = lu(Y, permute_l=True, overwrite_a=True, check_finite=False)[0]
        SY = multiply_by_scatter(Y)
        eigenvalues, E = eigh(SY.T @ SY, Y.T @ SY, check_finite=False)
        eigenvalues, E = eigenvalues[::-1][:k], E[:, ::-1][:, :k]
        return _Components(
            eigenvalues, Y @ (E * np.sqrt(eigenvalues)), SY @ (E / np.sqrt(eigenvalues))
        )
