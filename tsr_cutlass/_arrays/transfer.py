"""Copies between the host and a GPU."""

from typing import Any

import numpy as np

from .._runtime import driver
from .._runtime.layout import Layout, Shape
from .._runtime.memory import Memory, download, upload
from . import Framework, View, host


class Poolless(Framework):
    """The base of frameworks that have no memory pool to lend."""

    def workspace(self, nbytes: int, like: View, stream: int | None) -> tuple[Any, int]:
        memory = Memory(driver.gpu(like.device), nbytes, stream or 0)
        return memory, memory.pointer


class Staged(Poolless):
    """Stands in for the framework of host arrays while they are on a GPU. Its arrays are views."""

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        layout = Layout.dense(shape, dtype)
        memory = Memory(driver.gpu(like.device), layout.nbytes)
        return View(memory.pointer, like.device, layout, memory), memory.pointer


STAGED = Staged()


def to_device(view: View, gpu: driver.Gpu, stream: int) -> View:
    """A dense copy. A transposed matrix stays transposed, which saves a pass on the host."""
    array, layout = host.memory(view), Layout.dense(view.layout.shape, view.layout.dtype)
    if array.ndim == 2 and array.flags.f_contiguous:
        array, layout = array.T, layout._replace(strides=(1, array.shape[0]))
    memory = Memory(gpu, array.nbytes, stream)
    upload(memory.pointer, np.ascontiguousarray(array), stream)
    return View(memory.pointer, gpu.number, layout, memory)


def copy_back(view: View, to: View, stream: int) -> None:
    """From a dense array on the GPU into host memory."""
    target = host.memory(to)
    if target.flags.c_contiguous:
        download(target, view.pointer, stream)
    else:
        target[...] = download(np.empty_like(target, order="C"), view.pointer, stream)
