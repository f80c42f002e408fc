"""The cast: any real type to scaled FP16, with the statistics of the error bound."""

import functools
import math
from typing import Annotated, NamedTuple

from ..._runtime import abi, dtypes
from ..._runtime.abi import Byte, Float, Int, Ints, Length, Long, Memory, Unsigned, pointer
from ..._runtime.jit.build import Build
from ..._runtime.jit.source import Source, entry
from ..._runtime.layout import Layout, Shape, ceil_div, round_up
from ..._runtime.program import Kernel, Launch
from ..._runtime.structs import Flags, Matrix
from ..._runtime.target import HOPPER, Target
from ..._runtime.workspace import Matrices, Workspace
from .. import builds
from ..arguments import Gemm, Panels
from ..bound import TILE
from ..work import Sides
from . import pilot
from .pilot import Pilots

MODES = ("stochastic", "nearest")
PITCH = 32  # K is padded to this, so that rows are aligned and no kernel sees part of a stage
DEPTH = 64  # of K in one step
THREADS = 256
BLOCKS_PER_SM = 2
STATS_BYTES = 8  # per panel and k: see stats.cuh
PROGRESS_WORDS = 2  # see phases.cuh
SUMS_BYTES = 4 * 8  # per tile: see Sum, in stats.cuh

DITHER_STEP = 0x915F77F5  # takes a run's dither on to its next value: Steele and Vigna's multiplier
KEY_ROTATION = 15

LARGEST_CLUSTER = 8  # the largest cluster that every Hopper GPU can launch
_STRETCHES = 32  # the bits of a PanelInfo's `occupied`
_STRETCH_SHIFT = 50  # the fraction bits of `per_stretch`: enough to divide any step exactly

# How the steps are divided among blocks. More to a block spread its setup, and fewer keep the
# blocks that run together on neighbouring memory.
_BLOCK_STEPS, _MOST_BLOCK_STEPS = 4, 8
_BUSY_CLUSTER = 4  # on a busy GPU, larger clusters wait too long for room
_LEAST_FILL = 2 / 3  # of the GPU's blocks, that clusters must take
_MOST_FILL = 0.91  # that the largest clusters can take, since a cluster stays within one GPC
_FEW_PANELS = 32  # however deep, so few take one wave
_WAVE_STEPS = 4  # in a share, if one wave then does everything
_SHARE_STEPS, _NARROW_SHARE_STEPS = 3, 8
_NARROW_CODES = frozenset(dtypes.CODES[x] for x in dtypes.NARROW)


class Sampled(NamedTuple):
    """What a row's sample says of it. Powers of two are kept as FP32's exponent."""

    guess: Byte  # the root of its scale
    level: Byte  # a magnitude that most of a dense row reaches
    filled: Byte  # how many of its samples do
    rank: Byte  # of its key, in the panel


class PanelInfo(NamedTuple):
    """What the cast learns about one panel. Only the kernels fill it in."""

    rows: Annotated[tuple[Sampled, ...], Length(TILE)]
    keys: Annotated[tuple[Unsigned, ...], Length(TILE)]  # of each row's dither
    digests: Annotated[tuple[Unsigned, ...], Length(TILE)]  # added to a key of only zeros
    maxima: Annotated[tuple[Float, ...], Length(TILE)]
    commonest: Int  # the most rows that share a key
    occupied: Unsigned  # a bit for each stretch of K that is not all zero
    not_finite: Int
    uneven: Int  # some row is, or has overflowed its guess: see sample.cuh


class Operand(NamedTuple):
    """What the cast reads and writes for A, or for B transposed."""

    base: Panels
    source: Matrix
    infos: Annotated[int, pointer(PanelInfo)]  # per panel
    tiny: Ints  # per row: how many of its values FP16 holds with an error that is not relative
    stats: Annotated[
        int, pointer("uint2")
    ]  # per panel and k. Null if the operand has fused conversion
    marks: Ints  # per panel: it must be cast again
    prepared: Int  # an earlier call has cast it, or the first pass will

    @property
    def all_panels(self) -> int:
        return self.base.matrices * self.base.panels


class FusedOperand(NamedTuple):
    """An operand that the first pass converts by itself."""

    panels: Int = 0  # none, if both operands are cast
    is_b: Int = False
    summaries: Memory = 0  # of its panels: see summary.cuh


