"""The built-in operations. Each takes traced values, NumPy arrays or numbers."""

from typing import Any

import numpy as np

from ._graph import COLUMN, ROW, Function
from ._values import UFUNCS, WHERE, apply, known


def _gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr  # slow to import

    t = np.minimum(np.abs(x), 40)
    return np.maximum(x, 0) - t * ndtr(-t)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


_GELU, _SIGMOID = known(Function("gelu", _gelu)), known(Function("sigmoid", _sigmoid))


def abs(x: Any) -> Any:
    return apply(UFUNCS["absolute"], x)


def sign(x: Any) -> Any:
    """-1, 0 or 1; NaN if x is NaN."""
    return apply(UFUNCS["sign"], x)


def square(x: Any) -> Any:
    return apply(UFUNCS["square"], x)


def minimum(x: Any, y: Any) -> Any:
    """The smaller value; NaN if either is NaN."""
    return apply(UFUNCS["minimum"], x, y)


def maximum(x: Any, y: Any) -> Any:
    """The larger value; NaN if either is NaN."""
    return apply(UFUNCS["maximum"], x, y)


def clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def where(mask: Any, x: Any, y: Any) -> Any:
    """x where the mask is not zero, and y elsewhere."""
    return apply(WHERE, mask, x, y)


def row(x: Any) -> Any:
    """The row of each entry of x, within its matrix."""
    return apply(ROW, x)


def column(x: Any) -> Any:
    """The column of each entry of x."""
    return apply(COLUMN, x)


def exp(x: Any) -> Any:
    return apply(UFUNCS["exp"], x)


def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate near zero too."""
    return apply(UFUNCS["expm1"], x)


def log(x: Any) -> Any:
    return apply(UFUNCS["log"], x)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate near zero too."""
    return apply(UFUNCS["log1p"], x)


def sqrt(x: Any) -> Any:
    return apply(UFUNCS["sqrt"], x)


def sin(x: Any) -> Any:
    return apply(UFUNCS["sin"], x)


def cos(x: Any) -> Any:
    return apply(UFUNCS["cos"], x)


def erf(x: Any) -> Any:
    return apply(UFUNCS["erf"], x)


def tanh(x: Any) -> Any:
    return apply(UFUNCS["tanh"], x)


def sigmoid(x: Any) -> Any:
    return apply(_SIGMOID, x)


def relu(x: Any) -> Any:
    return maximum(x, 0.0)


def gelu(x: Any) -> Any:
    """x times the normal distribution function, not its tanh approximation."""
    return apply(_GELU, x)


def silu(x: Any) -> Any:
    return x * sigmoid(x)
