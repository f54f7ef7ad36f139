"""Results over many perturbations: a refinable estimate, and final values with their error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._utils.arrays import safe_divide
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, IndexArray
from .estimates.newton_steps import NewtonSteps
from .refinement.tolerance import ErrorTarget, compute_squared_norms, refine_to_tolerance
from .refit.deltas import ModelRefitter, RefitPurpose

# The documented tolerance on a result's relative error, and the target of the refinement.
MAX_RELATIVE_ERROR = 0.03
TARGET_RELATIVE_ERROR = MAX_RELATIVE_ERROR / 2


class InfluenceResult(NamedTuple):
    values: Array
    # The estimated relative error of `values`, in the Frobenius norm.
    relative_error: float


@dataclass(frozen=True, eq=False)
class RefinableEstimate:
    """Values estimated from the steps, with one perturbation per index of the last axis."""

    values: Array
    # Maps r perturbation indices and their refitted deltas, (r, K, p), to exact values, (..., r).
    compute_exact_values: Callable[[IndexArray, Array], Array]
    # The largest relative error of the solves that produced `values`.
    solve_error: float = 0.0
    # Added to each perturbation's predicted relative error.
    extra_relative_error: Array | float = 0.0
    # The perturbations that `values` covers; None for all.
    perturbation_indices: IndexArray | None = None

    def refine_in_place(
        self,
        steps: NewtonSteps,
        error_targets: Sequence[ErrorTarget],
        executor: ParallelExecutor,
        purpose: RefitPurpose,
        n_largest_entries: int,
    ) -> float:
        """Overwrite entries of `values` with refitted ones; return the remaining relative error.

        `purpose` sets each refit's tolerance. See `refine_to_tolerance` for the other parameters.
        """
        covered_indices = (
            np.arange(steps.n_perturbations)
            if self.perturbation_indices is None
            else self.perturbation_indices
        )
        relative_errors = (
            steps.predicted_relative_error[covered_indices] + self.extra_relative_error
        )
        if not relative_errors.any():
            return 0.0
        predicted_squared_errors = _predict_squared_errors(
            steps.squared_norm[covered_indices], compute_squared_norms(self.values), relative_errors
        )
        refitter = ModelRefitter(
            steps, self.compute_exact_values, purpose, executor, covered_indices
        )
        return refine_to_tolerance(
            self.values,
            refitter,
            predicted_squared_errors,
            error_targets,
            steps.optimum.budget,
            n_largest_entries,
        )


def _predict_squared_errors(
    squared_step_norms: Array, squared_norms: Array, predicted_relative_errors: Array
) -> Array:
    """Predict each perturbation's squared error, ``Ê = e² (N + N_typical) / 2``, (m,).

    e is the predicted relative error. A step can be wrong where its entries happen to be zero, so
    their squared norm N is averaged with N_typical, which is proportional to the step's squared
    H-norm.
    """
    if not squared_norms.any():
        return squared_step_norms * predicted_relative_errors**2
    entry_to_step_ratio = safe_divide(
        squared_norms.sum(), squared_step_norms[predicted_relative_errors > 0].sum()
    )
    typical_squared_norms = squared_step_norms * entry_to_step_ratio
    return (squared_norms + typical_squared_norms) / 2 * predicted_relative_errors**2


def combine_relative_errors(partial_results: Sequence[InfluenceResult]) -> float:
    """Return ``√(Σ e² ‖values‖² / Σ ‖values‖²)`` over partial results with relative errors e."""
    relative_errors = np.array([result.relative_error for result in partial_results])
    if len(partial_results) == 1:
        return float(relative_errors[0])
    squared_norms = np.array(
        [compute_squared_norms(np.nan_to_num(result.values)).sum() for result in partial_results]
    )
    return float(np.sqrt(relative_errors**2 @ squared_norms / (squared_norms.sum() or 1)))
