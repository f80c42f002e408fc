"""A convolution and its gradients, each as a product that reads its operands in place.

A product relates three arrays. The windows of `source` are a matrix that is never stored, with a
row for each pixel of `image` and a column for each tap and channel of `filter`. Then either

    image = windows · filter        or        filter = windowsᵀ · image

Spatial axes are innermost first, and there are always three. Strides and offsets count elements.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

from .._runtime.abi import Floats, Int, Length, Unsigned
from .._runtime.layout import Layout, Shape, ceil_div, round_up

GROUP = 8  # channels that share a tap: the windows' columns come in such groups
LINE = 32  # channels in a cache line, and in a box of a stage

Axes = Annotated[tuple[Int, ...], Length(3)]


class Settings(NamedTuple):
    """As PyTorch gives them: for each spatial axis, outermost first."""

    stride: Shape
    padding: Shape
    dilation: Shape
    is_transposed: bool = False


class Divisor(NamedTuple):
    """n / value is (n * magic) >> shift, for any n below 2³¹."""

    value: Int
    magic: Unsigned
    shift: Int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return cls(value, ceil_div(1 << shift, value), shift)


class Strided(NamedTuple):
    """An array's first two axes are its images and channels, or for a filter its product's
    columns and the source's channels."""

    data: Floats
    first: Int
    second: Int
    spatial: Axes


class Windows(NamedTuple):
    """Pixel p and tap t read the source at origin + p·step + t·dilation, along each axis."""

    source: Strided
    filter: Strided
    image: Strided
    extents: Axes  # of the source. It is zero outside them
    steps: Axes
    dilations: Axes
    channels: Int  # of the source
    log_run: Int  # that many groups in turn share a tap
    makes_filter: Int


class Phase(NamedTuple):
    """Pixels that have the same taps. Only the gradient of a strided convolution has several."""

    pixels: Annotated[tuple[Divisor, ...], Length(3)]
    taps: Annotated[tuple[Divisor, ...], Length(3)]
    origin: Axes
    image_offset: Int
    filter_offset: Int
    pixel_count: Int  # over all images
    groups: Int


class Product(NamedTuple):
    windows: Windows
    phases: tuple[Phase, ...]  # the longest first
    columns: int
    is_whole: bool = True  # or else some pixels have no taps, and are not written

    def extents(self, phase: Phase) -> tuple[int, int]:
        """M and K."""
        sizes = phase.pixel_count, GROUP * phase.groups
        return sizes[::-1] if self.windows.makes_filter else sizes


class Array(NamedTuple):
    address: int
    layout: Layout

    @property
    def extents(self) -> Shape:
        return _three(self.layout.shape[2:], 1)

    @property
    def spatial(self) -> Shape:
        return _three(self.layout.strides[2:], 0)

    def strided(self, steps: Sequence[int] = (1, 1, 1), swapped: bool = False) -> Strided:
        first, second = self.layout.strides[1::-1] if swapped else self.layout.strides[:2]
        # A step that is never taken may be too large for an int.
        spatial = (x * step % 2**31 for x, step in zip(self.spatial, steps, strict=True))
        return Strided(self.address, first, second, tuple(spatial))


def _three(values: Sequence[int], missing: int) -> Shape:
    return (*values[::-1], missing, missing)[:3]


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _windows(
    source: Array, filter: Strided, image: Strided, steps: Shape, dilations: Shape
) -> Windows:
    channels = source.layout.shape[1]
    # Whole lines suit TMA. Few channels would waste too much of them.
    log_run = 2 if 3 * channels >= 2 * round_up(channels, LINE) else 0
    arrays = source.strided(), filter, image
    return Windows(*arrays, source.extents, steps, dilations, channels, log_run, False)


def _phase(
    windows: Windows,
    images: int,
    pixels: Shape,
    taps: Shape,
    origin: Shape,
    offsets: tuple[int, int] = (0, 0),
) -> Phase:
    divisors = tuple(map(Divisor.of, pixels)), tuple(map(Divisor.of, taps))
    groups = round_up(windows.channels, GROUP << windows.log_run) // GROUP * math.prod(taps)
    return Phase(*divisors, origin, *offsets, images * math.prod(pixels), groups)


