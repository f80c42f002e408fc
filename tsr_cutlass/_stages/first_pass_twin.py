"""The first pass in NumPy."""

import numpy as np

from .._model import bound
from .._model.bound import TILE
from .._model.tiles import per_tile
from .cast_twin import Cast, panel_maximum


def multiply(a: Cast, b: Cast) -> tuple[np.ndarray, np.ndarray]:
    """The FP16 product P, and per tile the sum of the squared norms of its checkpoints."""
    weights = a.scale * panel_maximum(b.scale).mT  # a panel's columns all count as its largest
    total, squares = np.zeros((), np.float32), np.zeros(())
    (rows, k), step = a.half.shape[-2:], bound.EARLY_SEGMENT
    upper = np.arange(rows)[:, None] % TILE < TILE // 2
    for end in range(step, k + step, step):
        part = np.s_[..., end - step : end]
        # In FP64, since the order of BLAS's sums follows a row's place, and equal rows must agree.
        total = (total + a.half[part].astype(float) @ b.half[part].mT).astype(np.float32)
        due = (upper == bool(end % bound.SEGMENT)) | (end >= k)
        squares = squares + per_tile(np.add, np.square(np.where(due, total * weights, 0)))
    return total * a.scale * b.scale.mT, squares
