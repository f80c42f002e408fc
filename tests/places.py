"""Where a test puts its arrays: on the host, or as the same views in PyTorch or CuPy."""

import numpy as np
import pytest
from helpers import DTYPES, fp16_plan


def owner(x):
    while getattr(x, "base", None) is not None:
        x = x.base
    return x


class Host:
    """NumPy arrays, as they are. A GPU backend copies them, and so never sees their strides."""

    dtypes, reverses = DTYPES, True

    def __init__(self, backend):
        self.backend = backend

    def plan(self, *args, **kwargs):
        return fp16_plan(*args, backend=self.backend, **kwargs)

    def put(self, *arrays):
        return arrays

    def get(self, x):
        return x


class Mirror(Host):
    """Uploads the buffers under NumPy views, and takes the same views of them in a framework."""

    def put(self, *arrays):
        """Arrays that share memory here share it there."""
        buffers, views = {}, []
        for x in arrays:
            flips = tuple(slice(None, None, -1 if step < 0 else 1) for step in x.strides)
            backwards = any(step < 0 for step in x.strides)
            if backwards and not self.reverses:
                pytest.skip("this framework has no negative strides")
            base, forwards = owner(x), x[flips] if backwards else x
            if id(base) not in buffers:
                buffers[id(base)] = self.upload(base.ravel("K"))
            offset = (forwards.ctypes.data - base.ctypes.data) // x.itemsize if x.size else 0
            strides = tuple(step // x.itemsize for step in forwards.strides)
            view = self.view(buffers[id(base)], x.shape, strides, offset)
            views.append(view[flips] if backwards else view)
        return views


class Torch(Mirror):
    reverses = False

    def __init__(self, backend, torch):
        self.backend, self.torch = backend, torch

    def upload(self, flat):
        device, dtype = "cpu" if self.backend == "numpy" else "cuda", flat.dtype.name
        padded = np.concatenate([flat.view(np.uint8), np.zeros(16, np.uint8)])  # never empty
        return self.torch.from_numpy(padded).to(device).view(getattr(self.torch, dtype))

    def view(self, flat, shape, strides, offset):
        return flat.as_strided(shape, strides, offset)

    def get(self, x):
        assert x.is_cuda == (self.backend != "numpy")
        return x.cpu().numpy()


class CuPy(Mirror):
    dtypes = tuple(name for name in DTYPES if not name.startswith(("bfloat", "float8")))

    def __init__(self, backend, cupy):
        self.backend, self.cupy = backend, cupy

    def upload(self, flat):
        return self.cupy.asarray(flat)

    def view(self, flat, shape, strides, offset):
        if 0 in shape:
            return self.cupy.empty(shape, flat.dtype)
        strides = tuple(step * flat.itemsize for step in strides)
        return self.cupy.lib.stride_tricks.as_strided(flat[offset:], shape, strides)

    def get(self, x):
        return x.get()
