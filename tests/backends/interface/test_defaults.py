"""A call that names no tau is as accurate as FP32. Thresholds to judge by stay at 2e-3."""

import numpy as np
import pytest
from helpers import operands

from tsr_cutlass import Plan, epilogues, matmul
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.usefixtures("scored")


def error(d, a, b):
    exact = a.astype(np.float64) @ b
    return np.linalg.norm(d - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_a_product_has_the_accuracy_of_its_type(backend, dtype, most):
    a, b = (x.astype(dtype) / 3 for x in operands())
    plan = Plan(backend=backend)
    assert plan.tau == 0
    for d in plan.run(a, b), plan.run(a, plan.prepare(b)), matmul(a, b, backend=backend):
        assert error(d, a, b) < most


def test_nearest_neighbours_far_from_the_origin(backend):
    points = np.random.default_rng(0).standard_normal((1000, 64), np.float32) + 100
    plan = Plan(epilogue=epilogues.nearest, backend=backend)
    _, found = plan.run(points[::5], points.T, squares=(points**2).sum(1))
    np.testing.assert_array_equal(found["index"], np.arange(0, 1000, 5))


def test_a_custom_score_is_judged_at_the_fp16_threshold():
    plan = Plan(score=lambda tile: 1.9e-3 + 2e-4 * tile.row, backend="numpy")
    recovered = plan.run_with_report(*operands(256, 128, 64))[1].recovered
    assert recovered.tolist() == [[False], [True]]


def test_assert_close_judges_at_the_fp16_threshold():
    a, b = operands()
    assert_close(a @ b * np.float32(1 + 1.9e-3), a, b)
    with pytest.raises(AssertionError, match=r"tau=0\.002"):
        assert_close(a @ b * np.float32(1 + 2.1e-3), a, b)
