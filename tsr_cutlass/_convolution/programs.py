"""The launches of a convolution, or of its gradients."""

import math
from collections.abc import Mapping

from .._gemm.arguments import Gemm, Lists, Panels
from .._gemm.arguments import Product as Sizes
from .._gemm.bound import TILE
from .._gemm.cast import parts
from .._gemm.mainloops.pipeline import PipelineParams
from .._gemm.recovery.engine import RawParams, Rejected
from .._gemm.recovery.split.fused import FusedSplitParams
from .._runtime.layout import Layout, ceil_div
from .._runtime.program import Launch, Program, persistent
from .._runtime.structs import Flags, Matrix
from .._runtime.target import Target
from .._runtime.workspace import Workspace, batch_struct, symbol
from . import costs, geometry, loading
from .geometry import Array, Product, Settings
from .kernels import COPY_SIDE, REDUCE_THREADS, ConvolutionParams, kernels
from .loading import Loading

WORDS = (0x3FF << 52,)  # the last slot: the engines' alpha, which is the double 1.0
_ONLY_LIST = 1
_SLICES_IN_FLIGHT = 4  # for a thread of the reduction


def products(layouts: Mapping[str, Layout], settings: Settings) -> dict[str, Product]:
    arrays = {name: Array(symbol(slot), x) for slot, (name, x) in enumerate(layouts.items())}
    return geometry.products(arrays, settings)


def _launches(
    target: Target, product: Product, bias: int, alpha: int, workspace: Workspace
) -> list[Launch]:
    windows, phases, n, _ = product
    m, k = map(max, zip(*map(product.extents, phases), strict=True))
    (_, way, depth), width = costs.choose(target, product), costs.width_of(product)
    slices, down, across = ceil_div(k, depth), ceil_div(m, TILE), ceil_div(n, TILE)
    count = slices * len(phases)
    tiles, take = count * down * across, workspace.take

    flags = Flags(take("flags", 4 * (tiles + 2)), tiles + 2)
    lists = Lists(take("list", 4 * tiles), flags.words + 4 * tiles)
    data, roots = (
        take("parts", 4 * count * across * width * depth),
        take("roots", 4 * count * across * TILE),
    )
    cast = Panels(data, roots, roots, (1,), count, n, across, 0)
    profiles = parts.take_profiles(workspace, "B", count, n)
    partials = take("partial sums", 4 * slices * n * down * TILE) if slices > 1 else 0

    is_mapped, copy, copying, records = way >= Loading.MAPPED, windows.source, 0, 0
    if way.copies:
        nbytes, sides = loading.copy_bytes(product), (math.prod(windows.extents), windows.channels)
        copy = loading.channels_last(product, take("channels-last copy", nbytes))
        records = take("line records", nbytes // 16 * (way is Loading.PRESPLIT))
        copying = loading.images_of(product) * math.prod(ceil_div(x, COPY_SIDE) for x in sides)
    maps = [loading.tensor_map(product, x, copy.data, way) if is_mapped else None for x in phases]

    gemm = Gemm(Sizes(batch_struct((count,)), m, n, k, down, across, tiles), alpha)
    staged = Matrix(column_stride=windows.makes_filter != is_mapped)  # along K?
    rejects = lists.of(_ONLY_LIST, tiles)
    raw = RawParams(gemm, staged, Matrix(), Matrix(), rejects, 0, slices, depth)
    rejected = Rejected(lists, flags.words, _ONLY_LIST)
    engine = FusedSplitParams(
        PipelineParams(raw, (), (), (), TILE), cast, profiles, rejected, False
    )
    log_sharers = min(((slices - 1) // _SLICES_IN_FLIGHT).bit_length(), 4)
    casting = count * across * TILE // 8
    params = ConvolutionParams(
        engine, windows, phases, bias, partials, flags, log_sharers, way, copy, records, casting
    )

    own = kernels(target, width)
    multiply = own["multiply_presplit" if way is Loading.PRESPLIT else "multiply"]
    launches = [
        Launch(own["cast"], (casting + copying, 1), params),
        persistent(target, multiply, tiles, 1, params, tuple(maps)),
        persistent(target, own["recompute"], tiles, 1, params),
    ]
    if slices > 1:
        blocks = ceil_div(n * down * TILE // 4 << log_sharers, REDUCE_THREADS)
        launches.append(Launch(own["reduce"], (blocks, 1), params))
    return launches


def program(target: Target, layouts: Mapping[str, Layout], settings: Settings) -> Program:
    """`layouts` are those of `geometry.products`, and any bias. All are dense.

    The slots are those arrays, the workspace, and WORDS.
    """
    slots = {name: symbol(slot) for slot, name in enumerate([*layouts, "workspace", "alpha"])}
    workspace, launches = Workspace(slots["workspace"]), []
    for product in products(layouts, settings).values():
        for some in costs.rounds(product):
            launches += _launches(target, some, slots.get("bias", 0), slots["alpha"], workspace)
            workspace.rewind(0)  # each cast waits for the kernels before it
    return Program(launches, workspace.buffers, workspace.size)
