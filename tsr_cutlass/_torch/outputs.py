"""What an epilogue returns: the shapes, and the values by PyTorch's differentiable operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._gemm.bound import TILE
from ..epilogues._graph import Graph, Output
from . import reference

Vectors = tuple[bool, bool]  # whether A and B are 1-D


def _logsumexp(x: Tensor, dim: int) -> Tensor:
    """The gradient of torch.logsumexp loses accuracy as x grows, and is NaN for a row of -inf."""
    shift = x.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    total = (x - shift).exp().sum(dim)
    is_empty = total == 0
    return (total + is_empty).log().masked_fill(is_empty, -math.inf) + shift.squeeze(dim)


# Each reduction along a dimension, and the value that leaves it unchanged.
_REDUCTIONS: dict[str, tuple[Callable[..., Tensor], float]] = {
    "sum": (torch.sum, 0),
    "max": (torch.amax, -math.inf),
    "min": (torch.amin, math.inf),
    "logsumexp": (_logsumexp, -math.inf),
    "argmax": (torch.argmax, -math.inf),
    "argmin": (torch.argmin, math.inf),
}


def of(graph: Graph) -> list[Output]:
    """The result, if there is one, and then the extra outputs."""
    if graph.result is None:
        return list(graph.outputs)
    return [Output("", graph.result, "entry", "", not graph.stores_whole), *graph.outputs]


def _as_matrices(shape: Sequence[int], vectors: Vectors) -> tuple[int, ...]:
    shape = (*shape, 1) if vectors[1] else tuple(shape)
    return (*shape[:-1], 1, shape[-1]) if vectors[0] else shape


def shape_of(output: Output, product: Sequence[int], vectors: Vectors) -> tuple[int, ...]:
    *batch, m, n = _as_matrices(product, vectors)
    if output.per == "tile":
        return *batch, (m + TILE - 1) // TILE, (n + TILE - 1) // TILE
    rows = () if vectors[0] or output.per == "column" else (m,)
    columns = () if vectors[1] or output.per == "row" else (n // 2 if output.paired else n,)
    return *batch, *rows, *columns


def evaluate(
    graph: Graph, output: Output, product: Tensor, operands: Mapping[str, Any], vectors: Vectors
) -> Tensor:
    x = reference.evaluate(graph.up_to(output.step), product, operands, vectors)
    if output.per == "entry":
        return x
    (reduce, neutral), x = _REDUCTIONS[output.reduction], x.reshape(_as_matrices(x.shape, vectors))
    shape, dim = shape_of(output, product.shape, vectors), -2 if output.per == "column" else -1
    if output.per == "tile":
        down, across, width = *shape[-2:], TILE // 2 if output.paired else TILE
        padding = 0, across * width - x.shape[-1], 0, down * TILE - x.shape[-2]
        x = torch.nn.functional.pad(x, padding, value=neutral)
        x = x.reshape(*shape[:-2], down, TILE, across, width).transpose(-3, -2).flatten(-2)
    elif not x.shape[dim] and not output.is_index:  # amax refuses to reduce nothing
        return (x.sum(dim) + neutral).reshape(shape)
    return reduce(x, dim).reshape(shape)
