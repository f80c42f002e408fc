"""The first pass's underflow check, which keeps an accepted tile's bound per entry."""

from ..._runtime.layout import ceil_div
from ..._runtime.target import Target
from .. import bound
from ..mainloops import in_place
from ..options import Options
from ..problem import Problem
from ..summation import Summation

# Summing all of S costs as much as the split engine. So where more than one in LITTLE of a row's
# values is tiny, and the tile is likely to fail, the check goes past that share of K only while
# every entry is on course to be cleared.
LITTLE = 16
LEAST_STAGES = 2
CONSTANTS = {"LITTLE": LITTLE, "LEAST_STAGES": LEAST_STAGES}
SHARED_BYTES = in_place.feed_bytes(1) + 4096  # with the rows' scales and needs, and the pending
_FREE_STAGES = 64
_MARGIN = 0.97  # S is summed from BF16 values, which may have been rounded up


def most_stages(problem: Problem, target: Target) -> int:
    """That it sums for one tile. It does not divide K, so with few tiles it stops early, and leaves
    those not yet cleared to an engine that fills the GPU."""
    stages = ceil_div(problem.extents[2], in_place.DEPTH)
    return max(min(problem.tile_count, 2 * target.sms) * stages // (2 * target.sms), _FREE_STAGES)


def first_pass_share(order: Summation) -> float:
    """What an accepted entry's bound leaves for tiny values. Too many pieces leave nothing."""
    return _MARGIN * (bound.ACCEPTED_ENTRY_BOUND - bound.CAST_ROUNDING - order.worst_loss)


def may_accept(options: Options, order: Summation) -> bool:
    return not options.checks_accepted or first_pass_share(order) > 0


def need_per_tiny(order: Summation) -> float:
    """In the first pass."""
    share = first_pass_share(order)
    return bound.FP16_STEP / share if share > 0 else 0.0
