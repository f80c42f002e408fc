"""A small model of how long the routes take, in seconds.

Its rates were measured in one SM of an H100, and the target adjusts them for another GPU. Only
their ratios matter.
"""

import functools
from typing import NamedTuple

from .._runtime.dtypes import CAST_BYTES, SPLIT_CAST_BYTES
from .._runtime.layout import ceil_div
from .._runtime.target import Target
from . import bound, summation
from .bound import TILE
from .first_pass import first_pass
from .first_pass.first_pass import Config, Schedule
from .problem import UNSLICED_SIDE, Problem
from .recovery import split

_FP16_RATE = {"sm90": 6.9e12, "sm80": 4.1e12}  # FLOP/s, in the first pass
_IDLE_COLUMNS = 32  # what else one of its stages costs, so that narrow blocks are less efficient
_SPLIT_RATE = {"sm90": 5.7e12, "sm80": 2.7e12}
_DIVIDED_TILE = {1: 1.0, 2: 0.7, 4: 0.5}  # the split engine's time for a part of a tile
_L2_RATE = 78e9  # bytes/s
MEMORY_RATE = 20e9
_STORE_RATE = 31e9  # of a block's result, into L2
_MOVING_LOSS = 1.1  # while blocks multiply, memory is not always busy
_LATENCY = 1e-6  # of a load that misses L2
# Beyond one bare launch: the cast's start, the first load of the kernel that multiplies, and the
# kernels that find nothing to do.
_SCORED_LAUNCHES, _SPLIT_LAUNCHES = 16e-6, 11e-6
_SAMPLED_BYTES = 400  # what guessing a row's scale costs
_SURVEYED_BYTES = 800  # and all of its survey, where no cast hides any of that

_LEAST_SLICE = 1024  # of K
# The workspace limit leaves 0.4 bytes for each entry of A and B, and 1 MiB. The cast's statistics
# and its padding may take half, and the sums of slices the rest.
_ENTRIES_PER_SPARE_BYTE, _SPARE_BYTES = 5, 1 << 19


def of_adding(slices: int, nbytes: int) -> float:
    """Each block stores its slice, and then one loads them all."""
    return (slices + 1) * (nbytes / _L2_RATE) + 2 * _LATENCY if slices > 1 else 0.0


class _Block(NamedTuple):
    """What the model knows of a first pass's block before it sees a product."""

    per_sm: int
    depth: int  # of a stage
    working: float  # a stage's seconds, bound by the Tensor Cores or by L2
    waiting: float  # its least seconds, by the depth of the prefetch
    storing: float
    slot_bytes: int


@functools.cache
def _blocks(config: Config, target: Target) -> dict[int, _Block]:
    """By width."""
    depth, (down, across), blocks = config.depth(target), config.cluster, {}
    rate = min(_FP16_RATE[target.family], target.fp16_limit)
    for width in config.widths(target):
        fetching = 2 * depth * (TILE / across + width / down) / _L2_RATE
        multiplying = 2 * TILE * (width + _IDLE_COLUMNS) * depth / rate
        blocks[width] = _Block(
            config.blocks_per_sm(target),
            depth,
            max(multiplying, fetching),
            _LATENCY / (config.stages - 1),
            4 * TILE * (width + _IDLE_COLUMNS) / _STORE_RATE,
            first_pass.slot_bytes(config.width),
        )
    return blocks


def _of_waves(block: _Block, sms: int, blocks: int, k: int, slices: int) -> float:
    per_sm, depth, working, waiting, storing, slot_bytes = block
    together = min(per_sm, ceil_div(blocks * slices, sms))
    waves, stages = ceil_div(blocks * slices, sms * together), ceil_div(k, slices * depth)
    seconds = waves * (stages * max(together * working, waiting) + storing)
    return seconds + of_adding(slices, slot_bytes)


def of_first_pass(chosen: Schedule, target: Target) -> float:
    config, width, order, patches, _ = chosen
    blocks = patches * config.cluster[0] * config.cluster[1]
    return _of_waves(_blocks(config, target)[width], target.sms, blocks, order.k, order.slices)


