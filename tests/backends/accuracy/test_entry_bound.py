"""Small entries survive beside large ones, and the "bf16" engine has FP32's range."""

import cases
import numpy as np
import pytest
from cases import CASES, SMALL_ENTRIES, TILE
from helpers import (
    TAU,
    Reference,
    dtype_of,
    engines_of,
    normal,
    operands,
    run_checked,
    wide_range,
)
from layouts import VIEWS, embedded, run_placed

from tsr_cutlass import Plan, epilogues
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.usefixtures("scored")
TAUS = pytest.mark.parametrize("tau", [TAU, 1e-5, 0])
BOTH_ROUTES = pytest.mark.parametrize("tau", [TAU, 0])
LARGEST = np.finfo(np.float32).max


def case(name, n=256):
    return CASES[name](np.random.default_rng(0), n)


@TAUS
@pytest.mark.parametrize("name", SMALL_ENTRIES)
def test_cases(backend, name, tau):
    a, b = case(name, 512)
    d, report = run_checked(backend, a, b, tau=tau)
    assert not cases.broken_entries(d, a, b, report.recovered).any()
    assert_close(d, a, b, tau=tau, per_entry=report)
    assert "bf16" in report.engine and engines_of(report) <= {"fp16", "split", "bf16"}


@pytest.mark.parametrize("name", SMALL_ENTRIES)
def test_the_first_pass_alone_would_miss_the_floor(backend, name):
    a, b = case(name, 512)
    d, report = Plan(np.inf, backend=backend).run_with_report(a, b)
    assert engines_of(report) == {"fp16"}
    assert cases.broken_entries(d, a, b, report.recovered).any()


@BOTH_ROUTES
@pytest.mark.parametrize("recovery", ["fp32", "fp64"])
def test_other_recoveries_keep_their_own_engines(backend, recovery, tau):
    a, b = case("opposed_decays")
    engines = engines_of(run_checked(backend, a, b, tau=tau, recovery=recovery)[1])
    assert engines == {recovery} or (recovery, tau, engines) == ("fp64", TAU, {"bf16"})


@BOTH_ROUTES
def test_only_the_tiles_in_need_leave_fp16s_parts(backend, tau):
    (a, b), (x, y) = operands(256, 256, 256), case("opposed_decays")
    a[TILE:], b[:, TILE:] = x[TILE:], y[:, TILE:]
    report = run_checked(backend, a, b, tau=tau)[1]
    assert report.engine.diagonal().tolist() == ["fp16" if tau else "split", "bf16"]


@BOTH_ROUTES
@pytest.mark.parametrize("dtype", ["float64", "complex64", "bfloat16"])
def test_other_types(backend, dtype, tau):
    a, b = case("opposed_decays")
    if dtype == "complex64":
        a, b = a + 1j * np.roll(a, TILE, 0), b * (0.6 - 0.8j)
    report = run_checked(backend, *(x.astype(dtype_of(dtype)) for x in (a, b)), tau=tau)[1]
    if dtype == "float64":
        assert engines_of(report) in ([{"bf16"}, {"fp64"}] if tau else [{"fp64"}])
    else:
        assert engines_of(report) == {"bf16"}


@BOTH_ROUTES
@pytest.mark.parametrize("name", ["opposed_decays", "rounded_up_from_nothing"])
@pytest.mark.parametrize("swapped", [False, True])
def test_prepared_weights(backend, name, swapped, tau):
    a, b = case(name)
    a, b = (b.T, a.T) if swapped else (a, b)
    expected, unprepared = run_checked(backend, a, b, tau=tau)
    plan = Plan(tau, backend=backend)
    for prepared_at in TAU, 0:
        d, report = plan.run_with_report(a, Plan(prepared_at, backend=backend).prepare(b))
        Reference(a, b).check(d, report, tau)
        assert "bf16" in report.engine
        if prepared_at == tau:
            np.testing.assert_array_equal(report.engine, unprepared.engine)
            np.testing.assert_array_equal(d, expected)


@BOTH_ROUTES
def test_batches(backend, tau):
    a, b = (np.stack(x) for x in zip(operands(256, 256, 256), case("opposed_decays"), strict=True))
    for engines in (
        run_checked(backend, a, b, tau=tau)[1].engine,
        run_checked(backend, a[:, None], b, tau=tau)[1].engine[[0, 1], [0, 1]],
    ):
        assert (engines[0] == ("fp16" if tau else "split")).all() and (engines[1] == "bf16").all()


