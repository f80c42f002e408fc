"""Comparisons, an entry's place, pairs of columns, and constants that need no build."""

import epilogue_cases as cases
import numpy as np
import pytest
from epilogue_cases import MIXED, ROUTES, M, N, assert_tiles_close, normal, routes, run, unfused
from scipy import special

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._runtime.jit import build
from tsr_cutlass.errors import EpilogueError

pytestmark = pytest.mark.usefixtures("scored")

EVEN_N = N - 1


def even(route):
    a, b = route.product()
    return a, b[:, :EVEN_N]


def masked(acc, keep, y):
    row, column = epilogues.row(acc), epilogues.column(acc)
    window = (column <= row) & ~(row - column > 150) | (column == 2)
    scores = epilogues.where(window & keep, acc, -np.inf)
    tests = y < 1, y <= 1, y > 1, y >= 1, y == 1, y != 1, (y > 0) ^ (y > 1), np.where(y, 1, 0)
    return scores, {
        "bits": sum(test * 2**i for i, test in enumerate(tests)),
        "logsumexp": epilogues.reduce_logsumexp(scores, "tile"),
        "min": epilogues.reduce_min(acc, "tile"),
    }


def assert_masked(result, acc, keep, y):
    (d, extras), (row, column) = result, np.indices(acc.shape[-2:])
    window = (column <= row) & (row - column <= 150) | (column == 2)
    expected = np.where(window & (np.asarray(keep) != 0), acc, -np.inf)
    np.testing.assert_array_equal(d, expected)
    tests = y < 1, y <= 1, y > 1, y >= 1, y == 1, y != 1, (y > 0) & (y <= 1), y != 0
    bits = sum(np.multiply(test, 2**i) for i, test in enumerate(tests))
    np.testing.assert_array_equal(extras["bits"], np.broadcast_to(bits, acc.shape))
    np.testing.assert_array_equal(extras["min"], cases.per_tile(np.minimum, acc))
    np.testing.assert_allclose(
        extras["logsumexp"], cases.per_tile(np.logaddexp, expected), rtol=1e-6, atol=1e-6
    )


@routes()
def test_a_mask(backend, route):
    y = np.resize(np.float32([-np.inf, -0.0, 0.5, 1, 2, np.inf, np.nan]), (M, N))
    keep = (normal(M, N) > -1).astype(np.float32)
    assert_masked(run(route, backend, masked, keep=keep, y=y), unfused(route, backend), keep, y)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64])
def test_masks_and_labels_are_operands_as_they_are(place, dtype):
    (a, b), keep, y = cases.shallow(), (normal(M, N) > 0).astype(dtype), np.arange(N).astype(dtype)
    a, b, own_keep, own_y = place.put(a, b, keep, y)
    d, extras = place.plan(epilogue=masked).run(a, b, keep=own_keep, y=own_y)
    acc = place.get(place.plan().run(a, b)).astype(np.float64)
    assert_masked((place.get(d), {x: place.get(extras[x]) for x in extras}), acc, keep, y)


@routes("split_alone", "short")
def test_a_row_counts_within_its_own_matrix(backend, route):
    """Such short matrices would otherwise be stacked into one."""
    a, b = route.product()
    arrays = a[:288].reshape(9, 32, -1), b
    result = run(route, backend, masked, arrays=arrays, keep=True, y=0)
    assert_masked(result, unfused(route, backend, arrays=arrays), True, 0)


def test_a_place_that_float32_cannot_count_is_refused(backend):
    b = np.broadcast_to(np.float32(1), (1, 2**24 + 1))
    with pytest.raises(EpilogueError, match=r"epilogues.column, .* but N is 16777217"):
        Plan(2e-3, epilogue=masked, backend=backend).run(normal(1, 1), b, keep=1, y=0)


def test_a_score_may_compare(backend):
    plan = Plan(1, score=lambda x: epilogues.where(x.row == x.column, 2, 0), backend=backend)
    np.testing.assert_array_equal(plan.run_with_report(*cases.gaussian())[1].recovered, np.eye(3))


def gated(acc, bias, gain, scale=0.5):
    """`bias` has all the columns, `gain` has half, and `scale` meets both."""
    pre = scale * acc + bias
    y = epilogues.swiglu(pre) * gain + scale * bias[..., 1::2]
    y = y + epilogues.column(y) / 64
    return y, {
        "pre": pre,
        "half": -y,
        "argmax": epilogues.reduce_argmax(y, "row"),
        "sum_column": epilogues.reduce_sum(y, "column"),
    }


def assert_gated(result, acc, bias, gain, scale=0.5):
    (d, extras), pre = result, scale * acc + bias
    gate, up = pre[..., 0::2], pre[..., 1::2]
    y = gate * special.expit(gate) * up * gain + scale * bias[1::2] + np.arange(up.shape[-1]) / 64
    assert_tiles_close(d, y)
    assert_tiles_close(extras["pre"], pre)
    np.testing.assert_array_equal(extras["half"], -d)
    np.testing.assert_array_equal(extras["argmax"], d.argmax(-1))
    cases.assert_reductions(extras, d)


