"""Streams, graphs, threads and memory on a GPU."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as cu
from helpers import partly_cancelling, settled_memory
from producers import HOLD

from tsr_cutlass import Plan
from tsr_cutlass._runtime import eviction
from tsr_cutlass.errors import OutOfMemoryError
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("how", ["current", "argument", "handle"])
def test_a_call_is_ordered_in_a_stream_that_is_held_back(how, torch, pair, gpu_backend):
    plan, (a, b), side = Plan(2e-3, backend=gpu_backend), pair("planted"), torch.cuda.Stream()
    expected, late = plan.run(a, b), torch.empty_like(a)

    def call():
        if how != "current":
            return plan.run(late, b, stream=side if how == "argument" else side.cuda_stream)
        with torch.cuda.stream(side):
            return plan.run(late, b)

    for _ in range(6):  # fills the stream's pool, since a new allocation may wait for the GPU
        call()
    for _ in range(2):
        late.fill_(float("nan"))
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(HOLD)
            late.copy_(a)
        d = call()
        assert not side.query(), "the call waited for the GPU"
        side.synchronize()
        assert torch.equal(d, expected)
        del d


def test_a_graph_recovers_what_its_new_data_needs(torch, pair, gpu_backend):
    plan, (a, b), graph = Plan(2e-3, backend=gpu_backend), pair("gaussian"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the plan's first call, so it is also planned in the capture
        d = plan.run(a, b)
    engines = set()
    for name in "planted", "gaussian", "range_along_k", "covariance_with_offset", "planted":
        for target, source in zip((a, b), pair(name), strict=True):
            target.copy_(source)
        graph.replay()
        eager, report = plan.run_with_report(a, b)
        engines |= set(report.engine.flat)
        assert torch.equal(d, eager)
        assert_close(d, a, b)
    assert engines == {"fp16", "split", "bf16"}


def test_a_report_cannot_be_captured(torch, pair):
    a, b = pair("gaussian")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        Plan(2e-3).run(a, b)
        with pytest.raises(ValueError, match="cannot be captured"):
            Plan(2e-3).run_with_report(a, b)


def test_repeated_calls_see_new_scalars_and_new_values(torch, pair):
    plan, (a, b) = Plan(2e-3), pair("planted")
    out, once = torch.empty_like(a), plan.run(a, b)
    for alpha in 1, 1, 1, 2, 2, 2, -4, 1:
        assert torch.equal(plan.run(a, b, alpha=alpha, out=out), alpha * once)
    assert torch.equal(plan.run(a.mul_(4), b, out=out), 4 * once)


def test_one_plan_serves_several_threads_and_streams(torch, pair, gpu_backend):
    names = ["gaussian", "planted", "range_along_k", "covariance_with_offset"] * 2
    pairs = [pair(name, seed) for seed, name in enumerate(names)]
    expected = [Plan(2e-3, backend=gpu_backend).run(a, b) for a, b in pairs]
    torch.cuda.synchronize()
    plan, start = Plan(2e-3, backend=gpu_backend), threading.Barrier(len(pairs))

    def work(operands, wanted):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            return sum((plan.run(*operands) != wanted).sum() for _ in range(50)).item()

    with ThreadPoolExecutor(len(pairs)) as pool:
        assert list(pool.map(work, pairs, expected)) == [0] * len(pairs)


def test_a_call_leaves_the_context_as_it_found_it(torch):
    x = np.ones((200, 200), np.float32)

    def in_a_new_thread():
        before = int(cu.cuCtxGetCurrent()[1])
        d = Plan(2e-3).run(x, x)
        return before, int(cu.cuCtxGetCurrent()[1]), d[0, 0]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_a_new_thread).result() == (0, 0, 200)
    on_gpu = torch.from_numpy(x).cuda()
    before = int(cu.cuCtxGetCurrent()[1])
    Plan(2e-3).run(on_gpu, on_gpu)
    assert int(cu.cuCtxGetCurrent()[1]) == before != 0


def test_a_thousand_repeats_give_the_same_bits(torch, pair, gpu_backend):
    plan, (a, b) = Plan(2e-3, backend=gpu_backend), pair("planted")
    a[5, 7] = float("inf")
    first, report = plan.run_with_report(a, b)
    assert set(report.engine.flat) == {"fp16", "split", "bf16"}
    bits = first.view(torch.int32)
    assert sum((plan.run(a, b).view(torch.int32) != bits).sum() for _ in range(1000)) == 0


@pytest.mark.parametrize("tau", [2e-3, 0])
def test_a_recast_repeats_in_a_reused_workspace(torch, gpu_backend, scored, tau):
    pairs = []
    for scale in 1, 1e-9:
        a, b = partly_cancelling(300, 520, 1100)
        a[::7, 500] *= 1e6
        b[700, ::5] *= 1e6
        pairs.append([torch.from_numpy(x * np.float32(scale)).cuda() for x in (a, b)])
    plan = Plan(tau, backend=gpu_backend)
    firsts = [plan.run_with_report(*pair) for pair in pairs]
    for i in range(300):
        d, report = plan.run_with_report(*pairs[i % 2])
        assert torch.equal(d, firsts[i % 2][0])
        np.testing.assert_array_equal(report.scores, firsts[i % 2][1].scores)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_calls_on_more_shapes_than_are_kept_leak_nothing(torch, scored, monkeypatch):
    monkeypatch.setattr(eviction, "MOST_KEPT", 200)
    plan, x = Plan(2e-3), torch.randn(700, 700, device="cuda")
    shapes = np.random.default_rng(0).integers(1, 700, (1000, 3))

    def after(passes):
        for m, n, k in [*shapes] * passes:
            for _ in range(2):
                plan.run(x[:m, :k], x[:k, :n])
        torch.cuda.synchronize()
        gc.collect()
        return torch.cuda.memory_allocated(), resident_bytes(), len(gc.get_objects())

    before = after(3)  # fills the plan's caches, which are bounded
    device, host, objects = np.subtract(after(5), before)
    assert device == 0
    assert host < 8 << 20
    assert objects < 2500


@pytest.mark.parametrize("route", ["scored", "direct"])
def test_everything_taken_from_the_driver_goes_back(torch, force, monkeypatch, route):
    """The copies of host arrays. The GPU's free memory would count other processes too."""
    taken, live = [], set()

    def counted(name):
        def call(*arguments):
            status, *result = real(*arguments)
            if "Alloc" in name:
                taken.append(int(result[0])), live.add(int(result[0]))
            else:
                live.discard(int(arguments[0]))
            return status, *result

        real = getattr(cu, name)
        monkeypatch.setattr(cu, name, call)

    for name in "cuMemAlloc", "cuMemAllocAsync", "cuMemFree", "cuMemFreeAsync":
        counted(name)
    force(route=route)
    plan, x = Plan(2e-3), np.ones((700, 700), np.float32)
    for m, n, k in np.random.default_rng(0).integers(1, 700, (50, 3)):
        before = len(taken)
        plan.run(x[:m, :k], plan.prepare(x[:k, :n]))
        assert len(taken) >= before + 4 and not live


