"""Runs PyTorch's own products in true FP32 without writing its flags, and says where it cannot."""

import os
from typing import Any

import torch
from torch import Tensor

from . import internals, products

aten = torch.ops.aten

# With a bias, these go to cuBLASLt. PyTorch sets that up from its flag alone, and not its guard.
_FUSING_BIAS = {
    overload
    for operator in (aten.addmm, internals.ADDMM_ACTIVATION)
    for overload in (operator.default, operator.out)
}


def is_overridden() -> bool:
    """Whether the environment makes cuBLAS use TF32 even in its default math mode, which is the
    strictest that PyTorch asks for."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "0") not in ("0", "")


def is_tf32_forced() -> bool:
    """Whether `in_fp32` would fail to keep a product out of TF32."""
    return is_overridden() or (_is_flag_on() and internals.prefers_cublaslt())


def in_fp32(operator: Any, keys: Any, args: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
    """Redispatch a product to PyTorch's kernel for `keys`."""
    if operator in _FUSING_BIAS and _is_flag_on() and options.get("beta", 1) == 1:

        def unfused(
            A: Tensor, B: Tensor, C: Tensor, alpha: float, beta: float, out: Tensor | None
        ) -> Tensor:
            product = internals.without_tf32(aten.mm.default.redispatch, keys, A, B)
            return torch.add(C, product, alpha=alpha, out=product if out is None else out)

        result = internals.without_gradients(products.multiply, unfused, operator, args, options)
        if result is not None:
            return result
    return internals.without_tf32(operator.redispatch, keys, *args, **options)


def _is_flag_on() -> bool:
    return internals.fp32_precision("cuda", "matmul") == "tf32"
