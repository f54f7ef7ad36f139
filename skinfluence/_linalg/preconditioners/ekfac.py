"""A Kronecker-factored preconditioner of a softmax on dense rows."""

from functools import cached_property

import numpy as np
from numpy.linalg import eigh

from ..._objective.design_matrix import DesignMatrix
from ..._objective.hessian import Hessian
from ..._utils.arrays import safe_divide
from ..._utils.memory import generate_batches
from ..._utils.typing import Array
from ..inverse import InverseHessianOperator
from .mean_field import MeanFieldPreconditioner, from_centered_coordinates, to_centered_coordinates
from .subsample import subsample_hessian

# Heuristic: the rows per column that estimate the covariance well enough for a preconditioner.
_SUBSAMPLE_ROWS_PER_COLUMN = 16
# Heuristic: columns whose scales differ by less than this factor need no equilibration.
_MAX_COLUMN_SCALE_RATIO = 30
# The smallest eigenvalue of an equilibrated covariance that float32 products resolve.
_MIN_EIGENVALUE = 1e-6


class EKFACPreconditioner(MeanFieldPreconditioner):
    """One basis Q that decorrelates the columns for all classes, with a diagonal per class.

    Class k's block is inverted as ``Q diag(Qᵀ H_k Q)⁻¹ Qᵀ``. This is the eigenvalue-corrected
    Kronecker factorization, EK-FAC (George et al., 2018), with each class centred separately.
    """

    # The column means, (d,), the basis, (d, d), and the training rows in that basis.
    mean: Array
    basis: Array
    rotated_design: DesignMatrix

    def __init__(
        self, hessian: Hessian, previous_inverse: InverseHessianOperator | None = None
    ) -> None:
        self.hessian = hessian
        design = hessian.design
        if (
            isinstance(previous_inverse, EKFACPreconditioner)
            and previous_inverse.hessian.design is design
        ):
            self.mean = previous_inverse.mean
            self.basis = previous_inverse.basis
            self.rotated_design = previous_inverse.rotated_design
        else:
            self.mean, self.basis = _compute_shared_eigenbasis(hessian)
            self.rotated_design = self._rotate_design(design)
        self.center, diagonal = self._compute_feature_moments(
            self.rotated_design, np.abs(hessian.pointwise_hessian.compute_diagonal())
        )
        self.inverse_diagonal = safe_divide(1.0, diagonal)
        self.apply_cost = 4.0 * hessian.n_distinct_outputs * design.p**2

    def solve_per_output(self, B: Array) -> Array:
        Q = self._basis_with_intercept.astype(B.dtype, copy=False)
        rotated = (B.reshape(-1, len(Q)) @ Q).reshape(B.shape)
        solution = to_centered_coordinates(rotated, self.center) * self.inverse_diagonal
        solution = from_centered_coordinates(solution, self.center).astype(B.dtype)
        return (solution.reshape(-1, len(Q)) @ Q.T).reshape(B.shape)

    @cached_property
    def _basis_with_intercept(self) -> Array:
        """Q, (p, p), which maps ``[x, 1]`` to ``[(x − mean) basis, 1]``."""
        d = len(self.basis)
        Q = np.eye(self.hessian.design.p)
        Q[:d, :d] = self.basis
        Q[d:, :d] = -self.mean @ self.basis
        return Q

    def _transform_design(self, design: DesignMatrix | None) -> DesignMatrix:
        return self.rotated_design if design is None else self._rotate_design(design)

    def _get_penalty_diagonal(self) -> Array:
        return self.hessian.l2 @ self._basis_with_intercept**2

    def _rotate_design(self, design: DesignMatrix) -> DesignMatrix:
        """Return the design matrix of ``(X − mean) basis``, in float32."""
        rotated = np.empty((design.n, design.d), np.float32)
        basis = self.basis.astype(np.float32)
        for batch in generate_batches(design.n, design.d, max_mib=8):
            X = design.select_rows(batch).to_dense()[:, : design.d] - self.mean
            np.matmul(X.astype(np.float32), basis, out=rotated[batch])
        return DesignMatrix(rotated, design.has_intercept, dtype=np.float32)


def _compute_shared_eigenbasis(hessian: Hessian) -> tuple[Array, Array]:
    """Compute the column means, (d,), and a basis that diagonalises the mean class block, (d, d).

    The block is ``(X − mean)ᵀ diag(D̄) (X − mean) + diag(l2)``, where D̄ is the curvature
    averaged over classes, estimated from a subsample of rows. The basis diagonalises
    ``diag(l2)`` too. The means are weighted by D̄, and are zero without an intercept.
    """
    d = hessian.design.d
    subsample = subsample_hessian(hessian, _SUBSAMPLE_ROWS_PER_COLUMN * hessian.design.p)
    curvature = np.abs(subsample.pointwise_hessian.compute_diagonal()).mean(axis=0)
    l2 = hessian.l2[:, :d].mean(axis=0)
    X = subsample.design.to_dense()[:, :d]
    mean = np.zeros(d)
    if subsample.design.has_intercept:
        mean = safe_divide(curvature @ X, curvature.sum())
    X -= mean
    mean_block = DesignMatrix(X, False).compute_weighted_gram(
        curvature, np.arange(d), np.float32
    ) + np.diag(l2)

    scale = np.sqrt(safe_divide(1.0, mean_block.diagonal()))
    if np.ptp(l2) == 0 and scale.max() < _MAX_COLUMN_SCALE_RATIO * scale.min():
        # A uniform penalty is diagonal in any orthogonal basis.
        return mean, eigh(mean_block)[1] * np.median(scale)
    # Whiten the block, then rotate so that the penalty is diagonal too.
    eigenvalues, eigenvectors = eigh(mean_block * scale * scale[:, None])
    whitening = scale[:, None] * eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
    rotation = eigh(whitening.T * l2 @ whitening)[1]
    return mean, whitening @ rotation
