"""Gradients. They are products at the same tau, and so can be differentiated again."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import operators, sharding


def register() -> None:
    operators.matmul.register_autograd(_matmul_backward, setup_context=_save)
    operators.linear.register_autograd(_linear_backward, setup_context=_save)


def transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def product(A: Tensor, B: Tensor, C: Tensor | None, *settings: Any) -> Tensor:
    return (_Transformable.apply if transforming() else operators.matmul)(A, B, C, *settings)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    A, B, C, tau, _, recovery, backend = inputs
    # Each operand serves only the other's gradient, so frozen weights keep no activations alive.
    ctx.save_for_backward(A if B.requires_grad else None, B if A.requires_grad else None)
    ctx.shapes = A.shape, B.shape, None if C is None else C.shape
    ctx.complex = [x is not None and x.is_complex() for x in (A, B, C)]
    ctx.settings = tau, 0.0, recovery, backend  # atol is in the result's units, not a gradient's


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, grad, transposed=False)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, grad, transposed=True)


def _gradients(ctx: Any, grad: Tensor, transposed: bool) -> tuple[Tensor | None, ...]:
    (A, B), (a, b, c) = ctx.saved_tensors, ctx.shapes
    matrix = grad.unsqueeze(-1) if len(b) == 1 else grad
    matrix = matrix.unsqueeze(-2) if len(a) == 1 else matrix
    grads: list[Tensor | None] = [None, None, None]
    if ctx.needs_input_grad[0]:
        right = B.unsqueeze(0) if len(b) == 1 else B if transposed else B.mT
        grads[0] = _summed_product(matrix, right.conj(), a, ctx.settings)
    if ctx.needs_input_grad[1]:
        left = (A.unsqueeze(-1) if len(a) == 1 else A.mT).conj()
        left, right = (matrix.mT, left.mT) if transposed else (left, matrix)
        grads[1] = _summed_product(left, right, b, ctx.settings)
    if c is not None and ctx.needs_input_grad[2]:
        grads[2] = grad.sum_to_size(c)
    for i, x in enumerate(grads):
        if x is not None and x.is_complex() and not ctx.complex[i]:
            grads[i] = x.real
    return *grads, None, None, None, None


def _summed_product(x: Tensor, y: Tensor, shape: torch.Size, settings: tuple[Any, ...]) -> Tensor:
    """x @ y, summed over the batch dimensions along which an operand of `shape` was broadcast.

    Those dimensions join K. A sum taken afterwards could cancel, and the score would not see it.
    """
    rank = max(x.ndim, y.ndim)
    summed = [
        d
        for d in range(-rank, -2)
        if (-d > len(shape) or shape[d] == 1) and -d <= min(x.ndim, y.ndim)
    ]
    if summed:
        x = _fold(x.mT, summed).mT
        y = _fold(y, summed)
    return product(x, y, None, *settings).reshape(shape)


def _fold(x: Tensor, dims: list[int]) -> Tensor:
    """Merge the batch dimensions `dims` into the rows."""
    first = -2 - len(dims)
    x = sharding.gathered(x, [*dims, -2])
    return x.movedim(dims, list(range(first, -2))).flatten(first, -2)


class _Transformable(torch.autograd.Function):
    """The matmul operator for `torch.func.grad`, which cannot use an operator's own formula.

    It also makes forward-mode differentiation raise, where an operator would drop the tangent.
    """

    generate_vmap_rule = True
    backward = staticmethod(_matmul_backward)

    @staticmethod
    def forward(
        A: Tensor, B: Tensor, C: Tensor | None, tau: float, atol: float, recovery: str, backend: str
    ) -> Tensor:
        return operators.matmul(A, B, C, tau, atol, recovery, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_backward(*inputs[:2])  # a transform's wrappers hide requires_grad
