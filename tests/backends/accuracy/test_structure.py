"""The dither follows a row's values and not its place, and X·Xᵀ is exactly symmetric."""

import numpy as np
import pytest
from cases import TILE
from helpers import TAU, Reference, engines_of, normal, operands, run_checked, wide_range

from tsr_cutlass import Plan, epilogues

pytestmark = pytest.mark.usefixtures("scored")

SETTINGS = {
    "default": ({}, "fp16"),
    "tau=1e-5": ({"tau": 1e-5}, "split"),
    "tau=0": ({"tau": 0}, "split"),
    "fp32": ({"tau": 1e-5, "recovery": "fp32"}, "fp32"),
    "fp32_alone": ({"tau": 0, "recovery": "fp32"}, "fp32"),
    "fp64": ({"tau": 1e-9, "recovery": "fp64"}, "fp64"),
    "fp64_alone": ({"tau": 0, "recovery": "fp64"}, "fp64"),
}
EACH_ENGINE = pytest.mark.parametrize(("settings", "engine"), SETTINGS.values(), ids=list(SETTINGS))
BOTH_ROUTES = pytest.mark.parametrize(("tau", "engine"), [(TAU, "fp16"), (0, "split")])


def gaussian(*shape, dtype="float32"):
    return normal(np.random.default_rng(0), shape, dtype)


@pytest.mark.parametrize("louder", [1, 3, 1e3, 1e-3])
@pytest.mark.parametrize("columns", [False, True])
def test_equal_rows_give_equal_results_wherever_they_lie(backend, louder, columns):
    """The copies are shuffled over other panels, among neighbours of another size."""
    (rows, b), order = operands(150, 140, 300), np.random.default_rng(1).permutation(150)
    a = np.r_[rows, louder * operands(300, 1, 300, seed=2)[0]]
    a[150::2] = rows[order]
    pair = (b.T.copy(), a.T.copy()) if columns else (a, b)
    d = run_checked(backend, *pair, engines={"fp16"})[0]
    d = d.T if columns else d
    np.testing.assert_array_equal(d[150::2], d[order])


def test_equal_rows_in_a_batch_in_another_call_and_in_another_layout(backend):
    a, b = operands()
    d = run_checked(backend, np.stack([a, a[::-1]]), b, engines={"fp16"})[0]
    np.testing.assert_array_equal(d[0], d[1, ::-1])
    part = run_checked(backend, np.asfortranarray(a[37:]), b, engines={"fp16"})[0]
    np.testing.assert_array_equal(part, d[0, 37:])


def test_rows_that_share_a_dither_err_together_within_the_bound(backend):
    """Each tile is one entry many times over, so its error is a single draw."""
    a, b = operands(6, 6, 96)
    a, b = a.repeat(TILE, 0), b.repeat(TILE, 1)
    d, report = Plan(np.inf, backend=backend).run_with_report(a, b)
    assert engines_of(report) == {"fp16"} and len(np.unique(d)) == 36
    reference = Reference(a, b)
    assert (reference.errors(d) <= report.scores * reference.norm).all()


def test_a_state_that_is_fed_back_keeps_the_promise(backend):
    """With a dither fixed by place, each value would settle where its rounding is biased."""
    k = 256
    plan, x = Plan(2e-3, backend=backend), gaussian(32, k) - np.float32(0.2)
    identity, shift = plan.prepare(np.eye(k, dtype=np.float32)), np.full(k, 2e-4, np.float32)
    for _ in range(600):
        x = plan.run(x, identity, shift, alpha=0.9999)
    b = np.random.default_rng(1).random((k, TILE), np.float32)
    d, report = Plan(np.inf, backend=backend).run_with_report(x, b)
    reference = Reference(x, b)
    assert (reference.errors(d) <= report.scores * reference.norm).all()
    run_checked(backend, x, b, reference=reference)

    rounded, report = Plan(np.inf, backend=backend).run_with_report(x, identity)
    assert engines_of(report) == {"fp16"}
    steps = (rounded - x) / np.abs(np.spacing(x.astype(np.float16)))
    assert abs(steps.mean()) < 0.02  # four deviations of the mean of so many unbiased roundings


