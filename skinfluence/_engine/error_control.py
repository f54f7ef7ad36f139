"""Decide which perturbations of a `TransformerCorrection` are refitted, and what error remains."""

import numpy as np

from .._influence.refinement.rankings import RankingKind, compute_ranking_scores
from .._influence.refinement.tolerance import (
    ErrorTarget,
    compute_squared_norms,
    refine_to_tolerance,
)
from .._influence.result import MAX_RELATIVE_ERROR, TARGET_RELATIVE_ERROR
from .._utils.arrays import safe_divide
from .._utils.typing import Array
from .correction import TransformerCorrection
from .coverage import measure_remaining_errors, refit_all_if_affordable
from .error_bounds import estimate_missing_derivative_bounds

# All constants in this module are heuristics.
# If the tolerance is out of reach, this many perturbations with the largest entries are refitted.
_LARGEST_ENTRY_REFIT_COUNT = 10
# A group test passes if the norm of its residuals is at most this fraction of the result's.
_GROUP_TEST_RELATIVE_ERROR = 0.02
# For top-k rankings, it passes if no residual exceeds this fraction of the k-th score. A higher
# fraction needs fewer tests, but makes more rows contenders.
_TOP_K_GROUP_TEST_FRACTION = 0.2
# One row's error is assumed to be at most this multiple of the largest residual.
_RESIDUAL_SAFETY_FACTOR = 1.5
# An unknown error in a ranking is bounded by this multiple of its largest magnitude.
_UNKNOWN_ERROR_BOUND_MULTIPLE = 10
# The last error target, which leaves a margin because the error is itself an estimate.
_LAST_TARGET_RELATIVE_ERROR = 3 * MAX_RELATIVE_ERROR / 4
# The relative error that is reported if the budget leaves it unknown.
_UNKNOWN_ERROR = 10.0
# Avoids a division by zero where all entries are zero.
_MIN_REFERENCE_NORM = 1e-100


def refine_correction_to_tolerance(
    values: Array, model_error: float, correction: TransformerCorrection
) -> float:
    """Correct the model effect `values`, (..., m), in place; return their relative error.

    The known discontinuities are refitted first, then the largest predicted errors. A group test
    then covers the other rows. A warning is issued if the error exceeds `MAX_RELATIVE_ERROR`.
    `model_error` is the relative error of the model effect.
    """
    correction.undefined_mask = undefined_mask = np.asarray(np.isnan(values).any(axis=-1))
    for array in (values, correction.effect, correction.error_bounds):
        array[undefined_mask] = 0
    correction.total_estimate = estimates = values + correction.effect
    refit_all_if_affordable(correction)
    correction.measure_discontinuities()
    calibrated_error = _refit_largest_predicted_errors(correction)

    def compute_scores(errors: Array) -> Array:
        tolerance = _GROUP_TEST_RELATIVE_ERROR * _compute_reference_norm(correction)
        return compute_squared_norms(errors / tolerance)

    residual_norm = _compute_norm(measure_remaining_errors(correction, compute_scores, np.add))
    if residual_norm > MAX_RELATIVE_ERROR * _compute_reference_norm(correction):
        order = np.argsort(-compute_squared_norms(estimates) * correction.is_pending, kind="stable")
        largest_indices = order[:_LARGEST_ENTRY_REFIT_COUNT]
        correction.refit_perturbations(largest_indices[correction.is_pending[largest_indices]])

    absolute_error = model_error * _compute_norm(estimates[..., ~correction.is_refitted])
    if correction.is_pending.any():
        # The calibrated error includes the model's, but the residuals do not.
        absolute_error = max(calibrated_error, float(np.hypot(residual_norm, absolute_error)))
    relative_error = min(absolute_error / _compute_reference_norm(correction), _UNKNOWN_ERROR)
    # If `model_error` exceeds the tolerance, it has already caused a warning.
    if relative_error > max(MAX_RELATIVE_ERROR, model_error):
        is_known = relative_error < _UNKNOWN_ERROR
        correction.warn_budget_exceeded(relative_error if is_known else None)
    values[...] = estimates
    values[undefined_mask] = np.nan
    return relative_error


def _compute_norm(values: Array) -> float:
    return float(np.sqrt(compute_squared_norms(values).sum())) if values.size else 0.0