class CastParams(NamedTuple):
    base: Gemm
    a: Operand
    b: Operand
    padded_k: Int
    progress: Memory  # of the cast in phases, among the flags
    flags: Flags
    pilots: Pilots = Pilots()
    stacked_rows: Int = 0  # as Work has it
    fused: FusedOperand = FusedOperand()
    blocks: Int = 0  # that cast
    steps: Int = 0  # along K
    per_stretch: Long = 0  # the inverse of the steps that each bit of `occupied` stands for
    shares: Int = 0  # the blocks that divide a panel's steps, in the cast in phases
    recast_shares: Int = 0  # more of them, since few panels may be cast again


class Storage(NamedTuple):
    """The addresses of one operand's cast."""

    data: int
    roots: int
    infos: int
    tiny: int
    units: int
    stats: int


ABSENT = Operand(Panels(0, 0, 0, (), 0, 0, 0, 0), Matrix(), 0, 0, 0, 0, prepared=True)
# That stats.cuh and dither.cuh need.
CONSTANTS = {"STATS_BYTES": STATS_BYTES, "SUMS_BYTES": SUMS_BYTES, "DITHER_STEP": DITHER_STEP}
_OWN_CONSTANTS = {
    "CAST_DEPTH": DEPTH,
    "CAST_THREADS": THREADS,
    **CONSTANTS,
    "KEY_ROTATION": KEY_ROTATION,
    "STRETCH_SHIFT": _STRETCH_SHIFT,
    "LARGEST_CLUSTER": LARGEST_CLUSTER,
    **pilot.CONSTANTS,
}


def pitch_of(k: int, parts: int) -> int:
    """FP16 values in a row, when each entry becomes `parts` of them."""
    return parts * round_up(k, PITCH)


def take_rows(workspace: Workspace, name: str, matrices: int, rows: int) -> int:
    """Four bytes for each row, padded to whole panels."""
    return workspace.take(name, 4 * matrices * round_up(rows, TILE))


def place(
    workspace: Workspace,
    name: str,
    matrices: int,
    rows: int,
    k: int,
    room_for_parts: bool = False,
) -> Storage:
    parts = 2 if room_for_parts else 1
    panels = matrices * ceil_div(rows, TILE)
    return Storage(
        workspace.take(f"{name} as FP16", 2 * matrices * rows * pitch_of(k, parts)),
        take_rows(workspace, f"{name}'s roots", matrices, rows),
        workspace.take(f"{name}'s panel infos", abi.shape_of(PanelInfo).size * panels),
        take_rows(workspace, f"{name}'s tiny values", matrices, rows),
        workspace.take(f"{name}'s units", 4 * panels),
        workspace.take(f"{name}'s statistics", STATS_BYTES * panels * round_up(k, 2)),
    )


@functools.lru_cache(maxsize=256)
def _numbering(own_batch: Shape) -> tuple[Shape, int]:
    """The strides that number the distinct matrices, innermost first, and how many those are."""
    return Layout.dense(own_batch, "").broadcast(own_batch).strides[::-1], math.prod(own_batch)


def panels_of(source: Matrices, data: int, roots: int, units: int, parts: int) -> Panels:
    layout = source.layout
    (rows, k), (numbering, matrices) = layout.shape[-2:], _numbering(layout.own_batch)
    panels, pitch = ceil_div(rows, TILE), pitch_of(k, parts)
    return Panels(data, roots, units, numbering, matrices, rows, panels, pitch)


def operand(source: Matrices, storage: Storage, marks: int, prepared: bool = False) -> Operand:
    panels = panels_of(source, storage.data, storage.roots, storage.units, 1)
    return Operand(
        panels, source.struct(), storage.infos, storage.tiny, storage.stats, marks, prepared
    )


