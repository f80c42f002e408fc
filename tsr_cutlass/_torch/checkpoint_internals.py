"""Finds the running checkpoints and wraps their recomputation, through PyTorch's private APIs.

Like internals.py, check it against each new release.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction

from .internals import frames, running_node

_CheckpointFrame = torch.utils.checkpoint._CheckpointFrame


def checkpoint_frames() -> list[Any]:
    """The state of each non-reentrant checkpoint that is in its forward pass.

    Each has pushed a pair of saved-tensor hooks, and only the top of that stack can be read.
    """
    autograd: Any = torch._C._autograd
    stack = []
    try:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.append(hooks)
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)
    packs = (x for x, _ in stack if getattr(x, "__module__", None) == _CheckpointFrame.__module__)
    held = (cell.cell_contents for pack in packs for cell in pack.__closure__ or ())
    return [x for x in held if isinstance(x, _CheckpointFrame)]


@functools.lru_cache(1)
def _forwards(newest: object) -> dict[int, CodeType]:
    """The code of every autograd Function's `forward`, by its id.

    Each Function makes a backward class. `newest` is the last of those, so that a new Function
    renews the cache. Newer releases have `apply` in C++, so a frame's caller cannot be used.
    """
    kinds: list[Any] = BackwardCFunction.__subclasses__()
    forwards = [x._forward_cls.forward for x in kinds if hasattr(x, "_forward_cls")]
    forwards += [getattr(inspect.unwrap(x), "func", inspect.unwrap(x)) for x in forwards]
    return {id(x.__code__): x.__code__ for x in forwards if hasattr(x, "__code__")}


def function_contexts() -> Iterator[Any]:
    """The `ctx` of each autograd Function whose `forward` is running."""
    kinds: list[Any] = BackwardCFunction.__subclasses__()
    forwards = _forwards(kinds[-1])
    for frame in frames():
        if id(frame.f_code) in forwards:
            names, rest, _, values = inspect.getargvalues(frame)
            # A decorator takes it among its *args, and may wrap `backward` too.
            arguments = [values.get(names[0])] if names else values.get(rest or "", ())
            contexts = (x for x in arguments[:1] if isinstance(x, BackwardCFunction))
            yield from (x for x in contexts if x is not running_node())


def wrap_recomputation(checkpoint: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap what reruns the forward pass: a frame's `recompute_fn`, or a Function's `backward`."""
    if isinstance(checkpoint, _CheckpointFrame):
        checkpoint.recompute_fn = wrap(checkpoint.recompute_fn)
        return
    context = weakref.ref(checkpoint)  # a cycle would keep its saved tensors alive
    for name in "apply", "apply_boxed":  # the engine calls one of these
        if method := getattr(type(checkpoint), name, None):
            setattr(checkpoint, name, wrap(lambda *args, call=method: call(context(), *args)))
