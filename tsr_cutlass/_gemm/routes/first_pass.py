"""The first-pass route: both operands are cast to FP16 and multiplied once.

Each tile is then scored, and an engine recomputes those that are not accepted.
"""

import functools
import math

from ..._runtime.target import Target
from ..._runtime.workspace import ALIGNMENT
from .. import bound, costs, summation, tuning
from ..builds import Epilogue
from ..first_pass import first_pass
from ..first_pass.first_pass import Config, Schedule
from ..mainloops.split_k import room_beside_casts, slice_counts
from ..options import FP16_TAU
from ..problem import Problem
from . import split
from .query import Offer, Query
from .recovering import room_of_low_parts
from .scored import AnySchedule, Scored

PILOT_TILES, PILOT_WORK = 512, 2**22  # tiles, and tiles times K, from which pilots pay
# Where the host bounds a call, any first pass can win a measurement, and then be slow in a CUDA
# graph. So a tuned one may take at most this many times the untuned one's time, by the model.
_MOST_TUNED_COST = 1.1


class FirstPass(Scored[Schedule]):
    def tuned(self, query: Query, config: Config) -> "FirstPass":
        """With that configuration, if this call runs the kernel and tiles that were measured."""
        problem, target = query.problem, query.target
        same_tiles = not problem.halved and query.scored is problem
        if not (same_tiles and tuning.covers(Epilogue.of(query.options, problem.arithmetic))):
            return self
        schedule = best_schedule(problem, target, (config,))
        other = self.of(query, schedule, self.engine_split_k, self.piloted)
        own, theirs = (_multiplying(x, target) for x in (self.first_pass, schedule))
        return other if theirs <= _MOST_TUNED_COST * own and query.fits(other) else self


@functools.cache
def _blocks(config: Config, target: Target) -> dict[int, costs.FirstPassBlock]:
    """By width."""
    nbytes = first_pass.slot_bytes(config.width)
    return {x: costs.FirstPassBlock.of(target, config, x, nbytes) for x in config.widths(target)}


def _multiplying(schedule: Schedule, target: Target) -> float:
    block, order = _blocks(schedule.config, target)[schedule.width], schedule.summation
    return block.seconds(target.sms, schedule.blocks, order.k, order.slices)


def best_schedule(problem: Problem, target: Target, configs: tuple[Config, ...]) -> Schedule:
    k, sms, least = problem.extents[2], target.sms, math.inf
    room = room_beside_casts(problem, room_of_low_parts(problem) - ALIGNMENT)
    for config in configs:
        for width, block in _blocks(config, target).items():
            if problem.halved and width & (width - 1):  # its cluster tiles must make up squares
                continue
            blocks = config.cluster_tiles(problem, width) * config.cluster[0] * config.cluster[1]
            for slices in slice_counts(sms * block.per_sm, blocks, k, room, block.slot_bytes):
                if (seconds := block.seconds(sms, blocks, k, slices)) < least:
                    least, best = seconds, (config, width, slices)
    config, width, slices = best
    order = summation.choose(k, bound.truncation(target), slices)
    return first_pass.schedule(problem, target, config, width, order)


def fastest(query: Query) -> tuple[float, Schedule]:
    """With the whole route's seconds, if every tile is accepted."""
    problem, target = query.scored, query.target
    only_narrow = first_pass.needs_narrow(Epilogue.of(query.options, problem.arithmetic))
    best = best_schedule(problem, target, first_pass.shipped(target, only_narrow))
    return costs.with_casts(problem, target, _multiplying(best, target), in_parts=False), best


def offer_of(
    kind: type[Scored], query: Query, limit: float, seconds: float, schedule: AnySchedule
) -> Offer | None:
    """Of either route with a first pass, if it takes `seconds` when every tile is accepted."""
    if seconds >= limit:
        return None
    problem, options, target = query.scored, query.options, query.target
    (m, n, k), slices = problem.extents, split.best_slices(problem, target)
    may_lose = not query.must_cast and options.has_tolerance and not options.atol
    if may_lose and schedule.summation.gaussian_score > max(options.tau, FP16_TAU):
        seconds += split.seconds(problem, target, slices)  # K alone has ordinary tiles recovered
    large = problem.tile_count >= PILOT_TILES and problem.tile_count * k >= PILOT_WORK
    piloted = kind is FirstPass and large and min(m, n) >= bound.TILE and options.has_tolerance
    route = kind.of(query, schedule, split.split_k_of(problem, slices), piloted)
    return Offer(seconds, route) if query.fits(route) else None


def offer(query: Query, limit: float) -> Offer | None:
    if not query.may_cast or query.options.recovers_all:
        return None
    if limit < math.inf and costs.with_casts(query.scored, query.target, 0.0, False) >= limit:
        return None
    return offer_of(FirstPass, query, limit, *fastest(query))
