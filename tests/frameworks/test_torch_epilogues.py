"""`linear` and `matmul` with an epilogue, against PyTorch's own code in float64."""

import numpy as np
import pytest
from torch_cases import randn, same, torch, tsr

from tsr_cutlass import Plan, epilogues
from tsr_cutlass.errors import EpilogueError

functional = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:no GPU")

MOST_ERROR = 1e-5
SHAPES = (3, 50, 40), (70, 40), (70,), (3, 50, 35), (50, 1)


# On a GPU each epilogue costs builds, so this one does everything.
def gated(acc, gain, shift, scale=0.5):
    pre = scale * acc + shift
    gate, up = pre[..., 0::2], pre[..., 1::2]
    y = epilogues.silu(gate) * epilogues.gelu(up) * gain + epilogues.relu(up) ** 2
    y = y + epilogues.log(1 + epilogues.exp(-abs(gate))) / epilogues.sqrt(2 + epilogues.tanh(up))
    y = epilogues.clamp(y, -1, 20) + 1.25**up
    return epilogues.where((epilogues.column(y) <= epilogues.row(y)) | (gain > 1), y, -shift)


def gated_reference(acc, gain, shift, scale=0.5):
    pre = scale * acc + shift
    gate, up = pre[..., 0::2], pre[..., 1::2]
    y = functional.silu(gate) * functional.gelu(up) * gain + up.relu() ** 2
    y = y + functional.softplus(-gate.abs()) / (2 + up.tanh()).sqrt()
    y = y.clamp(-1, 20) + 1.25**up
    return torch.where(torch.ones_like(y).tril().bool() | (gain > 1), y, -shift)


def ours(x, weight, bias, gain, shift):
    return tsr.linear(x, weight, bias, 0.0, epilogue=gated, gain=gain, shift=shift, scale=0.125)


def theirs(x, weight, bias, gain, shift):
    return gated_reference(functional.linear(x, weight, bias), gain, shift, 0.125)


def with_gradients(function, inputs, dtype=None):
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) for x in inputs]
    y = function(*inputs)
    weights = torch.linspace(-1, 2, y.numel(), device=y.device).reshape(y.shape)
    grads = torch.autograd.grad((y * weights).sum(), [x for x in inputs if x.requires_grad])
    return [x.float() for x in (y, *grads)]


def assert_same(function, reference, inputs):
    same(
        with_gradients(function, inputs),
        with_gradients(reference, inputs, torch.float64),
        MOST_ERROR,
    )


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


@pytest.mark.parametrize("needs", [range(5), [0], [1], [2], [3], [4]], ids=str)
def test_gradients(device, needs):
    inputs = [x.requires_grad_(i in needs) for i, x in enumerate(randn(device, *SHAPES))]
    assert_same(ours, theirs, inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_epilogue_runs_in_the_kernels_and_keeps_the_product_only_for_gradients(
    device, mode, monkeypatch
):
    graphs, run = [], Plan.run
    monkeypatch.setattr(
        Plan, "run", lambda x, *a, **k: graphs.append(x.epilogue) or run(x, *a, **k)
    )
    inputs = randn(device, *SHAPES, requires_grad=True)
    with mode():
        same(ours(*inputs), theirs(*inputs), MOST_ERROR)
    (graph,) = graphs
    assert graph.has_pairs and len(graph.outputs) == (mode is torch.enable_grad)


@pytest.mark.parametrize("shape", [(50, 40), (3, 50, 40), (40,)], ids=str)
def test_linears_bias_is_the_operand_of_that_name(device, shape):
    assert_same(
        lambda x, weight, bias: tsr.linear(x, weight, bias, 0.0, epilogue=epilogues.bias_gelu),
        lambda x, weight, bias: functional.gelu(functional.linear(x, weight, bias)),
        randn(device, shape, (70, 40), (70,), requires_grad=True),
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 1, 30, 40), (3, 40, 20), (30, 1)),
        ((2, 30, 40), (40, 20), (2, 30, 20)),
        ((30, 40), (40,), ()),
    ],
    ids=str,
)
def test_matmul_broadcasts(device, shapes):
    assert_same(
        lambda A, B, bias: tsr.matmul(A, B, 0.0, epilogue=epilogues.bias_gelu, bias=bias),
        lambda A, B, bias: functional.gelu(A @ B + bias),
        randn(device, *shapes, requires_grad=True),
    )


