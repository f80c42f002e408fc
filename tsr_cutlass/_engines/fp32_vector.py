"""The FP32 engine's matrix-vector product, for one vector or a few, on either side."""

import math
from typing import NamedTuple

from .._model.problem import Problem, ceil_div
from .._model.sizes import max, min
from .._model.target import Target
from .._program import builds
from .._program.abi import Int
from .._program.memory import Matrices, symbol
from .._program.steps import Kernel, Step
from .._program.work import Work
from .._stages import gather
from .engine import Block, Estimate, RawJob, Share, raw_job, transposed
from .slicing import divided, undivided

THREADS = 256
MOST_VECTORS = 4
_LOG_THREADS = THREADS.bit_length() - 1
_LINES = 4  # of the matrix for each thread, which then loads the vectors that much less often
_CPP = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}

_RATE = 23e9  # bytes/s in one SM of an H100
_BLOCK_SECONDS = 0.3e-6  # of an SM's time, however little the block reads
_STRIP = 16  # lines: fewer that lie side by side would waste much of each fetch
_LEAST_SLICED = 2**16  # entries in a strip: a block reads fewer sooner than slices are gathered
_LEAST_SLICE = 2**13  # entries of a strip
_BLOCKS_PER_SM = 4
_LEAST_FILL = 0.7  # of the SMs: longer runs of memory repay leaving the others idle
# The least and the most lanes across the matrix's lines. Lines that lie side by side need a sector
# of 32 bytes between them, and gain nothing past a warp. The others are best with two warps each.
_LOG_LANES, _LOG_LANES_PACKED, _LOG_LANES_ALONG_K = (3, 5), (1, 5), (0, 2)


class VectorJob(NamedTuple):
    base: RawJob  # transposed if need be, so that M is its short side
    log_lanes_in_k: Int
    blocks_across: Int


class _Form(NamedTuple):
    """What a thread takes: see VectorBlock."""

    vectors: int
    lines: int
    depth: int
    per_sm: int
    packed: bool = False


_DOT = _Form(1, 1, depth=16, per_sm=4)
_SINGLE = {1: _Form(1, _LINES, 4, 4), 2: _Form(2, _LINES, 4, 3), 4: _Form(4, _LINES, 4, 2)}
_PACKED = {x: _Form(x, _LINES, 8, 3 if x == 1 else 2, packed=True) for x in _SINGLE}


@builds.cached
def kernels(target: Target, vectors: str, matrix: str) -> dict[_Form, Kernel]:
    """For operands of those types, all in one build."""
    body, names = "", {}
    for x in _DOT, *_SINGLE.values(), *_PACKED.values():
        names[x] = f"short_vector_{x.vectors}x{x.lines}{'_packed' * x.packed}"
        form = (
            f"{_CPP[vectors]}, {_CPP[matrix]}, {x.vectors}, {x.lines}, {x.depth}, {int(x.packed)}"
        )
        call = f"tsr::VectorBlock<{form}>{{job}}.run()"
        body += builds.entry(names[x], f"{THREADS}, {x.per_sm}", VectorJob, call)
    source = builds.Source(["fp32_vector.cuh"], [VectorJob], {"VECTOR_THREADS": THREADS})
    build = builds.plain("vector", target, source, body)
    return {x: Kernel(build, name, THREADS) for x, name in names.items()}


def _estimate(problem: Problem, target: Target) -> Estimate | None:
    m, n, k = problem.extents
    if min(m, n) > MOST_VECTORS:
        return None
    lines, slicing, seconds = max(m, n), undivided(problem), 0.0
    strips, in_strip = problem.count * ceil_div(lines, _STRIP), k * min(m + n, _STRIP)
    if strips < target.sms and in_strip > _LEAST_SLICED:
        to_fill_gpu = _BLOCKS_PER_SM * target.sms // (problem.count * ceil_div(lines, 4 * _STRIP))
        slicing = divided(problem, min(to_fill_gpu, in_strip // _LEAST_SLICE))
        seconds = gather.SECONDS
    moving = 4 * problem.count * (k * (m + n) + m * n) / _RATE
    return Estimate(seconds + max(moving, problem.count * _BLOCK_SECONDS) / target.sms, slicing)


BLOCK = Block(MOST_VECTORS, _STRIP, _BLOCKS_PER_SM, rate=0, estimate=_estimate)


def _log_up(x: int) -> int:
    return (max(x, 1) - 1).bit_length()


def _can_pack(problem: Problem, x: Matrices) -> bool:
    """Whether its lines lie side by side, in aligned groups."""
    if (x.address, False) in zip((symbol(0), symbol(1)), problem.aligned, strict=True):
        return False  # it is the caller's own A or B. A copy is always aligned
    (*_, lines, _), (*apart, _, along), _ = x.layout
    return not x.along_rows and not any(size % _LINES for size in (lines, along, *apart))


def _log_lanes_in_n(target: Target, job: RawJob, form: _Form, along_k: bool) -> int:
    """As many as suit the layout and leave a block for most SMs, or more if K is short."""
    product = job.base.base
    groups = ceil_div(product.n, form.lines)
    filling = product.batch.size * job.slices * groups // math.ceil(_LEAST_FILL * target.sms)
    least, most = (
        _LOG_LANES_ALONG_K if along_k else _LOG_LANES_PACKED if form.packed else _LOG_LANES
    )
    log_lanes = min(max(filling, 1).bit_length() - 1, most)
    idle_in_k = _LOG_THREADS - _log_up(ceil_div(min(job.slice_depth, product.k), form.depth))
    return min(max(log_lanes, least, idle_in_k), _log_up(groups), _LOG_THREADS)


def step(work: Work, share: Share) -> Step:
    job, (vectors, matrix) = raw_job(work, share, work.sources), work.sources
    if work.product.m > work.product.n:
        job, vectors, matrix = transposed(job), matrix, vectors
    m, n = job.base.base.m, job.base.base.n
    forms = _PACKED if _can_pack(work.problem, matrix) else _SINGLE
    form = _DOT if n == 1 else forms[1 if m == 1 else 2 if m == 2 else MOST_VECTORS]
    log_lanes = _log_lanes_in_n(work.target, job, form, matrix.along_rows)
    across = ceil_div(n, form.lines << log_lanes)
    kernel = kernels(work.target, vectors.dtype, matrix.dtype)[form]
    grid = work.product.batch.size * across, job.slices
    return Step(kernel, grid, VectorJob(job, _LOG_THREADS - log_lanes, across))
