"""Any other producer of DLPack, or of version 2 or 3 of the CUDA array interface."""

from typing import Any, NamedTuple

import numpy as np
from cuda.core.utils import StridedMemoryView

from .._runtime import driver, dtypes, lifetimes, memory
from .._runtime.driver import LEGACY_STREAM  # both protocols forbid 0
from .._runtime.layout import HOST, Layout, Shape
from . import dlpack, host, numpy
from .base import Launched, View, element_strides, misaligned
from .transfer import Poolless

_DLPACK_HOST = (1, 3)  # pageable and pinned memory
_DLPACK_CUDA = 2
_DLPACK_DEVICE = (_DLPACK_CUDA, 13)  # and managed memory
_NO_STREAM = -1  # asks a DLPack producer not to synchronise


class DeviceArray:
    """A result on the GPU, for any framework to take through either protocol."""

    def __init__(self, shape: Shape, dtype: str, device: int, stream: int) -> None:
        self.shape, self.dtype = shape, numpy.numpy_dtype(dtype)
        self._device, self._stream = device, stream or LEGACY_STREAM
        self._stream_owner: object = None  # an exported stream must live as long as the array
        self._memory = memory.Memory(driver.gpu(device), Layout.dense(shape, dtype).nbytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._memory.pointer, False),
            "strides": None,
            "stream": self._stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        with driver.gpu(self._device).current():
            if stream != _NO_STREAM:
                driver.order(self._stream, stream or LEGACY_STREAM)
            view = StridedMemoryView.from_cuda_array_interface(self, _NO_STREAM)
        if self.dtype.name == "bfloat16":
            return dlpack.as_bfloat16(view.view(dtype=np.dtype("int16")).__dlpack__(**options))
        return view.__dlpack__(**options)


class _Export(NamedTuple):
    array: Any
    capsule: Any  # DLPack's, which keeps the memory
    stream: int | None  # in which the producer works, if it says


def _interface_of(array: Any) -> dict[str, Any]:
    try:
        return dict(array.__cuda_array_interface__)
    except (AttributeError, KeyError, TypeError, RuntimeError):  # it cannot describe every type
        if not hasattr(array, "__dlpack__"):
            raise
        return {}


def _from_dlpack(name: str, array: Any, stream: int) -> View:
    (kind, device), typed = array.__dlpack_device__(), dlpack.Typed(array, name == "out")
    if kind in _DLPACK_HOST:
        x, device, own_stream = StridedMemoryView.from_dlpack(typed, _NO_STREAM), HOST, None
    elif kind in _DLPACK_DEVICE:
        with driver.gpu(device).current():
            x = StridedMemoryView.from_dlpack(
                typed, _NO_STREAM if driver.is_capturing(stream) else stream
            )
        own_stream = _interface_of(array).get("stream")
    else:
        raise TypeError(f"{name} is on a device of DLPack's type {int(kind)}: move it to CUDA")
    layout = Layout.dense(tuple(x.shape), typed.dtype)
    if x.strides is not None:
        layout = layout._replace(strides=tuple(x.strides))
    writable = not (x.readonly or typed.is_copied)
    return View(x.ptr, device, layout, _Export(array, x, own_stream), writable)


def _out_from_dlpack(name: str, array: Any, stream: int) -> View:
    """A producer need not mark a copy, but two copies that are alive at once lie apart."""
    try:
        view, again = _from_dlpack(name, array, stream), _from_dlpack(name, array, stream)
    except BufferError as error:
        raise ValueError(f"{name} cannot be exported in place ({error}): drop out=") from None
    if view.pointer != again.pointer and 0 not in view.layout.shape:
        return view._replace(writable=False)
    return view


def _from_interface(name: str, array: Any, stream: int) -> View:
    interface = _interface_of(array)
    if (version := interface.get("version")) not in (2, 3):
        raise TypeError(f"{name} has version {version} of the CUDA array interface: use 2 or 3")
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, whose mask would be lost: fill it first")
    dtype = np.dtype(interface["typestr"])
    if not dtype.isnative:
        raise TypeError(f"{name} has the byte order {dtype.str}: convert it to this machine's")
    layout = Layout.dense(tuple(interface["shape"]), dtype.name)
    if interface.get("strides") is not None:
        if (strides := element_strides(interface["strides"], dtype.name)) is None:
            raise misaligned(name)
        layout = layout._replace(strides=strides)
    (pointer, read_only), own_stream = interface["data"], interface.get("stream")
    device = driver.device_of(pointer) if pointer else driver.current_device()
    if own_stream is not None:
        with driver.gpu(device).current():
            driver.order(own_stream, stream)
    return View(pointer or 0, device, layout, _Export(array, None, own_stream), not read_only)


class Foreign(Poolless):
    always_settles = True

    def view(self, name: str, array: Any, stream: int | None) -> View:
        from_dlpack = _out_from_dlpack if name == "out" else _from_dlpack
        read = from_dlpack if hasattr(array, "__dlpack__") else _from_interface
        view = read(name, array, stream or LEGACY_STREAM)
        if view.device != HOST and view.pointer % dtypes.part_size(view.layout.dtype):
            raise misaligned(name)
        return view

    def to_numpy(self, name: str, array: Any) -> np.ndarray:
        """By NumPy's reading of DLPack where it has one. Such an array has no conversion itself."""
        view = self.view(name, array, None)
        dtypes.require_supported(name, view.layout.dtype)
        if view.device == HOST and view.layout.dtype not in dtypes.NARROW:
            return np.from_dlpack(array)
        if view.device != HOST:
            start, end = view.layout.span()
            with driver.gpu(view.device).current():
                data = memory.download(np.empty(end - start, np.uint8), view.pointer + start, 0)
            view = View(data.ctypes.data - start, HOST, view.layout, data)
        return host.values(view)

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        if like.device == HOST:
            return numpy.FRAMEWORK.empty(shape, dtype, like, stream)
        array = DeviceArray(shape, dtype, like.device, stream or 0)
        return array, array._memory.pointer

    def settle(self, view: View, launched: Launched) -> None:
        export = view.owner
        if export.stream is None or driver.is_capturing(launched.stream):
            lifetimes.hold(export, launched.stream)
        else:  # it may overwrite or free the array as soon as we return, but in its own stream
            driver.order(launched.stream, export.stream)

    def result(self, array: Any, like: View, given_stream: object) -> Any:
        if isinstance(array, DeviceArray):
            array._stream_owner = given_stream
        namespace = getattr(like.owner.array, "__array_namespace__", None)
        return namespace().from_dlpack(array) if namespace else array


FRAMEWORK = Foreign()
