"""A checkpoint recomputes as its forward pass ran under `intercept`. Gradients have no atol."""

import contextlib
import functools
import gc
import weakref

import pytest
from torch_cases import FP32_ERROR, calls, error, randn, torch, tsr, watch

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.filterwarnings("ignore:no GPU", "ignore:Using backward.. with create")


class Block(torch.nn.Module):
    """Notes each result of its product, and the gradient that reaches it."""

    def __init__(self, device):
        super().__init__()
        self.x, self.weight = randn(device, (160, 160), (160, 160), requires_grad=True)
        self.results, self.gradients = [], []

    def forward(self, x):
        y = x @ self.weight
        self.results.append(y.detach())
        if y.requires_grad:
            y.register_hook(self.gradients.append)
        return y.sin()

    def forward_error(self, run):
        return error(self.results[run], self.x.double() @ self.weight.double())

    def gradient_error(self):
        (grad,) = self.gradients
        return error(self.x.grad, grad.double() @ self.weight.double().T)


class HandWritten(torch.autograd.Function):
    """A checkpoint as training frameworks write their own."""

    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach().requires_grad_()
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.module(ctx.x).backward(grad)
        return None, ctx.x.grad


class Decorated(HandWritten):
    forward = staticmethod(torch.amp.custom_fwd(HandWritten.forward, device_type="cpu"))


def with_other_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        y = function(x)
    return y.exp()


reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": lambda block, x: reentrant(block.forward, x),
    "non-reentrant": lambda block, x: non_reentrant(block.forward, x),
    "nested": lambda block, x: reentrant(lambda x: non_reentrant(block.forward, x), x),
    "twice non-reentrant": lambda block, x: non_reentrant(
        lambda x: non_reentrant(block.forward, x).exp(), x
    ),
    "over other hooks": lambda block, x: non_reentrant(with_other_hooks, block.forward, x),
    "hand-written": HandWritten.apply,
    "decorated": Decorated.apply,
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_recomputation_has_the_forwards_bits(device, name, create_graph):
    block = Block(device)
    with tsr.intercept(0, atol=1.0):
        CHECKPOINTS[name](block, block.x).sum().backward(create_graph=create_graph)
    first, *again = block.results
    assert again and all(torch.equal(first, y) for y in again)
    assert block.gradient_error() < FP32_ERROR < 1e-5 < block.forward_error(0)


def test_a_gradient_inside_a_checkpointed_module_has_no_atol(device):
    block, forces = Block(device), []

    class Forces(torch.nn.Module):
        def forward(self, x):
            forces.extend(torch.autograd.grad(x @ block.weight, x, x, create_graph=True))
            return forces[-1].sin()

    with tsr.intercept(0, atol=1.0):
        non_reentrant(Forces(), block.x).sum().backward()
    exact = block.x.double() @ block.weight.double().T
    assert len(forces) >= 2 and all(error(x, exact) < FP32_ERROR for x in forces)


def test_a_frozen_transformer_layer_is_not_fused_when_recomputed(device):
    layer = torch.nn.TransformerEncoderLayer(48, 2, 64, batch_first=True, device=device)
    layer.eval().requires_grad_(False)
    (x, scale), results = randn(device, (2, 40, 48), (48,)), []

    def block(scale):
        results.append(layer(x))
        return results[-1] * scale

    with tsr.intercept(2e-3):
        non_reentrant(block, scale.requires_grad_()).sum().backward()
    assert torch.equal(*results)


@pytest.mark.parametrize("around", [contextlib.nullcontext, tsr.intercept], ids=["none", "other"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_recomputation_outside_the_block_has_the_forwards_bits(device, name, around):
    block = Block(device)
    with watch(2e-3) as log:
        loss = CHECKPOINTS[name](block, block.x).sum()
    with around():
        loss.backward()
    first, *again = block.results
    assert again and all(torch.equal(first, y) for y in again) and block.forward_error(0) > 1e-5
    assert calls(log) == 1 and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("name", ["reentrant", "non-reentrant", "nested"])
def test_what_ran_outside_a_block_is_recomputed_outside_it(device, name):
    block = Block(device)
    loss = CHECKPOINTS[name](block, block.x).sum()
    with tsr.intercept(2e-3):
        loss.backward()
    first, *again = block.results
    assert again and all(torch.equal(first, y) for y in again) and block.gradient_error() > 1e-5


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant], ids=["reentrant", "non-reentrant"])
def test_a_block_inside_a_checkpoint_does_not_spread(device, wrap):
    inside, outside = Block(device), Block(device)

    def function(x):
        with tsr.intercept(2e-3):
            x = inside(x)
        return outside(x)

    wrap(function, inside.x).sum().backward()
    assert torch.equal(*inside.results) and torch.equal(*outside.results)


def test_a_convolution_is_recomputed_without_tf32_too(device):
    (x, weight), seen = randn(device, (1, 2, 8), (2, 2, 3), requires_grad=True), []

    def function(x):
        seen.append(torch.backends.cudnn.allow_tf32)
        return torch.conv1d(x, weight).sin()

    with tsr.intercept():
        loss = non_reentrant(function, x).sum()
    loss.backward()
    assert seen == [False, False] and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", ["reentrant", "non-reentrant", "hand-written"])
def test_a_checkpoints_inputs_are_freed_with_its_result(name):
    block = Block("cpu")
    gc.disable()
    try:
        x = block.x + 1
        with tsr.intercept():
            y = CHECKPOINTS[name](block, x)
        memory = weakref.ref(x.untyped_storage())
        del x, y
        assert memory() is None
    finally:
        gc.enable()


def test_context_fn_may_open_a_block_for_the_recomputation(device):
    def contexts():
        return tsr.intercept(0, atol=1.0), tsr.intercept(0, atol=1.0)

    block = Block(device)
    non_reentrant(block, block.x, context_fn=contexts).sum().backward()
    assert torch.equal(*block.results) and block.forward_error(1) > 1e-5


@pytest.mark.parametrize("how", ["partial", "a decorator that has run before"])
def test_a_wrapped_forward_has_its_backward_in_the_block(device, how):
    def decorate(function):
        return lambda *args: function(*args)

    x, a = randn(device, (8, 8), (8, 8), requires_grad=True)
    with watch():
        decorate(torch.mm)(x, a)
    wrap = functools.partial if how == "partial" else decorate

    class Wrapped(torch.autograd.Function):
        forward = staticmethod(wrap(lambda ctx, x: x @ a))
        backward = staticmethod(
            lambda ctx, _: x.new_full(x.shape, torch._C._len_torch_dispatch_stack())
        )

    with watch():
        y = Wrapped.apply(x)
    assert torch.autograd.grad(y.sum(), x)[0].all()
