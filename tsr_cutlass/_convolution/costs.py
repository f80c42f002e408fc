"""How long a product takes, here and in cuDNN's FP32, as measured on Hopper."""

import functools
import itertools
from typing import NamedTuple

from .._gemm.bound import TILE
from .._gemm.mainloops.pipeline import DEPTH
from .._runtime.layout import ceil_div, round_up
from .._runtime.target import Target
from . import loading
from .geometry import Product
from .kernels import MOST_PHASES, WIDTHS
from .loading import Loading

SLICE_STEP = 2 * DEPTH  # the BF16 engine takes stages in pairs

# A block's seconds for a stage, and for the rest of an item, by its width.
_STAGE = {
    Loading.GATHERED: {64: 0.87e-6, 128: 1.3e-6},
    Loading.POINTWISE: {64: 0.75e-6, 128: 0.97e-6},
    Loading.MAPPED: {64: 0.7e-6, 128: 0.92e-6},
    Loading.COPIED: {64: 0.7e-6, 128: 0.92e-6},
    Loading.PRESPLIT: {64: 0.48e-6, 128: 0.7e-6},
}
_ITEM = {64: 2e-6, 128: 3.5e-6}
_LAUNCHES, _REDUCTION = 10e-6, 5e-6
_SM_BYTES = 20e9  # in a second
_SECTOR = 8  # floats in the 32 bytes that a memory access moves at least
_UNCACHED = 0.5  # the share of a filter's strided reads that miss the cache
_CUDNN_MOVING = 2  # its least time, over that of reading and writing each array once
_PARTIAL_BYTES = 48 << 20  # at most
_CUDNN_SM_RATE, _WINOGRAD_SM_RATE = 0.2e12, 0.36e12  # FLOP/s. The second is for unstrided filters


class Choice(NamedTuple):
    """It depends on the shapes and the GPU alone, so bits repeat."""

    seconds: float
    loading: Loading
    slice_depth: int  # how much of K each block takes


def width_of(product: Product) -> int:
    return WIDTHS[product.columns > WIDTHS[0]]


def _estimate(target: Target, product: Product, way: Loading, depth: int) -> Choice:
    width, across = width_of(product), ceil_div(product.columns, TILE)
    stage = _STAGE[way][width] / target.speed.fp16
    items, work, longest, moved = 0, 0.0, 0.0, 0
    for m, k in map(product.extents, product.phases):
        own, slices = ceil_div(min(k, depth), DEPTH) * stage + _ITEM[width], ceil_div(k, depth)
        count = slices * ceil_div(m, TILE) * across
        items, work, longest = items + count, work + count * own, max(longest, own)
    seconds = max(longest, work / items * ceil_div(items, target.sms))
    if slices > 1:
        seconds, moved = seconds + _REDUCTION, 4 * items * TILE * width
    if way.copies:
        moved += 2 * loading.copy_bytes(product)
    return Choice(seconds + moved / target.bandwidth(_SM_BYTES), way, depth)


@functools.lru_cache(16)
def choose(target: Target, product: Product) -> Choice:
    m, k = product.extents(product.phases[0])
    each = 4 * round_up(m, TILE) * round_up(product.columns, width_of(product))
    most = min(_PARTIAL_BYTES // each, ceil_div(k, 2 * SLICE_STEP), 2 * target.sms)
    counts = range(1, max(most, 1) + 1 if len(product.phases) == 1 else 2)
    depths = {round_up(ceil_div(k, x), SLICE_STEP) for x in counts}
    return min(
        _estimate(target, product, *x) for x in itertools.product(loading.choices(product), depths)
    )


def rounds(product: Product) -> list[Product]:
    """The product in parts of at most MOST_PHASES phases. Each has its own launches."""
    starts = range(0, len(product.phases), MOST_PHASES)
    return [product._replace(phases=product.phases[i : i + MOST_PHASES]) for i in starts]


def _extra_bytes(product: Product) -> float:
    """What `choose` leaves out: the second operand's cast, and what strided accesses waste."""
    windows, phases, n, _ = product
    (m, _), k = product.extents(phases[0]), sum(product.extents(x)[1] for x in phases)
    in_filter = min(windows.filter.second, _SECTOR) - 1
    wasted = m * in_filter if windows.makes_filter else k * in_filter * _UNCACHED
    if len(phases) > 1 and windows.image.second > 1:
        wasted += len(phases) * m * (min(windows.image.spatial[0], _SECTOR) - 1)
    return 8 * k * round_up(n, width_of(product)) + 4 * n * wasted


def most_gain(target: Target, flops: float, nbytes: int) -> float:
    """An upper bound on `gain`, which spares a small layer the planning."""
    moving = nbytes / target.bandwidth(_SM_BYTES)
    return _in_cudnn(target, flops, moving, _CUDNN_SM_RATE) - moving - _LAUNCHES


def _in_cudnn(target: Target, flops: float, moving: float, rate: float) -> float:
    return max(flops / (target.sms * rate * target.speed.fp32), _CUDNN_MOVING * moving)


def gain(target: Target, product: Product, flops: float, nbytes: int) -> float:
    """cuDNN's seconds less ours, for a product with that arithmetic and arrays of that size."""
    if not product.phases:
        return 0.0
    moving, extra = (x / target.bandwidth(_SM_BYTES) for x in (nbytes, _extra_bytes(product)))
    each = [choose(target, x).seconds for x in rounds(product)]
    has_taps = any(x.value > 1 for x in product.phases[0].taps)
    is_unstrided = product.is_whole and len(product.phases) == 1 and max(product.windows.steps) == 1
    rate = _WINOGRAD_SM_RATE if has_taps and is_unstrided else _CUDNN_SM_RATE
    theirs = _in_cudnn(target, flops, moving, rate)
    return theirs - max(sum(each), moving) - extra - _LAUNCHES * len(each)
