"""Every supported type keeps the promise against the exact product of the values given."""

import numpy as np
import pytest
from cases import CASES, TILE
from helpers import (
    NARROW,
    TAU,
    Reference,
    dtype_of,
    engines_of,
    normal,
    only_first_tile,
    operands,
    partly_cancelling,
    run_checked,
)

from tsr_cutlass import Plan

pytestmark = pytest.mark.usefixtures("scored")
DEPTHS = pytest.mark.parametrize("k", [12, 160])
COMPLEX = pytest.mark.parametrize("dtype", ["complex64", "complex128"])


def engines_for(dtype, k, tau):
    """On Gaussians, at the default tau or at one that only the type's best engine is near."""
    if k > 32 and tau == TAU:
        return {"fp16"}
    if dtype in ("float64", "complex128"):
        return {"fp64"}
    return {"split" if k > 32 else "short"}


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_types_cast_exactly_and_return_float32(backend, dtype):
    a, b = operands(dtype=dtype)
    d, report = run_checked(backend, a, b, tau=1e-4)  # float32 Gaussians are all flagged here
    assert d.dtype == np.float32 and not report.recovered.any()
    run_checked(backend, a, b, tau=0, engines={"split"})
    run_checked(backend, a[:, :12], b[:12], engines={"short"})


@pytest.mark.parametrize("dtype", NARROW)
def test_every_bit_pattern_is_read_as_its_value(backend, dtype):
    size = dtype_of(dtype).itemsize
    a = np.arange(256**size, dtype=f"u{size}").view(dtype_of(dtype))[:, None]
    d = Plan(2e-3, backend=backend).run(a, np.ones((1, 1), a.dtype))
    with np.errstate(invalid="ignore"):  # signalling NaNs
        np.testing.assert_array_equal(d, a.astype(np.float32), strict=True)


@pytest.mark.parametrize(("dtype", "value"), [("int8", -128), ("float16", 65504)])
def test_sums_do_not_overflow_the_operands_type(backend, dtype, value):
    a = np.full((130, 256), value, dtype)
    d = run_checked(backend, a, a.T, engines={"fp16"})[0]
    np.testing.assert_allclose(d, 256 * value**2, rtol=1e-5)


def test_a_bfloat16_row_of_wide_range_is_flagged(backend):
    a, b = (
        x.astype(dtype_of("bfloat16"))
        for x in CASES["range_along_k"](np.random.default_rng(0), 256)
    )
    assert run_checked(backend, a, b)[1].recovered.all()


