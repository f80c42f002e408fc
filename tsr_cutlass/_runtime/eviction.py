"""A bounded cache for the programs of an operation, which has one for each set of shapes."""

import random
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

MOST_KEPT = 8192  # a program takes about 10 KB

T = TypeVar("T")


class RandomCache(Generic[T]):
    """Evicts at random: FIFO and LRU always miss when shapes cycle beyond the cache's size."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._keys: list[Hashable] = []
        self._lock, self._dice = threading.Lock(), random.Random(0)
        self.get = self._values.get  # takes no lock

    def __len__(self) -> int:
        return len(self._values)

    def setdefault(self, key: Hashable, value: T) -> T:
        """As a dict's, and thread-safe."""
        with self._lock:
            if key not in self._values:
                if len(self._keys) < MOST_KEPT:
                    self._keys.append(key)
                else:
                    dropped = self._dice.randrange(len(self._keys))
                    del self._values[self._keys[dropped]]
                    self._keys[dropped] = key
            return self._values.setdefault(key, value)
