"""Compare each explainer call on random pipelines with scikit-learn's refits of the pipeline."""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
from measure import print_header, print_row
from pipeline_calls import (
    COMPARISON_BUILDERS,
    build_additions_comparison,
    build_group_addition_comparison,
)
from pipeline_cases import N_TEST, sample_pipeline_case
from pipeline_truth import ReferenceRefitter
from sklearn import config_context
from sklearn.base import clone
from sweep import ACCURACY_WARNING_PREFIX, is_library_value_error
from threadpoolctl import threadpool_limits

from skinfluence import InfluenceExplainer

SEED, N_CASES = 149, 60
# The maximum relative error of a result over all training rows, by the number of those rows.
TOLERANCE_BY_ROW_COUNT = {150: 0.05, 1000: 0.03}
N_RANDOM_ROWS, N_RANDOM_ROWS_ON_RETRY = 20, 200


@dataclass
class CallOutcome:
    call_name: str
    # "within", "warned error", "silent error", "no reference", "rejected" or "crash".
    status: str
    relative_error: float = np.nan
    has_warning: bool = False
    failure_reason: str = ""


def run_and_record_outcome(call_name, function):
    """Return the result of `function`, or None if it raises, and a preliminary `CallOutcome`.

    The status "within" is provisional until `compare_with_refits` has run.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = function()
        except Exception as error:
            if not is_library_value_error(error):
                traceback.print_exc(-2)
            reason = f"{type(error).__name__}: {error}".split(". ")[0]
            status = "rejected" if is_library_value_error(error) else "crash"
            return None, CallOutcome(call_name, status, failure_reason=reason)
    # An error above the tolerance is silent unless the call issued an accuracy warning.
    has_warning = any(ACCURACY_WARNING_PREFIX in str(warning.message) for warning in caught)
    return result, CallOutcome(call_name, "within", has_warning=has_warning)


def select_weighted_check_rows(comparisons, row_count, random_row_count):
    """Return the indices of the training rows to refit, and their weights in the squared error.

    The six rows with the largest values in each result have weight 1. `random_row_count` of the
    remaining rows are weighted to represent all of the remaining rows.
    """
    squared_norms = [
        np.sum(comparison.actual.reshape(-1, row_count) ** 2, axis=0)
        for comparison in comparisons
        if comparison.is_per_training_row
    ]
    top_indices = np.unique([np.argsort(-norms)[:6] for norms in squared_norms]).astype(int)
    other_indices = np.setdiff1d(np.arange(row_count), top_indices)
    # The rows are already shuffled, so a prefix is a random sample.
    random_indices = other_indices[:random_row_count]
    random_weights = np.full(len(random_indices), len(other_indices) / len(random_indices))
    weights = np.append(np.ones(len(top_indices)), random_weights)
    return np.append(top_indices, random_indices), weights


def compute_comparison_error(comparison, reference, row_indices, weights, other_reference=None):
    """Return the relative error of `comparison.actual` against the refits of `reference`.

    The error is ``sqrt(sum(w (actual - expected)^2) / sum(w expected^2))``, or the largest
    elementwise relative error if `comparison.is_elementwise`. `row_indices` and the `weights` w
    apply only to per-row results. If `other_reference` is given, its refits replace `actual`.
    """

    def compute_expected_change(reference):
        expected = (
            comparison.compute_expected(reference, row_indices)
            if comparison.is_per_training_row
            else comparison.compute_expected(reference)
        )
        return expected - comparison.compute_baseline(reference)

    expected = compute_expected_change(reference)
    actual = (
        comparison.actual[..., row_indices] if comparison.is_per_training_row else comparison.actual
    )
    actual = (
        actual - comparison.compute_baseline(reference)
        if other_reference is None
        else compute_expected_change(other_reference)
    )
    # Heuristic: smaller changes are treated as rounding error.
    rounding_floor = 1e-9 * np.median(reference.baseline_fit.losses[:N_TEST])
    squared_errors = (actual - expected) ** 2
    squared_scales = np.maximum(expected**2, rounding_floor**2 + 1e-30)
    if comparison.is_elementwise:
        return float(np.sqrt(np.max(squared_errors / squared_scales)))
    weights = weights if comparison.is_per_training_row else 1
    return float(np.sqrt(np.sum(weights * squared_errors) / np.sum(weights * squared_scales)))


def evaluate_pipeline_case(case):
    """Run `fit` and every call with default settings, and compare the results with refits.

    Return a `CallOutcome` per applicable call, or an empty list if scikit-learn rejects `case`.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            clone(case.pipeline).fit(*case.train).predict((case.test + case.additions).X)
        except ValueError:
            return []
        explainer = InfluenceExplainer(case.build_estimator(), random_state=0)
    fitted_explainer, fit_outcome = run_and_record_outcome(
        "`fit`", partial(explainer.fit, *case.train, case.sample_weight)
    )
    if fitted_explainer is None:
        return [fit_outcome]
    builders = dict(COMPARISON_BUILDERS)
    if "TargetEncoder" in str(case.pipeline.get_params()):
        # An added row has no cross-fitting fold, so its expected effect is not unique.
        builders = {
            name: builder
            for name, builder in builders.items()
            if builder not in (build_additions_comparison, build_group_addition_comparison)
        }
    results = [
        run_and_record_outcome(name, partial(builder, explainer, case))
        for name, builder in builders.items()
    ]
    completed = [(comparison, outcome) for comparison, outcome in results if comparison]
    best_params = explainer.estimator_.best_params_ if case.outer_wrapper == "search" else {}
    with warnings.catch_warnings(action="ignore"), config_context(skip_parameter_validation=True):
        reference = ReferenceRefitter(case, best_params)
        reversed_reference = ReferenceRefitter(case, best_params, reverse=True)
        compare_with_refits(completed, reference, reversed_reference)
    outcomes = [outcome for comparison, outcome in results if comparison or outcome.failure_reason]
    return [fit_outcome, *outcomes]


