"""Views, vectors, batches and empty shapes, on the host and with the same strides on a GPU."""

import tracemalloc

import numpy as np
import pytest
from cases import TILE
from helpers import (
    TAU,
    Reference,
    engines_of,
    normal,
    only_first_tile,
    operands,
    partly_cancelling,
    run_checked,
    was_scored,
)
from hypothesis import given
from hypothesis import strategies as st
from layouts import VIEWS, embedded, run_placed

from tsr_cutlass import Plan


@pytest.fixture(params=["chosen", "scored"])
def path(request):
    """Small products on the path that a GPU chooses for them, and on the scored one."""
    if request.param == "scored":
        request.getfixturevalue("scored")
    return request.param


# The NumPy backend chooses the scored path anyway.
ONE_PATH_ON_NUMPY = pytest.mark.release_for(place=["numpy-host", "numpy-torch"], path=["chosen"])


def assert_engines(path, report, *engines):
    """A chosen path may be a short one instead."""
    assert engines_of(report) == set(engines) or (
        path == "chosen" and engines_of(report) == {"short"}
    )


@pytest.mark.parametrize("kind", VIEWS)
@ONE_PATH_ON_NUMPY
def test_views_of_operands(place, path, kind):
    a, b = partly_cancelling(131, 203, 261)
    view_a, view_b = (embedded(x, **VIEWS[kind]) for x in (a, b))
    for pair in (view_a, b), (a, view_b), (view_a, view_b):
        report = run_placed(place, *pair)[1]
        assert path == "chosen" or only_first_tile(report)
        assert_engines(path, report, "fp16", "split")
    for tau, recovery, engine in (
        (0, "auto", "split"),
        (1e-5, "fp32", "fp32"),
        (1e-7, "fp64", "fp64"),
    ):
        report = run_placed(place, view_a, view_b, tau=tau, recovery=recovery)[1]
        assert_engines(path, report, engine)


@pytest.mark.parametrize("kind", VIEWS)
@ONE_PATH_ON_NUMPY
def test_views_of_c_and_out_leave_their_surroundings_alone(place, path, kind):
    a, b = partly_cancelling(131, 203, 261)
    c = embedded(normal(np.random.default_rng(1), (131, 203)), **VIEWS[kind])
    reference = Reference(a, b, c)
    for recovery, engine in ("auto", "split"), ("fp32", "fp32"):
        out = embedded(np.full_like(c, np.nan), **VIEWS[kind])
        *inputs, there, buffer = place.put(a, b, c, out, out.base)
        d, report = place.plan(recovery=recovery).run_with_report(*inputs, out=there)
        assert d is there
        reference.check(place.get(there), report)
        assert_engines(path, report, "fp16", engine)
        assert (~np.isnan(place.get(buffer))).sum() == out.size


@pytest.mark.parametrize("tau", [TAU, 0])
def test_a_view_among_nans_equals_its_copy(place, path, tau):
    a, b = operands(131, 77, 101)
    view, report = run_placed(place, embedded(a, margin=5), embedded(b, margin=3), tau=tau)
    copy, copys_report = run_placed(place, a, b, tau=tau)
    np.testing.assert_array_equal(view, copy)
    np.testing.assert_array_equal(report.engine, copys_report.engine)
    assert_engines(path, report, "fp16" if tau else "split")


@pytest.mark.parametrize("tau", [TAU, 0])
@ONE_PATH_ON_NUMPY
def test_broadcast_views(place, path, tau):
    a, b = operands()
    for part in np.s_[:1], np.s_[:, :1], np.s_[:1, :1]:
        view_a, view_b = (np.broadcast_to(x[part], x.shape) for x in (a, b))
        for pair in (view_a, b), (a, view_b):
            report = run_placed(place, *pair, tau=tau)[1]
            assert path == "chosen" or ("fp16" if tau else "split") in report.engine


def test_overlapping_rows(place, path):
    a, b = operands()
    windows = np.lib.stride_tricks.sliding_window_view(a.ravel()[:400], 160)
    assert_engines(path, run_placed(place, windows, b)[1], "fp16")


