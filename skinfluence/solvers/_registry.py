"""The mapping from solver names to solver classes."""

from typing import Any

from sklearn.base import clone

from ._base import BaseSolver
from ._cg import ConjugateGradient
from ._cholesky import Cholesky
from ._lissa import LiSSA

_SOLVER_CLASSES: dict[str, type[BaseSolver]] = {
    "cholesky": Cholesky,
    "cg": ConjugateGradient,
    "lissa": LiSSA,
}


def resolve_solver(solver: Any) -> BaseSolver | None:
    """Validate `solver` and return a new, unfitted solver, or None for "auto"."""
    if isinstance(solver, BaseSolver):
        solver.check_params()
        return clone(solver)
    if not isinstance(solver, str) or solver not in ("auto", *_SOLVER_CLASSES):
        raise ValueError(
            f"solver must be 'auto', {', '.join(map(repr, _SOLVER_CLASSES))} or a solver object "
            f"such as LiSSA(); got {solver!r}."
        )
    return None if solver == "auto" else _SOLVER_CLASSES[solver]()
