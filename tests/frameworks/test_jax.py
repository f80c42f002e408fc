"""tsr_cutlass.jax under each transformation, on the CPU and on a GPU."""

import functools
import re
import warnings

import numpy as np
import pytest
from helpers import NARROW, Reference, fp16_plan, normal, operands, partly_cancelling, wide_range
from hypothesis import given, settings
from hypothesis import strategies as st

import tsr_cutlass

jax = pytest.importorskip("jax")
tsr = pytest.importorskip("tsr_cutlass.jax")
jnp, jet = jax.numpy, pytest.importorskip("jax.experimental.jet").jet

exactly = functools.partial(tsr.matmul, tau=0)
in_fp16 = functools.partial(tsr.matmul, tau=2e-3)
theirs = functools.partial(jnp.matmul, precision="float32")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    if request.param not in ("cpu", jax.default_backend()):
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture
def library(platform, scored):
    """`Plan.run` on the backend that JAX will use. Small products are scored, so tau counts."""
    jax.clear_caches()  # a compiled function keeps its plan
    backend = "numpy" if platform == "cpu" else "auto"
    yield lambda a, b, **settings: fp16_plan(backend=backend, **settings).run_with_report(a, b)
    jax.clear_caches()


def draw(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [normal(rng, shape, dtype) for shape in shapes]


def assert_same(ours, expected, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, complex), np.asarray(y, complex)
        assert np.linalg.norm((x - y).ravel()) <= tolerance * np.linalg.norm(y.ravel())


def compiled_text(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text()


@pytest.mark.parametrize("inputs", [partly_cancelling, wide_range])
@pytest.mark.parametrize(
    "chosen", [{}, {"tau": 0}, {"atol": 1.0}, {"tau": 1e-7, "recovery": "fp64"}], ids=str
)
def test_it_gives_the_librarys_bits(library, inputs, chosen):
    (a, b), chosen = inputs(), {"tau": 2e-3} | chosen
    expected, report = library(a, b, **chosen)
    product = functools.partial(tsr.matmul, **chosen)
    with warnings.catch_warnings(action="error"):  # such as of the missing GPU
        for d in product(a, b), jax.jit(product)(a, b):
            assert isinstance(d, jax.Array) and np.array_equal(d, expected)
    Reference(a, b).check(expected, report, chosen["tau"], chosen.get("atol", 0.0))


@pytest.mark.parametrize("scale", [1e37, 1e-30])
def test_the_ends_of_the_range_survive_xlas_threads(library, scale):
    a, b = partly_cancelling()
    a, b = a * np.float32(scale), b * np.float32(1e-3)
    a[5, 7], a[150, 3] = np.inf, np.nan
    np.testing.assert_array_equal(jax.jit(tsr.matmul)(a, b), library(a, b)[0])


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 4)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((2, 1, 3, 5), (6, 5, 4)),
        ((1, 1, 1), (1, 1, 4)),
        ((3, 0), (0, 4)),
        ((0, 3, 5), (1, 5, 4)),
    ],
    ids=str,
)
def test_shapes_and_their_gradients_follow_numpy(platform, shapes):
    def with_gradients(product, a, b):
        d, pull = jax.vjp(product, a, b)
        return d, pull(jnp.cos(d))

    ours, expected = (
        jax.jit(functools.partial(with_gradients, x))(*draw(*shapes)) for x in (exactly, theirs)
    )
    assert_same(ours, expected)


@st.composite
def dot_generals(draw):
    counts = {kind: draw(st.integers(0, 2)) for kind in ("batch", "summed", "a", "b")}
    names = {kind: [(kind, i) for i in range(n)] for kind, n in counts.items()}
    sizes = {x: draw(st.sampled_from([2, 3, 1])) for group in names.values() for x in group}
    a, b = (draw(st.permutations(names["batch"] + names["summed"] + names[x])) for x in "ab")
    numbers = tuple(
        tuple(tuple(map(side.index, names[kind])) for side in (a, b))
        for kind in ("summed", "batch")
    )
    return [tuple(sizes[x] for x in side) for side in (a, b)], numbers


