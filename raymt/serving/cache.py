"""A least-recently-used cache whose limit is in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Container, Hashable


class SizedCache[K: Hashable, V]:
    """Keeps values up to `limit` bytes in all. Any thread may use it."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.size = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: K) -> V | None:
        """Return a key's value, if it has one, and count that as a use."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        with self._lock:
            self._drop(key)
            self.make_room(size)
            self._entries[key] = value, size
            self.size += size

    def make_room(self, size: int) -> None:
        """Drop the values that have gone unused for longest, until `size` more bytes fit."""
        with self._lock:
            while self._entries and self.size + size > self.limit:
                self._drop(next(iter(self._entries)))

    def keep_only(self, keys: Container[K]) -> None:
        with self._lock:
            for key in [key for key in self._entries if key not in keys]:
                self._drop(key)

    def _drop(self, key: K) -> None:
        if key in self._entries:
            self.size -= self._entries.pop(key)[1]
