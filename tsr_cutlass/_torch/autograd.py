"""Gradients and tangents. They are products at the same tau, and so can be differentiated again.

The rules sit in each operator's autograd kernel, as those of PyTorch's own operators do. So they
hold however the operator is reached: directly, under `torch.func`, or from a traced graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..plan import _cached_plan
from . import internals, operators, sharding, views

Details = tuple[bool, torch.Size, torch.Size]  # whether B is transposed, and the shapes of A and B


def product(
    operator: Any, A: Tensor, B: Tensor, C: Tensor | None, settings: tuple[Any, ...]
) -> Tensor:
    """Call an operator. A pass through the dispatcher takes as long as a launch, so it is skipped
    when no mode, tracer, subclass or profiler would see the call."""
    if torch.compiler.is_compiling() or not internals.is_unobserved(A, B, C):
        return operator(A, B, C, *settings)
    needs_gradient = A.requires_grad or B.requires_grad or (C is not None and C.requires_grad)
    if needs_gradient and torch.is_grad_enabled():
        return Product.apply(A, B, C, (operator, settings), operators.compute)
    return operators.compute(operator, A, B, C, *settings)


class Product(internals.KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        C: Tensor | None,
        how: tuple[Any, tuple[Any, ...]],
        call: Callable[..., Tensor],
    ) -> Tensor:
        operator, settings = how
        result = call(operator, A, B, C, *settings)
        save(ctx, how, result, A, B, C)
        if call is not operators.compute:  # forward mode always goes through the dispatcher
            ctx.save_for_forward(A, B)
            ctx.result = result.shape, result.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, ctx.saved_tensors, grad), None, None

    @staticmethod
    def jvp(ctx: Any, dA: Tensor | None, dB: Tensor | None, dC: Tensor | None, *_: None) -> Tensor:
        if internals.called_by_inductor():  # its kernels would update the result, not the tangent
            raise NotImplementedError(
                "a dual tensor was passed to a compiled function, whose kernels ignore tangents: "
                "call torch.func.jvp or make_dual inside that function"
            )
        with internals.tracking_tangents():
            return _tangent(ctx, dA, dB, dC)


def _kernel(operator: Any, A: Tensor, B: Tensor, C: Tensor | None, *settings: Any) -> Tensor:
    return internals.apply_in_kernel(Product, A, B, C, (operator, settings))


for _operator in operators.matmul, operators.linear:
    _rules = torch.compiler.disable(functools.partial(_kernel, _operator))
    operators.LIBRARY.impl(_operator, _rules, "Autograd")


def _tangent(ctx: Any, dA: Tensor | None, dB: Tensor | None, dC: Tensor | None) -> Tensor:
    """dA @ B + A @ dB + dC as one product, so that cancellation between the terms is scored."""
    A, B = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
    (shape, dtype), (operator, settings, _, _) = ctx.result, ctx.call
    if dA is not None and dB is not None:
        k_of_b = -1 if operator is operators.linear or B.ndim == 1 else -2
        left, right = torch.cat([dA, A], -1), torch.cat([B, dB], k_of_b)
    elif dA is not None:
        left, right = dA, B
    elif dB is not None:
        left, right = A, dB
    else:
        assert dC is not None
        return dC.expand(shape).to(dtype, copy=True)  # the result may be changed in place
    return operator(left, right, dC, *_of_derivatives(*settings)).to(dtype)


def _of_derivatives(tau: float, atol: float, recovery: str, backend: str) -> tuple[Any, ...]:
    return tau, 0.0, recovery, backend  # atol is in the result's units, not a derivative's


def save(ctx: Any, how: Any, result: Tensor, A: Tensor, B: Tensor, C: Any, *others: Tensor) -> None:
    """Save what `gradients` needs, and then `others`. `how` is the operator and its settings."""
    # Each operand serves only the other's gradient, so frozen weights keep no activations.
    ctx.save_for_backward(A if B.requires_grad else None, B if A.requires_grad else None, *others)
    ctx.set_materialize_grads(False)  # a missing tangent must not cost a product with zeros
    shapes = A.shape, B.shape, None if C is None else C.shape
    is_complex = result.is_complex() and [x is not None and x.is_complex() for x in (A, B, C)]
    ctx.call = *how, shapes, is_complex


def gradients(ctx: Any, saved: Sequence[Any], grad: Tensor | None) -> list[Tensor | None]:
    """The gradients of A, B and C. `saved` is the A and B from `ctx.saved_tensors`."""
    if grad is None:
        return [None] * 3
    (operator, settings, (a, b, c), is_complex), (A, B) = ctx.call, saved
    needs_a, needs_b, needs_c = ctx.needs_input_grad[:3]
    settings, transposed = _of_derivatives(*settings), operator is operators.linear
    is_recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
    is_direct = not is_recorded and internals.is_unobserved(grad, A, B)
    multiply: Any = views.multiply if is_direct else _through_operator
    how, details = _cached_plan(*settings) if is_direct else settings, (transposed, a, b)

    grads: list[Tensor | None] = [None, None, None]
    if needs_a:
        grads[0] = multiply(how, _for_left, details, grad, B)
    if needs_b and transposed:
        grads[1] = multiply(how, _for_weight, details, grad, A)
    elif needs_b:
        grads[1] = multiply(how, _for_right, details, A, grad)
    if needs_c:
        grads[2] = grad.sum_to_size(c)
    if is_complex:
        pairs = zip(grads, is_complex, strict=True)
        return [x if x is None or stays else x.real for x, stays in pairs]
    return grads


def _through_operator(
    settings: tuple[Any, ...], arrange: views.Arrange, details: Details, x: Tensor, y: Tensor
) -> Tensor:
    left, right, _, shape = arrange(details, x, y, None)
    assert shape is not None
    return product(operators.matmul, left, right, None, settings).reshape(shape)


def _for_left(details: Details, grad: Tensor, B: Tensor, _: None) -> views.Operands:
    transposed, a, b = details
    right = B.unsqueeze(0) if len(b) == 1 else B if transposed else B.mT
    return _summed(_as_matrix(grad, a, b), right.conj(), a)


def _for_right(details: Details, A: Tensor, grad: Tensor, _: None) -> views.Operands:
    _transposed, a, b = details
    left = A.unsqueeze(-1) if len(a) == 1 else A.mT
    return _summed(left.conj(), _as_matrix(grad, a, b), b)


def _for_weight(details: Details, grad: Tensor, A: Tensor, _: None) -> views.Operands:
    _transposed, a, b = details
    right = A.unsqueeze(0) if len(a) == 1 else A
    return _summed(_as_matrix(grad, a, b).mT, right.conj(), b)


def _as_matrix(grad: Tensor, a: torch.Size, b: torch.Size) -> Tensor:
    """Restore the dimensions that the gradient lacks because A or B is a vector."""
    grad = grad.unsqueeze(-1) if len(b) == 1 else grad
    return grad.unsqueeze(-2) if len(a) == 1 else grad


def _summed(x: Tensor, y: Tensor, shape: torch.Size) -> views.Operands:
    """x @ y, summed over the batch dimensions along which an operand of `shape` was broadcast.

    Those dimensions join K. A sum taken afterwards could cancel, and the score would not see it.
    """
    summed = [d for d in range(-min(x.ndim, y.ndim), -2) if -d > len(shape) or shape[d] == 1]
    if summed:
        x, y = _merge_into_rows(x.mT, summed).mT, _merge_into_rows(y, summed)
    return x, y, None, shape


def _merge_into_rows(x: Tensor, dims: list[int]) -> Tensor:
    """Merge the batch dimensions `dims` into the rows."""
    first = -2 - len(dims)
    x = sharding.gathered(x, [*dims, -2])
    return x.movedim(dims, list(range(first, -2))).flatten(first, -2)
