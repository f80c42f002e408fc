"""Split-K: how K is divided among blocks, within the workspace's limit."""

from typing import NamedTuple

from ..._runtime import dtypes
from ..._runtime.abi import Floats, Int, Ints
from ..._runtime.layout import ceil_div, round_up
from ..problem import UNSLICED_SIDE, Problem
from ..summation import STEP, even_depth

WARPS = 8  # the most that multiply in one block
CONSTANTS = {"SLICE_WARPS": WARPS}
_SPARE_BYTES = 4096  # for padding between buffers
_LEAST_CAST_SLICE = 1024  # of K, in a kernel that reads both casts
# Beside the casts, the workspace's limit leaves 0.4 bytes for each entry of A and B, and 1 MiB. The
# cast's statistics and padding may take half of that, and partial sums the rest.
_ENTRIES_PER_SPARE_BYTE, _SPARE_BESIDE_CASTS = 5, 1 << 19


class SplitK(NamedTuple):
    slices: int
    depth: int

    @classmethod
    def of(cls, k: int, most: int) -> "SplitK":
        """Into at most so many slices, each of which starts on a whole step of every engine."""
        depth = even_depth(k, max(most, 1))
        return cls(ceil_div(k, depth), depth)


class SplitKParams(NamedTuple):
    """For a kernel that adds up its own slices: see split_k.cuh."""

    slices: Int
    depth: Int  # of each but the last
    sums: Floats = 0  # the slots
    arrived: Ints = 0  # per warp of each block of the result: its finished slices. Starts at zero


def divided(problem: Problem, most: int) -> SplitK:
    """Into at most so many slices, and fewer if their sums would not fit the workspace."""
    m, n, k = problem.extents
    slice_bytes = max(problem.count * m * n, 1) * dtypes.SIZES["float64"]
    return SplitK.of(k or 1, min(most, (problem.workspace_limit - _SPARE_BYTES) // slice_bytes))


def undivided(problem: Problem) -> SplitK:
    return SplitK(1, round_up(problem.extents[2] or 1, STEP))


def room_beside_casts(problem: Problem, borrowed: int = 0) -> int:
    """The bytes for partial sums, or zero if K stays whole. Another buffer may lend `borrowed`."""
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    if min(problem.m, problem.n) >= UNSLICED_SIDE or k < 2 * _LEAST_CAST_SLICE:
        return 0
    return max(k * (in_a * m + in_b * n) // _ENTRIES_PER_SPARE_BYTE + _SPARE_BESIDE_CASTS, borrowed)


def slice_counts(places: int, blocks: int, k: int, room: int, slot_bytes: int) -> list[int]:
    """Those worth trying: one, and those that nearly fill one or two waves of `places` blocks."""
    if not room or blocks > places:
        return [1]
    most = max(1, min(k // _LEAST_CAST_SLICE, room // (blocks * slot_bytes)))
    return [1, *(min(waves * places // blocks, most) for waves in (1, 2))]
