"""Private PyTorch APIs that `tsr_cutlass.torch` uses. Check these against each new release.

A `Plan` must not import this module, so the few that a plan needs are in `_arrays/`. Those that
find and wrap checkpoints are in checkpoint_internals.py.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.utils import RegistrationHandle
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from .._arrays.torch import _empty_cuda
from .._arrays.torch import tracer as tracer

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")

# Kernels

ADDMM_ACTIVATION = torch.ops.aten._addmm_activation  # in the fused path of Transformer layers
CUDNN_RNN = torch.ops.aten._cudnn_rnn.default
_set_grad_enabled = torch._C._set_grad_enabled


def activate(x: Tensor, use_gelu: bool) -> None:
    """Apply ADDMM_ACTIVATION's activation in place. On a GPU, its GELU is approximate."""
    if use_gelu:
        torch.ops.aten.gelu_(x, approximate="tanh" if x.is_cuda else "none")
    else:
        x.relu_()


_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


def below_backend_select(keys: Any) -> tuple[Any, str]:
    """The keys to redispatch with, and the name of the one whose kernel will run."""
    below = keys & _BELOW_BACKEND_SELECT
    return below, below.remove(torch.DispatchKey.PythonDispatcher).highestPriorityTypeId().name


def redispatcher(operator: Any) -> Callable[..., Tensor]:
    """`operator.redispatch`, without its Python frame."""
    return operator._handle.redispatch_boxed


