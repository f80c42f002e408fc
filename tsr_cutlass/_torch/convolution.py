"""aten's convolution and its backward operator."""

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._convolution import costs, programs, reference
from .._convolution.geometry import Settings
from .._runtime.eviction import RandomCache
from .._runtime.layout import VECTOR_BYTES, Layout, Shape, dense_strides
from . import flags, internals, launching, summary

if TYPE_CHECKING:
    from .policy import Policy

aten = torch.ops.aten
OPERATORS = FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default

_GROUPED = "it is grouped or depthwise"
_IN_TF32 = "the program has turned on cuDNN's TF32 flag"
_TOO_LARGE = "an array has 2³⁰ elements or more"
_LARGEST = 2**30  # the kernels index with ints
_WORKSPACE_SHARE, _FIXED_WORKSPACE = 1.2, 128 << 20
_HOST_SECONDS = 15e-6  # that a product adds, beside one that goes back


class Call(NamedTuple):
    """The arguments of either operator, but for its tensors."""

    settings: Settings
    output_padding: Shape
    groups: int
    wanted: tuple[bool, ...] = ()  # the gradients of the input, the weight and the bias

    @classmethod
    def of(cls, operator: Any, args: Any) -> "Call":
        stride, padding, dilation, is_transposed, extra, groups, *wanted = args[
            3 if operator is FORWARD else 4 :
        ]
        settings = Settings(tuple(stride), tuple(padding), tuple(dilation), is_transposed)
        return cls(settings, tuple(extra), groups, *map(tuple, wanted))

    def with_rank(self, rank: int) -> "Call":
        """One number may stand for all of the axes."""
        *each, is_transposed = self.settings
        stride, padding, dilation, extra = (
            x * rank if len(x) == 1 else x for x in (*each, self.output_padding)
        )
        return Call(Settings(stride, padding, dilation, is_transposed), extra, *self[2:])


def _inputs(operator: Any, args: Any) -> dict[str, Tensor]:
    if operator is BACKWARD:
        return {"x": args[1], "w": args[2], "d_y": args[0]}
    return {"x": args[0], "w": args[1]} | ({} if args[2] is None else {"bias": args[2]})


def _result_shape(call: Call, x: Shape, w: Shape) -> Shape:
    *each, is_transposed = call.settings
    sizes = []
    for n, taps, stride, padding, dilation, extra in zip(
        x[2:], w[2:], *each, call.output_padding, strict=True
    ):
        lost = dilation * (taps - 1) - 2 * padding
        sizes.append(
            (n - 1) * stride + lost + extra + 1 if is_transposed else (n - lost - 1) // stride + 1
        )
    return x[0], w[1] * call.groups if is_transposed else w[0], *sizes


@functools.lru_cache(8192)
def _flops(call: Call, x: Shape, w: Shape) -> float:
    """Of one product."""
    try:
        small = (
            x if call.settings.is_transposed else _result_shape(call.with_rank(len(w) - 2), x, w)
        )
        return 2 * max(math.prod(small), 0) * math.prod(w[1:])
    except (ValueError, IndexError, ZeroDivisionError):
        return 0


def describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, float]:
    call, (x, w) = Call.of(operator, args), args[:2] if operator is FORWARD else args[1:3]
    products = 1 if operator is FORWARD else call.wanted[0] + call.wanted[1]
    return "convolution", products * _flops(call, x.shape, w.shape)


class _Planned(NamedTuple):
    call: Call
    layouts: dict[str, Layout]  # of the inputs and then the results, as the kernels take them
    copied: frozenset[str]  # the inputs that are not yet so
    unwritten: frozenset[str]  # the results that have pixels with no taps
    loaded: launching.Loaded


def _dense(shape: Shape, memory_format: torch.memory_format) -> Layout:
    padded = shape if len(shape) != 3 else (*shape[:2], 1, shape[2])  # as PyTorch convolves it
    x = torch.empty(padded, device="meta", memory_format=memory_format)
    return launching.layout_of(x if len(shape) != 3 else x.squeeze(2))


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or (x.ndim > 2 and x.movedim(1, -1).is_contiguous())


