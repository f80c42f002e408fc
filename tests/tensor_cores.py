"""How Tensor Cores add products, bit for bit, and each engine's order of operations on them.

The parameters are those of Khattak and Mikaitis (arXiv 2512.07004) and of MMA-Sim (arXiv
2511.10909). BF16 adds as FP16 does. Arrays are float64, and sums run over their last axis.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

INSTRUCTION, STAGE = 16, 32  # their depths
INNER_STAGES, INNER_RUNS = 16, 4  # of the split and bf16 engines, before a compensated addition
RAISE = 2.0**-23  # of every other sum that leaves the split engine's Tensor Cores
SM80_TILT = 2.0**-5  # of its sm80 kernel's last rounding on Hopper, as a share of that
TILT, LEAST_TILTED_DEPTH = 2.0**-25, 256  # of the bf16 engine's last rounding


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


def _is_long(x):
    """Per row: some value has more than 16 significant bits."""
    return (x.astype(np.float32).view(np.uint32) & 0xFF).any(-1)


def _fma(x, y, z):
    """Nearly: the product is exact, but the sum is rounded to FP64 first."""
    return _rounded(x * y + z)


def _stage(small, large, part, core):
    """Each argument lists pairs of parts. The small products go first, 16 of K at a time."""
    for pairs in small, large:
        for k in range(0, large[0][0].shape[-1], INSTRUCTION):
            for x, y in pairs:
                part = mma(x[..., k : k + INSTRUCTION], y[..., k : k + INSTRUCTION], part, core)
    return part


def _cut(a, b, depth):
    return ((a[..., k : k + depth], b[..., k : k + depth]) for k in range(0, a.shape[-1], depth))


def split(a, b, core, promotion, family, depth=None, raising=RAISE):
    """The split engine, on FP32 values that are already scaled into FP16's range.

    Slices of that `depth` are each summed in FP32, and their sum is rounded only once.
    """
    raises = _is_long(a) & _is_long(b)
    raised_turn = 1 if promotion == INSTRUCTION else 0

    def of_slice(a, b):
        total = inner = 0.0
        for turn, pair in enumerate(_cut(a, b, promotion)):
            (high_a, low_a), (high_b, low_b) = (_parts(x, np.float16, 2) for x in pair)
            products = [(high_a, low_b), (low_a, high_b)], [(high_a, high_b)]
            factor = 1 + raising * raises * (turn % 2 == raised_turn)
            if family == "sm80":
                part = _stage(*products, inner, core)
                new = _fma(part, factor, total)
                total, inner = new, _fma(part, factor, _rounded(total - new))
                continue
            inner = _fma(_stage(*products, 0.0, core), factor, inner)
            if (turn + 1) % INNER_STAGES == 0 or (turn + 1) * promotion >= a.shape[-1]:
                total, inner = _promote(total, inner)
        if family == "sm80" and promotion == STAGE:
            tilted = _rounded(total + _fma(total, raising * SM80_TILT, inner))
            return np.where(raises, tilted, total)
        return total

    padding = -a.shape[-1] % STAGE
    a, b = (np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)]) for x in (a, b))
    return _rounded(sum(of_slice(*pair) for pair in _cut(a, b, depth or a.shape[-1])))


def split_fused(a, b, depth=None, raising=RAISE):
    """The split engine with fused conversion, in a quad's first thread. Only `b` is scaled."""
    raises, lift = _is_long(b), 2.0**11

    def of_slice(a, b):
        total, inner, is_long = 0.0, 0.0, False
        for turn, (x, y) in enumerate(_cut(a, b, STAGE)):
            if turn and turn % INNER_STAGES == 0:
                total, inner = _promote(total, inner)
            scale = np.ldexp(1.0, np.maximum(_exponent(np.abs(x).max(-1), FP32_LEAST) - 14, -100))
            high_a, low_a = _parts(x / scale[..., None], np.float16, 2)
            high_b = _rounded(y, np.float16)
            lowered, low_b = (_rounded(z, np.float16) for z in (high_a / lift, (y - high_b) * lift))
            part = _stage([(lowered, low_b), (low_a, high_b)], [(high_a, high_b)], 0.0, HOPPER)
            is_long = is_long | _is_long(x[..., np.arange(x.shape[-1]) % 8 < 2])
            inner = _fma(part, scale * (1 + raising * (raises & is_long) * (turn % 2 == 0)), inner)
        return _rounded(total + inner)

    return _rounded(sum(of_slice(*pair) for pair in _cut(a, b, depth or a.shape[-1])))


def bf16(a, b, core, run_depth, depth=None, tilt=TILT):
    """The bf16 engine, on FP32 values. Its sums leave the Tensor Core after `run_depth`."""
    scale = 2.0**23  # which lifts the last bit of FP32's subnormals into BF16's normal range
    tilt *= a.shape[-1] >= LEAST_TILTED_DEPTH

    def of_run(a, b):
        (high_a, mid_a, low_a), (high_b, mid_b, low_b) = (
            _parts(x * scale, ml_dtypes.bfloat16, 3) for x in (a, b)
        )
        small = (high_a, low_b), (low_a, high_b), (mid_a, mid_b), (high_a, mid_b), (mid_a, high_b)
        part = 0.0
        for x, y in *small, (high_a, high_b):
            part = mma(x, y, part, core, FP32_LEAST)
        return part

    def of_slice(a, b):
        total = inner = 0.0
        for runs in _cut(a, b, INNER_RUNS * run_depth):
            total, inner = _promote(total, inner)
            for step in _cut(*runs, INSTRUCTION):
                inner = _rounded(inner + _rounded(sum(of_run(*x) for x in _cut(*step, run_depth))))
        total, rest = _promote(total, inner)
        return _rounded(total + _fma(total, tilt, rest))

    slices = _cut(a, b, depth or a.shape[-1])
    return _rounded(sum(of_slice(*pair) for pair in slices) / scale**2)
