"""The group test on simulated errors, whose residual is their sum plus a group-only term."""

import numpy as np
import pytest

from skinfluence._influence.refinement.group_testing import (
    MIN_GROUP_TEST_REFIT_COUNT,
    GroupTester,
    run_group_test,
)

ROW_COUNT = 4000


class MockTester(GroupTester):
    """Errors are in units of the tolerance. A refit sets its row's error to zero."""

    combine_scores = np.add

    def __init__(self, errors, max_refit_count=1000, compute_group_term=lambda group: 0):
        self.errors = errors.copy()
        self.max_refit_count = max_refit_count
        self.compute_group_term = compute_group_term
        self.refit_count = 0

    @property
    def remaining_refit_count(self):
        return self.max_refit_count - self.refit_count

    def compute_residuals(self, groups):
        self.refit_count += len(groups)
        return np.array([self.errors[g].sum() + self.compute_group_term(g) for g in groups])

    def compute_scores(self, residuals):
        return residuals**2

    def refit_rows(self, row_indices):
        self.refit_count += len(row_indices)
        self.errors[row_indices] = 0


def test_rows_without_error_cost_two_rounds():
    tester = MockTester(np.zeros(ROW_COUNT))
    assert not run_group_test(tester, np.arange(ROW_COUNT)).any()
    assert tester.refit_count == MIN_GROUP_TEST_REFIT_COUNT


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("large_error_count", [1, 5, 20])
def test_rare_large_errors_are_found_at_logarithmic_cost(seed, large_error_count):
    rng = np.random.default_rng(seed)
    errors = rng.normal(0, 0.3 / ROW_COUNT**0.5, ROW_COUNT)
    errors[rng.choice(ROW_COUNT, large_error_count, replace=False)] = rng.choice(
        [-1, 1], large_error_count
    ) * rng.lognormal(2, 1, large_error_count)
    tester = MockTester(errors)
    residuals = run_group_test(tester, np.arange(ROW_COUNT))
    assert np.linalg.norm(tester.errors) < 1.2
    assert np.linalg.norm(residuals) <= 1
    assert tester.refit_count < 150 + 35 * large_error_count


@pytest.mark.parametrize("seed", range(10))
def test_opposite_errors_that_cancel_in_one_round_are_found_in_next(seed):
    first_round_order = np.random.default_rng(0).permutation(ROW_COUNT)
    errors = np.zeros(ROW_COUNT)
    errors[first_round_order[[2 * seed, 2 * seed + 1]]] = 5, -5
    tester = MockTester(errors)
    run_group_test(tester, np.arange(ROW_COUNT))
    assert not tester.errors.any()


def test_errors_in_every_row_are_refitted_if_affordable():
    tester = MockTester(np.random.default_rng(0).normal(0, 0.2, 500))
    assert run_group_test(tester, np.arange(500)) is None
    assert not tester.errors.any()
    assert tester.refit_count < 1.5 * 500


def test_errors_in_every_row_are_measured_if_budget_is_insufficient():
    errors = np.random.default_rng(0).normal(0, 0.1, ROW_COUNT)
    tester = MockTester(errors)
    residuals = run_group_test(tester, np.arange(ROW_COUNT))
    assert np.linalg.norm(residuals) == pytest.approx(np.linalg.norm(errors), rel=0.2)
    assert tester.refit_count < tester.max_refit_count / 3


def test_threshold_that_groups_cross_does_not_hide_single_row_discontinuity():
    """Each row shifts a score. One row crosses the threshold alone, and many groups do."""
    shifts = np.random.default_rng(0).normal(size=600).clip(-3, 3)
    shifts[17] = 3.5
    errors = 10.0 * (shifts > 3.2)
    tester = MockTester(
        errors,
        2000,
        lambda group: 10.0 * (shifts[group].sum() > 3.2) - tester.errors[group].sum(),
    )
    run_group_test(tester, np.arange(600))
    assert not tester.errors.any()
