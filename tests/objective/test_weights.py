"""The derivative of balanced class weights, against finite differences of scikit-learn's."""

import numpy as np
from numpy.testing import assert_allclose
from sklearn.utils.class_weight import compute_class_weight

from skinfluence._objective.weights import RowWeights


def test_balanced_weight_derivative_equals_finite_differences():
    class_counts, count_deltas = np.array([20_000, 30_000, 50_000]), np.array([1, -2, 4])

    def compute_balanced_weights(counts):
        classes = np.arange(3)
        return compute_class_weight("balanced", classes=classes, y=np.repeat(classes, counts))

    class_weights = compute_balanced_weights(class_counts)
    upper = compute_balanced_weights(class_counts + count_deltas)
    lower = compute_balanced_weights(class_counts - count_deltas)
    # One row per class, whose sample weight is the class count.
    sample_weight, stratum_ids = class_counts.astype(float), np.arange(3)[None]
    weights = RowWeights(
        sample_weight[None],
        stratum_ids,
        class_weights[None],
        np.ones((1, 3)),
        sample_weight,
        "balanced",
    )
    shared_rate, class_rates = weights.compute_relative_weight_deltas(
        count_deltas[None, None], linearize=True
    )
    assert_allclose(
        class_weights * (shared_rate + class_rates)[0, 0], (upper - lower) / 2, rtol=1e-6
    )
