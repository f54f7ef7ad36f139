"""Parallel execution of independent tasks through joblib, with progress bars."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil
from typing import Any, TypeVar

from joblib import cpu_count, effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from .blas import limit_blas_threads
from .memory import generate_even_slices
from .warning_filters import preserve_warning_filters

T = TypeVar("T")

# Workers return results only on completion, so with a progress bar the items are dispatched in
# this many rounds.
_PROGRESS_UPDATE_COUNT = 10
# The cost of the user's own ``fit`` is unknown, so a series of them shows progress after this time.
_SLOW_TASK_SECONDS = 10.0


@dataclass(frozen=True)
class ParallelExecutor:
    """Runs tasks and reports progress according to the user's `n_jobs` and `verbose`."""

    n_jobs: int | None = 1
    verbose: int = 0
    # A progress bar appears only once its task has run this long.
    delay_seconds: float = 0.0

    def with_progress_if_slow(self) -> "ParallelExecutor":
        """Return an executor that shows a long task's progress even if `verbose` is 0."""
        return self if self.verbose else replace(self, verbose=1, delay_seconds=_SLOW_TASK_SECONDS)

    @property
    def n_workers(self) -> int:
        return int(effective_n_jobs(self.n_jobs))

    def create_progress_bar(self, description: str, total: int | None) -> tqdm:
        return tqdm(
            total=total, desc=description, disable=not self.verbose, delay=self.delay_seconds
        )

    def iter_range_with_progress(self, description: str, max_iter: int) -> Iterator[int]:
        """Iterate over ``range(max_iter)``, showing no total since the loop may exit early."""
        return iter(tqdm(iter(range(max_iter)), desc=description, disable=not self.verbose))

    @contextmanager
    def show_task_progress(self, description: str, total: int = 1) -> Iterator[None]:
        """Show a progress bar for an indivisible task, and advance it by `total` on completion."""
        with self.create_progress_bar(description, total) as progress_bar:
            yield
            progress_bar.update(total)

    def iterate_with_progress(self, items: Sequence[T], description: str) -> Iterator[T]:
        """Yield `items` in the calling thread, advancing the progress bar after each one."""
        if not self.verbose:
            yield from items
            return
        with self.create_progress_bar(
            description, sum(map(_count_progress_units, items))
        ) as progress_bar:
            for item in items:
                yield item
                progress_bar.update(_count_progress_units(item))

    def map_with_progress(
        self,
        function: Callable[[Any], T],
        items: Sequence[Any],
        description: str,
        prefer: str | None = "threads",
    ) -> Iterator[T]:
        """Yield ``function(item)`` for each item, in order.

        Each worker receives one chunk of `items`, so the data bound into `function` is sent to
        it once, or once per progress update if `verbose`. That data is part of the job rather
        than scattered beforehand, so a cluster can rerun the job if its worker fails. With
        ``prefer=None``, joblib uses processes unless it is configured to require shared memory.
        """
        n_workers = min(self.n_workers, len(items)) if len(items) > 1 else 1
        with ExitStack() as stack:
            results: Iterator[T] = map(function, items)
            if n_workers > 1:
                # Process backends limit BLAS per worker; threads share this process's BLAS pool.
                stack.enter_context(limit_blas_threads(max(1, cpu_count() // n_workers)))
                # Becomes non-empty on exit, so threads skip pending items after KeyboardInterrupt.
                stop_signal: list[bool] = []
                stack.callback(stop_signal.append, True)
                items_per_update = n_workers * ceil(
                    len(items) / n_workers / (_PROGRESS_UPDATE_COUNT if self.verbose else 1)
                )
                results = chain.from_iterable(
                    _map_on_workers(
                        function,
                        items[start : start + items_per_update],
                        n_workers,
                        prefer,
                        stop_signal,
                    )
                    for start in range(0, len(items), items_per_update)
                )
            for _, result in zip(
                self.iterate_with_progress(items, description), results, strict=True
            ):
                yield result


def _map_on_workers(
    function: Callable[[Any], T],
    items: Sequence[Any],
    n_workers: int,
    prefer: str | None,
    stop_signal: list[bool],
) -> Iterator[T]:
    """Map `function` over `items`, with one joblib task per worker."""
    # scikit-learn sets the process-wide warning filters in each task, which races between threads.
    with preserve_warning_filters():
        chunk_results = Parallel(n_workers, prefer=prefer, batch_size=1)(
            delayed(_ChunkTask(function, items[chunk], stop_signal))()
            for chunk in generate_even_slices(len(items), n_workers)
        )
    return chain.from_iterable(chunk_results)


def _count_progress_units(item: Any) -> int:
    """Return the length of a slice or a sized batch, and 1 for any other item."""
    if isinstance(item, slice):
        return item.stop - item.start
    return len(item) if isinstance(item, Sized) else 1


@dataclass
class _ChunkTask:
    """A picklable task that maps `item_function` over `items` until `stop_signal` is set."""

    # scikit-learn's ``delayed`` copies these attributes onto its wrapper, so a field named
    # `function` would overwrite the wrapper's own.
    item_function: Callable[[Any], Any]
    items: Sequence[Any]
    stop_signal: list[bool]

    def __call__(self) -> list[Any]:
        return [self.item_function(item) for item in self.items if not self.stop_signal]
