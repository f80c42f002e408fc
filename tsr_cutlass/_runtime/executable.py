"""A program that is loaded on a GPU."""

import threading
from array import array
from collections.abc import Sequence

from cuda.bindings import driver as cu

from .._program.steps import Program
from . import launch
from .binding import Binding
from .driver import Gpu


class Executable:
    def __init__(self, gpu: Gpu, program: Program) -> None:
        launch.load([step.kernel for step in program.steps])
        self._binding, self._lock = Binding(program), threading.Lock()
        self._launches = [
            launch.Launch(gpu, step, self._binding.arguments[i], first=i == 0)
            for i, step in enumerate(program.steps)
        ]

    def run(self, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        """The addresses fill the program's first slots, and the numbers the rest."""
        slots = array("Q", addresses).tobytes() + array("d", numbers).tobytes()
        handle = cu.CUstream(stream)
        with self._lock:  # the driver copies the arguments before each launch returns
            self._binding.bind(slots)
            for one in self._launches:
                one(handle)
