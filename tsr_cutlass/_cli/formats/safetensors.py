""".safetensors files."""

from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from . import RESULT, Arrays

_NOT_IN_NUMPY = "BF16", "F8"


def _load(path: Path, name: str) -> np.ndarray:
    with safe_open(path, "numpy") as file:
        if not file.get_slice(name).get_dtype().startswith(_NOT_IN_NUMPY):
            return file.get_tensor(name)
    from .pytorch import to_numpy

    with safe_open(path, "pt") as file:
        return to_numpy(file.get_tensor(name))


def read(path: Path) -> Arrays:
    with safe_open(path, "numpy") as file:
        names = file.keys()
    return [(name, partial(_load, path, name)) for name in names]


def write(path: Path, array: np.ndarray) -> None:
    path.write_bytes(safetensors.numpy.save({RESULT: np.asarray(array, order="C")}))
