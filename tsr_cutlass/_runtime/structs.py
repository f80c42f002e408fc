"""The structs that every kernel may use. A kernel's own parameters are beside its launch."""

from typing import Annotated, NamedTuple

from .abi import Int, Ints, Length, Long, Memory, Number

MAX_BATCH_RANK = 6  # after merging the dimensions that every array walks as one


class Batch(NamedTuple):
    rank: Int
    size: Int
    shape: Annotated[tuple[Int, ...], Length(MAX_BATCH_RANK)]  # innermost first


class Matrix(NamedTuple):
    """A stack of matrices. Strides count elements, and are zero along broadcast dimensions."""

    data: Memory = 0  # null for a scalar, which is in `value`
    value: Number = 0
    row_stride: Long = 0
    column_stride: Long = 0
    batch_strides: Annotated[tuple[Long, ...], Length(MAX_BATCH_RANK)] = ()
    dtype: Int = 0


class Flags(NamedTuple):
    """Words that a call's first kernel clears, for all of its stages."""

    words: Ints = 0
    length: Int = 0
