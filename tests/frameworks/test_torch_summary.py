"""complex64 products under `enable`, and its account of what it took."""

import pytest
from torch_cases import randn, same, taken, torch, tsr

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture
def device(device, replace_on):
    return replace_on(device)


COMPLEX = {
    "plain": lambda a, b: a @ b,
    "conjugated": lambda a, b: a.conj() @ b.mH,
    "transposed": lambda a, b: a.T @ b.T,
    "Gram": lambda a, b: a.mH @ a + b,
    "symmetric": lambda a, b: a @ a.T + b,
    "addmm": lambda a, b: torch.addmm(b[0].conj(), a, b, alpha=2, beta=-0.5),
    "batch": lambda a, b: a.view(2, 48, 96) @ b.view(2, 48, 96).mH,
    "vector": lambda a, b: a.mH @ b[:, 0],
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_products_and_their_gradients(device, name):
    def outcome(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = COMPLEX[name](*inputs)
        return [result, *torch.autograd.grad(result, inputs, result.detach().flip(0))]

    a, b = randn(device, (96, 96), (96, 96), dtype=torch.complex64)
    exact = [x.cfloat() for x in outcome(a.cdouble(), b.cdouble())]
    with tsr.enable(hand_back=False) as enabled:
        same(outcome(a, b), exact)
    assert list(enabled.summary()["complex products"]) == ["taken"]


def test_a_compiled_complex_product(device):
    a, b = randn(device, (96, 96), (96, 96), dtype=torch.complex64)
    backend = "inductor" if device == "cuda" else "aot_eager"
    with tsr.enable(hand_back=False):
        ours = torch.compile(COMPLEX["conjugated"], backend=backend)(a, b)
        assert taken() == 1
    same(ours, a.conj() @ b.mH)


def test_odd_complex_calls_are_pytorchs(device):
    a, b = randn(device, (96, 96), (96, 96), dtype=torch.complex64)
    calls = (
        lambda: torch.addmm(a, a, b, alpha=1j),
        lambda: torch.mm(a, b, out=torch.empty_like(a).T),
        lambda: a.clone().conj().addmm_(a, b),
    )
    for call in calls:
        with tsr.enable(hand_back=False):
            ours = call()
        same(ours, call())


def test_the_summary_gives_calls_shares_and_reasons(device, monkeypatch):
    large, small = randn(device, (256, 256), (128, 128))
    monkeypatch.setattr("tsr_cutlass._torch.hand_back.LEAST_SIZE", 256**4)
    monkeypatch.setattr("tsr_cutlass._torch.hand_back.of_product", lambda *_: "")
    with tsr.enable() as enabled:
        assert not enabled.summary() and "No product" in str(enabled.summary())
        large @ large, small @ small, small @ small, small.double() @ small.double()
        torch.addmm(large, large, large, alpha=0)
        before = enabled.summary()
        torch.linalg.cholesky(torch.eye(64, device=device))
    large @ large
    assert {outcome: (x.calls, x.share) for outcome, x in before["products"].items()} == {
        "taken": (1, 8 / 19),
        "an odd or invalid call": (1, 8 / 19),
        "PyTorch would finish sooner": (2, 2 / 19),
        "the type is float64": (1, 1 / 19),
    }
    assert list(before) == ["products"] and before.share_taken == 8 / 19
    after = enabled.summary()
    assert after["products"]["taken"][:2] == (1, 2 * 256**3)
    assert after["Cholesky"]["PyTorch would finish sooner"].calls == 1
    assert all(x in str(after) for x in ("went back: the type is", "cpp_wrapper", "AOTInductor"))


@pytest.mark.gpu
def test_counting_does_not_wait_for_the_gpu(replace_on):
    (a,) = randn(replace_on("cuda"), (2048, 2048))
    with tsr.enable() as enabled:
        a @ a
        torch.cuda._sleep(10**9)
        a @ a
        assert enabled.summary()["products"]["taken"].calls == 2
        assert not torch.cuda.current_stream().query()
