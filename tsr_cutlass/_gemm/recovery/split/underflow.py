"""The constants of the split engine's underflow check, which is in underflow.cuh."""

from ...._runtime import abi
from ... import bound
from ...cast import parts

_MARGIN = 0.97  # the sums that bound |A|*|B| from below have errors of their own
NORM_NEED, ENTRY_NEED = (1 / (_MARGIN * x) for x in (bound.NORM_SHARE, bound.ENTRY_SHARE))
SAFE_RESULT = 2.0**126  # of the product, and of beta*C. Their sum then cannot overflow
CONSTANTS = abi.constants_of(globals()) | parts.TRAITS


def most_singles(k: int, slices: int = 1) -> int:
    """The most pending entries for which a warp computes |A|*|B|, one by one.

    That many take about as long as the tile's product.
    With split-K the tiles are few, and the fallback engine is quicker than one warp over all of K.
    """
    return min(16, k // 128) if slices == 1 else 0
