"""Ready-made epilogues, written with the public interface alone."""

from typing import Any

from ._operations import gelu, relu, silu
from ._values import reduce_max


def bias(acc: Any, bias: Any) -> Any:
    return acc + bias


def bias_relu(acc: Any, bias: Any) -> Any:
    return relu(acc + bias)


def bias_gelu(acc: Any, bias: Any) -> Any:
    return gelu(acc + bias)


def bias_silu(acc: Any, bias: Any) -> Any:
    return silu(acc + bias)


def residual_add(acc: Any, residual: Any) -> Any:
    return acc + residual


def abs_max(acc: Any) -> Any:
    """The product, and each tile's largest magnitude as the extra output "abs_max"."""
    return acc, {"abs_max": reduce_max(abs(acc), per="tile")}
