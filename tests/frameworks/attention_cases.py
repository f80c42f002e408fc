"""What the tests of attention share."""

import math

from torch_cases import torch, tsr

from bench.accuracy_rule import shortfalls

aten, sdpa = torch.ops.aten, torch.nn.functional.scaled_dot_product_attention
NAMES = "out", "d_q", "d_k", "d_v", "d_bias"


def fused(q, k, v, bias=None, dropout_p=0.0, is_causal=False, scale=None):
    """On a CPU, `sdpa` never comes down to the operator that the library takes."""
    if q.is_cuda:
        return sdpa(q, k, v, bias, dropout_p, is_causal, scale=scale)
    bias = bias if bias is None else bias.expand(*q.shape[:3], k.shape[2])
    operator = aten._scaled_dot_product_efficient_attention
    return operator(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]


def unfused(q, k, v, bias=None, is_causal=False, scale=None, factors=1):
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + (0 if bias is None else bias)
    if is_causal:
        s = s.where(torch.ones_like(s, dtype=torch.bool).tril(), -math.inf)
    if s.dtype is torch.float64:  # or else even its gradient would cancel where one key dominates
        top = s.amax(-1, keepdim=True)
        s = s - top.where(top.isfinite(), 0)
    return aten._safe_softmax(s, -1) * factors @ v


def outcome(function, x, dtype=torch.float32, **options):
    """The result, and the gradient of each input."""
    given = [y for y in (x.q, x.k, x.v, x.bias) if y is not None]
    inputs = [y.detach().to(dtype).requires_grad_() for y in given]
    out = function(*inputs, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, x.d_out.to(dtype))]


def ours(x, function=fused, **options):
    with tsr.enable(1e-2, hand_back=False) as enabled:
        found = outcome(function, x, **options)
    assert {outcome: x.calls for outcome, x in enabled.summary()["attention"].items()} == {
        "taken": 2
    }
    return found


def pytorchs(x, **options):
    """Its fused float32 attention. The CPU's has no gradient for a bias."""
    if x.q.is_cuda:
        return outcome(fused, x, **options)
    found = outcome(unfused, x, **options)
    if x.bias is None:
        return outcome(sdpa, x, **options)
    if not options.get("is_causal"):
        found[:4] = outcome(lambda *y: sdpa(*y, x.bias, **options), type(x)(x.q, x.k, x.v, x.d_out))
    return found


def complaints(found, theirs, exact):
    each = zip(NAMES, found, theirs, exact, strict=False)
    return [f"{name}: {x}" for name, *arrays in each for x in shortfalls(*arrays)]


def check(x, **options):
    found, theirs = ours(x, **options), pytorchs(x, **options)
    wrong = complaints(found, theirs, outcome(unfused, x, torch.float64, **options))
    assert not wrong, wrong
    assert not x.q.is_cuda or [y.stride() for y in found] == [y.stride() for y in theirs]
    return found
