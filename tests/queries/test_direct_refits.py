"""A few single-row perturbations are refitted directly, and agree with the other paths."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import load_dataset, make_logistic_regression

from skinfluence import InfluenceExplainer
from skinfluence._influence.approximator import NewtonApproximator

X, y, X_test, y_test = load_dataset("wine-scaled")
ROWS = np.array([7, 2, 7, 30])


@pytest.fixture
def explainer():
    return InfluenceExplainer(make_logistic_regression()).fit(X, y)


def test_few_perturbations_are_refitted_without_newton_steps(explainer, monkeypatch):
    monkeypatch.delattr(NewtonApproximator, "_build_newton_steps")
    expected = explainer.explain_params(groups=[[row] for row in ROWS])
    assert_allclose(explainer.explain_params(ROWS).coef, expected.coef, atol=1e-6)
    addition_args = X_test, y_test, X_test[:3], y_test[:3]
    expected = explainer.explain_additions(*addition_args, groups=[[0], [1], [2]])
    assert_allclose(explainer.explain_additions(*addition_args), expected, atol=1e-6)


def test_direct_relabel_refits_match_newton_estimates(explainer):
    rows = np.arange(40)
    labels = (y[rows] + 1) % 3
    estimated = explainer.explain_relabel(X_test, y_test, rows, labels)[:, :4]
    refitted = explainer.explain_relabel(X_test, y_test, rows[:4], labels[:4])
    assert np.linalg.norm(refitted - estimated) < 0.03 * np.linalg.norm(refitted)
