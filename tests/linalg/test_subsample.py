"""The subsampled Hessian, against finite differences of the gradient over all rows."""

import dense
import numpy as np
import pytest
from reference import compute_relative_error

from skinfluence._linalg.preconditioners.subsample import subsample_hessian
from skinfluence._optimize.iterate import Iterate


@pytest.mark.parametrize("loss_name", ["logistic", "poisson", "softmax"])
def test_subsampled_hessian_approximates_full_hessian(loss_name):
    objective = dense.make_objective(loss_name, n=8000, d=4)
    theta = np.random.default_rng(1).normal(size=objective.shape) / 2
    estimate = subsample_hessian(Iterate(objective, theta).hessian, 2000)
    unit_vectors = np.eye(theta.size).reshape(-1, *theta.shape)
    actual = estimate.compute_hvp(unit_vectors).reshape(theta.size, -1)
    assert estimate.design.n == pytest.approx(2000, rel=0.1)
    assert compute_relative_error(actual, dense.compute_numerical_hessian(objective, theta)) < 0.1
