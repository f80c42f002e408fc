"""Every way of casting gives the bits of the NumPy reference."""

import numpy as np
import pytest
from helpers import Reference, operands

from tsr_cutlass import Plan
from tsr_cutlass._gemm.cast import cast
from tsr_cutlass._gemm.reference.cast import cast as cast_in_numpy
from tsr_cutlass._runtime import driver

pytestmark = pytest.mark.gpu
CLUSTERS = (None, 1, 2, 4, 8)  # None is the cast in phases


def awkward_rows(k):
    """Guesses that overflow, rows whose samples are zero, equal rows, and extreme scales."""
    a, _ = operands(300, 1, k)
    a[:128:7, 500] *= 1e6
    a[3:5], a[9] = 0, a[8]
    a[4, 100] = 3
    a[130:140] = np.maximum(a[130:140], 0)
    a[140] *= 1e30
    a[141] *= 1e-33
    a[142, ::3] *= 1e-9
    a[143:150] = np.exp(6 * a[143:150])  # samples so wide that they leave no room for outliers
    return a


def cast_by(cluster, monkeypatch):
    if cluster and cluster > 1 and driver.gpu(0).capability != 90:
        pytest.skip("needs Hopper's clusters")
    monkeypatch.setattr(cast, "cluster_for", lambda *_: cluster)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("k", [576, 1101])
def test_a_row_rounds_as_in_the_reference_in_a_or_b_and_either_layout(
    torch, scored, monkeypatch, cluster, k
):
    cast_by(cluster, monkeypatch)
    rows, plan, identity = awkward_rows(k), Plan(np.inf), torch.eye(k, device="cuda")
    rounded = cast_in_numpy(rows, stochastic=True)
    expected = (rounded.half * rounded.scale).astype(np.float32)
    for order in "CF":
        a = torch.from_numpy(np.asarray(rows, order=order)).cuda()
        np.testing.assert_array_equal(plan.run(a, identity).cpu(), expected)
        np.testing.assert_array_equal(plan.run(identity, a.T).T.cpu(), expected)


@pytest.mark.parametrize("cluster", CLUSTERS[1:])
@pytest.mark.parametrize("tau", [2e-3, 1e-5])
def test_clusters_leave_all_that_the_phases_do(scored, monkeypatch, cluster, tau):
    a, b = awkward_rows(1101), operands(1, 400, 1101)[1]
    b[7, 300], b[600, 390] = np.nan, np.inf
    outcomes = []
    for how in None, cluster:
        cast_by(how, monkeypatch)
        outcomes.append(Plan(tau).run_with_report(a, b))
    (expected, its_report), (d, report) = outcomes
    Reference(a, b).check(d, report, tau)
    np.testing.assert_array_equal(d, expected)
    np.testing.assert_array_equal(report.scores, its_report.scores)
    np.testing.assert_array_equal(report.engine, its_report.engine)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_a_narrow_type_gives_the_bits_of_its_float32_copy(torch, scored, dtype):
    """Its NaN, or for int8 the tolerance, flags some tiles, which need the widened copy."""
    a, b = (20 * torch.from_numpy(x).cuda() for x in operands(300, 260, 1104))
    a[:128, ::5] *= 1e-6
    a[200, 3] = np.nan
    a, b = (x.to(getattr(torch, dtype)) for x in (a, b))
    for plan in Plan(2e-3), Plan(1e-6), Plan(0):
        for x, y in (a, b), (a[:, 1:], b[1:]), (b.T, a.T):
            expected, its_report = plan.run_with_report(x.float(), y.float())
            for weights in y, plan.prepare(y):
                d, report = plan.run_with_report(x, weights)
                np.testing.assert_array_equal(d.cpu(), expected.cpu())
                np.testing.assert_array_equal(report.engine, its_report.engine)
