"""The products that a user would otherwise run: cuBLAS through PyTorch or CuPy, or else NumPy."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    name: str
    upload: Callable[[np.ndarray], Any]
    download: Callable[[Any], np.ndarray]
    allowing_tf32: Callable[[bool], contextlib.AbstractContextManager[Any]]


NUMPY = Library("NumPy", np.asarray, np.asarray, contextlib.nullcontext)


def _pytorch() -> Library | None:
    import torch

    if not torch.cuda.is_available():
        return None
    from .._torch.flags import allowing_tf32

    def upload(x: np.ndarray) -> torch.Tensor:
        return torch.tensor(x, device="cuda")

    return Library("PyTorch", upload, lambda x: x.cpu().numpy(), allowing_tf32)


def _cupy() -> Library:
    import cupy
    from cupy._core import _routines_linalg as linalg  # the public CUPY_TF32 is read only once

    @contextlib.contextmanager
    def allowing_tf32(allowed: bool) -> Iterator[None]:
        before = linalg.get_compute_type(np.float32)  # which complex64 shares
        wanted = linalg.COMPUTE_TYPE_TF32 if allowed else linalg.COMPUTE_TYPE_DEFAULT
        linalg.set_compute_type(np.float32, wanted)
        try:
            yield
        finally:
            linalg.set_compute_type(np.float32, before)

    return Library("CuPy", cupy.asarray, cupy.asnumpy, allowing_tf32)


def on_gpu() -> Library | None:
    for package, make in ("torch", _pytorch), ("cupy", _cupy):
        if importlib.util.find_spec(package) and (library := make()):
            return library
    return None
