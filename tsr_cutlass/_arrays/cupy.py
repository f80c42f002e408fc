"""CuPy arrays."""

from typing import Any

import cupy
import numpy as np

from .._runtime import dtypes, lifetimes
from .._runtime.layout import Layout, Shape
from . import numpy
from .base import Framework, Launched, View, element_strides, misaligned, widened

_names: dict[Any, str] = {}  # dtype.name takes microseconds


class _Handle:
    """A raw stream, in the protocol that CuPy reads."""

    def __init__(self, stream: int) -> None:
        self.stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


class CuPy(Framework):
    def view(self, name: str, array: Any, stream: int | None) -> View:
        dtype = _names.get(array.dtype) or _names.setdefault(array.dtype, array.dtype.name)
        strides, pointer = element_strides(array.strides, dtype), array.data.ptr
        if strides is None or pointer % dtypes.SIZES.get(dtype, 1):
            raise misaligned(name)
        return View(pointer, array.data.device_id, Layout(array.shape, strides, dtype), array)

    def to_numpy(self, name: str, array: Any) -> np.ndarray:
        return widened(name, array.get())

    def settle(self, view: View, launched: Launched) -> None:
        # The pool would hand a freed block to the next array of the stream that allocated it.
        if launched.given is not None or launched.stream != self.current_stream(view.device):
            lifetimes.hold(view.owner, launched.stream)

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        if cupy.cuda.runtime.getDevice() != like.device:
            with cupy.cuda.Device(like.device):
                return self.empty(shape, dtype, like, stream)
        if stream is not None and stream != self.current_stream(like.device):
            wrap = getattr(cupy.cuda.Stream, "from_external", None)
            with wrap(_Handle(stream)) if wrap else cupy.cuda.ExternalStream(stream):
                return self.empty(shape, dtype, like, None)  # the pool keeps blocks per stream
        array = cupy.empty(shape, numpy.numpy_dtype(dtype))
        return array, array.data.ptr


FRAMEWORK = CuPy()
