"""`smallest_flip` for a model on the leaves of trees, confirmed by refitting the trees."""

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils import Bunch

from .._analysis.explainer_state import ExplainerState
from .._refits.edits import Removal
from .._refits.refitter import SklearnRefitter
from .._refits.removals import exclude_last_row_per_class
from .._refits.reproducibility import MAX_ROUNDING_DISCREPANCY, measure_discrepancy
from .._refits.state import RefitProblem, RefitState
from .._refits.statistics import build_prediction_statistic
from .._refits.template import RefitTemplate
from .._sklearn.pipeline.leaf_encoders import BaseLeafEncoder, iter_leaf_encoder_usages
from .._sklearn.training_set import TrainingSet
from .._utils.typing import Data
from .backends.base import LossQuery
from .backends.newton import NewtonBackend

_SURROGATE_SUGGESTION = (
    "To ask about the linear model on fixed leaves, transform X first and explain that model alone."
)


def count_supervised_leaf_encoders(state: ExplainerState) -> int:
    usages = iter_leaf_encoder_usages(state.problem.structure.transformers)
    return sum(usage.is_supervised for usage in usages)


def find_tree_flip_set(backend: NewtonBackend, X: Data, max_dropped_rows: int) -> Bunch:
    """Search for at most `max_dropped_rows` rows without which the trees predict another class.

    The surrogate only ranks the rows, by their support for the trees' prediction. The shortest
    prefix that flips a refit of the trees is found by doubling and then bisection. Since a flip is
    not monotonic in the prefix length, a shorter prefix may flip them too.
    """
    if X is None:
        raise ValueError(
            "smallest_flip cannot confirm a change in coef after a LeafEncoder, because refitted "
            f"trees have other leaves. {_SURROGATE_SUGGESTION}"
        )
    template = _build_tree_template(backend.state)
    encoding = backend.encoding
    if not is_classifier(template.estimator) or len(encoding.classes or ()) != 1:
        raise ValueError(
            "smallest_flip needs trees and a model that are classifiers with one label per row. "
            "Use explain_prediction or explain_groups."
        )
    tree_state = _reproduce_trees(backend.state, template)
    statistic = build_prediction_statistic(tree_state, X, "predict")
    if (row_count := len(statistic.baseline_values)) != 1:
        raise ValueError(f"smallest_flip takes exactly one test row; got {row_count}.")
    label = tree_state.problem.encoding.decode_labels(statistic.baseline_values.astype(np.intp))
    support = backend.compute_loss_changes(LossQuery(X, label[0], is_mean=True)).values
    order = exclude_last_row_per_class(tree_state.problem, np.argsort(-support, kind="stable"))
    order = order[support[order] > 0][:max_dropped_rows]
    # The edit at each index drops that number of rows.
    prefixes = [Removal(order[:count]) for count in range(len(order) + 1)]
    refitter = SklearnRefitter(tree_state, prefixes, statistic, uses_cache=False)

    def is_flipped(count: int) -> bool:
        return bool(np.abs(refitter.compute_exact_values(np.array([count]))).item() > 0)

    unflipped_count, flipped_count = 0, min(1, len(order))
    while flipped_count > unflipped_count and not is_flipped(flipped_count):
        unflipped_count, flipped_count = flipped_count, min(2 * flipped_count, len(order))
    if flipped_count == unflipped_count:
        return Bunch(rows=np.zeros(0, np.intp), found=False)
    while flipped_count - unflipped_count > 1:
        count = (unflipped_count + flipped_count) // 2
        if is_flipped(count):
            flipped_count = count
        else:
            unflipped_count = count
    return Bunch(rows=order[:flipped_count], found=True)


def _build_tree_template(state: ExplainerState) -> RefitTemplate:
    """Build the template of the trees, preceded by the transformers before their encoder."""
    structure = state.problem.structure
    for step_index, step in enumerate(structure.transformers):
        encoder = step.estimator if isinstance(step, FrozenEstimator) else step
        if isinstance(encoder, BaseLeafEncoder) and count_supervised_leaf_encoders(state) == 1:
            preceding_steps = structure.transformers[:step_index]
            fitted = make_pipeline(*preceding_steps, encoder.estimator_)
            unfitted = make_pipeline(*preceding_steps, encoder.estimator)
            if structure.is_frozen or encoder is not step:
                fitted = FrozenEstimator(fitted)
            return RefitTemplate.from_fitted(fitted, unfitted, state.y, state.seed)
    raise ValueError(
        "smallest_flip confirms a flip by refitting the trees, so it needs exactly one "
        "LeafEncoder, as a step of the pipeline and not in a branch. " + _SURROGATE_SUGGESTION
    )


def _reproduce_trees(state: ExplainerState, template: RefitTemplate) -> RefitState:
    """Return the state whose baseline reproduces the trees, which may have had the weights."""
    for weights in [None] if state.sample_weight is None else [None, state.sample_weight]:
        training_set = TrainingSet.for_estimator(
            template.estimator, state.X, state.y, weights, state.training_set.groups
        )
        tree_state = RefitState(RefitProblem(template, training_set), state.executor)
        if measure_discrepancy(tree_state, template.fitted_estimator) <= MAX_ROUNDING_DISCREPANCY:
            return tree_state
    raise ValueError(
        "smallest_flip confirms a flip by refitting the trees, but a refit on all training rows "
        "does not reproduce them. Fit them on these rows with an integer random_state and no "
        "further fit arguments; replace an eval_set by the number of trees that it chose. Or pass "
        f"them without FrozenEstimator. {_SURROGATE_SUGGESTION}"
    )
