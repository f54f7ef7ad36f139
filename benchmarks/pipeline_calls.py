"""The explainer calls of the pipeline sweep, and their expected results from refits.

Each builder makes its call and returns a `RefitComparison`. The refits are deferred, because the
rows to refit are selected from the results of all calls.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pipeline_cases import N_ADDITIONS, N_TEST
from sklearn.base import is_classifier

TOP_K_TOLERANCE, EXACT_TOLERANCE, N_TOP_K_TEST_ROWS = 0.02, 1e-4, 2
GROUPS = [np.arange(10), np.arange(20, 23)]


@dataclass
class RefitComparison:
    actual: np.ndarray
    # Maps a `ReferenceRefitter`, and row indices if `is_per_training_row`, to the expected result.
    compute_expected: Callable
    # The maximum relative error. None selects `pipeline_sweep.TOLERANCE_BY_ROW_COUNT`.
    tolerance: float | None = None
    # Whether the last axis of `actual` indexes the training rows.
    is_per_training_row: bool = False
    # Whether `tolerance` applies to each element rather than to the L2 norm.
    is_elementwise: bool = False
    # Maps a `ReferenceRefitter` to the value to subtract, for results that are not differences.
    compute_baseline: Callable = lambda reference: 0


def stack_refit_changes(reference, refit_results, get_value=lambda result: result.losses[:N_TEST]):
    """Stack the change in `get_value` from the baseline fit to each refit along a last axis."""
    return np.stack(
        [get_value(result) - get_value(reference.baseline_fit) for result in refit_results], axis=-1
    )


def build_per_row_comparison(actual, get_value):
    return RefitComparison(
        actual,
        lambda reference, row_indices: stack_refit_changes(
            reference, reference.refit_without_each_row(row_indices), get_value
        ),
        is_per_training_row=True,
    )


def build_explain_comparison(explainer, case):
    return build_per_row_comparison(
        explainer.explain(*case.test), lambda result: result.losses[:N_TEST]
    )


def build_mean_influence_comparison(explainer, case):
    actual = explainer.explain(*case.test, reduce="mean")
    return build_per_row_comparison(actual, lambda result: result.losses[:N_TEST].mean())


def build_prediction_comparison(explainer, case):
    actual = np.moveaxis(explainer.explain_prediction(case.test.X), 1, -1)
    return build_per_row_comparison(actual, lambda result: result.outputs[:N_TEST])


def build_self_influence_comparison(explainer, case):
    return RefitComparison(
        explainer.self_influence(),
        lambda reference, row_indices: reference.compute_self_influence(row_indices),
        is_per_training_row=True,
    )


def build_metric_comparison(explainer, case):
    actual = explainer.explain_metric(case.test.X, np.std)
    return build_per_row_comparison(actual, lambda result: np.std(result.outputs[:N_TEST]))


def build_top_influences_comparison(explainer, case):
    """Compare each value that `top_influences` lists with the refit without that row."""
    table = explainer.top_influences(*case.test[:N_TOP_K_TEST_ROWS], k=4)
    top_k_indices = table.position.to_numpy().reshape(N_TOP_K_TEST_ROWS, -1)

    def compute_expected(reference):
        return np.array(
            [
                stack_refit_changes(reference, reference.refit_without_each_row(row_indices))[
                    test_index
                ]
                for test_index, row_indices in enumerate(top_k_indices)
            ]
        )

    return RefitComparison(
        table.change_if_removed.to_numpy().reshape(top_k_indices.shape),
        compute_expected,
        TOP_K_TOLERANCE,
        is_elementwise=True,
    )


def build_additions_comparison(explainer, case):
    actual = explainer.explain_additions(*case.test, *case.additions)
    return RefitComparison(
        actual,
        lambda reference: stack_refit_changes(
            reference,
            [reference.refit_with_added_rows([row_index]) for row_index in range(N_ADDITIONS)],
        ),
    )


def build_relabel_comparison(explainer, case):
    y, row_indices = case.train.y, np.arange(4)
    new_labels = np.array([y[y != y[row_index]][-1 - row_index] for row_index in row_indices])
    actual = explainer.explain_relabel(*case.test, row_indices, new_labels)
    return RefitComparison(
        actual,
        lambda reference: stack_refit_changes(
            reference, map(reference.refit_with_relabeled_row, row_indices, new_labels)
        ),
    )


def build_groups_comparison(explainer, case):
    actual = explainer.explain_groups(*case.test, GROUPS)
    return RefitComparison(
        actual,
        lambda reference: stack_refit_changes(reference, map(reference.refit_without_rows, GROUPS)),
        EXACT_TOLERANCE,
    )


def build_group_addition_comparison(explainer, case):
    row_indices = np.arange(N_ADDITIONS)
    actual = explainer.explain_additions(*case.test, *case.additions, groups=[row_indices])
    return RefitComparison(
        actual,
        lambda reference: stack_refit_changes(
            reference, [reference.refit_with_added_rows(row_indices)]
        ),
        EXACT_TOLERANCE,
    )


def build_verify_comparison(explainer, case):
    actual = explainer.verify(*case.test, rows=range(4)).actual
    return RefitComparison(
        actual,
        lambda reference: stack_refit_changes(
            reference, reference.refit_without_each_row(range(4))
        ),
        EXACT_TOLERANCE,
    )


def build_smallest_flip_comparison(explainer, case):
    """Check that `smallest_flip`'s rows flip the test prediction with the smallest margin.

    The actual value is 1, and the expected value is 1 if the refit's class changes, else 0. Return
    None for a regressor, or if no rows were found.
    """
    if not is_classifier(case.pipeline):
        return None
    scores = explainer.decision_function(case.test.X)
    margins = np.abs(scores) if scores.ndim == 1 else np.diff(np.sort(scores))[:, -1]
    test_index = margins.argmin()
    flip = explainer.smallest_flip(case.test[[test_index]].X)

    def compute_expected(reference):
        refit_class = reference.refit_without_rows(flip.rows).predictions[test_index]
        return np.array([1.0 * (refit_class != reference.baseline_fit.predictions[test_index])])

    return (
        RefitComparison(np.ones(1), compute_expected, EXACT_TOLERANCE)
        if flip.found and len(flip.rows)
        else None
    )


def build_refit_without_comparison(explainer, case):
    """Compare the refitted model's outputs, relative to their change from the baseline fit."""
    model = explainer.refit_without(GROUPS[0])
    method_name = "decision_function" if is_classifier(case.pipeline) else "predict"
    actual = getattr(model, method_name)(case.test.X)

    def compute_expected(reference):
        return reference.refit_without_rows(GROUPS[0]).outputs[:N_TEST]

    return RefitComparison(
        actual,
        compute_expected,
        EXACT_TOLERANCE,
        compute_baseline=lambda reference: reference.baseline_fit.outputs[:N_TEST],
    )


COMPARISON_BUILDERS = {
    "`explain`": build_explain_comparison,
    '`explain(reduce="mean")`': build_mean_influence_comparison,
    "`explain_prediction`": build_prediction_comparison,
    "`self_influence`": build_self_influence_comparison,
    "`explain_metric`": build_metric_comparison,
    "`explain_additions`": build_additions_comparison,
    "`explain_relabel`": build_relabel_comparison,
    "`top_influences`": build_top_influences_comparison,
    "`explain_groups`": build_groups_comparison,
    "`explain_additions(groups=)`": build_group_addition_comparison,
    "`verify`": build_verify_comparison,
    "`smallest_flip`": build_smallest_flip_comparison,
    "`refit_without`": build_refit_without_comparison,
}
