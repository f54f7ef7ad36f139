"""Quantile updates for one added or removed row, against ``np.nanquantile``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skinfluence._objective.scaling.quantiles import ColumnQuantiles

LEVELS = [0, 0.25, 0.5, 0.9, 1]
X = np.random.default_rng(0).normal(size=(12, 3))
# The second column has ties, and the third has missing values.
X[:, 1] = X[:, 1].round()
X[:3, 2] = np.nan


@pytest.mark.parametrize("level", LEVELS)
def test_quantile_with_added_row_equals_numpy(level):
    new_rows = np.tile(np.linspace(-4, 4, 17)[:, None], 3)
    expected = [np.nanquantile(np.vstack([X, row]), level, axis=0) for row in new_rows]
    assert_allclose(
        ColumnQuantiles(X).compute_quantile_with_row(level, new_rows), expected, atol=1e-12
    )


@pytest.mark.parametrize("level", LEVELS)
def test_quantile_without_row_equals_numpy(level):
    expected = [np.nanquantile(np.delete(X, row, axis=0), level, axis=0) for row in range(len(X))]
    assert_allclose(ColumnQuantiles(X).compute_quantile_without_row(level, X), expected, atol=1e-12)
