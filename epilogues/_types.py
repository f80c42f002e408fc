"""The type in which each step of a graph is computed, so that it agrees with NumPy.

A value combined with the product has its type, called `real`. So has a mask, as 0 or 1. Steps
that NumPy would compute in integers or in float64 get int64 or float64, but only where `real` would
cost more than a rounding of their result: before a comparison, a bit operator or a subtraction.
torch.compile traces `infer`, so it is plain Python with no cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import EpilogueError
from ._graph import COLUMN, EVEN, ODD, ROW, Function, Graph, Output
from ._values import BITWISE, COMPARISONS, INTEGER, KEEP_INTEGERS, LOGICAL, UFUNCS, WHERE

_MASK, _INTEGER, _FLOAT = range(3)  # in NumPy's order of promotion
_REAL = "real"
_ROUNDS_IDS = (
    "which float32 rounds above 2**24: if they are smaller, multiply them by 1.0. Otherwise return "
    "a mask or a position, and index the integers with it afterwards"
)
_ADD, _SUBTRACT = UFUNCS["add"], UFUNCS["subtract"]
_SELECTIONS = {WHERE, UFUNCS["minimum"], UFUNCS["maximum"]}
_PRODUCTS = {UFUNCS["multiply"], UFUNCS["square"]}
_KEEP_MASKS = KEEP_INTEGERS - {UFUNCS[name] for name in ("subtract", "negative", "square")}


class Typed(NamedTuple):
    what: Function | float | int  # as in `Step`, but with NumPy's function for these types
    takes: tuple[str, ...]  # the types to which its inputs are converted
    dtype: str


class _NumpyType(NamedTuple):
    """The type that NumPy would give a value."""

    kind: int
    dtype: str  # real, int64 or float64: the cheapest that holds it exactly
    is_number: bool = False  # a Python number, which takes the type of an array that it meets
    is_large: bool = False  # made of an array that float32 cannot hold
    is_position: bool = False  # made of `row` or `column`
    has_ids: bool = False  # NumPy may hold integers above 2**24 in it exactly


_ANY_MASK, _SMALL, _ANY_FLOAT = (_NumpyType(kind, _REAL) for kind in (_MASK, _INTEGER, _FLOAT))
_OPERANDS: dict[str | type, _NumpyType] = {
    "bool": _ANY_MASK,
    "int8": _SMALL,
    "int32": _NumpyType(_INTEGER, "int64", is_large=True, has_ids=True),
    "int64": _NumpyType(_INTEGER, "int64", is_large=True, has_ids=True),
    "float64": _NumpyType(_FLOAT, "float64", is_large=True),
    bool: _ANY_MASK,
    int: _NumpyType(_INTEGER, "int64", is_number=True),
    float: _NumpyType(_FLOAT, "float64", is_number=True),
}


def _promoted(what: Function, inputs: Sequence[_NumpyType], kind: int) -> _NumpyType:
    if any(x.kind == _FLOAT and x.dtype == _REAL for x in inputs):
        return _ANY_FLOAT
    is_number, is_large = all(x.is_number for x in inputs), any(x.is_large for x in inputs)
    is_position, has_ids = any(x.is_position for x in inputs), any(x.has_ids for x in inputs)
    if kind == _FLOAT:
        return _NumpyType(
            kind, "float64", is_number, is_large, False, has_ids and what in _SELECTIONS
        )
    is_flat_index = is_position and what in _PRODUCTS and all(x.kind != _MASK for x in inputs)
    return _NumpyType(kind, "int64", is_number, is_large, is_position, has_ids or is_flat_index)


def _compared_in(inputs: Sequence[_NumpyType]) -> str:
    arrays = [x.dtype for x in inputs if not x.is_number]
    if arrays and all(dtype == _REAL for dtype in arrays):
        return _REAL
    return "float64" if any(x.kind == _FLOAT for x in inputs) else "int64"


def _applied(
    what: Function, inputs: Sequence[_NumpyType]
) -> tuple[Function, str | None, _NumpyType]:
    """The function to apply, the type that it must be applied in if any, and its result."""
    if what.source:
        return what, _REAL, _ANY_FLOAT
    if what in (ROW, COLUMN):
        return what, _REAL, _NumpyType(_INTEGER, _REAL, is_position=True)
    if what in (EVEN, ODD):
        return what, None, inputs[0]
    if what == INTEGER:
        return what, None, _OPERANDS[int]
    if what in COMPARISONS:
        return what, _compared_in(inputs), _ANY_MASK
    if what == UFUNCS["sign"]:  # in its input's own type, since rounding could make that zero
        (x,) = inputs
        return what, x.dtype, _NumpyType(max(x.kind, _INTEGER), x.dtype, x.is_number)
    kinds = [x.kind for x in inputs]
    if what in LOGICAL or (what in BITWISE and _INTEGER not in kinds):
        return BITWISE.get(what, what), _REAL, _ANY_MASK
    if what in BITWISE:
        if _FLOAT in kinds:
            raise EpilogueError(
                "a bit operator (&, |, ^) was given an integer and a float: make a mask of each "
                "with != 0, or pass both as integer arrays"
            )
        return what, "int64", _promoted(what, inputs, _INTEGER)
    if max(kinds) == _MASK and what in _KEEP_MASKS:
        return UFUNCS["logical_or"] if what == _ADD else what, _REAL, _ANY_MASK
    result = _promoted(what, inputs, max(*kinds, _INTEGER) if what in KEEP_INTEGERS else _FLOAT)
    may_cancel = (
        what in (_ADD, _SUBTRACT)
        and _MASK not in kinds
        and any(x.dtype != _REAL for x in inputs)
        and (result.kind == _INTEGER or result.is_large)
    )
    return what, result.dtype if may_cancel else None, result


def _check_in_float32(output: Output, value: _NumpyType) -> None:
    verb = f"is the {output.reduction} of" if output.reduction else "holds"
    if value.has_ids and output.reduction != "logsumexp":
        raise EpilogueError(f"the extra output {output.name} {verb} integers, {_ROUNDS_IDS}")
    if value.is_large and output.is_index:
        raise EpilogueError(
            f"the extra output {output.name} {verb} operands that float32 may round to a tie: "
            "pass them as float32, or A as float64"
        )


def infer(graph: Graph, real: str, operand_types: Sequence[str | type] = ()) -> list[Typed]:
    """Each step's types. `operand_types` default to the graph's own. Raises if they do not fit."""
    operands = [_OPERANDS.get(x, _ANY_FLOAT) for x in operand_types or graph.operand_types]
    steps: list[tuple[Function | float | int, str | None, _NumpyType]] = []
    for what, inputs, _ in graph.steps:
        if isinstance(what, Function):
            values = inputs[1:] if what == WHERE else inputs
            steps.append(_applied(what, [steps[i][2] for i in values]))
        elif isinstance(what, int):
            steps.append((what, None, operands[what - 1] if what and operands else _ANY_FLOAT))
        else:
            steps.append((what, None, _OPERANDS[float]))
    if real == "float32":
        if graph.result is not None and steps[graph.result][2].has_ids:
            raise EpilogueError(f"the result holds integers, {_ROUNDS_IDS}")
        for output in graph.outputs:
            _check_in_float32(output, steps[output.step][2])

    typed: list[Typed] = []
    needed_exactly = [False] * len(steps)
    for number in range(len(steps) - 1, -1, -1):
        (what, required, value), inputs = steps[number], graph.steps[number].inputs
        applied_in = required or (value.dtype if needed_exactly[number] else _REAL)
        takes = [applied_in] * len(inputs)
        if what == WHERE:
            takes[0] = _REAL
        for position, i in enumerate(inputs):
            needed_exactly[i] = needed_exactly[i] or takes[position] != _REAL
        dtype = _REAL if value.kind == _MASK else applied_in
        names = [real if x == _REAL else x for x in (*takes, dtype)]
        typed.append(Typed(what, tuple(names[:-1]), names[-1]))
    return typed[::-1]


def evaluate(graph: Graph, arguments: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """The result and the outputs by step, in the type of the first argument. They have its shape
    too, or half of its columns."""
    first, values = arguments[0], dict[int, np.ndarray]()
    shapes = first.shape, (*first.shape[:-1], first.shape[-1] // 2)
    kept = {graph.result, *(output.step for output in graph.outputs)}
    last_user = {i: number for number, step in enumerate(graph.steps) for i in step.inputs}
    for number, (what, takes, dtype) in enumerate(infer(graph, first.dtype.name)):
        _, inputs, paired = graph.steps[number]
        if isinstance(what, Function):
            value = what.reference(*map(np.asarray, (values[i] for i in inputs), takes))
        else:
            value = arguments[what] if isinstance(what, int) else what
        values[number] = np.broadcast_to(np.asarray(value, dtype), shapes[paired])
        for i in set(inputs) - kept:
            if last_user[i] == number:  # each value is as large as the whole result
                del values[i]
    return {number: np.asarray(value, first.dtype) for number, value in values.items()}
