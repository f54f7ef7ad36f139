"""Influence for every pipeline case, against scikit-learn refits of the whole pipeline."""

from functools import cache

import numpy as np
import pytest
from pipelines import PIPELINE_CASES, compute_expected_changes, load_pipeline_dataset
from reference import compute_relative_error, select_check_rows
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler

from skinfluence import InfluenceExplainer


@cache
def fit_case_explainer(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, X_test, y_test = load_pipeline_dataset(dataset_name)
    return InfluenceExplainer(pipeline).fit(X, y), (pipeline, X, y, X_test, y_test)


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINE_CASES)
def test_row_top_k_and_group_influence_match_sklearn_refits(name):
    explainer, problem = fit_case_explainer(name)
    test_data = problem[-2:]
    scores = explainer.explain(*test_data)
    top = explainer.top_influences(test_data[0][:1], test_data[1][:1], k=3)
    check_rows = np.union1d(select_check_rows(scores, 5), top["position"])
    groups = [np.arange(0, 150, 7), np.arange(40, 50)]
    expected = compute_expected_changes(*problem, [*check_rows, *groups])
    expected_rows, expected_groups = expected[:, :-2], expected[:, -2:]

    assert compute_relative_error(scores[:, check_rows], expected_rows) < 0.03
    expected_top = expected_rows[0, np.searchsorted(check_rows, top["position"])]
    assert top["change_if_removed"].to_numpy() == pytest.approx(expected_top, rel=0.02)
    assert (
        compute_relative_error(explainer.explain_groups(*test_data, groups), expected_groups) < 1e-4
    )


def test_spline_influence_is_invariant_to_scaler_with_tied_extremes():
    X, y, X_test, y_test = load_pipeline_dataset("diabetes")
    X, X_test = (np.clip(features[:, [2, 3, 8]], -0.03, 0.03) for features in (X, X_test))
    unscaled_scores, scaled_scores = (
        InfluenceExplainer(
            make_pipeline(*scalers, SplineTransformer(), Ridge()), method="first_order"
        )
        .fit(X, y)
        .explain(X_test, y_test)
        for scalers in ([], [StandardScaler()])
    )
    assert compute_relative_error(scaled_scores, unscaled_scores) < 1e-3
