"""The backend for linear models, which estimates refits from derivatives of the objective."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from ..._analysis.explainer_state import ExplainerState
from ..._analysis.functionals import (
    DecisionFunctional,
    Functional,
    LossFunctional,
    PredictionFunctional,
    ProbabilityFunctional,
)
from ..._cleaning.class_noise.prior import NoiseKind
from ..._cleaning.detector import LabelIssueDetector
from ..._cleaning.detector_builder import build_detector_from_state
from ..._engine.refitted_copy import refit_estimator_without_rows
from ..._engine.sklearn_reference import compute_sklearn_refit_loss_deltas
from ..._influence.refinement.rankings import RankingKind
from ..._influence.result import TARGET_RELATIVE_ERROR, InfluenceResult
from ..._queries import leave_one_out, matrix, mean_loss, metric, parameters, top_k_search, what_if
from ..._queries.verification.exact_refits import compute_reference_loss_deltas, select_extreme_rows
from ..._sklearn.fitting import clone_with_frozen_parts, fit_and_capture_inputs
from ..._sklearn.inputs import count_rows
from ..._sklearn.pipeline.fixed_steps import get_held_fixed_reasons
from ..._sklearn.problem.fitted_problem import FittedProblem
from ..._sklearn.problem.optimum import find_optimum
from ..._sklearn.routing import get_final_estimator
from ..._sklearn.seeding import set_random_state
from ..._sklearn.target_encoding import EncodedTargets
from ..._sklearn.wrappers import iter_wrappers, unwrap_estimator
from ..._utils.indexing import RowGroups
from ..._utils.typing import Array, Data, Estimator, IndexArray
from ..._utils.warning_filters import suppress_warnings
from ...solvers import BaseSolver
from .base import Backend, FitArguments, LossQuery, ParamChanges


class NewtonBackend(Backend):
    """Serves ``method="newton"`` and ``method="first_order"``."""

    initial_error = TARGET_RELATIVE_ERROR

    def __init__(self, state: ExplainerState) -> None:
        self.state = state
        self.estimator = state.estimator
        self.X = state.X
        self.y = state.y
        self.sample_weight = state.sample_weight
        self.pandas_index = state.pandas_index
        self.encoding = state.problem.encoding
        self.targets = state.problem.encoded_targets
        self.executor = state.executor

    @classmethod
    def fit(
        cls, estimator: Estimator, arguments: FitArguments, solver: BaseSolver | None, method: str
    ) -> "NewtonBackend":
        """Fit a copy of `estimator`, and find the optimum of its objective."""
        X, y, executor, seed = arguments.X, arguments.y, arguments.executor, arguments.seed
        estimator = clone_with_frozen_parts(estimator)
        # The final estimator's optimum does not depend on its random_state, so that is not set.
        set_random_state(estimator, y, seed, exclude=get_final_estimator(estimator))
        has_pipeline = any(isinstance(wrapper, Pipeline) for wrapper in iter_wrappers(estimator))
        # Transformers may keep a reference to their input.
        X = deepcopy(X) if arguments.copy_X and has_pipeline else X
        with executor.create_progress_bar("Model, optimum", 2) as progress_bar:
            final_inputs = fit_and_capture_inputs(
                estimator, X, y, arguments.sample_weight, arguments.group_ids
            )
            problem = FittedProblem(unwrap_estimator(estimator), final_inputs, y, arguments.copy_X)
            problem.is_1d_input_allowed = (
                bool(problem.structure.transformers) and getattr(X, "ndim", 1) == 1
            )
            progress_bar.update()
            # For a quadratic objective one Newton step is the exact refit, so float32 rounding
            # would be the only source of error.
            is_closed_form = method == "newton" and problem.fitted_iterate.objective.is_quadratic
            problem, lazy_optimum = find_optimum(
                problem, final_inputs.X, solver, "double" if is_closed_form else "checked"
            )
            if solver is not None:
                optimum = lazy_optimum.get_optimum(executor)
                solver.fit(optimum.hessian, optimum.inverse, executor, seed)
            progress_bar.update()

        if problem.structure.transformers and not has_pipeline and arguments.copy_X:
            # A search has selected a pipeline, so X was not copied above.
            X = deepcopy(X)
        state = ExplainerState(
            estimator,
            problem,
            lazy_optimum,
            executor,
            solver,
            method == "first_order",
            X if problem.structure.transformers else problem.X,
            y,
            arguments.sample_weight,
            arguments.pandas_index,
            arguments.groups,
            seed,
        )
        return cls(state)

    def get_held_fixed_reasons(self) -> dict[str, str]:
        return get_held_fixed_reasons(self.estimator, self.state.problem.graph)

    def get_feature_names(self) -> Array:
        problem = self.state.problem
        return problem.structure.get_feature_names(problem.n_features)

    def build_loss_functional(self, query: LossQuery) -> LossFunctional:
        """Build the functional of the test rows' loss, which must be bounded for a mean."""
        state = self.state
        functional = LossFunctional(
            state.optimum,
            state.problem.prediction_map,
            state.problem.build_evaluation_set(query.X, query.y, query.sample_weight),
            state.is_first_order,
        )
        if query.is_mean:
            functional.check_values_bounded()
        return functional

    def compute_loss_changes(self, query: LossQuery) -> InfluenceResult:
        functional = self.build_loss_functional(query)
        if query.is_mean:
            return mean_loss.compute_mean_influence(self.state, functional)
        return matrix.compute_influence_matrix(self.state, functional)

    def compute_group_loss_changes(self, query: LossQuery, groups: RowGroups) -> Array:
        if query.is_mean:
            return self.compute_group_mean_and_standard_error(query, groups)[0]
        return what_if.compute_group_influence(
            self.state,
            self.build_loss_functional(query),
            self.state.build_removal_perturbation(groups),
        )

    def compute_group_mean_and_standard_error(self, query: LossQuery, groups: RowGroups) -> Array:
        return what_if.compute_group_mean_and_standard_error(
            self.state,
            self.build_loss_functional(query),
            self.state.build_removal_perturbation(groups),
        )

    def compute_prediction_changes(
        self, X: Data, method: str | None, groups: RowGroups | None
    ) -> InfluenceResult:
        state = self.state
        prediction_function = self._get_prediction_function(method)
        evaluation_set = state.problem.build_evaluation_set(X, requires_y=False)
        predict_from_raw = prediction_function or state.problem.prediction_map.apply_inverse_link
        output_shape = (len(predict_from_raw(state.optimum.raw_prediction[:, :1])),)
        functional = PredictionFunctional(
            state.optimum,
            state.problem.prediction_map,
            evaluation_set,
            state.is_first_order,
            prediction_function,
        )
        if groups is None:
            return matrix.compute_influence_matrix(state, functional, output_shape)
        perturbation = state.build_removal_perturbation(groups)
        return InfluenceResult(
            what_if.compute_group_influence(state, functional, perturbation, output_shape), 0.0
        )

    def compute_metric_changes(
        self, X: Data, func: Callable[[Array], float], method: str | None
    ) -> InfluenceResult:
        evaluation_set = self.state.problem.build_evaluation_set(X, requires_y=False)
        return metric.compute_metric_influence(
            self.state, evaluation_set, func, self._get_prediction_function(method)
        )

    def compute_param_changes(self, dropped: IndexArray | RowGroups) -> ParamChanges:
        state = self.state
        if isinstance(dropped, RowGroups):
            perturbation = state.build_removal_perturbation(dropped)
            deltas, error = parameters.compute_group_removal_param_deltas(state, perturbation), 0.0
        else:
            deltas, error = parameters.compute_row_removal_param_deltas(state, dropped)
        return ParamChanges(*state.problem.split_coef_intercept(deltas), error)

    def compute_self_influence(self) -> InfluenceResult:
        return leave_one_out.compute_self_influence(self.state)

    def compute_loo_predictions(self, method: str) -> tuple[Any, float]:
        return leave_one_out.compute_loo_predictions(self.state, method)

    def get_default_method(self) -> str:
        return "predict" if self.encoding.classes is None else "decision_function"

    def find_top_k(
        self, query: LossQuery, k: int, kind: RankingKind, method: str | None
    ) -> tuple[IndexArray, Array]:
        state = self.state
        if query.is_mean:
            return top_k_search.find_top_k_for_mean_loss(
                state, self.build_loss_functional(query), k, kind
            )
        has_labels = query.y is not None
        evaluation_set = state.problem.build_evaluation_set(query.X, query.y, requires_y=has_labels)
        self.check_top_k_size(evaluation_set.n_samples, k)
        arguments = (
            state.optimum,
            state.problem.prediction_map,
            evaluation_set,
            state.is_first_order,
        )
        functional: Functional
        if has_labels:
            functional = LossFunctional(*arguments)
        elif predict_proba := self._get_prediction_function(method):
            functional = ProbabilityFunctional(*arguments, predict_proba)
        else:
            functional = DecisionFunctional(*arguments)
        return top_k_search.find_top_k(state, functional, k, kind)

    def compare_with_refits(
        self, query: LossQuery, row_indices: IndexArray | None, refit: str
    ) -> tuple[IndexArray, Array, Array]:
        state = self.state
        functional = self.build_loss_functional(query)
        functional.check_values_bounded()
        if row_indices is None:
            row_indices = select_extreme_rows(state, functional)
        self.check_has_rows(row_indices)
        perturbation = state.build_removal_perturbation(RowGroups(list(row_indices[:, None])))
        if refit == "model":
            actual = compute_reference_loss_deltas(state, functional, perturbation)
        else:
            X = query.X if state.problem.structure.transformers else functional.evaluation_set.X
            actual = compute_sklearn_refit_loss_deltas(
                state, self.estimator, X, query.y, row_indices
            )
        return row_indices, matrix.compute_influence_columns(state, functional, row_indices), actual

    def compute_addition_loss_changes(
        self, query: LossQuery, X_new: Data, y_new: Data, groups: Any
    ) -> Array:
        with suppress_warnings():
            new_row_trace = self.state.problem.trace_transform(X_new, ignore_unknown=True)
        new_targets, group_row_indices = self.check_new_rows(
            X_new, y_new, groups, count_rows(new_row_trace.outputs)
        )
        evaluation_set = self.build_loss_functional(query).evaluation_set
        deltas = what_if.compute_addition_influence(
            self.state, evaluation_set, new_row_trace, new_targets, group_row_indices
        )
        return evaluation_set.normalized_weights @ deltas if query.is_mean else deltas

    def compute_relabeling_loss_changes(
        self, query: LossQuery, row_indices: IndexArray, new_targets: EncodedTargets
    ) -> Array:
        evaluation_set = self.build_loss_functional(query).evaluation_set
        deltas = np.zeros((evaluation_set.n_samples, 0))
        if len(row_indices):
            deltas = what_if.compute_relabeling_influence(
                self.state, evaluation_set, row_indices, new_targets
            )
        return evaluation_set.normalized_weights @ deltas if query.is_mean else deltas

    def refit_without_rows(self, row_indices: IndexArray) -> Estimator:
        return refit_estimator_without_rows(self.state, row_indices)

    def build_issue_detector(self, noise: NoiseKind) -> LabelIssueDetector:
        return build_detector_from_state(self.state, noise)

    def compute_mean_loss(self, query: LossQuery) -> float:
        evaluation_set = self.build_loss_functional(query).evaluation_set
        assert evaluation_set.y is not None
        losses = self.state.problem.prediction_map.compute_pointwise_metric(
            evaluation_set.y, evaluation_set.compute_raw_predictions(self.state.optimum.theta)
        )
        return float(evaluation_set.normalized_weights @ losses)

    def exclude_last_row_per_class(self, removal_order: IndexArray) -> IndexArray:
        return self.state.optimum.objective.weights.exclude_last_row_per_class(removal_order)

    def _get_prediction_function(self, method: str | None) -> Callable[[Array], Array] | None:
        """Return the map from raw predictions to the output of `method`; None for the default."""
        default_method = self.get_default_method()
        if method in (None, default_method):
            return None
        leave_one_out.check_prediction_method(self.state, method, (default_method, "predict_proba"))
        return self.state.problem.compute_class_probabilities
