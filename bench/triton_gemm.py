"""A plain Triton GEMM in the best of a few tilings, for square sizes that are multiples of 256."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .replays import seconds_of


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_TILINGS = (
    _Tiling(128, 128, 32, warps=8, stages=3),
    _Tiling(128, 128, 64, warps=8, stages=2),
    _Tiling(128, 64, 32, warps=4, stages=3),
    _Tiling(64, 64, 32, warps=4, stages=4),
)


@triton.jit
def _square(
    a: tl.tensor,
    b: tl.tensor,
    d: tl.tensor,
    n: int,
    precision: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row, column = tl.swizzle2d(tl.program_id(1), tl.program_id(0), n // height, n // width, 8)
    rows, columns = row * height + tl.arange(0, height), column * width + tl.arange(0, width)
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, n, depth):
        k = start + tl.arange(0, depth)
        x = tl.load(a + rows[:, None] * n + k[None, :])
        y = tl.load(b + k[:, None] * n + columns[None, :])
        total = tl.dot(x, y, total, input_precision=precision)
    tl.store(d + rows[:, None] * n + columns[None, :], total)


def _run(a: torch.Tensor, b: torch.Tensor, precision: str, tiling: _Tiling) -> torch.Tensor:
    d, n = torch.empty_like(a), len(a)
    rows, columns, depth, warps, stages = tiling
    launch = _square[n // columns, n // rows]
    launch(a, b, d, n, precision, rows, columns, depth, num_warps=warps, num_stages=stages)
    return d


def bind(a: torch.Tensor, b: torch.Tensor, precision: str) -> Callable[[], torch.Tensor]:
    times = {}
    for tiling in _TILINGS:
        run = functools.partial(_run, a, b, precision, tiling)
        with contextlib.suppress(triton.OutOfResources):  # of shared memory, on a smaller GPU
            run()  # compiles it, and keeps the GPU busy while the host gets ahead
            times[run] = seconds_of(run, repeats=max(1, 4096 // len(a)))
    return min(times, key=times.__getitem__)
