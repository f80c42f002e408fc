"""What a call costs besides time on the GPU, and what tuning would gain."""

import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tsr_cutlass import Plan
from tsr_cutlass._gemm.backends import tuner

from .. import inputs
from ..inputs import Reference
from ..timing import Row

_FIRST_RESULT = """
import time, torch
a = torch.randn(1024, 1024, device="cuda")
torch.cuda.synchronize()
started = time.perf_counter()
import tsr_cutlass
d = tsr_cutlass.Plan(2e-3).run(a, a)
torch.cuda.synchronize()
print(time.perf_counter() - started)
tsr_cutlass.testing.assert_close(d, a, a)
"""

_BURST = 40  # calls: so few that none waits for room in the launch queue
_CYCLE = 5000  # shapes
_WIDEST = 2048  # of those
_MOST_KNOWN = {0: 35, 2e-3: 55}  # µs for a known shape, by tau: three launches, or five

Call = tuple[torch.Tensor, torch.Tensor, dict[str, Any]]


def _host_microseconds(plan: Plan, calls: Sequence[Call]) -> list[float]:
    """Of each call. The last result of every tenth burst is checked."""
    seconds, clock = [], time.perf_counter
    for burst, start in enumerate(range(0, len(calls), _BURST)):
        torch.cuda.synchronize()
        for a, b, settings in calls[start : start + _BURST]:
            started = clock()
            d = plan.run(a, b, **settings)
            seconds.append(clock() - started)
        if burst % 10 == 0:
            Reference(a, b).check(d / settings.get("alpha", 1), plan.tau)
    return [1e6 * x for x in seconds]


def _known(tau: float, n: int, moves: bool, count: int = 1000) -> float:
    """If it `moves`, no address and no alpha ever repeats."""
    buffers = torch.randn(3, n * n + 64 * count, device="cuda")

    def call(i: int) -> Call:
        a, b, out = (x[64 * i :][: n * n].view(n, n) for x in buffers)
        return a, b, {"out": out, "alpha": 1 + i / count} if moves else {}

    calls = [call(i if moves else 0) for i in range(count)]
    return statistics.median(_host_microseconds(Plan(tau), calls))


def _cycle(tau: float, shapes: Iterable[tuple[int, ...]]) -> tuple[list[float], list[float]]:
    """The first pass through some shapes, and the second. Another plan has loaded their kernels."""
    shapes = list(dict.fromkeys(shapes))
    left = torch.randn(max(m * k for m, _, k in shapes), device="cuda")
    right = torch.randn(max(n * k for _, n, k in shapes), device="cuda")
    calls: list[Call] = [
        (left[: m * k].view(m, k), right[: k * n].view(k, n), {}) for m, n, k in shapes
    ]
    _host_microseconds(Plan(tau), calls)
    plan = Plan(tau)
    return _host_microseconds(plan, calls), _host_microseconds(plan, calls)


def _row(what: str, measured: float, most: float | None) -> Row:
    met = None if most is None else measured <= most
    return {"what": what, "measured": measured, "at most": most, "met": met}


def _host_at(tau: float) -> Iterator[Row]:
    most, dice = _MOST_KNOWN[tau], random.Random(0)
    for n in 128, 1024, 4096:
        yield _row(f"µs of host time in a warm call, {n}³", _known(tau, n, moves=False), most)
    for n in 128, 4096:
        yield _row(
            f"the same, {n}³, with a new address and alpha", _known(tau, n, moves=True), most
        )
    tall = [(m, 1024, 1024) for m in dice.sample(range(1, 2 * _CYCLE), _CYCLE)]
    varied = [tuple(dice.choices(range(1, _WIDEST), k=3)) for _ in range(_CYCLE)]
    for name, shapes, most_new in ("M varies", tall, 200), ("M, N and K vary", varied, 400):
        new, known = _cycle(tau, shapes)
        yield _row(f"a shape never seen, where {name}: median", statistics.median(new), most_new)
        yield _row("the same: mean", statistics.mean(new), most_new)
        yield _row(f"a cycle of those {_CYCLE:,} shapes: median", statistics.median(known), most)


def host() -> Iterator[Row]:
    for tau in _MOST_KNOWN:
        for row in _host_at(tau):
            yield row | {"what": f"{row['what']}, tau={tau:g}"}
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
        if not tuned.modelled:  # its route on this GPU has nothing to tune
            continue
        yield {
            "M×N×K": f"{m}×{n}×{k}",
            "model's choice": str(tuned.modelled),
            "best": str(tuned.best),
            "candidates": len(tuned.seconds),
            "share": tuned.seconds[tuned.best] / tuned.seconds[tuned.modelled],
        }
