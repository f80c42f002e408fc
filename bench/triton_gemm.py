"""A plain Triton GEMM with one fixed tiling, for square sizes that are multiples of 128."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl


@triton.jit
def _square(a: tl.tensor, b: tl.tensor, d: tl.tensor, n: int, precision: tl.constexpr) -> None:
    row, column = tl.swizzle2d(tl.program_id(1), tl.program_id(0), n // 128, n // 128, 8)
    rows, columns = row * 128 + tl.arange(0, 128), column * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, n, 32):
        k = start + tl.arange(0, 32)
        x = tl.load(a + rows[:, None] * n + k[None, :])
        y = tl.load(b + k[:, None] * n + columns[None, :])
        total = tl.dot(x, y, total, input_precision=precision)
    tl.store(d + rows[:, None] * n + columns[None, :], total)


def bind(a: torch.Tensor, b: torch.Tensor, precision: str) -> Callable[[], torch.Tensor]:
    def run() -> torch.Tensor:
        d, n = torch.empty_like(a), len(a)
        _square[n // 128, n // 128](a, b, d, n, precision, num_warps=8, num_stages=3)
        return d

    return run
