"""Functionals of the test rows' predictions: the quantities whose change is explained.

The t test rows are on the first axis, and the r perturbations on the last. With K outputs, raw
predictions have the shape (t, K, 1) and their deltas (t, K, r).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._influence.estimates.newton_steps import NewtonSteps, PreparedProducts
from .._objective.design_matrix import DesignMatrix
from .._objective.prediction_maps import PredictionMap, compute_function_delta
from .._optimize.optimum import Optimum
from .._optimize.separation import QuasiSeparatedOptimum
from .._sklearn.inputs import EvaluationSet
from .._utils.typing import Array, RowIndexer

# Heuristic: along a unit null-space direction, a smaller delta in a raw prediction or a functional
# is treated as rounding error.
_NULL_SPACE_DELTA_TOL = 1e-3


@dataclass(frozen=True, eq=False)
class Functional(ABC):
    """A function f of each test row's raw prediction.

    Its delta is ``f(raw + raw_delta) − f(raw)``, linearised in `raw_delta` if `is_first_order`.
    """

    optimum: Optimum
    prediction_map: PredictionMap
    evaluation_set: EvaluationSet
    is_first_order: bool

    @abstractmethod
    def compute_delta(self, test_slice: slice, raw_prediction: Array, raw_delta: Array) -> Array:
        """Compute the delta at the test rows `test_slice`, (t, ..., r)."""

    @abstractmethod
    def compute_value(self, prediction_map: PredictionMap, raw_prediction: Array) -> Array:
        """Compute the value, (t, ..., 1), from any model's `raw_prediction`, (t, K, 1)."""

    def compute_raw_gradient(self, test_slice: slice, raw_prediction: Array) -> Array | None:
        """Compute the gradient in `raw_prediction`, (t, K, 1); None if f is not a scalar."""
        return None

    @property
    def is_linear(self) -> bool:
        """Whether the delta is the inner product of the raw gradient and the raw delta."""
        return self.is_first_order

    @property
    def min_solve_count(self) -> int:
        """The minimum number of solves for all test rows."""
        return self.evaluation_set.n_samples

    def count_solves_per_test_row(self, optimum: Optimum) -> int:
        """Count the solves per test row that `build_influence_reader` needs at `optimum`."""
        if optimum.hessian.is_coupled and optimum.inverse.is_exact and not self.is_linear:
            return len(optimum.theta)
        return self.min_solve_count // self.evaluation_set.n_samples

    @property
    def raw_prediction(self) -> Array:
        """The raw predictions at the optimum, (t, K, 1)."""
        return self.evaluation_set.compute_raw_predictions(self.optimum.theta).T[:, :, None]

    def select_test_rows(self, row_indices: RowIndexer) -> Self:
        return replace(self, evaluation_set=self.evaluation_set.select_rows(row_indices))

    def build_influence_reader(
        self, newton_steps: NewtonSteps, test_slice: slice
    ) -> PreparedProducts:
        """Solve for the test rows `test_slice`, and return a reader of their deltas.

        The reader maps r perturbation indices to entries, (t, ..., r), without further solves. A
        linear functional needs one solve per test row z: ``H⁻¹ (∇f ⊗ z)``. Otherwise the raw
        deltas are computed and passed to `compute_delta`. For coupled classes that takes K solves
        per test row, so without an exact inverse only the component along ∇f is solved for, and
        the others are approximated by the preconditioner.
        """
        design, raw = self._build_design_and_raw_prediction(test_slice)
        raw_gradient = self.compute_raw_gradient(test_slice, raw)
        if raw_gradient is not None and self.is_linear:
            projection = newton_steps.project_onto(
                design.compute_rowwise_outer(raw_gradient[..., 0].T)
            )
            return PreparedProducts(projection, projection.solve_error)
        needs_iterative_solve_per_class = (
            newton_steps.optimum.hessian.is_coupled and not newton_steps.optimum.inverse.is_exact
        )
        if raw_gradient is not None and needs_iterative_solve_per_class:
            read_raw_deltas, solve_error = newton_steps.approximate_prediction_deltas(
                design, raw_gradient
            )
        else:
            read_raw_deltas, solve_error = newton_steps.compute_prediction_deltas(design)
        return PreparedProducts(
            lambda indices: self.compute_delta(test_slice, raw, read_raw_deltas(indices)),
            solve_error,
        )

    def compute_value_at_params(self, theta: Array) -> Array:
        """Compute the value, (t, ...), for the parameters `theta`, (K, p), on fixed features."""
        raw_prediction = self.evaluation_set.compute_raw_predictions(theta).T[:, :, None]
        return self.compute_value(self.prediction_map, raw_prediction)[..., 0]

    def compute_deltas_from_params(self, param_deltas: Array) -> Array:
        """Compute the deltas, (t, ..., m), for explicit `param_deltas`, (m, K, p)."""
        return np.concatenate(
            [
                self._compute_batch_deltas_from_params(batch, param_deltas)
                for batch in self._generate_test_batches(param_deltas)
            ]
        )

    def compute_mean_deltas_from_params(self, param_deltas: Array) -> Array:
        """Compute the weighted mean delta over the test rows, (m,), one batch at a time."""
        weights = self.evaluation_set.normalized_weights
        return np.sum(
            [
                weights[batch] @ self._compute_batch_deltas_from_params(batch, param_deltas)
                for batch in self._generate_test_batches(param_deltas)
            ],
            0,
        )

    def compute_unbounded_mask(self) -> Array:
        """Return a mask of the test rows at which the functional is unbounded, (t,).

        Under quasi-separation the parameters diverge along some directions. A test row is
        unbounded if a random such direction changes both its raw prediction and its value.
        """
        if not isinstance(self.optimum, QuasiSeparatedOptimum):
            return np.zeros(self.evaluation_set.n_samples, bool)
        design, raw = self._build_design_and_raw_prediction(slice(None))
        raw_delta = design.matmul(self.optimum.sample_divergent_direction()).T
        max_raw_delta = np.abs(raw_delta).max(axis=1, keepdims=True)
        delta = self.compute_delta(
            slice(None), raw, raw_delta / np.maximum(max_raw_delta, _NULL_SPACE_DELTA_TOL)
        )
        is_value_changed = np.abs(delta).reshape(len(raw), -1).max(axis=1) > _NULL_SPACE_DELTA_TOL
        return is_value_changed & (max_raw_delta.ravel() > _NULL_SPACE_DELTA_TOL)

    def check_values_bounded(self) -> None:
        """Raise ValueError if the functional is unbounded at any test row."""
        unbounded_indices = np.flatnonzero(self.compute_unbounded_mask())
        if len(unbounded_indices):
            raise ValueError(
                f"The requested value is unbounded at X[{unbounded_indices[0]}]: the training "
                "data is quasi-separated, with a single outcome in that region, and the estimator "
                "has no penalty. Remove such rows from X, or set a finite C or a positive alpha."
            )

    def _generate_test_batches(self, param_deltas: Array) -> list[slice]:
        m, K, _ = param_deltas.shape
        return self.evaluation_set.generate_batches(4 * m * K)

    def _compute_batch_deltas_from_params(self, test_slice: slice, param_deltas: Array) -> Array:
        design, raw = self._build_design_and_raw_prediction(test_slice)
        return self.compute_delta(
            test_slice, raw, np.ascontiguousarray(design.matmul(param_deltas).T)
        )

    def _build_design_and_raw_prediction(self, test_slice: slice) -> tuple[DesignMatrix, Array]:
        design = self.evaluation_set.build_design_matrix(test_slice)
        return design, design.matmul(self.optimum.theta).T[:, :, None]


