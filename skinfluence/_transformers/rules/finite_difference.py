"""The rule for fixed transformers, which only backpropagate the adjoint to earlier ones."""

from functools import cached_property

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    PolynomialFeatures,
    PowerTransformer,
    SplineTransformer,
)
from sklearn.random_projection import BaseRandomProjection

from ..._sklearn.pipeline.nodes import REASON_STATELESS
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._sklearn.pipeline.scalers import is_affine_scaler
from ..._utils.arrays import to_dense
from ..._utils.typing import Array, Estimator, Matrix
from ..._utils.warning_filters import suppress_warnings
from ..adjoint import Adjoint
from .base import PiecewiseConstantRule, stack_train_and_test_rows, to_float64

# These are differentiable in each row and cheap to evaluate.
_SMOOTH_FUNCTIONS = (
    np.log,
    np.log1p,
    np.log2,
    np.log10,
    np.sqrt,
    np.cbrt,
    np.square,
    np.exp,
    np.expm1,
    np.tanh,
    np.arcsinh,
    np.arctan,
    np.sin,
    np.cos,
    np.abs,
)
_SMOOTH_TRANSFORMER_TYPES = (
    PolynomialFeatures
    | SplineTransformer
    | Normalizer
    | PowerTransformer
    | Nystroem
    | RBFSampler
    | BaseRandomProjection
    | PCA
    | TruncatedSVD
)
# A heuristic limit, because each input column costs one call of `transform`.
_MAX_FINITE_DIFFERENCE_COLUMNS = 200
# The step size of forward differences, relative to a column's scale.
RELATIVE_STEP_SIZE = 1e-6
# Heuristic: if one such step changes an output by this fraction of its standard deviation, it has
# crossed a discontinuity.
_MAX_RELATIVE_OUTPUT_CHANGE = 0.01


def transform_array(transformer: Estimator, X: Array) -> Matrix:
    """Transform the array `X` to float64, even if `transformer` was fitted on a data frame."""
    with suppress_warnings():
        return to_float64(transformer.transform(X.copy()))


def compute_nonzero_column_stds(X: Array) -> Array:
    stds = X.std(axis=0)
    return np.where(stds > 0, stds, 1)


class FiniteDifferenceRule(PiecewiseConstantRule):
    """A frozen or stateless transformer, whose state no perturbation changes."""

    def classify_change_on_removal(self, group_matrix: Matrix) -> Array:
        return np.zeros(group_matrix.shape[0], np.intp)

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> Array:
        return np.zeros(group_matrix.shape[0], np.intp)

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        """Compute the input adjoint by forward differences, with one transform per input column.

        Rows are transformed independently, so perturbing column c in all rows at once yields

            G_in[b, j, c] = Σ_k G_bjk [Z_k(x_j + h_c e_c) − Z_k(x_j)] / h_c,

        where h_c is `RELATIVE_STEP_SIZE` times the column's standard deviation. Return None if the
        transformer or its input is unsupported, or at a discontinuity.
        """
        if not self._supports_finite_differences:
            return None
        X = stack_train_and_test_rows(self.node.training_inputs, test_record.inputs)
        baseline_outputs = to_dense(transform_array(self.transformer, X))
        max_output_changes = _MAX_RELATIVE_OUTPUT_CHANGE * compute_nonzero_column_stds(
            baseline_outputs
        )
        G = np.empty((adjoint.shape[0], *X.shape))
        for c, step_size in enumerate(RELATIVE_STEP_SIZE * compute_nonzero_column_stds(X)):
            X_perturbed = X.copy()
            X_perturbed[:, c] += step_size
            derivatives = (
                to_dense(transform_array(self.transformer, X_perturbed)) - baseline_outputs
            ) / step_size
            if not (np.abs(derivatives) * step_size < max_output_changes).all():
                return None
            affected_columns = np.flatnonzero(derivatives.any(axis=0))
            G[..., c] = (
                adjoint.select_columns(affected_columns).compute_weighted_row_sums(
                    derivatives[:, affected_columns]
                )
                if len(affected_columns)
                else 0
            )
        return Adjoint.from_dense(G) if np.isfinite(G).all() else None

    @cached_property
    def is_known_smooth(self) -> bool:
        """Whether the outputs are known to be continuous in the inputs."""
        transformer = self.transformer
        if isinstance(transformer, FrozenEstimator):
            transformer = transformer.estimator
        if isinstance(transformer, FunctionTransformer):
            return transformer.func in _SMOOTH_FUNCTIONS
        return isinstance(transformer, _SMOOTH_TRANSFORMER_TYPES) or is_affine_scaler(transformer)

    @cached_property
    def _supports_finite_differences(self) -> bool:
        """Whether the input is dense, with at most `_MAX_FINITE_DIFFERENCE_COLUMNS` columns.

        An unknown stateless transformer must also map numeric arrays to numeric arrays.
        """
        X = self.node.training_inputs
        if sparse.issparse(X) or np.ndim(X) != 2 or np.shape(X)[1] > _MAX_FINITE_DIFFERENCE_COLUMNS:
            return False
        return self.is_known_smooth or (
            self.node.fixed_reason == REASON_STATELESS
            and all(
                isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype == np.float64
                for table in (X, self.node.training_outputs)
            )
        )
