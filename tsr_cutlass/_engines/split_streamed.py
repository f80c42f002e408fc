"""The split engine on Hopper, for a long operand that it reads in place and splits on chip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._model import bound
from .._model.bound import TILE
from .._model.problem import Layout, ceil_div
from .._model.target import Target
from .._program import builds
from .._program.arguments import TileList
from .._program.memory import Matrices
from .._program.steps import Kernel, Step
from .._program.work import Sides, Work, persistent
from .._stages import cast, cast_twin
from . import ring
from .engine import RawJob

STAGE_TOP = 2.0**14  # a stage's maximum lands between this and twice this
LEAST_SCALE = 2.0**-100  # so that no product of parts is lost when it is scaled back
LARGEST_TOP = 2.0**78  # below this, a sum of 2^31 products with scaled values cannot overflow
INNER_STAGES = 16  # after which plain FP32 sums join a compensated one
STRIP = 16  # the rows of a warp
_MARGIN = 0.97  # the sums that bound |A|*|B| from below have errors of their own
NEED_PER_TINY = bound.SPLIT_STEP / (_MARGIN * bound.SPLIT_UNDERFLOW)
_TOTALS_BYTES = 4 * TILE * TILE


class StreamedJob(NamedTuple):
    base: ring.RingJob  # in whose `strips` it marks those that it gives up
    cast: cast.Operand  # of B
    given_up: TileList


@builds.cached
def kernel(target: Target) -> Kernel:
    shared = target.shared_bytes
    constants = {
        **ring.CONSTANTS,
        "STREAMED_SLOTS": ring.slots(TILE, 0, shared - _TOTALS_BYTES),
        "NEED_PER_TINY": NEED_PER_TINY,
        "STAGE_TOP": STAGE_TOP,
        "LEAST_SCALE": LEAST_SCALE,
        "LARGEST_TOP": LARGEST_TOP,
        "INNER_STAGES": INNER_STAGES,
    }
    source = builds.Source(["split_streamed_sm90.cuh"], [StreamedJob], constants, uses_cutlass=True)
    body = builds.fits("tsr::streaming", shared)
    call = "tsr::streaming::run(job, maps)"
    body += builds.entry("streamed", f"{ring.THREADS}, 1", StreamedJob, call, ring.MAPS_ARGUMENT)
    return Kernel(builds.plain("streamed", target, source, body), "streamed", ring.THREADS, shared)


def step(
    work: Work, job: RawJob, sides: Sides, b: cast.Operand, strips: int, given_up: TileList
) -> Step:
    """`sides` are the job's operands, and `b` is the cast of the second."""
    own = (*sides.b.layout.own_batch, b.base.rows, b.base.pitch // 2)
    layout = Layout.dense(own, "float32").broadcast((*sides.b.batch, *own[-2:]))
    parts = Matrices(b.base.data, layout._replace(strides=(*layout.strides[:-2], own[-1], 1)))
    job = job._replace(b=parts.struct())
    ringed, maps = ring.mapped_job(work.problem, job, Sides(sides.a, parts), TILE, TILE)
    streamed = StreamedJob(ringed._replace(strips=strips), b, given_up)
    launch = persistent(work.target, kernel(work.target), ring.items(job, TILE, TILE), 1, streamed)
    return launch._replace(maps=maps)


def _parts(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = scaled.astype(np.float16).astype(np.float64)
    return high, (scaled - high).astype(np.float16).astype(np.float64)


def _is_tiny(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return (x != 0) & (np.abs(x) < bound.SPLIT_TINY * scale)


def _twin_of_slice(a: np.ndarray, b: np.ndarray, k: slice) -> tuple[np.ndarray, np.ndarray]:
    """The product over that slice of K, and which of its entries are safe."""
    scale_b = cast_twin.guessed_scales(b, bound.SPLIT_GUESS_EXPONENT)
    scaled_b = b / np.where(scale_b == 0, 1, scale_b)
    a, (high_b, low_b) = a[..., k].astype(np.float64), _parts(scaled_b[..., k])
    total = inner = part = tiny = np.zeros(())
    for stage in range(ceil_div(a.shape[-1], ring.DEPTH)):
        if stage % INNER_STAGES == 0:
            total, inner = total + inner, np.zeros(())
        at = np.s_[..., stage * ring.DEPTH : (stage + 1) * ring.DEPTH]
        top = np.fmax.reduce(np.abs(a[at]), -1, keepdims=True)
        scale = np.ldexp(0.5, np.frexp(np.fmax(top / STAGE_TOP, LEAST_SCALE))[1])
        high, low = _parts(a[at] / scale)
        part = (high @ (high_b[at] + low_b[at]).mT + low @ high_b[at].mT) * scale
        inner = inner + part
        tiny = tiny + _is_tiny(a[at], scale).sum(-1, keepdims=True) * scale

    top = np.fmax.reduce(np.abs(a), -1, keepdims=True)
    top_b = cast_twin.panel_maximum(np.abs(scaled_b).max(-1, keepdims=True)).mT
    tiny_b = cast_twin.panel_maximum(_is_tiny(b, scale_b).sum(-1, keepdims=True)).mT
    least_size = np.abs(total) + np.maximum(np.abs(inner), np.abs(part))
    need = NEED_PER_TINY * (tiny * top_b + top * tiny_b) * (scale_b.mT != 0)
    safe = ~(least_size < need)
    return (total + inner) * scale_b.mT, safe & (top < LARGEST_TOP) & np.isfinite(top_b)


def twin(a: np.ndarray, b: np.ndarray, slices: Sequence[slice]) -> tuple[np.ndarray, np.ndarray]:
    """The product, and which of its entries lie in strips that are kept."""
    sums, safe = zip(*(_twin_of_slice(a, b, k) for k in slices), strict=True)
    (m, n), kept = sums[0].shape[-2:], np.logical_and.reduce(safe)
    for axis, side in (-2, STRIP), (-1, TILE):
        starts = np.arange(0, kept.shape[axis], side)
        kept = np.logical_and.reduceat(kept, starts, axis).repeat(side, axis)
    return np.sum(sums, 0), kept[..., :m, :n]
