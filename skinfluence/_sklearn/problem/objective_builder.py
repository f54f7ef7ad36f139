"""Build one loss, target encoding, set of row weights and penalty from the base estimators."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from sklearn.base import is_classifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils.class_weight import compute_class_weight

from ..._objective.design_matrix import DesignMatrix
from ..._objective.losses import Loss, MultiOutputLoss
from ..._objective.weights import RowWeights
from ..._utils.typing import Array, IndexArray
from ..registry import ModelSpec
from ..target_encoding import TargetEncoding
from ..wrappers import EstimatorStructure


def count_outputs_per_estimator(specs: Sequence[ModelSpec]) -> tuple[int, ...]:
    return tuple(len(np.atleast_2d(spec.coef)) for spec in specs)


def build_loss(structure: EstimatorStructure, specs: Sequence[ModelSpec]) -> Loss:
    """Return the loss shared by all `specs`, or a `MultiOutputLoss` if any loss is coupled."""
    losses = tuple(spec.loss for spec in specs)
    distinct_settings = {
        (spec.intercept is None, spec.is_loss_averaged, repr(spec.kernel), spec.rank)
        for spec in specs
    }
    if len(specs) > 1 and any(loss.is_coupled for loss in losses) and len(distinct_settings) == 1:
        return MultiOutputLoss(losses, count_outputs_per_estimator(specs))
    if len(distinct_settings) > 1 or any(loss != losses[0] for loss in losses):
        raise ValueError(
            f"The models of this {type(structure.per_output_wrapper).__name__} differ in more "
            "than their penalty. Search only over the penalty, or explain one output at a time."
        )
    return losses[0]


def build_target_encoding(
    structure: EstimatorStructure, specs: Sequence[ModelSpec], y: Array
) -> TargetEncoding:
    """Build the mapping from the columns of y, (n, columns), to the model's outputs.

    The cases are regression, one classifier per column, multilabel classification and a single
    column of classes. y is needed because an unwrapped ``RidgeClassifier`` does not expose
    whether it was fitted on multilabel targets.
    """
    base_estimator = structure.base_estimators[0]
    per_output_wrapper = structure.per_output_wrapper
    output_counts = count_outputs_per_estimator(specs)
    n_outputs, loss = sum(output_counts), specs[0].loss
    if not is_classifier(base_estimator):
        return TargetEncoding(None, (loss,) * n_outputs, (1,) * n_outputs)
    if per_output_wrapper is not None and not isinstance(per_output_wrapper, OneVsRestClassifier):
        classes = tuple(model.classes_ for model in structure.base_estimators)
        return TargetEncoding(classes, tuple(spec.loss for spec in specs), output_counts)
    is_multilabel = (
        per_output_wrapper.multilabel_
        if per_output_wrapper is not None
        else y.shape[1] > 1 and loss.is_quadratic
    )
    if is_multilabel:
        if per_output_wrapper is None and specs[0].class_weight is not None:
            raise ValueError(
                "With several labels per row, RidgeClassifier multiplies their class weights, "
                "which is not supported. Use OneVsRestClassifier(RidgeClassifier(...))."
            )
        label_values = (
            base_estimator.classes_
            if per_output_wrapper is not None
            else _infer_multilabel_classes(y)
        )
        return TargetEncoding((label_values,) * n_outputs, (loss,) * n_outputs, (1,) * n_outputs)
    # CalibratedClassifierCV may fit its model on class indices, so use the outermost classes_.
    outermost = (*structure.outer_wrappers, per_output_wrapper or base_estimator)[0]
    return TargetEncoding((outermost.classes_,), (loss,), (n_outputs,))


def _infer_multilabel_classes(y: Array) -> Array:
    label_values = np.array([-1 if (y == -1).any() else 0, 1])
    if not np.isin(y, label_values).all():
        raise ValueError(
            "With several labels per row, RidgeClassifier needs them as 0 and 1, or as -1 and 1."
        )
    return label_values


def compute_strata(
    structure: EstimatorStructure, specs: Sequence[ModelSpec], class_indices: IndexArray
) -> IndexArray:
    """Return each row's class index in the subproblem of each output, (1 or K, n)."""
    if len(specs) == 1 or not is_classifier(structure.base_estimators[0]):
        return class_indices
    if len(class_indices) == 1:
        return (class_indices == np.arange(len(specs))[:, None]).astype(np.intp)
    return np.repeat(class_indices, count_outputs_per_estimator(specs), axis=0)


