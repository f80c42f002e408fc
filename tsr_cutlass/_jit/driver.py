"""The CUDA driver, through cuda-python."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from cuda.bindings import driver as cu

from ..errors import DeviceError, OutOfMemoryError

MINIMUM_DRIVER = 13000


def check(returned: tuple[Any, ...]) -> Any:
    """The value of a driver call, or its error as an exception."""
    if status := returned[0]:
        text = (cu.cuGetErrorString(status)[1] or b"").decode()
        full = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfMemoryError if full else DeviceError)(f"CUDA: {text} ({status.name})")
    return returned[1] if len(returned) > 1 else None


@functools.cache
def why_no_gpu() -> str:
    """Empty when the machine has a GPU."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        return "the NVIDIA driver is not installed"
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return "the NVIDIA driver sees no device"
    check((status,))
    return ""


def _require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(f'there is no GPU ({reason}): use backend="numpy" to run without one')


def device_count() -> int:
    return 0 if why_no_gpu() else int(check(cu.cuDeviceGetCount()))


def current_device() -> int:
    _require_gpu()
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else 0


def version() -> str:
    """The newest CUDA that the driver runs."""
    number = check(cu.cuDriverGetVersion())
    return f"{number // 1000}.{number % 1000 // 10}"


class Gpu:
    """A device and its primary context, which the frameworks share."""

    def __init__(self, number: int) -> None:
        _require_gpu()
        if check(cu.cuDriverGetVersion()) < MINIMUM_DRIVER:
            raise DeviceError(f"the driver runs CUDA {version()}: update it to 580 or later")
        self.number, device = number, check(cu.cuDeviceGet(number))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(key, device)))

        self.name: str = check(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability += attribute("COMPUTE_CAPABILITY_MINOR")
        self.sms = attribute("MULTIPROCESSOR_COUNT")
        self._context = check(cu.cuDevicePrimaryCtxRetain(device))
        self._handle = int(self._context)

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1]) == self._handle

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()


gpu = functools.cache(Gpu)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allow set-up calls that a graph capture, in any thread, would otherwise die of."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


class Memory:
    """Device memory. With a stream, it is allocated and freed in that stream's order."""

    def __init__(self, device: Gpu, nbytes: int, stream: int | None = None) -> None:
        self.pointer, self._device, self._stream = 0, device, stream
        with device.current():
            if nbytes and stream is None:
                self.pointer = int(check(cu.cuMemAlloc(nbytes)))
            elif nbytes:
                self.pointer = int(check(cu.cuMemAllocAsync(nbytes, stream)))

    def __reduce__(self) -> NoReturn:
        raise TypeError("GPU memory cannot be copied or pickled: hand it to a framework by DLPack")

    def __del__(self) -> None:
        if self.pointer:
            with contextlib.suppress(Exception), self._device.current():  # CUDA may be gone
                if self._stream is None:
                    cu.cuMemFree(self.pointer)
                else:
                    cu.cuMemFreeAsync(self.pointer, self._stream)


def synchronize(stream: int) -> None:
    check(cu.cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    return bool(check(cu.cuStreamIsCapturing(stream)))


def upload(pointer: int, dense: np.ndarray, stream: int) -> None:
    if dense.nbytes:
        check(cu.cuMemcpyHtoDAsync(pointer, dense.ctypes.data, dense.nbytes, stream))


def download(dense: np.ndarray, pointer: int, stream: int) -> np.ndarray:
    if dense.nbytes:
        check(cu.cuMemcpyDtoHAsync(dense.ctypes.data, pointer, dense.nbytes, stream))
    synchronize(stream)
    return dense
