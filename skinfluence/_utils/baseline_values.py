"""The value that encodes an absent feature, including after a scaler has centred it."""

import numpy as np

from .arrays import to_dense
from .memory import generate_batches
from .typing import Array, Matrix


def get_baseline_values(matrix: Matrix) -> Array:
    """Infer the value that encodes an absent feature in each column of `matrix`, (d,).

    The baseline is 0 unless the column was centred. Heuristically, a column is a centred
    indicator or count if it has no zeros and a negative minimum, and either takes only two
    values or equals its minimum in over half of the rows. Its baseline is then that minimum.
    """
    n_rows, n_columns = matrix.shape
    baselines = np.zeros(n_columns)
    # A centred column has no zeros, so densifying it takes no more memory than sparse storage.
    centered_columns = np.flatnonzero((matrix != 0).sum(axis=0) == n_rows)
    for batch in generate_batches(len(centered_columns), 2 * n_rows):
        values = to_dense(matrix[:, centered_columns[batch]])
        minima = values.min(axis=0)
        count_at_min = np.count_nonzero(values == minima, axis=0)
        count_at_max = np.count_nonzero(values == values.max(axis=0), axis=0)
        is_indicator = count_at_min + count_at_max == n_rows
        is_mostly_min = 2 * count_at_min > n_rows
        baselines[centered_columns[batch]] = np.where(
            (is_indicator | is_mostly_min) & (minima < 0), minima, 0
        )
    return baselines
