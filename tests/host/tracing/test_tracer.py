"""Tracing an epilogue or a score: what is taken, what is refused, and what gets compiled."""

import dataclasses
import functools
import math
import operator
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from epilogue_cases import ramp
from planning import H100, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm.backends.inspection import describe
from tsr_cutlass._gemm.builds import Epilogue
from tsr_cutlass._gemm.finish import finish
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._gemm.recovery import split
from tsr_cutlass._gemm.scoring import score
from tsr_cutlass._runtime.jit import build
from tsr_cutlass._runtime.target import Target
from tsr_cutlass.epilogues._reductions import REDUCTIONS
from tsr_cutlass.errors import BuildError, EpilogueError

X = np.linspace(0.25, 3, 12, dtype=np.float32).reshape(3, 4)
EYE = np.eye(4, dtype=np.float32)
NODE = epilogues.visitor("Node", "struct Node;", lambda x: x)


@pytest.fixture
def no_builds(monkeypatch):
    monkeypatch.setattr(build, "name_of", lambda *_: pytest.fail("a kernel was asked for"))


def row_sum(x):
    return epilogues.reduce_sum(x, per="row")


@pytest.mark.parametrize(
    ("epilogue", "cause"),
    [
        (lambda x: x if x else -x, "Python branch"),
        (lambda x: x if x > 0 else -x, "Python branch"),
        (lambda x: x * (0 < x < 1), "chained comparison"),
        (lambda x: (x > 0) and (x < 1), "join masks with & and |"),
        (lambda x: x > 0 & x, "put each comparison in parentheses"),
        (lambda x: ~x, "takes only masks"),
        (lambda x: ~x[..., ::2], "takes only masks"),
        (lambda x: ~epilogues.where(x > 0, x > 1, 2.0), "takes only masks"),
        (lambda x: max(x, 0), "use epilogues.minimum, maximum"),
        (lambda x: x % 2, "operator %"),
        (lambda x: 2 // x, "operator //"),
        (lambda x: x @ x, "operator @"),
        (lambda x: x & 1, "bit operator"),
        (lambda x: 1 << x, "bit shift"),
        (lambda x: divmod(x, 2), "divmod"),
        (lambda x: x[0], "indexing"),
        (lambda x: x[:, ::2], "is [..., 0::2] and [..., 1::2]"),
        (lambda x: x[..., ::3], "indexing"),
        (lambda x: x[..., 2::2], "indexing"),
        (lambda x: x[..., :4:2], "indexing"),
        (lambda x: x[..., x > 0], "indexing"),
        (lambda x: x[..., ::2][..., ::2], "paired only once"),
        (lambda x: x[..., ::2] * x, "multiply was given a value with all N columns"),
        (lambda x: NODE(x[..., ::2]), "Node sees whole rows"),
        (lambda x: (None, {}), "returned None"),
        (lambda x: (x, {"a": epilogues.reduce_argmin(x, "tile")}), "reduce_argmin, not 'tile'"),
        (lambda x: epilogues.where(x > row_sum(x), x, 0), "only be an extra output"),
        (lambda x: epilogues.where(row_sum(x) == 0, 0, x), "only be an extra output"),
        (lambda x: x * (row_sum(x) != row_sum(-x)), "only be an extra output"),
        (lambda x: x * np.where(row_sum(x), 1, 0), "only be an extra output"),
        (lambda x: (x, {"a": epilogues.reduce_argmax(x, "row") // 2}), "only be an extra output"),
        (lambda x: round(x), "rounding"),
        (lambda x: math.sin(x), "math.sin"),
        (lambda x: np.tan(x), "numpy.tan"),
        (lambda x: scipy.special.erfc(x), "the ufunc erfc"),
        (lambda x: np.where(x), "numpy.where"),
        (lambda x: np.asarray(x), "conversion to an array"),
        (lambda x: x.sum(), "attribute .sum"),
        (lambda x: x.argmin(1), 'return epilogues.reduce_argmin(x, per="row")'),
        (lambda x: np.max(x, axis=1), "return epilogues.reduce_max("),
        (lambda x: np.add.reduce(x), "numpy.add.reduce is not supported"),
        (lambda x: np.tril(x), "compare epilogues.row(x)"),
        (lambda x: x / x.shape[-1], "pass a size as an operand"),
        (lambda x: operator.setitem(x, x < 0, 0), "assignment to entries"),
        (lambda x: {"a": row_sum(x)}, "to store no result, return None, {"),
        (lambda x: (x, {"a": epilogues.logsumexp(x)}), "use the reduce_ functions"),
        (lambda x: x + X, "ndarray: make it a parameter"),
        (lambda x: X * x, "ndarray: make it a parameter"),
        (lambda x: x * 1j, "not complex"),
        (lambda x: None, "returned None"),
        (lambda x: [x, x], "not list"),
        (lambda x: (x, x), 'value, {"name": extra output}'),
        (lambda x: (x, {"a": "text"}), "not str"),
        (row_sum, "only be an extra output"),
        (lambda x: x / row_sum(x), "only be an extra output"),
        (lambda x: (x, {"a": row_sum(x) / 4}), "only be an extra output"),
        (lambda x: (x, {"a": 1 / row_sum(x)}), "only be an extra output"),
        (lambda x: (x, {"a": row_sum(x) ** 0.5}), "only be an extra output"),
        (lambda x: (x, {"a": np.sqrt(row_sum(x))}), "only be an extra output"),
        (lambda x: (x, {"a": epilogues.sqrt(row_sum(x))}), "only be an extra output"),
        (lambda x: (x, {"a": epilogues.reduce_max(x, "rows")}), "not 'rows'"),
        (lambda: 1, "needs a positional parameter"),
        (lambda *, x: x, "needs a positional parameter"),
        (lambda x, alpha: x * alpha, "parameter alpha"),
        (lambda x, C: x + C, "parameter C"),
        (lambda x, self: x + self, "parameter self"),
        (lambda x, a, b, c, d, e, f, g, h, i: x, "9 operands; the limit is 8"),
        (lambda x: (x, dict.fromkeys("abcde", x)), "5 extra outputs; the limit is 4"),
        ("relu", "not 'relu'"),
    ],
)
def test_a_bad_epilogue(no_builds, epilogue, cause):
    with pytest.raises(EpilogueError, match=re.escape(cause)):
        Plan(2e-3, epilogue=epilogue)


def test_a_value_from_another_trace():
    kept = []
    Plan(2e-3, epilogue=lambda x, y: kept.append(y) or x)
    with pytest.raises(EpilogueError, match="kept from an earlier call"):
        Plan(2e-3, epilogue=lambda x: x + kept[0])


def test_a_pytorch_function_is_named():
    torch = pytest.importorskip("torch")
    with pytest.raises(EpilogueError, match=r"torch's sin .* use epilogues\.sin"):
        Plan(2e-3, epilogue=lambda x: torch.sin(x))
    with pytest.raises(EpilogueError, match=r"torch's gelu .* use epilogues\.gelu"):
        Plan(2e-3, epilogue=lambda x: torch.nn.functional.gelu(x))


@pytest.mark.parametrize(
    ("score", "cause"),
    [
        (lambda tile: tile.size, "no statistic size; it has norm, a_norm"),
        (lambda tile: tile.error > tile.norm, "comparison"),
        (lambda tile: NODE(tile.norm), "cannot use a visitor node"),
        (lambda tile: epilogues.row(tile.norm), "its place is tile.row"),
        (lambda tile: row_sum(tile.norm), "only be an extra output"),
        (lambda tile: None, "not NoneType"),
    ],
)
def test_a_bad_score(no_builds, score, cause):
    with pytest.raises(EpilogueError, match=re.escape(cause)):
        Plan(1, score=score)


@pytest.mark.parametrize("make", [epilogues.operation, epilogues.visitor])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("my op", "my op", abs), "not 'my op'"),
        (("twice", "__device__ float other(float);", abs), "defines twice"),
        (("twice", Path("twice.cuh"), abs), "must be C++ text"),
        (("twice", "__device__ float twice(float);", None), "twin of twice"),
    ],
)
def test_a_bad_definition(make, arguments, cause):
    with pytest.raises(EpilogueError, match=re.escape(cause)):
        make(*arguments)


@pytest.mark.parametrize(
    ("operands", "cause"),
    [
        ({}, "operand bias is missing"),
        ({"bias": None}, "operand bias is missing"),
        ({"bias": 1, "gain": 2}, "unexpected operand gain: the plan's epilogue takes bias"),
        ({"bias": X[:, 0]}, "bias has shape (3,), which does not broadcast to the result's (3, 4)"),
        ({"bias": np.stack([X, X])}, "bias has shape (2, 3, 4)"),
        ({"bias": X * 1j}, "bias is complex"),
        ({"bias": np.arange(4, dtype=np.uint64)}, "bias has dtype uint64"),
    ],
)
def test_bad_operands_change_nothing(no_builds, backend, operands, cause):
    out = np.full_like(X, 7)
    with pytest.raises(TypeError, match=re.escape(cause)):
        Plan(2e-3, epilogue=epilogues.bias, backend=backend).run(X, EYE, out=out, **operands)
    assert (out == 7).all()


def test_what_a_plan_cannot_do(no_builds, backend):
    with pytest.raises(EpilogueError, match=r"unexpected operand bias.*takes none"):
        Plan(2e-3, backend=backend).run(X, EYE, bias=1)
    with pytest.raises(EpilogueError, match="operands are complex"):
        Plan(2e-3, epilogue=epilogues.relu, backend=backend).run(X * 1j, EYE)
    with pytest.raises(ValueError, match=r"out_dtype must be one of .* not 'int8'"):
        Plan(2e-3, out_dtype=np.int8, backend=backend)
    with pytest.raises(ValueError, match="atol belongs to"):
        Plan(1, atol=1, score=lambda tile: tile.norm, backend=backend)
    with pytest.raises(ValueError, match=r"arch must be .* not 'hopper'"):
        Plan(2e-3, backend=backend).inspect("hopper")


@dataclasses.dataclass  # which makes it unhashable
class Scale:
    factor: float

    def __call__(self, acc):
        return acc * self.factor

    def shifted(self, acc, shift):
        return self(acc) + shift


def times(factor):
    return lambda acc: acc * factor


def decorated(function):
    @functools.wraps(function)
    def negated(*args, **kwargs):
        return -function(*args, **kwargs)

    return negated


def horner(acc, /, first, *rest, mode="double", flip=False, last=2, **others):
    """A docstring, a loop, branches on plain Python, and every kind of parameter."""
    total = first
    for coefficient in 3, last:
        total = total * acc + coefficient
    total = 2 * total if mode == "double" else total
    return -total if flip else total


@pytest.mark.parametrize(
    ("epilogue", "operands", "expected"),
    [
        (lambda x: 1 - 2 / (3 + x) + 2**x * +abs(-x), {}, 1 - 2 / (3 + X) + 2**X * X),
        (lambda x: np.float32(2) * np.maximum(np.log(x), np.array(0)), {}, 2 * np.log(X).clip(0)),
        (lambda x: epilogues.clamp(x, high=2) * epilogues.sqrt(4.0), {}, 2 * X.clip(max=2)),
        (lambda x: 5, {}, np.full_like(X, 5)),
        (lambda x, y: y, {"y": X[0]}, X[[0, 0, 0]]),
        (times(3), {}, 3 * X),
        (eval("lambda x, y: x - y"), {"y": 1}, X - 1),  # has no source, as at a prompt
        (Scale(3), {}, 3 * X),
        (Scale(3).shifted, {"shift": 1}, 3 * X + 1),
        (decorated(epilogues.bias), {"bias": 1}, -X - 1),
        (functools.partial(epilogues.clamp, low=1, high=2), {}, X.clip(1, 2)),
        (functools.partial(epilogues.clamp, low=1), {"high": 1.5}, X.clip(1, 1.5)),
        (horner, {"first": 4}, 2 * (4 * X**2 + 3 * X + 2)),
        (horner, {"first": 4, "last": 0}, 2 * (4 * X**2 + 3 * X)),
        (epilogues.operation("f", "f", Scale(3)), {}, 3 * X),
        (operator.neg, {}, -X),
        (abs, {}, X),
        (np.tanh, {}, np.tanh(X)),
    ],
)
def test_any_callable_works(epilogue, operands, expected):
    plan = Plan(2e-3, epilogue=epilogue, backend="numpy")
    np.testing.assert_allclose(plan.run(X, EYE, **operands), expected, rtol=1e-6, strict=True)
    assert "tsr::Store<>" in dict(fused(plan)[0].files)["recipe.json"]


@pytest.mark.parametrize(
    "ufunc",
    [np.sin, np.cos, np.log1p, np.expm1, np.square, np.sign, scipy.special.erf],
    ids=lambda ufunc: ufunc.__name__,
)
def test_a_function_under_either_name(ufunc):
    plans = [Plan(epilogue=x, backend="numpy") for x in (ufunc, getattr(epilogues, ufunc.__name__))]
    for plan in plans:
        np.testing.assert_array_equal(plan.run(X - 1, EYE), ufunc(X - 1))
    assert keys(fused(plans[0])) == keys(fused(plans[1]))


@pytest.mark.parametrize("y", [np.array([1e-60, -1e-60, 0, np.nan]), np.array([2**62, -1, 0, 5])])
def test_a_sign_is_taken_before_its_operand_is_rounded(y):
    plan = Plan(epilogue=lambda x, y: np.sign(y), backend="numpy")
    np.testing.assert_array_equal(plan.run(X, EYE, y=y)[0], np.sign(y))


def test_a_closure_is_read_when_the_plan_is_made():
    scale = Scale(3)
    plan = Plan(2e-3, epilogue=scale, backend="numpy")
    scale.factor = 4
    np.testing.assert_array_equal(plan.run(X, EYE), 3 * X)
    np.testing.assert_array_equal(Plan(2e-3, epilogue=scale, backend="numpy").run(X, EYE), 4 * X)


def fused(plan, real="float32"):
    """The builds that hold the plan's epilogue."""
    target, epilogue = Target.of(90, "auto"), Epilogue.of(plan._options, real)
    widest = first_pass.shipped(target, first_pass.needs_narrow(epilogue))[0]
    first = first_pass.kernel(target, epilogue, widest)
    others = split.kernel(target, epilogue), finish.kernel(target, epilogue)
    return [kernel.build for kernel in (first, *others)]


def keys(builds):
    return [build._key(x, "compiler") for x in builds]


def custom(body, make=epilogues.operation):
    return make("f", f"__device__ float f(float x) {{ return {body}; }}", abs)


def test_different_epilogues_never_share_a_cache_key():
    reductions = [
        lambda x, name=name, per=per: (x, {"a": getattr(epilogues, f"reduce_{name}")(x, per)})
        for name in REDUCTIONS
        for per in ("row", "column", "tile")[: 2 if name.startswith("arg") else 3]
    ]
    functions = [
        None,
        times(1),
        epilogues.row,
        epilogues.column,
        lambda x: x[..., 0::2],
        lambda x: x[..., 1::2],
        lambda x: (None, {"a": x}),
        *reductions,
        lambda x: (x, {"a": x}),
        lambda x: (x, {"a": -x}),
        lambda x: (-x, {"a": x}),
        lambda x: x * x,
        lambda x, y: x * y,  # operand 1 is not the constant 1
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y, z: x * y + z,
        lambda x, y, z: x * z + y,
        epilogues.bias_relu,
        epilogues.bias_gelu,
        epilogues.exp,
        epilogues.operation("exp", "__device__ float exp(float x) { return x; }", abs),
        custom("x"),
        custom("-x"),
        custom("x", epilogues.visitor),
        lambda x: custom("x + 1")(custom("x * 2")(x)),
        lambda x: custom("x * 2")(custom("x + 1")(x)),
    ]
    builds = [x for function in functions for x in fused(Plan(2e-3, epilogue=function))]
    builds += fused(Plan(2e-3, out_dtype="float16")) + fused(Plan(2e-3, out_dtype="bfloat16"))
    builds += fused(Plan(2e-3), "float64") + fused(Plan(2e-3, out_dtype="float32"), "float64")
    assert len(set(keys(builds))) == len(builds)


@pytest.mark.parametrize("real", ["float32", "float64"])
def test_constants_are_in_the_argument_and_not_in_the_key(real):
    factors = 1, 2, -2, 0.0, -0.0, 0.1, math.nextafter(0.1, 1), math.inf, math.nan
    plans = [Plan(2e-3, epilogue=times(factor)) for factor in factors]
    assert len({tuple(keys(fused(plan, real))) for plan in plans}) == 1
    for plan, factor in zip(plans, factors, strict=True):
        call = planned(plan, H100, 8, 8, 8, dtype=real).program.launches[-1].params.base
        assert np.array(call.constants, np.uint32).tobytes() == np.array(factor, real).tobytes()


@pytest.mark.parametrize(("real", "room"), [("float32", 64), ("float64", 32)])
def test_constants_that_the_argument_has_no_room_for_are_in_the_key(real, room):
    def key(changed):
        terms = [float(i == changed) for i in range(room + 1)]
        return keys(fused(Plan(2e-3, epilogue=lambda x: functools.reduce(np.add, terms, x)), real))

    assert key(0) == key(room - 1) != key(room)


def test_different_scores_never_share_a_cache_key():
    def scaled(factor):
        return lambda tile: tile.error * factor

    scores = ["error", "instability", *map(scaled, (0.0, -0.0, 1, 0.1, math.nextafter(0.1, 1)))]
    scores += [operator.attrgetter(name) for name in epilogues.TileStats._fields]
    scores += [lambda tile, body=body: custom(body)(tile.norm) for body in ("x", "-x")]
    target = Target.of(90, "auto")
    builds = [score.kernel(target, Plan(1, score=x)._options.score).build for x in scores]
    assert len(set(keys(builds))) == len(scores)


def test_names_defaults_and_tolerances_are_not_in_the_key():
    def same(product, offset=3.0):
        return epilogues.gelu(product + offset)

    plans = (
        Plan(2e-3, epilogue=epilogues.bias_gelu),
        Plan(1e-5, atol=1, recovery="fp32", epilogue=same),
    )
    assert keys(fused(plans[0])) == keys(fused(plans[1]))


def with_a_visitor_and_a_reduction(acc, slope):
    x = epilogues.gelu(ramp(acc, slope))
    return x, {"index": epilogues.reduce_argmin(x, "row")}


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "epilogue",
    [with_a_visitor_and_a_reduction, pytest.param(epilogues.bias_gelu, marks=pytest.mark.release)],
)
def test_inspect_needs_no_gpu(monkeypatch, epilogue):
    monkeypatch.setattr("tsr_cutlass._runtime.driver.device_count", lambda: 0)
    monkeypatch.setattr("tsr_cutlass._runtime.driver.gpu", lambda _: pytest.fail("it took a GPU"))
    kernels = Plan(2e-3, epilogue=epilogue).inspect()
    assert list(kernels) == ["first_pass", "score", "split", "finish"]
    for name, kernel in kernels.items():
        assert f"'{name}' for 'sm_90a'" in kernel.ptxas
        assert f"Used {kernel.registers} registers" in kernel.ptxas
        assert kernel.spill_bytes == 0
        for text in "tsr::operations::gelu", "Sm90TopologicalVisitor":
            assert (text in kernel.source) == (name != "score")


