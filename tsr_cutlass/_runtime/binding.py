"""A program's arguments in host memory, into which each call writes its addresses and numbers."""

import ctypes

import numpy as np
from cuda.bindings import driver as cu

from .._model import dtypes
from .._model.problem import round_up
from .._program import abi
from .._program.arguments import MAP_BYTES, MAPS_PER_KERNEL
from .._program.memory import SLOT_SHIFT
from .._program.steps import Program, TiledMap
from .driver import check

_RECENT = 4  # bindings that are kept whole

_Type = cu.CUtensorMapDataType
_TYPES = {  # TMA only moves bytes, so a one-byte type goes as UINT8
    "float64": _Type.CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
    "float32": _Type.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    "float16": _Type.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    "bfloat16": _Type.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
} | {name: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT8 for name, size in dtypes.SIZES.items() if size == 1}
_SWIZZLES = {
    0: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_PROMOTIONS = {
    0: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
    64: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
    128: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}


def _encode(tensor: TiledMap, address: int, to: int) -> None:
    """cuda.core's descriptors keep their bytes private, and need an array at each new address."""
    wide, narrow, rank = cu.cuuint64_t, cu.cuuint32_t, len(tensor.dims)
    encoded = cu.cuTensorMapEncodeTiled(
        _TYPES[tensor.dtype],
        rank,
        address,
        list(map(wide, tensor.dims)),
        list(map(wide, tensor.strides)),
        list(map(narrow, tensor.box)),
        [narrow(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[tensor.swizzle],
        _PROMOTIONS[tensor.promotion],
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    descriptor = check(encoded)
    ctypes.memmove(to, descriptor.getPtr(), MAP_BYTES)


class _Map:
    """A tensor map at the host address `at`. It is encoded once, and then only moved."""

    def __init__(self, tensor: TiledMap, at: int) -> None:
        self._tensor, self._at, self._encoded = tensor, at, False
        self._descriptor = cu.CUtensorMap(_ptr=at)
        slot, self._offset = divmod(tensor.address, 1 << SLOT_SHIFT)
        self._slot = slot - 1

    def bind(self, values: np.ndarray) -> None:
        address = values.item(self._slot) + self._offset
        if not self._encoded:
            _encode(self._tensor, address, self._at)
        else:
            check(cu.cuTensorMapReplaceAddress(self._descriptor, address))
        self._encoded = True


def _image(program: Program) -> tuple[bytearray, list[list[int]]]:
    """Every step's job and room for its maps, and where each step's arguments start."""
    image, starts = bytearray(), []
    for step in program.steps:
        arguments = [abi.pack(step.job), *[bytes(MAP_BYTES * MAPS_PER_KERNEL)] * bool(step.maps)]
        starts.append(own := list[int]())
        for argument in arguments:
            own.append(len(image))
            image += argument.ljust(round_up(len(argument), MAP_BYTES), b"\0")
    return image, starts


def _aligned_words(image: bytearray) -> np.ndarray:
    room = np.empty(len(image) + MAP_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % MAP_BYTES :][: len(image)]
    aligned[:] = image
    return aligned.view(np.uint64)


class Binding:
    """It is not thread-safe."""

    def __init__(self, program: Program) -> None:
        image, starts = _image(program)
        self._words = _aligned_words(image)
        origin = self._words.ctypes.data
        self.arguments = [[origin + start for start in own] for own in starts]  # of each step

        late, self._maps = [], []
        for step, own in zip(program.steps, starts, strict=True):
            late += [(own[0] + offset) // 8 for offset in abi.shape_of(step.job.__class__).late]
            self._maps += [
                _Map(x, origin + own[1] + i * MAP_BYTES) for i, x in enumerate(step.maps) if x
            ]
        places = np.array(late, np.intp)
        self._places = places[self._words[places] != 0]  # the words that hold symbols
        symbols = self._words[self._places]
        self._slots = (symbols >> SLOT_SHIFT).astype(np.intp) - 1
        self._offsets = symbols & ((1 << SLOT_SHIFT) - 1)
        self._bytes, self._recent = self._words.view(np.uint8).data, dict[bytes, bytes]()

    def bind(self, slots: bytes) -> None:
        """`slots` has eight bytes for each slot. A memory pool soon repeats its addresses."""
        if image := self._recent.get(slots):
            self._bytes[:] = image
            return
        values = np.frombuffer(slots, np.uint64)
        self._words[self._places] = values[self._slots] + self._offsets
        for tensor_map in self._maps:
            tensor_map.bind(values)
        if len(self._recent) == _RECENT:
            del self._recent[next(iter(self._recent))]
        self._recent[slots] = self._bytes.tobytes()