def on_device(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Call PyTorch's own kernel for the first argument's device, past any of ours."""
    key = torch.DispatchKey.CUDA if args[0].is_cuda else torch.DispatchKey.CPU
    return redispatcher(operator)(torch.DispatchKeySet(key), *args, **kwargs)


def unregister(library: torch.library.Library) -> None:
    """Remove the library's kernels now, rather than when it is garbage collected."""
    library._destroy()


def when_unregistered(library: torch.library.Library, function: Callable[[], None]) -> None:
    """Have it called then, or as Python exits."""
    library._registration_handles.append(RegistrationHandle(function))


def name_and_overload(operator: Any) -> tuple[str, str]:
    return operator._schema.name, operator._schema.overload_name


def is_only_thread() -> bool:
    """Unlike `threading.active_count`, this sees threads that were started outside Python."""
    return len(sys._current_frames()) == 1


def never_compiled(function: _Function) -> _Function:
    """Hide a function and its callees from torch.compile, which would trace them after a graph
    break. `torch.compiler.disable` adds microseconds to each call, and this adds none."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def without_gradients(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call it as under `torch.no_grad`, which takes ten times as long."""
    if not torch.is_grad_enabled():
        return function(*args)
    _set_grad_enabled(False)
    try:
        return function(*args)
    finally:
        _set_grad_enabled(True)


# Autograd stands in for zeros with a tensor that has no memory. The dispatcher fills it in for most
# operators, but not for `dot`.
is_lazy_zero = Tensor._is_zerotensor
check_info = torch._linalg_check_errors  # raises for LAPACK's info, and so waits for the GPU


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """For a kernel that calls other operators, which autograd and autocast must not see."""
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def are_plain(first: Tensor, *others: Tensor) -> bool:
    """Whether they share a type and a device, and have memory that no tracer is watching."""
    dtype, device = first.dtype, first.get_device()
    for x in first, *others:
        if x.dtype is not dtype or x.get_device() != device or is_named(x) or is_lazy_zero(x):
            return False
    return not tracer()


def overlaps_itself(x: Tensor) -> bool:
    return torch._debug_has_internal_overlap(x) == 1


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """`like.new_empty_strided`, without the dispatcher where that can be avoided."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return _empty_cuda(shape, strides, like.dtype)
    return like.new_empty_strided(shape, strides)


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_in_use(device: int) -> bool:
    """Whether this process has a context on that GPU."""
    return torch._C._cuda_hasPrimaryContext(device)  # type: ignore[attr-defined]


# Attention

EFFICIENT_ATTENTION = (
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention_backward.default,
)
MULTI_HEAD_ATTENTION = torch.ops.aten._native_multi_head_attention.default
unfused_attention = torch.ops.aten._scaled_dot_product_attention_math  # gives the weights too
ORDINARY_TYPES = (
    Tensor,
    torch.nn.Parameter,
    FakeTensor,
    FunctionalTensor,
)  # tracers use the last two


def attention_dropout_draws(like: Tensor, dropout: float, seed: int, offset: int) -> Tensor:
    """The uniform numbers that the efficient attention compares with `dropout`."""
    signed = ctypes.c_int64(seed).value
    return torch._fill_mem_eff_dropout_mask_(like.new_empty(like.shape), dropout, signed, offset)


def is_batched(x: Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(x) or functorch.is_legacy_batchedtensor(x)


def is_in_compiler() -> bool:
    """Whether torch.compile is what is tracing."""
    return torch._guards.CompileContext.try_get() is not None


def forget_kernels(operator: Any) -> None:
    """Tracers remember which of an operator's keys has a kernel."""
    operator._dispatch_cache.clear()


# Convolution

is_cudnn_enabled = torch._C._get_cudnn_enabled  # as `torch.backends.cudnn.enabled`, but quicker


def convolution_format(
    x: Tensor, w: Tensor, bias: Tensor | None, call: Any
) -> torch.memory_format | None:
    """The layout of PyTorch's results. None if it refuses these arguments."""
    try:
        arguments = *call.settings, call.output_padding, call.groups
        backend = torch._C._select_conv_backend(x, w, bias, *arguments, None)
    except RuntimeError:
        return None
    if x.ndim == 3:
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    return torch._C._conv_determine_backend_memory_format(x, w, backend)


# TF32

# These are the `fp32_precision` attributes of `torch.backends`, by backend and operation.
fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter
# And these the `allow_tf32` attributes, which `disable_global_flags` can lock.
OLD_CUBLAS_FLAG = torch._C._get_cublas_allow_tf32, torch._C._set_cublas_allow_tf32
OLD_CUDNN_FLAG = torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32


def prefers_cublaslt() -> bool:
    return torch._C._get_blas_preferred_backend() == torch._C._BlasBackend.Cublaslt


# `at::NoTF32Guard` keeps one thread's cuBLAS calls out of TF32, and has no Python binding. Its one
# member is a bool, which says whether it is the thread's outermost guard.
_LIBTORCH = ctypes.PyDLL(torch._C.__file__)
_construct_guard = _LIBTORCH["_ZN2at11NoTF32GuardC1Ev"]
_destroy_guard = _LIBTORCH["_ZN2at11NoTF32GuardD1Ev"]
_construct_guard.restype = _destroy_guard.restype = None
_Guard = ctypes.c_bool * 64  # with room for members that a later release may add


def without_tf32(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call it under a NoTF32Guard."""
    guard = _Guard()
    try:
        _construct_guard(guard)
        return function(*args, **kwargs)
    finally:
        _destroy_guard(guard)


def insists_on_fp32() -> bool:
    """Whether this thread holds a NoTF32Guard, as PyTorch does where TF32 would spoil a result."""
    guard = _Guard()
    try:
        _construct_guard(guard)
        return not guard[0]
    finally:
        _destroy_guard(guard)


# Autograd kernels

# `torch.func` calls an operator's autograd kernel once for each transform. The public Function
# would try to handle all the transforms itself, which it cannot do from inside the dispatcher.
KernelFunction: Any = _SingleLevelFunction


def apply_in_kernel(function: Any, *args: Any) -> Tensor:
    """Apply a KernelFunction. Its `forward` takes, last, a function that calls the next kernel."""
    if not torch._C._are_functorch_transforms_active():
        return function.apply(*args, below_autograd)
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below_this_transform(*call: Any) -> Tensor:
        # `apply` turns both modes off, but the outer transforms have yet to see the call.
        with torch.set_grad_enabled(backward_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
            return below_autograd(*call)

    with enable_single_level_autograd_function():
        return function.apply(*args, below_this_transform)


def below_autograd(operator: Any, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args)


_is_special = torch._C._dispatch_isTensorSubclassLike  # or any tensor, under a dispatch mode
_has_torch_function = torch.overrides.has_torch_function_variadic
_is_tracing, is_transforming = torch._C._is_tracing, torch._C._are_functorch_transforms_active


def is_unobserved(A: Tensor, B: Tensor | None, C: Tensor | None) -> bool:
    """Whether nothing but reverse-mode autograd would see an operator's call on these tensors."""
    return not (
        _has_torch_function(A, B, C)
        or (_is_special(A) or is_lazy_zero(A))
        or (B is not None and (_is_special(B) or is_lazy_zero(B)))
        or (C is not None and (_is_special(C) or is_lazy_zero(C)))
        or _is_tracing()
        or is_transforming()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def tracking_tangents() -> contextlib.AbstractContextManager[None]:
    """Turn forward mode on inside a Function's `jvp`, or an outer `jvp` would see a constant."""
    return forward_ad._set_fwd_grad_enabled(True)


def in_forward_mode() -> bool:
    """Whether a dual level is open, as it is in `torch.func.jvp`. Levels are process-wide."""
    return forward_ad._current_level >= 0


def called_by_inductor() -> bool:
    """Whether a graph that Inductor has compiled is running."""
    runner = os.path.join("torch", "_inductor", "output_code.py")
    return any(frame.f_code.co_filename.endswith(runner) for frame in frames())


# Dispatch modes

_HAS_NAMES = hasattr(Tensor, "names")
_WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a composite's C++ kernel. `decompose` prefers a Python one, whose errors differ."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not operator.has_kernel_for_dispatch_key(key):
        return NotImplemented
    return operator._op_dk(key, *args, **kwargs)


def as_dispatched(operator: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A mode's arguments, converted so that they can be passed to the operator again.

    A mode is shown a tensor that wraps a Python number as that number, which only arithmetic
    operators accept. torch.jit.trace calls others on such constants.
    """
    for i in _tensor_positions(operator):
        if i < len(args) and (dtype := _WRAPPED.get(type(args[i]))):
            args = *args[:i], torch.tensor(args[i], dtype=dtype, device="cpu"), *args[i + 1 :]
    return args


@functools.cache
def _tensor_positions(operator: Any) -> list[int]:
    """The positions at which the operator requires a tensor, and would refuse a number."""
    if not isinstance(operator, torch._ops.OpOverload):
        return []
    name = operator.overloadpacket.__name__
    if operator.namespace == "aten" and torch._C._should_allow_numbers_as_tensors(name):
        return []
    arguments = enumerate(operator._schema.arguments)
    return [i for i, x in arguments if isinstance(x.type, torch.TensorType)]


def leave_modes(kind: type[TorchDispatchMode]) -> None:
    """End this thread's modes of one kind, wherever they are in its stack."""
    others = []
    while any(isinstance(x, kind) for x in _python_dispatch._get_current_dispatch_mode_stack()):
        mode: Any = _python_dispatch._get_current_dispatch_mode()
        if isinstance(mode, kind):
            mode.__exit__(None, None, None)
        else:
            others.append(_python_dispatch._pop_mode())
    for mode in reversed(others):
        _python_dispatch._push_mode(mode)


def is_named(x: Tensor) -> bool:
    """Whether it has named dimensions, in a release that has those."""
    return _HAS_NAMES and any(x.names)  # type: ignore[attr-defined]


# The backward pass

running_node = torch._C._current_autograd_node  # whose gradient this thread is computing, or None
running_backward_pass = torch._C._current_graph_task_id  # its number, or -1


def number_of(node: Any) -> int:
    return node._sequence_nr()


def number_of_newest_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def frames() -> Iterator[FrameType]:
    """The callers, innermost first, as far as the start of the innermost backward pass."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back


def module_called_in(frame: FrameType) -> torch.nn.Module | None:
    return frame.f_locals["self"] if frame.f_code is torch.nn.Module._call_impl.__code__ else None


def is_checkpoint(frame: FrameType) -> bool:
    return frame.f_code.co_filename == torch.utils.checkpoint.__file__