def build_row_weights(
    structure: EstimatorStructure,
    specs: Sequence[ModelSpec],
    sample_weight: Array,
    strata: IndexArray,
) -> RowWeights:
    """Build the `RowWeights` that reproduce the estimators' sample and class weights.

    `sample_weight` is (n,), and `strata` is (1 or K, n), from `compute_strata`. Class weights are
    (1 or K, n_strata). With ``class_weight="balanced"``, class c has the weight
    ``Σ_k total_k / (n_classes * total_c)``, where a total sums the sample weights or counts the
    rows, as the estimator does. These weights are marked for recomputation when rows change.
    """
    spec, n_strata = specs[0], int(strata.max()) + 1
    if is_classifier(structure.base_estimators[0]) and len(strata) == len(specs) == 1:
        n_strata = len(structure.base_estimators[0].classes_)
    unit_class_weights = np.ones((1, n_strata))
    is_count_based = spec.class_weight is not None and not spec.is_balanced_by_sample_weight
    stratum_weight = np.ones(len(sample_weight)) if is_count_based else sample_weight
    base_weights = RowWeights(
        sample_weight[None],
        strata,
        unit_class_weights,
        unit_class_weights,
        stratum_weight,
        "fixed",
        is_count_based,
    )
    if all(spec.class_weight is None for spec in specs):
        return (
            RowWeights(
                sample_weight[None],
                strata,
                unit_class_weights,
                unit_class_weights,
                stratum_weight,
                "averaged",
            )
            if spec.is_loss_averaged
            else base_weights
        )

    class_weight_blocks, recomputed_blocks, output_offset = [], [], 0
    for base_estimator, spec, n_outputs in zip(
        structure.base_estimators, specs, count_outputs_per_estimator(specs), strict=True
    ):
        classes, is_balanced = base_estimator.classes_, spec.class_weight == "balanced"
        if is_balanced:
            class_totals = base_weights.stratum_totals[output_offset, : len(classes)]
            class_weights = class_totals.sum() / (
                len(classes) * np.where(class_totals > 0, class_totals, np.inf)
            )
        else:
            # How keys are matched to labels differs between versions of scikit-learn.
            class_weights = compute_class_weight(spec.class_weight, classes=classes, y=classes)
        class_weights = np.pad(class_weights, (0, n_strata - len(class_weights)))
        applies_mask = (
            np.eye(n_strata)
            if spec.has_positive_class_weight_only
            else np.ones((n_outputs if len(specs) > 1 else 1, n_strata))
        )
        class_weight_blocks.append(np.where(applies_mask, class_weights, 1.0))
        recomputed_blocks.append(applies_mask * is_balanced)
        output_offset += n_outputs
    reweighting_rule: Literal["balanced", "fixed"] = (
        "balanced" if np.vstack(recomputed_blocks).any() else "fixed"
    )
    return RowWeights(
        sample_weight[None],
        strata,
        np.vstack(class_weight_blocks),
        np.vstack(recomputed_blocks),
        stratum_weight,
        reweighting_rule,
        is_count_based,
    )


def build_penalty(
    specs: Sequence[ModelSpec], penalty_type: str, total_weight: float, design: DesignMatrix
) -> Array:
    """Return the "l1" or "l2" penalty strength of each parameter, (1 or K, p).

    `Objective` sums its losses, so the strength of an estimator that averages them is multiplied
    by `total_weight`. The intercept's strength is divided by ``intercept_scaling`` for "l1" and
    by its square for "l2".
    """
    blocks = []
    for spec, n_outputs in zip(specs, count_outputs_per_estimator(specs), strict=True):
        loss_scale = total_weight if spec.is_loss_averaged else 1.0
        strength = loss_scale * np.ravel(getattr(spec, penalty_type))
        intercept_divisor = spec.intercept_scaling ** (2 if penalty_type == "l2" else 1)
        blocks.append(np.broadcast_to(strength[:, None] / [1.0, intercept_divisor], (n_outputs, 2)))
    penalties = np.vstack(blocks)
    penalties = penalties[:1] if (penalties == penalties[0]).all() else penalties
    return np.repeat(penalties, [design.d, int(design.has_intercept)], axis=1)
