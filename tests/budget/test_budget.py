"""Budgets scale with the cost of one fit."""

from skinfluence._budget.budget import Budget


def test_per_call_budget_is_proportional_to_fit_cost():
    assert Budget(1e12).per_call_flops == 100 * Budget(1e10).per_call_flops
