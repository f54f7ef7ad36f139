"""The robust (sandwich) standard error of ``B · θ``, for an unpenalised model with one output.

With ``a_i = z_iᵀ H⁻¹ B`` and the pointwise gradients g, a cluster's score is ``S_c = Σ_i a_i g_i``
over its rows. For G clusters, Liang and Zeger's (1986) variance, with Stata's correction, is

    G / (G − 1) · (n − 1) / (n − rank) · Σ_c S_c².

If each row is its own cluster, that is MacKinnon and White's (1985) HC1.
"""

import numpy as np

from ..._linalg.factorization.hessian import HessianFactorization
from ..._optimize.iterate import Iterate
from ..._utils.arrays import TINY
from ..._utils.typing import Array, IndexArray


class SandwichEstimator:
    """The standard error of ``B · θ`` at `iterate`, with each row's cluster in `cluster_ids`."""

    def __init__(self, iterate: Iterate, B: Array, cluster_ids: IndexArray) -> None:
        self.iterate = iterate
        self.hessian_factorization = HessianFactorization(iterate.hessian, "double")
        self.a = self._project_inverse_hvp_onto_rows(B)
        self.g = iterate.pointwise_gradient[0]
        nonzero_mask = iterate.objective.weights.nonzero_mask
        n = nonzero_mask.sum()
        self.n_clusters = G = len(np.unique(cluster_ids[nonzero_mask]))
        self.small_sample_factor = (
            G / max(G - 1, 1) * (n - 1) / max(n - self.hessian_factorization.rank, 1)
        )
        cluster_scores = np.bincount(cluster_ids, self.a * self.g)
        # The score of each row's cluster, (n,).
        self.S = cluster_scores[cluster_ids]
        self.standard_error = float(
            np.sqrt(self.small_sample_factor * (cluster_scores @ cluster_scores)) + TINY
        )

    def compute_standard_error_gradient(self) -> tuple[Array, Array]:
        """Return the standard error's gradient in θ, (1, 1, p), and its change per dropped row.

        The latter, (n,), is at fixed θ. The gradient of g_j in θ is ``D_j z_j``. Dropping row i
        removes its term from its cluster's score, and its curvature from H, which raises each a_j
        by ``D_i a_i z_jᵀ H⁻¹ z_i``. The curvatures D are held fixed, so the derivatives are exact
        only for least squares.
        """
        design = self.iterate.objective.design
        D = self.iterate.hessian.pointwise_hessian.diagonal_term[0]
        a, g, S = self.a, self.g, self.S
        theta_gradient = 2 * design.rmatmul(S * a * D)[None, None]
        score_term = S**2 - (S - a * g) ** 2
        hessian_term = (
            2 * D * a * self._project_inverse_hvp_onto_rows(design.rmatmul(S * g)[None, None])
        )
        # The derivative of the standard error with respect to Σ_c S_c².
        chain_factor = self.small_sample_factor / (2 * self.standard_error)
        return chain_factor * theta_gradient, chain_factor * (hessian_term - score_term)

    def _project_inverse_hvp_onto_rows(self, B: Array) -> Array:
        """Compute ``Z H⁻¹ B``, (n,)."""
        return self.iterate.objective.design.matmul(self.hessian_factorization(B))[0, 0]
