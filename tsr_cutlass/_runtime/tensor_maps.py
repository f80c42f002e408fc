"""Encodes TMA's tensor maps through the driver, and updates them when their arrays move."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from . import dtypes
from .binding import aligned_zeros
from .driver import check
from .program import MAP_BYTES, MAPS_PER_KERNEL, TiledMap

_Type, _Swizzle = cu.CUtensorMapDataType, cu.CUtensorMapSwizzle
_TYPES = {  # TMA only moves bytes, so a one-byte type goes as UINT8
    name: getattr(_Type, f"CU_TENSOR_MAP_DATA_TYPE_{'UINT8' if size == 1 else name.upper()}")
    for name, size in dtypes.SIZES.items()
    if name not in dtypes.REAL_OF
}
_SWIZZLES = {x: getattr(_Swizzle, f"CU_TENSOR_MAP_SWIZZLE_{x}B") for x in (32, 64, 128)}
_SWIZZLES[0] = _Swizzle.CU_TENSOR_MAP_SWIZZLE_NONE
_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_NOT_INTERLEAVED = cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE
_ZERO_FILL = cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
_MAP = ctypes.c_char * MAP_BYTES
_MISSING = 0, bytes(MAP_BYTES)
_MOST_KNOWN = 256

Encoded = tuple[list[int], bytes]  # the addresses of one program's arrays, and its maps of them


class _Encoder:
    """For maps of one rank. The bindings take lists of their own integers, which are slow to make,
    so it keeps views of one buffer. cuda.core's descriptors keep their bytes private."""

    def __init__(self, rank: int) -> None:
        self._pack = struct.Struct(f"={3 * rank - 1}Q").pack_into
        self._numbers = ctypes.create_string_buffer(8 * (3 * rank - 1))
        places = itertools.count(ctypes.addressof(self._numbers), 8)
        self._rank = cu.cuuint32_t(rank)
        self._lists = (
            [cu.cuuint64_t(_ptr=next(places)) for _ in range(rank)],
            [cu.cuuint64_t(_ptr=next(places)) for _ in range(rank - 1)],
            [cu.cuuint32_t(_ptr=next(places)) for _ in range(rank)],
            [cu.cuuint32_t(1)] * rank,  # no element is skipped
        )
        self._known: dict[tuple[Any, ...], tuple[int, bytes]] = {}

    def encode(self, tiled: TiledMap, address: int) -> tuple[int, bytes]:
        """An address and its map. That is an earlier array's, if one had the same shape."""
        if known := self._known.get(shape := tiled[1:]):
            return known
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        dtype, dims, strides, box, swizzle, im2col = shape
        self._pack(self._numbers, 0, *dims, *strides, *(dims if im2col else box))
        first = _TYPES[dtype], self._rank, address
        last = _NOT_INTERLEAVED, _SWIZZLES[swizzle], _PROMOTION, _ZERO_FILL
        if im2col:
            lower, upper, steps = map(list, im2col)
            traversal = [cu.cuuint32_t(x) for x in (1, *steps, 1)]
            window = lower, upper, *box, traversal
            returned = cu.cuTensorMapEncodeIm2col(*first, *self._lists[:2], *window, *last)
        else:
            returned = cu.cuTensorMapEncodeTiled(*first, *self._lists, *last)
        known = self._known[shape] = address, _MAP.from_address(check(returned).getPtr()).raw
        return known


class TensorMaps:
    """The memory from which kernels take their tensor maps. It is not thread-safe."""

    def __init__(self, addresses: memoryview) -> None:
        """Each call writes the address of each map's array there, or zero for a missing map."""
        count, spare = len(addresses), MAPS_PER_KERNEL  # a kernel takes that many, if not all used
        self._origin, room = aligned_zeros((count + spare) * MAP_BYTES)
        self._addresses, self._bytes = addresses, room[: count * MAP_BYTES]
        self._maps = [cu.CUtensorMap(_ptr=self.address_of(i)) for i in range(count)]
        self._encoder = functools.cache(_Encoder)

    def address_of(self, number: int) -> int:
        return self._origin + number * MAP_BYTES

    def encode(self, maps: Sequence[TiledMap | None]) -> Encoded:
        made = [
            self._encoder(len(x.dims)).encode(x, address) if x else _MISSING
            for x, address in zip(maps, self._addresses, strict=True)
        ]
        addresses, encoded = zip(*made, strict=True)
        return list(addresses), b"".join(encoded)

    def load(self, own: Encoded) -> Encoded:
        """Returns them as they are now. It calls the driver only for arrays that have moved."""
        before, self._bytes[:] = own
        if (addresses := self._addresses.tolist()) == before:
            return own
        for tensor_map, old, new in zip(self._maps, before, addresses, strict=True):
            if new != old and (returned := cu.cuTensorMapReplaceAddress(tensor_map, new))[0]:
                check(returned)
        return addresses, self._bytes.tobytes()
