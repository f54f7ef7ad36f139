"""Select the `LabelIssueDetector` for a user's estimator: leave-one-out or cross-validation."""

from dataclasses import replace

from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline

from .._analysis.explainer_state import ExplainerState
from .._sklearn.fitting import FinalEstimatorInputs, clone_with_frozen_parts, fit_and_capture_inputs
from .._sklearn.inputs import check_feature_matrix, check_targets, count_rows
from .._sklearn.pipeline.leaf_encoders import iter_leaf_encoder_usages
from .._sklearn.problem.fitted_problem import FittedProblem
from .._sklearn.problem.optimum import select_initial_inverse_config
from .._sklearn.registry import has_l1_penalty
from .._sklearn.routing import get_final_estimator, has_resampler
from .._sklearn.seeding import set_random_state
from .._sklearn.support import get_unsupported_error
from .._sklearn.target_encoding import build_classification_encoding
from .._sklearn.training_set import TrainingSet
from .._sklearn.wrappers import (
    WRAPPER_REGISTRY,
    EstimatorStructure,
    clone_best_estimator,
    get_wrapped_estimator,
    is_hyperparameter_search,
    iter_wrappers,
    unwrap_estimator,
)
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Estimator
from .class_noise.prior import NoiseKind, NoiseKindOrAuto, check_noise_kind
from .detector import LabelIssueDetector
from .predictors.cross_validation import build_cross_validated_detector
from .predictors.linear import build_linear_class_detector, build_linear_target_detector


def build_detector_from_state(state: ExplainerState, noise: NoiseKind) -> LabelIssueDetector:
    """Build the detector for the training labels of a fitted explainer.

    If a transformer leaks the labels into the features, the whole estimator is cross-validated.
    Otherwise the labels are scored against the leave-one-out predictions of a linear model.
    """
    check_noise_kind(noise)
    problem = state.problem
    executor = state.executor
    training_set = state.training_set
    if state.has_label_leakage:
        estimator = set_random_state(
            clone_best_estimator(state.estimator), training_set.y, state.seed
        )
        check_no_frozen_trees(estimator)
        return build_cross_validated_detector(estimator, training_set, noise, executor)
    if problem.encoding.classes is None:
        optimum = state.optimum
        return build_linear_target_detector(
            problem, optimum.iterate, optimum.inverse_config, training_set, executor
        )
    has_l1 = problem.fitted_iterate.objective.l1 is not None
    return build_linear_class_detector(
        problem.X, problem.encoding, problem.encoded_targets, training_set, has_l1, noise, executor
    )


def build_detector_from_estimator(
    estimator: Estimator, training_set: TrainingSet, noise: NoiseKindOrAuto
) -> LabelIssueDetector:
    """Build the detector for any unfitted estimator.

    A hyperparameter search is fitted once and replaced by its best estimator. A supported linear
    model is scored by leave-one-out predictions, unless there are fit parameters or a transformer
    depends on the labels. Every other estimator is cross-validated.
    """
    executor = ParallelExecutor()
    estimator = prepare_estimator(estimator, training_set)
    linear_fit = fit_label_independent_linear_model(estimator, training_set)
    if linear_fit is None:
        return build_cross_validated_detector(estimator, training_set, noise, executor)

    structure, final_inputs = linear_fit
    if is_classifier(estimator):
        row_count = count_rows(training_set.y)
        given_labels = check_targets(training_set.y, row_count, None)
        encoding = build_classification_encoding(given_labels)
        X = check_feature_matrix(structure.base_estimators[0], final_inputs.X)
        has_l1 = has_l1_penalty(structure.base_estimators[0])
        labels = encoding.encode_targets(given_labels, row_count)
        training_set = replace(training_set, sample_weight=final_inputs.sample_weight)
        return build_linear_class_detector(
            X, encoding, labels, training_set, has_l1, noise, executor
        )
    problem = FittedProblem(structure, final_inputs, training_set.y, supports_refits=False)
    problem, inverse_config = select_initial_inverse_config(problem, None, "checked")
    return build_linear_target_detector(
        problem, problem.fitted_iterate, inverse_config, training_set, executor
    )


def prepare_estimator(estimator: Estimator, training_set: TrainingSet) -> Estimator:
    """Return a seeded, unfitted copy, with any search replaced by its best estimator."""
    check_no_frozen_trees(estimator)
    estimator = set_random_state(clone_with_frozen_parts(estimator), training_set.y, 0)
    if any(map(is_hyperparameter_search, iter_wrappers(estimator))):
        return clone_best_estimator(training_set.fit_estimator(clone_with_frozen_parts(estimator)))
    return estimator


def fit_label_independent_linear_model(
    estimator: Estimator, training_set: TrainingSet
) -> tuple[EstimatorStructure, FinalEstimatorInputs] | None:
    """Fit a copy of `estimator`, and return it unwrapped, with its linear model's inputs.

    Return None if it must be cross-validated instead: if it is not a supported linear model, has
    fit parameters, or has a transformer that depends on the labels.
    """
    if training_set.fit_params or not is_single_matrix_linear_model(estimator):
        return None
    fitted_estimator = clone_with_frozen_parts(estimator)
    final_inputs = fit_and_capture_inputs(
        fitted_estimator,
        training_set.X,
        training_set.y,
        training_set.sample_weight,
        training_set.groups,
    )
    if final_inputs.graph.has_label_dependence:
        return None
    return unwrap_estimator(fitted_estimator), final_inputs


def check_no_frozen_trees(estimator: Estimator) -> None:
    """Reject frozen supervised trees: they are not refitted per fold, so they leak the labels."""
    if any(
        encoder.is_supervised and encoder.is_frozen
        for encoder in iter_leaf_encoder_usages(estimator)
    ):
        raise ValueError(
            "estimator has a LeafEncoder with frozen trees, whose leaves may leak the labels that "
            "are to be scored. Pass LeafEncoder(trees) without FrozenEstimator, so that the trees "
            "are cross-validated, or pass their out-of-fold predictions to "
            "find_label_issues. If they were fitted on other rows, transform X first and pass "
            "the linear model alone."
        )


def is_single_matrix_linear_model(estimator: Estimator) -> bool:
    """Return True if a supported linear model receives one matrix, with a row per row of X."""
    *wrappers, base_estimator = iter_wrappers(estimator)
    if get_unsupported_error(base_estimator) is not None or has_resampler(estimator):
        return False
    for wrapper in wrappers:
        splits_outputs = (
            type(wrapper) in WRAPPER_REGISTRY
            and WRAPPER_REGISTRY[type(wrapper)].role == "per_output"
        )
        splits_final_estimator = splits_outputs and get_wrapped_estimator(
            wrapper
        ) is get_final_estimator(estimator)
        if not (
            splits_final_estimator or isinstance(wrapper, Pipeline | TransformedTargetRegressor)
        ):
            return False
    return True
