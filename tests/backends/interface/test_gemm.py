"""The full GEMM: alpha, beta, C, atol, extreme values, prepared weights, and plans as values."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import pytest
from cases import TILE
from helpers import (
    TAU,
    Reference,
    engines_of,
    fp16_plan,
    normal,
    only_first_tile,
    operands,
    partly_cancelling,
    run_checked,
    was_scored,
)

import tsr_cutlass
from tsr_cutlass import Plan, epilogues

pytestmark = pytest.mark.usefixtures("scored")

# With K = 320 each reaches the engine that names it, or bf16 on data that needs FP32's range. With
# K = 20 they reach the FP32 and FP64 short paths.
SETTINGS = {
    "fp16": {},
    "split": {"tau": 0},
    "fp32": {"tau": 1e-5, "recovery": "fp32"},
    "fp64": {"tau": 1e-7, "recovery": "fp64"},
}
ENGINES = pytest.mark.parametrize(("engine", "settings"), SETTINGS.items(), ids=list(SETTINGS))
DEPTHS = pytest.mark.parametrize("k", [20, 320])


def on_gaussians(engine, k=320):
    """The engines that SETTINGS[engine] leads to, where nothing cancels."""
    return {engine} if k > 32 or engine == "fp64" else {"short"}


def on_partly_cancelling(engine, k=320):
    return {"fp16", "split"} if engine == "fp16" and k > 32 else on_gaussians(engine, k)


def assert_full_range(tiles, engine):
    """These tiles need FP32's range: a forced engine keeps them, and FP16's parts cannot."""
    if engine in ("fp32", "fp64"):
        assert np.all(tiles == engine)
    else:
        assert np.all(tiles == "bf16")


def addend(shape=(200, 300)):
    return 10 * normal(np.random.default_rng(5), shape)


@ENGINES
@DEPTHS
def test_alpha_and_beta(backend, engine, settings, k):
    a, b = operands(k=k)
    run = functools.partial(run_checked, backend, a, b, engines=on_gaussians(engine, k))
    if engine == "fp32":  # where C is nearly all of the result, FP16 meets any larger tau
        settings = settings | {"tau": 1e-7}
    for alpha, beta in (0.3, -1.7), (-1e6, 1e-3), (1e-6, 1), (0, 2), (np.float32(2), np.int64(3)):
        run(addend(), alpha=alpha, beta=beta, **settings)
    run(alpha=-0.1, **settings)


@ENGINES
def test_c_broadcasts_and_beta_defaults_to_one(backend, engine, settings):
    a, b = partly_cancelling()
    for shape in (), (300,), (1, 300), (200, 1), (200, 300):
        c = np.asarray(addend(shape) / 20)  # far above tau, yet too small to hide the cancellation
        run_checked(backend, a, b, c, engines=on_partly_cancelling(engine), **settings)


# One of these, times the scales of ordinary data, lies just under the least normal number.
ROUNDING_UP = [(1, (1 - 2**-24) * 2.0**-x) for x in (110, 112, 114)]


@pytest.mark.parametrize("tau", [TAU, 0])
@pytest.mark.parametrize("spread", [1, 2**-12])
@pytest.mark.parametrize(
    ("size", "alpha"), [(1, 1), (1, 0.3), (1e-20, 1), (1e-4, 1e-30), (1e17, 1), *ROUNDING_UP]
)
def test_a_bias_gives_the_bits_of_a_whole_c(backend, tau, spread, size, alpha):
    """Rows that share a scale take a shorter way than others, and so does a C of one row."""
    m, n = (130, 140) if backend == "numpy" else (300, 700)
    a, b = (x * np.float32(size) for x in operands(m, n, 96))
    a[::3] *= spread
    bias = normal(np.random.default_rng(1), (1, n)) * np.float32(alpha * size * size)
    run = functools.partial(Plan(tau, backend=backend).run, a, b, alpha=alpha)
    whole = bias.repeat(len(a), 0)
    np.testing.assert_array_equal(run(bias, beta=0.7), run(whole, beta=0.7))
    np.testing.assert_array_equal(run(), run(0 * whole))


@ENGINES
@DEPTHS
def test_beta_zero_never_reads_c(backend, engine, settings, k):
    a, b = operands(k=k)
    plan, c = fp16_plan(backend=backend, **settings), np.full((200, 300), np.nan, np.float32)
    d, report = plan.run_with_report(a, b, c, beta=0, out=c)
    assert d is c and engines_of(report) == on_gaussians(engine, k)
    Reference(a, b).check(c, report, plan.tau)


def test_the_tolerance_is_relative_to_the_whole_result(backend):
    a, b = partly_cancelling()
    assert not run_checked(backend, a, b, addend())[1].recovered.any()  # C hides the cancellation
    a, b = operands()
    c = addend()
    c[:TILE, :TILE] = -0.999 * (a @ b)[:TILE, :TILE]
    assert only_first_tile(run_checked(backend, a, b, c)[1])


@ENGINES
@DEPTHS
def test_a_residual_in_place(place, engine, settings, k):
    a, x = operands(k=k)
    c = addend()
    c[:TILE, :TILE] = 1.001 * (a @ x)[:TILE, :TILE]
    reference, plan = Reference(a, x, c, alpha=-1.0), place.plan(**settings)
    a, x, c = place.put(a, x, c)
    d, report = plan.run_with_report(a, x, c, alpha=-1, out=c)
    assert d is c
    reference.check(place.get(c), report, plan.tau)
    assert only_first_tile(report) if k > 32 and not settings else report.recovered.all()
    assert engines_of(report) == on_partly_cancelling(engine, k)


def test_atol_recovers_an_offset_that_fp16_blurs(backend):
    a, identity = 3000 + operands(256, 1, 256)[0], np.eye(256, dtype=np.float32)
    assert np.abs(Plan(2e-3, backend=backend).run(a, identity) - a).max() > 0.5
    d, report = run_checked(backend, a, identity, tau=0, atol=1e-2)
    assert report.recovered.all() and np.abs(d - a).max() <= 1e-2


def test_atol_bounds_the_root_mean_square_error_of_partial_tiles_too(backend):
    a, b = operands(130, 260, 160)  # the first pass errs by about 5e-3 an entry
    assert not run_checked(backend, a, b, tau=0, atol=0.05)[1].recovered.any()
    assert run_checked(backend, a, b, tau=0, atol=3e-3)[1].recovered.all()


def test_atol_adds_to_tau(backend):
    a, b = partly_cancelling()
    assert only_first_tile(run_checked(backend, a, b, atol=1e-4)[1])
    assert not run_checked(backend, a, b, atol=0.05)[1].recovered.any()


@ENGINES
@pytest.mark.parametrize("k", [2, 64])
def test_inf_times_zero_is_nan_and_inf_times_one_is_not(backend, engine, settings, k):
    a, b = np.ones((1, k), np.float32), np.ones((k, 2), np.float32)
    a[0, 0], b[0, 1] = np.inf, 0
    d, report = fp16_plan(backend=backend, **settings).run_with_report(a, b)
    np.testing.assert_array_equal(d, [[np.inf, np.nan]])
    if k > 32:
        assert_full_range(report.engine, engine)
    else:
        assert engines_of(report) == on_gaussians(engine, k)


@ENGINES
@pytest.mark.parametrize("where", ["A", "B", "C"])
def test_one_inf_or_nan_in_a_large_matrix(backend, engine, settings, where):
    for value in np.inf, -np.inf, np.nan:
        arrays = dict(zip("ABC", (*partly_cancelling(), addend() / 1e4), strict=True))
        arrays["A"][::3, 150] = arrays["B"][150, ::3] = 0
        arrays[where][150, 150] = value
        d, report = run_checked(backend, *arrays.values(), **settings)
        assert (~np.isfinite(d)).sum() == {"A": 300, "B": 200, "C": 1}[where]
        assert report.unmet[1, 1]
        assert report.engine[0, 2] == engine
        if where != "C":
            assert_full_range(report.engine[1, 1], engine)


@ENGINES
def test_opposite_infinities_make_nan(backend, engine, settings):
    a, b = operands()
    a[3, 5], a[3, 150] = np.inf, -np.inf
    d, report = run_checked(backend, a, b, **settings)
    assert np.isnan(d[3]).any() and np.isposinf(d[3]).any() and np.isneginf(d[3]).any()
    assert_full_range(report.engine[0], engine)
    assert (report.engine[1] == engine).all()


@ENGINES
@pytest.mark.parametrize(
    ("top_a", "top_b", "alpha"),
    [
        (3.4e38, 1e-3, 1.0),
        (1e-30, 3.4e38, 1.0),
        (3.4e38, 1e-40, 1.0),
        (1e-43, 1e30, 1.0),
        (1e18, 1e18, 1.0),
        (1e-19, 1e-19, 1.0),
        (1e-30, 1e-30, 1.0),
        (1e-15, 1e-15, 1e38),
        (1e15, 1e15, 1e-37),
    ],
)
def test_the_ends_of_fp32s_range(backend, engine, settings, top_a, top_b, alpha):
    a, b = partly_cancelling(dtype="float64")
    a, b = ((x * (top / np.abs(x).max())).astype("f4") for x, top in [(a, top_a), (b, top_b)])
    d, report = run_checked(backend, a, b, alpha=alpha, **settings)
    assert np.isfinite(d).all()
    if engine == "fp16" and not d.any():  # no tolerance is met by a result that underflows
        assert engines_of(report) == {"split"}
    else:
        assert engines_of(report) == on_partly_cancelling(engine)


@ENGINES
def test_rows_from_subnormal_to_huge_in_one_panel(backend, engine, settings):
    a, b = operands(TILE, 300)
    a = (a * np.logspace(-44, 36, TILE)[:, None]).astype(np.float32)
    assert np.isfinite(run_checked(backend, a, b, engines={engine}, **settings)[0]).all()


@ENGINES
def test_the_largest_float_does_not_round_up_to_inf(backend, engine, settings):
    a = np.full((200, 64), np.finfo(np.float32).max)
    # The first pass cannot rule out overflow, and the split engine leaves selections to bf16.
    engines = {"bf16" if engine in ("fp16", "split") else engine}
    d = run_checked(backend, a, np.eye(64, dtype="f4"), engines=engines, **settings)[0]
    np.testing.assert_array_equal(d, a)
    halves = (np.eye(64, dtype="f4") + np.eye(64, dtype="f4")[::-1]) * np.float32(0.5 - 2.0**-22)
    engines = {"split" if engine == "fp16" else engine}
    assert np.isfinite(run_checked(backend, a, halves, engines=engines, **settings)[0]).all()


@ENGINES
def test_a_true_overflow_is_inf_and_spares_its_neighbours(backend, engine, settings):
    a, b = (np.abs(x) for x in operands())
    a[7] = -3e38
    d, report = run_checked(backend, a, b, **settings)
    assert np.isneginf(d[7]).all()
    assert report.recovered[0].all() and (report.engine[1] == engine).all()


@ENGINES
@pytest.mark.parametrize("transposed", [False, True])
def test_prepared_weights_outlive_b(place, engine, settings, transposed):
    a, b = partly_cancelling()
    reference, plan = Reference(a, b), place.plan(**settings)
    size = b.nbytes
    a, b = place.put(a, np.asfortranarray(b) if transposed else b)
    expected = place.get(plan.run(a, b))
    weights = plan.prepare(b)
    assert (weights.shape, weights.dtype) == ((320, 300), "float32")
    assert size <= weights.nbytes <= 2.5 * size
    assert plan.prepare(weights) is weights

    b[...] = np.nan
    del b
    gc.collect()
    for _ in range(2):  # recovery must not spoil the stored cast
        d, report = plan.run_with_report(a, weights)
        reference.check(place.get(d), report, plan.tau)
        assert engines_of(report) == on_partly_cancelling(engine)
        np.testing.assert_array_equal(place.get(d), expected)


def test_prepared_weights_serve_other_shapes_and_plans(backend):
    a, b = partly_cancelling()
    for prepared_at in TAU, 0:
        weights = Plan(prepared_at, backend=backend).prepare(b)
        for left in a, a[0], a.reshape(2, 100, -1):
            reference = Reference(left, b)
            for tau in TAU, 1e-5, 0:
                d, report = Plan(tau, backend=backend).run_with_report(left, weights)
                reference.check(d, report, tau)
                assert report.engine.flat[0] == "split" and was_scored(report) == (tau > 0)
                if left is a:
                    assert only_first_tile(report) if tau == TAU else report.recovered.all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(160, 300), (33, 1), (160,), (3, 160, 130), (8, 300), (0, 5)])
def test_prepared_weights_of_any_shape_and_type(backend, shape, dtype):
    rng, plan = np.random.default_rng(0), Plan(2e-3, backend=backend)
    a, b = normal(rng, (150, shape[-2:][0])), normal(rng, shape, dtype)
    weights = plan.prepare(b)
    assert weights.nbytes <= 2.5 * b.nbytes
    d, report = plan.run_with_report(a, weights)
    Reference(a, b).check(d, report)
    assert was_scored(report) == (a.shape[1] > 32)


@pytest.mark.parametrize("settings", [{}, {"tau": 1e-5}, {"atol": 1.0}, {"recovery": "fp32"}])
def test_matmul_is_a_plans_run(backend, settings):
    settings = {"tau": TAU} | settings
    a, b = partly_cancelling()
    expected, out = run_checked(backend, a, b, **settings)[0], np.empty((200, 300), np.float32)
    np.testing.assert_array_equal(tsr_cutlass.matmul(a, b, backend=backend, **settings), expected)
    assert tsr_cutlass.matmul(a, b, backend=backend, out=out, **settings) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_plan_can_be_copied_and_pickled(backend, clone):
    a, b = partly_cancelling()
    plan = Plan(1e-3, atol=1e-6, recovery="fp32", backend=backend)
    expected = plan.run(a, b)
    np.testing.assert_array_equal(clone(plan).run(a, b), expected)
    assert repr(clone(plan)) == repr(plan)


def test_pickling_keeps_every_setting():
    settings = {
        "tau": 50.0,
        "score": "instability",
        "recovery": "fp64",
        "epilogue": epilogues.relu,
        "out_dtype": "float16",
        "backend": "numpy",
    }
    plan = pickle.loads(pickle.dumps(Plan(**settings)))
    assert {name: getattr(plan, name) for name in settings} == settings


@pytest.mark.parametrize(
    "name", ["tau", "atol", "score", "recovery", "epilogue", "out_dtype", "backend", "other"]
)
def test_a_plan_is_immutable(name):
    with pytest.raises(AttributeError):
        setattr(Plan(2e-3), name, 1.0)


def test_a_plan_neither_changes_nor_holds_its_operands(backend):
    plan, arrays = Plan(2e-3, backend=backend), [*partly_cancelling(), addend()]
    before = [x.copy() for x in arrays]
    arrays.append(plan.run(*arrays))
    assert all(map(np.array_equal, arrays, before))
    alive = list(map(weakref.ref, arrays))
    del arrays
    assert [ref() for ref in alive] == [None] * 4
