"""Score numeric targets by iteratively reweighted fits of a copy of the user's model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ..._linalg.inverse_config import InverseConfig
from ..._objective.losses import TweedieLoss
from ..._objective.objective import Objective
from ..._objective.prediction_maps import PredictionMap
from ..._optimize.iterate import Iterate
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array, IndexArray
from ..posterior import LabelPosterior
from ..predictors.loo_predictor import LooPredictor, compute_column_variances, with_l2_penalty
from .least_trimmed_squares import find_lts_outliers
from .mixture import TargetNoiseModel

_MAX_ROUNDS = 8
# The iteration stops when no sample weight changes by this much (a heuristic).
_WEIGHT_CHANGE_TOL = 0.2
# No row is dropped entirely, so that a model without a penalty keeps its optimum.
_MIN_SAMPLE_WEIGHT = 1e-9
# With at least this many rows per column, a penalty only biases the residuals, so it is divided by
# _PENALTY_DIVISOR. Both values are heuristics.
_MIN_ROWS_PER_COLUMN = 10
_PENALTY_DIVISOR = 100.0
# The penalty, on standardised columns, that keeps a GLM's optimum finite as rows are down-weighted.
_STABILIZING_L2_PENALTY = 0.01


@dataclass(frozen=True, eq=False)
class IterativeTargetScorer:
    # The user's fitted parameters, and the inverse Hessian configuration for their objective.
    initial_iterate: Iterate
    inverse_config: InverseConfig
    groups: IndexArray | None
    # Maps raw predictions to the scale of y.
    apply_inverse_link: Callable[[Array], Array]
    executor: ParallelExecutor

    def __call__(self, reviewed_weights: Array) -> list[LabelPosterior]:
        """Return the posterior of each column of y.

        `reviewed_weights`, (n,), fixes the weights of reviewed rows, and is NaN for the others.
        Each round computes leave-one-out predictions and fits a `TargetNoiseModel` to them. A row
        whose targets are correct with the probability p then gets the weight
        ``clip(2 p − 1/2, 0, 1)``. Under squared loss, the outliers of least trimmed squares start
        at weight 0.
        """
        objective = _add_l2_if_unpenalized_glm(self.initial_iterate.objective)
        design = objective.design
        predictor = LooPredictor(
            Iterate(objective, self.initial_iterate.theta), self.inverse_config, self.groups
        )
        compute_mean = PredictionMap(objective.loss).apply_inverse_link
        # Rows of weight zero are scored as if they had the smallest positive weight.
        weights = objective.weights.values[0]
        has_weight = weights > 0
        weights = np.maximum(weights, weights[has_weight].min())
        noise_models = [
            TargetNoiseModel(y, weights, has_weight, objective.loss) for y in objective.y
        ]
        penalty_divisor = _PENALTY_DIVISOR if design.n >= _MIN_ROWS_PER_COLUMN * design.p else 1.0
        # Without a row of high leverage, a log link can extrapolate to it until exp overflows.
        has_log_link = isinstance(objective.loss, TweedieLoss) and objective.loss.has_log_link
        max_raw_prediction = (
            np.log(objective.y.max()) if has_log_link and objective.y.max() > 0 else np.inf
        )
        sample_weight = np.ones(design.n)
        if objective.loss.is_quadratic:
            sample_weight[np.any([find_lts_outliers(design, y) for y in objective.y], axis=0)] = 0

        for _ in self.executor.iter_range_with_progress("Rounds", _MAX_ROUNDS):
            fit_weights = np.where(np.isnan(reviewed_weights), sample_weight, reviewed_weights)
            loo = predictor.fit(penalty_divisor * np.maximum(fit_weights, _MIN_SAMPLE_WEIGHT))
            # A target's precision is its weighted Fisher information under the model.
            raw_prediction = loo.optimum.raw_prediction
            fitted_mean = compute_mean(raw_prediction)
            fisher = objective.loss.compute_pointwise_hessian(fitted_mean, raw_prediction)
            precision = weights * fisher.diagonal_term
            relative_variances = penalty_divisor * precision * loo.inverse_hessian_form
            loo_raw_prediction = np.minimum(loo.raw_prediction, max_raw_prediction)
            columns = zip(
                noise_models, compute_mean(loo_raw_prediction), relative_variances, strict=True
            )
            noise_fits = [
                noise_model.fit(mean, variance) for noise_model, mean, variance in columns
            ]

            # An error can have any magnitude, so the weight decreases faster than the probability.
            correct_proba = expit(-np.max([fit.log_odds for fit in noise_fits], axis=0))
            previous_weight = sample_weight
            sample_weight = np.clip(2 * correct_proba - 0.5, 0, 1)
            if np.abs(sample_weight - previous_weight).max() < _WEIGHT_CHANGE_TOL:
                break
        predicted = self.apply_inverse_link(loo_raw_prediction)
        return [fit.to_posterior(column) for fit, column in zip(noise_fits, predicted, strict=True)]


def _add_l2_if_unpenalized_glm(objective: Objective) -> Objective:
    if not objective.is_unpenalized or objective.is_quadratic:
        return objective
    variances = compute_column_variances(objective.design, objective.weights.values[0])
    # A constant column acts as an intercept, and an all-zero column needs nonzero curvature.
    return with_l2_penalty(
        objective, _STABILIZING_L2_PENALTY * np.where(variances > 0, variances, 1e-12)
    )
