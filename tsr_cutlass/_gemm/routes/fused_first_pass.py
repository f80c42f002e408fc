"""The first-pass route with fused conversion, on Hopper: only the short operand is cast.

The first pass converts the long operand on chip.
"""

from ..._runtime.layout import ceil_div
from ..._runtime.target import Target
from .. import bound, costs, summation
from ..bound import TILE
from ..first_pass import fused_pass
from ..first_pass.fused_pass import Schedule
from ..mainloops import pipeline
from ..problem import UNSLICED_SIDE, Problem
from . import first_pass
from .query import Offer, Query
from .scored import Scored

_LEAST_K = 512  # below this, sampling the rows costs about as much as casting them
_LEAST_TAU = 1.5e-3  # it has no pilots, and its bound on ordinary data is up to this
_LEAST_SLICE = 512


class FusedFirstPass(Scored[Schedule]):
    """Scored lays out and launches both kinds of first pass."""


def _applies(query: Query) -> bool:
    """Its kernel runs no epilogue, and gives scoring only what the error bound needs."""
    problem, options = query.problem, query.options
    return (
        query.target.family == "sm90"
        and options.tau >= _LEAST_TAU
        and problem.k >= _LEAST_K
        and query.may_cast
        and query.scored is problem
        and problem.all_float32
        and problem.result == "float32"
        and not problem.halved
        and options.epilogue.is_identity
        and options.checks_accepted
        and options.recovery == "auto"
    )


def _sides(problem: Problem, transposed: bool) -> tuple[int, int]:
    """The rows of the long operand, and of the short one."""
    in_a, in_b = problem.distinct
    rows = in_a * problem.m, in_b * problem.n
    return (rows[1], rows[0]) if transposed else rows


def _seconds(problem: Problem, target: Target, chosen: Schedule) -> float:
    """Of the whole route, if every tile is accepted."""
    order, k, width = chosen.summation, problem.k, chosen.width
    item = costs.fused_pass_item(
        target, k, width, ceil_div(min(order.slice_depth, k), pipeline.DEPTH)
    )
    working = ceil_div(chosen.blocks * order.slices, target.sms) * item
    adding = costs.fused_pass_adding(width, order.slices, fused_pass.slot_bytes(width))
    return costs.fused_pass(problem, target, working, *_sides(problem, chosen.transposed)) + adding


def _least_seconds(problem: Problem, target: Target, transposed: bool) -> float:
    """A quick lower bound for any schedule: as if its blocks were full and evenly spread."""
    k = problem.k
    stages = problem.count * problem.m * problem.n * k / (TILE * pipeline.DEPTH * target.sms)
    working = min([costs.fused_pass_item(target, k, x, stages / x) for x in fused_pass.WIDTHS])
    return costs.fused_pass(problem, target, working, *_sides(problem, transposed))


def schedule(
    problem: Problem, target: Target, transposed: bool, width: int, slices: int
) -> Schedule | None:
    """None if a slice is too deep for one chain of sums, or the partial sums do not fit.

    They are kept in the long operand's FP16 buffer, which the cast leaves unwritten.
    """
    order = summation.choose(problem.k, bound.truncation(target), slices)
    blocks = fused_pass.count_blocks(problem, transposed, width)
    chosen = Schedule(transposed, width, order, blocks)
    room = 4 * problem.k * _sides(problem, transposed)[0]
    return chosen if order.piece >= order.slice_depth and chosen.slot_bytes <= room else None


def _schedules(problem: Problem, target: Target, transposed: bool) -> list[Schedule]:
    """For each width: K whole, and K split until the blocks fill one or two waves."""
    most = 1 if min(problem.m, problem.n) >= UNSLICED_SIDE else problem.k // _LEAST_SLICE
    found = []
    for width in fused_pass.WIDTHS:
        filling = target.sms // fused_pass.count_blocks(problem, transposed, width)
        for slices in sorted({max(min(waves * filling, most), 1) for waves in (0, 1, 2)}):
            found.append(schedule(problem, target, transposed, width, slices))
    return [x for x in found if x]


def offer(query: Query, limit: float) -> Offer | None:
    if not _applies(query):
        return None
    problem, target = query.problem, query.target
    if query.must_cast:  # then `limit` is the plain first pass's time
        limit /= costs.LEAST_FUSED_GAIN
    in_a, in_b = _sides(problem, False)
    transposed = in_a < in_b
    if (transposed and problem.prepared) or _least_seconds(problem, target, transposed) >= limit:
        return None
    timed = [(_seconds(problem, target, x), x) for x in _schedules(problem, target, transposed)]
    seconds, best = min(timed, key=lambda x: x[0], default=(limit, None))
    if not best or seconds >= limit:
        return None
    if seconds * costs.LEAST_FUSED_GAIN >= first_pass.fastest(query)[0]:
        return None
    return first_pass.offer_of(FusedFirstPass, query, limit, seconds, best)
