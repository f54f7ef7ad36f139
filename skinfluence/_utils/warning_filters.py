"""Warnings: issuing them at the user's call, and suppressing those of internal fits."""

import inspect
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class _SharedFilterState:
    """A reference-counted ``catch_warnings`` context, since the filters are process-wide."""

    lock = threading.Lock()
    reference_count = 0
    exit_stack = ExitStack()


def warn_at_user_call(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the innermost caller outside this package."""
    package_prefix = __name__.partition(".")[0] + "."
    frame = inspect.currentframe()
    stack_level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(package_prefix):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, category, stacklevel=stack_level)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore scikit-learn, SciPy and NumPy warnings until the last thread exits the context."""
    with preserve_warning_filters():
        warnings.filterwarnings("ignore", module=r"(sklearn|scipy|numpy)\.")
        yield


@contextmanager
def preserve_warning_filters() -> Iterator[None]:
    """Restore the warning filters when the last thread exits the context."""
    with _SharedFilterState.lock:
        if not _SharedFilterState.reference_count:
            _SharedFilterState.exit_stack.enter_context(warnings.catch_warnings())
        _SharedFilterState.reference_count += 1
    try:
        yield
    finally:
        with _SharedFilterState.lock:
            _SharedFilterState.reference_count -= 1
            if not _SharedFilterState.reference_count:
                _SharedFilterState.exit_stack.close()
