"""Calls that are like an earlier one, which skip its checks."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from producers import HOLD

from tsr_cutlass import Plan
from tsr_cutlass._gemm import builds
from tsr_cutlass._runtime import abi, driver
from tsr_cutlass._runtime.executable import Executable
from tsr_cutlass._runtime.jit.source import Source, entry
from tsr_cutlass._runtime.program import Kernel, Launch, Program
from tsr_cutlass._runtime.target import HOPPER, Target
from tsr_cutlass._runtime.workspace import symbol
from tsr_cutlass.errors import OutOfMemoryError
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.gpu


def test_calls_that_wait_in_a_stream_keep_their_own_arguments(torch, gpu_backend):
    plan, x = Plan(2e-3, backend=gpu_backend), torch.randn(1300, 1300, device="cuda")
    x[:128] += 50  # so that some tiles are recovered
    y = x - x.mean(0)
    calls = [(x[i : 1030 + 9 * i, :1200], y[:1200, 4 * i :], 1.0 + i) for i in range(20)]
    expected = [Plan(2e-3, backend=gpu_backend).run(a, b, alpha=alpha) for a, b, alpha in calls]
    for _ in range(2):  # fills the pool, since a new allocation may wait for the GPU
        found = [plan.run(a, b, alpha=alpha) for a, b, alpha in calls]
        del found
    torch.cuda._sleep(HOLD)
    found = [plan.run(a, b, alpha=alpha) for a, b, alpha in calls]
    assert not torch.cuda.current_stream().query(), "a call waited for the GPU"
    assert all(map(torch.equal, found, expected))


def test_one_stream_does_not_wait_for_another(torch, pair):
    plan, (a, b) = Plan(2e-3), pair("planted")
    expected, held, free = plan.run(a, b), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for is_held in False, True:
        with torch.cuda.stream(held):
            torch.cuda._sleep(HOLD * is_held)
            plan.run(a, b)
        with torch.cuda.stream(free):
            assert torch.equal(plan.run(a, b), expected)
    assert not held.query()


class Note(NamedTuple):
    to: abi.Ints


def noting_kernel():
    """Its last block writes the sizes of its grid and its cluster."""
    size = 'int n; asm("mov.u32 %0, %%cluster_nctaid.x;" : "=r"(n))'
    note = "if (blockIdx.x == gridDim.x - 1) params.to[0] = gridDim.x, params.to[1] = n"
    body = entry("note", "32, 1", Note, f"tsr::begin_kernel(); {size}; {note}")
    source = Source(["common.cuh"], [Note])
    return Kernel(builds.plain("note", Target.of(HOPPER, "auto"), source, body), "note", 32)


def test_each_launch_has_its_own_grid_and_cluster(torch):
    if (gpu := driver.gpu(0)).capability != HOPPER:
        pytest.skip("needs a Hopper GPU")
    for count in 8, 400:
        wanted, out = [[count, 2], [3, 1], [2 * count, 8]], torch.zeros(3, 2).int().cuda()
        launches = [
            Launch(noting_kernel(), (blocks, 1), Note(symbol(0) + 8 * i), cluster=cluster)
            for i, (blocks, cluster) in enumerate(wanted)
        ]
        Executable(gpu, Program(tuple(launches), (), 0), 1, 0).run([out.data_ptr()], 0)
        assert out.tolist() == wanted


@pytest.mark.parametrize("tau", [0, 2e-3])
@pytest.mark.parametrize("shape", [(1300, 1100, 1200), (64, 2048, 512), (16384, 128, 2048)])
def test_a_known_shape_follows_its_arrays_to_new_addresses(torch, tau, shape):
    """Each stream has its own pool, so the workspace moves too."""
    (m, n, k), plan = shape, Plan(tau)
    pairs = [(torch.randn(m, k).cuda(), torch.randn(k, n).cuda()) for _ in range(3)]
    torch.cuda.synchronize()
    for a, b in 2 * pairs:
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(plan.run(a, b), Plan(tau).run(a, b))


def test_a_thread_with_no_context_takes_known_and_new_shapes(torch, pair):
    plan, (a, b) = Plan(2e-3), pair("gaussian")
    tall = torch.cat([a, a])
    heights = 1030, 1031, 1032, 1033
    for rows in heights[:3]:
        plan.run(tall[:rows], b)
    with ThreadPoolExecutor(1) as pool:
        found = list(pool.map(plan.run, [tall[:rows] for rows in heights[::-1]], [b] * 4))
    for rows, d in zip(heights[::-1], found, strict=True):
        assert_close(d, tall[:rows], b)


def test_a_warm_call_is_captured_as_its_kernels(torch, pair):
    plan, (a, b), graph = Plan(2e-3), pair("planted"), torch.cuda.CUDAGraph()
    expected = [plan.run(a, b) for _ in range(2)][-1]
    with torch.cuda.graph(graph):
        d = plan.run(a, b)
    plan.run(b, a)
    graph.replay()
    assert torch.equal(d, expected)


def test_a_warm_call_takes_c_out_and_prepared_weights(torch, pair):
    plan, (a, b) = Plan(2e-3), pair("gaussian")
    weights, c = plan.prepare(b), torch.randn_like(a)
    expected = plan.run(a, weights, c, beta=2)
    assert_close(expected, a, b, c, beta=2)
    for _ in range(2):
        for out in c.clone(), a.clone():
            version, is_c = out._version, torch.equal(out, c)
            d = plan.run(a if is_c else out, weights, out if is_c else c, beta=2, out=out)
            assert d is out and out._version > version and torch.equal(out, expected)


def test_a_warm_plan_reads_and_refuses_what_a_new_one_does(torch):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    plan, (a, b) = Plan(2e-3), torch.randn(2, 64, 64, device="cuda")
    z, freed = torch.complex(a, b), a.clone()
    d = plan.run(a, b), plan.run(z, z.clone())
    assert torch.equal(plan.run(a._neg_view(), b), -d[0])
    assert_close(plan.run(z.conj(), z), z.conj().resolve_conj(), z)
    freed.untyped_storage().resize_(0)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="tangent"):
        plan.run(forward_ad.make_dual(a, b), b)
    with pytest.raises(TypeError, match="make_fx"):
        make_fx(lambda x: plan.run(x, b))(a)
    for bad, error, text in [
        (a.clone().requires_grad_(), ValueError, "needs a gradient"),
        (a.cpu(), ValueError, "one device"),
        (a.to_sparse(), TypeError, "dense"),
        (a.to_sparse_csr(), TypeError, "dense"),
        (freed, TypeError, "no dense memory"),
    ]:
        with pytest.raises(error, match=text):
            plan.run(bad, b)


def test_a_new_shape_or_a_known_one_may_be_out_of_memory(torch):
    plan, column = Plan(2e-3), torch.ones(500_003, 64, device="cuda")
    for rows in 500_000, 500_002, 500_002:
        with pytest.raises(OutOfMemoryError, match="needs"):
            plan.run(column[:rows], column[1:].T)
