"""The first pass with fused conversion: it reads the long operand in place, on Hopper."""

from typing import NamedTuple

from ..._runtime.abi import Float, Int
from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, TiledMap
from ..._runtime.structs import Matrix
from ..._runtime.target import Target
from .. import bound, builds
from ..arguments import STRIP_ROWS, TileList
from ..bound import TILE
from ..cast import cast
from ..mainloops import ring, slices
from ..problem import Problem
from ..recovery.engine import Share, Slicing, raw_job, transposed
from ..summation import Summation
from ..work import Sides, Work
from . import sums

WIDTHS = 2 * TILE, TILE
CHUNKS = TILE // STRIP_ROWS  # of a tile's sums
LARGEST_ROOT = 2.0**60  # within this and its inverse, a scale and its inverse are normal numbers
MOST_VARIANCE = 2.0**-22  # of a value's rounding, over its square: a quarter of the spacing's
SQUARES_MARGIN = 1.02  # the squares and the cast's statistics meet in BF16
# A tiny value is cut off with no dither. It counts as this square, so that by Cauchy-Schwarz a row
# loses at most LOST_PER_TINY times the root of its count of them and of its weighted squares.
TINY_SQUARE = 2.0**-8
LOST_PER_TINY = bound.FP16_STEP / TINY_SQUARE**0.5
LOST_PER_TERM = 4 * bound.UNDITHERED * TILE**0.5  # the most that `underflow_of` gives a panel

_BOOK_QUADS = 3  # in a slot, before a thread's sums
_CONTROL_BYTES = 16 * 1024  # all but the stages and their statistics
_STATS_BYTES = 2 * cast.STATS_BYTES * ring.DEPTH


class StreamedPassJob(NamedTuple):
    base: ring.RingJob
    summing: sums.SumsJob  # of the product as it was asked for
    waiting: slices.Slices
    transposed: Int
    segment: Int  # these three are the Summation's
    early_segment: Int
    total_weight: Float


class Schedule(NamedTuple):
    """How it takes one product. Each slice of K is one piece."""

    transposed: bool  # the long operand is B
    width: int
    summation: Summation
    blocks: int  # of the result

    @property
    def slot_bytes(self) -> int:
        """Of all the split-K partial sums: see slices.cuh."""
        count = self.summation.slices
        return self.blocks * count * slot_bytes(self.width) if count > 1 else 0

    @property
    def counters(self) -> int:
        """How many zeroed words the kernel needs."""
        return self.blocks * slices.WARPS if self.summation.slices > 1 else 0


def slot_bytes(width: int) -> int:
    return 4 * TILE * width + 16 * _BOOK_QUADS * 32 * slices.WARPS


def count_blocks(problem: Problem, is_transposed: bool, width: int) -> int:
    long, short = (problem.n, problem.m) if is_transposed else (problem.m, problem.n)
    return problem.count * ceil_div(long, TILE) * ceil_div(short, width)


@builds.cached
def kernels(target: Target) -> dict[int, Kernel]:
    """By width, in one build."""
    body, shared = "", target.shared_bytes
    names = {width: f"first_pass_streamed_{width}" for width in WIDTHS}
    for width, name in names.items():
        slots = (shared - _CONTROL_BYTES) // (ring.DEPTH * (4 * TILE + 2 * width) + _STATS_BYTES)
        kind = f"tsr::streamed_pass::Kernel<{width}, {slots}>"
        call = f"{kind}::run(job, maps)"
        body += fits(kind, shared)
        body += entry(name, f"{ring.THREADS}, 1", StreamedPassJob, call, ring.MAPS_ARGUMENT)
    constants = {
        **ring.CONSTANTS,
        **sums.CONSTANTS,
        **slices.CONSTANTS,
        "LARGEST_ROOT": LARGEST_ROOT,
        "MOST_VARIANCE": MOST_VARIANCE,
        "SQUARES_MARGIN": SQUARES_MARGIN,
        "TINY_SQUARE": TINY_SQUARE,
        "LOST_PER_TINY": LOST_PER_TINY,
        "LOST_PER_TERM": LOST_PER_TERM,
        "BOOK_QUADS": _BOOK_QUADS,
    }
    headers = ["streamed_pass_sm90.cuh"]
    source = Source(headers, [StreamedPassJob], constants, uses_cutlass=True)
    build = builds.plain("first_pass_streamed", target, source, body)
    return {width: Kernel(build, name, ring.THREADS, shared) for width, name in names.items()}


def streamed(chosen: Schedule, summing: sums.SumsJob) -> cast.Streamed:
    """What the cast must do for the long operand."""
    if chosen.transposed:
        before = sums.SUMMARY_BYTES * summing.a.all_panels
        return cast.Streamed(summing.b.all_panels, True, summing.sums.summaries + before)
    return cast.Streamed(summing.a.all_panels, False, summing.sums.summaries)


def launch(
    work: Work, chosen: Schedule, summing: sums.SumsJob, slots: int, counters: int
) -> Launch:
    order, sides, short = chosen.summation, work.sources, summing.b.base
    slicing = Slicing(order.slices, order.slice_depth)
    job = raw_job(work, Share(TileList(), work.raw, slicing), sides)
    if chosen.transposed:
        job, sides, short = transposed(job), Sides(sides.b, sides.a), summing.a.base
    long = ring.tensor_map(work.problem, sides.a, TILE)
    dims, strides = (short.pitch, short.rows, short.matrices), (1, short.rows)
    of_short = TiledMap(
        short.data,
        "float16",
        dims,
        tuple(2 * short.pitch * x for x in strides),
        (ring.DEPTH, chosen.width, 1),
        swizzle=2 * ring.DEPTH,
    )
    # The pipeline needs only the cast's orientation. The last slice to finish writes the result.
    job = job._replace(b=Matrix(column_stride=1), slice_stride=0)
    ringed = ring.RingJob(job, (bool(long.map), True), long.strides, short.index_strides, TILE)
    whole = StreamedPassJob(
        ringed,
        summing,
        slices.Slices(*slicing, slots, counters),
        chosen.transposed,
        order.segment,
        order.early_segment,
        order.total_weight,
    )
    blocks = min(chosen.blocks * order.slices, work.target.sms)
    return Launch(kernels(work.target)[chosen.width], (blocks, 1), whole, (long.map, of_short))
