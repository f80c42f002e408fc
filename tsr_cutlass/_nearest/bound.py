"""The constants of the search's bound, shared by the NumPy backend and the kernels.

A point's score orders it as its distance does. It is |x|²/2 - q·x, or -q·x for the inner product,
on vectors that are centred and scaled. The first pass's score for q and x errs by at most the sum
of their slacks, where a vector of norm n that FP16 changes by e has

    slack = (BALANCE·N² + e²/BALANCE) / 2 + (truncation / 2 + PACKING)·N²,    N = n + e
"""

import enum

from .._gemm import bound as gemm_bound
from .._runtime.layout import ceil_div

LARGEST_K = 256
SAMPLES = 32  # points, whose median is the centre
USUAL_NORM = 256.0  # the median sample is scaled to this, which leaves FP16 room on both sides
HALF_MAX = gemm_bound.HALF_MAX

BALANCE = 2.0**-12  # e over n, for most data. The bound holds with any value
PACKING = 1.1 * 2.0**-15  # a score's last eight bits are replaced by its column
SURPLUS, LEAST_SLACK = 1 + 2.0**-10, 2.0**-100  # for the rounding of the slacks themselves
KEY_ROUNDING, LEAST_KEY = 2.0**-21, 2.0**-140  # what float32 does to a distance, with a margin
DOT_ROUNDING = 2.0**-40  # of a sum of products in FP64, over that of their sizes
LAST = 3e38  # the score of a point with inf or NaN, and of the padding
LARGEST_SCORE = 1e38


class Metric(enum.IntEnum):
    EUCLIDEAN = 0
    COSINE = 1
    INNER_PRODUCT = 2


def growth(width: int, truncation: float) -> float:
    """A slack's factor of N². `truncation` is what one Tensor Core instruction can lose."""
    return (BALANCE + truncation * ceil_div(width, gemm_bound.MMA_DEPTH)) / 2 + PACKING


def groups_in_tile(points: int, k: int, tile: int) -> int:
    """Four smaller groups take more memory. But where two of a query's candidates share a group,
    all of that group must be measured."""
    measured = k * (k - 0.9) * tile**2 / (2 * points)  # on average, if a tile is one group
    return 4 if measured > k / 2 else 1