# `large` is the input of an ordinary convolution, and `small` is its output. The weight is (small's
# channels, large's channels, taps). A transposed convolution goes from small to large.


def making_small(large: Array, weight: Array, small: Array, settings: Settings) -> Product:
    steps, dilations = _three(settings.stride, 1), _three(settings.dilation, 1)
    origin = tuple(-x for x in _three(settings.padding, 0))
    windows = _windows(large, weight.strided(), small.strided(), steps, dilations)
    phase = _phase(windows, large.layout.shape[0], small.extents, weight.extents, origin)
    return Product(windows, (phase,), small.layout.shape[1])


def making_weight(large: Array, weight: Array, small: Array, settings: Settings) -> Product:
    is_pointwise = {*weight.extents, *settings.stride} == {1} and not any(settings.padding)
    if is_pointwise and large.layout.shape[1] < small.layout.shape[1]:
        # The two arrays can change places, and only the image is cast.
        shape, strides, dtype = weight.layout
        swapped = Layout((*shape[1::-1], *shape[2:]), (*strides[1::-1], *strides[2:]), dtype)
        large, weight, small = small, Array(weight.address, swapped), large
    product = making_small(large, weight, small, settings)
    return product._replace(windows=product.windows._replace(makes_filter=True))


Maker = Callable[[Array, Array, Array, Settings], Product]


class _AxisPhase(NamedTuple):
    first_pixel: int
    pixels: int
    first_tap: int
    taps: int
    origin: int


def _axis_phases(
    extent: int, taps: int, stride: int, padding: int, dilation: int
) -> list[_AxisPhase]:
    """Large's position i meets tap t at small's position (i + padding - t·dilation) / stride."""
    found, period = [], stride // math.gcd(stride, dilation)
    for tap in range(min(taps, period)):
        origin, first = divmod(tap * dilation - padding, stride)
        if first < extent:
            counts = ceil_div(extent - first, stride), ceil_div(taps - tap, period)
            found.append(_AxisPhase(first, counts[0], tap, counts[1], -origin))
    return found


def making_large(large: Array, weight: Array, small: Array, settings: Settings) -> Product:
    strides, dilations = _three(settings.stride, 1), _three(settings.dilation, 1)
    axes = large.extents, weight.extents, strides, _three(settings.padding, 0), dilations
    shared = list(map(math.gcd, strides, dilations))
    periods = [x // y for x, y in zip(strides, shared, strict=True)]
    backwards = tuple(-x // y for x, y in zip(dilations, shared, strict=True))
    filter, image = weight.strided(periods, swapped=True), large.strided(strides)
    windows = _windows(small, filter, image, (1, 1, 1), backwards)
    (images, channels, *_), phases = large.layout.shape, []
    for own in itertools.product(*map(_axis_phases, *axes)):
        first_pixels, pixels, first_taps, taps, origin = zip(*own, strict=True)
        offsets = _dot(first_pixels, large.spatial), _dot(first_taps, weight.spatial)
        phases.append(_phase(windows, images, pixels, taps, origin, offsets))
    is_whole = sum(x.pixel_count for x in phases) == images * math.prod(large.extents)
    return Product(windows, tuple(sorted(phases, key=lambda x: -x.groups)), channels, is_whole)


def products(arrays: dict[str, Array], settings: Settings) -> dict[str, Product]:
    """By what they make. `arrays` has x, w, and either y or d_y, with any of d_x and d_w."""

    def product(making: Maker, x: str, w: str, y: str) -> Product:
        large, small = (y, x) if settings.is_transposed else (x, y)
        return making(arrays[large], arrays[w], arrays[small], settings)

    forward, backward = (making_small, making_large)[:: -1 if settings.is_transposed else 1]
    wanted = {
        "y": (forward, "x", "w", "y"),
        "d_x": (backward, "d_x", "w", "d_y"),
        "d_w": (making_weight, "x", "d_w", "d_y"),
    }
    return {name: product(*x) for name, x in wanted.items() if name in arrays}
