"""Devices, contexts and streams."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as cu
from cuda.core import Device, Stream

from ..errors import DeviceError, OutOfMemoryError

MINIMUM_DRIVER = 12080  # as the driver numbers CUDA 12.8
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # the driver's own handles
_FORKED = (
    "CUDA was started before this process was forked, so it cannot use the GPU: start it with "
    'spawn, as in multiprocessing.get_context("spawn"), or use backend="numpy" on host arrays'
)
_started_in: list[int] = []  # the process that started CUDA


def check(returned: tuple[Any, ...]) -> Any:
    """The value of a driver call, or its error as an exception."""
    if status := returned[0]:
        if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # even cuInit says so after a fork
            raise DeviceError(f"CUDA cannot start ({status.name}). Most likely, {_FORKED}")
        text = (cu.cuGetErrorString(status)[1] or b"").decode()
        full = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfMemoryError if full else DeviceError)(f"CUDA: {text} ({status.name})")
    return returned[1] if len(returned) > 1 else None


@functools.cache
def why_no_gpu() -> str:
    """Empty when the machine has a GPU. This starts CUDA."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        return "the NVIDIA driver is not installed"
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return "the NVIDIA driver sees no device"
    check((status,))
    _started_in.append(os.getpid())
    return ""


def is_forked() -> bool:
    """Whether CUDA was started in a process of which this one is a fork."""
    return bool(_started_in) and _started_in[0] != os.getpid()


def _require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(f'there is no GPU ({reason}): use backend="numpy" to run without one')
    if is_forked():
        raise DeviceError(_FORKED)


def device_count() -> int:
    return 0 if why_no_gpu() else int(check(cu.cuDeviceGetCount()))


def _device_of_context() -> int | None:
    """None if this thread has no context. A failing call would show in users' sanitizer logs."""
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else None


def current_device() -> int:
    _require_gpu()
    return _device_of_context() or 0


def device_of(pointer: int) -> int:
    _require_gpu()
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cu.cuPointerGetAttribute(ordinal, pointer)))


def version() -> str:
    """The newest CUDA that the driver runs."""
    number = check(cu.cuDriverGetVersion())
    return f"{number // 1000}.{number % 1000 // 10}"


def require_driver() -> None:
    """Bindings ask the driver for their own major release's functions."""
    number = check(cu.cuDriverGetVersion())
    if number < MINIMUM_DRIVER:
        raise DeviceError(f"the driver runs CUDA {version()}: update it to 570 (12.8) or later")
    if number // 1000 < cu.CUDA_VERSION // 1000:
        raise DeviceError(
            f"the driver runs CUDA {version()}, but cuda-python is for {cu.CUDA_VERSION // 1000}: "
            f'pip install "cuda-python=={number // 1000}.*" "cuda-core<1.3", or update the driver'
        )


class Gpu:
    def __init__(self, number: int) -> None:
        _require_gpu()
        require_driver()
        device = Device(number)
        major, minor = device.compute_capability
        self.number, self.name, self.capability = number, device.name, 10 * major + minor
        self.sms: int = device.properties.multiprocessor_count
        self.has_pools: bool = device.properties.memory_pools_supported
        self._primary = check(cu.cuDevicePrimaryCtxRetain(number))
        self._primary_handle = int(self._primary)

    def is_current(self) -> bool:
        """Any context on this device will do, so work stays inside a user's green context."""
        return _device_of_context() == self.number

    def is_ordinary(self, stream: int) -> bool:
        """Whether the primary context is current, and the stream is not being captured."""
        if int(cu.cuCtxGetCurrent()[1] or 0) != self._primary_handle:
            return False
        status, state = cu.cuStreamIsCapturing(stream)
        return not (status or state)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """cuda.core's `set_current` cannot put back a thread that had no context."""
        if self.is_current():
            yield
            return
        check(cu.cuCtxPushCurrent(self._primary))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()


gpu = functools.cache(Gpu)
os.register_at_fork(after_in_child=gpu.cache_clear)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allow calls that a graph capture, in any thread, would otherwise die of."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


class Capture(NamedTuple):
    number: int  # unique in the process
    graph: Any


def is_capturing(stream: int) -> bool:
    status, state = cu.cuStreamIsCapturing(stream)  # it refuses the legacy stream beside a capture
    return not status and bool(state)


def capture_of(stream: int) -> Capture | None:
    """The graph that the stream is being captured into, if any."""
    if not check(cu.cuStreamIsCapturing(stream)):
        return None
    status, state, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    check((status,))
    if state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DeviceError("an earlier error has spoiled this stream's graph capture: end it")
    return Capture(int(number), graph)


def as_stream(handle: int) -> Stream:
    return Stream.from_handle(handle or LEGACY_STREAM)


def order(first: int, then: int) -> None:
    """Later work in the stream `then` waits for what is in `first` now.

    A graph cannot depend on work outside it, so nothing is ordered across the edge of a capture.
    """
    differ = (first or LEGACY_STREAM) != (then or LEGACY_STREAM)
    if differ and is_capturing(first) == is_capturing(then):
        as_stream(then).wait(as_stream(first))


def synchronize(stream: int) -> None:
    with outside_capture():
        check(cu.cuStreamSynchronize(stream))
