"""The test loss as a function of the number of dropped training rows."""

from typing import NamedTuple

import numpy as np

from .._utils.indexing import RowGroups
from .._utils.typing import Array
from .backends.base import Backend, LossQuery


class RemovalCurve(NamedTuple):
    # The c distinct counts of dropped rows, starting at 0, (c,).
    n_dropped: Array
    # The mean loss without the most harmful rows, (c,), and without random rows, (n_random, c).
    loss: Array
    random_loss: Array


def compute_removal_curve(
    backend: Backend,
    ranking_loss: LossQuery,
    reported_loss: LossQuery,
    max_fraction: float,
    n_steps: int,
    n_random: int,
    rng: np.random.RandomState,
) -> RemovalCurve:
    """Rank the rows by influence on the mean `ranking_loss`; evaluate the mean `reported_loss`.

    The most harmful rows are dropped first, in `n_steps` equal increments up to `max_fraction` of
    the rows, with an exact refit at each. `n_random` random orders serve as baselines. The last
    row of a class is never dropped.
    """
    baseline_loss = backend.compute_mean_loss(reported_loss)
    orders = [np.argsort(backend.compute_loss_changes(ranking_loss).values, kind="stable")]
    orders += [rng.permutation(backend.n_samples) for _ in range(n_random)]
    orders = [backend.exclude_last_row_per_class(order) for order in orders]
    max_dropped_rows = min(max(1, round(max_fraction * backend.n_samples)), len(orders[0]))
    drop_counts = np.unique(np.linspace(0, max_dropped_rows, n_steps + 1).round().astype(int))
    groups = RowGroups([order[:count] for order in orders for count in drop_counts])
    loss_deltas = backend.compute_group_loss_changes(reported_loss, groups)
    losses = baseline_loss + loss_deltas.reshape(len(orders), -1)
    return RemovalCurve(drop_counts, losses[0], losses[1:])
