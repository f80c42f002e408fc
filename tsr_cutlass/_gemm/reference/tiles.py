"""NumPy reductions over the panels and tiles of stacks of matrices."""

import numpy as np

from ..bound import TILE
from ..problem import Problem


def per_run(reduce: np.ufunc, x: np.ndarray, length: int, axis: int = -2) -> np.ndarray:
    """Reduced over runs of that length along the axis. The last may be shorter."""
    return reduce.reduceat(x, np.arange(0, x.shape[axis], length), axis)


def spread(runs: np.ndarray, length: int, total: int, axis: int = -2) -> np.ndarray:
    """Each run's value at all of its places."""
    return np.take(runs, np.arange(total) // length, axis)


def panels(x: np.ndarray, side: int = TILE, axis: int = -2) -> list[np.ndarray]:
    return np.split(x, range(side, x.shape[axis], side), axis)


def per_panel(reduce: np.ufunc, x: np.ndarray, axis: int = -2) -> np.ndarray:
    if axis == -1 or x.shape[-1] < TILE or not x.size:
        return per_run(reduce, x, TILE, axis)
    # reduceat would walk down one column at a time.
    return np.concatenate([reduce.reduce(own, -2, keepdims=True) for own in panels(x)], -2)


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
    return spread(per_run(reduce, rows, together), together, problem.stack).reshape(x.shape)
