"""How long attention takes, here and in PyTorch's float32 kernels. Both were fitted on an H100."""

from .._runtime.layout import ceil_div, round_up
from .._runtime.target import Target
from .constants import TILE
from .kernels import FP16_PARTS, warpgroups
from .programs import padded_width

_CALL = 70e-6  # seconds, on the host and in launches
_SM_RATE, _PYTORCH_SM_RATE = 1.1e12, 0.25e12  # FLOP/s
_SPLIT_BYTES, _SM_BYTES = 8, 19e9  # for each value, and in a second
_BACKWARD = 3.5  # both passes' time, over the forward pass's


def gain(
    target: Target, heads: int, queries: int, keys: int, width: int, is_causal: bool, trains: bool
) -> float:
    """PyTorch's seconds less ours. With `trains`, that is for both passes."""
    walked = round_up(min(keys, queries // 2 + TILE) if is_causal else keys, TILE)

    def seconds(rows: int, padded: int, rate: float) -> float:
        blocks = heads * ceil_div(queries, rows)
        return max(blocks / target.sms, 1) * 4 * rows * walked * padded / rate

    padded = padded_width(width)
    ours = seconds(TILE * warpgroups(FP16_PARTS), padded, _SM_RATE * target.speed.fp16)
    ours += heads * (queries + 2 * keys) * padded * _SPLIT_BYTES / target.bandwidth(_SM_BYTES)
    theirs = seconds(TILE, round_up(width, 32), _PYTORCH_SM_RATE * target.speed.fp16)
    return _BACKWARD * (theirs - ours) - 2 * _CALL if trains else theirs - ours - _CALL
