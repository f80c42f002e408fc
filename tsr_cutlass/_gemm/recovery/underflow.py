"""The parameters and constants of the split engine's underflow check, which is in underflow.cuh."""

from typing import NamedTuple

from ..._runtime.abi import Bytes, Int, Ints
from .. import bound
from ..arguments import Lists
from ..cast import parts

_MARGIN = 0.97  # the sums that bound |A|*|B| from below have errors of their own
NORM_NEED, ENTRY_NEED = (1 / (_MARGIN * x) for x in (bound.NORM_SHARE, bound.ENTRY_SHARE))
SAFE_RESULT = 2.0**126  # of the product, and of beta*C. Their sum then cannot overflow
CONSTANTS = {
    **parts.TRAITS,
    "NORM_NEED": NORM_NEED,
    "ENTRY_NEED": ENTRY_NEED,
    "SAFE_RESULT": SAFE_RESULT,
}


class GivenUp(NamedTuple):
    """Where the tiles go that fail the check."""

    lists: Lists
    strips: Ints  # per tile, a bit for each warp that gave it up. Starts at zero
    fallback: Int  # the code of the engine that takes them
    fallbacks: Bytes = 0  # or that of each tile's
    engines: Bytes = 0  # per tile, which that code then replaces. May be null
