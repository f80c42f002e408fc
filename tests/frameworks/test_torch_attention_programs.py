"""Attention inside PyTorch programs: every spelling, and the features that must keep working."""

import contextlib
import math

import pytest
from helpers import settled_memory
from torch_cases import raise_pytorchs_errors, torch, tsr

pytest.importorskip("torch.utils.checkpoint")
nn, sdpa = torch.nn, torch.nn.functional.scaled_dot_product_attention
checkpoint = torch.utils.checkpoint.checkpoint
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_hopper(sm90, torch):
    torch.manual_seed(0)
    torch.compiler.reset()


@contextlib.contextmanager
def taking(calls=None):
    with tsr.enable(hand_back=False) as enabled:
        yield
    taken = enabled.summary()["attention"]["taken"].calls
    assert taken == calls if calls else taken


def randn(*shapes):
    return [torch.randn(x, device="cuda", requires_grad=True) for x in shapes]


def mask(*shape):
    return torch.rand(shape, device="cuda") < 0.7


def with_gradients(function, inputs):
    out = function(*inputs)
    weights = torch.arange(out.numel(), device="cuda").cos().view(out.shape).to(out)
    return [out, *torch.autograd.grad(out, inputs, weights)]


def close(found, wanted, limit=3e-6):
    for x, y in zip(found, wanted, strict=True):
        assert x.shape == y.shape and (x - y).norm() <= limit * y.norm()


PLAIN, GROUPED = [(2, 4, 150, 32)] * 3, [(2, 6, 150, 32), (2, 2, 99, 32), (2, 3, 99, 40)]
SPELLINGS = {
    "plain": (PLAIN, {}),
    "a boolean mask": (PLAIN, {"attn_mask": (2, 1, 150, 150)}),
    "a padding mask": (PLAIN, {"attn_mask": (2, 1, 1, 150)}),
    "a bias for each head": ([*PLAIN, (4, 150, 150)], {}),
    "a bias for each key": ([*PLAIN, (1, 150)], {}),
    "grouped": (GROUPED, {"enable_gqa": True, "is_causal": True}),
    "grouped, with a mask": (GROUPED, {"enable_gqa": True, "attn_mask": (150, 99)}),
    "grouped, with a bias": ([*GROUPED, (2, 1, 150, 99)], {"enable_gqa": True, "scale": 0.3}),
    "one head of keys": ([(2, 4, 150, 32), (2, 1, 99, 32), (1, 1, 99, 32)], {}),
    "two dimensions": ([(150, 32)] * 3, {"is_causal": True}),
    "three dimensions": ([(3, 150, 32)] * 3, {"attn_mask": (3, 1, 150)}),
    "five dimensions": ([(2, 3, 2, 70, 32)] * 3, {"attn_mask": (2, 1, 1, 70, 70)}),
}


def spelled(name):
    shapes, options = SPELLINGS[name]
    options = {x: mask(*y) if x == "attn_mask" else y for x, y in options.items()}
    return lambda *x: sdpa(*x, **options), randn(*shapes)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(name):
    function, inputs = spelled(name)
    with taking(2):
        found = with_gradients(function, inputs)
    close(found, with_gradients(function, [x.double() for x in inputs]))
    assert found[0].stride() == function(*inputs).stride()
    for mode in torch.no_grad, torch.inference_mode:
        with taking(1), mode():
            assert torch.equal(function(*inputs), found[0])


def test_strided_rows_and_an_expanded_gradient():
    inputs = randn(*[(2, 4, 32, 150)] * 3, (150, 150))

    def gradients(*x):
        return torch.autograd.grad(sdpa(*(y.mT for y in x)).sum(), x)

    with taking(2):
        found = gradients(*inputs)
    close(found, gradients(*(x.double() for x in inputs)))