@builds.cached
def build(target: Target, mode: str, any_type: bool) -> Build:
    """Operands that are not float32 need a larger one."""
    chosen = f"tsr::casting::Mode::{abi.cpp_name(mode)}"
    kernels = {"cast_in_phases": f"cast_in_phases<{chosen}>(params)"}
    if not any_type:  # there it would double the compiler's time, and spill
        kernels["cast"] = f"cast_by_clusters<{chosen}>(params)"
    if not any_type and mode == "stochastic":
        kernels["count_pilots"] = "count_pilots(params)"
    # After Hopper, the larger build needs a few more registers than two blocks leave.
    per_sm = 1 if any_type and target.capability > HOPPER else BLOCKS_PER_SM
    body = "".join(
        entry(name, f"{THREADS}, {per_sm}", CastParams, f"tsr::casting::{call}")
        for name, call in kernels.items()
    )
    source = Source(["cast.cuh"], [CastParams], {**_OWN_CONSTANTS, "ANY_TYPE": int(any_type)})
    return builds.plain(f"cast_{mode}{'_any_type' * any_type}", target, source, body)


@builds.cached
def _kernel(target: Target, mode: str, name: str, any_type: bool) -> Kernel:
    # No PDL as a call's first kernel. It would overlap the previous call's engines, whose shared
    # memory leaves little of L1, and run a quarter slower.
    return Kernel(build(target, mode, any_type), name, THREADS)


def cluster_for(target: Target, panels: int, steps: int) -> int | None:
    """The size of the cluster that casts a panel, or None where the phases are faster."""
    largest, cluster = LARGEST_CLUSTER if target.capability == HOPPER else 1, 1
    if steps <= largest and panels * steps <= target.sms:  # each step can have an SM
        while 2 * cluster <= steps:
            cluster *= 2
        return cluster
    room = BLOCKS_PER_SM * target.sms
    if steps >= largest > 1 and _LEAST_FILL * room <= panels * largest <= _MOST_FILL * room:
        return largest
    if 2 * panels <= room:
        cluster = 2 if largest > 1 and steps > 1 else 1
    else:
        while cluster < largest and cluster < _BUSY_CLUSTER and cluster * _BLOCK_STEPS < steps:
            cluster *= 2
    suits = steps <= cluster * _MOST_BLOCK_STEPS and panels * cluster >= _LEAST_FILL * room
    return cluster if suits else None


def _shares(target: Target, params: CastParams, panels: int, steps: int) -> int:
    in_one_wave = ceil_div(steps, max(BLOCKS_PER_SM * target.sms // max(panels, 1), 1))
    if in_one_wave <= _WAVE_STEPS or panels <= _FEW_PANELS:
        return ceil_div(steps, in_one_wave)
    narrow = params.a.source.dtype in _NARROW_CODES
    return ceil_div(steps, _NARROW_SHARE_STEPS if narrow else _SHARE_STEPS)


def launches(
    target: Target, mode: str, params: CastParams, originals: Sides | None = None
) -> list[Launch]:
    """It reads `originals`, if they are given, in place of the sources in `params`."""
    if originals:
        a, b = (x.struct() for x in originals)
        params = params._replace(a=params.a._replace(source=a), b=params.b._replace(source=b))
    panels = sum([x.all_panels for x in (params.a, params.b) if not x.prepared])
    count, pilots = ceil_div(params.base.base.k, DEPTH), params.pilots.blocks
    per_stretch = ceil_div(1 << _STRETCH_SHIFT, ceil_div(count, _STRETCHES))
    any_type = not params.a.source.dtype == params.b.source.dtype == dtypes.CODES["float32"]
    # With no panels, one operand is prepared and the other is only sampled.
    cluster = None if any_type else cluster_for(target, panels, count) if panels else 1
    if cluster:
        params = params._replace(steps=count, per_stretch=per_stretch, blocks=panels * cluster)
        blocks = pilots + params.blocks + round_up(params.fused.panels, cluster)
        casting = Launch(_kernel(target, mode, "cast", False), (blocks, 1), params, cluster=cluster)
        if not pilots:
            return [casting]
        return [casting, Launch(_kernel(target, mode, "count_pilots", False), (1, 1), params)]
    shares = _shares(target, params, panels, count)
    blocks = min(pilots + panels * shares, BLOCKS_PER_SM * target.sms)
    again = max(shares, ceil_div(count, _SHARE_STEPS))
    params = params._replace(
        steps=count, per_stretch=per_stretch, shares=shares, recast_shares=again, blocks=blocks
    )
    grid = 1 + panels + params.fused.panels + blocks, 1
    return [Launch(_kernel(target, mode, "cast_in_phases", any_type), grid, params)]
