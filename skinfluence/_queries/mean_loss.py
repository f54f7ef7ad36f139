"""Influence on the mean test loss, at a cost linear in the training plus the test rows.

For few test rows, the influence matrix is summed pairwise. For many, the loss delta under a Newton
step v is expanded to second order, with the Hessian H_test of the mean test loss:

    Δ mean loss ≈ ∇loss · v + ½ vᵀ H_test v

The first term takes one solve. The second is the mean of ``½ (u · v)²`` over random probes u
whose covariance is H_test (Hutchinson, 1989), at one solve each. For least squares with an exact
inverse, the second term is computed without probes and the expansion is exact.
"""

from functools import partial

import numpy as np
from numpy.linalg import eigh

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import LossFunctional
from .._analysis.scan import LazyInfluenceMatrix, scan_influence_by_test_batch
from .._engine.engine import InfluenceEngine
from .._engine.quantities import MeanLossQuantity
from .._influence.approximator import NewtonApproximator, build_default_solver
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.result import TARGET_RELATIVE_ERROR, InfluenceResult, RefinableEstimate
from .._linalg import cost
from .._objective.design_matrix import DesignMatrix
from .._objective.prediction_maps import PredictionMap
from .._utils.arrays import TINY, safe_divide
from .._utils.memory import generate_batches
from .._utils.typing import Array, IndexArray

# Heuristic: the initial and maximum probe counts. Between them, probes are drawn until their noise
# is TARGET_RELATIVE_ERROR / 2.
_INITIAL_PROBE_COUNT = 16
_MAX_PROBES = 512
# A loose tolerance suffices for a probe's solve, since its sampling noise is far larger.
_PROBE_SOLVE_TOL = 0.1
# Up to this many test rows, the pairwise sum costs no more than the initial probes.
_PAIRWISE_TEST_ROW_THRESHOLD = _INITIAL_PROBE_COUNT // 2
# Heuristic: the work for many test rows, in solves: the probes, and refits that measure the error.
_TYPICAL_SOLVE_COUNT = 100


def compute_mean_influence(state: ExplainerState, functional: LossFunctional) -> InfluenceResult:
    """Compute the delta in the mean test loss when each training row is dropped, (n,)."""
    functional.check_values_bounded()
    approximator = state.approximator
    build_estimate = partial(
        estimate_mean_influence_from_steps,
        functional=functional,
        approximator=approximator,
        probe_budget=approximator.budget.random_probe_flops,
    )
    n_solves = (
        1 if functional.is_first_order else min(functional.min_solve_count, _TYPICAL_SOLVE_COUNT)
    )
    result = approximator.estimate_to_tolerance(
        build_estimate, first_order=functional.is_first_order, n_solves=n_solves
    )
    return InfluenceEngine(state).estimate_all(MeanLossQuantity(functional), result)


