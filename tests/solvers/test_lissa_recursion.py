"""The LiSSA recursion's tail averaging, against dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skinfluence._objective.design_matrix import DesignMatrix
from skinfluence._objective.hessian import Hessian
from skinfluence._objective.pointwise_hessian import PointwiseHessian
from skinfluence.solvers._lissa_recursion import LissaRecursion


@pytest.mark.parametrize(("depth", "tail_length"), [(1, 1), (6, 3), (7, 4)])
def test_averaged_recursion_returns_mean_of_second_half(depth, tail_length):
    # All rows have the same outer product, so every batch has the full Hessian.
    row_count, scale = 20, 10.0
    X = np.resize([1.0, -1.0], row_count)[:, None] * [1.0, 2.0]
    hessian = Hessian(
        DesignMatrix(X, False), PointwiseHessian(np.ones((1, row_count))), np.full((1, 2), 4.0)
    )
    H, b = X.T @ X + 4 * np.eye(2), np.array([1.0, -3.0])
    iterates = [b / (row_count * scale)]
    for _ in range(depth):
        iterates.append(iterates[-1] + (b - H @ iterates[-1]) / (row_count * scale))

    recursion = LissaRecursion(hessian, None, scale, batch_size=3, is_tail_averaged=True)
    actual = recursion.estimate_inverse_hvp(b[None, None], depth, np.random.SeedSequence(0))
    assert_allclose(actual[0, 0], np.mean(iterates[-tail_length:], axis=0))
