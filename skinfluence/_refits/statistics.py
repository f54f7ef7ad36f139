"""Functions of a fitted estimator whose change after a refit is reported."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import indexable

from .._sklearn.cloning import deepcopy_estimator, iter_nested_estimators
from .._sklearn.inputs import count_rows, take_rows
from .._sklearn.target_encoding import EncodedTargets, TargetEncoding
from .._utils.arrays import canonicalize_sparse
from .._utils.typing import Array, Data, Estimator, IndexArray
from .._utils.warning_filters import suppress_warnings
from .edits import Edit, Removal
from .losses import compute_losses, requires_every_class
from .predictions import get_output_models, predict_class_scores, predict_table
from .state import RefitState

# Maps a fitted estimator, r rows and their indices among the evaluated rows to values, (r, d).
RowFunction = Callable[[Estimator, Data, IndexArray], Array]

# What encoders and models raise for a category that they were not fitted on.
_UNKNOWN_INPUT_ERRORS = (ValueError, LookupError)


class Evaluation(NamedTuple):
    values: Array
    # Why some values are NaN; None if all are defined.
    undefined_reason: str | None = None


class Statistic(ABC):
    # The value for the fit on all rows, and the time that it took to compute.
    baseline_values: Array
    evaluation_seconds = 0.0
    # The value has another meaning in a refit that lacks a class.
    requires_every_class = True

    @abstractmethod
    def evaluate(self, model: Estimator, edit: Edit) -> Evaluation:
        """Evaluate `model`, which was fitted after `edit`."""

    def get_baseline_values(self, edit: Edit) -> Array:
        """Return the values of the baseline that correspond to those of `evaluate`."""
        return self.baseline_values


class RowStatistic(Statistic):
    """A function of the predictions for each row of X, (n, d).

    If `is_leave_out`, X holds the training rows, and a refit is evaluated only on those it lacks.
    """

    def __init__(
        self,
        state: RefitState,
        function: RowFunction,
        X: Data,
        requires_every_class: bool,
        is_leave_out: bool = False,
    ) -> None:
        self.function = function
        self.X = X
        self.requires_every_class = requires_every_class
        self.is_leave_out = is_leave_out
        self.is_pairwise = state.problem.training_set.is_pairwise
        self.config = state.problem.config
        start = perf_counter()
        # Errors about X are raised here, and are the estimator's own.
        self.baseline_values = self._call_function(state.baseline, X, np.arange(count_rows(X)))
        self.evaluation_seconds = (perf_counter() - start) / (count_rows(X) if is_leave_out else 1)

    def get_baseline_values(self, edit: Edit) -> Array:
        return self.baseline_values[self._get_row_indices(edit)]

    def evaluate(self, model: Estimator, edit: Edit) -> Evaluation:
        """Evaluate `model`; a row that it rejects gets NaN.

        If a one-hot encoder has lost a row's category, that category is encoded as zeros, since
        the model has learnt nothing about it.
        """
        row_indices = self._get_row_indices(edit)
        with suppress_warnings():
            try:
                return Evaluation(self._evaluate_rows(model, edit, row_indices))
            except _UNKNOWN_INPUT_ERRORS:
                model = deepcopy_estimator(model)
            for encoder in iter_nested_estimators(model):
                if isinstance(encoder, OneHotEncoder) and encoder.handle_unknown == "error":
                    encoder.handle_unknown = "ignore"
            return self._evaluate_by_bisection(model, edit, row_indices)

    def _evaluate_by_bisection(
        self, model: Estimator, edit: Edit, row_indices: IndexArray
    ) -> Evaluation:
        try:
            return Evaluation(self._evaluate_rows(model, edit, row_indices))
        except _UNKNOWN_INPUT_ERRORS as error:
            if len(row_indices) == 1:
                values = np.full((1, self.baseline_values.shape[1]), np.nan)
                return Evaluation(values, f"it cannot predict row {row_indices[0]} ({error})")
        first, second = (
            self._evaluate_by_bisection(model, edit, half)
            for half in np.array_split(row_indices, 2)
        )
        return Evaluation(
            np.vstack([first.values, second.values]),
            first.undefined_reason or second.undefined_reason,
        )

    def _get_row_indices(self, edit: Edit) -> IndexArray:
        if self.is_leave_out and isinstance(edit, Removal):
            return edit.row_indices
        return np.arange(len(self.baseline_values))

    def _evaluate_rows(self, model: Estimator, edit: Edit, row_indices: IndexArray) -> Array:
        is_every_row = not self.is_leave_out and len(row_indices) == len(self.baseline_values)
        X = self.X if is_every_row else take_rows(self.X, row_indices)
        X = edit.adapt_kernel(X) if self.is_pairwise else X
        return self._call_function(model, X, row_indices)

    def _call_function(self, model: Estimator, X: Data, row_indices: IndexArray) -> Array:
        with config_context(**self.config):
            # A transformer may modify its input.
            return self.function(model, deepcopy(X), row_indices)


def build_loss_statistic(
    state: RefitState, X: Data, y: Data, is_leave_out: bool = False
) -> RowStatistic:
    """Build the statistic of each row's loss, (n, 1)."""
    X, encoding = check_test_rows(X), state.problem.encoding
    function = partial(_compute_row_losses, encoding.encode_targets(y, count_rows(X)), encoding)
    return RowStatistic(state, function, X, requires_every_class(state.baseline), is_leave_out)


