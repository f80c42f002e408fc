"""Runs an operation's program on PyTorch's float32 tensors, in the current stream."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from torch import Tensor

from .._runtime import driver
from .._runtime.eviction import RandomCache
from .._runtime.executable import Executable
from .._runtime.layout import Layout
from .._runtime.program import Program
from .._runtime.target import Target
from . import internals

_loaded = RandomCache[tuple[Executable, int]]()  # each with the bytes of its workspace


@functools.cache
def target_of(device: int) -> Target:
    gpu = driver.gpu(device)
    return Target.of(gpu.capability, "auto", gpu.sms, gpu.name)


def run(
    planner: Callable[..., Program],
    tensors: Mapping[str, Tensor],
    *settings: Hashable,
    words: Sequence[int] = (),
) -> None:
    """`planner(target, layouts, *settings)` is called once for each set of layouts and settings.

    Its program's slots are the tensors, which must be on one GPU, the workspace, and the words.
    """
    first = next(iter(tensors.values()))
    gpu = driver.gpu(device := first.get_device())
    if not gpu.is_current():
        with gpu.current():
            return run(planner, tensors, *settings, words=words)
    key = planner, device, settings, *[(name, x.shape, x.stride()) for name, x in tensors.items()]
    if (known := _loaded.get(key)) is None:
        layouts = {x: Layout(tuple(y.shape), y.stride(), "float32") for x, y in tensors.items()}
        program = planner(target_of(device), layouts, *settings)
        loaded = Executable(gpu, program, addresses=len(tensors) + 1 + len(words), numbers=0)
        known = _loaded.setdefault(key, (loaded, program.workspace_bytes))
    executable, nbytes = known
    workspace = internals.empty(first, (nbytes // 4 + 1,), (1,)) if nbytes else first
    addresses = [x.data_ptr() for x in (*tensors.values(), workspace)]
    executable.run((*addresses, *words), internals.current_stream(device))
