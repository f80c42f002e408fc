"""Host memory for kernel arguments, into which each call writes its addresses and numbers."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .layout import round_up
from .program import MAP_BYTES
from .workspace import SLOT_SHIFT, symbol

_WORD = 8
_SHIFT, _HALF_SLOT = np.array(SLOT_SHIFT), np.array(1 << SLOT_SHIFT - 1)

# One program's arguments, the symbols among them, and the slot of each as `slot_of` gives it.
Packed = tuple[bytes, np.ndarray, np.ndarray]


class Binding:
    """It serves all programs whose symbols lie at the same offsets. Only `pack` is thread-safe."""

    def __init__(self, nbytes: int, symbol_offsets: Sequence[int], slot_codes: str) -> None:
        """`slot_codes` has the struct module's code for each slot."""
        self.address, self.bytes = aligned_zeros(nbytes)
        self._words = np.frombuffer(self.bytes, np.int64)
        self._places = np.array(symbol_offsets, np.intp) // _WORD
        self._bases = np.array([0, *map(symbol, range(len(slot_codes)))], np.int64)
        self._values = np.zeros_like(self._bases)
        self._value_bytes = self._values[1:].data
        self._pack_values = struct.Struct(f"={slot_codes}").pack_into

    def pack(self, data: bytes) -> Packed:
        symbols = np.frombuffer(data, np.int64)[self._places]
        return data, symbols, (symbols + _HALF_SLOT) >> _SHIFT

    def bind(self, packed: Packed, values: Sequence[Any]) -> None:
        """Replace each symbol by its slot's value plus its own offset."""
        self.bytes[:], symbols, slots = packed
        self._pack_values(self._value_bytes, 0, *values)
        self._words[self._places] = (self._values - self._bases)[slots] + symbols


def aligned_zeros(nbytes: int) -> tuple[int, memoryview]:
    """Their address, which suits a tensor map, and a view that keeps them alive."""
    room = np.zeros(nbytes + MAP_BYTES, np.uint8)
    address = round_up(room.ctypes.data, MAP_BYTES)
    return address, room[address - room.ctypes.data :][:nbytes].data
