"""Fit a pipeline on edited data: each transformer's ``fit_transform``, then our own solver."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.base import clone

from .._linalg import cost
from .._objective.bases import Basis
from .._objective.prediction_maps import PredictionMap
from .._sklearn.fitting import transform_target
from .._sklearn.inputs import EvaluationSet, has_float32, to_feature_matrix, upcast_float32
from .._sklearn.pipeline.graph import (
    TransformTrace,
    disable_parallelism_and_caching,
    ignore_unknown_categories,
)
from .._sklearn.pipeline.nodes import REASON_STATELESS, TransformerNode
from .._sklearn.pipeline.proxies import (
    CachedTransformer,
    FrozenProxy,
    RefitProxy,
    TransformerProxy,
    map_transformers,
)
from .._sklearn.pipeline.transformers import are_tables_close, is_builtin_transformer
from .._sklearn.problem.fitted_problem import FittedProblem
from .._sklearn.wrappers import EstimatorStructure
from .._utils.object_state import count_stored_floats
from .._utils.typing import Array, Data, Estimator, IndexArray
from .._utils.warning_filters import suppress_warnings
from .dataset_edit import DatasetEdit
from .sensitivity import SensitivityAnalyzer, is_data_dependent
from .warm_start import (
    WarmStart,
    build_warm_start,
    build_warm_start_for_many_refits,
    minimize_from_warm_start,
)

# The relative error in the residuals at which a refit is treated as exact.
EXACT_REFIT_TOL = 1e-9
# Heuristic cost of a scikit-learn transformer, in FLOPs: a fixed overhead for validating its
# parameters and input, and a cost per element of its input and output.
_COST_PER_TRANSFORMER = 1e8
_COST_PER_ELEMENT = 1500
# Heuristic: other libraries' transformers process a frame column by column, at this cost each.
_THIRD_PARTY_COST_PER_COLUMN = 3e8


@dataclass(frozen=True, eq=False)
class RefittedPredictor:
    """The part of a refit that prediction needs. It holds no training matrix."""

    # One per step of the `TransformerGraph`: a proxy, or a container of proxies.
    transformers: list[Estimator]
    # The final estimator of the original fit, which determines the format of its input.
    base_estimator: Estimator
    prediction_map: PredictionMap
    has_intercept: bool
    basis: Basis | None
    theta: Array
    upcasts_float32: bool

    def transform_evaluation_set(self, evaluation_set: EvaluationSet) -> EvaluationSet:
        """Return `evaluation_set` with the features that the refitted transformers output."""
        X = _transform_test_rows(self.transformers, evaluation_set.trace, self.upcasts_float32)
        return EvaluationSet(
            to_feature_matrix(self.base_estimator, X),
            evaluation_set.y,
            self.has_intercept,
            self.basis,
            evaluation_set.normalized_weights,
        )

    def compute_raw_predictions(self, evaluation_set: EvaluationSet) -> Array:
        """Compute the raw predictions for the t rows of `evaluation_set`, (t, K, 1)."""
        transformed_set = self.transform_evaluation_set(evaluation_set)
        return transformed_set.compute_raw_predictions(self.theta).T[:, :, None]

    def count_stored_floats(self) -> int:
        """Estimate the memory that this object does not share with the original fit, in floats."""
        return count_stored_floats(
            (self.transformers, self.basis, self.theta), (_ReplayProxy, FrozenProxy)
        )

    @property
    def is_reusable(self) -> bool:
        """Whether it can predict other rows than those for which it was fitted."""
        proxies: list[TransformerProxy] = []
        for transformer in self.transformers:
            map_transformers(transformer, proxies.append)
        return all(isinstance(proxy, RefitProxy | FrozenProxy | _ReplayProxy) for proxy in proxies)


@dataclass(frozen=True, eq=False)
class EstimatorRefit:
    """The whole estimator, refitted on edited training data."""

    # Its `fitted_iterate` is the optimum on the edited data.
    problem: FittedProblem
    predictor: RefittedPredictor
    # The refitted transformers' output for the training rows.
    X_transformed: Data
    # The indices of the original training rows that were not dropped.
    kept_indices: IndexArray


class PipelineFitter:
    """Refits the transformers that are not held fixed, and then the final estimator.

    `evaluation_set` holds the test rows that the refits will predict, if they are known.
    """

    def __init__(
        self, sensitivity_analyzer: SensitivityAnalyzer, evaluation_set: EvaluationSet | None = None
    ) -> None:
        self.sensitivity_analyzer = sensitivity_analyzer
        self.problem = sensitivity_analyzer.problem
        self.evaluation_set = evaluation_set

    @cached_property
    def upcasts_float32(self) -> bool:
        """Whether transformers get float32 data as float64, so that rounding hides no row's effect.

        That is so unless it changes the features of the training rows or of `evaluation_set`, as it
        does for a selector by dtype or a ``missing_values`` that float32 rounds.
        """
        problem = self.problem
        nodes = problem.graph.nodes
        constant_outputs = [node.training_outputs for node in nodes if node.has_constant_output]
        if len(constant_outputs) == len(nodes) or not any(
            map(has_float32, [self.sensitivity_analyzer.X, *constant_outputs])
        ):
            return True
        y = problem.encoded_targets.original_y
        try:
            with suppress_warnings():
                y_transformed = _refit_target_transformers(problem.structure, y)[1]
                transformers, X = self._refit_transformers(
                    DatasetEdit(problem.n_samples), y_transformed, None, True, upcasts=True
                )
            pairs = [(X, problem.X)]
            if self.evaluation_set is not None:
                X_test = _transform_test_rows(transformers, self.evaluation_set.trace, True)
                pairs.append((X_test, problem.get_evaluation_features(self.evaluation_set)))
            base_estimator = problem.structure.base_estimators[0]
            return all(
                are_tables_close(to_feature_matrix(base_estimator, actual), expected)
                for actual, expected in pairs
            )
        except ValueError:
            return False

    @cached_property
    def refit_cost(self) -> float:
        """The estimated cost of one refit, in FLOPs.

        It is the transformers' cost plus the solver's, which is heuristically half of a fit from
        scratch, or ``3 n³`` for a kernel model.
        """
        solver_cost = cost.estimate_fit_cost(self.sensitivity_analyzer.optimum.hessian) / 2
        if self.problem.has_kernel:
            solver_cost = 3.0 * self.problem.n_samples**3
        transformer_cost = sum(
            rule.refit_cost or _estimate_transformer_fit_cost(node)
            for node, rule in self.sensitivity_analyzer.rules.items()
            if not node.has_constant_output
        )
        overhead = _COST_PER_TRANSFORMER * len(self.problem.graph.transformers)
        return overhead + transformer_cost + solver_cost

    def fit_edited_data(
        self,
        edit: DatasetEdit,
        test_trace: TransformTrace | None = None,
        tol: float = EXACT_REFIT_TOL,
        warm_start: WarmStart | None = None,
        ignore_unknown: bool = True,
    ) -> EstimatorRefit:
        """Refit on the data after `edit`, to a relative error `tol` in the residuals.

        If `test_trace` is given, a rule may replace a transformer's fit by a shortcut that yields
        only its outputs for the training rows and those test rows. Otherwise each one is cloned and
        fitted, so the refit shares no computation with the rules' estimates.

        `warm_start` defaults to the original optimum. If `ignore_unknown`, encoders accept a test
        row's category that occurs only in the dropped rows.
        """
        original_problem = self.problem
        edited_y = edit.apply_to_targets(original_problem.encoded_targets.original_y)
        with suppress_warnings():
            structure, y_transformed = _refit_target_transformers(
                original_problem.structure, edited_y
            )
            transformers, X = self._refit_transformers(
                edit, y_transformed, test_trace, ignore_unknown, self.upcasts_float32
            )
            problem = original_problem.with_training_data(
                structure,
                X,
                original_problem.encoding.encode_targets(edited_y, len(edited_y)),
                edit.apply_to_weights(original_problem.sample_weight),
            )
            problem.fitted_iterate = minimize_from_warm_start(
                problem, tol, warm_start or self._original_warm_start
            )
        predictor = RefittedPredictor(
            transformers,
            structure.base_estimators[0],
            problem.prediction_map,
            problem.has_intercept,
            problem.basis,
            problem.fitted_iterate.theta,
            self.upcasts_float32,
        )
        return EstimatorRefit(problem, predictor, X, edit.kept_indices)

    def build_warm_start_from_baseline(self, baseline_refit: EstimatorRefit) -> WarmStart:
        return build_warm_start_for_many_refits(
            baseline_refit.problem, self._original_warm_start.preconditioner
        )

    @property
    def _original_warm_start(self) -> WarmStart:
        return build_warm_start(self.problem, self.sensitivity_analyzer.optimum)

    def _refit_transformers(
        self,
        edit: DatasetEdit,
        y_transformed: Array,
        test_trace: TransformTrace | None,
        ignore_unknown: bool,
        upcasts: bool,
    ) -> tuple[list[Estimator], Data]:
        """Return the refitted transformers, and their output for the training rows."""
        build_proxy = partial(
            self._build_refit_proxy,
            edit=edit,
            y=edit.apply_to_targets(self.sensitivity_analyzer.y),
            y_transformed=y_transformed.squeeze(),
            test_trace=test_trace,
            ignore_unknown=ignore_unknown,
            upcasts=upcasts,
        )
        transformers = [
            disable_parallelism_and_caching(map_transformers(transformer, build_proxy))
            for transformer in self.problem.graph.transformers
        ]
        X = None
        # A replayed step ignores its input, which may be expensive to index.
        if not transformers or not isinstance(transformers[0], _ReplayProxy):
            added_trace = edit.added_trace
            X_added = added_trace and added_trace.take_selected_rows(added_trace.inputs)
            X = _upcast_if(upcasts, edit.apply_to_rows(self.sensitivity_analyzer.X, X_added))
        for transformer in transformers:
            X = transformer.fit_transform(X)
        return transformers, X

    def _build_refit_proxy(
        self,
        node: TransformerNode,
        edit: DatasetEdit,
        y: Data,
        y_transformed: Array,
        test_trace: TransformTrace | None,
        ignore_unknown: bool,
        upcasts: bool,
    ) -> TransformerProxy:
        """Return the proxy that replaces `node` in the refit after `edit`.

        A fixed node replays its recorded outputs or applies its fitted transformer. Any other uses
        the proxy of its rule if there is one, and otherwise fits a clone.
        """
        if node.training_record is None:
            return FrozenProxy(node.transformer)
        if node.has_constant_output:
            return _ReplayProxy(node, edit, upcasts)
        y = y_transformed if node.has_transformed_target else y
        fit_params = edit.apply_to_fit_params(node.fit_params)
        if node.fixed_reason == REASON_STATELESS:
            return _StatelessProxy(node, y, fit_params)
        if node.fixed_reason:
            return FrozenProxy(node.transformer)
        rule_proxy = self.sensitivity_analyzer.rules[node].build_refit_proxy(
            edit, y, None if test_trace is None else test_trace.get_node_record(node)
        )
        transformer = node.unfitted_transformer
        return rule_proxy or RefitProxy(
            ignore_unknown_categories(transformer) if ignore_unknown else transformer,
            y,
            fit_params,
        )


class _ReplayProxy(TransformerProxy):
    """Returns the recorded training outputs of `node` for the rows after `edit`."""

    def __init__(self, node: TransformerNode, edit: DatasetEdit, upcasts: bool) -> None:
        self.transformer = node.transformer
        self.node = node
        self.edit = edit
        self.upcasts = upcasts

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        added_trace = self.edit.added_trace
        added_outputs = added_trace and added_trace.get_node_record(self.node).outputs
        outputs = self.edit.apply_to_rows(self.node.training_outputs, added_outputs)
        return _upcast_if(self.upcasts, outputs)


class _StatelessProxy(RefitProxy):
    """Applies the fitted transformer of `node`, unless its input columns have changed."""

    def __init__(self, node: TransformerNode, y: Data, fit_params: dict[str, Any]) -> None:
        super().__init__(node.transformer, y, fit_params)
        self.original_columns = _describe_columns(node.training_inputs)

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        if _describe_columns(X) == self.original_columns:
            return self.transform(X)
        return super().fit_transform(X)


def _transform_test_rows(
    transformers: list[Estimator], trace: TransformTrace, upcasts: bool
) -> Data:
    """Apply refitted `transformers` to the rows of `trace`, replaying its constant outputs."""

    def bind_test_outputs(proxy: TransformerProxy) -> TransformerProxy:
        if not isinstance(proxy, _ReplayProxy):
            return proxy
        outputs = _upcast_if(upcasts, trace.get_node_record(proxy.node).outputs)
        return CachedTransformer(proxy.transformer, None, outputs)

    X = _upcast_if(upcasts, trace.take_selected_rows(trace.inputs))
    with suppress_warnings():
        for transformer in transformers:
            X = map_transformers(transformer, bind_test_outputs).transform(X)
    return X


def _upcast_if(upcasts: bool, X: Data) -> Data:
    return upcast_float32(X) if upcasts else X


def _describe_columns(X: Data) -> tuple[Any, ...]:
    return getattr(X, "shape", ())[1:], list(getattr(X, "columns", ()))


def _estimate_transformer_fit_cost(node: TransformerNode) -> float:
    element_count = sum(
        getattr(data, "size", 0) for data in (node.training_inputs, node.training_outputs)
    )
    fit_cost = _COST_PER_TRANSFORMER + _COST_PER_ELEMENT * element_count
    if not is_builtin_transformer(node.transformer):
        column_count = np.prod(getattr(node.training_inputs, "shape", ())[1:])
        fit_cost += _THIRD_PARTY_COST_PER_COLUMN * min(column_count, 20)
    return fit_cost


def _refit_target_transformers(
    structure: EstimatorStructure, y: Array
) -> tuple[EstimatorStructure, Array]:
    """Refit the target transformers on `y`, (n, K); return the new structure and transformed y."""
    outer_wrappers = list(structure.outer_wrappers)
    for wrapper in structure.target_wrappers:
        refitted_wrapper = outer_wrappers[outer_wrappers.index(wrapper)] = copy(wrapper)
        if is_data_dependent(wrapper.transformer_):
            refitted_wrapper.transformer_ = clone(wrapper.transformer_).fit(y.copy())
        y = transform_target(refitted_wrapper, y)
    return replace(structure, outer_wrappers=tuple(outer_wrappers)), y
