"""Hat values, which the public tables report as ``leverage``."""

from dataclasses import replace

from .._objective.losses import TweedieLoss
from .._optimize.iterate import Iterate
from .._optimize.optimum import Optimum
from .._utils.typing import Array


def compute_hat_values(optimum: Optimum) -> Array:
    """Compute each row's hat value ``tr(D_i L_i)``, averaged over the outputs, (n,).

    Under some links a row's observed curvature D_i, and so its hat value, is negative. Then all
    rows use the expected curvature, as in Fisher scoring: the curvature at y equal to its mean.
    """
    objective = optimum.objective
    if (
        isinstance(objective.loss, TweedieLoss)
        and optimum.hessian.pointwise_hessian.diagonal_term.min() < 0
    ):
        fisher_objective = replace(
            objective, y=objective.loss.apply_inverse_link(optimum.raw_prediction)
        )
        optimum = Optimum.from_iterate(
            Iterate(fisher_objective, optimum.theta), optimum.inverse_config
        )
    return optimum.hat_values.mean(axis=0)
