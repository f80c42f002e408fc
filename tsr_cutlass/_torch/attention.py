"""aten's memory-efficient attention, which is the fused form that PyTorch has for float32.

The results, the saved tensors and dropout's choices are all in PyTorch's own form. So a backward
pass is right whichever side ran the forward pass.
"""

import ctypes
import functools
import math
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._attention import costs, programs, reference
from .._attention.constants import WIDTH_STEP, WIDTHS
from .._attention.programs import Settings
from .._runtime.layout import VECTOR_BYTES, Shape, round_up
from . import internals, launching, summary

if TYPE_CHECKING:
    from .policy import Policy

OPERATORS = FORWARD, BACKWARD = internals.EFFICIENT_ATTENTION

_LOG_SUMS_STEP, _BIAS_STEP = 32, 16  # PyTorch pads those rows to multiples of these
_drawing = threading.Lock()


class Call(NamedTuple):
    """The forward operator's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    trains: bool
    dropout: float = 0.0
    is_causal: bool = False
    scale: float | None = None

    @classmethod
    def of(cls, operator: Any, args: Any, kwargs: dict[str, Any]) -> "Call":
        if operator is FORWARD:
            return cls(*args, **kwargs)
        return cls._make((*args[1:5], True, args[9], any(args[11:]), kwargs.get("scale")))

    def tensors(self) -> dict[str, Tensor]:
        found = {"q": self.q, "k": self.k, "v": self.v}
        return found if self.bias is None else found | {"bias": self.bias}

    def settings(self, is_captured: bool) -> Settings:
        scale = 1 / math.sqrt(self.q.shape[-1]) if self.scale is None else self.scale
        return Settings(scale, self.is_causal, self.dropout, is_captured)


def describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, float]:
    q, k, v, _, _, _, is_causal, _ = Call.of(operator, args, kwargs)
    if not q.ndim == k.ndim == v.ndim == 4:
        return "attention", 0
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    hidden = min(queries, keys) * (2 * keys - min(queries, keys) - 1) / 2 if is_causal else 0
    flops = 2 * batch * heads * (queries * keys - hidden) * (width + v.shape[3])
    return "attention", flops if operator is FORWARD else 2.5 * flops


def reason_to_hand_back(policy: "Policy", call: Call, heads: int) -> str:
    """Empty if the kernels take attention of these lengths and widths, with that many heads."""
    q, k, v = call[:3]
    widths = q.shape[-1], v.shape[-1]
    if widths[0] % WIDTH_STEP or widths[1] % WIDTH_STEP or max(widths) > WIDTHS[-1]:
        return f"a head's width is not a multiple of {WIDTH_STEP} up to {WIDTHS[-1]}"
    if not (q.numel() and k.numel() and v.numel() and 0 <= call.dropout < 1):
        return summary.ODD
    if (target := launching.hopper(q.get_device())) is None:
        return summary.NOT_HOPPER
    if policy.hands_back and not internals.tracer():  # whose sizes may be symbols
        sizes = heads, q.shape[-2], k.shape[-2], max(widths)
        if costs.gain(target, *sizes, call.is_causal, call.trains) <= 0:
            return summary.SOONER
    return ""


def is_aligned(shape: Shape, strides: Shape) -> bool:
    """Whether each row is contiguous, and starts a multiple of 16 bytes from the first."""
    steps = zip(shape, strides[:-1], strict=False)
    return strides[-1] == 1 and all(n == 1 or not 4 * step % VECTOR_BYTES for n, step in steps)


_is_known_aligned = functools.lru_cache(1024)(is_aligned)


def _is_readable(x: Tensor) -> bool:
    return _is_known_aligned(x.shape, x.stride()) and not x.data_ptr() % VECTOR_BYTES


def _is_valid(call: Call) -> bool:
    q, k, v, bias = tuple(call.q.shape), tuple(call.k.shape), tuple(call.v.shape), call.bias
    if not (len(q) == len(v) == 4 and k == (*q[:2], v[2], q[3]) and v[:2] == q[:2]):
        return False
    return bias is None or (bias.shape == (*q[:3], k[2]) and bias.stride(3) == 1)


def compute(policy: "Policy", operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = Call.of(operator, args, kwargs)
    if args[0] is None or not _is_valid(call):  # autograd may have no gradient to give
        return summary.ODD
    if reason := reason_to_hand_back(policy, call, call.q.shape[0] * call.q.shape[1]):
        return reason
    if not (internals.are_plain(*call.tensors().values()) and all(map(_is_readable, call[:3]))):
        return summary.ODD
    try:
        if operator is FORWARD:
            return _forward(call)
        return _backward(call, args[0], args[5], args[6], args[7], args[8], args[10][3])
    except torch.OutOfMemoryError:
        return summary.NO_MEMORY


def _by_heads(like: Tensor, width: int) -> Tensor:
    """PyTorch's results keep a position's heads together."""
    batch, heads, length, _ = like.shape
    strides = length * heads * width, width, heads * width, 1
    return internals.empty(like, (batch, heads, length, width), strides)


def random_state(device: torch.device) -> tuple[int, int]:
    """The seed and offset of the next call's dropout, outside a graph capture."""
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()