def test_results_go_to_the_operands_device_whatever_is_current(torch, pair, monkeypatch):
    from tsr_cutlass._arrays import torch as adapter

    a, b = pair("gaussian")
    monkeypatch.setattr(adapter, "_current_device", lambda: 1)
    monkeypatch.setattr(adapter, "_empty_cuda", lambda *_: pytest.fail("it used the current one"))
    d = Plan(2e-3).run(a, b)
    assert d.device == a.device
    assert_close(d, a, b)


def test_out_of_memory_names_the_size_and_the_plan_goes_on(torch, pair):
    plan, column = Plan(2e-3), torch.ones(500_000, 64, device="cuda")
    held = settled_memory(torch)
    with pytest.raises(OutOfMemoryError, match=r"needs 100\d{10} bytes"):
        plan.run(column, column.T)
    assert torch.cuda.memory_allocated() == held
    a, b = pair("planted")
    assert_close(plan.run(a, b), a, b)


def test_the_workspace_comes_from_the_operands_pool_and_goes_back(torch, pair):
    (a, b), out = pair("planted"), torch.empty(1024, 1024, device="cuda")
    held = settled_memory(torch)
    Plan(2e-3).run(a, b, out=out)
    assert torch.cuda.max_memory_allocated() >= held + (a.nbytes + b.nbytes) // 2
    assert torch.cuda.memory_allocated() == held
