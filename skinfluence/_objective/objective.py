"""The objective that every supported estimator minimises.

    J(θ) = Σ_i w_i loss(y_i, θ z_i) + ½ Σ l2 θ² + Σ l1 |θ|

It is always a weighted *sum*; `_sklearn.problem.objective_builder` converts ``C``, ``alpha`` and
averaged losses. With n rows, K outputs and p columns (the intercept last):

- parameters are (K, p), and a batch of them is (m, K, p);
- targets and raw predictions are (K, n), and a batch is (m, K, n);
- the *pointwise gradient* g is each row's weighted loss derivative, (K, n). Row i's
  gradient in θ, Koh and Liang's ``∇L(z_i, θ)``, is ``g_i ⊗ z_i`` and is never stored.

Every influence is *after minus before* a row is dropped, so to first order the
parameters change by ``+H⁻¹ (g_i ⊗ z_i)``: the paper's ``I_up,params`` times −1/n.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from .._utils.arrays import select_outputs
from .._utils.typing import Array, IndexArray, RowIndexer
from .design_matrix import DesignMatrix
from .hessian import Hessian
from .losses import Loss
from .perturbation import Perturbation
from .scaling.scaler_updates import ScalerUpdates
from .weights import RowWeights


@dataclass(frozen=True, eq=False)
class Objective:
    """J(θ) for one training set, with the rules by which a refit updates weights and scalers."""

    design: DesignMatrix
    loss: Loss
    y: Array
    weights: RowWeights
    # Each (1, p), or (K, p) where the outputs differ.
    l2: Array
    l1: Array | None = None
    scaler_updates: ScalerUpdates | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y), self.design.p

    @property
    def is_unpenalized(self) -> bool:
        return self.l1 is None and not self.l2[:, 0].all()

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic and self.l1 is None

    @property
    def is_nonsmooth(self) -> bool:
        return self.l1 is not None or not self.loss.is_smooth

    @property
    def has_scaler_shift(self) -> bool:
        """Whether refitting the scalers adds a constant to the raw predictions."""
        return self.scaler_updates is not None and self.scaler_updates.has_shift

    @cached_property
    def column_sum_squares(self) -> Array:
        """The weighted sum of squares of each column, (1 or K, p)."""
        return self.design.compute_column_sum_squares(self.weights.values)

    def to_test_design(self, design: DesignMatrix) -> DesignMatrix:
        """Convert a design of training rows to the representation used for test rows.

        Without an intercept, the last parameter exists only to apply a scaler's shift to the
        test rows. Its column is zero for training rows and one for test rows.
        """
        return (
            DesignMatrix(design.X[:, :-1], True)
            if self.has_scaler_shift and not design.has_intercept
            else design
        )

    def drop_rows(self, row_indices: IndexArray) -> "Objective":
        """Return the objective without `row_indices`, from which further rows can be dropped."""
        perturbed = self.apply_perturbation(
            Perturbation.from_dropped_rows([row_indices], self.design.n)
        ).get_objective(0)
        return replace(perturbed, weights=self.weights.drop_rows(row_indices))

    def with_fixed_weights(self, weight_values: Array) -> "Objective":
        return replace(
            self, weights=self.weights.with_fixed_values(weight_values), scaler_updates=None
        )

    def select_rows(self, row_indices: IndexArray) -> "Objective":
        """Return the objective on the ascending `row_indices`, with the scalers held fixed."""
        if len(row_indices) == self.design.n:
            return self if self.scaler_updates is None else replace(self, scaler_updates=None)
        design, weights = (
            self.design.select_rows(row_indices),
            self.weights.select_rows(row_indices),
        )
        return replace(
            self, design=design, y=self.y[:, row_indices], weights=weights, scaler_updates=None
        )

    def apply_perturbation(self, perturbation: Perturbation) -> "ObjectiveBatch":
        """Return the m objectives that a refit would minimise, one per perturbation.

        They share the training rows followed by `perturbation.new_rows`; a row that is dropped
        or not added has zero weight. Class weights are recomputed according to
        `weights.reweighting_rule`. Refitted scalers change the penalties:

            l2 ← l2 · scale_ratio²,   l1 ← l1 · scale_ratio · target_scale
        """
        weights, design, y, new_rows = self.weights, self.design, self.y, perturbation.new_rows
        weight_values = weights.values
        class_weights = weights.class_weights
        if weights.reweighting_rule != "fixed":
            class_weights = weights.compute_updated_class_weights(
                perturbation.compute_stratum_weight_deltas(weights)
            )
            weight_values = weights.sample_weight * weights.broadcast_to_rows(class_weights)
        weight_values = weight_values * np.ones((len(perturbation), 1, 1))
        perturbation_indices, row_indices = perturbation.drop_indicator.nonzero()
        weight_values[perturbation_indices, :, row_indices] = 0
        if new_rows is not None:
            added_weights = (
                new_rows.weights.sample_weight
                * new_rows.weights.broadcast_to_rows(class_weights)
                * perturbation.add_indicator.toarray()[:, None]
            )
            weight_values = np.concatenate(
                [weight_values, added_weights[:, : weight_values.shape[1]]], axis=-1
            )
            design, y = design.append_rows(new_rows.design), np.hstack([y, new_rows.y])
        l2, l1, shift = self.l2[None], None if self.l1 is None else self.l1[None], None
        if self.scaler_updates is not None:
            shift, scale_ratio = self.scaler_updates.compute_shift_and_scale(
                self.design.X, perturbation
            )
            l2 = l2 * scale_ratio[:, None] ** 2
            if l1 is not None:
                target_scale = self.scaler_updates.compute_target_shift_and_scale(perturbation)[1]
                l1 = l1 * (scale_ratio * target_scale[:, None])[:, None]
        return ObjectiveBatch(
            design, self.loss, y, weight_values, l2, l1, shift if self.has_scaler_shift else None
        )

    def to_batch(self) -> "ObjectiveBatch":
        l1 = None if self.l1 is None else self.l1[None]
        return ObjectiveBatch(
            self.design, self.loss, self.y, self.weights.values[None], self.l2[None], l1
        )

    def build_initial_params(self) -> Array:
        """Return zero coefficients, with an intercept at which the loss is defined, (K, p)."""
        theta = np.zeros(self.shape)
        theta[:, self.design.d :] = self.loss.compute_initial_raw_prediction(self.y)
        return theta

    def compute_pointwise_gradient(self, raw_prediction: Array) -> Array:
        return self.weights.values * self.loss.compute_gradient(self.y, raw_prediction)

    def compute_smooth_gradient(self, theta: Array, pointwise_gradient: Array) -> Array:
        """Compute ``Σ_i g_i ⊗ z_i + l2 θ``, the gradient of J without its L1 term, (K, p)."""
        return self.design.rmatmul(pointwise_gradient) + self.l2 * theta

    def build_hessian(self, theta: Array, raw_prediction: Array) -> Hessian:
        """Return the Hessian at `theta`, restricted to its active set under an L1 penalty."""
        pointwise_hessian = self.loss.compute_pointwise_hessian(
            self.y, raw_prediction
        ).select_weighted_rows(self.weights.values, slice(None))
        is_l1_free = np.ones(self.design.p, bool) if self.l1 is None else self.l1.sum(axis=0) == 0
        # Least squares centres X, which excludes the intercept from the minimum norm. Gradient
        # methods start from zero, which includes it.
        min_norm_mask = np.ones(self.design.p)
        min_norm_mask[self.design.d :] = not self.loss.is_quadratic
        return Hessian(
            self.design,
            pointwise_hessian,
            self.l2,
            free_mask=None if self.l1 is None else (theta != 0) | is_l1_free,
            sum_to_zero_mask=is_l1_free if self.loss.is_coupled else None,
            min_norm_mask=min_norm_mask,
        )


@dataclass(frozen=True, eq=False)
class ObjectiveBatch:
    """A batch of m objectives over the same rows, which share products with the design matrix."""

    design: DesignMatrix
    loss: Loss
    y: Array
    # (m, 1 or K, n)
    weights: Array
    # (1 or m, 1 or K, p)
    l2: Array
    l1: Array | None = None
    # The scaler shift that each objective subtracts from every row, (m, p).
    shift: Array | None = None

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, objective_indices: RowIndexer | Array) -> "ObjectiveBatch":
        stacks = {name: getattr(self, name) for name in ("weights", "l2", "l1", "shift")}
        selected = {
            name: array[objective_indices]
            for name, array in stacks.items()
            if array is not None and len(array) == len(self)
        }
        return replace(self, **selected)

    def astype(self, dtype: Any) -> "ObjectiveBatch":
        """Return the same objectives, evaluated in `dtype`."""
        return replace(
            self,
            design=self.design.astype(dtype),
            y=self.y.astype(dtype, copy=False),
            weights=self.weights.astype(dtype, copy=False),
            l2=self.l2.astype(dtype, copy=False),
        )

    def select_outputs(self, output_slice: slice) -> "ObjectiveBatch":
        l1 = None if self.l1 is None else select_outputs(self.l1, output_slice)
        weights, l2 = (
            select_outputs(self.weights, output_slice),
            select_outputs(self.l2, output_slice),
        )
        return replace(self, y=self.y[output_slice], weights=weights, l2=l2, l1=l1)

    def select_rows(self, row_indices: RowIndexer) -> "ObjectiveBatch":
        design, weights = self.design.select_rows(row_indices), self.weights[..., row_indices]
        return replace(self, design=design, y=self.y[:, row_indices], weights=weights)

    def select_columns(self, column_indices: IndexArray) -> "ObjectiveBatch":
        l1, shift = (
            None if array is None else array[..., column_indices] for array in (self.l1, self.shift)
        )
        design, l2 = self.design.select_columns(column_indices), self.l2[..., column_indices]
        return replace(self, design=design, l2=l2, l1=l1, shift=shift)

    def compute_shift_offset(self, V: Array) -> Array:
        """Compute ``V · shift``, which is subtracted from every raw prediction, (m, K, 1)."""
        assert self.shift is not None
        return (V * self.shift[:, None]).sum(axis=-1, keepdims=True)

    def matmul(self, V: Array) -> Array:
        raw_prediction = self.design.matmul(V)
        return (
            raw_prediction
            if self.shift is None
            else np.subtract(raw_prediction, self.compute_shift_offset(V), out=raw_prediction)
        )

    def rmatmul(self, G: Array) -> Array:
        result = self.design.rmatmul(G)
        if self.shift is not None:
            result -= self.shift[:, None] * G.sum(axis=-1, keepdims=True)
        return result

    def get_objective(self, objective_index: int) -> Objective:
        """Return one objective of the batch, with fixed weights and `shift` subtracted from X."""
        selected, design = self[[objective_index]], self.design
        if selected.shift is not None:
            X, shift = design.X, selected.shift[:, : design.d]
            ones = sparse.csr_array(np.ones((design.n, 1)))
            X_shifted = X - ones @ sparse.csr_array(shift) if sparse.issparse(X) else X - shift
            design = DesignMatrix(X_shifted, design.has_intercept)
        weights = RowWeights.from_sample_weight(selected.weights[0])
        l1 = None if selected.l1 is None else selected.l1[0]
        return Objective(design, self.loss, self.y, weights, selected.l2[0], l1)


def compute_min_norm_subgradient(theta: Array, gradient: Array, l1: Array | None) -> Array:
    """Compute the minimum-norm subgradient of J from the `gradient` of its smooth part.

    This is the pseudo-gradient of OWL-QN (Andrew and Gao, 2007), and is zero at the optimum. It
    is ``gradient + l1 sign(θ)`` where θ is non-zero, and elsewhere `gradient` soft-thresholded
    at `l1`.
    """
    if l1 is None:
        return gradient
    return gradient + np.where(theta == 0, np.clip(-gradient, -l1, l1), l1 * np.sign(theta))
