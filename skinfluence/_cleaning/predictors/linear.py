"""Build detectors for supported linear models, from leave-one-out predictions."""

import numpy as np

from ..._linalg.inverse_config import InverseConfig
from ..._optimize.iterate import Iterate
from ..._sklearn.problem.fitted_problem import FittedProblem
from ..._sklearn.target_encoding import EncodedTargets, TargetEncoding
from ..._sklearn.training_set import TrainingSet
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Matrix
from ..class_noise.prior import NoiseKindOrAuto
from ..class_noise.scorer import SCORING_ROUND_COUNT, ClassLabelScorer
from ..detector import ClassIssueDetector, TargetIssueDetector
from ..duplicates import find_duplicate_rows
from ..target_noise.scorer import IterativeTargetScorer
from .loo_classifier import LooLogisticClassifier


def build_linear_class_detector(
    X: Matrix,
    encoding: TargetEncoding,
    labels: EncodedTargets,
    training_set: TrainingSet,
    has_l1: bool,
    noise: NoiseKindOrAuto,
    executor: ParallelExecutor,
) -> ClassIssueDetector:
    """Build the detector for class labels, given the inputs `X` of the user's linear classifier.

    Duplicate rows are scored once. If `has_l1`, few features may be informative, so an L1-penalised
    model is tried too.
    """
    assert encoding.classes is not None
    weights = (
        np.ones(X.shape[0]) if training_set.sample_weight is None else training_set.sample_weight
    )
    label_keys = np.vstack([labels.class_indices, weights > 0])
    duplicates = find_duplicate_rows(X, label_keys, training_set.X, training_set.groups)
    distinct_indices = duplicates.first_row_indices
    if len(distinct_indices) < X.shape[0]:
        X = X[distinct_indices]
    groups = None if training_set.groups is None else training_set.groups[distinct_indices]
    scorers = []
    with executor.create_progress_bar(
        "Rounds", SCORING_ROUND_COUNT * len(encoding.classes)
    ) as progress_bar:
        for class_indices, classes in zip(
            labels.class_indices[:, distinct_indices], encoding.classes, strict=True
        ):
            classifiers = [
                LooLogisticClassifier(
                    X, class_indices, len(classes), weights[distinct_indices], groups, use_l1
                )
                for use_l1 in ((False, True) if has_l1 else (False,))
            ]
            scorers.append(
                ClassLabelScorer.from_classifiers(
                    classifiers,
                    class_indices,
                    weights[distinct_indices] > 0,
                    noise,
                    len(encoding.classes),
                    progress_bar.update,
                )
            )
    return ClassIssueDetector(encoding, labels, duplicates, scorers, lambda: X)


def build_linear_target_detector(
    problem: FittedProblem,
    fitted_iterate: Iterate,
    inverse_config: InverseConfig,
    training_set: TrainingSet,
    executor: ParallelExecutor,
) -> TargetIssueDetector:
    """Build the detector for numeric targets, from a copy of the user's objective.

    The fits are warm-started from `fitted_iterate`. Duplicate rows are scored once.
    """
    objective = fitted_iterate.objective
    label_keys = np.vstack([problem.encoded_targets.loss_targets, objective.weights.nonzero_mask])
    duplicates = find_duplicate_rows(problem.X, label_keys, training_set.X, training_set.groups)
    distinct_indices = duplicates.first_row_indices
    initial_iterate = Iterate(objective.select_rows(distinct_indices), fitted_iterate.theta)
    groups = None if training_set.groups is None else training_set.groups[distinct_indices]
    scorer = IterativeTargetScorer(
        initial_iterate, inverse_config, groups, problem.prediction_map.apply_inverse_link, executor
    )
    priors = scorer(np.full(len(distinct_indices), np.nan))
    return TargetIssueDetector(
        problem.encoding, problem.encoded_targets, duplicates, priors, scorer
    )
