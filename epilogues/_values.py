"""Symbolic values, which record what a function does to them."""

import numbers
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ..errors import EpilogueError
from ._graph import COLUMN, EVEN, ODD, ROW, Function

_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
_LOGICAL = "logical_and", "logical_or", "logical_xor", "logical_not"
_BITWISE = "bitwise_and", "bitwise_or", "bitwise_xor", "invert"
_ARITHMETIC = "add", "subtract", "multiply", "square", "negative"
_EXACT = *_ARITHMETIC, "absolute", "sign", "minimum", "maximum"
_INEXACT = "divide", "power", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # slow to import

    return erf(x)


# NumPy's and SciPy's functions that have a C++ function of the same name in operations.cuh.
UFUNCS = {
    name: Function(name, getattr(np, name))
    for name in (*_EXACT, *_INEXACT, *_COMPARISONS, *_LOGICAL, *_BITWISE)
} | {"erf": Function("erf", _erf)}
WHERE = Function("where", np.where)
INTEGER = Function("integer", np.positive)  # marks a constant that was written as an integer
COMPARISONS = frozenset(UFUNCS[name] for name in _COMPARISONS)
LOGICAL = frozenset(UFUNCS[name] for name in _LOGICAL)
# Maps each bit operator to the logical operator that it means on masks.
BITWISE = {UFUNCS[x]: UFUNCS[y] for x, y in zip(_BITWISE, _LOGICAL, strict=True)}
KEEP_INTEGERS = frozenset({WHERE, *(UFUNCS[name] for name in _EXACT)})
LAST_EXACT_NUMBER = 2**53  # constants and scalar operands reach the kernels as float64


_known = weakref.WeakValueDictionary(
    {
        (x.name, x.source, x.is_visitor): x
        for x in (*UFUNCS.values(), WHERE, INTEGER, ROW, COLUMN, EVEN, ODD)
    }
)


def known(function: Function) -> Function:
    """Register a function, so that `function_named` can find it."""
    _known[function.name, function.source, function.is_visitor] = function
    return function


def function_named(name: str, source: str, is_visitor: bool) -> Function:
    """Look up a serialised function. One from another process has C++ but no NumPy reference."""

    def missing(*_: Any) -> NoReturn:
        raise EpilogueError(
            f"{name} has no NumPy reference in this process: define it before the call"
        )

    return _known.get((name, source, is_visitor)) or Function(name, missing, source, is_visitor)


# What takes the place of a function or method of NumPy's or PyTorch's, by its name.
_HINTS = {
    **{
        name: f'return epilogues.reduce_{name}(x, per="row") or "column" as an extra output'
        for name in ("sum", "max", "min", "argmax", "argmin", "logsumexp")
    },
    **{
        name: f"use epilogues.{name}"
        for names in (
            ("clamp", "cos", "erf", "exp", "expm1", "gelu", "log", "log1p", "relu", "sigmoid"),
            ("sign", "silu", "sin", "sqrt", "square", "tanh"),
        )
        for name in names
    },
    **dict.fromkeys(("where", "masked_fill", "setitem"), "use epilogues.where(mask, x, y)"),
    **dict.fromkeys(("tril", "triu"), "compare epilogues.row(x) with epilogues.column(x)"),
    "clip": "use epilogues.clamp",
    "shape": "one trace serves every shape, so pass a size as an operand",
}
_DEFAULT_HINT = (
    "use arithmetic and the functions in tsr_cutlass.epilogues, or write it in C++ with "
    "epilogues.operation"
)


def _unsupported(what: str, name: str = "") -> NoReturn:
    raise EpilogueError(
        f"{what} is not supported on a traced value: {_HINTS.get(name, _DEFAULT_HINT)}"
    )


def _refuse(what: str, name: str = "") -> Callable[..., Any]:
    return lambda *_, **__: _unsupported(what, name)


def _operator(name: str, reflected: bool = False) -> Callable[..., "Value"]:
    return lambda *args: apply(UFUNCS[name], *(args[::-1] if reflected else args))


class Tape:
    """Numbers the values of one trace, in the order in which they are made."""

    def __init__(self) -> None:
        self.count = 0


