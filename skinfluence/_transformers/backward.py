"""Backpropagation from the final estimator through the transformers of a pipeline."""

from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion

from .._sklearn.pipeline.graph import (
    TransformerGraph,
    TransformTrace,
    flatten_pipeline,
    get_input_column_indices,
    iter_transformer_nodes,
    iter_union_branches,
)
from .._sklearn.pipeline.nodes import TransformerNode
from .._sklearn.pipeline.proxies import is_passthrough_or_drop
from .._utils.typing import Array, Estimator
from .._utils.warning_filters import suppress_warnings
from .adjoint import Adjoint
from .rules.base import TransformerRule


class BackwardPass:
    """Reverse-mode traversal that sums the first-order effects of `requested_nodes`.

    After `accumulate_effects`, `first_order_effect`, (B, n), is the sum over `reached_nodes`. A
    requested node is not reached if a transformer downstream of it has no vector-Jacobian product
    (VJP).

    Each ``_backpropagate_*`` method takes the adjoint of an output and returns that of the input.
    It returns None if there is no VJP, or if `needs_input_adjoint` is False.
    """

    def __init__(
        self,
        rules: dict[TransformerNode, TransformerRule],
        requested_nodes: set[TransformerNode],
        test_trace: TransformTrace,
    ) -> None:
        self.rules = rules
        self.requested_nodes = requested_nodes
        self.test_trace = test_trace
        self.first_order_effect: Array | float = 0.0
        self.reached_nodes: set[TransformerNode] = set()
        # True if a branch of a union had no VJP, so that the effects upstream of it are incomplete.
        self.is_partial = False

    def accumulate_effects(self, graph: TransformerGraph, adjoint: Adjoint) -> None:
        self._backpropagate_sequence(graph.transformers, adjoint, needs_input_adjoint=False)

    def _backpropagate_sequence(
        self, transformers: list[Estimator], adjoint: Adjoint, needs_input_adjoint: bool
    ) -> Adjoint | None:
        """Backpropagate through consecutive `transformers`, from the last to the first.

        An input adjoint is computed only if the caller or an earlier requested node needs it.
        """
        transformers = [
            transformer for transformer in transformers if not is_passthrough_or_drop(transformer)
        ]
        current_adjoint: Adjoint | None = adjoint
        while transformers and current_adjoint is not None:
            transformer = transformers.pop()
            is_adjoint_needed = needs_input_adjoint or any(
                map(self._has_requested_node, transformers)
            )
            backpropagate = (
                self._backpropagate_node
                if isinstance(transformer, TransformerNode)
                else self._backpropagate_union
            )
            current_adjoint = backpropagate(transformer, current_adjoint, is_adjoint_needed)
        return current_adjoint

    def _backpropagate_node(
        self, node: TransformerNode, adjoint: Adjoint, needs_input_adjoint: bool
    ) -> Adjoint | None:
        """Add the first-order effect of `node` if it is requested, then apply its VJP."""
        rule = self.rules[node]
        if node in self.requested_nodes:
            self.first_order_effect = self.first_order_effect + rule.compute_first_order_effect(
                adjoint, self.test_trace.get_node_record(node)
            )
            self.reached_nodes.add(node)
        return (
            rule.compute_vjp(adjoint, self.test_trace.get_node_record(node))
            if needs_input_adjoint
            else None
        )

    def _backpropagate_union(
        self, union: ColumnTransformer | FeatureUnion, adjoint: Adjoint, needs_input_adjoint: bool
    ) -> Adjoint | None:
        """Backpropagate through each branch of `union`, and sum the branches' input adjoints.

        Each branch receives the adjoint of its output columns, times its entry in
        ``transformer_weights``. If only some branches have a VJP, `is_partial` is set.
        """
        branch_adjoints: list[Adjoint | None] = []
        for transformer, output_slice, branch_weight, input_columns in iter_union_branches(
            union, adjoint.shape[2]
        ):
            if not needs_input_adjoint and not self._has_requested_node(transformer):
                continue
            branch_adjoint = self._backpropagate_sequence(
                list(flatten_pipeline(transformer)),
                adjoint.select_columns(output_slice, branch_weight),
                needs_input_adjoint,
            )
            if branch_adjoint is not None and needs_input_adjoint and input_columns is not None:
                with suppress_warnings():
                    branch_adjoint = branch_adjoint.scatter_columns(
                        get_input_column_indices(union, input_columns), union.n_features_in_
                    )
            branch_adjoints.append(branch_adjoint)
        available_adjoints = [
            branch_adjoint for branch_adjoint in branch_adjoints if branch_adjoint is not None
        ]
        if not needs_input_adjoint or not available_adjoints:
            return None
        if len(available_adjoints) < len(branch_adjoints):
            self.is_partial = True
        return available_adjoints[0].with_added_terms(
            *(term for branch_adjoint in available_adjoints[1:] for term in branch_adjoint.terms)
        )

    def _has_requested_node(self, transformer: Estimator) -> bool:
        return not self.requested_nodes.isdisjoint(iter_transformer_nodes(transformer))
