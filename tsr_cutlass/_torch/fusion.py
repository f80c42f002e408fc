"""`torch.ops.tsr_cutlass.fused`: a product with an epilogue, and its gradients.

Where a gradient is needed, the kernels also store `acc`, the product before the epilogue. The
backward pass differentiates the epilogue with PyTorch's operators, and then the plain product.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gemm.problem import broadcasts
from ..epilogues._graph import MAX_OUTPUTS, Graph
from ..errors import EpilogueError
from ..plan import Plan
from . import autograd, internals, operators, outputs, reference, serialization

_OPTIONS = "tau", "atol", "recovery", "backend", "epilogue"


class Arguments(NamedTuple):
    """The operator's arguments. It returns `outputs.of` its graph, and acc if `keeps_product`."""

    A: Tensor
    B: Tensor
    C: Tensor | None
    tensors: Sequence[Tensor]  # these three encode the epilogue and its operands
    text: str
    numbers: Sequence[float]
    is_linear: bool  # B is transposed
    keeps_product: bool
    tau: float
    atol: float
    recovery: str
    backend: str

    @property
    def settings(self) -> tuple[float, float, str, str]:
        return self.tau, self.atol, self.recovery, self.backend

    @property
    def plain(self) -> Any:
        """The operator of the product alone."""
        return operators.linear if self.is_linear else operators.matmul

    @property
    def right(self) -> Tensor:
        return operators.transposed(self.B) if self.is_linear else self.B

    def decode(self) -> tuple[Graph, dict[str, Any]]:
        return serialization.decode(self.tensors, self.text, self.numbers)


def product(
    is_linear: bool,
    A: Tensor,
    B: Tensor,
    C: Tensor | None,
    epilogue: Callable[..., Any] | None,
    operands: Mapping[str, Any],
    settings: tuple[Any, ...],
) -> Any:
    """The result, or (result, dict) if the epilogue has extra outputs, as from a plan."""
    if epilogue is None:
        raise TypeError(
            f"unexpected argument {next(iter(operands))}: it is none of the operator's options, "
            "and there is no epilogue whose operand it could be"
        )
    parameters = serialization.parameters_of(epilogue)
    for name in ("input", "weight", *_OPTIONS) if is_linear else _OPTIONS:
        if name in parameters:
            raise EpilogueError(f"the epilogue's parameter {name} is the operator's: rename it")
    if C is not None and "bias" in parameters:
        C, operands = None, {**operands, "bias": C}
    graph = serialization.trace(epilogue, operands)
    tensors, text, numbers = serialization.encode(graph, operands)
    if internals.is_transforming():
        plain = operators.linear if is_linear else operators.matmul
        right = operators.transposed(B) if is_linear else B
        made = _unfused(graph, operands, plain(A, B, C, *settings), A, right)
    else:
        made = operator(A, B, C, tensors, text, numbers, is_linear, False, *settings)
    if not graph.outputs:
        return made[0]
    first = len(made) - len(graph.outputs)
    extras = {x.name: made[first + i] for i, x in enumerate(graph.outputs)}
    return made[0] if first else None, extras


def _check(graph: Graph, operands: Mapping[str, Any], acc: Tensor, A: Tensor, B: Tensor) -> None:
    """Raise the errors that a plan would. `acc` is A @ B."""
    if acc.is_complex():
        raise EpilogueError("epilogues are real, but the operands are complex: drop epilogue=")
    shapes = {False: tuple(acc.shape)}
    if graph.has_pairs:
        if B.ndim == 1 or acc.shape[-1] % 2:
            raise EpilogueError(
                f"the epilogue pairs columns, but the product of {tuple(A.shape)} and "
                f"{tuple(B.shape)} has no even number of them"
            )
        shapes[True] = *acc.shape[:-1], acc.shape[-1] // 2
    for paired, shape in shapes.items():
        for name in graph.arrays(paired):
            if not isinstance(x := operands.get(name), Tensor):
                continue
            if x.is_complex():
                raise EpilogueError(
                    f"{name} is complex, but epilogues are real: pass its real part"
                )
            if not broadcasts(x.shape, shape):
                raise EpilogueError(
                    f"{name} has shape {tuple(x.shape)}, which does not broadcast to {shape}"
                )


def _unfused(
    graph: Graph, operands: Mapping[str, Any], acc: Tensor, A: Tensor, B: Tensor
) -> list[Tensor]:
    """Run the epilogue as PyTorch operators, which have rules for `torch.func` and forward mode."""
    _check(graph, operands, acc, A, B)
    vectors = A.ndim == 1, B.ndim == 1
    made = [outputs.evaluate(graph, x, acc, operands, vectors) for x in outputs.of(graph)]
    return [x.clone(memory_format=torch.contiguous_format) for x in made]  # one may be an operand


@functools.lru_cache(maxsize=64)
def _plan(graph: Graph, keeps_product: bool, *settings: Any) -> Plan:
    tau, atol, recovery, backend = settings
    epilogue: Any = graph.keeping_product() if keeps_product else graph
    return Plan(tau, atol=atol, recovery=recovery, epilogue=epilogue, backend=backend)


