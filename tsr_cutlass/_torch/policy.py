"""The one path from aten's operators into the library, shared by `enable` and `intercept`.

To take another kind of operation, write a module like products.py and add it to OPERATIONS.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..plan import Plan, _cached_plan
from . import checkpoints, internals, products
from .log import Log


class Operation(NamedTuple):
    # (policy, operator, args, kwargs): the library's result, or None to hand the call back.
    compute: Callable[..., Any]
    # (operator, keys, args, kwargs): PyTorch's result, without TF32, for a call handed back.
    redispatch: Callable[..., Any]


OPERATIONS = dict.fromkeys(products.FORMS, Operation(products.compute, products.redispatch))


class Policy:
    """The settings of one `enable` or `intercept`, and its count of the calls that it took.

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
        self.dispatch_key, self.taken = device_type.upper(), 0

    def take(self, operation: Operation, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of `operator(*args, **kwargs)`, or None if PyTorch must compute it."""
        result = operation.compute(self, operator, args, kwargs)
        if result is not None:
            self.taken += 1
        return result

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
