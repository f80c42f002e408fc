"""The IEEE FP32 engine: CUTLASS's grouped GEMM, and kernels for small and thin products."""

import itertools

import numpy as np

from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.target import Target
from .. import builds
from ..bound import SHORT_K, TILE
from ..builds import Epilogue
from ..finish import finish
from ..mainloops.slicing import undivided
from ..problem import Problem
from ..work import Work
from . import fp32_vector
from .engine import EVERY_HAZARD, Block, Engine, ErrorBound, Estimate, RawJob, Share, raw_job

# Terms between compensations. Each can lose 2^-24 of the sum, and the floor is 2^-20.
CHAIN = 16
RATE = 0.3e12  # FLOP/s in one SM of an H100

_TINY_DEPTH = 16  # of a step
_TINY_LATENCY = 0.3e-6  # of a step, whose loads wait for the one before
_MEMORY_RATE = 19e9  # bytes/s in one SM of an H100


def _tiny(side: int, per_sm: int, setup: float, step: float) -> Block:
    """For batches of tiny matrices, and shallow products. Seconds are an SM's, for each block."""

    def estimate(problem: Problem, target: Target) -> Estimate | None:
        m, n, k = problem.extents
        if k > SHORT_K and min(m, n) > 2 * side:
            return None
        blocks = problem.count * ceil_div(m, side) * ceil_div(n, side)
        steps = ceil_div(k, _TINY_DEPTH)
        working = ceil_div(blocks, target.sms) * (setup + steps * (step / target.speed.fp32))
        moving = 4 * problem.count * (k * (m + n) + m * n) / target.bandwidth(_MEMORY_RATE)
        return Estimate(steps * _TINY_LATENCY + max(working, moving), undivided(problem))

    return Block(side, side, per_sm, rate=0, estimate=estimate)


# An SM runs one of these at a time, but K is divided into two for each, which evens out the waves.
GROUPED = Block(TILE, TILE, per_sm=2, rate=RATE, setup=3e-6, least_k=TILE + 1, if_recovering=True)
# Each with the depth of a step, and the rows of a thread, which has four columns.
_SMALL = {
    Block(64, 64, per_sm=4, rate=0.7 * RATE): (16, 8),
    Block(16, 128, per_sm=4, rate=0.6 * RATE): (32, 4),
    Block(128, 16, per_sm=4, rate=0.6 * RATE): (32, 4),
    _tiny(32, per_sm=10, setup=0.215e-6, step=0.155e-6): (_TINY_DEPTH, 4),
    _tiny(16, per_sm=24, setup=0.1e-6, step=0.066e-6): (_TINY_DEPTH, 2),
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
    body += entry("fp32", f"{threads}, 1", RawJob, "Kernel::run(job)")
    name = f"fp32_{'k' if along_k[0] else 'm'}{'k' if along_k[1] else 'n'}"
    source = Source(["fp32.cuh"], [RawJob], {"FP32_CHAIN": CHAIN, "PADDING": padding})
    return Kernel(
        builds.plain(name, target, source, body, recipes=[recipe]), "fp32", threads, shared
    )


@builds.cached
def _small(target: Target) -> dict[Block, Kernel]:
    """All in one build."""
    body, entries = "", {}
    for x, (depth, thread_rows) in _SMALL.items():
        name, threads = f"short_{x.rows}x{x.columns}", x.rows * x.columns // (4 * thread_rows)
        call = f"tsr::small_product<{x.rows}, {x.columns}, {depth}, {thread_rows}>(job)"
        per_sm = x.per_sm - (target.capability >= _BLACKWELL)
        per_sm = min(per_sm, _MOST_BLOCKS.get(target.capability, per_sm))
        body += entry(name, f"{threads}, {per_sm}", RawJob, call)
        entries[x] = name, threads
    source = Source(["fp32_small.cuh"], [RawJob], {"FP32_CHAIN": CHAIN})
    build = builds.plain("short", target, source, body)
    return {x: Kernel(build, *own, pdl_when_first=True) for x, own in entries.items()}


def _kernels(target: Target, epilogue: Epilogue) -> list[Kernel]:
    layouts = itertools.product((True, False), repeat=2)
    vectors = fp32_vector.kernels(target, "float32", "float32").values()
    return [*vectors, *_small(target).values(), *(_grouped(target, (a, b)) for a, b in layouts)]


def is_one_chain(block: Block, k: int) -> bool:
    """Whether the block sums K in order, with no restart."""
    return block in _SMALL and 0 < k <= finish.SHALLOW_DEPTH


def _launch(work: Work, share: Share) -> Launch:
    if share.block == fp32_vector.BLOCK:
        return fp32_vector.launch(work, share)
    job, product, block = raw_job(work, share, work.sources), work.product, share.block
    if block in _SMALL:
        blocks = ceil_div(product.m, block.rows) * ceil_div(product.n, block.columns)
        return Launch(
            _small(work.target)[block], (product.batch.size * blocks * job.slices, 1), job
        )
    grouped = _grouped(work.target, (work.sources.a.along_rows, work.sources.b.along_rows))
    return persistent(work.target, grouped, product.tiles * job.slices, 1, job)


def _twin(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The kernels' compensated total is as good as the FP64 one here."""
    total = np.asarray(a[..., :CHAIN] @ b[..., :CHAIN].mT, np.float64)
    for k in range(CHAIN, a.shape[-1], CHAIN):
        total += a[..., k : k + CHAIN] @ b[..., k : k + CHAIN].mT
    return total


ENGINE = Engine(
    name="fp32",
    error_bound=ErrorBound(2.0**-19),  # a chain's roundings, and those of the total, alpha and C
    cost=18,
    peak=lambda peaks: peaks.fp32,
    copes_with=EVERY_HAZARD,
    on_fp16_parts=False,
    sums="float32",
    serves=lambda options, real: real == "float32",
    blocks=lambda target, options, real: (fp32_vector.BLOCK, *_SMALL, GROUPED),
    kernels=_kernels,
    launch=_launch,
    twin=_twin,
)
