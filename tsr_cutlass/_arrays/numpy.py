"""NumPy arrays, and anything that numpy.asarray takes."""

from typing import Any

import numpy as np

from .._runtime.layout import HOST, Layout, Shape
from .base import Framework, View, element_strides, widened


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        except ImportError:
            raise TypeError("NumPy has no bfloat16 of its own: pip install ml_dtypes") from None
    return np.dtype(name)


class NumPy(Framework):
    def view(self, name: str, array: Any, stream: int | None) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be lost: use .filled()")
        x = np.asarray(array)
        if not x.ndim and x.dtype.kind in "OSU":
            cure = ", from .toarray()" if hasattr(array, "toarray") else ""
            raise TypeError(f"{name} is of type {type(array).__name__}: pass a dense array{cure}")
        writable = isinstance(array, np.ndarray) and x.flags.writeable
        dtype = x.dtype.name
        if not (x.dtype.isnative and x.flags.aligned) or element_strides(x.strides, dtype) is None:
            x, writable = np.array(x, x.dtype.newbyteorder("="), order="C"), False
        layout = Layout(x.shape, element_strides(x.strides, dtype) or (), dtype)
        return View(x.ctypes.data, HOST, layout, x, writable)

    def to_numpy(self, name: str, array: Any) -> np.ndarray:
        return widened(name, self.view(name, array, None).owner)  # which is numpy.asarray's

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        array = np.empty(shape, numpy_dtype(dtype))
        return array, array.ctypes.data


FRAMEWORK = NumPy()
