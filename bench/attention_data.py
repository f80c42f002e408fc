"""Hostile data for attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    bias: Tensor | None = None

    @classmethod
    def drawn(
        cls, family: str, device: str, batch: int, heads: int, lengths: tuple[int, int], width: int
    ) -> "Inputs":
        queries, keys = lengths
        sizes = queries, keys, keys, queries
        x = cls(*(torch.randn(batch, heads, n, width, device=device) for n in sizes))
        FAMILIES[family](x)
        return x

    def hide(self, value: float, rows: bool = False) -> Tensor:
        """Mask the last third of the keys, and with `rows` all keys for every fifth query."""
        bias = self.q.new_zeros(len(self.q), 1, self.q.shape[2] if rows else 1, self.k.shape[2])
        hidden = torch.arange(self.k.shape[2], device=bias.device) > 2 * self.k.shape[2] // 3
        bias[..., hidden] = value
        if rows:
            bias[:, :, 1::5] = value
        self.bias = bias
        return hidden


def _ramp(x: Tensor, axis: int, first: float, last: float) -> Tensor:
    factors = torch.logspace(math.log10(first), math.log10(last), x.shape[axis], device=x.device)
    return x.mul_(factors if axis == -1 else factors[:, None])


def _leftovers(x: Inputs) -> None:
    hidden = x.hide(-math.inf)
    x.k[:, :, hidden] *= 1e30
    x.v[:, :, hidden] *= 1e30


def _growing_beside_leftovers(x: Inputs) -> None:
    """The hidden rows share tiles with the others, and have a narrow range."""
    hidden = torch.arange(x.k.shape[2], device=x.k.device) % 2 == 1
    _ramp(x.v, -1, 1, 1e12)[:, :, hidden] = 1e20 * torch.randn_like(x.v[:, :, hidden])
    x.bias = x.q.new_zeros(1, 1, 1, len(hidden)).masked_fill(hidden, -math.inf)


def _biased(x: Inputs) -> None:
    x.bias = 3 * torch.randn(1, *x.q.shape[1:3], x.k.shape[2], device=x.q.device)


def _one_hot_values(x: Inputs) -> None:
    """The result's columns are then the softmax's, and those of far keys are tiny."""
    x.v.copy_(torch.eye(*x.v.shape[2:]))
    x.bias = -torch.arange(x.k.shape[2], device=x.q.device).float().view(1, 1, 1, -1) / 2


FAMILIES: dict[str, Callable[[Inputs], object]] = {
    "Gaussian": lambda x: None,
    "large logits": lambda x: (x.q.mul_(6), x.k.mul_(5)),
    "keys with an offset": lambda x: x.k.add_(100),
    "positive values": lambda x: (x.v.abs_(), x.d_out.abs_()),
    "outlier channels": lambda x: (
        x.k[..., 3].mul_(300),
        x.q[..., 3].div_(100),
        x.v[..., 5].mul_(1e3),
    ),
    "huge queries and values": lambda x: (x.q.mul_(1e15), x.k.mul_(1e-15), x.v.mul_(1e15)),
    "tiny queries and values": lambda x: (x.q.mul_(1e-15), x.k.mul_(1e15), x.v.mul_(1e-15)),
    "values that grow along the sequence": lambda x: _ramp(x.v, -2, 1, 1e12),
    "values that grow across channels": lambda x: _ramp(x.v, -1, 1, 1e12),
    "opposed channels": lambda x: (_ramp(x.q, -1, 1e-6, 1e6), _ramp(x.k, -1, 1e6, 1e-6)),
    "one huge value": lambda x: x.v[:, :, 0, 1].mul_(1e12),
    "one-hot values": _one_hot_values,
    "tiny gradients": lambda x: x.d_out.mul_(1e-25),
    "gradients that fade": lambda x: _ramp(x.d_out, -2, 1e-3, 1e-20),
    "gradients that fade across channels": lambda x: _ramp(x.d_out, -1, 1, 1e-12),
    "a gradient in one row": lambda x: x.d_out[:, :, :-1].zero_(),
    "leftovers behind a mask": _leftovers,
    "values that grow across channels, beside leftovers": _growing_beside_leftovers,
    "a bias": _biased,
    "a bias of -1e9": lambda x: x.hide(-1e9),
    "float32's least bias": lambda x: x.hide(torch.finfo(torch.float32).min),
    "rows that are wholly masked": lambda x: x.hide(-math.inf, rows=True),
}