def run_views(place, a, b, c=None, alpha=1.0, **settings):
    """A and B share their memory on the device as they do here."""
    plan, arrays = place.plan(**settings), (a, b) if c is None else (a, b, c)
    d, report = plan.run_with_report(*place.put(*arrays), alpha=alpha)
    Reference(a, b, c, alpha).check(place.get(d), report, plan.tau)
    return place.get(d), report


def assert_symmetric(d, report):
    for x in d, report.engine, report.scores, report.unmet:
        np.testing.assert_array_equal(x, x.mT)


@EACH_ENGINE
@pytest.mark.parametrize("shape", [(256, 128), (301, 77), (5, 200), (2, 3, 130, 45)], ids=str)
def test_a_matrix_times_its_transposed_view(place, settings, engine, shape):
    x = gaussian(*shape)
    d, report = run_views(place, x, x.mT, **settings)
    assert engines_of(report) == {engine}
    assert_symmetric(d, report)


@BOTH_ROUTES
@pytest.mark.parametrize("part", [np.s_[:], np.s_[3:, 1:-2], np.s_[::2, ::2]], ids=str)
def test_the_transpose_first_with_alpha(place, tau, engine, part):
    x = gaussian(150, 300)[part]
    d, report = run_views(place, x.T, x, alpha=-0.3, tau=tau)
    assert engines_of(report) == {engine}
    assert_symmetric(d, report)


@BOTH_ROUTES
@pytest.mark.parametrize(
    ("dtype", "alpha"), [("complex64", 1), ("complex64", 1 - 2j), ("float64", 1)]
)
def test_symmetry_in_other_types(place, tau, engine, dtype, alpha):
    x = gaussian(301, 77, dtype=dtype)
    d, report = run_views(place, x, x.T, alpha=alpha, tau=tau)
    in_fp64 = dtype == "float64" or alpha.imag  # a complex alpha is folded into B in FP64
    assert engines_of(report) == {"fp64" if in_fp64 and not tau else engine}
    assert_symmetric(d, report)


@BOTH_ROUTES
def test_symmetry_with_out_and_out_dtype(place, tau, engine):
    x = gaussian(301, 77)
    expected, room = run_views(place, x, x.T, tau=tau)[0], np.full((303, 305), np.nan, np.float16)
    a, b, out, whole = place.put(x, x.T, room[1:-1, 3:-1], room)
    report = place.plan(tau, out_dtype="float16").run_with_report(a, b, out=out)[1]
    assert engines_of(report) == {engine}
    assert_symmetric(place.get(out), report)
    np.testing.assert_array_equal(place.get(out), expected.astype(np.float16))
    assert (~np.isnan(place.get(whole))).sum() == expected.size


def test_symmetry_across_engines(place):
    x = gaussian(400, 320)
    q = np.linalg.qr(x[:TILE].T)[0]
    x[TILE : 2 * TILE] -= 0.999 * x[TILE : 2 * TILE] @ q @ q.T
    x[390, 3], x[391, 4] = np.nan, np.inf
    d, report = run_views(place, x, x.T)
    assert report.engine[0].tolist() == ["fp16", "split", "fp16", "bf16"]
    assert_symmetric(d, report)


def test_symmetry_over_a_wide_range(place):
    x = wide_range(200, 1, 160)[0]
    x[::2] = x[::2, ::-1].copy()
    d, report = run_views(place, x, x.T, tau=0)
    assert engines_of(report) == {"bf16"}
    assert_symmetric(d, report)


@pytest.mark.parametrize("shape", [(301, 13), (301, 77), (40, 9000)], ids=str)
def test_symmetry_on_short_paths(place, force, shape):
    force(route="direct")
    x = gaussian(*shape)
    d, report = run_views(place, x, x.T, alpha=0.3)
    assert engines_of(report) == {"short"}
    assert_symmetric(d, report)


