"""The constants of the split engine's underflow check, which is in underflow.cuh."""

from ...._runtime import abi
from ... import bound
from ...cast import parts

_MARGIN = 0.97  # the sums that bound |A|*|B| from below have errors of their own
NORM_NEED, ENTRY_NEED = (1 / (_MARGIN * x) for x in (bound.NORM_SHARE, bound.ENTRY_SHARE))
SAFE_RESULT = 2.0**126  # of the product, and of beta*C. Their sum then cannot overflow
CONSTANTS = abi.constants_of(globals()) | parts.TRAITS
