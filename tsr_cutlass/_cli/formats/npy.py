"""NumPy's .npy files."""

import math
import sys
import tokenize
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from . import USUAL_SUFFIXES, Arrays, Unfit

_PICKLED = "which could run code when loaded: save a numeric array with numpy.save"
_DAMAGED = "is truncated or damaged in its header: save it again"
_HEADER_READERS = {  # by the format's version. The third differs only in its names' encoding
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}


def load(file: IO[bytes], size: int) -> np.ndarray:
    """Checks the header first, since NumPy would allocate whatever size that claims."""
    start = file.read(len(npy.MAGIC_PREFIX))
    if start.startswith(b"\x80"):
        raise Unfit(f"is a pickle, {_PICKLED}")
    if start.startswith(b"PK"):
        raise Unfit("is an archive, such as .npz or .pt: give its name that suffix")
    if not npy.MAGIC_PREFIX.startswith(start):
        raise Unfit(f"is not a .npy file: save it as {USUAL_SUFFIXES}, with that suffix")
    file.seek(0)
    try:
        shape, _, dtype = _HEADER_READERS[npy.read_magic(file)](file)
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError) as error:
        if "descr" in str(error) and "dtype" in str(error):  # as ml_dtypes' float8_e5m2 is saved
            raise Unfit("has a type that NumPy cannot load: save it as float32") from None
        raise Unfit(_DAMAGED) from None
    if not all(type(n) is int and 0 <= n <= sys.maxsize for n in shape):
        raise Unfit(_DAMAGED)
    if dtype.hasobject:
        raise Unfit(f"holds pickled objects, {_PICKLED}")
    needed = math.prod(shape) * dtype.itemsize
    if (held := size - file.tell()) < needed:
        raise Unfit(f"is truncated, with {held} of {needed} bytes of data: save it again")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def read(path: Path) -> Arrays:
    with open(path, "rb") as file:
        array = load(file, path.stat().st_size)
    return [("", lambda: array)]


def write(path: Path, array: np.ndarray) -> None:
    with open(path, "wb") as file:
        np.save(file, array, allow_pickle=False)
