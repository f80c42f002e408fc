"""The BF16 engine: three BF16 parts and six products on Tensor Cores, with FP32's range."""

from functools import partial
from typing import NamedTuple

from ...._runtime import abi, dtypes
from ...._runtime.abi import Int
from ...._runtime.jit.source import Source, entry, fits
from ...._runtime.program import Kernel, Launch, persistent
from ...._runtime.target import HOPPER, Target
from ...._runtime.workspace import Matrices
from ... import builds, costs
from ...bound import MMA_DEPTH, TILE
from ...builds import Epilogue
from ...mainloops import in_place, pipeline
from ...options import Options
from ...problem import Problem
from ...work import Sides, Work
from ..engine import EVERY_HAZARD, Block, Engine, ErrorBound, RawParams, Share, oriented

PARTS = 3
LIFT = 2.0**23  # both operands are raised by this, which makes FP32's least value a normal BF16
DROP = 2.0**-8  # or lowered by this, where their sums would overflow
SAFE = 2.0**24  # raised values below this cannot overflow in a sum of 2^31 products
INNER_RUNS = 4  # of `depth` each, after which plain FP32 sums join a compensated one
# The last rounding is biased by TILT, to offset the Tensor Cores' truncation toward zero. Shallower
# products skip that, to save time.
TILT, LEAST_TILTED_DEPTH = 2.0**-25, 256
_LEAST_K = MMA_DEPTH + 1  # up to one instruction's depth, IEEE FP32 keeps up with memory

_WIDTHS = TILE, TILE // 2, TILE // 4
_MOST_BLOCKS_IN_TILE = 2 * TILE // min(_WIDTHS)


def _can_map(problem: Problem, x: Matrices) -> bool:
    return bool(pipeline.tensor_map(problem, x, TILE).map)


def _block(family: str, cost: costs.Pipelined, is_transposed: bool) -> Block:
    rows, columns = (cost.width, cost.height) if is_transposed else (cost.height, cost.width)
    block = Block(rows, columns, partial(cost.estimate, is_transposed), _LEAST_K)
    if family == "sm90" and cost.width < TILE:
        return block._replace(types=frozenset(dtypes.NARROW), reads=_can_map)
    return block


_BLOCKS = {
    family: tuple(
        _block(family, x, flip) for x in shapes for flip in sorted({False, x.width < x.height})
    )
    for family, shapes in costs.BF16.items()
}
WHOLE_TILE = _BLOCKS["sm90"][0]


class FeedParams(NamedTuple):
    base: RawParams
    width: Int


def depth(target: Target) -> int:
    """How much of K a Tensor Core sums by itself. Ampere and Ada truncate twice as much."""
    return MMA_DEPTH if target.capability >= HOPPER else MMA_DEPTH // 2


def source(target: Target, params: type, any_type: bool = False) -> Source:
    constants = abi.constants_of(globals()) | pipeline.CONSTANTS | {"ANY_TYPE": int(any_type)}
    constants |= {"RUN_DEPTH": depth(target), "INNER_DEPTH": INNER_RUNS * depth(target)}
    return Source([f"bf16_{target.family}.cuh"], [params], constants, uses_cutlass=True)


def slots_for(target: Target, width: int) -> int:
    return pipeline.slots(width, 2 * PARTS * pipeline.DEPTH * width, target.shared_bytes)


@builds.cached
def _on_hopper(target: Target, any_type: bool) -> dict[int, Kernel]:
    """By width, all in one build. The widest has no registers for other types than float32."""
    body, shared, maps = "", target.shared_bytes, pipeline.MAPS_ARGUMENT
    names = {width: "bf16" if width == TILE else f"bf16_{width}" for width in _WIDTHS[any_type:]}
    slots = {x: slots_for(target, x) for x in names}

    def kind(width: int, listed: bool) -> str:
        return f"tsr::bf16::Kernel<{width}, {slots[width]}, {str(listed).lower()}>"

    for width, name in names.items():
        call = f"{kind(width, False)}::run(params, maps)"
        if width == TILE:
            wide, narrow = kind(TILE, True), kind(min(_WIDTHS), True)
            call = f"tsr::bf16::run_listed<{wide}, {narrow}>(params, maps)"
        body += fits(kind(width, False), shared)
        body += entry(name, f"{pipeline.THREADS}, 1", pipeline.PipelineParams, call, maps)
    build = builds.plain(
        "bf16_sm90" + "_any_type" * any_type,
        target,
        source(target, pipeline.PipelineParams, any_type),
        body,
    )
    return {
        width: Kernel(build, name, pipeline.THREADS, shared, pdl_when_first=True)
        for width, name in names.items()
    }


@builds.cached
def _on_ampere(target: Target) -> Kernel:
    threads, shared = in_place.THREADS, in_place.feed_bytes(PARTS)
    body = fits("tsr::bf16::Kernel", shared)
    body += entry("bf16", f"{threads}, 1", FeedParams, "tsr::bf16::Kernel::run(params)")
    build = builds.plain("bf16_sm80", target, source(target, FeedParams), body)
    return Kernel(build, "bf16", threads, shared)


def _kernels(target: Target, epilogue: Epilogue) -> list[Kernel]:
    if target.family != "sm90":
        return [_on_ampere(target)]
    return [*_on_hopper(target, False).values(), *_on_hopper(target, True).values()]


def _blocks(target: Target, options: Options, real: str) -> tuple[Block, ...]:
    return _BLOCKS[target.family] if options.recovery == "auto" else ()


def launch_for(
    work: Work, params: RawParams, sides: Sides, height: int, width: int, strips: int = 0
) -> Launch:
    """`sides` are the operands in `params`. See PipelineParams for `strips`."""
    target, items = work.target, pipeline.items(params, height, width)
    if target.family == "sm80":
        return persistent(target, _on_ampere(target), items, 1, FeedParams(params, width))
    kernel = _on_hopper(target, not sides.a.dtype == sides.b.dtype == "float32")[width]
    if params.list.length:  # it chooses its own blocks, which may be the smallest
        height, width, items = pipeline.DEPTH, pipeline.DEPTH, items * _MOST_BLOCKS_IN_TILE
    pipelined, maps = pipeline.mapped_params(work.problem, params, sides, height, width, strips)
    return persistent(target, kernel, items, 1, pipelined, maps)


def _launch(work: Work, share: Share) -> Launch:
    """A block that is wider than tall is a narrow one of the transposed product."""
    rows, columns = (share.block or WHOLE_TILE)[:2]
    params, sides = oriented(work, share, transposed=rows < columns)
    return launch_for(work, params, sides, max(rows, columns), min(rows, columns))


ENGINE = Engine(
    name="bf16",
    error_bound=ErrorBound(2.0**-19),
    peak=lambda peaks: peaks.fp16 / costs.BF16_PRODUCTS,
    copes_with=EVERY_HAZARD,
    on_fp16_parts=False,
    sums="float32",
    serves=lambda options, real: options.recovery != "fp32" and real == "float32",
    blocks=_blocks,
    kernels=_kernels,
    launch=_launch,
)
