"""Data for nearest neighbours. Each family gives float32 vectors, for queries and points alike."""

from collections.abc import Callable

import numpy as np

Rng = np.random.Generator
Shape = tuple[int, int]


def _around(rng: Rng, shape: Shape, centres: int, spread: float) -> np.ndarray:
    own = rng.standard_normal((centres, shape[1]))[rng.integers(centres, size=shape[0])]
    return own + spread * rng.standard_normal(shape, np.float32)


def _rounded_alike(rng: Rng, shape: Shape) -> np.ndarray:
    """Few distinct values, so FP16's errors add up instead of averaging out."""
    return rng.choice([-1.0003, 0, 1.0003], shape) * (1 + 1e-4 * rng.random((shape[0], 1)))


def _gaussian(rng: Rng, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


_FAMILIES: dict[str, Callable[[Rng, Shape], np.ndarray]] = {
    "Gaussian": _gaussian,
    "far from the origin": lambda rng, shape: 1e4 + _gaussian(rng, shape),
    "tight clusters far apart": lambda rng, shape: 1e3 * _around(rng, shape, 20, 1e-5),
    "thousands of copies": lambda rng, shape: _around(rng, shape, 3, 0),
    "near copies": lambda rng, shape: _around(rng, shape, 3, 1e-7),
    "rows from 1e-8 to 1e8": lambda rng, shape: (
        _gaussian(rng, shape) * 10 ** rng.uniform(-8, 8, (shape[0], 1))
    ),
    "a few wild rows": lambda rng, shape: (
        _gaussian(rng, shape) * np.where(rng.random((shape[0], 1)) < 0.002, 1e30, 1)
    ),
    "tiny": lambda rng, shape: 1e-15 * _gaussian(rng, shape),
    "huge": lambda rng, shape: 1e15 * _gaussian(rng, shape),
    "on a line, in order": lambda rng, shape: (
        np.linspace(1, 0, shape[0])[:, None] * np.ones(shape[1]) + 1
    ),
    "errors that add up": _rounded_alike,
}
FAMILIES = tuple(_FAMILIES)


def drawn(family: str, queries: int, points: int, width: int, seed: int = 0) -> list[np.ndarray]:
    """The queries and the points."""
    x = _FAMILIES[family](np.random.default_rng(seed), (points + queries, width)).astype(np.float32)
    return [x[points:], x[:points]]