def estimate_mean_influence_from_steps(
    newton_steps: NewtonSteps,
    functional: LossFunctional,
    approximator: NewtonApproximator,
    probe_budget: float = 0.0,
) -> RefinableEstimate:
    """Estimate the mean test loss delta under each of `newton_steps`, (m,), before refinement.

    The pairwise sum is used if it is cheap, or cheaper than the required probes. Otherwise the
    expansion is used, and the probes' standard error is reported as `extra_relative_error`.
    `probe_budget` is the number of FLOPs available beyond the first `_INITIAL_PROBE_COUNT` probes.
    """
    optimum = newton_steps.optimum
    evaluation_set = functional.evaluation_set
    compute_exact_values = partial(_evaluate_mean_loss_deltas, functional)
    is_squared_error = (
        optimum.objective.is_quadratic and type(functional.prediction_map) is PredictionMap
    )
    has_exact_expansion = is_squared_error and optimum.inverse.is_exact
    cost_per_test_row = _estimate_cost_per_test_row(newton_steps)
    pairwise_threshold = (
        optimum.theta.shape[1] if has_exact_expansion else _PAIRWISE_TEST_ROW_THRESHOLD
    )
    if not newton_steps.is_first_order and evaluation_set.n_samples <= max(
        pairwise_threshold, approximator.budget.pairwise_influence_flops / cost_per_test_row
    ):
        return _sum_pairwise_influence(newton_steps, functional, approximator)

    projection = newton_steps.project_onto(
        evaluation_set.compute_weighted_row_sum(functional.compute_mean_loss_raw_gradient())[None]
    )
    first_order_term = LazyInfluenceMatrix(projection, newton_steps.n_perturbations, 1).to_dense()[
        0
    ]
    if newton_steps.is_first_order:
        return RefinableEstimate(first_order_term, compute_exact_values, projection.solve_error)
    if has_exact_expansion:
        return RefinableEstimate(
            first_order_term + _compute_exact_second_order_term(newton_steps, functional),
            compute_exact_values,
        )

    hutchinson = _HutchinsonEstimator(newton_steps, functional)
    hutchinson.draw_probes(_INITIAL_PROBE_COUNT)
    affordable_probe_count = min(probe_budget / cost_per_test_row, 4 * _MAX_PROBES)
    for is_first_pass in (True, False):
        required_probe_count = hutchinson.estimate_required_probe_count(first_order_term)
        # Heuristic: the pairwise sum costs about four probes per test row, and has no noise.
        if hutchinson.probe_count < required_probe_count and 4 * evaluation_set.n_samples <= min(
            2 * required_probe_count, affordable_probe_count
        ):
            return _sum_pairwise_influence(newton_steps, functional, approximator)
        if is_first_pass:
            hutchinson.draw_probes(
                int(min(required_probe_count, _MAX_PROBES, affordable_probe_count))
                - hutchinson.probe_count
            )

    values = first_order_term + hutchinson.estimate_second_order_term()
    # Express the noise relative to the magnitude that `refine_model_estimate` assumes for an entry.
    typical_squared_values = newton_steps.squared_norm * safe_divide(
        values @ values, newton_steps.squared_norm.sum()
    )
    relative_noise = safe_divide(
        hutchinson.estimate_standard_error(), np.sqrt((values**2 + typical_squared_values) / 2)
    )
    return RefinableEstimate(
        values, compute_exact_values, projection.solve_error, extra_relative_error=relative_noise
    )


def _evaluate_mean_loss_deltas(
    functional: LossFunctional, row_indices: IndexArray, param_deltas: Array
) -> Array:
    return functional.compute_mean_deltas_from_params(param_deltas)


def _estimate_cost_per_test_row(newton_steps: NewtonSteps) -> float:
    """Estimate the FLOPs of one test row's solves and their products with all Newton steps."""
    optimum = newton_steps.optimum
    solve_count = optimum.hessian.solves_per_row if optimum.inverse.is_exact else 1
    return solve_count * (optimum.solve_cost + cost.estimate_iteration_cost(optimum.hessian))


def _sum_pairwise_influence(
    newton_steps: NewtonSteps, functional: LossFunctional, approximator: NewtonApproximator
) -> RefinableEstimate:
    """Compute the influence matrix's weighted mean over the test rows, one batch at a time."""
    total = np.zeros(newton_steps.n_perturbations)
    summarize = partial(
        _compute_weighted_sum_over_test_rows, functional.evaluation_set.normalized_weights
    )
    solve_error = scan_influence_by_test_batch(
        newton_steps,
        functional,
        approximator.executor,
        summarize,
        lambda _, batch_sum: np.add(total, batch_sum, out=total),
    )
    return RefinableEstimate(total, partial(_evaluate_mean_loss_deltas, functional), solve_error)


def _compute_weighted_sum_over_test_rows(
    test_weights: Array, lazy_matrix: LazyInfluenceMatrix
) -> Array:
    return np.concatenate(
        [
            test_weights[lazy_matrix.test_slice] @ block
            for _, block in lazy_matrix.iter_column_blocks()
        ]
    )


