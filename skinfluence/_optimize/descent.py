"""A single quasi-Newton run on one objective, and the Hessians that precondition it."""

from dataclasses import replace

import numpy as np

from .._budget.budget import Budget
from .._linalg.inverse import InverseHessianOperator
from .._linalg.inverse_config import select_preconditioner
from .._objective.hessian import Hessian
from .iterate import Iterate
from .owlqn import select_quasi_newton_class

# The smallest `tol` that float32 can reach.
_MIN_FLOAT32_TOL = 1e-6
# Ridge that gives collinear columns positive curvature, as a fraction of their sums of squares.
_COLLINEAR_RIDGE_FRACTION = 1e-11


def run_lbfgs(
    iterate: Iterate, inverse: InverseHessianOperator, tol: float, max_iter: int
) -> tuple[Iterate, float]:
    """Run L-BFGS, or OWL-QN with an L1 term, to a relative error `tol` in the residuals.

    `inverse` is the preconditioner. Return the new iterate and the remaining squared Newton
    decrement, which is 0 if `tol` was reached within `max_iter` iterations.
    """
    dtype = iterate.select_working_dtype(inverse) if tol >= _MIN_FLOAT32_TOL else np.float64
    batch = iterate.objective.to_batch()
    optimizer = select_quasi_newton_class(batch)(batch, iterate.initial_state, inverse, dtype=dtype)
    param_deltas, remaining_decrement = optimizer.minimize_batch(
        rtol=0, atol=iterate.compute_decrement_tolerance(tol), max_iter=max_iter
    )
    return Iterate(iterate.objective, iterate.theta + param_deltas[0]), float(
        remaining_decrement[0]
    )


def build_positive_definite_hessian(iterate: Iterate) -> Hessian:
    """Return a modified Hessian with positive curvature wherever the gradient is non-zero.

    Away from the optimum, a non-convex loss can have negative curvature, so absolute values are
    used. An L1 term has a non-zero slope along collinear columns, so a small ridge is added.
    """
    hessian = iterate.hessian
    if hessian.pointwise_hessian.diagonal_term.min() < 0:
        convexified = replace(
            hessian.pointwise_hessian, diagonal_term=np.abs(hessian.pointwise_hessian.diagonal_term)
        )
        hessian = replace(hessian, pointwise_hessian=convexified)
    if hessian.free_mask is not None:
        ridge = _COLLINEAR_RIDGE_FRACTION * iterate.objective.column_sum_squares
        hessian = replace(hessian, l2=hessian.l2 + ridge)
    return hessian


def build_warm_up_preconditioner(iterate: Iterate) -> InverseHessianOperator:
    """Build a cheap preconditioner for the iterations far from the optimum."""
    hessian = build_positive_definite_hessian(iterate)
    return select_preconditioner(
        hessian, Budget.from_hessian(hessian).warm_up_inverse_flops
    ).build_inverse(hessian)


def center_softmax_params(iterate: Iterate) -> Iterate:
    """Subtract from softmax parameters the shift that is common to all classes."""
    if not iterate.hessian.is_coupled:
        return iterate
    return Iterate(iterate.objective, iterate.hessian.project_to_free_subspace(iterate.theta))
