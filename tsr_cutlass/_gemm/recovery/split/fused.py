"""The split engine with fused conversion: it reads the long operand in place, on Hopper."""

from typing import NamedTuple

from ...._runtime import abi
from ...._runtime.abi import Int
from ...._runtime.jit.source import Source, entry, fits
from ...._runtime.layout import Layout
from ...._runtime.program import Kernel, Launch, persistent
from ...._runtime.target import Target
from ...._runtime.workspace import Matrices
from ... import bound, builds
from ...arguments import Panels
from ...bound import TILE
from ...cast import parts
from ...mainloops import pipeline
from ...work import Sides, Work
from ..engine import RawParams, Rejected
from . import underflow

STAGE_TOP = 2.0**14  # a stage's maximum lands between this and twice this
LEAST_SCALE = 2.0**-100  # so that no product of parts is lost when it is scaled back
LARGEST_TOP = 2.0**78  # below this, a sum of 2^31 products with scaled values cannot overflow
INNER_STAGES = 16  # after which plain FP32 sums join a compensated one
# A tiny value of the long operand loses one step in its own parts, and one in the lowered copy.
FUSED_STEP, FUSED_TINIER = 2 * bound.SPLIT_STEP, 2 * bound.SPLIT_TINIER


class FusedSplitParams(NamedTuple):
    base: pipeline.PipelineParams
    cast: Panels  # B's parts, whose low ones are lifted
    profiles: parts.Profiles
    rejected: Rejected
    stacked: Int  # its rows or its columns are those of several short matrices


def constants_for(width: int, shared_bytes: int) -> dict[str, float]:
    """For blocks of that many columns, which is 64 or TILE."""
    slots = pipeline.slots(width, 0, shared_bytes - 4 * TILE * width)  # less the totals
    constants = abi.constants_of(globals()) | pipeline.CONSTANTS | underflow.CONSTANTS
    return constants | {"FUSED_WIDTH": width, "FUSED_SLOTS": slots, "LIFT": parts.LIFT}


@builds.cached
def kernel(target: Target) -> Kernel:
    shared = target.shared_bytes
    constants = constants_for(TILE, shared)
    source = Source(["split_fused_sm90.cuh"], [FusedSplitParams], constants, uses_cutlass=True)
    body = fits("tsr::split_fused", shared)
    call = "tsr::split_fused::run(params, maps)"
    body += entry(
        "split_fused", f"{pipeline.THREADS}, 1", FusedSplitParams, call, pipeline.MAPS_ARGUMENT
    )
    build = builds.plain("split_fused", target, source, body)
    return Kernel(build, "split_fused", pipeline.THREADS, shared)


def launch(
    work: Work, params: RawParams, sides: Sides, b: parts.PartsSide, rejected: Rejected
) -> Launch:
    """`sides` are the operands in `params`, and `b` is the cast of the second."""
    own = (*sides.b.layout.own_batch, b.base.rows, b.base.pitch // 2)
    layout = Layout.dense(own, "float32").broadcast((*sides.b.batch, *own[-2:]))
    halves = Matrices(b.base.data, layout._replace(strides=(*layout.strides[:-2], own[-1], 1)))
    params = params._replace(b=halves.struct())
    pipelined, maps = pipeline.mapped_params(
        work.problem, params, Sides(sides.a, halves), TILE, TILE
    )
    fused = FusedSplitParams(pipelined, b.base, b.profiles, rejected, work.stacked_rows > 0)
    items = pipeline.items(params, TILE, TILE)
    return persistent(work.target, kernel(work.target), items, 1, fused, maps)
