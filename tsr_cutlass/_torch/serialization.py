"""Encodes an epilogue as an operator's arguments: tensors, a text, and a list of numbers.

The text is self-contained, so a compiled or exported graph means the same in any process.
torch.compile runs `trace`, and with it the epilogue itself, so it guards whatever that reads.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..epilogues._graph import Function, Graph, Output, Step
from ..epilogues._tracer import require_callable, trace_call
from ..epilogues._values import function_named, scalar
from ..errors import EpilogueError

_CACHE_SIZE = 256
_NUMBERS = {"bool": bool, "int": int, "float": float}


def parameters_of(epilogue: Callable[..., Any]) -> Sequence[str]:
    """The names of the epilogue's parameters after the first."""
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
    return trace_call(epilogue, [name for name in parameters if name in operands])


def encode(graph: Graph, operands: Mapping[str, Any]) -> tuple[list[Tensor], str, list[float]]:
    """The tensor operands, the text, and the constants followed by the scalar operands."""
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
    outputs = [(str(x.name), x.step, x.per, x.reduction, x.paired) for x in graph.outputs]
    return tensors, repr((tuple(steps), graph.result, tuple(places), *outputs)), numbers


_parse = functools.lru_cache(_CACHE_SIZE)(ast.literal_eval)


@functools.lru_cache(_CACHE_SIZE)
def _graph(text: str, constants: tuple[str, ...]) -> Graph:
    """The constants are in hexadecimal, which tells the zeros apart and makes NaN equal itself."""
    (encoded, result, places, *extras), unread = _parse(text), map(float.fromhex, constants)
    steps = []
    for what, inputs, paired in encoded:
        own = function_named(*what) if isinstance(what, tuple) else what
        steps.append(Step(next(unread) if own is None else own, inputs, paired))
    outputs = tuple(Output(*x) for x in extras)
    return Graph(tuple(steps), result, tuple(name for name, _ in places), {}, outputs)


def decode(
    tensors: Sequence[Tensor], text: str, numbers: Sequence[float]
) -> tuple[Graph, dict[str, Any]]:
    """The graph and its operands. Equal texts and constants give the same Graph object."""
    places = _parse(text)[2]
    count = len(numbers) - (len(places) - len(tensors))
    arrays, scalars = iter(tensors), iter(numbers[count:])
    operands = {
        name: next(arrays) if kind == "tensor" else _NUMBERS[kind](next(scalars))
        for name, kind in places
    }
    return _graph(text, tuple(float(x).hex() for x in numbers[:count])), operands