def _draw(call: Call) -> tuple[Tensor, Tensor]:
    """Dropout's seed and offset. PyTorch keeps them on the host, except in a CUDA graph."""
    q, is_captured = call.q, call.q.is_cuda and torch.cuda.is_current_stream_capturing()
    place = q.device if is_captured else "cpu"
    seed = torch.empty((), dtype=torch.int64, device=place)
    offset = torch.empty_like(seed)
    if not call.dropout:
        return seed, offset
    if is_captured or q.is_cpu:  # Python cannot read the state that a replay will have
        return seed.random_(), offset.zero_()
    with _drawing:
        own_seed, own_offset = random_state(q.device)
        used = round_up(math.prod(q.shape[:3]) * call.k.shape[2], 4)
        torch.cuda.default_generators[q.get_device()].set_offset(own_offset + used)
    return seed.fill_(ctypes.c_int64(own_seed).value), offset.fill_(own_offset)


def _forward(call: Call) -> tuple[Tensor, ...]:
    batch, heads, length, _ = call.q.shape
    out = _by_heads(call.q, call.v.shape[3])
    padded = round_up(length, _LOG_SUMS_STEP) * call.trains
    shape, step = (batch, heads, padded), max(padded, 1)
    log_sums = internals.empty(out, shape, (heads * step, step, 1))
    seed, offset = _draw(call)
    _run(call, {"out": out, "log_sums": log_sums}, seed, offset)
    return out, log_sums, seed, offset


def _backward(
    call: Call,
    d_out: Tensor,
    out: Tensor,
    log_sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    wants_d_bias: bool,
) -> Any:
    q, k, v, bias = call[:4]
    has_sums = log_sums.shape[:-1] == q.shape[:2] and log_sums.shape[2] >= q.shape[2]
    has_shapes = has_sums and out.shape == d_out.shape == (*q.shape[:3], v.shape[3])
    if not (has_shapes and internals.are_plain(q, out, d_out, log_sums)):
        return summary.ODD
    dense = torch.contiguous_format
    out, d_out = (
        x if _is_readable(x) else x.detach().clone(memory_format=dense) for x in (out, d_out)
    )
    made = {f"d_{name}": _by_heads(x, x.shape[3]) for name, x in zip("qkv", (q, k, v), strict=True)}
    if bias is not None and wants_d_bias:
        new = q.new_zeros if call.is_causal else q.new_empty  # masked tiles are skipped
        made["d_bias"] = new(*q.shape[:3], round_up(k.shape[2], _BIAS_STEP))[..., : k.shape[2]]
    _run(call, {"out": out, "log_sums": log_sums, "d_out": d_out} | made, seed, offset)
    return made["d_q"], made["d_k"], made["d_v"], made.get("d_bias")


def _run(call: Call, others: dict[str, Tensor], seed: Tensor, offset: Tensor) -> None:
    tensors, settings, words = call.tensors() | others, call.settings(seed.is_cuda), [0, 0]
    if call.dropout:
        words = [x.data_ptr() if x.is_cuda else int(x) % 2**64 for x in (seed, offset)]
    if call.q.is_cuda:
        launching.run(programs.program, tensors, settings, words=words)
    else:
        arrays: dict[str, np.ndarray] = {name: x.detach().numpy() for name, x in tensors.items()}
        reference.run(arrays, settings, *words)
