"""Divides a product whose entries are not all stored into bands, which pass through one buffer.

An engine with no visitor tree takes each band as a product of its own. A band is a box, and also a
run of tile numbers: it has a range of one axis, one step of those before it, and all of the others.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._runtime import dtypes
from .._runtime.abi import Int
from .._runtime.layout import Layout, Shape, ceil_div, dense_strides
from .._runtime.structs import Matrix
from .._runtime.workspace import Matrices, Workspace
from .arguments import Gemm, Product
from .bound import TILE
from .work import Sides, Work

_SPARE_BYTES = 1 << 14  # for padding between buffers, and the lengths of the bands' lists


class Band(NamedTuple):
    """Part of a product: its own sizes, and where it starts."""

    base: Product
    first_matrix: Int = 0
    first_row: Int = 0
    first_column: Int = 0


class Part(NamedTuple):
    band: Band
    work: Work  # as a product of its own, for the engines

    @classmethod
    def whole(cls, work: Work) -> "Part":
        return cls(Band(work.product), work)


class Cut(NamedTuple):
    """Of the result's axes, which are those of the batch, M and N."""

    shape: Shape
    box: Shape  # of every band, but those at the end of an axis


def tile_shape(shape: Shape) -> Shape:
    return (*shape[:-2], ceil_div(shape[-2], TILE), ceil_div(shape[-1], TILE))


def cut(work: Work, held_bytes: int = 0, more_per_entry: int = 0) -> Cut:
    """Into the fewest bands that fit the workspace's limit, of which `held_bytes` are taken."""
    shape = work.raw.layout.shape
    room = work.problem.workspace_limit - held_bytes - _SPARE_BYTES
    entries = room // (dtypes.SIZES[work.raw.dtype] + more_per_entry)
    box = list(shape)
    for axis, unit in enumerate((1,) * len(work.raw.batch) + (TILE, TILE)):
        if math.prod(box) <= entries:
            break
        units, others = ceil_div(shape[axis], unit), math.prod(box) // shape[axis]
        count = ceil_div(units, max(entries // (others * unit), 1))
        box[axis] = min(ceil_div(units, count) * unit, shape[axis])
    return Cut(shape, tuple(box))


def _offset(starts: Sequence[int], strides: Sequence[int]) -> int:
    return sum(start * stride for start, stride in zip(starts, strides, strict=True))


def _rows(x: Matrices, starts: Shape, lengths: Shape) -> Matrices:
    """Some of an operand's rows, in some of its matrices."""
    shape, strides, dtype = x.layout
    address = x.address + dtypes.SIZES[dtype] * _offset(starts, strides[:-1])
    return Matrices(address, Layout((*lengths, shape[-1]), strides, dtype))


def _sides(sides: Sides, starts: Shape, lengths: Shape) -> Sides:
    of_b = ((*x[:-2], x[-1]) for x in (starts, lengths))
    return Sides(_rows(sides.a, starts[:-1], lengths[:-1]), _rows(sides.b, *of_b))


def _addend(c: Matrix, starts: Shape, dtype: str) -> Matrix:
    if not c.data:
        return c
    strides = *c.batch_strides[::-1], c.row_stride, c.column_stride
    return c._replace(data=c.data + dtypes.SIZES[dtype] * _offset(starts, strides))


def _part(work: Work, starts: Shape, lengths: Shape, buffer: int) -> Part:
    (*batch, m, n), dtype = lengths, work.raw.dtype
    sources, exact = _sides(work.sources, starts, lengths), _sides(work.exact, starts, lengths)
    distinct = exact.a.layout.matrices, exact.b.layout.matrices
    problem = dataclasses.replace(work.problem, batch=tuple(batch), m=m, n=n, distinct=distinct)
    product = Product.of(problem, problem.batch)
    gemm = Gemm(product, work.gemm.alpha, work.gemm.beta, _addend(work.gemm.c, starts, dtype))
    raw = Matrices(buffer, Layout.dense(lengths, dtype))
    own = dataclasses.replace(
        work, problem=problem, product=product, gemm=gemm, sources=sources, exact=exact, raw=raw
    )
    first_matrix = _offset(starts[:-2], dense_strides(work.raw.batch))
    return Part(Band(product, first_matrix, *starts[-2:]), own)


def parts(work: Work, chosen: Cut, workspace: Workspace) -> Iterator[Part]:
    """What the caller takes from the workspace for one part is free again for the next."""
    buffer = workspace.take("band", Layout.dense(chosen.box, work.raw.dtype).nbytes)
    mark = workspace.mark
    for starts in itertools.product(*map(range, itertools.repeat(0), chosen.shape, chosen.box)):
        ends = zip(starts, chosen.box, chosen.shape, strict=True)
        workspace.rewind(mark)
        yield _part(work, starts, tuple(min(x, end - i) for i, x, end in ends), buffer)
