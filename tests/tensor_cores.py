"""How Tensor Cores add products, bit for bit, and each engine's order of operations on them.

The parameters are those of Khattak and Mikaitis (arXiv 2512.07004) and of MMA-Sim (arXiv
2511.10909). BF16 adds as FP16 does. Arrays are float64, and sums run over their last axis.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

INSTRUCTION = 16  # its depth


class Core(NamedTuple):
    capability: int
    products: int  # in one block, which is aligned and added at once
    bits: int  # of fraction, kept when they are aligned


AMPERE = Core(80, 8, 24)  # and Ada
HOPPER = Core(90, 16, 25)  # and Blackwell
FP16_LEAST, FP32_LEAST = -14, -126  # normal exponents. BF16's is FP32's


def _exponent(x, least):
    return np.where(x == 0, -999, np.maximum(np.frexp(x)[1] - 1, least))


def truncated(x):
    """To FP32, towards zero."""
    last = np.ldexp(1.0, np.maximum(_exponent(x, FP32_LEAST), FP32_LEAST) - 23)
    return np.trunc(x / last) * last


def mma(a, b, c, core, least=FP16_LEAST):
    """c + the sum of a·b, in one chain. A product is aligned by its factors' exponents."""
    for start in range(0, a.shape[-1], core.products):
        x, y = (side[..., start : start + core.products] for side in (a, b))
        top = (_exponent(x, least) + _exponent(y, least)).max(-1)
        top = np.maximum(top, _exponent(c, FP32_LEAST))
        step = np.ldexp(1.0, np.maximum(top, -133) - core.bits)
        c = truncated((np.trunc(x * y / step[..., None]).sum(-1) + np.trunc(c / step)) * step)
    return c


def _rounded(x, dtype=np.float32):
    return np.asarray(x).astype(dtype).astype(float)


def _parts(x, dtype, count):
    parts = []
    for _ in range(count):
        parts.append(_rounded(x - sum(parts), dtype))
    return parts


def _promote(total, part):
    """A compensated addition in FP32: the new total, and what it could not take."""
    new = _rounded(total + part)
    return new, _rounded(part - _rounded(new - total))


def split(a, b, core, promotion, family):
    """The split engine, on FP32 values that are already scaled into FP16's range."""
    (high_a, low_a), (high_b, low_b) = (_parts(x, np.float16, 2) for x in (a, b))
    total = inner = 0.0
    starts = range(0, a.shape[-1], promotion)
    for done, start in enumerate(starts, 1):
        steps = [
            np.s_[..., k : k + INSTRUCTION] for k in range(start, start + promotion, INSTRUCTION)
        ]
        part = inner if family == "sm80" else 0.0
        for k in steps:
            part = mma(low_a[k], high_b[k], mma(high_a[k], low_b[k], part, core), core)
        for k in steps:
            part = mma(high_a[k], high_b[k], part, core)
        inner = part if family == "sm80" else _rounded(inner + part)
        if family == "sm80" or done % 16 == 0 or done == len(starts):
            total, inner = _promote(total, inner)
    return total


def sliced(engine, a, b, depth):
    """The split engine's slices, each in FP32, whose sum is rounded only once."""
    starts = range(0, a.shape[-1], depth)
    return _rounded(sum(engine(a[..., k : k + depth], b[..., k : k + depth]) for k in starts))


def bf16(a, b, core, depth, inner_depth=64):
    """The bf16 engine, on FP32 values. `depth` is that of one high·high instruction."""
    scale = 2.0**23  # which lifts the last bit of FP32's subnormals into BF16's normal range
    (high_a, mid_a, low_a), (high_b, mid_b, low_b) = (
        _parts(x * scale, ml_dtypes.bfloat16, 3) for x in (a, b)
    )
    small = (high_a, low_b), (low_a, high_b), (mid_a, mid_b), (high_a, mid_b), (mid_a, high_b)
    total = inner = 0.0
    for start in range(0, a.shape[-1], INSTRUCTION):
        end, part = start + INSTRUCTION, 0.0
        for x, y in small:
            part = mma(x[..., start:end], y[..., start:end], part, core, FP32_LEAST)
        for k in (np.s_[..., k : k + depth] for k in range(start, end, depth)):
            inner = _rounded(inner + mma(high_a[k], high_b[k], part, core, FP32_LEAST))
            part = 0.0
        if end % inner_depth == 0 or end >= a.shape[-1]:
            total, inner = _promote(total, inner)
    return _rounded(total / scale**2)