@pytest.mark.nvcc
@pytest.mark.release
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_a_sine_needs_no_stack(real):
    plan = Plan(2e-3, epilogue=lambda x, bias: epilogues.sin(30 * (x + bias)))
    for folder in build.ensure(fused(plan, real)).values():
        assert set(re.findall(r"(\d+) bytes stack frame", describe(folder).ptxas)) == {"0"}


@pytest.mark.nvcc
def test_an_operation_may_call_cutlasss_activations_with_no_include():
    source = (
        "__device__ float silu(float x) { return cutlass::epilogue::thread::SiLu<float>()(x); }"
    )
    plan = Plan(2e-3, epilogue=epilogues.operation("silu", source, abs))
    (folder,) = build.ensure(fused(plan)[-1:]).values()
    assert (folder / "kernel.cubin").stat().st_size


@pytest.mark.nvcc
def test_a_cpp_error_shows_the_users_line_first():
    source = "#include <cmath>\n\n__device__ float broken(float x) {\n  return x + typo;\n}"
    plan = Plan(2e-3, epilogue=epilogues.operation("broken", source, abs))
    with pytest.raises(BuildError) as caught:
        build.ensure(fused(plan)[-1:])  # the quickest of the three that fail
    first, line, *_, last = str(caught.value).splitlines()
    assert re.search(r'broken\.cuh\(4\): error: identifier "typo"', first)
    assert line.strip() == "return x + typo;"
    assert "typo" in Path(last.partition("The full log is ")[2]).read_text()
