"""The kernel for a matrix times a few vectors, which takes small products too."""

import numpy as np
import pytest
from helpers import Reference, engines_of, normal, operands
from planning import H100, TARGETS, launches, planned

from tsr_cutlass import Plan

THIN = [
    (1, 1, 1),
    (1, 1, 70001),
    (1, 512, 512),
    (1, 3, 5000),
    (2, 1028, 37),
    (3, 131, 1001),
    (4, 4, 300),
    (4, 40, 9000),
    (4, 20000, 3),
]
SHAPES = [*THIN, (7, 9, 20000), (70, 132, 200)]


@pytest.fixture(autouse=True)
def as_on_a_gpu(force):
    force(route="auto", routed_for=H100)


def stored(x, transposed, offset):
    """The same values, `offset` elements past an aligned address."""
    own = x.mT if transposed else x
    view = np.empty(x.size + offset, x.dtype)[offset:].reshape(own.shape)
    view[...] = own
    return view.mT if transposed else view


@pytest.mark.parametrize("target", TARGETS, ids=lambda x: f"{x.arch}-{x.family}-{x.sms}")
def test_they_take_that_kernel(target):
    for m, n, k in SHAPES if target == H100 else THIN:
        for shape in (m, n, k), (n, m, k):
            assert launches(planned(Plan(2e-3), target, *shape).program)[0].startswith(
                "short_vector"
            )


def test_only_a_deep_product_with_few_entries_takes_two_launches():
    for shape in (1, 512, 512), (1, 3072, 1024), (4096, 4, 4096), (1, 1, 10**4):
        assert len(planned(Plan(2e-3), H100, *shape).program.launches) == 1
    for shape in (1, 1, 10**7), (4, 512, 500000):
        in_order = planned(Plan(2e-3), H100, *shape).program.launches
        assert [x.kernel.name for x in in_order[1:]] == ["reduce_split_k"]
        assert in_order[0].grid[0] * in_order[0].grid[1] >= H100.sms


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.release_for(place=["numpy-torch"])
def test_either_side_in_every_layout(place, m, n, k, batch):
    rng, plan = np.random.default_rng(0), place.plan(0)
    a, b, c = (normal(rng, (*batch, *shape)) for shape in ((m, k), (k, n), (m, n)))
    for x, y, z in (a, b, c), (b.mT, a.mT, c.mT):
        reference = Reference(x, y, z, alpha=-0.5, beta=3)
        for turn_x, turn_y, offset in (0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 1), (0, 0, 1):
            arrays = place.put(stored(x, turn_x, offset), stored(y, turn_y, offset), z)
            d, report = plan.run_with_report(*arrays, alpha=-0.5, beta=3)
            reference.check(place.get(d), report, tau=0)
            assert engines_of(report) == {"short"}


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 300000), (1, 2200, 4000), (20000, 2, 300)])
@pytest.mark.parametrize("period", [1, 2048, 10**6])
def test_the_floor_holds_when_each_sum_rounds_down(gpu_backend, m, n, k, period):
    """After each spike, a term is just under half of the sum's last bit."""
    a, b = np.ones((m, k), np.float32), np.full((k, n), 0.99 * 2.0**-24, np.float32)
    b[::period] = 1.1 if period == 1 else 1
    d, report = Plan(0, backend=gpu_backend).run_with_report(a, b)
    assert engines_of(report) == {"short"}
    assert np.abs(d / b[:, 0].sum(dtype=float) - 1).max() <= 2.0**-20


@pytest.mark.parametrize("k", [900, 20000])
def test_inf_and_nan_land_where_fp32_puts_them(backend, k):
    a, b = operands(3, 40, k)
    a[1, 2], b[5, 3], b[7, 4], b[k - 1, 4], b[k - 1, 39] = np.inf, np.nan, np.inf, -np.inf, np.inf
    d, report = Plan(0, backend=backend).run_with_report(a, b)
    Reference(a, b).check(d, report, tau=0)
    assert engines_of(report) == {"short"}


@pytest.mark.parametrize("types", [("float16", "float16"), ("float32", "bfloat16")])
def test_narrow_types_are_read_in_place(place, types):
    if not set(types) <= set(place.dtypes):
        pytest.skip("this framework has no such type")
    rng, plan = np.random.default_rng(0), place.plan()
    for m, n, k in (1, 512, 300), (3, 131, 1001):
        program = planned(plan, H100, m, n, k, dtype=types[0], b_dtype=types[1]).program
        assert len(program.launches) == 1 and program.workspace_bytes == 0
        a, b = normal(rng, (m, k), types[0]), normal(rng, (k, n), types[1])
        for turned, offset in (0, 0), (1, 0), (0, 1):
            d, report = plan.run_with_report(*place.put(a, stored(b, turned, offset)))
            Reference(a, b).check(place.get(d), report)
            assert engines_of(report) == {"short"} and not report.unmet.any()
