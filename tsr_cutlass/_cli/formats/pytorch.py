"""What torch.save writes: a tensor, or nested dicts and lists of them."""

import io
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from . import Arrays, Unfit

_SAFE_SINCE = "2.10"  # before it, a crafted file could run code despite weights_only
_CURE = "save only tensors, as in torch.save(model.state_dict(), path)"


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_meta:
        raise Unfit("is a meta tensor, which has no values: save it after loading its weights")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()  # NumPy lacks bfloat16 and FP8
    elif tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    return tensor.numpy(force=True)


def _tensors(saved: object, *keys: object) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(saved, torch.Tensor):
        yield ".".join(map(str, keys)), saved
    elif isinstance(saved, Mapping | list | tuple):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(value, *keys, key)


def read(path: Path) -> Arrays:
    if torch.__version__ < _SAFE_SINCE:
        raise Unfit(f"cannot be loaded safely by PyTorch {torch.__version__}: use {_SAFE_SINCE}")
    try:
        # PyTorch's warnings and errors advise ways of loading that would run the file's code.
        with (
            warnings.catch_warnings(action="ignore"),
            torch.sparse.check_sparse_tensor_invariants(),
        ):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "weights_only" not in str(error):
            raise
        if found := re.search(r"GLOBAL (\S+)|TorchScript", str(error)):
            what = found[1] or found[0]
            raise Unfit(f"holds a pickled {what} object, which could run code: {_CURE}") from None
        raise Unfit(f"is damaged, or is not what torch.save writes by default: {_CURE}") from None
    return [(name, partial(to_numpy, tensor)) for name, tensor in _tensors(saved)]


def write(path: Path, array: np.ndarray) -> None:
    torch.save(torch.from_numpy(array), saved := io.BytesIO())  # it would hide an OSError's cause
    path.write_bytes(saved.getbuffer())