def test_host_arrays_that_are_not_plain(backend):
    a, b = operands()
    expected = run_checked(backend, a, b)[0]
    frozen = a.copy()
    frozen.flags.writeable = False
    unaligned = np.zeros(a.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(a.shape)
    field = np.zeros(a.shape, [("value", "f4"), ("tag", "u1")])["value"]
    unaligned[...] = field[...] = a
    for x in frozen, unaligned, field, a.astype(">f4"):
        np.testing.assert_array_equal(Plan(2e-3, backend=backend).run(x, b), expected)
    assert Plan(2e-3, backend=backend).run([[1.0, 2.0]], [[3.0], [4.0]]).tolist() == [[11.0]]


SHAPES = [
    ((150,), (150,)),
    ((150,), (150, 131)),
    ((131, 150), (150,)),
    ((150,), (3, 150, 131)),
    ((2, 3, 131, 150), (150,)),
    ((3, 131, 150), (3, 150, 70)),
    ((3, 131, 150), (150, 70)),
    ((131, 150), (3, 150, 70)),
    ((2, 1, 131, 150), (3, 150, 70)),
    ((2, 1, 2, 1, 5, 40), (3, 1, 2, 40, 7)),
    ((300, 3, 3), (300, 3, 3)),
    ((1, 1), (1, 1)),
    ((129, 1), (1, 257)),
    ((127, 32), (32, 129)),
    ((129, 33), (33, 127)),
    ((5, 9001), (9001, 3)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@ONE_PATH_ON_NUMPY
def test_shapes_follow_numpys_matmul(place, path, shapes):
    rng = np.random.default_rng(0)
    a, b = (normal(rng, shape) for shape in shapes)
    is_deep = a.shape[-1] > 32
    d, report = run_placed(place, a, b)
    assert path == "chosen" or was_scored(report) == is_deep
    report = run_placed(place, a, b, normal(rng, d.shape), out=np.full_like(d, np.nan), tau=0)[1]
    assert_engines(path, report, "split" if is_deep else "short")


def test_each_matrix_of_a_batch_is_scored_by_itself(place, scored):
    a, b = partly_cancelling()
    a, b = (
        np.stack([a[:, ::-1], 1e-20 * a])[:, None],
        np.stack([1e9 * np.roll(b, 1, 0), b, np.roll(b, TILE, 1)]),
    )
    report = run_placed(place, a, b)[1]
    assert np.argwhere(report.recovered).tolist() == [[1, 1, 0, 0], [1, 2, 0, 1]]


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 0), (0, 7)),
        ((200, 0), (0, 300)),
        ((0,), (0,)),
        ((3, 5, 0), (0, 7)),
        ((0, 50), (50, 7)),
        ((5, 50), (50, 0)),
        ((0, 5, 50), (50, 7)),
        ((0, 0), (0, 0)),
    ],
    ids=str,
)
def test_empty_shapes(place, path, shapes):
    a, b = (np.ones(shape, np.float32) for shape in shapes)
    zeros = np.asarray(a @ b)
    for out in None, np.full_like(zeros, np.nan):
        d, report = run_placed(place, a, b, out=out)
        np.testing.assert_array_equal(d, zeros, strict=True)
        assert report.recovered_fraction == (1 if d.size else 0)
    assert (run_placed(place, a, b, np.full_like(zeros, 3))[0] == 3).all()


OVERLAPS = {  # A, B, C and out, from a stack of three square matrices
    "out_is_a": lambda x: (x[0], x[1], None, x[0]),
    "out_is_b": lambda x: (x[0], x[1], None, x[1]),
    "out_is_everything": lambda x: (x[0], x[0], x[0], x[0]),
    "out_is_a_transposed": lambda x: (x[0], x[1], None, x[0].T),
    "out_is_c_transposed": lambda x: (x[0], x[1], x[2], x[2].T),
    "c_is_a_row_of_out": lambda x: (x[0], x[1], x[2, 0], x[2]),
    "out_straddles_a_and_b": lambda x: (x[0], x[1], None, x.reshape(-1, 300)[TILE : TILE + 300]),
}


