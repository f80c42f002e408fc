"""A program is a call's kernel launches, and the named buffers of its workspace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .jit.build import Build
from .target import Target
from .workspace import Buffer

MAP_BYTES = 128  # of a tensor map
MAPS_PER_KERNEL = 4  # in a Hopper kernel's second argument: see sm90.cuh


class Kernel(NamedTuple):
    build: Build
    name: str
    threads: int
    shared_bytes: int = 0
    # Allow programmatic dependent launch (PDL): the kernel may start before the previous one ends,
    # and waits for it before it reads that one's results.
    pdl: bool = True
    # Allow PDL as a program's first launch too, after another library's kernel. Then this kernel,
    # and any that starts while it waits, must not touch memory before waiting.
    pdl_when_first: bool = False


class TiledMap(NamedTuple):
    """An array that TMA reads in boxes, with zeros past its edges. Axes are innermost first."""

    address: int  # a multiple of 16 in every call
    dtype: str
    dims: tuple[int, ...]  # two to five. The first is contiguous
    strides: tuple[int, ...]  # in bytes, of every axis but the first: multiples of 16
    box: tuple[int, ...]
    swizzle: int = 128  # bytes: 0, 32, 64 or 128. A row of the box must fit in it
    # For the im2col mode: the lower corners, upper corners and traversal strides of the spatial
    # axes. The box is then its channels and its pixels.
    im2col: tuple[tuple[int, ...], ...] = ()


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    params: Any  # its first argument: a struct, as abi.py defines them
    maps: tuple[TiledMap | None, ...] = ()  # its second. None leaves a map as zeros
    # Blocks along x, on Hopper: a power of two. The kernel must also work with any smaller one.
    cluster: int = 1


class Program(NamedTuple):
    launches: Sequence[Launch]
    buffers: Sequence[Buffer]
    workspace_bytes: int

    def offset_of(self, name: str) -> int | None:
        """Where in the workspace that buffer lies, if the program has it."""
        return next((offset for own, offset, _ in self.buffers if own == name), None)


def persistent(
    target: Target,
    kernel: Kernel,
    items: int,
    per_sm: int,
    params: object,
    maps: tuple[TiledMap | None, ...] = (),
) -> Launch:
    """A launch of a persistent kernel, whose blocks loop over the work items."""
    return Launch(kernel, (min(items, per_sm * target.sms), 1), params, maps)
