"""The launches of attention's forward and backward passes."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._runtime import abi
from .._runtime.layout import Layout, ceil_div, round_up
from .._runtime.program import Launch, Program, persistent
from .._runtime.structs import Flags
from .._runtime.target import Target
from .._runtime.workspace import Workspace, symbol
from .constants import TILE, WIDTHS
from .kernels import (
    BF16_PARTS,
    FP16_PARTS,
    ROWS_BYTES,
    Array,
    AttendParams,
    Dropout,
    Problem,
    Range,
    Side,
    SplitParams,
    kernels,
    warpgroups,
)

_BAND_BYTES = 16 << 20  # of the tiles that running blocks walk: a third of L2
_COUNTERS = 6  # one for each pass and build


class Settings(NamedTuple):
    scale: float
    is_causal: bool = False
    dropout: float = 0.0
    is_captured: bool = False  # the seed and the offset are on the GPU


def padded_width(*widths: int) -> int:
    return next(x for x in WIDTHS if x >= max(widths))


def least_kept(dropout: float) -> int:
    """The least random word that cuRAND makes a float above `dropout`."""

    def uniform(word: int) -> np.float32:
        return np.float32(word) * np.float32(2.0**-32) + np.float32(2.0**-33)

    return bisect.bisect_right(range(2**32 - 1), np.float32(dropout), key=uniform)


def _array(slot: int, layout: Layout) -> Array:
    batch, head, row = layout.strides[:3]
    return Array(symbol(slot), batch, head, row, layout.shape[-1])


def _side(workspace: Workspace, name: str, x: Layout, width: int, operands: int) -> Side:
    batch, heads, length, _ = x.shape
    tiles = round_up(ceil_div(length, TILE), warpgroups(FP16_PARTS))
    count, tile_bytes = batch * heads * tiles, 2 * BF16_PARTS * width * TILE
    parts = [workspace.take(f"{name} {i}", count * tile_bytes) for i in range(operands)]
    return Side(tuple(parts), workspace.take(name, count * ROWS_BYTES), length, tiles)


def program(target: Target, layouts: Mapping[str, Layout], settings: Settings) -> Program:
    """`layouts` has q, k, v, out and log_sums, and may have a bias. With the gradient d_out, it is
    the backward pass, which writes d_q, d_k, d_v and any d_bias.

    The slots are those arrays, the workspace, and dropout's seed and offset.
    """
    arrays = {name: _array(slot, x) for slot, (name, x) in enumerate(layouts.items())}
    memory, seed, offset = (symbol(len(layouts) + i) for i in range(3))
    q, k, v = layouts["q"], layouts["k"], layouts["v"]
    sources = tuple(arrays[x] for x in ("q", "k", "v", "d_out") if x in arrays)
    workspace, width = Workspace(memory), padded_width(q.shape[-1], v.shape[-1])
    sides = (
        _side(workspace, "queries", q, width, len(sources) - 2),
        _side(workspace, "keys", k, width, 2),
    )
    heads = q.shape[0] * q.shape[1]
    cleared = 4 * _COUNTERS + heads * abi.shape_of(Range).size
    counters = workspace.take("counters and ranges", cleared)
    ranges = counters + 4 * _COUNTERS
    problem = Problem(sides, ranges, arrays["log_sums"], heads, q.shape[1], settings.scale)

    fast, safe = (kernels(target, width, parts) for parts in (FP16_PARTS, BF16_PARTS))
    split = SplitParams(problem, sources, arrays["out"])
    tiles = heads * max(side.tiles for side in sides)
    launches = [
        persistent(target, fast["clear"], ceil_div(cleared, 128), 1, Flags(counters, cleared // 4)),
        Launch(fast["split"], (tiles, len(sources)), split),
        Launch(safe["split"], (min(tiles, target.sms), len(sources)), split),
    ]

    dropout = Dropout()
    if settings.dropout:
        least, factor = least_kept(settings.dropout), 1 / (1 - settings.dropout)
        dropout = Dropout(seed, offset, settings.is_captured, least, factor)
    bias, bias_gradient = (arrays.get(x, Array()) for x in ("bias", "d_bias"))
    # Each pass's result, its own side and the other. The pass over queries must come first.
    passes: Sequence[tuple[str, str, Side, Side]] = [("forward", "out", *sides)]
    if "d_out" in arrays:
        by_keys = sides[1], sides[0]
        passes = ("queries", "d_q", *sides), ("keys", "d_k", *by_keys), ("values", "d_v", *by_keys)
    for name, result, own, other in passes:
        bands = ceil_div(heads * other.length * width * 8, _BAND_BYTES)
        for parts, built in (FP16_PARTS, fast), (BF16_PARTS, safe):
            params = AttendParams(
                problem,
                arrays[result],
                arrays["k"],
                bias,
                bias_gradient,
                dropout,
                counters,
                ceil_div(heads, bands),
                settings.is_causal,
            )
            items = heads * ceil_div(own.length, TILE * warpgroups(parts))
            launches.append(persistent(target, built[name], items, 1, params))
            counters += 4
    return Program(launches, workspace.buffers, workspace.size)
