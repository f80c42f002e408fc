"""Each GPU's peak rates, for the planner and the hand-back.

They follow from NVIDIA's published dense peaks. Only the H100 and the H200 have been measured.
"""

import functools
import re
from typing import NamedTuple


class Peaks(NamedTuple):
    """Of one SM in one cycle: FLOPs, and its share of the memory's bytes."""

    fp32: float
    fp16: float  # on Tensor Cores with FP32 sums, by the instructions that we use. BF16 is as fast
    fp64: float
    memory: float  # of the row's first card. The others' are within about a factor of two


H100 = Peaks(256, 4096, 256, 12.8)
CLOCK = 1.98e9  # an H100's, in Hz. It stands for any GPU's where only ratios of times matter

# The first row that matches counts: compute capabilities, a pattern in the GPU's name, and peaks.
# Only its name tells a card whose Tensor Cores sum in FP32 at half rate from others with its chip.
_TABLE = (
    ((80,), "", Peaks(128, 2048, 128, 10.2)),  # A100, A30
    ((87,), "", Peaks(256, 2048, 4, 9.8)),  # Jetson AGX Orin
    ((90,), r"\bH20\b", Peaks(256, 1024, 8, 26)),
    ((90,), "", H100),  # and H200, GH200
    ((100,), "", Peaks(256, 2048, 128, 28)),  # B200, on mma.sync
    ((103,), "", Peaks(256, 2048, 4, 28)),  # B300, likewise
    ((86, 89, 120), r"GeForce|\bL[24]0\b", Peaks(256, 512, 4, 6.7)),  # RTX 3090 to 5090, L40, L20
)
_OTHERS = Peaks(256, 1024, 4, 4.8)  # A40, A10, L40S, L4, RTX A6000, RTX 6000 Ada, RTX PRO


@functools.cache
def peaks_of(capability: int, name: str) -> Peaks:
    rows = (x for chips, pattern, x in _TABLE if capability in chips and re.search(pattern, name))
    return next(rows, _OTHERS)
