"""An epilogue's integers and masks give what NumPy gives, or are refused."""

import dataclasses

import numpy as np
import pytest
from epilogue_cases import M, N, normal, routes
from planning import H100, launches

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm import assembly
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.routes import choose
from tsr_cutlass._runtime import dtypes
from tsr_cutlass._runtime.jit import build
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass.epilogues._graph import with_operand_types
from tsr_cutlass.errors import EpilogueError

pytestmark = pytest.mark.usefixtures("scored")

COLUMNS = N - 1  # even, so that they can be paired
IDS = [0, 1, -1, 5, 2**24, 2**24 + 1, 2**31 - 1, 2**32 + 5, 2**53 + 1, 2**62, 2**62 + 1, -(2**63)]


def operands(m=M, n=COLUMNS):
    """`p` and `q` are int64, `r` is int32, `t` is float64, `keep` is a mask, and `n` a number."""
    rng = np.random.default_rng(0)
    return {
        "p": rng.choice(IDS, (m, 1)),
        "q": rng.choice(IDS, n),
        "r": rng.choice(IDS[:7], (m, n)).astype(np.int32),
        "t": rng.choice([0.1, np.float32(0.1), 2**24, 2**24 + 1], n),
        "keep": rng.random((m, n)) < 0.5,
        "n": 2**24 + 1,
    }


def conditions(acc, p, q, r, t, keep, n):
    row, column = epilogues.row(acc), epilogues.column(acc)
    return {
        "equal ids": p == q,
        "ordered ids": p < q,
        "two widths": r != q,
        "a constant": (r == 2**24 + 1) | (p == 2**62 + 1),
        "a number": q >= n,
        "a float constant": r == 2.0**24,
        "float64": (t == r) ^ (t == 0.1),
        "integer arithmetic": abs(p - q) + r * -1 == 1,
        "a square": q**2 - q * q + epilogues.maximum(p, q) == epilogues.minimum(-p, n),
        "an offset": (t - 2.0**24) * abs(acc) > 0,
        "a flat index": row * 2**24 + column == n,
        "a label": column == r,
        "a choice by the product": epilogues.where(acc > 0, p, q) == r,
        "a sum of masks": ((p > 0) + (q > 0) + keep) * 1.0 == 1,
        "a mask plus True": keep + True == 1,
        "a count of masks": (p > 0) * 1 + (q > 0) + keep == 2,
        "a squared mask": keep**2 + keep == 2,
        "bits": (q & 5 | r ^ p) == 5,
        "inverted bits": q.__invert__() == -6,  # torch.compile cannot trace ~ on an object
        "inverted masks": keep.__invert__() & (acc > 0),
        "a mask and an integer": epilogues.where(keep & r, True, False),
        "odd columns": (column & 1) != 0,
    }


def everything(acc, p, q, r, t, keep, n):
    """One bit for each condition, so that a GPU needs one build for all of them."""
    found = conditions(acc, p, q, r, t, keep, n).values()
    ids = q + r
    return sum(x * 2**i for i, x in enumerate(found)), {
        "pairs": ids[..., 0::2] == ids[..., 1::2],
        "rounded": r * 1.0,
    }


