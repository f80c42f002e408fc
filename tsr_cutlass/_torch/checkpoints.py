"""Makes a checkpoint recompute its function as the forward pass computed it.

The recomputation runs wherever `backward` is called, which may be outside the `intercept` block of
the forward pass. So each checkpoint that starts inside a block is told to open that block again.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import internals

Block = Callable[[], contextlib.AbstractContextManager[None]]

_bound: weakref.WeakSet[Any] = weakref.WeakSet()


def running() -> Iterator[Any]:
    """The checkpoints whose forward pass this thread is in.

    Any autograd Function may be one: training frameworks write their own, as PyTorch's reentrant
    checkpoint is written.
    """
    yield from internals.checkpoint_frames()
    yield from internals.function_contexts()


def bind(checkpoint: Any, block: Block) -> None:
    """Have the checkpoint recompute inside `block()`. The first block that asks is the innermost,
    and it keeps the checkpoint."""
    if checkpoint not in _bound:
        _bound.add(checkpoint)
        internals.wrap_recomputation(checkpoint, lambda function: _inside(block, function))


def _inside(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    def recompute(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    return recompute


def is_pytorch_recomputing() -> bool:
    """Whether `torch.utils.checkpoint` is running its function again, in a backward pass."""
    return internals.running_node() is not None and any(
        map(internals.is_checkpoint, internals.frames())
    )
