"""The interface of transformer rules, and their shared helpers.

To add a rule, subclass `TransformerRule` and list the subclass in `RULE_CLASSES`.
"""

from enum import IntEnum
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, PowerTransformer

from ..._sklearn.inputs import count_rows
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.options import OptionTable, has_supported_options
from ..._sklearn.pipeline.proxies import TransformerProxy, TransformRecord
from ..._sklearn.pipeline.scalers import is_affine_scaler
from ..._utils.arrays import canonicalize_sparse, stack_rows
from ..._utils.typing import Array, Data, IndexArray, Matrix
from ..adjoint import Adjoint
from ..dataset_edit import DatasetEdit
from .input_kinds import InputKind, find_input_kinds


class StateChange(IntEnum):
    """How a perturbation of the training data changes a transformer's fitted state."""

    NONE = 0
    CONTINUOUS = 1
    # The set of output columns changes, or the state changes discontinuously.
    DISCRETE = 2


class DataChange(IntEnum):
    """How refitted transformers change the other rows, if dropping a row is no discontinuity."""

    NONE = 0
    # Each column is shifted and rescaled.
    AFFINE = 1
    ARBITRARY = 2


class TransformerRule:
    """The dependence of one fitted transformer on its training rows. The defaults assume nothing.

    Dropping training row i changes the fitted state φ by Δφ_i. With G, (B, N, d), the adjoint of
    the transformer's output Z, each of the B functionals then changes by the *first-order effect*

        Σ_jc G_jc (∂Z_jc / ∂φ) Δφ_i.

    `feeds_linear_model` is True if only affine scalers lie between Z and a linear model, so that a
    column of zeros is equivalent to a removed column. `input_change` is the effect of the upstream
    transformers' refits on this one's training inputs.
    """

    # What the rule supports and is tested on. A rule without an option table supports everything.
    supported_options: ClassVar[OptionTable | None] = None
    supported_input_kinds: ClassVar[frozenset[InputKind]] = frozenset()
    supported_fit_params: ClassVar[frozenset[str]] = frozenset()

    # If False, there is no first-order effect, and only refits can measure the effect of a row.
    has_derivative = False
    # Heuristic: above this `relative_state_change`, the first-order effect is unreliable and the
    # row is refitted.
    max_relative_change = 0.1

    def __init__(
        self,
        node: TransformerNode,
        feeds_linear_model: bool,
        input_change: DataChange = DataChange.NONE,
    ) -> None:
        self.node = node
        self.transformer = node.transformer
        self.feeds_linear_model = feeds_linear_model
        self.input_change = input_change
        self.n_samples = count_rows(node.training_outputs)

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        """Return True if this rule is valid for the type, parameters and inputs of `node`."""
        return cls.supported_options is None or (
            has_supported_options(node.transformer, cls.supported_options)
            and node.fit_params.keys() <= cls.supported_fit_params
            and find_input_kinds(node.training_inputs) <= cls.supported_input_kinds
        )

    @classmethod
    def classify_output_change(cls, node: TransformerNode, input_change: DataChange) -> DataChange:
        """Return how a refit of `node` changes its training outputs."""
        return DataChange.ARBITRARY

    @property
    def is_approximate(self) -> bool:
        """Whether `discontinuity_ids` or the first-order effect may be wrong, so refits must check.

        By default, the discrete state is computed for unchanged inputs.
        """
        return self.input_change > DataChange.NONE

    @property
    def ignores_zero_columns(self) -> bool:
        """Whether a column of zeros in the output is equivalent to a removed column."""
        # A MinMaxScaler maps zeros to the minimum of its range, which acts as an intercept.
        return self.feeds_linear_model and not any(
            isinstance(node.transformer, MinMaxScaler) and node.transformer.feature_range[0]
            for node in self.node.downstream_nodes
        )

    @property
    def is_cheap_to_fit(self) -> bool:
        """Whether a fit is known to take only a few passes over the training rows."""
        if isinstance(self.transformer, FunctionTransformer | PowerTransformer):
            # The first runs the user's code, and the second an optimizer for each column.
            return self.has_derivative
        return self.has_derivative or type(self.transformer).__module__.startswith(
            "sklearn.preprocessing."
        )

    @property
    def refit_cost(self) -> float | None:
        """The FLOPs of one refit without a row by `build_refit_proxy`, including the test rows.

        None means that the generic estimate for a scikit-learn transformer applies.
        """
        return None

    def affects_outputs(self, other_record: TransformRecord) -> bool:
        """Return True if the state affects the outputs for the training rows or `other_record`."""
        return True

    @cached_property
    def relative_state_change(self) -> Array:
        """The relative size of the continuous state change from dropping each row, (n,).

        The relative error of that row's first-order effect is of about the same size.
        """
        return np.full(self.n_samples, 1 / self.n_samples)

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """The id of the discontinuous state change from dropping each row, (n,).

        The id is 0 if there is none. Rows that cause the same change may share an id.
        """
        return np.zeros(self.n_samples, np.intp)

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        """Compute the first-order change in each functional from dropping each row, (B, n)."""
        raise NotImplementedError

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        """Compute the adjoint of the inputs, or return None if it is unavailable.

        This vector-Jacobian product includes the dependence of φ on the training inputs.
        """
        return None

    def classify_change_on_removal(self, group_matrix: Matrix) -> IndexArray:
        """Return the `StateChange` from dropping each group, (m,).

        `group_matrix` is the sparse indicator matrix of the m groups, (m, n).
        """
        return np.full(group_matrix.shape[0], StateChange.CONTINUOUS)

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        """Return the `StateChange` from adding each group, (m,).

        `group_matrix` has one column for each row of `added_record`. A rule with a derivative must
        return DISCRETE for every single row that may change its discrete state.
        """
        return np.full(group_matrix.shape[0], StateChange.CONTINUOUS)

    def build_refit_proxy(
        self, edit: DatasetEdit, y: Data, test_record: TransformRecord | None
    ) -> TransformerProxy | None:
        """Return a proxy for the refit after `edit`, or None to fit a clone of the transformer.

        Override this if fitting a clone would be wrong or needlessly slow. If `test_record` is
        None, the caller needs the fitted transformer itself, and not only its outputs.
        """
        return None

    def _assign_discontinuity_ids(
        self, change_hashes: Array, is_uncertain: Array | bool = False
    ) -> IndexArray:
        """Convert hashes of the discrete change per row, (n,) with 0 for none, to ids.

        Rows get unique ids if `is_uncertain`, or if a downstream transformer has discrete state:
        its rule does not see the changed inputs, on which it may treat those rows differently.
        """
        is_changed = change_hashes != 0
        has_discrete_downstream = any(map(_has_discrete_state, self.node.downstream_nodes))
        shared_ids = self.n_samples + 1 + np.unique(change_hashes, return_inverse=True)[1]
        needs_unique_id = is_uncertain | (is_changed & has_discrete_downstream)
        return np.where(
            needs_unique_id, assign_unique_ids(needs_unique_id), is_changed * shared_ids
        )


