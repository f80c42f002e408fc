"""The dispatch mode behind `intercept`.

Products are caught at the dispatcher, below autograd and autocast. There every spelling has become
one of a few operators, calls from C++ are seen too, and the dtype is the one really multiplied.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import checkpoints, flags, internals
from .policy import PRODUCTS, Policy
from .refcounted import Refcounted

aten = torch.ops.aten

# Autograd decomposes these into PRODUCTS. In inference mode they arrive whole.
_COMPOSITES = {
    aten.matmul,
    aten.linalg_matmul,
    aten.linear,
    aten.einsum,
    aten.tensordot,
    aten.inner,
    aten.linalg_multi_dot,
    aten.scaled_dot_product_attention,
    aten._scaled_dot_product_attention_math,
}
# A block changes the results of these too, since it turns off TF32 in cuDNN.
_AFFECTED = {*PRODUCTS, aten.convolution.default, internals.CUDNN_RNN}


def _prepare_process(undo: contextlib.ExitStack) -> None:
    """Turn off TF32, and whatever would hide products from the mode."""
    undo.enter_context(flags.STRICT)
    # torch.compile would give up for good on a function that it met under a mode.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    # torch.nn's Transformer layers would run as one fused operator.
    mha = torch.backends.mha
    undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)


_PROCESS_SETTINGS = Refcounted(_prepare_process)


@contextlib.contextmanager
def intercepting(policy: Policy) -> Iterator[None]:
    process = os.getpid()
    with contextlib.ExitStack() as undo:
        undo.enter_context(_PROCESS_SETTINGS)
        undo.enter_context(_Mode(policy))
        try:
            yield
        finally:
            if os.getpid() != process:  # the fork has ended the block already
                undo.pop_all()


def _leave_inherited_blocks() -> None:
    """A forked child can use neither its parent's GPU nor the locks of its parent's threads."""
    internals.leave_modes(_Mode)
    _PROCESS_SETTINGS.release_all()


os.register_at_fork(after_in_child=_leave_inherited_blocks)


class _Mode(internals.TorchDispatchMode):
    supports_higher_order_operators = True  # torch.cond and its kind run untouched

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._opened_in = internals.running_backward_pass()
        self._outer_checkpoints = set(checkpoints.running())  # these reopen the block themselves

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _AFFECTED:
            if self._is_recomputing_outside_block():
                return func(*internals.as_dispatched(func, args), **kwargs)
            for checkpoint in set(checkpoints.running()) - self._outer_checkpoints:
                checkpoints.bind(checkpoint, intercepting(self._policy))
        if all(kind is Tensor for kind in types):  # a subclass, such as DTensor, has its own rules
            if (operation := PRODUCTS.get(func)) and _are_plain_fp32(*args, kwargs.get("out")):
                if args[0].is_cuda and self._policy.plan.backend == "numpy":
                    raise ValueError(
                        f'backend="numpy" takes host arrays, but a product is on {args[0].device}: '
                        'use backend="auto"'
                    )
                if type(result := self._policy.take(operation, func, args, kwargs)) is not str:
                    return result
            if getattr(func, "overloadpacket", None) in _COMPOSITES and not _any_nested(args):
                with self:
                    if (result := self._decompose(func, args, kwargs)) is not NotImplemented:
                        return result
        return func(*internals.as_dispatched(func, args), **kwargs)

    def _is_recomputing_outside_block(self) -> bool:
        """Whether a checkpoint is recomputing code that first ran outside this block. Code that
        ran inside it is recomputed under a new mode, opened during the current backward pass."""
        is_later_pass = internals.running_backward_pass() != self._opened_in
        return is_later_pass and checkpoints.is_pytorch_recomputing()

    @staticmethod
    def _decompose(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not aten.linear.out:
            return internals.decompose(func, *args, **kwargs)
        # linear.out has no composite kernel that a mode can enter, so this repeats PyTorch's.
        input, weight, out = args[0], args[1], kwargs["out"]
        bias = args[2] if len(args) == 3 else None
        if not _are_plain_fp32(*args, out):
            return NotImplemented
        if bias is not None and input.ndim == 2:
            return torch.addmm(bias, input, weight.t(), out=out)
        torch.matmul(input, weight.t(), out=out)
        return out if bias is None else out.add_(bias)


def _are_plain_fp32(first: Tensor, *others: Tensor | None) -> bool:
    """Whether all are dense float32 tensors, on the CPU or on one GPU."""
    return (first.is_cuda or first.is_cpu) and all(
        x.dtype is torch.float32
        and x.layout is torch.strided
        and x.device == first.device
        and not (x.is_nested or internals.is_named(x))
        for x in (first, *others)
        if x is not None
    )


def _any_nested(args: Any) -> bool:
    """A nested tensor has kernels of its own for the composite operators."""
    return any(isinstance(x, Tensor) and x.is_nested for x in args)
