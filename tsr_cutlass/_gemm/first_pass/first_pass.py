"""The first pass: an FP16 GEMM that takes checkpoints and tile norms, and runs the epilogue."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.abi import Float, Int, Ints
from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, TiledMap
from ..._runtime.target import Target
from .. import builds
from ..arguments import Call, Panels
from ..bound import TILE
from ..builds import Epilogue
from ..finish import lowering
from ..mainloops import split_k
from ..problem import Problem
from ..summation import Summation
from ..work import Work
from . import sums

MAPS_ARGUMENT = ", TSR_ARGUMENT(tsr::sm90::Maps) maps"
_REGISTERS_PER_SM = 65536
_REGISTERS_PER_THREAD = {"sm90": 168, "sm80": 256}
_STAGE_DEPTH = {"sm90": 64, "sm80": 32}
_HOPPER_THREADS = 384  # one warpgroup loads, and two multiply
_HOPPER_STAGING_BYTES = 35 * 1024  # all but the stages: see Scratch, in sm90.cuh
# Hopper's blocks may be narrower than their build, to fill the last wave. None of these reaches
# into three tiles.
_HOPPER_WIDTHS = {256: (256, 192, 160), 128: (128, 96, 64)}
_SQUARE_QUADS = 4  # at the start of a slot, for each thread's squares of checkpoints
_MOST_ARRAYS_WHEN_WIDE = 2  # an epilogue's operands and extra outputs each take registers


class TensorCall(NamedTuple):
    """What every kernel on FP16 Tensor Cores is given."""

    base: Call
    a: Panels
    b: Panels


class FirstPassParams(NamedTuple):
    base: TensorCall
    summing: sums.SumsParams
    split_k: split_k.SplitKParams
    skip_pass: Ints  # the pilots' count, or null
    cleared: Ints  # per tile, or null: see checkpoints.cuh. Starts at zero
    piece: Int  # these four are the Summation's
    segment: Int
    early_segment: Int
    total_weight: Float
    width: Int  # of a block
    cluster_tiles: Int
    cluster_tiles_across: Int
    blocks: Int  # that multiply
    multiplying: Int  # those along the grid's x. Any others do the sums
    lead: Int  # stages by which the upper half of a block ends ahead of the lower
    raster: Int  # rows of tiles that are walked together


@dataclass(frozen=True)
class Config:
    """A block is up to 128 x `width`, and a band `raster` rows of tiles. Tuning stores these."""

    width: int
    cluster: tuple[int, int]
    stages: int
    raster: int = 16

    def __str__(self) -> str:
        return (
            f"128x{self.width}, cluster {self.cluster[0]}x{self.cluster[1]}, "
            f"{self.stages} stages, raster {self.raster}"
        )

    def depth(self, target: Target) -> int:
        return _STAGE_DEPTH[target.family]

    def threads(self, target: Target) -> int:
        return _HOPPER_THREADS if target.family == "sm90" else self.width

    def shared_bytes(self, target: Target) -> int:
        stages = self.stages * (TILE + self.width) * self.depth(target) * 2
        return stages + (_HOPPER_STAGING_BYTES if target.family == "sm90" else 0)

    def blocks_per_sm(self, target: Target) -> int:
        registers = self.threads(target) * _REGISTERS_PER_THREAD[target.family]
        return min(_REGISTERS_PER_SM // registers, target.shared_bytes // self.shared_bytes(target))

    def widths(self, target: Target) -> tuple[int, ...]:
        return _HOPPER_WIDTHS[self.width] if target.family == "sm90" else (self.width,)

    def cluster_tiles(self, problem: Problem, width: int) -> int:
        """Each is the work of one cluster, as `cluster_tile_at` lays them out."""
        (m, n, _), (down, across) = problem.extents, self.cluster
        if not problem.halved:
            return problem.count * ceil_div(m, TILE * down) * ceil_div(n, width * across)
        short, square = sorted((TILE * down, width * across))
        side = ceil_div(m, square)
        return problem.count * side * (side + 1) // 2 * (square // short)


class Schedule(NamedTuple):
    """How the first pass takes one product."""

    config: Config
    width: int  # of its blocks
    summation: Summation
    cluster_tiles: int
    clusters: int  # that share the slices of the cluster tiles

    @property
    def blocks(self) -> int:
        """Of the result."""
        return self.cluster_tiles * math.prod(self.config.cluster)

    @property
    def slot_bytes(self) -> int:
        """Of all the sums that wait in memory: see split_k.cuh."""
        order = self.summation
        if order.pieces == 1:
            return 0
        slots = self.cluster_tiles * order.slices if order.slices > 1 else self.clusters
        return slots * math.prod(self.config.cluster) * slot_bytes(self.config.width)


def slot_bytes(width: int) -> int:
    return 4 * TILE * width + 16 * (_SQUARE_QUADS + 1) * 32 * split_k.WARPS


def schedule(
    problem: Problem, target: Target, config: Config, width: int, order: Summation
) -> Schedule:
    """Blocks are persistent on Hopper, and wherever each needs a slot for its pieces."""
    cluster_tiles = config.cluster_tiles(problem, width)
    clusters, (down, across) = cluster_tiles * order.slices, config.cluster
    if target.family == "sm90" or order.pieces > order.slices:
        resident = target.sms * config.blocks_per_sm(target) // (down * across)
        clusters = max(1, min(clusters, resident))
    return Schedule(config, width, order, cluster_tiles, clusters)


def needs_narrow(epilogue: Epilogue) -> bool:
    """Whether the epilogue needs more registers than a wide block has left."""
    arrays = len(epilogue.graph.operands) + len(epilogue.graph.outputs)
    arrays += len(lowering.unconverted_operands(epilogue.graph, epilogue.real))  # twice the bits
    return epilogue.real == "float64" or arrays > _MOST_ARRAYS_WHEN_WIDE


@functools.cache
def shipped(target: Target, only_narrow: bool = False) -> tuple[Config, ...]:
    """What the model chooses from. Each costs a build, so there are few."""
    if target.family == "sm90":
        wide, narrow = Config(256, (2, 1), 4), Config(128, (1, 1), 6)
    else:
        wide, narrow = Config(256, (1, 1), 4), Config(128, (1, 1), 4)
    return (narrow,) if only_narrow else (wide, narrow)


def candidates(target: Target) -> list[Config]:
    """What tuning measures."""
    clusters = [(1, 1), (2, 1), (1, 2)] if target.family == "sm90" else [(1, 1)]
    every = (
        Config(width, cluster, stages, raster)
        for width, depths in ((256, (3, 4)), (128, (4, 6)))
        for cluster in clusters
        for stages in depths
        for raster in (4, 8, 16, 32)
    )
    return [config for config in every if config.blocks_per_sm(target)]


@builds.cached
def kernel(target: Target, epilogue: Epilogue, config: Config) -> Kernel:
    if config.raster:  # that is an argument, so it needs no build of its own
        return kernel(target, epilogue, dataclasses.replace(config, raster=0))
    threads, shared = config.threads(target), config.shared_bytes(target)
    bounds, block = f"{threads}, 1", [TILE, config.width, config.depth(target)]
    recipe = {"name": "emitted", "family": target.family, "block": block, "stages": config.stages}
    if target.family == "sm90":
        recipe |= {"cluster": [*config.cluster, 1], "policy": "tsr::sm90::FirstPass"}
        cluster = "" if config.cluster == (1, 1) else f"__cluster_dims__{(*config.cluster, 1)} "
        call = "tsr::sm90::run<emitted::Kernel, tsr::sm90::FirstPass>(params, maps)"
        body = fits("emitted::Kernel", shared)
        body += entry(f"{cluster}first_pass", bounds, FirstPassParams, call, MAPS_ARGUMENT)
    else:
        recipe["warps"] = [2, config.width // 64, 1]
        body = "using Kernel = tsr::sm80::FirstPass<emitted::Kernel, emitted::Tree>;\n"
        body += fits("Kernel", shared)
        body += entry("first_pass", bounds, FirstPassParams, "Kernel::run(params)")
    widths = ", ".join(map(str, config.widths(target)))
    header = f"#include <utility>\nusing FirstPassWidths = std::integer_sequence<int, {widths}>;\n"
    source = Source(
        ["widths.cuh", f"first_pass_{target.family}.cuh"],
        [FirstPassParams],
        {**sums.CONSTANTS, **split_k.CONSTANTS, "SQUARE_QUADS": _SQUARE_QUADS},
        (("widths.cuh", header),),
    )
    name = f"first_pass_{target.family}_128x{config.width}"
    build = builds.with_epilogue(name, target, source, body, epilogue, [recipe])
    return Kernel(build, "first_pass", threads, shared)


def tensor_map(x: Panels, box_rows: int, depth: int = _STAGE_DEPTH["sm90"]) -> TiledMap:
    extents, strides = (x.pitch, x.rows, x.matrices), (2 * x.pitch, 2 * x.pitch * x.rows)
    return TiledMap(x.data, "float16", extents, strides, (depth, box_rows, 1), 2 * depth)


def launch(
    work: Work,
    chosen: Schedule,
    summing: sums.SumsParams,
    slices: split_k.SplitKParams,
    skip_pass: int,
    cleared: int,
) -> Launch:
    """The sums are left out if their address is null."""
    config, width, order, cluster_tiles, clusters = chosen
    a, b = summing.a.base, summing.b.base
    target, (down, across) = work.target, config.cluster
    params = FirstPassParams(
        TensorCall(work.call, a, b),
        summing,
        slices,
        skip_pass,
        cleared,
        order.piece,
        order.segment,
        order.early_segment,
        order.total_weight,
        width,
        cluster_tiles,
        ceil_div(work.product.n, width * across),
        clusters * down * across,
        clusters * down,
        config.stages - 1,
        min(config.raster, a.panels),
    )
    built = kernel(target, work.epilogue, config)
    if target.family == "sm90":  # the blocks of a cluster share their loads
        maps = tensor_map(a, TILE // across), tensor_map(b, width // down)
        return Launch(built, (params.multiplying, across), params, maps)
    items = summing.squares * summing.sums.chunks
    return Launch(built, (params.multiplying + ceil_div(items, built.threads // 32), 1), params)
