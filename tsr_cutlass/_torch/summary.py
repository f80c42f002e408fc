"""What `enable` took, and why the other calls went back to PyTorch."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

TAKEN = "taken"
SOONER = "PyTorch would finish sooner"
NO_GAIN = "this GPU gains nothing at these settings"
ODD = "an odd or invalid call"
NOT_HOPPER = "the kernels need a Hopper GPU"
NO_MEMORY = "no room for the workspace"

_OUT_OF_REACH = (
    "Not counted, and out of reach: other factorisations, RNNs, 16-bit attention,\n"
    "and what runs in Inductor's Triton kernels, its cpp_wrapper or AOTInductor.\n"
    "A CUDA graph's calls are counted once, when it is captured."
)


@functools.cache
def of_type(dtype: object) -> str:
    return f"the type is {str(dtype).removeprefix('torch.')}"


class Count(NamedTuple):
    """The calls of one kind that had one outcome.

    share: their part of the arithmetic of all the calls that were counted, from 0 to 1.
    """

    calls: int
    flops: float
    share: float


class Summary(dict[str, dict[str, Count]]):
    """`summary[kind][outcome]` is a Count. The outcome is "taken", or why the calls went back."""

    @property
    def share_taken(self) -> float:
        return sum(x[TAKEN].share for x in self.values() if TAKEN in x)

    def __str__(self) -> str:
        if not self:
            return f"No product, attention, convolution or solve has run on a GPU.\n{_OUT_OF_REACH}"
        width = max(map(len, ["operation", *self]))
        lines = [f"{'operation':{width}}      calls  arithmetic  outcome"]
        for kind, outcomes in self.items():
            for outcome, (calls, _, share) in outcomes.items():
                said = outcome if outcome == TAKEN else f"went back: {outcome}"
                lines.append(f"{kind:{width}} {calls:10,} {share:11.1%}  {said}")
        total = f"The library took {self.share_taken:.1%} of this arithmetic."
        return "\n".join([*lines, total, _OUT_OF_REACH])

    __repr__ = __str__


def summarize(*counts: Mapping[tuple[str, str], Sequence[float]]) -> Summary:
    """Each has the calls and FLOP of each kind and outcome. The most arithmetic comes first."""
    sums = defaultdict[tuple[str, str], tuple[float, float]](lambda: (0, 0))
    for some in counts:
        for key, (calls, flops) in dict(some).items():  # others may be adding to it
            sums[key] = sums[key][0] + calls, sums[key][1] + flops
    rows = sorted(sums.items(), key=lambda row: -row[1][1])
    total = sum(flops for _, (_, flops) in rows) or 1
    kinds = defaultdict[str, dict[str, Count]](dict)
    for (kind, outcome), (calls, flops) in rows:
        kinds[kind][outcome] = Count(int(calls), flops, flops / total)
    return Summary(kinds)