def test_the_result_may_be_changed_in_place(device):
    assert_same(
        lambda x, w, b: tsr.linear(x, w, b, 0.0, epilogue=epilogues.bias_gelu).mul_(2),
        lambda x, w, b: 2 * functional.gelu(functional.linear(x, w, b)),
        randn(device, *SHAPES[:3], requires_grad=True),
    )


def test_second_derivatives_and_forward_mode():
    shapes = (2, 3, 4), (6, 4), (6,), (3,), (3, 1)
    inputs = randn("cpu", *shapes, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


def test_torch_func(device):
    x, *others = randn(device, *SHAPES[:3], (35,), (50, 1))
    for transform in (
        lambda f: torch.vmap(f, (0, None, None, None, None)),
        lambda f: torch.func.grad(lambda *y: f(*y).sum(), (1, 3)),
        lambda f: torch.vmap(torch.func.grad(lambda *y: f(*y).sum(), 1), (0, *[None] * 4)),
    ):
        same(transform(ours)(x, *others), transform(theirs)(x, *others), MOST_ERROR)


@pytest.mark.parametrize("name", ["sin", "cos", "log1p", "expm1", "square", "sign", "erf"])
def test_a_functions_gradient(name):
    x = torch.tensor([[-0.9, -1e-20, 0, 1e-20, 0.5, 3, 8]]).T
    if name in ("sin", "cos", "log1p"):
        x = torch.cat([x, torch.tensor([[1e6], [1e22], [1e37]])])
    x.requires_grad_()
    fused = tsr.matmul(x, torch.ones(1, 1), epilogue=getattr(epilogues, name))
    exact = getattr(torch, name)(x.double())
    ours, theirs = (torch.autograd.grad(y.sum(), x)[0] for y in (fused, exact))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


def test_expm1_keeps_its_slope_far_below_zero():
    x = torch.tensor([[-80.0], [-20], [-1], [80]], requires_grad=True)
    y = tsr.matmul(x, torch.ones(1, 1), epilogue=epilogues.expm1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.exp(), rtol=1e-6, atol=0)


def test_sign_keeps_a_nan_when_unfused():
    signs = torch.vmap(lambda x: tsr.matmul(x, torch.ones(1, 1), epilogue=epilogues.sign))
    np.testing.assert_array_equal(signs(torch.tensor([[np.nan], [-2]])), [[np.nan], [-1]])


def test_a_masked_entry_and_a_relu_at_zero_pass_no_gradient():
    def masked(acc, keep):
        return epilogues.where(keep, epilogues.relu(acc), -np.inf)

    x = torch.tensor([[0.0, 1, 2]], requires_grad=True)
    y = tsr.matmul(x, torch.eye(3), epilogue=masked, keep=torch.tensor([1.0, 1, 0]))
    assert y.tolist() == [[0, 1, -np.inf]]
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"dynamic": True}, marks=pytest.mark.release)], ids=str
)
def test_compiled(device, options):
    assert_same(compiled(ours, **options), theirs, randn(device, *SHAPES, requires_grad=True))


def brief(x, weight, bias, gain):
    """An operand, a number, a constant, pairs and an index: compiling costs time for each step."""

    def epilogue(acc, gain, scale):
        y = scale * acc[..., 0::2] * acc[..., 1::2] + 1.5 * gain
        return y * epilogues.row(y)

    return tsr.linear(x, weight, bias, 0.0, epilogue=epilogue, gain=gain, scale=0.125)


def brief_reference(x, weight, bias, gain):
    acc = functional.linear(x, weight, bias)
    y = 0.125 * acc[..., 0::2] * acc[..., 1::2] + 1.5 * gain
    return y * torch.arange(y.shape[-2])[:, None]


def test_compiled_with_dynamic_shapes():
    inputs = randn("cpu", *SHAPES[:4], requires_grad=True)
    assert_same(compiled(brief, dynamic=True), brief_reference, inputs)


def test_torch_func_compiles_as_one_graph():
    inputs = randn("cpu", *SHAPES[:4])
    grads = [torch.func.grad(lambda *x, f=f: f(*x).sum()) for f in (brief, brief_reference)]
    same(compiled(grads[0])(*inputs), grads[1](*inputs), MOST_ERROR)


