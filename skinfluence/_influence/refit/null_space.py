"""Detect perturbations along directions in which an unpenalized objective has no curvature."""

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._optimize.optimum import Optimum
from ..._utils.typing import Array

# Heuristic: a raw prediction that changes by more than this may be diverging.
_MIN_DIVERGENT_RAW_DELTA = 5.0
# Heuristic: this fraction of the mean curvature is above that of separated rows, and below that of
# rare events.
_NEGLIGIBLE_CURVATURE_FRACTION = 1e-7
# A row's product with a null vector exceeds rounding error above this fraction of its product with
# a random vector.
_NULL_SPACE_RELATIVE_TOL = 1e-6


def detect_divergence(optimum: Optimum, param_deltas: Array) -> Array:
    """Return a boolean mask, (m,), of the `param_deltas`, (m, K, p), that may be diverging."""
    objective = optimum.objective
    if not objective.is_unpenalized or objective.is_quadratic:
        return np.zeros(len(param_deltas), bool)
    # Weight by curvature: predictions that have already diverged have none, and may change freely.
    curvature = optimum.hessian.pointwise_hessian
    weighted_raw_delta = np.abs(curvature @ objective.design.matmul(param_deltas))
    curvature_diagonal = np.abs(curvature.compute_diagonal())
    is_divergent = weighted_raw_delta > _MIN_DIVERGENT_RAW_DELTA * (
        curvature_diagonal + _NEGLIGIBLE_CURVATURE_FRACTION * curvature_diagonal.mean()
    )
    return np.asarray(is_divergent.any(axis=(1, 2)))


def has_null_space_component(optimum: Optimum, design: DesignMatrix) -> Array:
    """Return a boolean mask of the rows of `design` with a component in the null space of H.

    No training row constrains such a direction. For a random v, ``v − H⁺ H v`` lies in that space.
    """
    if not (optimum.objective.is_unpenalized and optimum.inverse.is_singular):
        return np.zeros(design.n, bool)
    hessian = optimum.hessian
    scale = np.sqrt(hessian.compute_diagonal())
    noise = np.random.default_rng(0).standard_normal((1, *hessian.shape))
    v = hessian.project_to_free_subspace(noise / np.where(scale > 0, scale, 1))
    null_vector = v - optimum.inverse(hessian.compute_hvp(v))
    random_product_scale = np.sqrt(design.compute_row_sum_squares(v**2))
    has_component = (
        np.abs(design.matmul(null_vector)) > _NULL_SPACE_RELATIVE_TOL * random_product_scale
    )
    return np.asarray(has_component.any(axis=(0, 1)))
