"""The native kernel that hands small calls back, and `enable` where it cannot be built."""

import contextlib
import functools
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from torch_cases import default_flags, randn, replacement, torch, tsr

from tsr_cutlass._torch import internals, shortcut, summary

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture
def device(device, replace_on, unregistering):
    return replace_on(device)


@pytest.fixture
def load_anew(monkeypatch):
    """After `load_anew()`, `enable` looks for the shortcut as a new process would."""
    load = shortcut.load.__wrapped__
    return lambda: monkeypatch.setattr(shortcut, "load", functools.cache(load))


@contextlib.contextmanager
def python_kernels():
    entered = []
    sys.setprofile(lambda x, event, _: entered.extend([x] * (x.f_code.co_name == "kernel")))
    try:
        yield entered
    finally:
        sys.setprofile(None)


def convolutions(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(4, 6, 3, 2),
        torch.nn.Conv2d(6, 6, 3, groups=3, padding=2).requires_grad_(False),
        torch.nn.ConvTranspose2d(6, 5, 2, 2),
    ).to(device, dtype)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        y = layers(*randn(device, (2, 4, 9, 11), dtype=dtype))
        gradients = torch.autograd.grad(y.sum(), [layers[0].weight, layers[2].bias])
        torch.backends.cudnn.allow_tf32 = True
        return [y, *gradients, layers[2](y.new_ones(1, 6, 2, 3))]