@settings(max_examples=25)
@given(dot_generals())
def test_dot_general_and_its_derivatives_follow_lax(platform, case):
    shapes, numbers = case

    def everything(dot, a, b):
        product = functools.partial(dot, dimension_numbers=numbers, precision="float32")
        d, pull = jax.vjp(product, a, b)
        return d, pull(d + 1), jax.jvp(product, (a, b), (a * a, b * b))[1]

    arrays = [abs(x) for x in draw(*shapes)]
    dots = functools.partial(tsr.dot_general, tau=0), jax.lax.dot_general
    quick = {"xla_backend_optimization_level": 0}  # LLVM would take most of the time
    both = jax.jit(lambda a, b: [everything(dot, a, b) for dot in dots], compiler_options=quick)
    assert_same(*both(*arrays))


@pytest.mark.parametrize("numbers", [((2, 1), (0, 0)), [[[2], np.array([1])], [[], range(0)]]])
def test_dimension_numbers_in_any_form_that_lax_takes(platform, numbers):
    a, b = draw((2, 3, 5), (2, 5, 4))
    assert_same(
        tsr.dot_general(a, b, numbers, tau=0), jax.lax.dot_general(a, b, numbers, "float32")
    )


@pytest.mark.parametrize("dtype", [*NARROW, "float64", "complex64", "complex128"])
def test_types(platform, dtype):
    a, b = operands(20, 30, 40, dtype)
    with jax.enable_x64(dtype in ("float64", "complex128")):
        Reference(a, b).check(np.asarray(jax.jit(exactly)(a, b)), tau=2e-7)


@pytest.mark.parametrize("types", [("bfloat16", "float32"), ("float32", "complex64")], ids=str)
def test_gradients_have_their_operands_types(platform, types):
    (a,), (b,) = draw((3, 5), dtype=types[0]), draw((5, 4), dtype=types[1])
    ours, expected = (
        jax.jit(jax.grad(lambda a, b, f=f: abs(f(a, b) + 1).sum(), (0, 1)))(a, b)
        for f in (exactly, theirs)
    )
    assert_same(ours, expected, 1e-2 if "bfloat16" in types else 2e-5)


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("bfloat16", None), ("bfloat16", "float32"), ("int32", None), ("int8", "int32")],
)
def test_dot_general_gives_the_type_that_lax_gives(platform, dtype, preferred):
    a, b = (np.rint(5 * x).astype(jnp.dtype(dtype)) for x in draw((4, 8), (8, 4)))
    call = a, b, (((1,), (0,)), ((), ())), None, preferred
    assert_same(tsr.dot_general(*call), jax.lax.dot_general(*call), 0)


def test_derivatives_keep_tau_and_drop_atol(library):
    a, b = partly_cancelling()
    loosely = functools.partial(in_fp16, atol=1e3)
    expected, report = library(a, b)
    assert report.recovered.sum() == 1 and not np.array_equal(loosely(a, b), expected)
    assert np.array_equal(jax.jvp(lambda x: loosely(x, b), (a,), (a,))[1], expected)
    _, pull = jax.vjp(lambda x: loosely(x, b.T), expected)
    Reference(a, b).check(np.asarray(pull(a)[0]))
    _, pull = jax.vjp(lambda x: loosely(a.T, x), expected)
    Reference(a, b).check(np.asarray(pull(b)[0]))


ROWS_BY_COLUMNS = ((1,), (0,)), ((), ())
Precision, Preset = jax.lax.Precision, jax.lax.DotAlgorithmPreset


def relative_error(d, a, b):
    exact = a.astype(np.float64) @ b
    return np.linalg.norm(np.asarray(d) - exact) / np.linalg.norm(exact)


def test_the_default_is_as_accurate_as_fp32(library):
    a, b = operands()
    for d in tsr.matmul(a, b), tsr.dot_general(a, b, ROWS_BY_COLUMNS):
        assert relative_error(d, a, b) < 1e-6


