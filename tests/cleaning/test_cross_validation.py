"""Cleaning's cross-validation keeps each group out of the fit that predicts its rows."""

import numpy as np
import pytest
from sklearn.datasets import make_regression
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsRegressor

from skinfluence import CleanedModel

GROUP_COUNT = 100
GROUPS = np.repeat(np.arange(GROUP_COUNT), 5)
IS_WRONG = GROUPS % 10 == 0


def make_grouped_rows(group_centers, rng):
    """Return near-duplicate rows per group, from which a model can memorize the group's label."""
    return group_centers[GROUPS] + 1e-4 * rng.normal(size=(len(GROUPS), group_centers.shape[1]))


@pytest.mark.filterwarnings("ignore:The model barely predicts")
def test_mislabeled_groups_are_flagged():
    rng = np.random.default_rng(0)
    true_labels = rng.integers(2, size=GROUP_COUNT)
    X = make_grouped_rows(6 * true_labels[:, None] + rng.normal(size=(GROUP_COUNT, 6)), rng)
    model = CleanedModel(ExtraTreesClassifier(10, random_state=0), strategy="drop")
    issues = model.fit(X, true_labels[GROUPS] ^ IS_WRONG, groups=GROUPS).issues_.sort_index()
    assert f1_score(IS_WRONG, issues["is_issue"]) > 0.8


def test_groups_with_shifted_targets_are_flagged():
    rng = np.random.default_rng(0)
    X = make_grouped_rows(rng.uniform(size=(GROUP_COUNT, 1)), rng)
    y = X[:, 0] + 0.1 * rng.normal(size=len(X)) + 10 * (GROUPS == 0)
    model = CleanedModel(KNeighborsRegressor(1), strategy="drop")
    issues = model.fit(X, y, groups=GROUPS).issues_.sort_index()
    assert issues["is_issue"][GROUPS == 0].all()
    assert issues["is_issue"][GROUPS != 0].mean() < 0.05


@pytest.mark.parametrize("error_count", [1, 3, 8])
def test_gross_target_errors_are_flagged_without_their_neighbours(error_count):
    X, y = make_regression(200, 4, noise=5, random_state=0)
    y[:error_count] += 3000
    issues = CleanedModel(KNeighborsRegressor(), strategy="drop").fit(X, y).issues_
    assert sorted(issues.query("is_issue")["position"]) == list(range(error_count))
