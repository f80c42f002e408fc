"""Memory as a program sees it: named buffers and strided matrices, at symbolic addresses.

A program is planned once per set of shapes. A symbol is a slot in the top byte plus a signed
offset. Each call supplies a value for every slot: an array's address, or the bits of a number.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from . import dtypes
from .layout import Layout, Shape
from .structs import MAX_BATCH_RANK, Batch, Matrix

SLOT_SHIFT = 56
ALIGNMENT = 256  # of every buffer


def symbol(slot: int) -> int:
    return (slot + 1) << SLOT_SHIFT  # zero stays null


def slot_of(address: int) -> int:
    """A symbol's top byte, before a negative offset borrowed from it."""
    return (address + (1 << SLOT_SHIFT - 1)) >> SLOT_SHIFT


Buffer = tuple[str, int, int]  # its name, offset and bytes


class Workspace:
    """Hands out the buffers of one allocation."""

    def __init__(self, address: int) -> None:
        self._address, self._earlier_end = address, 0
        self.buffers: list[Buffer] = []
        self.mark = 0  # where the last buffer ends

    @property
    def size(self) -> int:
        return max(self._earlier_end, self.mark)

    def rewind(self, mark: int) -> None:
        """The buffers taken since then are spent, and later ones may overlap them."""
        self._earlier_end, self.mark = self.size, mark

    def take(self, name: str, nbytes: int) -> int:
        offset = self.mark + -self.mark % ALIGNMENT
        self.buffers.append((name, offset, nbytes))
        self.mark = offset + nbytes
        return self._address + offset

    def matrices(self, name: str, own: Shape, dtype: str, batch: Shape) -> "Matrices":
        """A dense array of the shape `own`, broadcast over `batch`."""
        layout = Layout.dense(own, dtype)
        return Matrices(self.take(name, layout.nbytes), layout.broadcast((*batch, *own[-2:])))


class Matrices(NamedTuple):
    """A stack of matrices, whose layout has the shape (*merged batch, rows, columns)."""

    address: int
    layout: Layout

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def batch(self) -> Shape:
        return self.layout.shape[:-2]

    @property
    def along_rows(self) -> bool:
        """Whether each row is contiguous."""
        return self.layout.strides[-1] == 1

    def transposed(self) -> "Matrices":
        return Matrices(self.address, self.layout.transposed())

    def with_unit_stride(self) -> "Matrices | None":
        """Itself, if its rows or its columns are contiguous."""
        shape, strides, dtype = self.layout
        (rows, columns), (down, across) = shape[-2:], strides[-2:]
        if columns <= 1:
            across = 1
        elif rows <= 1 and across != 1:
            down = 1
        if down < 0 or across < 0 or 1 not in (down, across):
            return None
        if (down, across) == strides[-2:]:
            return self
        return Matrices(self.address, Layout(shape, (*strides[:-2], down, across), dtype))

    def struct(self) -> Matrix:
        address, (_, strides, dtype) = self
        return Matrix(address, 0, strides[-2], strides[-1], strides[-3::-1], dtypes.CODES[dtype])


def batch_struct(shape: Shape) -> Batch:
    return Batch(len(shape), math.prod(shape), shape[::-1])


def in_slots(batch: Shape, layouts: Collection[Layout]) -> list[Matrices]:
    """Stacks at the first slots. Batch dimensions that all of them walk as one are merged."""
    if not batch:
        return [Matrices(symbol(slot), x) for slot, x in enumerate(layouts)]
    runs: list[tuple[int, int]] = []  # each one's length and innermost axis
    for axis, n in enumerate(batch):
        if n == 1:
            continue
        if runs and all(x.strides[runs[-1][1]] == x.strides[axis] * n for x in layouts):
            runs[-1] = runs[-1][0] * n, axis
        else:
            runs.append((n, axis))
    if len(runs) > MAX_BATCH_RANK:
        raise ValueError(
            f"the batch has {len(runs)} dimensions that cannot be merged, past the limit of "
            f"{MAX_BATCH_RANK}: make the arrays contiguous, or expand their broadcasts"
        )
    lengths, axes = [n for n, _ in runs], [axis for _, axis in runs] + [-2, -1]
    return [
        Matrices(symbol(slot), Layout((*lengths, *shape[-2:]), tuple(own[i] for i in axes), dtype))
        for slot, (shape, own, dtype) in enumerate(layouts)
    ]
