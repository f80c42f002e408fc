"""A fused epilogue gives what applying it afterwards would, whichever engine made the tile."""

import epilogue_cases as cases
import ml_dtypes
import numpy as np
import pytest
from epilogue_cases import (
    MIXED,
    OPERATIONS,
    ROUTES,
    K,
    M,
    N,
    assert_layer,
    assert_tiles_close,
    layer,
    layer_operands,
    menu,
    normal,
    routes,
    run,
    unfused,
    which,
)
from scipy.special import expit

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._runtime.jit import build

pytestmark = pytest.mark.usefixtures("scored")


def skip_on_sm80(backend):
    if backend == "sm80":
        pytest.skip("shares this code with sm90, and would cost three more builds")


@routes()
def test_fused_equals_unfused(backend, route):
    operands = layer_operands()
    assert_layer(run(route, backend, layer, **operands), unfused(route, backend), operands)


@routes("fp16", "split", "bf16", "fp32", "fp64", "short")
def test_the_first_parameter_includes_alpha_and_c(backend, route):
    operands, linear = layer_operands(), {"C": normal(M, N, seed=1), "alpha": -0.75, "beta": 0.5}
    result = run(route, backend, layer, **linear, **operands)
    assert_layer(result, unfused(route, backend, **linear), operands)


def test_a_short_path_that_slices_k(gpu_backend, force):
    force(route="direct")
    arrays, route = (normal(45, 8192) / 90, normal(8192, 37)), ROUTES["short"]
    operands = layer_operands(45, 37)
    result = run(route, gpu_backend, layer, arrays=arrays, **operands)
    assert_layer(result, unfused(route, gpu_backend, arrays=arrays), operands)


def test_prepared_weights(backend):
    (a, b), operands = cases.mixed(), layer_operands()
    plan = Plan(**MIXED.settings, epilogue=layer, backend=backend)
    result, report = plan.run_with_report(a, plan.prepare(b), **operands)
    assert set(report.engine.flat) == MIXED.engines
    assert_layer(result, unfused(MIXED, backend), operands)


@routes()
def test_it_is_applied_exactly_once(backend, route):
    d = run(route, backend, menu, y=1000.0, which=which("add"))
    np.testing.assert_array_equal(np.rint((d - unfused(route, backend)) / 1000), 1)


def test_scoring_sees_the_values_before_it(backend):
    """After a large bias the cancelling tile would look accurate."""
    plain = Plan(**MIXED.settings, backend=backend).run_with_report(*cases.mixed())[1]
    plan = Plan(**MIXED.settings, epilogue=menu, backend=backend)
    report = plan.run_with_report(*cases.mixed(), y=1000.0, which=which("add"))[1]
    np.testing.assert_allclose(report.scores, plain.scores, rtol=1e-4, equal_nan=False)
    np.testing.assert_array_equal(report.engine, plain.engine)
    assert report.engine[1, 1] == "split"


