"""Loads cubins, and configures the launches of their kernels."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from cuda.bindings import driver as cu
from cuda.core import ObjectCode

from .._jit import build, cache
from .._model.target import HOPPER
from .._program import abi
from .._program.abi import Length, Long, Memory, Unsigned
from .._program.steps import Kernel
from .driver import Gpu, check, outside_capture

_loaded: dict[build.Build, ObjectCode] = {}  # these belong to no context, so any may launch them
_lock = threading.Lock()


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
    """The driver's CUlaunchConfig. As one of our structs, it is bound along with the jobs."""

    grid: Annotated[tuple[Unsigned, ...], Length(3)]
    block: Annotated[tuple[Unsigned, ...], Length(3)]
    shared_bytes: Unsigned
    stream: Memory
    attributes: Long  # their host address
    attribute_count: Unsigned


@functools.cache
def _attributes(starts_early: bool, cluster: int) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """Their memory, which the cache keeps, and how many there are."""
    ids, attributes = cu.CUlaunchAttributeID, []
    if starts_early:
        attributes.append(
            _Attribute(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
        )
    if cluster > 1:
        attributes.append(_Attribute(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, (cluster, 1, 1)))
    return ctypes.create_string_buffer(b"".join(map(abi.pack, attributes))), len(attributes)


def config_after_grid(gpu: Gpu, kernel: Kernel, cluster: int, stream: int, is_first: bool) -> bytes:
    """A Config without the grid's x and y, which vary with the shape. `stream` is a symbol."""
    overlaps = kernel.overlaps_when_first if is_first else kernel.overlaps
    starts_early = overlaps and gpu.capability >= HOPPER
    with _lock:  # two threads must not each make the memory, since only one would be kept
        attributes, count = _attributes(starts_early, cluster)
    block, listed = (kernel.threads, 1, 1), ctypes.addressof(attributes)
    return abi.pack(Config((0, 0, 1), block, kernel.shared_bytes, stream, listed, count))[8:]
