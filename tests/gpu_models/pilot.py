"""The pilots in NumPy."""

import math

import numpy as np

from tsr_cutlass._gemm import bound
from tsr_cutlass._gemm.bound import TILE
from tsr_cutlass._gemm.cast.pilot import COLUMNS, COUNT, MISSES_TO_SKIP, SIDE, SIZE_BIAS, Truncation
from tsr_cutlass._gemm.options import Options
from tsr_cutlass._gemm.reference.cast import Cast, hashed
from tsr_cutlass._gemm.summation import Summation

_DROPPED_BITS = 13  # of FP32's, by FP16


class _Rows:
    """One pilot's rows of an operand, and the statistics of their panel at a few k."""

    def __init__(self, x: np.ndarray, cast: Cast, matrix: tuple[np.intp, ...], dice: int) -> None:
        own = tuple(
            i % n for i, n in zip(matrix[len(matrix) + 2 - x.ndim :], x.shape, strict=False)
        )
        k, start = x.shape[-1], dice % (x.shape[-2] // SIDE) * SIDE
        self.place, panel = slice(start, start + SIDE), start // TILE
        self.values = x[own][self.place]
        below = self.values.view(np.uint32) >> _DROPPED_BITS
        low, high = ((bits << _DROPPED_BITS).view(np.float32) for bits in (below, below + 1))
        self.squares = np.square(self.values).sum(0)
        self.variance = ((self.values - low) * (high - self.values)).sum(0)  # of their rounding

        sampled = (*own, panel, k * np.arange(COLUMNS) // COLUMNS)
        self.x, self.v, self.w = cast.x[sampled], cast.v[sampled], cast.w[sampled]


def _bound(a: _Rows, b: _Rows, truncation: Truncation) -> float:
    rounding = np.sqrt(a.variance @ b.squares + a.squares @ b.variance)
    walk = np.sqrt(a.squares @ b.squares)
    size = min(SIZE_BIAS * np.sqrt(a.squares * b.squares).sum(), walk * len(a.squares) ** 0.5)
    variance = a.v @ b.x + a.x @ b.v
    share = (a.w @ b.x + a.x @ b.w) / variance if variance > 0 else 0
    dominant = bound.DOMINANT_SIGMAS * rounding * np.sqrt(share)
    return float(
        np.hypot(rounding, truncation.drift * walk + truncation.products * size) + dominant
    )


def skips_first_pass(
    gemm: tuple[np.ndarray, np.ndarray, np.ndarray | None, float],
    casts: tuple[Cast, Cast],
    not_finite: np.ndarray,
    options: Options,
    order: Summation,
) -> bool:
    """`gemm` is A, B transposed, beta*C and alpha."""
    (a, b, c, alpha), truncation = gemm, Truncation.of(order)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    misses, dice = 0, hashed(np.arange(COUNT, dtype=np.uint32) + np.uint32(bound.SEED))
    for down, across, deep in np.stack([dice, hashed(dice), hashed(~dice)], 1).tolist():
        matrix = np.unravel_index(deep % math.prod(batch), batch)
        x, y = _Rows(a, casts[0], matrix, down), _Rows(b, casts[1], matrix, across)
        values = alpha * (x.values @ y.values.T) + (0 if c is None else c[matrix][x.place, y.place])
        error = abs(alpha) * _bound(x, y, truncation)
        budget = options.tau * np.linalg.norm(values.astype(float)) + options.atol * SIDE
        misses += bool(np.isfinite(error) and error > budget)
    return bool(max(misses, COUNT * not_finite.mean()) >= MISSES_TO_SKIP)
