"""An estimate of the Hessian from a random subsample of rows."""

import numpy as np

from ..._objective.hessian import Hessian
from ..._utils.arrays import safe_divide


def subsample_hessian(hessian: Hessian, expected_row_count: int) -> Hessian:
    """Return an unbiased estimate of the Hessian from about `expected_row_count` rows.

    Each row is included independently, with a probability proportional to its curvature and
    capped at 1, and is weighted by the inverse of that probability.
    """
    if expected_row_count >= hessian.design.n:
        return hessian
    curvature = np.abs(hessian.pointwise_hessian.compute_diagonal()).sum(axis=0)
    inclusion_proba = np.minimum(1, safe_divide(expected_row_count * curvature, curvature.sum()))
    row_indices = np.flatnonzero(
        np.random.default_rng(0).random(len(inclusion_proba)) < inclusion_proba
    )
    return (
        hessian.select_weighted_rows(row_indices, 1 / inclusion_proba[row_indices])
        if len(row_indices)
        else hessian
    )
