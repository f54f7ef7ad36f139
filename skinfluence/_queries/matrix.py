"""The influence matrix, with one row per test row and one column per perturbation."""

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional
from .._analysis.scan import (
    LazyInfluenceMatrix,
    scan_influence_by_test_batch,
    scan_param_deltas_by_batch,
)
from .._engine.engine import InfluenceEngine
from .._engine.quantities import Quantity
from .._influence.approximator import NewtonApproximator
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.result import InfluenceResult, RefinableEstimate, combine_relative_errors
from .._linalg import cost
from .._objective.perturbation import Perturbation
from .._utils.memory import check_array_size, generate_even_slices
from .._utils.typing import Array, IndexArray

# Test rows are refined together in fixed chunks of 512 MiB, so that `verify` can reproduce them.
_MAX_CHUNK_FLOATS = 2**26
# The approximate number of rows that the bias correction and the first refit batch refit.
_MIN_EXPECTED_REFITS = 50


def compute_influence_matrix(
    state: ExplainerState, functional: Functional, output_shape: tuple[int, ...] = ()
) -> InfluenceResult:
    """Compute the functional's delta for every test row and dropped row, (t, *outputs, n)."""
    shape = (functional.evaluation_set.n_samples, *output_shape, state.n_samples)
    check_array_size(shape, "The result", "Use reduce='mean', top_influences or fewer test rows.")
    influence = np.empty(shape)
    chunk_results = [
        _fill_influence_matrix(influence[chunk], state, functional.select_test_rows(chunk))
        for chunk in _split_test_rows_into_chunks(len(influence), influence[0].size)
    ]
    return InfluenceResult(influence, combine_relative_errors(chunk_results))


def compute_influence_columns(
    state: ExplainerState, functional: Functional, row_indices: IndexArray
) -> Array:
    """Compute the columns `row_indices` of the influence matrix, (t, r).

    They are taken from the full matrix if its cost is negligible or at most that of r refits, or
    if the features are not fixed. Otherwise only these columns are solved for.
    """
    optimum = state.optimum
    full_matrix_cost = functional.min_solve_count * (
        optimum.solve_cost + cost.estimate_iteration_cost(optimum.hessian)
    )
    if not (optimum.inverse.is_exact or functional.is_first_order):
        # Without the exact inverse, the full matrix also needs refits of other rows.
        full_matrix_cost = max(full_matrix_cost, _MIN_EXPECTED_REFITS * optimum.refit_cost)
    is_cheap = full_matrix_cost <= max(
        optimum.budget.negligible_flops, len(row_indices) * optimum.refit_cost
    )
    if not is_cheap and InfluenceEngine(state).has_fixed_features(functional.evaluation_set):
        return _compute_columns_from_param_deltas(state, functional, row_indices)
    column_blocks = []
    for chunk in _split_test_rows_into_chunks(functional.evaluation_set.n_samples, state.n_samples):
        influence = np.empty((chunk.stop - chunk.start, state.n_samples))
        _fill_influence_matrix(influence, state, functional.select_test_rows(chunk))
        column_blocks.append(influence[:, row_indices])
    return np.concatenate(column_blocks)


def _compute_columns_from_param_deltas(
    state: ExplainerState, functional: Functional, row_indices: IndexArray
) -> Array:
    """Compute the columns `row_indices`, (t, r), with one solve per dropped row, not test row."""
    approximator = state.approximator
    unique_indices, inverse_indices = np.unique(row_indices, return_inverse=True)

    def build_estimate(steps: NewtonSteps) -> RefinableEstimate:
        values = np.empty((functional.evaluation_set.n_samples, len(unique_indices)))

        def store_batch(batch: slice, param_deltas: Array) -> None:
            values[:, batch] = functional.compute_deltas_from_params(param_deltas)

        solve_error = scan_param_deltas_by_batch(
            steps, unique_indices, approximator.executor, store_batch
        )
        return RefinableEstimate(
            values,
            lambda _, param_deltas: functional.compute_deltas_from_params(param_deltas),
            solve_error,
            perturbation_indices=unique_indices,
        )

    columns = approximator.estimate_for_row_subset(
        build_estimate, first_order=functional.is_first_order
    )
    return columns[:, inverse_indices]


def fill_model_influence_matrix(
    out: Array,
    approximator: NewtonApproximator,
    functional: Functional,
    perturbation: Perturbation | None = None,
) -> InfluenceResult:
    """Write the matrix on fixed features into `out`, (t, ..., m), refined to the tolerance.

    `perturbation` holds m single-row perturbations; by default, each training row is dropped. The
    entries are estimated from Newton steps, and the least accurate columns are replaced by refits.
    """
    # These test rows are zeroed during refinement, so as not to affect it, and then set to NaN.
    unbounded_mask = functional.compute_unbounded_mask()

    def compute_exact_values(perturbation_indices: IndexArray, param_deltas: Array) -> Array:
        values = functional.compute_deltas_from_params(param_deltas)
        values[unbounded_mask] = 0
        return values

    def build_estimate(steps: NewtonSteps) -> RefinableEstimate:
        solve_error = scan_influence_by_test_batch(
            steps,
            functional,
            approximator.executor,
            LazyInfluenceMatrix.to_dense,
            out.__setitem__,
            out[0].size,
        )
        out[unbounded_mask] = 0
        return RefinableEstimate(out, compute_exact_values, solve_error)

    result = approximator.estimate_to_tolerance(
        build_estimate,
        first_order=functional.is_first_order,
        n_solves=functional.min_solve_count,
        perturbation=perturbation,
    )
    out[unbounded_mask] = np.nan
    return result


def _fill_influence_matrix(
    out: Array, state: ExplainerState, functional: Functional
) -> InfluenceResult:
    model_result = fill_model_influence_matrix(out, state.approximator, functional)
    return InfluenceEngine(state).estimate_all(Quantity(functional), model_result)


def _split_test_rows_into_chunks(test_row_count: int, floats_per_row: int) -> list[slice]:
    return generate_even_slices(
        test_row_count, -(-test_row_count * floats_per_row // _MAX_CHUNK_FLOATS)
    )
