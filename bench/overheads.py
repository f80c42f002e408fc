"""What a call costs besides time on the GPU, and what tuning would gain."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import torch

from tsr_cutlass import Plan
from tsr_cutlass._backends import tuner

from . import inputs
from .inputs import Reference
from .timing import Row

_FIRST_RESULT = """
import time, torch
a = torch.randn(1024, 1024, device="cuda")
torch.cuda.synchronize()
started = time.perf_counter()
import tsr_cutlass
d = tsr_cutlass.Plan().run(a, a)
torch.cuda.synchronize()
print(time.perf_counter() - started)
tsr_cutlass.testing.assert_close(d, a, a)
"""


def _host_microseconds(n: int, new_addresses: bool, calls: int = 40) -> float:
    """Few enough calls that none waits for room in the launch queue."""
    reference, plan, samples = Reference(*inputs.gaussian(n)), Plan(), []
    a, b, buffer = reference.a, reference.b, torch.empty(n * n + 2**16, device="cuda")
    for start in range(0, 25 * calls, calls):
        outs = [buffer[64 * i :][: n * n].view(n, n) for i in range(start, start + calls)]
        torch.cuda.synchronize()
        started = time.perf_counter()
        for out in outs:
            d = plan.run(a, b, out=out) if new_addresses else plan.run(a, b)
        samples.append((time.perf_counter() - started) / calls)
        reference.check(d, plan.tau)
    return 1e6 * statistics.median(samples)


def _row(what: str, measured: float, most: float | None) -> Row:
    met = None if most is None else measured <= most
    return {"what": what, "measured": measured, "at most": most, "met": met}


def host() -> Iterator[Row]:
    for n in 128, 1024, 4096:
        yield _row(f"µs of host time in a warm call, {n}³", _host_microseconds(n, False), 30)
    yield _row("the same, at addresses that never repeat", _host_microseconds(4096, True), None)
    done = subprocess.run([sys.executable, "-c", _FIRST_RESULT], stdout=subprocess.PIPE, check=True)
    yield _row("seconds from CUDA's start to a new process's result", float(done.stdout), 2)


def workspace() -> Iterator[Row]:
    shapes = (1024,) * 3, (4095,) * 3, (8192,) * 3, (8192, 8192, 64), (256, 256, 65536)
    for m, n, k in shapes:
        a, b = inputs.gaussian(m, n, k)
        out, tiles = a.new_empty(m, n), math.ceil(m / inputs.TILE) * math.ceil(n / inputs.TILE)
        limit = 1.1 * (a.nbytes + b.nbytes) + 256 * tiles + 2**20
        for tau in 2e-3, 0:
            torch.cuda.reset_peak_memory_stats()
            Plan(tau).run(a, b, out=out)
            stats = torch.cuda.memory_stats()
            taken = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
            yield _row(f"MiB at {m}×{n}×{k}, tau={tau:g}", taken / 2**20, limit / 2**20)


def model() -> Iterator[Row]:
    shapes = (2048,) * 3, (4096,) * 3, (8192,) * 3, (3000, 5000, 2000), (16384, 1024, 4096)
    for m, n, k in shapes:
        tuned = tuner.tune(m, n, k, "auto", lambda done, total: None)
        yield {
            "M×N×K": f"{m}×{n}×{k}",
            "model's choice": str(tuned.modelled),
            "best": str(tuned.best),
            "candidates": len(tuned.seconds),
            "share": tuned.seconds[tuned.best] / tuned.seconds[tuned.modelled],
        }
