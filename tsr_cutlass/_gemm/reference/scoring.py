"""Scoring in NumPy, in true units."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._runtime.layout import ceil_div
from ...epilogues._graph import Graph, TileStats
from ...epilogues._types import evaluate
from .. import bound, recovery
from ..mainloops import in_place
from ..options import Options
from ..recovery import Engine
from ..scoring import underflow_check
from ..scoring.score import last_resort
from ..summation import Summation
from .cast import Cast
from .tiles import panels, per_panel, per_tile, tile_entries, tile_norms


def magnitude(x_a: np.ndarray, x_b: np.ndarray) -> np.ndarray:
    """Per tile, an upper bound on the norm of |A|*|B|."""
    return np.sqrt(x_a) @ np.sqrt(x_b).mT


def commonest(x: Cast) -> np.ndarray:
    """Per panel, the most rows that share a key."""
    return np.stack([(y == y.mT).sum(-1).max(-1, keepdims=True) for y in panels(x.keys)], -2)


class Sums(NamedTuple):
    """What the bound takes from the operands, per tile."""

    variance: np.ndarray
    peak: np.ndarray  # its largest part that errs as one
    size: np.ndarray  # Z
    reach: np.ndarray  # `products`, over the loss of a segment
    underflow: np.ndarray  # the most that is lost below the dither's last bit


def sums(a: Cast, b: Cast) -> Sums:
    size, root_a, root_b = magnitude(a.x, b.x), np.sqrt(a.x), np.sqrt(b.x)
    spread = np.sqrt(np.fmax(a.half.shape[-1] * a.x @ b.x.mT - size**2, 0))
    return Sums(
        a.v @ b.x.mT + a.x @ b.v.mT,
        (commonest(a) * a.w) @ b.x.mT + a.x @ (commonest(b) * b.w).mT,
        size,
        np.fmin(size / 2, bound.MEAN_REACH * size + bound.REACH_DEVIATION * spread),
        np.minimum(root_a, a.underflow) @ root_b.mT + root_a @ np.minimum(root_b, b.underflow).mT,
    )


def tile_stats(
    a: Cast,
    b: Cast,
    summed: Sums,
    d: np.ndarray,
    squares: np.ndarray,
    alpha: float,
    order: Summation,
) -> TileStats:
    """The terms of the error bound, given the first pass's alpha*P + beta*C."""
    alpha, wide = abs(alpha), d.dtype == np.float64
    norm, size, entries = tile_norms(d), alpha * summed.size, tile_entries(*d.shape[-2:])
    subnormal = 0 if wide else bound.SUBNORMAL * max(alpha, 1) * np.sqrt(entries) * (size > 0)
    # Rows that share a key err together. So do a row and a column, by up to twice the variance.
    share_a_key = per_tile(np.logical_or, a.keys == b.keys.mT)
    together, variance = np.where(share_a_key, 2, 1), summed.variance
    rounding = alpha * np.sqrt(together * variance)
    dominant = alpha * np.sqrt(together * np.minimum(summed.peak, variance)) * bound.DOMINANT_SIGMAS
    drift = alpha * order.drift * np.sqrt(squares)
    products = alpha * order.loss * summed.reach
    rest = (
        alpha * summed.underflow,
        wide * bound.NARROWING * size,
        bound.OUTPUT_ROUNDING * (alpha * np.sqrt(order.pieces * squares) + norm) + subnormal,
    )
    error = np.hypot(rounding, drift + products) + dominant + sum(rest)
    terms = error, rounding, dominant, drift, products, *rest
    a_norm, b_norm = (np.sqrt(side.x.sum(-1, keepdims=True)) for side in (a, b))
    row, column = np.indices(entries.shape)
    batch = np.arange(math.prod(norm.shape[:-2])).reshape(*norm.shape[:-2], 1, 1)
    return TileStats(norm, a_norm, b_norm.mT, *terms, entries, row, column, batch)


