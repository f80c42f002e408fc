"""The targets for vectors, tolerances, symmetry and types, in GPU time from graph replays."""

from collections.abc import Iterator

import torch

from tsr_cutlass import Plan

from .. import inputs, replays
from ..candidates import DGEMM, SGEMM, TF32, cublas, engines, ours, peer
from ..inputs import Reference
from ..timing import Candidate, Row
from ..workloads import Shape

_SIZE = 8192
_VECTORS = {
    Shape("", 1, 512, 512): (SGEMM, 0.8),
    Shape("", 1, 512, 512, "nt"): (SGEMM, 0.8),
    Shape("", 1, 3072, 1024): (SGEMM, 0.8),
    Shape("", 1, 3072, 1024, "nt"): (SGEMM, 0.8),
    Shape("", 1, 1, 10**7): (SGEMM, 0.8),
    Shape("", 1, 4096, 4096, "nt"): (TF32, None),
}


def _rows(
    reference: Reference,
    plans: dict[str, Plan],
    peer_name: str,
    rival: Candidate,
    least: float | None,
    rounding: float = 0.0,
) -> Iterator[Row]:
    """`rounding` is what the result's type adds to the tolerance."""

    def candidate(plan: Plan) -> Candidate:
        tau = plan.tau + rounding
        return ours(reference, plan)._replace(check=lambda d: reference.check(d, tau))

    timings = replays.race({name: candidate(x) for name, x in plans.items()} | {peer_name: rival})
    for name, plan in plans.items():
        ratio = timings[peer_name].seconds / timings[name].seconds
        yield {
            "work": name,
            "µs": 1e6 * timings[name].seconds,
            "error": timings[name].error,
            "tiles": engines(plan.run_with_report(reference.a, reference.b)[1]),
            "peer": peer_name,
            "peer µs": 1e6 * timings[peer_name].seconds,
            "ratio": ratio,
            "at least": least,
            "met": None if least is None else ratio >= least,
        }


def vectors() -> Iterator[Row]:
    for shape, (name, least) in _VECTORS.items():
        reference = Reference(*inputs.shaped(shape))
        plans = {f"{shape.sizes}, {shape.layout}": Plan(2e-3)}
        yield from _rows(reference, plans, name, cublas(reference, name), least)


def tolerances(n: int = _SIZE) -> Iterator[Row]:
    """A tolerance that recovers everything should cost little more than none."""
    reference = Reference(*inputs.gaussian(n))
    plans = {f"{n}³, tau={tau:g}": Plan(tau) for tau in (1e-3, 5e-4, 1e-5)}
    yield from _rows(reference, plans, "our tau=0", ours(reference, Plan(0)), 0.87)


def symmetry(n: int = _SIZE) -> Iterator[Row]:
    general = ours(Reference(*inputs.gaussian(n)), Plan(0))
    plans = {f"X·Xᵀ, {n}³, tau=0": Plan(0)}
    yield from _rows(Reference(*inputs.gram(n)), plans, "our general product", general, 1.6)


def float64(n: int = _SIZE) -> Iterator[Row]:
    torch.manual_seed(0)
    reference = Reference(*torch.randn(2, n, n, dtype=torch.float64, device="cuda"))
    plans = {f"float64, {n}³, tau=0": Plan(0)}
    yield from _rows(reference, plans, DGEMM, cublas(reference, DGEMM), 0.85)


def _narrow(dtype: torch.dtype, n: int) -> Iterator[Row]:
    a, b = (x.to(dtype) for x in inputs.gaussian(n))
    reference, name = Reference(a, b), str(dtype).removeprefix("torch.")
    plans = {f"{name} in and out, {n}³": Plan(2e-3, out_dtype=dtype)}
    rival, rounding = peer(reference, lambda: a @ b), torch.finfo(dtype).eps / 2
    yield from _rows(reference, plans, "cuBLAS, same types", rival, 0.8, rounding)
    rival = peer(reference, lambda: torch.mm(a, b, out_dtype=torch.float32))
    plans = {f"{name} in, float32 out, {n}³": Plan(2e-3)}
    yield from _rows(reference, plans, "cuBLAS, same types", rival, 0.8)


def narrow_types(n: int = _SIZE) -> Iterator[Row]:
    for dtype in torch.bfloat16, torch.float16:
        yield from _narrow(dtype, n)


def speed() -> Iterator[Row]:
    for part in vectors, tolerances, symmetry, float64, narrow_types:
        yield from part()