@pytest.mark.parametrize(
    ("precision", "tau"),
    [
        *((x, 2e-3) for x in (None, "default", "bfloat16", Precision.HIGH, Preset.DEFAULT)),
        *((x, 0) for x in ("highest", "float32", Precision.HIGHEST, ("default", "highest"))),
        ((Precision.HIGHEST, Precision.DEFAULT), 0),
        *((x, 0) for x in ("F32_F32_F32", Preset.F32_F32_F32, Preset.BF16_BF16_F32_X6)),
        (jax.lax.DotAlgorithm(np.float32, np.float32, np.float32), 0),
    ],
    ids=str,
)
def test_a_precision_is_honoured_by_the_product_and_its_gradient(library, precision, tau):
    a, b = operands()
    d, pull = jax.vjp(
        lambda x: tsr.dot_general(x, b, ROWS_BY_COLUMNS, precision, tau=2e-3, atol=1e-9), a
    )
    for error in relative_error(d, a, b), relative_error(pull(d)[0], np.asarray(d), b.T):
        assert 1e-4 < error < tau if tau else error < 1e-6


def test_an_algorithm_in_float64_sums_in_float64(library):
    a, b = operands()
    d = tsr.dot_general(a, b, ROWS_BY_COLUMNS, Preset.F64_F64_F64, tau=2e-3)
    np.testing.assert_allclose(d, a.astype(np.float64) @ b, rtol=2**-23.9)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="Precision argument must be"):
        tsr.dot_general(*operands(), ROWS_BY_COLUMNS, "hihgest")


def test_sums_outside_one_product_are_scored_too(library):
    """Each term alone would be accepted, with an error larger than their sum."""
    a, b = operands(128, 128, 64)
    near = b * (1 + 1e-4 * draw(b.shape)[0])
    whole = Reference(np.hstack([a, a]), np.vstack([b, -near]))
    whole.check(np.asarray(jax.jvp(in_fp16, (a, b), (a, -near))[1]))
    whole.check(np.asarray(jet(in_fp16, (a, b), ([a], [-near]))[1][0]))
    _, pull = jax.vjp(lambda x: in_fp16(x, np.stack([b.T, -near.T])), a @ b)
    whole.check(np.asarray(pull(np.stack([a, a]))[0]))


def scanned(f):
    return lambda a, b: jax.lax.scan(lambda x, _: (x + f(a * x, b), None), 1.0, length=3)[0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacfwd(f, (0, 1)),
        lambda f: jax.hessian(f, (0, 1)),
        lambda f: jax.jacrev(jax.jacrev(f, 1)),
        lambda f: jax.jacrev(jax.jacfwd(jax.grad(f), (0, 1)), (0, 1)),
        lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
        lambda f: jax.grad(scanned(f), (0, 1)),
        lambda f: lambda a, b: jax.linearize(f, a, b)[1](a, b),
    ],
    ids=["jacfwd", "hessian", "reverse twice", "third order", "checkpoint", "scan", "linearize"],
)
def test_transformations_compose(platform, transform):
    ours, expected = (
        jax.jit(transform(lambda a, b, f=f: jnp.sin(f(a, b) / 4).sum()))(*draw((2, 3), (3, 2)))
        for f in (exactly, theirs)
    )
    assert_same(ours, expected)


def test_jet(platform):
    def expansion(f, a, b, *terms):
        return jet(lambda x, y: jnp.sin(f(f(x, y), b.T) / 4), (a, b), (terms[::2], terms[1::2]))

    arrays = draw(*[(2, 3), (3, 4)] * 4)
    assert_same(*(jax.jit(functools.partial(expansion, f))(*arrays) for f in (exactly, theirs)))


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (2, None), (None, 2), (1, 2), (0, 0)])
def test_vmap_makes_one_product(platform, dims):
    shapes = [[3, 5], [5, 4]]
    for shape, dim in zip(shapes, dims, strict=True):
        shape[dim or 0 : dim or 0] = [] if dim is None else [6]
    a, b = draw(*shapes)
    assert_same(jax.vmap(exactly, dims)(a, b), jax.vmap(theirs, dims)(a, b))
    text = jax.jit(jax.vmap(exactly, dims)).lower(a, b).as_text()
    assert text.count("custom_call") == 1 and "while" not in text


