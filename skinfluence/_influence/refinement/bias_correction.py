"""Correct the bias of Newton steps computed with a preconditioner, from a sample of refits.

Approximate leverages have a systematic error that is common to all rows. So the errors of the
steps' leave-one-out predictions are regressed on a few terms, and the fit corrects all steps.
"""

from dataclasses import replace

import numpy as np

from ..._linalg.leverage import InverseHessianForm
from ..._objective.pointwise_hessian import PointwiseHessian
from ..._utils.arrays import compute_batched_dot, safe_divide
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array, IndexArray
from ..estimates.chebyshev import ClassSparseVectors, compute_chebyshev_correction
from ..estimates.error_model import reduce_chebyshev_corrected_error
from ..estimates.newton_steps import NewtonSteps
from ..refit.cache import RefitCache
from ..refit.deltas import compute_refit_deltas, draw_systematic_sample

_REFIT_SAMPLE_SIZE = 20
# Measured on embeddings and images: the ratio of the Chebyshev correction's effect on test rows to
# its effect on training rows.
_TEST_ROW_CHEBYSHEV_SHRINKAGE = 0.95


def correct_leverage_bias(steps: NewtonSteps, executor: ParallelExecutor) -> NewtonSteps:
    """Return bias-corrected leave-one-out steps, or `steps` itself if the inverse is exact.

    A sample of rows, drawn in proportion to `squared_norm`, is refitted. The fitted bias b, (K, n),
    is added to each row's prediction change Δ, and ``D b`` to its dual coefficient. Where
    Chebyshev's correction applies, it is added to the right-hand sides, scaled by its regression
    slope on the same sample.
    """
    optimum = steps.optimum
    if optimum.inverse.is_exact or not steps.squared_norm.any():
        return steps
    curvature = optimum.hessian.pointwise_hessian
    loo_leverage = optimum.leverage.compute_leave_one_out_form(curvature)
    regressors = _build_leverage_bias_regressors(
        loo_leverage, curvature, optimum.pointwise_gradient
    )
    chebyshev = compute_chebyshev_correction(steps)
    if chebyshev is not None:
        # Under the Hessian without the row, a change δ grows to (I − L D)⁻¹ δ.
        regressors.append(chebyshev.raw_delta + loo_leverage @ (curvature @ chebyshev.raw_delta))

    sample_indices = np.unique(draw_systematic_sample(steps.squared_norm, _REFIT_SAMPLE_SIZE))
    refit_results = list(compute_refit_deltas(steps, sample_indices, "self_prediction", executor))
    bias = _estimate_raw_delta_bias(steps, sample_indices, refit_results, regressors)
    steps = replace(
        steps,
        self_raw_delta=steps.self_raw_delta + bias,
        dual_coef=steps.dual_coef + curvature @ bias,
        # Later refits start from other steps, so they differ within their tolerance.
        refit_cache=RefitCache(),
    )
    if chebyshev is None:
        return steps

    chebyshev_scale = _TEST_ROW_CHEBYSHEV_SHRINKAGE * np.clip(
        _estimate_chebyshev_slope(steps, chebyshev.rhs, refit_results), 0, 1
    )
    rhs_term = replace(chebyshev.rhs, values=chebyshev_scale * chebyshev.rhs.values)
    return replace(
        steps,
        other_rhs_terms=(*steps.other_rhs_terms, rhs_term),
        predicted_relative_error=reduce_chebyshev_corrected_error(
            steps.predicted_relative_error, is_corrected=rhs_term.storage_indices >= 0
        ),
    )


def _build_leverage_bias_regressors(
    loo_leverage: InverseHessianForm, curvature: PointwiseHessian, pointwise_gradient: Array
) -> list[Array]:
    """Return the changes in ``V g``, each (K, n), from two errors in the diagonal leverages V.

    V is `loo_leverage`. Its first error is a common scale factor. The second, for a softmax, is
    that it lacks the entries between classes, which are modeled as ``√(V_k V_l)`` times the
    normalized confusion between classes k and l.
    """
    sqrt_leverage = np.sqrt(loo_leverage.values)
    regressors = [sqrt_leverage**2 * pointwise_gradient]
    if curvature.outer_factor is not None:
        confusion = curvature.outer_factor @ curvature.outer_factor.T
        np.fill_diagonal(confusion, 0)
        scale = np.sqrt(safe_divide(1.0, confusion.sum(axis=1)))
        normalized_confusion = confusion * scale * scale[:, None]
        regressors.append(
            sqrt_leverage * (normalized_confusion @ (sqrt_leverage * pointwise_gradient))
        )
    return regressors


def _estimate_raw_delta_bias(
    steps: NewtonSteps,
    sample_indices: IndexArray,
    refit_results: list[tuple[IndexArray, Array]],
    regressors: list[Array],
) -> Array:
    """Regress the sample's errors in `self_raw_delta` on `regressors`, by weighted least squares.

    `refit_results` holds pairs of row indices and refitted parameter deltas. Return the fitted
    values for all rows, (K, n).
    """
    raw_errors = np.zeros(steps.self_raw_delta.shape)
    for row_indices, param_deltas in refit_results:
        raw_errors[:, row_indices] = (
            steps.compute_self_raw_deltas(row_indices, param_deltas)
            - steps.self_raw_delta[:, row_indices]
        )
    # Weight each error by its effect on the row's loss, divided by the H-norm of the row's step.
    gradient = steps.optimum.pointwise_gradient[:, sample_indices]
    weights = np.abs(gradient) / np.sqrt(steps.squared_norm[sample_indices])
    features = np.column_stack(
        [(values[:, sample_indices] * weights).ravel() for values in regressors]
    )
    target = (raw_errors[:, sample_indices] * weights).ravel()
    coef = np.linalg.lstsq(features, target, rcond=1e-6)[0]
    return np.tensordot(coef, regressors, 1)


def _estimate_chebyshev_slope(
    steps: NewtonSteps,
    chebyshev_rhs: ClassSparseVectors,
    refit_results: list[tuple[IndexArray, Array]],
) -> Array:
    """Regress the refits' residuals ``H Δθ − rhs`` on `chebyshev_rhs`, and return the slope.

    With u for a row's Chebyshev term and v for its residual, the slope is
    ``Σ w uᵀ H⁻¹ v / Σ w uᵀ H⁻¹ u``, where ``1 / w = √(uᵀ H⁻¹ u) ‖step‖``.
    """
    optimum = steps.optimum
    numerator = denominator = 0.0
    for row_indices, param_deltas in refit_results:
        predicted_rhs = chebyshev_rhs.compute_dense_vectors(row_indices)
        residual_rhs = optimum.hessian.compute_hvp(param_deltas) - steps.compute_rhs(row_indices)
        solution = optimum.inverse(predicted_rhs)
        squared_norm = compute_batched_dot(solution, predicted_rhs)
        # Without these weights, the largest steps would dominate the regression.
        weights = np.sqrt(safe_divide(1.0, np.abs(squared_norm) * steps.squared_norm[row_indices]))
        numerator += compute_batched_dot(solution, residual_rhs) @ weights
        denominator += squared_norm @ weights
    return safe_divide(numerator, denominator)
