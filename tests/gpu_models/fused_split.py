"""The split engine with fused conversion, in NumPy."""

from collections.abc import Sequence

import numpy as np

from tsr_cutlass._gemm import bound
from tsr_cutlass._gemm.arguments import STRIP_ROWS
from tsr_cutlass._gemm.bound import TILE
from tsr_cutlass._gemm.cast.parts import LIFT, Trait
from tsr_cutlass._gemm.mainloops import pipeline
from tsr_cutlass._gemm.recovery.split.fused import (
    FUSED_STEP,
    FUSED_TINIER,
    INNER_STAGES,
    LARGEST_TOP,
    LEAST_SCALE,
    STAGE_TOP,
)
from tsr_cutlass._gemm.reference import parts, underflow
from tsr_cutlass._gemm.reference.cast import row_scales
from tsr_cutlass._runtime.layout import ceil_div

_OWN_VALUES = 8  # of a row's stage, in one thread. Where one is tiny, all count as tiny


def _by_thread(stage: np.ndarray) -> list[np.ndarray]:
    """The values of each of the four threads that share a row."""
    return [stage[..., np.arange(stage.shape[-1]) // 2 % 4 == i] for i in range(4)]


def _losing(values: np.ndarray, below: float) -> np.ndarray:
    """Per row, how many of a stage's scaled values count as tiny."""
    found = _by_thread((values != 0) & (np.abs(values) < below))
    return _OWN_VALUES * np.sum([x.any(-1, keepdims=True) for x in found], 0)


def _profile(
    a: np.ndarray, tops: np.ndarray, tiny: np.ndarray, tinier: np.ndarray
) -> parts.Profile:
    """The last three are as split_fused_sm90.cuh's Row has them."""
    top = np.fmax.reduce(np.abs(a), -1, keepdims=True).astype(float)
    scale = row_scales(np.fmax(top, LEAST_SCALE * STAGE_TOP))
    may_be_whole = top >= np.where(parts.fractions(a) % 2, 2**23, 1)
    traits = parts.traits_of(a, tiny > 0, tops == top, may_be_whole)
    traits = np.where(top < 2**11, traits & ~int(Trait.WHOLE_WIDE | Trait.WHOLE_INEXACT), traits)
    total = np.fmin(_OWN_VALUES * tops / scale, np.inf)
    losses = FUSED_STEP * tiny / scale, FUSED_STEP * tinier / scale
    traits = np.where(top < LARGEST_TOP, traits, Trait.NON_FINITE)
    return parts.Profile(
        scale, top / scale, total, FUSED_STEP, *losses, 0 * top, np.full(top.shape, -1), traits
    )


def _multiply_slice(
    a: np.ndarray, high_b: np.ndarray, low_b: np.ndarray
) -> tuple[np.ndarray, parts.Profile, np.ndarray]:
    """The product in B's scaled units, A's profile, and the sizes for the underflow check."""
    total = inner = part = tops = tiny = tinier = np.zeros(())
    for stage in range(ceil_div(a.shape[-1], pipeline.DEPTH)):
        if stage % INNER_STAGES == 0:
            total, inner = total + inner, np.zeros(())
        at = np.s_[..., stage * pipeline.DEPTH : (stage + 1) * pipeline.DEPTH]
        top = np.fmax.reduce(np.abs(a[at]), -1, keepdims=True).astype(float)
        scale = np.ldexp(0.5, np.frexp(np.fmax(top / STAGE_TOP, LEAST_SCALE))[1])
        high, low = (x.astype(float) for x in parts.split(parts.scaled(a[at], scale)))
        part = (high @ high_b[at].mT + high @ low_b[at].mT + low @ high_b[at].mT) * scale
        inner = inner + part
        for own in _by_thread(np.abs(a[at])):
            tops = tops + np.fmax.reduce(own, -1, keepdims=True, initial=0)
        tiny = tiny + _losing(a[at] / scale, bound.SPLIT_TINY) * scale
        tinier = tinier + _losing(a[at] / scale, FUSED_TINIER) * scale
    profile = _profile(a, tops, tiny, tinier)
    sizes = (np.abs(total) + np.maximum(np.abs(inner), np.abs(part))) / profile.scale
    return total + inner, profile, sizes


def multiply(
    a: np.ndarray, b: np.ndarray, slices: Sequence[slice], context: underflow.Context
) -> tuple[np.ndarray, np.ndarray]:
    """The product, and which of its entries lie in strips that are kept."""
    of_b = parts.profile(b, lifted=True)
    high_b, low_b = parts.split(parts.scaled(b, of_b.scale), LIFT)
    slack = 2 * len(slices) ** 0.5 if len(slices) > 1 else 1
    product, failed = np.zeros((1, 1)), np.zeros((1, 1), bool)
    for k in slices:
        part, of_a, sizes = _multiply_slice(a[..., k], high_b[..., k], low_b[..., k])
        product = product + part
        failed = failed | underflow.fails(of_a, of_b, b.shape[-1], context, [sizes], slack)
    m, n = product.shape[-2:]
    return product * of_b.scale.mT, ~failed.repeat(STRIP_ROWS, -2).repeat(TILE, -1)[..., :m, :n]
