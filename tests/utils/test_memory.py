"""Batches cover every index once, within the memory limit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context

from skinfluence._utils.memory import generate_batches


@pytest.mark.parametrize("row_count", [1, 128, 129, 1000])
@pytest.mark.parametrize(("max_mib", "working_memory"), [(1, 1024), (16, 4)])
def test_batches_partition_rows_within_memory_limit(row_count, max_mib, working_memory):
    # Both settings limit a batch to 1 MiB, which is 128 rows of 1024 float64 values.
    with config_context(working_memory=working_memory):
        slices = generate_batches(row_count, 1024, max_mib=max_mib)
    indices = [np.arange(row_count)[batch] for batch in slices]
    assert_array_equal(np.concatenate(indices), np.arange(row_count))
    assert max(map(len, indices)) <= 128
    assert len(slices) == np.ceil(row_count / 128)
