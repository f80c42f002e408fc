"""The device that a PyTorch test runs on."""

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, scored):
    """Small products take the scored path, or else a GPU would ignore tau."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


@pytest.fixture
def replace_on(monkeypatch):
    """After `replace_on("cpu")`, `enable` replaces the CPU's kernels, and hands back what an H100
    would. Whatever is enabled ends with the test."""
    from torch_cases import H100, hand_back, torch, tsr

    from tsr_cutlass._torch.policy import Policy

    def choose(device):
        if device == "cpu":
            monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
            monkeypatch.setattr(hand_back, "rates_of", lambda device: H100)
            monkeypatch.setattr(Policy.__init__, "__defaults__", ("cpu",))
        elif not torch.cuda.is_available():
            pytest.skip("needs PyTorch with CUDA")
        return device

    yield choose
    tsr.disable()


@pytest.fixture
def unregistering(monkeypatch):
    """`disable` removes the kernels, although pytest may have idle threads."""
    from torch_cases import tsr

    monkeypatch.setattr("tsr_cutlass._torch.internals.is_only_thread", lambda: True)
    tsr.disable()
    yield
    tsr.disable()


@pytest.fixture
def without_shortcut(unregistering, monkeypatch):
    monkeypatch.setattr("tsr_cutlass._torch.shortcut.load", lambda: None)


@pytest.fixture
def inductor():
    """The backend's name. It spares Inductor its probe of the CPU's vector instructions, which
    compiles a program and starts a Python for each instruction set."""
    with pytest.importorskip("torch._inductor.config").patch({"cpp.vec_isa_ok": False}):
        yield "inductor"
