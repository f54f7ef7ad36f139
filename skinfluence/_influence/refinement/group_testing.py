"""Adaptive group testing (Dorfman, 1943), which bounds the error of rows that are not refitted.

A sample of refits cannot detect an error that one row in thousands has. The *residual* of a group
is what the estimates miss when all its rows are dropped together. It is about the sum of those
rows' errors, so one refit tests them all. Over a random partition, the sum of the squared
residuals estimates the sum of the squared errors.

A *round* tests one random partition of the rows that are not refitted. If it fails, the groups with
the largest residuals are bisected and their rows refitted. Each further failure doubles the
number of groups. A threshold that groups cross, whether or not a single row does, therefore keeps
failing until the groups are small or every row is refitted.

This is not a certificate: the other rows of a group can undo the discontinuity of one row.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array, IndexArray

# All constants in this module are heuristics.
_INITIAL_GROUP_COUNT = 12
# The test ends when this many consecutive rounds pass.
_REQUIRED_PASSING_ROUNDS = 2
# A group of at most this many rows is refitted row by row.
_MAX_UNSPLIT_GROUP_SIZE = 4
# Bisection continues until the combined score is this far below 1, so that the next round passes.
_BISECTION_TARGET_SCORE = 0.25
# The refits of a test in which every round passes.
MIN_GROUP_TEST_REFIT_COUNT = _INITIAL_GROUP_COUNT * (2**_REQUIRED_PASSING_ROUNDS - 1)


class GroupTester(ABC):
    """Refits groups and single rows, and judges the residuals."""

    # Combines the groups' scores. A round passes if the result is at most 1.
    combine_scores: np.ufunc

    @property
    @abstractmethod
    def remaining_refit_count(self) -> int:
        """The number of further refits that the budget allows, of a group or of a row."""

    @abstractmethod
    def compute_residuals(self, groups: list[IndexArray]) -> Array:
        """Refit without each group, and return the residuals, (..., G); infinite if that fails."""

    @abstractmethod
    def compute_scores(self, residuals: Array) -> Array:
        """Return each group's squared residual in units of the squared tolerance, (G,)."""

    @abstractmethod
    def refit_rows(self, row_indices: IndexArray) -> None:
        """Replace the estimates of `row_indices` by exact values."""


class _TestedGroup(NamedTuple):
    row_indices: IndexArray
    score: float


def run_group_test(tester: GroupTester, row_indices: IndexArray) -> Array | None:
    """Test `row_indices` in rounds, and refit the rows that cause a round to fail.

    Return the residuals of the last round, (..., G), which cover every row that is not refitted.
    If the budget is exhausted, that round has failed. Return None if no row remains.
    """
    rng = np.random.default_rng(0)
    initial_budget = tester.remaining_refit_count
    # Failed tests must not use up a budget that sufficed for every row.
    can_refit_all = len(row_indices) <= initial_budget
    group_count = restart_group_count = _INITIAL_GROUP_COUNT
    passing_round_count = 0
    while len(row_indices):
        spent_refit_count = initial_budget - tester.remaining_refit_count
        if can_refit_all and len(row_indices) <= 2 * (spent_refit_count + group_count):
            tester.refit_rows(row_indices)
            break
        partition = np.array_split(rng.permutation(row_indices), min(group_count, len(row_indices)))
        partition = [np.sort(group) for group in partition]
        residuals = tester.compute_residuals(partition)
        scores = tester.compute_scores(residuals)
        if tester.combine_scores.reduce(scores) <= 1:
            passing_round_count += 1
            if passing_round_count == _REQUIRED_PASSING_ROUNDS:
                return residuals
            group_count *= 2
            continue
        passing_round_count = 0
        groups = list(map(_TestedGroup, partition, scores))
        if 2 * len(_split_off_failing_groups(tester, groups)[0]) <= len(groups):
            refitted_indices = _bisect_failing_groups(tester, groups, len(row_indices))
            group_count = restart_group_count
            restart_group_count *= 2
        else:
            # Bisecting most groups would cost more than a finer partition.
            refitted_indices = _bisect_failing_groups(tester, groups, 1)
            group_count *= 4
        row_indices = np.setdiff1d(row_indices, refitted_indices)
        # Two more rounds must pass, the second with twice as many groups.
        if not can_refit_all and 3 * group_count > tester.remaining_refit_count:
            return residuals
    return None


def _bisect_failing_groups(
    tester: GroupTester, groups: list[_TestedGroup], max_group_count: int
) -> IndexArray:
    """Halve the failing groups until they are small, refit their rows, and return those rows.

    At each level, only the `max_group_count` groups with the highest scores are followed.
    """
    refitted_indices = np.zeros(0, np.intp)
    while True:
        failing_groups, groups = _split_off_failing_groups(tester, groups)
        failing_groups = failing_groups[-max_group_count:]
        small_groups = [rows for rows in failing_groups if len(rows) <= _MAX_UNSPLIT_GROUP_SIZE]
        halves = [
            half
            for rows in failing_groups
            if len(rows) > _MAX_UNSPLIT_GROUP_SIZE
            for half in np.array_split(rows, 2)
        ]
        refit_count = sum(map(len, small_groups)) + len(halves)
        if not 0 < refit_count <= tester.remaining_refit_count:
            return refitted_indices
        if small_groups:
            tester.refit_rows(np.concatenate(small_groups))
            refitted_indices = np.concatenate([refitted_indices, *small_groups])
        if halves:
            scores = tester.compute_scores(tester.compute_residuals(halves))
            groups += map(_TestedGroup, halves, scores)


def _split_off_failing_groups(
    tester: GroupTester, groups: list[_TestedGroup]
) -> tuple[list[IndexArray], list[_TestedGroup]]:
    """Return the rows of the fewest groups without which the others pass, and those others.

    The target is `_BISECTION_TARGET_SCORE`. If errors are spread over all groups, that may be out
    of reach, so a group that fails only this stricter target must also stand out from the median.
    """
    if not groups:
        return [], []
    groups = sorted(groups, key=lambda group: group.score)
    scores = np.array([group.score for group in groups])
    combined_scores = tester.combine_scores.accumulate(scores)
    is_outlier = (combined_scores > _BISECTION_TARGET_SCORE) & (scores > 10 * np.median(scores))
    passing_count = np.count_nonzero((combined_scores <= 1) & ~is_outlier)
    return [group.row_indices for group in groups[passing_count:]], groups[:passing_count]
