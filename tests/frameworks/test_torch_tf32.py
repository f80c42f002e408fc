"""`enable` and `intercept` keep TF32 out, and leave PyTorch's flags as they found them."""

import copy
import os
import subprocess
import sys

import pytest
from test_torch_intercept_odd_calls import CALLS, outcome
from torch_cases import FP32_ERROR, default_flags, error, randn, same, taken, torch, tsr

from tsr_cutlass import Plan
from tsr_cutlass._torch import internals

backends, nn = torch.backends, torch.nn
matmul, cudnn = backends.cuda.matmul, backends.cudnn
pytestmark = pytest.mark.filterwarnings("ignore:no GPU")

WAYS_IN = pytest.mark.parametrize("way_in", [tsr.enable, tsr.intercept], ids=lambda x: x.__name__)
STRICT = 1e-5  # TF32 errs by 3e-4


@pytest.fixture(autouse=True)
def _flags():
    with default_flags():
        yield


@pytest.fixture
def device(device, replace_on):
    return replace_on(device)


@pytest.fixture
def cpu(replace_on):
    return replace_on("cpu")


@pytest.fixture
def cuda(replace_on):
    return replace_on("cuda")


def new_flags():
    names = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")
    return [internals.fp32_precision(*name) for name in names]


def old_flags():
    """None for one that PyTorch refuses to read."""
    values = []
    for read in (
        torch.get_float32_matmul_precision,
        lambda: matmul.allow_tf32,
        lambda: cudnn.allow_tf32,
    ):
        try:
            values.append(read())
        except RuntimeError:
            values.append(None)
    return values


def flags():
    return new_flags(), old_flags(), backends.mkldnn.matmul.fp32_precision


SETTINGS = {
    "default": lambda: None,
    "allow_tf32": lambda: setattr(matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "medium, then allow_tf32": lambda: (SETTINGS["medium"](), SETTINGS["allow_tf32"]()),
    "new": lambda: setattr(matmul, "fp32_precision", "tf32"),
    "general": lambda: setattr(backends, "fp32_precision", "tf32"),
    "general, off": lambda: setattr(backends, "fp32_precision", "ieee"),
    "cuDNN off": lambda: setattr(cudnn, "allow_tf32", False),
    "convolutions off": lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
}


@WAYS_IN
@pytest.mark.parametrize("name", SETTINGS)
def test_the_flags_are_off_inside_and_put_back_after(cpu, way_in, name):
    SETTINGS[name]()
    before = flags()
    with way_in():
        assert "tf32" not in new_flags()
        for was, now in zip(before[1], old_flags(), strict=True):
            assert was is None or now in ("highest", False)
    assert flags() == before


def test_a_flag_that_followed_the_general_one_still_does(cpu):
    backends.fp32_precision = "tf32"
    with tsr.enable():
        pass
    backends.fp32_precision = "ieee"
    assert matmul.fp32_precision == "ieee"


def test_they_come_back_with_the_last_to_end(cpu):
    with tsr.intercept():
        tsr.enable()
    with tsr.enable(2e-3):
        pass
    assert not cudnn.allow_tf32
    tsr.disable()
    assert cudnn.allow_tf32


@pytest.mark.parametrize(
    ("owner", "name", "on"),
    [
        (cudnn, "allow_tf32", True),
        (cudnn, "fp32_precision", "tf32"),
        (cudnn.conv, "fp32_precision", "tf32"),
    ],
    ids=["old", "new", "convolutions"],
)
def test_a_program_may_turn_cudnns_flag_on_afterwards(cpu, owner, name, on):
    (A,) = randn(cpu, (8, 8))
    tsr.enable()
    setattr(owner, name, on)
    with tsr.enable(2e-3):
        A @ A
        assert cudnn.conv.fp32_precision == "tf32"
    assert cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("wanted", [False, True])
def test_disable_keeps_what_the_program_has_set_for_products(cpu, wanted):
    matmul.allow_tf32 = not wanted
    with tsr.enable():
        matmul.allow_tf32 = wanted
    assert matmul.allow_tf32 == wanted and cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_pytorchs_kernel_runs_under_a_guard_with_the_flag_untouched(cpu, dtype):
    (A,), seen = randn(cpu, (8, 8), dtype=dtype), []

    def failing(*_):
        seen.append((internals.insists_on_fp32(), matmul.allow_tf32))
        raise KeyError

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", failing, "CPU")
    try:
        with tsr.enable(), pytest.raises(KeyError):
            matmul.allow_tf32 = True
            A @ A
    finally:
        internals.unregister(library)
    assert seen == [(True, True)] and not internals.insists_on_fp32()


# Each takes A, B and a bias. PyTorch gives those with a bias to cuBLASLt.
FORMS = {
    "mm": lambda A, B, bias: A @ B,
    "bmm": lambda A, B, bias: A.expand(2, -1, -1) @ B.expand(2, -1, -1),
    "linear": lambda A, B, bias: nn.functional.linear(A, B, bias),
    "alpha": lambda A, B, bias: torch.addmm(bias, A, B, alpha=-2),
    "beta": lambda A, B, bias: torch.addmm(bias, A, B, beta=3),
    "out": lambda A, B, bias: torch.addmm(bias, A, B, out=torch.empty_like(A)),
    "in place": lambda A, B, bias: A.clone().addmm_(A, B),
    "activation": lambda A, B, bias: torch._addmm_activation(bias, A, B),
    "complex": lambda A, B, bias: torch.addmm(bias * 1j, torch.complex(A, B), (B * 1j + A).conj()),
}


def errors(device):
    operands = randn(device, (256, 256), (256, 256), (256,))
    wide = [x.double() for x in operands]
    return {name: error(form(*operands), form(*wide)) for name, form in FORMS.items()}


@pytest.mark.parametrize("name", ["allow_tf32", "new", "general"])
def test_a_flag_that_is_turned_on_afterwards_does_not_reach_products(device, name):
    with tsr.enable(2e-3):
        SETTINGS[name]()
        found = errors(device)
        assert max(found.values()) < FP32_ERROR and not taken(), found
    assert device == "cpu" or errors(device)["linear"] > 100 * FP32_ERROR


def test_a_layer_has_its_derivatives_with_the_flag_on(device):
    layer, (x, dx) = nn.Linear(48, 40, device=device), randn(device, (32, 48), (32, 48))

    def derivatives():
        return *outputs_and_gradients(layer, x), torch.func.jvp(layer, (x,), (dx,))[1]

    expected = derivatives()
    with tsr.enable():
        matmul.allow_tf32 = True
        same(derivatives(), expected)


def test_odd_calls_are_pytorchs_with_the_flag_on_too(cpu):
    for name, call in CALLS.items():
        expected, their_complaints = outcome(call, cpu)
        with tsr.enable():
            matmul.allow_tf32 = True
            actual, our_complaints = outcome(call, cpu)
        assert our_complaints == their_complaints, name
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True, msg=name)