class LossFunctional(Functional):
    """The test loss, with deltas (t, r). To first order, Koh and Liang's ``−I_up,loss / n``."""

    def compute_delta(self, test_slice: slice, raw_prediction: Array, raw_delta: Array) -> Array:
        if self.is_first_order:
            return (self.compute_raw_gradient(test_slice, raw_prediction) * raw_delta).sum(axis=1)
        return self.prediction_map.compute_metric_delta(
            self._get_test_targets(test_slice), raw_prediction, raw_delta
        )

    def compute_value(self, prediction_map: PredictionMap, raw_prediction: Array) -> Array:
        return prediction_map.compute_pointwise_metric(
            self._get_test_targets(slice(None)), raw_prediction
        )

    def compute_raw_gradient(self, test_slice: slice, raw_prediction: Array) -> Array:
        return self.prediction_map.compute_metric_gradient(
            self._get_test_targets(test_slice), raw_prediction
        )

    def compute_mean_loss_raw_gradient(self) -> Array:
        """Compute the gradient of the weighted mean test loss in the raw predictions, (K, t)."""
        assert self.evaluation_set.y is not None
        raw = self.evaluation_set.compute_raw_predictions(self.optimum.theta)
        return (
            self.prediction_map.compute_metric_gradient(self.evaluation_set.y, raw)
            * self.evaluation_set.normalized_weights
        )

    def _get_test_targets(self, test_slice: slice) -> Array:
        assert self.evaluation_set.y is not None
        return self.evaluation_set.y[:, test_slice].T[:, :, None]


