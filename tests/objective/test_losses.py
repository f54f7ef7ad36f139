"""Losses, pointwise Hessians and prediction maps, against finite differences and dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skinfluence._objective import losses as L
from skinfluence._objective.prediction_maps import (
    NormalizedOneVsRestMap,
    PredictionMap,
    TransformedTargetMap,
)

MULTI_OUTPUT_LOSS = L.MultiOutputLoss((L.SoftmaxLoss(), L.LogisticLoss()), (3, 1))
LOSS_CASES = [
    (L.SquaredErrorLoss(), 2),
    (L.SquaredHingeLoss(), 3),
    (L.LogisticLoss(), 1),
    (L.LogisticLoss(slope=2.0), 1),
    (L.SoftmaxLoss(), 4),
    (MULTI_OUTPUT_LOSS, 4),
    *((L.TweedieLoss(p), 1) for p in (0, 1, 1.5, 2, 3)),
    *((L.TweedieLoss(p, has_log_link=False), 1) for p in (-1, 1, 2)),
]


def sample_targets_and_raw(loss, K):
    rng = np.random.default_rng(0)
    if isinstance(loss, L.TweedieLoss):
        return rng.uniform(0.5, 3, (2, K, 9))
    if loss is MULTI_OUTPUT_LOSS:
        return np.vstack(
            [
                sample_targets_and_raw(L.SoftmaxLoss(), 3)[0],
                sample_targets_and_raw(L.LogisticLoss(), 1)[0],
            ]
        ), rng.normal(size=(K, 9))
    y = loss.encode_targets(np.arange(9) % max(K, 2), 2 if K == 1 else max(K, 3))[:K]
    return y, rng.normal(size=(K, 9))


def test_loss_cases_cover_every_loss_class():
    classes = {
        member
        for member in vars(L).values()
        if isinstance(member, type) and issubclass(member, L.Loss)
    }
    assert classes - {L.Loss} == {type(loss) for loss, _ in LOSS_CASES}


@pytest.mark.parametrize(("loss", "K"), LOSS_CASES)
def test_derivatives_equal_finite_differences(loss, K):
    y, raw_prediction = sample_targets_and_raw(loss, K)
    offset = 1e-6 * np.random.default_rng(1).normal(size=raw_prediction.shape)
    loss_delta = loss.compute_pointwise_loss(
        y, raw_prediction + offset
    ) - loss.compute_pointwise_loss(y, raw_prediction - offset)
    assert_allclose(
        loss_delta / 2, (loss.compute_gradient(y, raw_prediction) * offset).sum(0), rtol=1e-6
    )
    gradient_delta = loss.compute_gradient(y, raw_prediction + offset) - loss.compute_gradient(
        y, raw_prediction - offset
    )
    assert_allclose(
        gradient_delta / 2,
        loss.compute_pointwise_hessian(y, raw_prediction) @ offset,
        rtol=1e-6,
        atol=1e-14,
    )


@pytest.mark.parametrize(("loss", "K"), LOSS_CASES)
def test_loss_delta_equals_loss_difference_at_any_magnitude(loss, K):
    y, raw_prediction = sample_targets_and_raw(loss, K)
    raw_deltas = np.geomspace(1e-5, 0.4, 60)[:, None, None] * np.random.default_rng(1).uniform(
        -1, 1, raw_prediction.shape
    )
    assert_allclose(
        loss.compute_loss_delta(y, raw_prediction, raw_deltas),
        loss.compute_pointwise_loss(y, raw_prediction + raw_deltas)
        - loss.compute_pointwise_loss(y, raw_prediction),
        rtol=1e-6,
        atol=1e-14,
    )


@pytest.mark.parametrize(("loss", "K"), LOSS_CASES[2:6])
def test_loss_and_derivatives_are_finite_at_extreme_logits(loss, K):
    y, raw_prediction = sample_targets_and_raw(loss, K)
    raw_prediction = 1e4 * raw_prediction
    for values in (
        loss.compute_pointwise_loss(y, raw_prediction),
        loss.compute_gradient(y, raw_prediction),
        loss.compute_pointwise_hessian(y, raw_prediction).compute_diagonal(),
    ):
        assert np.isfinite(values).all()


@pytest.mark.parametrize(("loss", "K"), [LOSS_CASES[2], LOSS_CASES[4], LOSS_CASES[5]])
def test_effective_hessian_and_probe_covariance_equal_dense_algebra(loss, K):
    rng, pointwise_hessian = (
        np.random.default_rng(0),
        loss.compute_pointwise_hessian(*sample_targets_and_raw(loss, K)),
    )
    V, unit_vectors = rng.uniform(0, 9, (K, 9)), np.eye(K)[:, :, None]
    D, effective_D = (
        (hessian @ unit_vectors).T
        for hessian in (pointwise_hessian, pointwise_hessian.compute_effective_hessian(V))
    )
    assert_allclose(effective_D, np.linalg.solve(np.eye(K) + D * V.T[:, None], D), atol=1e-12)
    probes = pointwise_hessian.sample_probe_vectors(rng, 40_000, K)
    assert_allclose(np.einsum("skn,sln->nkl", probes, probes) / len(probes), D, atol=0.01)


@pytest.mark.parametrize(
    ("prediction_map", "K"),
    [
        (PredictionMap(L.SoftmaxLoss()), 4),
        (PredictionMap(L.SquaredErrorLoss()), 2),
        (NormalizedOneVsRestMap(L.LogisticLoss()), 3),
        (
            TransformedTargetMap(L.SquaredErrorLoss(), PredictionMap(L.SquaredErrorLoss()), np.exp),
            2,
        ),
    ],
)
def test_metric_derivatives_equal_finite_differences(prediction_map, K):
    y, raw_prediction = sample_targets_and_raw(prediction_map.loss, K)
    offset = np.zeros(raw_prediction.shape)
    offset[1] = 1e-4
    forward, backward = (
        prediction_map.compute_metric_delta(y, raw_prediction, offset),
        prediction_map.compute_metric_delta(y, raw_prediction, -offset),
    )
    assert_allclose(
        (forward - backward) / 2e-4,
        prediction_map.compute_metric_gradient(y, raw_prediction)[1],
        rtol=1e-6,
    )
    scale, pointwise_hessian = prediction_map.compute_metric_hessian(y, raw_prediction)
    assert_allclose(
        (forward + backward) / 1e-8,
        scale * (pointwise_hessian @ offset)[1] / 1e-4,
        rtol=1e-4,
        atol=1e-6,
    )
