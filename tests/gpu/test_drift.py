"""Tensor Cores truncate, but results with FP32 accuracy are neither too small nor too large."""

import numpy as np
import pytest

from tsr_cutlass import Plan

pytestmark = pytest.mark.gpu
DRAWS = {
    "Gaussian": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "uniform": lambda rng, shape: rng.random(shape, np.float32),
    "uniform about zero": lambda rng, shape: 2 * rng.random(shape, np.float32) - 1,
}


def assert_no_drift(plan, k):
    slopes = {}
    for name, draw in DRAWS.items():
        a, b = draw(np.random.default_rng(0), (2, 192, k))
        exact = a.astype(float) @ b.T
        slopes[name] = np.vdot(plan.run(a, b.T) - exact, exact) / np.vdot(exact, exact)
    assert max(map(abs, slopes.values())) <= 2e-8, slopes


@pytest.mark.parametrize("k", [768, 2016])
def test_on_every_route(gpu_backend, fp32_route, k):
    assert_no_drift(Plan(**fp32_route(gpu_backend)), k)


@pytest.mark.parametrize("fp32_route", ["split", "split_fused", "bf16"], indirect=True)
@pytest.mark.parametrize("k", [256, 288])
def test_on_few_stages(gpu_backend, fp32_route, k):
    assert_no_drift(Plan(**fp32_route(gpu_backend)), k)


@pytest.mark.parametrize("recovery", ["auto", "fp32"])
@pytest.mark.parametrize("k", [256, 1024, 8192])
def test_in_the_slices_that_the_planner_chooses(gpu_backend, recovery, k):
    assert_no_drift(Plan(0, recovery=recovery, backend=gpu_backend), k)
