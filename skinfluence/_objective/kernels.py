"""Kernels and their derivatives."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from .._utils.arrays import safe_divide, to_dense
from .._utils.typing import Array, Matrix


@dataclass(frozen=True)
class Kernel:
    metric: Any = "linear"
    params: dict[str, Any] = field(default_factory=dict)

    def __call__(self, A: Matrix, B: Matrix) -> Array:
        """Compute the kernel matrix ``k(a_i, b_j)`` as a new float64 array, (n_a, n_b)."""
        if self.metric == "precomputed":
            return np.array(to_dense(A), dtype=np.float64)
        is_symmetric = A is B
        A = A.astype(np.float64, copy=False)
        B = A if is_symmetric else B.astype(np.float64, copy=False)
        if self.metric == "linear":
            return safe_sparse_dot(A, B.T, dense_output=True)
        return pairwise_kernels(A, B, metric=self.metric, filter_params=True, **self.params)

    @property
    def has_gradient(self) -> bool:
        return self.metric in ("linear", "poly", "polynomial", "rbf", "cosine")

    def compute_weighted_gradient(self, A: Matrix, B: Matrix, weights: Array) -> Array:
        """Compute ``Σ_j weights[i, j] ∂k(a_i, b_j)/∂a_i``, with the shape of A."""
        P, Q = self.compute_gradient_coefficients(A, B)
        return (weights * P) @ B - (weights * Q).sum(axis=1, keepdims=True) * to_dense(A)

    def compute_gradient_coefficients(self, A: Matrix, B: Matrix) -> tuple[Array, Array]:
        """Compute P and Q in ``∂k(a_i, b_j)/∂a_i = P_ij b_j − Q_ij a_i``.

        Each is (n_a, n_b), or (1, 1) if it is constant:

            linear:      P = 1,                                       Q = 0
            rbf:         P = 2 γ k,                                   Q = P
            cosine:      P = 1 / (‖a‖ ‖b‖),                           Q = k / ‖a‖²
            polynomial:  P = degree γ (γ a·b + coef0)^(degree − 1),   Q = 0
        """
        if not self.has_gradient:
            raise ValueError(
                f"explain_features needs the kernel's derivative, which is not available for "
                f"kernel={self.metric!r}. Use the 'linear', 'poly', 'rbf' or 'cosine' kernel."
            )
        gamma = self.params.get("gamma")
        gamma = 1 / A.shape[1] if gamma is None else gamma
        if self.metric == "linear":
            return np.ones((1, 1)), np.zeros((1, 1))
        if self.metric == "rbf":
            coefficients = 2 * gamma * self(A, B)
            return coefficients, coefficients
        if self.metric == "cosine":
            inverse_norms_a, inverse_norms_b = (
                safe_divide(1.0, row_norms(M.astype(np.float64))) for M in (A, B)
            )
            return inverse_norms_a[:, None] * inverse_norms_b, self(A, B) * inverse_norms_a[
                :, None
            ] ** 2
        degree = self.params["degree"]
        polynomial_base = gamma * Kernel()(A, B) + self.params["coef0"]
        return degree * gamma * polynomial_base ** (degree - 1), np.zeros((1, 1))
