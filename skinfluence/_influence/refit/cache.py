"""The cache of refits, which every kind of `Refitter` uses."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# A cache holds at most 256 MiB.
MAX_CACHED_FLOATS = 2**25


class RefitCache(Generic[T]):
    """Refits by key, up to `MAX_CACHED_FLOATS` in total. Later ones are not stored.

    An entry only avoids a recomputation, so no result depends on the order of calls.
    """

    def __init__(self) -> None:
        self._refits: dict[Hashable, T] = {}
        self._float_count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._refits

    def __getitem__(self, key: Hashable) -> T:
        return self._refits[key]

    def has_capacity_for(self, float_count: int) -> bool:
        return self._float_count + float_count <= MAX_CACHED_FLOATS

    def store_refit(self, key: Hashable, refit: T, float_count: int) -> None:
        """Store `refit`, whose size is that of `float_count` floats, if it fits."""
        if key not in self._refits and self.has_capacity_for(float_count):
            self._refits[key] = refit
            self._float_count += float_count

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle, or a copy that is sent to a worker, starts empty.
        return RefitCache, ()
