"""Preconditioned L-BFGS on a batch of m smooth objectives at once.

The objectives differ only in their row weights and penalties, so they share every product with the
design matrix, and one preconditioner M ≈ H⁻¹. Each has its own history, step lengths and stopping
test. Parameters, gradients and directions are (m, K, p), and `compute_batched_dot` returns one
inner product per objective, (m,).

The method is Algorithms 7.4 and 7.5 of Nocedal and Wright (2006), with ``γ M`` as the initial
inverse Hessian. M is already well scaled, so γ differs from the book's: it starts at 1, and is
below 1 only while line searches keep shortening the steps. `owlqn` extends it to an L1 penalty.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._objective.objective import Objective, ObjectiveBatch
from .._utils.arrays import TINY, compute_batched_dot, expand_batch_dims, safe_divide
from .._utils.typing import Array
from .batch_state import BatchState, InitialState
from .line_search import run_line_search

Preconditioner = Callable[[Array], Array]

# The number of stored curvature pairs. With more parameters than rows, a long history costs more
# than the iterations that it saves.
HISTORY_SIZE = 8
_WIDE_DESIGN_HISTORY_SIZE = 3
# A pair whose curvature s · y is below this fraction of its step's squared H-norm is rounding
# noise, as along collinear columns.
_MIN_PAIR_CURVATURE_RATIO = 1e-9
# Lower bound on the preconditioner's scale factor γ.
_MIN_GAMMA = 0.1
# `diagonal_decrement` ignores the preconditioner and is inaccurate, so it may exceed the tolerance
# by this factor.
_DIAGONAL_DECREMENT_TOL_MULTIPLE = 1e3


class BatchMinimizationResult(NamedTuple):
    # Each objective's final parameters minus the initial ones, (m, K, p).
    param_deltas: Array
    # The final squared Newton decrement of unconverged objectives; zero for converged ones, (m,).
    remaining_decrement: Array


class SearchDirection(NamedTuple):
    # The quasi-Newton step d, (m, K, p).
    direction: Array
    # The squared Newton decrement ``−∇J · d``, (m,). It estimates the squared distance to the
    # minimum in the H-norm, ``‖v‖² = vᵀ H v``.
    decrement: Array
    # The decrement estimated from the Hessian's diagonal. Only OWL-QN sets it, since its M does not
    # cover the parameters at zero.
    diagonal_decrement: Array | float = 0.0


class CurvaturePair(NamedTuple):
    # A step s and the change y in the gradient over it, both (m, K, p).
    param_step: Array
    gradient_delta: Array
    # ρ = 1 / (s · y), (m,). At zero, an objective ignores this pair.
    rho: Array


class LbfgsHistory:
    """The latest curvature pairs, which define each objective's approximate inverse Hessian."""

    def __init__(self, max_pairs: int) -> None:
        self.max_pairs = max_pairs
        self.pairs: list[CurvaturePair] = []

    def append_pair(
        self, param_step: Array, gradient_delta: Array, squared_step_norm: Array
    ) -> None:
        """Store a pair. `squared_step_norm` is the line search's estimate of ``sᵀ H s``, (m,)."""
        curvature = compute_batched_dot(param_step, gradient_delta)
        is_usable = curvature > _MIN_PAIR_CURVATURE_RATIO * squared_step_norm
        # The reciprocal of a curvature that is close to underflow would overflow.
        float_info = np.finfo(param_step.dtype)
        is_usable &= curvature > float_info.tiny / float_info.eps
        rho = safe_divide(1.0, np.where(is_usable, curvature, 0))
        new_pair = CurvaturePair(param_step, gradient_delta, rho)
        self.pairs = [*self.pairs, new_pair][-self.max_pairs :]

    def reset_objectives(self, reset_mask: Array) -> None:
        """Clear the history of the objectives where `reset_mask` is True."""
        for pair in self.pairs:
            pair.rho[reset_mask] = 0

    def retain_objectives(self, keep_mask: Array) -> None:
        """Discard the objectives where `keep_mask` is False."""
        self.pairs = [CurvaturePair(*(array[keep_mask] for array in pair)) for pair in self.pairs]

    def compute_two_loop_direction(
        self,
        gradient: Array,
        preconditioner: Preconditioner,
        gamma: Array,
        param_mask: Array | None = None,
    ) -> Array:
        """Compute the L-BFGS direction r ≈ −H⁻¹ ∇J, (m, K, p), by the two-loop recursion.

            q = −∇J
            newest pair first:   α = ρ s · q,   q ← q − α y
            r = γ M q
            oldest pair first:   β = ρ y · r,   r ← r + (α − β) s

        If `param_mask` is given, the updates are restricted to the parameters where it is True.
        """
        q = -gradient
        alphas = []
        for pair in reversed(self.pairs):
            alpha = pair.rho * compute_batched_dot(pair.param_step, q)
            q -= _scale_batch_members(alpha, pair.gradient_delta, param_mask)
            alphas.append(alpha)
        r = _scale_batch_members(gamma, preconditioner(q).astype(q.dtype, copy=False), param_mask)
        for pair, alpha in zip(self.pairs, reversed(alphas), strict=True):
            beta = pair.rho * compute_batched_dot(pair.gradient_delta, r)
            r += _scale_batch_members(alpha - beta, pair.param_step, param_mask)
        return r


