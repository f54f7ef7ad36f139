"""The split of the validation rows, and the statistics of the tests on the held-out rows."""

import numpy as np
from scipy import stats

from ..._utils.typing import Array


def split_validation_rows(strata: Array) -> Array:
    """Return the mask of the search rows, (t,): a third of each of `strata`."""
    shuffled = np.random.default_rng(0).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    is_search = np.zeros(len(strata), bool)
    is_search[order[1::3]] = True
    return is_search


def compute_decrease_p_value(loss_changes: Array) -> float:
    """Test that the mean of `loss_changes`, (t,), is negative, by a one-sided paired t-test."""
    if not np.isfinite(loss_changes).all():
        return 1.0
    standard_error = loss_changes.std(ddof=1) / np.sqrt(len(loss_changes))
    if not standard_error > 0:
        return 0.0 if loss_changes.mean() < 0 else 1.0
    return float(stats.t.cdf(loss_changes.mean() / standard_error, len(loss_changes) - 1))


def compute_excess_statistic(
    values: Array, is_first: Array, is_second: Array, strata: Array
) -> tuple[float, float]:
    """Return the z-score of higher `values`, (N,), in the rows of `is_first` than of `is_second`.

    This is the normal approximation of a permutation test within `strata` (Mantel, 1963). A
    stratum with n first rows, m second rows and sample variance s² adds the first rows' centered
    sum to the statistic, and ``s² n m / (n + m)`` to its variance. The second result is the share
    of the variance that is due to the first rows, which is ``m / (n + m)`` in each stratum.
    """
    statistic = variance = first_variance = 0.0
    for stratum in np.unique(strata[is_second]):
        in_stratum = (strata == stratum) & (is_first | is_second)
        stratum_values, in_first = values[in_stratum], is_first[in_stratum]
        if in_first.any():
            statistic += (stratum_values - stratum_values.mean())[in_first].sum()
            second_share = 1 - in_first.mean()
            stratum_variance = stratum_values.var(ddof=1) * in_first.sum() * second_share
            variance += stratum_variance
            first_variance += stratum_variance * second_share
    if not variance > 0:
        return -np.inf, 0.0
    return float(statistic / np.sqrt(variance)), float(first_variance / variance)
