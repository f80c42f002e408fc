"""The order in which the first pass sums K, and what its truncation can lose."""

import functools
import math
from dataclasses import dataclass

from .._runtime.layout import ceil_div, round_up
from . import bound

STEP = 64  # every depth here is a multiple of this, so that no kernel's stage straddles an end

# The share of its time that each segment's checkpoints add to the first pass, on an H100.
_SEGMENTS = {bound.SEGMENT: 0.0, 256: 0.012, 128: 0.14, 64: 0.27}
LONGEST_PIECE = 16384  # a chain this long leaves most of an accepted entry's error bound
_LEAST_PIECE = 2048  # below this, adding the pieces would cost about as much as making them
# What `drift` and `products` may add up to on Gaussian data, and what the cast's terms add to that.
# A tau of 2e-3 accepts their sum.
_GAUSSIAN_TRUNCATION, _GAUSSIAN_CAST = 1.2e-3, 0.5e-3
_GAUSSIAN_REACH = 0.315  # `products`, over its loss and Z
_ADDING_A_PIECE = 450  # takes as long as multiplying this much of K


@dataclass(frozen=True)
class Summation:
    """K is cut into slices, which different blocks sum, and each slice into pieces.

    The Tensor Cores sum a piece from zero, with a checkpoint after each segment.
    """

    k: int
    truncation: float  # what one instruction can lose
    slice_depth: int
    piece: int
    segment: int

    @functools.cached_property
    def slices(self) -> int:
        return ceil_div(self.k, self.slice_depth)

    @functools.cached_property
    def pieces(self) -> int:
        whole, rest = divmod(self.k, self.slice_depth)
        return whole * ceil_div(self.slice_depth, self.piece) + ceil_div(rest, self.piece)

    @functools.cached_property
    def early_segment(self) -> int:
        """A piece's first, in the upper half of a tile's rows.

        Out of step, one half keeps the Tensor Cores busy while the other takes a checkpoint. A
        shorter segment loses less, so the bound still holds.
        """
        return max(self.segment // 2, STEP)

    @functools.cached_property
    def loss(self) -> float:
        """The share of its running sum that one segment can lose."""
        return self.truncation * ceil_div(min(self.k, self.segment), bound.MMA_DEPTH)

    @functools.cached_property
    def total_weight(self) -> float:
        """That of a sum of pieces among the checkpoints: what rounding it loses, over `loss`."""
        return bound.FP32_ROUNDING / self.loss

    @functools.cached_property
    def drift(self) -> float:
        """That term of the bound, over the root of the checkpoints' squares."""
        return self.loss * (ceil_div(self.k, self.segment) + self.pieces - 1) ** 0.5

    @functools.cached_property
    def worst_loss(self) -> float:
        """The share of an entry's |A|*|B| that all the additions can lose."""
        chain = ceil_div(min(self.k, self.piece), bound.MMA_DEPTH)
        return chain * self.truncation + (self.pieces - 1) * bound.FP32_ROUNDING

    @functools.cached_property
    def gaussian_score(self) -> float:
        """About what Gaussian data gets."""
        reach = self.segment * _GAUSSIAN_REACH + (self.piece / 2) ** 0.5
        return _GAUSSIAN_CAST + self.truncation / bound.MMA_DEPTH * reach * self.k**0.5


def even_depth(k: int, parts: int) -> int:
    """The depth that divides k into that many parts, or fewer."""
    return round_up(ceil_div(k, parts), STEP)


def _longest_piece(k: int, truncation: float, segment: int) -> int:
    """That keeps Gaussian data within its allowance. Its running sums grow as a square root."""
    per_depth = truncation / bound.MMA_DEPTH
    left = _GAUSSIAN_TRUNCATION - per_depth * segment * _GAUSSIAN_REACH * k**0.5
    return min(math.floor(2 * (max(left, 0) / per_depth) ** 2 / k), LONGEST_PIECE)


@functools.lru_cache(maxsize=4096)
def choose(k: int, truncation: float, slices: int = 1) -> Summation:
    """The cheapest order in which Gaussian data is accepted, or else the most accurate."""
    depth = even_depth(k, slices)
    # Only a K this long leaves room in the workspace for pieces.
    least = _LEAST_PIECE if k > LONGEST_PIECE else depth
    longest = {x: _longest_piece(k, truncation, x) for x in _SEGMENTS}
    pieces = {x: ceil_div(depth, max(longest[x], least)) for x in _SEGMENTS}
    suited = [x for x in _SEGMENTS if longest[x] >= min(depth, least)] or [min(_SEGMENTS)]
    segment = min(suited, key=lambda x: depth * _SEGMENTS[x] + _ADDING_A_PIECE * pieces[x])
    return Summation(k, truncation, depth, even_depth(depth, pieces[segment]), segment)
