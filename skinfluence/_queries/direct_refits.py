"""Direct refits for a few single-row perturbations, which are cheaper than an estimate.

An estimate needs every row's leverage, and a sample of refits to measure its error.
"""

from .._influence.approximator import NewtonApproximator
from .._influence.refit.model import refit_model
from .._objective.perturbation import Perturbation
from .._utils.typing import Array

# Measured: at twice this count, an estimate can be cheaper than the refits.
_MAX_DIRECT_REFITS = 8


def should_refit_directly(approximator: NewtonApproximator, perturbation_count: int) -> bool:
    """Return True if `perturbation_count` perturbations should be refitted, not estimated."""
    # Only Newton steps use the user's solver, and for a quadratic objective they are already exact.
    needs_steps = approximator.solver is not None or approximator.optimum.objective.is_quadratic
    return perturbation_count <= _MAX_DIRECT_REFITS and not needs_steps


def compute_direct_refit_deltas(
    approximator: NewtonApproximator, perturbation: Perturbation
) -> Array:
    """Compute each refit's parameter delta, (m, K, p); the last iterate's if it has no optimum."""
    with approximator.executor.show_task_progress("Refits", len(perturbation)):
        return refit_model(approximator.optimum, perturbation, on_failure="keep")