def _compute_reference_norm(correction: TransformerCorrection) -> float:
    """Return the positive norm to which errors are relative."""
    min_norm = max(correction.quantity.min_reference_norm, _MIN_REFERENCE_NORM)
    return max(_compute_norm(correction.total_estimate), min_norm)


def _refit_largest_predicted_errors(correction: TransformerCorrection) -> float:
    """Run `refine_to_tolerance`, and return the norm of the errors that no group test measures.

    Rows with a known discontinuity have another error distribution than the others, so each subset
    is calibrated separately. If a transformer may have unknown discontinuities, one such row can
    distort a sample, so the other rows get only the cheap refits, and their estimate is discarded.
    """
    values = correction.total_estimate.copy()
    sensitivity = correction.sensitivity
    relies_on_sample = not sensitivity.names_with_unknown_discontinuities
    requires_calibration = relies_on_sample and bool(sensitivity.names_without_derivative)
    bounds = correction.error_bounds
    if requires_calibration:
        bounds = bounds + estimate_missing_derivative_bounds(values)
    squared_norms = compute_squared_norms(values)
    predicted_squared_errors = compute_squared_norms(bounds) * correction.is_pending
    # A discontinuity that the budget left unmeasured may change the entries completely.
    is_unmeasured = correction.has_unmeasured_discontinuity
    predicted_squared_errors[is_unmeasured] += squared_norms[is_unmeasured] + squared_norms.mean()

    budget = correction.state.optimum.budget
    cheap_targets = [
        ErrorTarget(0.0, budget.pipeline_flops_beyond_target),
        ErrorTarget(TARGET_RELATIVE_ERROR / 2, budget.pipeline_flops_beyond_target),
        ErrorTarget(
            TARGET_RELATIVE_ERROR, budget.get_pipeline_flops_to_target(correction.refit_cost)
        ),
    ]
    norm_ratio = _compute_reference_norm(correction) / (_compute_norm(values) or np.inf)
    last_target = ErrorTarget(_LAST_TARGET_RELATIVE_ERROR * norm_ratio, correction.max_refit_flops)

    def refine_subset(subset_mask: Array, error_targets: list[ErrorTarget]) -> float:
        relative_error = refine_to_tolerance(
            values,
            correction,
            predicted_squared_errors * subset_mask,
            error_targets,
            budget,
            _LARGEST_ENTRY_REFIT_COUNT if last_target in error_targets else 0,
            requires_calibration,
        )
        return relative_error * _compute_norm(values)

    discontinuity_error = refine_subset(correction.has_discontinuity, [*cheap_targets, last_target])
    if not relies_on_sample:
        refine_subset(~correction.has_discontinuity, cheap_targets)
        return discontinuity_error
    other_error = refine_subset(~correction.has_discontinuity, [*cheap_targets, last_target])
    return float(np.hypot(discontinuity_error, other_error))


def bound_errors_for_top_k(correction: TransformerCorrection, k: int, kind: RankingKind) -> None:
    """Make ``correction.error_bounds``, (t, n), cover the discontinuities too.

    Known discontinuities are refitted. The residuals of a group test bound the error of every other
    row. An error that the budget leaves unknown gets a bound above every score.
    """
    refit_all_if_affordable(correction)
    correction.measure_discontinuities()
    scores = compute_ranking_scores(correction.total_estimate, kind)
    k = min(k, scores.shape[1])
    kth_scores = np.partition(scores, -k, axis=1)[:, -k, None]
    tolerances = _TOP_K_GROUP_TEST_FRACTION * np.maximum(kth_scores, correction.entry_rms)
    residuals = measure_remaining_errors(
        correction,
        lambda errors: safe_divide(np.abs(errors), tolerances).max(axis=0) ** 2,
        np.maximum,
    )
    max_magnitudes = np.abs(correction.total_estimate).max(axis=1, keepdims=True)
    unknown_error_bound = _UNKNOWN_ERROR_BOUND_MULTIPLE * max_magnitudes
    residual_bound = _RESIDUAL_SAFETY_FACTOR * np.abs(residuals).max(axis=1, keepdims=True)
    correction.error_bounds += correction.is_pending * np.where(
        correction.has_unmeasured_discontinuity | np.isinf(residual_bound),
        unknown_error_bound,
        residual_bound,
    )
