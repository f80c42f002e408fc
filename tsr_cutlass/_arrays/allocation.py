"""Allocates a call's results and workspace, through the framework of its arrays."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .._runtime import driver, lifetimes
from .._runtime.layout import Layout
from ..errors import OutOfMemoryError
from .base import Framework, View


def allocate(
    gpu: driver.Gpu,
    framework: Framework,
    layouts: Sequence[Layout],
    size: int,
    like: View,
    stream: int,
    capture: driver.Capture | None,
) -> tuple[list[Any], Any, list[int]]:
    """The results, the workspace to keep until the call is launched, and the addresses of all."""
    if not capture:
        lifetimes.sweep()
    while True:
        results, addresses = [], []
        try:
            for shape, _, dtype in layouts:
                result, address = framework.empty(shape, dtype, like, stream)
                results.append(result)
                addresses.append(address)
            if not size:
                workspace, address = None, 0
            elif capture and not framework.pools_for_capture(capture.number, like, stream):
                workspace, address = None, lifetimes.graph_workspace(gpu, size, stream, capture)
            else:
                workspace, address = framework.workspace(size, like, stream)
            return results, workspace, [*addresses, address]
        except MemoryError as error:
            results, result = [], None  # or else the traceback would hold them
            if capture or not lifetimes.sweep(thorough=True):
                nbytes = sum(layout.nbytes for layout in layouts)
                raise _out_of_memory(gpu.number, nbytes, size) from error


def _out_of_memory(device: int, result: int, workspace: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"GPU {device} is out of memory: this call needs {result + workspace} bytes "
        f"({result / 2**20:.1f} MiB for its result and {workspace / 2**20:.1f} MiB of workspace). "
        "Free some memory, or multiply in pieces"
    )


@contextlib.contextmanager
def needing(device: int, result: int, workspace: int) -> Iterator[None]:
    """Turns a MemoryError into one that says how many bytes the call needs."""
    try:
        yield
    except MemoryError as error:
        raise _out_of_memory(device, result, workspace) from error
