"""The split engine's cast in NumPy. An operand is a stack of float32 rows of length K."""

from typing import NamedTuple

import numpy as np

from ..._runtime.layout import ceil_div
from .. import bound
from ..cast import parts
from ..cast.parts import Trait
from .cast import row_scales, unless_overflowing
from .tiles import per_run, spread

_FRACTION, _BELOW_HIGH, _LAST_BYTE = 2**23 - 1, 2**13 - 1, 2**8 - 1  # of a float32's bits


class Profile(NamedTuple):
    """Of each row's scaled values, with the shape (..., rows, 1). See underflow.cuh's Row."""

    scale: np.ndarray
    top: np.ndarray
    total: np.ndarray
    step: float
    tiny_loss: np.ndarray
    tinier_loss: np.ndarray
    large: np.ndarray
    occupied: np.ndarray
    traits: np.ndarray


def scales(rows: np.ndarray) -> np.ndarray:
    """From each row's sample, unless its true maximum would then overflow."""
    k, count = rows.shape[-1], parts.SAMPLED_RUNS
    last = ceil_div(k, bound.SAMPLE_RUN) - 1
    runs = np.append((last - 1) * np.arange(count - 1) // (count - 2), last)
    guess = row_scales(rows[..., np.isin(np.arange(k) // bound.SAMPLE_RUN, runs)])
    return unless_overflowing(rows, guess)


def scaled(rows: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return (rows / np.where(scale == 0, 1, scale)).astype(np.float32)


def split(values: np.ndarray, lift: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The high and low parts of scaled values, where low ones are stored `lift` times larger."""
    high = values.astype(np.float16).astype(np.float32)
    return high, ((values - high) * lift).astype(np.float16).astype(np.float32) / lift


def fractions(values: np.ndarray) -> np.ndarray:
    return np.bitwise_or.reduce(values.view(np.uint32), -1, keepdims=True) & _FRACTION


def traits_of(
    values: np.ndarray, has_tiny: np.ndarray, has_one: np.ndarray, is_whole: np.ndarray
) -> np.ndarray:
    bits, count = fractions(values), np.count_nonzero(values, -1, keepdims=True)
    is_inexact = (bits % 2 == 1) | has_tiny
    return (count > 0) * (
        (bits & _LAST_BYTE == 0) * Trait.FEW_BITS
        | is_inexact * Trait.INEXACT
        | (has_one & (bits == 0)) * Trait.SELECTS
        | is_whole * Trait.WHOLE
        | (is_whole & is_inexact) * Trait.WHOLE_INEXACT
        | (is_whole & (bits & _BELOW_HIGH != 0)) * Trait.WHOLE_WIDE
    )


def _occupied(is_set: np.ndarray) -> np.ndarray:
    m, k = is_set.shape[-2:]
    stretches = per_run(np.logical_or, is_set, 1 << parts.log_stretch(k), -1)
    own = (stretches << np.arange(stretches.shape[-1])).sum(-1, keepdims=True)
    return spread(per_run(np.bitwise_or, own, parts.ROWS), parts.ROWS, m)


def profile(rows: np.ndarray, lifted: bool = False) -> Profile:
    def count(where: np.ndarray) -> np.ndarray:
        return np.count_nonzero(where, -1, keepdims=True)

    finite = np.isfinite(rows).all(-1, keepdims=True)
    rows = np.where(finite, rows, 0)
    size, is_set = np.abs(scaled(rows, scale := scales(rows))), rows != 0
    tiny, tinier = (count(is_set & (size < x)) for x in parts.thresholds(lifted))
    is_whole = (count(rows != np.trunc(rows)) == 0) & (
        count(is_set & (np.abs(rows) < bound.EXACT_WHOLE)) > 0
    )
    step = bound.SPLIT_STEP / (parts.LIFT if lifted else 1)
    return Profile(
        scale,
        size.max(-1, keepdims=True).astype(float),
        size.sum(-1, float, keepdims=True),
        step,
        step * tiny,
        step * tinier,
        count(size >= bound.LARGE_VALUE),
        _occupied(is_set),
        np.where(
            finite, traits_of(size, tiny > 0, count(size != 0) == 1, is_whole), Trait.NON_FINITE
        ),
    )
