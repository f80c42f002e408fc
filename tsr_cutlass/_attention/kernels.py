"""Attention's kernels and their arguments. There is a build for each width and number of parts."""

import functools
import itertools
from pathlib import Path
from typing import Annotated, NamedTuple

from .._runtime import abi
from .._runtime.abi import Bytes, Float, Floats, Int, Ints, Length, Long, Memory, Unsigned, Word
from .._runtime.jit.build import Build
from .._runtime.jit.source import Source, build_of, entry, fits
from .._runtime.layout import round_up
from .._runtime.program import Kernel
from .._runtime.structs import Flags
from .._runtime.target import Target
from . import constants
from .constants import TILE, WIDTHS

FP16_PARTS, BF16_PARTS = 2, 3
ROWS_BYTES = 20 * TILE  # see Rows, in tiles.cuh
_SPLIT_THREADS = 256
_MOST_SLOTS = 6
_BARRIER_BYTES, _ALIGNMENT = 256, 1024

# The tiles that each warpgroup keeps in shared memory. See the table in weights.cuh.
_OWN_TILES = {"forward": 1, "queries": 2, "values": 1, "keys": 2}


class Array(NamedTuple):
    """(batch, head, row, width), with contiguous rows. Strides count elements."""

    data: Floats = 0
    batch_stride: Long = 0
    head_stride: Long = 0
    row_stride: Long = 0
    width: Int = 0


class Side(NamedTuple):
    """The queries' or the keys' share of the workspace."""

    parts: Annotated[tuple[Bytes, ...], Length(2)]  # of Q and dO, or of K and V
    rows: Memory
    length: Int
    tiles: Int  # in each head, padded to a block's


class Range(NamedTuple):
    """What the split found in one head."""

    is_wide: Int
    largest: Annotated[tuple[Float, ...], Length(2)]  # in Q and in K


class Problem(NamedTuple):
    sides: Annotated[tuple[Side, ...], Length(2)]
    ranges: Annotated[int, abi.pointer(Range)]
    log_sums: Array  # of each query's softmax. Its rows are single values, and `width` counts them
    heads: Int  # in the whole batch
    heads_in_batch: Int
    scale: Float


class SplitParams(NamedTuple):
    base: Problem
    sources: Annotated[tuple[Array, ...], Length(4)]  # Q, K, V and dO
    out: Array


class Dropout(NamedTuple):
    seed: Word = 0
    offset: Word = 0
    is_indirect: Int = False  # those two are addresses, so that a graph's replays differ
    least_kept: Unsigned = 0  # of the random words. Zero means no dropout
    factor: Float = 1


class AttendParams(NamedTuple):
    base: Problem
    result: Array
    keys: Array
    bias: Array
    bias_gradient: Array
    dropout: Dropout
    taken: Ints  # counts the work that blocks have taken, past their first
    band: Int  # heads
    is_causal: Int


def warpgroups(parts: int) -> int:
    """That multiply, each with a tile of rows. Three parts leave room for only one."""
    return 2 if parts == FP16_PARTS else 1


def _shared_bytes(own_tiles: int, slots: int, tile_bytes: int) -> int:
    rest = (slots + 1) // 2 * ROWS_BYTES + _BARRIER_BYTES
    return (own_tiles + slots) * tile_bytes + round_up(rest, _ALIGNMENT)


@functools.cache
def kernels(target: Target, width: int, parts: int) -> dict[str, Kernel]:
    """By name: clear, split, and each pass."""
    groups, tile_bytes = warpgroups(parts), 2 * parts * width * TILE
    threads, found = 128 * (groups + 1), {"clear": (32, 0), "split": (_SPLIT_THREADS, 0)}
    body = entry("clear", "32", Flags, "tsr::begin_kernel(); tsr::clear_flags(params)")
    body += entry("split", f"{_SPLIT_THREADS}, 3", SplitParams, "tsr::attention::split(params)")
    for name, own in _OWN_TILES.items():
        sizes = {x: _shared_bytes(groups * own, x, tile_bytes) for x in range(2, _MOST_SLOTS + 1)}
        slots = max(x for x in sizes if sizes[x] <= target.shared_bytes)
        found[name] = threads, sizes[slots]
        kernel = f"tsr::attention::Attend<tsr::attention::Pass::{name}, {slots}>"
        body += fits(kernel, found[name][1])
        body += entry(name, f"{threads}, 1", AttendParams, f"{kernel}::run(params)")
    own_constants = {"WIDTH": width, "PARTS": parts, "WARPGROUPS": groups, "ROWS_BYTES": ROWS_BYTES}
    source = Source(
        ["split.cuh", "attend.cuh"],
        [SplitParams, AttendParams],
        abi.constants_of(vars(constants)) | own_constants | {"SPLIT_THREADS": _SPLIT_THREADS},
        uses_cutlass=True,
    )
    label = f"attention_{width}_{'fp16' if parts == FP16_PARTS else 'bf16'}"
    build = build_of(label, target, source, body, [Path(__file__).parent])
    return {name: Kernel(build, name, *x, pdl_when_first=True) for name, x in found.items()}


def builds(target: Target) -> list[Build]:
    choices = itertools.product(WIDTHS, (FP16_PARTS, BF16_PARTS)) if target.family == "sm90" else ()
    return [kernels(target, *x)["split"].build for x in choices]
