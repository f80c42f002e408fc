"""Whether, and how, the first pass converts its longer operand on chip."""

from ..._runtime.layout import VECTOR_BYTES, ceil_div
from ..._runtime.target import Target
from .. import bound, costs, summation
from ..bound import TILE
from ..first_pass import streamed_pass
from ..first_pass.streamed_pass import Schedule
from ..mainloops import ring
from ..options import Options
from ..problem import UNSLICED_SIDE, Problem

_LEAST_K = 512  # below this, sampling the rows costs about as much as casting them
_LEAST_TAU = 1.5e-3  # it has no pilots, and its bound on ordinary data is up to this
_LEAST_SLICE = 512
_STAGE = {256: 0.66e-6, 128: 0.53e-6}  # seconds, by width
_ITEM = {256: 6e-6, 128: 3.5e-6}
_MISALIGNED_STAGE = 1.5e-6
_START = 3e-6  # a short operand cannot fill the GPU while it is cast
_EXPOSED = 0.12  # of the work or the traffic, whichever should hide behind the other
_SLOW_ADDING = {256: 2, 128: 1}  # a wide block has few registers left for the slices' loads


def is_possible(problem: Problem, options: Options, target: Target) -> bool:
    """It has no visitor tree, and gives scoring only what the error bound needs."""
    plain = problem.all_float32 and options.epilogue.is_identity and problem.result == "float32"
    bounded = options.guards_accepted and options.recovery == "auto" and options.tau >= _LEAST_TAU
    on_hopper = target.family == "sm90"
    return on_hopper and plain and bounded and not problem.halved


def _sides(problem: Problem, transposed: bool) -> tuple[int, int]:
    """The rows of the long operand, and of the short one."""
    in_a, in_b = problem.distinct
    rows = in_a * problem.m, in_b * problem.n
    return (rows[1], rows[0]) if transposed else rows


def _stage(target: Target, k: int, width: int) -> float:
    """Alignment is guessed from the shape alone, so that no layout or address changes the bits."""
    aligned = max(_STAGE[width], ring.least_stage(target, TILE, width))
    return max(aligned, _MISALIGNED_STAGE) if k % (VECTOR_BYTES // 4) else aligned


def _around(problem: Problem, target: Target, working: float, long: int, short: int) -> float:
    """The seconds of a route whose blocks work for that long, on operands of that many rows."""
    moved = problem.k * (4 * long + 2 * short) + 4 * problem.count * problem.m * problem.n
    moving = moved / target.bandwidth(ring.MEMORY_RATE)
    casting = costs.of_casting(target, 0 if problem.prepared else short, long, problem.k)
    return _START + casting + (max(working, moving) + _EXPOSED * min(working, moving))


def seconds(problem: Problem, target: Target, chosen: Schedule) -> float:
    """Of the whole scored route, on data that it accepts."""
    order, k, width = chosen.summation, problem.k, chosen.width
    item = ceil_div(min(order.slice_depth, k), ring.DEPTH) * _stage(target, k, width) + _ITEM[width]
    working = ceil_div(chosen.blocks * order.slices, target.sms) * item
    adding = _SLOW_ADDING[width] * costs.of_adding(order.slices, streamed_pass.slot_bytes(width))
    return _around(problem, target, working, *_sides(problem, chosen.transposed)) + adding


def least_seconds(problem: Problem, target: Target) -> float:
    """Of any schedule: as if its blocks were full, and its work were spread evenly."""
    rows, k = _sides(problem, False), problem.k
    stages = problem.count * problem.m * problem.n * k / (TILE * ring.DEPTH * target.sms)
    working = min(stages / x * _stage(target, k, x) + _ITEM[x] for x in streamed_pass.WIDTHS)
    return _around(problem, target, working, max(rows), min(rows))


def schedule(
    problem: Problem, target: Target, transposed: bool, width: int, slices: int
) -> Schedule | None:
    """None if a slice would need pieces, or the slices' sums more room than the long cast's."""
    order = summation.choose(problem.k, bound.truncation(target), slices)
    blocks = streamed_pass.count_blocks(problem, transposed, width)
    chosen = Schedule(transposed, width, order, blocks)
    room = 4 * problem.k * _sides(problem, transposed)[0]
    return chosen if order.piece >= order.slice_depth and chosen.slot_bytes <= room else None


def best(problem: Problem, target: Target, limit: float) -> Schedule | None:
    """If any takes fewer seconds than `limit`."""
    if problem.k < _LEAST_K or least_seconds(problem, target) >= limit:
        return None
    in_a, in_b = _sides(problem, False)
    transposed, choices = in_a < in_b, []
    if transposed and problem.prepared:
        return None
    for width in streamed_pass.WIDTHS:
        filling = target.sms // streamed_pass.count_blocks(problem, transposed, width)
        most = 1 if min(problem.m, problem.n) >= UNSLICED_SIDE else problem.k // _LEAST_SLICE
        for slices in 1, *(max(min(waves * filling, most), 1) for waves in (1, 2)):
            if chosen := schedule(problem, target, transposed, width, slices):
                choices.append((seconds(problem, target, chosen), chosen))
    return min([(limit, None), *choices], key=lambda choice: choice[0])[1]
