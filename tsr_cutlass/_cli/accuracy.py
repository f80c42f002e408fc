"""Measures a product's error against float64, on a sample of its tiles if it is large."""

import math
from typing import NamedTuple

import numpy as np
import scipy.linalg

from .._gemm.bound import TILE
from .._gemm.problem import Problem

_MOST_TERMS = 2048**3  # about a second of a CPU's float64 arithmetic
_FEWEST_TILES, _MOST_TILES = 16, 1024


class Errors(NamedTuple):
    """Relative, in the Frobenius norm."""

    overall: float
    worst_tile: float


def _norm(x: np.ndarray) -> float:
    """BLAS scales a vector's entries, so their squares neither overflow nor underflow."""
    return float(scipy.linalg.norm(x.ravel(), check_finite=False))


def _share(error: float, norm: float) -> float:
    if not error:
        return 0.0
    return error / norm if norm and math.isfinite(error) else math.inf


class Reference:
    """Tiles of the float64 product. Its entries that are inf or NaN are left out."""

    def __init__(self, a: np.ndarray, b: np.ndarray, problem: Problem) -> None:
        m, n, batch = problem.m, problem.n, problem.batch
        self._shape, grid = (*batch, m, n), (*batch, math.ceil(m / TILE), math.ceil(n / TILE))
        a = np.broadcast_to(a, (*batch, m, problem.k))
        b = np.broadcast_to(b[:, None] if problem.vector_b else b, (*batch, problem.k, n))
        terms = max(1, min(m, TILE) * min(n, TILE) * problem.k)
        self.total = math.prod(grid)
        self.count = min(self.total, _MOST_TILES, max(_FEWEST_TILES, _MOST_TERMS // terms))
        wide = np.complex128 if problem.is_complex else np.float64
        self._tiles = []
        for number in np.random.default_rng(0).choice(self.total, self.count, replace=False):
            *matrix, i, j = np.unravel_index(number, grid)
            rows, columns = (slice(x * TILE, (x + 1) * TILE) for x in (i, j))
            with np.errstate(all="ignore"):
                exact = a[*matrix, rows].astype(wide) @ b[*matrix, :, columns].astype(wide)
            self._tiles.append(((*matrix, rows, columns), exact))
        self.is_finite = all(np.isfinite(exact).all() for _, exact in self._tiles)

    def errors(self, result: np.ndarray) -> Errors:
        result, errors, norms = result.reshape(self._shape), [], []
        for where, exact in self._tiles:
            finite = np.isfinite(exact)
            errors.append(_norm(result[where][finite] - exact[finite]))
            norms.append(_norm(exact[finite]))
        overall = _share(math.hypot(*errors), math.hypot(*norms))
        return Errors(overall, max(map(_share, errors, norms), default=0.0))
