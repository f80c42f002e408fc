"""The one path from aten's operators into the library, shared by `enable` and `intercept`.

To take another kind of operation, write a module like products.py and add it to OPERATIONS.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import complex64, float32

from ..plan import Plan, _cached_plan
from . import attention, checkpoints, convolution, internals, linalg, products, summary
from .log import Log


def _redispatch(operator: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return internals.without_tf32(internals.redispatcher(operator), keys, *args, **kwargs)


def _redispatch_as_it_is(operator: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For cuDNN, whose flag is the program's to turn on."""
    return internals.redispatcher(operator)(keys, *args, **kwargs)


class Operation(NamedTuple):
    # (operator, args, kwargs): the call's kind and its FLOP, even if it is invalid.
    describe: Callable[..., tuple[str, float]]
    # (policy, operator, args, kwargs): the library's result, or the reason to hand the call back.
    compute: Callable[..., Any]
    # (operator, keys, args, kwargs): PyTorch's result, without TF32, for a call handed back.
    redispatch: Callable[..., Any] = _redispatch
    dtypes: tuple[Any, ...] = (float32,)
    typed: int = 0  # which argument gives the call's type


PRODUCTS = dict.fromkeys(
    products.FORMS,
    Operation(products.describe, products.compute, products.redispatch, (float32, complex64)),
)
OPERATIONS = {
    **PRODUCTS,
    **dict.fromkeys(linalg.FORMS, Operation(linalg.describe, linalg.compute)),
    **dict.fromkeys(attention.OPERATORS, Operation(attention.describe, attention.compute, typed=1)),
    **dict.fromkeys(
        convolution.OPERATORS,
        Operation(convolution.describe, convolution.compute, _redispatch_as_it_is, typed=1),
    ),
}


class Policy:
    """The settings of one `enable` or `intercept`, and its count of the calls that it saw.

    hands_back: leave to PyTorch the calls that it would finish sooner.
    device_type: where `enable`'s kernels apply it. `intercept` applies it on the CPU and on GPUs.
    atol_in_derivatives: whether atol applies to gradients and tangents too.
    """

    def __init__(
        self,
        plan: Plan,
        hands_back: bool,
        device_type: str = "cuda",
        *,
        log: Log | None = None,
        atol_in_derivatives: bool = True,
    ) -> None:
        def without_atol(tau: float) -> Plan:
            is_same = tau == plan.tau and not plan.atol
            return plan if is_same else _cached_plan(tau, 0.0, plan.recovery, plan.backend)

        self.plan, self.hands_back, self.log = plan, hands_back, log
        self.fp32_plan = without_atol(0.0)
        self._derivative_plan = plan if atol_in_derivatives else without_atol(plan.tau)
        self.dispatch_key = device_type.upper()
        # The calls and FLOP of each kind and outcome. Adding to one never releases the GIL.
        self.counts = defaultdict[tuple[str, Any], list[float]](lambda: [0, 0])

    def take(self, operation: Operation, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of `operator(*args, **kwargs)`, or why PyTorch must compute it."""
        kind, flops = operation.describe(operator, args, kwargs)
        if (dtype := args[operation.typed].dtype) in operation.dtypes:
            result = operation.compute(self, operator, args, kwargs)
        else:
            result = summary.of_type(dtype)
        self.count(kind, result if type(result) is str else summary.TAKEN, 1, flops)
        return result

    def count(self, kind: str, outcome: str, calls: float, flops: float) -> None:
        count = self.counts[kind, outcome]
        count[0] += calls
        count[1] += flops

    @property
    def taken(self) -> int:
        rows = dict(self.counts).items()
        return int(sum(calls for (_, outcome), (calls, _) in rows if outcome == summary.TAKEN))

    def current_plan(self) -> Plan:
        """The plan for the call that this thread is dispatching."""
        if self.plan is not self.fp32_plan and internals.insists_on_fp32():
            return self.fp32_plan
        if self.plan is not self._derivative_plan and _may_be_derivative():
            return self._derivative_plan
        return self.plan


def _may_be_derivative() -> bool:
    if internals.in_forward_mode():  # below autograd, a tangent looks like any other product
        return True
    return internals.running_node() is not None and not checkpoints.is_recomputing()
