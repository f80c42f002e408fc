"""Split-K inside a kernel: several blocks sum one tile, so that few tiles still fill the GPU."""

from typing import NamedTuple

from ..._runtime.abi import Floats, Int, Ints

WARPS = 8  # the most that multiply in one block
CONSTANTS = {"SLICE_WARPS": WARPS}


class Slices(NamedTuple):
    """See slices.cuh."""

    slices: Int
    depth: Int  # of each but the last
    sums: Floats = 0  # the slots
    arrived: Ints = 0  # per warp of each block of the result: its finished slices. Starts at zero
