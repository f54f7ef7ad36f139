"""The direct solver, by Cholesky factorization."""

import numpy as np

from .._linalg.cg import Solution
from .._utils.typing import Array
from ._base import BaseSolver


class Cholesky(BaseSolver):
    """Factor the Hessian once, then answer each query with two matrix products.

    It solves the dual problem when there are fewer rows than columns, uses no damping,
    and handles collinear columns exactly. With P parameters and n rows, it takes
    ``O(n P² + P³)`` time and ``O(P²)`` memory.

    See Also
    --------
    ConjugateGradient : A deterministic iterative solver.
    LiSSA : A stochastic iterative solver.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> from skinfluence import Cholesky, InfluenceExplainer
    >>> InfluenceExplainer(Ridge(), solver=Cholesky())
    InfluenceExplainer(estimator=Ridge(), solver=Cholesky())
    """

    needs_factor = True

    def solve(self, B: Array) -> Solution:
        """Solve for right-hand sides of shape (m, n_outputs, n_columns)."""
        return Solution(self.inverse_(B), np.zeros(len(B)), 1)
