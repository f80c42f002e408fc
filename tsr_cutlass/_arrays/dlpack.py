"""The element type of a DLPack export, and whether it is a copy. cuda.core does the rest, but reads
no FP8 and writes no bfloat16."""

import ctypes
from typing import Any

_BFLOAT = 4
_NAMES = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex"}  # then their bits
_WHOLE_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
# From the start of a capsule's struct to its DLDataType: see dlpack.h.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_FLAGS_OFFSET, _IS_COPIED = 24, 2  # only a versioned struct has flags

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


def _type_in(capsule: Any) -> _DataType:
    kind = _name_of(capsule)
    return _DataType.from_address(_pointer_of(capsule, kind) + _TYPE_OFFSETS[kind])


def _is_copied(capsule: Any) -> bool:
    if (kind := _name_of(capsule)) != b"dltensor_versioned":
        return False
    flags = ctypes.c_uint64.from_address(_pointer_of(capsule, kind) + _FLAGS_OFFSET)
    return bool(flags.value & _IS_COPIED)


def as_bfloat16(capsule: Any) -> Any:
    """Relabel an export of 16-bit values."""
    _type_in(capsule).code = _BFLOAT
    return capsule


class Typed:
    """Passes on an array's export, and notes on the way its type and whether it is a copy."""

    def __init__(self, array: Any, in_place: bool) -> None:
        """`in_place` asks the producer for the array's own memory."""
        self._array, self._in_place, self.dtype, self.is_copied = array, in_place, "", False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._in_place and "max_version" in options:  # the two keywords were added together
            options["copy"] = False
        capsule = self._array.__dlpack__(**options)
        self.is_copied = _is_copied(capsule)
        found = _type_in(capsule)
        name = _WHOLE_NAMES.get(found.code) or f"{_NAMES.get(found.code, 'unknown')}{found.bits}"
        self.dtype = name if found.lanes == 1 else f"{name}x{found.lanes}"
        return capsule
