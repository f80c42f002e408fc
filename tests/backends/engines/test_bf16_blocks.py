"""The BF16 engine as the direct route, in each of its blocks."""

import itertools

import numpy as np
import pytest
from helpers import NARROW, Reference, engines_of, normal, operands, run_checked
from layouts import laid_out
from places import Torch
from planning import H100, launches, planned

from tsr_cutlass import Plan
from tsr_cutlass._gemm.mainloops import pipeline
from tsr_cutlass._gemm.mainloops.split_k import SplitK
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.recovery import bf16
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._runtime.layout import Layout, ceil_div, round_up
from tsr_cutlass._runtime.workspace import Matrices, symbol

SHAPES = [(128, 128), (128, 64), (128, 32), (64, 128), (32, 128), (64, 32), (32, 64)]


@pytest.fixture(params=list(zip(SHAPES * 2, itertools.cycle((1, 3)))), ids=str)
def every_block(request, force):
    shape, slices = request.param

    def fastest(query):
        problem = query.stacked
        blocks = bf16.ENGINE.blocks(query.target, query.options, "float32")
        if not (block := next((x for x in blocks if (x.rows, x.columns) == shape), None)):
            pytest.skip("only Hopper has blocks of half a tile's rows")
        depth = round_up(ceil_div(problem.k, slices), 64)
        return Direct(bf16.ENGINE, block, SplitK(ceil_div(problem.k, depth), depth), True)

    force(route=fastest)


@pytest.mark.parametrize("shape", [(2, 132, 140, 200), (3, 67, 35, 131)])
@pytest.mark.release_for(place=["numpy-torch"])
def test_every_layout_and_alignment_gives_the_same_bits(place, every_block, shape):
    count, m, n, k = shape
    rng = np.random.default_rng(0)
    a, b, c = (normal(rng, (count, *sides)) for sides in ((m, k), (k, n), (m, n)))
    plan, results = place.plan(), []
    for (of_a, of_b), (padding, offset) in itertools.product(
        itertools.product("CF", repeat=2), ((0, 0), (1, 0), (4, 1))
    ):
        *inputs, out = place.put(
            laid_out(a, of_a, padding, 0),
            laid_out(b, of_b, 0, offset),
            laid_out(c, of_b, padding, offset),
            laid_out(np.zeros_like(c), of_a, padding, offset),
        )
        _, report = plan.run_with_report(*inputs, alpha=-0.3, beta=1.7, out=out)
        results.append(place.get(out))
    assert engines_of(report) == {"short"}
    Reference(a, b, c, -0.3, 1.7).check(results[0], report)
    assert all(np.array_equal(x, results[0]) for x in results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtypes", [*((x, x) for x in NARROW), ("float32", "bfloat16"), ("int8", "float32")], ids=str
)
def test_narrow_types_give_the_bits_of_their_float32_copies(sm90, every_block, dtypes, torch):
    rng, place = np.random.default_rng(0), Torch("sm90", torch)
    a, b = normal(rng, (2, 144, 208), dtypes[0]), normal(rng, (2, 208, 80), dtypes[1])
    if dtypes[1] == "bfloat16":
        b[1, 7, 3], b[0, 9, 70] = 1e30, np.inf
    plan = place.plan(0)
    expected = place.get(plan.run(*place.put(a.astype(np.float32), b.astype(np.float32))))
    for of_a, of_b, offset in ("C", "C", 0), ("C", "F", 0), ("F", "C", 0), ("F", "F", 1):
        d = plan.run(*place.put(laid_out(a, of_a, 0, 0), laid_out(b, of_b, 16, offset)))
        np.testing.assert_array_equal(place.get(d), expected)


@pytest.mark.parametrize(("n", "expected"), [(4096, []), (4092, ["convert"])])
def test_narrow_weights_are_widened_only_if_tma_cannot_read_them(n, expected):
    program = planned(Plan(2e-3), H100, 16, n, 4096, b_dtype="bfloat16").program
    assert launches(program) == [*expected, "bf16_32", "reduce_split_k"]


