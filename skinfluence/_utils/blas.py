"""Context managers that limit the number of BLAS threads."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_active_limiters: list[Any] = []
_get_threadpool_controller = cache(ThreadpoolController)


@contextmanager
def limit_blas_threads(max_threads: int) -> Iterator[None]:
    """Use at most `max_threads` BLAS threads.

    The limit is process-wide. If contexts overlap, the first to enter sets the limit and the
    last to exit restores the original one.
    """
    with _lock:
        if _active_limiters:
            _active_limiters.append(_active_limiters[0])
        else:
            blas = _get_threadpool_controller().select(user_api="blas")
            max_threads = min([max_threads, *(library["num_threads"] for library in blas.info())])
            _active_limiters.append(blas.limit(limits=max_threads))
    try:
        yield
    finally:
        with _lock:
            limiter = _active_limiters.pop()
            if not _active_limiters:
                limiter.restore_original_limits()


def limit_scipy_threads(matrix_size: int = 0) -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread for a SciPy call on a small matrix.

    SciPy's BLAS threads busy-wait after a call and compete with NumPy's separate thread pool,
    which slows a small fit several times over. The threshold on `matrix_size` is a heuristic.
    """
    return limit_blas_threads(1) if matrix_size < 2000 else nullcontext()
