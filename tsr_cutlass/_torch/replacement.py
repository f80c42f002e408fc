"""The kernels behind `enable`, which see the whole process's products before PyTorch's own do.

They sit below autograd, autocast and every tracer, and compiled code calls them too. So nothing
above them has to know, and no other operator pays for them.

Their key is BackendSelect, just above the devices' keys. From there a call goes on to PyTorch's
kernel by a redispatch, which releases the GIL. A kernel that has been replaced under its own key
can be called only with the GIL held.
"""

import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, complex64, float32

from ..plan import Plan
from . import flags, hand_back, internals, precision, products

aten = torch.ops.aten

_MADE_OF_OTHERS = {aten.mv.default, aten.mv.out, aten.dot.out}  # whose kernels will see them


class Policy:
    """What becomes of the float32 and complex64 products on one type of device."""

    def __init__(self, plan: Plan, hands_back: bool, device_type: str = "cuda") -> None:
        self.plan, self.key = plan, device_type.upper()
        self.taken = 0  # products that the library has computed
        self._exact = products.at_tau_zero(plan)
        self._least_size = hand_back.LEAST_SIZE if hands_back else 0
        self._chooser = hand_back.chooser_of(plan) if hands_back else None

    def multiply(self, operator: Any, keys: Any, args: Any, options: dict[str, Any]) -> Tensor:
        if plan := self._plan_for(args[-2], args[-1]):
            result = internals.without_gradients(
                products.multiply, plan.run, operator, args, options
            )
            if result is not None:
                self.taken += 1
                return result
        return precision.in_fp32(operator, keys, args, options)

    def _plan_for(self, A: Tensor, B: Tensor) -> Plan | None:
        """None if the product is to be handed back."""
        if A.dtype is float32 and A.numel() * B.numel() >= self._least_size:
            plan, chooser = self.plan, self._chooser
            if plan is not self._exact and internals.insists_on_fp32():
                plan, chooser = self._exact, chooser and hand_back.chooser_of(self._exact)
            if not chooser or not chooser.hands_back(
                A.get_device(), A.shape, B.shape, A.stride(), B.stride()
            ):
                return plan
        return self._exact if precision.is_tf32_forced() else None


_policy: Policy | None = None
_library: torch.library.Library | None = None
_lock = threading.Lock()
_below: dict[int, tuple[Any, str]] = {}  # `below_backend_select` of each key set, which is slow


def _kernel(operator: Any) -> Callable[..., Tensor]:
    redispatch = internals.redispatcher(operator)

    def kernel(keys: Any, *args: Tensor, **options: Any) -> Tensor:
        if (known := _below.get(keys.raw_repr())) is None:
            known = _below[keys.raw_repr()] = internals.below_backend_select(keys)
        (below, key), policy = known, _policy
        if policy and key == policy.key and args[-2].dtype in (float32, complex64):
            return policy.multiply(operator, below, args, options)
        return redispatch(below, *args, **options)

    return internals.never_compiled(kernel)


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for operator in products.FORMS.keys() - _MADE_OF_OTHERS:
        library.impl(operator, _kernel(operator), "BackendSelect", with_keyset=True)
    return library


def in_force() -> Policy | None:
    return _policy


def switch(policy: Policy | None) -> Policy | None:
    """Put a policy in force, or with None PyTorch's own kernels. Returns the one before it.

    cuDNN and Inductor's Triton kernels follow only PyTorch's flags, so a policy holds those off.
    """
    global _policy, _library
    with _lock:
        before = _policy
        if policy and not before:
            _library = _library or _register()
            flags.STRICT.__enter__()
        elif before and not policy:
            flags.STRICT.__exit__()
        _policy = policy
        # A call chooses its keys as it starts, and fails if one of them then loses its kernel. So
        # while other threads exist the kernels stay, and pass every call on.
        if _library and not policy and internals.is_only_thread():
            internals.unregister(_library)
            _library = None
    return before


class Switched:
    """A switch that has been made. As a context manager, it switches back when its block ends."""

    def __init__(self, policy: Policy | None) -> None:
        self._before, self._plan = switch(policy), policy and policy.plan

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        switch(self._before)

    def __repr__(self) -> str:
        return f"<float32 products on GPUs go to {self._plan or 'PyTorch'}>"
