"""The PyTorch operators: values, gradients, opcheck, torch.compile and vmap."""

import itertools
from unittest import mock

import pytest
from torch_cases import FP32_ERROR, error, same, torch, tsr

from tsr_cutlass import Plan
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")

SHAPES = [
    ((40, 48), (48, 36)),
    ((48,), (48, 36)),
    ((40, 48), (48,)),
    ((48,), (48,)),
    ((2, 3, 40, 48), (48, 36)),
    ((3, 40, 48), (48,)),
    ((40, 48), (3, 48, 36)),
    ((48,), (3, 48, 36)),
    ((2, 1, 40, 48), (3, 48, 36)),
    ((1, 40, 48), (1, 1, 48, 36)),
    ((0, 40, 48), (48, 36)),
    ((2, 40, 0), (0, 36)),
]
SETTINGS = 0.0, 0.0, "auto", "auto"
N = 160


def randn(device, *shapes, **options):
    return [torch.randn(shape, device=device, requires_grad=True, **options) for shape in shapes]


def error_bound(dtype):
    """A narrow gradient may round the other way in a few entries."""
    eps = torch.finfo(dtype).eps
    return eps / 4 if dtype.itemsize == 2 else 8 * eps if eps > 1e-10 else 64 * eps


def same_with_gradients(actual, expected, inputs):
    same(actual, expected)
    grad = torch.randn_like(expected)
    same(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad))


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_matmul_follows_torch(device, shapes):
    A, B = randn(device, *shapes)
    D = tsr.matmul(A, B, tau=0)
    assert D.is_contiguous()
    same_with_gradients(D, A @ B, (A, B))


@pytest.mark.parametrize(
    "shapes",
    [
        ((40, 48), (36, 48)),
        ((48,), (36, 48), (36,)),
        ((2, 3, 40, 48), (36, 48), (36,)),
        ((2, 3, 40, 48), (36, 48), (3, 1, 36)),
        ((3, 40, 48), (36, 48), ()),
        ((3, 40, 48), (48,), (40,)),
    ],
    ids=str,
)
def test_linear_follows_torch(device, shapes):
    x, weight, *bias = inputs = randn(device, *shapes)
    same_with_gradients(tsr.linear(*inputs, tau=0), x @ weight.t() + sum(bias), inputs)


@pytest.mark.parametrize(("tau", "least"), [(2e-3, 1e-5), (1e-5, 0), (0, 0)])
def test_result_and_gradients_use_tau(device, tau, least):
    A, B, grad = randn(device, (N, N), (N, N), (N, N))
    D = tsr.matmul(A, B, tau)
    dA, dB = torch.autograd.grad(D, (A, B), grad)
    for result, left, right in (D, A, B), (dA, grad, B.T), (dB, A.T, grad):
        assert least < error(result, left.double() @ right.double()) < max(tau, FP32_ERROR)
    assert_close(D, A, B, tau=tau)


def test_gradients_ignore_atol(device):
    A, B, grad = randn(device, (N, N), (N, N), (N, N))
    D = tsr.matmul(A, B, 1e-5, atol=1.0)
    assert error(D, A.double() @ B.double()) > 1e-5
    assert error(torch.autograd.grad(D, A, grad)[0], grad.double() @ B.double().T) < 1e-5


def test_cancellation_across_a_broadcast_batch_is_scored(device):
    x, noise, B, grad = randn(device, (N, N), (N, N), (1, N, N), (N, N))
    A = torch.stack([x, 1e-2 * noise - x]).detach()
    (dB,) = torch.autograd.grad(tsr.matmul(A, B, 2e-3), B, grad.expand(2, N, N))
    assert error(dB[0], A.double().sum(0).T @ grad.double()) < 2e-3


