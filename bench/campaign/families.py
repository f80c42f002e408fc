"""Kinds of data, in float64 on PyTorch's default device.

A family gives b matrices of n rows along K, so B is the transpose of one.
"""

from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

TILE = 128
FLT_MAX = torch.finfo(torch.float32).max


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def uniform(*shape: int) -> Tensor:
    return torch.rand(shape, dtype=torch.float64)


def count(n: int) -> Tensor:
    return torch.arange(n, dtype=torch.float64)


def one_hot(r: Random, b: int, n: int, k: int) -> Tensor:
    return (count(k) == (uniform(b, n, 1) * k).floor()).double()


def low_rank(r: Random, b: int, n: int, k: int) -> Tensor:
    rank = r.choice((1, 1, 2, 8))
    return normal(b, n, rank) @ normal(b, rank, k)


def toeplitz(r: Random, b: int, n: int, k: int) -> Tensor:
    lag, width = count(n)[:, None] - count(k), 10 ** r.uniform(0, 3)
    kernels = (-lag.abs() / width).exp(), (lag / width).sinc(), 1 / (lag + 0.5)
    return r.choice(kernels) * (1 + uniform(b, 1, 1))


def masked(r: Random, b: int, n: int, k: int) -> Tensor:
    where = r.choice((count(k) > count(n)[:, None], count(k) > 0.9 * k, uniform(n, k) < 0.01))
    return normal(b, n, k).masked_fill(where, r.choice((-1e4, -1e9, -FLT_MAX)))


def one_loud_row(r: Random, b: int, n: int, k: int) -> Tensor:
    return normal(b, n, k) * torch.where(count(n) % TILE == 0, 1e3, 1.0)[:, None]


def spike_then_small(r: Random, b: int, n: int, k: int) -> Tensor:
    x = uniform(b, n, k) if r.random() < 0.5 else 0 * uniform(b, n, k) + r.uniform(0.5, 1)
    return torch.where(count(k) % r.choice((32, 256, k)) == 0, 1, x * 2.0 ** -r.randint(6, 14))


def zero_panels(r: Random, b: int, n: int, k: int) -> Tensor:
    return normal(b, n, k) * (uniform(b, n // TILE + 1, 1) < 0.5).repeat_interleave(TILE, 1)[:, :n]


def selecting(r: Random, b: int, n: int, k: int) -> Tensor:
    """Some rows or all have one value, which is a power of two."""
    hot = one_hot(r, b, n, k) * 2 ** (40 * uniform(b, n, 1) - 20).floor()
    return torch.where(uniform(b, n, 1) < r.choice((0.002, 0.1, 1)), hot, normal(b, n, k))


def whole(r: Random, b: int, n: int, k: int) -> Tensor:
    return (normal(b, n, k) * 2.0 ** r.choice((3, 10, 14, 22))).round()


def outlier_channels(r: Random, b: int, n: int, k: int) -> Tensor:
    is_loud = count(k) % r.choice((61, 500)) == 7
    return normal(b, n, k) * torch.where(is_loud, 10 ** r.uniform(2, 7), 1.0)


def rbf_kernel(r: Random, b: int, n: int, k: int) -> Tensor:
    return (-torch.cdist(uniform(b, n, 3), uniform(b, k, 3)).square() / r.choice((0.02, 0.2))).exp()


def on_the_edge(r: Random, b: int, n: int, k: int) -> Tensor:
    """Equal values, about as far below a row's largest as FP16's two parts reach.

    The largest stands at one of two places, so in many entries it meets a zero.
    """
    small = (1 + uniform(b, n, 1)) * 2.0 ** -r.uniform(12, 34)
    place = (uniform(b, n, 1) < r.choice((0, 0.01, 0.5, 1))).double()
    return torch.where(count(k) < 2, (count(k) == place).double(), small)


FAMILIES: dict[str, Callable[[Random, int, int, int], Tensor]] = {
    "gaussian": lambda r, b, n, k: normal(b, n, k),
    "positive": lambda r, b, n, k: uniform(b, n, k),
    "cauchy": lambda r, b, n, k: normal(b, n, k) / normal(b, n, k),
    "lognormal": lambda r, b, n, k: (r.choice((1, 3, 8)) * normal(b, n, k)).exp(),
    "sparse": lambda r, b, n, k: normal(b, n, k) * (uniform(b, n, k) < 10 ** r.uniform(-4, -1)),
    "softmax": lambda r, b, n, k: (r.choice((1, 5, 30)) * normal(b, n, k)).softmax(-1),
    "relu": lambda r, b, n, k: (normal(b, n, k) - r.choice((0, 1, 3))).relu(),
    "constant": lambda r, b, n, k: 0 * uniform(b, n, k) + r.uniform(0.1, 2),
    "mean_filter": lambda r, b, n, k: 0 * uniform(b, n, k) + 1 / k,
    "offset": lambda r, b, n, k: 10 ** r.uniform(1, 5) + normal(b, n, k),
    "quantised": lambda r, b, n, k: (3 * normal(b, n, k)).round() * uniform(b, n, 1),
    "near_grid": lambda r, b, n, k: (
        normal(b, n, k).half().double() * (1 + 2.0 ** -r.randint(13, 22))
    ),
    "waves": lambda r, b, n, k: (count(k) * (count(n)[:, None] + uniform(b, 1, 1)) * 3 / k).cos(),
    "graded_rows": lambda r, b, n, k: normal(b, n, k) * 10 ** (r.choice((2, 15)) * uniform(n, 1)),
    "graded_k": lambda r, b, n, k: normal(b, n, k) * 10 ** (r.uniform(-16, 16) * count(k) / k),
    "decay": lambda r, b, n, k: uniform(b, n, 1) * (1 + count(k)) ** -r.choice((0.5, 1, 2)),
    "one_hot": one_hot,
    "logit_gradient": lambda r, b, n, k: (3 * normal(b, n, k)).softmax(-1) - one_hot(r, b, n, k),
    "near_identity": lambda r, b, n, k: (
        (count(k) == count(n)[:, None]) + normal(b, n, k) * 10 ** r.uniform(-10, -3)
    ),
    "selecting": selecting,
    "whole": whole,
    "outlier_channels": outlier_channels,
    "rbf_kernel": rbf_kernel,
    "on_the_edge": on_the_edge,
    "low_rank": low_rank,
    "toeplitz": toeplitz,
    "masked": masked,
    "one_loud_row": one_loud_row,
    "spike_then_small": spike_then_small,
    "zero_panels": zero_panels,
}
