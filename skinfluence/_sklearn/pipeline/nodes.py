"""One node per fitted transformer: its training record, and whether refits can change it."""

from functools import cached_property
from inspect import unwrap
from typing import Any

from sklearn.base import TransformerMixin, clone
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import Nystroem
from sklearn.preprocessing import FunctionTransformer, TargetEncoder
from sklearn.utils.validation import has_fit_parameter

from ..._utils.typing import Array, Data, Estimator
from ..._utils.warning_filters import suppress_warnings
from ..inputs import count_rows
from ..seeding import set_random_state
from .leaf_encoders import BaseLeafEncoder, iter_leaf_encoder_usages
from .proxies import (
    TransformerProxy,
    TransformRecord,
    copy_if_mutated,
    fit_transform_preserving_input,
)
from .statelessness import is_stateless_and_rowwise
from .transformers import are_tables_close, is_builtin_transformer

# Reasons for holding a transformer fixed. Users read them in ``fixed_steps_``.
REASON_FROZEN = "it is in FrozenEstimator"
REASON_STATELESS = "it learns nothing from the rows"
REASON_RANDOM_DRAW = "it is a random draw"
REASON_TREE_SPLITS = (
    "the trees keep their splits, so results are a ranking and not the sizes of a refit"
)
REASON_UPSTREAM_OF_TREES = "it comes before trees, whose splits hold only for its present results"
REASON_UNSEEDED = "it is a random draw that no random_state parameter controls"
REASON_FIT_NOT_REPRODUCIBLE = "it was fitted on other data, or with a seed that is not known"

# Heuristic: a refit on the same rows reproduces the outputs to this tolerance, even in float32.
_REPRODUCIBILITY_RTOL = 1e-4


class TransformerNode(TransformerProxy):
    """A proxy that records a transformer's inputs and outputs while the pipeline is fitted."""

    def __init__(self, name: str, transformer: Estimator) -> None:
        self.transformer = transformer
        self.name = name
        # None if the transformer is never called, because no columns are selected for it.
        self.training_record: TransformRecord | None = None
        self.y: Data = None
        self.fit_params: dict[str, Any] = {}
        # `y` is the output of a ``TransformedTargetRegressor``'s transformer.
        self.has_transformed_target = False
        # The nodes whose outputs may reach this one, and those that its outputs may reach.
        self.upstream_nodes: list[TransformerNode] = []
        self.downstream_nodes: list[TransformerNode] = []
        # A later ``ColumnTransformer`` selects among its outputs, perhaps by position.
        self.precedes_column_selection = False

    def __sklearn_clone__(self) -> "TransformerNode":
        return TransformerNode(self.name, clone(self.transformer))

    def fit_transform(self, X: Data, y: Data = None, **params: Any) -> Data:
        # A search may have overwritten a seeded parameter, such as a TargetEncoder's cv.
        self.unfitted_transformer = clone(set_random_state(self.transformer, y, 0))
        self.y = y
        self.fit_params = params
        self.training_record = TransformRecord(
            X, fit_transform_preserving_input(self.transformer, X, y, params)
        )
        return self.training_record.outputs

    @cached_property
    def fixed_reason(self) -> str | None:
        """The reason why refits hold the transformer fixed; None if a refit may change it."""
        return (
            self.intrinsic_fixed_reason
            or self._get_fixed_reason_by_position()
            or self._get_irreproducibility_reason()
        )

    @cached_property
    def intrinsic_fixed_reason(self) -> str | None:
        """The `fixed_reason` that holds for the transformer at any position in a pipeline."""
        transformer = self.transformer
        if isinstance(transformer, FrozenEstimator):
            return REASON_FROZEN
        if isinstance(transformer, BaseLeafEncoder):
            return REASON_TREE_SPLITS
        if self.training_record is None:
            return None
        # If every row is a landmark, nothing is drawn but their order.
        if type(transformer) is Nystroem and transformer.n_components < count_rows(
            self.training_outputs
        ):
            return REASON_RANDOM_DRAW
        is_stateless = is_stateless_and_rowwise(
            self.unfitted_transformer, self.training_record, self.y, self.fit_params
        )
        return REASON_STATELESS if is_stateless else None

    def _get_fixed_reason_by_position(self) -> str | None:
        feeds_trees = any(
            any(iter_leaf_encoder_usages(node.transformer)) for node in self.downstream_nodes
        )
        return REASON_UPSTREAM_OF_TREES if feeds_trees else None

    def _get_irreproducibility_reason(self) -> str | None:
        """Detect a draw that no ``random_state`` controls, which would swamp a row's effect."""
        transformer = self.transformer
        if is_builtin_transformer(transformer) and not isinstance(transformer, FunctionTransformer):
            return None
        with suppress_warnings():
            outputs = fit_transform_preserving_input(
                clone(self.unfitted_transformer), self.training_inputs, self.y, self.fit_params
            )
        is_reproduced = are_tables_close(outputs, self.training_outputs, _REPRODUCIBILITY_RTOL)
        return None if is_reproduced else REASON_UNSEEDED

    @property
    def has_constant_input(self) -> bool:
        return all(node.fixed_reason for node in self.upstream_nodes)

    @property
    def has_constant_output(self) -> bool:
        """Whether each row's output is the same in every refit."""
        return self.has_constant_input and bool(self.fixed_reason)

    @property
    def training_inputs(self) -> Data:
        assert self.training_record is not None
        return self.training_record.inputs

    @property
    def training_outputs(self) -> Data:
        assert self.training_record is not None
        return self.training_record.outputs

    @property
    def sample_weight(self) -> Array | None:
        """The sample weights that the transformer was fitted with."""
        return self.fit_params.get("sample_weight")


