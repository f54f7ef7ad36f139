"""Select a slice, confirm it, drop it, and repeat.

The sequence of slices depends only on the training rows and the search rows. Each is tested at
`SIGNIFICANCE_LEVEL`, and the first failure ends the sequence. Such a fixed-sequence procedure
bounds the family-wise error rate by that level.
"""

from typing import NamedTuple

from ..._utils.typing import IndexArray
from .conditions import format_conjunction
from .confirmation import SIGNIFICANCE_LEVEL, compute_p_value
from .selection import RefitCounts, select_candidate
from .state import SearchState, SliceProblem

MIN_VALIDATION_ROWS = 40
# Each slice also takes a refit for its predictions, and each later one a refit without it alone.
# Five slices thus take at most 21 + 4 * 7 = 49.
_FIRST_REFIT_COUNTS = RefitCounts(initial=14, refined=2, shortened=4)
_LATER_REFIT_COUNTS = RefitCounts(initial=3, refined=1, shortened=1)


class HarmfulSlice(NamedTuple):
    condition: str
    size: int
    change_if_removed: float
    p_value: float
    rows: IndexArray


def find_slices(problem: SliceProblem, max_slices: int) -> list[HarmfulSlice]:
    """Return the confirmed slices, in the order in which they were found."""
    state = SearchState(problem)
    slices: list[HarmfulSlice] = []
    p_value = 0.0
    while len(slices) < max_slices:
        selection = select_candidate(state, _LATER_REFIT_COUNTS if slices else _FIRST_REFIT_COUNTS)
        if selection is None:
            break
        # The running maximum is the adjusted p-value of a fixed sequence.
        p_value = max(p_value, compute_p_value(state, *selection))
        if p_value > SIGNIFICANCE_LEVEL:
            break
        candidate = selection.candidate
        rows = state.get_training_rows(candidate.mask)
        changes = problem.compute_loss_changes([rows]) if slices else candidate.loss_changes
        if not changes.mean() < 0:
            break
        condition = format_conjunction(candidate.conjunction)
        slices.append(HarmfulSlice(condition, len(rows), float(changes.mean()), p_value, rows))
        state.drop_slice(candidate)
    return slices