def test_transposes_and_gradients_copy_nothing(platform):
    x, w, g = draw((6, 40, 50), (60, 50), (6, 40, 60))
    cases = [
        (lambda x, w: exactly(x, w.T), (x, w), theirs(x, w.T)),
        (lambda w: exactly(w.T, w), (w,), theirs(w.T, w)),
        (
            lambda x, w, g: jax.vjp(exactly, x, w)[1](g),
            (x, w.T, g),
            jax.vjp(theirs, x, w.T)[1](g),
        ),
    ]
    for function, arguments, expected in cases:
        assert_same(jax.jit(function)(*arguments), expected)
        assert not re.search(r" (transpose|copy|fusion)\(", compiled_text(function, *arguments))


def test_debugging_modes(platform):
    a, b = draw((3, 5), (5, 4))
    with jax.disable_jit():
        assert_same(exactly(a, b), a @ b)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="tsr_cutlass_product"):
        exactly(np.full_like(a, np.inf), b * 0)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_strict_promotion_allows_operands_of_one_type(platform, dtype):
    a, b = draw((3, 5), (5, 4), dtype=dtype)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        assert_same(exactly(a, b), a @ b)


def test_flax_layers_take_dot_general(library):
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    a, b = partly_cancelling()
    weights = {"params": {"kernel": b}}
    for tau in 0, 2e-3:
        chosen = {"use_bias": False, "dot_general": functools.partial(tsr.dot_general, tau=tau)}
        layer = nnx.Linear(*b.shape, rngs=nnx.Rngs(0), **chosen)
        layer.kernel[...] = jnp.asarray(b)
        for d in layer(a), jax.jit(linen.Dense(b.shape[1], **chosen).apply)(weights, a):
            assert np.array_equal(d, library(a, b, tau=tau)[0])


def test_bad_input(platform):
    a, b = draw((3, 5), (5, 4))
    for arguments, chosen, error, message in [
        ((a, a), {}, ValueError, "B has 3 rows but A has 5 columns"),
        ((a, 2.0), {}, ValueError, "B is a scalar"),
        ((np.stack([a] * 2), np.stack([b] * 3)), {}, ValueError, "do not broadcast"),
        ((a.astype("int32"), b), {}, TypeError, "A has dtype int32"),
        ((a.tolist(), b), {}, TypeError, "A must be a JAX or NumPy array, not list"),
        ((a, b, -1), {}, ValueError, "tau must be zero or positive"),
        ((a, b), {"recovery": "no"}, ValueError, "recovery must be one of"),
        (
            (a, b),
            {"backend": "sm80" if platform == "cpu" else "numpy"},
            ValueError,
            "compiling for",
        ),
    ]:
        with pytest.raises(error, match=message):
            tsr.matmul(*arguments, **chosen)
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(tsr.matmul)(a, b, 1e-3)
    with pytest.raises(TypeError, match="contracting dimensions"):
        tsr.dot_general(a, b, (((0,), (0,)), ((), ())))
    with pytest.raises(TypeError, match=r"use tsr_cutlass\.jax\.matmul"):
        jax.jit(tsr_cutlass.matmul)(a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
def test_a_call_neither_waits_nor_allocates(platform, monkeypatch):
    from tsr_cutlass._runtime import driver, memory

    def refuse(*_):
        raise AssertionError("it waited or allocated")

    a = jnp.asarray(draw((4096, 4096))[0] / 64)
    chain = jax.jit(lambda a: functools.reduce(exactly, [a] * 24)).lower(a).compile()
    first = chain(a).block_until_ready()
    monkeypatch.setattr(driver, "synchronize", refuse)
    monkeypatch.setattr(memory.Memory, "__init__", refuse)
    second = chain(a)
    assert not second.is_ready() and np.array_equal(first, second)
    assert_same(first, functools.reduce(theirs, [a] * 24))


@pytest.mark.gpu
@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
@pytest.mark.parametrize("tau", [0, 2e-3])
def test_one_compiled_function_takes_one_buffer_or_two(platform, tau):
    x, y = map(jnp.asarray, draw((1100, 1200), (1100, 1200)))
    product = jax.jit(lambda x, y: tsr.matmul(x, y.T, tau))
    for other in x, y, x:
        d = np.asarray(product(x, other))
        Reference(np.asarray(x), np.asarray(other).T).check(d, tau=tau)
        assert np.array_equal(d, d.T) == (other is x)
