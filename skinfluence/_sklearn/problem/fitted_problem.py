"""A fitted estimator and its training data, represented as an `Objective`."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
from sklearn.base import clone
from sklearn.multioutput import MultiOutputClassifier
from sklearn.preprocessing import StandardScaler

from ..._objective.bases import Basis, RowSpanBasis, TruncatedSVDBasis
from ..._objective.design_matrix import DesignMatrix
from ..._objective.losses import TweedieLoss
from ..._objective.objective import Objective
from ..._objective.perturbation import AddedRows, Perturbation
from ..._objective.pointwise_hessian import get_block_slices
from ..._objective.scaling.scaler_updates import ScalerUpdates, StandardScalerUpdate
from ..._objective.weights import RowWeights
from ..._optimize.iterate import Iterate
from ..._utils.arrays import (
    canonicalize_sparse,
    expand_batch_dims,
    safe_divide,
    stack_columns,
    stack_rows,
    to_dense,
)
from ..._utils.typing import Array, Data, Estimator, Matrix
from ..fitting import FinalEstimatorInputs, transform_target
from ..inputs import (
    EvaluationSet,
    check_feature_matrix,
    check_sample_weight,
    check_targets,
    to_feature_matrix,
)
from ..pipeline.graph import TransformTrace
from ..pipeline.scalers import build_scaler_update, find_final_scalers
from ..pipeline.transformers import are_tables_close
from ..registry import ModelSpec
from ..support import get_adapter
from ..target_encoding import EncodedTargets
from ..wrappers import EstimatorStructure
from . import objective_builder
from .wrapper_outputs import build_prediction_map

DATA_MISMATCH_MESSAGE = (
    "The frozen model was not fitted on this data: the gradient of its objective is not zero. "
    "Pass exactly the X, y and sample_weight that it was fitted on (same rows, column order "
    "and scaling), or remove FrozenEstimator so that it is refitted."
)
# Heuristic limit on the first truncated singular value divided by the last retained one. Above it,
# dropping a row rotates the subspace that least squares retains.
_MAX_TRUNCATED_SINGULAR_RATIO = 0.15


class FittedProblem:
    """Converts between the estimator's data and parameters and those of its `Objective`.

    *Estimator coordinates* are ``coef_`` (or ``dual_coef_``) followed by the intercept.
    *Objective coordinates* are those of `basis`, if there is one, and may end with a parameter
    for the scalers' shift. With ``supports_refits=False``, scalers and rank truncation are not
    modeled, and so raise no errors.
    """

    # True if a row may be a single value, such as a document.
    is_1d_input_allowed = True

    def __init__(
        self,
        structure: EstimatorStructure,
        final_inputs: FinalEstimatorInputs,
        y: Data,
        copy_X: bool = False,
        supports_refits: bool = True,
    ) -> None:
        X, sample_weight, self.graph = final_inputs
        self.structure, self.sample_weight = structure, sample_weight
        self.specs = specs = self.extract_current_specs()
        self.X = check_feature_matrix(structure.base_estimators[0], X, copy_X)
        n_samples, self.n_features = self.X.shape
        loss = objective_builder.build_loss(structure, specs)
        self.encoding = objective_builder.build_target_encoding(
            structure, specs, check_targets(y, n_samples, None)
        )
        # A target transformer may map any y into the domain of the loss, so y is then not checked.
        if isinstance(loss, TweedieLoss) and not structure.target_wrappers:
            self.encoding = replace(self.encoding, domain_loss=loss)
        self.prediction_map = build_prediction_map(structure, loss, self.encoding)
        self.encoded_targets = self.encoding.encode_targets(y, n_samples)
        self.has_intercept = specs[0].intercept is not None

        weights_or_ones = np.ones(n_samples) if sample_weight is None else sample_weight
        row_weights = objective_builder.build_row_weights(
            structure, specs, weights_or_ones, self._compute_strata(self.encoded_targets)
        )
        if (
            self.encoding.classes is not None
            and (np.count_nonzero(row_weights.count_rows_per_stratum(), axis=1) < 2).any()
        ):
            single_class_message = "Only one class has non-zero weight; at least two are required."
            if structure.per_output_wrapper is not None or len(row_weights.stratum_ids) == 1:
                raise ValueError(
                    DATA_MISMATCH_MESSAGE if structure.is_frozen else single_class_message
                )
        self.basis = (
            self._build_estimator_basis(weights_or_ones)
            if supports_refits or self.has_kernel
            else None
        )
        # The scalers whose refit is modeled inside the objective.
        self.final_scalers = (
            find_final_scalers(self.graph, self.X, self._has_unpenalized_intercept)
            if supports_refits and not self.has_kernel
            else {}
        )
        self.scaler_updates = self._build_scaler_updates() if supports_refits else None
        self.fitted_iterate = Iterate(
            self._attach_scaler_updates(self._build_objective(row_weights)),
            self.build_theta_from_specs(specs),
        )

    def with_training_data(
        self,
        structure: EstimatorStructure,
        X: Data,
        encoded_targets: EncodedTargets,
        sample_weight: Array | None,
    ) -> "FittedProblem":
        """Return an unfitted problem with the same hyperparameters on other training data.

        Its `fitted_iterate` holds the initial parameters. It has no scaler updates, so the columns
        of X stay fixed when its rows are perturbed.
        """
        problem = copy(self)
        problem.structure = structure
        problem.X = to_feature_matrix(structure.base_estimators[0], X)
        problem.n_features = problem.X.shape[1]
        problem.encoded_targets = encoded_targets
        problem.sample_weight = sample_weight
        problem.prediction_map = build_prediction_map(
            structure, self.prediction_map.loss, self.encoding
        )
        problem.final_scalers = {}
        problem.scaler_updates = None
        weights_or_ones = np.ones(problem.n_samples) if sample_weight is None else sample_weight
        spec = self.specs[0]
        if spec.kernel is not None:
            problem.basis = RowSpanBasis(problem.X, False, spec.kernel)
        elif hasattr(structure.base_estimators[0], "rank_"):
            # LinearRegression determines the rank from the new data. The target is irrelevant.
            base_estimator = clone(structure.base_estimators[0]).fit(
                to_dense(problem.X), weights_or_ones, weights_or_ones
            )
            problem.basis = problem._build_truncated_svd_basis(
                weights_or_ones, base_estimator.rank_
            )
        else:
            problem.basis = None
        objective = problem._build_objective(
            objective_builder.build_row_weights(
                structure, self.specs, weights_or_ones, problem._compute_strata(encoded_targets)
            )
        )
        problem.fitted_iterate = Iterate(objective, objective.build_initial_params())
        return problem

    @property
    def n_samples(self) -> int:
        return self.X.shape[0]

    @property
    def has_kernel(self) -> bool:
        """Whether the estimator has a coefficient per training row, and none per feature."""
        return self.specs[0].kernel is not None

    @property
    def has_row_dependent_basis(self) -> bool:
        return self.basis is not None and self.basis.is_extended_by_new_rows

    @property
    def has_scaler_shift(self) -> bool:
        return self.scaler_updates is not None and self.scaler_updates.has_shift

    @property
    def has_shift_parameter(self) -> bool:
        """Whether the last parameter is a scaler shift; see `Objective.to_test_design`."""
        return self.has_scaler_shift and not self.has_intercept

    @property
    def has_list_proba_output(self) -> bool:
        """Whether ``predict_proba`` returns a list with one array for each column of y."""
        return isinstance(self.structure.per_output_wrapper, MultiOutputClassifier)

    @property
    def has_2d_predictions(self) -> bool:
        """Whether a single output is predicted as a column, not as a flat array."""
        is_flat = self.encoding.classes is not None or self.structure.outer_wrappers
        return not is_flat and (
            self.structure.per_output_wrapper is not None or self.specs[0].coef.ndim == 2
        )

    def has_prediction_method(self, method_name: str) -> bool:
        """Return True if the outermost wrapper or base estimator has `method_name`."""
        structure = self.structure
        inner_estimator = structure.per_output_wrapper or structure.base_estimators[0]
        return hasattr((*structure.outer_wrappers, inner_estimator)[0], method_name)

    def extract_current_specs(self) -> list[ModelSpec]:
        return [
            get_adapter(base_estimator).extract_spec(base_estimator)
            for base_estimator in self.structure.base_estimators
        ]

    def build_estimator_design(self, X: Matrix) -> DesignMatrix:
        """Return the design matrix of X in estimator coordinates."""
        return DesignMatrix(X, self.has_intercept)

    def build_objective_design(self, X: Matrix) -> DesignMatrix:
        """Return the design matrix of X as training rows in objective coordinates."""
        if self.basis is not None:
            return self.basis.transform(X)
        if self.has_shift_parameter:
            return DesignMatrix(stack_columns(X, np.zeros((X.shape[0], 1))), False)
        return DesignMatrix(X, self.has_intercept)

    def trace_transform(self, X: Data, ignore_unknown: bool = False) -> TransformTrace:
        """Check the dimensions of X, and call `TransformerGraph.trace_transform`."""
        if getattr(X, "ndim", 2) == 1 and not self.is_1d_input_allowed:
            raise ValueError(
                "Expected 2D array or frame, got 1D. For a single row, pass X[[i]] or X.iloc[[i]]."
            )
        return self.graph.trace_transform(canonicalize_sparse(X), ignore_unknown)

    def get_transformed_features(self, trace: TransformTrace) -> Matrix:
        """Return the outputs of `trace`, validated as input of the final estimator."""
        return check_feature_matrix(self.structure.base_estimators[0], trace.outputs)

    def get_evaluation_features(self, evaluation_set: EvaluationSet) -> Matrix:
        """Return the test rows in the estimator's feature columns.

        They are read from the trace, because after `EvaluationSet.select_rows`, X may be in the
        coordinates of `basis`.
        """
        return to_feature_matrix(
            self.structure.base_estimators[0],
            evaluation_set.trace.take_selected_rows(evaluation_set.trace.outputs),
        )

    def build_evaluation_set(
        self, X: Data, y: Data = None, sample_weight: Data = None, *, requires_y: bool = True
    ) -> EvaluationSet:
        trace = X if isinstance(X, TransformTrace) else self.trace_transform(X)
        X_transformed = self.get_transformed_features(trace)
        n_samples = X_transformed.shape[0]
        targets = self.encoding.encode_targets(y, n_samples).loss_targets if requires_y else None
        weights = check_sample_weight(1.0 if sample_weight is None else sample_weight, n_samples)
        assert weights is not None
        has_intercept = self.has_intercept or self.has_scaler_shift
        return EvaluationSet(
            X_transformed, targets, has_intercept, self.basis, weights / weights.sum(), trace
        )

    def build_added_rows(
        self, design: DesignMatrix, encoded_targets: EncodedTargets, sample_weight: Array
    ) -> AddedRows:
        targets = self._compute_training_targets(encoded_targets)
        objective = self.fitted_iterate.objective
        if isinstance(objective.loss, TweedieLoss):
            objective.loss.check_targets(targets)
        return AddedRows(
            design,
            targets,
            objective.weights.build_for_new_rows(
                sample_weight, self._compute_strata(encoded_targets)
            ),
        )

    def with_row_span_basis(self, X_extra: Matrix = None) -> "FittedProblem":
        """Return this problem in a basis of the span of its training rows and of `X_extra`."""
        problem, objective, n_samples = copy(self), self.fitted_iterate.objective, self.n_samples
        X_spanning = self.X if X_extra is None else stack_rows(self.X, X_extra)
        problem.basis = RowSpanBasis(X_spanning, self.has_intercept, self.specs[0].kernel)
        design = problem.basis.design
        if X_extra is not None:
            design = DesignMatrix(
                design.X[:n_samples],
                self.has_intercept,
                design.linear_kernel[:n_samples, :n_samples],
            )
        l2 = objective_builder.build_penalty(
            self.specs, "l2", objective.weights.stratum_weight.sum(), design
        )
        problem.fitted_iterate = Iterate(
            replace(objective, design=design, l2=l2), problem.build_theta_from_specs(self.specs)
        )
        return problem

    def build_theta_from_specs(self, specs: list[ModelSpec]) -> Array:
        """Return the coefficients and intercepts of `specs` in objective coordinates, (K, p)."""
        theta = np.vstack([np.atleast_2d(spec.coef) for spec in specs]).astype(np.float64)
        if self.has_intercept:
            theta = np.column_stack(
                [theta, np.hstack([np.asarray(spec.intercept).ravel() for spec in specs])]
            )
        if self.basis is not None and self.has_kernel:
            theta = np.pad(theta, ((0, 0), (0, self.basis.design.n - self.n_samples)))
        return self.to_objective_coordinates(theta)

    def to_objective_coordinates(self, theta: Array) -> Array:
        """Convert vectors, (m, p), from estimator coordinates to objective coordinates."""
        if self.basis is not None:
            return self.basis.to_basis(theta)
        return np.pad(theta, ((0, 0), (0, int(self.has_shift_parameter))))

    def to_estimator_coordinates(self, theta: Array) -> Array:
        """Convert parameters, (..., p), to estimator coordinates, with the intercept last."""
        if self.basis is not None:
            return self.basis.from_basis(theta)
        return theta[..., :-1] if self.has_shift_parameter else theta

    def expand_inverse_hvp(self, solutions: Array, V: Array) -> Array:
        """Return H⁻¹ V in estimator coordinates, (m, K, p).

        `solutions` is H⁻¹ P V in objective coordinates, where P projects onto `basis`. The result
        is ``H⁻¹ P V + (V − P V) / l2``; the second term is zero if there is no L2 penalty.
        """
        result = self.to_estimator_coordinates(solutions)
        if self.basis is None:
            return result
        # In the orthogonal complement of the basis, only the penalty has curvature.
        V_in_basis = self.to_objective_coordinates(V.reshape(-1, V.shape[-1]))
        orthogonal_component = V - self.to_estimator_coordinates(V_in_basis).reshape(V.shape)
        return result + safe_divide(orthogonal_component, self.fitted_iterate.objective.l2[:, :1])

    def compute_estimator_param_deltas(
        self, theta: Array, param_deltas: Array, perturbation: Perturbation
    ) -> Array:
        """Convert `param_deltas`, (m, K, p), to changes of the estimator's own parameters.

        `theta`, (K, p), and `param_deltas` are in objective coordinates and in the units of the
        original scalers. A refitted scaler maps a column z to ``(z − shift) / scale_ratio``, so
        the perturbed parameters ``theta + param_deltas`` become::

            intercept += coef · shift
            coef *= scale_ratio

        A refitted target scaler then subtracts its shift from the intercept, and divides all
        parameters by its scale ratio. The result is the difference from `theta`.
        """
        theta = self.to_estimator_coordinates(theta)
        param_deltas = self.to_estimator_coordinates(param_deltas)
        if self.scaler_updates is None:
            return param_deltas
        shift, scale_ratio = (
            values[:, None, : self.n_features]
            for values in self.scaler_updates.compute_shift_and_scale(self.X, perturbation)
        )
        new_theta = theta + param_deltas
        intercept_deltas = (new_theta[..., : self.n_features] * shift).sum(axis=-1, keepdims=True)
        new_theta[..., self.n_features :] += intercept_deltas
        new_theta[..., : self.n_features] *= scale_ratio
        shift, scale_ratio = map(
            expand_batch_dims, self.scaler_updates.compute_target_shift_and_scale(perturbation)
        )
        new_theta[..., self.n_features :] -= shift
        return new_theta / scale_ratio - theta

    def split_coef_intercept(self, theta: Array) -> tuple[Array, Array]:
        """Split `theta`, (m, K, p), into stacks shaped like ``coef_`` and ``intercept_``."""
        spec, base_estimator = self.specs[0], self.structure.base_estimators[0]
        m, K, _ = theta.shape
        coef_shape = spec.coef.shape
        intercept_shape = np.shape(getattr(base_estimator, "intercept_", 0.0))
        if self.structure.per_output_wrapper is not None:
            coef_shape, intercept_shape = (K, spec.coef.shape[-1]), (K,)
        coef = theta[..., : coef_shape[-1]].reshape(m, *coef_shape)
        if spec.kernel is not None:
            coef = np.moveaxis(coef, -1, 1)
        intercept = theta[..., -1] if self.has_intercept else np.zeros((m, *intercept_shape))
        return coef, intercept.reshape(m, *intercept_shape)

    def set_coefficients(self, base_estimators: Sequence[Estimator], theta: Array) -> None:
        """Write `theta`, (K, p) in objective coordinates, to `base_estimators` in place.

        Sets ``coef_`` and ``intercept_``, or ``dual_coef_`` and ``X_fit_``, in the shapes that
        the fitted estimators use.
        """
        theta = self.to_estimator_coordinates(theta)
        output_counts = objective_builder.count_outputs_per_estimator(self.specs)
        for base_estimator, spec, output_slice in zip(
            base_estimators, self.specs, get_block_slices(output_counts), strict=True
        ):
            coef = theta[output_slice, : self.n_samples if self.has_kernel else self.n_features]
            coef = coef.reshape(*spec.coef.shape[:-1], -1).copy()
            if self.has_kernel:
                base_estimator.dual_coef_ = coef.T
                # With a float32 X_fit_, kernel rounding would cancel the gain in accuracy.
                base_estimator.X_fit_ = self.X
                continue
            base_estimator.coef_ = coef
            if spec.intercept is not None:
                base_estimator.intercept_ = (
                    theta[output_slice, -1].reshape(spec.intercept.shape)[()].copy()
                )

    def compute_class_probabilities(self, raw_prediction: Array) -> Array:
        """Compute ``predict_proba``, (..., C, n), with the arrays of a list concatenated."""
        if not self.has_list_proba_output:
            return self.prediction_map.predict_proba(raw_prediction)
        losses_and_slices = zip(self.encoding.losses, self.encoding.output_slices, strict=True)
        return np.exp(
            np.concatenate(
                [
                    loss.predict_log_proba(raw_prediction[..., output_slice, :])
                    for loss, output_slice in losses_and_slices
                ],
                -2,
            )
        )

    def predict_class_indices(self, raw_prediction: Array) -> Array:
        """Return the predicted class indices, (columns, n)."""
        return np.array(
            [
                self.prediction_map.predict_class_indices(raw_prediction[output_slice])
                for output_slice in self.encoding.output_slices
            ]
        )

    def _compute_strata(self, encoded_targets: EncodedTargets) -> Array:
        return objective_builder.compute_strata(
            self.structure, self.specs, encoded_targets.class_indices
        )

    def _compute_training_targets(self, encoded_targets: EncodedTargets) -> Array:
        targets = encoded_targets.loss_targets
        for wrapper in self.structure.target_wrappers:
            targets = np.ascontiguousarray(transform_target(wrapper, targets.T).T)
        return targets

    def _build_objective(self, row_weights: RowWeights) -> Objective:
        design = self.build_objective_design(self.X) if self.basis is None else self.basis.design
        total_weight = row_weights.sample_weight.sum()
        l2, l1 = (
            objective_builder.build_penalty(self.specs, penalty_type, total_weight, design)
            for penalty_type in ("l2", "l1")
        )
        y = self._compute_training_targets(self.encoded_targets)
        return Objective(
            design, self.prediction_map.loss, y, row_weights, l2, l1 if l1.any() else None
        )

    @property
    def _has_unpenalized_intercept(self) -> bool:
        return bool(self.has_intercept and np.isinf(self.specs[0].intercept_scaling))

    def _build_estimator_basis(self, sample_weight: Array) -> Basis | None:
        """Return the basis in which the estimator was fitted; None for its own features.

        A kernel model uses the span of its training rows, and a rank-deficient
        ``LinearRegression`` its retained singular directions.
        """
        spec = self.specs[0]
        if spec.kernel is not None:
            if self.structure.is_frozen and not are_tables_close(spec.X_fit, self.X):
                raise ValueError(DATA_MISMATCH_MESSAGE)
            return RowSpanBasis(self.X, False, spec.kernel)
        basis = self._build_truncated_svd_basis(sample_weight, spec.rank)
        if basis is None or spec.rank is None:
            return None
        last_kept, first_truncated = basis.singular_values[spec.rank - 1 : spec.rank + 1]
        if first_truncated > _MAX_TRUNCATED_SINGULAR_RATIO * last_kept:
            raise ValueError(
                f"LinearRegression has rank_={spec.rank} with {self.n_features} features, and its "
                f"first truncated singular value ({first_truncated:.3g}) is close to the last "
                f"retained one ({last_kept:.3g}), so dropping a row changes the retained subspace. "
                "Scale the columns, use float64, or lower its tol."
            )
        return basis

    def _build_truncated_svd_basis(
        self, sample_weight: Array, rank: int | None
    ) -> TruncatedSVDBasis | None:
        if rank is None or not 0 < rank < min(self.X.shape):
            return None
        basis = TruncatedSVDBasis(self.X, self.has_intercept, sample_weight, rank)
        return basis if basis.has_truncated_directions else None

    def _build_scaler_updates(self) -> ScalerUpdates | None:
        """Combine the updates of the feature and target scalers; None if there are none.

        Unless an unpenalized intercept absorbs the scalers' shifts, the last parameter carries
        them; it is added if the model has no intercept.
        """
        column_updates = tuple(
            update for update in self.final_scalers.values() if update is not None
        )
        has_free_intercept = self._has_unpenalized_intercept
        target_scaling = None
        if self.is_target_scaler_in_objective and len(self.encoded_targets.loss_targets) == 1:
            targets = self._compute_training_targets(self.encoded_targets).T
            scaler = self.structure.target_wrappers[0].transformer_
            target_update = build_scaler_update(
                scaler, targets, np.arange(1), np.arange(1), 1.0, None, has_free_intercept
            )
            target_scaling = (
                (target_update, targets)
                if isinstance(target_update, StandardScalerUpdate)
                else None
            )
        if not column_updates and target_scaling is None:
            return None
        has_shift = (
            not has_free_intercept
            and self.basis is None
            and any(update.has_shift for update in column_updates)
        )
        return ScalerUpdates(
            column_updates,
            self.n_features + (self.has_intercept or has_shift),
            has_shift,
            target_scaling,
        )

    @property
    def is_target_scaler_in_objective(self) -> bool:
        """Whether the target is standardized, and refitting that only rescales the L1 penalty."""
        transformer_types = [
            type(wrapper.transformer_) for wrapper in self.structure.target_wrappers
        ]
        has_single_l1_scale = len(self.encoded_targets.loss_targets) == 1 or not any(
            np.any(spec.l1) for spec in self.specs
        )
        is_least_squares = self.prediction_map.loss.is_quadratic and self._has_unpenalized_intercept
        return transformer_types == [StandardScaler] and is_least_squares and has_single_l1_scale

    def _attach_scaler_updates(self, objective: Objective) -> Objective:
        """Return `objective` with the scaler updates, unless they cannot change any prediction.

        Rescaling columns has no effect without a penalty, and rescaling the target has none
        without an L1 penalty.
        """
        scaler_updates = self.scaler_updates
        if scaler_updates is None:
            return objective
        if (
            objective.is_unpenalized
            and scaler_updates.column_updates
            and self.n_samples <= self.n_features
        ):
            raise ValueError(
                f"With no penalty and n_samples={self.n_samples} <= n_features={self.n_features}, "
                "the minimum-norm solution depends on the scaler, which is not supported. Add a "
                "penalty, or fit the scaler first and wrap it in FrozenEstimator."
            )
        is_scale_invariant = objective.is_unpenalized or (
            not scaler_updates.column_updates and objective.l1 is None
        )
        return (
            objective
            if is_scale_invariant and not scaler_updates.has_shift
            else replace(objective, scaler_updates=scaler_updates)
        )
