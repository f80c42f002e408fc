"""How the split engine loads a product's windows."""

import enum
import math

from .._gemm.bound import TILE
from .._runtime.layout import dense_strides, round_up
from .._runtime.program import TiledMap
from .geometry import LINE, Phase, Product, Strided

_CORNERS, _LARGEST_OFFSET, _LARGEST_STEP = range(-16, 16), 31, 8  # im2col's limits, in five axes
_LEAST_MAPPED = 1 << 15  # elements. Drivers up to CUDA 13.1 encode a smaller array's map wrongly
_SPARE_BYTES = 64 << 20  # for the channels that pad a copy


class Loading(enum.IntEnum):
    GATHERED = 0  # by cp.async, a value at a time. It takes any array, and slows the multipliers
    POINTWISE = 1  # by cp.async, four pixels at a time: one tap, on contiguous pixels
    MAPPED = 2  # by TMA's im2col mode, from a source with contiguous channels
    COPIED = 3  # likewise, from a channels-last copy of the source
    PRESPLIT = 4  # likewise, from such a copy in FP16 parts: see presplit.cuh

    @property
    def copies(self) -> bool:
        return self >= Loading.COPIED


def images_of(product: Product) -> int:
    phase = product.phases[0]
    return phase.pixel_count // math.prod(x.value for x in phase.pixels)


def copy_bytes(product: Product) -> int:
    w = product.windows
    return 4 * images_of(product) * math.prod(w.extents) * round_up(w.channels, LINE)


def channels_last(product: Product, address: int) -> Strided:
    w = product.windows
    shape = 1, *w.extents[::-1], round_up(w.channels, LINE)
    first, *spatial, _ = dense_strides(shape)
    return Strided(address, first, 1, tuple(spatial[::-1]))


def _corners(product: Product, phase: Phase) -> tuple[list[int], list[int], list[int]]:
    """The lower and upper corners of the box that the windows' first positions fill, and how far
    the taps reach past those."""
    w, lower, upper, reaches = product.windows, [], [], []
    for axis, (pixels, taps) in enumerate(zip(phase.pixels, phase.taps, strict=True)):
        reach = (taps.value - 1) * w.dilations[axis]
        lower.append(phase.origin[axis] + min(reach, 0))
        upper.append(lower[-1] + (pixels.value - 1) * w.steps[axis] + 1 - w.extents[axis])
        reaches.append(abs(reach))
    return lower, upper, reaches


def tensor_map(product: Product, phase: Phase, address: int, way: Loading) -> TiledMap:
    """Of the source, or of its copy."""
    w = product.windows
    dims = round_up(w.channels, LINE if way.copies else 1), *w.extents, images_of(product)
    strides = dense_strides(dims[::-1])[-2::-1]
    lower, upper, _ = _corners(product, phase)
    box, im2col = (LINE, LINE if w.makes_filter else TILE), (tuple(lower), tuple(upper), w.steps)
    return TiledMap(address, "float32", dims, tuple(4 * n for n in strides), box, 128, im2col)


def choices(product: Product) -> list[Loading]:
    w, phase = product.windows, product.phases[0]
    pixels, has_planes = math.prod(w.extents), w.source.second == math.prod(w.extents)
    reads_each_once = all(
        (own.value, taps.value, origin, step) == (extent, 1, 0, 1)
        for own, taps, origin, step, extent in zip(*phase[:3], w.steps, w.extents, strict=True)
    )
    is_alike = all(x[:3] == phase[:3] for x in product.phases)
    is_pointwise = has_planes and reads_each_once and is_alike and not pixels % 4
    found = [Loading.POINTWISE if is_pointwise else Loading.GATHERED]
    elements = images_of(product) * pixels * w.channels
    fits = w.log_run > 0 and max(w.steps) <= _LARGEST_STEP and elements >= _LEAST_MAPPED
    for lower, upper, reaches in (_corners(product, x) for x in product.phases):
        fits &= all(x in _CORNERS for x in lower + upper) and max(reaches) <= _LARGEST_OFFSET
    results = 0 if w.makes_filter else sum(x.pixel_count for x in product.phases) * product.columns
    may_copy = fits and copy_bytes(product) <= 4 * (elements + results) + _SPARE_BYTES
    if fits and w.source.second == 1 and not w.channels % 4:
        found = [Loading.MAPPED]
    elif may_copy:
        found.append(Loading.COPIED)
    return [*found, Loading.PRESPLIT] if may_copy and not w.makes_filter else found
