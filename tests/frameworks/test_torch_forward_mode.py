"""Tangents, and the `torch.func` transforms, in eager mode and compiled."""

import weakref

import pytest
from torch_cases import calls, error, randn, same, torch, tsr, watch

forward_ad, func = torch.autograd.forward_ad, torch.func
pytestmark = pytest.mark.filterwarnings("ignore:no GPU", "ignore:.*torch.jit.script")

SETTINGS = 0.0, 0.0, "auto", "auto"
PRODUCTS = {
    "matmul": lambda A, B: tsr.matmul(A, B, 0),
    "linear": lambda *inputs: tsr.linear(*inputs, tau=0),
    "ops.matmul": lambda A, B, C: torch.ops.tsr_cutlass.matmul(A, B, C, *SETTINGS),
    "ops.linear": lambda x, w, bias: torch.ops.tsr_cutlass.linear(x, w, bias, *SETTINGS),
}
CASES = [
    ("matmul", ((4, 40), (40, 3))),
    ("matmul", ((40,), (2, 40, 3))),
    ("matmul", ((2, 4, 40), (40,))),
    ("matmul", ((40,), (40,))),
    ("matmul", ((2, 1, 4, 40), (3, 40, 2))),
    ("linear", ((2, 4, 40), (3, 40), (3,))),
    ("linear", ((4, 40), (40,), ())),
    ("ops.matmul", ((4, 40), (2, 40, 3), (4, 1))),
    ("ops.linear", ((40,), (3, 40), (3,))),
]


def reference(name):
    return lambda A, B, C=0: A @ (B.t() if "linear" in name else B) + C


def dual_tangent(function, primals, tangents):
    with forward_ad.dual_level():
        pairs = zip(primals, tangents, strict=True)
        duals = [x if dx is None else forward_ad.make_dual(x, dx) for x, dx in pairs]
        return forward_ad.unpack_dual(function(*duals)).tangent


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("name", "shapes"), CASES, ids=str)
def test_tangents_of_each_input_and_of_all(device, name, shapes, dtype):
    primals, tangents = (randn(device, *shapes, dtype=getattr(torch, dtype)) for _ in range(2))
    both = PRODUCTS[name], reference(name)
    same(*(func.jvp(f, tuple(primals), tuple(tangents)) for f in both))
    for only in tangents:
        some = [dx if dx is only else None for dx in tangents]
        same(*(dual_tangent(f, primals, some) for f in both))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("name", "shapes"), CASES[4:8], ids=str)
