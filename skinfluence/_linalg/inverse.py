"""The common interface of Hessian factorizations and preconditioners."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._objective.design_matrix import DesignMatrix
from .._objective.hessian import Hessian
from .._utils.typing import Array
from .leverage import InverseHessianForm


class InverseHessianOperator(ABC):
    """A positive semi-definite approximation of H⁻¹, on batches of parameters, (m, K, p)."""

    hessian: Hessian
    # The FLOPs of applying the operator to one vector; see `cost`.
    apply_cost: float
    # True for an exact factorization, False for a preconditioner.
    is_exact = False
    # The typical relative error of its inverse-Hessian forms; also a measure of preconditioning.
    form_relative_error: float
    # True if H has a null space. Only an exact factorization detects this.
    is_singular = False
    # The dtype that limits the precision of its solutions.
    dtype: Any = np.float64

    def __call__(self, B: Array) -> Array:
        """Approximate ``H⁻¹ B``, projected onto the free subspace."""
        return self.hessian.project_to_free_subspace(self.solve_per_output(B))

    @abstractmethod
    def solve_per_output(self, B: Array) -> Array:
        """Apply the inverse of each output's diagonal block, ignoring coupling between outputs."""

    @abstractmethod
    def compute_inverse_hessian_form(
        self, design: DesignMatrix | None = None
    ) -> InverseHessianForm:
        """Compute ``zᵀ H⁻¹ z`` for each row of `design`, or for the training rows if None."""

    def try_sketch_inverse_hessian_form(self) -> InverseHessianForm | None:
        """Estimate the training rows' forms by a random sketch, or None unless much cheaper.

        Only rows with small hat values are approximated.
        """
        return None

    def split_independent_blocks(self) -> Sequence["InverseHessianOperator"] | None:
        """Return one operator per independent block, or None if the operator does not split."""
        return None
