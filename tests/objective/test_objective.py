"""The design matrix, Hessian and perturbed objectives, against dense algebra and scikit-learn."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

from skinfluence._objective.design_matrix import DesignMatrix
from skinfluence._objective.perturbation import AddedRows, Perturbation, build_indicator_matrix
from skinfluence._objective.scaling.scaler_updates import ScalerUpdates
from skinfluence._objective.weights import RowWeights
from skinfluence._optimize.iterate import Iterate
from skinfluence._sklearn.pipeline.scalers import build_scaler_update

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array])
def test_design_matrix_products_equal_dense_algebra(container, has_intercept):
    X = RNG.integers(-4, 5, (30, 60)) * (RNG.random((30, 60)) < 0.03)
    design, Z = (
        DesignMatrix(container(X * 1.0), has_intercept),
        np.hstack([X, np.ones((30, int(has_intercept)))]),
    )
    V, G, column_indices = (
        RNG.normal(size=(2, 3, design.p)),
        RNG.normal(size=(2, 3, 30)),
        np.r_[3:20, design.p - 1],
    )
    assert_allclose(design.matmul(V), V @ Z.T, atol=1e-12)
    assert_allclose(design.float32_copy.matmul(V), V @ Z.T, atol=1e-5)
    assert_allclose(design.rmatmul(G), G @ Z, atol=1e-12)
    assert_allclose(design.compute_row_sum_squares(V), V @ (Z**2).T, atol=1e-12)
    assert_allclose(design.compute_column_sum_squares(G), G @ Z**2, atol=1e-12)
    assert_allclose(
        design.compute_weighted_gram(G[0, 0], column_indices, np.float64),
        (Z.T * G[0, 0] @ Z)[np.ix_(column_indices, column_indices)],
        atol=1e-12,
    )


@pytest.mark.parametrize("loss_name", dense.LOSSES)
def test_hessian_operator_equals_numerical_hessian(loss_name):
    objective = dense.make_objective(loss_name)
    iterate = Iterate(objective, RNG.normal(size=objective.shape) / 3)
    H, V = (
        dense.compute_numerical_hessian(objective, iterate.theta),
        RNG.normal(size=(3, *objective.shape)),
    )
    expected_hvps = V.reshape(3, -1) @ H
    assert_allclose(iterate.gradient, dense.compute_dense_gradient(objective, iterate.theta))
    assert_allclose(
        iterate.hessian.compute_hvp(V).reshape(3, -1), expected_hvps, rtol=1e-6, atol=1e-7
    )
    assert_allclose(
        iterate.hessian.compute_quadratic_form(V), (expected_hvps * V.reshape(3, -1)).sum(axis=1)
    )
    assert_allclose(
        np.broadcast_to(iterate.hessian.compute_diagonal(), objective.shape).ravel(),
        np.diag(H),
        rtol=1e-6,
    )


DROPPED_AND_ADDED_ROWS = [([3], []), ([0, 1, 2, 7], []), ([], [0]), ([5], [1, 2]), ([], [])]


def make_perturbation(new_rows):
    dropped, added = (
        [np.array(row_indices, np.intp) for row_indices in groups]
        for groups in zip(*DROPPED_AND_ADDED_ROWS, strict=True)
    )
    return Perturbation(
        build_indicator_matrix(dropped, 12), build_indicator_matrix(added, 3), new_rows
    )


def test_perturbed_balanced_weights_equal_sklearn():
    class_indices, ones = np.arange(15) % 3, np.ones(15)
    class_weights = np.full((1, 3), 1.0)
    weights = RowWeights(
        ones[None, :12],
        class_indices[None, :12],
        class_weights,
        class_weights,
        ones[:12],
        "balanced",
        True,
    )
    objective = dense.make_objective("logistic", n=12)
    new_rows = AddedRows(
        objective.design.select_rows(slice(3)),
        objective.y[:, :3],
        weights.build_for_new_rows(ones[12:], class_indices[None, 12:]),
    )
    batch = type(objective)(**vars(objective) | {"weights": weights}).apply_perturbation(
        make_perturbation(new_rows)
    )
    for (dropped, added), actual in zip(DROPPED_AND_ADDED_ROWS, batch.weights[:, 0], strict=True):
        row_indices = np.r_[np.delete(np.arange(12), dropped), 12 + np.array(added, int)]
        assert_allclose(
            actual[row_indices], compute_sample_weight("balanced", class_indices[row_indices])
        )
        assert not np.delete(actual, row_indices).any()


@pytest.mark.parametrize(
    "scaler",
    [
        StandardScaler(),
        StandardScaler(with_mean=False),
        MinMaxScaler((-1, 3)),
        MaxAbsScaler(),
        RobustScaler(),
        RobustScaler(with_centering=False, quantile_range=(5, 80), unit_variance=True),
    ],
    ids=repr,
)
def test_shift_and_scale_ratio_equal_refitted_scaler(scaler):
    X = RNG.normal(2, 3, (15, 20))
    Z = scaler.fit(X[:12]).transform(X)
    weights = dense.make_objective("logistic", n=3).weights
    perturbation = make_perturbation(
        AddedRows(DesignMatrix(Z[12:], True), np.ones((1, 3)), weights)
    )
    shifts, scale_ratios = ScalerUpdates(
        build_column_updates(scaler, Z[:12]), 21, True
    ).compute_shift_and_scale(Z[:12], perturbation)
    for (dropped, added), shift, scale_ratio in zip(
        DROPPED_AND_ADDED_ROWS, shifts[:, :20], scale_ratios[:, :20], strict=True
    ):
        scaler.fit(np.vstack([np.delete(X[:12], dropped, axis=0), X[12:][added]]))
        assert_allclose((Z - shift) / scale_ratio, scaler.transform(X), atol=1e-10)


def build_column_updates(scaler, Z):
    column_indices = np.arange(Z.shape[1])
    return (build_scaler_update(scaler, Z, column_indices, column_indices, 1.0, None),)


def test_refitted_scaler_multiplies_l2_by_variance_and_l1_by_std():
    scaler = StandardScaler()
    objective = dense.make_objective("logistic", l1=2, store=scaler.fit_transform)
    Z = objective.design.X
    objective = replace(
        objective, scaler_updates=ScalerUpdates(build_column_updates(scaler, Z), 6, False)
    )
    batch = objective.apply_perturbation(Perturbation.from_dropped_rows([np.arange(10)], 40))
    assert_allclose(batch.l2.ravel(), [*0.7 * Z[10:].var(axis=0), 0])
    assert_allclose(batch.l1.ravel(), [*2 * Z[10:].std(axis=0), 0])
