"""The cast in NumPy. FP64 stands in for the kernels' scaled units.

An operand is a stack of rows of length K: A itself, and B transposed.
"""

from typing import NamedTuple

import numpy as np

from ..._runtime.layout import ceil_div
from .. import bound
from ..bound import TILE
from ..cast.cast import DITHER_STEP, KEY_ROTATION
from .tiles import panels, per_panel, spread

_EXPONENT_BITS = np.uint64(0x7FF << 52)  # of a float64
_PAST_FP32 = 2.0**512


class Cast(NamedTuple):
    """FP16 rows with their scales, and statistics per (panel, k) of the unscaled values."""

    half: np.ndarray
    scale: np.ndarray
    grid: np.ndarray  # per row, the scale in which it was rounded
    keys: np.ndarray  # per row, of its dither
    x: np.ndarray  # sum of squares
    v: np.ndarray  # sum of the rounding errors' variances
    w: np.ndarray  # the largest of those variances
    underflow: np.ndarray  # per panel: the most that one column loses below the dither


def panel_maximum(column: np.ndarray) -> np.ndarray:
    return spread(per_panel(np.maximum, column), TILE, column.shape[-2])


def spacing_of(x: np.ndarray, bits: int, least: float) -> np.ndarray:
    """Of floats with that many significant bits, around the float64 x. It is always finite."""
    power = (x.view(np.uint64) & _EXPONENT_BITS).view(np.float64)
    return np.clip(power * 2.0 ** (1 - bits), least, _PAST_FP32)


def row_scales(rows: np.ndarray, exponent: int = bound.SCALED_EXPONENT) -> np.ndarray:
    """Per row, the power of four that brings its maximum just under 2^exponent, or zero."""
    top = np.abs(rows).max(-1, keepdims=True)
    own = np.frexp(np.where(np.isfinite(top), top, np.finfo(np.float32).max))[1]
    return np.where(top == 0, 0, 4.0 ** np.ceil((own - exponent) / 2))


def _samples(rows: np.ndarray) -> np.ndarray:
    """Of shape (..., runs, run). What lies past K is zero."""
    k, runs = rows.shape[-1], bound.SAMPLES // bound.SAMPLE_RUN
    starts = (k - 1) // bound.SAMPLE_RUN * np.arange(runs) // (runs - 1) * bound.SAMPLE_RUN
    places = starts[:, None] + np.arange(bound.SAMPLE_RUN)
    return np.where(places < k, rows[..., np.minimum(places, k - 1)], 0)


def sampled_scales(rows: np.ndarray, may_recast: bool) -> np.ndarray:
    """A row whose sample is wide is given no room for outliers, if it may be cast again."""
    samples = np.abs(_samples(rows)).reshape(*rows.shape[:-1], bound.SAMPLES).astype(np.float32)
    exponents = samples.view(np.uint32) >> 23
    mean = exponents.sum(-1, int, keepdims=True) // np.maximum((samples != 0).sum(-1)[..., None], 1)
    level = np.maximum(mean - bound.LEVEL_BINADES, 0)
    is_wide = may_recast & (exponents.max(-1, keepdims=True) >= level + bound.WIDE_BINADES)
    return np.where(is_wide, row_scales(samples), row_scales(samples, bound.GUESS_EXPONENT))


def unless_overflowing(rows: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Each row's guessed scale, unless its true maximum would then overflow."""
    top = np.abs(rows).max(-1, keepdims=True)
    return np.where(top <= guess * bound.HALF_MAX, guess, row_scales(top))


def hashed(h: np.ndarray) -> np.ndarray:
    h = (h ^ h >> 16) * np.uint32(bound.HASH_FIRST)
    h = (h ^ h >> 15) * np.uint32(bound.HASH_SECOND)
    return h ^ h >> 16


def _keys(rows: np.ndarray) -> np.ndarray:
    samples = _samples(rows).astype(np.float32)
    bits = np.where(samples == 0, 0, samples.view(np.uint32) & bound.KEYED_BITS)
    keys = np.arange(samples.shape[-2], dtype=np.uint32) + np.uint32(bound.SEED)
    for i in range(bound.SAMPLE_RUN):
        keys = (keys ^ bits[..., i]) * np.uint32(bound.HASH_FIRST)
        keys = keys << KEY_ROTATION | keys >> 32 - KEY_ROTATION
    return hashed(keys).sum(-1, np.uint32, keepdims=True)


def _digests(rows: np.ndarray) -> np.ndarray:
    """Of the maxima of a row's runs, if its samples are all zero."""
    unsampled = ~_samples(rows).any(-1).any(-1, keepdims=True)
    if not unsampled.any():
        return np.zeros(unsampled.shape, np.uint32)
    starts = np.arange(0, rows.shape[-1], bound.SAMPLE_RUN)
    tops = np.maximum.reduceat(np.abs(rows), starts, -1).astype(np.float32).view(np.uint32)
    digests = hashed(hashed(np.arange(len(starts), dtype=np.uint32)) ^ tops & bound.KEYED_BITS)
    return digests.sum(-1, np.uint32, keepdims=True, where=(tops != 0) & unsampled)


def _dither(keys: np.ndarray, depth: int) -> np.ndarray:
    """13 bits per element, hashed from its row's key and its k, as a fraction in [0, 1)."""
    runs = hashed(keys + np.arange(ceil_div(depth, bound.SAMPLE_RUN), dtype=np.uint32))
    steps = np.array([pow(DITHER_STEP, i, 2**32) for i in range(bound.SAMPLE_RUN)], np.uint32)
    bits = runs[..., None] * steps >> 19
    return bits.reshape(*keys.shape[:-1], -1)[..., :depth] / 2**13


def cast(rows: np.ndarray, stochastic: bool) -> Cast:
    """Round to FP16: stochastically, or to nearest. A panel at a time fits the host's caches."""
    fields = zip(*(_cast_panel(panel, stochastic) for panel in panels(rows)), strict=True)
    return Cast(*(np.concatenate(field, -2) for field in fields))


def _cast_panel(rows: np.ndarray, stochastic: bool) -> Cast:
    rows = rows.astype(np.float64, order="C")
    top = np.abs(rows).max(-1, keepdims=True)
    own, keys = unless_overflowing(top, sampled_scales(rows, may_recast=True)), _keys(rows)
    grid, largest = own * bound.SHARED_ROOT**2, panel_maximum(own)
    scale = np.where(grid >= largest, largest, own)
    y = rows / np.where(grid == 0, 1, grid)
    spacing = spacing_of(y, 11, 2.0**-24)
    if stochastic:
        kept = np.rint(np.abs(y) / spacing * 2**13) / 2**13  # a subnormal has more bits than that
        steps = np.floor(kept + _dither(keys + _digests(rows), rows.shape[-1]))
        half = np.copysign(steps * spacing, y)
    else:
        half = np.rint(y / spacing) * spacing
    variance = np.abs(y - half) * spacing / 2 * grid**2
    return Cast(
        (half * (grid / np.where(scale == 0, 1, scale))).astype(np.float32),
        scale,
        grid,
        keys,
        per_panel(np.add, np.square(rows)),
        per_panel(np.add, variance),
        per_panel(np.maximum, variance),
        bound.UNDITHERED * np.sqrt(per_panel(np.add, np.square(row_scales(top)))),
    )
