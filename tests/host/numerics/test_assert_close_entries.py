"""The bound per entry is sharp, in `testing.assert_close` and in the tests' own oracle."""

import cases
import numpy as np
import pytest
from helpers import TAU, Reference, normal, operands

from tsr_cutlass import Report
from tsr_cutlass.testing import assert_close

ACCEPTED, RECOVERED = 2.0**-8, 2.0**-15
AT = 150, 290  # in tile (1, 2)


def report_of(engines):
    engines = np.array(engines)
    return Report(np.zeros(engines.shape), engines, engines != "fp16", "numpy")


def quiet_row(**sizes):
    """No tile's norm notices what becomes of that row."""
    a, b = operands(**sizes)
    a[AT[0]] *= 2.0**-40
    return a, b


def spoilt(exact, at, error, dtype=np.float32):
    d = np.array(exact)
    d[at] += error
    return d.astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("engine", ["fp16", "split", "bf16", "fp32", "short"])
def test_a_report_sets_each_tiles_floor(dtype, engine):
    a, b = quiet_row(dtype=dtype)
    c = normal(np.random.default_rng(1), (200, 1), dtype)
    c[AT[0]] = 2.0**-35
    factors = {"alpha": 2j if dtype == "complex64" else -2, "beta": -3}
    other = "split" if engine == "fp16" else "fp16"
    report = report_of([[other] * 3, [other, other, engine]])
    size = 2 * np.abs(a[AT[0]]) @ np.abs(b[:, AT[1]]) + 3 * 2.0**-35
    limit = size * (ACCEPTED if engine == "fp16" else RECOVERED)
    reference = Reference(a, b, c, **factors)
    within, beyond = (spoilt(reference.exact, AT, x * limit, dtype) for x in (0.95, 1.05))

    assert_close(within, a, b, c, per_entry=report, **factors)
    assert_close(beyond, a, b, c, **factors)
    with pytest.raises(AssertionError, match=r"^1 of 60000 .* \(150, 290\), in tile \(1, 2\)"):
        assert_close(beyond, a, b, c, per_entry=report, floor_factor=9, **factors)
    reference.check(within, report)
    with pytest.raises(AssertionError, match=rf"^1 entries .* \(150, 290\), made by {engine}"):
        reference.check(beyond, report)


@pytest.mark.parametrize(
    ("tau", "atol", "error_bound"), [(0, 0, RECOVERED), (1e-9, 0, ACCEPTED), (0, 1e-30, ACCEPTED)]
)
def test_true_takes_the_floor_from_the_tolerance(tau, atol, error_bound):
    a, b = quiet_row()
    reference, how = Reference(a, b), {"tau": tau, "atol": atol, "per_entry": True}
    limit = error_bound * reference.sizes[AT]
    assert_close(spoilt(reference.exact, AT, 0.95 * limit), a, b, **how)
    with pytest.raises(AssertionError, match="exceed their error bound"):
        assert_close(spoilt(reference.exact, AT, 1.05 * limit), a, b, **how)


@pytest.mark.parametrize(("engine", "error_bound"), [("split", 3 * RECOVERED), ("fp16", ACCEPTED)])
def test_only_the_recovered_floor_grows_with_k(engine, error_bound):
    a, b = np.ones(3 * 32768, np.float32), np.ones(3 * 32768, np.float32)
    reference, report = Reference(a, b), report_of([[engine]])
    within, beyond = (np.array(len(a) * (1 + x * error_bound), np.float32) for x in (0.95, 1.05))
    assert_close(within, a, b, tau=0.1, per_entry=report)
    reference.check_entries(within, report)
    with pytest.raises(AssertionError, match="exceed their error bound"):
        assert_close(beyond, a, b, tau=0.1, per_entry=report)
    with pytest.raises(AssertionError, match="exceed their error bound"):
        reference.check_entries(beyond, report)


def test_what_is_exempt():
    a, b = quiet_row()
    reference, report = Reference(a, b), report_of([["fp16"] * 3] * 2)
    d = spoilt(reference.exact, AT, 1e-6)
    for how in {"atol": 1.1e-6}, {"tau": np.inf}:
        assert_close(d, a, b, per_entry=report, **how)
        reference.check(d, report, **how)
    reference.check(d, report, score="instability")
    with pytest.raises(AssertionError, match="exceed their error bound"):
        assert_close(d, a, b, atol=0.9e-6, per_entry=report)
    with pytest.raises(AssertionError, match="exceed their error bound"):
        reference.check(d, report, atol=0.9e-6)


@pytest.mark.parametrize("alpha", [1, 1e6])
def test_fp32s_own_underflow_is_exempt_but_not_for_float64(alpha):
    a, b = operands()
    a[AT[0]], b = 2.0**-130, b * np.float32(2.0**-20)
    d = np.float32(alpha) * (a @ b)
    assert_close(d, a, b, alpha=alpha, tau=0, per_entry=True)
    with pytest.raises(AssertionError, match="exceed their error bound"):
        assert_close(spoilt(d, AT, alpha * 2.0**-140), a, b, alpha=alpha, per_entry=True)
    with pytest.raises(AssertionError, match="exceed their error bound"):
        assert_close(d.astype(float), a.astype(float), b, alpha=alpha, per_entry=True)


def test_the_worst_entry_of_a_batch_is_named_among_inf_and_nan():
    a, b = quiet_row()
    a = np.stack([a, a])
    a[0, 149, 0], a[1, 151, 0], a[1, 152] = np.nan, np.inf, 3e38
    with np.errstate(all="ignore"):
        d = a @ b
    assert_close(d, a, b, tau=0, per_entry=True)
    d[0, 150, 3] += 1e-11
    d[1, 150, 4] += 1e-10
    with pytest.raises(AssertionError, match=r"^2 of .* \(1, 150, 4\), in tile \(1, 1, 0\)"):
        assert_close(d, a, b, tau=0, per_entry=True)


def test_it_counts_the_entries_that_the_defining_check_counts():
    a, b = cases.CASES["transition_tails"](np.random.default_rng(0), 256)
    d, report = a.astype(np.float16).astype(np.float32) @ b, report_of([["fp16", "split"]] * 2)
    count = cases.broken_entries(d, a, b, report.recovered).sum()
    with pytest.raises(AssertionError, match=f"^{count} of 65536 entries"):
        assert_close(d, a, b, per_entry=report)
    with pytest.raises(AssertionError, match=f"^{count} entries"):
        Reference(a, b).check_entries(d, report)


def test_a_wrong_per_entry_is_refused():
    a, b = operands()
    with pytest.raises(ValueError, match=r"shape \(1, 1\) .* \(2, 3\): pass the report"):
        assert_close(a @ b, a, b, per_entry=report_of([["fp16"]]))
    with pytest.raises(TypeError, match="per_entry is a float"):
        assert_close(a @ b, a, b, per_entry=1e-3)


@pytest.mark.parametrize("engine", ["short", "bf16", "split", "fp32"])
def test_the_oracle_allows_no_engine_more_than_the_tiles_floor(engine):
    a, b = operands(100, 100)
    reference = Reference(a, b)
    d = (reference.exact + 1.1 * reference.floor / 100).astype(np.float32)
    with pytest.raises(AssertionError, match="FP32 accuracy after recovery"):
        reference.check(d, report_of([[engine]]), TAU)
