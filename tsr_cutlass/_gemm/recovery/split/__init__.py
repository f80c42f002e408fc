"""The split engine: each value as two FP16 parts, and three products on Tensor Cores."""

from typing import Annotated, NamedTuple

from ...._runtime.abi import Int, Ints, Length
from ...._runtime.jit.source import Source, entry, fits
from ...._runtime.program import Kernel, Launch, persistent
from ...._runtime.target import HOPPER, Target
from ... import builds, costs
from ...arguments import TileList
from ...bound import MMA_DEPTH, NARROWING, TILE
from ...builds import Epilogue
from ...cast.parts import Profiles
from ...first_pass.first_pass import MAPS_ARGUMENT, Config, TensorCall, tensor_map
from ...mainloops import split_k
from ...work import Work
from ..engine import NO_HAZARD, Engine, ErrorBound, Rejected, Share
from . import underflow

STEP = 2 * MMA_DEPTH  # of K in one stage
WIDTHS = (32, 64, 128)  # of Hopper's blocks: in a wave of few tiles, several blocks share each
_MOST_CUTS = TILE // min(WIDTHS)
# Per tile and slice: sums, and pending.
SLOT_BYTES = 4 * TILE * TILE + 8 * _MOST_CUTS * 32 * split_k.WARPS
_NEEDS_BYTES = 2048  # see TileNeeds, in split.cuh
_STAGE_DEPTH = 2 * STEP


class SplitParams(NamedTuple):
    base: TensorCall
    list: TileList
    split_k: split_k.SplitKParams
    begun: Ints  # how many work tiles have been started
    profiles: Annotated[tuple[Profiles, ...], Length(2)]
    rejected: Rejected
    all_tiles: Int  # the tiles that it takes if it has no list
    stacked: Int  # its rows are those of several short matrices
    most_singles: Int  # how many pending entries a warp may check one by one


def counters(tiles: int, slice_count: int) -> int:
    """How many zeroed words the kernel needs."""
    return 1 + (tiles * _MOST_CUTS * split_k.WARPS if slice_count > 1 else 0)


def promotion(target: Target) -> int:
    """How much of K a Tensor Core sums by itself. Ampere and Ada truncate twice as much."""
    return STEP if target.capability >= HOPPER else MMA_DEPTH


@builds.cached
def kernel(target: Target, epilogue: Epilogue) -> Kernel:
    on_hopper, name = target.family == "sm90", f"split_{target.family}"
    stages, block = 6 if on_hopper else 3, [TILE, TILE, _STAGE_DEPTH]
    recipe = {"name": "emitted", "family": target.family, "block": block, "stages": stages}
    if on_hopper:
        widest = Config(TILE, (1, 1), stages)
        threads, shared = widest.threads(target), widest.shared_bytes(target)
        recipe |= {"cluster": [1, 1, 1], "policy": "tsr::sm90::Split"}
        call = "tsr::sm90::split<emitted::Kernel>(params, maps)"
        body = fits("emitted::Kernel", shared)
        body += entry("split", f"{threads}, 1", SplitParams, call, MAPS_ARGUMENT)
    else:
        threads, shared = 256, stages * 2 * TILE * _STAGE_DEPTH * 2 + _NEEDS_BYTES
        recipe["warps"] = [4, 2, 1]
        body = "using Kernel = tsr::sm80::Split<emitted::Kernel, emitted::Tree>;\n"
        body += fits("Kernel", shared)
        body += entry("split", f"{threads}, 1", SplitParams, "Kernel::run(params)")
    constants = {"PROMOTION": promotion(target), "MOST_CUTS": _MOST_CUTS}
    source = Source(
        [f"{name}.cuh"], [SplitParams], constants | split_k.CONSTANTS | underflow.CONSTANTS
    )
    build = builds.with_epilogue(name, target, source, body, epilogue, [recipe])
    return Kernel(build, "split", threads, shared)


def _launch(work: Work, share: Share) -> Launch:
    assert share.parts and share.rejected
    (a, b), target, product = share.parts, work.target, work.product
    side = product.tiles_down
    tiles = product.batch.size * side * (side + 1) // 2 if product.halved else product.tiles
    params = SplitParams(
        TensorCall(work.call, a.base, b.base),
        share.tiles,
        split_k.SplitKParams(*share.split_k, share.to.address, share.counter + 4),
        share.counter,
        (a.profiles, b.profiles),
        share.rejected,
        tiles,
        work.stacked_rows > 0,
        underflow.most_singles(product.k, share.split_k.slices),
    )
    split, items = kernel(target, work.epilogue), tiles * share.split_k.slices
    if target.family == "sm80":
        return persistent(target, split, items, 1, params)
    maps = tensor_map(a.base, TILE), *[tensor_map(b.base, width) for width in WIDTHS]
    return persistent(target, split, items * _MOST_CUTS, 1, params, maps)


ENGINE = Engine(
    name="split",
    error_bound=ErrorBound(2.0**-19 + NARROWING),
    peak=lambda peaks: peaks.fp16 / costs.SPLIT_PRODUCTS,
    copes_with=NO_HAZARD,
    on_fp16_parts=True,
    sums="float32",
    serves=lambda options, real: options.recovery != "fp32",
    blocks=lambda target, options, real: (),
    kernels=lambda target, epilogue: [kernel(target, epilogue)],
    launch=_launch,
)
