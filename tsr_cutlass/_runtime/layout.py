"""Shapes and strides."""

import math
from typing import NamedTuple

from . import dtypes

HOST = -1  # the device number of host memory
VECTOR_BYTES = 16  # TMA and the widest loads need addresses that are multiples of this

Shape = tuple[int, ...]


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for n in shape[::-1]:
        strides.append(step)
        step *= n
    return tuple(strides[::-1])


class Layout(NamedTuple):
    """An array without its address. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: str

    @classmethod
    def dense(cls, shape: Shape, dtype: str) -> "Layout":
        return cls(shape, dense_strides(shape), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.SIZES[self.dtype]

    @property
    def own_batch(self) -> Shape:
        """The batch dimensions, with the broadcast ones as 1."""
        shape, strides, _ = self
        if len(shape) <= 2:
            return ()
        return tuple([n if step else 1 for n, step in zip(shape[:-2], strides, strict=False)])

    @property
    def matrices(self) -> int:
        return math.prod(self.own_batch) if len(self.shape) > 2 else 1

    def transposed(self) -> "Layout":
        shape, strides, dtype = self
        return Layout(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1], dtype)

    def is_transpose_of(self, other: "Layout") -> bool:
        """If both are at one address."""
        if min(len(self.shape), len(other.shape)) < 2:
            return False
        own, rank = self.transposed(), max(len(self.shape), len(other.shape))
        shape, theirs = ((1,) * (rank - len(x.shape)) + x.shape for x in (own, other))
        return shape == theirs and own.broadcast(shape) == other.broadcast(shape)

    def span(self) -> tuple[int, int]:
        """The bytes that the array touches, as offsets from its address."""
        if 0 in self.shape:
            return 0, 0
        low, high = 0, 1
        for n, step in zip(self.shape, self.strides, strict=True):
            if step < 0:
                low += (n - 1) * step
            else:
                high += (n - 1) * step
        size = dtypes.SIZES.get(self.dtype, 1)  # any other type is about to be refused
        return low * size, high * size

    def with_axis(self, axis: int) -> "Layout":
        """With a new axis of length one at the negative position `axis`."""
        at = len(self.shape) + 1 + axis
        shape, strides = self.shape, self.strides
        return Layout((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]), self.dtype)

    def broadcast(self, shape: Shape) -> "Layout":
        if shape == self.shape and 1 not in shape:
            return self
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return Layout(shape, (0,) * (len(shape) - len(own)) + tuple(own), self.dtype)


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return (a + (b - 1)) // b * b
