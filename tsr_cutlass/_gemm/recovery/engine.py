"""What a row of the engine table holds, and what an engine is given."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._gpus import Peaks
from ..._runtime.abi import Bytes, Int, Ints, Long
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch
from ..._runtime.structs import Matrix
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices
from ..arguments import Gemm, Lists, Product, TileList
from ..bound import ENTRY_BOUND_DEPTH, RECOVERED_ENTRY_BOUND
from ..builds import Epilogue
from ..cast.parts import PartsSide
from ..costs import Estimate
from ..mainloops.split_k import SplitK
from ..options import Options
from ..problem import Problem
from ..work import Sides, Work


class Hazard(enum.IntFlag):
    """What scoring can find in a tile's operands that not every engine copes with."""

    WIDE_RANGE = 1  # FP16 would lose too much of its small values
    NOT_FINITE = 2  # inf or NaN, or a float64 that float32 cannot hold


NO_HAZARD = Hazard(0)
EVERY_HAZARD = ~NO_HAZARD


LOOSEST_BOUND = 2.0**-17  # that of plain FP32 sums


class ErrorBound(NamedTuple):
    """A bound on an engine's error, relative to |alpha|*|A|*|B| + |beta*C|."""

    base: float
    growth: float = 0.0  # this much more for `every` so much of K
    every: int = 1

    def at(self, k: int) -> float:
        return self.base + ceil_div(k, self.every) * self.growth


class Block(NamedTuple):
    """A block shape that an engine offers to the direct route."""

    rows: int
    columns: int
    estimate: Callable[[Problem, Target, float], Estimate | None]  # see costs.py
    least_k: int = 0
    if_recovering: bool = False  # offered only where its engine would also take flagged tiles
    types: frozenset[str] = frozenset()  # narrow types that it reads with no float32 copy
    reads: Callable[[Problem, Matrices], bool] | None = None  # which layouts of those, if not all

    def reads_in_place(self, problem: Problem, x: Matrices) -> bool:
        """`x` has a unit stride."""
        return x.dtype in self.types and (not self.reads or self.reads(problem, x))


class Rejected(NamedTuple):
    """Where the tiles go that fail an engine's own underflow check."""

    lists: Lists
    strips: Ints  # per tile, a bit for each warp that rejected it. Starts at zero
    fallback: Int  # the code of the engine that takes them
    fallbacks: Bytes = 0  # or that of each tile's
    engines: Bytes = 0  # per tile, which that code then replaces. May be null


class Share(NamedTuple):
    """An engine's part of one call."""

    tiles: TileList
    to: Matrices  # `raw`, or where K is sliced, the first of the slices' sums
    split_k: SplitK
    block: Block | None = None  # None where it takes scored tiles
    parts: Sequence[PartsSide] = ()  # the operands' high and low parts
    counter: int = 0  # a word of its own, which starts at zero
    rejected: Rejected | None = None  # for an engine that checks its own tiles


@dataclass(frozen=True, eq=False)
class Engine:
    name: str  # in reports
    error_bound: ErrorBound
    peak: Callable[[Peaks], float]  # the most FLOPs of A*B that it can do, on a GPU with those
    copes_with: Hazard
    # It reads the cast's high and low parts, and runs the epilogue itself. Other engines read the
    # operands as they are and write `raw`, which the finishing kernel then visits.
    on_fp16_parts: bool
    sums: str  # the type that it adds in
    serves: Callable[[Options, str], bool]  # whether it takes a plan's flagged tiles of that type
    blocks: Callable[[Target, Options, str], tuple[Block, ...]]  # that it offers the direct route
    kernels: Callable[[Target, Epilogue], list[Kernel]]  # all that it may launch
    launch: Callable[[Work, Share], Launch]

    def outdoes(self, other: "Engine", peaks: Peaks) -> bool:
        """Whether it can take all of the other's tiles, and is faster on that GPU."""
        faster = self.sums == other.sums and self.peak(peaks) > other.peak(peaks)
        return faster and other.copes_with in self.copes_with

    def __post_init__(self) -> None:
        # Any engine may take a tile at tau=0, so each must keep the bound that the docs promise.
        keeps_bound = self.error_bound.at(ENTRY_BOUND_DEPTH) <= RECOVERED_ENTRY_BOUND
        if not (self.error_bound.base <= LOOSEST_BOUND and keeps_bound):
            raise ValueError(f"the {self.name} engine's {self.error_bound} is looser than FP32's")


class RawParams(NamedTuple):
    """The parameters of an engine that reads the operands as they are: see raw.cuh."""

    base: Gemm
    a: Matrix
    b: Matrix
    to: Matrix
    list: TileList
    slice_stride: Long  # in `to`
    slices: Int
    slice_depth: Int


def raw_params(work: Work, share: Share, sides: Sides) -> RawParams:
    stride = work.product.batch.size * work.product.m * work.product.n
    a, b, to = sides.a.struct(), sides.b.struct(), share.to.struct()
    return RawParams(work.gemm, a, b, to, share.tiles, stride, *share.split_k)


def oriented(work: Work, share: Share, transposed: bool) -> tuple[RawParams, Sides]:
    """The params and their operands. Bᵀ·Aᵀ writes the same memory, and skips no mirrored tile."""
    if not transposed:
        return raw_params(work, share, work.sources), work.sources
    x, alpha, beta, c = work.gemm
    product = Product(x.batch, x.n, x.m, x.k, x.tiles_across, x.tiles_down, x.tiles)
    c = Matrix(c.data, c.value, c.column_stride, c.row_stride, c.batch_strides, c.dtype)
    gemm, sides = Gemm(product, alpha, beta, c), Sides(work.sources.b, work.sources.a)
    params = raw_params(work, share, sides)
    return params._replace(base=gemm, to=share.to.transposed().struct()), sides
