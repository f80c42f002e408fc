"""The first pass with one operand read in place."""

import itertools

import numpy as np
import pytest
from helpers import Reference, engines_of, normal, operands, run_checked
from layouts import laid_out
from planning import H100, launches, planned
from test_split_fused import HARD, hopper  # noqa: F401

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm.routes import fused_first_pass, split
from tsr_cutlass._runtime.target import Target

# ruff: noqa: F811
FORMS = [(False, 256, 1), (True, 256, 1), (False, 128, 2), (True, 128, 3), (True, 256, 2)]


def stream(force, transposed, width, slices):
    def fastest(query):
        problem, target = query.problem, query.target
        split_k = split.split_k_of(problem, split.best_slices(problem, target))
        for count in slices, 1:
            if chosen := fused_first_pass.schedule(problem, target, transposed, width, count):
                return fused_first_pass.FusedFirstPass.of(query, chosen, split_k)
        raise AssertionError("its conversion cannot be fused")

    force(route=fastest)


@pytest.fixture(params=FORMS, ids=str)
def fused_route(request, force):
    stream(force, *request.param)


@pytest.fixture(params=[False, True], ids=["A", "B"])
def long_side(request, force):
    """Turns a long operand and a short one into A and B."""
    stream(force, request.param, 256, 1)
    return (lambda a, b: (b.T, a.T)) if request.param else (lambda a, b: (a, b))


@pytest.mark.parametrize("k", [131, 1700])
def test_it_keeps_both_promises(hopper, fused_route, k):
    rng = np.random.default_rng(0)
    a, b, c = normal(rng, (2, 1, 150, k)), normal(rng, (2, k, 300)), normal(rng, (150, 300))
    a[..., 7, :], b[..., 9] = 0, 0
    run_checked(hopper, a, b, c, alpha=0.7, beta=-2, engines={"fp16"})


@pytest.mark.parametrize("name", HARD)
def test_what_fp16_cannot_hold_is_recovered(hopper, long_side, name):
    _, report = run_checked(hopper, *long_side(*HARD[name]()))
    if name.startswith("tiny"):
        assert engines_of(report) == {"fp16", "bf16"}


def cancelling(a, b):
    b[512:], a[:128, 512:] = b[:512], -0.99 * a[:128, :512]


def past_the_guess(a, b):
    a[3, 100] = 3e4


def unsampled(a, b):
    a[3], a[3, 100] = 0, 1


def equal_rows(a, b):
    a[:128] = a[0]


@pytest.mark.parametrize("spoil", [cancelling, past_the_guess, unsampled, equal_rows])
def test_only_the_spoilt_panel_is_recovered(hopper, long_side, spoil):
    a, b = operands(256, 128, 1024)
    spoil(a, b)
    _, report = run_checked(hopper, *long_side(a, b))
    assert (report.engine == "fp16").ravel().tolist() == [False, True]


def test_padding_and_small_values_are_accepted(hopper, long_side):
    a, b = operands(384, 128, 1024)
    a[40:128], a[128:256] = 0, np.maximum(a[128:256], 0)
    a[256:, ::10] *= 1e-9
    run_checked(hopper, *long_side(a, b), engines={"fp16"})


def test_the_score_bounds_the_error_closely(hopper, fused_route):
    a, b = operands(256, 256, 2048)
    d, report = run_checked(hopper, a, b, engines={"fp16"})
    error = np.linalg.norm(d - a.astype(float) @ b) / np.linalg.norm(d)
    assert (2 * error < report.scores).all() and (report.scores < 4 * error).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softmax", "tiny in A", "tiny in B", "1e-20 by 1e-20"])
def test_the_reference_gives_the_kernels_scores(sm90, fused_route, name):
    a, b = HARD[name]()
    a[20:30] = a[20]
    ours, expected = (Plan(2e-3, backend=x).run_with_report(a, b)[1] for x in (sm90, "numpy"))
    np.testing.assert_allclose(ours.scores, expected.scores, rtol=0.03)


@pytest.mark.gpu
def test_every_layout_and_alignment_gives_the_same_bits(sm90, fused_route, torch):
    from places import Torch

    place, (a, b), results = Torch("sm90", torch), operands(164, 292, 1600), []
    for of_a, of_b, odd in itertools.product("CF", "CF", (0, 1)):
        inputs = place.put(laid_out(a, of_a, odd, 0), laid_out(b, of_b, 0, odd))
        d, report = place.plan().run_with_report(*inputs)
        results.append(place.get(d))
    assert engines_of(report) == {"fp16"}
    Reference(a, b).check(results[0], report)
    assert all(np.array_equal(x, results[0]) for x in results)


@pytest.mark.gpu
def test_it_needs_no_clean_workspace_where_few_blocks_cast(sm90, long_side, torch):
    """The flags outnumber the threads that cast, so those that only sample must clear them too."""
    a, b = long_side(torch.randn(2**18, 256, device="cuda"), torch.randn(256, 16, device="cuda"))
    plan = Plan(2e-3, backend=sm90)
    clean, report = plan.run_with_report(a, b)
    assert engines_of(report) == {"fp16"}
    for fill in 1, -1:
        torch.cuda.empty_cache()
        dirt = [torch.full((2**size,), fill, dtype=torch.int32, device="cuda") for size in (18, 26)]
        del dirt
        d, report = plan.run_with_report(a, b)
        assert torch.equal(d, clean) and engines_of(report) == {"fp16"}


def test_prepared_weights_give_the_same_bits(hopper, force):
    """Nothing is then left to cast."""
    stream(force, False, 128, 1)
    a, b = operands(700, 128, 1024)
    cancelling(a, b)
    expected, _ = run_checked(hopper, a, b, engines={"fp16", "split"})
    plan = Plan(2e-3, backend=hopper)
    np.testing.assert_array_equal(plan.run(a, plan.prepare(b)), expected)


def test_it_rounds_as_the_cast_does(hopper, fused_route):
    """So equal rows agree, and a covariance of two copies is symmetric."""
    x, _ = operands(300, 1, 2048)
    x[270] = x[5]
    d, _ = run_checked(hopper, x, x.T.copy(), engines={"fp16"})
    assert np.array_equal(d[270], d[5])
    assert abs(d - d.T).max() < 1e-7 * d.max()


def test_a_long_operand_that_is_used_a_few_times_is_fused_on_hopper_alone():
    for shape, transposed in ((65536, 256, 4096), False), ((256, 65536, 4096), True):
        _, route, program = planned(Plan(2e-3), H100, *shape)
        assert route.fused.transposed == transposed
        assert "first_pass_fused_256" in launches(program)
        others = [planned(Plan(2e-3), Target.of(80, "auto"), *shape)]
        others.append(planned(Plan(2e-3), H100, *shape, dtype="bfloat16"))
        for plan in Plan(1e-4), Plan(2e-3, epilogue=epilogues.relu), Plan(99, score="instability"):
            others.append(planned(plan, H100, *shape))
        assert not any("first_pass_fused" in x for y in others for x in launches(y.program))
    assert not planned(Plan(2e-3), H100, 8192, 8192, 8192).route.fused
