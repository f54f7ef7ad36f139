"""The mean loss expansion and top-k candidate selection, without refits that could mask bugs."""

import numpy as np
import pytest
from reference import (
    compute_refit_loss_changes,
    compute_relative_error,
    make_binary_dataset,
    make_logistic_regression,
)
from sklearn.linear_model import Ridge

from skinfluence import InfluenceExplainer
from skinfluence._analysis.scan import LazyInfluenceMatrix
from skinfluence._budget.budget import Budget
from skinfluence._engine.candidates import find_top_k_candidates
from skinfluence._queries import mean_loss


@pytest.mark.parametrize(
    ("model", "tolerance"), [(Ridge(), 1e-8), (make_logistic_regression(), 0.2)], ids=repr
)
def test_mean_loss_expansion_includes_second_order_term(model, tolerance, monkeypatch):
    monkeypatch.setattr(Budget, "negligible_flops", 0.0)
    X, y = make_binary_dataset(600, 5)
    explainer = InfluenceExplainer(model).fit(X, y)
    approximator = explainer._state.approximator
    # On the training rows themselves, the second-order term is most of the loss delta.
    # Random probes estimate it to about 10%, unless the loss is quadratic.
    estimate = mean_loss.estimate_mean_influence_from_steps(
        approximator.get_leave_one_out_steps(approximator.optimum, False),
        explainer._build_loss_functional(X, y),
        approximator,
        probe_budget=np.inf,
    )
    expected = compute_refit_loss_changes(model, X, y, X, y, range(30)).mean(axis=0)
    assert compute_relative_error(estimate.values[:30], expected) < tolerance


def test_streaming_top_k_keeps_largest_entries_across_blocks():
    X, y = make_binary_dataset(3000, 2)
    approximator = InfluenceExplainer(Ridge()).fit(X, y)._state.approximator
    values = np.random.default_rng(0).normal(size=(8, 3000))
    steps = approximator.get_leave_one_out_steps(approximator.optimum, False)
    # A large floats_per_column forces many small blocks.
    lazy_matrix = LazyInfluenceMatrix(lambda rows: values[:, rows], 3000, 10_000)
    candidates = find_top_k_candidates(
        steps, steps.predicted_relative_error, 5, "both", lazy_matrix
    )
    np.testing.assert_array_equal(candidates.row_indices, np.argsort(-np.abs(values))[:, :5])


def test_candidate_bounds_cover_magnitude_and_direction_errors():
    X, y = make_binary_dataset(200, 2)
    approximator = InfluenceExplainer(Ridge()).fit(X, y)._state.approximator
    steps, rng = (
        approximator.get_leave_one_out_steps(approximator.optimum, False),
        np.random.default_rng(0),
    )
    step_norms, relative_errors = np.sqrt(steps.squared_norm), rng.uniform(0, 0.1, 200)
    # Every value has a magnitude of 3 per unit of its step's H-norm.
    values = 3 * step_norms * rng.choice([-1, 1], (1, 200))
    candidates = find_top_k_candidates(
        steps,
        relative_errors,
        20,
        "both",
        LazyInfluenceMatrix(lambda rows: values[:, rows], 200, 1),
    )
    np.testing.assert_allclose(
        candidates.magnitude_bound,
        relative_errors[candidates.row_indices] * np.abs(candidates.values),
    )
    np.testing.assert_allclose(
        candidates.direction_bound, 3 * (relative_errors * step_norms)[candidates.row_indices]
    )
