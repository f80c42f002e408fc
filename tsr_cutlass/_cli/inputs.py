"""Turns FILE or FILE:NAME into an array that a plan takes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._runtime import dtypes
from . import formats
from .formats import Unfit


class Operand(NamedTuple):
    path: Path
    array: np.ndarray
    is_whole: bool  # the file held integers or booleans


def _split(source: str) -> tuple[Path, str]:
    """Paths and names may both hold colons, so the longest start that is a file is the path."""
    path = source
    while path and not os.path.isfile(path):
        path = path.rpartition(":")[0]
    if not path:
        return Path(source), ""
    return Path(path), source[len(path) + 1 :]


def _pick(arrays: formats.Arrays, path: Path, name: str) -> Callable[[], np.ndarray]:
    matches = [load for own, load in arrays if not name or own == name]
    if len(matches) == 1:
        return matches[0]
    if not arrays:
        raise Unfit("holds no array of numbers")
    if not (names := ", ".join(own for own, _ in arrays)):
        raise Unfit(f"holds one array, which has no name: drop :{name}")
    found = f"{len(matches) or 'no'} arrays" + (f" named {name}" if name else "")
    raise Unfit(f"holds {found}: pick one with {path}:NAME, from {names}")


def _converted(array: np.ndarray) -> np.ndarray:
    """In a type that plans take, with the same values. The type alone decides which."""
    array = array.astype(dtype := array.dtype.newbyteorder("="), copy=False)
    if dtype.name in dtypes.IN_PRODUCTS:
        return array
    if dtype.kind == "V" and not dtype.names and dtype.itemsize in (1, 2):
        return array  # as FP8 and bfloat16 are saved. The plan says how to convert those
    if dtype.kind not in "biufc":
        raise Unfit(f"holds {dtype}, which is not a type of number")
    wide = np.complex128 if dtype.kind == "c" else np.float64
    if np.can_cast(dtype, np.float32):
        return array.astype(np.float32)
    with np.errstate(all="ignore"):
        converted = array.astype(wide)
        lost = (converted.astype(dtype) != array) & ~np.isnan(array)
    if dtype.kind in "iu":  # the largest round up out of range, and may saturate on the way back
        lost |= converted >= float(np.iinfo(dtype).max + 1)
    if lost.any():
        raise Unfit(
            f"holds the {dtype} {array[lost][0]!s}, which {converted.dtype} would change: if that "
            f"is acceptable, save the array with .astype('{converted.dtype}')"
        )
    return converted


def load(source: str, transpose: bool) -> Operand:
    path, name = _split(source)
    subject = str(path)
    try:
        path.open("rb").close()  # each library words this failure in its own way
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    try:
        loader = _pick(formats.module(formats.named_by(path) or "npy").read(path), path, name)
        subject = source
        saved = loader()
        array = _converted(saved)
        if not array.ndim:
            raise Unfit("is a scalar: pass a vector or a matrix")
    except Unfit as error:
        raise ValueError(f"{subject} {error}") from None
    except ModuleNotFoundError as error:
        raise formats.missing(error, f"reading {subject}") from None
    except MemoryError as error:
        raise MemoryError(f"{subject} does not fit in memory as a dense array. {error}") from None
    except Exception as error:  # a damaged file can make these libraries raise anything
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{subject} is damaged, or not what its suffix says ({cause})") from None
    if transpose and array.ndim > 1:
        array = array.mT
    return Operand(path, array, saved.dtype.kind in "biu")
