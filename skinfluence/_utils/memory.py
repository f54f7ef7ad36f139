"""Batch sizes that bound memory use, and the size limit for a single array."""

import math

from sklearn import get_config

MAX_ARRAY_BYTES = 16 * 2**30


def get_working_memory_floats() -> int:
    """Count the float64 values that fit in scikit-learn's ``working_memory``."""
    return int(get_config()["working_memory"] * 2**20 / 8)


def generate_even_slices(n_items: int, max_slices: int) -> list[slice]:
    """Split ``range(n_items)`` into at most `max_slices` slices of nearly equal length."""
    max_slices = min(n_items, max_slices)
    return [
        slice(n_items * i // max_slices, n_items * (i + 1) // max_slices) for i in range(max_slices)
    ]


def generate_batches(n_items: int, floats_per_item: float, *, max_mib: float = 16) -> list[slice]:
    """Split ``range(n_items)`` into slices that each need at most `max_mib` MiB of float64.

    Small batches stay in the CPU cache, so `max_mib` is usually far below scikit-learn's
    ``working_memory``. A batch is also limited to a quarter of that, but has at least one item.
    """
    max_floats = min(max_mib * 2**17, get_working_memory_floats() / 4)
    return generate_even_slices(
        n_items, math.ceil(n_items / max(1, max_floats // max(1, floats_per_item)))
    )


def check_array_size(shape: tuple[int, ...], array_description: str, suggestion: str) -> None:
    """Raise a ``ValueError`` if a float64 array of `shape` would exceed `MAX_ARRAY_BYTES`."""
    n_bytes = 8 * math.prod(shape)
    if n_bytes > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{array_description} of shape {shape} would take {n_bytes / 2**30:,.0f} GiB, above "
            f"the limit of {MAX_ARRAY_BYTES // 2**30} GiB. {suggestion}"
        )
