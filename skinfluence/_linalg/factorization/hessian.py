"""The exact inverse of the Hessian."""

from copy import copy

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._utils.typing import Array
from ..inverse import InverseHessianOperator
from ..leverage import InverseHessianForm
from .dense import Precision
from .dual import DualFactorization, should_use_dual_factorization
from .primal import PrimalFactorization


class HessianFactorization(InverseHessianOperator):
    """H⁻¹ in factored form, with one factor per independent block, or one shared by all outputs.

    If H is singular, this is the generalised inverse that yields the minimum-norm parameters.
    """

    is_exact = True
    form_relative_error = 0.0

    def __init__(self, hessian: Hessian, precision: Precision = "checked") -> None:
        self.hessian = hessian
        # The slice of outputs that each block covers.
        self.output_slices: list[slice] = []
        self.blocks: list[DualFactorization | PrimalFactorization] = []
        for output_slice, block_hessian in hessian.split_independent_blocks():
            block_class = (
                DualFactorization
                if should_use_dual_factorization(block_hessian)
                else PrimalFactorization
            )
            self.output_slices.append(output_slice)
            self.blocks.append(block_class(block_hessian, precision))
        self.apply_cost = sum(block.apply_cost for block in self.blocks)
        self.is_singular = any(block.is_singular for block in self.blocks)
        self.rank = sum(len(block.inverse_root) for block in self.blocks)
        self.dtype = np.result_type(*(block.inverse_root for block in self.blocks))

    def __call__(self, B: Array) -> Array:
        B = self.hessian.project_to_free_subspace(B)
        solutions = [
            block(B[:, output_slice])
            for output_slice, block in zip(self.output_slices, self.blocks, strict=True)
        ]
        return self.hessian.project_to_free_subspace(
            solutions[0] if len(solutions) == 1 else np.hstack(solutions)
        )

    def solve_per_output(self, B: Array) -> Array:
        return self(B)

    def compute_inverse_hessian_form(
        self, design: DesignMatrix | None = None
    ) -> InverseHessianForm:
        block_forms = [block.compute_inverse_hessian_form(design) for block in self.blocks]
        if not self.hessian.is_coupled:
            return InverseHessianForm(np.array([form[:, 0, 0] for form in block_forms]))
        if len(block_forms) == 1:
            return InverseHessianForm(block_forms[0])
        values = np.zeros(
            (len(block_forms[0]), self.hessian.n_distinct_outputs, self.hessian.n_distinct_outputs)
        )
        for output_slice, form in zip(self.output_slices, block_forms, strict=True):
            values[:, output_slice, output_slice] = form
        return InverseHessianForm(values)

    def try_sketch_inverse_hessian_form(self) -> InverseHessianForm | None:
        return self.blocks[0].try_sketch_inverse_hessian_form() if len(self.blocks) == 1 else None

    def split_independent_blocks(self) -> list["HessianFactorization"]:
        factorizations = []
        for block in self.blocks:
            factorization = copy(self)
            factorization.hessian = block.hessian
            factorization.output_slices = [slice(None)]
            factorization.blocks = [block]
            factorizations.append(factorization)
        return factorizations
