"""`enable`: what goes through the library, what is handed back, and what stays as it was."""

import contextlib
import copy
import re
import threading
import warnings

import pytest
from test_torch_intercept import SPELLINGS
from test_torch_intercept_odd_calls import CALLS, SCALARS, outcome
from torch_cases import FP32_ERROR, calls, error, randn, same, taken, torch, tsr, watch

from tsr_cutlass import Plan
from tsr_cutlass._torch import internals, replacement

nn, checkpoint = torch.nn, torch.utils.checkpoint.checkpoint
pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture
def device(device, replace_on):
    return replace_on(device)


def registered():
    """Every operator with a kernel from Python that all devices' calls pass through."""
    return {x for x in torch.library._impls if x.startswith("aten") and x.endswith("BackendSelect")}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_caught(device, name, mode):
    A, B, C = randn(device, (40, 48), (48, 36), (40, 36))
    ours, theirs = C.clone(), C.clone()
    with mode(), tsr.enable(hand_back=False):
        result = SPELLINGS[name](A, B, ours)
        assert taken() == 1
    same((result, ours), (SPELLINGS[name](A, B, theirs), theirs))


@pytest.mark.parametrize("hands_back", [False, True])
def test_odd_calls_and_errors_are_pytorchs(device, hands_back):
    odd = dict(CALLS)
    for x in SCALARS:
        odd[f"alpha={x}"] = lambda A, B, C, x=x: torch.addmm(C, A, B, alpha=x)
        odd[f"beta={x}"] = lambda A, B, C, x=x: torch.addmm(C, A, B, beta=x)
    odd["scalars"] = lambda A, B, C: torch.mm(A[0, 0], B[0, 0])
    odd["two devices"] = lambda A, B, C: A @ B.cpu()
    for name, call in odd.items():
        expected, their_complaints = outcome(call, device)
        with tsr.enable(hand_back=hands_back):
            actual, our_complaints = outcome(call, device)
        assert our_complaints == their_complaints, name
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True, msg=name)


def test_it_holds_until_it_is_undone_and_blocks_nest(device):
    A, B = randn(device, (256, 256), (256, 256))
    own, exact, loose = A @ B, Plan(0).run(A, B), Plan(2e-3).run(A, B)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*Overriding")
        tsr.enable(hand_back=False)
    assert torch.equal(A @ B, exact) and not torch.equal(exact, own)
    with pytest.raises(KeyError), tsr.enable(2e-3, hand_back=False):
        assert torch.equal(A @ B, loose)
        raise KeyError
    with pytest.raises(ValueError, match="tau must be"):
        tsr.enable(-1)
    assert torch.equal(A @ B, exact)
    for _ in range(2):
        tsr.disable()
        assert torch.equal(A @ B, own)


def test_only_what_it_takes_pays_for_it_and_only_while_it_holds(device, unregistering):
    before = registered()
    with tsr.enable():
        added = registered() - before
    assert added and all(
        re.search("mm|mv|dot|cholesky|triangular|attention|convolution", x) for x in added
    )
    assert registered() == before


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_is_already_from_python_gets_the_hand_backs(device):
    (A,), key = randn(device, (48, 48)), device.upper()
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", torch.sub, key)
    try:
        with tsr.enable():
            assert not (A @ A).any()
        with tsr.enable(hand_back=False):
            assert (A @ A).any()
        assert not (A @ A).any()
    finally:
        internals.unregister(library)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": None}, "tau must be a real number"),
        ({"atol": -1}, "atol must be zero or positive"),
        ({"recovery": "tf32"}, "recovery must be one of"),
        ({"hand_back": "no"}, "hand_back must be True or False"),
    ],
)
def test_bad_options(device, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tsr.enable(**options)


def test_without_cuda_it_says_that_it_does_nothing(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.warns(RuntimeWarning, match="enable changes nothing"), tsr.enable():
        assert replacement.in_force() is None and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "complex128"])
def test_other_types_are_left_alone(device, dtype):
    (A,) = randn(device, (48, 48), dtype=getattr(torch, dtype))
    with tsr.enable(hand_back=False):
        D = A @ A
        with torch.autocast(device, torch.bfloat16):
            assert (A.real.float() @ A.real.float()).dtype == torch.bfloat16
        assert not taken()
    assert torch.equal(D, A @ A)


