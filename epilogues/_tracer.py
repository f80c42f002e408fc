"""Turns a Python function into a graph, by calling it once on symbolic values."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import EpilogueError
from ._graph import (
    COLUMN,
    EVEN,
    IDENTITY,
    MAX_OPERANDS,
    MAX_OUTPUTS,
    ODD,
    ROW,
    Graph,
    Output,
    Step,
    TileStats,
)
from ._values import Reduction, Tape, Value, as_value, is_mask, scalar

RESERVED = ("self", "A", "B", "C", "alpha", "beta", "out", "stream")

_Use = tuple[int, bool]  # a value's serial number, and whether it has one column for each pair


def _use(value: Value, paired: bool = False) -> _Use:
    """A value with no width of its own, such as an operand, takes its consumer's `paired`."""
    return value._serial, paired if value._paired is None else value._paired


def _steps(roots: list[Value]) -> tuple[tuple[Step, ...], list[int]]:
    """The steps that the roots depend on, and each root's position among them.

    They keep the order in which the function took them. So each follows its inputs, and no more
    values are alive at once than if the function had run on arrays.
    """
    needed: dict[_Use, tuple[Value, list[_Use]]] = {}
    pending = [(root, _use(root)) for root in roots]
    while pending:  # a chain may be longer than Python's recursion limit
        value, use = pending.pop()
        if use not in needed:
            paired = use[1] and value._what not in (EVEN, ODD)
            inputs = [_use(x, paired) for x in value._inputs]
            needed[use] = value, inputs
            pending += zip(value._inputs, inputs, strict=True)
    positions = {use: i for i, use in enumerate(sorted(needed))}
    steps = tuple(
        Step(needed[use][0]._what, tuple(positions[x] for x in needed[use][1]), use[1])
        for use in positions
    )
    return steps, [positions[_use(root)] for root in roots]


def _call(function: Callable[..., Any], tape: Tape) -> tuple[Any, list[str], dict[str, float]]:
    """What the function returns on symbolic values, its operands' names, and their defaults."""
    product = Value(tape, 0, paired=False, is_float=True)
    if isinstance(function, np.ufunc):  # its signature lists out= and where=, which are no operands
        return function(product), [], {}
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        return function(product), [], {}
    if not parameters or parameters[0].kind >= inspect.Parameter.KEYWORD_ONLY:
        raise EpilogueError("an epilogue needs a positional parameter, for alpha*A*B + beta*C")
    args: list[Any] = [product]
    kwargs, names, defaults = dict[str, Any](), list[str](), dict[str, float]()
    for parameter in parameters[1:]:
        name, value = parameter.name, parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number or value is parameter.empty or value is None:
            if is_number:
                defaults[name] = scalar(name, value)
            names.append(name)
            value = Value(tape, len(names))
        if parameter.kind == parameter.POSITIONAL_ONLY:
            args.append(value)
        else:
            kwargs[name] = value
    return function(*args, **kwargs), names, defaults


def require_callable(function: object) -> None:
    if not callable(function):
        raise EpilogueError(f"epilogue must be a function such as epilogues.relu, not {function!r}")


def trace_epilogue(function: Callable[..., Any] | Graph | None) -> Graph:
    if function is None or isinstance(function, Graph):  # PyTorch's operators pass a Graph
        return function or IDENTITY
    require_callable(function)
    tape = Tape()
    return _graph(*_call(function, tape), tape)


def trace_call(function: Callable[..., Any], names: Sequence[str]) -> Graph:
    """Trace a call that passes only the operands `names`. Other defaults become constants."""
    tape = Tape()
    product = Value(tape, 0, paired=False, is_float=True)
    operands = {name: Value(tape, i + 1) for i, name in enumerate(names)}
    return _graph(function(product, **operands), names, {}, tape)


def _graph(result: Any, names: Sequence[str], defaults: dict[str, float], tape: Tape) -> Graph:
    for name in names:
        if name in RESERVED:
            raise EpilogueError(f"the epilogue's parameter {name} is one of run's: rename it")
    extras: Mapping[str, Any] = {}
    if isinstance(result, tuple):
        if len(result) != 2 or not isinstance(result[1], Mapping):
            raise EpilogueError('an epilogue returns a value, or value, {"name": extra output}')
        result, extras = result
    limits = ("operands", names, MAX_OPERANDS), ("extra outputs", extras, MAX_OUTPUTS)
    for what, items, limit in limits:
        if len(items) > limit:
            raise EpilogueError(f"the epilogue has {len(items)} {what}; the limit is {limit}")
    if result is None and not extras:
        raise EpilogueError(
            'the epilogue returned None: return the value to store, or None, {"name": extra output}'
        )
    values = [as_value(x.value if isinstance(x, Reduction) else x, tape) for x in extras.values()]
    steps, positions = _steps(values if result is None else [*values, as_value(result, tape)])
    root = None if result is None else positions.pop()
    outputs = tuple(
        Output(name, position, extra.per, extra.reduction, steps[position].paired)
        if isinstance(extra, Reduction)
        else Output(name, position, "entry", "", steps[position].paired)
        for (name, extra), position in zip(extras.items(), positions, strict=True)
    )
    return Graph(steps, root, tuple(names), defaults, outputs)


def trace_score(function: Callable[..., Any]) -> Graph:
    tape = Tape()
    stats = TileStats(*(Value(tape, i, is_float=True) for i in range(len(TileStats._fields))))
    try:
        result = function(stats)
    except AttributeError as error:
        if error.obj is not stats:
            raise
        known = ", ".join(TileStats._fields)
        raise EpilogueError(f"a tile has no statistic {error.name}; it has {known}") from None
    if is_mask(result):
        raise EpilogueError("a score is a number that tau bounds, not a comparison: use where")
    steps, (root,) = _steps([as_value(result, tape)])
    graph = Graph(steps, root, (), {}, ())
    if any(function.is_visitor for function in graph.functions):
        raise EpilogueError("a score cannot use a visitor node: use epilogues.operation")
    if graph.functions & {ROW, COLUMN, EVEN, ODD}:
        raise EpilogueError(
            "a score has no entries to index: its place is tile.row and tile.column"
        )
    return graph
