"""The FP64 engine, on Tensor Cores. It reads the operands' original values."""

from typing import NamedTuple

from ...._runtime import dtypes
from ...._runtime.abi import Int
from ...._runtime.jit.source import Source, entry, fits
from ...._runtime.program import Kernel, Launch, persistent
from ...._runtime.target import Target
from ... import builds, costs
from ...arguments import UTILITY_THREADS
from ...bound import FP64_BOUND, TILE
from ...work import Work
from ..engine import EVERY_HAZARD, Block, Engine, ErrorBound, RawParams, Share, raw_params

# Terms between compensations. Each can lose 2^-53 of the sum, and the bound allows 128 such losses:
# the others are for adding up slices, and for alpha and C.
CHAIN = 112
_DEPTH = 16  # of a stage


class Fp64Params(NamedTuple):
    base: RawParams
    wave: Int  # the blocks that run at once


class _Shape(NamedTuple):
    name: str
    side: int
    stages: int
    per_sm: int

    def shared_bytes(self, real: str) -> int:
        stage = _DEPTH * self.side * dtypes.SIZES[real]
        return 2 * self.stages * stage + self.side**2 * dtypes.SIZES["float64"]


_WHOLE, _QUARTER = _Shape("Whole", TILE, 3, 1), _Shape("Quarter", TILE // 2, 4, 2)
BLOCK = Block(_QUARTER.side, _QUARTER.side, costs.FP64.estimate)


@builds.cached
def _kernels(target: Target, real: str) -> dict[_Shape, Kernel]:
    """Those that fit the GPU, in one build."""
    shapes = [x for x in (_WHOLE, _QUARTER) if x.shared_bytes("float64") <= target.shared_bytes]
    names = dict(zip(shapes, (f"fp64_{real}", f"fp64_small_{real}"), strict=False))
    body, element = "", {"float32": "float", "float64": "double"}[real]
    for x, name in names.items():
        call = f"tsr::fp64::recover<{element}, {str(x is _WHOLE).lower()}>(params)"
        body += fits(f"tsr::fp64::{x.name}<{element}>", x.shared_bytes(real))
        body += entry(name, f"{UTILITY_THREADS}, {x.per_sm}", Fp64Params, call)
    constants = {
        "FP64_CHAIN": CHAIN,
        "WHOLE_STAGES": _WHOLE.stages,
        "QUARTER_STAGES": _QUARTER.stages,
    }
    build = builds.plain("fp64", target, Source(["fp64.cuh"], [Fp64Params], constants), body)
    return {
        x: Kernel(build, name, UTILITY_THREADS, x.shared_bytes(real), pdl_when_first=True)
        for x, name in names.items()
    }


def _prefers_whole(work: Work, share: Share) -> bool:
    product = work.product
    fills = 2 * product.tiles * share.split_k.slices > work.target.sms
    return fills and min(product.m, product.n) > _QUARTER.side


def _launch(work: Work, share: Share) -> Launch:
    target, product = work.target, work.product
    kernels = _kernels(target, work.problem.arithmetic)
    shape = _WHOLE if _WHOLE in kernels and _prefers_whole(work, share) else _QUARTER
    params = Fp64Params(raw_params(work, share, work.exact), shape.per_sm * target.sms)
    items = product.tiles * share.split_k.slices
    # Only a short last wave is quartered where there are whole blocks: see recover.
    quartered = min(items, params.wave // 2) if shape is _WHOLE else items
    quarters = (1 + (product.m > _QUARTER.side)) * (1 + (product.n > _QUARTER.side))
    blocks = items + (quarters - 1) * quartered
    if share.block is None:
        return persistent(target, kernels[shape], blocks, shape.per_sm, params)
    return Launch(kernels[shape], (blocks, 1), params)  # so that mirrored tiles leave no SM idle


ENGINE = Engine(
    name="fp64",
    error_bound=ErrorBound(FP64_BOUND),
    peak=lambda peaks: peaks.fp64,
    copes_with=EVERY_HAZARD,
    on_fp16_parts=False,
    sums="float64",
    serves=lambda options, real: options.may_use_fp64(real),
    blocks=lambda target, options, real: (BLOCK,) if options.may_use_fp64(real) else (),
    kernels=lambda target, epilogue: list(_kernels(target, epilogue.real).values()),
    launch=_launch,
)
