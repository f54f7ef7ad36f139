"""The conjugate gradient solver."""

from numbers import Integral

from sklearn.utils import check_scalar

from .._linalg.cg import Solution, solve_conjugate_gradient
from .._utils.typing import Array
from .._utils.validation import check_finite_scalar
from ._base import BaseSolver


class ConjugateGradient(BaseSolver):
    """Preconditioned conjugate gradients, using only Hessian-vector products.

    All test rows share each pass over the data, and each solve stops separately.

    Parameters
    ----------
    tol : float, default=1e-8
        Relative residual at which a solve stops.
    max_iter : int, default=None
        Maximum number of iterations per solve; by default 1,000 to 10,000, growing with the
        number of parameters. Stopping before `tol` is reached issues a ``ConvergenceWarning``.

    See Also
    --------
    Cholesky : A direct solver that factorizes the Hessian.
    LiSSA : A stochastic iterative solver.

    References
    ----------
    Frangella, Tropp and Udell (2023), Randomized Nyström preconditioning.

    George, Laurent, Bouthillier, Ballas and Vincent (2018), Fast approximate natural gradient
    descent in a Kronecker-factored eigenbasis.

    Examples
    --------
    >>> from skinfluence import ConjugateGradient
    >>> ConjugateGradient(tol=1e-4)
    ConjugateGradient(tol=0.0001)
    """

    _convergence_suggestion = "Increase max_iter, or use solver='cholesky'."

    def __init__(self, tol: float = 1e-8, max_iter: int | None = None) -> None:
        self.tol = tol
        self.max_iter = max_iter

    def check_params(self) -> None:
        """Raise a ``TypeError`` or ``ValueError`` if a parameter is invalid."""
        check_finite_scalar(self.tol, "tol", min_val=0, include_boundaries="neither")
        if self.max_iter is not None:
            check_scalar(self.max_iter, "max_iter", Integral, min_val=1)

    def solve(self, B: Array) -> Solution:
        """Solve for right-hand sides of shape (m, n_outputs, n_columns)."""
        return solve_conjugate_gradient(self.hessian_, B, self.inverse_, self.tol, self.max_iter)
