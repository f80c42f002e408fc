"""The split engine's underflow check in NumPy.

Per-tile arrays have the shape (..., tiles down, tiles across), and per-strip ones a row for each
16 rows of the result.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .. import bound
from ..arguments import STRIP_ROWS
from ..bound import TILE
from ..cast.parts import Trait
from ..recovery import split
from ..recovery.split.underflow import ENTRY_NEED, NORM_NEED, SAFE_RESULT, most_singles
from . import parts
from .parts import Profile
from .tiles import per_panel, per_run, spread

_CHECKED_DEPTH = 16 * split.STEP  # the kernels check their sums once in this much of K


class Context(NamedTuple):
    """What the check needs to know of a call, besides its operands."""

    alpha: float
    is_strict: bool  # see needs_of, in underflow.cuh

    @classmethod
    def of(cls, alpha: float, c: np.ndarray | None, is_line: bool, stacks: bool) -> "Context":
        """`c` is beta*C, which `is_line` if it is broadcast from a row or a column."""
        is_plain = c is None or (is_line and bool((np.abs(c) < SAFE_RESULT).all()))
        return cls(alpha, stacks or not is_plain)


def _per_strip(reduce: np.ufunc, x: np.ndarray) -> np.ndarray:
    return per_run(reduce, x, STRIP_ROWS)


def _count(entries: np.ndarray) -> np.ndarray:
    return _per_strip(np.add, per_panel(np.add, entries.astype(int), -1))


def _conflicts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def one_way(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        selects = (x & Trait.SELECTS != 0) & (y & Trait.INEXACT != 0)
        return selects | (x & Trait.WHOLE != 0) & (y & Trait.WHOLE_INEXACT != 0)

    return (
        one_way(a, b) | one_way(b, a) | (a & b & Trait.WHOLE_WIDE | (a | b) & Trait.NON_FINITE != 0)
    )


def fails(
    a: Profile,
    b: Profile,
    k: int,
    context: Context,
    sizes: Iterable[np.ndarray],
    slack: float = 1,
    true_sizes: Callable[[], np.ndarray] | None = None,
) -> np.ndarray:
    """Per strip. Each of `sizes` bounds every entry's |A|*|B| from below, in scaled units.

    They are read only while some entry is pending. `slack` multiplies what the norm needs.
    `true_sizes` gives |A|*|B| itself, which may clear a strip's last few entries. The kernels
    count those per warp, which may have another shape, so they can differ near the limit.
    """
    (m, _), (n, _) = a.top.shape[-2:], b.top.shape[-2:]
    unit, top, total, tiny, tinier = (
        per_panel(np.maximum, x).mT for x in (b.scale, b.top, b.total, b.tiny_loss, b.tinier_loss)
    )
    large = per_panel(np.minimum, np.where(b.top == 0, k, b.large)).mT

    def loss(of_a: np.ndarray, of_b: np.ndarray) -> np.ndarray:
        lost = np.minimum(of_a * top, a.step * total) + np.minimum(of_b * a.top, b.step * a.total)
        return np.where(a.occupied & per_panel(np.bitwise_or, b.occupied).mT, lost, 0)

    need = NORM_NEED * loss(a.tiny_loss, tiny)
    cleared = (need == 0) | (need <= (a.large + large - k) * bound.LARGE_VALUE**2)
    strict = context.is_strict | ~(
        a.scale * unit * abs(context.alpha) * k < SAFE_RESULT / bound.HALF_MAX**2
    )
    entry = ~cleared * np.where(strict, need, ENTRY_NEED * loss(a.tinier_loss, tinier))
    pending = (spread(entry, TILE, n, -1) > 0) & (b.top.mT != 0)
    lacks_norm = _per_strip(np.logical_or, ~cleared & ~strict)

    rows = ~strict * a.scale
    rows = rows / spread(np.maximum(_per_strip(np.maximum, rows), 2.0**-999), STRIP_ROWS, m, -2)
    columns = b.scale.mT / spread(np.where(unit == 0, 1, unit), TILE, n, -1)
    wanted = _per_strip(np.add, (slack * rows * need) ** 2) * per_panel(np.add, columns**2, -1)
    unread = iter(sizes)
    while (pending.any() or lacks_norm.any()) and (size := next(unread, None)) is not None:
        pending &= size < spread(entry, TILE, n, -1)
        found = _per_strip(np.add, rows**2 * per_panel(np.add, (size * columns) ** 2, -1))
        lacks_norm &= ~(found >= wanted)
    traits = _per_strip(np.bitwise_or, a.traits), per_panel(np.bitwise_or, b.traits).mT
    left = _count(pending)
    failing = left > 0
    few = failing & (left <= most_singles(k))
    if true_sizes and few.any():
        failing &= ~few | (_count(pending & (true_sizes() < spread(entry, TILE, n, -1))) > 0)
    return failing | lacks_norm | _conflicts(*traits)


def _sizes(a: np.ndarray, b: np.ndarray) -> Iterator[np.ndarray]:
    """The lower bounds on |A|*|B| that the kernels take from their running sums."""
    for start in range(0, k := a.shape[-1], _CHECKED_DEPTH):
        end = min(start + _CHECKED_DEPTH, k)
        runs = slice(start, end), slice((end - 1) // split.STEP * split.STEP, end)
        yield np.maximum(*(np.abs(a[..., x] @ b[..., x].mT) for x in runs))
    yield np.abs(a @ b.mT)


def rejects(a: np.ndarray, b: np.ndarray, context: Context) -> np.ndarray:
    """Per tile, whether it fails the check."""
    of_a, of_b = parts.profile(a), parts.profile(b)
    a, b = parts.scaled(a, of_a.scale), parts.scaled(b, of_b.scale)
    strips = fails(
        of_a, of_b, a.shape[-1], context, _sizes(a, b), true_sizes=lambda: np.abs(a) @ np.abs(b).mT
    )
    return per_run(np.logical_or, strips, TILE // STRIP_ROWS)