def _room_for_slices(problem: Problem, target: Target, borrowed: int = 0) -> int:
    """In bytes. Zero where K is not sliced."""
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    large = min(problem.m, problem.n) >= UNSLICED_SIDE
    if large or k < 2 * _LEAST_SLICE or target.family == "numpy":
        return 0
    return max(k * (in_a * m + in_b * n) // _ENTRIES_PER_SPARE_BYTE + _SPARE_BYTES, borrowed)


def _slice_counts(places: int, blocks: int, k: int, room: int, slot_bytes: int) -> list[int]:
    """One, and those that nearly fill a wave or two."""
    if not room or blocks > places:
        return [1]
    most = max(1, min(k // _LEAST_SLICE, room // (blocks * slot_bytes)))
    return [1, *(min(waves * places // blocks, most) for waves in (1, 2))]


def best_first_pass(
    problem: Problem, target: Target, configs: tuple[Config, ...], borrowed: int = 0
) -> Schedule:
    """`borrowed` is the bytes of another buffer that the sums of slices may use."""
    k, room, choices = problem.extents[2], _room_for_slices(problem, target, borrowed), []
    sms = target.sms
    for config in configs:
        for width, block in _blocks(config, target).items():
            if problem.halved and width & (width - 1):  # its patches must make up squares
                continue
            blocks = config.patches(problem, width) * config.cluster[0] * config.cluster[1]
            for slices in _slice_counts(sms * block.per_sm, blocks, k, room, block.slot_bytes):
                seconds = _of_waves(block, sms, blocks, k, slices)
                choices.append((seconds, config, width, slices))
    _, config, width, slices = min(choices, key=lambda choice: choice[0])
    order = summation.choose(k, bound.truncation(target), slices)
    return first_pass.schedule(problem, target, config, width, order)


def _of_split(problem: Problem, target: Target, slices: int) -> float:
    """As split_sm90.cuh divides the last wave."""
    whole, rest = divmod(problem.tile_count * slices, target.sms)
    parts = 1
    if rest and target.family == "sm90" and not (whole and slices > 1):
        parts = max(x for x in _DIVIDED_TILE if x * rest <= target.sms)
    flops = split.PRODUCTS * 2 * TILE * TILE * problem.extents[2] / slices
    waves = whole + bool(rest) * _DIVIDED_TILE[parts]
    rate = min(_SPLIT_RATE[target.family], target.fp16_limit)
    seconds = waves * (flops / rate + split.SLOT_BYTES / _STORE_RATE)
    return seconds + of_adding(slices, split.SLOT_BYTES // parts)


def best_split_slices(problem: Problem, target: Target) -> int:
    """For a product whose every tile it takes."""
    k, room = problem.extents[2], _room_for_slices(problem, target)
    counts = _slice_counts(target.sms, problem.tile_count, k, room, split.SLOT_BYTES)
    return min(counts, key=lambda slices: _of_split(problem, target, slices)) if counts[1:] else 1


def of_casting(target: Target, cast: int, sampled: int, k: int) -> float:
    """Of casting some rows and only sampling others, with the route's fixed costs."""
    nbytes = cast * (k * CAST_BYTES + _SAMPLED_BYTES) + sampled * _SURVEYED_BYTES
    return _SCORED_LAUNCHES + nbytes / target.bandwidth(MEMORY_RATE)


def _around(problem: Problem, target: Target, has_first_pass: bool, multiplying: float) -> float:
    """The seconds of a scored route whose blocks multiply for that long."""
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    rows, memory_rate = in_a * m + in_b * n, target.bandwidth(MEMORY_RATE)
    launches = _SCORED_LAUNCHES if has_first_pass else _SPLIT_LAUNCHES
    per_entry = CAST_BYTES if has_first_pass else SPLIT_CAST_BYTES
    casting = (in_a * m if problem.prepared else rows) * (k * per_entry + _SAMPLED_BYTES)
    moving = rows * k * (per_entry - 4) + 4 * problem.count * m * n
    return launches + casting / memory_rate + max(multiplying, _MOVING_LOSS * moving / memory_rate)


def of_scored(problem: Problem, target: Target, chosen: Schedule | None) -> float:
    """On data that the first pass, if there is one, accepts."""
    if chosen:
        return _around(problem, target, True, of_first_pass(chosen, target))
    splitting = _of_split(problem, target, best_split_slices(problem, target))
    return _around(problem, target, False, splitting)


def least_scored(problem: Problem, target: Target, has_first_pass: bool) -> float:
    """Of any schedule on two casts: as if multiplying took no time."""
    return _around(problem, target, has_first_pass, 0.0)
