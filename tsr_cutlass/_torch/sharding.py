"""The DTensor rules: a product is sharded along M, N or a batch dimension.

It is never sharded along K, nor fed partial sums: cancellation between ranks would escape the
score. DTensor redistributes such operands to one of the placements listed here.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from . import operators

if _DISTRIBUTED := torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding


def gathered(x: Tensor, dims: list[int]) -> Tensor:
    """x, whole along the negative `dims` on every rank, since they are about to become K."""
    if not (_DISTRIBUTED and isinstance(x, DTensor)):
        return x
    kept = [
        Replicate() if isinstance(p, Shard) and p.dim - x.ndim in dims else p for p in x.placements
    ]
    return x.redistribute(placements=kept)


def _placements(
    transposed: bool, A: Any, B: Any, C: Any, *settings: Any
) -> list[tuple[list[Any], list[Any]]]:
    """The choices on one mesh dimension, each as ([result], [arguments])."""
    a, b = tuple(A.shape), tuple(B.shape)
    shape = operators.result_shape(a, b[::-1] if transposed else b)

    def along(x: Any, dim: int | None) -> Any:
        if x is None:
            return None
        if dim is None or -dim > x.ndim or x.shape[dim] == 1:  # x is broadcast along it
            return Replicate()
        return Shard(x.ndim + dim)

    # For each dimension of the result, the dimensions of A and of B that run along it.
    sources: list[tuple[int | None, int | None]] = [(d, d) for d in range(-max(len(a), len(b)), -2)]
    if len(a) > 1:
        sources.append((-2, None))
    if len(b) > 1:
        sources.append((None, -2 if transposed else -1))

    rest = [None] * len(settings)
    choices: list[tuple[list[Any], list[Any]]] = [
        ([Replicate()], [*(along(x, None) for x in (A, B, C)), *rest])
    ]
    for d, (in_a, in_b) in enumerate(sources):
        if shape[d] != 1:
            arguments = along(A, in_a), along(B, in_b), along(C, d - len(shape))
            choices.append(([Shard(d)], [*arguments, *rest]))
    return choices


if _DISTRIBUTED:
    register_sharding(operators.matmul)(functools.partial(_placements, False))
    register_sharding(operators.linear)(functools.partial(_placements, True))