def test_a_cancelling_bias_is_scored(device):
    x, weight = randn(device, (N,), (N, N))
    x = x + 1e-2 * torch.randn(2, N // 2, N, device=device)
    bias = -(weight @ x[0, 0])
    exact = x.double() @ weight.double().T + bias
    assert error(tsr.linear(x, weight, bias, 2e-3), exact) < 2e-3


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float64", "complex128"),
    ],
)
def test_dtypes(device, left, right, result):
    (A,) = randn(device, (8, 48), dtype=getattr(torch, left))
    (B,) = randn(device, (48, 8), dtype=getattr(torch, right))
    result = getattr(torch, result)
    D, expected = tsr.matmul(A, B, tau=0), A.to(result) @ B.to(result)
    same(D, expected, error_bound(result))
    assert tsr.matmul(A.to("meta"), B.to("meta")).dtype == result
    grad = torch.randn_like(D)
    grads = (torch.autograd.grad(x, (A, B), grad) for x in (D, expected))
    for ours, theirs in zip(*grads, strict=True):
        same(ours, theirs, error_bound(theirs.dtype))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        ("matmul", ((2, 1, 2, 3), (2, 3, 2))),
        ("matmul", ((3,), (2, 3, 2))),
        ("linear", ((2, 2, 3), (4, 3), (4,))),
    ],
)
def test_double_backward(device, function, shapes, dtype):
    inputs = randn(device, *shapes, dtype=getattr(torch, dtype))

    def call(*inputs):
        return getattr(tsr, function)(*inputs, tau=0)

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_frozen_weights_keep_no_activations(device):
    (x,), weight, saved = randn(device, (4, 8)), torch.randn(6, 8, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = tsr.linear(x, weight, tau=0)
    assert [x.shape for x in saved] == [weight.shape]
    same_with_gradients(y.relu_(), (x @ weight.T).relu(), [x])


@pytest.mark.parametrize(
    ("name", "shapes", "dtype"),
    [
        ("matmul", ((2, 1, 5, 40), (3, 40, 6)), "float32"),
        ("matmul", ((40,), (40, 6)), "float16"),
        ("linear", ((2, 5, 40), (6, 40), (6,)), "float32"),
        ("linear", ((5, 40), (6, 40)), "float64"),
    ],
)
def test_opcheck(device, name, shapes, dtype):
    tensors = [*randn(device, *shapes, dtype=getattr(torch, dtype)), None][:3]
    results = torch.library.opcheck(getattr(torch.ops.tsr_cutlass, name), (*tensors, *SETTINGS))
    assert set(results.values()) == {"SUCCESS"}


def layers(x, weight, bias, tau):
    y = tsr.linear(x, weight, bias, tau).relu()
    return tsr.matmul(y, weight, tau)


def test_compile_with_dynamic_shapes_and_tau(device):
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, tau in (5, 2e-3), (9, 0.0):
        inputs = randn(device, (3, rows, 48), (40, 48), (40,))
        same_with_gradients(compiled(*inputs, tau), layers(*inputs, tau), inputs)


def test_compile_with_inductor(device, inductor):
    inputs = randn(device, (N, N), (N, N), (N,))

    def chain(x, weight, bias):  # with no pointwise step, Inductor needs no C++ compiler
        return tsr.matmul(tsr.linear(x, weight, bias, 2e-3), weight.T, 2e-3)

    results = torch.compile(chain, fullgraph=True, backend=inductor)(*inputs), chain(*inputs)
    assert torch.equal(*results)
    same_with_gradients(*results, inputs[:1])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        *(("matmul", shapes) for shapes in SHAPES[:9]),
        ("linear", ((2, 5, 48), (36, 48), (36,))),
        ("linear", ((48,), (36, 48), ())),
        ("linear", ((5, 48), (48,), (5,))),
    ],
    ids=str,
)
def test_vmap(device, function, shapes):
    def reference(A, B, bias=0):
        return A @ (B.t() if function == "linear" else B) + bias

    def public(*inputs):
        return getattr(tsr, function)(*inputs, tau=0)

    def operator(A, B, C=None):
        return getattr(torch.ops.tsr_cutlass, function)(A, B, C, *SETTINGS)

    for dims in list(itertools.product([None, -1], repeat=len(shapes)))[1:]:
        mapped = [(*shape, 2) if dim else shape for shape, dim in zip(shapes, dims, strict=True)]
        inputs = randn(device, *mapped)
        for call in public, operator:
            results = (torch.vmap(f, dims)(*inputs) for f in (call, reference))
            same_with_gradients(*results, inputs)


def test_compiled_vmap(device):
    A, B = randn(device, (3, 5, 48), (3, 48, 6))
    mapped = torch.vmap(lambda A, B: tsr.matmul(A, B, tau=0))
    compiled = torch.compile(mapped, fullgraph=True, backend="aot_eager")
    same_with_gradients(compiled(A, B), A @ B, (A, B))


