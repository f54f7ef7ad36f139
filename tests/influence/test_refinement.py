"""Refinement reaches its error targets with few refits, and corrections reduce step errors."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_relative_error, load_dataset, make_logistic_regression
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._influence.approximator import NewtonApproximator, build_default_solver
from skinfluence._influence.estimates.alo import compute_newton_steps
from skinfluence._influence.estimates.chebyshev import compute_chebyshev_correction
from skinfluence._influence.refinement import tolerance, top_k
from skinfluence._influence.refinement.bias_correction import correct_leverage_bias
from skinfluence._influence.refinement.rankings import compute_ranking_scores
from skinfluence._influence.refit import deltas
from skinfluence._influence.refit.base import Refitter
from skinfluence._influence.refit.model import refit_model
from skinfluence._linalg.inverse_config import InverseConfig
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.optimum import Optimum
from skinfluence._utils.parallel import ParallelExecutor

ROW_COUNT = 2000
OPTIMUM = dense.compute_optimum("logistic", n=ROW_COUNT)
NEWTON_STEPS = compute_newton_steps(
    OPTIMUM,
    build_default_solver(OPTIMUM),
    Perturbation.from_dropped_rows(np.arange(ROW_COUNT), ROW_COUNT),
)


@pytest.fixture
def mock_refit_indices(monkeypatch):
    """Mock the refits to yield row indices as deltas; return the list of requested indices."""
    requested_indices = []

    def record_refit_request(steps, row_indices, purpose, executor):
        requested_indices.extend(row_indices)
        yield row_indices, row_indices

    monkeypatch.setattr(deltas, "compute_refit_deltas", record_refit_request)
    return requested_indices


class MockRefitter(Refitter):
    """Returns entries of `exact_values`, and records the requested indices."""

    refit_cost = OPTIMUM.refit_cost

    def __init__(self, exact_values):
        self.exact_values = exact_values
        self.requested_indices = []

    def iter_exact_values(self, perturbation_indices):
        self.requested_indices.extend(perturbation_indices)
        yield perturbation_indices, self.exact_values[..., perturbation_indices]


def refine_mock_result(squared_norms, squared_errors, predicted_squared_errors, error_target):
    """Refine estimates with the given errors; return the reported error and the refitted rows."""
    # Rotating each row's two entries by an angle changes them, but not their norm.
    angles = 2 * np.arcsin(np.minimum(np.sqrt(squared_errors / squared_norms) / 2, 1))
    estimates = np.sqrt(squared_norms) * np.array([np.cos(angles), np.sin(angles)])
    refitter = MockRefitter(np.sqrt(squared_norms) * np.array([[1], [0]]))
    relative_error = tolerance.refine_to_tolerance(
        estimates, refitter, predicted_squared_errors, [error_target], OPTIMUM.budget
    )
    return relative_error, refitter.requested_indices


@pytest.mark.parametrize("overestimation_factor", [0.3, 1, 30])
@pytest.mark.parametrize("seed", range(4))
def test_refinement_reaches_target_with_near_minimal_refit_count(seed, overestimation_factor):
    rng = np.random.default_rng(seed)
    squared_norms = rng.lognormal(0, 1, ROW_COUNT)
    typical_squared_errors = squared_norms * rng.lognormal(-3.5, 1, ROW_COUNT) ** 2
    squared_errors = typical_squared_errors * rng.lognormal(0, 0.7, ROW_COUNT)
    reported_error, refitted_indices = refine_mock_result(
        squared_norms,
        squared_errors,
        overestimation_factor**2 * typical_squared_errors,
        tolerance.ErrorTarget(0.02, np.inf),
    )
    remaining_error = np.sqrt(
        np.delete(squared_errors, refitted_indices).sum() / squared_norms.sum()
    )
    assert remaining_error < 0.025
    assert reported_error == pytest.approx(remaining_error, rel=0.25)
    order = np.argsort(typical_squared_errors)
    min_refit_count = np.sum(np.cumsum(squared_errors[order]) > 0.02**2 * squared_norms.sum())
    assert len(refitted_indices) == len(set(refitted_indices)) < 1.6 * min_refit_count


def test_calibration_factor_is_sample_mean_plus_standard_error():
    ones = np.ones(ROW_COUNT)
    squared_errors = np.random.default_rng(0).exponential(1e-2, ROW_COUNT) * (
        np.arange(ROW_COUNT) >= tolerance.MIN_REFIT_BATCH_SIZE
    )
    reported_error, refitted_indices = refine_mock_result(
        ones, squared_errors, ones, tolerance.ErrorTarget(1e-3, 0)
    )
    sample_errors = squared_errors[refitted_indices[tolerance.MIN_REFIT_BATCH_SIZE :]]
    expected_factor = sample_errors.mean() + stats.sem(sample_errors, ddof=0)
    assert reported_error == pytest.approx(
        np.sqrt(expected_factor * (ROW_COUNT - len(refitted_indices)) / ROW_COUNT)
    )


def test_refinement_stops_early_if_target_exceeds_budget():
    ones = np.ones(ROW_COUNT)
    reported_error, refitted_indices = refine_mock_result(
        ones, ones / 100, ones / 4, tolerance.ErrorTarget(0.01, 200 * OPTIMUM.refit_cost)
    )
    assert reported_error == pytest.approx(0.1, rel=0.03)
    assert 0 < len(refitted_indices) < 100


@pytest.mark.parametrize("kind", ["both", "harmful", "helpful"])
@pytest.mark.parametrize("seed", range(4))
def test_top_k_finds_underestimated_top_row(seed, kind, mock_refit_indices):
    rng = np.random.default_rng(seed)
    exact_values = rng.standard_t(4, ROW_COUNT)
    estimates = exact_values * rng.uniform(0.8, 1.25, ROW_COUNT)
    underestimated_row = compute_ranking_scores(exact_values, kind).argmax()
    estimates[underestimated_row] /= 200

    def find_candidates(steps, candidate_count):
        row_indices = np.append(
            underestimated_row,
            [
                row
                for row in np.argsort(-compute_ranking_scores(estimates, kind))
                if row != underestimated_row
            ][:candidate_count],
        )
        error_bounds = np.where(
            row_indices == underestimated_row, 100, np.abs(estimates[row_indices])
        )
        return top_k.TopKCandidates(
            *(
                array[None]
                for array in (
                    row_indices,
                    estimates[row_indices],
                    error_bounds,
                    0 * error_bounds,
                    row_indices == underestimated_row,
                    row_indices == row_indices[-1],
                    0 * error_bounds,
                )
            )
        )

    approximator = NewtonApproximator(OPTIMUM, None, ParallelExecutor())
    approximator.get_leave_one_out_steps = lambda *_: NEWTON_STEPS
    row_indices, values = top_k.refine_top_k(
        approximator,
        find_candidates,
        lambda row_indices, _: exact_values[None, row_indices],
        1,
        10,
        kind,
        False,
    )
    assert list(row_indices[0]) == list(
        np.argsort(-compute_ranking_scores(exact_values, kind))[:10]
    )
    assert_allclose(values[0], exact_values[row_indices[0]])
    assert len(mock_refit_indices) < 130


def test_softmax_explain_needs_few_refits(get_refit_count):
    X, y, X_test, y_test = load_dataset("digits-scaled")
    explainer = InfluenceExplainer(make_logistic_regression()).fit(X, y)
    scores = explainer.explain(X_test, y_test)
    assert 20 <= get_refit_count() < 200
    largest_indices = np.argsort(-(scores**2).sum(axis=0))[:5]
    assert (
        compute_relative_error(
            scores[:, largest_indices],
            explainer.explain_groups(X_test, y_test, largest_indices[:, None]),
        )
        < 0.01
    )


def test_bias_correction_reduces_error_of_approximate_leverages():
    optimum = dense.compute_optimum("softmax", "block_jacobi", n=800, d=40)
    steps = compute_newton_steps(
        optimum, build_default_solver(optimum), Perturbation.from_dropped_rows(np.arange(800), 800)
    )
    exact_self_deltas, g = (
        optimum.objective.design.compute_rowwise_dot(refit_model(optimum, steps.perturbation)),
        optimum.pointwise_gradient,
    )
    uncorrected_error, corrected_error = (
        compute_relative_error(
            (g * compared_steps.self_raw_delta).sum(0), (g * exact_self_deltas).sum(0)
        )
        for compared_steps in (steps, correct_leverage_bias(steps, ParallelExecutor()))
    )
    assert corrected_error < uncorrected_error / 3


def test_chebyshev_correction_matches_finite_difference_third_derivative():
    optimum = dense.compute_optimum("softmax", "block_jacobi", n=200, d=20)
    steps = compute_newton_steps(
        optimum, build_default_solver(optimum), Perturbation.from_dropped_rows(np.arange(200), 200)
    )
    objective, theta, row = optimum.objective, optimum.theta, np.argmax(steps.squared_norm)
    rhs_term, (K, p) = compute_chebyshev_correction(steps).rhs, theta.shape
    H = dense.compute_numerical_hessian(objective, theta).reshape(K, p, K, p)
    other_row_weights = objective.weights.values * (np.arange(200) != row)
    storage_index = rhs_term.storage_indices[row]
    assert len(set(rhs_term.class_indices[storage_index])) == 2
    for k, values in zip(
        rhs_term.class_indices[storage_index], rhs_term.values[storage_index], strict=True
    ):
        param_delta = np.zeros((K, p))
        param_delta[k] = 0.01 * np.linalg.solve(
            H[k, :, k], steps.compute_rhs(np.array([row]))[0, k]
        )
        forward, center, backward = (
            dense.compute_dense_gradient(objective, theta + sign * param_delta, other_row_weights)
            for sign in (1, 0, -1)
        )
        assert compute_relative_error(values, -(forward - 2 * center + backward)[k] / 2e-4) < 0.05


def test_chebyshev_correction_sums_to_zero_over_confused_classes():
    """Two pairs of overlapping classes lie far apart, so classes are confused only within pairs."""
    rng = np.random.default_rng(0)
    y = np.arange(600) % 4
    X = rng.normal(size=(600, 10))
    X[:, 0] += 12 * (y // 2)
    X[:, 1] += y % 2
    exact_optimum = (
        InfluenceExplainer(make_logistic_regression(max_iter=1000)).fit(X, y)._state.optimum
    )
    optimum = Optimum.from_iterate(exact_optimum.iterate, InverseConfig("block_jacobi"))
    steps = compute_newton_steps(
        optimum, build_default_solver(optimum), Perturbation.from_dropped_rows(np.arange(600), 600)
    )
    rhs = compute_chebyshev_correction(steps).rhs.compute_dense_vectors(
        np.argsort(-steps.squared_norm)[:20]
    )
    assert np.linalg.norm(rhs[:, 0] + rhs[:, 1]) < 0.02 * np.linalg.norm(rhs)


def test_chebyshev_correction_reduces_step_error():
    optimum = dense.compute_optimum("softmax", "block_jacobi", n=800, d=40)
    steps = compute_newton_steps(
        optimum, build_default_solver(optimum), Perturbation.from_dropped_rows(np.arange(800), 800)
    )
    steps, B = (
        correct_leverage_bias(steps, ParallelExecutor()),
        np.random.default_rng(0).normal(size=(20, 4, 41)),
    )
    expected = np.tensordot(B, refit_model(optimum, steps.perturbation), ((1, 2), (1, 2)))
    corrected, uncorrected = (
        compared_steps.project_onto(B)(slice(None))
        for compared_steps in (steps, replace(steps, other_rhs_terms=()))
    )
    assert compute_relative_error(corrected, expected) < 0.8 * compute_relative_error(
        uncorrected, expected
    )
    assert_allclose(
        corrected[:, :5].T,
        np.tensordot(steps.compute_param_deltas(slice(5))[0], B, ((1, 2), (1, 2))),
        1e-4,
    )


@pytest.mark.parametrize("loss_name", ["hinge", "softmax"])
def test_refits_have_zero_gradient(loss_name):
    optimum = dense.compute_optimum(loss_name, n=300, store=lambda X: X * [8, 8, 8, 1, 1])
    groups = [np.arange(k) for k in (1, 30, 200)]
    for group, param_delta in zip(
        groups, refit_model(optimum, Perturbation.from_dropped_rows(groups, 300)), strict=True
    ):
        weights = optimum.objective.weights.values * (np.arange(300) > group[-1])
        assert (
            np.abs(
                dense.compute_dense_gradient(
                    optimum.objective, optimum.theta + param_delta, weights
                )
            ).max()
            < 1e-4
        )


def test_exhausted_budget_warns_and_reports_measured_error(monkeypatch):
    for budget_name in ("negligible_flops", "max_flops"):
        monkeypatch.setattr(Budget, budget_name, 0.0)
    X, y, X_test, y_test = load_dataset("digits-scaled-600")
    explainer = InfluenceExplainer(make_logistic_regression(C=10)).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="Estimated relative error"):
        scores = explainer.explain(X_test, y_test)
    expected = explainer.explain_groups(X_test, y_test, np.arange(600)[:, None])
    assert compute_relative_error(scores, expected) > 0.03
    assert explainer.error_ == pytest.approx(compute_relative_error(scores, expected), rel=0.6)


def refine_mock_ranking(exact_values, estimates, magnitude_bounds, direction_bounds, k):
    """Run `refine_top_k` on one ranking whose refits return `exact_values`."""

    def find_candidates(steps, candidate_count):
        row_indices, all_false = np.arange(len(estimates)), np.zeros(len(estimates), bool)
        arrays = row_indices, estimates, magnitude_bounds, direction_bounds, all_false, all_false
        return top_k.TopKCandidates(*(array[None] for array in (*arrays, 0 * estimates)))

    def get_exact_values(row_indices, _):
        return exact_values[None, row_indices]

    approximator = NewtonApproximator(OPTIMUM, None, ParallelExecutor())
    approximator.get_leave_one_out_steps = lambda *_: NEWTON_STEPS
    return top_k.refine_top_k(approximator, find_candidates, get_exact_values, 1, k, "both", False)


def test_top_k_refits_listed_values_with_three_percent_error_bound(mock_refit_indices):
    exact_values = 0.5 ** np.arange(20.0)
    _, values = refine_mock_ranking(
        exact_values, 1.03 * exact_values, 0.03 * exact_values, 0 * exact_values, k=10
    )
    assert_allclose(values[0], exact_values[:10], rtol=0.02)


def test_top_k_refits_row_with_large_direction_bound(mock_refit_indices):
    exact_values = np.append(0.5 ** np.arange(19.0), 3.0)
    # The last row's estimate is zero, so only `direction_bound` covers its error.
    is_last_row = np.arange(20) == 19
    row_indices, _ = refine_mock_ranking(
        exact_values, exact_values * ~is_last_row, 0 * exact_values, 3.0 * is_last_row, k=3
    )
    assert list(row_indices[0]) == [19, 0, 1] and mock_refit_indices == [19]
