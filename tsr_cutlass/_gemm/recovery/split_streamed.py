"""The split engine with fused conversion: it reads the long operand in place, on Hopper."""

from typing import NamedTuple

from ..._runtime.abi import Int
from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import Layout
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices
from .. import bound, builds
from ..arguments import Panels
from ..bound import TILE
from ..cast import parts
from ..mainloops import ring
from ..work import Sides, Work
from . import underflow
from .engine import RawJob

STAGE_TOP = 2.0**14  # a stage's maximum lands between this and twice this
LEAST_SCALE = 2.0**-100  # so that no product of parts is lost when it is scaled back
LARGEST_TOP = 2.0**78  # below this, a sum of 2^31 products with scaled values cannot overflow
INNER_STAGES = 16  # after which plain FP32 sums join a compensated one
# A tiny value of the long operand loses one step in its own parts, and one in the lowered copy.
STEP, TINIER = 2 * bound.SPLIT_STEP, 2 * bound.SPLIT_TINIER
_TOTALS_BYTES = 4 * TILE * TILE


class StreamedJob(NamedTuple):
    base: ring.RingJob
    cast: Panels  # B's parts, whose low ones are lifted
    profiles: parts.Profiles
    given_up: underflow.GivenUp
    stacked: Int  # its rows or its columns are those of several short matrices


@builds.cached
def kernel(target: Target) -> Kernel:
    shared = target.shared_bytes
    constants = {
        **ring.CONSTANTS,
        "STREAMED_SLOTS": ring.slots(TILE, 0, shared - _TOTALS_BYTES),
        **underflow.CONSTANTS,
        "LIFT": parts.LIFT,
        "STREAMED_STEP": STEP,
        "STREAMED_TINIER": TINIER,
        "STAGE_TOP": STAGE_TOP,
        "LEAST_SCALE": LEAST_SCALE,
        "LARGEST_TOP": LARGEST_TOP,
        "INNER_STAGES": INNER_STAGES,
    }
    source = Source(["split_streamed_sm90.cuh"], [StreamedJob], constants, uses_cutlass=True)
    body = fits("tsr::streaming", shared)
    call = "tsr::streaming::run(job, maps)"
    body += entry("streamed", f"{ring.THREADS}, 1", StreamedJob, call, ring.MAPS_ARGUMENT)
    return Kernel(builds.plain("streamed", target, source, body), "streamed", ring.THREADS, shared)


def launch(
    work: Work, job: RawJob, sides: Sides, b: parts.PartsSide, given_up: underflow.GivenUp
) -> Launch:
    """`sides` are the job's operands, and `b` is the cast of the second."""
    own = (*sides.b.layout.own_batch, b.base.rows, b.base.pitch // 2)
    layout = Layout.dense(own, "float32").broadcast((*sides.b.batch, *own[-2:]))
    halves = Matrices(b.base.data, layout._replace(strides=(*layout.strides[:-2], own[-1], 1)))
    job = job._replace(b=halves.struct())
    ringed, maps = ring.mapped_job(work.problem, job, Sides(sides.a, halves), TILE, TILE)
    streamed = StreamedJob(ringed, b.base, b.profiles, given_up, work.stacked_rows > 0)
    items = ring.items(job, TILE, TILE)
    return persistent(work.target, kernel(work.target), items, 1, streamed, maps)
