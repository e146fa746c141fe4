"""A cache in memory that drops what was used least recently."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class LruCache(Generic[T]):
    """Values whose sizes add up to a limit at most. Several threads may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._values = LRUCache[Hashable, tuple[T, int]](most_bytes, lambda pair: pair[1])
        self._lock = threading.Lock()

    def get(self, name: Hashable) -> T | None:
        with self._lock:
            try:
                return self._values[name][0]
            except KeyError:
                return None

    def put(self, name: Hashable, value: T, size: int) -> None:
        if size <= self._values.maxsize:
            with self._lock:
                self._values[name] = value, size
