"""Runs an operation's program on PyTorch's tensors, in the current stream."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from .._runtime import driver, dtypes
from .._runtime.eviction import RandomCache
from .._runtime.executable import Executable
from .._runtime.layout import Layout
from .._runtime.program import Program
from .._runtime.target import Target
from . import internals

_loaded = RandomCache[tuple[Executable, int]]()  # each with the bytes of its workspace


def target_of(device: int) -> Target:
    gpu = driver.gpu(device)
    return Target.of(gpu.capability, "auto", gpu.sms, gpu.name)


def run(planner: Callable[..., Program], tensors: Sequence[Tensor], *settings: Hashable) -> None:
    """`planner(target, layouts, *settings)` is called once for each set of layouts and settings.

    Its program's slots are the tensors, which must be on one GPU, and then the workspace.
    """
    device = tensors[0].get_device()
    key = planner, device, settings, *[(x.shape, x.stride(), x.dtype) for x in tensors]
    gpu = driver.gpu(device)
    with gpu.current():
        if (known := _loaded.get(key)) is None:
            layouts = [Layout(tuple(x.shape), x.stride(), dtypes.name_of(x.dtype)) for x in tensors]
            program = planner(target_of(device), layouts, *settings)
            loaded = Executable(gpu, program, addresses=len(tensors) + 1, numbers=0)
            known = _loaded.setdefault(key, (loaded, program.workspace_bytes))
        executable, nbytes = known
        workspace = tensors[0].new_empty(nbytes, dtype=torch.int8) if nbytes else None
        addresses = [0 if x is None else x.data_ptr() for x in (*tensors, workspace)]
        executable.run(addresses, internals.current_stream(device))
