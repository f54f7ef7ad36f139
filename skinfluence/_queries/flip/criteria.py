"""The criterion interface of `smallest_flip`, and the criteria for a predicted class."""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from ..._analysis.explainer_state import ExplainerState
from ..._objective.design_matrix import DesignMatrix
from ..._objective.prediction_maps import PredictionMap
from ..._optimize.iterate import Iterate
from ..._sklearn.inputs import EvaluationSet
from ..._transformers.pipeline_fitter import EstimatorRefit
from ..._utils.typing import Array
from ..._utils.warning_filters import warn_at_user_call


class FlipCriterion(Protocol):
    """A condition that holds for the fitted model, with a margin that the search reduces to 0."""

    # True if the margin depends on the remaining training rows, and not only on θ.
    is_data_dependent: ClassVar[bool]

    def compute_margin(self, iterate: Iterate) -> float:
        """Compute the signed distance to this criterion's boundary; positive before a flip."""

    def compute_margin_gradient(self, iterate: Iterate) -> tuple[Array, Array | float]:
        """Return the margin's gradient in θ, (1, K, p), and its derivatives at fixed θ.

        The latter are with respect to dropping each row, (n,), or 0 if only θ matters.
        """

    def is_flipped(self, iterate: Iterate) -> bool:
        """Return True if the conclusion has changed, across this boundary or another."""

    def with_refitted_features(self, refit: EstimatorRefit) -> "FlipCriterion | None":
        """Return the criterion in the columns of `refit`; None if its feature is absent."""


@dataclass(frozen=True, eq=False)
class LinearThresholdCriterion:
    """The condition that ``B · θ`` is above `threshold`."""

    B: Array
    threshold: float
    is_data_dependent: ClassVar[bool] = False

    def compute_margin(self, iterate: Iterate) -> float:
        return float(np.vdot(self.B, iterate.theta)) - self.threshold

    def compute_margin_gradient(self, iterate: Iterate) -> tuple[Array, float]:
        return self.B, 0.0

    def is_flipped(self, iterate: Iterate) -> bool:
        return self.compute_margin(iterate) < 0


@dataclass(frozen=True, eq=False)
class _PredictedClassCriterion(LinearThresholdCriterion):
    """The condition that a test row's predicted class is `predicted_class_index`.

    ``B · θ`` is the score of that class minus the score of one other class.
    """

    test_design: DesignMatrix
    prediction_map: PredictionMap
    predicted_class_index: int
    # The gradient of that score difference in the raw prediction, (K, 1).
    margin_direction: Array
    # The test row, as the original estimator transforms it.
    evaluation_set: EvaluationSet

    def with_refitted_features(self, refit: EstimatorRefit) -> FlipCriterion:
        evaluation_set = refit.predictor.transform_evaluation_set(self.evaluation_set)
        test_design = evaluation_set.build_design_matrix()
        return replace(
            self,
            B=test_design.compute_rowwise_outer(self.margin_direction),
            test_design=test_design,
        )

    def is_flipped(self, iterate: Iterate) -> bool:
        return bool(
            self.prediction_map.predict_class_indices(self.test_design.matmul(iterate.theta))[0]
            != self.predicted_class_index
        )


def build_class_flip_criteria(
    state: ExplainerState, evaluation_set: EvaluationSet
) -> list[FlipCriterion]:
    """Build one criterion per non-predicted class of the test row, by descending score.

    If the estimator's own coefficients and the converged optimum predict different classes, warn
    and return no criteria.
    """
    problem = state.problem
    if problem.encoding.classes is None or len(problem.encoding.classes) > 1:
        raise ValueError(
            "smallest_flip needs a classifier with one label per row, or else coef. "
            "Use explain_prediction or explain_groups."
        )
    if evaluation_set.n_samples != 1:
        raise ValueError(
            f"smallest_flip takes exactly one test row; got {evaluation_set.n_samples}."
        )
    design = evaluation_set.build_design_matrix()
    raw = design.matmul(state.optimum.theta)
    predicted_class = int(problem.prediction_map.predict_class_indices(raw)[0])
    unconverged_raw = design.matmul(problem.build_theta_from_specs(problem.extract_current_specs()))
    if problem.prediction_map.predict_class_indices(unconverged_raw)[0] != predicted_class:
        warn_at_user_call(
            "X is so close to the decision boundary that the estimator predicts another class "
            "once converged, with no rows dropped. Lower the estimator's tol.",
        )
        return []

    # Maps raw predictions to class scores. With two classes, the first class has the score 0.
    class_score_matrix = np.array([[0.0], [1.0]]) if len(raw) == 1 else np.eye(len(raw))
    criteria: list[FlipCriterion] = []
    for other_class in np.argsort(-(class_score_matrix @ raw[:, 0]), kind="stable"):
        if other_class != predicted_class:
            margin_direction = (
                class_score_matrix[predicted_class] - class_score_matrix[other_class]
            )[:, None]
            threshold = _find_margin_at_decision_boundary(
                problem.prediction_map, raw, margin_direction, predicted_class
            )
            criteria.append(
                _PredictedClassCriterion(
                    design.compute_rowwise_outer(margin_direction),
                    threshold,
                    design,
                    problem.prediction_map,
                    predicted_class,
                    margin_direction,
                    evaluation_set,
                )
            )
    return criteria


def _find_margin_at_decision_boundary(
    prediction_map: PredictionMap,
    raw_prediction: Array,
    margin_direction: Array,
    predicted_class_index: int,
) -> float:
    """Return the value of ``margin_direction · raw`` at which the predicted class changes.

    It is 0 for a plain argmax. Otherwise it is found on a geometric grid of distances from
    `raw_prediction`, (K, 1), along ``−margin_direction``.
    """
    if type(prediction_map) is PredictionMap and prediction_map.decision_rule is None:
        return 0.0
    # A decision threshold or a calibration shifts the boundary away from 0.
    distances = np.geomspace(1e-6, 1e3, 2000)
    is_class_changed = (
        prediction_map.predict_class_indices(
            raw_prediction - margin_direction * distances / np.sum(margin_direction**2)
        )
        != predicted_class_index
    )
    distance = distances[is_class_changed.argmax()] if is_class_changed.any() else distances[-1]
    return float(np.sum(margin_direction * raw_prediction) - distance)