@pytest.mark.gpu
def test_compiled_by_inductor(torch, scored):
    assert_same(compiled(ours, "inductor"), theirs, randn("cuda", *SHAPES, requires_grad=True))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_changed_constant_is_never_stale(wrap):
    class Layer(torch.nn.Module):
        slope = 0.5

        def forward(self, x):
            return tsr.matmul(x, torch.eye(2), epilogue=lambda acc: self.slope * acc + 1)

    layer, x = Layer(), torch.ones(1, 2)
    run = wrap(layer)
    for layer.slope in 0.5, 2.0, -3.0:
        assert run(x).tolist() == [[layer.slope + 1] * 2]


def test_what_the_compiler_cannot_follow_breaks_the_graph():
    def function(A, B):
        return tsr.matmul(A, B, 0.0, epilogue=lambda x: np.tanh(x) * ~(x > 1))

    inputs = randn("cpu", (5, 4), (4, 3), requires_grad=True)
    assert_same(
        compiled(function, fullgraph=False), lambda A, B: (A @ B).tanh() * (A @ B <= 1), inputs
    )


cube = epilogues.operation(
    "cube", "template <class T> __device__ T cube(T x) { return x * x * x; }", lambda x: x**3
)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_cpp_has_no_derivative(wrap):
    function = wrap(lambda A, B: tsr.matmul(A, B, 0.0, epilogue=lambda x: cube(x) + 1))
    A, B = randn("cpu", (5, 4), (4, 3), requires_grad=True)
    with torch.no_grad():
        same(function(A, B), (A @ B) ** 3 + 1, MOST_ERROR)
    same(function(A.detach(), B.detach()), (A @ B) ** 3 + 1, MOST_ERROR)
    with pytest.raises(
        (EpilogueError, RuntimeError), match=r"cube, which is C\+\+ and has no deriv"
    ):
        function(A, B)


def test_the_operator_keeps_pytorchs_rules():
    from tsr_cutlass._torch import fusion, serialization

    x, weight, bias, gain, shift = randn("cpu", *SHAPES, requires_grad=True)
    encoded = serialization.encode(
        serialization.trace(gated, ("gain", "shift")), {"gain": gain, "shift": shift}
    )
    arguments = x, weight, bias, *encoded, True, False, 0.0, 0.0, "auto", "numpy"
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(fusion.operator, arguments, test_utils=checks)


def in_forward_mode(function):
    def run(x):
        with torch.autograd.forward_ad.dual_level():
            return function(torch.autograd.forward_ad.make_dual(x, x))

    return run


@pytest.mark.parametrize("transform", [lambda f: f, torch.vmap, in_forward_mode])
@pytest.mark.parametrize(
    ("weight", "arguments", "cause"),
    [
        (torch.ones(4), {"epilogue": epilogues.swiglu}, "pairs columns"),
        (torch.ones(3, 4), {"epilogue": epilogues.swiglu}, r"and \(4, 3\) has no even number"),
        (torch.ones(3, 4) * 1j, {"epilogue": lambda x: x + 1}, "operands are complex"),
        (torch.ones(3, 4), {"bias": torch.ones(3) * 1j}, "bias is complex"),
        (torch.ones(3, 4), {"bias": torch.ones(2)}, r"bias has shape \(2,\), which"),
    ],
)
def test_a_transform_refuses_what_a_plain_call_does(transform, weight, arguments, cause):
    function = transform(
        lambda x: tsr.linear(x, weight, **{"epilogue": epilogues.bias} | arguments)
    )
    with pytest.raises(EpilogueError, match=cause):
        function(torch.ones(2, 6, 4))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"gain": 1}, "unexpected argument gain: it is none of the operator's options"),
        ({"epilogue": epilogues.bias_gelu}, "missing 1 .* 'bias'"),
        ({"epilogue": epilogues.relu, "gain": 1}, "unexpected operand gain"),
        ({"epilogue": lambda x, weight: x * weight}, "parameter weight is the operator's"),
        ({"epilogue": epilogues.residual_add, "residual": [1]}, "residual must be a tensor or"),
        ({"epilogue": epilogues.residual_add, "residual": torch.ones(2)}, r"shape \(2,\), which"),
        ({"epilogue": epilogues.swiglu}, "pairs columns"),
    ],
)
def test_misuse(arguments, cause):
    with pytest.raises(TypeError, match=cause):
        tsr.linear(torch.ones(2, 5, 4), torch.ones(3, 4), **arguments)
