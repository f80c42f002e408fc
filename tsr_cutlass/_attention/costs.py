"""How long attention takes, here and in PyTorch's float32 kernels, as measured on Hopper."""

import functools

from .._runtime.layout import ceil_div, round_up
from .._runtime.target import Target
from .constants import TILE
from .kernels import FP16_PARTS, warpgroups
from .programs import padded_width

# An SM's seconds for one score, by the padded width: ours, and PyTorch's.
_SCORE = {64: (0.24e-9, 0.96e-9), 128: (0.35e-9, 1.5e-9)}
_PYTORCH_BLOCKS = 1.6  # for each SM: with fewer, it is no sooner
_SPLIT_BYTES, _SM_BYTES = 8, 21e9  # for each value, and in a second
# Without and with a backward pass: our time and PyTorch's over the forward pass's, and the seconds
# that we add on the host.
_PASSES = (1, 1, 70e-6), (4.2, 3.5, 300e-6)


@functools.lru_cache(8192)
def gain(
    target: Target, heads: int, queries: int, keys: int, width: int, is_causal: bool, trains: bool
) -> float:
    """PyTorch's seconds less ours. With `trains`, that is for both passes."""
    walked = round_up(min(keys, queries // 2 + TILE) if is_causal else keys, TILE)

    def seconds(rows: int, score: float, least_blocks: float) -> float:
        blocks = heads * ceil_div(queries, rows) / target.sms
        return max(blocks, least_blocks) * rows * walked * score / target.speed.fp16

    padded = padded_width(width)
    rows = TILE * warpgroups(FP16_PARTS)
    split = heads * (round_up(queries, rows) + 2 * round_up(keys, rows)) * padded
    ours = seconds(rows, _SCORE[padded][0], 1) + split * _SPLIT_BYTES / target.bandwidth(_SM_BYTES)
    theirs = seconds(TILE, _SCORE[padded][1], _PYTORCH_BLOCKS)
    our_passes, their_passes, host = _PASSES[trains]
    return their_passes * theirs - our_passes * ours - host