@pytest.mark.parametrize(("value", "products"), [("1", len(FORMS)), ("0", 0)])
def test_nothing_is_handed_back_to_a_cublas_that_is_forced_into_tf32(
    cpu, scored, monkeypatch, value, products
):
    with tsr.enable(2e-3):
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
        assert max(errors(cpu).values()) < FP32_ERROR and taken() == products


@pytest.mark.gpu
def test_products_under_nvidia_tf32_override(cuda):
    """cuBLAS reads the variable once, so this takes a process of its own."""
    script = (
        "from test_torch_tf32 import *\n"
        "with tsr.enable(2e-3): found = errors('cuda')\n"
        "assert max(found.values()) < FP32_ERROR, found"
    )
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "1"}
    environment["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*experimental feature")
def test_products_in_a_program_that_prefers_cublaslt(cuda):
    before = backends.cuda.preferred_blas_library()
    backends.cuda.preferred_blas_library("cublaslt")
    try:
        with tsr.enable(2e-3):
            matmul.allow_tf32 = True
            found = errors(cuda)
    finally:
        backends.cuda.preferred_blas_library(before)
    assert max(found.values()) < FP32_ERROR, found


def outputs_and_gradients(layer, x):
    y = layer(x)
    y = y[0] if isinstance(y, tuple) else y
    weights = [p for p in layer.parameters() if p.ndim > 1]
    return y, *torch.autograd.grad(y.square().sum(), weights)


@pytest.mark.gpu
@WAYS_IN
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Conv2d(64, 64, 3), (8, 64, 32, 32)), (lambda: nn.LSTM(256, 256), (8, 64, 256))],
    ids=["convolution", "LSTM"],
)
def test_cudnn_is_strict_until_the_program_says_otherwise(cuda, way_in, make, shape):
    layer, (x,) = make().to(cuda), randn(cuda, shape)
    exact = outputs_and_gradients(copy.deepcopy(layer).double(), x.double())

    def worst():
        return max(map(error, outputs_and_gradients(layer, x), exact))

    with way_in():
        strict = worst()
        cudnn.allow_tf32 = True
        assert strict < 3 * STRICT < worst()


@pytest.mark.gpu
def test_inductors_own_products(cuda):
    (A,) = randn(cuda, (512, 512))
    options = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "test_configs.max_mm_configs": 1,
    }
    torch.compiler.reset()
    torch.set_float32_matmul_precision("high")
    with tsr.enable(hand_back=False):
        D = torch.compile(lambda A: A @ A, options=options)(A)
        assert not taken()
    assert error(D, A.double() @ A.double()) < STRICT


@pytest.mark.parametrize(
    "way_in",
    [lambda: tsr.enable(2e-3, hand_back=False), lambda: tsr.intercept(2e-3)],
    ids=["enable", "intercept"],
)
def test_where_pytorch_insists_on_fp32_tau_is_zero(device, way_in):
    x, weights = randn(device, (128, 128), (128, 128))
    matrix = x @ x.T / 128 + torch.eye(128, device=device)

    def results(matrix):
        factor = torch.linalg.cholesky(matrix.requires_grad_())
        (gradient,) = torch.autograd.grad((factor * weights).sum(), matrix)
        return gradient, torch.linalg.matrix_exp(-matrix.detach())

    with way_in():
        found, afterwards = results(matrix.clone()), x @ x
    same([y.double() for y in found], results(matrix.double()), STRICT)
    assert torch.equal(afterwards, Plan(2e-3).run(x, x))
