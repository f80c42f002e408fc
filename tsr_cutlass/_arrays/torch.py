"""PyTorch tensors, on the host or a GPU.

A plan writes through a pointer. A tracer sees only the result's allocation, so its replay would
return uninitialised memory. So tensors are refused under PyTorch's tracers and its forward mode.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch._C._functorch import is_batchedtensor, is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from .._runtime import dtypes
from .._runtime.layout import HOST, Layout, Shape, dense_strides
from .base import Framework, Glance, Launched, View
from .torch_tracing import CURE

_TYPES = {name: getattr(torch, name) for name in dtypes.SIZES}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_REAL_NAMES = {dtype: name for dtype, name in _NAMES.items() if not dtype.is_complex}
_BYTE = torch.int8
_PAST_ANY_OFFSET = 1 << 44  # bytes
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))

# The public forms of these each take microseconds longer.
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)  # a CPU build lacks these two
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# It allocates on PyTorch's current device, which does not always follow the driver's.
_empty_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_jit_tracing, _transforming = torch._C._is_tracing, torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_record = tuple.__new__  # makes a NamedTuple with no Python frame


def tracer() -> str | None:
    """The name of what is recording this thread's operators, if anything is."""
    if _jit_tracing() and not _in_traced_function():
        return "torch.jit.trace"
    # A tracer with pre_dispatch=True shows only in the second count.
    if _dispatch_modes() or _function_modes():
        keys = torch._C._TorchDispatchModeKey
        if torch._C._get_dispatch_mode(keys.PROXY) or (
            torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY)
            and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
        ):
            return "make_fx or torch.export"
        if any(map(torch._C._get_dispatch_mode, (keys.FAKE, keys.FUNCTIONAL))):
            return "a fake or functional tensor mode"
    return None


def _in_traced_function() -> bool:
    """A trace replays an autograd Function by calling it again. Until that returns, its node has
    no outputs."""
    graph: Any = torch._C._get_tracing_state().graph()
    return any(not node.outputsSize() for node in graph.findAllNodes("prim::PythonOp"))


def _has_tangent(tensor: Any) -> bool:
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality):
        return False  # this is an operator's kernel, and the tangent is that operator's affair
    if is_batchedtensor(tensor):
        return False  # it cannot be unpacked, and is refused for having no memory
    return forward_ad.unpack_dual(tensor).tangent is not None


def _check_untraced(name: str, tensor: Any) -> None:
    """Refuse the argument `name` if PyTorch would have to know what is done with it."""
    if recorder := tracer():
        raise TypeError(f"{name} is a tensor under {recorder}, which cannot see a Plan: {CURE}")
    if forward_ad._current_level >= 0 and _has_tangent(tensor):
        raise ValueError(
            f"{name} has a forward-mode tangent, which a Plan would drop: {CURE}, or pass "
            f"{name}.detach()"
        )
    # A transform that wraps new tensors would leave the result no memory to write to.
    if _transforming() and tensor.is_cpu and is_functorch_wrapped_tensor(torch.empty(0)):
        raise TypeError(f"{name} is a tensor under a torch.func transform: {CURE}")


def _unreadable(name: str) -> TypeError:
    return TypeError(
        f"{name} has no dense memory of its own: pass a plain tensor, or for DTensor, vmap and "
        "torch.compile use tsr_cutlass.torch.matmul"
    )


def _in_stream(device: int, stream: int | None) -> Any:
    """A context in which PyTorch's current stream is that one, if there is one."""
    if stream is None or device == HOST or stream == _current_stream(device):
        return torch.cuda.stream(None)
    own = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
    return torch.cuda.stream(own)


@functools.lru_cache(maxsize=16)
def _is_own_capture(capture: int, device: int, stream: int) -> bool:
    """In a capture that PyTorch began, its allocator serves from a pool that the graph owns."""
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        return allocator == "cudaMallocAsync"  # whose allocations join any graph
    with _in_stream(device, stream):
        address = torch.empty(1, device=f"cuda:{device}").data_ptr()
    return any(
        0 <= address - segment["address"] < segment["total_size"]
        and any(segment["segment_pool_id"])
        for segment in torch.cuda.memory_snapshot()
    )


