"""What the backends need from an array framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._runtime import dtypes
from .._runtime.layout import Layout, Shape


class View(NamedTuple):
    pointer: int
    device: int
    layout: Layout
    owner: Any  # keeps the memory alive
    writable: bool = True  # false for a copy too, since writing to it would be lost


class Launched(NamedTuple):
    """Where a call's work went."""

    stream: int
    given: object  # the caller's `stream=`, which may be None


# The device, its current stream, each array's shape, strides and type in turn, and their addresses.
Glance = tuple[int, int, list[Any], list[int]]


class Framework(ABC):
    always_settles = False  # even when the call ran in the stream that `current_stream` gave
    pools_by_stream = True  # memory that is dropped is reused only after the work in its stream

    def view(self, name: str, array: Any, stream: int | None) -> View:
        """Describe the argument `name`, whose values must be ready in `stream`'s order."""
        return array  # a stand-in's arrays are views already

    @abstractmethod
    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        """A new dense array on `like`'s device, which is current, and its address.

        Raises MemoryError when the device is full.
        """

    def glance(self, arrays: Iterable[Any]) -> Glance | None:
        """A faster `view` of all of a call's arrays, if they are plain and on the current GPU.

        None if the call needs anything more than `allocate`, its launches and `overwritten`.
        """
        return None

    def allocate(
        self, results: Iterable[Layout], workspace_bytes: int, addresses: list[int]
    ) -> list[Any] | None:
        """After a glance: the results and then the workspace, or None if the device is full.

        It appends their addresses.
        """
        return None

    def to_numpy(self, name: str, array: Any) -> np.ndarray:
        """Its values on the host, by the framework's own conversion. Narrow types are widened."""
        return widened(name, np.asarray(array))

    def workspace(self, nbytes: int, like: View, stream: int | None) -> tuple[Any, int]:
        """Memory that is given up, in the stream's order, as soon as the call is launched."""
        return self.empty((nbytes,), "int8", like, stream)

    def pools_for_capture(self, capture: int, like: View, stream: int) -> bool:
        """Whether `workspace` gives memory that lives as long as the graph of that capture."""
        return False

    def settle(self, view: View, launched: Launched) -> None:  # noqa: B027
        """Work that uses the array has been launched, perhaps in a stream that the framework does
        not know of. See that the memory is not reused before that work has run."""

    def index_type(self) -> str:
        return dtypes.INDEX

    def current_stream(self, device: int) -> int:
        return 0

    def result(self, array: Any, like: View, given_stream: object) -> Any:
        """Hand over an array from `empty`, once the work that fills it is launched."""
        return array

    def overwritten(self, array: Any) -> None:  # noqa: B027
        """Note that `out` has changed."""


def widened(name: str, x: np.ndarray) -> np.ndarray:
    dtypes.require_supported(name, x.dtype.name)
    return np.asarray(x, np.float32 if x.dtype.name in dtypes.NARROW else None)


def element_strides(strides: Shape, dtype: str) -> Shape | None:
    """Strides in bytes as strides in elements, if they are whole."""
    size = dtypes.SIZES.get(dtype, 1)
    return None if any(s % size for s in strides) else tuple(s // size for s in strides)


def misaligned(name: str) -> ValueError:
    return ValueError(f"{name}'s elements are not aligned to their own size: copy it")


def stream_handle(stream: Any) -> int:
    """The CUstream of a PyTorch, CuPy or cuda.core stream, or of an integer."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in "cuda_stream", "ptr":
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    is_integer = isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0
    if is_integer or hasattr(stream, "getPtr"):
        return int(stream)
    raise TypeError(f"stream must be a CUDA stream or its integer handle, not {stream!r}")
