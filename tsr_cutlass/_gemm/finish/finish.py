"""Applies the epilogue to the tiles whose engine has no visitor tree."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ..._runtime.abi import Bytes, Int, Ints, Length
from ..._runtime.jit.source import Source, entry
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.structs import Matrix
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import builds
from ..arguments import Call, Product, TileList
from ..bands import Band, Cut, Part, tile_shape
from ..builds import Epilogue
from ..work import Work

THREADS = 256
_BLOCKS_PER_SM = 4
_SHALLOW_BLOCKS_PER_SM = 12  # whole waves, whether registers let two, three or four run at once
_MOST_LISTS = 8
SHALLOW_DEPTH = 16  # up to this K, the FP32 engine's small blocks sum in one chain


class FinishParams(NamedTuple):
    base: Call
    band: Band
    raw: Matrix  # these two are the band's own
    lists: Annotated[tuple[TileList, ...], Length(_MOST_LISTS)]
    list_count: Int


class DivideParams(NamedTuple):
    base: Product
    list: TileList
    lengths: Ints  # per band
    engines: Bytes  # per tile
    engine: Int
    tiles_in_band: Int  # or fewer, at the end of a period
    period: Int  # the tiles along the axis that is cut, and all later axes


class ShallowParams(NamedTuple):
    base: Call
    a: Matrix
    b: Matrix  # transposed


def has_shallow(epilogue: Epilogue) -> bool:
    """Whether its build has a kernel that multiplies too. Only banded products gain from one."""
    return epilogue.real == "float32" and not epilogue.graph.stores_whole


@builds.cached
def kernel(target: Target, epilogue: Epilogue) -> Kernel:
    source = Source(["finish.cuh"], [FinishParams, DivideParams], {"FINISH_THREADS": THREADS})
    body = entry("finish", f"{THREADS}, 1", FinishParams, "tsr::finish<emitted::Tree>(params)")
    body += entry("divide_list", f"{THREADS}", DivideParams, "tsr::divide_list(params)")
    if has_shallow(epilogue):
        source = Source(
            [*source.headers, "finish_shallow.cuh"],
            [*source.structs, ShallowParams],
            {**source.constants, "SHALLOW_DEPTH": SHALLOW_DEPTH},
        )
        call = "tsr::finish_shallow<emitted::Tree>(params)"
        body += entry("finish_shallow", f"{THREADS}, 1", ShallowParams, call)
    recipe = {"name": "emitted", "family": "finish"}
    return Kernel(
        builds.with_epilogue("finish", target, source, body, epilogue, [recipe]), "finish", THREADS
    )


def launches(work: Work, part: Part, lists: Sequence[TileList]) -> list[Launch]:
    """Empty if the engines have written the result itself."""
    raw = part.work.raw.struct()
    if not lists or (raw == work.call.out and work.epilogue.graph.is_identity):
        return []
    params = FinishParams(work.call, part.band, raw, tuple(lists), len(lists))
    finish = kernel(work.target, work.epilogue)
    return [persistent(work.target, finish, part.work.product.tiles, _BLOCKS_PER_SM, params)]


def shallow_launch(work: Work) -> Launch:
    """One kernel that multiplies a shallow product and runs the epilogue, so needs no bands."""
    params = ShallowParams(work.call, *(x.struct() for x in work.sources))
    shallow = kernel(work.target, work.epilogue)._replace(name="finish_shallow")
    return persistent(work.target, shallow, work.product.tiles, _SHALLOW_BLOCKS_PER_SM, params)


def divide(
    work: Work, cut: Cut, tiles: TileList, engines: int, code: int, workspace: Workspace
) -> tuple[list[Launch], list[TileList]]:
    """The launches that divide the list of the engine with that code, and each band's list."""
    whole, box = tile_shape(cut.shape), tile_shape(cut.box)
    if box == whole:
        return [], [tiles]
    axis = max(i for i, length in enumerate(box) if length != whole[i])
    size, period = math.prod(box), math.prod(whole[axis:])
    in_period = ceil_div(period, size)
    count = work.product.tiles // period * in_period
    lengths = workspace.take(f"lengths of engine {code}'s bands", 4 * count)
    firsts = (i // in_period * period + i % in_period * size for i in range(count))
    lists = [TileList(tiles.indices + 4 * x, lengths + 4 * i) for i, x in enumerate(firsts)]
    params = DivideParams(work.product, tiles, lengths, engines, code, size, period)
    dividing = kernel(work.target, work.epilogue)._replace(name="divide_list")
    return [Launch(dividing, (count, 1), params)], lists