def products(device, dtype=torch.float32):
    torch.manual_seed(0)
    long = torch.randn(2**17, device=device, dtype=dtype)
    a, b, c, v = randn(device, (2, 5, 7), (2, 7, 3), (2, 5, 3), (7,), dtype=dtype)
    return [
        *(a @ b, a[0] @ b[0], a[0] @ v, v @ v, long[None] @ long[:, None]),
        torch.addmm(c[0], a[0], b[0], beta=2, alpha=3),
        torch.baddbmm(c, a, b, out=torch.empty_like(c)),
        torch.mm(a[0], b[0], out=torch.empty_like(c[0])),
        c[0, :, 0].clone().addmv_(a[0], v),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("calls", [products, convolutions])
def test_it_gives_what_the_python_kernels_give(device, request, calls, dtype):
    if device == "cuda":
        request.getfixturevalue("sm90")

    def outcome():
        with default_flags(), tsr.enable():
            calls(device, getattr(torch, dtype))  # Python decides some of them, the first time
        with default_flags(), tsr.enable() as enabled, python_kernels() as entered:
            results = calls(device, getattr(torch, dtype))
        return results, enabled.summary(), entered

    results, counts, entered = outcome()
    request.getfixturevalue("without_shortcut")
    expected, counted, all_entered = outcome()
    assert all_entered and not entered
    assert counts == counted and all(map(torch.equal, results, expected))


@pytest.mark.parametrize("change", ["shape", "strides", "setting", "gradient", "hand_back", "tau"])
def test_a_call_that_differs_is_decided_anew(device, request, change):
    if device == "cuda":
        request.getfixturevalue("sm90")

    def asks(images=3, order=(0, 1, 2), padding=(0,), wanted=(True, False, False), **settings):
        d_y, x, w = randn(device, (3, 4, 3 + 2 * padding[0]), (3, 2, 5), (4, 2, 3))
        d_y, x = d_y[:images], x[:images].permute(order).contiguous().permute(order)
        with tsr.enable(**settings), python_kernels() as entered:
            options = [1], padding, [1], False, [0], 1, wanted
            torch.ops.aten.convolution_backward(d_y, x, w, None, *options)
        return bool(entered)

    other = {
        "shape": {"images": 2},
        "strides": {"order": (0, 2, 1)},
        "setting": {"padding": (1,)},
        "gradient": {"wanted": (False, True, False)},
        "hand_back": {"hand_back": False},
        "tau": {"tau": 0.123},
    }[change]
    asks()
    assert not asks() and asks(**other)


@pytest.mark.parametrize("reason", [summary.NOT_HOPPER, summary.NO_GAIN])
@pytest.mark.filterwarnings("ignore:enable.. gains no speed")
def test_what_another_card_cannot_gain_on_stays_out_of_python(
    replace_on, unregistering, monkeypatch, reason
):
    x, w, v = randn(replace_on("cpu"), (1, 7, 23), (3, 7, 2), (2**17,))
    monkeypatch.setattr("tsr_cutlass._torch.launching.hopper", lambda _: None)
    call = (lambda: v @ v) if reason == summary.NO_GAIN else (lambda: torch.conv1d(x, w))
    with tsr.enable(recovery="fp32") as enabled:
        call()
        with python_kernels() as entered:
            call()
    (counts,) = enabled.summary().values()
    assert not entered and counts[reason].calls == 2


def test_a_verdict_belongs_to_the_policy_that_gave_it(replace_on, unregistering):
    x, w = randn(replace_on("cpu"), (1, 7, 29), (3, 7, 2))

    def switch(frame, event, _):  # as another thread might, while this one waits for the GIL
        if frame.f_code.co_name == "kernel" and event == "call":
            tsr.enable()

    tsr.enable(hand_back=False)
    sys.setprofile(switch)
    try:
        torch.conv1d(x, w)
    finally:
        sys.setprofile(None)
    with tsr.enable(hand_back=False) as enabled:
        torch.conv1d(x, w)
    assert list(enabled.summary()["convolution"]) == ["taken"]


def test_each_policy_counts_its_own_calls(device):
    (a,) = randn(device, (4, 4))
    with tsr.enable() as outer:
        a @ a
        with tsr.enable(1e-2) as inner:
            a @ a, a @ a
            assert [x.calls for x in outer.summary()["products"].values()] == [1]
        a @ a, a @ a
    a @ a
    assert [x.calls for x in outer.summary()["products"].values()] == [3]
    assert [x.calls for x in inner.summary()["products"].values()] == [2]


def test_kernels_that_outlast_disable_stay_out_of_python(device, monkeypatch):
    with monkeypatch.context() as patch, tsr.enable(hand_back=False):
        patch.setattr(internals, "is_only_thread", lambda: False)
        tsr.disable()
        with python_kernels() as entered:
            products(device)
    assert not entered


def test_a_cached_shortcut_needs_no_compiler(device, monkeypatch, load_anew):
    assert shortcut.load()
    monkeypatch.setattr(shutil, "which", lambda _: None)
    load_anew()
    assert shortcut.load()


@pytest.mark.parametrize("fault", ["no g++", "g++ failed", "cannot write"])
def test_enable_works_without_it(device, monkeypatch, tmp_path, capsys, load_anew, fault):
    (source := tmp_path / "shortcut.cpp").write_text("#error of another PyTorch\n")
    monkeypatch.setattr(shortcut, "SOURCE", source)
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(source if fault == "cannot write" else tmp_path))
    if fault == "no g++":
        monkeypatch.setattr(shutil, "which", lambda _: None)
    load_anew()
    expected = products(device)
    with tsr.enable() as enabled:
        assert all(map(torch.equal, products(device), expected))
    assert list(enabled.summary()["products"]) == ["PyTorch would finish sooner"]
    said = capsys.readouterr().err
    assert not said if fault == "no g++" else fault in said
    if fault == "g++ failed":
        load_anew()
        assert not shortcut.load() and "building" not in capsys.readouterr().err
        assert "of another PyTorch" in next(tmp_path.glob("*/*.log")).read_text()


def test_an_interrupted_build_leaves_no_kernel(device, monkeypatch):
    monkeypatch.setattr(shortcut, "load", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt) as _traceback:  # which a notebook would keep
        tsr.enable()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


def test_a_summary_waits_for_no_lock(device):
    """A signal handler may ask for one in the middle of `enable`."""
    with tsr.enable() as enabled, ThreadPoolExecutor(1) as pool, replacement._lock:
        products(device)
        assert pool.submit(enabled.summary).result(60)["products"]
