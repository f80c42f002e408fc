"""The base of frameworks that have no memory pool to lend."""

from typing import Any

from .._jit import driver
from .base import Framework, View


class Poolless(Framework):
    def workspace(self, nbytes: int, like: View, stream: int | None) -> tuple[Any, int]:
        memory = driver.Memory(driver.gpu(like.device), nbytes, stream or 0)
        return memory, memory.pointer