def score(
    tile: TileStats, alpha: float, options: Options, largest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's score, and whether it is accepted. Every test is written so that NaN fails."""
    if isinstance(options.score, Graph):
        (scores,) = evaluate(options.score, tile).values()
        return scores, scores <= options.tau
    if options.score == "instability":
        norms = abs(alpha) * tile.a_norm * tile.b_norm
        scores = np.where(norms == 0, 1, norms / tile.norm)
        return scores, np.isfinite(tile.norm) & (scores <= options.tau)
    budget = options.tau * tile.norm + options.atol * np.sqrt(tile.entries)
    scores = np.where(tile.error == 0, 0, tile.error / tile.norm)
    in_range = tile.norm + tile.error <= largest  # or else the exact product may overflow
    return scores, in_range & (tile.error * (1 + options.tau) <= budget)


def not_finite(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Per tile, whether its panels hold inf or NaN."""
    in_a, in_b = (per_panel(np.logical_or, ~np.isfinite(x).all(-1, keepdims=True)) for x in (a, b))
    return in_a | in_b.mT


def _needs(rows: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, ...]:
    """Magnitudes and scales in units of each row's maximum, and the count of tiny values."""
    size = np.abs(rows, dtype=np.float64)
    unit = size.max(-1, keepdims=True)
    count = ((size > 0) & (size < bound.FP16_TINY * scale)).sum(-1, keepdims=True)
    unit = np.where(unit == 0, 1, unit)
    return size / unit, count * scale / unit, count


def too_wide(
    rows: Sequence[np.ndarray], scales: Sequence[np.ndarray], need_per_tiny: float, most_stages: int
) -> np.ndarray:
    """The underflow check: per tile, whether tiny values may cost some entry too much."""
    (a, lost_a, tiny_a), (b, lost_b, tiny_b) = (_needs(*x) for x in zip(rows, scales, strict=True))
    need, k = need_per_tiny * (lost_a + lost_b.mT), a.shape[-1]
    if not need.any():
        return per_tile(np.logical_or, need > 0)
    wide_a, wide_b = (
        per_panel(np.maximum, x) > k // underflow_check.LITTLE for x in (tiny_a, tiny_b)
    )
    stages, stage = ceil_div(k, in_place.DEPTH), np.arange(k) // in_place.DEPTH
    seen = stage % max(min(underflow_check.LITTLE, stages // underflow_check.LEAST_STAGES), 1) == 0
    summed = stage % ceil_div(stages, most_stages) == 0
    size, forecast = a @ b.mT, a[..., seen] @ b[..., seen].mT / seen.mean()
    reached = size if summed.all() else a[..., summed] @ b[..., summed].mT
    unsafe, off_course = (
        per_tile(np.logical_or, (size > 0) & (x < need)) for x in (reached, forecast)
    )
    return unsafe | (wide_a & wide_b.mT & off_course)


def recovered_images(a: Cast, b: Cast, recovered: np.ndarray) -> np.ndarray:
    """The tiles whose mirror image is recovered, where the keys show that B is A's transpose."""
    copied = per_panel(np.logical_and, a.keys == b.keys)
    return recovered.mT & copied & copied.mT


def meets(error: np.ndarray, norm: np.ndarray, entries: np.ndarray, options: Options) -> np.ndarray:
    budget = options.tau * norm + options.atol * np.sqrt(entries)
    return options.has_tolerance & (error * (1 + options.tau) <= budget)


def choose_engines(
    engines: Sequence[Engine], hazards: np.ndarray, suffices: Callable[[Engine], np.ndarray | bool]
) -> np.ndarray:
    """Per tile, the code of the first of `engines` that copes with its hazards, and suffices."""
    suited = [(hazards & ~x.copes_with == 0) & suffices(x) for x in engines]
    codes = [recovery.code_of(x) for x in engines]
    return np.select(suited, codes, recovery.code_of(last_resort(engines)))
