"""Leave-one-out logits from an internal logistic model, fitted to a linear classifier's inputs.

The user's penalty was tuned for prediction, if at all. The internal L2 penalty is the features'
total variance, which needs no search. On the benchmark data sets, its average precision is mostly
within 0.02 of the best penalty's.
"""

from dataclasses import replace

import numpy as np

from ..._budget.budget import Budget
from ..._linalg import cost
from ..._linalg.inverse_config import (
    InverseConfig,
    estimate_inverse_costs,
    select_inverse_within_budget,
    select_preconditioner,
)
from ..._linalg.preconditioners.nystrom import NystromPreconditioner
from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._objective.losses import LogisticLoss, SoftmaxLoss
from ..._objective.objective import Objective
from ..._objective.weights import RowWeights
from ..._optimize.iterate import Iterate
from ..._utils.typing import Array, IndexArray, Matrix
from .loo_predictor import LooPredictor, compute_column_variances, with_l2_penalty

# Each feature's variance is capped at this multiple of the median (a heuristic), so that a feature
# in large units does not dominate the penalty.
_MAX_RELATIVE_VARIANCE = 100
# Keeps the intercept of a class finite if it has no rows left.
_INTERCEPT_PENALTY = 0.01
# The L1 penalty, as a fraction of the largest gradient expected of uninformative features (a
# heuristic).
_L1_THRESHOLD_FRACTION = 0.5
# The cost of both scoring rounds' inverses and leverages, as a multiple of that of one inverse.
_INVERSE_COST_MULTIPLE = 3


class LooLogisticClassifier:
    """A `LooLogitFunction`: maps labels and sample weights, both (n,), to logits, (C, n).

    The L2 penalty is the sum of the capped feature variances. With `use_l1` it is their mean, and
    feature j also gets the L1 penalty ``_L1_THRESHOLD_FRACTION · √(n var_j log(1 + d) / C)``. Rows
    with the same id in `groups` are left out together.
    """

    def __init__(
        self,
        X: Matrix,
        labels: IndexArray,
        n_classes: int,
        weights: Array,
        groups: IndexArray | None,
        use_l1: bool = False,
    ) -> None:
        self.n_classes = n_classes
        self.loss = LogisticLoss() if n_classes == 2 else SoftmaxLoss()
        design = DesignMatrix(X, True)
        weights = weights / weights.mean()
        y = self.loss.encode_targets(labels, n_classes)
        objective = Objective(
            design, self.loss, y, RowWeights.from_sample_weight(weights), np.zeros(0)
        )

        variances = compute_column_variances(design, weights)
        median_variance = np.median(variances[variances > 0]) if variances.any() else 1.0
        total_variance = (
            np.minimum(variances, _MAX_RELATIVE_VARIANCE * median_variance).sum() or 1.0
        )
        if use_l1:
            # The universal threshold, for residuals of variance about 1 / (2 C).
            universal_threshold = np.sqrt(design.n * variances * np.log(1 + design.d) / n_classes)
            objective = replace(
                objective, l1=np.append(_L1_THRESHOLD_FRACTION * universal_threshold, 0)[None]
            )
            total_variance = total_variance / design.d
        # With two classes, one row of coefficients represents two opposite softmax rows.
        l2 = total_variance / 2 if n_classes == 2 else total_variance
        objective = with_l2_penalty(objective, l2, _INTERCEPT_PENALTY)

        initial_iterate = Iterate(objective, objective.build_initial_params())
        inverse_config = _select_inverse_config(initial_iterate.hessian, use_l1)
        # Under so strong a penalty, minimising with a diagonal preconditioner costs less than a
        # factorization.
        is_factored = inverse_config.kind in ("block_jacobi", "factor") and not use_l1
        preconditioner = (
            NystromPreconditioner(initial_iterate.hessian, max_rank=0) if is_factored else None
        )
        self.loo_predictor = LooPredictor(initial_iterate, inverse_config, groups, preconditioner)

    def __call__(self, labels: IndexArray, sample_weight: Array | None) -> Array:
        y = self.loss.encode_targets(labels, self.n_classes)
        predictions = self.loo_predictor.fit(1.0 if sample_weight is None else sample_weight, y)
        return self._convert_to_logits(predictions.raw_prediction)

    def predict_logits(self, X: Matrix) -> Array:
        """Return the latest fit's logits for rows outside the training set, (C, rows)."""
        return self._convert_to_logits(DesignMatrix(X, True).matmul(self.loo_predictor.theta))

    def _convert_to_logits(self, raw_prediction: Array) -> Array:
        return (
            np.vstack([-raw_prediction, raw_prediction]) / 2
            if self.n_classes == 2
            else raw_prediction
        )


def _select_inverse_config(hessian: Hessian, use_l1: bool) -> InverseConfig:
    """Select the inverse Hessian that preconditions every fit and provides its leverages.

    For a coupled Hessian without an L1 penalty, the order of preference within the budget is block
    Jacobi, EKFAC, then any other preconditioner.
    """
    budget = Budget.from_hessian(hessian)
    if use_l1 or not hessian.is_coupled:
        return select_inverse_within_budget(
            estimate_inverse_costs(hessian, "single"), budget.per_call_flops
        )
    # Block Jacobi gives the most accurate leverages, especially under uneven sample weights.
    if _INVERSE_COST_MULTIPLE * cost.estimate_block_jacobi_cost(hessian) <= budget.negligible_flops:
        return InverseConfig("block_jacobi")
    # One EKFAC basis serves all classes and all fits; any other inverse is rebuilt for each fit.
    if (
        budget.discount_ekfac_cost(cost.estimate_ekfac_cost(hessian))
        <= budget.cleaning_round_inverse_flops
    ):
        return InverseConfig("ekfac")
    return select_preconditioner(hessian, budget.cleaning_round_inverse_flops)
