"""The split engine with one operand read in place."""

import itertools

import numpy as np
import pytest
from fp32_routes import Route, on_whole_tiles
from gpu_models import fused_split
from helpers import Reference, engines_of, normal, operands, run_checked, wide_range
from layouts import laid_out
from planning import H100, launches, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm.reference import underflow
from tsr_cutlass._runtime.target import Target


@pytest.fixture(params=["numpy", pytest.param("sm90", marks=pytest.mark.gpu)])
def hopper(request):
    return request.param if request.param == "numpy" else request.getfixturevalue("sm90")


def stream(force, transposed=False, slices=1):
    force(route=on_whole_tiles(Route("fused", slices, transposed)))


@pytest.fixture(params=[(False, 1), (True, 1), (False, 2), (True, 3)], ids=str)
def fused_route(request, force):
    stream(force, *request.param)


@pytest.mark.parametrize("k", [64, 131, 520, 1700])
def test_it_keeps_both_promises(hopper, fused_route, k):
    rng = np.random.default_rng(0)
    a, b, c = normal(rng, (2, 1, 150, k)), normal(rng, (2, k, 139)), normal(rng, (150, 139))
    a[..., 7, :], b[..., 9] = 0, 0
    _, report = run_checked(hopper, a, b, c, alpha=0.7, beta=-2, tau=0)
    assert (report.engine == "split").mean() >= 0.5  # a slice of a few terms raises false alarms


@pytest.mark.gpu
def test_every_layout_and_alignment_gives_the_same_bits(sm90, fused_route, torch):
    from places import Torch

    place, (a, b), results = Torch("sm90", torch), operands(164, 132, 600), []
    for of_a, of_b, odd in itertools.product("CF", "CF", (0, 1)):
        inputs = place.put(laid_out(a, of_a, odd, 0), laid_out(b, of_b, 0, odd))
        d, report = place.plan(0).run_with_report(*inputs)
        results.append(place.get(d))
    assert engines_of(report) == {"split"}
    Reference(a, b).check(results[0], report, tau=0)
    assert all(np.array_equal(x, results[0]) for x in results)


def selected(side):
    """Ones and tiny values in a row, and a column that takes only the tiny ones."""
    a, b = operands(150, 140, 256)
    x, y = (a, b.T) if side == 0 else (b.T, a)
    x[3, ::2] *= 1e-12
    y[130, 1::2] = 0
    return a, b


def special(value):
    a, b = operands(150, 140, 256)
    a[3, 200], b[17, 130] = value, -value
    return a, b


def scaled(of_a, of_b):
    a, b = operands(150, 140, 256)
    return a * np.float32(of_a), b * np.float32(of_b)


def softmax():
    a, b = operands(150, 140, 256)
    return np.exp(6 * a - 6 * a.max(-1, keepdims=True)), b


HARD = {
    "tiny in A": lambda: selected(0),
    "tiny in B": lambda: selected(1),
    "wide range": lambda: wide_range(150, 140, 256),
    "softmax": softmax,
    **{str(x): lambda x=x: special(x) for x in (np.inf, np.nan, 1e30)},
    **{
        f"{x} by {y}": lambda x=x, y=y: scaled(x, y)
        for x, y in ((1e-40, 1e30), (1e30, 1e-40), (1e-20, 1e-20), (1e20, 1e15), (1e-30, 1))
    },
}


@pytest.mark.parametrize("name", HARD)
def test_what_fp16_cannot_hold_goes_to_the_bf16_engine(hopper, fused_route, name):
    a, b = HARD[name]()
    _, report = run_checked(hopper, a, b, tau=0)
    if name.startswith("tiny"):
        assert report.engine[(0, 1) if name == "tiny in A" else (1, 0)] == "bf16"
        assert report.engine[(1, 0) if name == "tiny in A" else (0, 1)] == "split"


def test_a_strip_that_is_rejected_still_finds_c(hopper, fused_route):
    """With a narrow result, the copy of C is also where the sums go."""
    (a, b), c = selected(0), operands(150, 1, 140)[0].astype(np.float16)
    d = Plan(0, out_dtype="float16", backend=hopper).run(a, b, c)
    np.testing.assert_allclose(d, a.astype(float) @ b + c, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("power", [22, 33])
def test_entries_beside_a_mask_keep_their_own_tiles_floor(hopper, fused_route, power):
    """Large entries would hide the others' loss, if C did not make them inf.

    The operand that is cast has 11 more binades than the one that is converted on chip.
    """
    rng, masked = np.random.default_rng(0), np.arange(128) < 8
    a = (rng.uniform(1, 2, (128, 1)) * 2.0**-power).repeat(256, 1).astype(np.float32)
    b = rng.uniform(0.9, 1, (256, 128)).astype(np.float32)
    a[:, ::32], b[::32, ~masked] = 1, 0
    c = np.where(masked, -np.inf, 0).astype(np.float32)
    run_checked(hopper, a, b, c, tau=0, engines={"bf16"} if power == 33 else None)


def test_an_epilogue_follows(hopper, fused_route):
    a, b = selected(1)
    fused = Plan(0, epilogue=epilogues.relu, backend=hopper).run(a, b)
    assert np.array_equal(fused, np.maximum(Plan(0, backend=hopper).run(a, b), 0))


@pytest.mark.parametrize(
    ("make", "least", "most"),
    [
        (lambda: operands(256, 256, 1024), 1, 1),
        (lambda: selected(0), 0.5, 0.999),
    ],
)
def test_the_underflow_check_rejects_little(make, least, most):
    a, b = make()
    _, kept = fused_split.multiply(a, b.T, [slice(None)], underflow.Context(1.0, False))
    assert least <= kept.mean() <= most


@pytest.mark.gpu
def test_the_kernel_keeps_ordinary_strips(sm90, force):
    a, b = operands(2048, 512, 1024)
    a[1024:] = np.maximum(a[1024:], 0)
    stream(force)
    run_checked(sm90, a, b, tau=0, engines={"split"})


def test_a_long_product_with_a_short_side_is_fused_on_hopper_alone():
    for shape, transposed in ((65536, 256, 4096), False), ((256, 65536, 4096), True):
        _, route, program = planned(Plan(0), H100, *shape)
        assert route.transposed == transposed
        assert launches(program)[-2:] == ["split_fused", "bf16"]
        assert program.workspace_bytes < 1.1 * 4 * 256 * 4096
        assert route.label == "short"
        for plan, target in (Plan(0), Target.of(80, "auto")), (Plan(0, recovery="fp32"), H100):
            assert "split_fused" not in launches(planned(plan, target, *shape).program)
