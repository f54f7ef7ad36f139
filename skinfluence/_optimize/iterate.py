"""An optimizer's iterate: the parameters of an objective and the derivatives at them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._linalg.inverse import InverseHessianOperator
from .._objective.hessian import Hessian
from .._objective.objective import Objective
from .._utils.arrays import safe_divide
from .._utils.typing import Array
from .batch_state import InitialState

# Heuristic: lower bound on the rows' mean curvature, as a fraction of their mean weight.
_MIN_CURVATURE_FRACTION = 1e-3
# Fraction of each column's sum of squares that is added to keep the Hessian's diagonal positive.
_MIN_DIAGONAL_FRACTION = 1e-4
# Squared relative rounding error of a float64 prediction, with a margin for its summation.
_SQUARED_RELATIVE_ROUNDING_ERROR = 1e-28
# Heuristic: below this FLOP count per product, float32 saves too little to justify its rounding.
_MIN_FLOAT32_PRODUCT_COST = 4e6
# Maximum relative error of a float32 product, and the number of rows on which it is measured.
_MAX_FLOAT32_PRODUCT_ERROR = 2e-5
_FLOAT32_CHECK_ROW_COUNT = 128
# If the predictions exceed 100 times the residuals, their changes are lost to float32 rounding.
_MAX_FLOAT32_ROUNDING_RATIO = 100**2 * _SQUARED_RELATIVE_ROUNDING_ERROR


@dataclass(frozen=True, eq=False)
class Iterate:
    """Parameters `theta`, (K, p), with lazily computed and cached derived quantities."""

    objective: Objective
    theta: Array

    @cached_property
    def raw_prediction(self) -> Array:
        return self.objective.design.matmul(self.theta)

    @cached_property
    def pointwise_gradient(self) -> Array:
        return self.objective.compute_pointwise_gradient(self.raw_prediction)

    @cached_property
    def gradient(self) -> Array:
        """The gradient of the smooth part of the objective (without the L1 term), (K, p)."""
        return self.objective.compute_smooth_gradient(self.theta, self.pointwise_gradient)

    @cached_property
    def hessian(self) -> Hessian:
        return self.objective.build_hessian(self.theta, self.raw_prediction)

    @cached_property
    def initial_state(self) -> InitialState:
        """This iterate as the initial state of a quasi-Newton run."""
        objective = self.objective
        inverse_diagonal = None
        if objective.l1 is not None:
            diagonal = (
                np.abs(self.hessian.compute_diagonal())
                + _MIN_DIAGONAL_FRACTION * objective.column_sum_squares
            )
            inverse_diagonal = safe_divide(1.0, diagonal)
        weights = objective.weights.values
        return InitialState(
            self.theta, self.raw_prediction, weights, objective.l2, self.gradient, inverse_diagonal
        )

    @cached_property
    def residual_scale(self) -> float:
        """``Σ g² / mean(|D|)``: the residuals' squared norm, in the units of a squared decrement.

        g and D are the pointwise gradients and curvatures. For least squares this is the residual
        sum of squares. Tolerances are relative to it.
        """
        min_curvature = _MIN_CURVATURE_FRACTION * self.objective.weights.values.mean()
        mean_curvature = max(
            np.abs(self.hessian.pointwise_hessian.compute_diagonal()).mean(), min_curvature
        )
        return float(safe_divide(np.sum(self.pointwise_gradient**2), mean_curvature))

    @cached_property
    def rounding_decrement(self) -> float:
        """The squared Newton decrement that rounding of the predictions alone can cause."""
        squared_prediction_norm = np.sum(
            np.abs(self.hessian.pointwise_hessian.compute_diagonal()) * self.raw_prediction**2
        )
        return _SQUARED_RELATIVE_ROUNDING_ERROR * (
            self.residual_scale + float(squared_prediction_norm)
        )

    def compute_decrement_tolerance(self, tol: float) -> float:
        """Return the squared decrement that leaves a relative error `tol` in the residuals."""
        return tol**2 * self.residual_scale + self.rounding_decrement

    def select_working_dtype(self, inverse: InverseHessianOperator) -> Any:
        """Return float32 if it is both faster and accurate enough, and otherwise float64.

        Accuracy is measured on a subsample Z of the rows: the product of Z with a typical solution,
        ``H⁻¹ Zᵀ s`` for random signs s, must keep about four digits in float32.
        """
        design = self.objective.design
        K = len(self.theta)
        if K * design.matvec_cost < _MIN_FLOAT32_PRODUCT_COST or self.objective.l1 is not None:
            return np.float64
        if self.rounding_decrement > _MAX_FLOAT32_ROUNDING_RATIO * self.residual_scale:
            return np.float64
        check_design = design.select_rows(
            slice(None, None, 1 + design.n // _FLOAT32_CHECK_ROW_COUNT)
        )
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (1, K, check_design.n))
        solution = inverse(self.hessian.project_to_free_subspace(check_design.rmatmul(signs)))
        float64_product = check_design.matmul(solution)
        with np.errstate(all="ignore"):
            float32_error = np.linalg.norm(
                check_design.float32_copy.matmul(solution) - float64_product
            )
        is_accurate = float32_error <= _MAX_FLOAT32_PRODUCT_ERROR * np.linalg.norm(float64_product)
        return np.float32 if is_accurate else np.float64