def _scale_batch_members(factors: Array, batch_vectors: Array, param_mask: Array | None) -> Array:
    """Multiply `batch_vectors`, (m, K, p), by `factors`, (m,), in the vectors' dtype."""
    if param_mask is not None:
        batch_vectors = batch_vectors * param_mask
    return expand_batch_dims(factors).astype(batch_vectors.dtype) * batch_vectors


class Lbfgs:
    """One L-BFGS run on a batch. Its arrays hold only the objectives that are still active.

    Each objective starts at `initial_state`, plus its `initial_deltas` if given. If these are the
    Newton steps ``H⁻¹ rhs``, then `rhs` yields the H-norm of Δθ without a Hessian-vector product,
    and the first curvature pair.
    """

    # After convergence, a final full step is safe without a line search.
    is_final_full_step_safe = True

    def __init__(
        self,
        batch: ObjectiveBatch,
        initial_state: InitialState,
        preconditioner: Preconditioner,
        initial_deltas: Array | None = None,
        rhs: Array | None = None,
        dtype: Any = np.float64,
    ) -> None:
        self.initial_state = initial_state
        self.preconditioner = preconditioner
        self.state = BatchState(batch, initial_state, initial_deltas, dtype)
        self.gradient = self.state.compute_gradient()
        is_wide = initial_state.theta.shape[1] >= batch.design.n
        self.history = LbfgsHistory(_WIDE_DESIGN_HISTORY_SIZE if is_wide else HISTORY_SIZE)
        self.rhs = None
        if rhs is not None:
            # `param_deltas` is zero where BatchState rejected the warm start.
            is_warm_started = self.state.param_deltas.any(axis=(1, 2), keepdims=True)
            self.rhs = np.where(is_warm_started, rhs, 0).astype(dtype, copy=False)
            self._append_warm_start_pair(self.rhs)
        self.gamma = np.ones(len(batch))
        # A step with an exact line search has the squared H-norm step_length × decrement. Steps are
        # nearly H-conjugate, so the sum of these approximates the squared H-norm of Δθ.
        self.squared_step_norm_sum = np.zeros(len(batch))
        # True where the objective is unbounded below, which stops its iterations.
        self.is_unbounded = np.zeros(len(batch), bool)

    def minimize_batch(
        self, rtol: Array | float, atol: float, max_iter: int
    ) -> BatchMinimizationResult:
        """Iterate until each squared decrement is at most ``γ (rtol² ‖Δθ‖² + atol)``.

        ‖Δθ‖ is the H-norm of the parameter delta, and `rtol` is a scalar or (m,). An objective also
        stops after `max_iter` steps, or if it is unbounded below; its `remaining_decrement` is then
        positive.
        """
        m = len(self.gradient)
        result = BatchMinimizationResult(np.zeros(self.gradient.shape), np.zeros(m))
        rtol = np.broadcast_to(rtol, m)
        # Indices into the original batch of the objectives that are still active.
        active_indices = np.arange(m)
        for iteration in range(max_iter + 1):
            direction, decrement, diagonal_decrement = self.compute_search_direction()
            # The decrement scales with γ, so the tolerance must too.
            tolerance = (
                rtol[active_indices] ** 2 * self._estimate_squared_delta_norms() + atol
            ) * self.gamma
            is_converged = (decrement <= tolerance) & (
                diagonal_decrement <= _DIAGONAL_DECREMENT_TOL_MULTIPLE * tolerance
            )
            remaining_decrement = np.maximum(decrement, diagonal_decrement)
            result.remaining_decrement[active_indices] = np.where(
                is_converged, 0, remaining_decrement
            )

            should_stop = is_converged | self.is_unbounded | (iteration == max_iter)
            result.param_deltas[active_indices[should_stop]] = self.state.param_deltas[should_stop]
            if self.is_final_full_step_safe:
                result.param_deltas[active_indices[is_converged]] += direction[is_converged]
            if should_stop.all():
                break
            if should_stop.any():
                keep_mask = ~should_stop
                self._retain_objectives(keep_mask)
                active_indices = active_indices[keep_mask]
                direction = direction[keep_mask]
                decrement = decrement[keep_mask]
            self.take_line_search_step(direction, decrement)
        return result

    def compute_search_direction(self) -> SearchDirection:
        """Compute the quasi-Newton direction and its decrement at the current iterate."""
        direction = self.history.compute_two_loop_direction(
            self.gradient, self.preconditioner, self.gamma
        )
        return SearchDirection(direction, -compute_batched_dot(self.gradient, direction))

    def take_line_search_step(self, direction: Array, decrement: Array) -> None:
        """Run a line search along `direction`, then update the state, the history and γ."""
        is_first_step = not self.history.pairs
        step_length = self.find_step_lengths(direction, decrement, np.full(len(direction), np.inf))
        param_step = expand_batch_dims(step_length).astype(direction.dtype) * direction
        self.commit_step(self.state.param_deltas + param_step, param_step, step_length * decrement)
        # A preconditioner that keeps overshooting would cost a second trial at every step, so γ is
        # reduced. The first step has no history, and does not predict the later lengths.
        if not is_first_step:
            self.gamma = np.clip(self.gamma * step_length, _MIN_GAMMA, 1)

    def find_step_lengths(self, direction: Array, decrement: Array, max_length: Array) -> Array:
        """Return the step lengths, (m,), and update the state's predictions to them."""
        step_length = run_line_search(
            self.state, direction, np.maximum(decrement, TINY), max_length
        )
        # The line search returns zero where it finds no minimum along the direction.
        self.is_unbounded = (step_length == 0) & (max_length > 0)
        return step_length

    def commit_step(self, param_deltas: Array, param_step: Array, squared_step_norm: Array) -> None:
        """Update the parameters, gradient and history. The predictions must be up to date."""
        self.state.param_deltas = param_deltas
        gradient = self.state.compute_gradient()
        self.history.append_pair(param_step, gradient - self.gradient, squared_step_norm)
        self.gradient = gradient
        self.squared_step_norm_sum += squared_step_norm

    def _append_warm_start_pair(self, rhs: Array) -> None:
        """Store the warm start s as a step, so that the history knows the curvature along it.

        That is the direction in which a dropped row makes the preconditioner most inaccurate. The
        gradient before the step would cost a product with the design matrix. It is nearly parallel
        to `rhs`, (m, K, p), so with the slope φ′(0) along s it is taken as

            ∇J(θ₀) ≈ rhs φ′(0) / (rhs · s),

        which keeps the curvature ``s · y`` exact.
        """
        param_step = self.state.param_deltas
        squared_step_norm = np.abs(compute_batched_dot(rhs, param_step))
        rhs_coef = safe_divide(self.state.warm_start_slope, squared_step_norm)
        gradient_delta = self.gradient - _scale_batch_members(rhs_coef, rhs, None)
        self.history.append_pair(param_step, gradient_delta, squared_step_norm)

    def _estimate_squared_delta_norms(self) -> Array:
        """Estimate ``Δθᵀ H Δθ`` for each objective, (m,).

        After a warm start, ``H Δθ ≈ rhs``. Otherwise Δθ is the sum of the steps so far.
        """
        if self.rhs is None:
            return self.squared_step_norm_sum
        norms_from_rhs = np.abs(compute_batched_dot(self.rhs, self.state.param_deltas))
        return np.where(norms_from_rhs > 0, norms_from_rhs, self.squared_step_norm_sum)

    def _retain_objectives(self, keep_mask: Array) -> None:
        self.state.retain_objectives(keep_mask)
        self.history.retain_objectives(keep_mask)
        self.gradient = self.gradient[keep_mask]
        self.gamma = self.gamma[keep_mask]
        self.squared_step_norm_sum = self.squared_step_norm_sum[keep_mask]
        if self.rhs is not None:
            self.rhs = self.rhs[keep_mask]


def count_floats_per_objective(objective: Objective) -> int:
    """Estimate the number of floats that a run allocates per objective in its batch."""
    K, p = objective.shape
    # The curvature pairs, and the working arrays of the state and the line search.
    prediction_floats = 7 * objective.design.n
    param_floats = (2 * HISTORY_SIZE + 8) * p
    return K * (prediction_floats + param_floats)
