"""An epilogue as an operator's arguments: a text, and a list of numbers.

The text is complete, so it means the same in any process that loads a compiled or exported graph.
torch.compile runs `trace`, and with it the epilogue itself, so it guards whatever that reads.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..epilogues._graph import Function, Graph, Step
from ..epilogues._tracer import require_callable, trace_call
from ..epilogues._values import function_named, scalar
from ..errors import EpilogueError

_MOST_KEPT = 256
_NUMBERS = {"bool": bool, "int": int, "float": float}


class Described(NamedTuple):
    tensors: list[Tensor]  # the operands that are tensors
    text: str
    numbers: list[float]  # the constants, and then the other operands


def parameters_of(epilogue: Callable[..., Any]) -> Sequence[str]:
    """The names of those after the first."""
    require_callable(epilogue)
    if inspect.isfunction(epilogue) and not hasattr(epilogue, "__wrapped__"):
        code = epilogue.__code__  # torch.compile has no signature for a lambda that it has made
        return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    try:
        return tuple(inspect.signature(epilogue).parameters)[1:]
    except ValueError:  # a built-in
        return ()


def trace(epilogue: Callable[..., Any], operands: Collection[str]) -> Graph:
    parameters = parameters_of(epilogue)
    for name in operands:
        if name not in parameters:
            takes = ", ".join(parameters) or "none"
            raise EpilogueError(f"unexpected operand {name}: the epilogue takes {takes}")
    graph = trace_call(epilogue, [name for name in parameters if name in operands])
    if graph.outputs:
        raise EpilogueError(
            f"the epilogue has the extra output {graph.outputs[0].name}, but this operator takes "
            "only elementwise ones: use tsr_cutlass.Plan, which has no gradients"
        )
    return graph


def describe(graph: Graph, operands: Mapping[str, Any]) -> Described:
    steps: list[Any] = []
    tensors, numbers, places = [], [], []
    for what, inputs, paired in graph.steps:
        if isinstance(what, Function):
            steps.append(((what.name, what.source, what.is_visitor), inputs, paired))
        elif isinstance(what, int):
            steps.append((what, inputs, paired))
        else:
            steps.append((None, inputs, paired))
            numbers.append(what)
    for name in graph.operands:
        x = operands[name]
        if isinstance(x, Tensor):
            tensors.append(x)
            places.append((name, "tensor"))
        elif isinstance(x, int | float):
            numbers.append(float(scalar(name, x)))
            kind = "bool" if isinstance(x, bool) else "int" if isinstance(x, int) else "float"
            places.append((name, kind))
        else:
            raise TypeError(f"{name} must be a tensor or a number, not {type(x).__name__}")
    return Described(tensors, repr((tuple(steps), graph.result, tuple(places))), numbers)


_parse = functools.lru_cache(_MOST_KEPT)(ast.literal_eval)


@functools.lru_cache(_MOST_KEPT)
def _graph(text: str, constants: tuple[str, ...]) -> Graph:
    """The constants are in hexadecimal, which tells the zeros apart and makes NaN equal itself."""
    (described, result, places), unread = _parse(text), map(float.fromhex, constants)
    steps = []
    for what, inputs, paired in described:
        own = function_named(*what) if isinstance(what, tuple) else what
        steps.append(Step(next(unread) if own is None else own, inputs, paired))
    return Graph(tuple(steps), result, tuple(name for name, _ in places), {}, ())


def read(
    tensors: Sequence[Tensor], text: str, numbers: Sequence[float]
) -> tuple[Graph, dict[str, Any]]:
    """The same graph for the same text and constants, and its operands."""
    *_, places = _parse(text)
    count = len(numbers) - (len(places) - len(tensors))
    arrays, scalars = iter(tensors), iter(numbers[count:])
    operands = {
        name: next(arrays) if kind == "tensor" else _NUMBERS[kind](next(scalars))
        for name, kind in places
    }
    return _graph(text, tuple(float(x).hex() for x in numbers[:count])), operands
