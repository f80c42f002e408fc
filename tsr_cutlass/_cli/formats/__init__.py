"""The files that `run` reads and writes: a module per format, imported when it is needed.

Each has `read(path)`, which gives `Arrays`, and `write(path, array)`.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

# Each array's name, and a function that loads it. The name is empty if the file gives it none.
Arrays = list[tuple[str, Callable[[], np.ndarray]]]

RESULT = "D"  # the product's name, in the formats that need one
USUAL_SUFFIXES = ".npy, .npz, .pt, .safetensors, .mat or .mtx"
_SUFFIXES = {
    "npy": (".npy",),
    "npz": (".npz",),
    "pytorch": (".pt", ".pth", ".pth.tar", ".ckpt", "pytorch_model.bin"),
    "safetensors": (".safetensors",),
    "matlab": (".mat",),
    "matrix_market": (".mtx", ".mtx.gz", ".mtx.bz2", ".mm"),
}


class Unfit(ValueError):
    """Why a file cannot be used, as the rest of a sentence that starts with its name."""


def named_by(path: Path) -> str | None:
    return next((x for x, ends in _SUFFIXES.items() if path.name.lower().endswith(ends)), None)


def module(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __name__)


def missing(error: ModuleNotFoundError, task: str) -> ImportError:
    package = str(error.name).partition(".")[0]
    return ImportError(f"{task} needs {package}: pip install {package}")


def dense(array: Any) -> np.ndarray:
    """From a NumPy array, or any of SciPy's sparse ones."""
    if isinstance(array, np.ndarray):
        return array
    if array.format in ("csr", "csc", "bsr"):
        array.check_format()  # toarray would write wherever a damaged index points
    return array.toarray()
