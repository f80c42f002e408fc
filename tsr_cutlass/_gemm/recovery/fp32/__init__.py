"""The IEEE FP32 engine: CUTLASS's grouped GEMM, and kernels for small and thin products."""

import itertools
from typing import NamedTuple

from ...._runtime.jit.source import Source, entry, fits
from ...._runtime.layout import ceil_div
from ...._runtime.program import Kernel, Launch, persistent
from ...._runtime.target import Target
from ... import builds, costs
from ...bound import TILE
from ...builds import Epilogue
from ...finish import finish
from ...work import Work
from ..engine import EVERY_HAZARD, Block, Engine, ErrorBound, RawParams, Share, raw_params
from . import vector

# Terms between compensations. Each can lose 2^-24 of the sum, and the error bound is 2^-20.
CHAIN = 16


class _Small(NamedTuple):
    per_sm: int
    depth: int  # of a step along K
    thread_rows: int  # a thread also has four columns


GROUPED = Block(TILE, TILE, costs.FP32_GROUPED.estimate, least_k=TILE + 1, if_recovering=True)
_SMALL = {
    Block(x.rows, x.columns, x.estimate): _Small(x.per_sm, depth, thread_rows)
    for x, depth, thread_rows in (
        (costs.FP32_SQUARE, 16, 8),
        (costs.FP32_WIDE, 32, 4),
        (costs.FP32_TALL, 32, 4),
        (costs.FP32_TINY[0], costs.TINY_DEPTH, 4),
        (costs.FP32_TINY[1], costs.TINY_DEPTH, 2),
    )
}
_BLACKWELL = 100  # its small blocks need a few more registers, so one fewer fits
_MOST_BLOCKS = {86: 16, 87: 16}  # in an SM, where that is fewer than the tiniest blocks ask for


@builds.cached
def _grouped(target: Target, along_k: tuple[bool, bool]) -> Kernel:
    """`along_k` says, for A and for B, whether K is the contiguous axis."""
    # A thread holds 8 x 8 sums and as many totals, so one block takes all of an SM's registers.
    stages, threads, padding = 4, 256, 4
    shared = 4 * (TILE + padding) * max(2 * stages * CHAIN, TILE)  # the stages, and then the totals
    recipe = {
        "name": "emitted",
        "family": "grouped",
        "block": [TILE, TILE, CHAIN],
        "stages": stages,
        "warps": [4, 2, 1],
        "along_k": along_k,
    }
    body = "using Kernel = tsr::grouped::Kernel<emitted::Kernel>;\n" + fits("Kernel", shared)
    body += entry("fp32", f"{threads}, 1", RawParams, "Kernel::run(params)")
    name = f"fp32_{'k' if along_k[0] else 'm'}{'k' if along_k[1] else 'n'}"
    source = Source(["fp32.cuh"], [RawParams], {"FP32_CHAIN": CHAIN, "PADDING": padding})
    return Kernel(
        builds.plain(name, target, source, body, recipes=[recipe]), "fp32", threads, shared
    )


@builds.cached
def _small(target: Target) -> dict[Block, Kernel]:
    """All in one build."""
    body, entries = "", {}
    for x, (per_sm, depth, thread_rows) in _SMALL.items():
        name, threads = f"short_{x.rows}x{x.columns}", x.rows * x.columns // (4 * thread_rows)
        call = f"tsr::small_product<{x.rows}, {x.columns}, {depth}, {thread_rows}>(params)"
        per_sm -= target.capability >= _BLACKWELL
        per_sm = min(per_sm, _MOST_BLOCKS.get(target.capability, per_sm))
        body += entry(name, f"{threads}, {per_sm}", RawParams, call)
        entries[x] = name, threads
    source = Source(["fp32_small.cuh"], [RawParams], {"FP32_CHAIN": CHAIN})
    build = builds.plain("short", target, source, body)
    return {x: Kernel(build, *own, pdl_when_first=True) for x, own in entries.items()}


def _kernels(target: Target, epilogue: Epilogue) -> list[Kernel]:
    layouts = itertools.product((True, False), repeat=2)
    vectors = vector.kernels(target, "float32", "float32").values()
    return [*vectors, *_small(target).values(), *(_grouped(target, (a, b)) for a, b in layouts)]


def is_one_chain(block: Block, k: int) -> bool:
    """Whether the block sums K in order, with no restart."""
    return block in _SMALL and 0 < k <= finish.SHALLOW_DEPTH


def _launch(work: Work, share: Share) -> Launch:
    if share.block == vector.BLOCK:
        return vector.launch(work, share)
    params, product, block = raw_params(work, share, work.sources), work.product, share.block
    if block in _SMALL:
        blocks = ceil_div(product.m, block.rows) * ceil_div(product.n, block.columns)
        return Launch(
            _small(work.target)[block], (product.batch.size * blocks * params.slices, 1), params
        )
    grouped = _grouped(work.target, (work.sources.a.along_rows, work.sources.b.along_rows))
    return persistent(work.target, grouped, product.tiles * params.slices, 1, params)


ENGINE = Engine(
    name="fp32",
    error_bound=ErrorBound(2.0**-19),  # a chain's roundings, and those of the total, alpha and C
    peak=lambda peaks: peaks.fp32,
    copes_with=EVERY_HAZARD,
    on_fp16_parts=False,
    sums="float32",
    serves=lambda options, real: real == "float32",
    blocks=lambda target, options, real: (vector.BLOCK, *_SMALL, GROUPED),
    kernels=_kernels,
    launch=_launch,
)
