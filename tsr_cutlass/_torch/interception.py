"""The mode behind `intercept`.

Products are caught at the dispatcher, below autograd and autocast. There every spelling has become
one of a few operators, calls from C++ are seen too, and the dtype is the one really multiplied.
"""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..plan import Plan
from . import checkpoints, flags, internals, products, scoring
from .log import Log

aten = torch.ops.aten

# Autograd takes these apart into the operators above. In inference mode they arrive whole.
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
# A block changes these too, by turning off TF32 in cuDNN.
_CUDNNS = {aten.convolution.default, internals.CUDNN_RNN}


class _ProcessSettings:
    """Turns off TF32, and what would hide products from the mode, while any block is open."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._blocks = 0
        self._undo = contextlib.ExitStack()

    def enter(self) -> None:
        with self.lock:
            if not self._blocks:
                self._undo.enter_context(flags.STRICT)
                # torch.compile would give up for good on a function that it met under a mode.
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
                # torch.nn's Transformer layers would run as one fused operator.
                mha = torch.backends.mha
                self._undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
            self._blocks += 1

    def leave(self) -> None:
        with self.lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()

    def leave_all(self) -> None:
        with self.lock:
            self._blocks = 0
            self._undo.close()


_settings = _ProcessSettings()


@dataclasses.dataclass
class _Block:
    plan: Plan
    derivatives: Plan
    log: Log | None


@contextlib.contextmanager
def intercepting(plan: Plan, derivatives: Plan, log: Log | None) -> Iterator[None]:
    block = _Block(plan, derivatives, log)
    try:
        with _opened(block):
            yield
    finally:
        block.log = None  # a checkpoint may open the block again, but its report is complete


@contextlib.contextmanager
def _opened(block: _Block) -> Iterator[None]:
    process = os.getpid()
    with contextlib.ExitStack() as undo:
        _settings.enter()
        undo.callback(_settings.leave)
        undo.enter_context(_Products(block))
        try:
            yield
        finally:
            if os.getpid() != process:  # the fork has ended the block already
                undo.pop_all()


def _leave_inherited_blocks() -> None:
    """A forked child can use neither its parent's GPU nor the locks of its parent's threads."""
    _settings.lock.release()
    internals.leave_modes(_Products)
    _settings.leave_all()


# Holding the lock keeps a fork from landing in the middle of another thread's change.
os.register_at_fork(
    before=_settings.lock.acquire,
    after_in_parent=_settings.lock.release,
    after_in_child=_leave_inherited_blocks,
)


class _Products(internals.TorchDispatchMode):
    supports_higher_order_operators = True  # torch.cond and its kind run untouched

    def __init__(self, block: _Block) -> None:
        super().__init__()
        self._block = block
        self._opened_in = internals.running_backward_pass()
        self._outer_checkpoints = set(checkpoints.running())  # they will open the block themselves

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in products.FORMS or func in _CUDNNS:
            if self._is_recomputing_for_others():
                return func(*internals.as_dispatched(func, args), **kwargs)
            for checkpoint in set(checkpoints.running()) - self._outer_checkpoints:
                checkpoints.bind(checkpoint, functools.partial(_opened, self._block))
        if all(kind is Tensor for kind in types):  # a subclass, such as DTensor, has its own rules
            if func in products.FORMS:
                result = self._multiply(func, args, kwargs)
                if result is not None:
                    return result
            if getattr(func, "overloadpacket", None) in _COMPOSITES and not _any_nested(args):
                with self:
                    if (result := self._expand(func, args, kwargs)) is not NotImplemented:
                        return result
        return func(*internals.as_dispatched(func, args), **kwargs)

    def _is_recomputing_for_others(self) -> bool:
        """Whether a checkpoint is recomputing what ran outside this block. What ran inside it is
        recomputed under a mode that was opened during this very backward pass."""
        is_later_pass = internals.running_backward_pass() != self._opened_in
        return is_later_pass and checkpoints.is_pytorch_recomputing()

    @staticmethod
    def _expand(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not aten.linear.out:
            return internals.decompose(func, *args, **kwargs)
        # This one has no composite kernel that a mode can enter, so here are its steps.
        input, weight, out = args[0], args[1], kwargs["out"]
        bias = args[2] if len(args) == 3 else None
        if not _are_plain_fp32(*args, out):
            return NotImplemented
        if bias is not None and input.ndim == 2:
            return torch.addmm(bias, input, weight.t(), out=out)
        torch.matmul(input, weight.t(), out=out)
        return out if bias is None else out.add_(bias)

    def _multiply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        A = args[-2]
        if not _are_plain_fp32(*args, kwargs.get("out")):
            return None
        if A.is_cuda and self._block.plan.backend == "numpy":
            raise ValueError(
                f'backend="numpy" takes host arrays, but a product is on {A.device}: use '
                'backend="auto"'
            )
        return products.multiply(self._run, func, args, kwargs)

    def _run(self, A: Tensor, B: Tensor, C: Tensor | None, **options: Any) -> Tensor:
        plan, log = self._block.plan, self._block.log
        if internals.insists_on_fp32():
            plan = products.at_tau_zero(plan)
        elif plan.atol and _may_be_derivative():
            plan = self._block.derivatives
        if log is None:
            with torch.no_grad():
                return plan.run(A, B, C, **options)
        needs_gradient = any(x is not None and x.requires_grad for x in (A, B, C))
        place = log._place(needs_gradient and torch.is_grad_enabled())
        with torch.no_grad():
            scores = scoring.scores(plan, A, B, C, options["alpha"], options["beta"])
            result, report = plan.run_with_report(A, B, C, **options)
        log._add(place, report, scores, A.shape[-1])
        return result


def _may_be_derivative() -> bool:
    """Whether the product at hand may be a gradient or a tangent, to which atol does not apply."""
    if internals.in_forward_mode():  # below autograd, a tangent looks like any other product
        return True
    return internals.running_node() is not None and not _recomputing()


def _recomputing() -> bool:
    """Whether the backward pass is running a piece of the forward pass again.

    Grad mode alone cannot tell, since create_graph=True turns it on for gradients too. Checkpoints
    other than PyTorch's are known by their calling a module with it on.
    """
    records = torch.is_grad_enabled()
    return any(
        internals.is_checkpoint(frame)
        or (records and internals.module_called_in(frame) is not None)
        for frame in internals.frames()
    )


def _are_plain_fp32(first: Tensor, *others: Tensor | None) -> bool:
    """Whether all are dense, and on the CPU or on one GPU."""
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
