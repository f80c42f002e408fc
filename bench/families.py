"""Kinds of data that real programs multiply. Each gives A and B on PyTorch's default device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
Family = Callable[[int, int, int], Pair]  # from M, N and K
Matrix = Callable[[int, int], Tensor]  # from its rows and columns


def _normal(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns)


def _uniform(rows: int, columns: int) -> Tensor:
    return torch.rand(rows, columns)


def _softmax(deviation: float) -> Matrix:
    return lambda rows, columns: torch.softmax(deviation * _normal(rows, columns), dim=-1)


def _one_hot(rows: int, columns: int) -> Tensor:
    return torch.zeros(rows, columns).scatter_(1, torch.randint(columns, (rows, 1)), 1.0)


def _logit_gradient(rows: int, columns: int) -> Tensor:
    return _softmax(3)(rows, columns).sub_(_one_hot(rows, columns))


def _outlier_channels(rows: int, columns: int) -> Tensor:
    x = _normal(rows, columns)
    x[:, 7::500] *= 3001
    return x


def _log_normal(rows: int, columns: int) -> Tensor:
    """With either sign. The logarithms have a deviation of 2."""
    return torch.empty(rows, columns).log_normal_(0, 2).copysign_(_normal(rows, columns))


def _rbf_kernel(rows: int, columns: int) -> Tensor:
    """Between points in the unit cube."""
    length = 0.1
    distances = torch.cdist(_uniform(rows, 3), _uniform(columns, 3))
    return torch.exp(-0.5 * (distances / length) ** 2)


def _near_identity(rows: int, columns: int) -> Tensor:
    x = 1e-6 * _normal(rows, columns)
    x.diagonal().add_(1)
    return x


def _sparse(rows: int, columns: int) -> Tensor:
    return _normal(rows, columns).masked_fill_(_uniform(rows, columns) >= 0.01, 0)


def _distances(m: int, n: int, k: int) -> Pair:
    """Their product is |x|² + |y|² - 2·x·y, which is how torch.cdist finds squared distances."""
    a, b = 1 + _normal(m, k), 1 + _normal(n, k)
    a[:, -2], b[:, -1] = (x[:, :-2].square().sum(-1) for x in (a, b))
    a[:, -1] = b[:, -2] = 1
    a[:, :-2] *= -2
    return a, b.T


def _product(left: Matrix, right: Matrix = _normal) -> Family:
    return lambda m, n, k: (left(m, k), right(k, n))


PLAIN = {
    "Gaussian": _product(_normal),
    "uniform": _product(_uniform, _uniform),
    "uniform about zero": _product(*2 * [lambda rows, columns: 2 * _uniform(rows, columns) - 1]),
}

# FP16's parts lose nothing that matters on these, so they should be as fast as Gaussian data.
ORDINARY = {
    "softmax": _product(_softmax(4)),
    "softmax, transposed": _product(lambda rows, columns: _softmax(4)(columns, rows).T),
    "logit gradient": _product(_logit_gradient),
    "outlier channels": _product(_outlier_channels),
    "log-normal": _product(_log_normal),
    "RBF kernel": _product(_rbf_kernel),
    "distances": _distances,
}

NOT_FINITE = {
    "all NaN": _product(lambda rows, columns: torch.full((rows, columns), math.nan)),
    "overflowing": _product(lambda rows, columns: 1e37 * _normal(rows, columns)),
}

# Some of their tiles need an engine with FP32's range, or with all of its bits.
HARD = {
    "sharp softmax": _product(_softmax(8)),
    "one-hot": _product(_one_hot),
    "near the identity": _product(_near_identity),
    "sparse": _product(_sparse, _sparse),
    "two RBF kernels": _product(_rbf_kernel, _rbf_kernel),
    **NOT_FINITE,
}

FAMILIES = PLAIN | ORDINARY | HARD


def drawn(name: str, m: int, n: int, k: int, device: str = "cuda") -> Pair:
    torch.manual_seed(0)
    with torch.device(device):
        return FAMILIES[name](m, n, k)
