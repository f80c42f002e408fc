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

GROUPED = "it is grouped or depthwise"
IN_TF32 = "the program has turned on cuDNN's TF32 flag"
_TOO_LARGE = "an array has 2³⁰ elements or more"
_LARGEST = 2**30  # the kernels index with ints
_WORKSPACE_SHARE, _FIXED_WORKSPACE = 1.2, 128 << 20
_HOST_SECONDS = 15e-6  # that a product adds, beside one that goes back
_UNREAD: dict[tuple[str, ...], str] = {("d_x",): "x", ("d_w",): "w"}  # by the results


def _options(operator: Any, args: Any) -> tuple[Any, ...]:
    """The arguments of either operator, but for its tensors, as a key."""
    return tuple([tuple(x) if type(x) is list else x for x in args[3 + (operator is BACKWARD) :]])


class Call(NamedTuple):
    settings: Settings
    output_padding: Shape
    groups: int
    wanted: tuple[bool, ...] = ()  # the gradients of the input, the weight and the bias

    @classmethod
    def of(cls, options: tuple[Any, ...]) -> "Call":
        return cls(Settings(*options[:4]), *options[4:])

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


def _flops(call: Call, x: Shape, w: Shape) -> float:
    """Of one product."""
    try:
        small = (
            x if call.settings.is_transposed else _result_shape(call.with_rank(len(w) - 2), x, w)
        )
        return 2 * max(math.prod(small), 0) * math.prod(w[1:])
    except (ValueError, IndexError, ZeroDivisionError):
        return 0


@functools.lru_cache(8192)
def _description(options: tuple[Any, ...], x: Shape, w: Shape) -> tuple[str, float]:
    call = Call.of(options)
    return "convolution", (sum(call.wanted[:2]) if call.wanted else 1) * _flops(call, x, w)


def describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, float]:
    x, w = args[:2] if operator is FORWARD else args[1:3]
    return _description(_options(operator, args), x.shape, w.shape)


class _Planned(NamedTuple):
    call: Call
    layouts: dict[str, Layout]  # of the inputs and then the results, as the kernels take them
    copied: frozenset[str]  # the inputs that are not yet so
    unread: str | None  # the input of which only the shape matters, if there is one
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
        return GROUPED
    if not internals.are_plain(*inputs.values()):
        return summary.ODD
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
    each = _flops(call, x.shape, w.shape), 4 * (x.numel() + w.numel() + math.prod(shape))
    if hands_back and costs.most_gain(target, *each) <= _HOST_SECONDS:
        return summary.SOONER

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
    unread = _UNREAD.get(tuple(results))
    return _Planned(call, layouts, copied, unread, unwritten, launching.Loaded(program))


def _tidied(x: Tensor) -> Layout:
    """A dense tensor's layout. The stride of an axis of length one may be anything."""
    if x.is_contiguous():
        return Layout.dense(tuple(x.shape), "float32")
    first, *others, channels = dense_strides((x.shape[0], *x.shape[2:], x.shape[1]))
    return Layout(tuple(x.shape), (first, channels, *others), "float32")


_known = RandomCache[_Planned | str]()


def compute(policy: "Policy", operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if flags.convolution_allows_tf32():
        return IN_TF32
    if args[0] is None or internals.tracer():
        return summary.ODD
    inputs, options = _inputs(operator, args), _options(operator, args)
    layouts = [(x.shape, x.stride(), x.dtype, x.get_device()) for x in inputs.values()]
    # Without cuDNN, PyTorch's results have other layouts.
    key = options, policy.hands_back, internals.is_cudnn_enabled(), *layouts
    if (planned := _known.get(key)) is None:
        planned = _known.setdefault(key, _plan(inputs, Call.of(options), policy.hands_back))
    if isinstance(planned, str):
        return planned
    try:
        arrays = _run(planned, inputs)
        if operator is FORWARD:
            return arrays["y"]
        d_bias = args[0].sum((0, *range(2, args[0].ndim))) if planned.call.wanted[2] else None
    except torch.OutOfMemoryError:
        return summary.NO_MEMORY
    return arrays.get("d_x"), arrays.get("d_w"), d_bias


def _run(planned: _Planned, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    call, layouts, copied, unread, unwritten, loaded = planned
    arrays, first = {}, inputs["x"]
    for name, (shape, strides, _) in layouts.items():
        if (x := inputs.get(name)) is None:
            x = internals.empty(first, shape, strides)
        elif (name in copied or x.data_ptr() % VECTOR_BYTES) and name != unread:
            x = internals.empty(first, shape, strides).copy_(x.detach())
        arrays[name] = x
    for name in unwritten:
        if "bias" in inputs:
            arrays[name].movedim(1, -1).copy_(inputs["bias"].detach())
        else:
            arrays[name].zero_()
    if first.is_cuda:
        loaded.run(list(arrays.values()), programs.WORDS)
    else:
        read = {x: y.detach() for x, y in arrays.items() if x != unread}
        flat = {x: y.as_strided((y.numel(),), (1,)).numpy() for x, y in read.items()}
        reference.run(layouts, call.settings, flat)
    return arrays
