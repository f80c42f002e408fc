"""The one choice of how a product is computed. Both backends carry out what it returns."""

from .. import _engines
from .._model.bound import SHORT_K
from .._model.options import Options
from .._model.problem import Problem
from .._model.target import Target
from .._program.builds import Epilogue
from .._stages.first_pass import Config, Schedule
from . import costs, direct_choice, scored_choice, stacking, tuning
from .direct import Direct
from .scored import Scored

Route = Scored | Direct

ALWAYS_SCORED = 1024  # a product this large in M, N and K is never direct for the sake of speed
_DEEPEST_SCORED = 1 << 29  # the kernels hold the length of a row of parts in 32 bits
_THIN = 16  # the short side of the thinnest block
# Where the host bounds a call, any first pass can win a measurement, and then be slow in a CUDA
# graph. So a tuned one may take at most this many times the untuned one's time, by the model.
_MOST_TUNED_COST = 1.1


def computed(route: Route, problem: Problem, options: Options) -> Problem:
    """The problem itself, or its matrices stacked."""
    if isinstance(route, Scored):
        return stacking.for_scoring(problem, options)
    return stacking.stacked(problem)


def needs_no_cast(options: Options, real: str, target: Target) -> bool:
    """Whether every tile goes to one engine, which reads the operands as they are."""
    if not options.recovers_all:
        return False
    engines = _engines.serving(options, real, target.peaks)
    return options.may_use_fp64(real) or not any(x.on_fp16_parts for x in engines)


def schedule_of(route: Route) -> Schedule | None:
    """Of its first pass, if that reads two casts. No other has a configuration to tune."""
    chosen = route.first_pass if isinstance(route, Scored) else None
    return chosen if isinstance(chosen, Schedule) else None


def choose(
    problem: Problem, options: Options, target: Target, tuned: Config | None = None
) -> Route:
    """`tuned` is a first pass that was measured to be the best for this shape.

    It counts only where the call would run the kernel that was measured, on the same tiles. It
    never decides between routes, nor whether an operand is streamed.
    """
    route = _choose(problem, options, target, None)
    if not tuned or not (own := schedule_of(route)):
        return route
    same_tiles = not problem.halved and computed(route, problem, options) is problem
    if not (same_tiles and tuning.covers(Epilogue.of(options, problem.arithmetic))):
        return route
    other = _choose(problem, options, target, tuned)
    theirs, limit = schedule_of(other), _MOST_TUNED_COST * costs.of_first_pass(own, target)
    return other if theirs and costs.of_first_pass(theirs, target) <= limit else route


def _choose(problem: Problem, options: Options, target: Target, tuned: Config | None) -> Route:
    engines = _engines.serving(options, problem.arithmetic, target.peaks)
    tall, to_score = stacking.stacked(problem), stacking.for_scoring(problem, options)
    uncast = needs_no_cast(options, problem.arithmetic, target)
    large = min(problem.m, problem.n, problem.k) >= ALWAYS_SCORED and problem.tile_count
    if large and options.route == "auto" and not uncast:
        return scored_choice.choose(
            to_score, options, target, engines, tuned, to_score is not problem
        )

    is_empty_or_shallow = problem.k <= SHORT_K or not problem.tile_count
    if uncast and not is_empty_or_shallow:
        chooses = options.route == "auto" and target.family != "numpy"
        # A plan that names the FP32 engine keeps its whole tiles, unless they are nearly empty.
        is_short = not large if options.recovery == "auto" else min(tall.m, tall.n) <= _THIN
        if not (chooses and is_short) or options.may_use_fp64(problem.arithmetic):
            return direct_choice.whole(tall, options, target, engines)

    direct_seconds, direct = direct_choice.fastest(direct_choice.candidates(tall, options, target))
    if uncast or is_empty_or_shallow:
        return direct

    scored = scored_choice.choose(
        to_score, options, target, engines, tuned, to_score is not problem
    )
    if options.route != "auto":
        return scored if options.route == "scored" else direct
    if target.family == "numpy":
        return scored
    direct_seconds += direct_choice.finishing(tall, options, target)
    scored_seconds = scored_choice.seconds(to_score, target, scored.first_pass)
    if scored_choice.is_too_deep(options, scored.first_pass):
        scored_seconds += scored_choice.seconds(to_score, target, None)
    wins = scored_seconds < direct_seconds and problem.extents[2] <= _DEEPEST_SCORED
    if wins and scored.workspace_bytes(to_score) <= problem.workspace_limit:
        return scored
    return direct