NEAR_MISSES = {
    "next_row": lambda x: (x[0, :-1], x[0, 1:].T),
    "next_column": lambda x: (x[0, :, :-1], x[0, :, 1:].T),
    "fewer_rows": lambda x: (x[0], x[0, :-1].T),
    "other_step": lambda x: (x[0, :192], x[0, ::2].T),
    "other_step_along_k": lambda x: (x[0, :, :192], x[0, :, ::2].T),
    "not_transposed": lambda x: (x[0], x[0]),
    "first_of_the_batch": lambda x: (x, x[0].T),
    "other_batch_step": lambda x: (x[:2], x[::2].mT),
    "every_pair": lambda x: (x[:2, None], x[:2].mT),
}


@BOTH_ROUTES
@pytest.mark.parametrize("kind", NEAR_MISSES)
@pytest.mark.release_for(place=["numpy-torch"], tau=[0])
def test_other_views_of_one_buffer_are_not_mirrored(place, tau, engine, kind):
    report = run_views(place, *NEAR_MISSES[kind](gaussian(3, 384, 384)), tau=tau)[1]
    assert engines_of(report) == {engine}


@BOTH_ROUTES
def test_c_and_an_epilogue_are_not_mirrored(place, tau, engine):
    x, bias = gaussian(260, 77), 10 * gaussian(260)
    assert engines_of(run_views(place, x, x.T, bias, tau=tau)[1]) == {engine}

    a, b, there = place.put(x, x.T, bias)
    d, report = place.plan(tau, epilogue=epilogues.bias_relu).run_with_report(a, b, bias=there)
    assert engines_of(report) == {engine}
    expected = np.maximum(x.astype(float) @ x.T + bias, 0)
    np.testing.assert_allclose(place.get(d), expected, atol=0.1 if tau else 1e-4)


def test_a_covariance_from_a_copy_passes_pytorchs_test_of_symmetry(backend):
    torch = pytest.importorskip("torch")
    x = gaussian(1000, 200)
    x -= x.mean(0)
    d = run_checked(backend, x.T.copy(), x, alpha=1 / 999, engines={"fp16"})[0]
    covariance = torch.from_numpy(d)
    assert torch.distributions.constraints.symmetric.check(covariance)
    torch.distributions.MultivariateNormal(torch.zeros(200), covariance, validate_args=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.release_for(backend=["numpy"], seed=[2, 3])
def test_so_does_one_of_unequal_variances_whose_tiles_score_unlike_their_images(backend, seed):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((4000, 384)) * np.exp(rng.standard_normal(384))
    x = (x - x.mean(0)).astype(np.float32)
    d, report = run_checked(backend, x.T.copy(), x, alpha=1 / 4000)
    np.testing.assert_array_equal(report.recovered, report.recovered.T)
    assert torch.distributions.constraints.symmetric.check(torch.from_numpy(d))


def test_a_recovered_tile_takes_its_image_along_only_if_b_is_a_copy(backend):
    x = gaussian(3 * TILE, 320)
    a, b = x.copy(), x.T.copy()
    a[:TILE, 10] = np.inf  # outside the samples, so the keys still agree
    first_row = np.zeros((3, 3), bool)
    first_row[0] = True
    recovered = run_checked(backend, a, b)[1].recovered
    np.testing.assert_array_equal(recovered, first_row | first_row.T)
    recovered = run_checked(backend, a, b[:, ::-1].copy())[1].recovered
    np.testing.assert_array_equal(recovered, first_row)


def test_a_transposed_view_with_a_batch_axis_keeps_it(place):
    x = gaussian(200, 77)
    for a, b in (x, x.T[None]), (x[None], x.T):
        d, report = run_views(place, a, b)
        assert d.shape == (1, 200, 200) and report.engine.shape == (1, 2, 2)
        assert_symmetric(d, report)


def test_the_dither_follows_a_row_whose_samples_are_all_zero(backend):
    """A banded state. With one dither for all, a value would round alike in every row."""
    k, x = 1024, np.zeros((2 * TILE, 1024), np.float32)
    x[:, 8:128], x[:, 20] = gaussian(2 * TILE, 120), 1 + 2.0**-11
    x[-1] = x[0]
    d, report = Plan(np.inf, backend=backend).run_with_report(x, np.eye(k, 128, dtype=np.float32))
    assert engines_of(report) == {"fp16"}
    assert 0.35 < (d[:, 20] > x[:, 20]).mean() < 0.65  # five deviations either way
    np.testing.assert_array_equal(d[-1], d[0])
