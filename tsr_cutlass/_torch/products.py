"""aten's matrix products: which of them a Policy takes, and how the rest stay out of TF32."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, float32

from .._gemm.problem import broadcasts
from . import flags, hand_back, internals, summary

if TYPE_CHECKING:
    from .policy import Policy

aten = torch.ops.aten

_FP32 = torch.finfo(float32)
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
# With a bias, these go to cuBLASLt, where PyTorch reads its TF32 flag and ignores NoTF32Guard.
_FUSING_BIAS = _overloads((2, 2), aten.addmm, internals.ADDMM_ACTIVATION)


def describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, float]:
    A, b = args[-2], args[-1].shape
    flops = 2 * A.numel() * (b[-1] if len(b) > 1 else 1)
    return ("complex products", 4 * flops) if A.dtype.is_complex else ("products", flops)


def compute(policy: "Policy", operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | str:
    A, B, reason = args[-2], args[-1], ""
    is_complex = A.dtype is not float32
    if policy.hands_back and A.numel() * B.numel() < hand_back.LEAST_SIZE >> 3 * is_complex:
        reason = summary.SOONER
    else:
        plan = policy.current_plan()
        if policy.hands_back:
            shapes = A.shape, B.shape, A.stride() + B.stride()
            reason = hand_back.of_product(plan, A.get_device(), *shapes, is_complex)
    if reason:
        if not flags.is_tf32_forced():
            return reason
        plan = policy.fp32_plan
    run = plan.run if policy.log is None else policy.log._recording(plan, args)
    return internals.without_gradients(_as_gemm, run, operator, args, kwargs)


def redispatch(operator: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Run PyTorch's kernel for `keys` in true FP32, without writing PyTorch's flags."""
    if operator in _FUSING_BIAS and flags.matmul_allows_tf32() and kwargs.get("beta", 1) == 1:

        def unfused(
            A: Tensor, B: Tensor, C: Tensor, alpha: float, beta: float, out: Tensor | None
        ) -> Tensor:
            product = internals.without_tf32(aten.mm.default.redispatch, keys, A, B)
            return torch.add(C, product, alpha=alpha, out=product if out is None else out)

        result = internals.without_gradients(_as_gemm, unfused, operator, args, kwargs)
        if not isinstance(result, str):
            return result
    return internals.without_tf32(internals.redispatcher(operator), keys, *args, **kwargs)


def _as_gemm(
    run: Callable[..., Tensor], operator: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]
) -> Tensor | str:
    """Translate an operator's call into one of `run`, which has the signature of `Plan.run`.

    The tensors must be dense. For an invalid or unusual call it returns a reason, so that PyTorch
    gives its own error or result.
    """
    ranks, in_place = FORMS[operator]
    A, B, C = args[-2], args[-1], args[0] if len(args) == 3 else None
    out = C if in_place else kwargs.get("out")
    alpha, beta = kwargs.get("alpha", 1.0), kwargs.get("beta", 0.0 if C is None else 1.0)
    if not internals.are_plain(*args, *(() if out is None else (out,))):
        return summary.ODD
    if A.dtype is not float32 and operator.overloadpacket is internals.ADDMM_ACTIVATION:
        return summary.ODD
    if not (_is_normal(alpha) and (beta == 0 or _is_normal(beta))):
        return summary.ODD
    if (shape := _shape(ranks, A.shape, B.shape)) is None:
        return summary.ODD
    if C is not None and not (C.shape == shape if out is C else broadcasts(C.shape, shape)):
        return summary.ODD
    if out is not None and out.shape != shape:
        if out.numel():  # PyTorch warns of this, or refuses it
            return summary.ODD
        out.resize_(shape)
    try:
        result = run(A, B, C, alpha=alpha, beta=beta, out=out)
    except ValueError:  # a plan raises these two before it writes to out
        return summary.ODD
    except MemoryError:
        return summary.NO_MEMORY
    if operator.overloadpacket is internals.ADDMM_ACTIVATION:
        internals.activate(result, kwargs.get("use_gelu", False))
    return result


def _shape(ranks: tuple[int, int], a: torch.Size, b: torch.Size) -> tuple[int, ...] | None:
    """The result's shape. None if the operands' shapes are invalid, or K is zero."""
    left, right = tuple(a), tuple(b)
    if (len(left), len(right)) != ranks or left[:-2] != right[:-2]:
        return None
    k, *columns = right[-2:]
    return (*left[:-1], *columns) if left[-1] == k != 0 else None


def _is_normal(scalar: Any) -> bool:
    """Whether it is a normal FP32 number. PyTorch has its own rules for zero and the others."""
    return isinstance(scalar, int | float) and _LEAST <= abs(scalar) <= _MOST
