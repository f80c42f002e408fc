"""The FP32 engine's product of a matrix and a few vectors, on either side.

It starts sooner than any other kernel, so it takes small products too, a few rows at a time.
"""

import math
from typing import NamedTuple

from ...._runtime.abi import Int
from ...._runtime.jit.source import Source, entry
from ...._runtime.layout import ceil_div
from ...._runtime.program import Kernel, Launch
from ...._runtime.target import Target
from ...._runtime.workspace import Matrices
from ... import builds, costs
from ...bound import SHORT_K
from ...mainloops.split_k import divided, undivided
from ...problem import Problem
from ...work import Work, is_misaligned
from ..engine import Block, RawParams, Share, oriented

THREADS = 256
MOST_VECTORS = 4  # in a block
_LOG_THREADS = THREADS.bit_length() - 1
_LINES = 4  # of the matrix for each thread, which then loads the vectors that much less often
TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}  # in C++

_MOST_PRODUCTS = 2**26  # beyond this, Tensor Cores are faster for more than MOST_VECTORS

_STRIP = 16  # lines: fewer that lie side by side would waste much of each fetch
_LEAST_SLICED = 2**16  # entries in a strip: below this, split-K saves less than its reduction costs
_LEAST_SLICE = 2**13  # entries of a strip
_BLOCKS_PER_SM = 4
_LEAST_FILL = 0.7  # of the SMs: longer runs of memory repay leaving the others idle
# With PDL, blocks crowd into the SMs that are free first. That slows a product with more loads.
_MOST_PDL_LOADS = 2**21
_LOG_WARP, _LOG_SECTOR = 5, 3  # in float32 values
_LOG_TERMS = 6  # per lane: with so many, adding up the lanes' sums costs little


class VectorParams(NamedTuple):
    base: RawParams  # transposed if need be, so that M is its short side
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
            f"{TYPES[vectors]}, {TYPES[matrix]}, {x.vectors}, {x.lines}, {x.depth}, {int(x.packed)}"
        )
        call = f"tsr::VectorBlock<{form}>{{params}}.run()"
        body += entry(names[x], f"{THREADS}, {x.per_sm}", VectorParams, call)
    source = Source(["fp32_vector.cuh"], [VectorParams], {"VECTOR_THREADS": THREADS})
    build = builds.plain("vector", target, source, body)
    return {x: Kernel(build, name, THREADS) for x, name in names.items()}


def _estimate(problem: Problem, target: Target, limit: float) -> costs.Estimate | None:
    m, n, k = problem.extents
    suits_others = k <= SHORT_K or problem.count * m * n * k > _MOST_PRODUCTS
    if not problem.tile_count or (min(m, n) > MOST_VECTORS and suits_others):
        return None
    lines, split_k = max(m, n), undivided(problem)
    panels, in_strip = problem.count * ceil_div(min(m, n), MOST_VECTORS), k * min(m + n, _STRIP)
    if is_sliced := panels * ceil_div(lines, _STRIP) < target.sms and in_strip > _LEAST_SLICED:
        to_fill_gpu = _BLOCKS_PER_SM * target.sms // (panels * ceil_div(lines, 4 * _STRIP))
        split_k = divided(problem, min(to_fill_gpu, in_strip // _LEAST_SLICE))
    return costs.Estimate(costs.matrix_vector(problem, target, is_sliced), split_k)


_NARROW = frozenset(TYPES) - {"float32"}
BLOCK = Block(MOST_VECTORS, _STRIP, _estimate, types=_NARROW)


def _log_up(x: int) -> int:
    return (max(x, 1) - 1).bit_length()


def _log_down(x: int) -> int:
    return max(x, 1).bit_length() - 1


def _can_pack(problem: Problem, x: Matrices) -> bool:
    """Whether its lines lie side by side, in aligned groups."""
    if is_misaligned(x.address, problem):
        return False
    (*_, lines, _), (*apart, _, along), _ = x.layout
    return not x.along_rows and not any(size % _LINES for size in (lines, along, *apart))


def _log_lanes_in_n(target: Target, params: RawParams, form: _Form, along_k: bool) -> int:
    """How a block's threads stand: this many across the matrix's lines, and the others along K."""
    product = params.base.base
    groups, depth = ceil_div(product.n, form.lines), min(params.slice_depth, product.k)
    in_all = product.batch.size * ceil_div(product.m, form.vectors) * params.slices * groups
    filling = _log_down(in_all // math.ceil(_LEAST_FILL * target.sms))
    if along_k:
        # Two warps to a line, or as few as a sector's worth where K is short and blocks are many.
        suits_depth = _LOG_THREADS - max(_log_up(depth) - _LOG_TERMS, _LOG_SECTOR)
        of_many = min(_log_down(in_all // (2 * target.sms)), suits_depth)
        wanted = max(min(filling, _LOG_THREADS - _LOG_WARP - 1), of_many)
    else:  # lines lie side by side, and are read a sector at least, and a warp at most, at a time
        sector = _LOG_SECTOR - (_log_up(form.lines) if form.packed else 0)
        wanted = max(min(filling, _LOG_WARP), sector)
    idle_in_k = _LOG_THREADS - _log_up(ceil_div(depth, form.depth))
    return min(max(wanted, idle_in_k), _log_up(groups))


def launch(work: Work, share: Share) -> Launch:
    params, (vectors, matrix) = oriented(work, share, work.product.m > work.product.n)
    m, n = params.base.base.m, params.base.base.n
    forms = _PACKED if _can_pack(work.problem, matrix) else _SINGLE
    form = _DOT if n == 1 else forms[1 if m == 1 else 2 if m == 2 else MOST_VECTORS]
    log_lanes = _log_lanes_in_n(work.target, params, form, matrix.along_rows)
    across = ceil_div(n, form.lines << log_lanes)
    kernel = kernels(work.target, vectors.dtype, matrix.dtype)[form]
    panels = work.product.batch.size * ceil_div(m, form.vectors)
    if panels * n * work.product.k <= _MOST_PDL_LOADS:
        kernel = kernel._replace(pdl_when_first=True)
    own = VectorParams(params, _LOG_THREADS - log_lanes, across)
    return Launch(kernel, (panels * across, params.slices), own)
