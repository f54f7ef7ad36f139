"""Reference refits of the user's whole estimator, by scikit-learn's own ``fit``."""

from collections.abc import Iterator
from copy import copy
from functools import partial

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import BaseCrossValidator
from sklearn.pipeline import Pipeline

from .._analysis.explainer_state import ExplainerState
from .._refits.edits import build_row_removals
from .._refits.losses import compute_losses
from .._refits.refitter import SklearnRefitter
from .._refits.seeds import seed_estimator
from .._refits.state import RefitProblem, RefitState
from .._refits.statistics import RowStatistic, check_test_rows
from .._refits.template import RefitTemplate
from .._sklearn.cloning import clone_estimator
from .._sklearn.inputs import count_rows, upcast_float32
from .._sklearn.registry import get_high_precision_params
from .._sklearn.target_encoding import EncodedTargets, TargetEncoding
from .._sklearn.training_set import TrainingSet
from .._sklearn.wrappers import WRAPPER_REGISTRY, get_wrapped_estimator, unwrap_estimator
from .._utils.typing import Array, Data, Estimator, IndexArray
from .._utils.warning_filters import warn_at_user_call


def compute_sklearn_refit_loss_deltas(
    state: ExplainerState, estimator: Estimator, X: Data, y: Data, row_indices: IndexArray
) -> Array:
    """Compute each test row's loss delta in a refit without each of `row_indices`, (t, m).

    The baseline is a refit on all rows. Every refit uses tight solver tolerances, float64 inputs
    and the same seeds, so that the deltas are due to the dropped row alone.
    """
    solver_params = get_high_precision_params(
        state.problem.structure.base_estimators[0], state.problem.n_features < 200
    )
    estimator = clone_estimator(_unfreeze_estimator(estimator, solver_params))
    # With different seeds, a randomised transformer would vary far more than one row changes it.
    seed_estimator(estimator, state.y, state.seed)
    training_set = TrainingSet.for_estimator(
        estimator, upcast_float32(state.X), state.y, state.sample_weight, state.training_set.groups
    )
    problem = RefitProblem(RefitTemplate(estimator), training_set)
    refit_state = RefitState(problem, state.executor)
    X = check_test_rows(upcast_float32(X))
    targets = problem.encoding.encode_targets(y, count_rows(X))
    function = partial(_compute_losses_and_convergence, targets, problem.encoding)
    statistic = RowStatistic(refit_state, function, X, requires_every_class=True)
    refitter = SklearnRefitter(
        refit_state, build_row_removals(row_indices), statistic, uses_cache=False
    )
    deltas = refitter.compute_exact_values(np.arange(len(row_indices)))
    if statistic.baseline_values[:, 1].any() or (deltas[:, 1] > 0).any():
        warn_at_user_call(
            "scikit-learn did not converge in some refits, so `actual` includes its optimization "
            "error. Scale the features, or use another solver.",
            ConvergenceWarning,
        )
    return deltas[:, 0]


class _InSampleSplitter(BaseCrossValidator):
    """One split, in which every row is both a training row and a test row."""

    def split(self, X: Data, y: Data = None, groups: Data = None) -> Iterator[tuple[Array, Array]]:
        yield np.arange(count_rows(X)), np.arange(count_rows(X))

    def get_n_splits(self, X: Data = None, y: Data = None, groups: Data = None) -> int:
        return 1


def _unfreeze_estimator(estimator: Estimator, solver_params: dict[str, object]) -> Estimator:
    """Return a copy whose base estimator is unfrozen and has `solver_params` set.

    Wrappers are copied recursively. Frozen transformers stay frozen.
    """
    if isinstance(estimator, FrozenEstimator):
        return _unfreeze_estimator(estimator.estimator, solver_params)
    if getattr(estimator, "cv", None) == "prefit" and hasattr(estimator, "best_threshold_"):
        # A decision threshold does not affect the loss.
        return _unfreeze_estimator(get_wrapped_estimator(estimator), solver_params)
    wrapped_estimator, estimator = get_wrapped_estimator(estimator), copy(estimator)
    if wrapped_estimator is None:
        return estimator.set_params(
            **{k: solver_params[k] for k in solver_params.keys() & estimator.get_params()}
        )
    if isinstance(estimator, CalibratedClassifierCV) and (
        isinstance(wrapped_estimator, FrozenEstimator) or estimator.cv == "prefit"
    ):
        # A model that is fitted already is calibrated on its in-sample scores.
        estimator.set_params(ensemble=False, cv=_InSampleSplitter())
    if isinstance(estimator, Pipeline):
        estimator.steps = [
            *estimator.steps[:-1],
            (estimator.steps[-1][0], _unfreeze_estimator(wrapped_estimator, solver_params)),
        ]
        return estimator
    wrapper = WRAPPER_REGISTRY.get(type(estimator))
    setattr(
        estimator,
        wrapper.estimator_param_name if wrapper else "estimator",
        _unfreeze_estimator(wrapped_estimator, solver_params),
    )
    return estimator


def _compute_losses_and_convergence(
    targets: EncodedTargets,
    encoding: TargetEncoding,
    model: Estimator,
    X: Data,
    row_indices: IndexArray,
) -> Array:
    """Return the rows' losses, and a column that is 1 if the fit reached ``max_iter``, (r, 2)."""
    losses = compute_losses(model, X, targets.select_rows(row_indices), encoding)
    has_reached_max_iter = any(map(_has_reached_max_iter, unwrap_estimator(model).base_estimators))
    return np.column_stack([losses, np.full(len(losses), has_reached_max_iter)])


def _has_reached_max_iter(estimator: Estimator) -> bool:
    n_iter = getattr(estimator, "n_iter_", None)
    max_iter = getattr(estimator, "max_iter", None)
    return n_iter is not None and max_iter is not None and np.max(n_iter) >= max_iter
