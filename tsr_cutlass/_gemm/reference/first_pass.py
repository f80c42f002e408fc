"""The first pass in NumPy."""

from collections.abc import Iterable

import numpy as np

from ..bound import TILE
from ..summation import Summation
from .cast import Cast, panel_maximum
from .tiles import per_tile


def add_products(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In FP64, since the order of BLAS's sums follows a row's place, and equal rows must agree."""
    return (total + a.astype(float) @ b.mT).astype(np.float32)


def _spans(span: range, depth: int) -> list[range]:
    return [range(start, min(start + depth, span.stop)) for start in span[::depth]]


def multiply(a: Cast, b: Cast, order: Summation) -> tuple[np.ndarray, np.ndarray]:
    """The FP16 product P, and per tile the sum of the squared norms of its checkpoints."""
    weights = a.scale * panel_maximum(b.scale).mT  # a panel's columns all count as its largest
    upper = np.arange(a.half.shape[-2])[:, None] % TILE < TILE // 2
    squares = np.zeros(())

    def checkpoint(sums: np.ndarray, weight: np.ndarray | float) -> None:
        nonlocal squares
        squares = squares + per_tile(
            np.add, np.square(np.where(weight, sums * weights * weight, 0))
        )

    def sum_piece(piece: range) -> np.ndarray:
        sums = np.zeros((), np.float32)
        for run in _spans(piece, order.early_segment):
            sums = add_products(sums, *(x.half[..., run.start : run.stop] for x in (a, b)))
            since = run.stop - piece.start - upper * order.early_segment
            checkpoint(sums, (since % order.segment == 0) | (run.stop == piece.stop))
        return sums

    def add_up(parts: Iterable[np.ndarray]) -> np.ndarray:
        total = next(parts := iter(parts))
        for part in parts:
            checkpoint(total := total + part, order.total_weight)
        return total

    slices = _spans(range(order.k), order.slice_depth)
    total = add_up(add_up(map(sum_piece, _spans(one, order.piece))) for one in slices)
    return total * a.scale * b.scale.mT, squares
