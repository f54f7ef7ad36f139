"""Helpers that compare the explainer's results with scikit-learn refits of the whole pipeline."""

import numpy as np
import pandas as pd
from pipelines import (
    clone_pipeline_with_tight_tolerance,
    compute_expected_changes,
    compute_pipeline_losses,
)
from reference import compute_refit_changes, compute_relative_error, select_check_rows

from skinfluence import InfluenceExplainer

PER_ROW_TOLERANCE = 0.03
EXACT_TOLERANCE = 1e-5


def check_removal_influence(
    pipeline,
    X,
    y,
    X_test,
    y_test,
    edge_case_rows=(0,),
    explainer=None,
    group_tolerance=EXACT_TOLERANCE,
):
    """Assert that the influence of single rows and of two groups matches scikit-learn refits.

    `edge_case_rows` are compared separately, so that rows with larger scores cannot mask their
    error. Return the explainer.
    """
    explainer = explainer or InfluenceExplainer(pipeline).fit(X, y)
    scores = explainer.explain(X_test, y_test)
    check_rows = np.setdiff1d(select_check_rows(scores, 4), edge_case_rows)
    groups = [np.union1d(edge_case_rows, np.arange(0, len(y), 7)), np.arange(40, 50)]
    expected = compute_expected_changes(
        pipeline, X, y, X_test, y_test, [*check_rows, *edge_case_rows, *groups]
    )
    expected_rows, expected_edge_cases, expected_groups = np.split(
        expected, [len(check_rows), -2], axis=1
    )

    assert compute_relative_error(scores[:, check_rows], expected_rows) < PER_ROW_TOLERANCE
    assert (
        compute_relative_error(scores[:, list(edge_case_rows)], expected_edge_cases)
        < PER_ROW_TOLERANCE
    )
    actual_groups = explainer.explain_groups(X_test, y_test, groups)
    assert compute_relative_error(actual_groups[:, 0], expected_groups[:, 0]) < group_tolerance
    assert compute_relative_error(actual_groups[:, 1], expected_groups[:, 1]) < group_tolerance
    return explainer


def compute_perturbed_loss_changes(pipeline, X, y, X_test, y_test, perturbed_sets):
    return compute_refit_changes(
        clone_pipeline_with_tight_tolerance(pipeline),
        (X, y),
        perturbed_sets,
        lambda fitted: compute_pipeline_losses(fitted, X_test, y_test),
    )


def iter_datasets_with_added_rows(X, y, X_new, y_new, groups):
    for group in map(np.atleast_1d, groups):
        if hasattr(X, "iloc"):
            yield pd.concat([X, X_new.iloc[group]]), np.append(y, y_new[group])
        else:
            yield np.concatenate([X, X_new[group]]), np.append(y, y_new[group])
