"""The sums for the error bound, as the first pass with fused conversion takes them, unscaled."""

import numpy as np

from tsr_cutlass._gemm import bound
from tsr_cutlass._gemm.arguments import STRIP_ROWS
from tsr_cutlass._gemm.bound import TILE
from tsr_cutlass._gemm.first_pass import fused_pass
from tsr_cutlass._gemm.reference import cast
from tsr_cutlass._gemm.reference.cast import Cast
from tsr_cutlass._gemm.reference.scoring import Sums, commonest
from tsr_cutlass._gemm.reference.tiles import panels, per_panel, per_run
from tsr_cutlass._runtime.layout import ceil_div

_RUN = 4  # of a row's values in one thread. Where one is tiny, all count as tiny


def _largest_groups(keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Per panel: the sum over its strips of the largest joint size of rows that share a key."""
    strips = zip(panels(keys, STRIP_ROWS), panels(sizes, STRIP_ROWS), strict=True)
    largest = np.stack([((x == x.mT) @ size).max(-2) for x, size in strips], -2)
    return per_run(np.add, largest, TILE // STRIP_ROWS)


def _counted_as_tiny(size: np.ndarray, grid: np.ndarray) -> np.ndarray:
    k = size.shape[-1]
    thread = np.arange(k) // bound.MMA_DEPTH * _RUN + np.arange(k) % bound.SAMPLE_RUN // 2
    *rows, columns = np.nonzero((size > 0) & (size < bound.FP16_TINY * grid))
    found = np.zeros((*size.shape[:-1], _RUN * ceil_div(k, bound.MMA_DEPTH)), bool)
    found[*rows, thread[columns]] = True
    return found[..., thread]


def sums(rows: np.ndarray, long: Cast, short: Cast) -> Sums:
    """Per tile of `long`, whose values are `rows`, by `short` transposed."""
    size, k = np.abs(rows, dtype=float), rows.shape[-1]
    grid = cast.sampled_scales(size, may_recast=False) * bound.SHARED_ROOT**2
    in_range = (grid >= fused_pass.LARGEST_ROOT**-2) & (grid <= fused_pass.LARGEST_ROOT**2)
    top, tiny = size.max(-1, keepdims=True), _counted_as_tiny(size, grid)
    misfit = per_panel(np.logical_or, ~(top <= bound.HALF_MAX * grid * in_range))

    squares = fused_pass.SQUARES_MARGIN * (size**2 + tiny * fused_pass.TINY_SQUARE * grid**2)
    by_row, x = squares @ short.x.mT, per_panel(np.add, squares)
    total = per_panel(np.add, by_row)
    variance = fused_pass.MOST_VARIANCE * total + x @ short.v.mT
    peak = fused_pass.MOST_VARIANCE * _largest_groups(long.keys, by_row)
    peak = peak + x @ (commonest(short) * short.w).mT

    lost = fused_pass.LOST_PER_TINY * np.sqrt(tiny.sum(-1, keepdims=True) * by_row)
    units = per_panel(np.maximum, short.scale).mT
    lost += (by_row > 0) * fused_pass.LOST_PER_TERM * k * top * units
    lost = per_run(np.add, np.sqrt(per_run(np.add, lost**2, STRIP_ROWS)), TILE // STRIP_ROWS)
    whole = np.sqrt(k * total)
    return Sums(np.where(misfit, np.inf, variance), peak, whole, bound.WORST_REACH * whole, lost)