@pytest.mark.parametrize("name", ["a padding mask", "grouped, with a bias"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(name, dynamic):
    function, inputs = spelled(name)
    if not dynamic:  # which leaves an unfused graph in the cache
        with_gradients(torch.compile(function, fullgraph=True, dynamic=False), inputs)
        torch.compiler.reset()
    with taking(2):
        found = with_gradients(torch.compile(function, fullgraph=True, dynamic=dynamic), inputs)
    close(found, with_gradients(function, inputs))


@pytest.mark.parametrize("shapes", [PLAIN, GROUPED])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(shapes, is_reentrant):
    def attend(*x):
        return sdpa(*x, dropout_p=0.2, enable_gqa=True).sin()

    inputs, found = randn(*shapes), []
    for function in attend, lambda *x: checkpoint(attend, *x, use_reentrant=is_reentrant):
        torch.manual_seed(1)
        own = [x.detach().requires_grad_() for x in inputs]
        with taking():
            function(*own).sum().backward()
        found.append([x.grad for x in own])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("ours_first", [False, True])
def test_either_side_may_run_either_pass(ours_first):
    inputs = randn(*[(2, 3, 131, 64)] * 3)

    def run(forward, backward):
        torch.manual_seed(1)
        with forward:
            out = sdpa(*inputs, dropout_p=0.2, is_causal=True)
        with backward:
            return (
                out,
                *torch.autograd.grad(out, inputs, out.detach()),
                torch.rand(9, device="cuda"),
            )

    theirs = contextlib.nullcontext()
    close(run(*(taking(1), theirs)[:: 1 if ours_first else -1]), run(theirs, theirs), 1e-5)


def test_both_passes_drop_the_same_of_more_than_four_billion_scores():
    q, k, v = randn(*[(9, 8, 8192, 8)] * 3)
    with taking(2):
        out = sdpa(q, k, v, dropout_p=0.2)
        (d_v,) = torch.autograd.grad(out.sum(), v)
    close([(d_v * v).sum(-2)], [out.sum(-2)], 1e-5)  # attention is linear in v


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_cuda_graph(dropout):
    inputs, graph = randn(*PLAIN), torch.cuda.CUDAGraph()

    def run():
        q, k, v = (x.detach().requires_grad_() for x in inputs)
        out = sdpa(q, k, v, dropout_p=dropout)
        return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    with taking():
        eager = run()
        with torch.cuda.graph(graph):
            out, d_v = run()
    replays = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        graph.replay()
        replays.append(out.clone())
        # Attention is linear in v, so this holds only if both passes dropped the same scores.
        torch.testing.assert_close((d_v * inputs[2]).sum(-2), out.sum(-2), rtol=0, atol=1e-4)
    assert torch.equal(replays[0], replays[2])
    assert torch.equal(replays[0], replays[1]) == torch.equal(out, eager[0]) == (not dropout)


@pytest.mark.parametrize("name", ["grouped, with a bias", "three dimensions"])
def test_what_unfused_attention_allows_still_works(name):
    function, inputs = spelled(name)
    q, *rest = inputs

    def twice(inputs=inputs):
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    def batched():
        out = function(*inputs)
        return torch.autograd.grad(out, q, torch.stack([out, out.cos()]), is_grads_batched=True)

    uses = (
        twice,
        batched,
        lambda: make_fx(lambda *x: twice(x))(*inputs)(*inputs),
        lambda: torch.func.jvp(lambda x: function(x, *rest), (q,), (q.cos(),)),
        lambda: [torch.func.vmap(lambda x: function(x, *rest))(torch.stack([q, -q]))],
        lambda: torch.autograd.grad(function(*inputs).relu_().view(-1).sum(), q),
    )
    for use in uses:
        with tsr.enable(hand_back=False):
            found = use()
        close(found, use(), 1e-5)


def test_unfused_attention_is_counted_and_ignores_tau():
    q, k, v = randn(*[(2, 256, 256)] * 3)
    with tsr.enable(2e-3, hand_back=False) as enabled:
        found = sdpa(q, k, v)
    close([found], [sdpa(q.double(), k.double(), v.double())])
    assert "width" in " ".join(enabled.summary()["attention"])


def test_a_second_derivative_sees_the_same_dropout():
    inputs = randn(*GROUPED)
    with taking():
        out = sdpa(*inputs, dropout_p=0.3, enable_gqa=True).square().sum()
        close(torch.autograd.grad(out, inputs, create_graph=True), torch.autograd.grad(out, inputs))


@pytest.mark.parametrize("masks", ["", "padding", "causal", "padding and causal"])
@pytest.mark.parametrize("trains", [False, True])
def test_multihead_attention(masks, trains):
    layer = nn.MultiheadAttention(64, 4, batch_first=True, device="cuda").train(trains)
    x, options = torch.randn(3, 100, 64, device="cuda"), {"need_weights": False}
    if "padding" in masks:
        options["key_padding_mask"] = (torch.arange(100) >= torch.tensor([[100], [50], [7]])).cuda()
    if "causal" in masks:
        options["attn_mask"] = torch.ones(100, 100, dtype=torch.bool, device="cuda").triu(1)
    with torch.set_grad_enabled(trains):
        with taking(1):
            found, weights = layer(x, x, x, **options)
        close([found], layer(x, x, x, **options)[:1])
    assert weights is None


def test_a_transformer_layer_in_inference():
    layer = nn.TransformerEncoderLayer(64, 4, batch_first=True, device="cuda").eval()
    x, causal = torch.randn(3, 100, 64, device="cuda"), torch.full((100, 100), -math.inf).triu(1)
    with torch.inference_mode():
        with taking(1):
            found = layer(x, causal.cuda())
        close([found], [layer(x, causal.cuda())])


def test_bad_input_gets_pytorchs_errors():
    q, k, v = randn(*GROUPED)
    calls = (
        lambda: sdpa(q, k, v),
        lambda: sdpa(q[:, :5], k, v, enable_gqa=True),
        lambda: sdpa(q, k[..., :8], v, enable_gqa=True),
        lambda: sdpa(q, k, v.double(), enable_gqa=True),
        lambda: sdpa(q, k.cpu(), v, enable_gqa=True),
        lambda: sdpa(q, k, v, mask(5, 5), enable_gqa=True),
        lambda: sdpa(q, k, v, mask(150, 99), is_causal=True, enable_gqa=True),
        lambda: sdpa(q, q, q, mask(150, 150).int()),
        lambda: sdpa(q, q, q, mask(5, 5)),
        lambda: sdpa(q[0, 0, 0], q, q),
    )
    raise_pytorchs_errors(calls)


def test_bits_repeat_and_the_workspace_is_linear():
    inputs = randn((1, 8, 16384, 64), *[(1, 2, 16384, 64)] * 2)
    before = settled_memory(torch)
    with taking():
        runs = [with_gradients(lambda *x: sdpa(*x, enable_gqa=True), inputs) for _ in range(2)]
    assert all(map(torch.equal, *runs))
    assert torch.cuda.max_memory_allocated() - before < 24 * inputs[0].nbytes
