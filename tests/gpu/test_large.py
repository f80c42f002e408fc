"""Products too large for a host reference: 64-bit offsets, many waves, and the pilots."""

import numpy as np
import pytest

from tsr_cutlass import Plan
from tsr_cutlass._gemm.problem import MAX_EXTENT

pytestmark = pytest.mark.gpu
ROWS = 2**21 + 300  # times 1024 is past 2^31


@pytest.fixture
def inputs(torch):
    from bench import inputs

    torch.manual_seed(0)
    yield inputs
    torch.cuda.empty_cache()


def needs(torch, gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")


def test_more_than_two_to_the_31_elements(torch, inputs):
    needs(torch, 30)
    a, b = inputs.gaussian(ROWS, 1024, 1024)
    a[-200] *= torch.logspace(-20, 20, 1024, device="cuda")
    out = torch.empty(ROWS, 1024, device="cuda")
    ends = np.s_[:256], np.s_[2**20 - 128 : 2**20 + 128], np.s_[2**21 - 128 :]
    plans = [Plan(tau, backend=backend) for tau in (2e-3, 1e-5, 0) for backend in ("auto", "sm80")]
    plans += [Plan(0, recovery="fp32"), Plan(0, recovery="fp64")]
    for plan, k in [*((plan, 1024) for plan in plans), (Plan(0), 16)]:
        plan.run(a[:, :k], b[:k], out=out.fill_(float("nan")))
        assert not out.sum(1).isnan().any()
        for rows in ends:
            inputs.Reference(a[rows, :k], b[:k]).check(out[rows], plan.tau)
    plans[0].run(b.T, a.T, out=out.fill_(float("nan")).T)  # now B is the large one
    inputs.Reference(a[ends[-1]], b).check(out[ends[-1]], plans[0].tau)


@pytest.mark.parametrize("shape", [(3000, 5000, 1100), (2300, 2177, 4099)])
@pytest.mark.parametrize("tau", [2e-3, 1e-4, 0])
def test_many_waves_with_partial_tiles(shape, tau, inputs, gpu_backend):
    reference = inputs.Reference(*inputs.gaussian(*shape))
    assert reference.check(Plan(tau, backend=gpu_backend).run(reference.a, reference.b), tau) > 0


@pytest.mark.parametrize(
    ("name", "share", "skipped"),
    [("gaussian", 0, False), ("planted", 0.125, False), ("covariance_with_offset", 1, True)],
)
def test_only_mostly_flagged_products_skip_the_first_pass(
    name, share, skipped, inputs, gpu_backend
):
    reference = inputs.Reference(*getattr(inputs, name)(4096))
    d, report = Plan(2e-3, backend=gpu_backend).run_with_report(reference.a, reference.b)
    reference.check(d, 2e-3)
    assert report.recovered_fraction == share
    assert (np.isnan(report.scores) == skipped).all()


@pytest.mark.parametrize("recovery", ["auto", "fp32", "fp64"])
def test_at_tau_zero_a_rows_bits_do_not_depend_on_its_batch(
    recovery, torch, inputs, gpu_backend, scored
):
    plan, (a, b) = (
        Plan(0, recovery=recovery, backend=gpu_backend),
        inputs.gaussian(2500, 1024, 1500),
    )
    a *= torch.logspace(-3, 3, len(a), device="cuda")[:, None]
    whole = plan.run(a, b)
    parts = np.s_[7:8], np.s_[100:400], np.s_[1001:2025]  # each width of the split engine
    for rows in parts:
        assert torch.equal(plan.run(a[rows], b), whole[rows])


def test_full_recovery_is_more_accurate_than_cublas(inputs, gpu_backend):
    reference = inputs.Reference(*inputs.gaussian(2048, 2048, 4096))
    ours = reference.check(Plan(0, backend=gpu_backend).run(reference.a, reference.b), 0)
    assert ours < reference.check(reference.a @ reference.b, 0)


def test_the_largest_extent(torch, inputs):
    needs(torch, 20)
    a = torch.ones((MAX_EXTENT, 1), dtype=torch.int8, device="cuda")
    d = Plan(2e-3).run(a, torch.full((1, 1), 3.0, device="cuda"))
    assert d.min() == d.max() == 3


@pytest.mark.parametrize("prepare", [False, True])
def test_a_skipped_first_pass_with_batch_nan_and_in_place_c(torch, gpu_backend, prepare):
    torch.manual_seed(0)
    a, b = torch.randn(3, 1700, 8200, device="cuda"), torch.randn(1700, 8200, device="cuda").T
    a[1, 5, 4000], a[2, 300, 4001], a[0, 1699] = np.nan, 1e9, 0
    c = (a.double() @ b.double()).float().nan_to_num() * 0.999
    exact, plan = c.double() - a.double() @ b.double(), Plan(2e-3, backend=gpu_backend)
    d, report = plan.run_with_report(a, plan.prepare(b) if prepare else b, c, alpha=-1, out=c)
    assert np.isnan(report.scores).all() and torch.equal(d.isnan(), exact.isnan())
    error, norm = ((x.nan_to_num() ** 2).sum(-1).sqrt() for x in (d - exact, exact))
    assert (error <= 2e-3 * norm).all()
