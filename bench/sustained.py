"""Speed once the power limit has slowed the card, as it does in a long run."""

import time
from collections.abc import Iterator

import torch

from tsr_cutlass import Plan

from . import inputs
from .candidates import SGEMM, TF32, cublas, ours
from .inputs import Reference
from .timing import Candidate, Row, Timing, gflops

SETTLING_SECONDS = 1.0
TIMED_SECONDS = 0.75
_QUEUED = 8  # calls between looks at the clock


def _loop(candidate: Candidate, seconds: float) -> tuple[float, torch.Tensor]:
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(_QUEUED):
            result = candidate.run()
        torch.cuda.synchronize()
        calls += _QUEUED
    return elapsed / calls, result


def _timing(candidate: Candidate) -> Timing:
    candidate.run()  # which may build kernels
    _loop(candidate, SETTLING_SECONDS)
    seconds, result = _loop(candidate, TIMED_SECONDS)
    return Timing(seconds, candidate.check(result))


def speed(n: int = 8192) -> Iterator[Row]:
    reference = Reference(*inputs.gaussian(n))
    for name, plan, peer in ("default", Plan(), TF32), ("tau=0", Plan(0), SGEMM):
        own, theirs = _timing(ours(reference, plan)), _timing(cublas(reference, peer))
        yield {
            "plan": name,
            "GFLOP/s": gflops(reference.flops, own),
            "error": own.error,
            "peer": peer,
            "peer GFLOP/s": gflops(reference.flops, theirs),
            "ratio": theirs.seconds / own.seconds,
        }