def assert_as_numpy(result, acc, given):
    (bits, extras), (_, expected) = result, everything(acc, **given)
    for i, (name, x) in enumerate(conditions(acc, **given).items()):
        assert (bits.astype(int) >> i & 1 == x).all(), name
    for name, x in expected.items():
        np.testing.assert_array_equal(extras[name], x.astype(bits.dtype), name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@routes("mixed", "short")
def test_integers_and_masks_agree_with_numpy(backend, route, dtype):
    if dtype == np.float64:
        route = route._replace(settings={"tau": 0})
    a, b = route.product(dtype=dtype)
    arrays, given = (a, b[:, :COLUMNS]), operands()
    plan = Plan(**route.settings, backend=backend)
    result = Plan(**route.settings, epilogue=everything, backend=backend).run(*arrays, **given)
    assert_as_numpy(result, plan.run(*arrays), given)


def scaled(acc, p, q):
    return acc * (p + q)


def test_one_plan_follows_the_types_of_each_call(place):
    a, b, keep, ones = place.put(*np.ones((2, 4, 4), np.float32), np.ones(4, bool), np.ones(4, int))
    plan = place.plan(epilogue=scaled)
    for q, expected in [(keep, 4), (ones, 8), (True, 4), (1, 8), (1.0, 8)] * 2:
        assert (place.get(plan.run(a, b, p=keep, q=q)) == expected).all(), q


def test_integers_that_out_overwrites_are_read_first(place):
    given = operands(8, 8)
    a, b = normal(8, 4), normal(4, 8)
    expected = Plan(epilogue=everything, backend="numpy").run(a, b, **given)[0]
    n = given.pop("n")
    a, b, *arrays = place.put(a, b, *given.values())
    given = dict(zip(given, arrays, strict=True))
    out = given["r"].view(a.dtype)
    place.plan(epilogue=everything).run(a, b, out=out, n=n, **given)
    np.testing.assert_array_equal(place.get(out), expected)


@pytest.mark.parametrize("aliasing_out", [frozenset(), frozenset("p")])
def test_a_gpu_is_given_ids_unrounded_and_other_operands_in_float32(aliasing_out):
    plan = Plan(epilogue=lambda acc, p, bias: (acc + bias) * (p == 7))
    graph = with_operand_types(plan._options.epilogue, ("int64", "int64"))
    options = dataclasses.replace(plan._options, epilogue=graph)
    layouts = dict.fromkeys(("A", "B", "out"), Layout.dense((8, 8), "float32"))
    layouts |= dict.fromkeys(graph.operands, Layout.dense((8,), "int64"))
    problem, traits = analyse(layouts, None, graph), assembly.Traits(aliasing_out=aliasing_out)
    route = choose(problem, options, H100)
    program = assembly.assemble(route, problem, options, H100, layouts, traits)
    given = [x.dtype for x in program.launches[-1].params.base.operands]
    assert given == [dtypes.CODES["int64"], dtypes.CODES["float32"]]
    assert launches(program).count("convert") == 1 + len(aliasing_out)


def test_a_score_adds_masks_as_numpy_does(backend):
    def score(tile):
        return ((tile.row > 0) + (tile.column > 0)) * 2 + (~((tile.row > 1) * 1) & 4)

    _, report = Plan(9, score=score, backend=backend).run_with_report(normal(M, 64), normal(64, N))
    np.testing.assert_array_equal(report.scores, [[4, 6, 6], [6, 6, 6], [6, 6, 6]])


def masked(acc, p):
    return epilogues.where(acc > 0, p, -np.inf)


@pytest.mark.parametrize(
    ("epilogue", "p", "cause"),
    [
        (lambda acc, p: acc * (p & 4), normal(4), "an integer and a float"),
        (lambda acc, p: acc * (p == 1), 2**53 + 1, "p is 9007199254740993, .* int64 array"),
        (
            lambda acc, p: (acc, {"best": epilogues.reduce_argmax((acc > 0) * p, "row")}),
            np.arange(4),
            "best is the argmax of integers",
        ),
        (
            lambda acc, p: (acc, {"ids": epilogues.where(acc > 0, p, 0)}),
            np.full(4, 2**24 + 1),
            "ids holds integers.*multiply them by 1.0",
        ),
        (
            lambda acc, p: (acc, {"last": epilogues.reduce_max((acc > 0) * p, "row")}),
            np.full(4, 2**24 + 1, np.int32),
            "last is the max of integers",
        ),
        (
            lambda acc, p: (acc, {"last": epilogues.reduce_max(masked(acc, p), "row")}),
            np.full(4, 2**24 + 1),
            "last is the max of integers",
        ),
        (
            lambda acc, p: (acc, {"at": epilogues.reduce_argmax(masked(acc, p), "row")}),
            2.0**24 + np.arange(4),
            "at is the argmax of operands that float32 may round",
        ),
        (masked, np.full(4, 2**24 + 1), "the result holds integers"),
        (
            lambda acc, p: (acc, {"flat": epilogues.row(acc) * p + epilogues.column(acc)}),
            2**24,
            "flat holds integers",
        ),
    ],
)
def test_what_would_differ_from_numpy_is_refused(backend, monkeypatch, epilogue, p, cause):
    monkeypatch.setattr(build, "_make", lambda *_: pytest.fail("a kernel was built"))
    out = np.full((4, 4), 7, np.float32)
    with pytest.raises(EpilogueError, match=cause):
        Plan(epilogue=epilogue, backend=backend).run(normal(4, 4), normal(4, 4), out=out, p=p)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("real", "ids"),
    [("float32", np.float32(2**24)), ("float32", np.int8(127)), ("float64", 2**24 + 1)],
)
def test_ids_that_the_arithmetic_holds_reach_an_extra_output(backend, real, ids):
    a, ids = normal(4, 4).astype(real), np.full(4, ids)
    plan = Plan(epilogue=lambda x, p: (x, {"ids": epilogues.where(x > 0, p, 0)}), backend=backend)
    _, outputs = plan.run(a, np.eye(4, dtype=real), p=ids)
    np.testing.assert_array_equal(outputs["ids"], np.where(a > 0, ids, 0))


def weighted(acc, p, q, r, t, keep, n):
    found = conditions(acc, p, q, r, t, keep, n).values()
    return acc * sum(x * 2**i for i, x in enumerate(found))


@pytest.mark.parametrize("way", ["backward", "torch.func", "torch.compile"])
def test_pytorchs_operators_and_their_gradients_agree(way):
    torch, tsr = pytest.importorskip("torch"), pytest.importorskip("tsr_cutlass.torch")
    given, a = operands(24, 24), np.sign(normal(24, 24))
    tensors = {x: torch.from_numpy(y) if x != "n" else y for x, y in given.items()}

    def total(x):
        d = tsr.matmul(x, torch.eye(24), backend="numpy", epilogue=weighted, **tensors)
        return d.sum(), d

    x = torch.from_numpy(a).requires_grad_()
    if way == "torch.func":
        gradient, d = torch.func.grad(total, has_aux=True)(x)
    else:
        call = (
            total
            if way == "backward"
            else torch.compile(total, backend="aot_eager", fullgraph=True)
        )
        loss, d = call(x)
        (gradient,) = torch.autograd.grad(loss, x)
    np.testing.assert_array_equal(d.detach(), weighted(a, **given))
    np.testing.assert_array_equal(gradient.detach(), weighted(a, **given) * a)


@pytest.mark.parametrize(("q", "expected"), [(True, 4), (1, 8), (1.0, 8)])
def test_pytorchs_operators_keep_a_numbers_type(q, expected):
    torch, tsr = pytest.importorskip("torch"), pytest.importorskip("tsr_cutlass.torch")
    x, keep = torch.ones(4, 4), torch.ones(4, dtype=torch.bool)
    assert (tsr.matmul(x, x, backend="numpy", epilogue=scaled, p=keep, q=q) == expected).all()
