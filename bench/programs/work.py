"""A program's GPU time by kind of work, from PyTorch's profiler."""

import re
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from . import Program

# A kernel counts towards the outermost of these operators that launched it.
_KINDS = {
    "products": r"(add|badd|addb|b)?m[mv]_?$|dot$|_addmm_activation",
    "attention": r".*attention",
    "convolution": r".*convolution",
    "factors and solves": r"_?linalg_(cholesky|lu|solve)|cholesky",
}


def _kind(event: Any) -> str:
    outer = _kind(event.cpu_parent) if event.cpu_parent else ""
    return outer or next(
        (x for x, ops in _KINDS.items() if re.match(f"aten::({ops})", event.name)), ""
    )


def milliseconds(program: Program) -> list[tuple[str, float]]:
    """A kernel that starts early, by programmatic dependent launch, counts from the end of the
    kernel before it."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        program()
        torch.cuda.synchronize()
    kinds = {x.id: _kind(x) for x in profiler.events() if x.kernels}
    events = profiler.profiler.kineto_results.events()
    kernels = [x for x in events if x.device_type().name == "CUDA" and not x.is_user_annotation()]
    times, busy_until = dict.fromkeys([*_KINDS, "other"], 0.0), 0
    for kernel in sorted(kernels, key=lambda x: x.end_ns()):
        own = kernel.end_ns() - max(kernel.start_ns(), busy_until)
        times[kinds.get(kernel.linked_correlation_id()) or "other"] += own / 1e6
        busy_until = kernel.end_ns()
    return list(times.items())
