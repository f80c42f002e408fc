"""The job and the tensor maps of ring_sm90.cuh, for the kernels that are built on it."""

import math
from typing import Annotated, NamedTuple

from ..._runtime import dtypes
from ..._runtime.abi import Int, Ints, Length
from ..._runtime.layout import VECTOR_BYTES, ceil_div
from ..._runtime.program import TiledMap
from ..._runtime.structs import MAX_BATCH_RANK
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices
from ..bound import TILE
from ..finish import gather
from ..problem import Problem
from ..recovery.engine import Estimate, RawJob
from ..work import Sides, is_misaligned
from .slicing import divided, undivided

THREADS = 384  # two warpgroups multiply, and a third feeds them
DEPTH = 32  # of K in a stage, and the side of a box
CONSTANTS = {"RING_THREADS": THREADS, "RING_DEPTH": DEPTH, "ANY_TYPE": 0}
MAPS_ARGUMENT = ", TSR_ARGUMENT(tsr::ring::Maps) maps"
_CONTROL_BYTES = 2048  # barriers and items
_MOST_MATRICES, _MOST_STRIDE = 2**31, 2**40  # TMA's limits, the second in bytes
_VECTOR = VECTOR_BYTES // 4

MEMORY_RATE = 22e9  # bytes/s in one SM of an H100
_EXPOSED = 0.05  # of the work or the traffic, whichever should hide behind the other
_LEAST_ITEM = 1.8e-6  # for the loader to find it
_SCATTERED = 6  # a result whose rows are misaligned is stored value by value, at this further cost
_LEAST_SLICE = 256  # shallower sums have too few bits below their last for the drift's correction
_SLICE_BYTES = 16  # each is written and read in FP64


class RingJob(NamedTuple):
    base: RawJob
    mapped: Annotated[tuple[Int, ...], Length(2)]  # TMA can read A, and B
    a_matrices: Annotated[tuple[Int, ...], Length(MAX_BATCH_RANK)]  # strides along A's map
    b_matrices: Annotated[tuple[Int, ...], Length(MAX_BATCH_RANK)]
    height: Int  # of a block: all of a tile's rows, or half
    strips: Ints = 0  # per tile, a bit for each 16 rows that are wanted. Null for all


class Mapped(NamedTuple):
    map: TiledMap | None = None
    strides: tuple[int, ...] = ()  # of the batch along the map's last axis, innermost first


class Form(NamedTuple):
    """Of a block. A transposed one takes Bᵀ·Aᵀ."""

    height: int
    width: int
    transposed: bool = False


class Speed(NamedTuple):
    """Of a kernel in one SM of an H100, in seconds."""

    stage: float
    item: float  # its start and its stores
    line: float = 0.0  # to copy one of a stage's lines that TMA cannot read


def least_stage(target: Target, height: int, width: int, products: int = 1) -> float:
    """The seconds that the Tensor Cores need for so many products of a stage."""
    return 2 * products * height * width * DEPTH / target.fp16_limit


def estimate(problem: Problem, target: Target, form: Form, speed: Speed, products: int) -> Estimate:
    """With K whole, or divided until the blocks fill the GPU. Bound by the kernel or by memory."""
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    height, width, transposed = form
    rows, columns = (n, m) if transposed else (m, n)
    blocks = problem.count * ceil_div(rows, height) * ceil_div(columns, width)
    # Alignment is guessed from the shape alone, so that no layout or address changes the bits.
    stage = max(speed.stage, least_stage(target, height, width, products))
    if k % _VECTOR or (transposed and rows % _VECTOR):
        stage = max(stage, (height + width) * speed.line)
    bandwidth, entries = target.bandwidth(MEMORY_RATE), problem.count * m * n
    scattered = _SCATTERED if n % _VECTOR and n > TILE else 0
    moving = 4 * (k * (in_a * m + in_b * n) + (1 + scattered) * entries) / bandwidth

    def seconds(slices: int, depth: int) -> float:
        turns = ceil_div(blocks * slices, target.sms)
        working = turns * max(depth // DEPTH * stage + speed.item, _LEAST_ITEM)
        return working + _EXPOSED * moving if working > moving else moving + _EXPOSED * working

    whole = undivided(problem)
    best = Estimate(seconds(*whole), whole)
    deep_enough = k // _LEAST_SLICE + (k > 4 * _LEAST_SLICE)  # depths are rounded up
    if (most := min(target.sms // blocks, deep_enough)) > 1:
        slicing = divided(problem, most)
        gathering = gather.SECONDS + _SLICE_BYTES * slicing.slices * entries / bandwidth
        if (sliced := seconds(*slicing) + gathering) < best.seconds:
            return Estimate(sliced, slicing)
    return best


def slots(width: int, more_bytes: int, shared_bytes: int) -> int:
    """Of a ring whose stages each have `more_bytes` besides the operands."""
    return (shared_bytes - _CONTROL_BYTES) // (4 * DEPTH * (TILE + width) + more_bytes)


def items(job: RawJob, height: int, width: int) -> int:
    product = job.base.base
    return (
        product.batch.size * ceil_div(product.m, height) * ceil_div(product.n, width) * job.slices
    )


def tensor_map(problem: Problem, x: Matrices, rows: int, is_b: bool = False) -> Mapped:
    """The map of a stack of rows, if TMA can read it.

    Its last axis steps by what all of the batch's strides have in common, so it serves any rank.
    """
    if is_misaligned(x.address, problem):
        return Mapped()
    (*batch, m, k), (*apart, down, across), dtype = x.layout
    along_k, size = across == 1, dtypes.SIZES[dtype]
    dims, pitch = ((k, m), size * down) if along_k else ((m, k), size * across)
    if dims[1] == 1:
        pitch = VECTOR_BYTES
    step = size * math.gcd(*apart) or pitch
    in_range = 0 < pitch < _MOST_STRIDE and 0 < step < _MOST_STRIDE
    if not (k and in_range) or pitch % VECTOR_BYTES or step % VECTOR_BYTES:
        return Mapped()
    strides, matrices = [], 1
    for n, elements in zip(batch, apart, strict=True):
        strides.append(stride := size * elements // step)
        matrices += (n - 1) * stride
        if stride < 0 or matrices >= _MOST_MATRICES:
            return Mapped()
    box = DEPTH, rows if along_k else DEPTH, 1
    swizzle = 0 if is_b and not along_k else DEPTH * size
    tiled = TiledMap(x.address, dtype, (*dims, matrices), (pitch, step), box, swizzle)
    return Mapped(tiled, tuple(strides[::-1]))


def mapped_job(
    problem: Problem, job: RawJob, sides: Sides, height: int, width: int, strips: int = 0
) -> tuple[RingJob, tuple[TiledMap | None, ...]]:
    a, b = tensor_map(problem, sides.a, height), tensor_map(problem, sides.b, width, is_b=True)
    mapped = bool(a.map), bool(b.map)
    return RingJob(job, mapped, a.strides, b.strides, height, strips), (a.map, b.map)
