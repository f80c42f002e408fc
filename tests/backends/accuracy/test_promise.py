"""The promise holds on every family of inputs, and the report says truly how it was kept."""

import functools

import cases
import numpy as np
import pytest
from cases import BENIGN, CASES, THIN, TILE
from helpers import (
    TAU,
    Reference,
    normal,
    only_first_tile,
    operands,
    partly_cancelling,
    per_entry,
    run_checked,
    tile_norms,
    was_scored,
)
from hypothesis import given
from hypothesis import strategies as st

from bench import real
from tsr_cutlass import Plan

pytestmark = pytest.mark.usefixtures("scored")
TAUS = (TAU, 1e-4, 1e-5, 0)


def case(name, **size):
    return CASES[name](np.random.default_rng(0), **size)


def sweep(backend, a, b):
    """Check the promise at every tau, and return the report of the default one."""
    reference = Reference(a, b)
    reports = [run_checked(backend, a, b, reference=reference, tau=tau)[1] for tau in TAUS]
    assert reports[-1].recovered.all() and np.isnan(reports[-1].scores).all()
    assert [was_scored(x) for x in reports] == [a.shape[1] > 32 and tau > 0 for tau in TAUS]
    return reports[0]


def test_the_oracle_agrees_with_the_defining_check():
    a, b = partly_cancelling()
    d = a.astype(np.float16).astype(np.float32) @ b
    reference = Reference(a, b)
    ours = reference.errors(d), reference.norm, reference.floor
    np.testing.assert_allclose(ours, cases.tile_errors(d, a, b), rtol=1e-6)
    assert cases.broken_tiles(d, a, b, TAU).sum() == 1
    with pytest.raises(AssertionError, match="1 of 6 tiles break the promise"):
        reference.check(d)


EACH_CASE = pytest.mark.parametrize(  # test_entry_floor.py has the rest
    "name", [x for x in CASES if x not in cases.SMALL_ENTRIES]
)
# For the slow NumPy backend. Any other case has 3x3 tiles there, in place of 8x8.
SMALLER = {"planted": {}, "rise_and_fall": {"n": 16}, **{name: {} for name in THIN}}


@EACH_CASE
def test_cases(backend, name):
    check_case(backend, name, **SMALLER.get(name, {"n": 384}) if backend == "numpy" else {})


@pytest.mark.release
@EACH_CASE
def test_cases_at_full_size_on_numpy(name):
    check_case("numpy", name)


def check_case(backend, name, **size):
    report = sweep(backend, *case(name, **size))
    assert report.backend == backend
    if name in BENIGN:
        assert report.recovered_fraction <= 0.02
    if name == "planted":
        assert 0.125 <= report.recovered_fraction <= 0.15
    if name == "range_along_k":
        assert (report.engine == "bf16").all()
    if name == "covariance_with_offset":
        assert (report.engine == "split").all()


@pytest.mark.parametrize("tau", [TAU, 0.5])
@pytest.mark.parametrize("name", THIN)
def test_thin_products_have_fp32_accuracy_at_any_tau(backend, name, tau):
    a, b = case(name)
    d, report = Plan(tau, backend=backend).run_with_report(a, b)
    assert not cases.broken_tiles(d, a, b, 0).any()
    assert (report.engine == "short").all() and np.isnan(report.scores).all()
    if name == "index_arithmetic":
        np.testing.assert_array_equal(d, a.astype(int) @ b.astype(int))


def _halfway(rng, shape):
    """Values midway between two FP16 numbers: the worst for any rounding."""
    return 1 + (rng.integers(0, 1024, shape) + 0.5) / 1024


def _repeated_along_k(rng, m, n, k):
    signs = np.where(np.arange(k) % 2, -0.98, 1)
    return np.outer(rng.uniform(1, 2, m), signs), np.outer(np.ones(k), rng.uniform(1, 2, n))


def _cancelling_spikes(rng, m, n, k):
    """Two huge terms cancel exactly, and take the small ones' bits with them."""
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
    a[:, 0] = a[:, -1] = 3e4 * a[:, 0]
    b[-1] = -b[0]
    return a, b


