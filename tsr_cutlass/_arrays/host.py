"""Host memory as NumPy arrays, including the types that NumPy lacks."""

import functools
from types import SimpleNamespace

import numpy as np

from .base import View

_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def memory(view: View) -> np.ndarray:
    """The view's own memory. bfloat16 and FP8 appear as unsigned integers."""
    shape, strides, name = view.layout
    dtype = np.dtype(_BITS.get(name, name))
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": dtype.str,
        "data": (view.pointer, not view.writable),
        "strides": tuple(step * dtype.itemsize for step in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner))


@functools.cache
def _e4m3() -> np.ndarray:
    bits = np.arange(128)
    exponent, fraction = bits >> 3, bits & 7
    table = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    table[-1] = np.nan
    return np.concatenate([table, -table]).astype(np.float32)


def values(view: View) -> np.ndarray:
    """The view's values, in a type that NumPy can compute with."""
    bits = memory(view)
    match view.layout.dtype:
        case "bfloat16":
            return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
        case "float8_e5m2":
            return np.asarray(bits.astype(np.uint16) << 8).view(np.float16)
        case "float8_e4m3fn":
            return np.asarray(_e4m3()[bits])
    return bits


def store(view: View, x: np.ndarray) -> None:
    """Round to nearest into the view."""
    if view.layout.dtype == "bfloat16":
        bits = np.asarray(x, np.float32).view(np.uint32)
        x = np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    memory(view)[...] = x
