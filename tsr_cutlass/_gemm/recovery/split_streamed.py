"""The split engine on Hopper, for a long operand that it reads in place and splits on chip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._runtime.abi import Int
from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import Layout, ceil_div
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices
from .. import bound, builds
from ..arguments import STRIP_ROWS, Panels
from ..bound import TILE
from ..cast import parts
from ..cast.parts import Trait
from ..mainloops import ring
from ..reference import parts as parts_twin
from ..reference.cast import row_scales
from ..work import Sides, Work
from . import underflow
from .engine import RawJob

STAGE_TOP = 2.0**14  # a stage's maximum lands between this and twice this
LEAST_SCALE = 2.0**-100  # so that no product of parts is lost when it is scaled back
LARGEST_TOP = 2.0**78  # below this, a sum of 2^31 products with scaled values cannot overflow
INNER_STAGES = 16  # after which plain FP32 sums join a compensated one
# A tiny value of the long operand loses one step in its own parts, and one in the lowered copy.
STEP, TINIER = 2 * bound.SPLIT_STEP, 2 * bound.SPLIT_TINIER
_OWN_VALUES = 8  # of a row's stage, in one thread. Where one is tiny, all count as tiny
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


def _by_thread(stage: np.ndarray) -> list[np.ndarray]:
    """The values of each of the four threads that share a row."""
    return [stage[..., np.arange(stage.shape[-1]) // 2 % 4 == i] for i in range(4)]


def _losing(values: np.ndarray, below: float) -> np.ndarray:
    """Per row, how many of a stage's scaled values count as tiny."""
    found = _by_thread((values != 0) & (np.abs(values) < below))
    return _OWN_VALUES * np.sum([x.any(-1, keepdims=True) for x in found], 0)


def _profile(
    a: np.ndarray, tops: np.ndarray, tiny: np.ndarray, tinier: np.ndarray
) -> parts_twin.Profile:
    """The last three are as split_streamed_sm90.cuh's Row has them."""
    top = np.fmax.reduce(np.abs(a), -1, keepdims=True).astype(float)
    scale = row_scales(np.fmax(top, LEAST_SCALE * STAGE_TOP))
    may_be_whole = top >= np.where(parts_twin.fractions(a) % 2, 2**23, 1)
    traits = parts_twin.traits_of(a, tiny > 0, tops == top, may_be_whole)
    traits = np.where(top < 2**11, traits & ~int(Trait.WHOLE_WIDE | Trait.WHOLE_INEXACT), traits)
    total = np.fmin(_OWN_VALUES * tops / scale, np.inf)
    losses = STEP * tiny / scale, STEP * tinier / scale
    traits = np.where(top < LARGEST_TOP, traits, Trait.NON_FINITE)
    return parts_twin.Profile(
        scale, top / scale, total, STEP, *losses, 0 * top, np.full(top.shape, -1), traits
    )


def _twin_of_slice(
    a: np.ndarray, high_b: np.ndarray, low_b: np.ndarray
) -> tuple[np.ndarray, parts_twin.Profile, np.ndarray]:
    """The product in B's scaled units, A's profile, and the sizes for the underflow check."""
    total = inner = part = tops = tiny = tinier = np.zeros(())
    for stage in range(ceil_div(a.shape[-1], ring.DEPTH)):
        if stage % INNER_STAGES == 0:
            total, inner = total + inner, np.zeros(())
        at = np.s_[..., stage * ring.DEPTH : (stage + 1) * ring.DEPTH]
        top = np.fmax.reduce(np.abs(a[at]), -1, keepdims=True).astype(float)
        scale = np.ldexp(0.5, np.frexp(np.fmax(top / STAGE_TOP, LEAST_SCALE))[1])
        high, low = (x.astype(float) for x in parts_twin.split(parts_twin.scaled(a[at], scale)))
        part = (high @ high_b[at].mT + high @ low_b[at].mT + low @ high_b[at].mT) * scale
        inner = inner + part
        for own in _by_thread(np.abs(a[at])):
            tops = tops + np.fmax.reduce(own, -1, keepdims=True, initial=0)
        tiny = tiny + _losing(a[at] / scale, bound.SPLIT_TINY) * scale
        tinier = tinier + _losing(a[at] / scale, TINIER) * scale
    profile = _profile(a, tops, tiny, tinier)
    sizes = (np.abs(total) + np.maximum(np.abs(inner), np.abs(part))) / profile.scale
    return total + inner, profile, sizes


def twin(
    a: np.ndarray, b: np.ndarray, slices: Sequence[slice], context: underflow.Context
) -> tuple[np.ndarray, np.ndarray]:
    """The product, and which of its entries lie in strips that are kept."""
    of_b = parts_twin.profile(b, lifted=True)
    high_b, low_b = parts_twin.split(parts_twin.scaled(b, of_b.scale), parts.LIFT)
    slack = 2 * len(slices) ** 0.5 if len(slices) > 1 else 1
    product, failed = np.zeros((1, 1)), np.zeros((1, 1), bool)
    for k in slices:
        part, of_a, sizes = _twin_of_slice(a[..., k], high_b[..., k], low_b[..., k])
        product = product + part
        failed = failed | underflow.fails(of_a, of_b, b.shape[-1], context, [sizes], slack)
    m, n = product.shape[-2:]
    return product * of_b.scale.mT, ~failed.repeat(STRIP_ROWS, -2).repeat(TILE, -1)[..., :m, :n]