class Value:
    """Stands for every entry of a matrix while an epilogue or a score is traced.

    `paired` says that it has one column for each pair of the product's. It is None for operands and
    constants, and for what is made of those alone: they take the width of what they meet.
    `is_float` says that it is neither a mask nor an integer, whatever the operands' types are.
    """

    def __init__(
        self,
        tape: Tape,
        what: Function | float | int,
        inputs: tuple["Value", ...] = (),
        paired: bool | None = None,
        is_float: bool = False,
    ) -> None:
        self._what, self._inputs, self._paired = what, inputs, paired
        self._tape, self._serial, self._is_float = tape, tape.count, is_float
        tape.count += 1

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __neg__, __abs__, __rpow__ = (
        _operator("negative"),
        _operator("absolute"),
        _operator("power", True),
    )
    __mod__ = __rmod__ = _refuse("the operator %")
    __floordiv__ = __rfloordiv__ = _refuse("the operator //")
    __matmul__ = __rmatmul__ = _refuse("the operator @")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __invert__ = _operator("invert")
    __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = _refuse("a bit shift")
    __divmod__ = __rdivmod__ = _refuse("divmod")
    __iter__ = __len__ = _refuse("iteration")
    __float__ = __int__ = __index__ = _refuse("conversion to a number (as in math.sin or float)")
    __round__ = __floor__ = __ceil__ = _refuse("rounding")
    __array__ = _refuse("conversion to an array")
    __setitem__ = _refuse("assignment to entries", "setitem")

    def __pos__(self) -> "Value":
        return self

    def __pow__(self, exponent: Any) -> "Value":
        if isinstance(exponent, numbers.Real) and exponent == 2:
            return apply(UFUNCS["square"], self)
        return apply(UFUNCS["power"], self, exponent)

    def __getitem__(self, index: Any) -> "Value":
        is_pair = isinstance(index, tuple) and len(index) == 2 and index[0] is ...
        columns = index[1] if is_pair else None
        parts = (columns.start, columns.stop, columns.step) if isinstance(columns, slice) else ()
        if parts not in ((None, None, 2), (0, None, 2), (1, None, 2)):
            raise EpilogueError(
                "the only indexing of a traced value is [..., 0::2] and [..., 1::2], which pair "
                "neighbouring columns"
            )
        if self._paired:
            raise EpilogueError("columns can be paired only once: this value is a half")
        return Value(self._tape, ODD if parts[0] else EVEN, (self,), True, self._is_float)

    def __bool__(self) -> NoReturn:
        raise EpilogueError(
            "a Python branch (if, and, or, not, min, max, a chained comparison) depends on a "
            "traced value, which stands for every entry at once: use epilogues.minimum, maximum "
            "or where, and join masks with & and |"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unsupported(f"the attribute .{name}", name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> "Value":
        name = ufunc.__name__
        shown = f"numpy.{name}" if hasattr(np, name) else f"the ufunc {name}"  # such as SciPy's
        if method != "__call__":
            _unsupported(f"{shown}.{method}")
        if name not in UFUNCS or kwargs:
            _unsupported(shown)
        return apply(UFUNCS[name], *args)

    def __array_function__(
        self, function: Callable[..., Any], _: Any, args: Any, kwargs: Any
    ) -> "Value":
        if function is not np.where or len(args) != 3 or kwargs:
            _unsupported(f"numpy.{function.__name__}", function.__name__)
        return apply(WHERE, *args)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        _unsupported(f"torch's {function.__name__}", function.__name__)


def as_value(x: object, tape: Tape) -> Value:
    if isinstance(x, Value):
        if x._tape is not tape:
            raise EpilogueError("a traced value was kept from an earlier call of an epilogue")
        return x
    if isinstance(x, np.ndarray) and x.ndim == 0:
        x = x.item()
    if isinstance(x, numbers.Real | np.bool_):
        return Value(tape, float(x), is_float=True)
    if isinstance(x, Reduction):
        raise EpilogueError(
            "a reduction is complete only after the last tile, so it can only be an extra output: "
            'return value, {"name": reduction}'
        )
    hint = ": make it a parameter and pass it by name" if hasattr(x, "shape") else ""
    if isinstance(x, dict):
        hint = ': to store no result, return None, {"name": extra output}'
    elif isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], dict):
        hint = ": that is a whole epilogue's result. Inside another, use the reduce_ functions"
    raise EpilogueError(f"expected a traced value or a real number, not {type(x).__name__}{hint}")


def is_mask(x: object) -> bool:
    return isinstance(x, Value) and x._what in (*COMPARISONS, *LOGICAL, *BITWISE)


def _is_float(x: object) -> bool:
    if isinstance(x, Value):
        return x._is_float
    if isinstance(x, np.ndarray) and x.ndim == 0:
        x = x.item()
    if isinstance(x, (bool, np.bool_)):
        return False
    return not (isinstance(x, numbers.Integral) and -(2**63) <= int(x) < 2**63)


