"""A small, dense lasso problem, solved by an active-set method.

It is the feature-sign search of Lee, Battle, Raina and Ng (2007), except that several
coefficients may enter or leave at once.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from .._utils.arrays import safe_divide
from .._utils.blas import limit_scipy_threads
from .._utils.typing import Array

# A gradient violates the KKT conditions if it exceeds its L1 penalty by this relative tolerance.
_KKT_RELATIVE_TOL = 1e-10
# The number of breakpoints along a step at which the objective is evaluated.
_MAX_BREAKPOINT_TRIALS = 6


def solve_lasso(H: Array, theta: Array, gradient: Array, l1: Array) -> Array:
    """Minimize ``gradient · x + ½ xᵀ H x + l1 · |theta + x|`` over x.

    `H` is (P, P) and positive definite; the other arguments and x are (P,). The problem is solved
    with H scaled to a unit diagonal. Where ``theta + x`` is zero, x is exactly ``−theta``.
    """
    scale = np.sqrt(safe_divide(1.0, H.diagonal()))
    scaled_H = H * scale * scale[:, None]
    np.fill_diagonal(scaled_H, 1)
    scaled_theta = safe_divide(theta, scale)
    x = _run_feature_sign_search(scaled_H, scaled_theta, gradient * scale, l1 * scale)
    return np.where(scaled_theta + x == 0, -theta, x * scale)


def _run_feature_sign_search(H: Array, theta: Array, gradient: Array, l1: Array) -> Array:
    """Solve the problem of `solve_lasso` by iterating on the signs of ``theta + x``.

    Fixed signs make the objective quadratic, so each iteration takes a Newton step on the active
    set. Coefficients that would cross zero leave that set. If none does, those with at least half
    the largest KKT violation ``|gradient + H x| − l1`` enter it, until there is no violation.
    """
    x = np.zeros(len(H))
    signs = np.sign(theta)
    is_penalized = l1 > 0
    for _ in range(100 + 10 * len(H)):
        coef = theta + x
        subgradient = gradient + H @ x + l1 * signs
        newton_step = _compute_restricted_newton_step(
            H, subgradient, free_mask=(signs != 0) | ~is_penalized
        )
        crosses_zero = is_penalized & ((coef + newton_step) * signs < 0)
        has_wrong_sign = crosses_zero & (coef == 0)
        if has_wrong_sign.any():
            # Of the coefficients that entered together, at least one moves with its assumed sign.
            signs[has_wrong_sign] = 0
        elif crosses_zero.any():
            x = _find_best_breakpoint_solution(H, theta, x, subgradient, newton_step, crosses_zero)
            signs = np.sign(theta + x)
        else:
            x += newton_step
            signs = np.sign(theta + x)
            smooth_gradient = gradient + H @ x
            kkt_violation = np.abs(smooth_gradient) - l1 * (1 + _KKT_RELATIVE_TOL)
            kkt_violation[(signs != 0) | ~is_penalized] = 0
            if kkt_violation.max(initial=0) <= 0:
                break
            is_entering = kkt_violation >= kkt_violation.max() / 2
            signs[is_entering] = -np.sign(smooth_gradient[is_entering])
    return x


def _compute_restricted_newton_step(H: Array, subgradient: Array, free_mask: Array) -> Array:
    """Compute ``−H⁻¹ subgradient`` restricted to `free_mask`, with zeros elsewhere, (P,)."""
    newton_step = np.zeros(len(H))
    if free_mask.any():
        with limit_scipy_threads(free_mask.sum()):
            factor = cho_factor(
                H[np.ix_(free_mask, free_mask)], overwrite_a=True, check_finite=False
            )
            newton_step[free_mask] = -cho_solve(factor, subgradient[free_mask], check_finite=False)
    return newton_step


def _find_best_breakpoint_solution(
    H: Array, theta: Array, x: Array, subgradient: Array, newton_step: Array, crosses_zero: Array
) -> Array:
    """Return x after a partial `newton_step`, with coefficients clamped once they reach zero.

    A breakpoint is a step length at which a coefficient reaches zero. Of a few breakpoints with
    geometrically spaced ranks, the one whose step s minimizes ``subgradient · s + ½ sᵀ H s`` is
    chosen.
    """
    length_to_zero = np.full(len(x), np.inf)
    length_to_zero[crosses_zero] = -(theta + x)[crosses_zero] / newton_step[crosses_zero]
    breakpoints = np.sort(length_to_zero[crosses_zero])
    trial_indices = (
        np.unique(np.geomspace(1, len(breakpoints), _MAX_BREAKPOINT_TRIALS).round().astype(int)) - 1
    )
    trial_lengths = breakpoints[trial_indices]
    trial_steps = np.minimum(trial_lengths[:, None], length_to_zero) * newton_step
    objective_deltas = trial_steps @ subgradient + ((trial_steps @ H) * trial_steps).sum(axis=1) / 2
    best_index = np.argmin(objective_deltas)
    return np.where(
        length_to_zero <= trial_lengths[best_index], -theta, x + trial_steps[best_index]
    )
