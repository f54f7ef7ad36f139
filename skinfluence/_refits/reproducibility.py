"""Check that a refit on all rows reproduces the fitted estimator."""

from copy import deepcopy

import numpy as np

from .._utils.typing import Estimator
from .._utils.warning_filters import suppress_warnings, warn_at_user_call
from .edits import NO_EDIT
from .predictions import get_default_method, predict_table
from .state import RefitProblem, RefitState
from .template import RefitTemplate

# Fits that differ by less are equal, up to the rounding of parallel sums in float32.
MAX_ROUNDING_DISCREPANCY = 1e-5
# A frozen model may differ by this much from its refit, as under the default method.
_MAX_FROZEN_DISCREPANCY = 0.01
# Heuristic: a discrepancy within this multiple of that between two seeds is due to the seed.
_SEED_DISCREPANCY_MULTIPLE = 2
_MAX_COMPARED_ROWS = 500


def check_reproducibility(state: RefitState, seed: int) -> None:
    """Raise ValueError if refits are not deterministic, or a frozen model had other data.

    A frozen model that differs from its refit only because its seed is unknown gets a warning.
    """
    problem = state.problem
    template = problem.template
    discrepancy = measure_discrepancy(state, template.fitted_estimator)
    if discrepancy <= MAX_ROUNDING_DISCREPANCY:
        return
    repeat_discrepancy = measure_discrepancy(state, _fit_on_all_rows(problem))
    if not repeat_discrepancy <= MAX_ROUNDING_DISCREPANCY:
        raise ValueError(
            f"Two fits of estimator on the same rows with the same seeds differ by "
            f"{repeat_discrepancy:.2g} of their predictions' spread, which would be mistaken for "
            "influence. Make the fit deterministic: draw random numbers only from a random_state "
            "parameter, and disable nondeterministic parallelism."
        )
    if not template.is_prefit or discrepancy <= _MAX_FROZEN_DISCREPANCY:
        return
    fitted, y = template.fitted_estimator, problem.training_set.y
    reseeded_template = RefitTemplate.from_fitted(fitted, fitted, y, seed + 1)
    seed_discrepancy = measure_discrepancy(
        state, _fit_on_all_rows(RefitProblem(reseeded_template, problem.training_set))
    )
    message = (
        f"A refit of the frozen model on this data differs from it by {discrepancy:.1%} of its "
        "predictions' spread."
    )
    if not discrepancy <= _SEED_DISCREPANCY_MULTIPLE * seed_discrepancy:
        raise ValueError(
            f"{message} Pass exactly the X, y and sample_weight that it was fitted on, and wrap "
            "each step that was fitted on other data in FrozenEstimator. Or remove "
            "FrozenEstimator, so that the model is refitted."
        )
    warn_at_user_call(
        f"{message} Its seed is unknown, so results describe a refit with another seed. Fit the "
        "model with an integer random_state, or pass it without FrozenEstimator.",
        UserWarning,
    )


def measure_discrepancy(state: RefitState, model: Estimator) -> float:
    """Compare the predictions of `model` with the baseline's, on a sample of the training rows.

    The result is the root mean square difference over the baseline's standard deviation.
    """
    problem = state.problem
    all_indices = np.arange(problem.n_samples)
    sample_indices = all_indices[:: -(-problem.n_samples // _MAX_COMPARED_ROWS)]
    method = get_default_method(state.baseline, problem.encoding)
    with suppress_warnings():
        expected, actual = (
            predict_table(
                fitted,
                deepcopy(problem.training_set.select_inputs(sample_indices, all_indices)),
                method,
                problem.encoding,
            )
            for fitted in (state.baseline, model)
        )
    if actual.shape != expected.shape:
        return np.inf
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if is_equal.all():
        return 0.0
    scale = np.std(expected) or np.abs(expected).max() or 1.0
    return float(np.sqrt(np.mean((actual - expected) ** 2)) / scale)


def _fit_on_all_rows(problem: RefitProblem) -> Estimator:
    return problem.template.restore_wrappers(problem.fit_edited(NO_EDIT).estimator)
