"""The `p_value` of `top_groups`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import kstest
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.tree import DecisionTreeRegressor

from skinfluence import InfluenceExplainer


def make_imbalanced_problem(seed):
    X, y = make_classification(900, 8, weights=[0.85], flip_y=0.1, random_state=seed)
    explainer = InfluenceExplainer(LogisticRegression(class_weight="balanced"))
    return explainer.fit(X[:400], y[:400]), X[400:], y[400:]


@pytest.mark.parametrize("sizes", [[40], [1, 2, 3], [5, 7, 9], [100, 130, 155]])
def test_p_values_of_random_groups_are_uniform(sizes):
    """Groups in one call share their draws, so each data set contributes only a few."""
    p_values = []
    for seed in range(25):
        explainer, X_test, y_test = make_imbalanced_problem(seed)
        rng = np.random.default_rng(seed)
        groups = [rng.choice(400, size, replace=False) for size in np.resize(sizes, 6)]
        p_values += list(explainer.top_groups(X_test, y_test, groups, n_random=39)["p_value"])
    # Subtracting a uniform step makes the discrete p-values continuous.
    steps = np.random.default_rng(0).uniform(0, 1 / 40, len(p_values))
    assert kstest(p_values - steps, "uniform").pvalue > 0.01
    assert np.mean(np.array(p_values) <= 0.05) < 0.1


@pytest.mark.parametrize("method", ["auto", "refit"])
def test_corrupted_group_has_smallest_p_value(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = X.sum(axis=1) + rng.normal(size=400)
    source = np.arange(300) % 6
    y[:300][source == 4] += 5
    explainer = InfluenceExplainer(Ridge(), method=method).fit(X[:300], y[:300])
    table = explainer.top_groups(X[300:], y[300:], source)
    assert table["p_value"][4] == 0.01
    assert table["p_value"].drop(4).min() > 0.5


def test_p_values_are_deterministic_and_optional():
    groups = np.arange(400) % 4
    tables = [e.top_groups(X, y, groups) for e, X, y in map(make_imbalanced_problem, [0, 0])]
    assert tables[0].equals(tables[1])
    explainer, X_test, y_test = make_imbalanced_problem(0)
    assert explainer.top_groups(X_test, y_test, groups, n_random=0).equals(
        tables[0].drop(columns="p_value")
    )
    with pytest.raises(ValueError, match="n_random"):
        explainer.top_groups(X_test, y_test, groups, n_random=-1)


def test_group_without_effect_has_p_value_of_one():
    X = np.tile([[0.0], [1.0]], (30, 1))
    explainer = InfluenceExplainer(DecisionTreeRegressor(), method="refit").fit(X, X[:, 0])
    assert_array_equal(explainer.top_groups(X, X[:, 0], [[0, 1], []], n_random=9)["p_value"], 1)


def test_rows_of_zero_weight_do_not_count_towards_size():
    X, y = make_classification(500, 5, random_state=0)
    weights = np.arange(300) >= 100
    weighted = InfluenceExplainer(LogisticRegression()).fit(X[:300], y[:300], 1.0 * weights)
    table = weighted.top_groups(X[300:], y[300:], [np.arange(100, 110), np.arange(110)])
    assert table["p_value"][0] == table["p_value"][1]


@pytest.mark.parametrize("method", ["auto", "refit"])
def test_random_groups_tolerate_rare_class_and_rare_category(method):
    rng = np.random.default_rng(0)
    X, y = rng.integers(4, size=(60, 2)), rng.integers(2, size=60)
    X[0, 0], y[1] = 9, 2
    model = make_pipeline(OrdinalEncoder(), LogisticRegression())
    explainer = InfluenceExplainer(model, method=method).fit(X, y)
    table = explainer.top_groups(X[:20], y[:20], [np.arange(30, 60)], n_random=19)
    assert 0 < table["p_value"][0] <= 1