def compare_with_refits(comparison_outcome_pairs, reference, reversed_reference):
    """Set `relative_error` and `status` of each outcome in place.

    An error above the tolerance has the status "no reference" if scikit-learn's refit fails, or if
    `reference` and `reversed_reference` differ by more than a third of the tolerance.
    """
    comparisons = [comparison for comparison, _ in comparison_outcome_pairs]
    row_count = reference.row_count
    sample = select_weighted_check_rows(comparisons, row_count, N_RANDOM_ROWS)
    retry_sample = select_weighted_check_rows(comparisons, row_count, N_RANDOM_ROWS_ON_RETRY)
    for comparison, outcome in comparison_outcome_pairs:
        tolerance = comparison.tolerance or TOLERANCE_BY_ROW_COUNT[row_count]
        compute_error = partial(compute_comparison_error, comparison, reference)
        try:
            outcome.relative_error = compute_error(*sample)
            if not outcome.relative_error <= tolerance and not outcome.has_warning:
                # The excess may be sampling error, so repeat with more rows.
                outcome.relative_error = compute_error(*retry_sample)
            if outcome.relative_error <= tolerance:
                continue
            reference_error = compute_error(*sample, reversed_reference)
        except ValueError as error:
            reference_error = np.inf
            outcome.failure_reason = f"scikit-learn's refit: {error}".split(". ")[0]
        if not reference_error <= tolerance / 3:
            outcome.status = "no reference"
        else:
            outcome.status = "warned error" if outcome.has_warning else "silent error"


def print_outcome_summary(outcomes):
    """Print error statistics and status counts per call, and the count of each failure reason."""
    count_columns = "Silent errors", "Warned", "Rejected", "Crashes", "No reference"
    print_header("Call", "Cases", "Median error", "Worst error", "Worst unwarned", *count_columns)
    for call_name in ("`fit`", *COMPARISON_BUILDERS):
        call_outcomes = [outcome for outcome in outcomes if outcome.call_name == call_name]
        status_counts = Counter(outcome.status for outcome in call_outcomes)
        compared = [
            outcome
            for outcome in call_outcomes
            if outcome.status != "no reference" and not np.isnan(outcome.relative_error)
        ]
        errors = [outcome.relative_error for outcome in compared]
        unwarned_errors = [
            outcome.relative_error for outcome in compared if not outcome.has_warning
        ]
        statistics = (
            [np.median(errors), max(errors), max(unwarned_errors, default="")]
            if errors
            else [""] * 3
        )
        print_row(
            call_name,
            len(call_outcomes),
            *statistics,
            status_counts["silent error"],
            sum(outcome.has_warning for outcome in call_outcomes),
            *(status_counts[status] for status in ("rejected", "crash", "no reference")),
        )
    print()
    print_header("Rejection, crash or failed refit", "Calls")
    reasons = Counter(outcome.failure_reason for outcome in outcomes if outcome.failure_reason)
    for reason, count in reasons.most_common():
        print_row(reason, count)


def run_pipeline_sweep(seed=SEED, case_indices=range(N_CASES)):
    outcomes = []
    for case_index in case_indices:
        case = sample_pipeline_case(seed, case_index)
        outcomes += (case_outcomes := evaluate_pipeline_case(case))
        for outcome in case_outcomes:
            if outcome.status != "within":
                print(case_index, case.title, outcome, sep="; ", file=sys.stderr, flush=True)
    print_outcome_summary(outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--fits", type=int, default=N_CASES)
    parser.add_argument("cases", nargs="*", type=int, help="run only the cases with these indices")
    args = parser.parse_args()
    with threadpool_limits(1):
        run_pipeline_sweep(args.seed, args.cases or range(args.fits))
