"""NumPy reductions over the panels and tiles of stacks of matrices."""

import numpy as np

from ..bound import TILE
from ..problem import Problem


def per_panel(reduce: np.ufunc, x: np.ndarray, axis: int = -2) -> np.ndarray:
    starts = np.arange(0, x.shape[axis], TILE)
    if axis == -1 or x.shape[-1] < TILE or not x.size:
        return reduce.reduceat(x, starts, axis)
    # reduceat would walk down one column at a time.
    panels = [reduce.reduce(x[..., i : i + TILE, :], -2, keepdims=True) for i in starts]
    return np.concatenate(panels, -2)


def per_tile(reduce: np.ufunc, x: np.ndarray) -> np.ndarray:
    return per_panel(reduce, per_panel(reduce, x, -1))


def per_entry(tiles: np.ndarray, m: int, n: int) -> np.ndarray:
    """Each tile's value at all of its entries."""
    return tiles.repeat(TILE, -2).repeat(TILE, -1)[..., :m, :n]


def tile_norms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(per_tile(np.add, np.square(x, dtype=np.float64)))


def tile_entries(m: int, n: int) -> np.ndarray:
    return np.outer(*(np.minimum(size - np.arange(0, size, TILE), TILE) for size in (m, n)))


def pooled(reduce: np.ufunc, x: np.ndarray, problem: Problem) -> np.ndarray:
    """Each matrix's row of x, reduced over the stacked matrices that share its tile."""
    together, rows = TILE // problem.m, x.reshape(-1, problem.stack, x.shape[-1])
    pools = reduce.reduceat(rows, np.arange(0, problem.stack, together), 1)
    return pools.repeat(together, 1)[:, : problem.stack].reshape(x.shape)