def test_atol_applies_to_gradients_too(device):
    A, B, G = randn(device, *[(128, 128)] * 3)
    with tsr.enable(atol=1.0, hand_back=False):
        (gradient,) = torch.autograd.grad(A.requires_grad_() @ B, A, G)
    assert torch.equal(gradient, Plan(0, atol=1.0).run(G, B.T))
    assert error(gradient, G.double() @ B.T.double()) > 100 * FP32_ERROR


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
def test_other_layouts_devices_and_subclasses_are_left_alone(device):
    from torch._subclasses.fake_tensor import FakeTensorMode

    (A,) = randn(device, (48, 48))
    nested = torch.nested.nested_tensor([A, A[:2]])

    def products():
        with FakeTensorMode() as mode:
            fake = mode.from_tensor(A)
            assert (fake @ fake).device == A.device
        assert (A.to("meta") @ A.to("meta")).is_meta
        sparse = A.to_sparse() @ A, A.to_sparse_csr() @ A
        return *sparse, torch.bmm(nested, nested.mT).to_padded_tensor(0)

    with tsr.enable():
        results = products()
    same(results, products())


def model_on(device):
    return nn.Sequential(nn.Linear(48, 40), nn.Tanh(), nn.Linear(40, 36)).to(device)


@pytest.mark.parametrize(
    ("wrap", "products"),
    [
        (lambda model: model, 6),
        (lambda model: lambda x: checkpoint(model, x, use_reentrant=True), 8),
        (lambda model: lambda x: checkpoint(model, x, use_reentrant=False, early_stop=False), 8),
        (lambda model: torch.compile(model, backend="aot_eager", fullgraph=True), 6),
    ],
    ids=["eager", "reentrant checkpoint", "checkpoint", "compiled"],
)
def test_a_training_step(device, wrap, products):
    model, (x,) = model_on(device), randn(device, (64, 48), requires_grad=True)
    reference = copy.deepcopy(model)
    with tsr.enable(hand_back=False):
        wrap(model)(x).square().sum().backward()
        assert taken() == products
    reference(x).square().sum().backward()
    same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_between_two_graphs_the_kernels_are_not_compiled(device):
    (A,), graphs = randn(device, (48, 48)), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def broken(A):
        return torch.compiler.disable(lambda x: x @ x, recursive=False)(A + 1) + 1

    with tsr.enable(hand_back=False):
        D = broken(A)
        assert taken() == 1 and len(graphs) == 2
    same(D, (A + 1) @ (A + 1) + 1)


def test_transforms_and_tracers_see_pytorchs_operators(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    A, B = randn(device, (48, 48), (48, 48))

    has_jit = hasattr(torch.jit, "trace")  # later releases have dropped it

    def everything():
        traced = [make_fx(lambda x: x @ x)(A)]
        if has_jit:
            traced.append(torch.jit.trace(lambda x: x @ x, A, check_trace=False))
        tangent = torch.func.jvp(lambda x: x @ x, (A,), (B,))[1]
        return [*(x(B) for x in traced), tangent, torch.func.grad(lambda x: (x @ x).norm())(A)]

    with tsr.enable(hand_back=False):
        results = everything()
        assert taken() == 2 + 2 * has_jit + 3 + 3
    same(results, everything())


def test_other_threads_go_through_it(device):
    (A,), results = randn(device, (48, 48)), []
    with tsr.enable(2e-3, hand_back=False):
        thread = threading.Thread(target=lambda: results.append(A @ A))
        thread.start()
        thread.join()
    assert torch.equal(results[0], Plan(2e-3).run(A, A))


def test_the_operators_and_intercept_keep_their_own_tau(device):
    A, B = randn(device, (48, 48), (48, 48))
    with tsr.enable(2e-3, hand_back=False):
        with watch() as log:
            results = [A @ B]
        results.append(tsr.matmul(A, B, 0))
        assert not taken() and calls(log) == 1
    assert all(torch.equal(x, Plan(0).run(A, B)) for x in results)


@pytest.mark.parametrize("use_gelu", [False, True])
def test_the_product_in_a_fused_transformer_layer(device, use_gelu):
    A, B, bias = randn(device, (40, 48), (48, 36), (36,))
    with tsr.enable(hand_back=False):
        D = torch._addmm_activation(bias, A, B, use_gelu=use_gelu)
        assert taken() == 1
    same(D, torch._addmm_activation(bias, A, B, use_gelu=use_gelu))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_and_its_cuda_graphs(mode, scored, replace_on):
    device = replace_on("cuda")
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).to(device)
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    with tsr.enable(2e-3, hand_back=False):
        for x in randn(device, *[(256, 256)] * 4):
            exact = copy.deepcopy(model).double()
            exact(x.double()).sum().backward()
            before = taken()
            model.zero_grad()
            compiled(x).sum().backward()
            # Only FP16 errs so much, so a replay too has run the library's kernels.
            assert 100 * FP32_ERROR < error(model[0].weight.grad, exact[0].weight.grad) < 2e-3
            model.zero_grad()
        assert taken() - before == (5 if mode == "default" else 0)