def _keeping_type(x: Any, tape: Tape) -> Value:
    """A traced value, a bool or an integer. Constants are floats, so a step gives it its type."""
    if isinstance(x, Value):
        return as_value(x, tape)
    if isinstance(x, (np.ndarray, np.generic)):  # torch.compile cannot trace a union of these
        x = x.item()
    if isinstance(x, bool):
        return Value(tape, UFUNCS["logical_not"], (as_value(not x, tape),))
    if abs(x) > LAST_EXACT_NUMBER:
        return _keeping_type(x >> 32, tape) * 2**32 + x % 2**32
    return Value(tape, INTEGER, (as_value(x, tape),))


def apply(function: Function, *args: Any) -> Any:
    """Record the call on traced values; on arrays and numbers, run the NumPy reference."""
    tapes = [x._tape for x in args if isinstance(x, Value)]
    if not (tapes or any(isinstance(x, Reduction) for x in args)):
        return function.reference(*args)
    tape = tapes[0] if tapes else Tape()
    has_float = any(_is_float(x) for x in (args[1:] if function == WHERE else args))
    if has_float and function in BITWISE:
        raise EpilogueError(
            "a bit operator (&, |, ^, ~) takes only masks and integers: put each comparison in "
            "parentheses, as in (x > 0) & (x < 1), and make a mask of a number with != 0"
        )
    stays_whole = not has_float and (function in KEEP_INTEGERS or function in BITWISE)
    is_exact = stays_whole or (not has_float and function in COMPARISONS)
    inputs = tuple(
        [
            _keeping_type(x, tape) if is_exact and not _is_float(x) else as_value(x, tape)
            for x in args
        ]
    )
    widths = {x._paired for x in inputs} - {None}
    if function.is_visitor:
        if True in widths:
            raise EpilogueError(
                f"the visitor node {function.name} sees whole rows, so it cannot take pairs of "
                "columns: apply it before [..., 0::2], or use epilogues.operation"
            )
        widths = {False}
    if len(widths) > 1:
        raise EpilogueError(
            f"{function.name} was given a value with all N columns and one with N/2: take "
            "[..., 0::2] or [..., 1::2] of both"
        )
    is_whole = stays_whole or function in (*COMPARISONS, *LOGICAL, ROW, COLUMN)
    return Value(tape, function, inputs, widths.pop() if widths else None, not is_whole)


def scalar(name: str, value: Any) -> float:
    """An operand that is a number, as a bool, an int or a float."""
    if _is_float(value):
        return float(value)
    if isinstance(value, bool):
        return bool(value)
    if abs(int(value)) > LAST_EXACT_NUMBER:
        raise EpilogueError(
            f"{name} is {value}, but an integer passed as a number is exact only up to 2**53: "
            "pass it in an int64 array, or as a float"
        )
    return int(value)


def _custom(function: Function) -> Callable[..., Any]:
    name, source = function.name, function.source
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise EpilogueError(f"the name must be the C++ identifier in the source, not {name!r}")
    if not isinstance(source, str) or name not in source:
        raise EpilogueError(f"the source must be C++ text that defines {name}")
    if not callable(function.reference):
        raise EpilogueError(f"the twin of {name} must be a function of NumPy arrays")
    known(function)
    return lambda *args: apply(function, *args)


def operation(name: str, source: str, twin: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise operation. `source` defines the `__device__` function `name`, and `twin`
    computes the same on NumPy arrays."""
    return _custom(Function(name, twin, source))


def visitor(name: str, source: str, twin: Callable[..., Any]) -> Callable[..., Any]:
    """A visitor node. `source` defines the callbacks `struct name`, as tile_norm.cuh does, and
    `twin` computes the same on whole NumPy arrays of shape (..., M, N)."""
    return _custom(Function(name, twin, source, is_visitor=True))


@dataclass(frozen=True, eq=False)
class Reduction:
    value: object  # the tracer checks it
    per: str
    reduction: str

    def _use(self, *_: object, **__: object) -> Value:
        return as_value(self, Tape())  # raises the error that explains the misuse

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __neg__ = __abs__ = _use
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __array_ufunc__ = _use
    __lt__ = __le__ = __gt__ = __ge__ = __floordiv__ = __mod__ = __getitem__ = __array__ = _use

    def __eq__(self, other: object) -> Any:
        """Python would compare identities, and the trace would keep that answer as a constant."""
        if isinstance(other, numbers.Real | Reduction):
            self._use()
        return NotImplemented

    __hash__ = object.__hash__
