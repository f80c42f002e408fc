"""The leaf of a triangular solve. cuBLAS's would take longer than all the products around it."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._runtime.abi import Int
from .._runtime.jit.source import Source, build_of
from .._runtime.layout import Layout, ceil_div
from .._runtime.program import Kernel, Launch, Program
from .._runtime.structs import Batch, Matrix
from .._runtime.target import Target
from .._runtime.workspace import Matrices, batch_struct, in_slots

LEAF = 256  # rows. A block has as many threads
_COLUMNS = 32  # of B, in a block
_SHARED_BYTES = 2 * LEAF * 36 * 4  # two padded squares for each warp


class SubstituteParams(NamedTuple):
    batch: Batch
    l: Matrix  # noqa: E741
    b: Matrix
    rows: Int
    columns: Int
    is_unit: Int


@functools.cache
def kernel(target: Target) -> Kernel:
    source = Source(
        ["substitute.cuh"], [SubstituteParams], {"LEAF": LEAF, "SHARED_BYTES": _SHARED_BYTES}
    )
    build = build_of("substitute", target, source, folders=[Path(__file__).parent])
    return Kernel(build, "substitute", LEAF, _SHARED_BYTES, pdl_when_first=True)


def _reversed(x: Matrices, axis: int) -> Matrices:
    shape, strides, _ = x.layout
    flipped = list(strides)
    flipped[axis] *= -1
    last = x.address + 4 * (shape[axis] - 1) * strides[axis]
    return Matrices(last, x.layout._replace(strides=tuple(flipped)))


def program(target: Target, layouts: Mapping[str, Layout], upper: bool, is_unit: bool) -> Program:
    """Overwrites b with the x of a·x = b. `layouts` has those two, with the same batch."""
    a, b = in_slots(layouts["b"].shape[:-2], layouts.values())
    if upper:  # read backwards, it is lower
        a, b = _reversed(_reversed(a, -1), -2), _reversed(b, -2)
    batch, (rows, columns) = batch_struct(b.batch), b.layout.shape[-2:]
    params = SubstituteParams(batch, a.struct(), b.struct(), rows, columns, is_unit)
    grid = batch.size * ceil_div(columns, _COLUMNS), 1
    return Program([Launch(kernel(target), grid, params)], (), 0)
