"""Small test objectives, and reference derivatives computed with dense linear algebra."""

import numpy as np
from scipy import sparse
from scipy.special import huber

from skinfluence._linalg.inverse_config import InverseConfig
from skinfluence._objective import losses
from skinfluence._objective.design_matrix import DesignMatrix
from skinfluence._objective.objective import Objective
from skinfluence._objective.pointwise_hessian import PointwiseHessian
from skinfluence._objective.weights import RowWeights
from skinfluence._optimize.iterate import Iterate
from skinfluence._optimize.minimize import minimize_objective


class HuberLoss(losses.Loss):
    """Huber loss with a threshold of 1: its curvature is discontinuous, but it has no margin."""

    is_smooth = False

    def compute_pointwise_loss(self, y, raw_prediction):
        return huber(1.0, raw_prediction - y).sum(axis=-2)

    def compute_gradient(self, y, raw_prediction):
        return np.clip(raw_prediction - y, -1, 1)

    def compute_pointwise_hessian(self, y, raw_prediction):
        return PointwiseHessian(1.0 * (np.abs(raw_prediction - y) < 1))


LOSSES = {
    "squares": (losses.SquaredErrorLoss(), 2),
    "logistic": (losses.LogisticLoss(), 1),
    "one_vs_rest": (losses.LogisticLoss(), 3),
    "hinge": (losses.SquaredHingeLoss(), 3),
    "huber": (HuberLoss(), 1),
    "poisson": (losses.TweedieLoss(1), 1),
    "softmax": (losses.SoftmaxLoss(), 4),
}


def make_objective(loss_name, n=40, d=5, l1=0.0, store=np.asarray, seed=0):
    (loss, K), rng = LOSSES[loss_name], np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.7) + (store is not sparse.csr_array) * 0.5
    class_indices = np.argmax(X[:, : max(K, 2)] + rng.gumbel(size=(n, max(K, 2))), axis=1)
    y = (
        rng.poisson(2, (K, n)) * 1.0
        if loss_name in ("squares", "huber", "poisson")
        else loss.encode_targets(class_indices, max(K, 2))
    )
    sample_weight, unit_weight = rng.uniform(0.5, 2, n), np.ones((1, 1))
    weights = RowWeights(
        sample_weight[None], np.zeros((1, n), np.intp), unit_weight, unit_weight, sample_weight
    )
    penalty_mask = np.append(np.ones(d), 0)[None]
    return Objective(
        DesignMatrix(store(X), True),
        loss,
        y,
        weights,
        0.7 * penalty_mask,
        l1 * penalty_mask if l1 else None,
    )


def compute_optimum(loss_name, inverse_kind="factor", **objective_options):
    objective = make_objective(loss_name, **objective_options)
    return minimize_objective(
        Iterate(objective, objective.build_initial_params()), InverseConfig(inverse_kind, "double")
    )


def compute_dense_gradient(objective, theta, weights=None):
    Z, weights = (
        objective.design.to_dense(),
        objective.weights.values if weights is None else weights,
    )
    return (
        weights * objective.loss.compute_gradient(objective.y, theta @ Z.T)
    ) @ Z + objective.l2 * theta


def compute_numerical_hessian(objective, theta, weights=None):
    """Compute the Hessian, (K p, K p), by central differences of the gradient."""
    offsets = 1e-5 * np.eye(theta.size).reshape(-1, *theta.shape)
    columns = [
        compute_dense_gradient(objective, theta + offset, weights)
        - compute_dense_gradient(objective, theta - offset, weights)
        for offset in offsets
    ]
    return np.reshape(columns, (theta.size, -1)) / 2e-5


def solve_with_pseudoinverse(H, b):
    return (np.linalg.pinv(H, rcond=1e-8) @ b.ravel()).reshape(b.shape)


def compute_inverse_hessian_forms(iterate):
    """Compute zᵀ H⁻¹ z for each row, (n, K, K)."""
    (K, p), Z = iterate.theta.shape, iterate.objective.design.to_dense()
    H = compute_numerical_hessian(iterate.objective, iterate.theta)
    if iterate.objective.loss.is_coupled:
        centering = np.kron(np.eye(K) - 1 / K, np.eye(p))
        H = centering @ H @ centering
    return np.einsum("np,kplq,nq->nkl", Z, np.linalg.pinv(H, rcond=1e-8).reshape(K, p, K, p), Z)


def compute_kkt_violation(objective, theta, weights=None):
    """Return the largest absolute entry of the minimum-norm subgradient."""
    gradient = compute_dense_gradient(objective, theta, weights)
    l1 = 0 if objective.l1 is None else objective.l1
    return np.where(
        theta == 0, np.maximum(np.abs(gradient) - l1, 0), np.abs(gradient + l1 * np.sign(theta))
    ).max()
