"""aten's Cholesky factorisation and triangular solves, at tau=0 whatever the policy's is."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._linalg import blocked, substitute
from .._linalg.blocked import Kernels
from ..plan import Plan
from . import hand_back, internals, launching, summary

if TYPE_CHECKING:
    from .policy import Policy

aten = torch.ops.aten


def _subtract(plan: Plan, c: Tensor, a: Tensor, b: Tensor) -> None:
    if c.stride(-1) != 1:  # the engines store rows fastest
        c, a, b = c.mT, b.mT, a.mT
    plan.run(a, b, c, alpha=-1.0, out=c)


def _solve_leaf(a: Tensor, b: Tensor, upper: bool, is_unit: bool) -> None:
    if b.is_cuda:
        launching.run(substitute.program, {"a": a, "b": b}, upper, is_unit)
    else:
        solve = aten.linalg_solve_triangular.default
        b.copy_(internals.on_device(solve, a, b, upper=upper, unitriangular=is_unit))


def _factor_leaf(a: Tensor) -> Tensor:
    factor, info = internals.on_device(aten.linalg_cholesky_ex.default, a)
    a.copy_(factor)
    return info


def _column_major(x: Tensor, other: Tensor) -> Tensor:
    """A copy of x in the layout of PyTorch's results, broadcast over the other's batch."""
    batch = torch.broadcast_shapes(x.shape[:-2], other.shape[:-2])
    return x.new_empty(*batch, x.shape[-1], x.shape[-2]).mT.copy_(x)


def _over_batch(a: Tensor, x: Tensor) -> Tensor:
    return a.resolve_neg().expand(*x.shape[:-2], -1, -1)


# These take the operators' arguments.


def _cholesky(
    kernels: Kernels, a: Tensor, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    factor = _column_major(a, a)
    dense = factor.mT  # on which clearing a triangle is several times as fast
    info = blocked.cholesky(kernels, dense.tril_() if upper else dense.triu_().mT)
    if check_errors:
        internals.check_info(info, "linalg.cholesky_ex", is_matrix=a.ndim == 2)
    return factor, info


def _solve_triangular(
    kernels: Kernels,
    a: Tensor,
    b: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Tensor:
    x = _column_major(b, a)
    if left:
        blocked.solve(kernels, _over_batch(a, x), x, upper, unitriangular)
    else:
        blocked.solve(kernels, _over_batch(a, x).mT, x.mT, not upper, unitriangular)
    return x


def _cholesky_solve(kernels: Kernels, b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    x = _column_major(b, factor)
    lower = _over_batch(factor.mT if upper else factor, x)
    blocked.solve(kernels, lower, x, upper=False)
    blocked.solve(kernels, lower.mT, x, upper=True)
    return x


def _cholesky_inverse(kernels: Kernels, factor: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return _cholesky_solve(kernels, identity, factor, upper)


class Form(NamedTuple):
    function: Callable[..., Any]
    kind: str
    work: float  # FLOP, over n² and the number of right-hand sides, which is n if there is no B
    a: int = 0  # where the square matrix is among the arguments
    b: int | None = None
    outs: tuple[str, ...] = ("out",)


_CHOLESKY = Form(_cholesky, "Cholesky", 1 / 3, outs=("L", "info"))
_SOLVES = "triangular solves"
FORMS = {
    getattr(operator, overload): form
    for operator, with_out, form in (
        (aten.linalg_cholesky_ex, "L", _CHOLESKY),
        (aten.linalg_solve_triangular, "out", Form(_solve_triangular, _SOLVES, 1, b=1)),
        (aten.cholesky_solve, "out", Form(_cholesky_solve, _SOLVES, 2, a=1, b=0)),
        (aten.cholesky_inverse, "out", Form(_cholesky_inverse, _SOLVES, 2)),
    )
    for overload in ("default", with_out)
}


def _sizes(form: Form, args: Any, kwargs: dict[str, Any]) -> tuple[int, int, int] | None:
    """The number of matrices, n, and the right-hand sides of each. None if shapes are invalid."""
    a, b = args[form.a].shape, args[form.b or 0].shape
    if len(a) < 2 or len(b) < 2:
        return None
    n, sides = b[-2:] if kwargs.get("left", True) else b[:-3:-1]
    if a[-2:] != (n, n):
        return None
    try:
        batch = a[:-2] if a[:-2] == b[:-2] else torch.broadcast_shapes(a[:-2], b[:-2])
    except RuntimeError:
        return None
    return math.prod(batch), n, sides


def describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, float]:
    form = FORMS[operator]
    count, n, sides = _sizes(form, args, kwargs) or (0, 0, 0)
    return form.kind, form.work * count * n * n * sides


def compute(policy: "Policy", operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    form, plan, device = FORMS[operator], policy.fp32_plan, args[0].get_device()
    if (sizes := _sizes(form, args, kwargs)) is None:
        return summary.ODD
    count, n, sides = sizes
    is_cholesky = form is _CHOLESKY
    if n <= (blocked.CHOLESKY_LEAF if is_cholesky else substitute.LEAF) or not count * sides:
        return summary.SOONER
    if policy.hands_back and (reason := hand_back.of_linalg(plan, device, is_cholesky, *sizes)):
        return reason

    options = {name: x for name, x in kwargs.items() if name not in form.outs}
    outs = [kwargs[name] for name in form.outs if name in kwargs]
    inputs = [x for x in args if isinstance(x, Tensor)]
    if not (internals.are_plain(*inputs, *outs[:1]) and all(map(_suits_info, outs[1:]))):
        return summary.ODD
    kernels = Kernels(functools.partial(_subtract, plan), _solve_leaf, _factor_leaf)
    try:  # into new memory, so that PyTorch can still start from the inputs
        with internals.untracked():
            result = internals.without_tf32(form.function, kernels, *args, **options)
    except (MemoryError, torch.OutOfMemoryError):
        return summary.NO_MEMORY
    except ValueError:  # past a limit of the plan's
        return summary.ODD
    return _stored(result, outs) if outs else result


def _suits_info(x: Tensor) -> bool:
    return x.dtype is torch.int32


def _stored(result: Any, outs: list[Tensor]) -> Any:
    """The outs, filled. PyTorch has its own rules for those that are misshapen or overlap."""
    results = result if isinstance(result, tuple) else (result,)
    for x, out in zip(results, outs, strict=True):
        is_misshapen = out.numel() and out.shape != x.shape
        if is_misshapen or out.device != x.device or internals.overlaps_itself(out):
            return summary.ODD
    with internals.untracked():
        for x, out in zip(results, outs, strict=True):
            if out.shape != x.shape:
                out.resize_(x.shape).as_strided_(x.shape, x.stride())
            out.copy_(x)
    return outs[0] if len(outs) == 1 else tuple(outs)