class PiecewiseConstantRule(TransformerRule):
    """A transformer whose state changes only discontinuously, so its first-order effect is 0."""

    has_derivative = True

    @classmethod
    def classify_output_change(cls, node: TransformerNode, input_change: DataChange) -> DataChange:
        return DataChange.ARBITRARY if input_change else DataChange.NONE

    @cached_property
    def relative_state_change(self) -> Array:
        return np.zeros(self.n_samples)


def _has_discrete_state(node: TransformerNode) -> bool:
    """Return False if `node` is known to respond to any one dropped row continuously."""
    transformer = node.transformer
    if type(transformer) is OneHotEncoder:
        return any(
            option is not None
            for option in (transformer.min_frequency, transformer.max_categories, transformer.drop)
        )
    return not (
        node.fixed_reason or is_affine_scaler(transformer) or type(transformer) is TfidfTransformer
    )


def is_directly_connected(upstream_node: TransformerNode, node: TransformerNode) -> bool:
    """Return True if the input of `node` is exactly the output of `upstream_node`."""
    return upstream_node.training_outputs is node.training_inputs


def classify_groups(group_matrix: Matrix, is_discontinuous: Array | bool) -> IndexArray:
    """Return DISCRETE for each group with a row that `is_discontinuous`, else CONTINUOUS, (m,)."""
    row_mask = np.broadcast_to(is_discontinuous, group_matrix.shape[1:])
    return np.where(group_matrix @ row_mask > 0, StateChange.DISCRETE, StateChange.CONTINUOUS)


def generate_hash_keys(size: int) -> Array:
    """Return fixed random uint64 keys, whose sums modulo 2⁶⁴ identify sets of items."""
    return np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64)


def to_float64(data: Data) -> Matrix:
    """Convert `data` to a float64 array, or to a float64 CSR array if it is sparse."""
    if sparse.issparse(data):
        return sparse.csr_array(canonicalize_sparse(data), dtype=np.float64)
    if hasattr(data, "iloc"):
        return data.to_numpy(np.float64, na_value=np.nan)
    return np.asarray(data, np.float64)


def stack_train_and_test_rows(training_data: Data, test_data: Data) -> Matrix:
    """Stack the training rows above the test rows, in the row order of an `Adjoint`."""
    return stack_rows(to_float64(training_data), to_float64(test_data))


def pad_with_zero_rows(values: Array, n_rows: int) -> Array:
    """Pad the training rows' `values` to `n_rows` rows, with zeros for the test rows."""
    return np.pad(values, ((0, n_rows - len(values)), (0, 0)))


def assign_unique_ids(mask: Array) -> IndexArray:
    """Return a distinct positive id where `mask` is True, and 0 elsewhere."""
    return mask * np.arange(1, len(mask) + 1)