def _plan(inputs: dict[str, Tensor], call: Call, hands_back: bool) -> _Planned | str:
    x, w = inputs["x"], inputs["w"]
    if call.groups != 1:
        return _GROUPED
    if (target := launching.hopper(x.get_device())) is None:
        return summary.NOT_HOPPER
    call = call.with_rank(w.ndim - 2)
    memory_format = internals.convolution_format(x, w, inputs.get("bias"), call)
    if memory_format is None or not (3 <= x.ndim == w.ndim <= 5 and x.numel() and w.numel()):
        return summary.ODD
    if min(call.settings.dilation) < 1:
        return summary.ODD
    shape = _result_shape(call, x.shape, w.shape)
    is_padded_too_far = any(
        extra >= max(stride, dilation)
        for extra, stride, _, dilation in zip(call.output_padding, *call.settings[:3], strict=True)
    )
    if min(shape) < 1 or is_padded_too_far or ("d_y" in inputs and inputs["d_y"].shape != shape):
        return summary.ODD
    reach = [n * step for n, step in zip(w.shape[2:], call.settings.dilation, strict=True)]
    farthest = max(*reach, *call.settings.padding, *call.settings.stride)
    if max(x.numel(), w.numel(), math.prod(shape), 4 * farthest) >= _LARGEST:
        return _TOO_LARGE

    copied = frozenset(name for name, y in inputs.items() if not _is_dense(y))
    layouts = {
        name: Layout.dense(tuple(y.shape), "float32") if name in copied else _tidied(y)
        for name, y in inputs.items()
    }
    results = {"y": shape}
    if call.wanted:
        gradients = {"d_x": tuple(x.shape), "d_w": tuple(w.shape)}.items()
        results = dict(itertools.compress(gradients, call.wanted))
    layouts |= {name: _dense(own, memory_format) for name, own in results.items()}
    products = programs.products(layouts, call.settings)
    each = _flops(call, x.shape, w.shape), 4 * (x.numel() + w.numel() + math.prod(shape))
    gains = (costs.gain(target, own, *each) - _HOST_SECONDS for own in products.values())
    if hands_back and sum(gains) <= 0:
        return summary.SOONER
    program = programs.program(target, layouts, call.settings)
    nbytes = sum(own.nbytes for own in layouts.values())
    if not program.launches:
        return summary.SOONER
    if program.workspace_bytes > _WORKSPACE_SHARE * nbytes + _FIXED_WORKSPACE:
        return summary.NO_MEMORY
    unwritten = frozenset(name for name, own in products.items() if not own.is_whole)
    return _Planned(call, layouts, copied, unwritten, launching.Loaded(program))


def _tidied(x: Tensor) -> Layout:
    """A dense tensor's layout. The stride of an axis of length one may be anything."""
    if x.is_contiguous():
        return Layout.dense(tuple(x.shape), "float32")
    first, *others, channels = dense_strides((x.shape[0], *x.shape[2:], x.shape[1]))
    return Layout(tuple(x.shape), (first, channels, *others), "float32")


_known = RandomCache[_Planned | str]()


def compute(policy: "Policy", operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if flags.convolution_allows_tf32():
        return _IN_TF32
    inputs, call = _inputs(operator, args), Call.of(operator, args)
    if args[0] is None or not internals.are_plain(*inputs.values()):
        return summary.ODD
    first = inputs["x"]
    layouts = [(x.shape, x.stride()) for x in inputs.values()]
    # Without cuDNN, PyTorch's results have other layouts.
    key = call, first.get_device(), policy.hands_back, torch.backends.cudnn.enabled, *layouts
    planned = _known.get(key) or _known.setdefault(key, _plan(inputs, call, policy.hands_back))
    if isinstance(planned, str):
        return planned
    try:
        arrays = _run(planned, inputs)
        if operator is FORWARD:
            return arrays["y"]
        d_bias = args[0].sum((0, *range(2, first.ndim))) if call.wanted[2] else None
    except torch.OutOfMemoryError:
        return summary.NO_MEMORY
    return arrays.get("d_x"), arrays.get("d_w"), d_bias


def _run(planned: _Planned, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    arrays, first = {}, inputs["x"]
    for name, (shape, strides, _) in planned.layouts.items():
        x = inputs.get(name)
        if x is None or name in planned.copied or x.data_ptr() % VECTOR_BYTES:
            given, x = x, internals.empty(first, shape, strides)
            if given is not None:
                x.copy_(given.detach())
            elif name in planned.unwritten and "bias" in inputs:
                x.movedim(1, -1).copy_(inputs["bias"].detach())
            elif name in planned.unwritten:
                x.zero_()
        arrays[name] = x
    if first.is_cuda:
        planned.loaded.run(list(arrays.values()), programs.WORDS)
    else:
        flat = {x: y.detach().as_strided((y.numel(),), (1,)).numpy() for x, y in arrays.items()}
        reference.run(planned.layouts, planned.call.settings, flat)
    return arrays
