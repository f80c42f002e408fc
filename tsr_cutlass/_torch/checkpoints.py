"""Makes a checkpoint recompute its function as the forward pass computed it.

The recomputation runs wherever `backward` is called, which may be outside the `intercept` block of
the forward pass. So each checkpoint that starts inside a block is told to open that block again.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import checkpoint_internals, internals

_bound: weakref.WeakSet[Any] = weakref.WeakSet()


def running() -> Iterator[Any]:
    """The checkpoints whose forward pass this thread is in.

    Every autograd Function counts: PyTorch's reentrant checkpoint is one, and so are those that
    training frameworks write.
    """
    yield from checkpoint_internals.checkpoint_frames()
    yield from checkpoint_internals.function_contexts()


def bind(checkpoint: Any, block: Callable[[Any], Any]) -> None:
    """Decorate the recomputation with `block`. The innermost block asks first, and wins."""
    if checkpoint not in _bound:
        _bound.add(checkpoint)
        checkpoint_internals.wrap_recomputation(checkpoint, block)


def is_pytorch_recomputing() -> bool:
    """Whether `torch.utils.checkpoint` is running its function again, in a backward pass."""
    return internals.running_node() is not None and any(
        map(internals.is_checkpoint, internals.frames())
    )


def is_recomputing() -> bool:
    """Whether the backward pass is running a piece of the forward pass again.

    Grad mode alone cannot tell, since create_graph=True turns it on for gradients too. A checkpoint
    other than PyTorch's is recognised by its calling a module in grad mode.
    """
    in_grad_mode = torch.is_grad_enabled()
    return any(
        internals.is_checkpoint(frame)
        or (in_grad_mode and internals.module_called_in(frame) is not None)
        for frame in internals.frames()
    )