@pytest.mark.parametrize("kind", OVERLAPS)
@ONE_PATH_ON_NUMPY
def test_out_may_overlap_the_inputs(place, path, kind):
    stack = np.stack([*partly_cancelling(300, 300, 300), operands(300, 1, 300, seed=1)[0]])
    cancels = kind != "out_is_everything"
    for settings, engines in [
        ({}, ["fp16", "split"] if cancels else ["fp16"]),
        ({"tau": 0}, ["split"]),
        ({"tau": 1e-5, "recovery": "fp32"}, ["fp32"]),
    ]:
        *inputs, out = OVERLAPS[kind](stack.copy())
        assert_engines(path, run_placed(place, *inputs, out=out, **settings)[1], *engines)


@st.composite
def views(draw, x, reverses):
    if not x.ndim:
        return x
    step = st.sampled_from([1, 1, 2, -1] if reverses else [1, 1, 2])
    steps = tuple(draw(step) for _ in x.shape)
    order = draw(st.permutations(range(x.ndim)))
    return embedded(x, steps, tuple(order), draw(st.integers(0, 1)))


@st.composite
def calls(draw, place, path):
    """A, B, and perhaps C and out: any shapes, strides and types that `place` can hold.

    Empty and shallow products are never scored, so they are left to the chosen path.
    """
    sides, depths = [130, 1, 2, 17, 64, 127, 128, 129], [100, 33, 64, 127, 257]
    if path == "chosen":
        sides, depths = [*sides, 0], [*depths, 32, 7, 1, 0]
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    m, n = (draw(st.sampled_from(sides)) for _ in "mn")
    k = draw(st.sampled_from(depths))
    batch = draw(st.sampled_from([(), (), (), (1,), (3,), (2, 2)]))

    def broadcastable(shape):
        kept = shape[draw(st.integers(0, len(shape))) :]
        return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)

    def array(shape):
        dtype = draw(st.just("float32") | st.sampled_from(place.dtypes))
        return draw(views(normal(rng, shape, dtype), place.reverses))

    a, b = (
        array(draw(st.sampled_from([(*broadcastable(batch), *matrix)] * 5 + [(k,)])))
        for matrix in [(m, k), (k, n)]
    )
    shape = np.matmul(np.zeros(a.shape, "f4"), np.zeros(b.shape, "f4")).shape
    c = array(broadcastable(shape)) if draw(st.booleans()) else None
    inputs = [x.dtype for x in (a, b, c) if x is not None]
    result = np.result_type("f4", *(dtype for dtype in inputs if dtype.itemsize >= 4))
    out = np.full(shape, np.nan, result) if draw(st.booleans()) else None
    if out is not None and result.kind != "c":  # on a GPU, a complex out has contiguous rows
        out = draw(views(out, place.reverses))
    return a, b, c, out


@given(data=st.data(), tau=st.sampled_from([TAU, 1e-5, 0]))
def test_drawn_shapes_strides_and_types(place, path, data, tau):
    *inputs, out = data.draw(calls(place, path))
    report = run_placed(place, *inputs, out=out, tau=tau)[1]
    if path == "scored":
        assert "short" not in report.engine and was_scored(report) == (tau > 0)


LONG = 10**9


@pytest.mark.parametrize("tau", [0, TAU])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64])
@pytest.mark.parametrize(
    "shapes",
    [
        ((0, LONG), (LONG, 0)),
        ((LONG, 0), (0, 0)),
        ((0, 0), (0, LONG)),
        ((0, LONG), (LONG,)),
        ((0, 300, LONG), (LONG, 200)),
        ((LONG, 0, 64), (64, 5)),
    ],
    ids=str,
)
def test_an_empty_product_takes_no_work_however_long_its_operands_are(shapes, dtype, tau):
    a, b = (np.broadcast_to(dtype(1), shape) for shape in shapes)
    tracemalloc.start()
    try:
        d, report = Plan(tau, backend="numpy").run_with_report(a, b)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert d.shape == a.shape[:-1] + b.shape[1:] and not report.engine.size and peak < 2**28
