"""The archives of numpy.savez and scipy.sparse.save_npz."""

from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import scipy.sparse

from . import RESULT, Arrays, dense, npy

_OF_A_SPARSE_MATRIX = {"format.npy", "shape.npy", "data.npy"}
_OF_ITS_INDICES = {"indptr.npy", "row.npy", "coords.npy", "offsets.npy"}


def _load(path: Path, member: str) -> np.ndarray:
    with ZipFile(path) as archive, archive.open(member) as file:
        return npy.load(file, archive.getinfo(member).file_size)


def read(path: Path) -> Arrays:
    with ZipFile(path) as archive:
        members = [x for x in archive.namelist() if x.endswith(".npy")]
    if _OF_A_SPARSE_MATRIX.issubset(members) and _OF_ITS_INDICES.intersection(members):
        return [("", lambda: dense(scipy.sparse.load_npz(path)))]
    return [(x.removesuffix(".npy"), partial(_load, path, x)) for x in members]


def write(path: Path, array: np.ndarray) -> None:
    with open(path, "wb") as file:
        np.savez(file, **{RESULT: array})  # type: ignore[arg-type]
