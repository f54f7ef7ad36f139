"""A pipeline as scikit-learn containers, with a `TransformerNode` around each transformer."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.feature_selection import VarianceThreshold
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

from ..._utils.typing import Array, Data, Estimator, IndexArray, RowIndexer
from ..._utils.warning_filters import suppress_warnings
from ..inputs import count_rows, take_rows
from ..routing import select_requested_metadata
from ..seeding import set_random_state
from .leaf_encoders import iter_leaf_encoder_usages
from .nodes import PrefitTransformerNode, TransformerNode
from .proxies import (
    TransformerProxy,
    TransformRecord,
    fit_transform_preserving_input,
    is_passthrough_or_drop,
    map_transformers,
    unwrap_proxies,
)
from .statelessness import is_selection_independent_of_values
from .transformers import are_tables_close, check_row_count_preserved

# The transformers in these modules ignore y, except ``TargetEncoder``.
_UNSUPERVISED_MODULES = (
    "sklearn.cluster",
    "sklearn.decomposition",
    "sklearn.feature_extraction",
    "sklearn.impute",
    "sklearn.kernel_approximation",
    "sklearn.manifold",
    "sklearn.preprocessing",
    "sklearn.random_projection",
)


class UnionBranch(NamedTuple):
    """One branch of a ``ColumnTransformer`` or a ``FeatureUnion``."""

    transformer: Estimator
    # Its columns in the union's output, and its entry in ``transformer_weights``.
    output_slice: slice
    branch_weight: float
    # The user's column selector; None for all columns.
    input_columns: object


@dataclass(frozen=True, eq=False)
class TransformTrace:
    """The inputs and outputs of the whole pipeline and of each node, for one set of rows."""

    inputs: Data
    outputs: Data
    records: dict[TransformerNode, TransformRecord]
    # The selected rows; None for all.
    row_indices: IndexArray | None = None

    def select_rows(self, row_indices: RowIndexer) -> "TransformTrace":
        current_indices = (
            np.arange(count_rows(self.outputs)) if self.row_indices is None else self.row_indices
        )
        return replace(self, row_indices=current_indices[row_indices])

    def get_node_record(self, node: TransformerNode) -> TransformRecord:
        return TransformRecord(*map(self.take_selected_rows, self.records[node]))

    def take_selected_rows(self, data: Data) -> Data:
        return data if self.row_indices is None else take_rows(data, self.row_indices)


class TransformerGraph:
    """A sequence of `transformers`, each a `TransformerNode` or a container of nodes."""

    def __init__(self, transformers: list[Estimator]) -> None:
        self.transformers = transformers
        self.nodes = _link_upstream_nodes(transformers, [])
        for node in self.nodes:
            node.downstream_nodes = [other for other in self.nodes if node in other.upstream_nodes]

    def trace_transform(
        self, X: Data, ignore_unknown: bool = False, is_training: bool = False
    ) -> TransformTrace:
        """Transform X, and record the inputs and outputs of each node.

        If `ignore_unknown`, encoders accept unknown categories. If `is_training`, X must be the
        training data, and nodes with constant output return their recorded outputs.
        """
        records: dict[TransformerNode, TransformRecord] = {}
        outputs = X
        for transformer in self.transformers:
            recording = map_transformers(
                transformer,
                lambda node: _RecordingProxy(node, records, ignore_unknown, is_training),
            )
            inputs = outputs
            outputs = disable_parallelism_and_caching(recording).transform(inputs)
            check_row_count_preserved(
                getattr(transformer, "transformer", transformer), inputs, outputs
            )
        return TransformTrace(X, outputs, records)

    @cached_property
    def has_label_dependence(self) -> bool:
        """Whether any transformer's training outputs change when y is permuted."""
        with suppress_warnings():
            return any(_is_label_dependent(node) for node in self.nodes)


class _RecordingProxy(TransformerProxy):
    def __init__(
        self,
        node: TransformerNode,
        records: dict[TransformerNode, TransformRecord],
        ignore_unknown: bool,
        is_training: bool,
    ) -> None:
        self.transformer = (
            ignore_unknown_categories(node.transformer) if ignore_unknown else node.transformer
        )
        self.node = node
        self.records = records
        self.has_cached_output = (
            is_training and node.training_record is not None and node.has_constant_output
        )

    def transform(self, X: Data) -> Data:
        outputs = self.node.training_outputs if self.has_cached_output else super().transform(X)
        self.records[self.node] = TransformRecord(X, outputs)
        return outputs


