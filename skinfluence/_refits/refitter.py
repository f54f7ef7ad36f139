"""The `Refitter` whose refits are calls of the estimator's own ``fit``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._influence.refit.base import Refitter
from .._utils.memory import generate_batches
from .._utils.typing import Array, IndexArray
from .._utils.warning_filters import warn_at_user_call
from .edits import Edit
from .state import Refit, RefitProblem, RefitState
from .statistics import Evaluation, Statistic

# A call over every row is refused above either limit.
MAX_REFIT_COUNT = 10_000
MAX_REFIT_SECONDS = 30 * 60
# Converts the measured time of a fit, whose operations cannot be counted, to a cost.
_NOMINAL_FLOPS_PER_SECOND = 1e10
# The memory limit for the values that the workers return at once.
_MAX_PENDING_MIB = 256


@dataclass(frozen=True, eq=False)
class _Task:
    edit: Edit
    cached_refit: Refit | None
    should_return_refit: bool


class SklearnRefitter(Refitter):
    """Computes the change in `statistic` after each of `edits`, with one fit per edit.

    If `uses_cache`, refits are read from the cache of `state`, and stored there while they fit.
    """

    def __init__(
        self,
        state: RefitState,
        edits: Sequence[Edit],
        statistic: Statistic,
        uses_cache: bool = True,
    ) -> None:
        self.state = state
        self.edits = edits
        self.statistic = statistic
        self.uses_cache = uses_cache

    @property
    def refit_cost(self) -> float:
        return self.state.fit_seconds * _NOMINAL_FLOPS_PER_SECOND

    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        """Yield batches of `perturbation_indices` in order, each with its changes, (..., r)."""
        deltas = (
            values - self.statistic.get_baseline_values(edit)
            for edit, values in self.iter_refit_values(perturbation_indices)
        )
        float_count = self.statistic.get_baseline_values(self.edits[0]).size if self.edits else 0
        for batch in generate_batches(len(perturbation_indices), float_count):
            batch_indices = perturbation_indices[batch]
            yield batch_indices, np.stack([next(deltas) for _ in batch_indices], axis=-1)
        # Exhausting the generator closes the progress bar and reports undefined values.
        next(deltas, None)

    def iter_refit_values(self, edit_indices: IndexArray) -> Iterator[tuple[Edit, Array]]:
        """Yield each edit in order, with the statistic after its refit.

        Warns
        -----
        UserWarning
            If the statistic is undefined in some refits. Those values are NaN.
        """
        state = self.state
        run_task = partial(_run_task, state.problem, self.statistic)
        executor = state.executor.with_progress_if_slow()
        undefined_reasons = []
        for batch in generate_batches(
            len(edit_indices), self.statistic.baseline_values.size, max_mib=_MAX_PENDING_MIB
        ):
            tasks = self._build_tasks(edit_indices[batch])
            results = executor.map_with_progress(run_task, tasks, "Refits", None)
            for task, (evaluation, refit) in zip(tasks, results, strict=True):
                if refit is not None:
                    state.cache.store_refit(task.edit.cache_key, refit, state.floats_per_refit)
                if evaluation.undefined_reason:
                    undefined_reasons.append((task.edit, evaluation.undefined_reason))
                yield task.edit, evaluation.values
        if undefined_reasons:
            edit, reason = undefined_reasons[0]
            warn_at_user_call(
                f"{len(undefined_reasons)} of {len(edit_indices)} refits have undefined values, "
                f"which are NaN and are not ranked. The first is the refit "
                f"{edit.describe_refit()}: {reason}.",
                UserWarning,
            )

    def _build_tasks(self, edit_indices: IndexArray) -> list[_Task]:
        """Build one task per edit. Workers return only the refits that the cache has room for."""
        tasks, reserved_floats = [], 0
        for edit in (self.edits[index] for index in edit_indices):
            is_cached = self.uses_cache and self.state.has_cached_refit(edit)
            cached_refit = self.state.cache[edit.cache_key] if is_cached else None
            is_storable = self.uses_cache and not is_cached and edit.cache_key is not None
            reserved_floats += is_storable * self.state.floats_per_refit
            should_return_refit = is_storable and self.state.cache.has_capacity_for(reserved_floats)
            tasks.append(_Task(edit, cached_refit, should_return_refit))
        return tasks


def check_cost_limit(
    state: RefitState, edits: Sequence[Edit], evaluation_seconds: float = 0.0
) -> None:
    """Raise ValueError if the refits of `edits` that are not cached would exceed a limit."""
    fit_count = sum(not state.has_cached_refit(edit) for edit in edits)
    worker_count = state.executor.n_workers
    seconds_per_refit = state.fit_seconds + evaluation_seconds
    seconds = fit_count * seconds_per_refit / worker_count
    if fit_count > MAX_REFIT_COUNT or seconds > MAX_REFIT_SECONDS:
        raise ValueError(
            f"With method='refit' this call needs {fit_count:,} fits of {seconds_per_refit:.3g} s "
            f"each: about {seconds / 60:,.1f} minutes with n_jobs={worker_count}. The limits are "
            f"{MAX_REFIT_COUNT:,} fits and {MAX_REFIT_SECONDS / 60:g} minutes. Raise n_jobs, or "
            "pass groups to top_groups or explain, or rows to verify: each group or row costs one "
            "fit, without a limit. Instead of loo_predict, use cross_val_predict. For trees, "
            "LeafEncoder ranks every row without refits."
        )


def _run_task(
    problem: RefitProblem, statistic: Statistic, task: _Task
) -> tuple[Evaluation, Refit | None]:
    refit = task.cached_refit or problem.fit_edited(task.edit)
    if refit.estimator is None:
        reason = "it removes a whole class, without which the estimator cannot be fitted"
    elif refit.has_lost_class and problem.template.has_fixed_calibration:
        reason = "it removes a whole class, so the calibration no longer applies"
    elif refit.has_lost_class and statistic.requires_every_class:
        reason = "it removes a whole class, so its scores and coefficients have another meaning"
    else:
        reason = None
    if reason is None:
        model = problem.template.restore_wrappers(refit.estimator)
        evaluation = statistic.evaluate(model, task.edit)
        if evaluation.undefined_reason is None and np.isnan(evaluation.values).any():
            evaluation = Evaluation(evaluation.values, "the estimator returns NaN")
    else:
        shape = statistic.get_baseline_values(task.edit).shape
        evaluation = Evaluation(np.full(shape, np.nan), reason)
    return evaluation, refit if task.should_return_refit else None
