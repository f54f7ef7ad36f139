"""Which transformers a perturbation of the training data changes, and by how much."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer

from .._optimize.optimum import Optimum
from .._sklearn.pipeline.graph import TransformTrace, is_possibly_supervised
from .._sklearn.pipeline.nodes import TransformerNode
from .._sklearn.pipeline.proxies import TransformRecord
from .._sklearn.pipeline.scalers import is_affine_scaler
from .._sklearn.problem.fitted_problem import FittedProblem
from .._utils.arrays import to_dense
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, Data, Estimator, IndexArray, Matrix
from .._utils.warning_filters import suppress_warnings
from .rules import build_transformer_rule
from .rules.base import StateChange, TransformerRule, assign_unique_ids, to_float64
from .rules.finite_difference import FiniteDifferenceRule
from .rules.input_kinds import NUMERIC_KINDS, InputKind, find_input_kinds
from .rules.scalers import compute_scaler_loo_deltas

# The name under which the transformer of a TransformedTargetRegressor is reported.
TARGET_TRANSFORMER_NAME = "transformer"
_NUMBER_KINDS = NUMERIC_KINDS - {InputKind.OBJECT}


@dataclass(frozen=True, eq=False)
class TransformerSensitivity:
    """How each of m single-row perturbations changes the fitted transformers."""

    # Both (m,), as defined in `TransformerRule` and combined over all transformers.
    relative_state_change: Array
    discontinuity_ids: IndexArray
    # The nodes whose first-order effects are to be added.
    nodes_with_derivative: frozenset[TransformerNode] = frozenset()
    # The names of all transformers that change, and of those whose effect only refits can measure.
    transformer_names: tuple[str, ...] = ()
    names_without_derivative: tuple[str, ...] = ()
    # The names of those that may also have discontinuities beyond `discontinuity_ids`.
    names_with_unknown_discontinuities: tuple[str, ...] = ()

    def mark_as_unmodeled(self, transformer_names: Iterable[str]) -> Self:
        """Return a copy in which nothing is known about the effect of `transformer_names`."""
        new_names = sorted(transformer_names)
        return replace(
            self,
            names_without_derivative=tuple(
                dict.fromkeys([*self.names_without_derivative, *new_names])
            ),
            names_with_unknown_discontinuities=tuple(
                dict.fromkeys([*self.names_with_unknown_discontinuities, *new_names])
            ),
        )

    def mark_as_without_derivative(self) -> Self:
        """Return a copy in which refits must measure the error of every first-order effect."""
        return replace(self, names_without_derivative=self.transformer_names)


class SensitivityAnalyzer:
    """The rules of a fitted pipeline's transformers, with the untransformed training data X and y.

    The objective itself accounts for the final scalers. This class covers every other transformer
    that depends on the training rows.
    """

    def __init__(
        self, problem: FittedProblem, optimum: Optimum, X: Data, y: Data, executor: ParallelExecutor
    ) -> None:
        self.problem = problem
        self.optimum = optimum
        self.X = X
        self.y = y
        self.executor = executor

    @cached_property
    def rules(self) -> dict[TransformerNode, TransformerRule]:
        problem = self.problem
        rules = {}
        for node in problem.graph.nodes:
            feeds_linear_model = not (problem.has_kernel or node.precedes_column_selection) and all(
                is_affine_scaler(downstream_node.transformer)
                for downstream_node in node.downstream_nodes
            )
            rules[node] = build_transformer_rule(
                node, feeds_linear_model, node in problem.final_scalers
            )
        return rules

    @cached_property
    def target_transformers(self) -> list[Estimator]:
        """The data-dependent target transformers, unless the objective accounts for them."""
        if self.problem.is_target_scaler_in_objective:
            return []
        fitted_transformers = (
            wrapper.transformer_ for wrapper in self.problem.structure.target_wrappers
        )
        return [
            transformer for transformer in fitted_transformers if is_data_dependent(transformer)
        ]

    @cached_property
    def target_scaler_loo_deltas(self) -> tuple[Array, Array] | None:
        """The result of `compute_scaler_loo_deltas` for the target's scaler, both (n, K).

        None unless the only target transformer is an affine scaler outside the objective.
        """
        transformers = self.target_transformers
        if (
            len(self.problem.structure.target_wrappers) != 1
            or not transformers
            or not is_affine_scaler(transformers[0])
        ):
            return None
        return compute_scaler_loo_deltas(transformers[0], self.optimum.objective.y.T, None)

    def compute_loo_sensitivity(self, test_trace: TransformTrace) -> TransformerSensitivity | None:
        """Compute how dropping each training row changes the transformers; None if none changes.

        Only transformers whose state affects the training rows or the rows of `test_trace` count.
        Their relative state changes are summed. Two rows share a discontinuity id only if they do
        so under every rule, and a row that exceeds a rule's `max_relative_change` gets a unique id,
        so that it is refitted.
        """
        with suppress_warnings():
            rules = [
                rule
                for rule in self._select_active_rules(test_trace)
                if rule.is_approximate
                or rule.relative_state_change.any()
                or rule.discontinuity_ids.any()
            ]
            names_without_derivative = [
                rule.node.name for rule in rules if self._has_unknown_discontinuities(rule)
            ]
        if not rules and not self.target_transformers:
            return None
        n_samples = self.problem.n_samples
        relative_change = sum((rule.relative_state_change for rule in rules), np.zeros(n_samples))
        names = [rule.node.name for rule in rules]
        if self.target_transformers:
            names.append(TARGET_TRANSFORMER_NAME)
            if self.target_scaler_loo_deltas is None:
                names_without_derivative.append(TARGET_TRANSFORMER_NAME)
            else:
                shift, scale_delta = self.target_scaler_loo_deltas
                target_std = self.optimum.objective.y.std(axis=1)
                relative_change = relative_change + (
                    np.abs(shift) / target_std + np.abs(scale_delta) / (1 + scale_delta)
                ).max(axis=1)
        exceeds_max_change = np.any(
            [
                np.zeros(n_samples, bool),
                *(rule.relative_state_change > rule.max_relative_change for rule in rules),
            ],
            0,
        )
        ids_per_rule = np.column_stack(
            [assign_unique_ids(exceeds_max_change), *(rule.discontinuity_ids for rule in rules)]
        )
        combined_ids = np.unique(ids_per_rule, axis=0, return_inverse=True)[1].ravel() + 1
        nodes_with_derivative = frozenset(
            rule.node for rule in rules if rule.has_derivative and rule.relative_state_change.any()
        )
        return TransformerSensitivity(
            relative_change,
            combined_ids * ids_per_rule.any(axis=1),
            nodes_with_derivative,
            tuple(names),
        ).mark_as_unmodeled(names_without_derivative)

    def classify_changes_on_removal(
        self, group_matrix: Matrix, test_trace: TransformTrace
    ) -> dict[str, IndexArray]:
        """Return, by transformer name, the `StateChange` from dropping each group, (m,).

        `group_matrix` is the sparse indicator matrix of the m groups, (m, n).
        """
        with suppress_warnings():
            state_changes = {
                rule.node.name: rule.classify_change_on_removal(group_matrix)
                for rule in self._select_active_rules(test_trace)
            }
        return state_changes | self._classify_target_transformer_change(group_matrix.shape[0])

    def classify_changes_on_addition(
        self, group_matrix: Matrix, added_trace: TransformTrace, test_trace: TransformTrace
    ) -> dict[str, IndexArray]:
        """Return, by transformer name, the `StateChange` from adding each group, (m,).

        `group_matrix` has one column for each row of `added_trace`.
        """
        with suppress_warnings():
            state_changes = {
                rule.node.name: _classify_addition(
                    rule, group_matrix, added_trace.get_node_record(rule.node)
                )
                for rule in self._select_active_rules(test_trace, added_trace)
            }
        return state_changes | self._classify_target_transformer_change(group_matrix.shape[0])

    def classify_changes_on_relabeling(self, n_perturbations: int) -> dict[str, IndexArray]:
        """Return, by transformer name, the `StateChange` from each relabeling, (m,)."""
        state_changes = {}
        for node, rule in self.rules.items():
            if not node.fixed_reason and is_possibly_supervised(node.transformer):
                is_selector = hasattr(rule.transformer, "get_support")
                state_changes[node.name] = np.full(
                    n_perturbations, StateChange.DISCRETE if is_selector else StateChange.CONTINUOUS
                )
        return state_changes | self._classify_target_transformer_change(n_perturbations)

    def build_refit_only_sensitivity(
        self, state_changes: dict[str, IndexArray], n_perturbations: int
    ) -> TransformerSensitivity | None:
        """Build the sensitivity of perturbations for which the rules have no first-order effect.

        Each discrete change gets a unique discontinuity id, and each transformer with a continuous
        change is listed as having no derivative. Return None if no transformer changes.
        """
        names = tuple(name for name, changes in state_changes.items() if changes.any())
        if not names:
            return None
        changes = np.array([state_changes[name] for name in names])
        continuous_names = tuple(
            name for name in names if (state_changes[name] == StateChange.CONTINUOUS).any()
        )
        names_without_rule = {
            node.name
            for node, rule in self.rules.items()
            if node.name in names and self._has_unknown_discontinuities(rule)
        }
        return TransformerSensitivity(
            np.zeros(n_perturbations),
            assign_unique_ids((changes == StateChange.DISCRETE).any(axis=0)),
            transformer_names=names,
            names_without_derivative=continuous_names,
        ).mark_as_unmodeled(names_without_rule)

    def _has_unknown_discontinuities(self, rule: TransformerRule) -> bool:
        """Return True unless `rule` is exact, and no fixed step turns its changes into jumps."""
        if not rule.has_derivative or rule.is_approximate:
            return True
        downstream_rules = (self.rules[node] for node in rule.node.downstream_nodes)
        return bool(rule.relative_state_change.any()) and any(
            isinstance(downstream_rule, FiniteDifferenceRule)
            and not downstream_rule.is_known_smooth
            for downstream_rule in downstream_rules
        )

    def _select_active_rules(self, *traces: TransformTrace) -> list[TransformerRule]:
        return [
            rule
            for node, rule in self.rules.items()
            if not node.fixed_reason
            and any(rule.affects_outputs(trace.get_node_record(node)) for trace in traces)
        ]

    def _classify_target_transformer_change(self, n_perturbations: int) -> dict[str, IndexArray]:
        return (
            {TARGET_TRANSFORMER_NAME: np.full(n_perturbations, StateChange.CONTINUOUS)}
            if self.target_transformers
            else {}
        )


def _classify_addition(
    rule: TransformerRule, group_matrix: Matrix, added_record: TransformRecord
) -> IndexArray:
    """Apply the rule, but count the change by a row outside the training range as discrete.

    Such a row can change a statistic without bound, and a sample of refits would miss it.
    """
    changes = rule.classify_change_on_addition(group_matrix, added_record)
    tables = rule.node.training_inputs, added_record.inputs
    is_continuous = changes == StateChange.CONTINUOUS
    if not is_continuous.any() or not all(find_input_kinds(X) <= _NUMBER_KINDS for X in tables):
        return changes
    is_outside = _find_rows_outside_range(*map(to_float64, tables))
    return np.where(is_continuous & (group_matrix @ is_outside > 0), StateChange.DISCRETE, changes)


def _find_rows_outside_range(X: Matrix, X_added: Matrix) -> Array:
    """Return a mask of the added rows with a value outside the range of that column of X.

    For sparse data, the range is symmetric around zero.
    """
    if sparse.issparse(X) or sparse.issparse(X_added):
        max_magnitudes = to_dense(abs(sparse.csr_array(X)).max(axis=0)).ravel()
        entries = sparse.coo_array(X_added)
        is_entry_outside = np.abs(entries.data) > max_magnitudes[entries.col]
        return np.isin(np.arange(X_added.shape[0]), entries.row[is_entry_outside])
    is_entry_outside = (X_added < np.nanmin(X, axis=0)) | (X_added > np.nanmax(X, axis=0))
    return is_entry_outside.any(axis=1)


def is_data_dependent(target_transformer: Estimator) -> bool:
    """Return True if `target_transformer` depends on the targets that it is fitted on."""
    return not isinstance(target_transformer, FunctionTransformer | FrozenEstimator)


def compute_state_change_mask(state_changes: dict[str, IndexArray], n_perturbations: int) -> Array:
    """Return a boolean mask of the perturbations that change any transformer, (m,)."""
    return np.max([np.zeros(n_perturbations), *state_changes.values()], axis=0) > StateChange.NONE
