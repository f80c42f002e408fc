"""Memory and streams live as long as the work that uses them."""

import gc
import time
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu
from producers import HOLD, DLPackOnly, InterfaceOnly

from tsr_cutlass import Plan
from tsr_cutlass._runtime import driver, lifetimes
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.gpu


def hold_back(torch, handle):
    with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
        torch.cuda._sleep(HOLD)


def as_kind(kind, cupy, x):
    wrappers = {
        "dlpack": DLPackOnly,
        "on a stream": InterfaceOnly,
        "interface": lambda y: InterfaceOnly(y, version=2),
    }
    if kind == "borrowed":
        return pytest.importorskip("torch").from_dlpack(cupy.asarray(x).copy())
    return x.clone() if kind == "torch" else wrappers.get(kind, lambda y: y)(cupy.asarray(x).copy())


@pytest.mark.parametrize("kind", ["cupy", "torch", "interface", "dlpack", "on a stream"])
def test_a_graph_owns_its_workspace_and_then_gives_it_back(kind, torch, cupy, pair):
    """CuPy begins the capture, so PyTorch's allocator does not know of it either."""
    plan, (a, b) = Plan(2e-3), pair("planted")
    expected, out = plan.run(a, b), torch.zeros_like(a)
    x, y = (as_kind(kind, cupy, z) for z in (a, b))
    torch.cuda.synchronize()
    with (
        cupy.cuda.Stream(non_blocking=True) as stream,
        torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)),
    ):
        before = set(lifetimes._graphs)
        stream.begin_capture()
        for _ in range(3):
            plan.run(x, y, out=out, stream=stream)
        graph = stream.end_capture()
        (key,) = set(lifetimes._graphs) - before
        assert len(lifetimes._graphs[key].workspaces[stream.ptr]) == 1
        plan.run(a, b)  # which releases what it may
        others = [
            make((size, 1024))
            for size in (256, 1024, 2048) * 2
            for make in (lambda s: cupy.ones(s, "f"), lambda s: torch.ones(s, device="cuda"))
        ]
        graph.launch()
        assert all((other == 1).all() for other in others)
        assert torch.equal(out, expected)
    del graph
    deadline = time.monotonic() + 10
    while key in lifetimes._graphs and time.monotonic() < deadline:
        torch.cuda.synchronize()
        plan.run(a, b)
    assert key not in lifetimes._graphs


def test_pytorchs_own_graph_takes_the_workspace_from_its_pool(torch, pair):
    plan, (a, b), graph = Plan(2e-3), pair("planted"), torch.cuda.CUDAGraph()
    before = set(lifetimes._graphs)
    with torch.cuda.graph(graph):
        d = plan.run(a, plan.prepare(b))
    others = [torch.ones(size, 1024, device="cuda") for size in (256, 1024, 2048) * 2]
    graph.replay()
    assert set(lifetimes._graphs) <= before
    assert all((other == 1).all() for other in others) and torch.equal(d, plan.run(a, b))


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("how", ["torch", "cupy", "handle"])
@pytest.mark.parametrize("kind", ["torch", "borrowed", "cupy", "dlpack", "interface"])
def test_operands_may_be_freed_as_soon_as_a_call_returns(kind, how, prepared, torch, cupy, pair):
    plan, (a, b) = Plan(2e-3), pair("planted")
    side = cupy.cuda.Stream(non_blocking=True) if how == "cupy" else torch.cuda.Stream()
    handle = side.ptr if how == "cupy" else side.cuda_stream
    stream, expected, out = handle if how == "handle" else side, plan.run(a, b), torch.empty_like(a)
    for hold in False, True:  # the first round fills the pools, since a new allocation may wait
        x, y = (as_kind(kind, cupy, z) for z in (a, b))
        y = plan.prepare(y) if prepared else y
        out.zero_()
        torch.cuda.synchronize()
        if hold:
            hold_back(torch, handle)
        plan.run(x, y, out=out, stream=stream)
        del x, y
        litter = [(torch.zeros_like(a), cupy.zeros(a.shape, "f")) for _ in range(6)]
        torch.cuda.synchronize()
        del litter
        assert torch.equal(out, expected)


def test_weights_that_were_prepared_in_another_stream_outlive_their_use(torch, pair):
    plan, (a, b), side = Plan(2e-3), pair("planted"), torch.cuda.Stream()
    expected, other = plan.run(a, b), torch.zeros_like(b)
    for hold in False, True:
        torch.cuda.synchronize()
        weights = plan.prepare(b, stream=side)
        torch.cuda.synchronize()
        torch.cuda._sleep(HOLD * hold)
        d = plan.run(a, weights)
        del weights
        litter = [plan.prepare(other, stream=side) for _ in range(3)]
        assert torch.equal(d, expected)
        del litter


def test_held_operands_are_released_by_a_later_call(torch, cupy, pair):
    plan, (a, b) = Plan(2e-3), pair("gaussian")
    x = as_kind("dlpack", cupy, a)
    plan.run(x, b)
    gone, x = weakref.ref(x), None
    torch.cuda.synchronize()
    plan.run(a, b)
    assert gone() is None


def test_the_producers_stream_is_ordered_before_and_after_the_call(torch, cupy, pair):
    plan, (a, b), own, ours = Plan(2e-3), pair("planted"), torch.cuda.Stream(), torch.cuda.Stream()
    expected, late, out = plan.run(a, b), torch.zeros_like(a), torch.zeros_like(a)
    x, y, to = (InterfaceOnly(z, version=3, stream=own.cuda_stream) for z in (late, b, out))
    plan.run(x, y, out=to, stream=ours)
    for slow in own, ours:
        torch.cuda.synchronize()
        hold_back(torch, slow.cuda_stream)
        with torch.cuda.stream(own):
            late.copy_(a), out.zero_()
            plan.run(x, y, out=to, stream=ours)
            late.zero_()
            assert torch.equal(out, expected)


def test_a_result_keeps_the_stream_that_it_exports(torch, cupy, pair):
    from cuda.core import Device

    class Owner:
        def __init__(self):
            Device(0).set_current()
            self.stream = Device(0).create_stream()

        def __cuda_stream__(self):
            return self.stream.__cuda_stream__()

    (a, b), stream = pair("planted"), Owner()
    torch.cuda.synchronize()
    d = Plan(2e-3).run(InterfaceOnly(a, version=2), InterfaceOnly(b, version=2), stream=stream)
    alive, handle, stream = weakref.ref(stream), stream.__cuda_stream__()[1], None
    gc.collect()
    assert alive() and d.__cuda_array_interface__["stream"] == handle
    assert_close(cupy.asarray(d), a, b)
    del d
    assert alive() is None


def test_a_gpu_without_memory_pools(torch, cupy, pair, monkeypatch):
    monkeypatch.setattr(driver.gpu(0), "has_pools", False)
    monkeypatch.setattr(cu, "cuMemAllocAsync", lambda *_: pytest.fail("it used a pool"))
    plan, (a, b) = Plan(2e-3), pair("planted")
    expected = plan.run(a, b).cpu().numpy()
    assert np.array_equal(plan.run(a.cpu().numpy(), b.cpu().numpy()), expected)
    assert np.array_equal(cupy.asarray(plan.run(DLPackOnly(a), DLPackOnly(b))).get(), expected)
