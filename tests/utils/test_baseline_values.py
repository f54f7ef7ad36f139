"""The value that encodes an absent feature, against scikit-learn's transform of zero."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from skinfluence._utils.baseline_values import get_baseline_values

# An indicator that is mostly 1, and a count that is mostly 0.
COUNTS = np.array([[1.0, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 2, 5]]).T


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_baseline_of_centered_column_is_transformed_zero(container):
    scaler = StandardScaler().fit(COUNTS)
    expected = scaler.transform(np.zeros((1, 2)))[0]
    assert_allclose(get_baseline_values(container(scaler.transform(COUNTS))), expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_baseline_of_nonnegative_column_is_zero(offset):
    assert_array_equal(get_baseline_values(COUNTS + offset), [0, 0])