@dataclass(frozen=True, eq=False)
class PredictionFunctional(Functional):
    """Every output of `response_function`, with deltas (t, outputs, r).

    By default `response_function` is the inverse link.
    """

    response_function: Callable[[Array], Array] | None = None

    @property
    def min_solve_count(self) -> int:
        return self.evaluation_set.n_samples * self.optimum.hessian.solves_per_row

    def compute_delta(self, test_slice: slice, raw_prediction: Array, raw_delta: Array) -> Array:
        return compute_function_delta(
            self.response_function or self.prediction_map.apply_inverse_link,
            raw_prediction,
            raw_delta,
            self.is_first_order,
        )

    def compute_value(self, prediction_map: PredictionMap, raw_prediction: Array) -> Array:
        return (self.response_function or prediction_map.apply_inverse_link)(raw_prediction)


class DecisionFunctional(Functional):
    """The single output, or the score of the predicted class, with deltas (t, r)."""

    @property
    def is_linear(self) -> bool:
        return len(self.optimum.theta) > 1

    def compute_delta(self, test_slice: slice, raw_prediction: Array, raw_delta: Array) -> Array:
        response_deltas = compute_function_delta(
            self.prediction_map.apply_inverse_link, raw_prediction, raw_delta, self.is_first_order
        )
        return (self.compute_raw_gradient(test_slice, raw_prediction) * response_deltas).sum(axis=1)

    def compute_value(self, prediction_map: PredictionMap, raw_prediction: Array) -> Array:
        return (
            self.compute_raw_gradient(slice(None), self.raw_prediction)
            * prediction_map.apply_inverse_link(raw_prediction)
        ).sum(axis=1)

    def compute_raw_gradient(self, test_slice: slice, raw_prediction: Array) -> Array:
        K = raw_prediction.shape[1]
        if K == 1:
            return np.ones(raw_prediction.shape)
        predicted_classes = self.prediction_map.predict_class_indices(raw_prediction)[:, 0]
        return np.eye(K)[predicted_classes, :, None]


@dataclass(frozen=True, eq=False)
class ProbabilityFunctional(Functional):
    """The probability of the second of two classes, or else of the predicted one; deltas (t, r)."""

    # Maps raw predictions, (t, K, r), to probabilities, (t, C, r).
    predict_proba: Callable[[Array], Array]

    def compute_delta(self, test_slice: slice, raw_prediction: Array, raw_delta: Array) -> Array:
        deltas = compute_function_delta(
            self.predict_proba, raw_prediction, raw_delta, self.is_first_order
        )
        return self._select_class(raw_prediction, deltas)

    def compute_value(self, prediction_map: PredictionMap, raw_prediction: Array) -> Array:
        return self._select_class(self.raw_prediction, self.predict_proba(raw_prediction))

    def compute_raw_gradient(self, test_slice: slice, raw_prediction: Array) -> Array:
        directions = np.eye(raw_prediction.shape[1])
        jacobian = compute_function_delta(self.predict_proba, raw_prediction, directions, True)
        return self._select_class(raw_prediction, jacobian)[:, :, None]

    def _select_class(self, raw_prediction: Array, class_values: Array) -> Array:
        """Select from `class_values`, (t, C, r), by the class that `raw_prediction` predicts."""
        if class_values.shape[1] == 2:
            return class_values[:, 1]
        predicted_classes = self.prediction_map.predict_class_indices(raw_prediction)[:, 0]
        return class_values[np.arange(len(class_values)), predicted_classes]
