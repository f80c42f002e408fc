"""What the ways into the library from PyTorch add to a product's time on the host."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tsr_cutlass.torch as tsr
from tsr_cutlass import Plan

from ..timing import Row
from .programs import leaving_no_kernels

_SIDE = 128
_BURST, _BURSTS = 20, 15  # so few calls that none waits for room in the launch queue
_MOST_ADDED = 25  # µs


def _microseconds(call: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(_BURSTS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(_BURST):
            call()
        seconds.append((time.perf_counter() - started) / _BURST)
    return 1e6 * statistics.median(seconds)


def _backward(y: torch.Tensor, *leaves: torch.Tensor) -> float:
    """In this thread, since waking autograd's own takes longer than all the rest."""
    call = functools.partial(torch.autograd.grad, y, leaves, torch.randn_like(y), retain_graph=True)
    with torch.autograd.set_multithreading_enabled(False):
        return _microseconds(call)


def _row(what: str, ours: float, peer: str, theirs: float, most: float | None) -> Row:
    return {
        "a product": what,
        "host µs": ours,
        "beside": peer,
        "its µs": theirs,
        "added µs": ours - theirs,
        "at most": most,
        "met": None if most is None else ours - theirs <= most,
    }


def host() -> Iterator[Row]:
    plan, (a, b) = Plan(), torch.randn(2, _SIDE, _SIDE, device="cuda")
    transposed, bias, half = b.T, a[0].clone(), a.half()
    A, x, weight = (t.clone().requires_grad_() for t in (a, a.view(2, -1, _SIDE), b))
    plain = _microseconds(lambda: plan.run(a, b))
    biased = _microseconds(lambda: plan.run(a, transposed, bias))
    engine = _backward(A.clone(), A)  # what any backward pass takes
    for what, ours, theirs in (
        ("matmul", _microseconds(lambda: tsr.matmul(A, weight)), plain),
        ("linear, 3-D with a bias", _microseconds(lambda: tsr.linear(x, weight, bias)), biased),
        ("matmul, backward", (_backward(tsr.matmul(A, weight), A, weight) - engine) / 2, plain),
        ("linear, backward", (_backward(tsr.linear(x, weight), x, weight) - engine) / 2, plain),
    ):
        yield _row(what, ours, "plan.run", theirs, _MOST_ADDED)

    with leaving_no_kernels(), tsr.enable(plan.tau, hand_back=False):
        yield _row("taken by enable", _microseconds(lambda: a @ b), "plan.run", plain, None)
    on_cpu = torch.randn(4, 4)
    for what, call in (
        ("handed back", lambda: a @ b),
        ("in float16", lambda: half @ half),
        ("on the CPU", lambda: on_cpu @ on_cpu),
    ):
        own = _microseconds(call)
        with leaving_no_kernels(), tsr.enable():
            yield _row(f"{what}, under enable", _microseconds(call), "PyTorch", own, None)
