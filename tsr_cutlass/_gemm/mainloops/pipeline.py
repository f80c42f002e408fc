"""The parameters and tensor maps of pipeline_sm90.cuh, for the kernels that use it."""

import math
from typing import Annotated, NamedTuple

from ..._runtime import dtypes
from ..._runtime.abi import Int, Ints, Length
from ..._runtime.layout import VECTOR_BYTES, ceil_div
from ..._runtime.program import TiledMap
from ..._runtime.structs import MAX_BATCH_RANK
from ..._runtime.workspace import Matrices
from ..bound import TILE
from ..problem import Problem
from ..recovery.engine import RawParams
from ..work import Sides, is_misaligned
from . import in_place

THREADS = 384  # two warpgroups multiply, and a third feeds them
DEPTH = in_place.DEPTH  # of K in a stage, and the side of a box
CONSTANTS = {"PIPELINE_THREADS": THREADS, "PIPELINE_DEPTH": DEPTH}
MAPS_ARGUMENT = ", TSR_ARGUMENT(tsr::pipeline::Maps) maps"
_CONTROL_BYTES = 2048  # barriers and items
_MOST_MATRICES, _MOST_STRIDE = 2**31, 2**40  # TMA's limits, the second in bytes


class PipelineParams(NamedTuple):
    base: RawParams
    mapped: Annotated[tuple[Int, ...], Length(2)]  # TMA can read A, and B
    a_matrices: Annotated[tuple[Int, ...], Length(MAX_BATCH_RANK)]  # strides along A's map
    b_matrices: Annotated[tuple[Int, ...], Length(MAX_BATCH_RANK)]
    height: Int  # of a block: all of a tile's rows, or half
    strips: Ints = 0  # per tile, a bit for each 16 rows that are wanted. Null for all


class Mapped(NamedTuple):
    map: TiledMap | None = None
    strides: tuple[int, ...] = ()  # of the batch along the map's last axis, innermost first


def slots(width: int, more_bytes: int, shared_bytes: int) -> int:
    """How many stages fit in the pipeline, if each has `more_bytes` besides the operands."""
    return (shared_bytes - _CONTROL_BYTES) // (4 * DEPTH * (TILE + width) + more_bytes)


def items(params: RawParams, height: int, width: int) -> int:
    x = params.base.base
    return x.batch.size * ceil_div(x.m, height) * ceil_div(x.n, width) * params.slices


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


def mapped_params(
    problem: Problem, params: RawParams, sides: Sides, height: int, width: int, strips: int = 0
) -> tuple[PipelineParams, tuple[TiledMap | None, ...]]:
    a, b = tensor_map(problem, sides.a, height), tensor_map(problem, sides.b, width, is_b=True)
    mapped = bool(a.map), bool(b.map)
    return PipelineParams(params, mapped, a.strides, b.strides, height, strips), (a.map, b.map)