class PyTorch(Framework):
    def view(self, name: str, array: Any, stream: int | None) -> View:
        _check_untraced(name, array)
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} needs a gradient, which this call does not record: pass {name}.detach(), "
                "or use tsr_cutlass.torch.matmul for a product"
            )
        if array.layout is not torch.strided or not (array.is_cuda or array.is_cpu):
            raise TypeError(
                f"{name} is a {array.layout} tensor on {array.device}: pass a dense tensor on the "
                "CPU or a CUDA device"
            )
        x = array
        if x.is_conj() or x.is_neg():  # the memory does not hold the values
            with _in_stream(x.get_device(), stream):
                x = x.resolve_conj().resolve_neg()
        dtype = _NAMES.get(x.dtype) or dtypes.name_of(x.dtype)
        try:
            layout, pointer = _record(Layout, (tuple(x.shape), x.stride(), dtype)), x.data_ptr()
        except RuntimeError as error:
            raise _unreadable(name) from error
        if _jit_tracing():  # which gives sizes as tensors
            layout = layout._replace(shape=tuple(map(int, layout.shape)))
        if pointer == x.storage_offset() * x.itemsize and x.numel():  # its storage is null
            raise _unreadable(name)
        return _record(View, (pointer, x.get_device(), layout, x, x is array))

    def glance(self, arrays: Iterable[Any]) -> Glance | None:
        is_traced = _jit_tracing() or _dispatch_modes() or _function_modes()
        if is_traced or forward_ad._current_level >= 0:
            return None  # `view` may refuse the tensors
        device, layouts, addresses = None, list[Any](), []
        try:
            for x in arrays:
                if type(x) in _PLAIN:
                    if not x.is_cuda or x.is_neg():
                        return None
                    if x.requires_grad and torch.is_grad_enabled():
                        return None
                    pointer, own_device = x.data_ptr(), x.get_device()
                    if pointer < _PAST_ANY_OFFSET and pointer <= x.storage_offset() * x.itemsize:
                        return None  # its storage may be null
                    layouts += x.shape, x.stride(), _REAL_NAMES[x.dtype]
                elif type(x) is View:
                    pointer, own_device, layout, _, _ = x
                    layouts += layout
                else:
                    return None
                if device is None:
                    device = _current_device()
                if own_device != device:
                    return None
                addresses.append(pointer)
        except (KeyError, RuntimeError):  # it may be conjugated, or has no dense memory
            return None
        assert device is not None
        return device, _current_stream(device), layouts, addresses

    def allocate(
        self, results: Iterable[Layout], workspace_bytes: int, addresses: list[int]
    ) -> list[Any] | None:
        made = []
        try:
            for shape, strides, dtype in results:
                made.append(result := _empty_cuda(shape, strides, _TYPES[dtype]))
                addresses.append(result.data_ptr())
            workspace = _empty_cuda((workspace_bytes,), (1,), _BYTE) if workspace_bytes else None
        except torch.OutOfMemoryError:
            return None
        made.append(workspace)
        addresses.append(0 if workspace is None else workspace.data_ptr())
        return made

    def to_numpy(self, name: str, array: Any) -> np.ndarray:
        self.view(name, x := array.detach(), None)  # which refuses what has no values to read
        dtypes.require_supported(name, dtype := dtypes.name_of(x.dtype))
        return np.asarray((x.float() if dtype in dtypes.NARROW else x).numpy(force=True))

    def pools_for_capture(self, capture: int, like: View, stream: int) -> bool:
        return _is_own_capture(capture, like.device, stream)

    def settle(self, view: View, launched: Launched) -> None:
        stream, storage = launched.given, view.owner.untyped_storage()
        # The allocator uses a recorded stream when the tensor is freed, and by then any but
        # PyTorch's own may have been destroyed. It never sees borrowed memory, such as DLPack's,
        # which is the kind that cannot be resized.
        is_external = isinstance(stream, torch.cuda.ExternalStream)
        if isinstance(stream, torch.cuda.Stream) and not is_external and storage.resizable():
            view.owner.record_stream(stream)
        elif stream is not None or launched.stream != _current_stream(view.device):
            from .._runtime import lifetimes

            lifetimes.hold(storage, launched.stream)

    def current_stream(self, device: int) -> int:
        return _current_stream(device)

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        try:
            if like.device == HOST:
                array = torch.empty(shape, dtype=_TYPES[dtype], device="cpu")
            elif stream is not None and stream != _current_stream(like.device):
                # The pool reuses a block in its stream's order.
                with _in_stream(like.device, stream):
                    return self.empty(shape, dtype, like, None)
            elif _current_device() == like.device:
                array = _empty_cuda(shape, dense_strides(shape), _TYPES[dtype])
            else:
                array = torch.empty(shape, dtype=_TYPES[dtype], device=f"cuda:{like.device}")
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        return array, array.data_ptr()

    def overwritten(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)  # which skips an inference tensor


FRAMEWORK = PyTorch()