def test_each_side_may_be_broadcast_over_its_own_dimensions(backend, every_block):
    rng = np.random.default_rng(0)
    a, b = normal(rng, (3, 1, 2, 36, 200)), normal(rng, (4, 2, 200, 44))
    run_checked(backend, a, b, b[0, 0, 0], engines={"short"})


@pytest.mark.parametrize("side", [0, 1])
def test_special_values_reach_only_their_own_entries(backend, every_block, side):
    a, b = operands(150, 140, 400)
    x, y = (a, b.T) if side == 0 else (b.T, a)
    x[1, 3], x[20, 399], x[21, 100], x[40, 7], x[40, 300] = np.inf, -np.inf, np.nan, np.inf, np.inf
    x[70] *= 1e30  # the raised sums overflow, but the result does not
    x[100, 5], y[:, 5] = 3e38, 1e-3
    x[139] *= 1e-38
    y[9, 3] = 0
    run_checked(backend, a, b, engines={"short"})


@pytest.mark.parametrize("alpha", [2e-38, 1e-20, 1e20])
def test_any_alpha_joins_the_lowering_of_the_sums(backend, every_block, alpha):
    a, b = operands(70, 40, 200)
    run_checked(backend, a * np.float32(alpha**-0.25), b, alpha=alpha, engines={"short"})


def test_equal_rows_and_columns_agree(gpu_backend, every_block):
    a, b = operands(1, 1, 700)
    d = Plan(0, backend=gpu_backend).run(a.repeat(200, 0), b.repeat(150, 1))
    assert (d == d[0, 0]).all() and d[0, 0] == pytest.approx((a @ b).item(), abs=1e-4)


def test_a_block_takes_many_items_in_turn(gpu_backend, every_block):
    rng = np.random.default_rng(0)
    a, b = normal(rng, (2500, 20, 40)), normal(rng, (2500, 40, 12))
    a[::7, 3, 5] = np.inf
    run_checked(gpu_backend, a, b, engines={"short"})


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((50, 40), (44, 1), ((40, 50, 1), (176, 176), ())),
        ((50, 40), (1, 52), ((50, 40, 1), (208, 208), ())),
        ((3, 2, 50, 40), (6000, 2000, 40, 1), ((40, 50, 8), (160, 8000), (1, 3))),
        ((3, 2, 50, 40), (0, 40, 80, 1), ((40, 50, 2), (320, 160), (1, 0))),
        ((1, 41), (0, 1), ((41, 1, 1), (16, 16), ())),
        ((50, 41), (41, 1), None),
        ((50, 40), (0, 1), None),
        ((2, 50, 40), (2001, 40, 1), None),
        ((2, 50, 40), (-2000, 40, 1), None),
    ],
)
def test_tma_reads_what_is_aligned(shape, strides, expected):
    square = Layout.dense((8, 8), "float32")
    problem = analyse({"A": square, "B": square}, None)
    found = pipeline.tensor_map(
        problem, Matrices(symbol(0), Layout(shape, strides, "float32")), 128
    )
    assert (found.map and (found.map.dims, found.map.strides, found.strides)) == expected


@pytest.mark.parametrize("sizes", [(1e35, 1), (1, 1e35), (1e15, 1e15), (1e35, 1e-20)], ids=str)
def test_operands_whose_raised_sums_would_overflow(backend, every_block, sizes):
    """They are lowered instead, and so one row, or all of an operand, is too small for that."""
    a, b = (x * np.float32(size) for x, size in zip(operands(150, 140, 300), sizes, strict=True))
    a[3, 5:], a[77, 1], b[2, 9] = 1e-30, np.inf, np.nan
    a[3, :5] = 0
    run_checked(backend, a, b, tau=0)


def test_lowering_changes_no_bit_and_overflows_to_inf(backend, every_block):
    a, b = operands(150, 140, 300)
    plan = Plan(0, backend=backend)
    with np.errstate(over="ignore"):
        expected = np.ldexp(plan.run(a, b), 124)
    assert np.isinf(expected).any() and np.isfinite(expected).any()
    if backend != "numpy":  # which takes such entries from plain FP32
        np.testing.assert_array_equal(plan.run(np.ldexp(a, 124), b), expected)
    np.testing.assert_array_equal(plan.run(np.ldexp(a, 110), b), np.ldexp(plan.run(a, b), 110))
