"""Refit the perturbations with the largest predicted errors, and estimate the remaining error.

A result has some entries for each of m perturbations, each an estimate. For perturbation i:

    N_i   the squared norm of its entries
    E_i   their observed squared error, known only once it is refitted
    Ê_i   their predicted squared error

A refit replaces a perturbation's entries by exact ones, so the result's relative error is

    √(κ Σ Ê_i / Σ N_i),

with the upper sum over the perturbations that are not refitted. The calibration factor κ is the
ratio E / Ê estimated from the refits so far. It starts at 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._budget.budget import Budget
from ..._utils.arrays import TINY
from ..._utils.typing import Array, IndexArray
from ..refit.base import Refitter
from ..refit.deltas import draw_systematic_sample

# The minimum number of perturbations in a refit batch.
MIN_REFIT_BATCH_SIZE = 10
# Heuristic: the calibration sample has as many refits as have a negligible cost, clipped to this
# range, plus a quarter of the batch size, up to _MAX_EXTRA_SAMPLE_SIZE.
_MIN_BASE_SAMPLE_SIZE = 14
_MAX_BASE_SAMPLE_SIZE = 80
_MAX_EXTRA_SAMPLE_SIZE = 30
# At most this many perturbations at the end of a batch provide a second estimate of κ.
_MAX_BATCH_TAIL_SIZE = 20


class ErrorTarget(NamedTuple):
    """A `relative_error` to reach, if the refits cost at most `flop_budget` in total.

    `relative_error=0` requests a refit of every perturbation with a non-zero predicted error.
    """

    relative_error: float
    flop_budget: float


def refine_to_tolerance(
    values: Array,
    refitter: Refitter,
    predicted_squared_errors: Array,
    error_targets: Sequence[ErrorTarget],
    budget: Budget,
    n_largest_entries: int = 0,
    requires_calibration: bool = False,
) -> float:
    """Make entries of `values`, (..., m), exact in place; return the remaining relative error.

    Each iteration refits a batch with the largest `predicted_squared_errors` (Ê), (m,), and a
    sample of the rest, and then re-estimates κ. A perturbation with Ê = 0 is never refitted.

    `error_targets` is ordered from the strictest, and the first target within its budget is used.
    If there is none, a final batch refits the `n_largest_entries` perturbations with the largest
    entries, since users read those first.

    If Ê meets a target before any refit, it is accepted, unless `requires_calibration`. Otherwise
    at least one batch measures it, regardless of the budgets.
    """
    refit_cost = refitter.refit_cost
    squared_norms = compute_squared_norms(values)
    pending_indices = _argsort_by_descending_error(predicted_squared_errors)
    refit_count = 0
    calibration_factor = 1.0
    while True:
        remaining_errors = _compute_remaining_error_curve(
            predicted_squared_errors[pending_indices], calibration_factor, squared_norms.sum()
        )
        batch_size = _select_refit_batch_size(
            remaining_errors, refit_count, refit_cost, error_targets
        )
        if requires_calibration and not refit_count:
            batch_size = batch_size or min(MIN_REFIT_BATCH_SIZE, len(pending_indices))
        if (
            not batch_size
            and n_largest_entries
            and remaining_errors[0] > error_targets[-1].relative_error
        ):
            pending_indices, batch_size = _prioritize_largest_entries(
                pending_indices, squared_norms, n_largest_entries
            )
            n_largest_entries = 0
        if not batch_size:
            return float(remaining_errors[0])

        # The batch is not representative of the remaining perturbations, so these are sampled too.
        batch_indices = pending_indices[:batch_size]
        pending_indices = pending_indices[batch_size:]
        draws = draw_systematic_sample(
            predicted_squared_errors[pending_indices],
            _select_calibration_sample_size(budget, refit_cost, batch_size),
        )
        sample_indices = pending_indices[draws]
        refit_indices = np.concatenate([batch_indices, pending_indices[np.unique(draws)]])
        observed_squared_errors = np.zeros(len(squared_norms))
        for chunk, exact_values in refitter.iter_exact_values(refit_indices):
            errors = exact_values - values[..., chunk]
            observed_squared_errors[chunk] = compute_squared_norms(errors)
            squared_norms[chunk] = compute_squared_norms(exact_values)
            values[..., chunk] = exact_values

        # One batch may at most halve the previous estimate, since its errors can be low by chance.
        min_calibration_factor = calibration_factor / 2 if refit_count else 0.0
        calibration_factor = max(
            _estimate_error_calibration_factor(
                observed_squared_errors, predicted_squared_errors, batch_indices, sample_indices
            ),
            min_calibration_factor,
        )
        pending_indices = np.delete(pending_indices, draws)
        refit_count += len(refit_indices)


def compute_squared_norms(values: Array) -> Array:
    """Sum the squares of `values`, (..., m), over all axes but the last."""
    flat_values = values.reshape(-1, values.shape[-1])
    return np.nan_to_num(np.einsum("tm,tm->m", flat_values, flat_values), posinf=1e300)


def _argsort_by_descending_error(predicted_squared_errors: Array) -> IndexArray:
    """Return the indices of the non-zero `predicted_squared_errors`, largest first."""
    inexact_indices = np.flatnonzero(predicted_squared_errors)
    # Compare to four digits, so that a solver's rounding does not order identical rows.
    log_errors = np.log(predicted_squared_errors[inexact_indices]).round(4)
    return inexact_indices[np.argsort(-log_errors, kind="stable")]


def _compute_remaining_error_curve(
    pending_squared_errors: Array, error_calibration_factor: float, total_squared_norm: float
) -> Array:
    """Compute the relative error after refitting the first 0, 1, ..., all pending perturbations."""
    remaining_squared_errors = np.append(np.cumsum(pending_squared_errors[::-1])[::-1], 0)
    return np.sqrt(
        error_calibration_factor * remaining_squared_errors / (total_squared_norm or TINY)
    )


def _select_refit_batch_size(
    remaining_errors: Array,
    n_refitted: int,
    refit_cost: float,
    error_targets: Sequence[ErrorTarget],
) -> int:
    """Return the size of the next refit batch, or 0 to stop.

    `remaining_errors[j]` is the estimated relative error after j more refits. The first of
    `error_targets` that is already met, or is within its budget, determines the size.
    """
    for target in error_targets:
        n_required = int(np.argmax(remaining_errors <= target.relative_error))
        if not n_required:
            return 0
        is_within_budget = (n_refitted + n_required) * refit_cost <= target.flop_budget
        if target.relative_error == 0:
            # Calibration cannot reduce the number of refits, so they form a single batch.
            if is_within_budget:
                return n_required
        elif not n_refitted:
            # `n_required` is uncalibrated and may be far too high, so only one batch and its sample
            # must fit in the budget.
            if 2 * MIN_REFIT_BATCH_SIZE * refit_cost <= target.flop_budget:
                return MIN_REFIT_BATCH_SIZE
        elif is_within_budget:
            # Errors usually fall faster than predicted, so recalibrate before `n_required` refits.
            return max(MIN_REFIT_BATCH_SIZE, min(2 * n_required // 3, 2 * n_refitted))
    # No target is within its budget. Measure the error once before it is reported as too high.
    return 0 if n_refitted else MIN_REFIT_BATCH_SIZE


def _prioritize_largest_entries(
    pending_indices: IndexArray, squared_norms: Array, n_largest_entries: int
) -> tuple[IndexArray, int]:
    """Move the pending indices among the `n_largest_entries` largest norms to the front.

    Return the reordered indices and the number that were moved.
    """
    is_largest = np.isin(
        pending_indices, np.argsort(-squared_norms, kind="stable")[:n_largest_entries]
    )
    return np.concatenate([pending_indices[is_largest], pending_indices[~is_largest]]), int(
        is_largest.sum()
    )


def _select_calibration_sample_size(
    budget: Budget, refit_cost: float, refit_batch_size: int
) -> int:
    n_negligible_refits = budget.count_negligible_cost_refits(refit_cost)
    base_size = int(np.clip(n_negligible_refits, _MIN_BASE_SAMPLE_SIZE, _MAX_BASE_SAMPLE_SIZE))
    return base_size + min(refit_batch_size // 4, _MAX_EXTRA_SAMPLE_SIZE)


def _estimate_error_calibration_factor(
    observed_squared_errors: Array,
    predicted_squared_errors: Array,
    batch_indices: IndexArray,
    sample_indices: IndexArray,
) -> float:
    """Estimate κ for the pending perturbations in two ways, and return the larger estimate.

    `sample_indices` were drawn in proportion to Ê, with replacement, so the mean of their ratios E
    / Ê estimates ``Σ E / Σ Ê`` (Hansen and Hurwitz). The sample can miss a few large errors, so its
    standard error is added. The second estimate is ``Σ E / Σ Ê`` over the tail of `batch_indices`,
    which most resembles the pending perturbations with the largest Ê.
    """
    sample_factor = 0.0
    if len(sample_indices):
        ratios = observed_squared_errors[sample_indices] / predicted_squared_errors[sample_indices]
        standard_error = ratios.std() / np.sqrt(len(ratios))
        sample_factor = ratios.mean() + standard_error
    tail_indices = batch_indices[-min(len(batch_indices) // 2 + 1, _MAX_BATCH_TAIL_SIZE) :]
    tail_factor = (
        observed_squared_errors[tail_indices].sum() / predicted_squared_errors[tail_indices].sum()
    )
    return float(max(sample_factor, tail_factor))
