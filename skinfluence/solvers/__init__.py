"""Solvers for inverse-Hessian-vector products."""

from ._base import BaseSolver
from ._cg import ConjugateGradient
from ._cholesky import Cholesky
from ._lissa import LiSSA
from ._lissa_recursion import DivergenceError

__all__ = ["BaseSolver", "Cholesky", "ConjugateGradient", "DivergenceError", "LiSSA"]