def fit_and_record(
    pipeline: Pipeline, X: Data, y: Data, sample_weight: Array | None, groups: Array | None
) -> tuple[Data, list[Estimator]]:
    """Fit the transformers of `pipeline` in place, but not its final estimator.

    Return the transformed X and the flattened transformers, wrapped in `TransformerNode`.
    `sample_weight` and `groups` reach only transformers that request them by metadata routing.
    """
    preprocessing = pipeline[:-1]
    recording = map_transformers(
        preprocessing,
        lambda name_and_transformer: TransformerNode(*name_and_transformer),
        "",
        partial(_selects_columns_by_value, next(flatten_pipeline(preprocessing), None), X),
    )
    fit_params = select_requested_metadata(
        preprocessing, {"sample_weight": sample_weight, "groups": groups}
    )
    outputs = recording.fit_transform(X, y, **fit_params)
    check_row_count_preserved(preprocessing, X, outputs)
    pipeline.steps = [*unwrap_proxies(recording, preprocessing).steps, pipeline.steps[-1]]
    return outputs, list(flatten_pipeline(recording))


def record_prefit_transformers(
    named_transformers: Sequence[tuple[str, Estimator]],
    X: Data,
    y: Data,
    sample_weight: Array | None,
) -> tuple[Data, list[Estimator]]:
    """Apply transformers that are already fitted to their training data X.

    Return the transformed X and the flattened transformers, wrapped in `PrefitTransformerNode`.
    """
    transformers: list[Estimator] = []
    first_step = next(flatten_pipeline(Pipeline(list(named_transformers))), None)
    for name, transformer in named_transformers:
        recording = map_transformers(
            transformer,
            lambda name_and_transformer: PrefitTransformerNode(
                name_and_transformer[0], name_and_transformer[1], y, sample_weight
            ),
            name,
            partial(_selects_columns_by_value, first_step, X),
        )
        transformers += flatten_pipeline(recording)
    for transformer in transformers:
        inputs = X
        X = disable_parallelism_and_caching(transformer).transform(X)
        check_row_count_preserved(getattr(transformer, "transformer", transformer), inputs, X)
    return X, transformers


def _selects_columns_by_value(first_step: Estimator, X: Data, container: Estimator) -> bool:
    """Return True if dropping a row may change the columns that `container` gives a branch.

    Such a container becomes one node, without a rule. A selector can be tested only in the
    `first_step`, whose input is X.
    """
    if not isinstance(container, ColumnTransformer):
        return False
    return not all(
        container is first_step and is_selection_independent_of_values(columns, X)
        for _, _, columns in container.transformers
        if callable(columns) and type(columns) is not make_column_selector
    )


def flatten_pipeline(transformer: Estimator) -> Iterator[Estimator]:
    """Yield the steps of nested pipelines in order, skipping None and "passthrough"."""
    if isinstance(transformer, Pipeline):
        for _, inner in transformer.steps:
            yield from flatten_pipeline(inner)
    elif transformer is not None and not isinstance(transformer, str):
        yield transformer


def iter_transformer_nodes(transformer: Estimator) -> Iterator[TransformerNode]:
    for step in flatten_pipeline(transformer):
        if isinstance(step, TransformerNode):
            yield step
        elif isinstance(step, ColumnTransformer | FeatureUnion):
            for child in _get_branch_transformers(step):
                yield from iter_transformer_nodes(child)


def disable_parallelism_and_caching(transformer: Estimator) -> Estimator:
    """Reset ``n_jobs``, ``memory`` and ``verbose`` in place, in a private copy of containers."""
    for step in flatten_pipeline(transformer):
        if isinstance(step, ColumnTransformer | FeatureUnion):
            step.n_jobs = None
            step.verbose = False
            for child in _get_branch_transformers(step):
                disable_parallelism_and_caching(child)
    if isinstance(transformer, Pipeline):
        transformer.memory = None
        transformer.verbose = False
        for _, child in transformer.steps:
            disable_parallelism_and_caching(child)
    return transformer


def ignore_unknown_categories(transformer: Estimator) -> Estimator:
    """Return a copy of an encoder that accepts unknown categories, or `transformer` itself."""
    if (
        not isinstance(transformer, OneHotEncoder | OrdinalEncoder)
        or transformer.handle_unknown != "error"
    ):
        return transformer
    if isinstance(transformer, OneHotEncoder):
        return copy(transformer).set_params(handle_unknown="ignore")
    return copy(transformer).set_params(handle_unknown="use_encoded_value", unknown_value=-1)


def iter_union_branches(
    union: ColumnTransformer | FeatureUnion, n_output_columns: int
) -> Iterator[UnionBranch]:
    """Yield the branches that contribute to the `n_output_columns` output columns of `union`.

    ``FeatureUnion`` does not store its output slices, so they are derived from the recorded
    training outputs.
    """
    branch_weights = union.transformer_weights or {}
    if isinstance(union, ColumnTransformer):
        for name, transformer, columns in union.transformers_:
            output_slice = union.output_indices_[name]
            if output_slice.stop > output_slice.start:
                yield UnionBranch(transformer, output_slice, branch_weights.get(name, 1.0), columns)
        return
    active_branches = [
        (name, transformer) for name, transformer in union.transformer_list if transformer != "drop"
    ]
    widths = [_count_output_columns(transformer) for _, transformer in active_branches]
    # All passthrough branches have the same width.
    passthrough_width = (n_output_columns - sum(filter(None, widths))) // max(1, widths.count(None))
    start = 0
    for (name, transformer), width in zip(active_branches, widths, strict=True):
        stop = start + (passthrough_width if width is None else width)
        yield UnionBranch(transformer, slice(start, stop), branch_weights.get(name, 1.0), None)
        start = stop


