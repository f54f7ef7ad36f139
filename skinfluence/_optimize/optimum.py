"""The minimizer of an objective, with an inverse Hessian operator at that point."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from .._budget.budget import Budget
from .._linalg import cost
from .._linalg.cg import solve_conjugate_gradient
from .._linalg.inverse import InverseHessianOperator
from .._linalg.inverse_config import InverseConfig
from .._linalg.leverage import InverseHessianForm
from .._objective.hessian import Hessian
from .._objective.objective import Objective
from .._utils.typing import Array
from .iterate import Iterate


@dataclass(frozen=True, eq=False)
class Optimum:
    """A converged `iterate` and an exact or approximate `inverse` of its Hessian.

    Optima with different inverses share one `iterate`, and so its cached derivatives.
    """

    iterate: Iterate
    inverse_config: InverseConfig
    inverse: InverseHessianOperator
    # If set, this replaces the leverages ``zᵀ H⁻¹ z`` that `inverse` would compute.
    leverage_sketch: InverseHessianForm | None = None

    @classmethod
    def from_iterate(cls, iterate: Iterate, inverse_config: InverseConfig) -> Self:
        """Treat `iterate` as converged, and build the inverse of its Hessian."""
        return cls(iterate, inverse_config, inverse_config.build_inverse(iterate.hessian))

    @property
    def objective(self) -> Objective:
        return self.iterate.objective

    @property
    def theta(self) -> Array:
        return self.iterate.theta

    @property
    def raw_prediction(self) -> Array:
        return self.iterate.raw_prediction

    @property
    def pointwise_gradient(self) -> Array:
        return self.iterate.pointwise_gradient

    @property
    def gradient(self) -> Array:
        return self.iterate.gradient

    @property
    def hessian(self) -> Hessian:
        return self.iterate.hessian

    @cached_property
    def leverage(self) -> InverseHessianForm:
        return self.leverage_sketch or self.inverse.compute_inverse_hessian_form()

    @cached_property
    def sketched_optimum(self) -> Self:
        """This optimum with cheaper leverages from a random sketch, if `inverse` has one.

        They are too inaccurate for reporting leave-one-out predictions. A quadratic objective keeps
        its leverages, since they make its Newton steps exact.
        """
        sketch = (
            None if self.objective.is_quadratic else self.inverse.try_sketch_inverse_hessian_form()
        )
        return self if sketch is None else replace(self, leverage_sketch=sketch)

    @cached_property
    def hat_values(self) -> Array:
        """Each row's hat value ``tr(D L)``, split over the outputs, (1 or K, n)."""
        return self.leverage.compute_hat_values(self.hessian.pointwise_hessian)

    @cached_property
    def working_dtype(self) -> Any:
        """The dtype for computations that do not need high precision."""
        return self.iterate.select_working_dtype(self.inverse)

    @cached_property
    def budget(self) -> Budget:
        return Budget.from_hessian(self.hessian)

    @property
    def solve_cost(self) -> float:
        return cost.estimate_solve_cost(self.hessian, self.inverse)

    @property
    def refit_cost(self) -> float:
        return cost.estimate_refit_cost(self.hessian, self.inverse, self.objective.is_nonsmooth)

    def solve(self, B: Array, tol: float = 1e-8) -> Array:
        """Return H⁻¹ B, (t, K, p), directly or by CG, regardless of the user's `solver`."""
        if self.inverse.is_exact or not len(B):
            return self.inverse(B)
        return solve_conjugate_gradient(self.hessian, B, self.inverse, tol).values
