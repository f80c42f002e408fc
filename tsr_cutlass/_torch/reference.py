"""Evaluates a traced epilogue with PyTorch's operators, which have its derivatives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import dtypes
from ..epilogues._graph import COLUMN, EVEN, ODD, ROW, Function, Graph
from ..epilogues._types import infer
from ..epilogues._values import INTEGER
from ..errors import EpilogueError

# Every other built-in operation has its own name in `torch`.
_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    # torch.expm1's slope is its result plus 1, which cancels for negative x.
    "expm1": lambda x: torch.where(x < -1, x.clamp(max=0).exp() - 1, x.expm1()),
    "gelu": torch.nn.functional.gelu,
    "integer": torch.positive,
    "invert": torch.bitwise_not,
    "power": torch.pow,
    "sign": lambda x: torch.where(x.isnan(), x.detach(), x.sign()),  # torch.sign drops a NaN
    "where": lambda mask, x, y: torch.where(mask != 0, x, y),
}


def require_derivative(graph: Graph) -> None:
    if names := sorted({function.name for function in graph.functions if function.source}):
        raise EpilogueError(
            f"the epilogue uses {', '.join(names)}, which is C++ and has no derivative: write it "
            "with the functions in tsr_cutlass.epilogues, or call it under torch.no_grad() and "
            "outside torch.func"
        )


def _indices(shape: Sequence[int], axis: int | None, like: Tensor) -> Tensor:
    """Each entry's index along a negative axis. It is 0 if the result has no such axis."""
    if axis is None:
        return like.new_zeros(())
    indices = torch.arange(shape[axis], dtype=like.dtype, device=like.device)
    return indices.reshape(-1, *(1,) * (-1 - axis))


def _is_zero(graph: Graph, step: int) -> bool:
    what, inputs, _ = graph.steps[step]
    if what == INTEGER:
        return _is_zero(graph, inputs[0])
    return isinstance(what, float) and what == 0


def evaluate(
    graph: Graph, product: Tensor, operands: Mapping[str, Any], vectors: tuple[bool, bool]
) -> Tensor:
    """`vectors` says whether A and B are 1-D. Values keep their shapes, and broadcast when used."""
    require_derivative(graph)
    assert graph.result is not None
    vector_a, vector_b = vectors
    axes = {ROW: None if vector_a else -2 + vector_b, COLUMN: None if vector_b else -1}
    shapes = {False: tuple(product.shape)}
    if graph.has_pairs:
        shapes[True] = *product.shape[:-1], product.shape[-1] // 2
    arguments = product, *(operands[name] for name in graph.operands)
    values: list[Tensor] = []
    types = [dtypes.name_of(x.dtype) if isinstance(x, Tensor) else type(x) for x in arguments]
    for number, (what, takes, dtype) in enumerate(infer(graph, str(types[0]), types[1:])):
        _, inputs, paired = graph.steps[number]
        x = [values[i].to(getattr(torch, takes[position])) for position, i in enumerate(inputs)]
        if not isinstance(what, Function):
            given = arguments[what] if isinstance(what, int) else what
            if not isinstance(given, Tensor):  # in float64 first, which overflows to inf
                given = product.new_full((), given, dtype=torch.float64)
            value = given
        elif what in axes:
            value = _indices(shapes[paired], axes[what], product)
        elif what in (EVEN, ODD):
            value = what.reference(x[0].expand(product.shape))
        elif what.name == "maximum" and _is_zero(graph, inputs[1]):
            value = torch.relu(x[0])  # whose slope at zero is 0, and not a half
        else:
            value = (_IN_TORCH.get(what.name) or getattr(torch, what.name))(*x)
        values.append(value.to(getattr(torch, dtype)))
    return values[graph.result].to(product.dtype).expand(shapes[graph.steps[graph.result].paired])
