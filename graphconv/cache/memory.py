"""The in-memory LRU cache."""

import os
import threading

from cachetools import LRUCache

from graphconv.cache.keys import MAX_MEMORY_ENTRIES, PlanKey


class MemoryCache[Value]:
    """A thread-safe LRU map from plan keys to values, each with a tuning level.

    Attributes:
        version: A token that is replaced whenever an entry is added, replaced or removed.
    """

    def __init__(self, maxsize: int = MAX_MEMORY_ENTRIES) -> None:
        self.maxsize = maxsize
        self.hits, self.version = 0, object()
        self._entries: LRUCache[PlanKey, tuple[int, Value]] = LRUCache(maxsize)
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            # A thread that holds the lock during a fork does not exist in the child.
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: PlanKey, min_level: int) -> Value | None:
        with self._lock:
            try:
                tuning_level, value = self._entries[key]
            except KeyError:
                return None
            if tuning_level < min_level:
                return None
            self.hits += 1
            return value

    def put(self, key: PlanKey, tuning_level: int, value: Value) -> None:
        with self._lock:
            self._entries[key] = tuning_level, value
            self.version = object()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.hits, self.version = 0, object()

    def __len__(self) -> int:
        return len(self._entries)
