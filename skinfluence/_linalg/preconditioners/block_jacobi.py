"""The block Jacobi preconditioner of a softmax."""

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._utils.typing import Array
from ..factorization.hessian import HessianFactorization
from ..inverse import InverseHessianOperator
from ..leverage import InverseHessianForm

# Heuristic: blocks up to this order are applied in one batched product, to avoid call overhead.
_MAX_STACKED_BLOCK_SIZE = 128


class BlockJacobiPreconditioner(InverseHessianOperator):
    """The inverse of each class's diagonal block, ``Zᵀ diag(w p_k (1 − p_k)) Z + diag(l2)``.

    It needs K factorizations of order p, whereas the exact inverse needs one of order K p.
    """

    # Measured on embeddings and text, as the error of leave-one-out prediction changes.
    form_relative_error = 0.1

    def __init__(self, hessian: Hessian) -> None:
        self.hessian = hessian
        output_slices = [slice(k, k + 1) for k in range(hessian.n_distinct_outputs)]
        self.blocks = [
            HessianFactorization(hessian.select_outputs(output_slice), "single")
            for output_slice in output_slices
        ]
        self.apply_cost = sum(block.apply_cost for block in self.blocks)
        # The explicit inverse of each block, (K, p, p).
        self.stacked_inverses: Array | None = None
        if hessian.design.p <= _MAX_STACKED_BLOCK_SIZE:
            unit_vectors = np.eye(hessian.design.p)[:, None]
            self.stacked_inverses = np.array(
                [block(unit_vectors)[:, 0] for block in self.blocks], np.float64
            )

    def solve_per_output(self, B: Array) -> Array:
        if self.stacked_inverses is not None:
            return np.ascontiguousarray((B.swapaxes(0, 1) @ self.stacked_inverses).swapaxes(0, 1))
        return np.hstack([block(B[:, k : k + 1]) for k, block in enumerate(self.blocks)])

    def compute_inverse_hessian_form(
        self, design: DesignMatrix | None = None
    ) -> InverseHessianForm:
        values = np.vstack(
            [block.compute_inverse_hessian_form(design).values for block in self.blocks]
        )
        return InverseHessianForm(values, self.form_relative_error)
