"""Reductions, which are extra outputs, and their NumPy references. See also reductions.cuh."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..errors import EpilogueError
from ._values import Reduction


def _logsumexp(x: np.ndarray, axis: int) -> np.ndarray:
    largest = x.max(axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    return np.log(np.exp(x - shift).sum(axis)) + shift.squeeze(axis)


# Each takes an array and an axis. reductions.cuh has a struct of the same name, capitalised.
REDUCTIONS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "sum": np.sum,
    "max": partial(np.max, initial=-np.inf),
    "min": partial(np.min, initial=np.inf),
    "logsumexp": _logsumexp,
    "argmax": np.argmax,
    "argmin": np.argmin,
}


def _reduction(name: str, value: Any, per: str, *allowed: str) -> Reduction:
    if not isinstance(per, str) or per not in (*allowed, "row", "column"):
        choices = "".join(f"{x!r}, " for x in allowed) + "'row' or 'column'"
        raise EpilogueError(f"per must be {choices} for reduce_{name}, not {per!r}")
    return Reduction(value, per, name)


def reduce_sum(value: Any, per: str) -> Reduction:
    """An extra output: the sum of `value` over each "tile", "row" or "column"."""
    return _reduction("sum", value, per, "tile")


def reduce_max(value: Any, per: str) -> Reduction:
    """An extra output: the maximum of `value` over each "tile", "row" or "column"."""
    return _reduction("max", value, per, "tile")


def reduce_min(value: Any, per: str) -> Reduction:
    """An extra output: the minimum of `value` over each "tile", "row" or "column"."""
    return _reduction("min", value, per, "tile")


def reduce_logsumexp(value: Any, per: str) -> Reduction:
    """An extra output: log(sum(exp(value))) over each "tile", "row" or "column". It needs no shift
    against overflow."""
    return _reduction("logsumexp", value, per, "tile")


def reduce_argmax(value: Any, per: str) -> Reduction:
    """An extra output, in int64: where each "row" or "column" has its first NaN, or else its first
    maximum."""
    return _reduction("argmax", value, per)


def reduce_argmin(value: Any, per: str) -> Reduction:
    """An extra output, in int64: where each "row" or "column" has its first NaN, or else its first
    minimum."""
    return _reduction("argmin", value, per)
