"""An implicit representation of the parameter deltas of m single-row perturbations.

Perturbation i drops or adds the row z_i. Its *step*, an estimate of its parameter delta, is

    H⁻¹ (c_i ⊗ z_i + r_i) + o_i,

with the dual coefficient c_i, (K,). The other right-hand sides r_i and the offsets o_i are stored
as `FactoredVectors`.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..._objective.design_matrix import DesignMatrix
from ..._objective.perturbation import Perturbation
from ..._optimize.optimum import Optimum
from ..._utils.arrays import expand_batch_dims, safe_divide
from ..._utils.typing import Array, RowIndexer
from ...solvers import BaseSolver
from ..refit.cache import RefitCache
from .factored_vectors import (
    FactoredVectors,
    LowRankVectors,
    PerturbationReader,
    RowOuterProductVectors,
)

# The number of perturbations on which the preconditioner's approximation is compared with the
# solver's result.
_CALIBRATION_SAMPLE_SIZE = 1024
# Measured on embeddings, images and text: the error variance of the preconditioner's approximation
# in a class whose dual coefficient is zero, relative to that in the class where it is largest.
_MIN_RELATIVE_ERROR_VARIANCE = 0.03


class PreparedProducts(NamedTuple):
    """A reader of products with the steps, which needs no further solves."""

    read_entries: PerturbationReader
    # The largest relative error of the solves that prepared it.
    solve_error: float


@dataclass(frozen=True, eq=False)
class NewtonSteps:
    """The steps of m perturbations in factored form, with their norms and predicted errors."""

    optimum: Optimum
    # The solver for the test-side solves.
    solver: BaseSolver
    perturbation: Perturbation
    # If True, the steps are derivatives, and functions of the parameters must be linearized too.
    is_first_order: bool
    # The rows z, and their curvatures' diagonals, (1 or K, m).
    design: DesignMatrix
    curvature_diagonal: Array
    # c, (K, m), then r and o.
    dual_coef: Array
    other_rhs_terms: tuple[FactoredVectors, ...]
    offset_terms: tuple[LowRankVectors, ...]
    # The change in each perturbed row's raw prediction, (K, m). Zero if `is_first_order`.
    self_raw_delta: Array
    # Each step's squared H-norm, and its estimated relative error in that norm, both (m,).
    squared_norm: Array
    predicted_relative_error: Array
    # Refitted parameter deltas, each (K, p), by perturbation index and tolerance.
    refit_cache: RefitCache[Array] = field(default_factory=RefitCache)

    @property
    def n_perturbations(self) -> int:
        return self.design.n

    @property
    def rhs_terms(self) -> tuple[FactoredVectors, ...]:
        inverse = self.optimum.inverse
        # Products with the solutions need no more precision than the solutions have.
        dtype = (
            inverse.dtype if inverse.is_exact or self.is_first_order else self.optimum.working_dtype
        )
        return RowOuterProductVectors(self.design, self.dual_coef, dtype), *self.other_rhs_terms

    def compute_rhs(self, perturbation_indices: RowIndexer) -> Array:
        """Compute ``c ⊗ z + r`` for the selected perturbations, each (K, p)."""
        row_term, *other_terms = (
            term.compute_dense_vectors(perturbation_indices) for term in self.rhs_terms
        )
        return sum(other_terms, row_term)

    def compute_param_deltas(self, perturbation_indices: RowIndexer) -> tuple[Array, float]:
        """Return the selected steps, (r, K, p), and the solver's largest relative error."""
        solution = self.solver.solve(self.compute_rhs(perturbation_indices))
        param_deltas = sum(
            (term.compute_dense_vectors(perturbation_indices) for term in self.offset_terms),
            solution.values,
        )
        return param_deltas, float(solution.errors.max(initial=0))

    def compute_self_raw_deltas(
        self, perturbation_indices: RowIndexer, param_deltas: Array
    ) -> Array:
        """Compute each perturbed row's raw prediction change, (K, r), under its `param_deltas`."""
        return self.optimum.objective.to_test_design(
            self.design.select_rows(perturbation_indices)
        ).compute_rowwise_dot(param_deltas)

    def with_solver(self, solver: BaseSolver) -> "NewtonSteps":
        return replace(self, solver=solver)

    def project_onto(self, B: Array) -> "StepProjection":
        """Return a reader of the steps' inner products with `B`, (t, K, p); it returns (t, r)."""
        return StepProjection(self, B, per_output=False)

    def compute_prediction_deltas(self, test_design: DesignMatrix) -> PreparedProducts:
        """Prepare the changes in t test rows' raw predictions, to be read as (t, K, r).

        This takes one solve per test row, or K if the outputs are coupled.
        """
        hessian = self.optimum.hessian
        K = hessian.n_distinct_outputs
        Z = test_design.to_dense()
        if not hessian.is_coupled:
            # Independent outputs share one solve.
            projection = StepProjection(self, np.repeat(Z[:, None], K, axis=1), per_output=True)
            return PreparedProducts(projection, projection.solve_error)
        class_vectors = np.eye(K)[:, :, None] * Z[:, None, None]
        read_flat_products = self.project_onto(class_vectors.reshape(-1, *hessian.shape))
        return PreparedProducts(
            lambda perturbation_indices: read_flat_products(perturbation_indices).reshape(
                test_design.n, K, -1
            ),
            read_flat_products.solve_error,
        )

    def approximate_prediction_deltas(
        self, test_design: DesignMatrix, output_direction: Array
    ) -> PreparedProducts:
        """Approximate `compute_prediction_deltas` with one solve per test row instead of K.

        The changes, (t, K, r), are exact along each test row's `output_direction`, (t, K, 1). Their
        orthogonal components affect the test functional only at second order, and come from the
        preconditioner.

        Let g be that direction, and a the preconditioner's approximation, both (K,). The error of
        a_k grows with the dual coefficient c_k, so its variance is modeled as
        ``σ_k = c_k² / max(c²) + _MIN_RELATIVE_ERROR_VARIANCE``. The result is the weighted
        least-squares correction of a to the solver's product ``g · δ``:

            δ_k = a_k + σ_k g_k (g · δ − g · a) / Σ_l σ_l g_l².
        """
        inverse = self.optimum.inverse
        output_direction = safe_divide(
            output_direction, np.abs(output_direction).max(axis=1, keepdims=True)
        )
        transposed_direction = output_direction.swapaxes(1, 2)
        read_exact = self.project_onto(
            test_design.compute_rowwise_outer(output_direction[..., 0].T)
        )
        Z = np.repeat(test_design.to_dense()[:, None], output_direction.shape[1], axis=1)
        read_approximate = self.rhs_terms[0].prepare_inner_products(
            inverse.solve_per_output(Z), per_output=True
        )

        # The approximation is scaled by the slope of the exact products on it. Heuristic: it is
        # also shrunk by a power of that regression's R², which grows with the preconditioner's
        # error. A slope below 1 is mostly due to the coupling between classes, which has less
        # effect on a step's largest class, so its square root is more accurate (measured).
        calibration_slice = slice(None, None, 1 + self.n_perturbations // _CALIBRATION_SAMPLE_SIZE)
        slope, r_squared = _regress_rows_through_origin(
            read_exact(calibration_slice),
            (transposed_direction @ read_approximate(calibration_slice))[:, 0],
        )
        slope = np.maximum(slope, np.sqrt(np.maximum(slope, 0)))
        scale = expand_batch_dims(slope * r_squared ** (3 * inverse.form_relative_error))

        def read_entries(perturbation_indices: RowIndexer) -> Array:
            raw_deltas = read_approximate(perturbation_indices)
            raw_deltas *= scale
            residual = read_exact(perturbation_indices)[:, None] - transposed_direction @ raw_deltas
            squared_coef = self.dual_coef[:, perturbation_indices] ** 2
            variance = (
                safe_divide(squared_coef, squared_coef.max(axis=0)) + _MIN_RELATIVE_ERROR_VARIANCE
            )
            total_variance = output_direction[..., 0] ** 2 @ variance
            correction = output_direction * safe_divide(residual, total_variance[:, None])
            correction *= variance
            raw_deltas += correction
            return raw_deltas

        return PreparedProducts(read_entries, read_exact.solve_error)


def _regress_rows_through_origin(y: Array, x: Array) -> tuple[Array, Array]:
    """Return the slope and R² of each row of `y` on that row of `x`, without an intercept."""
    xy = (x * y).sum(axis=1)
    xx = (x**2).sum(axis=1)
    yy = (y**2).sum(axis=1)
    return safe_divide(xy, xx), safe_divide(xy**2, xx * yy)


class StepProjection:
    """The steps' inner products with `B`, (t, K, p): ``s_test · (c ⊗ z + r) + B · o``.

    Koh and Liang's ``s_test = H⁻¹ B`` takes t solves, and none per perturbation. Calling it with
    perturbation indices returns (t, r), or (t, K, r) if `per_output`.
    """

    def __init__(self, steps: NewtonSteps, B: Array, per_output: bool) -> None:
        solution = steps.solver.solve(B)
        self.s_test = solution.values
        self.solve_error = float(solution.errors.max(initial=0))
        self._readers = [
            term.prepare_inner_products(self.s_test, per_output) for term in steps.rhs_terms
        ]
        self._readers += [term.prepare_inner_products(B, per_output) for term in steps.offset_terms]

    def __call__(self, perturbation_indices: RowIndexer) -> Array:
        read_first_term, *other_readers = self._readers
        products = read_first_term(perturbation_indices)
        for read_term in other_readers:
            products += read_term(perturbation_indices)
        return products
