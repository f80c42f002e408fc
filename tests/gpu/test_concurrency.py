"""Other threads, other processes and other contexts. Each program has a process of its own, so that
a hang ends with it."""

import ctypes
import multiprocessing
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from cuda.bindings import driver as cu
from helpers import operands
from producers import InterfaceOnly

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._runtime.driver import check
from tsr_cutlass.errors import DeviceError
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.gpu
SHAPES = (
    (1024, 1024, 1024),
    (1500, 1100, 2000),
    (300, 200, 5000),
    (1100, 1024, 9000),
    (4096, 4096, 1024),
)
LOAD = """
import torch
x = torch.randn(4096, 4096, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


def in_a_process(program, seconds=150):
    command = [sys.executable, __file__, program.__name__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "Exception ignored" not in done.stderr


def multiply_in_threads(seconds, count, beside=None):
    """Each thread has its own stream, and sometimes a plan that it throws away."""
    import torch

    problems, kept, errors = [], Plan(2e-3), []
    for shape in SHAPES:
        a, b = (torch.from_numpy(x).cuda() for x in operands(*shape))
        a[:128] += 50  # so that some tiles are recovered
        b -= b.mean(0)
        problems += [(a, b, alpha, Plan(2e-3).run(a, b, alpha=alpha)) for alpha in (1.0, 2.0, 3.0)]
    torch.cuda.synchronize()
    end = time.monotonic() + seconds

    def multiply(seed):
        dice = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong = torch.zeros((), device="cuda")
            while time.monotonic() < end:
                (a, b, alpha, expected), plan = (
                    dice.choice(problems),
                    Plan(2e-3) if dice.random() < 0.3 else kept,
                )
                for _ in range(3):
                    wrong += (plan.run(a, b, alpha=alpha) != expected).any()
            assert not wrong, "bits differ"

    threading.excepthook = lambda failure: errors.append(failure.exc_value)
    threads = [threading.Thread(target=multiply, args=(i,), daemon=True) for i in range(count)]
    for thread in threads:
        thread.start()
    while beside and time.monotonic() < end:
        beside()
        time.sleep(0.002)
    for thread in threads:
        thread.join(max(0, end + 20 - time.monotonic()))
    assert not errors, errors[0]
    assert not any(thread.is_alive() for thread in threads), "hung"


def synchronizing_elsewhere():
    multiply_in_threads(2, 1, __import__("torch").cuda.synchronize)


def under_load():
    others = [
        subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) for _ in range(3)
    ]
    try:
        for other in others:
            other.stdout.readline()
        multiply_in_threads(10, 4)
    finally:
        for other in others:
            other.kill()


def beside_a_capture():
    """Host arrays and other producers' arrays take memory from the driver, and give it back."""
    import torch

    a, b = operands(1024, 1024, 1024)
    x, y = (torch.from_numpy(z).cuda() for z in (a, b))
    plan, graph, side, results = Plan(2e-3), torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def elsewhere():
        results.append(plan.run(a, b))
        results.append(plan.run(a, plan.prepare(b)))
        plan.run(InterfaceOnly(x, version=2), InterfaceOnly(y, version=2), stream=side)

    with torch.cuda.graph(graph, capture_error_mode="global"):
        doubled = 2 * x
        thread = threading.Thread(target=elsewhere)
        thread.start(), thread.join()
        tripled = doubled + x
    graph.replay()
    assert torch.equal(tripled, 2 * x + x)
    assert len(results) == 2 and np.array_equal(*results)
    assert_close(results[0], a, b)


def in_a_green_context():
    """The epilogue records which SMs ran it."""
    import torch

    source = """
    __device__ float sm(float) { int n; asm volatile("mov.u32 %0, %%smid;" : "=r"(n)); return n; }
    """
    plan = Plan(2e-3, epilogue=epilogues.operation("sm", source, np.zeros_like))
    a, out = torch.randn(2, 4096, 4096, device="cuda")
    everywhere = len(plan.run(a, a).unique())

    sms = check(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    status, groups, *_ = cu.cuDevSmResourceSplitByCount(1, sms, 0, 16)
    assert not status
    description = check(cu.cuDevResourceGenerateDesc(groups[:1], 1))
    green = check(
        cu.cuGreenCtxCreate(description, 0, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    )
    stream = int(
        check(cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    )
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):  # where a graph would be tried
        for _ in range(4):
            plan.run(a, a, out=out)
    check(cu.cuStreamSynchronize(stream))
    assert len(out.unique()) <= groups[0].sm.smCount
    for as_current in False, True:
        if as_current:
            check(cu.cuCtxPushCurrent(check(cu.cuCtxFromGreenCtx(green))))
        for _ in range(4):
            plan.run(a, a, out=out, stream=None if as_current else stream)
        check(cu.cuStreamSynchronize(0 if as_current else stream))
        assert len(out.unique()) <= groups[0].sm.smCount < everywhere


def in_a_green_context_of_small_clusters():
    """Its SMs are chosen with no regard to clusters, so those of 4 and 8 blocks do not fit."""
    import torch

    torch.cuda.synchronize()  # which starts CUDA
    sms = check(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    scattered = 1  # IGNORE_SM_COSCHEDULING, whose enum's name differs between the bindings
    groups = cu.cuDevSmResourceSplitByCount(1, sms, scattered, 16)[1]
    description = check(cu.cuDevResourceGenerateDesc(groups[:1], 1))
    green = check(
        cu.cuGreenCtxCreate(description, 0, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    )
    handle = check(cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    stream = torch.cuda.ExternalStream(int(handle))
    for m, n, k in (16384, 1024, 768), (1536, 1536, 1536), (2048, 2048, 2048), (16384, 64, 16384):
        a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
        a[5, 100] = b[200, 7] = 1e4  # past the scales that are guessed
        for plan in Plan(2e-3), Plan(0):
            expected = plan.run(a, b)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                d = plan.run(a, b)
            stream.synchronize()
            assert torch.equal(d, expected) and torch.equal(plan.run(a, b), expected)


def child_of_a_fork(plan, a, b):
    for call in lambda: plan.run(a, b), lambda: Plan(2e-3).run(a, b), lambda: Plan(2e-3).prepare(b):
        with pytest.raises(DeviceError, match="spawn"):
            call()
    assert_close(Plan(2e-3, backend="numpy").run(a, b), a, b)


def forking():
    plan, (a, b) = Plan(2e-3), operands()
    for start in lambda: ctypes.CDLL("libcuda.so.1").cuInit(0), lambda: plan.run(a, b):
        start()  # first someone else starts CUDA, and then the library does
        child = multiprocessing.get_context("fork").Process(
            target=child_of_a_fork, args=(plan, a, b)
        )
        child.start(), child.join()
        assert child.exitcode == 0


def exiting():
    """With plans, weights and results still alive."""
    import torch

    plan, (a, b) = Plan(2e-3), operands(1024, 1024, 1024)
    x = InterfaceOnly(torch.from_numpy(a).cuda(), version=2)
    sys.left = plan, plan.prepare(b), [plan.run(x, x) for _ in range(5)]


@pytest.mark.parametrize(
    "program",
    [
        synchronizing_elsewhere,
        beside_a_capture,
        in_a_green_context,
        in_a_green_context_of_small_clusters,
        forking,
        exiting,
    ],
)
def test_the_library_works(program, torch):
    in_a_process(program)


def test_streams_do_not_hang_while_other_processes_use_the_gpu(torch):
    in_a_process(under_load)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
