"""Operations for epilogues and scores, and ready-made epilogues. See docs/epilogues.md."""

from ._graph import TileStats
from ._operations import (
    abs,
    clamp,
    exp,
    gelu,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    silu,
    sqrt,
    tanh,
)
from ._ready import abs_max, bias, bias_gelu, bias_relu, bias_silu, residual_add
from ._values import operation, reduce_max, reduce_sum, visitor

__all__ = [
    "TileStats",
    "abs",
    "abs_max",
    "bias",
    "bias_gelu",
    "bias_relu",
    "bias_silu",
    "clamp",
    "exp",
    "gelu",
    "log",
    "maximum",
    "minimum",
    "operation",
    "reduce_max",
    "reduce_sum",
    "relu",
    "residual_add",
    "sigmoid",
    "silu",
    "sqrt",
    "tanh",
    "visitor",
]
