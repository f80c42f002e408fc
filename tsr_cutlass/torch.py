"""PyTorch operators with autograd, and ways into unmodified programs."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from ._gemm.options import FP16_TAU, tolerance
from ._torch import autograd, comparison, fusion, interception, operators, replacement
from ._torch.comparison import Comparison, Run
from ._torch.log import Log, Tally
from ._torch.policy import Policy
from ._torch.summary import Count, Summary
from .plan import Plan, _cached_plan

__all__ = [
    "Comparison",
    "Count",
    "Log",
    "Run",
    "Summary",
    "Tally",
    "compare",
    "disable",
    "enable",
    "intercept",
    "linear",
    "matmul",
]


def enable(
    tau: float = 0.0, *, atol: float = 0.0, recovery: str = "auto", hand_back: bool = True
) -> replacement.Switched:
    """Send the process's FP32 products, attention, convolutions and solves through the library.

    It applies on GPUs, until `disable` or the next `enable`. In a `with` statement, it holds for
    the block. The `summary()` of what it returns says which calls it took, and why not the others.
    It turns off PyTorch's TF32 flags, which makes convolutions and RNNs slower and more
    accurate. To undo that, set `torch.backends.cudnn.allow_tf32 = True` afterwards.

    tau, atol, recovery: as for `Plan`. They apply to every product, gradients included. All
        other operations have FP32's accuracy at any tau.
    hand_back: leave to PyTorch, in true FP32, the calls that it would finish sooner.
    """
    plan = _plan(tau, atol, recovery)
    _check_flag("hand_back", hand_back)
    # Asking whether there is a GPU would start CUDA before the program has chosen its devices.
    if not torch.backends.cuda.is_built():
        message = "no GPU (this PyTorch is built without CUDA), so enable changes nothing"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return replacement.Switched(None)
    return replacement.Switched(Policy(plan, hand_back))


def disable() -> None:
    """Give PyTorch its own kernels and its TF32 flags back. It undoes any `enable`."""
    replacement.switch(None)


def compare(
    function: Callable[[], Any],
    taus: Iterable[float] = (FP16_TAU, 1e-5, 0.0),
    *,
    atol: float = 0.0,
    recovery: str = "auto",
    hand_back: bool = True,
    quiet: bool = False,
) -> Comparison:
    """Run `function()` under FP32, TF32 and `enable` at each tau, from the same random state.

    Prints each one's time, and its output's distance from that of a run whose products are summed
    in FP64. Each runs twice, so the function must not carry state from one call to the next.
    """
    if not callable(function):
        raise TypeError(
            f"function must be callable, not {type(function).__name__}: pass lambda: model(x)"
        )
    if not isinstance(taus, Iterable):
        raise TypeError(f"taus must be a sequence of tolerances, not {taus!r}: pass [{taus!r}]")
    _check_flag("hand_back", hand_back)
    plans = [_plan(tau, atol, recovery) for tau in taus]
    runs = comparison.compare(function, plans, hand_back)
    if not quiet:
        print(runs)
    return runs


def matmul(
    A: Tensor,
    B: Tensor,
    tau: float = 0.0,
    *,
    atol: float = 0.0,
    recovery: str = "auto",
    backend: str = "auto",
    epilogue: Callable[..., Any] | None = None,
    **operands: Tensor | float,
) -> Any:
    """`torch.matmul` to the tolerance `tau`, which its gradients and tangents keep too.

    The options are those of `Plan`. Narrow inputs give float32. When B has no batch, A's leading
    dimensions are flattened into rows, and the tiles are those of that one matrix.

    epilogue: a function of the product, and of `operands`, which get gradients too. If it has
        extra outputs, the call returns (result, dict) in place of a tensor.
    """
    return _product(False, A, B, None, (tau, atol, recovery, backend), epilogue, operands)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    tau: float = 0.0,
    *,
    atol: float = 0.0,
    recovery: str = "auto",
    backend: str = "auto",
    epilogue: Callable[..., Any] | None = None,
    **operands: Tensor | float,
) -> Any:
    """`torch.nn.functional.linear`, as `matmul` does it. The tolerance covers the bias too.

    An epilogue that has an operand named `bias` is given the bias, and the product is without it.
    """
    return _product(True, input, weight, bias, (tau, atol, recovery, backend), epilogue, operands)


@contextlib.contextmanager
def intercept(
    tau: float | None = None,
    *,
    atol: float = 0.0,
    recovery: str = "auto",
    backend: str = "auto",
    report: Literal["module", "site"] | None = None,
    quiet: bool = False,
) -> Iterator[Log]:
    """Send this thread's float32 matrix products through the library, for the length of a block.

    tau: as for `Plan`. The default is 0, or 2e-3 with a `report`, which judges tiles against it.
    report: tally the tiles in the yielded Log, per "module" or per call "site", and print the Log
        when the block ends. Each product then waits for the GPU.
    quiet: tally, but do not print.

    Gradients go through the library when `backward` is called inside the block. A checkpoint
    recomputes as its forward pass ran, wherever `backward` is called. A process that is forked
    inside the block starts outside it. TF32 is turned off for the block, as by `enable`.
    """
    if report not in ("module", "site", None):
        raise ValueError(f"report must be 'module', 'site' or None, not {report!r}")
    if tau is None:
        tau = FP16_TAU if report else 0.0
    plan, log, process = _plan(tau, atol, recovery, backend), Log(report or "site"), os.getpid()
    policy = Policy(plan, False, log=log if report else None, atol_in_derivatives=False)
    try:
        with interception.intercepting(policy):
            yield log
    finally:
        policy.log = None  # a checkpoint may reopen the block, but the report is complete
    if report and not quiet and os.getpid() == process:
        print(log)


def _plan(tau: float, atol: float, recovery: str, backend: str = "auto") -> Plan:
    """The operators' own plan for these settings, so that a shape is planned only once."""
    checked = Plan(tolerance("tau", tau), atol=atol, recovery=recovery, backend=backend)
    return _cached_plan(checked.tau, checked.atol, recovery, backend)


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _product(
    is_linear: bool, A: Any, B: Any, C: Any, settings: Any, epilogue: Any, operands: dict[str, Any]
) -> Any:
    """Check the arguments of `matmul` or `linear`, and call its operator."""
    is_bias_valid = C is None or isinstance(C, Tensor)
    if not (isinstance(A, Tensor) and isinstance(B, Tensor) and is_bias_valid):
        given = {"input": A, "weight": B, "bias": C} if is_linear else {"A": A, "B": B}
        name = next(name for name, x in given.items() if not isinstance(x, Tensor))
        raise TypeError(
            f"{name} must be a tensor, not {type(given[name]).__name__}: convert it with "
            "torch.as_tensor, or use tsr_cutlass.matmul"
        )
    if not torch.compiler.is_compiling():  # a compiled call is checked when it runs
        tau, atol, recovery, backend = settings
        if not (type(tau) is type(atol) is float and tau >= 0 and atol >= 0):  # `tolerance` is slow
            settings = tolerance("tau", tau), tolerance("atol", atol), recovery, backend
    if epilogue is not None or operands:
        return fusion.product(is_linear, A, B, C, epilogue, operands, settings)
    return autograd.product(operators.linear if is_linear else operators.matmul, A, B, C, settings)
