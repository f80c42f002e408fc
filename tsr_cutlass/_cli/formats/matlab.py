"""MATLAB's files up to version 7, through SciPy. A struct's field is named `struct.field`."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from . import RESULT, Arrays, Unfit, dense

MOST_BYTES = 2**31 - 2**10  # of one variable, less its header
NOT_A_MATRIX = "is a cell, a struct array or an object: save the matrix as a variable of its own"
_HEADER_BYTES = 128  # every binary version has a zero byte among them
_CURE = "save it with save('-v7', ...) or scipy.io.savemat"


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value.dtype.names and value.size == 1 and type(value) is np.ndarray:
        for field in value.dtype.names:
            yield from _fields(f"{name}.{field}", value[field].item())
    elif value.dtype.kind != "U":
        yield name, value


def _variables(path: Path, mat_dtype: bool) -> Iterator[tuple[str, Any]]:
    with open(path, "rb") as file:
        saved = scipy.io.loadmat(file, mat_dtype=mat_dtype)
    for name, value in saved.items():
        if not name.startswith("__"):
            yield from _fields(name, value)


def _load(path: Path, name: str, value: Any) -> np.ndarray:
    if value.dtype.hasobject:
        raise Unfit(NOT_A_MATRIX)
    if value.dtype.kind in "iu":
        # MATLAB stores whole doubles as integers. mat_dtype undoes that, but drops imaginary parts.
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            value = dict(_variables(path, mat_dtype=True))[name]
    return dense(value)


def read(path: Path) -> Arrays:
    with open(path, "rb") as file:
        start = file.read(_HEADER_BYTES)
        if start.startswith(b"\x89HDF"):
            raise Unfit(f"is plain HDF5, with no MATLAB header: {_CURE}")
        if start and b"\0" not in start and not start.startswith(b"MATLAB"):
            raise Unfit(f"is text, as Octave saves by default and MATLAB with -ascii: {_CURE}")
        major, _ = scipy.io.matlab.matfile_version(file)
    if major == 2:
        from . import matlab_hdf5

        return matlab_hdf5.read(path)
    return [(name, partial(_load, path, name, x)) for name, x in _variables(path, mat_dtype=False)]


def write(path: Path, array: np.ndarray) -> None:
    with open(path, "wb") as file:
        scipy.io.savemat(file, {RESULT: array}, oned_as="column")