def get_input_column_indices(column_transformer: ColumnTransformer, columns: object) -> IndexArray:
    """Convert the column selector `columns` of a branch to integer indices."""
    feature_names = list(getattr(column_transformer, "feature_names_in_", []))
    if isinstance(columns, slice):
        start = (
            feature_names.index(columns.start) if isinstance(columns.start, str) else columns.start
        )
        stop = (
            feature_names.index(columns.stop) + 1 if isinstance(columns.stop, str) else columns.stop
        )
        return np.arange(column_transformer.n_features_in_)[start : stop : columns.step]
    keys = np.atleast_1d(np.asarray(columns))
    if keys.dtype.kind in "biu":
        return np.arange(column_transformer.n_features_in_)[keys]
    return np.array([feature_names.index(key) for key in keys])


def _count_output_columns(transformer: Estimator) -> int | None:
    """Return the number of output columns of `transformer`; None if it is a passthrough."""
    active_steps = [
        step for step in flatten_pipeline(transformer) if not is_passthrough_or_drop(step)
    ]
    if not active_steps:
        return None
    last_step = active_steps[-1]
    if isinstance(last_step, TransformerNode):
        return int(np.prod(np.shape(last_step.training_outputs)[1:]))
    if isinstance(last_step, ColumnTransformer):
        return max(output_slice.stop for output_slice in last_step.output_indices_.values())
    input_width = _count_output_columns(
        Pipeline([(str(k), step) for k, step in enumerate(active_steps[:-1])])
    )
    widths = [
        _count_output_columns(child)
        for child in _get_branch_transformers(last_step)
        if child != "drop"
    ]
    if None in widths and input_width is None:
        input_width = last_step.n_features_in_
    return sum(input_width or 0 if width is None else width for width in widths)


def _get_branch_transformers(union: ColumnTransformer | FeatureUnion) -> list[Estimator]:
    if isinstance(union, FeatureUnion):
        return [transformer for _, transformer in union.transformer_list]
    return [
        transformer for _, transformer, _ in getattr(union, "transformers_", union.transformers)
    ]


def _link_upstream_nodes(
    transformers: list[Estimator], upstream_nodes: list[TransformerNode]
) -> list[TransformerNode]:
    """Set `upstream_nodes` on each fitted node in `transformers`, and return those nodes."""
    nodes: list[TransformerNode] = []
    for transformer in transformers:
        preceding_nodes = upstream_nodes + nodes
        if isinstance(transformer, TransformerNode) and transformer.training_record is not None:
            transformer.upstream_nodes = preceding_nodes
            nodes.append(transformer)
        elif isinstance(transformer, ColumnTransformer | FeatureUnion):
            for node in preceding_nodes:
                node.precedes_column_selection |= isinstance(transformer, ColumnTransformer)
            for child in _get_branch_transformers(transformer):
                nodes += _link_upstream_nodes(list(flatten_pipeline(child)), preceding_nodes)
    return nodes


def _is_label_dependent(node: TransformerNode) -> bool:
    """Return True if a refit on permuted labels changes the node's training outputs."""
    # The training data of frozen trees is unknown, so assume that it is these rows.
    if any(encoder.is_supervised for encoder in iter_leaf_encoder_usages(node.transformer)):
        return True
    if node.intrinsic_fixed_reason or not is_possibly_supervised(node.transformer):
        return False
    y_shuffled = take_rows(node.y, np.random.default_rng(0).permutation(count_rows(node.y)))
    if hasattr(y_shuffled, "iloc"):
        # A transformer may align y on its index, which must not undo the permutation.
        y_shuffled = y_shuffled.set_axis(node.y.index)
    seeded_transformer = set_random_state(clone(node.unfitted_transformer), node.y, 0)
    shuffled_outputs = fit_transform_preserving_input(
        clone(seeded_transformer), node.training_inputs, y_shuffled, node.fit_params
    )
    # The user's fit may have used another seed, so also compare with a refit on the true labels.
    return not (
        are_tables_close(shuffled_outputs, node.training_outputs)
        or are_tables_close(
            shuffled_outputs,
            fit_transform_preserving_input(
                seeded_transformer, node.training_inputs, node.y, node.fit_params
            ),
        )
    )


def is_possibly_supervised(transformer: Estimator) -> bool:
    """Return True if ``fit`` may read y. Estimator tags only say whether y is required."""
    if isinstance(transformer, TargetEncoder | VarianceThreshold):
        return isinstance(transformer, TargetEncoder)
    return not type(transformer).__module__.startswith(_UNSUPERVISED_MODULES)
