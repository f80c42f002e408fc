"""The first pass with fused conversion: it reads the long operand in place, on Hopper."""

from typing import NamedTuple

from ..._runtime import abi
from ..._runtime.abi import Float, Int
from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch
from ..._runtime.structs import Matrix
from ..._runtime.target import Target
from .. import bound, builds
from ..arguments import STRIP_ROWS, TileList
from ..bound import TILE
from ..cast import cast
from ..mainloops import pipeline, split_k
from ..problem import Problem
from ..recovery.engine import Share, SplitK, oriented
from ..summation import Summation
from ..work import Work
from . import first_pass, sums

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

HEADER_QUADS = 3  # in a slot, before a thread's sums
_CONTROL_BYTES = 16 * 1024  # all but the stages and their statistics
_STATS_BYTES = 2 * cast.STATS_BYTES * pipeline.DEPTH


class FusedPassParams(NamedTuple):
    base: pipeline.PipelineParams
    summing: sums.SumsParams  # of the product as it was asked for
    split_k: split_k.SplitKParams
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
        """Of all the split-K partial sums: see split_k.cuh."""
        count = self.summation.slices
        return self.blocks * count * slot_bytes(self.width) if count > 1 else 0


def slot_bytes(width: int) -> int:
    return 4 * TILE * width + 16 * HEADER_QUADS * 32 * split_k.WARPS


def count_blocks(problem: Problem, is_transposed: bool, width: int) -> int:
    long, short = (problem.n, problem.m) if is_transposed else (problem.m, problem.n)
    return problem.count * ceil_div(long, TILE) * ceil_div(short, width)


@builds.cached
def kernels(target: Target) -> dict[int, Kernel]:
    """By width, in one build."""
    body, shared = "", target.shared_bytes
    names = {width: f"first_pass_fused_{width}" for width in WIDTHS}
    for width, name in names.items():
        slots = (shared - _CONTROL_BYTES) // (
            pipeline.DEPTH * (4 * TILE + 2 * width) + _STATS_BYTES
        )
        kind = f"tsr::fused_pass::Kernel<{width}, {slots}>"
        call = f"{kind}::run(params, maps)"
        body += fits(kind, shared)
        body += entry(name, f"{pipeline.THREADS}, 1", FusedPassParams, call, pipeline.MAPS_ARGUMENT)
    common = pipeline.CONSTANTS | sums.CONSTANTS | split_k.CONSTANTS
    constants = common | abi.constants_of(globals())
    source = Source(["fused_pass_sm90.cuh"], [FusedPassParams], constants, uses_cutlass=True)
    build = builds.plain("first_pass_fused", target, source, body)
    return {width: Kernel(build, name, pipeline.THREADS, shared) for width, name in names.items()}


def fused(chosen: Schedule, summing: sums.SumsParams) -> cast.FusedOperand:
    """What the cast must do for the long operand."""
    if chosen.transposed:
        before = sums.SUMMARY_BYTES * summing.a.all_panels
        return cast.FusedOperand(summing.b.all_panels, True, summing.sums.summaries + before)
    return cast.FusedOperand(summing.a.all_panels, False, summing.sums.summaries)


def launch(
    work: Work, chosen: Schedule, summing: sums.SumsParams, slices: split_k.SplitKParams
) -> Launch:
    order, short = chosen.summation, (summing.a if chosen.transposed else summing.b).base
    share = Share(TileList(), work.raw, SplitK(order.slices, order.slice_depth))
    params, sides = oriented(work, share, chosen.transposed)
    long = pipeline.tensor_map(work.problem, sides.a, TILE)
    of_short = first_pass.tensor_map(short, chosen.width, pipeline.DEPTH)
    # The pipeline needs only the cast's orientation. The last slice to finish writes the result.
    params = params._replace(b=Matrix(column_stride=1), slice_stride=0)
    pipelined = pipeline.PipelineParams(
        params, (bool(long.map), True), long.strides, short.index_strides, TILE
    )
    segments = order.segment, order.early_segment, order.total_weight
    whole = FusedPassParams(pipelined, summing, slices, chosen.transposed, *segments)
    blocks = min(chosen.blocks * order.slices, work.target.sms)
    return Launch(kernels(work.target)[chosen.width], (blocks, 1), whole, (long.map, of_short))