class PrefitTransformerNode(TransformerNode):
    """A node for a transformer that the user fitted; ``transform`` records the training rows."""

    def __init__(
        self, name: str, transformer: Estimator, y: Data, sample_weight: Array | None
    ) -> None:
        super().__init__(name, transformer)
        self.y = y
        self.unfitted_transformer = clone(transformer)
        self.has_distinct_fit_transform = False
        # Whether the user's fit received sample_weight is unknown, so both cases are tried.
        self.candidate_fit_params: list[dict[str, Any]] = [{}]
        if sample_weight is not None and has_fit_parameter(transformer, "sample_weight"):
            self.candidate_fit_params.append({"sample_weight": sample_weight})

    def transform(self, X: Data) -> Data:
        """Return the outputs of ``fit_transform``, which may differ from ``transform``'s."""
        self.training_record = TransformRecord(X, super().transform(X))
        if _has_custom_fit_transform(self.transformer) and not self.intrinsic_fixed_reason:
            self.training_record = TransformRecord(X, self._reconstruct_training_outputs())
        return self.training_record.outputs

    def _get_irreproducibility_reason(self) -> str | None:
        return None if self._reproduced_outputs is not None else REASON_FIT_NOT_REPRODUCIBLE

    @cached_property
    def _reproduced_outputs(self) -> Data:
        """The ``fit_transform`` outputs of a refit that reproduces the transformer, or None.

        Sets `fit_params` to the candidate that reproduces it. Each failed attempt sets
        `has_distinct_fit_transform`.
        """
        for params in self.candidate_fit_params:
            refitted = clone(self.unfitted_transformer)
            with suppress_warnings():
                fit_transform_outputs = fit_transform_preserving_input(
                    refitted, self.training_inputs, self.y, params
                )
                transform_outputs = (
                    refitted.transform(copy_if_mutated(refitted, self.training_inputs))
                    if _has_custom_fit_transform(refitted)
                    else fit_transform_outputs
                )
            if are_tables_close(transform_outputs, self.training_outputs, _REPRODUCIBILITY_RTOL):
                self.fit_params = params
                return fit_transform_outputs
            self.has_distinct_fit_transform = not are_tables_close(
                fit_transform_outputs, transform_outputs
            )
        return None

    def _reconstruct_training_outputs(self) -> Data:
        if not isinstance(self.transformer, TargetEncoder):
            if self._reproduced_outputs is not None:
                return self._reproduced_outputs
            if not self.has_distinct_fit_transform:
                return self.training_outputs
        raise ValueError(
            f"{type(self.transformer).__name__} transforms its training rows differently in "
            "fit_transform and transform, so the training matrix of the frozen pipeline cannot be "
            "reconstructed. Pass the pipeline without FrozenEstimator, so that it is refitted."
        )


def _has_custom_fit_transform(transformer: Estimator) -> bool:
    """Return True if ``fit_transform`` may differ from ``fit`` followed by ``transform``."""
    default_method = TransformerMixin.fit_transform
    # The vectorizers override it only for speed, and are expensive to refit.
    is_known_equivalent = isinstance(
        transformer, FrozenEstimator | CountVectorizer | HashingVectorizer
    )
    method = unwrap(getattr(type(transformer), "fit_transform", default_method))
    return not is_known_equivalent and method is not unwrap(default_method)
