"""Short matrices that share one B are computed as one, and keep the promise on their own tiles."""

import numpy as np
import pytest
from helpers import Reference, operands
from planning import H100, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm import routes, stacking
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._runtime.layout import Layout


def stack(count, m, n, k):
    a, b = operands(count * m, n, k)
    return a.reshape(count, m, k), b


def height_of(a, b, plan=None, **others):
    arrays = {"A": a, "B": b, **others}
    layouts = {
        name: Layout(x.shape, tuple(s // x.itemsize for s in x.strides), x.dtype.name)
        for name, x in arrays.items()
    }
    return stacking.height(analyse(layouts, None), (plan or Plan(2e-3))._options, layouts)


def test_matrices_are_stacked_only_where_every_array_has_their_rows_in_turn():
    a, b = stack(6, 20, 50, 40)
    assert height_of(a, b) == height_of(a[:, 3:4], b) == height_of(a, b, C=b[0]) == 6
    assert height_of(a.reshape(2, 3, 20, 40), np.stack([b, b])[:, None]) == 3
    assert height_of(a[:, :16], b) == height_of(a, np.stack(6 * [b])) == 1
    assert height_of(a, b, C=np.zeros((20, 50), np.float32)) == 1
    assert height_of(a, b, Plan(2e-3, epilogue=epilogues.abs_max)) == 1


@pytest.mark.parametrize(
    ("tau", "m", "stacks"), [(2e-3, 16, True), (2e-3, 100, False), (0, 100, True)]
)
def test_a_large_stack_is_scored_as_one_matrix(tau, m, stacks):
    plan = Plan(tau)
    problem, route, _ = planned(plan, H100, m, 4096, 4096, batch=(256,))
    assert not isinstance(route, Direct)
    assert routes.computed(route, problem, plan._options).m == (256 * m if stacks else m)


@pytest.mark.parametrize("m", [16, 32, 64])
@pytest.mark.parametrize("fault", ["cancels", "small"])
def test_its_neighbours_do_not_hide_a_matrix_that_misses_the_tolerance(backend, scored, m, fault):
    together = 128 // m
    a, b = stack(2 * together + 1, m, 150, 300)
    c = np.zeros((*a.shape[:-1], 150), np.float32)
    if fault == "cancels":
        c[together + 1] = -0.9 * (a[together + 1] @ b)
    else:
        a[together + 1] *= 1e-3
    d, report = Plan(2e-3, backend=backend).run_with_report(a, b, c, beta=1)
    Reference(a, b, c, beta=1).check(d, report)
    expected = np.arange(len(a)) // together == 1
    assert report.recovered.shape == (len(a), 1, 2)
    assert (report.recovered == expected[:, None, None]).all() and not report.unmet.any()


@pytest.mark.parametrize(("route", "m"), [("direct", 1), ("direct", 50), ("scored", 16)])
def test_the_report_marks_only_the_matrix_that_no_engine_can_serve(backend, force, route, m):
    force(route=route)
    a, b = stack(11, m, 150, 300)
    c = np.zeros((11, m, 150), np.float32)
    c[7] = -(a[7].astype(float) @ b)
    d, report = Plan(2e-3, backend=backend).run_with_report(a, b, c, beta=1)
    Reference(a, b, c, beta=1).check(d, report)
    assert report.unmet.shape == (11, 1, 2)
    assert (report.unmet == (np.arange(11) == 7)[:, None, None]).all()


def test_a_matrix_across_two_tiles_reports_the_worse_engine(backend, scored):
    a, b = stack(7, 50, 150, 300)
    a[2, 40, 5] = np.nan  # in the second 128 rows, though the matrix starts in the first
    d, report = Plan(0, backend=backend).run_with_report(a, b)
    Reference(a, b).check(d, report, 0)
    assert (report.engine[2] == "bf16").all() and (report.engine[[0, 1, 6]] == "split").all()


@pytest.mark.parametrize("route", ["direct", "scored"])
def test_a_reduction_keeps_each_matrix_apart(backend, force, route):
    force(route=route)
    a, b = stack(11, 32, 150, 300)
    plan = Plan(2e-3, epilogue=epilogues.abs_max, backend=backend)
    assert height_of(a, b, plan) == 11
    d, extras = plan.run(a, b)
    (tops,) = extras.values()
    np.testing.assert_array_equal(tops[:, 0, 0], abs(d[..., :128]).max((1, 2)))
    np.testing.assert_array_equal(tops[:, 0, 1], abs(d[..., 128:]).max((1, 2)))
