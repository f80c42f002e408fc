"""Loads cubins and launches their kernels, one by one or as a graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from . import build, cache
from .driver import Gpu, check, outside_capture

_modules: dict[tuple[int, build.Build], Any] = {}
_capturing = threading.Lock()


class Kernel(NamedTuple):
    build: build.Build
    name: str
    threads: int
    shared_bytes: int = 0
    overlaps: bool = True  # may start before the kernel in front of it ends, since it awaits it


def load(gpu: Gpu, kernels: Sequence[Kernel]) -> None:
    missing = {kernel.build for kernel in kernels if (gpu.number, kernel.build) not in _modules}
    for one, folder in build.ensure(missing).items():
        image = (folder / cache.BINARY).read_bytes()
        with outside_capture():
            _modules.setdefault((gpu.number, one), check(cu.cuModuleLoadData(image)))


@functools.cache
def _function(gpu: Gpu, kernel: Kernel) -> Any:
    with outside_capture():
        module = _modules[gpu.number, kernel.build]
        function = check(cu.cuModuleGetFunction(module, kernel.name.encode()))
        if kernel.shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return function


class Launch:
    """A loaded kernel with its grid and the host addresses of its arguments."""

    def __init__(
        self, gpu: Gpu, kernel: Kernel, grid: tuple[int, int], arguments: list[int], first: bool
    ) -> None:
        self._function = _function(gpu, kernel)
        self._arguments = np.array(arguments, np.uint64)
        self._address = self._arguments.ctypes.data
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        if kernel.overlaps and not first and gpu.capability >= 90:
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1

    def __call__(self, stream: cu.CUstream) -> None:
        self._config.hStream = stream
        check(cu.cuLaunchKernelEx(self._config, self._function, self._address, 0))


@functools.cache
def _recording_stream(gpu: Gpu) -> cu.CUstream:
    return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


class Replay:
    """Launches recorded as a CUDA graph, which then cost the host a single call."""

    def __init__(self, gpu: Gpu, launch: Callable[[cu.CUstream], None]) -> None:
        self._executable = None
        with _capturing, outside_capture():
            stream = _recording_stream(gpu)
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            check(cu.cuStreamBeginCapture(stream, relaxed))
            try:
                launch(stream)
            finally:
                graph = check(cu.cuStreamEndCapture(stream))
            try:
                self._executable = check(cu.cuGraphInstantiate(graph, 0))
            finally:
                cu.cuGraphDestroy(graph)

    def __call__(self, stream: int) -> None:
        check(cu.cuGraphLaunch(self._executable, stream))

    def __del__(self) -> None:
        if self._executable is not None:  # the driver lets a running launch finish
            with contextlib.suppress(Exception), outside_capture():
                cu.cuGraphExecDestroy(self._executable)
