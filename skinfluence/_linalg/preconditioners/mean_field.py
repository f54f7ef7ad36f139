"""Preconditioners that treat centred features as uncorrelated, and their inverse-Hessian forms.

For each output, let μ be the curvature-weighted mean of the features, and ``z̃ = z − μ``. In
those coordinates the intercept is decoupled from the coefficients, and H is approximated by its
diagonal.
"""

from typing import NamedTuple

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._utils.arrays import safe_divide
from ..._utils.typing import Array
from ..inverse import InverseHessianOperator
from ..leverage import InverseHessianForm

# Heuristic: the fixed-point iteration stops once the total effective curvature exceeds this
# fraction of its previous value. It converges slowly only where hat values are near 1.
_CONVERGENCE_RATIO = 0.97
_MAX_ITER = 8
# A centred sum of squares is at least this multiple of eps times the uncentred one.
_DIAGONAL_FLOOR_EPS_MULTIPLE = 1000


class FeatureMoments(NamedTuple):
    """Curvature-weighted moments of the features, (K, p) each."""

    # μ, with a zero for the intercept.
    center: Array
    # The Hessian's diagonal in the centred coordinates.
    diagonal: Array


class MeanFieldPreconditioner(InverseHessianOperator):
    """The base class of preconditioners whose forms come from the mean-field equations."""

    # Measured on embeddings and text, as the error of leave-one-out prediction changes.
    form_relative_error = 0.3

    def compute_inverse_hessian_form(
        self, design: DesignMatrix | None = None
    ) -> InverseHessianForm:
        """Solve the mean-field (TAP) equations for the leave-one-out forms V, (K, n).

            V_i = Σ_c z̃_ic² / (l2_c + Σ_j D̃_j z̃_jc²),   D̃_j = D_j / (1 + D_j V_j)

        D̃ is a row's effective curvature once the fit has adapted to it (Opper and Winther,
        2001). The equations are solved by fixed-point iteration from ``D̃ = D``. The result is
        ``V / (1 + D V)`` for the training rows if `design` is None, and otherwise V for the
        rows of `design`.
        """
        pointwise_hessian = self.hessian.pointwise_hessian
        features = self._transform_design(None)
        D = np.abs(pointwise_hessian.compute_diagonal())
        effective_D = D
        for _ in range(_MAX_ITER):
            moments = self._compute_feature_moments(features, effective_D)
            loo_forms = self._compute_diagonal_inverse_form(features, moments)
            previous_total = effective_D.sum()
            effective_D = np.abs(
                pointwise_hessian.compute_effective_hessian(loo_forms).compute_diagonal()
            )
            if effective_D.sum() > _CONVERGENCE_RATIO * previous_total:
                break
        if design is None:
            return InverseHessianForm(loo_forms / (1 + D * loo_forms), self.form_relative_error)
        forms = self._compute_diagonal_inverse_form(self._transform_design(design), moments)
        return InverseHessianForm(forms, self.form_relative_error)

    def _transform_design(self, design: DesignMatrix | None) -> DesignMatrix:
        """Return `design`, or the training rows, in the coordinates treated as uncorrelated."""
        return design or self.hessian.design

    def _get_penalty_diagonal(self) -> Array:
        """Return the diagonal of the L2 penalty in the coordinates of `_transform_design`."""
        return self.hessian.l2

    def _zero_inactive_params(self, values: Array) -> Array:
        """Return `values` with zeros for the parameters outside the L1 active set."""
        return values if self.hessian.free_mask is None else values * self.hessian.free_mask

    def _compute_feature_moments(
        self, features: DesignMatrix, hessian_weights: Array
    ) -> FeatureMoments:
        """Compute μ and the centred Hessian diagonal for `hessian_weights` D, (1 or K, n).

            μ_c = Σ_j D_j z_jc / (Σ_j D_j + l2_intercept)
            diagonal_c = Σ_j D_j z_jc² + l2_c − μ_c Σ_j D_j z_jc

        Without an intercept, μ is zero.
        """
        uncentered = (
            features.compute_column_sum_squares(hessian_weights) + self._get_penalty_diagonal()
        )
        uncentered = np.broadcast_to(uncentered, self.hessian.shape)
        if not features.has_intercept:
            return FeatureMoments(np.zeros(uncentered.shape), uncentered)
        sums = features.rmatmul(hessian_weights)
        if self.hessian.free_mask is not None:
            # An intercept that L1 fixes at zero cannot absorb the mean.
            sums = sums * self.hessian.free_mask[:, -1:]
        center = safe_divide(sums, uncentered[:, -1:])
        center[:, -1] = 0
        min_diagonal = _DIAGONAL_FLOOR_EPS_MULTIPLE * np.finfo(features.dtype).eps * uncentered
        return FeatureMoments(
            self._zero_inactive_params(center), np.maximum(uncentered - center * sums, min_diagonal)
        )

    def _compute_diagonal_inverse_form(
        self, design: DesignMatrix, moments: FeatureMoments
    ) -> Array:
        """Compute ``Σ_c (z_c − μ_c)² / diagonal_c``, (K, n), expanded so that z stays sparse."""
        inverse_diagonal = self._zero_inactive_params(safe_divide(1.0, moments.diagonal))
        values = design.compute_row_sum_squares(inverse_diagonal) - 2 * design.matmul(
            inverse_diagonal * moments.center
        )
        constant = (inverse_diagonal * moments.center**2).sum(axis=1, keepdims=True)
        return np.maximum(values + constant, 0)


def to_centered_coordinates(B: Array, center: Array) -> Array:
    """Convert right-hand sides, (m, K, p), to centred coordinates: ``b − μ b_intercept``."""
    centered = center * -B[..., -1:]
    centered += B
    return centered


def from_centered_coordinates(V: Array, center: Array) -> Array:
    """Convert solutions V back in place, by subtracting ``μ · v`` from the intercept."""
    V[..., -1] -= np.einsum("mkp,kp->mk", V, center)
    return V