@DEPTHS
@pytest.mark.parametrize(
    ("left", "right", "addend", "result"),
    [
        ("float16", "bfloat16", "int8", "float32"),
        ("float8_e4m3fn", "float8_e5m2", "float16", "float32"),
        ("float32", "int8", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32", "float32"),
        ("float32", "float64", "float32", "float64"),
        ("float64", "int8", "float16", "float64"),
        ("float32", "float32", "float64", "float64"),
        ("float32", "complex64", "float32", "complex64"),
        ("complex64", "float16", "complex64", "complex64"),
        ("float32", "float32", "complex64", "complex64"),
        ("complex64", "float64", "float32", "complex128"),
    ],
)
def test_mixed_types(backend, k, left, right, addend, result):
    rng = np.random.default_rng(0)
    arrays = normal(rng, (130, k), left), normal(rng, (k, 140), right), normal(rng, (140,), addend)
    for tau in TAU, 0:
        d, report = run_checked(backend, *arrays, tau=tau)
        assert d.dtype == result
        engines = engines_for(result, k, tau)
        if engines == {"split"} and left == right != result:
            engines.add("bf16")  # no sum can clear imaginary parts whose terms are all zero
        assert report.engine[0, 0] in engines  # the corner may be flagged


@pytest.mark.parametrize(
    ("tau", "engine"), [(TAU, "fp16"), (1e-4, "split"), (1e-7, "fp64"), (1e-12, "fp64")]
)
def test_float64_takes_the_cheapest_engine_that_meets_tau(backend, tau, engine):
    d, report = run_checked(backend, *operands(dtype="float64"), tau=tau)
    assert d.dtype == np.float64
    assert (report.engine == engine).all() and not report.unmet.any()


@DEPTHS
def test_float64_at_tau_zero_and_with_factors(backend, k):
    a, b = operands(k=k, dtype="float64")
    assert (run_checked(backend, a, b, tau=0)[1].engine == "fp64").all()
    c = operands(200, 1, 300, "float64")[0]
    run_checked(backend, a, b, c, alpha=0.1, beta=0.7, tau=1e-12, engines={"fp64"})


def test_float64_cancellation_below_fp32s_resolution(backend):
    report = run_checked(backend, *partly_cancelling(dtype="float64", depth=1e-9))[1]
    assert only_first_tile(report) and report.engine[0, 0] == "fp64" and not report.unmet.any()


@DEPTHS
@pytest.mark.parametrize(
    "powers", [(200, 0), (0, -200), (-135, 0), (900, -900), (100, 100), (-100, -100), (-400, -400)]
)
def test_float64_outside_fp32s_range(backend, k, powers):
    a, b = operands(k=k, dtype="float64")
    reference = Reference(a, b)  # scaled by powers of two, so that its squares stay in range
    reaches_tensor_cores = k > 32 and max(map(abs, powers)) < 128
    for tau, engine in (TAU, "fp16"), (1e-4, "split"), (1e-12, "fp64"):
        plan = Plan(tau, backend=backend)
        d, report = plan.run_with_report(np.ldexp(a, powers[0]), np.ldexp(b, powers[1]))
        reference.check(np.ldexp(d, -sum(powers)), report, tau)
        assert engines_of(report) == {engine if reaches_tensor_cores else "fp64"}


@pytest.mark.parametrize("value", [1e100, np.inf, np.nan])
def test_one_float64_that_fp32_cannot_hold_costs_one_panel(backend, value):
    a, b = operands(dtype="float64")
    a[TILE + 1, 7] = value
    assert run_checked(backend, a, b)[1].engine.tolist() == [["fp16"] * 3, ["fp64"] * 3]


@COMPLEX
def test_complex_tiles_are_flagged_one_by_one(backend, dtype):
    a, b = partly_cancelling(dtype=dtype)
    d, report = run_checked(backend, a, b)
    assert d.dtype == dtype and only_first_tile(report)


@COMPLEX
@DEPTHS
def test_complex_at_every_tau(backend, dtype, k):
    a, b = operands(131, 193, k, dtype)
    for tau in TAU, 1e-5, 1e-12, 0:
        run_checked(backend, a, b, tau=tau, engines=engines_for(dtype, k, tau))
    engines = {"split"} if k > 32 else engines_for(dtype, k, 0)
    run_checked(backend, a, b, tau=0, atol=5e-3, engines=engines)
    run_checked(backend, a.conj().T, a, engines={"fp16"})


@COMPLEX
@DEPTHS
@pytest.mark.parametrize(("alpha", "beta"), [(2, -1), (0.3 - 2j, 1), (1, 0.7j), (1j, 1 + 1j)])
def test_complex_factors(backend, dtype, k, alpha, beta):
    a, b = operands(131, 193, k, dtype)
    for tau in TAU, 0:
        c = operands(131, 1, 193, dtype)[0]
        report = run_checked(backend, a, b, c, alpha=alpha, beta=beta, tau=tau)[1]
        assert (report.recovered == (k <= 32 or tau == 0)).all()


@DEPTHS
@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16"])
def test_out_dtype_rounds_the_float32_result_to_nearest(backend, out_dtype, k):
    a, b = partly_cancelling(k=k)
    a[TILE:, 0], b[0] = 1e12, 0  # too wide a range for the split, in the lower panel alone
    d, report = Plan(2e-3, out_dtype=out_dtype, backend=backend).run_with_report(a, b)
    if k > 32:
        assert report.engine[0].tolist() == ["split", "fp16", "fp16"]
        assert (report.engine[1] == "bf16").all()
    else:
        assert engines_of(report) == {"short"}
    expected = run_checked(backend, a, b)[0].astype(dtype_of(out_dtype))
    assert d.dtype == expected.dtype
    np.testing.assert_array_equal(d.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("name", ["A", "B", "C"])
@pytest.mark.parametrize(
    ("dtype", "cure"),
    [
        ("bool", "float32"),
        ("uint8", "float32"),
        ("int16", "float32"),
        ("int32", "float64"),
        ("int64", "float64"),
        ("uint64", "float64"),
        ("object", "float32"),
        ("float8_e4m3fnuz", "float32"),
    ],
)
def test_other_types_are_refused_with_the_conversion_to_make(backend, name, dtype, cure):
    arrays = {x: np.ones((4, 4), np.float32) for x in "ABC"}
    arrays[name] = np.ones((4, 4), dtype_of(dtype))
    with pytest.raises(TypeError, match=rf"{name} has dtype {dtype}.*{name}\.astype\('{cure}'\)"):
        Plan(2e-3, backend=backend).run(**arrays)
    arrays[name] = arrays[name].astype(cure)
    assert (Plan(2e-3, backend=backend).run(**arrays) == 5).all()


@pytest.mark.parametrize("tau", [2e-3, 1e-5])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_subnormal_in_prepared_weights_beside_float64(backend, scored, dtype, tau):
    a, b = operands(200, 256, 1024, "float64")
    b = b.astype(dtype_of(dtype))
    b[3, 5] = 2.0**-130
    plan = Plan(tau, backend=backend)
    Reference(a, b).check(*plan.run_with_report(a, plan.prepare(b)), tau)
