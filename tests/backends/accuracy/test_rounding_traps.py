"""Inputs on which roundings all go one way, or a step on the way leaves FP32's range."""

import numpy as np
import pytest
from helpers import (
    Reference,
    after_a_spike,
    engines_of,
    operands,
    partly_cancelling,
    run_checked,
    was_scored,
)

from tsr_cutlass import Plan
from tsr_cutlass._runtime.target import HOPPER, Target


def constants(m, n, k, x=0.1, y=0.7):
    return np.full((m, k), x, np.float32), np.full((k, n), y, np.float32)


def on_a_small_product(backend):
    """At tau=0. A GPU takes a short path, and slices a long K. NumPy takes none past K = 32."""
    return {"split" if backend == "numpy" else "short"}


@pytest.mark.parametrize("k", [64, 1024])
def test_the_split_engine_after_a_spike(backend, scored, k):
    a, b = after_a_spike(k, "random")
    a[:, 64:] = 0
    assert (run_checked(backend, a, b, tau=0)[1].engine == "split").all()


def test_the_split_engines_worst_case_is_within_its_documented_limit(backend, scored):
    a, b = after_a_spike(4096, "equal")
    reference = Reference(a, b)
    d, report = Plan(0, backend=backend).run_with_report(a, b)
    assert engines_of(report) == {"split"} and reference.errors(d) <= 1.2 * reference.floor


@pytest.mark.parametrize("shape", [(512, 1, 256), (20000, 1, 256), (8192, 1, 1024), (256,) * 3])
def test_small_products_of_constants(backend, shape):
    if backend == "numpy":  # the rows are equal, and only a GPU's route depends on their number
        shape = min(shape[0], 256), *shape[1:]
    for x, y in np.random.default_rng(0).uniform(0.1, 2, (4, 2)):
        run_checked(backend, *constants(*shape, x, y), tau=0, engines=on_a_small_product(backend))


@pytest.mark.parametrize(("recovery", "engine"), [("auto", "split"), ("fp32", "fp32")])
def test_a_very_long_sum_of_constants(backend, scored, recovery, engine):
    run_checked(backend, *constants(2, 2, 2**20), tau=1e-5, recovery=recovery, engines={engine})


@pytest.mark.parametrize("with_c", [False, True])
def test_fp64_recovery_survives_slices_of_k_that_cancel_each_other(backend, with_c):
    a, b = partly_cancelling(40, 50, 8000, depth=1e-4)
    report = run_checked(backend, a, b, a @ b if with_c else None, tau=2e-7, recovery="fp64")[1]
    assert (report.engine == "fp64").all() and not report.unmet.any()
    assert was_scored(report) == (backend == "numpy")  # only a short path slices K


@pytest.mark.parametrize(("alpha", "c"), [(1e37, None), (1e36, np.float32([3e38]))])
def test_alpha_times_a_slice_of_k_may_overflow(backend, alpha, c):
    a, b = constants(8, 8, 8192, 1, 1)
    b[4096:], b[-1] = -1, 0  # the product is 1
    run_checked(backend, a, b, c, alpha=alpha, tau=0, engines=on_a_small_product(backend))


def test_alpha_times_a_slice_of_k_may_be_subnormal(backend):
    a, b = operands(8, 8, 8192)
    a *= np.float32(1e-14)
    run_checked(backend, a, b, alpha=1e-30, tau=0, engines=on_a_small_product(backend))


def test_rounding_down_does_not_hide_an_overflow(backend, scored):
    """Each k has its own dither, and about half of them round both factors down."""
    unchecked, checked = Plan(np.inf, backend=backend), Plan(1e-2, backend=backend)
    hidden = []
    for k in range(16):
        a, b = constants(8, 8, 64, 0, 0)
        row = k % 8
        a[row, k], b[k, 0] = 2.0**127 * (1.5 + 2.0**-12), 4 / 3  # 1.00016 * 2^128
        hidden.append(np.isfinite(unchecked.run(a, b)[row, 0]))
        d, report = checked.run_with_report(a, b)
        assert d[row, 0] == np.inf and report.recovered.all() and "short" not in report.engine
    assert any(hidden)


def test_a_complex64_result_is_unmet_below_its_own_precision(backend, scored):
    report = run_checked(backend, *operands(dtype="complex64"), alpha=1 + 1j, tau=1e-9)[1]
    assert report.unmet.all()


def test_float64_values_whose_squares_underflow_are_not_taken_for_zero(backend):
    a, b = operands(8, 8, 16, "float64")
    assert Plan(1e-20, backend=backend).run_with_report(a * 1e-170, b)[1].unmet.all()


def test_a_bfloat16_subnormal_survives_prepare(backend, scored):
    a, b = operands(256, 512, 512, "bfloat16")
    b[3, 5] = 1e-39
    plan = Plan(np.inf, backend=backend)
    d, report = plan.run_with_report(a, plan.prepare(b))
    assert engines_of(report) == {"fp16"}
    assert np.isfinite(d).all() and np.array_equal(d, plan.run(a, b))


@pytest.mark.parametrize(
    ("m", "n", "k", "recovery"),
    [
        (70, 70, 56, "auto"),
        (14, 14, 172, "auto"),
        (300, 1, 128, "auto"),
        (1, 383, 1005, "auto"),
        (1, 7, 9110, "fp32"),
    ],
)
def test_short_paths_keep_the_floor_when_each_sum_rounds_down(
    gpu_backend, force, m, n, k, recovery
):
    """After a spike, each product is just under half of the sum's last bit."""
    force(route="auto")
    a, b = np.ones((m, k), np.float32), np.full((k, n), 0.9 * 2.0**-24, np.float32)
    b[::64] = 1
    d, report = Plan(0, recovery=recovery, backend=gpu_backend).run_with_report(a, b)
    assert set(report.engine.flat) == {"short"}
    assert np.abs(d / (a.astype(float) @ b) - 1).max() <= 2.0**-20


@pytest.mark.parametrize("route", ["direct", "scored"])
@pytest.mark.parametrize(
    ("pairs", "alpha", "steps"), [([0.3, 0.3, 0.8, 0.8, 0.8], 1, 6), ([0.74], 0.49, 1)]
)
def test_a_subnormal_result_is_rounded_once(backend, force, route, pairs, alpha, steps):
    """Each pair of equal terms, in subnormal steps, has a slice of K to itself.

    A plain GEMM rounds every term, and here its errors happen to cancel, so the floor is low.
    """
    force(route=route, routed_for=Target.of(HOPPER, "sm90"))
    a, b = constants(256, 256, 4096, 2.0**-75, 0)
    for i, term in enumerate(pairs):
        b[768 * i : 768 * i + 2] = term * 2.0**-74
    d, report = Plan(0, backend=backend).run_with_report(a, b, alpha=alpha)
    assert engines_of(report) == {"short" if route == "direct" else "split"}
    assert (d == steps * 2.0**-149).all()


@pytest.mark.parametrize("k", [2305, 5827])
@pytest.mark.parametrize("shape", [(18, 5827), (18, 2305), (2305, 100)])
def test_equal_terms_in_the_fp32_engine_where_sgemm_slices_k(gpu_backend, shape, k):
    run_checked(gpu_backend, *constants(*shape, k), tau=0, recovery="fp32")
