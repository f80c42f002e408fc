"""Time per stage, from the profiler's record of when each kernel ends."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity, profile

from tsr_cutlass import Plan

from .. import inputs
from ..candidates import FP16, cublas, ours
from ..inputs import Reference
from ..timing import REST_SECONDS, Candidate, Row

CALLS = 12
STAGES = {
    "cast": ("cast", "count_pilots", "parts"),
    "first pass": ("first_pass",),
    "score": ("score",),  # with the underflow check, the lists and the split engine's parts
    "recover": ("split", "bf16", "fp32"),
    "mirror": ("mirror",),
    "other": ("",),  # copies, and the split-K reduction
}


def kernel_times(candidate: Candidate, rest: float = REST_SECONDS) -> dict[str, float]:
    """Median microseconds. Kernels overlap, so each is charged from the end of the one before."""
    for _ in range(6):
        result = candidate.run()
    torch.cuda.synchronize()
    time.sleep(rest)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as record:
        for _ in range(CALLS):
            result = candidate.run()
        torch.cuda.synchronize()
    candidate.check(result)
    events = [x for x in record.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    times, clock = defaultdict(list), 0.0
    for event in sorted(events, key=lambda x: x.time_range.end):
        times[event.name].append(event.time_range.end - max(clock, event.time_range.start))
        clock = event.time_range.end
    return {name: statistics.median(x) for name, x in times.items()}


def _stage_times(candidate: Candidate) -> dict[str, float]:
    times = dict.fromkeys(STAGES, 0.0)
    for name, microseconds in kernel_times(candidate).items():
        stage = next(stage for stage, kernels in STAGES.items() if name.startswith(kernels))
        times[stage] += microseconds
    return times


def per_stage() -> Iterator[Row]:
    for n in 4096, 8192:
        work = ("gaussian", 2e-3), ("planted", 2e-3), ("covariance_with_offset", 2e-3)
        for name, tau in (*work, ("gram", 2e-3), ("gaussian", 0)):
            times = _stage_times(ours(Reference(*getattr(inputs, name)(n)), Plan(tau)))
            yield {"input": name, "size": n, "tau": tau} | {f"{k} µs": x for k, x in times.items()}


def _copy(source: torch.Tensor) -> Candidate:
    def check(copy: torch.Tensor) -> float:
        if not torch.equal(copy, source):
            raise AssertionError("the copy differs from its source")
        return 0

    return Candidate(source.clone, check)


def ceilings() -> Iterator[Row]:
    """The first pass against cuBLAS FP16, and each cast against a copy.

    For each value, a copy moves 8 bytes, the first pass's cast 6, and the split engine's 8.
    """
    for n in 4096, 8192:
        reference = Reference(*inputs.gaussian(n))
        times = _stage_times(ours(reference, Plan(2e-3)))
        fp16 = sum(kernel_times(cublas(reference, FP16)).values())
        copy = sum(kernel_times(_copy(torch.cat([reference.a, reference.b]))).values())
        parts_rate = 16e-3 * n * n / _stage_times(ours(reference, Plan(0)))["cast"]
        extra = times["first pass"] / fp16 - 1
        cast_rate, copy_rate = 12e-3 * n * n / times["cast"], 16e-3 * n * n / copy
        yield {
            "size": n,
            "first pass µs": times["first pass"],
            "cuBLAS FP16 µs": fp16,
            "extra time": extra,
            "within 5%": extra <= 0.05,
            "cast GB/s": round(cast_rate),
            "copy GB/s": round(copy_rate),
            "share": cast_rate / copy_rate,
            "reaches 80%": cast_rate >= 0.8 * copy_rate,
            "parts GB/s": round(parts_rate),
            "parts' share": parts_rate / copy_rate,
            "parts reach 80%": parts_rate >= 0.8 * copy_rate,
        }
