"""The kernels behind `enable`, which see the whole process's calls before PyTorch's kernels do.

They sit below autograd, autocast and every tracer, and compiled code calls them too. So those
layers need no changes, and other operators are not slowed.

They are registered under BackendSelect, the key just above the devices'. From there a call reaches
PyTorch's kernel by a redispatch, which releases the GIL. If they replaced the CUDA kernels, the
originals could be called only with the GIL held.
"""

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import complex64, float32
from torch.compiler import config as compiler_config

from . import flags, internals, shortcut
from .attention_rewrites import REWRITES, SDPA
from .policy import OPERATIONS, Policy
from .summary import Summary, summarize

aten = torch.ops.aten

_COMPOSITES = {aten.mv.default, aten.mv.out, aten.dot.out}  # these call addmv or dot

# torch.compile's caches must not mix graphs whose attention was rewritten with others.
_CACHE_TAG = "+tsr_cutlass"

_policy: Policy | None = None
_library: torch.library.Library | None = None
_lock = threading.Lock()
_below: dict[int, tuple[Any, str]] = {}  # caches `below_backend_select`, which is slow


def _kernel(operator: Any, native: shortcut.Shortcut | None) -> Callable[..., Any]:
    operation, redispatch = OPERATIONS[operator], internals.redispatcher(operator)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if (known := _below.get(keys.raw_repr())) is None:
            known = _below[keys.raw_repr()] = internals.below_backend_select(keys)
        (below, key), policy = known, _policy
        if policy and key == policy.dispatch_key:
            if type(result := policy.take(operation, operator, args, kwargs)) is not str:
                return result
            if native:
                native.remember(policy, result)
            if args[operation.typed].dtype in (float32, complex64):
                return operation.redispatch(operator, below, args, kwargs)
        return redispatch(below, *args, **kwargs)

    return internals.never_compiled(kernel)


def _rewriting(operator: Any, below_autograd: bool) -> Callable[..., Any]:
    rewrite, redispatch = REWRITES[operator], internals.redispatcher(operator)

    def unchanged(keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if below_autograd:
            return redispatch(internals.below_backend_select(keys)[0], *args, **kwargs)
        return internals.decompose(operator, *args, **kwargs)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        policy = _policy
        if not (policy and args[0].is_cuda and policy.dispatch_key == "CUDA"):
            return unchanged(keys, args, kwargs)
        result = rewrite(policy, *args, **kwargs)
        if type(result) is str:
            if not internals.tracer():
                policy.count("attention", result, 1, 0)  # its products count the arithmetic
        elif result is not None:
            return result
        if operator is SDPA:  # so that any products in it run at tau=0
            return internals.without_tf32(unchanged, keys, args, kwargs)
        return unchanged(keys, args, kwargs)

    return internals.never_compiled(kernel)


def _register(native: shortcut.Shortcut | None) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    operators = OPERATIONS.keys() - _COMPOSITES
    for operator in operators:
        kernel = _kernel(operator, native if operator in shortcut.OPERATORS else None)
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    for operator in REWRITES:
        library.impl(operator, _rewriting(operator, True), "BackendSelect", with_keyset=True)
    # Autograd decomposes this operator, so it comes down to BackendSelect only in inference mode.
    library.impl(SDPA, _rewriting(SDPA, False), "AutogradCUDA", with_keyset=True)
    internals.forget_kernels(SDPA)
    if native:
        native.cover(library, operators)
    return library


def in_force() -> Policy | None:
    return _policy


def summary_of(*policies: Policy | None) -> Summary:
    """It takes no lock, so that a signal handler or a forked child may call it."""
    if (policy := _policy) and (native := shortcut.load()):
        native.move_counts(policy)
    return summarize(*(x.counts for x in policies if x))


def switch(policy: Policy | None) -> Policy | None:
    """Install a policy, or None for PyTorch's own kernels. Returns the previous policy.

    cuDNN and Inductor's Triton kernels follow only PyTorch's flags, so a policy turns TF32 off.
    """
    global _policy, _library
    native = shortcut.load() if policy or _library else None  # first, since it may take long
    with _lock:
        before = _policy
        if policy and not before:
            _library = _library or _register(native)
            flags.STRICT.__enter__()
        elif before and not policy:
            flags.STRICT.__exit__()
        _policy = policy
        if native:
            native.follow(policy)
            if before:
                native.move_counts(before)
        tag = compiler_config.cache_key_tag.removesuffix(_CACHE_TAG)
        compiler_config.cache_key_tag = tag + _CACHE_TAG if policy else tag
        # A call in flight fails if one of its keys loses its kernel. So while other threads exist,
        # the kernels stay registered and redispatch every call.
        if _library and not policy and internals.is_only_thread():
            internals.unregister(_library)
            internals.forget_kernels(SDPA)
            _library = None
    return before


class Switched:
    """Installs a policy at once. In a `with` statement, it restores the previous one on exit."""

    def __init__(self, policy: Policy | None) -> None:
        self._before, self._policy = switch(policy), policy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        switch(self._before)

    def summary(self) -> Summary:
        """The calls so far under these settings, by kind. It does not wait for the GPU."""
        return summary_of(self._policy)

    def __repr__(self) -> str:
        plan = self._policy and self._policy.plan
        return f"<float32 products on GPUs go to {plan or 'PyTorch'}>"
