"""How long a product takes, here and in cuDNN's FP32, as measured on Hopper."""

from .._gemm.bound import TILE
from .._gemm.mainloops.pipeline import DEPTH
from .._runtime.layout import ceil_div, round_up
from .._runtime.target import Target
from .geometry import Product
from .kernels import WIDTHS

SLICE_STEP = 2 * DEPTH  # the BF16 engine takes stages in pairs

# A block's seconds for a stage and for the rest of an item, by its width.
_STAGE, _ITEM = {64: 0.5e-6, 128: 0.75e-6}, {64: 2e-6, 128: 3e-6}
_LAUNCHES, _REDUCTION = 12e-6, 3e-6
_SM_BYTES = 20e9  # in a second
_PARTIAL_BYTES = 48 << 20  # at most
_CUDNN_SM_RATE = 0.33e12  # FLOP/s, in the layers that it does best


def width_of(product: Product) -> int:
    return WIDTHS[product.columns > WIDTHS[0]]


def _seconds(target: Target, product: Product, slices: int) -> float:
    width, across = width_of(product), ceil_div(product.columns, TILE)
    items, work, longest = 0, 0.0, 0.0
    for m, k in map(product.extents, product.phases):
        own = ceil_div(k, slices * DEPTH) * _STAGE[width] / target.speed.fp16 + _ITEM[width]
        count = slices * ceil_div(m, TILE) * across
        items, work, longest = items + count, work + count * own, max(longest, own)
    seconds = max(longest, work / items * ceil_div(items, target.sms))
    if slices > 1:
        seconds += _REDUCTION + 4 * items * TILE * width / target.bandwidth(_SM_BYTES)
    return seconds


def slice_depth(target: Target, product: Product) -> int:
    """How much of K each block takes. It depends on the shapes alone, so bits repeat."""
    m, k = product.extents(product.phases[0])
    each = 4 * round_up(m, TILE) * round_up(product.columns, width_of(product))
    most = min(_PARTIAL_BYTES // each, ceil_div(k, 2 * SLICE_STEP), 2 * target.sms)
    counts = range(1, max(most, 1) + 1 if len(product.phases) == 1 else 2)
    return round_up(
        ceil_div(k, min(counts, key=lambda x: _seconds(target, product, x))), SLICE_STEP
    )


def gain(target: Target, product: Product, flops: float, nbytes: int) -> float:
    """cuDNN's seconds less ours, for a product with that arithmetic and arrays of that size."""
    if not product.phases:
        return 0.0
    k = product.extents(product.phases[0])[1]
    moving = nbytes / target.bandwidth(_SM_BYTES)
    casting = 8 * k * round_up(product.columns, width_of(product)) / target.bandwidth(_SM_BYTES)
    ours = max(_seconds(target, product, ceil_div(k, slice_depth(target, product))), moving)
    theirs = max(flops / (target.sms * _CUDNN_SM_RATE * target.speed.fp32), moving)
    return theirs - ours - casting - _LAUNCHES
