"""Divides K among blocks, whose sums the gathering kernel then adds."""

from typing import NamedTuple

from ..._runtime import dtypes
from ..._runtime.layout import ceil_div, round_up
from ..problem import Problem

_ALIGNMENT = 64  # so that a slice starts on a whole step of every engine
_SPARE_BYTES = 4096  # for padding between buffers


class Slicing(NamedTuple):
    slices: int
    depth: int


def divided(problem: Problem, most: int) -> Slicing:
    """Into at most so many slices, and fewer if their sums would not fit the workspace."""
    m, n, k = problem.extents
    slice_bytes = max(problem.count * m * n, 1) * dtypes.SIZES["float64"]
    slices = max(min(most, (problem.workspace_limit - _SPARE_BYTES) // slice_bytes), 1)
    depth = round_up(ceil_div(max(k, 1), slices), _ALIGNMENT)
    return Slicing(ceil_div(max(k, 1), depth), depth)


def undivided(problem: Problem) -> Slicing:
    return Slicing(1, round_up(max(problem.extents[2], 1), _ALIGNMENT))