@BOTH_ROUTES
def test_alpha_c_and_an_epilogue(backend, tau):
    a, b = case("opposed_decays")
    c, bias = (1e-3 * normal(np.random.default_rng(1), x) for x in [(256, 256), 256])
    factors = {"alpha": -0.3, "beta": 2.0}
    d = run_checked(backend, a, b, c, tau=tau, engines={"bf16"}, **factors)[0]
    plan = Plan(tau, epilogue=epilogues.bias_relu, backend=backend)
    fused, report = plan.run_with_report(a, b, c, bias=bias, **factors)
    assert engines_of(report) == {"bf16"}
    np.testing.assert_allclose(fused, np.maximum(d + bias, 0), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("kind", VIEWS)
def test_bf16_reads_and_writes_every_layout(place, kind):
    a, b = wide_range(131, 203, 101)
    view_a, view_b = (embedded(x, **VIEWS[kind]) for x in (a, b))
    expected = run_placed(place, a, b, tau=0)[0]
    out = embedded(np.zeros_like(expected), **VIEWS[kind])
    for pair, more in ((view_a, b), {}), ((a, view_b), {}), ((view_a, view_b), {"out": out}):
        d, report = run_placed(place, *pair, tau=0, **more)
        assert engines_of(report) == {"bf16"}
        np.testing.assert_array_equal(d, expected)
    c = embedded(expected / 2, **VIEWS[kind])
    assert engines_of(run_placed(place, view_a, view_b, c)[1]) == {"bf16"}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("margin", [0, 2, 4])
def test_bf16_reads_whole_tiles_at_each_alignment(place, order, margin):
    a, b = wide_range(256, 128, 128)
    for other in (0, 1), (1, 0):
        views = embedded(a, order=order, margin=margin), embedded(b, order=other, margin=margin)
        assert engines_of(run_placed(place, *views, tau=0)[1]) == {"bf16"}


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 33), (129, 1, 47), (1, 130, 63), (127, 129, 65), (65, 257, 129), (17, 9, 4099)],
    ids=str,
)
def test_bf16_on_odd_depths_and_partial_tiles(backend, shape):
    run_checked(backend, *wide_range(*shape), tau=0, engines={"bf16"})


def test_bf16_on_equal_terms_that_all_round_one_way(backend):
    for x, y in np.random.default_rng(0).uniform(1, 2, (3, 2)):
        a, b = np.full((8, 40000), x, np.float32), np.full((40000, 8), y, np.float32)
        a[0, 0] = np.nan
        run_checked(backend, a, b, tau=0, engines={"bf16"})


@BOTH_ROUTES
@pytest.mark.parametrize("power", [-110, -120, -126, -135, -147])
@pytest.mark.parametrize("swapped", [False, True])
def test_tiny_values_keep_their_low_parts_against_huge_ones(backend, power, swapped, tau):
    a, b = operands(130, 140, 67, "float64")
    a[:, 1:], b[1:], b[0] = a[:, 1:] * 2.0**power, b[1:] * 2.0**90, 0
    a, b = (x.astype(np.float32) for x in ((b.T, a.T) if swapped else (a, b)))
    run_checked(backend, a, b, tau=tau, engines={"bf16"})


@BOTH_ROUTES
@pytest.mark.parametrize("top", [LARGEST, 3.39e38, 2.0**105, 2.0**104])
@pytest.mark.parametrize("other", [1e-30, 1e-42, 0])
def test_huge_values_do_not_round_up_to_inf(backend, top, other, tau):
    a, b = operands(130, 140, 67)
    a[:, 5], b[5] = np.float32(top) * np.sign(a[:, 5]), b[5] * np.float32(other)
    if top * other > 1:  # every other entry is still made of the row's small values
        b[5, ::2] = 0
    for pair in (a, b), (b.T, a.T):
        assert engines_of(run_checked(backend, *pair, tau=tau)[1]) == {"bf16"}


