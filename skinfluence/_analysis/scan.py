"""Batched iteration over test rows and perturbations, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from .._influence.estimates.factored_vectors import PerturbationReader
from .._influence.estimates.newton_steps import NewtonSteps
from .._utils.memory import generate_batches, generate_even_slices
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, IndexArray
from .functionals import Functional

T = TypeVar("T")

# Heuristic: enough solves to use BLAS efficiently, and few enough for regular progress updates.
_SOLVES_PER_BATCH = 128


@dataclass(frozen=True, eq=False)
class LazyInfluenceMatrix:
    """A functional's deltas for t test rows and m perturbations, (t, ..., m), read on demand."""

    read_columns: PerturbationReader
    perturbation_count: int
    # The working memory needed to read one column, in floats.
    floats_per_column: int
    test_slice: slice = field(default_factory=lambda: slice(None))

    def iter_column_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield ``(columns, block)`` pairs, with blocks small enough for the CPU cache."""
        for columns in generate_batches(
            self.perturbation_count,
            self.floats_per_column,
            max_mib=2 if self.floats_per_column < 256 else 8,
        ):
            yield columns, self.read_columns(columns)

    def to_dense(self) -> Array:
        matrix = None
        for columns, block in self.iter_column_blocks():
            if matrix is None:
                matrix = np.empty((*block.shape[:-1], self.perturbation_count))
            matrix[..., columns] = block
        assert matrix is not None
        return matrix


def scan_influence_by_test_batch(
    newton_steps: NewtonSteps,
    functional: Functional,
    executor: ParallelExecutor,
    summarize: Callable[[LazyInfluenceMatrix], T],
    collect: Callable[[slice, T], object],
    summary_floats_per_row: int = 0,
) -> float:
    """Reduce the influence matrix by batches of test rows, and return the largest solve error.

    `summarize` runs on a worker, with one batch's `LazyInfluenceMatrix`. ``collect(test_slice,
    summary)`` runs in the caller's thread, in batch order. `summary_floats_per_row` is the
    approximate size of a summary per test row, which limits the batch size.
    """
    K, p = newton_steps.optimum.theta.shape
    t = functional.evaluation_set.n_samples
    executor = _select_executor_for_solver(newton_steps, executor)
    solves_per_row = functional.count_solves_per_test_row(newton_steps.optimum)
    memory_batch_count = len(
        generate_batches(t, 2 * solves_per_row * K * p + summary_floats_per_row, max_mib=64)
    )
    worker_batch_count = executor.n_workers if t > 1 else 1
    batches = generate_even_slices(
        t, max(memory_batch_count, worker_batch_count, t * solves_per_row // _SOLVES_PER_BATCH)
    )

    task = partial(_summarize_test_batch, newton_steps, functional, summarize, solves_per_row * K)
    max_solve_error = 0.0
    for batch, (summary, solve_error) in zip(
        batches, executor.map_with_progress(task, batches, "Test rows"), strict=True
    ):
        collect(batch, summary)
        max_solve_error = max(max_solve_error, solve_error)
    return max_solve_error


def scan_param_deltas_by_batch(
    newton_steps: NewtonSteps,
    perturbation_indices: IndexArray,
    executor: ParallelExecutor,
    collect: Callable[[slice, Array], object],
) -> float:
    """Solve for the Newton steps of `perturbation_indices`, and return the largest solve error.

    ``collect(batch, param_deltas)`` is called in order, with a slice into `perturbation_indices`
    and that batch's steps, (r, K, p).
    """
    batches = generate_batches(len(perturbation_indices), newton_steps.optimum.theta.size)
    executor = _select_executor_for_solver(newton_steps, executor)
    results = executor.map_with_progress(
        newton_steps.compute_param_deltas,
        [perturbation_indices[batch] for batch in batches],
        "Training rows",
    )
    max_solve_error = 0.0
    for batch, (param_deltas, solve_error) in zip(batches, results, strict=True):
        collect(batch, param_deltas)
        max_solve_error = max(max_solve_error, solve_error)
    return max_solve_error


def _summarize_test_batch(
    newton_steps: NewtonSteps,
    functional: Functional,
    summarize: Callable[[LazyInfluenceMatrix], T],
    floats_per_pair: int,
    test_slice: slice,
) -> tuple[T, float]:
    read_columns, solve_error = functional.build_influence_reader(newton_steps, test_slice)
    lazy_matrix = LazyInfluenceMatrix(
        read_columns,
        newton_steps.n_perturbations,
        floats_per_pair * (test_slice.stop - test_slice.start),
        test_slice,
    )
    return summarize(lazy_matrix), solve_error


def _select_executor_for_solver(
    newton_steps: NewtonSteps, executor: ParallelExecutor
) -> ParallelExecutor:
    """Return a serial executor if the solver is itself parallel, to avoid nested workers."""
    return ParallelExecutor() if newton_steps.solver.runs_in_parallel else executor
