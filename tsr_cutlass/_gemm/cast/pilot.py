"""The pilots, which spare a large product its first pass when most tiles would be flagged."""

from typing import NamedTuple

from ..._runtime.abi import Bytes, Double, Float, Int, Ints
from ..._runtime.layout import ceil_div
from .. import bound
from ..summation import Summation

COUNT = 64
SIDE = 4  # of the block of entries that each computes
MISSES_TO_SKIP = 43  # skipping the first pass pays from two thirds of the tiles on
COLUMNS = 32  # the k at which a pilot reads its whole panels, for the `dominant` term
SIZE_BIAS = 1.13  # so few Gaussian rows have column norms whose mean is low by the root of this


class Truncation(NamedTuple):
    """The factors of the `drift` and `products` terms."""

    drift: Float = 0  # of the norm that the result would have if its terms had random signs
    products: Float = 0  # of its norm in |A|*|B|

    @classmethod
    def of(cls, order: Summation) -> "Truncation":
        # The squares of a piece's running sums grow steadily.
        squares = (ceil_div(order.piece, order.segment) + 1) / 2
        return cls(order.drift * squares**0.5, order.loss * bound.MEAN_REACH)


class Pilots(NamedTuple):
    blocks: Int = 0
    skip_pass: Ints = 0  # their verdict
    missed: Bytes = 0  # per pilot: its tile would miss the tolerance
    tau: Double = 0
    atol: Double = 0
    truncation: Truncation = Truncation()


CONSTANTS = {
    "PILOTS": COUNT,
    "PILOT_SIDE": SIDE,
    "MISSES_TO_SKIP": MISSES_TO_SKIP,
    "PILOT_COLUMNS": COLUMNS,
    "PILOT_SIZE_BIAS": SIZE_BIAS,
}
