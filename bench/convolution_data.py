"""Hostile data for convolution. Each family changes a Gaussian input, weight and gradient."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _ramp(x: Tensor, axis: int, first: float, last: float) -> Tensor:
    factors = torch.logspace(math.log10(first), math.log10(last), x.shape[axis], device=x.device)
    return x.movedim(axis, -1).mul_(factors)


def _opposed(x: Tensor, w: Tensor, d_y: Tensor) -> None:
    """The weight's second axis is the input's channels."""
    _ramp(x, 1, 1e-7, 1e7), _ramp(w, 1, 1e7, 1e-7)


def _one_huge_pixel(x: Tensor, w: Tensor, d_y: Tensor) -> None:
    x[(0, 0, *(n // 2 for n in x.shape[2:]))] = 1e12


FAMILIES: dict[str, Callable[[Tensor, Tensor, Tensor], object]] = {
    "Gaussian": lambda x, w, d_y: None,
    "after a ReLU": lambda x, w, d_y: (x.relu_(), d_y.mul_(d_y > 0.5)),
    "positive": lambda x, w, d_y: (x.abs_(), w.abs_(), d_y.abs_()),
    "an offset": lambda x, w, d_y: x.add_(100),
    "images of very different sizes": lambda x, w, d_y: (
        _ramp(x, 0, 1e-9, 1e9),
        _ramp(d_y, 0, 1e6, 1e-6),
    ),
    "a field that fades": lambda x, w, d_y: _ramp(x, -1, 1, 1e-14),
    "channels that oppose the weights": _opposed,
    "filters of very different sizes": lambda x, w, d_y: _ramp(w, 0, 1e-8, 1e8),
    "one huge pixel": _one_huge_pixel,
    "tiny gradients": lambda x, w, d_y: d_y.mul_(1e-25),
    "gradients that fade": lambda x, w, d_y: _ramp(d_y, -1, 1e-3, 1e-17),
    "gradients that oppose the field": lambda x, w, d_y: (
        _ramp(x, -1, 1, 1e-14),
        _ramp(d_y, -1, 1e-14, 1),
    ),
    "huge values": lambda x, w, d_y: (x.mul_(1e28), _ramp(w, 1, 1e3, 1e-9)),
}
