"""Runs an operation's program on PyTorch's float32 tensors, in the current stream."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from torch import Tensor

from .._runtime import driver
from .._runtime.eviction import RandomCache
from .._runtime.executable import Executable
from .._runtime.layout import HOST, Layout
from .._runtime.program import Program
from .._runtime.target import HOPPER, Target
from . import internals


@functools.cache
def target_of(device: int) -> Target:
    gpu = driver.gpu(device)
    return Target.of(gpu.capability, "auto", gpu.sms, gpu.name)


@functools.cache
def hopper(device: int) -> Target | None:
    """None for another GPU. The CPU runs the NumPy references, and stands for an H100."""
    if device == HOST:
        return Target.of(HOPPER, "auto")
    return target_of(device) if driver.gpu(device).capability == HOPPER else None


def layout_of(x: Tensor) -> Layout:
    return Layout(tuple(x.shape), x.stride(), "float32")


class Loaded:
    """A program whose slots are tensors on one GPU, the workspace, and then any 64-bit words."""

    def __init__(self, program: Program) -> None:
        self._program: Program | None = program
        self._workspace = (program.workspace_bytes // 4 + 1,), (1,)
        self._needs_workspace = program.workspace_bytes > 0

    def run(self, tensors: Sequence[Tensor], words: Sequence[int] = ()) -> None:
        first = tensors[0]
        gpu = driver.gpu(device := first.get_device())
        if not gpu.is_current():
            with gpu.current():
                return self.run(tensors, words)
        if program := self._program:
            self._executable = Executable(gpu, program, len(tensors) + 1 + len(words), numbers=0)
            self._program = None
        workspace = internals.empty(first, *self._workspace) if self._needs_workspace else first
        slots = *[x.data_ptr() for x in tensors], workspace.data_ptr(), *words
        self._executable.run(slots, internals.current_stream(device))


_loaded = RandomCache[Loaded]()


def run(
    planner: Callable[..., Program],
    tensors: Mapping[str, Tensor],
    *settings: Hashable,
    words: Sequence[int] = (),
) -> None:
    """`planner(target, layouts, *settings)` is called once for each set of layouts and settings."""
    values = list(tensors.values())
    device = values[0].get_device()
    key = planner, device, settings, *tensors, *[(x.shape, x.stride()) for x in values]
    if (loaded := _loaded.get(key)) is None:
        layouts = {name: layout_of(x) for name, x in tensors.items()}
        loaded = _loaded.setdefault(key, Loaded(planner(target_of(device), layouts, *settings)))
    loaded.run(values, words)
