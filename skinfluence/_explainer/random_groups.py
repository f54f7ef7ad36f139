"""Monte Carlo p-values of groups of training rows, against random groups of the same size."""

from collections.abc import Iterator

import numpy as np

from .._utils.indexing import RowGroups
from .._utils.typing import Array, IndexArray
from .backends.base import Backend, LossQuery

# Groups share their random groups if their removal odds differ by less than this factor.
_MAX_ODDS_RATIO = 2
# A constant seed makes the p-values a function of the data. It is not a seed that users commonly
# choose, since their own random groups would then repeat ours.
_SEED = 0x5EED_6209


def compute_group_p_values(
    backend: Backend,
    query: LossQuery,
    groups: RowGroups,
    changes: Array,
    draw_count: int,
    candidates: IndexArray | None = None,
) -> Array:
    """Compute the probability that dropping random rows lowers the loss as much as each group.

    For B = `draw_count` random groups, ``p = (1 + #{random change ≤ change}) / (B + 1)``, which is
    uniform for a random group (Phipson and Smyth, 2010). Groups of similar size share their draws:
    without m of n rows, the change has a mean proportional to the odds f = m / (n − m), and a
    standard deviation proportional to √f, as in the delete-m jackknife. So changes are compared
    as ``(change − slope · f) / √f``. Between groups of equal size, that alters no rank.

    `changes` holds each group's change in the mean loss of `query`, (n_groups,). Random rows are
    drawn from `candidates`, or else from all rows.
    """
    has_weight = backend.has_weight
    sizes = np.array([has_weight[rows].sum() for rows in groups.row_indices], np.intp)
    odds = sizes / (has_weight.sum() - sizes)
    if candidates is None:
        candidates = np.arange(backend.n_samples)
    rng = np.random.default_rng(_SEED)
    p_values = np.ones(len(sizes))
    for members in _iter_size_classes(odds):
        # The random groups' sizes are evenly spaced quantiles of the members' sizes.
        templates = members[(np.arange(draw_count) * len(members)) // draw_count]
        random_groups = [_draw_group(backend, candidates, size, rng) for size in sizes[templates]]
        random_changes = backend.compute_group_loss_changes(
            query._replace(is_mean=True), RowGroups(random_groups)
        )
        p_values[members] = _rank_changes(
            changes[members], odds[members], random_changes, odds[templates]
        )
    return np.where(np.isnan(changes), np.nan, p_values)


def _iter_size_classes(odds: Array) -> Iterator[IndexArray]:
    """Yield the indices of nonempty groups with similar `odds`, in increasing order of size."""
    remaining = np.argsort(odds, kind="stable")[np.count_nonzero(odds == 0) :]
    while len(remaining):
        member_count = np.searchsorted(odds[remaining], _MAX_ODDS_RATIO * odds[remaining[0]])
        yield remaining[:member_count]
        remaining = remaining[member_count:]


def _draw_group(
    backend: Backend, candidates: IndexArray, size: int, rng: np.random.Generator
) -> IndexArray:
    """Draw `size` rows of nonzero weight, whose removal leaves a row of each class."""
    return np.sort(backend.exclude_last_row_per_class(rng.permutation(candidates))[:size])


def _rank_changes(changes: Array, odds: Array, random_changes: Array, random_odds: Array) -> Array:
    """Return the p-value of each of `changes`. Random changes that are NaN are left out."""
    is_defined = ~np.isnan(random_changes)
    if not is_defined.any():
        return np.full(len(changes), np.nan)
    random_changes, random_odds = random_changes[is_defined], random_odds[is_defined]
    slope = random_changes.sum() / random_odds.sum()
    random_scores = np.sort((random_changes - slope * random_odds) / np.sqrt(random_odds))
    scores = (changes - slope * odds) / np.sqrt(odds)
    return (1 + np.searchsorted(random_scores, scores, side="right")) / (1 + len(random_scores))
