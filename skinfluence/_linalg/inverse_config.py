"""Configuration of the inverse-Hessian operator, and its selection within a FLOP budget."""

from dataclasses import dataclass
from typing import Literal

from .._objective.hessian import Hessian
from . import cost
from .factorization.dense import Precision
from .factorization.hessian import HessianFactorization
from .inverse import InverseHessianOperator
from .preconditioners.block_jacobi import BlockJacobiPreconditioner
from .preconditioners.ekfac import EKFACPreconditioner
from .preconditioners.nystrom import NystromPreconditioner


@dataclass(frozen=True)
class InverseConfig:
    """How to invert a Hessian. The values of `kind` are in order of increasing accuracy."""

    kind: Literal["nystrom", "ekfac", "block_jacobi", "factor"]
    precision: Precision = "checked"

    @property
    def is_exact(self) -> bool:
        return self.kind == "factor"

    def build_inverse(
        self, hessian: Hessian, previous_inverse: InverseHessianOperator | None = None
    ) -> InverseHessianOperator:
        """Build the operator. EK-FAC reuses the basis of `previous_inverse` for the same design."""
        if self.kind == "factor":
            return HessianFactorization(hessian, self.precision)
        if self.kind == "block_jacobi":
            return BlockJacobiPreconditioner(hessian)
        if self.kind == "ekfac":
            return EKFACPreconditioner(hessian, previous_inverse)
        return NystromPreconditioner(hessian)


def estimate_preconditioner_costs(hessian: Hessian) -> dict[InverseConfig, float]:
    """Map each preconditioner to its construction cost, in order of increasing accuracy."""
    costs = {InverseConfig("nystrom"): 0.0}
    if hessian.is_coupled:
        costs[InverseConfig("ekfac")] = cost.estimate_ekfac_cost(hessian)
        costs[InverseConfig("block_jacobi")] = cost.estimate_block_jacobi_cost(hessian)
    return costs


def estimate_inverse_costs(hessian: Hessian, precision: Precision) -> dict[InverseConfig, float]:
    """Return the construction costs of the preconditioners, then of the exact factorization."""
    return estimate_preconditioner_costs(hessian) | {
        InverseConfig("factor", precision): cost.estimate_factorization_cost(hessian)
    }


def select_inverse_within_budget(
    costs: dict[InverseConfig, float], max_cost: float
) -> InverseConfig:
    """Return the last, and so most accurate, entry of `costs` that costs at most `max_cost`."""
    affordable = [config for config, build_cost in costs.items() if build_cost <= max_cost]
    return affordable[-1]


def select_preconditioner(hessian: Hessian, max_cost: float) -> InverseConfig:
    return select_inverse_within_budget(estimate_preconditioner_costs(hessian), max_cost)
