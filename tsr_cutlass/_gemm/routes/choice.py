"""The one choice of how a product is computed. Both backends carry out what it returns."""

import contextlib
import operator
from collections.abc import Hashable
from dataclasses import fields, replace

from ..._runtime.layout import round_up
from ..._runtime.target import Target
from .. import costs, recovery, stacking, tuning
from ..bound import SHORT_K, TILE
from ..builds import Epilogue
from ..first_pass.first_pass import Config, Schedule
from ..options import Options
from ..problem import UNSLICED_SIDE, Problem
from . import direct_choice, scored_choice
from .direct import Direct
from .scored import Scored

Route = Scored | Direct
Known = dict[Hashable, Route | None]

ALWAYS_SCORED = 1024  # a product this large in M, N and K is never direct for the sake of speed
_DEEPEST_SCORED = 1 << 29  # the kernels hold the length of a row of parts in 32 bits
_THIN = 16  # the short side of the thinnest block
# Where the host bounds a call, any first pass can win a measurement, and then be slow in a CUDA
# graph. So a tuned one may take at most this many times the untuned one's time, by the model.
_MOST_TUNED_COST = 1.1
_MOST_KNOWN = 4096
_all_but_m = operator.attrgetter(*(x.name for x in fields(Problem) if x.init and x.name != "m"))


def computed(route: Route, problem: Problem, options: Options) -> Problem:
    """The problem itself, or its matrices stacked."""
    if isinstance(route, Scored):
        return stacking.for_scoring(problem, options)
    return stacking.stacked(problem)


def needs_no_cast(options: Options, real: str, target: Target) -> bool:
    """Whether every tile goes to one engine, which reads the operands as they are."""
    if not options.recovers_all:
        return False
    engines = recovery.serving(options, real, target.peaks)
    return options.may_use_fp64(real) or not any(x.on_fp16_parts for x in engines)


def schedule_of(route: Route) -> Schedule | None:
    """Of its first pass, if that reads two casts. No other has a configuration to tune."""
    chosen = route.first_pass if isinstance(route, Scored) else None
    return chosen if isinstance(chosen, Schedule) else None


def choose(
    problem: Problem,
    options: Options,
    target: Target,
    tuned: Config | None = None,
    known: Known | None = None,
) -> Route:
    """`tuned` is a first pass that was measured to be the best for this shape.

    It counts only where the call would run the kernel that was measured, on the same tiles. It
    never decides between routes, nor whether an operand is streamed.

    `known` remembers earlier choices for the same options, which saves time and changes nothing.
    """
    route = _shared(problem, options, target, {} if known is None else known)
    route = route or _choose(problem, options, target, None)
    if not tuned or not (own := schedule_of(route)):
        return route
    same_tiles = not problem.halved and computed(route, problem, options) is problem
    if not (same_tiles and tuning.covers(Epilogue.of(options, problem.arithmetic))):
        return route
    other = _choose(problem, options, target, tuned)
    theirs, limit = schedule_of(other), _MOST_TUNED_COST * costs.of_first_pass(own, target)
    return other if theirs and costs.of_first_pass(theirs, target) <= limit else route


def _shared(problem: Problem, options: Options, target: Target, known: Known) -> Route | None:
    """Tall products with the same tiles take one route: that of M rounded up to whole tiles."""
    if problem.m <= UNSLICED_SIDE or problem.symmetric or target.family == "numpy":
        return None
    key = target, problem.grid, _all_but_m(problem)
    with contextlib.suppress(KeyError):
        return known[key]
    most = replace(problem, m=round_up(problem.m, TILE))
    route = _choose(most, options, target, None)
    if len(known) >= _MOST_KNOWN:
        known.clear()
    return known.setdefault(key, route if _suits_fewer_rows(route, most) else None)


def _suits_fewer_rows(route: Route, problem: Problem) -> bool:
    """Whether it keeps within the workspace's limit with any M that has these tiles."""
    if route.divides_k:  # into as many slices as there is room for
        return False
    if _is_large(problem) or (isinstance(route, Direct) and not route.streamed):
        return True
    least = replace(problem, m=problem.m - TILE + 1)
    return route.workspace_bytes(least) <= least.workspace_limit


def _is_large(problem: Problem) -> bool:
    return min(problem.m, problem.n, problem.k) >= ALWAYS_SCORED and problem.tile_count > 0


def _choose(problem: Problem, options: Options, target: Target, tuned: Config | None) -> Route:
    engines = recovery.serving(options, problem.arithmetic, target.peaks)
    tall, to_score = stacking.stacked(problem), stacking.for_scoring(problem, options)
    uncast = needs_no_cast(options, problem.arithmetic, target)
    large = _is_large(problem)
    if large and options.route == "auto" and not uncast:
        return scored_choice.choose(
            to_score, options, target, engines, tuned, to_score is not problem
        )

    is_timed = options.route == "auto" and target.family != "numpy"
    is_empty_or_shallow = problem.k <= SHORT_K or not problem.tile_count
    if uncast and not is_empty_or_shallow:
        # A plan that names the FP32 engine keeps its whole tiles, unless they are nearly empty.
        is_short = not large if options.recovery == "auto" else min(tall.m, tall.n) <= _THIN
        if not (is_timed and is_short) or options.may_use_fp64(problem.arithmetic):
            return direct_choice.whole(tall, options, target, engines)

    direct_seconds, direct = direct_choice.fastest(direct_choice.candidates(tall, options, target))
    if uncast or is_empty_or_shallow:
        return direct

    direct_seconds += direct_choice.finishing(tall, options, target)
    if is_timed and direct_seconds <= scored_choice.least_seconds(to_score, options, target):
        return direct
    scored = scored_choice.choose(
        to_score, options, target, engines, tuned, to_score is not problem
    )
    if not is_timed:
        return direct if options.route == "direct" else scored
    scored_seconds = scored_choice.seconds(to_score, target, scored.first_pass)
    if scored_choice.is_too_deep(options, scored.first_pass):
        scored_seconds += scored_choice.seconds(to_score, target, None)
    wins = scored_seconds < direct_seconds and problem.extents[2] <= _DEEPEST_SCORED
    if wins and scored.workspace_bytes(to_score) <= problem.workspace_limit:
        return scored
    return direct
