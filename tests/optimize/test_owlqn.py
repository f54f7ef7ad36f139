"""OWL-QN without a fallback solver, against scikit-learn's coordinate descent."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

from skinfluence import InfluenceExplainer
from skinfluence._objective.perturbation import Perturbation
from skinfluence._optimize.owlqn import OwlQn


@pytest.mark.parametrize("seed", range(3))
def test_owlqn_reaches_lasso_solution_with_exact_zeros(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 12))
    y = X[:, 0] + rng.normal(size=60)
    model = Lasso(0.1, tol=1e-12)
    optimum = InfluenceExplainer(model).fit(X, y)._state.optimum
    expected = model.fit(X[30:], y[30:]).coef_
    # Dropping the first 30 rows must move a coefficient onto the orthant's boundary.
    assert ((optimum.theta[0, :-1] != 0) & (expected == 0)).any()

    batch = optimum.objective.apply_perturbation(
        Perturbation.from_dropped_rows([np.arange(30)], 60)
    )
    solver = OwlQn(batch, optimum.iterate.initial_state, optimum.inverse)
    param_deltas, _ = solver.minimize_batch(rtol=0, atol=1e-16, max_iter=200)
    actual = (optimum.theta + param_deltas[0])[0, :-1]
    assert_allclose(actual, expected, atol=1e-6)
    assert_array_equal(actual == 0, expected == 0)
