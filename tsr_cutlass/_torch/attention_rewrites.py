"""Calls for which PyTorch would store the whole score matrix, rewritten as ones that it fuses.

They are float32 attention with grouped queries, broadcast batches, other than four dimensions or
strided rows, and the inference path of `nn.MultiheadAttention` with a mask.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from .._gemm.problem import broadcasts
from . import attention, internals, summary

if TYPE_CHECKING:
    from .policy import Policy

SDPA = torch.ops.aten.scaled_dot_product_attention.default
_UNFUSED = "it must stay unfused"


def _may_fuse(*tensors: Tensor) -> bool:
    """PyTorch's fused operator has no forward mode, and a subclass may have rules of its own."""
    if not torch.backends.cuda.mem_efficient_sdp_enabled() or internals.is_transforming():
        return False
    if internals.in_forward_mode() or any(x.device != tensors[0].device for x in tensors):
        return False
    return all(type(x) in internals.ORDINARY_TYPES for x in tensors)


def _is_fused_as_it_is(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> bool:
    if any(x.is_nested or x.layout is not torch.strided for x in (q, k, v, *mask)):
        return True  # or at least it is not ours to rewrite
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]):
        return False
    return all(not x.ndim or x.stride(-1) == 1 for x in (q, k, v, *mask))


def _batch_of(q: Tensor, k: Tensor, v: Tensor, is_grouped: bool) -> tuple[int, ...] | None:
    """The result's leading dimensions. None if the shapes do not fit each other."""
    if min(q.ndim, k.ndim, v.ndim) < 2 + is_grouped:
        return None
    if k.shape[-1] != q.shape[-1] or k.shape[-2] != v.shape[-2]:
        return None
    for x in k, v:
        own = tuple(x.shape[:-2])
        if is_grouped and own[-1] and not q.shape[-3] % own[-1]:
            own = (*own[:-1], 1)
        if not broadcasts(own, q.shape[:-2]):
            return None
    return tuple(q.shape[:-2])


def _in_four_dimensions(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Its last three dimensions stay. The others are broadcast over the batch's, and merged."""
    x = x[(None,) * (max(len(batch), 2) + 2 - x.ndim)]
    if math.prod(x.shape[:-3]) > 1:
        x = x.expand(*batch[:-1], -1, -1, -1)
    return x.flatten(0, -4)


def _operand(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    x, heads = _in_four_dimensions(x, batch), (1, *batch)[-1]
    if x.shape[1] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[1], 1)
    if not attention.is_aligned(x.shape, x.stride()) or x.storage_offset() % 4:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.expand(math.prod(batch[:-1]), heads, -1, -1)


def _bias(mask: Tensor, batch: tuple[int, ...], keys: int, like: Tensor) -> Tensor:
    mask = _in_four_dimensions(mask, batch)
    if mask.dtype is torch.bool:
        mask = like.new_zeros(()).where(mask, -math.inf)
    mask = mask.expand(-1, -1, -1, keys)
    return mask if mask.stride(-1) == 1 else mask.clone(memory_format=torch.contiguous_format)


def sdpa(
    policy: "Policy",
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | str | None:
    """The result, or why the call stays unfused. None if there is nothing to rewrite."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if q.dtype is not torch.float32 or _is_fused_as_it_is(*tensors):
        return None
    if not _may_fuse(*tensors):
        return _UNFUSED
    if not (q.dtype is k.dtype is v.dtype) or (batch := _batch_of(q, k, v, enable_gqa)) is None:
        return summary.ODD
    if mask is not None:
        fits = mask.ndim > 1 and broadcasts(mask.shape, (*q.shape[:-1], k.shape[-2]))
        if is_causal or not fits or mask.dtype not in (torch.bool, torch.float32):
            return summary.ODD
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    call = attention.Call(q, k, v, mask, trains, dropout, is_causal, scale)
    if reason := attention.reason_to_hand_back(policy, call, math.prod(batch)):
        return reason
    if trains and internals.tracer() and not internals.is_in_compiler():
        return _UNFUSED  # other tracers' graphs may be differentiated twice
    may_differentiate_twice, state = trains and not internals.tracer(), None
    if may_differentiate_twice and dropout:
        if torch.cuda.is_current_stream_capturing():  # `_unfused` could not repeat the choices
            return _UNFUSED
        state = attention.random_state(q.device)

    bias = None if mask is None else _bias(mask, batch, k.shape[-2], q)
    inputs = *(_operand(x, batch) for x in (q, k, v)), bias
    out = internals.decompose(SDPA, *inputs, dropout, is_causal, scale=scale)
    if may_differentiate_twice:
        out = _TwiceDifferentiable.apply((dropout, is_causal, scale, state), out, *inputs)
    return out.contiguous().view(*q.shape[:-1], v.shape[-1])


def _unfused(settings: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    dropout, is_causal, scale, state = settings
    out, weights = internals.unfused_attention(q, k, v, bias, 0.0, is_causal, scale=scale)
    if not dropout:
        return out
    kept = internals.attention_dropout_draws(weights, dropout, *state) > dropout
    return (weights * kept / (1 - dropout)) @ v


class _TwiceDifferentiable(torch.autograd.Function):
    """A contiguous copy of the fused result. PyTorch's unfused attention has derivatives of any
    order and batched gradients, so those take the unfused way here too."""

    @staticmethod
    def forward(ctx: Any, settings: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*inputs)
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        if not (is_recorded or internals.is_batched(gradient)):
            return None, gradient, *(None for _ in needed)
        with torch.enable_grad():
            inputs: list[Any] = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
            out = _unfused(ctx.settings, *inputs)
        wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(out, wanted, gradient, create_graph=is_recorded))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)


def multi_head(
    policy: "Policy",
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | str | None:
    """Without a mask, PyTorch's kernel calls the fused attention itself."""
    if x.dtype is not torch.float32 or x.is_nested or (mask is None and not need_weights):
        return None
    if mask is None or need_weights or not _may_fuse(x, mask):
        return _UNFUSED
    if not (x is key is value and x.ndim == 3 and x.shape[2] == width and not width % heads):
        return summary.ODD
    batch, length, _ = x.shape
    if mask_type == 1 and mask.ndim == 2:  # a padding mask
        mask = mask[:, None, None]
    one_head = x[..., : width // heads]
    call = attention.Call(one_head, one_head, one_head, None, False)
    if not broadcasts(mask.shape, (batch, heads, length, length)):
        return summary.ODD
    if reason := attention.reason_to_hand_back(policy, call, batch * heads):
        return reason
    with internals.untracked():
        distinct = mask[tuple(slice(None if step else 1) for step in mask.stride())]
        projected = functional.linear(x, in_weight, in_bias).unflatten(2, (3, heads, -1))
        q, k, v = projected.permute(2, 0, 3, 1, 4)
        out = functional.scaled_dot_product_attention(q, k, v, distinct == 0)
        return functional.linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


REWRITES: dict[Any, Callable[..., Any]] = {SDPA: sdpa, internals.MULTI_HEAD_ATTENTION: multi_head}
