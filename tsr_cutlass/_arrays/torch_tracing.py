"""Keeps `Plan.run` out of PyTorch's tracers and its forward mode.

A plan writes through a pointer. A tracer sees only the result's allocation, so its replay would
return uninitialised memory. This module does not import PyTorch until a tensor has been seen.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CURE = "use tsr_cutlass.torch.matmul or tsr_cutlass.torch.linear"
_NO_GRAPH = f"a tsr_cutlass Plan cannot be part of a compiled graph: {_CURE}"


def breaks_graph(function: _Function) -> _Function:
    """Mark a function as `torch.compiler.disable` does, at no cost to a call.

    torch.compile ends its graph at such a call. With fullgraph=True it raises, and quotes the cure.
    """
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_NO_GRAPH)
    return function


@breaks_graph
def compiling() -> bool:
    """Whether torch.compile would try to compile the functions that the caller calls."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    return frames is not None and bool(frames.get_eval_frame_callback())


@breaks_graph
def uncompiled(function: _Function) -> _Function:
    """The function with torch.compile off, which would rewrite even the NumPy calls in it.

    It takes no tensor, or else torch.compile would trace this call too, and all of `sys.modules`.
    """
    disabled: _Function = sys.modules["torch"].compiler.disable(function)
    return disabled


class Watch:
    """Asks PyTorch what is observing this thread's tensors."""

    def __init__(self) -> None:
        import torch
        from torch.autograd import forward_ad

        self._torch, self._forward_ad = torch, forward_ad
        # These run for every tensor of every call, and have no public forms that are as fast.
        self.jit_tracing = torch._C._is_tracing
        self._dispatch_modes = torch._C._len_torch_dispatch_stack
        self._function_modes = torch._C._len_torch_function_stack
        self._transforming = torch._C._are_functorch_transforms_active

    def may_be_on(self) -> bool:
        """If not, `check` would refuse no tensor on a GPU."""
        return bool(
            self.jit_tracing()
            or self._dispatch_modes()
            or self._function_modes()
            or self._forward_ad._current_level >= 0
        )

    def tracer(self) -> str | None:
        """The name of what is recording this thread's operators, if anything is."""
        torch = self._torch
        if self.jit_tracing() and not self._in_traced_function():
            return "torch.jit.trace"
        # A tracer with pre_dispatch=True shows only in the second count.
        if self._dispatch_modes() or self._function_modes():
            keys = torch._C._TorchDispatchModeKey
            if torch._C._get_dispatch_mode(keys.PROXY) or (
                torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY)
                and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
            ):
                return "make_fx or torch.export"
            if any(map(torch._C._get_dispatch_mode, (keys.FAKE, keys.FUNCTIONAL))):
                return "a fake or functional tensor mode"
        return None

    def check(self, name: str, tensor: Any) -> None:
        """Refuse the argument `name` if PyTorch would have to know what is done with it."""
        if tracer := self.tracer():
            raise TypeError(f"{name} is a tensor under {tracer}, which cannot see a Plan: {_CURE}")
        if self._forward_ad._current_level >= 0 and self._has_tangent(tensor):
            raise ValueError(
                f"{name} has a forward-mode tangent, which a Plan would drop: {_CURE}, or pass "
                f"{name}.detach()"
            )
        if self._transforming() and tensor.is_cpu and self._wraps_new_tensors():
            raise TypeError(f"{name} is a tensor under a torch.func transform: {_CURE}")

    def _in_traced_function(self) -> bool:
        """A trace replays an autograd Function by calling it again. Until that returns, its node
        has no outputs."""
        graph: Any = self._torch._C._get_tracing_state().graph()
        return any(not node.outputsSize() for node in graph.findAllNodes("prim::PythonOp"))

    def _has_tangent(self, tensor: Any) -> bool:
        torch = self._torch
        if torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality):
            return False  # this is an operator's kernel, and the tangent is that operator's affair
        if torch._C._functorch.is_batchedtensor(tensor):
            return False  # it cannot be unpacked, and is refused for having no memory
        return self._forward_ad.unpack_dual(tensor).tangent is not None

    def _wraps_new_tensors(self) -> bool:
        """If so, the result would have no memory to write to."""
        return self._torch._C._functorch.is_functorch_wrapped_tensor(self._torch.empty(0))


watch = functools.cache(Watch)
