"""Inverse-Hessian forms and hat values.

Row i has the inverse-Hessian form ``L_i = z_iᵀ H⁻¹ z_i``, the change in its raw prediction per
unit of its own pointwise gradient, and the weighted pointwise Hessian ``D_i``. Both are K × K.
Its hat value, which public tables call "leverage", is the trace of ``D_i L_i``. By the Woodbury
identity, its form under the Hessian without row i is ``(I − L_i D_i)⁻¹ L_i``.
"""

from dataclasses import dataclass

import numpy as np

from .._objective.pointwise_hessian import PointwiseHessian
from .._utils.arrays import safe_divide
from .._utils.memory import generate_batches
from .._utils.typing import Array, RowIndexer

# Heuristic: if 1 − hat is below this, rounding error dominates it and the row's gradient.
MIN_HAT_COMPLEMENT = 1e-5
# Heuristic: a hat value this far outside [0, 1] means that rounding error dominates the forms.
_HAT_RANGE_TOLERANCE = 0.05
# Keeps I − D L invertible at a hat value of exactly 1.
_JITTER = 1e-12


@dataclass(frozen=True, eq=False)
class InverseHessianForm:
    """``L_i = z_iᵀ H⁻¹ z_i`` for each of n rows."""

    # (n, K, K) for whole softmax blocks; otherwise their diagonals, (1 or K, n).
    values: Array
    # The typical relative error of `values`: a scalar, or one per row.
    relative_error: Array | float = 0.0

    @property
    def is_diagonal(self) -> bool:
        return self.values.ndim == 2

    def __matmul__(self, vectors: Array) -> Array:
        """Compute ``L_i v_i`` for each row i: (K, n) to (K, n)."""
        if self.is_diagonal:
            return self.values * vectors
        return np.einsum("nkl,ln->kn", self.values, vectors)

    def select_rows(self, row_indices: RowIndexer) -> "InverseHessianForm":
        values = self.values[:, row_indices] if self.is_diagonal else self.values[row_indices]
        if isinstance(self.relative_error, np.ndarray):
            return InverseHessianForm(values, self.relative_error[row_indices])
        return InverseHessianForm(values, self.relative_error)

    def get_diagonal(self) -> Array:
        """Return the diagonal of each row's form, (1 or K, n)."""
        return self.values if self.is_diagonal else np.einsum("nkk->kn", self.values)

    def compute_hat_values(self, pointwise_hessian: PointwiseHessian) -> Array:
        """Compute each output's contribution to each row's hat value, (1 or K, n).

        For a softmax with weighted probabilities p, output k contributes ``(D L D)_kk / p_k``,
        and these sum to the trace of ``D L``. The diagonal of ``D L`` is unsuitable: it depends
        on the shift common to all classes, and can lie far outside [0, 1].
        """
        if self.is_diagonal:
            return pointwise_hessian.compute_diagonal() * self.values
        DL = _apply_pointwise_hessian(pointwise_hessian, self.values)
        DLD = _apply_pointwise_hessian(pointwise_hessian, DL.swapaxes(1, 2))
        return safe_divide(np.einsum("nkk->kn", DLD), pointwise_hessian.diagonal_term)

    def compute_leave_one_out_form(
        self, pointwise_hessian: PointwiseHessian
    ) -> "InverseHessianForm":
        """Compute ``(I − L D)⁻¹ L``, each row's form under the Hessian without that row.

        For diagonal forms this is ``L / (1 − hat)``, with the denominator clipped at
        `MIN_HAT_COMPLEMENT`. For full blocks, a hat value outside [0, 1] by more than
        `_HAT_RANGE_TOLERANCE` raises a ``ValueError``.
        """
        hat_values = self.compute_hat_values(pointwise_hessian)
        if self.is_diagonal:
            return InverseHessianForm(self.values / np.maximum(1 - hat_values, MIN_HAT_COMPLEMENT))
        # Only differences within a block matter, and they cancel when a separable class makes the
        # entries very large.
        if (hat_values < -_HAT_RANGE_TOLERANCE).any() or (
            hat_values > 1 + _HAT_RANGE_TOLERANCE
        ).any():
            raise ValueError(
                "Some classes are separable and the penalty is negligible, so a row's effect is "
                "lost in rounding. Scale the features and use a penalty, such as C=1.0."
            )
        loo_forms = np.empty(self.values.shape)
        identity = (1 + _JITTER) * np.eye(self.values.shape[1])
        for batch in generate_batches(len(loo_forms), 4 * identity.size):
            L = self.values[batch]
            DL = _apply_pointwise_hessian(pointwise_hessian.select_rows(batch), L)
            loo_forms[batch] = np.linalg.solve((identity - DL).transpose(0, 2, 1), L)
        return InverseHessianForm(loo_forms)

    def compute_added_row_gradient(
        self, pointwise_hessian: PointwiseHessian, gradient: Array
    ) -> Array:
        """Compute ``(I + D L)⁻¹ g``, (K, n), for new rows with the pointwise gradients g.

        This is a row's gradient after the Newton step that adds it to the training set.
        """
        if self.is_diagonal and pointwise_hessian.outer_factor is None:
            # The subtraction below would cancel catastrophically for a very large form.
            return gradient / (1 + pointwise_hessian.diagonal_term * self.values)
        if self.is_diagonal:
            # (I + D L)⁻¹ = I − (I + D L)⁻¹ D L
            return gradient - pointwise_hessian.compute_effective_hessian(self.values) @ (
                self.values * gradient
            )
        system = np.eye(len(gradient)) + _apply_pointwise_hessian(pointwise_hessian, self.values)
        return np.linalg.solve(system, gradient.T[..., None])[..., 0].T


def _apply_pointwise_hessian(pointwise_hessian: PointwiseHessian, blocks: Array) -> Array:
    """Compute ``D_i blocks[i]`` for each row i, (n, K, K)."""
    return (pointwise_hessian @ blocks.transpose(2, 1, 0)).transpose(2, 1, 0)