def _rows_may_merge(A: Tensor, B: Tensor, graph: Graph, others: Sequence[Any]) -> bool:
    """Whether A's batch can merge into its rows without copying `others` or changing the result."""
    shapes = (x.shape[:-1] for x in others if isinstance(x, Tensor) and x.ndim > 1)
    sees_rows = graph.sees_rows or any(x.per in ("column", "tile") for x in graph.outputs)
    return A.ndim > B.ndim == 2 and not sees_rows and all(x == A.shape[:-1] for x in shapes)


def _run(call: Arguments) -> list[Tensor]:
    (graph, operands), A, B, C = call.decode(), call.A, call.right, call.C
    merges = _rows_may_merge(A, B, graph, [C, *operands.values()])
    if merges:  # one tall product has fewer partial tiles than a batch

        def merged(x: Any) -> Any:
            return x.flatten(0, -2) if isinstance(x, Tensor) and x.ndim > 1 else x

        A, C, operands = merged(A), merged(C), {name: merged(x) for name, x in operands.items()}
    made = _plan(graph, call.keeps_product, *call.settings).run(A, B, C, **operands)
    result, extras = made if isinstance(made, tuple) else (made, {})
    results = [x for x in (result, *extras.values()) if x is not None]
    # Autograd would forbid changing a view in place.
    return [x.resize_(*call.A.shape[:-1], *x.shape[1:]) for x in results] if merges else results


def _kernel(*arguments: Any) -> list[Tensor]:
    try:
        return internals.without_gradients(_run, Arguments(*arguments))
    except (ValueError, TypeError, RuntimeError):
        _fake(*arguments, device="meta")  # raises the error with the caller's own shapes
        raise


def _fake(*arguments: Any, device: str | None = None) -> list[Tensor]:
    call = Arguments(*arguments)
    graph, operands = call.decode()
    acc = operators.empty_result(call.is_linear, call.A, call.B, call.C, device)
    _check(graph, operands, acc, call.A, call.right)
    vectors = call.A.ndim == 1, call.B.ndim == 1
    made = [
        acc.new_empty(
            outputs.shape_of(x, acc.shape, vectors), dtype=torch.int64 if x.is_index else None
        )
        for x in outputs.of(graph)
    ]
    return [*made, acc] if call.keeps_product else made


def _with_autograd(*arguments: Any) -> list[Tensor]:
    call = Arguments(*arguments)
    if internals.is_transforming() or internals.in_forward_mode():
        acc = call.plain(call.A, call.B, call.C, *call.settings)
        made = [*_unfused(*call.decode(), acc, call.A, call.right), acc]
        return made if call.keeps_product else made[:-1]
    tensors = call.A, call.B, call.C, *call.tensors
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)):
        return internals.below_autograd(operator, *arguments)
    graph, _ = call.decode()
    reference.require_derivative(graph)
    if len(graph.outputs) == MAX_OUTPUTS:
        raise EpilogueError(
            f"the epilogue has {MAX_OUTPUTS} extra outputs, but the limit is {MAX_OUTPUTS - 1} "
            "with gradients, which keep the product in another: drop one, or use torch.no_grad()"
        )
    made = list(Fused.apply(*tensors, call))
    return made if call.keeps_product else made[:-1]


class Fused(torch.autograd.Function):
    """`acc` is an output too, so that second derivatives can pass through it."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        A, B, C, *tensors, call = inputs
        *made, acc = internals.below_autograd(operator, *call._replace(keeps_product=True))
        autograd.save(ctx, (call.plain, call.settings), acc, A, B, C, acc, *tensors)
        ctx.epilogue, ctx.vectors = (call.text, call.numbers), (A.ndim == 1, B.ndim == 1)
        return *made, acc

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        A, B, acc, *tensors = ctx.saved_tensors
        needs, grad_acc = ctx.needs_input_grad, grads[-1]
        own, *grad_operands = _through_epilogue(
            ctx, grads[:-1], [acc, *tensors], [any(needs[:3]), *needs[3:-1]]
        )
        if own is not None:
            grad_acc = own if grad_acc is None else own + grad_acc
        return *autograd.gradients(ctx, (A, B), grad_acc), *grad_operands, None


def _through_epilogue(
    ctx: Any, grads: Sequence[Tensor | None], inputs: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of the product and of the operands."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets an alias, or else the gradient of one would include paths through another.
        inputs = [
            x.view_as(x) if is_recorded else x.detach().requires_grad_(need)
            for x, need in zip(inputs, needs, strict=True)
        ]
        graph, operands = serialization.decode(inputs[1:], *ctx.epilogue)
        used = [
            (outputs.evaluate(graph, output, inputs[0], operands, ctx.vectors), grad)
            for output, grad in zip(outputs.of(graph), grads, strict=True)
            if grad is not None and not output.is_index
        ]
    used = [(x, grad) for x, grad in used if x.requires_grad]  # which a mask does not
    if not used:
        return [None] * len(inputs)
    results, of_results = zip(*used, strict=True)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = torch.autograd.grad(
        results, wanted, of_results, create_graph=is_recorded, allow_unused=True
    )
    unread = iter(found)
    return [next(unread) if need else None for need in needs]


operator = operators.define(
    "fused",
    "Tensor A, Tensor B, Tensor? C, Tensor[] tensors, str text, float[] numbers, bool is_linear, "
    "bool keeps_product",
    "Tensor[]",
    _kernel,
    _fake,
)
operators.LIBRARY.impl(operator, torch.compiler.disable(_with_autograd), "Autograd")