@routes()
def test_pairs_of_columns(backend, route):
    arrays, operands = even(route), {"bias": normal(EVEN_N), "gain": normal(M, EVEN_N // 2)}
    result = run(route, backend, gated, arrays=arrays, **operands)
    assert_gated(result, unfused(route, backend, arrays=arrays), **operands)


@routes("split_alone", "bf16_alone", "short")
def test_pairs_in_a_batch_and_into_out(backend, route):
    a, b = even(route)
    arrays = a[:288].reshape(9, 32, -1), b
    operands = {"bias": normal(EVEN_N), "gain": normal(EVEN_N // 2), "scale": normal(9, 32, 1)}
    out = np.empty((9, 32, EVEN_N), np.float32)[..., ::2]
    result = run(route, backend, gated, arrays=arrays, out=out, **operands)
    assert result[0] is out
    assert_gated(result, unfused(route, backend, arrays=arrays), **operands)


@routes("mixed", "short")
def test_swiglu_in_float16(backend, route):
    d = run(route, backend, epilogues.swiglu, arrays=even(route), out_dtype="float16")
    acc = unfused(route, backend, arrays=even(route))
    expected = acc[:, ::2] * special.expit(acc[:, ::2]) * acc[:, 1::2]
    assert d.dtype == np.float16
    np.testing.assert_allclose(d, expected, rtol=2**-10.9, atol=2**-24)


def test_a_tile_of_pairs_is_a_tile_of_the_product():
    plan = Plan(
        2e-3,
        epilogue=lambda x: (x, {"max": epilogues.reduce_max(x[..., 1::2], "tile")}),
        backend="numpy",
    )
    d, extras = plan.run(*even(MIXED))
    d[:, ::2] = -np.inf
    np.testing.assert_array_equal(extras["max"], cases.per_tile(np.maximum, d))


@pytest.mark.parametrize(
    ("b", "operands", "cause"),
    [
        ((4, 5), {}, "pairs columns, but B has 5 columns"),
        ((4,), {}, "pairs columns, but B is a vector"),
        ((4, 6), {"gain": normal(6)}, r"gain has shape \(6,\), .* paired columns' \(3, 3\)"),
        ((4, 6), {"bias": normal(3)}, r"bias has shape \(3,\), .* the product's \(3, 6\)"),
        ((4, 6), {"scale": normal(6)}, r"scale has shape \(6,\), .* paired columns'"),
    ],
)
def test_shapes_that_cannot_be_paired(backend, monkeypatch, b, operands, cause):
    monkeypatch.setattr(build, "_make", lambda *_: pytest.fail("a kernel was built"))
    plan = Plan(2e-3, epilogue=gated, backend=backend)
    with pytest.raises(EpilogueError, match=cause):
        plan.run(normal(3, 4), normal(*b), **{"bias": 0, "gain": 1} | operands)


def test_a_mask_stays_one_when_it_is_paired_or_chosen():
    def epilogue(acc, keep):
        chosen = epilogues.where(acc > 0, acc > 1, True)
        return chosen[..., 0::2] & ~keep[..., 1::2] | (acc < -1)[..., 1::2]

    x, keep = normal(5, 6), normal(5, 6, seed=1) > 0
    d = Plan(2e-3, epilogue=epilogue, backend="numpy").run(x, np.eye(6, dtype=x.dtype), keep=keep)
    np.testing.assert_array_equal(d, epilogue(x, keep))


def test_the_operations_take_arrays_too():
    x = normal(2, 5, 6)
    causal = epilogues.where(epilogues.column(x) <= epilogues.row(x), x, 0)
    np.testing.assert_array_equal(causal, np.tril(x))
    np.testing.assert_array_equal(epilogues.row(x), np.indices(x.shape)[1], strict=True)
    np.testing.assert_array_equal(epilogues.column(x[0, 0]), np.arange(6), strict=True)
    np.testing.assert_array_equal(epilogues.swiglu(x), epilogues.silu(x[..., ::2]) * x[..., 1::2])


@pytest.mark.parametrize("route", [MIXED, ROUTES["short"]], ids=["mixed", "short"])
def test_a_changed_constant_needs_no_build(backend, monkeypatch, route):
    def leaky(slope, top):
        return lambda x: epilogues.minimum(epilogues.where(x > 0, x, slope * x), top)

    acc = unfused(route, backend)
    run(route, backend, leaky(0.1, 6))
    monkeypatch.setattr(build, "_make", lambda *_: pytest.fail("a kernel was built"))
    for slope, top in (0.3, 0.3), (0, np.inf), (-1, 1e300):
        expected = np.minimum(np.where(acc > 0, acc, slope * acc), top)
        assert_tiles_close(run(route, backend, leaky(slope, top)), expected)
