"""Traverse the data that a fitted object stores in its attributes, at any depth."""

import sys
from collections.abc import Iterator, Mapping, Set
from inspect import isroutine
from types import ModuleType
from typing import Any

import numpy as np


def iter_stored_values(value: Any, skipped_types: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yield the leaves of `value`, following containers and instance attributes, each object once.

    Arrays and pandas objects are leaves. Classes, modules, functions and instances of
    `skipped_types` are omitted.
    """
    # The objects are kept alive, so that no id is reused.
    visited: dict[int, Any] = {}
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, (type, ModuleType, *skipped_types)) or isroutine(value):
            continue
        is_container = isinstance(value, Mapping | Set | list | tuple)
        if not is_container and (
            hasattr(type(value), "to_numpy") or not hasattr(value, "__dict__")
        ):
            yield value
        elif id(value) not in visited:
            visited[id(value)] = value
            if isinstance(value, Mapping):
                pending += [*value.keys(), *value.values()]
            else:
                pending += value if is_container else vars(value).values()


def count_stored_floats(value: Any, skipped_types: tuple[type, ...] = ()) -> int:
    """Estimate the memory of `value`, in units of 8 bytes."""
    byte_count = sum(
        leaf.nbytes if isinstance(leaf, np.ndarray) else sys.getsizeof(leaf)
        for leaf in iter_stored_values(value, skipped_types)
    )
    return byte_count // 8
