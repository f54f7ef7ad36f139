"""Minimization with approximate inverse Hessians, so that an exact one is built at most once."""

from typing import NamedTuple

import numpy as np

from .._linalg import cost
from .._linalg.factorization.hessian import HessianFactorization
from .._linalg.factorization.primal import is_large_factorization
from .._linalg.inverse import InverseHessianOperator
from .._linalg.preconditioners.block_jacobi import BlockJacobiPreconditioner
from .._linalg.preconditioners.ekfac import EKFACPreconditioner
from .._linalg.preconditioners.nystrom import NystromPreconditioner
from .._linalg.preconditioners.subsample import subsample_hessian
from .._objective.hessian import Hessian
from .._utils.arrays import safe_divide
from .descent import build_positive_definite_hessian, run_lbfgs
from .iterate import Iterate

# Heuristic: a subsampled Hessian has this many rows per column, or this fraction of all rows if
# that is more.
_SUBSAMPLE_ROWS_PER_COLUMN = 5
_MIN_SUBSAMPLE_FRACTION = 1 / 16
# An estimate from the Hessian's diagonal can understate the relative error by a large factor. Below
# this estimate, the error is acceptable regardless.
_DIAGONAL_CONVERGENCE_TOL = 1e-5
# The number of iterations after which the approximate inverse is rebuilt.
_MAX_ITER_PER_RESTART = 20
# Heuristic: a diagonal preconditioner is tried if the penalty is at least this fraction of each
# diagonal entry of the Hessian.
_MIN_DIAGONAL_PENALTY_FRACTION = 0.05


class ApproximateOptimum(NamedTuple):
    iterate: Iterate
    # The last approximate inverse; None if none was needed.
    inverse: InverseHessianOperator | None
    is_converged: bool


def minimize_approximately(iterate: Iterate, tol: float, max_restarts: int) -> ApproximateOptimum:
    """Run restarted L-BFGS with cheap preconditioners, to a relative error `tol` in the residuals.

    The objective must have no L1 term. Each restart first tests the squared decrement estimated
    from the Hessian's diagonal, ``Σ ∇J² / diag(H)``, so a converged `iterate` needs no inverse. If
    `max_restarts` is reached, the result has `is_converged=False`.
    """
    iterate, inverse, is_converged = _try_diagonal_preconditioner(iterate, tol)
    if is_converged:
        return ApproximateOptimum(iterate, inverse, True)
    for _ in range(max_restarts):
        hessian = build_positive_definite_hessian(iterate)
        subsample_size = max(
            _SUBSAMPLE_ROWS_PER_COLUMN * hessian.design.p,
            _MIN_SUBSAMPLE_FRACTION * hessian.design.n,
        )
        subsampled_hessian = subsample_hessian(hessian, int(subsample_size))
        decrement = np.sum(safe_divide(iterate.gradient**2, subsampled_hessian.compute_diagonal()))
        if decrement < iterate.compute_decrement_tolerance(_DIAGONAL_CONVERGENCE_TOL):
            return ApproximateOptimum(iterate, inverse, True)
        inverse = _build_approximate_inverse(hessian, subsampled_hessian, inverse)
        iterate, remaining_decrement = run_lbfgs(iterate, inverse, tol, _MAX_ITER_PER_RESTART)
        if not remaining_decrement:
            return ApproximateOptimum(iterate, inverse, True)
    return ApproximateOptimum(iterate, inverse, False)


def _try_diagonal_preconditioner(iterate: Iterate, tol: float) -> ApproximateOptimum:
    """Run L-BFGS once with a diagonal preconditioner M, if that is reliable and saves a factor.

    Let f be the smallest ratio of the penalty to the Hessian's diagonal, over the centered columns.
    The eigenvalues of M H are at least f, so the decrement understates the error by at most √f, by
    which `tol` is multiplied. The result has no inverse unless it has converged.
    """
    hessian = iterate.hessian
    design = hessian.design
    needs_all_rows = design.n <= _SUBSAMPLE_ROWS_PER_COLUMN * design.p
    if (
        not hessian.is_coupled
        and needs_all_rows
        and is_large_factorization(design.n, design.p, is_coupled=False)
    ):
        inverse = NystromPreconditioner(build_positive_definite_hessian(iterate), max_rank=0)
        penalty_fraction = (hessian.l2 * inverse.inverse_diagonal)[:, : design.d].min()
        if penalty_fraction >= _MIN_DIAGONAL_PENALTY_FRACTION:
            iterate, remaining_decrement = run_lbfgs(
                iterate, inverse, tol * penalty_fraction**0.5, _MAX_ITER_PER_RESTART
            )
            if not remaining_decrement:
                return ApproximateOptimum(iterate, inverse, True)
    return ApproximateOptimum(iterate, None, False)


def _build_approximate_inverse(
    hessian: Hessian, subsampled_hessian: Hessian, nearby_inverse: InverseHessianOperator | None
) -> InverseHessianOperator:
    """Build a preconditioner that decorrelates all columns.

    With a diagonal one, a direction of low curvature could be mistaken for convergence.
    """
    if not hessian.is_coupled:
        return HessianFactorization(subsampled_hessian, "single")
    if np.isfinite(cost.estimate_ekfac_cost(hessian)):
        return EKFACPreconditioner(hessian, nearby_inverse)
    return BlockJacobiPreconditioner(subsampled_hessian)
