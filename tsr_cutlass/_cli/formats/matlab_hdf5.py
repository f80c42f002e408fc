"""Reads MATLAB's files of version 7.3, which are HDF5 with each array's axes reversed."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse

from . import Arrays, Unfit, dense
from .matlab import NOT_A_MATRIX

_NUMERIC = "double", "single", "logical", "int", "uint"


def _class_of(node: h5py.HLObject) -> str:
    return np.bytes_(node.attrs.get("MATLAB_class", "")).decode()


def _names(group: h5py.Group) -> Iterator[str]:
    for key, node in group.items():
        if _class_of(node) == "struct" and isinstance(node, h5py.Group):
            yield from (f"{key}.{field}" for field in _names(node))
        elif _class_of(node) != "char" and not key.startswith("#"):  # as in #refs#
            yield key


def _values(dataset: h5py.Dataset) -> np.ndarray:
    x = dataset[()]
    return x["real"] + 1j * x["imag"] if x.dtype.names else x


def _load(path: Path, name: str) -> np.ndarray:
    with h5py.File(path, "r") as file:
        node = file[name.replace(".", "/")]
        if not _class_of(node).startswith(_NUMERIC):
            raise Unfit(NOT_A_MATRIX)
        if node.attrs.get("MATLAB_empty"):  # its data is its shape
            return np.zeros(node[()].ravel())
        if "MATLAB_sparse" not in node.attrs:
            return _values(node).T
        shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        if "data" not in node:
            return np.zeros(shape)
        columns = _values(node["data"]), node["ir"][()], node["jc"][()]
        return dense(scipy.sparse.csc_array(columns, shape))


def read(path: Path) -> Arrays:
    with h5py.File(path, "r") as file:
        return [(name, partial(_load, path, name)) for name in _names(file)]
