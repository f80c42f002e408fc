"""Keeps `Plan.run` out of torch.compile, without importing PyTorch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

CURE = "use tsr_cutlass.torch.matmul or tsr_cutlass.torch.linear"
_NO_GRAPH = f"a tsr_cutlass Plan cannot be part of a compiled graph: {CURE}"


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
