"""Speed once the power limit has slowed the card, as it does in a long run."""

import math
from collections.abc import Iterator

from tsr_cutlass import Plan

from .. import inputs
from ..candidates import SGEMM, TF32, cublas, ours
from ..inputs import Reference
from ..timing import Candidate, Row, Timing, gflops, wall_time

SETTLING_SECONDS = 1.0
TIMED_SECONDS = 0.75


def _timing(candidate: Candidate) -> Timing:
    candidate.run()  # which may build kernels
    rested, _ = wall_time(candidate, 2)
    settling, _ = wall_time(candidate, math.ceil(SETTLING_SECONDS / rested))
    seconds, result = wall_time(candidate, math.ceil(TIMED_SECONDS / settling))
    return Timing(seconds, candidate.check(result))


def speed(n: int = 8192) -> Iterator[Row]:
    reference = Reference(*inputs.gaussian(n))
    for name, plan, peer in ("tau=2e-3", Plan(2e-3), TF32), ("tau=0", Plan(0), SGEMM):
        own, theirs = _timing(ours(reference, plan)), _timing(cublas(reference, peer))
        yield {
            "plan": name,
            "GFLOP/s": gflops(reference.flops, own),
            "error": own.error,
            "peer": peer,
            "peer GFLOP/s": gflops(reference.flops, theirs),
            "ratio": theirs.seconds / own.seconds,
        }
