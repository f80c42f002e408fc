"""The part of scoring that needs only the cast. The first pass does it on the side."""

from typing import NamedTuple

from ..._runtime.abi import Bytes, Float, Floats, Int, Memory
from ..._runtime.layout import ceil_div
from ..._runtime.workspace import Workspace
from ..arguments import Product
from ..cast import cast
from ..cast.cast import Operand
from ..problem import Problem
from ..summation import even_depth

SIDE = 2  # a warp takes this many tiles down and across
SUMMARY_BYTES = 20
CONSTANTS = cast.CONSTANTS | {"SUMS_SIDE": SIDE, "SUMMARY_BYTES": SUMMARY_BYTES}

_ITEMS = 528  # four for each of an H100's SMs
_LEAST_DEPTH = 256
_MOST_CHUNKS = 32  # which scoring must add


class TileSums(NamedTuple):
    """All are null if nothing is scored."""

    data: Floats = 0  # per tile and chunk of K: see Sum, in stats.cuh
    share_a_key: Bytes = 0  # per tile: one of its rows and one of its columns do
    summaries: Memory = 0  # of A's panels and then B's, or null: see summary.cuh
    chunks: Int = 0


class SumsParams(NamedTuple):
    base: Product
    a: Operand
    b: Operand
    sums: TileSums
    squares: Int
    chunk_depth: Int
    need_per_tiny: Float  # see underflow_check.cuh


def squares(problem: Problem) -> int:
    down, across = problem.grid
    return problem.count * ceil_div(down, SIDE) * ceil_div(across, SIDE)


def place(
    workspace: Workspace, problem: Problem, summarised_panels: int, chunks: int = 0
) -> TileSums:
    """By default, with few squares of tiles, several warps take a chunk of each."""
    k, tiles = problem.extents[2], problem.tile_count
    wanted = max(1, min(_ITEMS // squares(problem), k // _LEAST_DEPTH, _MOST_CHUNKS))
    chunks = chunks or ceil_div(k, even_depth(k, wanted))
    return TileSums(
        workspace.take("sums", cast.SUMS_BYTES * tiles * chunks),
        workspace.take("shared keys", tiles),
        workspace.take("summaries", SUMMARY_BYTES * summarised_panels) if summarised_panels else 0,
        chunks,
    )