@BOTH_ROUTES
def test_inf_meets_every_kind_of_value(backend, tau):
    """A value that BF16 holds has zeros for its later parts, and others have both signs there."""
    values = [np.inf, -np.inf, np.nan, 0, 1, -1, 1 + 2.0**-9, 1 - 2.0**-10, -0.1, 1e-38, 1e-45]
    a, b = operands(len(values), len(values), 67)
    a[:, 66] = b[66] = values
    d = run_checked(backend, a, b, tau=tau, engines={"bf16"})[0]
    inf, nan = np.inf, np.nan
    np.testing.assert_array_equal(d[0], [inf, -inf, nan, nan, inf, -inf, inf, inf, -inf, inf, inf])
    np.testing.assert_array_equal(d[:, 0], d[0])


@BOTH_ROUTES
@pytest.mark.parametrize("second", [1, 9, 17, 70, 1099])
def test_two_infinities_in_one_sum(backend, second, tau):
    """In one instruction, one inner sum, or on either side of a compensated addition."""
    a, b = (np.abs(x) for x in operands(4, 5, 1100))
    a[:3, 0], a[:2, second] = np.inf, [np.inf, -np.inf]
    d = run_checked(backend, a, b, tau=tau, engines={"bf16"})[0]
    np.testing.assert_array_equal(d[:3, 0], [np.inf, np.nan, np.inf])


@TAUS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_in_each_panel_stays_on_tensor_cores(backend, value, tau):
    a, b = operands(300, 260, 99)
    a[3::TILE, 7], b[98, 1::TILE] = value, -value
    d = run_checked(backend, a, b, tau=tau, engines={"bf16"})[0]
    assert np.isfinite(d).sum() == 297 * 257


@TAUS
def test_overflow_beside_ordinary_entries(backend, tau):
    a, b = operands()
    a[:, 0], b[0], b[0, 0] = 1e20, 0, 1e20
    d, report = run_checked(backend, a, b, tau=tau)
    assert np.isposinf(d[:, 0]).all()
    assert report.engine.tolist() == [["bf16", "bf16", "bf16"]] * 2


@TAUS
def test_one_overflowing_entry_does_not_hide_its_neighbours_loss(backend, tau):
    """That entry alone makes the panels look as if their small values did not matter."""
    a, b = operands()
    a[:, 0], b[0] = 0, 0
    a[3, 0] = b[0, 5] = 1e20
    d, report = run_checked(backend, a, b, tau=tau)
    assert np.argwhere(np.isinf(d)).tolist() == [[3, 5]] and report.engine[0, 0] == "bf16"
    assert (report.engine[1, 1:] == ("fp16" if tau == TAU else "split")).all()


@TAUS
def test_masks_of_the_least_float_in_both_operands(backend, tau):
    """The other values are small, so a sum overflows only where two masks meet, in any order."""
    a, b = (x * np.float32(1e-3) for x in operands())
    a[::3, -20:] = b[-20:, ::4] = -LARGEST
    a[::6, -20:-10], b[-10:, ::8] = 0, 0
    d = run_checked(backend, a, b, tau=tau, engines={"bf16"})[0]
    assert np.isposinf(d[3::6, ::4]).all() and np.isfinite(d[::6, ::8]).all()


@pytest.mark.parametrize("half", [0, 1])
def test_a_complex_tile_is_recovered_whole_when_one_half_cancels(backend, half):
    """Its columns make two real tiles. The report has one, so both must have FP32 accuracy."""
    a, b = operands(TILE, 2 * TILE, 320, "complex128")
    q, columns = np.linalg.qr(a.conj().T)[0], np.s_[:, 64 * half : 64 * half + 64]
    b[columns] -= 0.999 * q @ (q.conj().T @ b[columns])
    a, b = a.astype(np.complex64), b.astype(np.complex64)
    report = run_checked(backend, a, b)[1]
    assert report.engine[0, 0] in ("split", "bf16") and report.engine[0, 1] == "fp16"


@pytest.mark.parametrize(("depth", "engine"), [(2.0**-11, "split"), (2.0**-18, "bf16")])
def test_the_split_engine_keeps_rows_whose_other_values_outweigh_the_tiny_ones(
    backend, depth, engine
):
    """Half of each row is tiny, and its largest value meets only zeros."""
    rng, k = np.random.default_rng(0), 4096
    a = rng.uniform(1, 2, (128, k)) * depth
    a[:, 1::2] *= 2.0**-8
    a[:, 0] = 1
    b = rng.uniform(1, 2, (k, 128)) * rng.choice([-1, 1], 128)
    b[0] = 0
    run_checked(backend, a.astype(np.float32), b.astype(np.float32), tau=0, engines={engine})