def test_every_operation_on_accepted_and_recovered_tiles(backend):
    acc, y = unfused(MIXED, backend), 0.5 + np.abs(normal(M, N))
    for name, (_, reference) in OPERATIONS.items():
        d = run(MIXED, backend, menu, y=y, which=which(name))
        assert_tiles_close(d, reference(acc, y.astype(np.float64)), what=name)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_operation_entry_by_entry(backend, name, dtype):
    """Over all pairs from a wide range, with inf and NaN. With K = 1 the product is exact."""
    sizes = np.r_[np.geomspace(1e-6, 1e6, 25), np.linspace(0.25, 8, 32), np.inf]
    y = np.r_[sizes, -sizes, 0, np.nan].astype(dtype)
    plan = Plan(2e-3, epilogue=menu, backend=backend)
    d = plan.run(y[:, None], np.ones((1, len(y)), dtype), y=y, which=which(name))
    with np.errstate(all="ignore"):
        pairs = np.meshgrid(y.astype(np.float64), y.astype(np.float64), indexing="ij")
        expected = OPERATIONS[name][1](*pairs).astype(dtype)
    rtol, atol = (1e-5, 1e-37) if dtype == np.float32 else (1e-12, 1e-300)
    if name == "gelu" and dtype == np.float32:
        atol = 1e-9  # far down its negative tail, the kernels' fit is not accurate relatively
    assert d.dtype == dtype
    np.testing.assert_allclose(d, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("name", ["sin", "cos", "log1p", "expm1", "sign", "erf"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_function_is_accurate_over_the_whole_range(backend, name, dtype):
    """At every exponent, beside multiples of pi/2, and at the two numbers that are nearest one."""
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp).repeat(4)
    spread = np.ldexp(np.random.default_rng(0).uniform(1, 1.99, exponents.size), exponents)
    nearest = 16367173 * 2.0**72 if dtype == np.float32 else 6381956970095103 * 2.0**797
    sizes = np.r_[spread, np.pi / 2 * np.arange(0, 200_000, 199), nearest, limits.max]
    x = np.r_[sizes, -sizes].astype(dtype)[:, None]
    plan = Plan(2e-3, epilogue=menu, backend=backend)
    d = plan.run(x, np.ones((1, 1), dtype), y=x, which=which(name))
    with np.errstate(all="ignore"):
        expected = OPERATIONS[name][1](*[x.astype(np.float64)] * 2).astype(dtype)
    if name == "cos" and dtype == np.float64 and backend != "numpy":
        expected[abs(x) == nearest] = -4.687165924254627611e-19  # some NumPy builds miss it
    np.testing.assert_allclose(d, expected, rtol=4 * limits.eps, atol=2 * limits.smallest_subnormal)


OPERANDS = {
    "int": lambda: 3,
    "numpy_scalar": lambda: np.float32(0.7),
    "zero_dimensions": lambda: np.array(0.7, np.float32),
    "one_by_one": lambda: normal(1, 1),
    "row": lambda: normal(N),
    "row_matrix": lambda: normal(1, N),
    "column": lambda: normal(M, 1),
    "matrix": lambda: normal(M, N),
    "transposed": lambda: normal(N, M).T,
    "strided": lambda: normal(2 * M, 3 * N)[::2, 1::3],
    "reversed": lambda: normal(M, N)[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(normal(N), (M, N)),
    "float16": lambda: normal(M, N, dtype=np.float16),
    "bfloat16": lambda: normal(N, dtype=ml_dtypes.bfloat16),
    "float64": lambda: normal(M, 1, dtype=np.float64),
    "list": lambda: normal(N).tolist(),
}


@pytest.mark.parametrize("kind", OPERANDS)
@routes("mixed", "short")
def test_kinds_of_operand(backend, route, kind):
    y = OPERANDS[kind]()
    d = run(route, backend, menu, y=y, which=which("multiply"))
    assert d.dtype == np.float32
    assert_tiles_close(d, unfused(route, backend) * np.asarray(y).astype(np.float64))


def test_an_operand_with_a_default_can_be_given(backend):
    operands = layer_operands() | {"leak": normal(M, N, seed=2)}
    assert_layer(run(MIXED, backend, layer, **operands), unfused(MIXED, backend), operands)


@routes("mixed", "short")
def test_operands_broadcast_over_a_batch(backend, route):
    a, b = route.product()
    arrays = np.stack([a, -2 * a])[:, None], np.stack([b, 0.5 * b, -b])
    operands = layer_operands() | {
        "scale": normal(2, 3, 1, 1),
        "bias": normal(3, 1, N),
        "gate": normal(2, 1, M, 1),
        "residual": normal(2, 3, M, N),
        "mean": normal(M, N),
    }
    result = run(route, backend, layer, arrays=arrays, **operands)
    assert_layer(result, unfused(route, backend, arrays=arrays), operands)


@pytest.mark.parametrize(
    ("a", "b", "shape", "tiles", "rows", "columns"),
    [
        ((M, K), (K,), (M,), (3, 1), (M,), ()),
        ((K,), (K, N), (N,), (1, 3), (), (N,)),
        ((K,), (K,), (), (1, 1), (), ()),
        ((2, M, K), (K,), (2, M), (2, 3, 1), (2, M), (2,)),
    ],
)
def test_vectors(backend, a, b, shape, tiles, rows, columns):
    """Operands broadcast to the result as NumPy shapes it, without the vector's axis."""
    arrays = normal(*a) / K**0.5, normal(*b, seed=1)
    operands = {"scale": 1.5, "gate": -0.5, "low": -1.0, "high": 2.0, "mean": -4.0}
    operands |= {"bias": normal(*shape[-1:]), "residual": normal(*shape, seed=2)}
    route = ROUTES["split_alone"]
    d, extras = run(route, backend, layer, arrays=arrays, **operands)
    y, pre = cases.layer_reference(run(route, backend, arrays=arrays), **operands)
    assert [np.shape(x) for x in (d, *extras.values())] == [shape, shape, tiles, rows, columns]
    assert_tiles_close(d, y)
    assert_tiles_close(extras["pre"], pre)
    np.testing.assert_allclose(extras["sum_tile"].sum(), y.sum(), rtol=1e-5)
    np.testing.assert_allclose(extras["sum_column"].sum(), y.sum(), rtol=1e-5)
    np.testing.assert_array_equal(extras["max_row"], d if rows else d.max())


@routes()
def test_in_place_c(backend, route):
    """Recovery needs the C that the first pass's epilogue has written over."""
    c, operands = 1e-3 * normal(M, N, seed=1), layer_operands()
    acc = unfused(route, backend, C=c, alpha=-1.0)
    result = run(route, backend, layer, C=c, alpha=-1.0, out=c, **operands)
    assert result[0] is c
    assert_layer(result, acc, operands)


@routes("mixed", "short")
def test_out_may_be_an_operand(backend, route):
    operands = layer_operands()
    result = run(route, backend, layer, out=operands["residual"], **operands)
    assert_layer(result, unfused(route, backend), layer_operands())


@pytest.mark.parametrize(
    ("name", "operand", "reference"),
    [
        ("bias", "bias", lambda x: x),
        ("bias_relu", "bias", lambda x: np.maximum(x, 0)),
        ("bias_gelu", "bias", cases.gelu),
        ("bias_silu", "bias", lambda x: x * expit(x)),
        ("residual_add", "residual", lambda x: x),
    ],
)
def test_ready_made(name, operand, reference):
    """On a GPU these run inside `menu`."""
    y = normal(N) if operand == "bias" else normal(M, N)
    d = run(MIXED, "numpy", getattr(epilogues, name), **{operand: y})
    assert_tiles_close(d, reference(unfused(MIXED, "numpy") + y))


@routes("mixed", "mixed_fp64", "short")
def test_float16_is_rounded_once_after_the_epilogue(backend, route):
    bias = normal(N)
    d = run(route, backend, epilogues.bias_gelu, out_dtype="float16", bias=bias)
    expected = cases.gelu(unfused(route, backend) + bias)
    assert d.dtype == np.float16
    half_step = np.spacing(np.abs(d)).astype(np.float64) / 2
    assert (np.abs(d - expected) <= half_step + 1e-5 * np.abs(expected)).all()


def test_float16_may_hold_what_the_epilogue_brings_into_range(backend):
    a, b = np.full((M, K), 32, np.float32), np.full((K, N), 32, np.float32)
    for route in ROUTES["fp16"], ROUTES["split_alone"], ROUTES["fp32_alone"]:
        settings = {"arrays": (a, b), "out_dtype": np.float16, "bias": 7 - 1024 * K}
        np.testing.assert_array_equal(run(route, backend, epilogues.bias_gelu, **settings), 7)


@routes("mixed", "mixed_fp64", "short")
def test_abs_max_stays_float32_beside_a_bfloat16_result(backend, route):
    skip_on_sm80(backend)
    d, extras = run(route, backend, epilogues.abs_max, out_dtype="bfloat16")
    acc = unfused(route, backend)
    assert (d.dtype, extras["abs_max"].dtype) == (ml_dtypes.bfloat16, np.float32)
    half_step = 2 ** (np.floor(np.log2(np.abs(acc) + 1e-30)) - 8)
    assert (np.abs(d.astype(np.float64) - acc) <= half_step + 1e-6 * np.abs(acc)).all()
    np.testing.assert_allclose(extras["abs_max"], cases.per_tile(np.maximum, np.abs(acc)), 1e-6)


@pytest.mark.parametrize(
    "route",
    [
        ROUTES["mixed_fp64"]._replace(settings={"tau": 1e-2}),
        ROUTES["fp64"]._replace(settings={"tau": 1e-12}),
        ROUTES["short"]._replace(engines={"fp64"}),
    ],
    ids=["mixed", "fp64", "short"],
)
def test_float64_operands_get_a_float64_epilogue(backend, route):
    skip_on_sm80(backend)
    arrays, operands = route.product(dtype=np.float64), layer_operands(dtype=np.float64)
    operands["scale"] = 1 / 3  # which float32 cannot hold
    d, extras = run(route, backend, layer, arrays=arrays, **operands)
    assert {x.dtype.name for x in (d, *extras.values())} == {"float64"}
    assert_layer((d, extras), unfused(route, backend, arrays=arrays), operands, 1e-12)


@routes()
def test_a_visitor_node(backend, route):
    slope = normal(M, 1) / 300
    d, extras = run(route, backend, cases.placed, slope=slope)
    rows, columns = np.indices((M, N))
    assert_tiles_close(d, unfused(route, backend) + slope * (rows - 2 * columns))
    cases.assert_reductions(extras, d)


@routes("mixed", "short")
def test_a_visitor_node_knows_its_place_in_a_batch(backend, route):
    a, b = route.product()
    arrays = np.stack([a, -a])[:, None], np.stack([b, 2 * b, -b])
    d, _ = run(route, backend, cases.placed, arrays=arrays, slope=2**-8)
    outer, inner, rows, columns = np.indices(d.shape)
    ramp = (rows - 2 * columns + 50 * (3 * outer + inner)) / 2**8
    assert_tiles_close(d, unfused(route, backend, arrays=arrays) + ramp)


def test_a_new_operand_is_neither_traced_nor_built_again(backend, monkeypatch):
    traces = []

    def counted(acc, y, which):
        traces.append(acc)
        return menu(acc, y, which)

    arrays, acc = cases.mixed(), unfused(MIXED, backend)
    plan = Plan(**MIXED.settings, epilogue=counted, backend=backend)
    plan.run(*arrays, y=1.0, which=which("add"))
    monkeypatch.setattr(build, "_make", lambda *_: pytest.fail("a kernel was built"))
    # Repeated calls are replayed as a graph, which must not keep an old scalar.
    for y in 2.0, 2.0, 2.0, 3.0, normal(N), normal(N, seed=1), normal(M, 1), normal(M, N):
        assert_tiles_close(plan.run(*arrays, y=y, which=which("add")), acc + y)
    assert len(traces) == 1
