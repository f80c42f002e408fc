"""`linear` and `matmul` with an epilogue that has extra outputs, and their gradients."""

import functools

import numpy as np
import pytest
from torch_cases import randn, same, torch, tsr

from tsr_cutlass import Plan, epilogues
from tsr_cutlass.errors import EpilogueError

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


def cross_entropy(logits, labels):
    picked = epilogues.where(epilogues.column(logits) == labels, logits, 0)
    return None, {
        "picked": epilogues.reduce_sum(picked, per="row"),
        "total": epilogues.reduce_logsumexp(logits, per="row"),
        "guess": epilogues.reduce_argmax(logits, per="row"),
    }


def loss_of(x, weight, bias, labels):
    result, parts = tsr.linear(x, weight, bias, epilogue=cross_entropy, labels=labels[..., None])
    assert result is None
    return parts["total"] - parts["picked"], parts["guess"]


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_fused_cross_entropy_trains(device, compiles):
    inputs = randn(device, (3, 50, 40), (170, 40), (170,), requires_grad=True)
    labels = torch.randint(170, (3, 50), device=device)
    function = torch.compile(loss_of, backend="aot_eager", fullgraph=True) if compiles else loss_of
    loss, guess = function(*inputs, labels)
    logits = torch.nn.functional.linear(*(x.double() for x in inputs))
    exact = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none").float()
    same(loss, exact, 1e-5)
    assert torch.equal(guess, logits.argmax(-1))
    same(*(torch.autograd.grad(y.square().sum(), inputs) for y in (loss, exact)), 1e-5)


def test_logsumexp_has_a_gradient_for_huge_and_masked_rows():
    x = torch.tensor([[1e30, 1e30, 0], [0, 0, 0], [1, 1, 1]], requires_grad=True)
    mask = torch.tensor([[0, 0, 0], [-np.inf] * 3, [0, -np.inf, 0]])
    _, extras = tsr.matmul(
        x, torch.eye(3), epilogue=lambda acc, mask: epilogues.logsumexp(acc + mask), mask=mask
    )
    (grad,) = torch.autograd.grad(extras["logsumexp"], x, torch.ones(3))
    assert grad.tolist() == [[0.5, 0.5, 0], [0, 0, 0], [0.5, 0, 0.5]]


def reducing(name, pairs, acc, gain):
    y = (acc[..., 1::2] if pairs else acc) * gain
    reduce = getattr(epilogues, f"reduce_{name}")
    return y, {per: reduce(y, per) for per in ("row", "column", "tile")}


@pytest.mark.parametrize(
    ("name", "pairs", "shapes"),
    [
        ("logsumexp", False, ((2, 130, 3), (3, 5))),
        ("logsumexp", True, ((4, 3), (3, 132))),
        ("sum", False, ((3,), (2, 3, 5))),
        ("max", False, ((4, 3), (3,))),
        ("min", False, ((3,), (3,))),
    ],
    ids=str,
)
def test_every_reduction_has_derivatives(name, pairs, shapes):
    def function(A, B, gain):
        y, extras = tsr.matmul(A, B, epilogue=functools.partial(reducing, name, pairs), gain=gain)
        return y, *extras.values()

    torch.manual_seed(0)
    inputs = randn("cpu", *shapes, (), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    same(torch.func.vjp(function, *inputs)[0], function(*inputs), 1e-12)  # which runs unfused


def test_a_reduction_of_nothing():
    A, B = torch.ones(2, 3, requires_grad=True), torch.ones(3, 0)
    total = tsr.matmul(A, B, epilogue=epilogues.logsumexp)[1]["logsumexp"]
    assert total.tolist() == [-np.inf] * 2
    assert not torch.autograd.grad(total.sum(), A)[0].any()


def test_the_operator_keeps_pytorchs_rules():
    from tsr_cutlass._torch import fusion, serialization

    def epilogue(acc):
        first = epilogues.reduce_argmin(acc, "column")
        return -acc, {"first": first, "product": 2 * acc, "sum": epilogues.reduce_sum(acc, "tile")}

    A, B = randn("cpu", (2, 130, 3), (3, 5), requires_grad=True)
    encoded = serialization.encode(serialization.trace(epilogue, ()), {})
    arguments = A, B, None, *encoded, False, False, 0.0, 0.0, "auto", "numpy"
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(fusion.operator, arguments, test_utils=checks)
    _, expected = Plan(epilogue=epilogue, backend="numpy").run(A.detach(), B.detach())
    torch.testing.assert_close(tsr.matmul(A, B, epilogue=epilogue)[1], expected)


def test_gradients_need_room_for_the_product():
    A = torch.ones(2, 2, requires_grad=True)
    product = functools.partial(tsr.matmul, A, A, epilogue=lambda x: (x, dict.fromkeys("abcd", x)))
    with torch.no_grad():
        assert list(product()[1]) == list("abcd")
    with pytest.raises(EpilogueError, match="the limit is 3 with gradients"):
        product()