class _HutchinsonEstimator:
    """A running Hutchinson estimate of ``½ vᵀ H_test v`` for every Newton step v."""

    def __init__(self, newton_steps: NewtonSteps, functional: LossFunctional) -> None:
        self.evaluation_set = evaluation_set = functional.evaluation_set
        assert evaluation_set.y is not None
        self.newton_steps = newton_steps.with_solver(
            build_default_solver(newton_steps.optimum, _PROBE_SOLVE_TOL)
        )
        raw = evaluation_set.compute_raw_predictions(newton_steps.optimum.theta)
        self.hessian_scale, self.pointwise_hessian = (
            functional.prediction_map.compute_metric_hessian(evaluation_set.y, raw)
        )
        self.rng = np.random.default_rng(0)
        self.probe_count = 0
        self.squared_projection_sums = np.zeros(newton_steps.n_perturbations)

    def draw_probes(self, probe_count: int) -> None:
        """Draw `probe_count` more probes, if it is positive, and accumulate ``(u · v)²``.

        A probe is ``u = Σ_t √w_t ε_t ⊗ z_t`` over the test rows z_t with the normalised weights
        w_t. The covariance of ε_t is that row's pointwise Hessian.
        """
        K, p = self.newton_steps.optimum.theta.shape
        for batch in generate_batches(
            max(probe_count, 0), K * (self.evaluation_set.n_samples + p), max_mib=64
        ):
            noise = self.pointwise_hessian.sample_probe_vectors(
                self.rng, batch.stop - batch.start, K
            )
            probes = self.evaluation_set.compute_weighted_row_sum(
                noise * np.sqrt(self.evaluation_set.normalized_weights)
            )
            products = LazyInfluenceMatrix(
                self.newton_steps.project_onto(probes),
                self.newton_steps.n_perturbations,
                K * len(probes),
            )
            for columns, block in products.iter_column_blocks():
                self.squared_projection_sums[columns] += np.einsum("tr,tr->r", block, block)
            self.probe_count += len(probes)

    def estimate_second_order_term(self) -> Array:
        return self.hessian_scale / 2 * self.squared_projection_sums / self.probe_count

    def estimate_standard_error(self) -> Array:
        """Estimate the standard error of the second-order term, (m,).

        For near-normal projections ``u · v``, it is ``√(2 / probe_count)`` times the term.
        """
        return self.estimate_second_order_term() * (2 / self.probe_count) ** 0.5

    def estimate_required_probe_count(self, first_order_term: Array) -> float:
        """Estimate the probe count for a relative noise of ``TARGET_RELATIVE_ERROR / 2``."""
        second_order_term = self.estimate_second_order_term()
        values = first_order_term + second_order_term
        return float(
            2
            * safe_divide(second_order_term @ second_order_term, values @ values)
            / (TARGET_RELATIVE_ERROR / 2) ** 2
        )


def _compute_exact_second_order_term(
    newton_steps: NewtonSteps, functional: LossFunctional
) -> Array:
    """Compute ``½ vᵀ H_test v`` for the squared error and every Newton step v, (m,).

    With the test rows' weighted Gram matrix ``RᵀR``, (p, p), the term is ``Σ_k ‖R v_k‖² / K``. So
    the p rows of R replace the test rows. R comes from the eigendecomposition of the Gram matrix,
    scaled to a unit diagonal.
    """
    evaluation_set = functional.evaluation_set
    K, p = newton_steps.optimum.theta.shape
    gram = sum(
        evaluation_set.build_design_matrix(batch).compute_weighted_gram(
            evaluation_set.normalized_weights[batch], np.arange(p), np.float64
        )
        for batch in evaluation_set.generate_batches(0)
    )
    scale = np.sqrt(np.diagonal(gram)) + TINY
    eigenvalues, eigenvectors = eigh(gram / scale / scale[:, None])
    gram_root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T * scale
    squared_delta_sums = np.zeros(newton_steps.n_perturbations)
    for batch in generate_batches(p, K * p, max_mib=64):
        root_design = DesignMatrix(gram_root[batch], False)
        for columns, block in LazyInfluenceMatrix(
            newton_steps.compute_prediction_deltas(root_design).read_entries,
            newton_steps.n_perturbations,
            K * root_design.n,
        ).iter_column_blocks():
            squared_delta_sums[columns] += np.einsum("tkr,tkr->r", block, block)
    # The loss is the mean of K squared errors.
    return squared_delta_sums / K