def test_gradcheck_in_both_modes(device, name, shapes, dtype):
    inputs = randn(device, *shapes, dtype=getattr(torch, dtype), requires_grad=True)
    options = {"fast_mode": True, "check_undefined_grad": True}
    assert torch.autograd.gradcheck(PRODUCTS[name], inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(PRODUCTS[name], inputs, check_fwd_over_rev=True, **options)


def total(f):
    return lambda x: f(x).sum()


def jvp(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


TRANSFORMS = {
    "jvp": jvp,
    "dual": lambda f: lambda x: dual_tangent(f, [x], [x.cos()]),
    "grad": lambda f: func.grad(total(f)),
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "hessian": lambda f: func.hessian(total(f)),
    "jvp of jvp": lambda f: jvp(jvp(f)),
    "grad of jvp": lambda f: func.grad(total(jvp(f))),
    "grad of grad": lambda f: func.grad(total(func.grad(total(f)))),
    "jvp of vmap": lambda f: jvp(func.vmap(f)),
    "vmap of jvp": lambda f: func.vmap(jvp(f)),
    "vmap of grad": lambda f: func.vmap(func.grad(total(f))),
    "vmap of hessian": lambda f: func.vmap(func.hessian(total(f))),
}


def network(matmul, linear):
    """Its input reaches every argument of both operators."""

    def function(x):
        return linear(matmul(x, x.mT).sin(), x.sum(0).mT if x.ndim > 2 else x.mT, x[..., :1, :])

    return function


def check_transform(device, name, compiler):
    (x,) = randn(device, (2, 3, 4) if "vmap" in name else (3, 4), dtype=torch.float64)
    ours = TRANSFORMS[name](network(PRODUCTS["matmul"], PRODUCTS["linear"]))
    theirs = TRANSFORMS[name](network(torch.matmul, reference("linear")))
    if compiler:
        ours = torch.compile(ours, fullgraph=True, backend=compiler)
    same(ours(x), theirs(x), 1e-12)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.release_for(
    compiler=["aot_eager"], name=TRANSFORMS.keys() - {"jvp", "dual", "grad of jvp", "vmap of grad"}
)
def test_transforms(device, name, compiler):
    check_transform(device, name, compiler)


# Inductor is given the graphs that aot_eager runs, and compiles C++ for each.
@pytest.mark.parametrize(
    "name", [x if x == "jvp" else pytest.param(x, marks=pytest.mark.release) for x in TRANSFORMS]
)
def test_transforms_under_inductor(device, name, inductor):
    check_transform(device, name, inductor)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("name", "shapes"), [CASES[1], *CASES[-2:]], ids=str)
def test_compiled_tangents_have_gradients(device, name, shapes, dtype):
    options = {"dtype": getattr(torch, dtype), "requires_grad": True}
    inputs = randn(device, *shapes, *shapes, **options)

    def tangent(f, *inputs):
        primals = tuple(x.clone() for x in inputs[: len(shapes)])
        return func.jvp(f, primals, inputs[len(shapes) :])[1]

    ours = torch.compile(tangent, fullgraph=True, backend="aot_eager")(PRODUCTS[name], *inputs)
    theirs = tangent(reference(name), *inputs)
    same(ours, theirs)
    grad = torch.randn_like(theirs)
    same(*(torch.autograd.grad(y, inputs, grad, materialize_grads=True) for y in (ours, theirs)))


def test_a_dual_tensor_that_enters_a_compiled_function_is_right_or_refused(device, inductor):
    A, B, dA = randn(device, *[(8, 8)] * 3)

    def tangent(compiler):
        function = torch.compile(lambda A: 2 * tsr.matmul(A, B, 0), backend=compiler)
        return dual_tangent(function, [A], [dA])

    same(tangent("aot_eager"), 2 * dA @ B)
    try:
        same(tangent(inductor), 2 * dA @ B)  # later releases run such a call uncompiled
    except NotImplementedError as error:
        assert "inside that function" in str(error)


@pytest.mark.parametrize("intercepted", [False, True])
@pytest.mark.parametrize("how", ["jvp", "dual"])
def test_tangents_use_tau_without_atol(device, how, intercepted):
    A, B, dA = randn(device, *[(160, 160)] * 3)

    def tangent_error(tau, atol):
        def product(A):
            return A @ B if intercepted else tsr.matmul(A, B, tau, atol=atol)

        with watch(tau, atol=atol) as log:
            if how == "jvp":
                tangent = func.jvp(product, (A,), (dA,))[1]
            else:
                tangent = dual_tangent(product, [A], [dA])
        assert calls(log) >= 2 if intercepted else not log
        return error(tangent, dA.double() @ B.double())

    assert tangent_error(1e-5, 1.0) < 1e-5 < tangent_error(2e-3, 0.0) < 2e-3


def test_hessian_inside_intercept(device):
    (x,) = randn(device, (3, 4))
    hessian = func.hessian(total(network(torch.matmul, reference("linear"))))
    with watch() as log:
        result = hessian(x)
    assert calls(log) > 4
    same(result, hessian(x), 1e-5)


def test_cancellation_between_a_tangents_terms_is_scored(device):
    A, B, noise = randn(device, *[(160, 160)] * 3)
    dA, dB = A + 1e-2 * noise, -B
    exact = dA.double() @ B.double() + A.double() @ dB.double()
    tangent = func.jvp(lambda A, B: tsr.matmul(A, B, 2e-3), (A, B), (dA, dB))[1]
    assert error(tangent, exact) < 2e-3


def test_a_tangent_has_the_results_type_and_its_own_memory(device):
    x, weight, bias, dx, dbias = randn(device, (8,), (8, 8), (8,), (8,), (8,))
    wide = dual_tangent(PRODUCTS["linear"], [x, weight, bias.double()], [dx, None, None])
    same(wide, (weight @ dx).double())
    before = dbias.clone()
    doubled = dual_tangent(lambda bias: tsr.linear(x, weight, bias).mul_(2), [bias], [dbias])
    assert torch.equal(doubled, 2 * before) and torch.equal(dbias, before)


def test_what_a_tangent_would_need_is_not_kept(device):
    x, weight = randn(device, (4, 8), (6, 8))
    hidden = x.requires_grad_() + 1
    result, alive = tsr.linear(hidden, weight), weakref.ref(hidden)
    del hidden
    assert result.requires_grad and alive() is None
