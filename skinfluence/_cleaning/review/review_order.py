"""The review order, which interleaves the highest scores with a sample of all other rows."""

import numpy as np
from scipy.special import expit

from ..._utils.typing import Array, IndexArray

# The fraction of the order that is taken from the top of the ranking. At this value, the first 100
# rows contain three quarters of the errors that the top 100 do, even if errors are rare.
_TOP_RANKED_FRACTION = 0.7
# Added to each error probability, so that rows with a score near 0 are sampled too (a heuristic).
_SAMPLING_PROBA_OFFSET = 0.004
# A compromise: the exponent 1/2 would estimate the error count best, and 1 would correct the most
# errors.
_SAMPLING_EXPONENT = 0.75
_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


def compute_review_order(log_odds: Array, is_pending: Array) -> IndexArray:
    """Return each row's rank in the review order, (n,). Rows that are not `is_pending` come last.

    Two queues are interleaved. One is the ranking by `log_odds`. The other is a low-discrepancy
    sample of that ranking, in which a row with the error probability p has the weight
    ``(p + _SAMPLING_PROBA_OFFSET) ** _SAMPLING_EXPONENT``.
    """
    ranking = np.argsort(-log_odds, kind="stable")
    is_ranked_pending = is_pending[ranking]
    pending_indices = ranking[is_ranked_pending]
    ranks = np.arange(len(pending_indices))
    cumulative_weights = np.cumsum(
        (expit(log_odds[pending_indices]) + _SAMPLING_PROBA_OFFSET) ** _SAMPLING_EXPONENT
    )
    # Multiples of the golden ratio are evenly spread, so the sample is stratified at every length.
    sampled_ranks = np.searchsorted(
        cumulative_weights, (ranks + 1) * _GOLDEN_RATIO % 1 * cumulative_weights.max(initial=0)
    )
    first_draws = np.full(len(ranks), np.inf)
    np.minimum.at(first_draws, sampled_ranks, ranks + 1)
    priorities = np.minimum(ranks / _TOP_RANKED_FRACTION, first_draws / (1 - _TOP_RANKED_FRACTION))
    order = np.concatenate(
        [pending_indices[np.argsort(priorities, kind="stable")], ranking[~is_ranked_pending]]
    )
    return np.argsort(order)
