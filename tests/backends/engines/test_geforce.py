"""The plans of cards with slower Tensor Cores, carried out on whichever GPU is at hand."""

import numpy as np
import pytest
from helpers import Reference, engines_of, operands, partly_cancelling, run_checked, wide_range
from planning import GEFORCE, L40S

from tsr_cutlass import Plan
from tsr_cutlass._runtime.target import Target


@pytest.fixture(params=["numpy", pytest.param("sm80", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def plan_as(force, monkeypatch):
    """New plans build for the real GPU, and choose by that card's rates."""

    def choose(card, **settings):
        class Pretending(Target):
            peaks = card.peaks

        def of(capability, backend, sms, name):
            return Pretending(capability, "sm80", sms, name)

        force(routed_for=card, **settings)
        monkeypatch.setattr(Target, "of", of)

    return choose


def same_signed(kind, m, n, k):
    if kind == "uniform":
        rng = np.random.default_rng(0)
        return rng.random((m, k), np.float32), rng.random((k, n), np.float32)
    if kind == "constant":
        return np.full((m, k), 0.7, np.float32), np.full((k, n), 1.1, np.float32)
    b = np.full((k, n), 0.9 * 2.0**-24, np.float32)  # just under half of a spike's last bit
    b[::64] = 1
    return np.ones((m, k), np.float32), b


@pytest.mark.parametrize("kind", ["uniform", "constant", "spikes"])
@pytest.mark.parametrize(
    ("tau", "route", "shape", "engine"),
    [
        (0, "auto", (1024, 1030, 1100), "fp32"),
        (0, "auto", (300, 250, 20001), "short"),
        (1e-6, "scored", (130, 200, 4099), "fp32"),
        (1e-6, "scored", (130, 70, 70001), "fp32"),
    ],
    ids=str,
)
def test_same_signed_sums_keep_the_floor_in_every_entry(
    backend, plan_as, kind, tau, route, shape, engine
):
    plan_as(GEFORCE, route=route)
    if backend == "numpy" and route == "scored":  # the route is forced, so only K matters
        shape = 9, 7, shape[2]
    a, b = same_signed(kind, *shape)
    d, report = Plan(tau, backend=backend).run_with_report(a, b)
    assert engines_of(report) == {engine}
    assert np.abs(d / (a.astype(float) @ b) - 1).max() <= 2.0**-20


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("k", [33, 48, 64, 65, 333])
def test_whole_numbers_are_exact_in_every_layout(backend, plan_as, orders, k):
    plan_as(GEFORCE, route="scored")
    a, b = (
        np.array(np.rint(8 * x), order=y)
        for x, y in zip(operands(259, 131, k), orders, strict=True)
    )
    d, report = Plan(0, backend=backend).run_with_report(a, b)
    assert engines_of(report) == {"fp32"} and np.array_equal(d, a @ b)


@pytest.mark.parametrize("tau", [0, 1e-6])
def test_inf_nan_and_overflow_land_where_fp32_puts_them(backend, plan_as, tau):
    plan_as(GEFORCE, route="scored")
    a, b = same_signed("uniform", 300, 260, 500)
    clean = Plan(tau, backend=backend).run(a, b)
    a[3, 0], a[5, 499], a[9, 250], b[100, 7], b[0, 130] = np.inf, -np.inf, np.nan, np.inf, 0
    a[20] = 3e38
    d, _ = run_checked(backend, a, b, tau=tau, engines={"fp32"})
    assert np.isposinf(d[20]).all() and np.isneginf(d[5, 8:]).all() and np.isnan(d[3, 130])
    assert np.array_equal(d[21:, 8:128], clean[21:, 8:128])


def test_the_first_pass_keeps_the_tiles_that_it_can(backend, plan_as):
    plan_as(GEFORCE, route="scored")
    run_checked(backend, *partly_cancelling(), engines={"fp16", "fp32"})


def test_prepared_weights_serve_with_no_cast(backend, plan_as):
    plan_as(GEFORCE)
    plan, (a, b) = Plan(0, backend=backend), operands(1024, 1024, 1024)
    Reference(a, b).check(*plan.run_with_report(a, plan.prepare(b)), 0)


@pytest.mark.parametrize("tau", [0, 1e-6])
def test_on_an_l40s_the_fp32_engine_takes_what_the_split_engine_cannot(backend, plan_as, tau):
    plan_as(L40S, route="scored")
    a, b = operands()
    run_checked(backend, a, b, tau=tau, engines={"split"})
    a[0, 0] = np.inf
    run_checked(backend, a, b, tau=tau, engines={"split", "fp32"})
    run_checked(backend, *wide_range(), tau=tau, engines={"fp32"})
