"""The significance level at which a pair of neighbours counts as a near copy.

In rounded or discrete columns, independent rows are often one step apart, far more often than a
continuous density predicts. A perturbed copy instead has values that occur in no other row. The
rule and its constants are heuristics, chosen on the tuning data of benchmarks/duplicates.py.
"""

from collections.abc import Iterable

import numpy as np

from ..._utils.typing import Array, IndexArray
from .exact import factorize_column

_CONTINUOUS_LEVEL = 0.002
# For a pair with two different values in some column, both of which recur in other rows.
MIN_LEVEL = 3e-6
_MAX_LEVEL = 0.2


def compute_significance_levels(numeric_columns: Iterable[Array], indices: IndexArray) -> Array:
    """Return the level, (n, k), of each row's pair with its neighbours `indices`, (n, k).

    Without a discrete step, the level is divided by the probability that an independent row has
    unique values in the same columns: the product of their fractions of unique values, which is
    the Good-Turing estimate.
    """
    has_discrete_step = np.zeros(indices.shape, bool)
    unique_probabilities = np.ones(len(indices))
    for values in numeric_columns:
        value_ids = factorize_column(values) + 1
        recurs = np.bincount(value_ids)[value_ids] > 1
        differs = value_ids[:, None] != value_ids[indices]
        has_discrete_step |= differs & recurs[:, None] & recurs[indices]
        unique_probabilities[~recurs] *= 1 - recurs.mean()
    pair_probabilities = np.minimum(unique_probabilities[:, None], unique_probabilities[indices])
    levels = _CONTINUOUS_LEVEL / np.maximum(pair_probabilities, _CONTINUOUS_LEVEL / _MAX_LEVEL)
    return np.where(has_discrete_step, MIN_LEVEL, levels)