def test_per_sample_gradients(device):
    x, weight = randn(device, (3, 5, 48), (6, 48))

    def per_sample(linear):
        grad = torch.func.grad(lambda weight, x: linear(x, weight).square().sum())
        return torch.vmap(grad, (None, 0))(weight, x)

    same(per_sample(lambda x, w: tsr.linear(x, w, tau=0)), per_sample(lambda x, w: x @ w.T))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: tsr.matmul(x, x), ValueError, "B has 2 rows but A has 3 columns"),
        (lambda x: tsr.matmul(x, x[0, 0]), ValueError, "B is a scalar"),
        (lambda x: tsr.matmul(x.expand(2, 2, 3), x.T.expand(3, 3, 2)), ValueError, "batches"),
        (lambda x: tsr.matmul(x, x.T.numpy()), TypeError, "B must be a tensor"),
        (lambda x: tsr.matmul(x.long(), x.T), TypeError, "A has dtype int64"),
        (lambda x: tsr.matmul(x, x.T.to("meta")), ValueError, "one device"),
        (lambda x: tsr.matmul(x, x.T, tau=-1), ValueError, "tau must be zero or positive"),
        (lambda x: tsr.matmul(x, x.T, recovery="fast"), ValueError, "recovery must be"),
        (lambda x: tsr.linear(x, x[None]), ValueError, "weight has shape"),
        (lambda x: tsr.linear(x, x.T), ValueError, r"weight takes 2 .*\(2, 3\) and \(3, 2\)"),
        (lambda x: tsr.linear(x, x, x[0]), ValueError, "bias has shape"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call(torch.ones(2, 3))


@pytest.mark.parametrize("name", ["matmul", "linear"])
@pytest.mark.parametrize("rows", [(40,), (2, 20)])
def test_the_way_round_the_dispatcher_gives_the_operators_bits(device, name, rows):
    x, weight = randn(device, (*rows, 48), (48, 48))
    (gradient,) = randn(device, (*rows, 48))
    operator, results = getattr(torch.ops.tsr_cutlass, name), []
    for y, create_graph in (
        (getattr(tsr, name)(x, weight, tau=2e-3), False),
        (operator(x, weight, None, 2e-3, 0.0, "auto", "auto"), True),
    ):
        y.mul_(2)  # which a view would refuse
        results.append(
            (y, *torch.autograd.grad(y, (x, weight), gradient, create_graph=create_graph))
        )
    assert all(map(torch.equal, *results))


def test_the_profiler_and_batched_gradients_see_the_operator(device):
    x, weight = randn(device, (40, 48), (36, 48))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = tsr.linear(x, weight, tau=0)
    assert "tsr_cutlass::linear" in {event.name for event in profile.events()}
    (gradients,) = randn(device, (3, 40, 36))
    (batched,) = torch.autograd.grad(y, x, gradients, is_grads_batched=True)
    same(batched, gradients @ weight)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("linear", [(3, 20, 48), (36, 48), (36,)]),
        ("linear", [(3, 20, 48), (36, 48), (20, 1)]),
        ("linear", [(48,), (36, 48)]),
        ("matmul", [(3, 20, 48), (48,)]),
        ("matmul", [(3, 20, 48), (3, 48, 36)]),
        ("matmul", [(2, 1, 20, 48), (3, 48, 36)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_later_calls_need_no_views_and_give_the_same_results(name, shapes, is_contiguous):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    theirs = {"linear": torch.nn.functional.linear, "matmul": torch.matmul}[name]
    for _ in range(4):
        inputs = randn("cuda", *shapes)
        if not is_contiguous:  # so that flattening it is a copy
            inputs[0] = inputs[0].transpose(0, -1).contiguous().transpose(0, -1)
        with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
            y = getattr(tsr, name)(*inputs, tau=0)
            gradient = torch.randn_like(y)
            results = y, *torch.autograd.grad(y, inputs, gradient)
        wide = [x.double() for x in inputs]
        exact = theirs(*wide[:2]) + sum(wide[2:])
        for pair in zip(results, (exact, *torch.autograd.grad(exact, wide, gradient)), strict=True):
            torch.testing.assert_close(*pair, rtol=0, atol=1e-4, check_dtype=False)
        assert y.is_contiguous()
    if is_contiguous and shapes[-1] != (20, 1) and len(shapes[0]) < 4:  # those need copies
        assert not run.called


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, x: y.sgn().sum() + x.sum(),
        lambda y, x: torch.autograd.grad(y.abs().sum(), x, create_graph=True)[0].square().sum(),
    ],
    ids=["sgn", "a penalty on the gradient of abs"],
)
def test_a_gradient_of_zeros_that_has_no_memory(device, loss):
    inputs = x, weight = randn(device, (40, 48), (36, 48))
    ours = torch.autograd.grad(loss(tsr.linear(x, weight, tau=0), x), inputs)
    same(ours, torch.autograd.grad(loss(x @ weight.T, x), inputs))
