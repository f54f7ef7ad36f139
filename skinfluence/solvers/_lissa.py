"""The stochastic LiSSA solver."""

from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Literal, Self

import numpy as np
from sklearn.utils import check_scalar

from .._linalg.cg import Solution, solve_conjugate_gradient
from .._linalg.inverse import InverseHessianOperator
from .._objective.hessian import Hessian
from .._utils.arrays import compute_batched_dot, expand_batch_dims, safe_divide
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array
from .._utils.validation import check_finite_scalar
from ._base import BaseSolver
from ._lissa_recursion import DivergenceError, LissaRecursion, compute_sampling_cdf

_MAX_RESTARTS = 500
# The number of training rows whose gradients are solved for, to detect divergence.
_PROBE_ROW_COUNT = 32


class LiSSA(BaseSolver):
    """Estimate the inverse Hessian from random batches (Agarwal, Bullins and Hazan).

    On the mean Hessian, penalty included, each repeat runs
    ``u ← v + u − (H_batch + damping·I) u / scale`` for `depth` iterations from ``u = v``
    and returns ``u / scale``. With a numeric `depth` and `scale` it is exactly that recursion.
    The defaults need no tuning: they precondition the recursion and restart it on the
    exact residual until the error is below `tol`.

    Parameters
    ----------
    depth : int or "auto", default="auto"
        Iterations per repeat. An integer depth is run in full, with no restarts.
    scale : float or "auto", default="auto"
        Must exceed the spectral norm of a batch's Hessian. If the recursion diverges,
        a ``ValueError`` suggests a stable scale.
    repeats : int, default=5
        Independent runs to average. The explainer's ``n_jobs`` runs them in parallel.
    batch_size : int or "auto", default="auto"
        Rows drawn per iteration, with replacement.
    damping : float, default=0.0
        Added to the diagonal of the mean Hessian. It biases the result.
    precondition : bool or "auto", default="auto"
        Whether to precondition each iteration; "auto" does unless `scale` is a number.
    tol : float, default=1e-2
        Tolerance on the relative error. Exceeding it issues a ``ConvergenceWarning``.

    See Also
    --------
    ConjugateGradient : A deterministic iterative solver.
    LiSSAErrorDisplay : Plot LiSSA's error by depth.
    fidelity_score : Score a solver's accuracy in a grid search.

    References
    ----------
    Agarwal, Bullins and Hazan (2017), Second-order stochastic optimization for machine learning in
    linear time.

    Koh and Liang (2017), Understanding black-box predictions via influence functions.

    Examples
    --------
    >>> from skinfluence import LiSSA
    >>> LiSSA(depth=1000, scale=10, batch_size=1)
    LiSSA(batch_size=1, depth=1000, scale=10)
    """

    runs_in_parallel = True
    _convergence_suggestion = (
        "Increase depth, repeats or batch_size, or leave depth and scale at 'auto'."
    )

    def __init__(
        self,
        depth: int | Literal["auto"] = "auto",
        scale: float | Literal["auto"] = "auto",
        repeats: int = 5,
        batch_size: int | Literal["auto"] = "auto",
        damping: float = 0.0,
        precondition: bool | Literal["auto"] = "auto",
        tol: float = 1e-2,
    ) -> None:
        self.depth = depth
        self.scale = scale
        self.repeats = repeats
        self.batch_size = batch_size
        self.damping = damping
        self.precondition = precondition
        self.tol = tol

    def check_params(self) -> None:
        """Raise a ``TypeError`` or ``ValueError`` if a parameter is invalid."""
        for name in ("depth", "batch_size"):
            if getattr(self, name) != "auto":
                check_scalar(getattr(self, name), name, Integral, min_val=1)
        if self.scale != "auto":
            check_finite_scalar(self.scale, "scale", min_val=0, include_boundaries="neither")
        if self.precondition != "auto":
            check_scalar(self.precondition, "precondition", (bool, np.bool_))
        check_scalar(self.repeats, "repeats", Integral, min_val=1)
        check_finite_scalar(self.damping, "damping", min_val=0)
        check_finite_scalar(self.tol, "tol", min_val=0, include_boundaries="neither")

    def fit(
        self,
        hessian: Hessian,
        inverse: InverseHessianOperator,
        runner: ParallelExecutor | None = None,
        seed: int = 0,
    ) -> Self:
        """Prepare to solve with `hessian`, and resolve the parameters that are "auto".

        Sets `scale_` and `batch_size_`. With ``scale="auto"``, the iterates are tail-averaged
        and, if the recursion is preconditioned, rows are drawn by importance sampling.
        """
        design = hessian.design
        hessian = replace(hessian, l2=hessian.l2 + design.n * self.damping)
        super().fit(hessian, inverse, runner, seed)
        is_auto_scale = self.scale == "auto"
        is_preconditioned = is_auto_scale if self.precondition == "auto" else self.precondition
        batch_size = self.batch_size
        if batch_size == "auto":
            # Heuristic: enough rows for their cost to match an iteration's fixed overhead.
            overhead = (
                600 * design.p + is_preconditioned * inverse.apply_cost / hessian.n_distinct_outputs
            )
            batch_size = int(min(design.n, max(256, overhead * design.n / design.matvec_cost)))
        recursion = LissaRecursion(
            hessian,
            inverse if is_preconditioned else None,
            1.0,
            batch_size,
            is_tail_averaged=is_auto_scale,
        )
        if is_preconditioned and is_auto_scale:
            recursion = replace(recursion, sampling_cdf=compute_sampling_cdf(hessian, inverse))
        scale = _estimate_stable_scale(recursion) if self.scale == "auto" else self.scale
        self._recursion = replace(recursion, scale=float(scale))
        self.scale_, self.batch_size_ = self._recursion.scale, batch_size
        self.__dict__.pop("_divergence_message", None)
        return self

    def check_divergence(self) -> None:
        """Raise a ``ValueError`` if the recursion diverges with these parameters."""
        if self._divergence_message is not None:
            raise DivergenceError(self._divergence_message)

    @cached_property
    def _divergence_message(self) -> str | None:
        """The `DivergenceError` message from a trial solve on sampled training rows, or None."""
        if self.scale == "auto" or self.scale_ >= _estimate_stable_scale(self._recursion):
            return None
        design = self.hessian_.design
        rng = np.random.default_rng(0)
        row_indices = rng.permutation(design.n)[:_PROBE_ROW_COUNT]
        pointwise_gradients = rng.standard_normal((self.hessian_.shape[0], len(row_indices)))
        try:
            self.solve(design.select_rows(row_indices).compute_rowwise_outer(pointwise_gradients))
        except DivergenceError as error:
            return str(error)
        return None

    def solve(self, B: Array) -> Solution:
        """Solve for right-hand sides of shape (m, n_outputs, n_columns).

        If the recursion diverges with ``scale="auto"``, it is retried with twice the scale.
        With a numeric `scale`, a ``ValueError`` suggests a stable value.
        """
        rhs_scale = expand_batch_dims(np.abs(B).max(axis=(1, 2), initial=0))
        B = self.hessian_.project_to_free_subspace(safe_divide(B, rhs_scale))
        recursion = self._recursion
        for _ in range(20 if self.scale == "auto" else 1):
            try:
                solution = (
                    self._solve_with_restarts(recursion, B)
                    if self.depth == "auto"
                    else self._solve_at_fixed_depth(recursion, B)
                )
            except DivergenceError:
                recursion = replace(recursion, scale=2 * recursion.scale)
            else:
                return solution._replace(values=solution.values * rhs_scale)
        suggested_scale = 2 * max(_estimate_stable_scale(recursion), self.scale_)
        raise DivergenceError(
            f"LiSSA diverged with scale={self.scale_:g}. "
            f"Use scale={float(f'{suggested_scale:.2g}'):g} or more, or scale='auto'."
        )

    def _solve_at_fixed_depth(self, recursion: LissaRecursion, B: Array) -> Solution:
        """Average `repeats` runs of `depth` iterations each, without restarts."""
        depth = int(self.depth)
        x = self._average_repeats(recursion, B, depth, None)
        errors = self._estimate_relative_errors(x, B - self.hessian_.compute_hvp(x))
        # An error above 1 at an unstable scale is divergence that `depth` was too small to detect.
        if errors.max() > 1 and recursion.scale < _estimate_stable_scale(recursion):
            raise DivergenceError
        return Solution(x, errors, depth)

    def _solve_with_restarts(self, recursion: LissaRecursion, B: Array) -> Solution:
        """Solve by flexible CG, with a short run of `recursion` as the preconditioner.

        Each run restarts on the exact residual, and CG combines the runs, so an inaccurate one
        cannot increase the error. Systems above `tol` get up to four CG cycles. Finally, the
        mean d of `repeats` runs on the residual r is added with an exact line search,
        ``x ← x + (dᵀr / dᵀHd) d``. The returned errors are those before this last update.
        """
        hessian, batch_size = self.hessian_, recursion.batch_size
        depth = int(max(8, min(hessian.design.n / batch_size / 4, 2000 / batch_size**0.5)))
        x, residual, errors = np.zeros(B.shape), B.copy(), np.ones(len(B))
        active_indices, n_runs = np.arange(len(B)), 1
        for cycle in range(1, 5):
            seeds = np.random.SeedSequence([self._seed, cycle])
            preconditioner = partial(_run_recursion_with_new_seed, recursion, depth, seeds)
            correction = solve_conjugate_gradient(
                hessian, residual[active_indices], preconditioner, self.tol, _MAX_RESTARTS
            )
            x[active_indices] += correction.values
            residual[active_indices] -= hessian.compute_hvp(correction.values)
            errors[active_indices] = self._estimate_relative_errors(
                x[active_indices], residual[active_indices]
            )
            n_runs = n_runs + correction.n_iter + 1
            if not len(active_indices := np.flatnonzero(errors > self.tol)):
                break
        direction = self._average_repeats(recursion, residual, depth, "threads")
        step_length = safe_divide(
            compute_batched_dot(direction, residual), hessian.compute_quadratic_form(direction)
        )
        return Solution(x + expand_batch_dims(step_length) * direction, errors, depth * n_runs)

    def _estimate_relative_errors(self, x: Array, residual: Array) -> Array:
        """Estimate ``‖e‖ / ‖x + e‖``, (m,), where ``e ≈ H⁻¹ residual`` is a loose CG solve.

        The norm is that of the Hessian's data term, ``‖v‖² = vᵀ Zᵀ D Z v``.
        """
        error_estimate = solve_conjugate_gradient(
            self.hessian_, residual, self.inverse_, 0.3, 50
        ).values
        data_hessian = self.hessian_.drop_penalty()
        return np.sqrt(
            safe_divide(
                data_hessian.compute_quadratic_form(error_estimate),
                data_hessian.compute_quadratic_form(x + error_estimate),
            )
        )

    def _average_repeats(
        self, recursion: LissaRecursion, B: Array, depth: int, prefer: str | None
    ) -> Array:
        # One seed per repeat, drawn first, so that n_jobs cannot change the result.
        seeds = np.random.SeedSequence(self._seed).spawn(self.repeats)
        estimates = self._executor.map_with_progress(
            partial(recursion.estimate_inverse_hvp, B, depth), seeds, "LiSSA repeats", prefer
        )
        return sum(estimates, np.zeros(B.shape)) / self.repeats


def _run_recursion_with_new_seed(
    recursion: LissaRecursion, depth: int, seeds: np.random.SeedSequence, B: Array
) -> Array:
    return recursion.estimate_inverse_hvp(B, depth, seeds.spawn(1)[0])


def _estimate_stable_scale(recursion: LissaRecursion) -> float:
    """Estimate the smallest `scale` that bounds the spectral norm of ``M H_batch``."""
    spectral_norm = recursion.estimate_batch_spectral_norm()
    if recursion.preconditioner is not None:
        return spectral_norm
    # The sampled batches may not contain the row whose Hessian has the largest norm.
    hessian = recursion.hessian
    squared_row_norms = hessian.design.compute_row_sum_squares(np.ones(hessian.design.p))
    max_row_norm = (np.abs(hessian.pointwise_hessian.diagonal_term) * squared_row_norms).max()
    return float(
        max(
            spectral_norm, max_row_norm / recursion.batch_size + hessian.l2.max() / hessian.design.n
        )
    )
