"""Operands made on the GPU, with their exact product to check results against."""

import math
from typing import Any

import torch
from torch import Tensor

from . import real
from .workloads import Shape

TILE = 128
Pair = tuple[Tensor, Tensor]


def gaussian(m: int, n: int | None = None, k: int | None = None) -> Pair:
    torch.manual_seed(0)
    n, k = n or m, k or m
    return torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")


def shaped(shape: Shape) -> Pair:
    """Gaussian."""
    torch.manual_seed(0)
    batch = (shape.batch,) * (shape.batch > 1)

    def operand(rows: int, columns: int, layout: str) -> Tensor:
        if layout == "t":
            return torch.randn(*batch, columns, rows, device="cuda").mT
        return torch.randn(*batch, rows, columns, device="cuda")

    return operand(shape.m, shape.k, shape.layout[0]), operand(shape.k, shape.n, shape.layout[1])


def uniform(n: int) -> Pair:
    """Entries in [-1, 1], so that every tile has nearly the same error."""
    torch.manual_seed(0)
    return 2 * torch.rand(n, n, device="cuda") - 1, 2 * torch.rand(n, n, device="cuda") - 1


def planted(n: int, share: float = 0.125) -> Pair:
    """A `share` of the tiles in each column of tiles cancels 100-fold."""
    a, b = gaussian(n)
    panels = a.view(-1, TILE, n)
    for columns in b.split(TILE, 1):
        chosen = torch.randperm(len(panels))[: round(share * len(panels))]
        rows = panels[chosen].flatten(0, 1).double()
        columns -= 0.99 * rows.T @ torch.linalg.solve(rows @ rows.T, rows @ columns.double())
    return a, b


def covariance_with_offset(n: int) -> Pair:
    x = 100 + gaussian(n)[0].double()
    return (x - x.mean(0)).T.float().contiguous(), x.float()


def gram(n: int) -> Pair:
    x = gaussian(n)[0]
    return x, x.T


def opposed_decays(n: int) -> Pair:
    """The scores of gated linear attention: row i and column j meet with exp(rate·(j − i))."""
    a, b = gaussian(n)
    position, rate = torch.arange(n, device=a.device) % TILE, 0.3 * torch.rand_like(a[0])
    decay = torch.exp(-position[:, None] * rate)
    return a * decay, b / decay.T


def in_each_panel(value: float, n: int) -> Pair:
    """Gaussian, with `value` once in each panel of both operands."""
    a, b = gaussian(n)
    for rows in a, b.T:
        starts = torch.arange(0, n, TILE)
        rows[starts + torch.randint_like(starts, TILE), torch.randint_like(starts, n)] = value
    return a, b


def softmax(n: int) -> Pair:
    """Attention's weights, from scores with a deviation of 4, and Gaussian values."""
    a, b = gaussian(n)
    return (4 * a).softmax(1), b


def relu(n: int) -> Pair:
    a, b = gaussian(n)
    return a.relu(), b


def cauchy(n: int) -> Pair:
    a, b = gaussian(n)
    return a.cauchy_(), b.cauchy_()


def lognormal(n: int) -> Pair:
    """The logarithms have a deviation of 3."""
    a, b = gaussian(n)
    return (3 * a).exp(), (3 * b).exp()


def logit_gradient(n: int) -> Pair:
    """That of `real`, with its tiles repeated until the result is n x n."""
    a, b = (torch.from_numpy(x).cuda() for x in real.logit_gradient())
    a, b = a.repeat(math.ceil(n / a.shape[0]), 1), b.repeat(1, math.ceil(n / b.shape[1]))
    return a[:n], b[:, :n].contiguous()


def language_model(name: str, n: int) -> Pair:
    """A layer of `real`, with its tiles repeated until the result is about n x n."""
    a, b = (torch.from_numpy(x).cuda() for x in real.load()[name])
    return a.repeat(n // a.shape[0], 1), b.repeat(1, n // b.shape[1])


def tile_norms(x: Tensor) -> Tensor:
    *batch, m, n = x.shape
    x = torch.nn.functional.pad(x.double(), (0, -n % TILE, 0, -m % TILE))
    return x.view(*batch, math.ceil(m / TILE), TILE, -1, TILE).square().sum((-3, -1)).sqrt()


class Reference:
    """A pair's product in FP64, and the floor of each of its tiles."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b, self.flops = a, b, 2 * math.prod(a.shape) * b.shape[-1]
        self.exact = a.double() @ b.double()
        self.norms = tile_norms(self.exact)
        size = tile_norms(a.abs().double() @ b.abs().double())
        self.floor = self._floor(size)

    def _floor(self, size: Tensor) -> Tensor:
        if self.a.dtype == torch.float64:  # whose plain GEMM is the reference itself
            return 2.0**-46 * size
        return torch.maximum(2.0**-20 * size, 2 * self.tile_errors(self.a.float() @ self.b.float()))

    def tile_errors(self, d: Any) -> Tensor:
        return tile_norms(torch.from_dlpack(d) - self.exact)

    def check(self, d: Any, tau: float) -> float:
        """The relative error of `d`, which must keep the promise at `tau`."""
        errors = self.tile_errors(d)
        allowed = torch.maximum(tau * self.norms, self.floor)
        if broken := int((~(errors <= allowed)).sum()):
            raise AssertionError(f"{broken} tiles of a timed result break the promise at {tau=}")
        return float(errors.norm() / self.norms.norm())