def build_prediction_statistic(
    state: RefitState, X: Data, method: str, is_leave_out: bool = False
) -> RowStatistic:
    """Build the statistic of each row's `predict_table`, (n, d)."""
    function = partial(_compute_row_predictions, method, state.problem.encoding)
    return RowStatistic(
        state, function, check_test_rows(X), method == "decision_function", is_leave_out
    )


def build_decision_statistic(state: RefitState, X: Data, method: str) -> RowStatistic:
    """Build the statistic of one output of `method` per row, (n, 1).

    For two classes it is that of ``classes_[1]``, and for more that of the predicted class.
    """
    X, encoding = check_test_rows(X), state.problem.encoding
    class_indices = np.ones(count_rows(X), np.intp)
    if encoding.classes is not None and len(encoding.classes[0]) > 2:
        predicted = build_prediction_statistic(state, X, "predict").baseline_values
        class_indices = predicted[:, 0].astype(np.intp)
    function = partial(_compute_row_decisions, method, encoding, class_indices)
    return RowStatistic(state, function, X, method == "decision_function")


def check_test_rows(X: Data, param_name: str = "X") -> Data:
    """Return X in a container whose rows can be selected by index."""
    if X is None or np.isscalar(X) or not count_rows(X := indexable(X)[0]):
        raise ValueError(f"{param_name} must hold at least one row; got {X!r:.60}.")
    return canonicalize_sparse(X)


def _compute_row_losses(
    targets: EncodedTargets,
    encoding: TargetEncoding,
    model: Estimator,
    X: Data,
    row_indices: IndexArray,
) -> Array:
    return compute_losses(model, X, targets.select_rows(row_indices), encoding)[:, None]


def _compute_row_predictions(
    method: str, encoding: TargetEncoding, model: Estimator, X: Data, row_indices: IndexArray
) -> Array:
    return predict_table(model, X, method, encoding)


def _compute_row_decisions(
    method: str,
    encoding: TargetEncoding,
    class_indices: IndexArray,
    model: Estimator,
    X: Data,
    row_indices: IndexArray,
) -> Array:
    if method == "decision_function":
        scores = predict_class_scores(*get_output_models(model, X)[0])
    else:
        scores = predict_table(model, X, method, encoding)
    if scores.shape[1] == 1:
        return scores
    if encoding.classes is None:
        raise ValueError(
            f"y is None and predict returns {scores.shape[1]} columns, so there is no single "
            "prediction to rank by. Pass y, or use explain_prediction."
        )
    return np.take_along_axis(scores, class_indices[row_indices, None], axis=1)
