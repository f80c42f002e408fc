"""aten's float32 products as calls of a plan. `enable` and `intercept` both come here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays.torch_tracing import watch
from .._gemm.problem import broadcasts
from ..plan import Plan, _cached_plan
from . import internals

aten = torch.ops.aten

_FP32 = torch.finfo(torch.float32)
_LEAST, _MOST = _FP32.tiny, _FP32.max


class Form(NamedTuple):
    """A and B are an operator's last two positional arguments, and C comes before them."""

    ranks: tuple[int, int]  # of A and B
    in_place: bool = False


def _overloads(ranks: tuple[int, int], *operators: Any) -> dict[Any, Form]:
    return {x: Form(ranks) for operator in operators for x in (operator.default, operator.out)}


FORMS = {
    **_overloads((2, 2), aten.mm, aten.addmm, internals.ADDMM_ACTIVATION),
    **_overloads((3, 3), aten.bmm, aten.baddbmm),
    **_overloads((2, 1), aten.mv, aten.addmv),
    **_overloads((1, 1), aten.dot),
    aten.addmm_.default: Form((2, 2), in_place=True),
    aten.baddbmm_.default: Form((3, 3), in_place=True),
    aten.addmv_.default: Form((2, 1), in_place=True),
}


def at_tau_zero(plan: Plan) -> Plan:
    """The plan for products that must have FP32's accuracy, whatever the tolerance of the rest."""
    return (
        _cached_plan(0.0, 0.0, plan.recovery, None, plan.backend) if plan.tau or plan.atol else plan
    )


def multiply(
    run: Callable[..., Tensor], operator: Any, args: tuple[Tensor, ...], options: dict[str, Any]
) -> Tensor | None:
    """The result, or None for a call that is PyTorch's to compute or to refuse.

    The tensors are dense, and A is float32 or complex64.
    `run` takes what `Plan.run` does, which refuses a mix of devices.
    """
    ranks, in_place = FORMS[operator]
    A, B, C = args[-2], args[-1], args[0] if len(args) == 3 else None
    out = C if in_place else options.get("out")
    alpha, beta = options.get("alpha", 1.0), options.get("beta", 0.0 if C is None else 1.0)
    if watch().tracer():  # it must record the operator, and cannot see into a plan
        return None
    for x in args if out is None else (*args, out):
        if x.dtype is not A.dtype or internals.is_named(x) or internals.is_lazy_zero(x):
            return None
    if not (_is_normal(alpha) and (beta == 0 or _is_normal(beta))):
        return None
    if (shape := _shape(ranks, A.shape, B.shape)) is None:
        return None
    if C is not None and not (C.shape == shape if out is C else broadcasts(C.shape, shape)):
        return None
    if out is not None and out.shape != shape:
        if out.numel():  # PyTorch warns of this, or refuses it
            return None
        out.resize_(shape)
    try:
        result = run(A, B, C, alpha=alpha, beta=beta, out=out)
    except (ValueError, MemoryError):  # a plan raises these before it writes to out
        return None
    if operator.overloadpacket is internals.ADDMM_ACTIVATION:
        internals.activate(result, options.get("use_gelu", False))
    return result


def _shape(ranks: tuple[int, int], a: torch.Size, b: torch.Size) -> tuple[int, ...] | None:
    """Of the result, if the operands fit the operator and each other, and K is not zero."""
    left, right = tuple(a), tuple(b)
    if (len(left), len(right)) != ranks or left[:-2] != right[:-2]:
        return None
    k, *columns = right[-2:]
    return (*left[:-1], *columns) if left[-1] == k != 0 else None


def _is_normal(scalar: Any) -> bool:
    """Whether it is a normal FP32 number. PyTorch has its own rules for zero and the others."""
    return isinstance(scalar, int | float) and _LEAST <= abs(scalar) <= _MOST
