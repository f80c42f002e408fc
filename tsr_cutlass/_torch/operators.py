"""The custom operators, `torch.ops.tsr_cutlass.matmul` and `linear`, with their rules for
shapes and for vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._gemm.problem import broadcasts
from .._runtime import dtypes
from ..plan import _cached_plan
from . import internals, views

Dims = tuple[int | None, ...]  # the dimension of each argument that vmap maps

# `custom_op` is not used, since its autograd kernel drops tangents and fails under `torch.func`.
LIBRARY = torch.library.Library("tsr_cutlass", "FRAGMENT")


def define(
    name: str, arguments: str, returns: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Register an operator. Its last four arguments are the plan's, and are called `settings`."""
    # No argument has a default: the dispatcher would drop it, so rules would see two signatures.
    LIBRARY.define(
        f"{name}({arguments}, float tau, float atol, str recovery, str backend) -> {returns}",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    LIBRARY.impl(name, internals.never_compiled(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tsr_cutlass::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.tsr_cutlass, name).default


def _define_product(name: str, tensors: str, mapped: Callable[..., Any]) -> Any:
    operator = define(
        name,
        tensors,
        "Tensor",
        lambda *args: internals.without_gradients(compute, operator, *args),
        lambda A, B, C, *_: empty_result(operator is linear, A, B, C),
    )
    torch.library.register_vmap(operator, mapped, lib=LIBRARY)
    return operator


def check_weight(shape: Sequence[int]) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(f"weight has shape {tuple(shape)}: pass a matrix, or use matmul")


def transposed(weight: Tensor) -> Tensor:
    check_weight(weight.shape)
    return weight.t()


def result_shape(a: Sequence[int], b: Sequence[int], c: Sequence[int] = ()) -> tuple[int, ...]:
    """The shape of A @ B + C. Unlike `problem.analyse`, it takes symbolic sizes."""
    a, b = tuple(a), tuple(b)
    for name, shape in ("A", a), ("B", b):
        if not shape:
            raise ValueError(f"{name} is a scalar: pass a vector or a matrix")
    if (rows := b[-2:][0]) != a[-1]:
        raise ValueError(f"B has {rows} rows but A has {a[-1]} columns (shapes {a} and {b})")
    try:
        batch = torch.broadcast_shapes(a[:-2], b[:-2]) if b[:-2] else a[:-2]
    except RuntimeError:
        raise ValueError(f"the batches of A {a[:-2]} and B {b[:-2]} do not broadcast") from None
    shape = (*batch, *a[-2:-1], *b[-2:][1:])
    if not broadcasts(c, shape):
        raise ValueError(
            f"the bias has shape {tuple(c)}, which does not broadcast to the result's {shape}"
        )
    return shape


def empty_result(
    is_linear: bool, A: Tensor, B: Tensor, C: Tensor | None, device: str | None = None
) -> Tensor:
    if is_linear:
        weight, B = B, transposed(B)
        if A.ndim and A.shape[-1] != B.shape[0]:
            raise ValueError(
                f"input has {A.shape[-1]} features but weight takes {B.shape[0]} (shapes "
                f"{tuple(A.shape)} and {tuple(weight.shape)}): a weight is (outputs, features)"
            )
    dtype = torch.float32
    for name, x in ("A", A), ("B", B), ("bias", C):
        if x is None:
            continue
        dtypes.require_supported(name, dtypes.name_of(x.dtype))
        if x.device != A.device:
            raise ValueError(
                f"{name} is on {x.device} but A is on {A.device}: move them to one device"
            )
        if x.element_size() > 4:
            dtype = torch.promote_types(dtype, x.dtype)
    shape = result_shape(A.shape, B.shape, () if C is None else C.shape)
    return A.new_empty(shape, dtype=dtype, device=device)


def compute(operator: Any, A: Tensor, B: Tensor, C: Tensor | None, *settings: Any) -> Tensor:
    """An operator's result. The caller must ensure that autograd is not recording."""
    is_linear = operator is linear
    try:
        return views.multiply(_cached_plan(*settings), _operands, is_linear, A, B, C)
    except (ValueError, TypeError, RuntimeError):
        empty_result(is_linear, A, B, C, "meta")  # raises the error with the caller's own shapes
        raise


def _operands(is_linear: bool, A: Tensor, B: Tensor, C: Tensor | None) -> views.Operands:
    return A, transposed(B) if is_linear else B, C, None


def _mapped_matmul(
    info: Any, dims: Dims, A: Tensor, B: Tensor, C: Tensor | None, *settings: Any
) -> tuple[Tensor, int]:
    """The vmap rule: the mapped dimension becomes the first batch dimension of one product."""
    A, B = _leading(A, dims[0]), _leading(B, dims[1])
    C = None if C is None else _leading(C, dims[2])
    shape = result_shape(A.shape[1:], B.shape[1:], () if C is None else C.shape[1:])
    vector_a, vector_b = A.ndim == 2, B.ndim == 2
    C = None if C is None else _padded(C, 1 + len(shape))
    if vector_b:
        B, C = B.unsqueeze(-1), None if C is None else C.unsqueeze(-1)
    if vector_a:
        A, C = A.unsqueeze(-2), None if C is None else C.unsqueeze(-2)
    rank = max(A.ndim, B.ndim)
    A = _padded(A, rank)
    if dims[1] is None:  # B stays as it was, so that a matrix still flattens A
        A, B = A.expand(info.batch_size, *A.shape[1:]), B.squeeze(0)
    else:
        B = _padded(B, rank)
    return matmul(A, B, C, *settings).reshape(info.batch_size, *shape), 0


def _mapped_linear(
    info: Any, dims: Dims, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> tuple[Tensor, int]:
    if dims[1] is None:
        return _mapped_matmul(info, dims, input, transposed(weight), bias, *settings)
    weight = weight.movedim(dims[1], 0)
    check_weight(weight.shape[1:])
    dims = dims[0], 0, dims[2]
    return _mapped_matmul(info, dims, input, weight.transpose(1, -1), bias, *settings)


def _leading(x: Tensor, dim: int | None) -> Tensor:
    return x.unsqueeze(0) if dim is None else x.movedim(dim, 0)


def _padded(x: Tensor, rank: int) -> Tensor:
    return x.reshape(x.shape[0], *(1,) * (rank - x.ndim), *x.shape[1:])


# A @ B + C, and input @ weight.T + bias.
matmul = _define_product("matmul", "Tensor A, Tensor B, Tensor? C", _mapped_matmul)
linear = _define_product("linear", "Tensor input, Tensor weight, Tensor? bias", _mapped_linear)
