"""Queries on few rows skip the full influence matrix, with no loss of accuracy."""

import numpy as np
import pytest
from reference import (
    clone_with_tight_tolerance,
    compute_relative_error,
    compute_row_losses,
    make_logistic_regression,
)
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._queries import matrix


@pytest.mark.parametrize("method", ["newton", "first_order"])
def test_verify_on_few_rows_skips_full_matrix(method, monkeypatch):
    X, y = make_classification(4000, 30, n_informative=8, n_classes=3, random_state=0)
    explainer = InfluenceExplainer(make_logistic_regression(), method=method).fit(
        X[:2000], y[:2000]
    )
    rows = np.array([700, 3, 1999, 3])
    expected = explainer.explain(X[2000:], y[2000:])[:, rows]
    monkeypatch.setattr(matrix, "fill_model_influence_matrix", None)
    result = explainer.verify(X[2000:], y[2000:], rows=rows)
    assert compute_relative_error(result.predicted, expected) < 0.01


def make_many_class_dataset():
    rng = np.random.default_rng(0)
    y = np.arange(241) % 60
    X = 2 * rng.normal(size=(60, 4))[y] + rng.normal(size=(241, 4))
    return X[:240], y[:240], X[240:], y[240:]


def test_verify_with_many_classes_refines_only_requested_rows(monkeypatch):
    X, y, X_test, y_test = make_many_class_dataset()
    explainer = InfluenceExplainer(make_logistic_regression(max_iter=2000)).fit(np.tile(X, 8), y)
    monkeypatch.setattr(matrix, "fill_model_influence_matrix", None)
    assert explainer.verify(np.tile(X_test, 8), y_test, rows=[0, 1]).relative_error < 0.03


def test_over_budget_top_k_with_many_classes_matches_exact_ranking(monkeypatch):
    X, y, X_test, y_test = make_many_class_dataset()
    monkeypatch.setattr(Budget, "conservative_top_k_refit_flops", 0)
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    ranking = explainer.top_influences(X_test, y_test, k=5)
    loss_deltas = explainer.explain_groups(X_test, y_test, np.arange(240))[0]
    assert ranking["position"].tolist() == np.argsort(-np.abs(loss_deltas))[:5].tolist()
    keep_mask = np.arange(240) != ranking["position"].iloc[0]
    full_model, refit = (
        clone_with_tight_tolerance(make_logistic_regression(), X).fit(X[rows], y[rows])
        for rows in (slice(None), keep_mask)
    )
    expected = compute_row_losses(refit, X_test, y_test) - compute_row_losses(
        full_model, X_test, y_test
    )
    assert ranking["change_if_removed"].iloc[0] == pytest.approx(expected[0], rel=0.02)


def test_top_k_warns_when_refit_budget_is_exhausted(monkeypatch):
    X, y, X_test, y_test = make_many_class_dataset()
    monkeypatch.setattr(Budget, "get_top_k_refit_flops", lambda *_: 0)
    with pytest.warns(ConvergenceWarning, match="may belong in a list"):
        InfluenceExplainer(make_logistic_regression()).fit(X, y).top_influences(X_test, y_test)
