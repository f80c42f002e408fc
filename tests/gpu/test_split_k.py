"""K in slices and pieces, and blocks of each width."""

import numpy as np
import pytest
from helpers import operands, run_checked
from planning import launches, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm import bound, routes, summation
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._runtime import driver
from tsr_cutlass._runtime.target import Target
from tsr_cutlass.testing import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("scored")]


def target_of(backend):
    gpu = driver.gpu(0)
    return Target.of(gpu.capability, backend, gpu.sms)


@pytest.mark.parametrize(("slices", "piece"), [(1, 1024), (1, 320), (3, 320), (3, 128)])
def test_every_width_has_the_same_bits_and_scores(gpu_backend, monkeypatch, slices, piece):
    target, k, results = target_of(gpu_backend), 900, []
    order = summation.Summation(
        k, bound.truncation(target), summation.even_depth(k, slices), piece, 128
    )
    a, b = operands(300, 700, k)
    b[:, 256:384] *= 64  # so that squares which went to the wrong tile would show
    for config in first_pass.shipped(target):
        for width in config.widths(target):
            monkeypatch.setattr(
                routes.first_pass,
                "best_schedule",
                lambda problem, *_, x=(config, width): first_pass.schedule(
                    problem, target, *x, order
                ),
            )
            d, report = Plan(2e-3, backend=gpu_backend).run_with_report(a, b)
            results.append((d, report.scores))
    assert order.slices == slices
    expected, report = run_checked(gpu_backend, a, b, engines={"fp16"})
    for d, scores in results:
        np.testing.assert_array_equal(d, expected)
        np.testing.assert_allclose(scores, report.scores, rtol=1e-5)


@pytest.mark.parametrize(("tau", "engine"), [(2e-3, "fp16"), (0, "split"), (1e-5, "split")])
def test_slices_repeat_their_bits_and_give_the_epilogue_the_whole_sum(gpu_backend, tau, engine):
    shape = 300, 450, 40000
    route = planned(Plan(tau), target_of(gpu_backend), *shape).route
    of_split = route.engine_split_k if tau else route.split_k
    assert (route.first_pass.summation if engine == "fp16" else of_split).slices > 1
    a, b = operands(*shape)
    a[200] = a[3]
    d, _ = run_checked(gpu_backend, a, b, tau=tau, engines={engine})
    np.testing.assert_array_equal(d[200], d[3])
    plan = Plan(tau, epilogue=epilogues.relu, backend=gpu_backend)
    for _ in range(3):
        np.testing.assert_array_equal(plan.run(a, b), np.maximum(d, 0))


@pytest.mark.parametrize("shape", [(300, 200, 20000), (256, 700, 16500)])
@pytest.mark.parametrize(
    ("recovery", "tau", "engines"),
    [
        ("auto", 2e-3, {"fp16", "bf16"}),
        ("auto", 0, {"split", "bf16"}),
        ("fp32", 2e-3, {"fp16", "fp32"}),
        ("fp64", 1e-9, {"fp64"}),
    ],
)
def test_flagged_tiles_are_sliced_and_leave_the_others_alone(
    gpu_backend, shape, recovery, tau, engines
):
    plan, (a, b) = Plan(tau, recovery=recovery, backend=gpu_backend), operands(*shape)
    assert launches(planned(plan, target_of(gpu_backend), *shape).program)[-1] == "reduce_split_k"
    a[3, 9000], c = np.inf, b[:1].copy()
    d, report = plan.run_with_report(a, b, c, alpha=0.5, beta=3)
    assert_close(d, a, b, c, alpha=0.5, beta=3, tau=tau, per_entry=True)
    assert set(report.engine.flat) == engines
    np.testing.assert_array_equal(plan.run(a, plan.prepare(b), c, alpha=0.5, beta=3), d)
    fused = Plan(tau, recovery=recovery, epilogue=epilogues.relu, backend=gpu_backend)
    np.testing.assert_array_equal(fused.run(a, b, c, alpha=0.5, beta=3), np.maximum(d, 0))


@pytest.mark.parametrize(
    ("recovery", "dtype"), [("auto", np.float64), ("fp64", np.float32), ("fp32", np.float32)]
)
def test_a_plans_only_engine_takes_slices(gpu_backend, force, recovery, dtype):
    force(route="auto")
    plan = Plan(0, recovery=recovery, backend=gpu_backend)
    a, b = (x.astype(dtype) for x in operands(150, 70, 30000))
    assert_close(plan.run(a, b), a, b, tau=0, per_entry=True)
    assert_close(plan.run(a, a.T), a, a.T, tau=0, per_entry=True)


def test_a_last_wave_of_narrow_blocks_changes_no_bits_of_the_split_engine(gpu_backend):
    sms, plan = target_of(gpu_backend).sms, Plan(0, backend=gpu_backend)
    a, b = operands(128 * (2 * sms), 128, 200)
    whole, _ = run_checked(gpu_backend, a, b, tau=0, engines={"split"})
    for tiles in sms + sms // 4, sms + sms // 2, sms // 4:
        np.testing.assert_array_equal(plan.run(a[: 128 * tiles], b), whole[: 128 * tiles])


@pytest.mark.parametrize("k", [32768, 50257, 131072, 524288])
def test_deep_gaussian_data_is_accepted_on_hopper(gpu_backend, k):
    if target_of(gpu_backend).capability < 90:
        pytest.skip("Ampere and Ada lose twice as much")
    run_checked(gpu_backend, *operands(128, 128, k), engines={"fp16"})
