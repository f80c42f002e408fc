"""Loads cubins, and configures the launches of their kernels."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import ObjectCode

from . import abi
from .abi import Length, Long, Memory, Unsigned
from .driver import Gpu, check, outside_capture
from .jit import build, cache
from .program import Kernel
from .target import HOPPER

_loaded: dict[build.Build, ObjectCode] = {}  # these belong to no context, so any may launch them
_CLUSTER_X = 2  # its word in a CUlaunchAttribute


def load(kernels: Sequence[Kernel]) -> None:
    missing = {kernel.build for kernel in kernels if kernel.build not in _loaded}
    for one, folder in build.ensure(missing).items():
        code = ObjectCode.from_cubin((folder / cache.BINARY).read_bytes())
        with outside_capture():
            code.handle  # noqa: B018  (loads it, before another thread can see it)
        _loaded.setdefault(one, code)


@functools.cache
def function(gpu: Gpu, kernel: Kernel) -> Any:
    with outside_capture():
        handle = _loaded[kernel.build].get_kernel(kernel.name).handle
        if kernel.shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuKernelSetAttribute(limit, kernel.shared_bytes, handle, gpu.number))
    return cu.CUfunction(int(handle))


class _Attribute(NamedTuple):
    """The driver's CUlaunchAttribute."""

    id: Long
    value: Annotated[tuple[Unsigned, ...], Length(16)]


class Config(NamedTuple):
    """The driver's CUlaunchConfig. Each call binds it along with the kernel's parameters."""

    grid: Annotated[tuple[Unsigned, ...], Length(3)]
    block: Annotated[tuple[Unsigned, ...], Length(3)]
    shared_bytes: Unsigned
    stream: Memory
    attributes: Long  # their host address
    attribute_count: Unsigned


class Attributes:
    """Of one kernel's launches. Not thread-safe."""

    def __init__(self, gpu: Gpu, kernel: Kernel, cluster: int, is_first: bool) -> None:
        ids, listed = cu.CUlaunchAttributeID, []
        if cluster > 1:
            listed.append(_Attribute(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, (cluster, 1, 1)))
        if gpu.capability >= HOPPER and (kernel.pdl_when_first if is_first else kernel.pdl):
            listed.append(
                _Attribute(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
            )
        self._kernel, self._cluster, self._count = kernel, cluster, len(listed)
        self._memory = np.frombuffer(bytearray(b"".join(map(abi.pack, listed))), np.uint32)

    def config_after_grid(self, stream: int) -> bytes:
        """A Config without the grid's x and y, which vary with the shape. `stream` is a symbol."""
        kernel, address = self._kernel, self._memory.ctypes.data if self._count else 0
        block = kernel.threads, 1, 1
        return abi.pack(
            Config((0, 0, 1), block, kernel.shared_bytes, stream, address, self._count)
        )[8:]

    def fit_cluster(self, function: Any, config: Any) -> None:
        """Shrink the cluster to what the config's stream can run: a green context may hold less."""
        fitting = check(cu.cuOccupancyMaxPotentialClusterSize(function, config))
        self._memory[_CLUSTER_X] = min(self._cluster, 1 << fitting.bit_length() - 1)
