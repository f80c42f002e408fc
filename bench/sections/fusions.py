"""Fused epilogues against PyTorch's unfused code, and how soon a new one gives its result."""

import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tsr_cutlass import Plan, epilogues

from .. import inputs
from ..candidates import with_tf32
from ..timing import Candidate, Row, race

_SEARCH, _LOGITS, _GATED = (8192, 131072, 768), (8192, 50304, 768), (4096, 28672, 4096)
_OFFSET = 10
_MOST_EXCESS = 1.01  # of the squared distances. Points drawn at random have 1.2
_REFERENCE_ROWS = 1024  # at a time, so that the product in FP64 is never whole
_MOST_BUILD_SECONDS = 20


class _Accuracy(NamedTuple):
    """One of our plans, and PyTorch's setting of about the same accuracy."""

    tau: float
    peer: str
    entry_floor: float  # see docs/reference/accuracy.md
    most_error: float  # of a result in the Frobenius norm, past which it counts as broken


_ACCURACIES = {
    "tau=2e-3": _Accuracy(2e-3, "TF32", 2**-8, 4e-3),
    "tau=0": _Accuracy(0, "FP32", 2**-15, 1e-5),
}


class _Fusion(NamedTuple):
    name: str
    sizes: tuple[int, int, int]
    epilogue: Callable[..., Any]
    fused: Callable[[Plan], Tensor]
    unfused: Callable[[], Tensor]
    check: Callable[[Tensor, _Accuracy], float]  # gives what `measure` names
    measure: str = "error"
    least: dict[str, float] | None = None


def _operands(sizes: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """As a linear layer has them."""
    torch.manual_seed(0)
    m, n, k = sizes
    return torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda")


def _exact(x: Tensor, weight: Tensor, finish: Callable[[Tensor], Tensor]) -> Tensor:
    right = weight.double().T
    return torch.cat([finish(rows.double() @ right) for rows in x.split(_REFERENCE_ROWS)])


def _by_norm(exact: Tensor) -> Callable[[Tensor, _Accuracy], float]:
    def check(result: Tensor, accuracy: _Accuracy) -> float:
        if not (error := float((result - exact).norm() / exact.norm())) <= accuracy.most_error:
            raise AssertionError(f"the result is off by {error:.1e}")
        return error

    return check


def _nearest(offset: float) -> _Fusion:
    queries, points = (x + offset for x in _operands(_SEARCH))
    exact_squares = points.double().square().sum(1)
    exact = _exact(queries, points, lambda acc: (exact_squares - 2 * acc).argmin(1))
    squares, size = exact_squares.float(), queries.norm(dim=1) * points.norm(dim=1).max()

    def check(index: Tensor, accuracy: _Accuracy) -> float:
        """A wrong neighbour must be so near that the bound per entry explains it. With an
        offset that floor admits any point, so their sum is held too."""
        found, best = ((queries.double() - points[i]).square().sum(1) for i in (index, exact))
        is_near = (found - best <= 4 * accuracy.entry_floor * size).all()
        if not (is_near and found.sum() <= _MOST_EXCESS * best.sum()):
            raise AssertionError("a neighbour is farther than rounding explains")
        return float((index != exact).double().mean())

    return _Fusion(
        f"nearest, offset {offset}" if offset else "nearest",
        _SEARCH,
        epilogues.nearest,
        lambda plan: plan.run(queries, points.T, squares=squares)[1]["index"],
        lambda: torch.addmm(squares, queries, points.T, alpha=-2).argmin(1),
        check,
        "wrong neighbours",
        None if offset else {"tau=2e-3": 1.5, "tau=0": 3.5},
    )


def _logsumexp() -> _Fusion:
    x, weight = _operands(_LOGITS)
    weight /= x.shape[1] ** 0.5
    return _Fusion(
        "logsumexp",
        _LOGITS,
        epilogues.logsumexp,
        lambda plan: plan.run(x, weight.T)[1]["logsumexp"],
        lambda: (x @ weight.T).logsumexp(1),
        _by_norm(_exact(x, weight, lambda acc: acc.logsumexp(1))),
    )


def _swiglu() -> _Fusion:
    x, weight = _operands(_GATED)
    weight /= x.shape[1] ** 0.5
    stacked = torch.cat([weight[0::2], weight[1::2]])  # PyTorch is faster on contiguous halves

    def unfused() -> Tensor:
        gate, up = (x @ stacked.T).chunk(2, 1)
        return functional.silu(gate) * up

    exact = _exact(x, weight, lambda acc: functional.silu(acc[:, 0::2]) * acc[:, 1::2])
    return _Fusion(
        "SwiGLU",
        _GATED,
        epilogues.swiglu,
        lambda plan: plan.run(x, weight.T),
        unfused,
        _by_norm(exact),
    )


def _peak_mebibytes(run: Callable[[], Tensor]) -> float:
    """Beyond the operands, and with the result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _row(fusion: _Fusion, name: str, accuracy: _Accuracy) -> Row:
    plan = Plan(accuracy.tau, epilogue=fusion.epilogue)
    unfused = with_tf32(fusion.unfused) if accuracy.peer == "TF32" else fusion.unfused

    def check(result: Tensor) -> float:
        return fusion.check(result, accuracy)

    ours, peer = Candidate(lambda: fusion.fused(plan), check), Candidate(unfused, check, True)
    own, peers = race({"ours": ours, "peer": peer}).values()
    ratio, least = peers.seconds / own.seconds, fusion.least[name] if fusion.least else None
    row = {
        "work": fusion.name,
        "M×N×K": "×".join(map(str, fusion.sizes)),
        "plan": name,
        "µs": 1e6 * own.seconds,
        "wrong neighbours": None,
        "error": None,
        "peak MiB": _peak_mebibytes(ours.run),
        "peer": f"PyTorch, {accuracy.peer}",
        "peer µs": 1e6 * peers.seconds,
        "peer wrong neighbours": None,
        "peer error": None,
        "peer peak MiB": _peak_mebibytes(peer.run),
        "ratio": ratio,
        "at least": least,
        "met": None if least is None else ratio >= least,
    }
    return row | {fusion.measure: own.error, f"peer {fusion.measure}": peers.error}


def speed() -> Iterator[Row]:
    for make in lambda: _nearest(0), lambda: _nearest(_OFFSET), _logsumexp, _swiglu:
        fusion = make()
        yield from (_row(fusion, name, accuracy) for name, accuracy in _ACCURACIES.items())


def first_results(n: int = 4096) -> Iterator[Row]:
    """From making a plan to its checked result, once a plain product's kernels are built."""
    a, b = inputs.gaussian(n)
    plain = Plan(2e-3).run(a, b)
    source = f"// {uuid.uuid4()}, so that no cache has it\n"
    source += "template <class T> __device__ T halved(T x) { return x / 2; }"
    halved = epilogues.operation("halved", source, lambda x: np.divide(x, 2))

    def leaky(slope: float) -> Callable[[Any], Any]:
        return lambda acc: halved(epilogues.where(acc > 0, acc, slope * acc))

    for what, slope, most in (
        ("a new epilogue", 0.1, _MOST_BUILD_SECONDS),
        ("a changed constant", 0.2, None),
    ):
        started = time.perf_counter()
        result = Plan(2e-3, epilogue=leaky(slope)).run(a, b)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        torch.testing.assert_close(result, functional.leaky_relu(plain, slope) / 2)
        met = None if most is None else seconds <= most
        yield {"what": what, "seconds": seconds, "at most": most, "met": met}
