"""Loads cubins, and launches their kernels directly.

A graph that was recorded behind the user's back would need a stream capture, which another
thread's synchronisation breaks, and whose replays would leave the user's green context.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import ObjectCode

from .._jit import build, cache
from .._model.target import HOPPER
from .._program.steps import Kernel, Step
from .driver import Gpu, check, outside_capture

_loaded: dict[build.Build, ObjectCode] = {}  # these belong to no context, so any may launch them


def load(kernels: Sequence[Kernel]) -> None:
    missing = {kernel.build for kernel in kernels if kernel.build not in _loaded}
    for one, folder in build.ensure(missing).items():
        code = ObjectCode.from_cubin((folder / cache.BINARY).read_bytes())
        with outside_capture():
            code.handle  # noqa: B018  (loads it, before another thread can see it)
        _loaded.setdefault(one, code)


@functools.cache
def _function(gpu: Gpu, kernel: Kernel) -> Any:
    with outside_capture():
        handle = _loaded[kernel.build].get_kernel(kernel.name).handle
        if kernel.shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuKernelSetAttribute(limit, kernel.shared_bytes, handle, gpu.number))
    return cu.CUfunction(int(handle))


class Launch:
    """A loaded kernel with its grid and the host addresses of its arguments."""

    def __init__(self, gpu: Gpu, step: Step, arguments: list[int], first: bool) -> None:
        kernel, grid, attributes = step.kernel, step.grid, []
        self._function = _function(gpu, kernel)
        self._arguments = np.array(arguments, np.uint64)
        self._address = self._arguments.ctypes.data
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        overlaps = kernel.overlaps_when_first if first else kernel.overlaps
        if overlaps and gpu.capability >= HOPPER:
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            attributes.append(early)
        if step.cluster > 1:
            cluster = cu.CUlaunchAttribute()
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x = step.cluster
            cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
            attributes.append(cluster)
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def __call__(self, stream: cu.CUstream) -> None:
        self._config.hStream = stream
        check(cu.cuLaunchKernelEx(self._config, self._function, self._address, 0))
