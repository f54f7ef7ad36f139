"""The base class of all solvers."""

from abc import ABC, abstractmethod
from typing import Self

from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from .._linalg.cg import Solution
from .._linalg.inverse import InverseHessianOperator
from .._objective.hessian import Hessian
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array
from .._utils.warning_filters import warn_at_user_call


class BaseSolver(BaseEstimator, ABC):
    """Base class of solvers for inverse-Hessian-vector products. The explainer fits a clone."""

    # True if `inverse` must be an exact factorization rather than a preconditioner.
    needs_factor = False
    # True if `solve` uses joblib itself, so that callers do not also parallelise over test rows.
    runs_in_parallel = False
    _convergence_suggestion = ""

    def fit(
        self,
        hessian: Hessian,
        inverse: InverseHessianOperator,
        runner: ParallelExecutor | None = None,
        seed: int = 0,
    ) -> Self:
        """Prepare to solve with `hessian`. `inverse` is its factorization or a preconditioner."""
        self.hessian_, self.inverse_ = hessian, inverse
        self._executor, self._seed = runner or ParallelExecutor(), seed
        return self

    @abstractmethod
    def solve(self, B: Array) -> Solution:
        """Solve for right-hand sides of shape (m, n_outputs, n_columns)."""

    def check_params(self) -> None:
        """Raise a ``TypeError`` or ``ValueError`` if a parameter is invalid."""

    def warn_if_inaccurate(self, error: float) -> None:
        """Issue a ``ConvergenceWarning`` if `error` exceeds the solver's `tol`.

        Parameters
        ----------
        error : float
            The largest of the relative errors that `solve` returned.
        """
        tol = getattr(self, "tol", 0.0)
        if not error <= tol:
            warn_at_user_call(
                f"{type(self).__name__} stopped at a relative error of about "
                f"{error:.2g}, above tol={tol:g}. {self._convergence_suggestion}",
                ConvergenceWarning,
            )