def _spike_meets_zero(rng, m, n, k):
    """Each row's scale is set by an entry that contributes nothing."""
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
    a[:, k // 2], b[k // 2] = 1e12, 0
    return a, b


def _late_spike(rng, m, n, k):
    """A scale guessed from the start of a row would overflow FP16 at its end."""
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
    a[::7, -1] *= 1e9
    b[-2, ::5] *= 1e9
    return a, b


def _softmax(rng, m, n, k):
    weights = np.exp(12 * rng.standard_normal((m, k)))
    return weights / weights.sum(1, keepdims=True), rng.standard_normal((k, n))


def _fourier(rng, m, n, k):
    angles = np.pi * (np.arange(k) + 0.5) / k
    return np.cos(np.outer(np.arange(m), angles)), np.cos(np.outer(angles, np.arange(n)))


def _entrywise(draw):
    return lambda rng, m, n, k: (draw(rng, (m, k)), draw(rng, (k, n)))


HOSTILE = {
    "halfway": _entrywise(_halfway),
    "just_under_a_power_of_two": _entrywise(lambda rng, s: rng.choice([-1, 1], s) * (2 - 2**-23)),
    "cauchy": _entrywise(lambda rng, s: rng.standard_cauchy(s)),
    "lognormal": _entrywise(lambda rng, s: rng.lognormal(0, 6, s)),
    "sparse": _entrywise(lambda rng, s: rng.standard_normal(s) * (rng.random(s) < 0.002)),
    "large_integers": _entrywise(lambda rng, s: rng.integers(-(2**24), 2**24, s)),
    "repeated_along_k": _repeated_along_k,
    "cancelling_spikes": _cancelling_spikes,
    "spike_meets_zero": _spike_meets_zero,
    "late_spike": _late_spike,
    "softmax": _softmax,
    "fourier": _fourier,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_families(backend, name):
    # The last panels hold one row and two columns, so their errors do not average out.
    m, n = (129, 130) if backend == "numpy" else (257, 386)
    pair = HOSTILE[name](np.random.default_rng(1), m, n, 1100)
    sweep(backend, *(x.astype(np.float32) for x in pair))


@st.composite
def families(draw):
    """One of the families above or a Gaussian one, with offsets and gradings along every axis."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    m, n = (draw(st.sampled_from([130, 1, 3, 64, 128, 257])) for _ in "mn")
    k = draw(st.sampled_from([200, 33, 64, 511, 513, 1500]))
    gaussian = _entrywise(lambda rng, s: rng.standard_normal(s))
    a, b = draw(st.just(gaussian) | st.sampled_from(list(HOSTILE.values())))(rng, m, n, k)
    a = a + draw(st.sampled_from([0, 1, 300]))
    b = b - b.mean(0) if draw(st.booleans()) else b
    rows, columns, depth = (
        10 ** (draw(st.sampled_from([0, 1, 3, 5])) * rng.uniform(-1, 1, size)) for size in (m, n, k)
    )
    return (a * rows[:, None] * depth).astype("f4"), (b * columns / depth[:, None]).astype("f4")


@given(
    pair=families(),
    tau=st.sampled_from([*TAUS, 5e-2, 7e-4, 1e-6]),
    recovery=st.sampled_from(["auto", "fp32", "fp64"]),
)
def test_drawn_families(backend, pair, tau, recovery):
    run_checked(backend, *pair, tau=tau, recovery=recovery)


@functools.cache
def real_operands():
    try:
        return real.load()
    except real.Unavailable as error:
        return str(error)


@pytest.mark.parametrize("name", ["attention_qkv", "mlp_up", "mlp_down_outliers"])
@pytest.mark.release_for(backend=["numpy"], name=["attention_qkv", "mlp_up"])
def test_a_language_models_operands(backend, name):
    if isinstance(pairs := real_operands(), str):
        pytest.skip(pairs)
    a, b = pairs[name]
    sweep(backend, a, b[:, :TILE] if backend == "numpy" else b)  # A has the outliers


@pytest.mark.parametrize(
    ("recovery", "engine", "limit"), [("auto", "split", 5e-7), ("fp64", "fp64", 5.4e-8)]
)
def test_gaussian_error_at_full_recovery(backend, recovery, engine, limit):
    a, b = operands(256, 256, 4096)
    reference = Reference(a, b)
    d, report = run_checked(backend, a, b, reference=reference, tau=0, recovery=recovery)
    assert (report.engine == engine).all()
    assert (reference.errors(d) <= limit * reference.norm).all()


@pytest.mark.parametrize(
    "name", [*BENIGN, "planted", "covariance_with_offset", "one_dominant_entry"]
)
def test_gpu_scores_match_numpys(gpu_backend, name, hoppers_truncation):
    a, b = case(name)
    ours, theirs = (
        Plan(np.inf, backend=backend).run_with_report(a, b)[1].scores
        for backend in (gpu_backend, "numpy")
    )
    assert np.isfinite(theirs).all()
    # Where a panel's columns differ in size, `drift` depends on their scales, which are guessed.
    # It is up to a quarter of this score. test_custom_scores.py holds the other terms to 2%.
    np.testing.assert_allclose(ours, theirs, rtol=0.25 if name == "one_dominant_entry" else 0.02)


@pytest.mark.parametrize("recovery", ["auto", "fp32", "fp64"])
def test_only_flagged_tiles_are_touched(backend, recovery):
    a, b = partly_cancelling()
    first, unchecked = Plan(np.inf, backend=backend).run_with_report(a, b)
    assert not unchecked.recovered.any()
    assert cases.broken_tiles(first, a, b, TAU)[0, 0]

    d, report = run_checked(backend, a, b, recovery=recovery)
    assert only_first_tile(report)
    assert report.engine[0, 0] == ("split" if recovery == "auto" else recovery)
    np.testing.assert_array_equal(report.recovered, report.scores * (1 + TAU) > TAU)
    accepted = per_entry(~report.recovered, d.shape)
    np.testing.assert_array_equal(d[accepted], first[accepted])
    assert (report.recovered_fraction, report.tile_shape) == (1 / 6, (TILE, TILE))
    assert "1 of 6 tiles recovered" in str(report)


def test_each_tile_gets_its_own_engine(backend):
    a, b = partly_cancelling(m=256, n=256)
    a[TILE:, 0], b[0] = 1e12, 0  # too wide a range for the split, in the lower panel alone
    report = run_checked(backend, a, b)[1]
    assert report.engine.tolist() == [["split", "fp16"], ["bf16", "bf16"]]


@pytest.mark.parametrize("tau", [1e-5, 0])
def test_fp32_recovery_is_forced(backend, tau):
    assert (run_checked(backend, *operands(), tau=tau, recovery="fp32")[1].engine == "fp32").all()


def test_unmet_marks_the_tiles_that_fp32_accuracy_cannot_save(backend):
    a, b = partly_cancelling(depth=1e-7)
    reference = Reference(a, b)
    d, report = run_checked(backend, a, b, reference=reference, tau=1e-4)
    assert (report.engine == "split").all()
    assert reference.errors(d)[0, 0] > 1e-4 * reference.norm[0, 0]
    assert report.unmet.tolist() == [[True, False, False], [False, False, False]]
    assert "tighter than the engine can promise: 1" in str(report)


def test_fp64_recovery_saves_those_tiles_and_no_others(backend):
    a, b = partly_cancelling(depth=1e-7)
    report = run_checked(backend, a, b, tau=1e-4, recovery="fp64")[1]
    assert report.engine.tolist() == [["fp64", "split", "split"], ["split", "split", "split"]]
    assert not report.unmet.any()


def test_fp64_recovery_cannot_beat_a_float32_result(backend):
    report = run_checked(backend, *operands(), tau=1e-9, recovery="fp64")[1]
    assert (report.engine == "fp64").all() and report.unmet.all()


@pytest.mark.parametrize(("k", "engine"), [(8, "short"), (160, "split")])
def test_unmet_marks_a_result_too_small_for_float32(backend, k, engine):
    a, b = operands(k=k)
    report = run_checked(backend, a * np.float32(1e-22), b * np.float32(1e-22), engines={engine})[1]
    assert report.unmet.all()


def test_zero_tiles_are_accepted_and_exact(backend):
    a, b = operands()
    a[:TILE] = 0
    d, report = run_checked(backend, a, b, tau=1e-5)
    assert not d[:TILE].any() and not report.scores[0].any()
    assert report.recovered.tolist() == [[False] * 3, [True] * 3]


def test_instability_is_the_panels_norms_over_the_tiles(backend):
    a, b = partly_cancelling(depth=0.02)
    rows, columns = (np.sqrt(np.square(tile_norms(x)).sum(1)) for x in (a, b.T))
    reference = Reference(a, b, alpha=-2.0)
    plan = Plan(100, score="instability", backend=backend)
    d, report = plan.run_with_report(a, b, alpha=-2.0)
    np.testing.assert_allclose(report.scores, 2 * np.outer(rows, columns) / reference.norm, 2e-3)
    assert only_first_tile(report) and report.unmet[0, 0]
    assert reference.errors(d)[0, 0] <= reference.floor[0, 0]

    report = Plan(0.99, score="instability", backend=backend).run_with_report(a, b)[1]
    assert report.recovered.all()  # the score is never below 1


def test_instability_rounds_to_nearest(backend):
    a = normal(np.random.default_rng(0), (200, 160)).clip(0.01)  # no FP16 subnormals
    d = Plan(1e9, score="instability", backend=backend).run(a, np.eye(160, dtype=np.float32))
    np.testing.assert_array_equal(d, a.astype(np.float16))
