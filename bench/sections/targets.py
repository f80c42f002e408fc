"""The speed targets: each piece of work beside its peer, in one race."""

from collections.abc import Iterator

import torch

from tsr_cutlass import Plan, epilogues

from .. import inputs
from ..candidates import SGEMM, TF32, cublas, ours, recovered
from ..inputs import Reference
from ..timing import Candidate, Row, gflops, race

_PLANS = {
    "tau=2e-3": Plan(2e-3),
    "tau=0": Plan(0),
    "tau=0, fp32": Plan(0, recovery="fp32"),
    "tau=2e-3, sm80": Plan(2e-3, backend="sm80"),
    "tau=0, sm80": Plan(0, backend="sm80"),
}

# (input, its sizes): the plan, the peer, and the least ratio of their speeds.
_TARGETS = {
    ("gaussian", (512,)): [("tau=2e-3", SGEMM, 0.5)],
    ("gaussian", (1024,)): [("tau=2e-3", SGEMM, 1.2)],
    ("gaussian", (2048,)): [("tau=0", SGEMM, 2.7)],
    ("gaussian", (4096,)): [("tau=2e-3", TF32, 1.2), ("tau=0", SGEMM, 3.3)],
    ("gaussian", (8192,)): [
        ("tau=2e-3", TF32, 1.45),
        ("tau=0", SGEMM, 3.8),
        ("tau=0, fp32", SGEMM, 0.75),
        ("tau=2e-3, sm80", SGEMM, 5),
        ("tau=0, sm80", SGEMM, 1.8),
    ],
    ("planted", (8192,)): [("tau=2e-3", SGEMM, 6.5)],
    ("covariance_with_offset", (8192,)): [("tau=2e-3", SGEMM, 3.3)],
    ("gaussian", (16, 8192, 8192)): [("tau=2e-3", SGEMM, 0.7)],
    ("gaussian", (8192, 8192, 16)): [("tau=2e-3", SGEMM, 0.7)],
    ("gaussian", (256, 256, 65536)): [("tau=2e-3", SGEMM, 0.7)],
}


def speed() -> Iterator[Row]:
    for (name, sizes), targets in _TARGETS.items():
        reference = Reference(*getattr(inputs, name)(*sizes))
        field = {plan: ours(reference, _PLANS[plan]) for plan, _, _ in targets}
        timings = race(field | {peer: cublas(reference, peer) for _, peer, _ in targets})
        for plan, peer, least in targets:
            ratio = timings[peer].seconds / timings[plan].seconds
            yield {
                "input": name,
                "M×N×K": "×".join(map(str, sizes)) if sizes[1:] else f"{sizes[0]}³",
                "plan": plan,
                "GFLOP/s": gflops(reference.flops, timings[plan]),
                "error": timings[plan].error,
                "recovered": recovered(reference, _PLANS[plan]),
                "peer": peer,
                "peer GFLOP/s": gflops(reference.flops, timings[peer]),
                "peer error": timings[peer].error,
                "ratio": ratio,
                "at least": least,
                "met": ratio >= least,
            }


def _fused(reference: Reference) -> Candidate:
    """Checked against the same plan's plain product, which is itself a checked candidate."""
    plan, a, b = Plan(2e-3, epilogue=epilogues.bias_gelu), reference.a, reference.b
    bias = torch.randn(b.shape[1], device="cuda")
    unfused = torch.nn.functional.gelu(_PLANS["tau=2e-3"].run(a, b).double() + bias)
    exact = torch.nn.functional.gelu(reference.exact + bias)

    def check(d: torch.Tensor) -> float:
        if not (inputs.tile_norms(d - unfused) <= 1e-5 * inputs.tile_norms(unfused)).all():
            raise AssertionError("the fused epilogue differs from the unfused one")
        return float((d - exact).norm() / exact.norm())

    return Candidate(lambda: plan.run(a, b, bias=bias), check)


def variants(n: int = 4096) -> Iterator[Row]:
    """What a layout, an odd size or an epilogue costs over the plain call, per operation."""
    plan, (a, b) = _PLANS["tau=2e-3"], inputs.gaussian(n)
    plain, odd = Reference(a, b), Reference(*inputs.gaussian(n - 1))
    weights = plan.prepare(b)
    field = {
        "plain": (ours(plain, plan), None),
        "A transposed": (ours(Reference(a.T, b), plan), 0.15),
        "B transposed": (ours(Reference(a, b.T), plan), 0.15),
        "both transposed": (ours(Reference(a.T, b.T), plan), 0.15),
        f"{n - 1}³": (ours(odd, plan), 0.15),
        "fused bias and gelu": (_fused(plain), 0.08),
        "prepared B": (ours(plain, plan)._replace(run=lambda: plan.run(a, weights)), None),
    }
    timings = race({name: candidate for name, (candidate, _) in field.items()})
    for name, (_, most) in field.items():
        speed = gflops(odd.flops if name == f"{n - 1}³" else plain.flops, timings[name])
        cost = gflops(plain.flops, timings["plain"]) / speed - 1
        yield {
            "variant": name,
            "GFLOP/s": speed,
            "error": timings[name].error,
            "extra time": cost,
            "extra time at most": most,
            "met": None if most is None else cost <= most,
        }
