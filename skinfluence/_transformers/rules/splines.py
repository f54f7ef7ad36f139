"""The rule for ``SplineTransformer``, whose knots depend on each column's range or quantiles."""

from functools import cached_property
from numbers import Integral

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import SplineTransformer

from ..._objective.scaling.quantiles import ColumnQuantiles
from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.options import BOOLEAN
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._utils.typing import Array, IndexArray, Matrix
from ..._utils.warning_filters import suppress_warnings
from ..adjoint import Adjoint, ElementwiseTerm
from .base import (
    DataChange,
    TransformerRule,
    assign_unique_ids,
    classify_groups,
    pad_with_zero_rows,
    stack_train_and_test_rows,
    to_float64,
)
from .finite_difference import RELATIVE_STEP_SIZE, transform_array
from .input_kinds import DENSE_NUMERIC_KINDS

# The rounding error of an interpolated quantile, relative to the column's largest magnitude.
_ANCHOR_RTOL = 1e-12


class SplineRule(TransformerRule):
    """The knots are linear in a few column quantiles, the *anchors*.

    With ``knots="uniform"`` the anchors are the minimum and the maximum. Otherwise each knot is an
    anchor. The first-order effect is

        Σ_ac (∂f / ∂anchor_ac) Δanchor_ac,

    for each functional f, anchor a and input column c. Columns are expanded independently, so one
    forward difference per anchor yields the derivatives for all columns.
    """

    supported_options = {
        SplineTransformer: {
            "n_knots": (Integral,),
            # With degree 0, the basis is piecewise constant in the knots.
            "degree": (1, 2, 3, 4, 5),
            "knots": ("uniform", "quantile"),
            "extrapolation": ("error", "constant", "linear", "continue", "periodic"),
            "include_bias": BOOLEAN,
            "order": ("C", "F"),
            "handle_missing": ("error", "zeros"),
            "sparse_output": BOOLEAN,
        }
    }
    supported_input_kinds = DENSE_NUMERIC_KINDS
    has_derivative = True

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        return super().supports_transformer(node) and bool(
            np.isfinite(to_float64(node.training_inputs)).all()
        )

    @property
    def is_approximate(self) -> bool:
        """True if knots coincide, where the basis is discontinuous, or if new ties may arise."""
        may_gain_ties = (
            self.input_change == DataChange.ARBITRARY and self.transformer.knots == "quantile"
        )
        return may_gain_ties or bool(self._find_coinciding_anchors(self._anchor_values).any())

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Unique ids for the rows whose removal makes knots coincide or separates them, (n,)."""
        loo_anchors = self._anchor_values[:, None] + self._anchor_loo_deltas
        return assign_unique_ids(self._find_changed_coincidences(loo_anchors))

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        X = to_float64(added_record.inputs)
        anchors = [
            self._quantiles.compute_quantile_with_row(q, X) for q in self._anchor_quantile_levels
        ]
        return classify_groups(group_matrix, self._find_changed_coincidences(np.array(anchors)))

    @cached_property
    def relative_state_change(self) -> Array:
        return (np.abs(self._anchor_loo_deltas) / self._min_knot_spacing).max(axis=(0, 2))

    def compute_first_order_effect(self, adjoint: Adjoint, test_record: TransformRecord) -> Array:
        gradients = self._compute_anchor_gradients(
            adjoint, stack_train_and_test_rows(self.node.training_inputs, test_record.inputs)
        )
        return np.sum(gradients @ self._anchor_loo_deltas.swapaxes(1, 2), axis=0)

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        """Compute the input adjoint, (B, N, d), as the sum of two paths.

        The direct path contracts G with a forward difference of the basis in the input, at fixed
        knots. The path through the knots is ``Σ_a (∂f / ∂anchor_ac) (∂anchor_ac / ∂X_jc)``, for the
        training rows j.
        """
        X = stack_train_and_test_rows(self.node.training_inputs, test_record.inputs)
        step_sizes = RELATIVE_STEP_SIZE * self._min_knot_spacing
        basis_deltas = self._evaluate_spline_basis(
            X, self._anchor_values, step_sizes
        ) - self._evaluate_spline_basis(X, self._anchor_values)
        column_blocks = np.split(np.arange(adjoint.shape[2]), len(step_sizes))
        G = (
            np.stack(
                [
                    adjoint.select_columns(block).compute_weighted_row_sums(basis_deltas[:, block])
                    for block in column_blocks
                ],
                -1,
            )
            / step_sizes
        )
        levels_and_gradients = zip(
            self._anchor_quantile_levels, self._compute_anchor_gradients(adjoint, X), strict=True
        )
        knot_terms = (
            ElementwiseTerm(
                pad_with_zero_rows(self._quantiles.compute_quantile_derivative(q), len(X)), gradient
            )
            for q, gradient in levels_and_gradients
        )
        return Adjoint.from_dense(G).with_added_terms(*knot_terms)

    @cached_property
    def _quantiles(self) -> ColumnQuantiles:
        return ColumnQuantiles(to_float64(self.node.training_inputs))

    @property
    def _anchor_quantile_levels(self) -> Array:
        return np.linspace(
            0, 1, 2 if self.transformer.knots == "uniform" else self.transformer.n_knots
        )

    @cached_property
    def _anchor_values(self) -> Array:
        """The anchors of each column, (n_anchors, d)."""
        return np.array([self._quantiles.compute_quantile(q) for q in self._anchor_quantile_levels])

    @cached_property
    def _anchor_loo_deltas(self) -> Array:
        """The change in the anchors from dropping each row, (n_anchors, n, d)."""
        loo_anchors = [
            self._quantiles.compute_quantile_without_row(q, self._quantiles.X)
            for q in self._anchor_quantile_levels
        ]
        return np.array(loo_anchors) - self._anchor_values[:, None]

    @cached_property
    def _min_knot_spacing(self) -> Array:
        """The minimum distance between distinct knots, or 1 if all are equal, (d,)."""
        spacings = np.diff(self._compute_knots(self._anchor_values), axis=0)
        min_spacing = np.where(spacings > 0, spacings, np.inf).min(axis=0)
        return np.where(np.isfinite(min_spacing), min_spacing, 1)

    def _find_coinciding_anchors(self, anchors: Array) -> Array:
        """Return True where consecutive `anchors`, (n_anchors, ..., d), differ only by rounding."""
        return np.diff(anchors, axis=0) <= _ANCHOR_RTOL * np.abs(self._anchor_values).max(axis=0)

    def _find_changed_coincidences(self, anchors: Array) -> Array:
        """Return which of r sets of `anchors`, (n_anchors, r, d), have other ties than the fit."""
        baseline = self._find_coinciding_anchors(self._anchor_values)
        return (self._find_coinciding_anchors(anchors) != baseline[:, None]).any(axis=(0, 2))

    def _compute_knots(self, anchors: Array) -> Array:
        return (
            np.linspace(anchors[0], anchors[1], self.transformer.n_knots)
            if self.transformer.knots == "uniform"
            else anchors
        )

    def _evaluate_spline_basis(
        self, X: Array, anchors: Array, input_offset: Array | float = 0.0
    ) -> Array:
        """Evaluate the basis at ``X + input_offset``, with the knots that `anchors` define.

        Constant extrapolation is not differentiable at the boundary knots. For a value of `X` that
        equals one, the interior polynomial is continued, so that finite differences yield the
        interior one-sided derivative.
        """
        knots = self._compute_knots(anchors)
        # SplineTransformer requires explicit knots to be distinct, but fitted knots may coincide.
        knots = knots + RELATIVE_STEP_SIZE**2 * np.arange(len(knots))[:, None] * (
            self._min_knot_spacing + np.abs(knots).max(axis=0)
        )
        knots = np.sort(knots, axis=0)
        transformer = clone(self.node.unfitted_transformer).set_params(
            knots=knots, sparse_output=False
        )
        X_perturbed = X + input_offset
        if transformer.extrapolation in ("constant", "error"):
            transformer.set_params(extrapolation="continue")
            X_perturbed = np.where(self._anchor_values[0] > X, knots[0], X_perturbed)
            X_perturbed = np.where(self._anchor_values[-1] < X, knots[-1], X_perturbed)
        with suppress_warnings():
            return transform_array(transformer.fit(X[:2]), X_perturbed)

    def _compute_anchor_gradients(self, adjoint: Adjoint, X: Array) -> Array:
        """Compute ``∂f / ∂anchor`` by forward differences, (n_anchors, B, d)."""
        baseline_basis = self._evaluate_spline_basis(X, self._anchor_values)
        step_sizes = RELATIVE_STEP_SIZE * self._min_knot_spacing
        gradients = []
        for unit_vector in np.eye(len(self._anchor_values)):
            basis_deltas = (
                self._evaluate_spline_basis(
                    X, self._anchor_values + unit_vector[:, None] * step_sizes
                )
                - baseline_basis
            )
            column_sums = adjoint.compute_weighted_column_sums(basis_deltas)
            gradients.append(
                column_sums.reshape(len(column_sums), len(step_sizes), -1).sum(axis=-1) / step_sizes
            )
        return np.array(gradients)
