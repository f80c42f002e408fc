"""How the scored route would compute a product."""

from ..._runtime.layout import ceil_div
from ..._runtime.target import Target
from ..._runtime.workspace import ALIGNMENT
from .. import bound, costs, summation
from ..bound import TILE
from ..builds import Epilogue
from ..first_pass import first_pass, streamed_pass
from ..first_pass.first_pass import Config, Schedule
from ..options import FP16_TAU, Options
from ..problem import Problem
from ..recovery import Engine
from ..recovery.engine import Slicing
from . import streamed_pass_choice
from .recovering import room_of_low_parts
from .scored import FirstPass, Scored

PILOT_TILES, PILOT_WORK = 512, 2**22  # tiles, and tiles times K, from which pilots pay
_LEAST_GAIN = 1.1  # from streaming, which accepts fewer kinds of data


def seconds(problem: Problem, target: Target, chosen: FirstPass | None) -> float:
    """Of the whole route, on data that the first pass, if there is one, accepts."""
    if isinstance(chosen, streamed_pass.Schedule):
        return streamed_pass_choice.seconds(problem, target, chosen)
    return costs.of_scored(problem, target, chosen)


def least_seconds(problem: Problem, options: Options, target: Target) -> float:
    """Of any route that `choose` could give. It is far quicker than choosing."""
    least = costs.least_scored(problem, target, not options.recovers_all)
    if streamed_pass_choice.is_possible(problem, options, target):
        return min(least, streamed_pass_choice.least_seconds(problem, target))
    return least


def is_too_deep(options: Options, chosen: FirstPass | None) -> bool:
    """Whether K alone would have ordinary data recovered."""
    if not (chosen and options.has_tolerance) or options.atol:
        return False
    return chosen.summation.gaussian_score > max(options.tau, FP16_TAU)


def _first_pass(
    problem: Problem, options: Options, target: Target, tuned: Config | None, stacks: bool
) -> FirstPass:
    chosen = _on_casts(problem, options, target, tuned)
    chooses = options.route == "auto" and not (tuned or stacks)
    if not (chooses and streamed_pass_choice.is_possible(problem, options, target)):
        return chosen
    limit = seconds(problem, target, chosen) / _LEAST_GAIN
    return streamed_pass_choice.best(problem, target, limit) or chosen


def _on_casts(problem: Problem, options: Options, target: Target, tuned: Config | None) -> Schedule:
    if target.family == "numpy":  # which has no blocks to choose among
        order = summation.choose(problem.extents[2], bound.truncation(target))
        return Schedule(first_pass.shipped(target)[0], TILE, order, 0, 0)
    only_narrow = first_pass.needs_narrow(Epilogue.of(options, problem.arithmetic))
    configs = (tuned,) if tuned else first_pass.shipped(target, only_narrow)
    return costs.best_first_pass(problem, target, configs, room_of_low_parts(problem) - ALIGNMENT)


def choose(
    problem: Problem,
    options: Options,
    target: Target,
    engines: tuple[Engine, ...],
    tuned: Config | None,
    stacks: bool,
) -> Scored:
    """If it `stacks`, the problem's rows are those of several short matrices."""
    m, n, k = problem.extents
    insists = options.may_use_fp64(problem.arithmetic)
    # tau=inf accepts every tile, except one whose float64 values float32 cannot hold.
    recovers = not options.accepts_all or problem.arithmetic == "float64"
    large = problem.tile_count >= PILOT_TILES and problem.tile_count * k >= PILOT_WORK
    # The pilots judge by the tolerance, and a wrong guess must cost little.
    cheap_recovery = recovers and not insists and any(x.on_fp16_parts for x in engines)
    piloted = large and min(m, n) >= TILE and options.has_tolerance and cheap_recovery
    depth = summation.even_depth(k, costs.best_split_slices(problem, target))
    chosen = None if options.recovers_all else _first_pass(problem, options, target, tuned, stacks)
    return Scored(
        cast=options.cast_mode,
        first_pass=chosen,
        split_slicing=Slicing(ceil_div(k, depth), depth),
        piloted=piloted and isinstance(chosen, Schedule) and target.family != "numpy",
        engines=engines,
        recovers=recovers,
        guards_accepted=options.guards_accepted and not options.recovers_all,
        insists=insists,
    )
