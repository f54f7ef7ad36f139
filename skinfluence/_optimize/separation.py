"""Newton's method for unpenalized models, whose coefficients may diverge.

If a category has a single outcome (quasi-complete separation), its coefficient has no optimum, but
every quantity that does not depend on it has a limit. A late iterate approximates that limit: the
gradient and curvature of the separated rows have vanished there, so these rows no longer affect the
other parameters.
"""

import numpy as np

from .._linalg.inverse_config import InverseConfig
from .._objective.objective import Objective
from .._utils.typing import Array
from .descent import run_lbfgs
from .errors import SeparationError, make_not_converged_error
from .iterate import Iterate
from .optimum import Optimum

_MAX_ITER = 100
# A squared decrement counts as zero below this fraction of the initial `residual_scale` per row.
# After half of _MAX_ITER, this fraction of the whole initial `residual_scale` suffices.
_VANISHED_DECREMENT_RATIO = 1e-10
# A step that changes a raw prediction by more than this, with a zero decrement, shows divergence.
_MIN_DIVERGENT_RAW_DELTA = 0.1
# A row's gradient counts as zero once it is this many times smaller than its initial value. For
# separated rows that ratio exceeds 1e9.
_VANISHED_GRADIENT_FACTOR = 1e7


class QuasiSeparatedOptimum(Optimum):
    """An iterate that approximates the limit of an objective without a finite minimizer."""

    def sample_divergent_direction(self) -> Array:
        """Return a random direction in which the parameters diverge, (1, K, p).

        Such directions have almost no curvature, so they dominate H⁻¹ v for a random v. The result
        is scaled so that the largest change in a training row's raw prediction is 1.
        """
        noise = np.random.default_rng(0).standard_normal((1, *self.theta.shape))
        rhs = self.hessian.project_to_free_subspace(
            noise * np.sqrt(self.objective.column_sum_squares)
        )
        direction = self.inverse(rhs)
        return direction / np.abs(self.objective.design.matmul(direction)).max()


def minimize_unpenalized_objective(objective: Objective, tol: float) -> Optimum:
    """Run Newton's method from the origin, which selects the minimum-norm optimum if several exist.

    `tol` is the relative error in the residuals. If some rows are separable, the decrement vanishes
    while the steps stay large, and the result is a `QuasiSeparatedOptimum`. If a whole class is
    separable, raise `SeparationError`.
    """
    inverse_config = InverseConfig("factor", "double")
    iterate = Iterate(objective, objective.build_initial_params())
    initial_residual_scale = iterate.residual_scale
    inverse = inverse_config.build_inverse(iterate.hessian)
    for iteration in range(_MAX_ITER):
        newton_step = -inverse(iterate.gradient[None])[0]
        decrement = -np.vdot(newton_step, iterate.gradient)
        next_iterate = Iterate(objective, iterate.theta + newton_step)
        is_stalled = (
            iteration > _MAX_ITER // 2
            and decrement <= _VANISHED_DECREMENT_RATIO * initial_residual_scale
        )
        has_vanished = (
            is_stalled
            or decrement <= _VANISHED_DECREMENT_RATIO * initial_residual_scale / objective.design.n
        )
        if (
            has_vanished
            and not objective.is_quadratic
            and _has_large_prediction_delta(objective, newton_step)
        ):
            return _build_quasi_separated_optimum(next_iterate, inverse_config)
        if decrement <= iterate.compute_decrement_tolerance(tol) or is_stalled:
            return Optimum(next_iterate, inverse_config, inverse)
        # One iteration of L-BFGS is this Newton step, with a line search.
        iterate, _ = run_lbfgs(iterate, inverse, tol=0.0, max_iter=1)
        if not objective.is_quadratic:
            inverse = inverse_config.build_inverse(iterate.hessian)
    raise make_not_converged_error()


def _has_large_prediction_delta(objective: Objective, newton_step: Array) -> bool:
    raw_delta = np.where(objective.weights.values > 0, objective.design.matmul(newton_step), 0)
    return bool(np.abs(raw_delta).max() > _MIN_DIVERGENT_RAW_DELTA)


def _build_quasi_separated_optimum(
    iterate: Iterate, inverse_config: InverseConfig
) -> QuasiSeparatedOptimum:
    """Accept `iterate` as the limit, unless one output's gradient has vanished in all rows."""
    optimum = QuasiSeparatedOptimum.from_iterate(iterate, inverse_config)
    initial_iterate = Iterate(iterate.objective, iterate.objective.build_initial_params())
    has_gradient = _VANISHED_GRADIENT_FACTOR * np.abs(iterate.pointwise_gradient) > np.abs(
        initial_iterate.pointwise_gradient
    )
    if not has_gradient.any(axis=1).all():
        raise SeparationError(optimum)
    return optimum
